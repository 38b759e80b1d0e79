"""Finding the name that a user probably meant."""

import difflib
import itertools
import math
import re
from collections.abc import Iterable, Iterator
from functools import cached_property

from fluximport.patterns import for_every_block, last_word
from fluximport.rules.engine.matching import Matching
from fluximport.rules.layers.layer_rule import LayerRule
from fluximport.rules.model import Slot, spellings
from fluximport.rules.moves import Fresh
from fluximport.rules.rule import Rule
from fluximport.rules.tensor_edit import TensorEdit

_NUMBER = re.compile(r"(?<![^._])\d+(?![^._])")
_MOST_CANDIDATES = 500
_MOST_SUSPECTS = 50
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


def _layer_word(name: str) -> str:
    return last_word(name.rpartition(".")[0])


def _patterns(names: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(for_every_block(name) for name in names if name))[:_MOST_CANDIDATES]


def _nearest_to_pattern(pattern: str, names: Iterable[str]) -> str | None:
    """The name that `pattern` nearly is, or is but for leading segments. Indices count as `{i}` on both sides."""
    text = for_every_block(pattern.rpartition("**.")[2])
    scores = {}
    for name in names:
        tail = ".".join(name.split(".")[-text.count(".") - 1 :]) if "**." in pattern else name
        is_shifted = tail != text and (tail.endswith(f".{text}") or text.endswith(f".{tail}"))
        scores[name] = 1.0 if is_shifted else _likeness(text, tail)
    best = max(scores, key=scores.__getitem__, default=None)
    return best if best is not None and scores[best] >= _LEAST_LIKENESS else None


class NearNames:
    def __init__(self, matching: Matching) -> None:
        self._matching = matching

    def missing_leaf(self, name: str) -> Slot | None:
        """The unfilled leaf of the same size that has an unused tensor's name, or nearly."""
        wanted = _as_torch_name(self._matching.destination(name))
        module, _, tensor = wanted.rpartition(".")
        word, numbers = _layer_word(wanted), _NUMBER.findall(wanted)

        def likeness(other: str) -> float:
            if other == wanted:
                return 2
            if numbers and _NUMBER.findall(other) not in ([], numbers):
                return 0
            # A layer that has a namesake on the other side belongs to that one, however alike another name is.
            theirs = _layer_word(other)
            if theirs != word and (word in self._words_in_model or theirs in self._words_in_file):
                return 0
            # A near miss is in the module's name or in the tensor's. With both, a bias would be offered a weight.
            return (
                _likeness(wanted, other)
                if module == other.rpartition(".")[0] or tensor == other.rpartition(".")[2]
                else 0
            )

        slots = self._missing_by_size.get(self._matching.state.entries[name].tensor.size, [])[:_MOST_CANDIDATES]
        scores = {
            slot: max(likeness(_as_torch_name(spelling)) for spelling in spellings(slot.places[0])) for slot in slots
        }
        best = max(scores, key=scores.__getitem__, default=None)
        return best if best is not None and scores[best] >= _LEAST_LIKENESS else None

    def for_rule(self, rule: Rule) -> str | None:
        """The name in the file that an unmatched rule nearly matches."""
        return _nearest_to_pattern(rule.pattern_text, self._patterns_in_file)

    def suspect_rules(self, most: int) -> list[str]:
        """Warnings for the rules that matched nothing where that changes the result without leaving anything unused."""
        return list(itertools.islice(self._suspect_rules(), most))

    def _suspect_rules(self) -> Iterator[str]:
        matching = self._matching
        for rule in matching.unmatched_rules:
            if isinstance(rule, Fresh):
                yield f"{rule!r} matched no leaf of the model. It takes the dotted path of a Flax module or leaf."
            elif isinstance(rule, TensorEdit):
                yield f"{rule!r} matched no tensor, and so changed nothing. Check the module's and the tensors' names."
        # Rules that differ only in their indices are one mistake.
        rules = {
            for_every_block(r.pattern_text): r for r in reversed(matching.unmatched_rules) if isinstance(r, LayerRule)
        }
        inferred = [name for leaf in matching.leaves if leaf.inferred for name in leaf.value.entries()] if rules else []
        if not inferred:
            return
        moved = {True: {matching.destination(name): name for name in inferred}}
        moved[False] = {path.rpartition(".")[0]: name.rpartition(".")[0] for path, name in moved[True].items()}
        patterns = {is_tensor: _patterns(names.values()) for is_tensor, names in moved.items()}
        for rule in list(reversed(rules.values()))[:_MOST_SUSPECTS]:
            names = moved[rule.matches_tensors]
            near = next((names[path] for path, _ in rule.pattern.select(names)), None)
            if near := near or _nearest_to_pattern(rule.pattern_text, patterns[rule.matches_tensors]):
                yield (
                    f"{rule!r} matched nothing, and {near} was inferred instead. A layer rule sees the names of the "
                    "file after select= and strip_prefix=, and before any rename."
                )

    @cached_property
    def _patterns_in_file(self) -> list[str]:
        return _patterns([*self._matching.state.modules(), *self._matching.unused])

    @cached_property
    def _missing_by_size(self) -> dict[int, list[Slot]]:
        found: dict[int, list[Slot]] = {}
        for slot in self._matching.missing:
            found.setdefault(math.prod(slot.shape), []).append(slot)
        return found

    @cached_property
    def _words_in_file(self) -> set[str]:
        return {_layer_word(name) for name in self._matching.state.entries}

    @cached_property
    def _words_in_model(self) -> set[str]:
        modules = {slot.places[0][:-1] for slot in self._matching.missing}
        return {last_word(spellings(module[-2:])[-1]) for module in modules}
