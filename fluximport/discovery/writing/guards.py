"""The rules that refuse a model for which the toy's rules may be wrong.

A toy with one head has `qkv.weight` as q, k, v. With two heads it may be q, q, k, k, v, v or q, k, v, q, k, v, and no
value of the toy says which. Its rules therefore begin with

    fx.expect("h.{i}.qkv.weight", shape=(3 * HEAD, None))

which lets the width and the size of the head change, but not the number of heads. The other guards are for a number
that a rule holds, for a list whose blocks differ, and for blocks that the toy does not have.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from fluximport.dataflow.factors import in_leaf_order, size_of
from fluximport.dataflow.parts import FeatureParts
from fluximport.discovery.axis_orders import longer_than_one
from fluximport.discovery.inventory import Inventory
from fluximport.discovery.recipes import Combined, names_in
from fluximport.discovery.writing.captures import NumberedName
from fluximport.discovery.writing.claims import ClaimLine
from fluximport.discovery.writing.edits import Editor
from fluximport.discovery.writing.entries import LeafEntry
from fluximport.discovery.writing.lines import Line, NameAt
from fluximport.discovery.writing.sizes import Size, SizeNames, stored_shapes
from fluximport.patterns import Pattern, prefixes
from fluximport.rules.model import Model
from fluximport.rules.moves import Moves

_TOO_FEW_HEADS = "The order of more heads did not show. Discover on a toy with 2 key heads and 4 query heads."
_ONE_PART = "The order of more heads or groups did not show. Discover on a toy with at least two of each."
_EQUAL_PARTS = "The order for fewer key heads did not show. Discover on a toy with 2 key heads and 4 query heads."
_HOLDS_A_SIZE = "A rule below holds a size that the model cannot supply. Discover on a toy with the real size."
_IRREGULAR = "These blocks differ in a way that no pattern gives. Discover on a toy with the real number of them."
_ONE_TURN = "The order of more blocks did not show. Discover on a toy with two turns of each scan."
_FUSED_TWICE = "Nothing shows where the keys of a model with other heads begin. Discover on a toy with the real heads."
_REORDERED_PARTS = "Nothing shows where the parts of a larger layer begin. Discover on a toy with the real size."
_ONE_TAP = "The order of a larger kernel did not show. Discover on a toy with the real size of kernel."
_ORDERED_BY_DEVICE = "Fused parts take turns once for each device. Discover on a mesh of the real size."
_NO_GROUPS = "The order with fewer key heads than query heads did not show. Discover on a toy with the real heads."
_FUNCTION_HOLDS_A_SIZE = "The numbers in a function below may depend on this shape."
_NO_INFERENCE = "A layer that the toy did not have needs a rule too."


def shape_guards(
    claims: Sequence[ClaimLine], editor: Editor, inventory: Inventory, size_names: SizeNames
) -> list[Line]:
    """A rule for each tensor whose shape must stay as it is, along some axes."""
    guards = _ShapeGuards(inventory, size_names)
    entries = [entry for claim in claims for entry in claim.entries]
    in_flax_attention = {entry for claim in claims if claim.line.function == "attention" for entry in claim.entries}
    # One block's output projections stand for the others.
    outputs = {each.weight.place: each for each in entries if size_names.head_taken_by(each.weight)}.values()
    for projections in _attention_layers(entries):
        guards.guard_attention(projections, list(outputs), is_flax_layer=in_flax_attention.issuperset(projections))
        guards.guard_fused_attention(projections, entries)
    for entry in entries:
        guards.guard_entry(entry, edit_holds_size=entry in editor.fixed)
        guards.guard_reordered_parts(entry)
        guards.guard_shares(entry)
        guards.guard_padding(entry)
        guards.guard_window(entry)
        guards.guard_function(entry)
    return [*guards.lines(), *_equal_part_guards(entries)]


def _equal_part_guards(entries: Iterable[LeafEntry]) -> Iterator[Line]:
    """A toy may have a key head for each query head, so that its projections take turns in equal parts."""
    for entry in entries:
        is_joined_attention = isinstance(entry.source, Combined) and entry.notation.head and not entry.follows
        if is_joined_attention and entry.notation.needs_equal_parts:
            first, *_, last = entry.source.pieces()
            if first.name != last.name and first.whole == last.whole:
                yield Line("expect", (first.name, last.name), options={"as_large_as": NameAt(1)}, comment=_EQUAL_PARTS)


class _ShapeGuards:
    """Collects the lengths that each of the checkpoint's tensors must have."""

    def __init__(self, inventory: Inventory, size_names: SizeNames) -> None:
        self._inventory, self._size_names = inventory, size_names
        self._shapes: dict[str, list[Size | None]] = {}
        self._comments: dict[str, str] = {}
        self._ratios: list[Line] = []

    def guard_attention(
        self, projections: Sequence[LeafEntry], outputs: Sequence[LeafEntry], *, is_flax_layer: bool
    ) -> None:
        """`projections` make one layer's queries, keys and values, and `outputs` take attention's results."""
        # The stock layers of PyTorch and Flax keep any number of heads in a known order.
        is_known = self._inventory.is_stock_attention(projections[0].source)
        is_known |= is_flax_layer and not any(map(_is_cut, projections))
        if not is_known and _hides_order_of_heads(projections, outputs, self._size_names):
            self._fix_heads(projections, _TOO_FEW_HEADS)
        elif any(entry.notation.fixed_axes for entry in (*projections, *outputs)):
            # Query heads of one total length may fall into other groups, unless the keys keep their length too.
            self._fix_heads(projections, _HOLDS_A_SIZE)

    def guard_fused_attention(self, projections: Sequence[LeafEntry], entries: Sequence[LeafEntry]) -> None:
        """Where one tensor and one leaf each hold queries, keys and values, no shape checks where a rule cuts them.

        Six heads may be 2 + 2 + 2 or 4 + 1 + 1. The inputs of the output projection tell which.
        """
        entry = projections[0]
        if len(projections) > 1 or len(names_in(entry.source)) > 1 or self._inventory.is_stock_attention(entry.source):
            return
        if not _is_cut(entry) and not entry.notation.needs_equal_parts:
            return
        later = [each for each in entries if each.weight.node.results[0] > entry.weight.node.results[0]]
        outputs = [each for each in later if self._size_names.head_taken_by(each.weight)]
        output = min(outputs, key=lambda each: each.weight.node.results[0], default=None)
        if output and self._has_key_head_for_each(entry.first_tensor, output.first_tensor):
            # The three parts are equal, and the rules serve any number of heads for as long as they stay so.
            options = {"as_large_as": NameAt(1), "times": 3}
            names = (entry.first_tensor, output.first_tensor)
            self._ratios.append(Line("expect", names, options=options, comment=_NO_GROUPS))
            return
        self._fix_heads(projections, _FUSED_TWICE)
        if output:
            self._fix(output, _input_axes(output), _FUSED_TWICE, entry.notation.head)

    def _has_key_head_for_each(self, fused: str, output: str) -> bool:
        """Whether the checkpoint itself has both tensors, with three times as many values in the fused one."""
        shapes = stored_shapes(fused, self._inventory) | stored_shapes(output, self._inventory)
        return shapes.keys() == {fused, output} and math.prod(shapes[fused]) == 3 * math.prod(shapes[output])

    def guard_reordered_parts(self, entry: LeafEntry) -> None:
        """Where one leaf has a tensor's parts in another order, no shape checks where a rule cuts them.

        A toy's 5 + 5 may be 7 + 11 in a larger model, unless the model combines the parts feature by feature.
        """
        if entry.follows or entry.notation.head or not entry.weight.uses:
            return  # The guard of its matrix, or of its attention layer, covers it.
        cut = [piece for piece in entry.source.pieces() if piece.cuts]
        names = [piece.name for piece in cut]
        # A rule for unequal parts states their sizes, and experts have an axis of their own.
        cuts = [piece.cuts[-1][0] for piece in cut if names.count(piece.name) > 1]
        axes = {each.axis for each in cuts if min(each.sizes) == max(each.sizes) > 1}
        if axes and not self._size_names.parts_of(entry.weight).combines_parts_feature_by_feature:
            self._fix(entry, axes, _REORDERED_PARTS)

    def guard_shares(self, entry: LeafEntry) -> None:
        """With one key head on each device, parts that take turns by device also seem to take turns by head."""
        if order := _order_by_device(entry, self._inventory, self._size_names):
            self._fix(entry, [order.axis], _HOLDS_A_SIZE)

    def guard_padding(self, entry: LeafEntry) -> None:
        """Parts of twice the length would be padded as twice as many. For heads, `expect_head_size` prevents that."""
        head = entry.notation.head or self._size_names.head_taken_by(entry.weight)
        for piece in entry.source.pieces():
            are_heads = piece.padding and piece.padding.length == head and self._size_names.is_head_size(head)
            if piece.padding and piece.padding.parts > 1 and not are_heads:
                self._fix(entry, [piece.padding.axis], _HOLDS_A_SIZE)

    def guard_window(self, entry: LeafEntry) -> None:
        """A window of length 1 is its own mirror image, and does not show which of its axes is which."""
        window = entry.weight.product.window if entry.weight.product else ()
        is_plain = window == in_leaf_order(window) and not entry.notation.layout.in_out
        if window and (not is_plain or self._size_names.is_flipped(entry.weight)):
            single = [axis for axis, length in enumerate(entry.source.shape) if axis > 1 and length == 1]
            self._fix(entry, single, _ONE_TAP)

    def guard_function(self, entry: LeafEntry) -> None:
        """A number in a function may follow from any of its tensors, as the scale of LoRA does from its rank."""
        for name in names_in(entry.source):
            tensor = self._inventory.tensors[name]
            if tensor.derived and tensor.derived.formula.holds_setting and len(tensor.derived.formula.tensors) > 1:
                for stored, shape in stored_shapes(name, self._inventory).items():
                    self._shapes[stored] = list(shape)
                    self._comments.setdefault(stored, _FUNCTION_HOLDS_A_SIZE)

    def guard_entry(self, entry: LeafEntry, *, edit_holds_size: bool) -> None:
        if edit_holds_size:
            self._fix_fused_axes(entry, _HOLDS_A_SIZE)
        if entry.follows or (entry.notation.head and entry.weight.product):
            return  # The guard of its matrix, or of its attention layer, covers it.
        if _hides_order_of_parts(entry, self._size_names):
            self._fix_fused_axes(entry, _ONE_PART)
        self._fix(entry, entry.notation.fixed_axes, _HOLDS_A_SIZE)

    def _fix(self, entry: LeafEntry, axes: Iterable[int], comment: str, head: int = 0) -> None:
        """Fix these axes of the entry's tensors. With `head`, it is their number of heads that is fixed."""
        for axis in axes:
            for piece in entry.source.pieces():
                for name, shape in stored_shapes(piece.name, self._inventory).items():
                    lengths = self._shapes.setdefault(name, [None] * len(shape))
                    self._comments.setdefault(name, comment)
                    if shape != piece.whole or axis >= len(shape):
                        lengths[:] = shape
                    else:
                        lengths[axis] = self._size_names.in_heads(shape[axis], head)

    def _fix_heads(self, projections: Iterable[LeafEntry], comment: str) -> None:
        for entry in projections:
            self._fix(entry, _output_axes(entry), comment, entry.notation.head)

    def _fix_fused_axes(self, entry: LeafEntry, comment: str) -> None:
        cut_axes = {cut.axis for piece in entry.source.pieces() for cut, _ in piece.cuts}
        joined_axes = {entry.source.axis} if isinstance(entry.source, Combined) else set()
        self._fix(entry, cut_axes | joined_axes or _output_axes(entry), comment)

    def lines(self) -> list[Line]:
        lines = [
            Line("expect", (name,), options={"shape": tuple(shape)}, comment=self._comments[name])
            for name, shape in self._shapes.items()
        ]
        return [*lines, *self._ratios]


