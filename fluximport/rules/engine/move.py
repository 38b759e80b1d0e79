"""Stage 3: `rename` and `stack` move the paths of the claims, and the names of the tensors that are left."""

from typing import NamedTuple

from fluximport.rules.edits import StateDict
from fluximport.rules.engine.claim import Claimed, Item
from fluximport.rules.engine.matching import Request


class MovedClaims(NamedTuple):
    """The claims and the other tensors, at their paths after the moves."""

    claimed: Claimed
    unclaimed: list[Item]
    """What is left for inference, if that is to run."""


def move(request: Request, state: StateDict, claimed: Claimed) -> MovedClaims:
    """Run every move on each claim, and on each tensor that inference is to see."""
    left = state.entries.items() if request.infer else ()
    unclaimed = [Item(name, value, "params", None) for name, value in left if name not in claimed.used]
    if not request.moves:
        return MovedClaims(claimed, unclaimed)
    applied: set[int] = set()

    def moved(item: Item) -> Item:
        found = request.moves.follow(item.path)
        applied.update(found.applied)
        return Item(found.path, item.value, item.collection, item.rule, found.positions) if found.applied else item

    items, unclaimed = list(map(moved, claimed.items)), list(map(moved, unclaimed))
    failures = [failure._replace(path=request.moves.follow(failure.path).path) for failure in claimed.failures]
    matched = claimed.matched | {request.moves.rules[at] for at in applied}
    return MovedClaims(Claimed(items, failures, claimed.used, matched, claimed.problems), unclaimed)
