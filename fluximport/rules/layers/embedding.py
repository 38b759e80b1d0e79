"""Embedding tables."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from fluximport.rules.calls import Call
from fluximport.rules.layers.kind import Layer, in_flax
from fluximport.rules.layers.layer_rule import Claim, Conversion, LayerRule, TorchModule, require_rank
from fluximport.rules.rule import Rule


@dataclass(frozen=True)
class _EmbeddingConversion(Conversion):
    def __call__(self, module: TorchModule) -> Iterator[Claim]:
        if (weight := module.take("weight")) is not None:
            require_rank(weight, len(weight.shape) == 2, "rank 2")
            yield module.claim("embedding", weight)

    def leaves(self) -> Mapping[str, str]:
        return {"weight": "embedding"}

    def rule_call(self, name: str, to: str | None) -> Call:
        return Call.of("embedding", name, to=to)


def embedding(name: str, *, to: str | None = None) -> Rule:
    """An embedding table: `weight` becomes `embedding`, as it is.

    Args:
        name: A pattern for the PyTorch module.
        to: The path of the Flax module, if it differs.

    Returns:
        A layer rule.

    Examples:
        >>> params = fx.import_torch_ckpt({"wte.weight": np.ones((100, 4))}, [fx.embedding("wte", to="tokens")])
        >>> params["params"]["tokens"]["embedding"].shape
        (100, 4)
    """
    return LayerRule.of(name, to, _EmbeddingConversion())


class Embed(Layer):
    classes = in_flax("Embed")
    is_embedding = True

    def infer(self, module: TorchModule) -> Iterator[Claim]:
        return _EmbeddingConversion()(module)
