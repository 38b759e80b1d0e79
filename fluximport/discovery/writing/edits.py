"""The rules that edit the file before any tensor is claimed: ties, skips, splits, sums and concatenations.

Say the leaf `wq` is the first third of `attn.qkv.weight`, and `up` joins `mlp.gate.weight` and `mlp.up.weight`. Then

    fx.split("attn.qkv", ["attn.q", "attn.k", "attn.v"])
    fx.concat(["mlp.gate", "mlp.up"], "mlp.fused")

come first, and the two entries get the names `attn.q.weight` and `mlp.fused.weight` for their claims.
"""

import string
from collections.abc import Iterator, Sequence, Set
from dataclasses import dataclass, field, replace
from typing import Any

from fluximport.dataflow.graph import Shape
from fluximport.discovery.inventory import Inventory
from fluximport.discovery.recipes import Combined, Cut, Padding, Piece, Reindex, Source
from fluximport.discovery.segments import segments_of
from fluximport.discovery.writing.entries import LeafEntry
from fluximport.discovery.writing.lines import Line, NameAt, step
from fluximport.discovery.writing.notation import listed_indices
from fluximport.discovery.writing.sizes import SizeNames
from fluximport.patterns import is_plain, join, prefixes
from fluximport.rules.calls import Call

# Names for the parts of a split. They only help a reader, and decide nothing.
_LABELS_BY_COUNT = {2: ["first", "second"], 3: ["q", "k", "v"]}
_LABELS_BY_WORD = {"gate_up": ["gate", "up"], "kv": ["k", "v"], "_ih": [*"rzn"], "_hh": [*"rzn"]}
# Each kind of edit may take the results of those before it.
_ORDER = ["split", "edit", "add", "concat"]
_PADDED_LENGTH = "These lengths are this model's. Discover on a toy with the real length of each padded part."


def layer_and_kind(name: str) -> tuple[str, str]:
    """`in_proj_weight` and `fc.weight` are the weights of layers. Any other tensor stands for itself."""
    for kind in ("weight", "bias"):
        if name.endswith((f".{kind}", f"_{kind}")):
            return name[: -len(kind) - 1], f".{kind}"
    return name, ""


@dataclass(eq=False)
class _SplitOrConcat:
    """A split of one tensor, or a concatenation into one."""

    function: str
    before: list[str]
    after: list[str]
    cut: Cut
    rank: int
    entries: dict[int, LeafEntry] = field(default_factory=dict)
    """What each of the results goes on to fill."""
    group_axis: str = ""
    """The name, in the layout of one of the results, of an axis that counts the groups."""

    @property
    def kind(self) -> str:
        return layer_and_kind(self.before[0])[1]

    @property
    def first_entry(self) -> LeafEntry:
        return next(iter(self.entries.values()))

    @property
    def is_on_outputs(self) -> bool:
        return self.cut.axis == int(self.first_entry.notation.layout.in_out)

    @property
    def leaves_check_parts(self) -> bool:
        """Whether every part fills a leaf, whose shape then gives the part's size or shows a wrong one."""
        return len(self.entries) == len(self.cut.sizes)


