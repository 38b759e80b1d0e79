"""A rule that changes nothing, and keeps a rule list from a model that its numbers do not suit."""

from collections.abc import Iterator

from fluximport.errors import Problem, RuleError
from fluximport.rules.calls import Call
from fluximport.rules.model import Model
from fluximport.rules.rule import Rule


class ExpectHeadSize(Rule):
    def __init__(self, size: int) -> None:
        super().__init__(Call.of("expect_head_size", size), "")
        if type(size) is not int or size < 1:
            raise RuleError(f"{self!r}: the size is a positive integer")
        self._size = size

    def problems(self, model: Model | None) -> Iterator[Problem]:
        sizes = model.flow.head_sizes if model and model.flow else set()
        facts = {"rule": repr(self), "size": self._size}
        if not sizes:
            yield Problem("layout", facts=facts | {"cause": "unchecked_head_size"})
        elif self._size not in sizes:
            yield Problem("layout", facts=facts | {"cause": "head_size", "sizes": tuple(sorted(sizes))})


def expect_head_size(size: int) -> Rule:
    """Refuse a model that has no attention heads of this size. It guards rules whose numbers follow from the size."""
    return ExpectHeadSize(size)
