"""Convolutions that dilate their input, as a transposed one does and no plain one in PyTorch can."""

from collections.abc import Iterator, Sequence

from fluximport.rules.engine.layouts.advice import Advice, Call, edit_call
from fluximport.rules.engine.layouts.origin import Origin
from fluximport.rules.layers.conv import Conv, ConvConversion

_REASON = (
    "the model's convolution dilates its input, so this may be a transposed convolution in PyTorch, whose weight has "
    "the same shape."
)


def dilated_convolutions(origins: Sequence[Origin]) -> Iterator[Advice]:
    for origin in origins:
        shape, rule, layer = origin.entry.shape, origin.leaf.rule, origin.layer
        if len(shape) < 3 or origin.is_edited or origin.is_confirmed:
            continue
        if rule is not None and not isinstance(rule.convert, ConvConversion):
            continue
        if isinstance(layer, Conv):
            groups, is_dilated = layer.groups, layer.dilates_input
        elif layer is None and (use := origin.use) and use.products:
            product = use.products[0]
            groups, is_dilated = product.groups, max(product.input_dilation, default=1) > 1 and not product.is_flipped
        else:
            continue
        if not is_dilated or shape[0] != shape[1] * groups:
            continue
        if layer is not None and rule is None:
            fix, otherwise = Call("conv_transpose"), Call("conv")
        else:
            steps = [f"fx.flip({', '.join(map(str, range(2, len(shape))))})"]
            if layer is not None or origin.places is None or origin.places[0] not in product.inputs:
                steps.append(f"fx.rearrange('(g i) o ... -> (g o) i ...', g={groups})")
            fix, otherwise = edit_call({origin.tensor: steps}), edit_call({origin.tensor: []})
        yield Advice(origin, False, _REASON, fix, otherwise, "not")
