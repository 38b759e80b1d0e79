"""Weights that fit their leaves with two axes swapped, as the axes have the same length.

    matrix         [64, 64]         which axis holds the inputs?
    convolution    [3, 3, 3, 3]     which axes are the window?
    stack          [8, 8, 32]       which axis counts the 8 layers, and which the 8 experts?

No shape is wrong in any of these. The kind of the model's layer gives the answer, or else its data flow does, and each
check compares that with where the rules have put the file's axes.
"""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

from fluximport.errors import LayoutCause, Problem
from fluximport.patterns import prefixes
from fluximport.rules.calls import Call
from fluximport.rules.engine.layouts.origin import Doubt, Origin, as_it_is, edit_with, permutation
from fluximport.rules.layers.conv import Conv, ConvConversion
from fluximport.rules.layers.linear import Einsum, Linear, LinearConversion
from fluximport.rules.moves import Move
from fluximport.rules.rule import Stored
from fluximport.rules.uses import Product, Use
from fluximport.rules.values import Value
from fluximport.tensors import is_floating


def _is_matrix(origin: Origin) -> bool:
    """Whether the entry may be a linear layer's weight, or the weights of several experts in one tensor."""
    rank = len(origin.entry.shape)
    if rank == 3:
        return origin.layer is None and (origin.leaf.inferred or origin.is_custom)
    if rank != 2 or origin.tensor != "weight":
        return False
    if origin.layer is not None:
        return isinstance(origin.layer, Linear)
    return origin.may_be(LinearConversion)


def _is_square(origin: Origin) -> bool:
    rows, columns = origin.entry.shape[-2:]
    return rows == columns


def _declared(origin: Origin) -> Stored:
    return "in_out" if origin.is_declared_in_out else "out_in"


def _read_as(origin: Origin) -> Stored | None:
    """Which way round the model ends up reading the entry's matrix, if that is known."""
    # An einsum over stacked weights has batch axes, which its class does not show.
    is_batched = isinstance(origin.layer, Einsum) and bool(origin.stacked)
    stock = origin.layer if isinstance(origin.layer, Linear) and not is_batched else None
    if stock is not None and not origin.is_custom and not origin.has_layout:
        return _declared(origin)
    if origin.places is None:
        return None
    rows, columns = origin.places[-2:]
    if stock is None:
        return _multiplied_as(origin.use, rows, columns)
    inputs = origin.axes[-1] if stock.stores_outputs_first else origin.axes[0]
    return "in_out" if rows == inputs else "out_in"


def _multiplied_as(use: Use | None, rows: int, columns: int) -> Stored | None:
    """Which way round all of a leaf's products read the matrix whose rows and columns lie along these axes."""
    if use is None or use.is_looked_up or not use.products:
        return None
    if all(rows in product.inputs and columns in product.outputs for product in use.products):
        return "in_out"
    if all(columns in product.inputs and rows in product.outputs for product in use.products):
        return "out_in"
    return None


class _OblongMatrices:
    """An oblong matrix fits only one way round, so it shows how the file stores it, and probably its neighbours."""

    def __init__(self, origins: Sequence[Origin]) -> None:
        self._origins = origins

    def stored_near(self, origin: Origin) -> set[Stored]:
        """How the oblong matrices are stored in the smallest module around this one that has any."""
        for module in (origin.module, *prefixes(origin.module)):
            if found := self._stored_below.get((module, len(origin.entry.shape))):
                return found
        return set()

    @cached_property
    def in_out_modules(self) -> list[str]:
        return [origin.module for origin, stored in self._stored.items() if stored == "in_out"]

    @cached_property
    def _stored(self) -> dict[Origin, Stored]:
        found: dict[Origin, Stored] = {}
        for origin in self._origins:
            read_as = _read_as(origin)
            edited_order = permutation(origin.edit_steps, origin.entry)
            if read_as is None or edited_order is None:
                continue
            is_turned_by_edit = edited_order[-2] > edited_order[-1]
            is_in_out = (read_as == "in_out") != is_turned_by_edit
            found[origin] = "in_out" if is_in_out else "out_in"
        return found

    @cached_property
    def _stored_below(self) -> dict[tuple[str, int], set[Stored]]:
        """For each module, and each rank of tensor, the ways that are found in or below it."""
        found: dict[tuple[str, int], set[Stored]] = {}
        for origin, stored in self._stored.items():
            for module in (origin.module, *prefixes(origin.module)):
                found.setdefault((module, len(origin.entry.shape)), set()).add(stored)
        return found


