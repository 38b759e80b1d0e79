"""The checkpoint's tensors, each linked to the recorded module that holds it."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from fluximport.checkpoint import Checkpoint
from fluximport.dataflow.execution import working_dtype
from fluximport.discovery.functions import FUNCTIONS
from fluximport.discovery.given import Given
from fluximport.discovery.links import Links
from fluximport.discovery.recipes import Piece, Source
from fluximport.parity.recording import ROOT, Array, Recording
from fluximport.patterns import is_plain, join, numbers_in, prefixes
from fluximport.rules.edits import StateDict
from fluximport.rules.reparametrizations import find_parts, merge
from fluximport.rules.values import Mismatch
from fluximport.tensors import LazyTensor, is_floating
from fluximport.verification.twins import Twins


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
    parts: Sequence[str] = ()
    """The tensors that it is merged from, such as a length and a direction. A model takes either it or those."""
    whole: str = ""
    """The merged tensor that it is a part of."""

    def __post_init__(self) -> None:
        self.piece = Piece(self.name, tuple(self.data.shape))
        self.size = self.data.size
        self.is_float = is_floating(self.data.dtype)


class Inventory:
    """`tensors` are in the order that PyTorch used them. They include tied names that the file leaves out."""

    def __init__(self, checkpoint: Checkpoint, recording: Recording, given: Given) -> None:
        self.given = given
        self.links = Links(checkpoint, recording)
        self.weight_norms: dict[str, str] = {}
        """The module of each tensor that is merged from a length and a direction."""
        self._recording = recording
        self._read: dict[str, Array] = {}
        self._held_as = Twins(checkpoint, recording.samples).held_as
        """The dtype that PyTorch rounded each tensor to, where the file has more digits."""
        tensors = {name: Tensor(name, data, original=name) for name, data in checkpoint.items()}
        self._tie(tensors, self.links.names, checkpoint)
        for name in given.removed:
            tensors.pop(name, None)
        tensors |= {name: Tensor(name, value.tensor, original=name) for name, value in given.made.items()}
        self._merge_parts(tensors, self.links.names)
        self._find_owners(list(tensors.values()))

        self.tensors = {tensor.name: tensor for tensor in self._in_order_of_use(tensors.values())}
        self.position = {name: position for position, name in enumerate(self.tensors)}
        readable = [t for t in self.tensors.values() if t.size and t.data.problem is None and is_plain(t.name)]
        self.usable = [tensor for tensor in readable if tensor.name not in given.claimed]
        self.given_matrices = [tensor for tensor in readable if tensor.name in given.claimed and tensor.data.ndim > 1]
        self._by_recorded_name = {self.links.names[t.name]: t for t in self.usable if t.name in self.links.names}
        self._members: dict[str, list[Tensor]] = {}
        self._families: dict[tuple[str, str], list[Tensor]] = {}
        for tensor in sorted(self.usable, key=lambda tensor: numbers_in(tensor.name)):
            if not tensor.whole:
                self._members.setdefault(tensor.name.rpartition(".")[0], []).append(tensor)
                for key in _family_keys(tensor.name):
                    self._families.setdefault(key, []).append(tensor)

    def _find_owners(self, tensors: Sequence[Tensor]) -> None:
        modules, made = self._recording.modules, self.given.made
        called = {alias: name for name, module in modules.items() for alias in (name, *module.aliases)}
        for tensor in tensors:
            name = self.links.nearest(made[tensor.name].sources()[0] if tensor.name in made else tensor.name)
            tensor.owner = next((called[prefix] for prefix in prefixes(name) if prefix in called), ROOT)
            tensor.is_direct = called.get(name.rpartition(".")[0] or ROOT) == tensor.owner
        matrices = [tensor for tensor in tensors if tensor.data.ndim > 1 and tensor.is_float and not tensor.whole]
        counts = Counter(tensor.owner for tensor in matrices)
        parents = {prefix or ROOT for name in modules if name != ROOT for prefix in prefixes(name)}
        for tensor in matrices:
            tensor.is_layer = tensor.is_direct and counts[tensor.owner] == 1 and tensor.owner not in parents

    def _in_order_of_use(self, tensors: Iterable[Tensor]) -> list[Tensor]:
        """By the first call of each tensor's module, and within a module in the order of its state dict."""
        turns: dict[str, int] = {}
        for turn, call in enumerate(self._recording.calls):
            turns.setdefault(call.module, turn)
        stated = {name: number for number, name in enumerate(self._recording.samples)}

        def key(tensor: Tensor) -> tuple[int, int]:
            return turns.get(tensor.owner, len(turns)), stated.get(self.links.names.get(tensor.name, ""), 0)

        return sorted(tensors, key=key)

    def forms_of(self, tensor: Tensor) -> list[Piece]:
        """The tensor as it is, and after each run of functions that PyTorch applied to it."""
        chains = self._recording.weight_functions.get(self.links.names.get(tensor.name, ""), [])
        known = [chain for chain in chains if FUNCTIONS.keys() >= set(chain)]
        return [tensor.piece, *(replace(tensor.piece, functions=chain) for chain in known)]

    def is_stock_attention(self, source: Source) -> bool:
        """Whether the source is of `torch.nn.MultiheadAttention`, whose layout is known for any number of heads."""
        owners = (self.tensors[piece.name].owner for piece in source.pieces())
        return all(self._recording.module(owner).kind == "MultiheadAttention" for owner in owners)

    def vectors_beside(self, name: str) -> list[Tensor]:
        """The other vectors of this one's length in its module."""
        shape = self.tensors[name].data.shape
        beside = self._members.get(name.rpartition(".")[0], []) if len(shape) == 1 else []
        return [tensor for tensor in beside if tensor.name != name and tensor.data.shape == shape and tensor.is_float]

    def read(self, name: str) -> Array:
        if name not in self._read:
            data = self.tensors[name].data
            if name in self._held_as:
                data = data.astype(self._held_as[name])
            self._read[name] = data.read(working_dtype(data.dtype))
        return self._read[name]

    def forget(self) -> None:
        """Free what was read."""
        self._read.clear()

    def families(self, tensor: Tensor) -> Iterable[tuple[str, list[Tensor]]]:
        """For each number in its name: the text before it, and the tensors whose names differ only there."""
        for key in _family_keys(tensor.name):
            if len(family := self._families.get(key, [])) > 1 and len({member.data.shape for member in family}) == 1:
                yield key[0], family

    def bias_of(self, name: str) -> Tensor | None:
        """The bias of the layer that has this weight, by the recorded model's names or else by the file's."""
        for tensors, known_as in ((self._by_recorded_name, self.links.names.get(name, "")), (self.tensors, name)):
            before, word, after = known_as.rpartition("weight")
            if word and "." not in after and (bias := tensors.get(f"{before}bias{after}")):
                return bias if is_plain(bias.name) and bias.name not in self.given.claimed else None
        beside = self._members.get(name.rpartition(".")[0], [])
        return next((tensor for tensor in beside if tensor.data.ndim == 1), None) if len(beside) == 2 else None

    def _tie(self, tensors: dict[str, Tensor], in_trace: dict[str, str], checkpoint: Checkpoint) -> None:
        first = {name: sample.same_as or name for name, sample in self._recording.samples.items()}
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
        """Add the weights that PyTorch stores in parts, merged as an import merges them."""
        state = StateDict({name: tensor.data for name, tensor in tensors.items()})
        for parts in list(find_parts(list(tensors), tensors)):
            if parts.name in tensors or not self.given.claimed.isdisjoint(parts.entries):
                continue
            depth = parts.entries[0].count(".") - parts.name.count(".") + 1
            module = ".".join(self.links.nearest(parts.entries[0]).split(".")[:-depth])
            try:
                merge(state, parts, is_transposed_conv="Transpose" in self._recording.module(module).kind)
            except Mismatch:
                continue
            for name in parts.entries:
                tensors[name].whole = parts.name
            merged = state.entries[parts.name].tensor
            tensors[parts.name] = Tensor(parts.name, merged, original=parts.name, parts=parts.entries)
            in_trace[parts.name] = join(module, parts.name.rpartition(".")[2])
            if parts.method == "weight_norm":
                self.weight_norms[parts.name] = parts.module


def _family_keys(name: str) -> list[tuple[str, str]]:
    return [(name[: found.start()], name[found.end() :]) for found in re.finditer(r"[0-9]{1,9}(?=\.|$)", name)]
