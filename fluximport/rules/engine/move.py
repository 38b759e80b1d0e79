"""Stage 3: `rename` and `stack` move the paths of the claims, and the names of the tensors that are left."""

from typing import NamedTuple

from fluximport.rules.edits import StateDict
from fluximport.rules.engine.claim import Claimed, Item
from fluximport.rules.engine.matching import Request


class MovedClaims(NamedTuple):
    claimed: Claimed
    unclaimed: list[Item]
    """What is left for inference, if that is to run."""


def move(request: Request, state: StateDict, claimed: Claimed) -> MovedClaims:
    left = state.entries.items() if request.infer else ()
    unclaimed = [Item(name, value, "params", None) for name, value in left if name not in claimed.used]
    if not request.moves:
        return MovedClaims(claimed, unclaimed)
    matched = set(claimed.matched)

    def moved(item: Item) -> Item:
        path, positions, rules = request.moves.follow(item.path)
        matched.update(rules)
        return Item(path, item.value, item.collection, item.rule, positions) if rules else item

    unclaimed = list(map(moved, unclaimed))
    failures = [failure._replace(path=request.moves.follow(failure.path).path) for failure in claimed.failures]
    return MovedClaims(
        Claimed(list(map(moved, claimed.items)), failures, claimed.used, matched, claimed.problems), unclaimed
    )
