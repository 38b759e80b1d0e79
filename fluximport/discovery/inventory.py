"""Every tensor that the search may choose, each with the recorded module that it belongs to.

Besides the checkpoint's own tensors, those are the tied names that the file leaves out, what the user's rules make,
weights that are stored in parts merged into one, and the functions of weights in `derived.py`. A file with
`conv.weight_g`, `conv.weight_v` and a tied head that it omits gives

    conv.weight_g, conv.weight_v     as they are
    conv.weight                      merged from those two, so a model takes either it or them
    head.weight                      another name for the embedding
"""

import re
from collections import Counter
from collections.abc import Iterable, Sequence, Set
from dataclasses import dataclass

from fluximport.checkpoint import Checkpoint
from fluximport.dataflow.execution import working_dtype
from fluximport.discovery.derived import DerivedFrom, DerivedTensor, derived_tensors, function_of
from fluximport.discovery.given import Given
from fluximport.discovery.recipes import Piece, Source
from fluximport.discovery.recorded_uses import RecordedUses
from fluximport.parity.recorded_names import RecordedNames
from fluximport.parity.recording import ROOT, Array, Recording
from fluximport.patterns import is_plain, join, numbers_in, prefixes
from fluximport.rules.derivation import Derivation
from fluximport.rules.edits import StateDict
from fluximport.rules.reparametrizations import find_parts, merge
from fluximport.rules.values import Mismatch
from fluximport.tensors import LazyTensor, is_floating


@dataclass(eq=False)
class Tensor:
    """One tensor that may fill a weight."""

    name: str
    data: LazyTensor
    original: str
    """The first name of the tensor that it is tied to, or its own."""
    is_alias: bool = False
    """Set on a tied name that the file leaves out."""
    owner: str = ROOT
    """The nearest module around it that was called."""
    is_layer: bool = False
    """Whether it is the only matrix of that module, which then presumably applies it to its input."""
    parts: Sequence[str] = ()
    """The tensors that it is merged or derived from, such as a length and a direction."""
    whole: str = ""
    """The merged tensor that it is a part of."""
    derived: DerivedTensor | None = None

    def __post_init__(self) -> None:
        self.piece = Piece(self.name, tuple(self.data.shape))
        self.size = self.data.size
        self.is_float = is_floating(self.data.dtype)

    @property
    def is_readable(self) -> bool:
        """Whether it has values, and a name that a rule can match."""
        return self.size > 0 and self.data.problem is None and is_plain(self.name)