def turned_matrices(origins: Sequence[Origin], is_declared_mixed: bool) -> Iterator[Doubt]:
    """Square matrices that the model reads one way round, and that the file may store the other way.

    Args:
        is_declared_mixed: Whether any rule says `stored="in_out"`.
    """
    matrices = [origin for origin in origins if _is_matrix(origin) and min(origin.entry.shape[-2:]) > 1]
    oblong = _OblongMatrices([origin for origin in matrices if not _is_square(origin)])
    experts: dict[tuple[str, Stored], list[Origin]] = {}
    for origin in matrices:
        if not _is_square(origin) or origin.states_axes:
            continue
        read_as = _read_as(origin)
        if read_as is None or _may_be_stored_as(origin, oblong, is_declared_mixed) == {read_as}:
            continue
        if len(origin.entry.shape) == 3:
            experts.setdefault((origin.module, read_as), []).append(origin)
        else:
            yield _turned_weight(origin, read_as)
    for (_, read_as), group in experts.items():
        yield _turned_experts(group, read_as)


def _turned_experts(origins: Sequence[Origin], read_as: Stored) -> Doubt:
    tensors = [origin.tensor for origin in origins]
    fix = edit_with({tensor: [Call.of("transpose", 0, 2, 1)] for tensor in tensors})
    return Doubt(origins[0], "square_experts", tensors, fix, as_it_is(tensors), {"read_as": read_as})


def _may_be_stored_as(origin: Origin, oblong: _OblongMatrices, is_declared_mixed: bool) -> set[Stored]:
    if origin.is_declared_in_out:
        return {"in_out"}
    rule = origin.leaf.rule
    if rule is not None and not origin.is_custom:
        # `fx.linear` says that the layer is a torch.nn.Linear, unless its pattern also covers one that is not.
        covers_others = any(rule.pattern.match(module) is not None for module in oblong.in_out_modules)
        if not covers_others:
            return {"out_in"}
    ways: set[Stored] = oblong.stored_near(origin) or {"out_in"}
    if is_declared_mixed and origin.leaf.inferred and len(origin.entry.shape) == 2:
        return ways | {"in_out"}
    return ways


def _turned_weight(origin: Origin, read_as: Stored) -> Doubt:
    is_transposed_by_default = read_as == "out_in" and not origin.is_declared_in_out
    fix, otherwise = edit_with({"weight": [Call.of("transpose")]}), as_it_is(["weight"])
    if origin.leaf.inferred and origin.layer is None and read_as == "in_out":
        fix = Call.of("linear", leaf="weight")
    elif origin.leaf.inferred and is_transposed_by_default and origin.layer is not None and len(origin.axes) == 2:
        fix, otherwise = Call.of("linear", stored="in_out"), Call.of("linear")
    cause: LayoutCause = "mixed_file" if is_transposed_by_default else "turned_matrix"
    return Doubt(origin, cause, ["weight"], fix, otherwise)


def _has_ambiguous_window(origin: Origin) -> bool:
    """Whether the entry is a convolution's weight with a side of the window as long as one of its channel axes."""
    shape = origin.entry.shape
    return origin.tensor == "weight" and not set(shape[:2]).isdisjoint(shape[2:]) and min(shape) > 1


def _flip_window(origin: Origin) -> Call:
    return Call.of("flip", *range(2, len(origin.entry.shape)))


def misplaced_windows(origins: Sequence[Origin]) -> Iterator[Doubt]:
    """Convolutions of the model's own that take their window from where PyTorch has its channels."""
    for origin in origins:
        is_own = origin.layer is None and origin.may_be(ConvConversion)
        if is_own and _has_ambiguous_window(origin) and not origin.states_axes and (steps := _window_steps(origin)):
            yield Doubt(origin, "window", ["weight"], edit_with({"weight": steps}), as_it_is(["weight"]))


