"""Finding the name that a user probably meant."""

import difflib
import math
from collections.abc import Iterable, Iterator

from fluximport.rules.engine.matching import Matching
from fluximport.rules.layers.layer_rule import LayerRule
from fluximport.rules.model import Slot, spellings
from fluximport.rules.moves import Fresh
from fluximport.rules.patterns import for_every_block
from fluximport.rules.rule import Rule

_MOST_CANDIDATES = 2000
_LEAST_LIKENESS = 0.6
_TORCH_NAMES = {
    "kernel": "weight",
    "scale": "weight",
    "embedding": "weight",
    "mean": "running_mean",
    "var": "running_var",
}


def _likeness(first: str, second: str) -> float:
    """How alike the segments are in which two names differ. What they share says nothing about a typo."""
    ours, theirs = first.split("."), second.split(".")
    for end in (0, -1):
        while ours and theirs and ours[end] == theirs[end]:
            del ours[end], theirs[end]
    return difflib.SequenceMatcher(None, ".".join(ours), ".".join(theirs)).ratio() if ours or theirs else 0


def _as_torch_name(path: str) -> str:
    parent, dot, leaf = path.rpartition(".")
    return parent + dot + _TORCH_NAMES.get(leaf, leaf)


def nearest_missing(matching: Matching, name: str) -> Slot | None:
    """The unfilled leaf of the same size whose name is a near miss for an unused tensor's."""
    size, wanted = matching.state.entries[name].tensor.size, _as_torch_name(matching.destination(name))

    def likeness(other: str) -> float:
        # A near miss is in the module's name or in the tensor's. With both, a bias would be offered a weight.
        ours, theirs = wanted.rpartition("."), other.rpartition(".")
        return _likeness(wanted, other) if ours[0] == theirs[0] or ours[2] == theirs[2] else 0

    scores = {
        slot: max(likeness(_as_torch_name(spelling)) for spelling in spellings(slot.places[0]))
        for slot in matching.missing[:_MOST_CANDIDATES]
        if math.prod(slot.shape) == size
    }
    best = max(scores, key=scores.__getitem__, default=None)
    return best if best is not None and scores[best] >= _LEAST_LIKENESS else None


def _nearest_to_pattern(pattern: str, names: Iterable[str]) -> str | None:
    """The name that `pattern` nearly is, or is but for leading segments. Indices count as `{i}` on both sides."""
    text = for_every_block(pattern.rpartition("**.")[2])
    scores = {}
    for name in list(dict.fromkeys(for_every_block(name) for name in names if name))[:_MOST_CANDIDATES]:
        tail = ".".join(name.split(".")[-text.count(".") - 1 :]) if "**." in pattern else name
        is_shifted = tail != text and (tail.endswith(f".{text}") or text.endswith(f".{tail}"))
        scores[name] = 1.0 if is_shifted else _likeness(text, tail)
    best = max(scores, key=scores.__getitem__, default=None)
    return best if best is not None and scores[best] >= _LEAST_LIKENESS else None


def describe_idle_rule(matching: Matching, rule: Rule) -> str:
    near = _nearest_to_pattern(rule.pattern_text, (*matching.state.modules(), *matching.unused))
    return f"{rule!r}. The nearest name is {near}." if near else repr(rule)


def suspect_rules(matching: Matching) -> Iterator[str]:
    """Warnings for the rules that matched nothing where that changes the result without leaving anything unused."""
    inferred = (
        [name for leaf in matching.leaves if leaf.inferred for name in leaf.value.entries()]
        if matching.idle_rules
        else []
    )
    for rule in matching.idle_rules:
        if isinstance(rule, Fresh):
            yield f"{rule!r} matched no leaf of the model. It takes the dotted path of a Flax module or leaf."
        elif isinstance(rule, LayerRule) and inferred:
            names = inferred if rule.matches_tensors else [name.rpartition(".")[0] for name in inferred]
            moved = (name for name in names if rule.pattern.match(matching.destination(name)) is not None)
            if near := next(moved, None) or _nearest_to_pattern(rule.pattern_text, names):
                yield (
                    f"{rule!r} matched nothing, and {near} was inferred instead. A layer rule sees the names of the "
                    "file after select= and strip_prefix=, and before any rename."
                )
