"""A jaxpr as one flat list of steps, each of which says where the axes of its operands go."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, NamedTuple

from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Var

from fluximport.dataflow.scans import scan_counts

Shape = tuple[int, ...]


@dataclass(eq=False, slots=True)
class Array:
    shape: Shape


class Link(NamedTuple):
    """How the axes of one operand become those of the result."""

    operand: Array
    axes: Mapping[int, int] | None
    """From an operand's axis to the result's. None for a reshape."""
    shifts: Mapping[int, int] = {}
    """For an operand's axis, the position in the result of its first element."""


class Step(NamedTuple):
    name: str
    params: Mapping[str, Any]
    links: Sequence[Link]
    result: Array


class Dot(NamedTuple):
    """The axes of one operand of a matrix product."""

    contracted: Sequence[int]
    batch: Sequence[int]
    free: Sequence[int]


class Graph:
    """Calls are inlined, and so is each branch, and one turn of each loop."""

    def __init__(self, program: Jaxpr) -> None:
        self.inputs = [_array(variable) for variable in program.invars]
        self.steps: list[Step] = []
        self._inline(program, self.inputs)

    def _inline(self, program: Jaxpr | ClosedJaxpr, operands: Sequence[Array]) -> list[Array]:
        jaxpr = program.jaxpr if isinstance(program, ClosedJaxpr) else program
        arrays = dict(zip(jaxpr.invars, operands, strict=True))

        def read(variable: Any) -> Array:
            return (arrays.get(variable) if isinstance(variable, Var) else None) or _array(variable)

        for equation in jaxpr.eqns:
            results = self._equation(equation, [read(variable) for variable in equation.invars])
            arrays.update(zip(equation.outvars, results, strict=True))
        return [read(variable) for variable in jaxpr.outvars]

    def _add(self, name: str, links: Sequence[Link], variable: Any, params: Mapping[str, Any] | None = None) -> Array:
        self.steps.append(Step(name, params or {}, links, result := _array(variable)))
        return result

    def _joined(self, arrays: Iterable[Array], variable: Any) -> Array:
        return self._add("join", [Link(array, _same(array)) for array in arrays], variable)

    def _equation(self, equation: JaxprEqn, operands: list[Array]) -> list[Array]:
        name, params, results = equation.primitive.name, equation.params, equation.outvars
        if name == "scan":
            return self._scan(equation, operands)
        if name == "while":
            return self._inline(params["body_jaxpr"], operands[params["cond_nconsts"] :])
        if name == "cond":
            branches = [self._inline(branch, operands[1:]) for branch in params["branches"]]
            return [self._joined(arrays, result) for result, *arrays in zip(results, *branches, strict=True)]
        if (called := _called(equation)) is not None:
            # `shard_map` changes the sizes on the way in and out.
            inner = [self._resized(array, variable) for array, variable in zip(operands, called.invars, strict=True)]
            return [self._resized(*pair) for pair in zip(self._inline(called, inner), results, strict=True)]
        if name == "split":
            (operand,), axis = operands, params["axis"]
            starts = accumulate(map(int, params["sizes"]), initial=0)
            links = [Link(operand, _same(operand), {axis: -start}) for start in starts]
            return [self._add("slice", [link], result) for link, result in zip(links, results, strict=False)]
        if name == "ragged_dot_general":
            numbers = params["ragged_dot_dimension_numbers"]
            name, operands = "dot_general", operands[:2]
            params = {"dimension_numbers": numbers.dot_dimension_numbers, "groups": numbers.rhs_group_dimensions}
        return [self._add(name, _links(name, params, operands, _array(each).shape), each, params) for each in results]

    def _resized(self, array: Array, variable: Any) -> Array:
        shape = _array(variable).shape
        return array if array.shape == shape else self._add("resize", _links("", {}, [array], shape), variable)

    def _scan(self, equation: JaxprEqn, operands: list[Array]) -> list[Array]:
        body = equation.params["jaxpr"]
        constants, carried = scan_counts(equation.params)
        whole = constants + carried
        turn = [
            self._add("unstack", [Link(array, _without(array, [0]))], variable, {"axis": 0})
            for array, variable in zip(operands[whole:], body.jaxpr.invars[whole:], strict=True)
        ]
        results = self._inline(body, [*operands[:whole], *turn])
        # One turn's carry is the next one's, so it has the same order going in and coming out.
        carries = zip(equation.outvars, results, operands[whole - carried : whole], strict=False)
        return [self._joined(arrays, variable) for variable, *arrays in carries] + [
            self._add("stack", _links("stack", {"axis": 0}, [array], _array(variable).shape), variable)
            for array, variable in zip(results[carried:], equation.outvars[carried:], strict=True)
        ]


