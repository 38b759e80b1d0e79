"""Where the data flow is unknown: layers whose input width only a flattened feature map explains."""

from collections.abc import Iterator, Sequence

from fluximport.rules.engine.layouts.advice import Advice, Call, edit_call
from fluximport.rules.engine.layouts.origin import Origin
from fluximport.rules.layers.attention import Attention
from fluximport.rules.layers.conv import Conv
from fluximport.rules.layers.linear import Linear
from fluximport.rules.layers.norm import BatchNorm, Norm
from fluximport.rules.model import Model, suggests_flatten

_FIRST_RECURRENT = ("weight_ih", "weight_ih_l0")
_REASON = (
    "it may take a flattened feature map, channels last, where PyTorch has channels first. Its width suggests that, "
    "and like=fx.blueprint(model, example_input) would show it."
)


def guesses_from_widths(model: Model, origins: Sequence[Origin]) -> Iterator[Advice]:
    channels, widths = set(), set()
    for slot in model.slots if origins else ():
        layer = model.layers.get(slot.places[0][:-1]) if slot.places else None
        if slot.shape and type(layer) is Conv:
            channels.add(slot.shape[-1])
        # A norm is as wide as its input, so it explains no width.
        if slot.shape and not isinstance(layer, Norm | BatchNorm):
            widths.add(slot.shape[-1])
    for origin in origins:
        layer, entry = origin.layer, origin.entry
        if not isinstance(layer, Linear) or len(entry.shape) != 2:
            continue
        is_projection = isinstance(model.layers.get(origin.leaf.keys[:-2]), Attention)
        is_plain = origin.tensor == "weight" and origin.leaf.inferred and not is_projection
        is_kernel = origin.leaf.keys[-1] == "kernel"
        if not is_kernel or not suggests_flatten(entry.shape[not entry.in_out], channels, widths):
            continue
        if is_plain and type(layer) is Linear and not entry.in_out:
            layout = "'o (c s) -> (s c) o', c=CHANNELS"
            if layer.input_axes > 1:
                layout = "'o (c h w) -> h w c o', c=CHANNELS, h=HEIGHT"
            yield Advice(origin, False, _REASON, Call("linear", f"layout={layout}"), Call("linear"), "not")
        elif is_plain or (origin.tensor in _FIRST_RECURRENT and not origin.is_custom):
            pattern = "(c s) o -> (s c) o" if entry.in_out else "o (c s) -> o (s c)"
            fix = edit_call({origin.tensor: [f"fx.rearrange({pattern!r}, c=CHANNELS)"]})
            yield Advice(origin, False, _REASON, fix, edit_call({origin.tensor: []}), "not")
