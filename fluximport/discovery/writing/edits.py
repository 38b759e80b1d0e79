"""The rules that edit the file before any tensor is claimed: ties, skips, splits, sums and concatenations."""

import string
from collections.abc import Iterator, Sequence, Set
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from fluximport.discovery.functions import FUNCTIONS, Formula, Function
from fluximport.discovery.inventory import Inventory
from fluximport.discovery.recipes import Cut, Piece, Source
from fluximport.discovery.segments import segments_of
from fluximport.discovery.writing.calls import step
from fluximport.discovery.writing.entries import Entry
from fluximport.discovery.writing.lines import Line, Name
from fluximport.discovery.writing.notation import ONE_HEAD, listed_indices, scale_step, size_comment
from fluximport.patterns import is_plain, join, prefixes
from fluximport.rules.calls import Call, Expression

_LABELS = {2: ["first", "second"], 3: ["q", "k", "v"]}
_HINTED = {"gate_up": ["gate", "up"], "kv": ["k", "v"], "_ih": [*"rzn"], "_hh": [*"rzn"]}


def layer_and_kind(name: str) -> tuple[str, str]:
    """`in_proj_weight` and `fc.weight` are the weights of layers. Any other tensor stands for itself."""
    for kind in ("weight", "bias"):
        if name.endswith((f".{kind}", f"_{kind}")):
            return name[: -len(kind) - 1], f".{kind}"
    return name, ""


@dataclass
class _Fusion:
    """A split or a concatenation of one tensor."""

    function: str
    before: list[str]
    after: list[str]
    cut: Cut
    rank: int
    entries: dict[int, Entry] = field(default_factory=dict)
    """What each of the results goes on to fill."""
    group_axis: str = ""


