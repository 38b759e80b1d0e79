"""Accounting for the tensors that PyTorch read. Outputs alone miss a block whose effect is smaller than rounding.

A tensor that PyTorch read on the way to a compared output is accounted for in one of three ways:

- It reaches a leaf that the JAX outputs depend on.
- One of the user's own rules skips it.
- No leaf takes it, and the JAX program holds it as a constant, as it may a table of sines.

A set of recorded tensors is a mask, in which bit `n` stands for `run.tensors[n]`.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence, Set
from typing import Any, NamedTuple

import numpy as np

from fluximport.parity.recording import Sample, TorchRun, sampled
from fluximport.parity.skips import skipped_names
from fluximport.rules.calls import Call
from fluximport.rules.engine.matching import Matching
from fluximport.rules.model import Slot
from fluximport.rules.rule import Rule
from fluximport.text import listing
from fluximport.verification.twins import Twins
from fluximport.verification.verdict import folded

# Two programs that compute one table differ by no more than this share of its values.
_SAME_TABLE = 1e-5


class TensorFindings(NamedTuple):
    """The parts of a `Verdict` that are about tensors."""

    problems: list[str]
    notes: list[str]
    dropped: list[str]
    unreached: list[str]


class TensorAccount:
    """What the rules do with the tensors of a recorded run.

    Args:
        matching: What all the rules do.
        own_rules: The rules that the user wrote.
        own_matching: What those do by themselves.
    """

    def __init__(
        self, run: TorchRun, twins: Twins, matching: Matching, own_rules: Sequence[Rule], own_matching: Matching
    ) -> None:
        self._run, self._twins, self._matching, self._own_rules = run, twins, matching, own_rules
        self._imported = {name for leaf in matching.leaves for name in leaf.value.sources()}
        left = {name for value in own_matching.state.entries.values() for name in value.sources()}
        self._skipped = own_matching.tensors.keys() - left
        self.imported_mask = self._mask_of(self._imported)
        self.skipped_mask = self._mask_of(self._skipped)

    def masks_of(self, slots: Iterable[Slot]) -> list[int]:
        """For each leaf, the recorded tensors that fill it."""
        sources = {leaf.slot: leaf.value.sources() for leaf in self._matching.leaves}
        bits = {name: 1 << bit for bit, recorded in enumerate(self._run.tensors) for name in self._twins.of(recorded)}
        return [sum({bits.get(name, 0) for name in sources.get(slot, ())}) for slot in slots]

    def findings(self, reads: int, live: Set[Slot], constants: Iterable[Any]) -> TensorFindings:
        """Account for the tensors in the mask `reads`, given the leaves and constants behind the JAX outputs."""
        read = self._run.names(reads)
        accounted = self._sources_of(live) | self._skipped
        missed = [name for name in read if accounted.isdisjoint(self._twins.of(name))]
        built_in = self._held_as_constants(missed, constants)
        dropped, absent = self._lost([name for name in missed if name not in built_in], accounted)
        problems = list(self._problems(dropped, absent))
        notes = list(self._notes(read, dropped, built_in))
        return TensorFindings(problems, notes, [*dropped, *absent], self._unreached(read))

    def _mask_of(self, names: Set[str]) -> int:
        """The recorded tensors that are among these of the checkpoint."""
        return sum(1 << bit for bit, name in enumerate(self._run.tensors) if not names.isdisjoint(self._twins.of(name)))

    def _sources_of(self, slots: Set[Slot]) -> set[str]:
        """The checkpoint's tensors that reach these leaves, or that the import found equal to one that does."""
        matching = self._matching
        names = {name for leaf in matching.leaves if leaf.slot in slots for name in leaf.value.sources()}
        for first, second in matching.must_agree:
            both = {*first.sources(), *second.sources()}
            if both & names:
                names |= both
        # A tensor that a rule splits has not arrived while one of its parts has no leaf.
        return names - {source for name in matching.unused for source in matching.state.entries[name].sources()}

    def _held_as_constants(self, recorded: Sequence[str], constants: Iterable[Any]) -> list[str]:
        """Those of the recorded tensors that no leaf takes, and that are among the JAX program's constants."""
        samples = self._twins.samples
        # A model that has a leaf for a tensor, and uses a copy of its own, would ignore what is imported.
        without_leaf = [
            name for name in recorded if name in samples and self._imported.isdisjoint(self._twins.of(name))
        ]
        arrays = list(constants) if without_leaf else []
        return [name for name in without_leaf if any(_is_sample_of(samples[name], array) for array in arrays)]

    def _lost(self, missed: Sequence[str], accounted: Set[str]) -> tuple[list[str], list[str]]:
        """Of recorded tensors that are not accounted for: their names in the checkpoint, and those that it lacks."""
        dropped = [names[0] for names in map(self._twins.of, missed) if names]
        absent = [name for name in missed if not self._twins.of(name)]
        skipped = skipped_names(absent, self._own_rules)
        absent = [name for name in absent if name not in skipped]
        if not absent:
            return dropped, []
        # The file may store these in another form, as with experts that the model fuses. Then nothing says which
        # of its other tensors they are, so all of those must be accounted for, and must be large enough together.
        dropped += [name for name in self._twins.unlinked if name not in accounted]
        return dropped, [] if self._twins.may_store(absent) else absent

    def _unreached(self, read: Sequence[str]) -> list[str]:
        """The checkpoint's tensors that stand for none of the tensors that were read."""
        twins = [self._twins.of(name) for name in read]
        reached = {name for names in twins for name in names}
        if not all(twins):
            reached.update(self._twins.unlinked)
        return [name for name in self._matching.tensors if name not in reached]

    def _problems(self, dropped: Sequence[str], absent: Sequence[str]) -> Iterator[str]:
        reasons = {
            "no leaf takes that": [name for name in dropped if name not in self._imported],
            "the JAX output does not depend on all of that": [name for name in dropped if name in self._imported],
            "the checkpoint lacks that": absent,
        }
        for reason, names in reasons.items():
            if names:
                yield (
                    f"PyTorch read {folded(names)} on the way to the output, and {reason}. Add what is missing or, "
                    f"if the JAX model rightly does without, say so with the rule {Call.of('skip', names[0]).text()}."
                )

    def _notes(self, read: Sequence[str], dropped: Sequence[str], built_in: Sequence[str]) -> Iterator[str]:
        if rows := {name: self._run.rows[name] for name in read if name in self._run.rows}:
            parts = [f"{total - count} of the {total} in {name}" for name, (count, total) in rows.items()]
            yield f"Rows that the run did not reach: {listing(parts, 4)}."
        if cut := _cut_short(self._matching):
            yield f"The rules import only a part of {folded(cut)}."
        if built_in:
            yield f"The JAX model has its own constant for {folded(built_in)}, which no import changes."
        if skipped := [name for recorded in read for name in self._twins.of(recorded) if name in self._skipped]:
            yield f"PyTorch read {folded(skipped)}, which your rules skip."
        if unused := [name for name in self._matching.unused if name not in dropped]:
            yield f"No leaf takes {folded(unused)}, so an import needs fx.skip for that, or unused='ignore'."


def _is_sample_of(sample: Sample, array: Any) -> bool:
    """Whether an array has a recorded tensor's shape and values. Values that are all one number show nothing."""
    if [size for size in sample.shape if size != 1] != [size for size in array.shape if size != 1]:
        return False
    values, theirs = np.asarray(array).ravel()[sampled(array.size)], np.array(sample.values)
    if len(set(sample.values)) < 2 or values.shape != theirs.shape:
        return False
    return bool(np.abs(values - theirs).max() <= _SAME_TABLE * np.abs(theirs).max())


def _cut_short(matching: Matching) -> list[str]:
    """The checkpoint's tensors of which the leaves hold only a part, such as the first rows of a vocabulary."""
    sizes: Counter[str] = Counter()
    for leaf in matching.leaves:
        for name in leaf.value.sources():
            sizes[name] += leaf.value.tensor.size
    return [name for name, size in sizes.items() if name in matching.tensors and size < matching.tensors[name].size]
