"""The checkpoint's tensors, each linked to the recorded module that holds it."""

import itertools
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from fluximport.checkpoint import Checkpoint
from fluximport.discovery.primitives import working_dtype
from fluximport.discovery.recipes import Piece
from fluximport.parity.recording import ROOT, Array, Recording, sampled
from fluximport.patterns import is_plain, join, prefixes
from fluximport.rules.edits import StateDict
from fluximport.rules.reparametrizations import find_parts, merge
from fluximport.rules.values import Misfit
from fluximport.tensors import LazyTensor, is_floating

# A checkpoint may be a 16-bit copy of the model that was recorded.
_ROUNDED = 1e-2


@dataclass(eq=False)
class Tensor:
    name: str
    data: LazyTensor
    owner: str = ROOT
    """The nearest module around it that was called."""
    is_direct: bool = False
    """Whether that module holds it itself."""
    is_layer: bool = False
    """Whether it is the only matrix of that module, which then presumably applies it to its input."""
    original: str = ""
    """The first name of the tensor that it is tied to, or its own."""
    is_alias: bool = False
    """Set on a tied name that the file leaves out."""

    def __post_init__(self) -> None:
        self.piece = Piece(self.name, tuple(self.data.shape))
        self.size = self.data.size
        self.is_float = is_floating(self.data.dtype)


