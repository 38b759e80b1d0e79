"""Stacks that may be on the wrong axis, because another axis has the same length."""

from collections.abc import Sequence

from fluximport.errors import Problem
from fluximport.rules.calls import Call
from fluximport.rules.engine.layouts.origin import Origin, as_it_is
from fluximport.rules.layers.linear import LinearConversion
from fluximport.rules.moves import Move
from fluximport.rules.values import Value


def misplaced_stacks(origins: Sequence[Origin]) -> dict[Move, Problem]:
    """One problem for each `fx.stack` that is in doubt."""
    # A matrix says more about the axes than its bias does, so it goes first.
    stacked = sorted((origin for origin in origins if origin.stacked), key=lambda origin: -len(origin.axes))
    problems: dict[Move, Problem] = {}
    for origin in stacked:
        for depth, rule in enumerate(_rules(origin)):
            if rule not in problems and (problem := _on_a_members_axis(origin, depth)):
                problems[rule] = problem

    nested = [origin for origin in stacked if len(_rules(origin)) > 1]
    # The order of two stacks is a fact about the rules, so confirming it for one tensor confirms it for all.
    confirmed = {tuple(_rules(origin)) for origin in nested if origin.is_confirmed}
    for origin in nested:
        rules = _rules(origin)
        for depth in range(len(rules) - 1):
            is_open = tuple(rules) not in confirmed and problems.keys().isdisjoint(rules)
            if is_open and (problem := _swapped(origin, depth)):
                problems[rules[depth]] = problem
    return problems


def _rules(origin: Origin) -> list[Move]:
    """The rule behind each of `origin.stacked`."""
    return [position.rule for position in reversed(origin.leaf.positions)][: len(origin.stacked)]


def _with_axis(rule: Move, axis: int) -> str:
    return Call.of("stack", rule.pattern.text, rule.to.text, axis=axis).advice()


def _problem(origin: Origin, rule: Move, **facts: object) -> Problem:
    facts |= {"rule": repr(rule), "modules": (origin.module,), "tensors": (origin.tensor,)}
    return Problem("layout", origin.module, origin.leaf.path, facts)


def _on_a_members_axis(origin: Origin, depth: int) -> Problem | None:
    """The problem with a stack whose entries the model takes from one of the members' own axes."""
    axis, rule = origin.stacked[depth], _rules(origin)[depth]
    better = _better_axes(origin, axis)
    if not better:
        return None
    # An earlier stack counts its axes before the later ones are added.
    options = [place - sum(later < place for later in origin.stacked[:depth]) for place in better]
    fix = _with_axis(rule, options[0])
    return _problem(origin, rule, cause="stack_axis", axis=axis, better=tuple(better), options=tuple(options), fix=fix)


def _better_axes(origin: Origin, axis: int) -> list[int]:
    rivals = [other for other in origin.axes if origin.shape[other] == origin.shape[axis] > 1]
    if not rivals or (use := origin.use) is None or axis in use.loops:
        return []
    if looped := [other for other in rivals if other in use.loops]:
        return looped

    # One einsum over all the experts has no loop, but it must sum over each matrix's inputs and not its outputs.
    matrix = _matrix_axes(origin)
    if matrix is None or not use.products:
        return []
    member_axes = sorted(origin.axes)

    def fits(place: int) -> bool:
        """Whether the products suit the matrix, had it been stacked along `place`."""
        moved = sorted({*member_axes, axis} - {place})
        inputs, outputs = (moved[member_axes.index(each)] for each in matrix)
        return all(inputs in product.inputs and outputs not in product.inputs for product in use.products)

    # A matrix that was only copied, and does not fit, is more likely to be the wrong way round.
    is_copied = not origin.operations and all(axis not in product.inputs for product in use.products)
    if fits(axis) or is_copied:
        return []
    return [rival for rival in rivals if fits(rival)]


def _matrix_axes(origin: Origin) -> tuple[int, int] | None:
    """The leaf's axes that hold a PyTorch linear layer's inputs and its outputs, if it is filled from one."""
    if origin.tensor != "weight" or len(origin.entry.shape) != 2 or origin.states_axes or origin.places is None:
        return None
    if not (origin.leaf.inferred or origin.is_custom or isinstance(origin.conversion, LinearConversion)):
        return None
    rows, columns = origin.places
    return (rows, columns) if origin.is_declared_in_out else (columns, rows)


def _swapped(origin: Origin, depth: int) -> Problem | None:
    """The problem with two nested stacks of one length, such as 8 layers of 8 experts, that may have changed places.

    The index that comes first in the file's names is the outer one. It belongs on the first of the two axes, unless
    the data flow says otherwise: a model steps through its layers, and may take all its experts at once.
    """
    later_axis, earlier_axis = origin.stacked[depth : depth + 2]
    if not origin.shape[later_axis] == origin.shape[earlier_axis] > 1:
        return None
    later, earlier = list(reversed(origin.leaf.positions))[depth : depth + 2]
    if later.axis or earlier.axis:
        return None

    value = origin.leaf.value
    for _ in range(depth):
        value = value.inputs[0]
    later_segment, earlier_segment = _varying_segment(value), _varying_segment(value.inputs[0])
    if later_segment is None or earlier_segment is None:
        return None
    is_in_order = later_segment <= earlier_segment
    outer, inner = (later_axis, earlier_axis) if is_in_order else (earlier_axis, later_axis)

    use = origin.use
    if use is not None and (outer in use.stepped) != (inner in use.stepped):
        is_in_order = outer in use.stepped
    if is_in_order:
        return None
    fix, otherwise = _with_axis(later.rule, 1), as_it_is([origin.tensor]).named(origin.module).advice()
    return _problem(origin, later.rule, cause="nested_stacks", other=repr(earlier.rule), fix=fix, otherwise=otherwise)


def _varying_segment(stacked: Value) -> int | None:
    """The place in the file's dotted names where the first two entries of a stack differ."""
    first, second = (entry.sources()[0].split(".") for entry in stacked.inputs[:2])
    pairs = enumerate(zip(first, second, strict=False))
    return next((place for place, (ours, theirs) in pairs if ours != theirs), None)