def _array(variable: Any) -> Array:
    return Array(tuple(getattr(variable.aval, "shape", ())))


def _called(equation: JaxprEqn) -> Jaxpr | None:
    """The program that the equation merely calls, as `jit`, `remat` and a custom derivative do."""
    for key in ("jaxpr", "call_jaxpr", "call"):
        if isinstance(inner := equation.params.get(key), Jaxpr | ClosedJaxpr):
            jaxpr = inner.jaxpr if isinstance(inner, ClosedJaxpr) else inner
            if (len(jaxpr.invars), len(jaxpr.outvars)) == (len(equation.invars), len(equation.outvars)):
                return jaxpr
    return None


def _same(array: Array) -> dict[int, int]:
    return {axis: axis for axis in range(len(array.shape))}


def _others(rank: int, axes: Sequence[int]) -> list[int]:
    return [axis for axis in range(rank) if axis not in axes]


def _without(array: Array, axes: Sequence[int]) -> dict[int, int]:
    return {axis: at for at, axis in enumerate(_others(len(array.shape), axes))}


def dot_axes(params: Mapping[str, Any], operands: Sequence[Array]) -> list[Dot]:
    contracted, batch = params["dimension_numbers"]
    # A ragged product chooses one of the right operand's matrices for each row.
    batches = [batch[0], (*batch[1], *params.get("groups", ()))]
    return [
        Dot(inner, outer, _others(len(array.shape), [*inner, *outer]))
        for array, inner, outer in zip(operands, contracted, batches, strict=True)
    ]


def _links(name: str, params: Mapping[str, Any], operands: Sequence[Array], shape: Shape) -> list[Link]:
    if not operands:
        return []
    first = operands[0]
    match name:
        case "reshape" if params.get("dimensions") is None:
            return [Link(first, None)]
        case "reshape" | "conv_general_dilated":
            return [Link(operand, {}) for operand in operands]
        case "transpose":
            return [Link(first, {axis: at for at, axis in enumerate(params["permutation"])})]
        case "broadcast_in_dim":
            return [Link(first, dict(enumerate(params["broadcast_dimensions"])))]
        case "squeeze":
            return [Link(first, _without(first, params["dimensions"]))]
        case "unstack":
            return [Link(first, _without(first, [params["axis"]]))]
        case "stack":
            return [Link(each, dict(enumerate(_others(len(shape), [params["axis"]])))) for each in operands]
        case "concatenate":
            axis = params["dimension"]
            starts = accumulate((operand.shape[axis] for operand in operands), initial=0)
            return [Link(each, _same(each), {axis: start}) for each, start in zip(operands, starts, strict=False)]
        case "slice":
            return [Link(first, _same(first), {axis: -start for axis, start in enumerate(params["start_indices"])})]
        case "pad":
            return [Link(first, _same(first), {axis: low for axis, (low, _, _) in enumerate(params["padding_config"])})]
        case "gather":
            numbers = params["dimension_numbers"]
            kept = _without(first, [*numbers.collapsed_slice_dims, *numbers.operand_batching_dims])
            return [Link(first, dict(zip(kept, numbers.offset_dims, strict=True)))]
        case "dot_general":
            left, right = dot_axes(params, operands)
            shared = len(left.batch)
            places = {axis: at for at, axis in enumerate(right.free, shared + len(left.free))}
            return [
                Link(first, {axis: at for at, axis in enumerate([*left.batch, *left.free])}),
                Link(operands[1], {axis: at for at, axis in enumerate(right.batch[:shared])} | places),
            ]
    if name.startswith(("reduce", "arg")) and len(first.shape) - len(params.get("axes", ())) == len(shape):
        return [Link(first, _without(first, params.get("axes", ())))]
    # What keeps the rank keeps each axis in its place: arithmetic, pooling, sorting and so on.
    return [Link(operand, _same(operand) if len(operand.shape) == len(shape) else {}) for operand in operands]
