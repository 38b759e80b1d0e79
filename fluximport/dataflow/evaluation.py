"""Running a widened program on the devices that hold a model's leaves, in whatever dtypes those have.

A 16-bit leaf stays as it is while it is only sliced, transposed or looked up. An operation that computes with it gets
a float32 copy, which lasts until that operation ends. A `scan` over a stack of 16-bit layers runs turn by turn, so
that only one of them is ever widened.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal, jaxpr_as_fun
from jax.interpreters.partial_eval import dce_jaxpr

from fluximport.dataflow.graph import Graph, Node
from fluximport.dataflow.inlining import called_program
from fluximport.dataflow.scans import scan_counts
from fluximport.dataflow.widening import is_narrow

# Each of these gives elements of its first operand as they are.
_MOVES = {"slice", "dynamic_slice", "gather", "split", "unstack", "squeeze", "reshape", "transpose", "rev", "copy"}
_MOVES |= {"name", "stop_gradient", "sharding_constraint", "reshard", "pvary"}
# Up to this size it is quicker to compile a model whole than to compile each of its operations.
_TOY_BYTES = 4 << 20
# By default the CPU's compiler starts each operation as early as it can, and so would widen every layer at once.
_LEAST_MEMORY = {"xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"}

Watcher = Callable[[int, Any, bool], None]
"""Gets a value's number in the graph, its array, and whether the array's first axis lists the devices' own parts."""


def evaluate(program: ClosedJaxpr, leaves: Sequence[Any]) -> list[Any]:
    """The results of a program from `widen`."""
    if sum(leaf.size * leaf.dtype.itemsize for leaf in leaves) > _TOY_BYTES:
        return Evaluation(program, leaves).run()
    results: list[Any] = jax.jit(lambda leaves: jaxpr_as_fun(program)(*map(_widened, leaves)))(leaves)
    return results


def inputs_behind(program: ClosedJaxpr, outputs: Sequence[bool]) -> list[bool]:
    """For each input of a program, whether any of the marked outputs depends on it."""
    # An effect, such as printing a weight, does not make an output depend on that weight.
    equations = [equation for equation in program.jaxpr.eqns if equation.outvars]
    _, is_used = dce_jaxpr(program.jaxpr.replace(eqns=equations), list(outputs))
    return list(is_used)


class _Value(NamedTuple):
    array: Any
    number: int


