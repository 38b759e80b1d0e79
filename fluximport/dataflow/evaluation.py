"""Running a widened program on the devices that hold a model's leaves, in whatever dtypes those have.

A 16-bit leaf stays as it is while it is only sliced, transposed or looked up. An operation that computes with it gets
a float32 copy, which lasts until that operation ends. A `scan` over a stack of 16-bit layers runs turn by turn, so
that only one of them is ever widened.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn, jaxpr_as_fun
from jax.interpreters.partial_eval import dce_jaxpr

from fluximport.dataflow.graph import Graph, Program, Shape
from fluximport.dataflow.outline import outline
from fluximport.dataflow.primitives import KINDS, Kind
from fluximport.dataflow.walking import Walker
from fluximport.dataflow.widening import is_narrow

# Up to this size it is quicker to compile a model whole than to compile each of its operations.
_TOY_BYTES = 16 << 20
# A toy runs once, so the time that the CPU's compiler spends on faster code is never earned back.
_QUICKEST_COMPILE = {"xla_backend_optimization_level": 0}
# By default the CPU's compiler starts each operation as early as it can, and so would widen every layer at once.
_LEAST_MEMORY = {"xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"}

Watcher = Callable[[int, Any, bool], None]
"""Gets a value's number in the graph, its array, and whether the array's first axis lists the devices' own parts."""


def evaluate(program: Program, leaves: Sequence[Any]) -> list[Any]:
    """The results of a program from `widen`."""
    if sum(leaf.size * leaf.dtype.itemsize for leaf in leaves) > _TOY_BYTES:
        return Evaluation(program, leaves).run()
    options = _QUICKEST_COMPILE if jax.default_backend() == "cpu" else None
    run = jax.jit(lambda leaves: jaxpr_as_fun(program)(*map(_widened, leaves)), compiler_options=options)
    results: list[Any] = run(leaves)
    return results


def inputs_behind(program: Program, outputs: Sequence[bool]) -> list[bool]:
    """For each input of a program, whether any of the marked outputs depends on it."""
    # An effect, such as printing a weight, does not make an output depend on that weight.
    equations = [equation for equation in program.jaxpr.eqns if equation.outvars]
    _, is_used = dce_jaxpr(program.jaxpr.replace(eqns=equations), list(outputs))
    return list(is_used)


def constants_behind(program: Program, outputs: Sequence[bool]) -> list[Any]:
    """The arrays of numbers that a program holds itself, and that any of the marked outputs depends on."""
    graph = outline(program)
    nodes = graph.ancestors(itertools.compress(graph.outputs, outputs))
    arrays = [graph.constants.get(value) for value in {operand for node in nodes for operand in node.operands}]
    return [array for array in arrays if isinstance(getattr(array, "dtype", None), np.dtype)]


class _Computed(NamedTuple):
    """An array, and its value in the graph."""

    array: Any
    value: int