def _window_steps(origin: Origin) -> list[Call]:
    """The steps that put a weight's axes where the model's convolution has them. There are none if they are there."""
    places, use = origin.places, origin.use
    if places is None or use is None:
        return []
    product = next((product for product in use.products if product.window), None)
    if product is None or list(product.window) == places[2:]:
        return []
    is_transposed = _dilates_input(product)
    channels = [*product.inputs, *product.outputs] if is_transposed else [*product.outputs, *product.inputs]
    # The leaf's axis for each of PyTorch's.
    wanted = [*channels, *product.window]
    if sorted(wanted) != sorted(places):
        return []
    transpose = Call.of("transpose", *map(wanted.index, places))
    return [_flip_window(origin), transpose] if is_transposed and not product.is_flipped else [transpose]


def _dilates_input(product: Product) -> bool:
    return max(product.input_dilation, default=1) > 1


def dilated_convolutions(origins: Sequence[Origin]) -> Iterator[Doubt]:
    """Convolutions that dilate their input, as a transposed one does and no plain one in PyTorch can."""
    for origin in origins:
        shape = origin.entry.shape
        if len(shape) < 3 or shape[0] % max(shape[1], 1) or origin.states_order or not origin.may_be(ConvConversion):
            continue
        dilated = _dilated_input(origin)
        # With unequal numbers of inputs and outputs, only the right kind of convolution has this shape.
        if dilated is not None and shape[0] == shape[1] * dilated.groups:
            fix = _as_transposed(origin, dilated)
            yield Doubt(origin, "dilated", [origin.tensor], fix, as_it_is([origin.tensor]))


class _DilatedInput(NamedTuple):
    groups: int
    axis: int | None
    """The leaf's axis of inputs. A depthwise convolution has none."""


def _dilated_input(origin: Origin) -> _DilatedInput | None:
    """What is known of the leaf's convolution, if that dilates its input and does not flip the window itself."""
    if origin.layer is not None:
        layer = origin.layer
        return _DilatedInput(layer.groups, origin.axes[-2]) if isinstance(layer, Conv) and layer.dilates_input else None
    use = origin.use
    if use is None or not use.products:
        return None
    product = use.products[0]
    if not _dilates_input(product) or product.is_flipped:
        return None
    return _DilatedInput(product.groups, next(iter(product.inputs), None))


def _as_transposed(origin: Origin, dilated: _DilatedInput) -> Call:
    """The rule that reads the entry as the weight of a transposed convolution."""
    if origin.layer is not None and origin.leaf.inferred:
        return Call.of("conv_transpose")
    steps = [_flip_window(origin)]
    if origin.places is None or origin.places[0] != dilated.axis:
        steps.append(Call.of("rearrange", "(g i) o ... -> (g o) i ...", g=dilated.groups))
    return edit_with({origin.tensor: steps})


def unchecked_weights(origins: Sequence[Origin]) -> Iterator[Doubt]:
    """Weights of the model's own layers that fit in two orders, where no data flow shows which one it uses."""
    own = [origin for origin in origins if origin.leaf.inferred and origin.layer is None]
    copied = [origin for origin in own if _is_weight(origin) and not origin.operations]
    # A weight that fits in one order only shows that the model keeps PyTorch's order for its kind.
    settled_ranks = {len(origin.entry.shape) for origin in copied if not _fits_two_orders(origin)}
    for origin in copied:
        if len(origin.entry.shape) not in settled_ranks and not origin.states_axes and origin.use is None:
            yield Doubt(origin, "unchecked_weight", [origin.tensor], None, as_it_is([origin.tensor]))


def _is_weight(origin: Origin) -> bool:
    """Whether the entry may be the weight of a linear layer, of a convolution, or of several experts."""
    shape, slot = origin.entry.shape, origin.leaf.slot
    if len(shape) < 2 or min(shape) < 2 or slot is None or not slot.required or not is_floating(slot.dtype):
        return False
    return origin.tensor == "weight" or len(shape) == 3