class Evaluation:
    """Runs a widened program one operation at a time, and shows each result to `watch`.

    Attributes:
        graph: The operations that have run so far.
        callers: For each of its nodes, the equations of the calls and loops around it, outermost first.
    """

    def __init__(self, program: ClosedJaxpr, leaves: Sequence[Any], watch: Watcher | None = None) -> None:
        self.graph = Graph()
        self.graph.inputs = [self.graph.add_value(leaf.shape) for leaf in leaves]
        self.callers: dict[Node, tuple[JaxprEqn, ...]] = {}
        self._start = program, list(map(_Value, leaves, self.graph.inputs))
        self._watch = watch

    def run(self) -> list[Any]:
        results = self._program(*self._start, callers=())
        self.graph.outputs = [result.number for result in results]
        return [_widened(result.array) for result in results]

    def _program(self, program: Any, operands: Sequence[_Value], callers: tuple[JaxprEqn, ...]) -> list[_Value]:
        jaxpr, constants = (program.jaxpr, program.consts) if isinstance(program, ClosedJaxpr) else (program, [])
        given = [*map(self._constant, constants), *operands]
        values = dict(zip([*jaxpr.constvars, *jaxpr.invars], given, strict=True))
        last_use = {atom: each for each in jaxpr.eqns for atom in each.invars if not isinstance(atom, Literal)}
        kept = {atom for atom in jaxpr.outvars if not isinstance(atom, Literal)}

        def read(atom: Any) -> _Value:
            return self._constant(atom.val) if isinstance(atom, Literal) else values[atom]

        for equation in jaxpr.eqns:
            results = self._equation(equation, [read(atom) for atom in equation.invars], callers)
            values.update(zip(equation.outvars, results, strict=True))
            for atom in (*equation.invars, *equation.outvars):
                if not isinstance(atom, Literal) and atom not in kept and last_use.get(atom, equation) is equation:
                    values.pop(atom, None)
        return [read(atom) for atom in jaxpr.outvars]

    def _equation(self, equation: JaxprEqn, operands: list[_Value], callers: tuple[JaxprEqn, ...]) -> list[_Value]:
        name, inside = equation.primitive.name, (*callers, equation)
        arrays = [operand.array for operand in operands]
        has_narrow = any(map(_is_narrow_array, arrays))
        must_enter = has_narrow or self._watch is not None
        if name == "scan":
            if must_enter and equation.params["length"]:
                return self._scan(equation, operands, inside)
        elif name == "shard_map":
            if must_enter:
                return self._shard_map(equation, operands, inside)
        elif name == "cond":
            if not isinstance(arrays[0], jax.core.Tracer):
                return self._program(equation.params["branches"][int(arrays[0])], operands[1:], inside)
        elif (called := called_program(equation)) is not None:
            return self._program(called, operands, inside)
        if name == "convert_element_type" and has_narrow and equation.params["new_dtype"] == jnp.float32:
            return operands  # A model may cast all of its leaves before it starts.
        # Where even the widened program has a 16-bit operand, as for a kernel, that is what the operation needs.
        if name not in _MOVES:
            wanted = [_is_narrow_array(atom.aval) for atom in equation.invars]
            arrays = [array if as_is else _widened(array) for array, as_is in zip(arrays, wanted, strict=True)]
        with equation.ctx.manager:
            results = equation.primitive.bind(*arrays, **equation.primitive.get_bind_params(equation.params))
        results = results if equation.primitive.multiple_results else [results]
        return self._add(name, equation, operands, results, callers)

    def _scan(self, equation: JaxprEqn, operands: list[_Value], inside: tuple[JaxprEqn, ...]) -> list[_Value]:
        counts, length = scan_counts(equation.params), equation.params["length"]
        fixed = operands[: counts.constants]
        carry = operands[counts.constants : counts.constants + counts.carried]
        stacks = operands[counts.constants + counts.carried :]
        turns = {}
        for index in reversed(range(length)) if equation.params["reverse"] else range(length):
            entries = []
            for stack in stacks:
                entry = jax.lax.dynamic_index_in_dim(stack.array, index, keepdims=False)
                entries += self._add("entry", equation, [stack], [entry], inside[:-1])
            results = self._program(equation.params["jaxpr"], [*fixed, *carry, *entries], inside)
            carry, turns[index] = results[: counts.carried], results[counts.carried :]
        piles = []
        for column in zip(*(turns[index] for index in range(length)), strict=True):
            pile = jnp.stack([_widened(value.array) for value in column])
            piles += self._add("pile", equation, column, [pile], inside[:-1])
        return carry + piles

    def _shard_map(self, equation: JaxprEqn, operands: list[_Value], inside: tuple[JaxprEqn, ...]) -> list[_Value]:
        """Map the body anew, so that it takes 16-bit shards, and also returns what is to be watched."""
        params, watch = equation.params, self._watch
        axes = tuple(name for name in params["mesh"].axis_names if name in params["newly_manual_axes"])
        results: list[_Value] = []
        seen: dict[int, Any] = {}

        def note(number: int, array: Any, is_per_device: bool) -> None:
            if array.dtype == jnp.float32:
                seen[number] = array if is_per_device else jnp.expand_dims(array, 0)

        def body(*shards: Any) -> tuple[tuple[Any, ...], dict[int, Any]]:
            given = [_Value(shard, operand.number) for shard, operand in zip(shards, operands, strict=True)]
            results.extend(self._program(params["jaxpr"], given, inside))
            return tuple(_widened(result.array) for result in results), seen

        mapped = jax.shard_map(
            body,
            mesh=params["mesh"],
            in_specs=tuple(params["in_specs"]),
            out_specs=(tuple(params["out_specs"]), jax.sharding.PartitionSpec(axes)),
            axis_names=set(axes),
            check_vma=params["check_vma"],
        )
        self._watch = note if watch else None
        shards = [operand.array for operand in operands]
        is_outermost = not any(isinstance(shard, jax.core.Tracer) for shard in shards)
        options = _LEAST_MEMORY if is_outermost and jax.default_backend() == "cpu" else None
        with equation.ctx.manager:
            arrays, parts = jax.jit(mapped, compiler_options=options)(*shards)
        self._watch = watch
        for number, array in parts.items():
            assert watch is not None
            watch(number, array, True)
        return [
            self._add("resize", equation, [result], [array], inside[:-1])[0]
            for result, array in zip(results, arrays, strict=True)
        ]

    def _constant(self, array: Any) -> _Value:
        return _Value(array, self.graph.add_constant(array, getattr(array, "shape", ())))

    def _add(
        self,
        name: str,
        equation: JaxprEqn,
        operands: Sequence[_Value],
        arrays: Sequence[Any],
        callers: tuple[JaxprEqn, ...],
    ) -> list[_Value]:
        # Without this wait, JAX would run ahead and widen many layers at once.
        jax.block_until_ready(arrays)
        shapes = [getattr(array, "shape", ()) for array in arrays]
        numbers = self.graph.add_node(name, equation.params, [operand.number for operand in operands], shapes, equation)
        self.callers[self.graph.nodes[-1]] = callers
        for number, array in zip(numbers, arrays, strict=True):
            if self._watch is not None and hasattr(array, "dtype"):
                self._watch(number, array, False)
        return list(map(_Value, arrays, numbers))


def _is_narrow_array(array: Any) -> bool:
    return is_narrow(getattr(array, "dtype", None))


def _widened(array: Any) -> Any:
    return array.astype(jnp.float32) if _is_narrow_array(array) else array