class Evaluation(Walker[_Computed]):
    """Runs a widened program one operation at a time, and shows each result to `watch`.

    Attributes:
        graph: The operations that have run so far.
    """

    def __init__(self, program: Program, leaves: Sequence[Any], watch: Watcher | None = None) -> None:
        self.graph = Graph()
        self.graph.inputs = [self.graph.add_value(leaf.shape) for leaf in leaves]
        self._program = program
        self._leaves = leaves
        self._watch = watch

    def run(self) -> list[Any]:
        results = self.walk(self._program, list(map(_Computed, self._leaves, self.graph.inputs)))
        self.graph.outputs = [result.value for result in results]
        return [_widened(result.array) for result in results]

    def constant(self, array: Any, shape: Shape) -> _Computed:
        return _Computed(array, self.graph.add_constant(array, shape))

    def known(self, value: _Computed) -> int | None:
        # Inside a `shard_map` the arrays are traced, and under `vmap` a test has an entry for each example.
        return None if isinstance(value.array, jax.core.Tracer) or jnp.ndim(value.array) else int(value.array)

    def operation(self, equation: JaxprEqn, operands: Sequence[_Computed]) -> Sequence[_Computed]:
        name, arrays = equation.primitive.name, [operand.array for operand in operands]
        is_widening = name == "convert_element_type" and equation.params["new_dtype"] == jnp.float32
        if is_widening and _is_narrow_array(arrays[0]):
            return operands  # A model may cast all of its leaves before it starts.
        if not _only_moves(name):
            # Where even the widened program has a 16-bit operand, as for a kernel, that is what the operation needs.
            wanted = [_is_narrow_array(atom.aval) for atom in equation.invars]
            arrays = [array if as_is else _widened(array) for array, as_is in zip(arrays, wanted, strict=True)]
        with equation.ctx.manager:
            results = equation.primitive.bind(*arrays, **equation.primitive.get_bind_params(equation.params))
        return self._add(name, operands, results if equation.primitive.multiple_results else [results], equation)

    def entry(self, stack: _Computed, index: int) -> _Computed:
        return self._add("entry", [stack], [jax.lax.dynamic_index_in_dim(stack.array, index, keepdims=False)])[0]

    def pile(self, entries: Sequence[_Computed], shape: Shape) -> _Computed:
        return self._add("pile", entries, [jnp.stack([_widened(entry.array) for entry in entries])])[0]

    def scan(self, equation: JaxprEqn, operands: Sequence[_Computed]) -> Sequence[_Computed] | None:
        return super().scan(equation, operands) if self._must_enter(operands) else None

    def while_loop(self, equation: JaxprEqn, operands: Sequence[_Computed]) -> Sequence[_Computed] | None:
        return super().while_loop(equation, operands) if self._must_enter(operands) else None

    def shard_map(self, equation: JaxprEqn, operands: Sequence[_Computed]) -> Sequence[_Computed] | None:
        """Map the body anew, so that it takes 16-bit shards, and also returns what is to be watched."""
        if not self._must_enter(operands):
            return None
        watch = self._watch
        results: list[_Computed] = []
        seen: dict[int, Any] = {}

        def note(value: int, array: Any, is_per_device: bool) -> None:
            if array.dtype == jnp.float32:
                seen[value] = array if is_per_device else jnp.expand_dims(array, 0)

        def body(*shards: Any) -> tuple[tuple[Any, ...], dict[int, Any]]:
            given = [_Computed(shard, operand.value) for shard, operand in zip(shards, operands, strict=True)]
            results.extend(self.walk(equation.params["jaxpr"], given))
            return tuple(_widened(result.array) for result in results), seen

        self._watch = note if watch else None
        arrays, parts = _run_mapped(body, equation, [operand.array for operand in operands])
        self._watch = watch
        for value, array in parts.items():
            assert watch is not None
            watch(value, array, True)
        return [self._add("resize", [result], [array])[0] for result, array in zip(results, arrays, strict=True)]

    def _must_enter(self, operands: Sequence[_Computed]) -> bool:
        """Whether to step through a loop or a map, which is slower than to run it whole."""
        return self._watch is not None or any(_is_narrow_array(operand.array) for operand in operands)

    def _add(
        self, name: str, operands: Sequence[_Computed], arrays: Sequence[Any], equation: JaxprEqn | None = None
    ) -> list[_Computed]:
        """Note an operation that has given these arrays."""
        # Without this wait, JAX would run ahead and widen many layers at once.
        jax.block_until_ready(arrays)
        shapes = [getattr(array, "shape", ()) for array in arrays]
        params = equation.params if equation else {}
        values = self.graph.add_node(name, params, [operand.value for operand in operands], shapes, equation)
        self.graph.nodes[-1].callers = self.callers
        for value, array in zip(values, arrays, strict=True):
            if self._watch is not None and hasattr(array, "dtype"):
                self._watch(value, array, False)
        return list(map(_Computed, arrays, values))


def _run_mapped(body: Callable[..., Any], equation: JaxprEqn, arrays: Sequence[Any]) -> Any:
    """Run another body under the `shard_map` of an equation. It gives the old results, and then a part per device."""
    params = equation.params
    axes = tuple(name for name in params["mesh"].axis_names if name in params["newly_manual_axes"])
    mapped = jax.shard_map(
        body,
        mesh=params["mesh"],
        in_specs=tuple(params["in_specs"]),
        out_specs=(tuple(params["out_specs"]), jax.sharding.PartitionSpec(axes)),
        axis_names=set(axes),
        check_vma=params["check_vma"],
    )
    is_outermost = not any(isinstance(array, jax.core.Tracer) for array in arrays)
    options = _LEAST_MEMORY if is_outermost and jax.default_backend() == "cpu" else None
    with equation.ctx.manager:
        return jax.jit(mapped, compiler_options=options)(*arrays)


def _only_moves(primitive: str) -> bool:
    """Whether a primitive gives elements of its first operand as they are, so that 16-bit ones need no widening yet."""
    is_cast = primitive == "convert_element_type"
    return not is_cast and KINDS.get(primitive) in (Kind.REARRANGEMENT, Kind.SLICE, Kind.LOOKUP)


def _is_narrow_array(array: Any) -> bool:
    return is_narrow(getattr(array, "dtype", None))


def _widened(array: Any) -> Any:
    return array.astype(jnp.float32) if _is_narrow_array(array) else array
