"""The checkpoint's tensors, each linked to the recorded module that holds it."""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from fluximport.checkpoint import Checkpoint
from fluximport.dataflow.execution import working_dtype
from fluximport.discovery.links import Links
from fluximport.discovery.recipes import Piece
from fluximport.parity.recording import ROOT, Array, Recording
from fluximport.patterns import is_plain, join, numbers_in, prefixes
from fluximport.rules.edits import StateDict
from fluximport.rules.reparametrizations import find_parts, merge
from fluximport.rules.values import Mismatch
from fluximport.tensors import LazyTensor, is_floating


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
        self.links = Links(checkpoint, recording)
        tensors = {name: Tensor(name, data, original=name) for name, data in checkpoint.items()}
        in_trace = self.links.names
        self._tie(tensors, in_trace, checkpoint)
        self._merge_parts(tensors, in_trace)
        called = {alias: name for name, module in recording.modules.items() for alias in (name, *module.aliases)}
        for tensor in tensors.values():
            name = self.links.nearest(tensor.name)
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
        self._by_recorded_name = {in_trace[name]: tensor for name, tensor in tensors.items() if name in in_trace}
        self._members: dict[str, list[Tensor]] = {}
        self._families: dict[tuple[str, str], list[Tensor]] = {}
        for tensor in sorted(self.usable, key=lambda tensor: numbers_in(tensor.name)):
            self._members.setdefault(tensor.name.rpartition(".")[0], []).append(tensor)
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
        """The bias of the layer that has this weight, by the recorded model's names or else by the file's."""
        for tensors, known_as in ((self._by_recorded_name, self.links.names.get(name, "")), (self.tensors, name)):
            before, word, after = known_as.rpartition("weight")
            if word and "." not in after and (bias := tensors.get(f"{before}bias{after}")):
                return bias if is_plain(bias.name) else None
        beside = self._members.get(name.rpartition(".")[0], [])
        return next((tensor for tensor in beside if tensor.data.ndim == 1), None) if len(beside) == 2 else None

    def _tie(self, tensors: dict[str, Tensor], in_trace: dict[str, str], checkpoint: Checkpoint) -> None:
        first = {name: sample.same_as or name for name, sample in self._recording.samples.items()}
        for name, module in self._recording.modules.items():
            if module.tied_to and not self._recording.samples:
                first[join(name, "weight")] = first[join(module.tied_to, "weight")] = join(module.tied_to, "weight")
        originals: dict[object, str] = {}
        for tensor in tensors.values():
            key = first.get(in_trace.get(tensor.name, "")) if tensor.name not in self.links.altered else None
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
            depth = parts.entries[0].count(".") - parts.name.count(".") + 1
            module = ".".join(self.links.nearest(parts.entries[0]).split(".")[:-depth])
            try:
                merge(state, parts, is_transposed_conv="Transpose" in self._recording.module(module).kind)
            except Mismatch:
                continue
            for name in parts.entries:
                del tensors[name]
            tensors[parts.name] = Tensor(parts.name, state.entries[parts.name].tensor, original=parts.name)
            in_trace[parts.name] = join(module, parts.name.rpartition(".")[2])
            self.weight_norms += [parts.module] if parts.method == "weight_norm" else []


def _family_keys(name: str) -> list[tuple[str, str]]:
    return [(name[: found.start()], name[found.end() :]) for found in re.finditer(r"[0-9]{1,9}(?=\.|$)", name)]