def _fits_two_orders(origin: Origin) -> bool:
    if len(origin.entry.shape) <= 3:
        return _is_square(origin)
    return len(set(origin.entry.shape)) == 1


def misplaced_stacks(origins: Sequence[Origin]) -> dict[Move, Problem]:
    """One problem for each `fx.stack` that is in doubt."""
    # A matrix says more about the axes than its bias does, so it goes first.
    stacked = sorted((origin for origin in origins if origin.stacked), key=lambda origin: -len(origin.axes))
    problems: dict[Move, Problem] = {}
    for origin in stacked:
        for depth, rule in enumerate(origin.stack_rules):
            if rule not in problems and (problem := _on_a_members_axis(origin, depth)):
                problems[rule] = problem
    for origin in _nested_and_unconfirmed(stacked):
        rules = origin.stack_rules
        for depth in range(len(rules) - 1):
            if problems.keys().isdisjoint(rules) and (problem := _swapped(origin, depth)):
                problems[rules[depth]] = problem
    return problems


def _nested_and_unconfirmed(origins: Sequence[Origin]) -> list[Origin]:
    nested = [origin for origin in origins if len(origin.stack_rules) > 1]
    # The order of two stacks is a fact about the rules, so confirming it for one tensor confirms it for all.
    confirmed = {tuple(origin.stack_rules) for origin in nested if origin.is_confirmed}
    return [origin for origin in nested if tuple(origin.stack_rules) not in confirmed]


def _with_axis(rule: Move, axis: int) -> Call:
    return Call.of("stack", rule.pattern.text, rule.to.text, axis=axis)


def _problem(origin: Origin, rule: Move, **facts: object) -> Problem:
    facts |= {"rule": rule.call, "modules": (origin.module,), "tensors": (origin.tensor,)}
    return Problem("layout", origin.module, origin.leaf.path, facts)


def _on_a_members_axis(origin: Origin, depth: int) -> Problem | None:
    """The problem with a stack whose entries the model takes from one of the members' own axes."""
    axis, rule = origin.stacked[depth], origin.stack_rules[depth]
    better = _better_axes(origin, axis)
    if not better:
        return None
    # An earlier stack counts its axes before the later ones are added.
    options = [place - sum(later < place for later in origin.stacked[:depth]) for place in better]
    fix = _with_axis(rule, options[0])
    return _problem(origin, rule, cause="stack_axis", axis=axis, better=tuple(better), options=tuple(options), fix=fix)


def _better_axes(origin: Origin, axis: int) -> list[int]:
    """The member's axes, as long as the stack's `axis`, along which the model has the entries instead."""
    as_long = [other for other in origin.axes if origin.shape[other] == origin.shape[axis] > 1]
    if not as_long or (use := origin.use) is None or axis in use.loops:
        return []
    return [other for other in as_long if other in use.loops] or _axes_that_suit_products(origin, use, axis, as_long)


def _axes_that_suit_products(origin: Origin, use: Use, axis: int, others: Sequence[int]) -> list[int]:
    """One einsum over all the experts has no loop, but it must sum over each matrix's inputs and not its outputs."""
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
    return [other for other in others if fits(other)]


def _matrix_axes(origin: Origin) -> tuple[int, int] | None:
    """The leaf's axes that hold a PyTorch linear layer's inputs and its outputs, if it is filled from one."""
    if origin.tensor != "weight" or len(origin.entry.shape) != 2 or origin.states_axes or origin.places is None:
        return None
    if not origin.may_be(LinearConversion):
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
    fix, otherwise = _with_axis(later.rule, 1), as_it_is([origin.tensor]).named(origin.module)
    return _problem(origin, later.rule, cause="nested_stacks", other=earlier.rule.call, fix=fix, otherwise=otherwise)


def _varying_segment(stacked: Value) -> int | None:
    """The place in the file's dotted names where the first two entries of a stack differ."""
    first, second = (entry.sources()[0].split(".") for entry in stacked.inputs[:2])
    pairs = enumerate(zip(first, second, strict=False))
    return next((place for place, (ours, theirs) in pairs if ours != theirs), None)
