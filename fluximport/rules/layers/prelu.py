"""PReLU."""

from collections.abc import Iterator

from fluximport.rules.layers.kind import Layer, in_flax
from fluximport.rules.layers.layer_rule import Claim, TorchModule
from fluximport.rules.steps.step import reshape
from fluximport.rules.values import Mismatch
from fluximport.text import format_shape


class PReLU(Layer):
    classes = in_flax("PReLU")

    def infer(self, module: TorchModule) -> Iterator[Claim]:
        if (weight := module.take("weight")) is None:
            return
        if weight.tensor.size != 1:
            raise Mismatch(
                f"it has {weight.tensor.size} slopes, and Flax's PReLU has one. Write a layer with a parameter "
                f"named weight, of shape {format_shape(weight.shape)}."
            )
        yield module.claim("negative_slope", weight, reshape())
