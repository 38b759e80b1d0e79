"""Weights that fit their leaves with two axes swapped, as the axes have the same length."""

from collections.abc import Iterator, Sequence
from functools import cached_property

from fluximport.errors import LayoutCause
from fluximport.patterns import prefixes
from fluximport.rules.calls import Call
from fluximport.rules.engine.layouts.origin import Doubt, Origin, as_it_is, edit_with, permutation
from fluximport.rules.layers.conv import Conv, ConvConversion
from fluximport.rules.layers.linear import Einsum, Linear, LinearConversion
from fluximport.rules.rule import Stored
from fluximport.rules.uses import Product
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
    return origin.leaf.inferred or origin.is_custom or isinstance(origin.conversion, LinearConversion)


def _is_square(origin: Origin) -> bool:
    rows, columns = origin.entry.shape[-2:]
    return rows == columns


def _declared(origin: Origin) -> Stored:
    return "in_out" if origin.is_declared_in_out else "out_in"


def _read_as(origin: Origin) -> Stored | None:
    """Which way round the model ends up reading the entry's matrix, if that is known."""
    layer = origin.layer
    # An einsum over stacked weights has batch axes, which its class does not show.
    is_stock = isinstance(layer, Linear) and not (isinstance(layer, Einsum) and origin.stacked)
    has_layout = isinstance(origin.conversion, LinearConversion) and origin.conversion.layout is not None
    if is_stock and not origin.is_custom and not has_layout:
        return _declared(origin)
    if origin.places is None:
        return None
    rows, columns = origin.places[-2:]
    if is_stock and isinstance(layer, Linear):
        inputs = origin.axes[-1] if layer.stores_outputs_first else origin.axes[0]
        return "in_out" if rows == inputs else "out_in"
    use = origin.use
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
        tensors = [origin.tensor for origin in group]
        fix = edit_with({tensor: [Call.of("transpose", 0, 2, 1)] for tensor in tensors})
        yield Doubt(group[0], "square_experts", tensors, fix, as_it_is(tensors), {"read_as": read_as})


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
        if not _has_ambiguous_window(origin) or origin.layer is not None or origin.states_axes:
            continue
        if not (origin.leaf.inferred or origin.is_custom or isinstance(origin.conversion, ConvConversion)):
            continue
        places, use = origin.places, origin.use
        if places is None or use is None:
            continue
        product = next((product for product in use.products if product.window), None)
        if product is None or list(product.window) == places[2:]:
            continue
        is_transposed = _dilates_input(product)
        channels = [*product.inputs, *product.outputs] if is_transposed else [*product.outputs, *product.inputs]
        # The leaf's axis for each of PyTorch's.
        wanted = [*channels, *product.window]
        if sorted(wanted) != sorted(places):
            continue
        steps = [_flip_window(origin)] if is_transposed and not product.is_flipped else []
        steps.append(Call.of("transpose", *(wanted.index(place) for place in places)))
        yield Doubt(origin, "window", ["weight"], edit_with({"weight": steps}), as_it_is(["weight"]))


def _dilates_input(product: Product) -> bool:
    return max(product.input_dilation, default=1) > 1


def dilated_convolutions(origins: Sequence[Origin]) -> Iterator[Doubt]:
    """Convolutions that dilate their input, as a transposed one does and no plain one in PyTorch can."""
    for origin in origins:
        shape, layer = origin.entry.shape, origin.layer
        if len(shape) < 3 or shape[0] % max(shape[1], 1) or origin.states_order:
            continue
        if not (origin.leaf.inferred or origin.is_custom or isinstance(origin.conversion, ConvConversion)):
            continue
        if isinstance(layer, Conv) and layer.dilates_input:
            groups = layer.groups
            input_axis = origin.axes[-2]
        elif layer is None and (use := origin.use) and use.products:
            product = use.products[0]
            if not _dilates_input(product) or product.is_flipped:
                continue
            groups = product.groups
            input_axis = product.inputs[0] if product.inputs else -1
        else:
            continue
        # With unequal numbers of inputs and outputs, only the right kind of convolution has this shape.
        if shape[0] != shape[1] * groups:
            continue
        if layer is not None and origin.leaf.inferred:
            fix = Call.of("conv_transpose")
        else:
            steps = [_flip_window(origin)]
            if origin.places is None or origin.places[0] != input_axis:
                steps.append(Call.of("rearrange", "(g i) o ... -> (g o) i ...", g=groups))
            fix = edit_with({origin.tensor: steps})
        yield Doubt(origin, "dilated", [origin.tensor], fix, as_it_is([origin.tensor]))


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
