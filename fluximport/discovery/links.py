"""The recorded model's name for each of the checkpoint's tensors."""

import itertools
from collections.abc import Mapping

import numpy as np

from fluximport.parity.recording import Array, Recording, sampled
from fluximport.patterns import prefixes, shared_start
from fluximport.tensors import LazyTensor

# A checkpoint may be a 16-bit copy of the model that was recorded.
_ROUNDED = 1e-2


class Links:
    """Links by the values that the trace holds of each tensor.

    Attributes:
        names: the recorded name of each tensor that has one.
        altered: the tensors whose values are not those that the recorded model had under the same name.
    """

    def __init__(self, tensors: Mapping[str, LazyTensor], recording: Recording) -> None:
        self.names: dict[str, str] = {}
        self.altered: list[str] = []
        self._link_by_values(tensors, recording)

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
            if not (tensor.shape in by_shape and tensor.size and tensor.dtype.kind != "c" and tensor.problem is None):
                continue
            ours = sample_of(tensor)
            alike = {other: values for other, values in by_shape[tensor.shape].items() if len(values) == len(ours)}
            errors = np.nan_to_num(np.abs(np.reshape([*alike.values()], (-1, len(ours))) - ours).max(1), nan=np.inf)
            if (least := errors.min(initial=np.inf)) <= _ROUNDED * np.abs(ours).max():
                equal = list(itertools.compress(alike, errors == least))
                free = [other for other in equal if other not in linked] or equal
                self.names[name] = max(free, key=lambda other: len(shared_start([other[::-1], name[::-1]])))
                linked.add(self.names[name])
            elif name in alike:
                self.names[name] = name
                self.altered.append(name)


def sample_of(tensor: LazyTensor) -> Array:
    return np.asarray(tensor.reshape([tensor.size])[sampled(tensor.size)], np.float64)
