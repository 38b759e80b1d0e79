"""Embedding tables."""

import re
from collections.abc import Iterator, Mapping

from fluximport.patterns import last_word
from fluximport.rules.calls import Call
from fluximport.rules.layers.kind import Guess, Layer, in_flax
from fluximport.rules.layers.layer_rule import Claim, Conversion, LayerRule, Module, require_rank
from fluximport.rules.rule import Rule

_USUAL_NAMES = re.compile(r"emb|wte|wpe|^shared$|^tok|attention_bias|lookup", re.IGNORECASE)


class _EmbeddingConversion(Conversion):
    def __call__(self, module: Module) -> Iterator[Claim]:
        if (weight := module.take("weight")) is not None:
            require_rank(weight, len(weight.shape) == 2, "rank 2")
            yield module.claim("embedding", weight)

    def leaves(self) -> Mapping[str, str]:
        return {"weight": "embedding"}


def embedding(name: str, *, to: str | None = None) -> Rule:
    """An embedding table: `weight` becomes `embedding`, as it is."""
    return LayerRule(Call.of("embedding", name, to=to), name, to, _EmbeddingConversion())


def looks_like_embedding(module: Module) -> bool:
    weight, bias = module.shapes()
    return len(weight) == 2 and bias is None and bool(_USUAL_NAMES.search(last_word(module.name)))


class Embedding(Layer):
    classes = in_flax("Embed")
    is_embedding = True

    def infer(self, module: Module) -> Iterator[Claim]:
        return _EmbeddingConversion()(module)

    @classmethod
    def draft(cls, module: Module) -> Guess | None:
        if not looks_like_embedding(module):
            return None
        module.take("weight")
        return Guess("embedding", doubt="by its name; or a linear layer with no bias")