class Inventory:
    """The tensors that the search may choose.

    Attributes:
        tensors: All of them by name, in the order in which PyTorch called their modules.
        usable: Those that can be read, and that none of the user's rules has claimed.
        recorded_names: The recorded model's name for each tensor that has one.
        replaced: The tensors whose values are far from those that the recorded model had under the same name.
        weight_norms: The module of each tensor that is merged from a length and a direction.
    """

    def __init__(self, checkpoint: Checkpoint, recording: Recording, given: Given) -> None:
        identified = RecordedNames(checkpoint, recording.samples)
        self.given = given
        self.recorded_names, self.replaced = identified.names, identified.replaced
        self.weight_norms: dict[str, str] = {}
        self.tensors = {name: Tensor(name, data, original=name) for name, data in checkpoint.items()}
        self._recording = recording
        self._held_as = identified.held_as
        self._places = {name: place for place, name in enumerate(recording.samples)}
        self._other_forms: dict[str, set[str]] = {}
        self._arrays: dict[str, Array] = {}

        self._add_tied_names(checkpoint)
        self._apply_given_edits()
        self._add_merged_tensors()
        self._find_owners()
        self.uses = self._recorded_uses()
        self._add_derived_tensors()
        self._sort_by_first_call()

        self.position = {name: position for position, name in enumerate(self.tensors)}
        readable = [tensor for tensor in self.tensors.values() if tensor.is_readable]
        self.usable = [tensor for tensor in readable if tensor.name not in given.claimed]
        self.given_matrices = [tensor for tensor in readable if tensor.name in given.claimed and tensor.data.ndim > 1]
        self._by_module: dict[str, list[Tensor]] = {}
        self._families: dict[tuple[str, str], list[Tensor]] = {}
        self._index_names()

    def read(self, name: str) -> Array:
        """A tensor's values as PyTorch computed with them."""
        if name not in self._arrays:
            data = self._as_held(name)
            self._arrays[name] = data.read(working_dtype(data.dtype))
        return self._arrays[name]

    def forget(self) -> None:
        """Free what was read."""
        self._arrays.clear()

    def other_forms(self, name: str) -> Set[str]:
        """The tensors that this one is made from, or that are made from it. A model takes either it or those."""
        return self._other_forms.get(name, frozenset())

    def place_in_state_dict(self, name: str) -> int:
        return self._places.get(self.recorded_names.get(name, ""), 0)

    def families(self, tensor: Tensor) -> Iterable[tuple[str, list[Tensor]]]:
        """For each number in its name: the text before it, and the tensors whose names differ only there."""
        for key in _family_keys(tensor.name):
            if len(family := self._families.get(key, [])) > 1 and len({member.data.shape for member in family}) == 1:
                yield key[0], family

    def bias_of(self, name: str) -> Tensor | None:
        """The vector that PyTorch added to a matrix's product."""
        beside = self._by_module.get(_module_of(name), [])
        recorded = [self.tensors[bias] for bias in self.uses.biases(name)]
        if recorded:
            # A matrix that two layers share has a bias in each.
            return next((tensor for tensor in recorded if tensor in beside), recorded[0])
        # The trace has no product for a tensor that did not run, or that the model holds in another form.
        vectors = [tensor for tensor in beside if tensor.data.ndim == 1]
        return vectors[0] if vectors and len(beside) == 2 else None

    def is_stock_attention(self, source: Source) -> bool:
        """Whether the source is of `torch.nn.MultiheadAttention`, whose layout is known for any number of heads."""
        owners = (self.tensors[piece.name].owner for piece in source.pieces())
        return all(self._recording.module(owner).kind == "MultiheadAttention" for owner in owners)

    def _add_tied_names(self, checkpoint: Checkpoint) -> None:
        """Find the tensors that are one, in the file or in the recorded model, and add the omitted names."""
        first_names = {name: sample.same_as or name for name, sample in self._recording.samples.items()}
        originals: dict[object, str] = {}
        for tensor in self.tensors.values():
            tensor.original = originals.setdefault(tensor.data.identity, tensor.name)
            if tensor.name in self.recorded_names and tensor.name not in self.replaced:
                tensor.original = originals.setdefault(first_names[self.recorded_names[tensor.name]], tensor.original)

        in_file = set(self.recorded_names.values())
        omitted = {name: originals[first] for name, first in first_names.items() if first in originals}
        omitted = {name: original for name, original in omitted.items() if name not in in_file}
        for name, original in (omitted | checkpoint.ties).items():
            if name not in self.tensors:
                tied = self.tensors[original]
                self.tensors[name] = Tensor(name, tied.data, tied.original, is_alias=True)
                self.recorded_names[name] = name

    def _apply_given_edits(self) -> None:
        for name in self.given.removed:
            self.tensors.pop(name, None)
        for name, value in self.given.made.items():
            self.tensors[name] = Tensor(name, value.tensor, original=name)

    def _add_merged_tensors(self) -> None:
        """Add the weights that PyTorch stores in parts, merged as an import merges them."""
        state = StateDict({name: tensor.data for name, tensor in self.tensors.items()})
        for parts in list(find_parts(list(self.tensors), self.tensors)):
            if parts.name in self.tensors or not self.given.claimed.isdisjoint(parts.entries):
                continue
            depth = parts.entries[0].count(".") - parts.name.count(".") + 1
            module = ".".join(self._nearest_recorded_name(parts.entries[0]).split(".")[:-depth])
            try:
                merge(state, parts, is_transposed_conv="Transpose" in self._recording.module(module).kind)
            except Mismatch:
                continue
            for name in parts.entries:
                self.tensors[name].whole = parts.name
            self._add(Tensor(parts.name, state.entries[parts.name].tensor, parts.name, parts=parts.entries))
            self.recorded_names[parts.name] = join(module, parts.name.rpartition(".")[2])
            if parts.method == "weight_norm":
                self.weight_norms[parts.name] = parts.module

    def _add(self, made: Tensor) -> None:
        self.tensors[made.name] = made
        self._other_forms[made.name] = set(made.parts)
        for name in made.parts:
            self._other_forms.setdefault(name, set()).add(made.name)

    def _nearest_recorded_name(self, name: str) -> str:
        """Its recorded name or, if the model stores it in another form, one beside its neighbours in the file."""
        if name in self.recorded_names:
            return self.recorded_names[name]
        for prefix in filter(None, prefixes(name)):
            for neighbour, recorded in self.recorded_names.items():
                if neighbour.startswith(f"{prefix}."):
                    module = recorded.split(".")[: -neighbour[len(prefix) :].count(".")]
                    return ".".join(module) + name[len(prefix) :] if module else name
        return name

    def _find_owners(self) -> None:
        modules, made = self._recording.modules, self.given.made
        called = {alias: name for name, module in modules.items() for alias in (name, *module.aliases)}
        held_directly = set()
        for tensor in self.tensors.values():
            name = self._nearest_recorded_name(made[tensor.name].sources()[0] if tensor.name in made else tensor.name)
            tensor.owner = next((called[prefix] for prefix in prefixes(name) if prefix in called), ROOT)
            if called.get(_module_of(name) or ROOT) == tensor.owner:
                held_directly.add(tensor)
        self._find_layers(held_directly)

    def _find_layers(self, held_directly: Set[Tensor]) -> None:
        matrices = [t for t in self.tensors.values() if t.data.ndim > 1 and t.is_float and not t.whole]
        counts = Counter(tensor.owner for tensor in matrices)
        parents = {prefix or ROOT for name in self._recording.modules if name != ROOT for prefix in prefixes(name)}
        for tensor in matrices:
            tensor.is_layer = tensor in held_directly and counts[tensor.owner] == 1 and tensor.owner not in parents

    def _recorded_uses(self) -> RecordedUses:
        free = [t for t in self.tensors.values() if t.is_readable and t.name not in self.given.claimed and not t.whole]
        names = {tensor.name: self.recorded_names[tensor.name] for tensor in free if tensor.name in self.recorded_names}
        return RecordedUses(self._recording, names, {tensor.name: tensor.piece.shape for tensor in free})

    def _add_derived_tensors(self) -> None:
        for name, derived in derived_tensors(self._recording.weight_uses, self.uses.in_file, self.tensors).items():
            parts, anchor = derived.formula.tensors, self.tensors[derived.anchor]
            inputs = [self._as_held(part) for part in parts]
            try:
                data = Derivation(function_of(derived.formula, parts)).forward(inputs)
            except Mismatch:
                continue
            is_alike = data.shape == anchor.data.shape
            is_layer = anchor.is_layer and is_alike
            self._add(Tensor(name, data, name, owner=anchor.owner, is_layer=is_layer, parts=parts, derived=derived))
            if is_alike:
                self.uses.note_alike(name, anchor.name)

    def _as_held(self, name: str) -> LazyTensor:
        data = self.tensors[name].data
        return data.astype(self._held_as[name]) if name in self._held_as else data

    def _sort_by_first_call(self) -> None:
        """By the first call of each tensor's module, and within a module in the order of its state dict."""
        turns: dict[str, int] = {}
        for turn, call in enumerate(self._recording.calls):
            turns.setdefault(call.module, turn)

        def key(tensor: Tensor) -> tuple[int, int]:
            name = tensor.derived.anchor if tensor.derived else tensor.name
            return turns.get(tensor.owner, len(turns)), self.place_in_state_dict(name)

        self.tensors = {tensor.name: tensor for tensor in sorted(self.tensors.values(), key=key)}

    def _index_names(self) -> None:
        for tensor in sorted(self.usable, key=lambda tensor: numbers_in(tensor.name)):
            if tensor.whole:
                continue
            # A fold is a layer of its own, with a weight and a bias. Other functions only lie beside their tensors.
            if tensor.derived is None or tensor.derived.origin is DerivedFrom.FOLD:
                self._by_module.setdefault(_module_of(tensor.name), []).append(tensor)
            for key in _family_keys(tensor.name):
                self._families.setdefault(key, []).append(tensor)


def _module_of(name: str) -> str:
    return name.rpartition(".")[0]


def _family_keys(name: str) -> list[tuple[str, str]]:
    return [(name[: found.start()], name[found.end() :]) for found in re.finditer(r"[0-9]{1,9}(?=\.|$)", name)]
