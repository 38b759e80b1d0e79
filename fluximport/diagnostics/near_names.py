"""Finding the name that a user probably meant."""

import difflib
import math
import re
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property

from fluximport.errors import Problem
from fluximport.patterns import Pattern, for_every_block, last_word, prefixes
from fluximport.rules.engine.matching import Matching
from fluximport.rules.layers.layer_rule import LayerRule
from fluximport.rules.model import Slot, spellings
from fluximport.rules.rule import Rule

_NUMBER = re.compile(r"(?<![^._])\d+(?![^._])")
_DIGITS = re.compile(r"\d+")
_MOST_CANDIDATES = 500
_MOST_SUSPECTS = 50
_LEAST_LIKENESS = 0.6
# Names whose likeness differs by less than this are equally likely.
_CLEAR_LEAD = 0.1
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


def differ_only_in_numbers(first: str, second: str) -> bool:
    """Such names are no match. If one side counts from 1, `fc2` and `fc0` are left over, and every layer is off."""
    return _DIGITS.sub("#", first) == _DIGITS.sub("#", second)


def _as_torch_name(path: str) -> str:
    parent, dot, leaf = path.rpartition(".")
    return parent + dot + _TORCH_NAMES.get(leaf, leaf)


def _layer_word(name: str) -> str:
    return last_word(name.rpartition(".")[0])


def _are_in_sibling_layers(first: str, second: str) -> bool:
    ours, theirs = first.split("."), second.split(".")
    return ours[:-2] == theirs[:-2] and ours[-1] == theirs[-1]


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


class _InferredNames:
    """The names in the file of what inference took, by their paths after the moves."""

    def __init__(self, by_path: Mapping[str, str]) -> None:
        self._by_path = by_path
        self._patterns = _patterns(by_path.values())

    def of_modules(self) -> "_InferredNames":
        """The same for the modules that hold these tensors."""
        pairs = self._by_path.items()
        return _InferredNames({path.rpartition(".")[0]: name.rpartition(".")[0] for path, name in pairs})

    def nearest_to(self, pattern: Pattern) -> str | None:
        # A common slip is to write a layer rule for the name that a module has after a rename.
        matches = pattern.select(self._by_path)
        renamed = self._by_path[matches[0][0]] if matches else None
        return renamed or _nearest_to_pattern(pattern.text, self._patterns)


class NearNames:
    """Compares the names that a matching left over, in the file, in the model and in the rules."""

    def __init__(self, matching: Matching) -> None:
        self._matching = matching

    def missing_leaves(self, name: str) -> list[Slot]:
        """The unfilled leaves of an unused tensor's size that it may be meant for.

        Those are the leaves with its name, or nearly. If there are none, they are those of the layers beside it.
        """
        wanted = _as_torch_name(self._matching.destination(name))
        slots = self._missing_by_size.get(self._matching.state.entries[name].tensor.size, [])[:_MOST_CANDIDATES]
        names = {slot: [_as_torch_name(spelling) for spelling in spellings(slot.places[0])] for slot in slots}
        scores = {slot: max(self._leaf_likeness(wanted, other) for other in names[slot]) for slot in slots}
        best = max(scores.values(), default=0)
        if best >= _LEAST_LIKENESS:
            return [slot for slot in slots if scores[slot] > best - _CLEAR_LEAD]
        beside = [slot for slot in slots if any(_are_in_sibling_layers(wanted, other) for other in names[slot])]
        return beside if len(beside) > 1 else []

    def _leaf_likeness(self, wanted: str, other: str) -> float:
        """How alike two names are, from 0 to 1. The very same name gets 2, so that no other is as likely."""
        if other == wanted:
            return 2
        numbers = _NUMBER.findall(wanted)
        if numbers and _NUMBER.findall(other) not in ([], numbers):
            return 0
        if differ_only_in_numbers(wanted, other):
            return 0
        # A layer that has a namesake on the other side belongs to that one, however alike another name is.
        ours, theirs = _layer_word(wanted), _layer_word(other)
        if theirs != ours and (ours in self._words_in_model or theirs in self._words_in_file):
            return 0
        module, _, tensor = wanted.rpartition(".")
        other_module, _, other_tensor = other.rpartition(".")
        if self.are_separate_parts(module, other_module):
            return 0
        # A near miss is in the module's name or in the tensor's. With both, a bias would be offered a weight.
        return _likeness(wanted, other) if module == other_module or tensor == other_tensor else 0

    def are_separate_parts(self, in_file: str, in_model: str) -> bool:
        """Whether two paths branch into parts that one side has both of, such as `encoder` and `decoder`."""
        ours, theirs = in_file.split("."), in_model.split(".")
        # A path that only has more segments in front is the same part in a wrapper.
        shorter, longer = sorted((in_file, in_model), key=len)
        if not shorter or f".{longer}".endswith(f".{shorter}"):
            return False
        for depth, (our_segment, their_segment) in enumerate(zip(ours, theirs, strict=False), 1):
            if our_segment != their_segment:
                our_part, their_part = ".".join(ours[:depth]), ".".join(theirs[:depth])
                model = self._matching.request.model
                is_in_model = model is not None and bool(model.find(our_part))
                return is_in_model or their_part in self._modules_in_file
        return False

    @cached_property
    def _modules_in_file(self) -> set[str]:
        """The file's modules, by the paths that they are bound for."""
        paths = map(self._matching.destination, self._matching.state.entries)
        return {module for path in paths for module in prefixes(path)}

    def for_rule(self, rule: Rule) -> str | None:
        """The name in the file that an unmatched rule nearly matches."""
        return _nearest_to_pattern(rule.pattern.text, self._patterns_in_file)

    def misspelt_rules(self) -> Iterator[Problem]:
        """The layer rules that matched nothing, and nearly name a layer that inference filled in its own way."""
        # Rules that differ only in their indices are one mistake.
        suspects: dict[str, LayerRule] = {}
        for rule in self._matching.unmatched_rules:
            if isinstance(rule, LayerRule) and rule.differs_from_inference:
                suspects.setdefault(for_every_block(rule.pattern.text), rule)
        if not suspects:
            return
        inferred = [name for leaf in self._matching.leaves if leaf.inferred for name in leaf.value.entries()]
        tensors = _InferredNames({self._matching.destination(name): name for name in inferred})
        modules = tensors.of_modules()
        for rule in list(suspects.values())[:_MOST_SUSPECTS]:
            names = tensors if rule.matches_tensors else modules
            if near := names.nearest_to(rule.pattern):
                yield Problem("idle_rule", near, facts={"rule": repr(rule)})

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