class Editor:
    """Gives each entry the name of its tensor after the edits, and writes those edits.

    Attributes:
        fixed: The entries whose edits hold a number that may be wrong for a tensor of another shape.
        holds_head_size: Whether an edit holds a number that follows from the size of a head.
    """

    def __init__(
        self, entries: Sequence[LeafEntry], names: Set[str], size_names: SizeNames, *, every_size: bool
    ) -> None:
        """`names` are all the tensors of the file. `every_size` leaves no size for the model to give."""
        self.fixed: list[LeafEntry] = []
        self.holds_head_size = False
        self._names, self._size_names, self._every_size = names, size_names, every_size
        self._owners = dict.fromkeys({*names, *(prefix for name in names for prefix in prefixes(name))}, "")
        """For each name that is taken, the layer that it was made for, or "" if the file has it."""
        self._fusions: dict[str, _SplitOrConcat] = {}
        self._other_edits: dict[str, Line] = {}
        self._used: set[str] = set()
        for entry in entries:
            entry.name = self._edited_name(entry.source, entry)
        for fusion in self._fusions.values():
            if fusion.cut.groups > 1 and not every_size:
                fusion.group_axis = _name_groups(fusion)

    def lines(self, skipped: Set[str]) -> list[Line]:
        """The edits in an order that works, and then a `skip` for each part that fills no leaf."""
        made = [name for fusion in self._fusions.values() for name in fusion.after]
        edits = [*self._fusion_lines((self._names - skipped) | set(made)), *self._other_edits.values()]
        edits.sort(key=lambda line: _ORDER.index(line.function))
        return edits + [Line("skip", (name,)) for name in made if name not in self._used]

    # Naming.

    def _edited_name(self, source: Source, entry: LeafEntry) -> str:
        name = self._name_of_piece(source, entry) if isinstance(source, Piece) else self._name_of_whole(source, entry)
        self._used.add(name)
        return name

    def _name_of_piece(self, piece: Piece, entry: LeafEntry) -> str:
        name = piece.name
        for cut, index in piece.cuts:
            self._used.add(name)
            layer, kind = layer_and_kind(name)
            parts = [part + kind for part in self._new_names(layer, _labels(layer, cut))]
            split = self._fusions.setdefault(name, _SplitOrConcat("split", [name], parts, cut, len(piece.shape)))
            split.entries[index] = entry
            name = parts[index]
        if steps := self._steps_of(piece):
            module, _, tensor = name.rpartition(".")
            comment = _PADDED_LENGTH if piece.padding else ""
            self._other_edits[name] = Line("edit", (module,), (NameAt(0), {tensor: steps}), comment=comment)
        return name

    def _name_of_whole(self, source: Combined, entry: LeafEntry) -> str:
        members = [self._edited_name(member, entry) for member in source.members]
        layer, kind = layer_and_kind(members[0])
        if source.how == "sum":
            name = f"{layer}_sum{kind}"
            terms = [NameAt(position) for position in range(len(members))]
            self._other_edits[name] = Line("add", (*members, name), (terms, NameAt(len(members))))
            return name
        name = self._new_names(layer, ["fused"])[0] + kind
        cut = Cut(source.axis, tuple(member.shape[source.axis] for member in source.members), source.groups)
        self._fusions[name] = _SplitOrConcat("concat", members, [name], cut, len(source.shape), {0: entry})
        return name

    def _new_names(self, layer: str, labels: Sequence[str]) -> list[str]:
        """Names beside the layer's own if those are free and tell it from its neighbours, and otherwise below it."""
        beside = [join(layer.rpartition(".")[0], label) for label in labels]
        is_one_of_several = labels[0].isdigit() or layer[-1:].isdigit() or labels == _LABELS_BY_WORD["_ih"]
        if is_one_of_several or any(self._owners.get(name, layer) != layer for name in beside):
            return [join(layer, label) for label in labels]
        self._owners.update(dict.fromkeys(beside, layer))
        return beside

    # Edits of one tensor.

    def _steps_of(self, piece: Piece) -> list[Call]:
        """The steps that reindex the tensor's heads, pad it, or scale it."""
        steps = []
        if piece.reindex:
            steps += self._reindexing(piece.reindex)
        if piece.padding:
            steps += self._padding(replace(piece, padding=None).shape, piece.padding)
        if piece.scale:
            steps.append(step("scale", self._size_names.head_to_the(piece.scale.power, piece.scale.size)))
            self.holds_head_size |= not self._size_names.is_head_size(piece.scale.size)
        return steps

    def _padding(self, shape: Shape, padding: Padding) -> list[Call]:
        axis, length, parts = padding
        if parts == 1:
            return [step("pad", length, axis=axis)]
        self.holds_head_size |= self._size_names.is_head_size(length)
        before, after = ("i ", "") if axis else ("", " ...")
        flat, by_part = f"{before}(n h){after}", f"{before}n h{after}"
        return [
            step("rearrange", f"{flat} -> {by_part}", h=shape[axis] // parts),
            step("pad", length, axis=axis + 1),
            step("rearrange", f"{by_part} -> {flat}"),
        ]

    def _reindexing(self, reindex: Reindex) -> list[Call]:
        axis, head, indices = reindex
        before, after = ("i ", "") if axis else ("", " ...")
        flat = f"{before}(n h){after}"
        copies = len(indices) // head
        if indices == tuple(range(head)) * copies:
            self.holds_head_size |= not self._size_names.is_head_size(head)
            return [
                step("rearrange", f"{flat} -> {before}n 1 h{after}", h=self._size_names.in_heads(head, head)),
                step("take", [0] * copies, axis=axis + 1),
                step("rearrange", f"{before}n copy h{after} -> {before}(n copy h){after}"),
            ]
        self.holds_head_size = True
        by_head = f"{before}n h{after}"
        return [
            step("rearrange", f"{flat} -> {by_head}", h=head),
            step("take", listed_indices(segments_of(indices)), axis=axis + 1),
            step("rearrange", f"{by_head} -> {flat}"),
        ]

    # Splits and concatenations.

    def _fusion_lines(self, present: Set[str]) -> Iterator[Line]:
        """A rule that names a layer treats its weight and its bias alike. Where they differ, each needs its own."""
        fusions = sorted(self._fusions.values(), key=lambda fusion: fusion.kind == ".bias")
        by_tensor = {(fusion.function, *layer_and_kind(fusion.before[0])): fusion for fusion in fusions}
        covered = set()
        for fusion in fusions:
            if fusion in covered:
                continue
            layer = layer_and_kind(fusion.before[0])[0]
            bias = by_tensor.get((fusion.function, layer, ".bias"))
            has_bias = not present.isdisjoint({f"{layer}.bias", f"{layer}_bias"})
            bias_follows = bias is not None and bias.cut[1:] == fusion.cut[1:] and fusion.is_on_outputs
            names_layer = fusion.kind == ".weight" and (bias_follows or not has_bias)
            if names_layer:
                covered.add(bias)
            yield self._fusion_line(fusion, names_layer)

    def _fusion_line(self, fusion: _SplitOrConcat, names_layer: bool) -> Line:
        names = [*fusion.before, *fusion.after]
        if names_layer:
            names = [layer_and_kind(name)[0] for name in names]
        options = self._size_options(fusion)
        if fusion.cut.axis and fusion.rank == 2 and fusion.is_on_outputs:
            options["stored"] = "in_out"
        elif fusion.cut.axis:
            options["axis"] = fusion.cut.axis
        places = [NameAt(position) for position in range(len(names))]
        arguments = (places[0], places[1:]) if fusion.function == "split" else (places[:-1], places[-1])
        return Line(fusion.function, tuple(names), arguments, options)

    def _size_options(self, fusion: _SplitOrConcat) -> dict[str, Any]:
        """`sizes=` and `groups=`, with as few of this model's numbers as the rule can do with."""
        _, sizes, groups = fusion.cut
        if fusion.group_axis:
            return {"groups": fusion.group_axis}
        if groups > 1:
            return self._sizes_by_group(fusion)
        # Stated sizes must add up to the tensor's length, so they refuse another model by themselves.
        are_known = len(set(sizes)) == 1 or (fusion.leaves_check_parts and not self._every_size)
        return {} if are_known or fusion.function == "concat" else {"sizes": list(sizes)}

    def _sizes_by_group(self, fusion: _SplitOrConcat) -> dict[str, Any]:
        """For parts that take turns: their sizes in one turn, and as many turns as fit."""
        sizes = [size // fusion.cut.groups for size in fusion.cut.sizes]
        head = max(entry.notation.head for entry in fusion.entries.values())
        are_heads = self._size_names.is_head_size(head) and all(size % head == 0 for size in sizes)
        # Groups of several key heads are shards, and a larger model may have more of them or larger ones.
        are_heads &= min(sizes) == head
        # With another ratio of queries to keys, a wrong cut may still add up.
        ratio_is_checked = len(set(sizes)) == 1 or fusion.function == "concat" or fusion.leaves_check_parts
        if are_heads and ratio_is_checked:
            return {"sizes": [self._size_names.in_heads(size, head) for size in sizes], "groups": None}
        if max(sizes) > 1:
            self.fixed += fusion.entries.values()
            self.holds_head_size |= head > 0
        return {"sizes": sizes, "groups": None}


def _labels(layer: str, cut: Cut) -> list[str]:
    count = len(cut.sizes)
    for word, labels in _LABELS_BY_WORD.items():
        if word in layer.rpartition(".")[2].replace("qkv", "") and count == len(labels):
            return labels
    are_experts = set(cut.sizes) == {1} and cut.groups == 1
    if are_experts or count > len(string.ascii_lowercase):
        return [str(number) for number in range(count)]
    return _LABELS_BY_COUNT.get(count, list(string.ascii_lowercase[:count]))


def _name_groups(fusion: _SplitOrConcat) -> str:
    """The name, in the layout of one of the results, of an axis of its leaf that has an entry for each group."""
    # The groups go by the key heads, which come last. A toy may have as many query heads, and the real model more.
    for index, entry in sorted(fusion.entries.items(), reverse=True):
        notation = entry.notation
        if notation.permutation is None and len(notation.before) > fusion.cut.axis:
            outer = notation.before[fusion.cut.axis][0]
            if outer.size == fusion.cut.groups and (outer,) in notation.after:
                entry.notation = replace(notation, groups=outer if index else None)
                return entry.notation.names[outer]
    return ""


def tie_lines(inventory: Inventory, used: Set[str]) -> Iterator[Line]:
    """A rule for each other name of a tensor that is used, so that a file may have either name, or both."""
    wanted = {tensor.original for name, tensor in inventory.tensors.items() if name in used}
    for tensor in inventory.tensors.values():
        if tensor.original in wanted and tensor.name != tensor.original and is_plain(tensor.name):
            yield Line("tie", (tensor.original, tensor.name), (NameAt(1), NameAt(0)))


def skip_lines(unused: Sequence[str], kept: Set[str]) -> list[Line]:
    """One rule for each largest subtree that holds nothing that is kept."""
    holders = {prefix for name in kept for prefix in prefixes(name)} | {""}
    subtrees: dict[str, None] = {}
    for name in unused:
        free = [prefix for prefix in prefixes(name) if prefix not in holders]
        subtrees[free[-1] if free else name] = None
    return [Line("skip", (_as_pattern(subtree),)) for subtree in subtrees]


def _as_pattern(name: str) -> str:
    """The name, with a wildcard for each segment that has a pattern's own characters in it."""
    return ".".join(segment if segment and is_plain(segment) else "*" for segment in name.split("."))
