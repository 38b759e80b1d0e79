"""The recorded model's name for each of the checkpoint's tensors."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from fluximport.parity.recording import Array, Recording, sampled
from fluximport.patterns import join, prefixes
from fluximport.tensors import LazyTensor, is_floating

# A checkpoint may be a 16-bit copy of the model that was recorded.
_ROUNDED = 1e-2


class Links:
    """By the values that the trace holds of each tensor, if it has them.

    Attributes:
        names: the recorded name of each tensor that has one.
        altered: the tensors whose values are not those that the recorded model had under the same name.
        rounded: the types of the tensors that may be rounded copies of the recorded model's.
    """

    def __init__(self, tensors: Mapping[str, LazyTensor], recording: Recording) -> None:
        self.names: dict[str, str] = {}
        self.altered: list[str] = []
        self.rounded: set[np.dtype[Any]] = set()
        if recording.samples:
            self._link_by_values(tensors, recording)
        else:
            self._link_by_names(tensors, recording)

    def nearest(self, name: str) -> str:
        """Its recorded name or, if the model stores it in another form, one beside its neighbours in the file."""
        if name in self.names:
            return self.names[name]
        for prefix in filter(None, prefixes(name)):
            for other, recorded in self.names.items():
                if other.startswith(f"{prefix}."):
                    module = recorded.split(".")[: -other[len(prefix) :].count(".")]
                    return ".".join(module) + name[len(prefix) :] if module else name
        return name

    def _link_by_values(self, tensors: Mapping[str, LazyTensor], recording: Recording) -> None:
        """Names only choose among equal values."""
        by_shape: dict[tuple[int, ...], dict[str, tuple[float, ...]]] = {}
        for name, sample in recording.samples.items():
            by_shape.setdefault(sample.shape, {})[name] = sample.values
        linked: set[str] = set()
        for name, tensor in tensors.items():
            if not (tensor.shape in by_shape and tensor.size and is_floating(tensor.dtype) and tensor.problem is None):
                continue
            ours = sample_of(tensor)
            alike = {other: values for other, values in by_shape[tensor.shape].items() if len(values) == len(ours)}
            errors = np.nan_to_num(np.abs(np.reshape([*alike.values()], (-1, len(ours))) - ours).max(1), nan=np.inf)
            if (least := errors.min(initial=np.inf)) <= _ROUNDED * np.abs(ours).max():
                equal = list(itertools.compress(alike, errors == least))
                free = [other for other in equal if other not in linked] or equal
                self.names[name] = max(free, key=lambda other: len(shared_start([other[::-1], name[::-1]])))
                linked.add(self.names[name])
                self.rounded.update([tensor.dtype] if least else [])
            elif name in alike:
                self.names[name] = name
                self.altered.append(name)

    def _link_by_names(self, tensors: Mapping[str, LazyTensor], recording: Recording) -> None:
        """For an older trace: under the change of prefix that fits most names."""
        modules = recording.modules
        options = (
            {name: join(prefix, name.split(".", dropped)[-1]) for name in tensors}
            for dropped in range(3)
            for prefix in ("", *(name for name in modules if name.count(".") < 2))
        )
        self.names = max(options, key=lambda names: sum(name.rpartition(".")[0] in modules for name in names.values()))
        self.rounded = {tensor.dtype for tensor in tensors.values() if is_floating(tensor.dtype)}


def sample_of(tensor: LazyTensor) -> Array:
    return np.asarray(tensor.reshape([tensor.size])[sampled(tensor.size)], np.float64)


def shared_start(sequences: Iterable[Sequence[str]]) -> list[str]:
    columns = itertools.takewhile(lambda column: len(set(column)) == 1, zip(*sequences, strict=False))
    return [column[0] for column in columns]
