"""A rule that changes nothing, and keeps a rule list from a model that its numbers do not suit."""

from collections.abc import Iterator
from dataclasses import dataclass

from fluximport.errors import Problem, RuleError
from fluximport.patterns import Pattern
from fluximport.rules.calls import Call
from fluximport.rules.model import Model
from fluximport.rules.rule import Rule


@dataclass(frozen=True, repr=False)
class ExpectHeadSize(Rule):
    size: int

    @property
    def call(self) -> Call:
        return Call.of("expect_head_size", self.size)

    def problems(self, model: Model | None) -> Iterator[Problem]:
        sizes = model.flow.head_sizes if model and model.flow else set()
        facts = {"rule": repr(self), "size": self.size}
        if not sizes:
            yield Problem("layout", facts=facts | {"cause": "unchecked_head_size"})
        elif self.size not in sizes:
            yield Problem("layout", facts=facts | {"cause": "head_size", "sizes": tuple(sorted(sizes))})


def expect_head_size(size: int) -> Rule:
    """Refuse a model that has no attention heads of this size.

    The rule changes nothing. It guards other rules whose numbers follow from the size, and discovery writes it where
    it has to. It needs a blueprint with example inputs as `like`, and is an error without one. An export ignores it.

    Args:
        size: The number of features in one head.

    Returns:
        A rule that checks the model.

    Examples:
        >>> from flax import linen
        >>> like = fx.blueprint(linen.MultiHeadAttention(num_heads=2, use_bias=False), np.ones((1, 3, 8)))
        >>> weights = {"in_proj_weight": np.ones((24, 8)), "out_proj.weight": np.ones((8, 8))}
        >>> fx.import_torch_ckpt(weights, [fx.expect_head_size(4)], like=like)["params"]["query"]["kernel"].shape
        (8, 2, 4)
        >>> fx.import_torch_ckpt(weights, [fx.expect_head_size(64)], like=like)
        Traceback (most recent call last):
        fluximport.errors.RuleError: ...the rules are for attention heads of size 64, and the model's have 4...
    """
    rule = ExpectHeadSize(Pattern(""), size)
    if type(size) is not int or size < 1:
        raise RuleError(f"{rule!r}: the size is a positive integer")
    return rule