def _output_axes(entry: LeafEntry) -> Sequence[int]:
    """The axes of the entry's tensor that may hold its outputs."""
    notation = entry.notation
    return [int(notation.layout.in_out)] if notation.rank == 2 else range(notation.rank)


def _input_axes(entry: LeafEntry) -> Sequence[int]:
    notation = entry.notation
    return [int(not notation.layout.in_out)] if notation.rank == 2 else range(notation.rank)


def _is_cut(entry: LeafEntry) -> bool:
    return any(piece.cuts for piece in entry.source.pieces())


def _attention_layers(entries: Iterable[LeafEntry]) -> list[list[LeafEntry]]:
    """The matrices that make queries, keys or values, in groups that take the same input."""
    layers: dict[object, list[LeafEntry]] = {}
    for entry in entries:
        if entry.weight.product and entry.notation.head:
            layers.setdefault(entry.weight.siblings[0], []).append(entry)
    return list(layers.values())


def _hides_order_of_heads(
    projections: Sequence[LeafEntry], outputs: Sequence[LeafEntry], size_names: SizeNames
) -> bool:
    """Whether a count of 1 among the heads leaves open how PyTorch's heads map to the model's in a larger model."""
    head = max(entry.notation.head for entry in projections)
    key_heads, group = _key_heads_and_group(projections, head)
    counts = (key_heads, group)
    if 1 in counts and any(_may_be_out_of_order(entry, counts, size_names) for entry in (*projections, *outputs)):
        return True

    parts = [size_names.parts_of(entry.weight) for entry in projections]
    takes_turns = group == 1 and _takes_key_heads_in_turns(parts, key_heads, head)
    if not takes_turns and not _has_single_head(projections, parts, counts, head):
        return False
    # PyTorch gives each key head a run of query heads. If the model does too, separate projections need no reordering.
    has_runs = key_heads != group and any(each.has_head_axes(key_heads, group, head) for each in parts)
    return not has_runs or any(map(_has_heads_fused, projections))


