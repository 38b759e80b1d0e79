"""`nnx.LoRA`, alone, around a base module, or inside `nnx.LoRALinear`."""

from dataclasses import dataclass

from fluximport.rules.layers.kind import Layer


@dataclass(frozen=True)
class LoraLayer(Layer):
    classes = ("flax.nnx.LoRA",)
    wrapped_child = "base_module"

    may_be_scaled: bool = False
    """Whether it is other code than Flax's that adds the update, which may multiply it by a number."""