class Editor:
    """Gives each entry the name of its tensor after the edits.

    `names` are all the tensors of the file. `every_size` leaves no size to `like`.
    """

    def __init__(self, entries: Sequence[Entry], names: Set[str], every_size: bool) -> None:
        self._names = names
        self._owners = dict.fromkeys({*names, *(prefix for name in names for prefix in prefixes(name))}, "")
        self._every_size = every_size
        self._edits: dict[str, _Fusion | Line] = {}
        self._used: set[str] = set()
        for entry in entries:
            entry.name = self._name(entry.source, entry)
        for edit in self._edits.values():
            if isinstance(edit, _Fusion) and edit.cut.groups > 1 and not every_size:
                edit.group_axis = _name_groups(edit)

    def lines(self, skipped: Set[str]) -> list[Line]:
        fusions = [edit for edit in self._edits.values() if isinstance(edit, _Fusion)]
        present = (self._names - skipped) | {name for fusion in fusions for name in fusion.after}
        by_layer = {(fusion.function, *layer_and_kind(fusion.before[0])): fusion for fusion in fusions}
        lines, covered = [], set()
        for edit in sorted(self._edits.values(), key=_stage):
            if isinstance(edit, Line):
                lines.append(edit)
            elif id(edit) not in covered:
                layer, kind = layer_and_kind(edit.before[0])
                bias = by_layer.get((edit.function, layer, ".bias"))
                has_bias = not present.isdisjoint({f"{layer}.bias", f"{layer}_bias"})
                follows = bias is not None and bias.cut[1:] == edit.cut[1:] and self._is_on_outputs(edit)
                is_layer = kind == ".weight" and (follows or not has_bias)
                covered.update([id(bias)] if is_layer else [])
                lines.append(self._line(edit, is_layer))
        spare = [name for fusion in fusions for name in fusion.after if name not in self._used]
        return lines + [Line("skip", (name,)) for name in spare]

    def _name(self, source: Source, entry: Entry) -> str:
        if isinstance(source, Piece):
            name = source.name
            for cut, index in source.cuts:
                self._used.add(name)
                layer, kind = layer_and_kind(name)
                count = len(cut.sizes)
                is_numbered = (set(cut.sizes) == {1} and cut.groups == 1) or count > len(string.ascii_lowercase)
                labels = range(count) if is_numbered else _LABELS.get(count, string.ascii_lowercase[:count])
                labels = next(
                    (words for hint, words in _HINTED.items() if hint in layer[-16:] and count == len(words)), labels
                )
                parts = [part + kind for part in self._new_names(layer, [str(label) for label in labels])]
                fusion = self._edits.setdefault(
                    f"split {name}", _Fusion("split", [name], parts, cut, len(source.shape))
                )
                assert isinstance(fusion, _Fusion)
                fusion.entries[index], name = entry, parts[index]
            if source.reindex or source.scale or source.functions:
                self._edits[f"edit {name}"] = _edit_line(name, source)
        else:
            members = [self._name(member, entry) for member in source.members]
            layer, kind = layer_and_kind(members[0])
            name = f"{layer}_sum{kind}" if source.how == "sum" else self._new_names(layer, ["fused"])[0] + kind
            if source.how == "sum":
                self._edits[name] = Line("add", (*members, name), ([Name(0), Name(1)], Name(2)))
            else:
                cut = Cut(source.axis, tuple(member.shape[source.axis] for member in source.members), source.groups)
                self._edits[name] = _Fusion("concat", members, [name], cut, len(source.shape), {0: entry})
        self._used.add(name)
        return name

    def _new_names(self, layer: str, labels: Sequence[str]) -> list[str]:
        """Names beside the layer's own if those are free, and otherwise below it."""
        beside = [join(layer.rpartition(".")[0], label) for label in labels]
        if (
            labels[0].isdigit()
            or layer[-1:].isdigit()
            or labels[0] == "r"
            or any(self._owners.get(name, layer) != layer for name in beside)
        ):
            return [join(layer, label) for label in labels]
        self._owners.update(dict.fromkeys(beside, layer))
        return beside

    @staticmethod
    def _is_on_outputs(fusion: _Fusion) -> bool:
        return fusion.cut.axis == next(iter(fusion.entries.values())).notation.layout.in_out

    def _line(self, fusion: _Fusion, is_layer: bool) -> Line:
        before, after = ([layer_and_kind(n)[0] if is_layer else n for n in ns] for ns in (fusion.before, fusion.after))
        axis, sizes, groups = fusion.cut
        options: dict[str, Any] = {}
        comment = ""
        if _hides_head_order(fusion):
            options["sizes"], comment = list(sizes), ONE_HEAD
        elif fusion.group_axis:
            options["groups"] = fusion.group_axis
        elif groups > 1 and not self._every_size:
            # A split cannot check the ratio of unequal parts. With both given, any other model is an error.
            is_free = len(set(sizes)) == 1 or fusion.function == "concat"
            options |= {"sizes": [size // groups for size in sizes], "groups": None if is_free else groups}
            comment = size_comment("sizes=" if is_free else "sizes= and groups=") if max(sizes) > groups else ""
        else:
            is_known = len(set(sizes)) == 1 or (not self._every_size and len(fusion.entries) == len(sizes))
            options |= {"sizes": list(sizes)} if fusion.function == "split" and not is_known else {}
            options |= {"groups": groups} if groups > 1 else {}
            held = [f"{option}=" for option in options] + ["the number of parts"] * (max(sizes) == 1)
            comment = size_comment(" and ".join(held)) if held else ""
        if axis and fusion.rank == 2 and self._is_on_outputs(fusion):
            options["stored"] = "in_out"
        elif axis:
            options["axis"] = axis
        places = [Name(at) for at in range(len(before) + len(after))]
        arguments = (places[0], places[1:]) if fusion.function == "split" else (places[:-1], places[-1])
        return Line(fusion.function, (*before, *after), arguments, tuple(options.items()), comment)


def _edit_line(name: str, piece: Piece) -> Line:
    """The rule that computes a function of one tensor, reindexes its heads, or scales it."""
    steps, held = [_function_step(FUNCTIONS[function]) for function in piece.functions], []
    if piece.reindex:
        axis, head, indices = piece.reindex
        before, after = ("i ", "") if axis else ("", " ...")
        flat, by_head = f"{before}(n h){after}", f"{before}n h{after}"
        steps.append(step("rearrange", f"{flat} -> {by_head}", h=head))
        steps.append(step("take", listed_indices(segments_of(indices)), axis=axis + 1))
        steps.append(step("rearrange", f"{by_head} -> {flat}"))
        held.append(f"h={head} and the indices")
    if piece.scale:
        steps.append(scale_step(piece.scale))
        held.append(f"the {piece.scale.size} in the scale")
    module, _, tensor = name.rpartition(".")
    return Line("edit", (module,), (Name(0), {tensor: steps}), (), size_comment(" and ".join(held)) if held else "")


def _function_step(function: Function) -> Call:
    """A function gets the file's dtype, which may have 16 bits."""

    def in_float32(formula: Formula) -> Expression:
        text = f"lambda w: {formula.text.format('w.astype(np.float32)')}"
        return Expression(text, lambda w: formula.compute(w.astype(np.float32)))

    return step("apply", in_float32(function.forward), inverse=in_float32(function.inverse))


def _name_groups(fusion: _Fusion) -> str:
    """The name, in the layout of one of the results, of an axis of its leaf that has an entry for each group."""
    for index, entry in sorted(fusion.entries.items()):
        notation = entry.notation
        if notation.permutation is None and len(notation.before) > fusion.cut.axis:
            outer = notation.before[fusion.cut.axis][0]
            if outer.size == fusion.cut.groups and (outer,) in notation.after:
                entry.notation = replace(notation, groups=outer if index else None)
                return entry.notation.names()[outer]
    return ""


def _hides_head_order(fusion: _Fusion) -> bool:
    entries = fusion.entries.values()
    return any(entry.hides_head_order and (fusion.function == "split" or entry.notation.is_flat) for entry in entries)


def _stage(edit: _Fusion | Line) -> int:
    is_bias = isinstance(edit, _Fusion) and layer_and_kind(edit.before[0])[1] == ".bias"
    return 2 * ["split", "edit", "add", "concat"].index(edit.function) + is_bias


def tie_lines(inventory: Inventory, used: Set[str]) -> Iterator[Line]:
    wanted = {tensor.original for name, tensor in inventory.tensors.items() if name in used}
    for tensor in inventory.tensors.values():
        if tensor.original in wanted and tensor.name != tensor.original and is_plain(tensor.name):
            yield Line("tie", (tensor.original, tensor.name), (Name(1), Name(0)))


def skip_lines(unused: Sequence[str], kept: Set[str]) -> list[Line]:
    """One rule for each largest subtree that holds nothing that is kept."""
    holders = {prefix for name in kept for prefix in prefixes(name)} | {""}
    tops = ([name, *(prefix for prefix in prefixes(name) if prefix not in holders)][-1] for name in unused)
    return [Line("skip", (top if is_plain(top) else _blurred(top),)) for top in dict.fromkeys(tops)]


def _blurred(name: str) -> str:
    """A pattern for a name that has a pattern's own characters in it."""
    return ".".join(segment if segment and is_plain(segment) else "*" for segment in name.split("."))