def _has_single_head(
    projections: Sequence[LeafEntry], parts: Sequence[FeatureParts], counts: tuple[int, int], head: int
) -> bool:
    """Whether the tensors, the leaves or the model's reshapes count 1 of some kind of head."""
    key_heads, _ = counts
    if (key_heads == 1 and _makes_values(projections)) or any(map(_has_unit_axis, projections)):
        return True
    # Separate projections show their counts, whatever the model does after it has repeated the keys for each query.
    shows_counts = len(projections) >= 3 and not any(map(_has_heads_fused, projections))
    if shows_counts and 1 not in counts:
        return False
    return any(length % head == 0 for each in parts for length in each.single_parts)


def _key_heads_and_group(projections: Sequence[LeafEntry], head: int) -> tuple[int, int]:
    """The number of key heads, and that of the query heads which share each."""
    counts = []
    for entry in projections:
        counts += [piece.shape[_output_axes(entry)[0]] // head for piece in entry.source.pieces()]
    key_heads = max(min(counts), 1)
    return key_heads, max(counts) // key_heads


def _makes_values(projections: Sequence[LeafEntry]) -> bool:
    """False for the first projections of latent attention, whose one rotary key serves all heads in every model."""
    return any(entry.weight.is_value or isinstance(entry.source, Combined) for entry in projections)


def _may_be_out_of_order(entry: LeafEntry, torch_order: tuple[int, int], size_names: SizeNames) -> bool:
    """Whether the layout has an axis of length 1 that it cannot place, or has placed where PyTorch does not."""
    counts = entry.notation.head_counts
    return size_names.is_given_unit_axis(entry.weight) or (len(counts) > 1 and 1 in counts and counts != torch_order)


def _takes_key_heads_in_turns(parts: Sequence[FeatureParts], key_heads: int, head: int) -> bool:
    """With one query head for each key head, only the model's code shows how it would share them among more."""
    return any(each.is_tiled or each.has_head_axes(1, key_heads, head) for each in parts)


def _has_heads_fused(entry: LeafEntry) -> bool:
    """Whether one axis, of the tensor or of the leaf, holds the heads of several projections."""
    return _is_cut(entry) or (isinstance(entry.source, Combined) and entry.notation.is_flat)


def _has_unit_axis(entry: LeafEntry) -> bool:
    """Whether the leaf divides its outputs among several axes, of which one has length 1."""
    outputs = entry.weight.product.outputs if entry.weight.product else ()
    return len(outputs) > 1 and any(factor.size == 1 for factor in outputs)


def _hides_order_of_parts(entry: LeafEntry, size_names: SizeNames) -> bool:
    """Whether fused layers have a single head or group, as those of a state-space model or linear attention may."""
    if entry.weight.product is None:
        return False
    parts = size_names.parts_of(entry.weight)
    is_fused = _is_cut(entry) or isinstance(entry.source, Combined) or parts.is_sliced
    # A part that is longer than all the features is one of tokens, such as the only chunk of a short sequence.
    has_single = any(length <= size_of(entry.weight.product.outputs) for length in parts.single_parts)
    has_single |= _is_cut(entry) and entry.notation.rank == 2 and _has_unit_axis(entry)
    return is_fused and has_single


def head_size_guards(entries: Sequence[LeafEntry], editor: Editor, model: Model) -> list[Line]:
    """The rules for numbers that follow from the size of a head and cannot be written with `HEAD`."""
    heads = {entry.weight.head for entry in entries}
    # A head of 2 is one rotary pair, which both ways of pairing put in the same order.
    is_needed = 2 in heads or editor.holds_head_size or any(entry.notation.holds_head_size for entry in entries)
    if not is_needed or model.flow is None:
        return []
    return [Line("expect_head_size", (), (size,)) for size in sorted(heads & model.flow.head_sizes)]


def mesh_guards(entries: Iterable[LeafEntry], inventory: Inventory, size_names: SizeNames) -> list[Line]:
    """A rule for the axes of the mesh that any fused matrix is ordered for."""
    needed: dict[str, int] = {}
    for entry in entries:
        if order := _order_by_device(entry, inventory, size_names):
            needed |= order.mesh_axes
    return [Line("expect_mesh", (), (needed,), comment=_ORDERED_BY_DEVICE)] if needed else []


class _OrderByDevice(NamedTuple):
    axis: int
    """The axis of the source that holds the fused parts."""
    mesh_axes: dict[str, int]


def _order_by_device(entry: LeafEntry, inventory: Inventory, size_names: SizeNames) -> _OrderByDevice | None:
    """A device that takes its share of a fused matrix apart needs the parts to take turns, once for each device."""
    if entry.weight.product is None or (fusion := _fusion_in(entry, inventory)) is None:
        return None
    axis, groups = fusion
    before = entry.notation.before
    factors = longer_than_one(before[axis]) if axis < len(before) else []
    if not factors:
        return None
    # The tensor's outermost factor runs through the parts. What the leaf has outside it repeats them.
    parts, length = factors[0], entry.weight.shape[factors[0].axis]
    turns = groups * length // (parts.stride * parts.size)
    mesh_axes = size_names.mesh_axes_along(entry.weight, parts.axis)
    is_by_device = mesh_axes and length > turns == math.prod(mesh_axes.values())
    return _OrderByDevice(axis, mesh_axes) if is_by_device else None


def _fusion_in(entry: LeafEntry, inventory: Inventory) -> tuple[int, int] | None:
    """The axis along which the entry's source has several parts, and how often those take turns."""
    source = entry.source
    if isinstance(source, Combined):
        return (source.axis, source.groups) if source.how == "concat" else None
    splits = [] if source.cuts else inventory.uses.splits(source.name)
    # A split into single entries is one of experts, which do not meet.
    return next(((split.axis, 1) for split in splits if split.groups == 1 < max(split.sizes)), None)


def depth_guards(irregular: Iterable[str], unordered: Iterable[str], tensors: Iterable[str]) -> Iterator[Line]:
    """A rule for each of these patterns of blocks, with the number of blocks that the checkpoint has."""
    modules = {module for name in tensors for module in (name, *prefixes(name))}
    comments = dict.fromkeys(irregular, _IRREGULAR) | dict.fromkeys(unordered, _ONE_TURN)
    for blocks, comment in comments.items():
        yield Line("expect", (blocks,), options={"count": len(Pattern(blocks).select(modules))}, comment=comment)


def inference_guards(entries: Iterable[LeafEntry], moves: Moves, model: Model) -> list[Line]:
    """A rule for each list of blocks that has PyTorch's name in the model, where an import would guess a layout."""
    lists: dict[str, None] = {}
    for name in dict.fromkeys(NumberedName.of(entry.first_tensor) for entry in entries):
        if name.numbers and "." in "".join(name.texts[1:]):
            rest_of_segment = name.texts[1].partition(".")[0]
            if model.find(moves.follow(name.through(0) + rest_of_segment).path):
                lists[f"{name.before(0)}*"] = None
    return [Line("expect", (blocks,), options={"inferred": False}, comment=_NO_INFERENCE) for blocks in lists]
