"""What the trace says about how PyTorch used each tensor, under the checkpoint's names."""

import math
from collections.abc import Mapping

from fluximport.dataflow.graph import Shape
from fluximport.parity.recording import Recording
from fluximport.parity.weight_uses import RecordedSplit, SumTerm, WeightUses


class RecordedUses:
    """`recorded_names` has the recorded model's name for each tensor that may be used, and `shapes` has its shape."""

    def __init__(self, recording: Recording, recorded_names: Mapping[str, str], shapes: Mapping[str, Shape]) -> None:
        self._shapes = shapes
        self._times = {name: time for time, name in enumerate(recording.run.tensors if recording.run else ())}
        self._recorded: dict[str, str] = {}
        self.in_file: dict[str, str] = {}
        """The checkpoint's first name for each recorded tensor."""
        self._splits: dict[str, list[RecordedSplit]] = {}
        self._sums: dict[str, list[list[SumTerm]]] = {}
        self._joins: dict[str, list[tuple[str, ...]]] = {}

        uses = recording.weight_uses
        for name, recorded in recorded_names.items():
            sample = recording.samples.get(recorded)
            if sample is not None and sample.shape == shapes[name]:
                # The recorder knows tied tensors by their first name.
                self._note_tensor(name, sample.same_as or recorded, uses)
        for names in uses.joins:
            self._note_join([self.in_file[name] for name in names if name in self.in_file])
        for terms in uses.sums:
            self._note_sum([term._replace(name=self.in_file[term.name]) for term in terms if term.name in self.in_file])

    def knows(self, name: str) -> bool:
        """Whether the recorded model had the tensor in the form that the checkpoint has."""
        return name in self._recorded

    def note_alike(self, name: str, like: str) -> None:
        """Let a tensor that is derived from another, element by element, have that one's splits."""
        self._splits[name] = self.splits(like)

    def splits(self, name: str) -> list[RecordedSplit]:
        return self._splits.get(name, [])

    def joins(self, name: str) -> list[tuple[str, ...]]:
        """The groups of tensors that a port may hold as one with this one, each in PyTorch's order of use."""
        return self._joins.get(name, [])

    def sums(self, name: str) -> list[list[SumTerm]]:
        return self._sums.get(name, [])

    def biases(self, name: str) -> list[str]:
        """For each product with a matrix, the vector that PyTorch added to it first."""
        first_name = self.in_file.get(self._recorded.get(name, ""), name)
        found: list[str] = []
        for terms in self.sums(first_name):
            names = [term.name for term in terms]
            following = names[names.index(first_name) + 1 :]
            found += filter(self._is_vector, following[:1])
        return list(dict.fromkeys(found))

    def time_of_reading(self, name: str) -> int:
        """How many other tensors PyTorch had read before this one."""
        return self._times.get(self._recorded.get(name, ""), len(self._times))

    def _note_tensor(self, name: str, recorded: str, uses: WeightUses) -> None:
        self._recorded[name] = recorded
        self.in_file.setdefault(recorded, name)
        lengths = dict(enumerate(self._shapes[name]))
        splits = uses.splits.get(recorded, [])
        self._splits[name] = [split for split in splits if lengths.get(split.axis) == sum(split.sizes)]

    def _note_sum(self, terms: list[SumTerm]) -> None:
        for name in dict.fromkeys(term.name for term in terms):
            self._sums.setdefault(name, []).append(terms)
        # Products that are added up are one product of the joined inputs.
        self._note_join([term.name for term in terms if not self._is_vector(term.name)])

    def _note_join(self, names: list[str]) -> None:
        group = tuple(dict.fromkeys(names))
        for name in group if len(group) > 1 else ():
            self._joins.setdefault(name, []).append(group)

    def _is_vector(self, name: str) -> bool:
        return math.prod(self._shapes[name]) == max(self._shapes[name], default=1)
