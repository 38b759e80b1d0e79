"""Stacks on another axis than the one that the model steps through, where both have the same length."""

from collections.abc import Sequence

from fluximport.errors import Problem
from fluximport.rules.engine.layouts.orientation import matrix_axes
from fluximport.rules.engine.layouts.origin import Origin
from fluximport.rules.moves import Move
from fluximport.rules.rule import call_text


def misplaced_stacks(origins: Sequence[Origin]) -> dict[Move, Problem]:
    problems: dict[Move, Problem] = {}
    # A matrix says more than its bias does.
    for origin in sorted((origin for origin in origins if origin.stacked), key=lambda origin: -len(origin.axes)):
        for depth, (axis, position) in enumerate(zip(origin.stacked, origin.leaf.positions[::-1], strict=False)):
            if position.rule in problems or not (better := _better_axes(origin, axis)):
                continue
            # An inner stack counts its axes before the outer ones are added.
            numbers = [each - sum(outer < each for outer in origin.stacked[:depth]) for each in better]
            rule = position.rule
            fix = "fx." + call_text("stack", rule.pattern.text, rule.to.text, axis=numbers[0])
            reason = (
                f"{rule!r} stacks along axis {axis} of {origin.leaf.path}, and the model has the entries along axis "
                f"{' or '.join(map(str, better))}, which is as long. Replace that rule with {fix}"
                f"{''.join(f', or with axis={number}' for number in numbers[1:])}."
            )
            problems[rule] = Problem("layout", origin.modules[0], origin.leaf.path, {"reason": reason, "fix": fix})
    return problems


def _better_axes(origin: Origin, axis: int) -> list[int]:
    shape = origin.slot.shape
    rivals = [other for other in origin.axes if shape[other] == shape[axis] > 1]
    if not rivals or (use := origin.use) is None or axis in use.loops:
        return []
    if looped := [other for other in rivals if other in use.loops]:
        return looped
    # One einsum over all the experts has no loop, but it must sum over each matrix's inputs and not its outputs.
    if (axes := matrix_axes(origin)) is None or not use.products:
        return []
    order = sorted(origin.axes)

    def fits(place: int) -> bool:
        """Whether the products suit the matrix, had it been stacked along `place`."""
        moved = sorted({*order, axis} - {place})
        inputs, outputs = (moved[order.index(each)] for each in axes)
        return all(inputs in product.inputs and outputs not in product.inputs for product in use.products)

    # Without fx.linear, a matrix that does not fit is more likely to be the wrong way round.
    is_copied = not origin.operations and all(axis not in product.inputs for product in use.products)
    return [] if fits(axis) or is_copied else list(filter(fits, rivals))
