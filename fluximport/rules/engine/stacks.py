"""Telling whether a stack has all its entries."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property

from fluximport.errors import Problem
from fluximport.patterns import prefixes
from fluximport.rules.engine.claim import Item
from fluximport.rules.engine.matching import Request
from fluximport.rules.moves import Position


class Stacks:
    """The indices that each `stack` rule met."""

    def __init__(self, request: Request, items: Iterable[Item]) -> None:
        self._request = request
        numbers: dict[tuple[int, str], set[int]] = {}
        for item in items:
            for position in item.positions:
                numbers.setdefault(position.stack, set()).add(position.number)
        self._spans = {stack: range(min(found), max(found) + 1) for stack, found in numbers.items()}

    def gap(self, path: str, position: Position, members: Mapping[int, Sequence[Item]]) -> Problem | None:
        """The problem with a leaf that has these entries of a stack, if it lacks any."""
        span, rule = self._spans[position.stack], repr(position.rule)
        index = next((number for number in span if number not in members), None)
        if index is None and span.start and self._lacks_zero(members, span.start):
            # With a model, the leaf's shape counts the entries. A later start may be one stage of a pipeline.
            if self._request.model is not None:
                return None
            index = 0
        return None if index is None else Problem("stack_gap", target=path, facts={"rule": rule, "index": index})

    def _lacks_zero(self, members: Mapping[int, Sequence[Item]], start: int) -> bool:
        """Whether the entries are those of a PyTorch list, and the file has nothing at all for its entry 0."""
        first, last = (members[number][0].value.sources()[0].split(".") for number in (start, max(members)))
        places = [
            at for at, segment in enumerate(first) if segment == str(start) and last[at : at + 1] == [str(max(members))]
        ]
        zeros = [".".join([*first[:at], "0"]) for at in places]
        return bool(zeros) and zeros[-1] not in self._in_file

    @cached_property
    def _in_file(self) -> set[str]:
        return {prefix for name in self._request.tensors for prefix in (name, *prefixes(name))}