class Inventory:
    """`tensors` are in the order that PyTorch used them. They include tied names that the file leaves out."""

    def __init__(self, checkpoint: Checkpoint, recording: Recording) -> None:
        self._recording = recording
        self._read: dict[str, Array] = {}
        self.weight_norms: list[str] = []
        self.altered: list[str] = []
        """Tensors whose values are not those that the recorded model had under the same name."""
        self.rounded: set[np.dtype[np.generic]] = set()
        """The types of the tensors that may be rounded copies of the recorded model's."""
        tensors = {name: Tensor(name, data, original=name) for name, data in checkpoint.items()}
        in_trace = self._by_values(tensors) if recording.samples else self._by_names(tensors)
        self._tie(tensors, in_trace, checkpoint)
        self._merge_parts(tensors, in_trace)
        called = {alias: name for name, module in recording.modules.items() for alias in (name, *module.aliases)}
        for tensor in tensors.values():
            name = in_trace.get(tensor.name) or _by_neighbours(tensor.name, in_trace)
            tensor.owner = next((called[prefix] for prefix in prefixes(name) if prefix in called), ROOT)
            tensor.is_direct = called.get(name.rpartition(".")[0] or ROOT) == tensor.owner
            tensor.is_layer = tensor.is_direct and tensor.data.ndim > 1
        matrices = Counter(tensor.owner for tensor in tensors.values() if tensor.data.ndim > 1 and tensor.is_float)
        parents = {prefix or ROOT for name in recording.modules if name != ROOT for prefix in prefixes(name)}
        for tensor in tensors.values():
            tensor.is_layer &= matrices[tensor.owner] == 1 and tensor.owner not in parents
        turn = {call.module: number for number, call in reversed(list(enumerate(recording.calls)))}
        stated = {name: number for number, name in enumerate(recording.samples)}
        ordered = sorted(
            tensors.values(),
            key=lambda tensor: (turn.get(tensor.owner, len(turn)), stated.get(in_trace.get(tensor.name, ""), 0)),
        )
        self.tensors = {tensor.name: tensor for tensor in ordered}
        self.usable = [t for t in ordered if t.size and t.data.problem is None and is_plain(t.name)]
        self._families: dict[tuple[str, str], list[Tensor]] = {}
        for tensor in sorted(self.usable, key=lambda tensor: numbers_in(tensor.name)):
            for key in _family_keys(tensor.name):
                self._families.setdefault(key, []).append(tensor)

    def read(self, name: str) -> Array:
        if name not in self._read:
            data = self.tensors[name].data
            self._read[name] = data.read(working_dtype(data.dtype))
        return self._read[name]

    def forget(self) -> None:
        """Free what was read."""
        self._read.clear()

    def families(self, tensor: Tensor) -> Iterable[tuple[str, list[Tensor]]]:
        """For each number in its name: the text before it, and the tensors whose names differ only there."""
        for key in _family_keys(tensor.name):
            if len(family := self._families[key]) > 1 and len({member.data.shape for member in family}) == 1:
                yield key[0], family

    def bias_of(self, name: str) -> Tensor | None:
        before, word, after = name.rpartition("weight")
        if word and "." not in after:
            return self.tensors.get(f"{before}bias{after}")
        beside = [tensor for tensor in self.usable if tensor.name.rpartition(".")[0] == name.rpartition(".")[0]]
        return next((tensor for tensor in beside if tensor.data.ndim == 1), None) if len(beside) == 2 else None

    def _by_values(self, tensors: dict[str, Tensor]) -> dict[str, str]:
        """The recorded model's name for each tensor. Names only choose among equal values."""
        by_shape: dict[tuple[int, ...], list[str]] = {}
        for name, sample in self._recording.samples.items():
            if len(sample.values) == min(np.prod(sample.shape), 8):
                by_shape.setdefault(sample.shape, []).append(name)
        values = {shape: np.array([self._recording.samples[n].values for n in ns]) for shape, ns in by_shape.items()}
        found: dict[str, str] = {}
        for tensor in tensors.values():
            names = by_shape.get(tensor.data.shape, [])
            if not (names and tensor.size and tensor.is_float and tensor.data.problem is None):
                continue
            ours = np.asarray(tensor.data.reshape([tensor.size])[sampled(tensor.size)], np.float64)
            with np.errstate(all="ignore"):
                errors = np.nan_to_num(np.abs(values[tensor.data.shape] - ours).max(1), nan=np.inf)
            if errors.min() <= _ROUNDED * np.abs(ours).max():
                equal = [names[at] for at in np.flatnonzero(errors == errors.min())]
                free = [name for name in equal if len(equal) == 1 or name not in found.values()] or equal
                found[tensor.name] = max(free, key=lambda name: len(shared_start([name[::-1], tensor.name[::-1]])))
                if errors.min():
                    self.rounded.add(tensor.data.dtype)
            elif tensor.name in names:
                found[tensor.name] = tensor.name
                self.altered.append(tensor.name)
        return found

    def _by_names(self, tensors: dict[str, Tensor]) -> dict[str, str]:
        """For an older trace: the names, under the change of prefix that fits most of them."""
        modules = self._recording.modules
        self.rounded.update(tensor.data.dtype for tensor in tensors.values() if tensor.is_float)
        options = [
            {name: join(prefix, name.split(".", dropped)[-1]) for name in tensors}
            for dropped in range(3)
            for prefix in ("", *(name for name in modules if name.count(".") < 2))
        ]
        return max(options, key=lambda names: sum(name.rpartition(".")[0] in modules for name in names.values()))

    def _tie(self, tensors: dict[str, Tensor], in_trace: dict[str, str], checkpoint: Checkpoint) -> None:
        first = {name: sample.same_as or name for name, sample in self._recording.samples.items()}
        for name, module in self._recording.modules.items():
            if module.tied_to and not self._recording.samples:
                first[join(name, "weight")] = first[join(module.tied_to, "weight")] = join(module.tied_to, "weight")
        originals: dict[object, str] = {}
        for tensor in tensors.values():
            key = first.get(in_trace.get(tensor.name, "")) if tensor.name not in self.altered else None
            same_bytes = originals.setdefault(tensor.data.identity, tensor.name)
            tensor.original = originals.setdefault(key, same_bytes) if key else same_bytes
        linked = set(in_trace.values())
        absent = {name: originals[key] for name, key in first.items() if name not in linked and key in originals}
        for name, original in (absent | checkpoint.ties).items():
            if name not in tensors:
                tensors[name] = Tensor(name, tensors[original].data, original=tensors[original].original, is_alias=True)
                in_trace[name] = name

    def _merge_parts(self, tensors: dict[str, Tensor], in_trace: dict[str, str]) -> None:
        """Merge the weights that PyTorch stores in parts, as an import does."""
        state = StateDict({name: tensor.data for name, tensor in tensors.items()})
        for parts in list(find_parts(list(tensors), tensors)):
            if parts.name in tensors:
                continue
            module = in_trace.get(parts.entries[0], parts.entries[0]).rsplit(
                ".", parts.entries[0].count(".") - parts.name.count(".") + 1
            )[0]
            try:
                merge(state, parts, is_transposed_conv="Transpose" in self._recording.module(module).kind)
            except Misfit:
                continue
            for name in parts.entries:
                del tensors[name]
            tensors[parts.name] = Tensor(parts.name, state.entries[parts.name].tensor, original=parts.name)
            in_trace[parts.name] = join(module, parts.name.rpartition(".")[2])
            self.weight_norms += [parts.module] if parts.method == "weight_norm" else []


def shared_start(sequences: Iterable[Sequence[str]]) -> list[str]:
    columns = itertools.takewhile(lambda column: len(set(column)) == 1, zip(*sequences, strict=False))
    return [column[0] for column in columns]


def numbers_in(name: str) -> list[int]:
    return [int(digits) for digits in re.findall(r"[0-9]{1,9}", name)]


def _family_keys(name: str) -> list[tuple[str, str]]:
    return [(name[: found.start()], name[found.end() :]) for found in re.finditer(r"[0-9]{1,9}(?=\.|$)", name)]


def _by_neighbours(name: str, in_trace: dict[str, str]) -> str:
    """A name in the recorded model for a tensor that it lacks, from the linked tensor nearest to it in the file."""
    for prefix in prefixes(name):
        for other, recorded in in_trace.items():
            if prefix and other.startswith(f"{prefix}."):
                below = other[len(prefix) :].count(".")
                return (
                    ".".join(recorded.split(".")[:-below]) + name[len(prefix) :]
                    if recorded.count(".") >= below
                    else name
                )
    return name
