"""How a weight is made from the checkpoint's tensors: a source, and a layout for it.

The search compares and counts these descriptions. They compute nothing themselves: each stands for the operations and
steps of `rules`, which an import runs too. The queries of a fused [48, 16] layer, as a [16, 2, 8] kernel, are

    source   Piece("qkv.weight", (48, 16), cuts=((Cut(0, (16, 16, 16)), 0),))     take(slice(0, 16), axis=0)
    layout   Layout(order=(heads, features, inputs))                              reshape(2, 8, 16), transpose(2, 0, 1)
"""

import math
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np

from fluximport.dataflow.factors import Factors, in_leaf_order
from fluximport.dataflow.graph import Shape
from fluximport.discovery.segments import Segment, indices_of
from fluximport.parity.recording import Array
from fluximport.rules.fusion import add_values, join_values, split_value
from fluximport.rules.steps.affine import offset, scale
from fluximport.rules.steps.arithmetic import Stack
from fluximport.rules.steps.resize import pad, take
from fluximport.rules.steps.step import Step, flip, reshape, transpose
from fluximport.rules.values import Value
from fluximport.tensors import LazyTensor, MemoryStorage, Strided, from_array

Read = Callable[[str], Array]


class Cut(NamedTuple):
    """A way to cut a tensor, as `fx.split` does. The sizes are those of the whole parts."""

    axis: int
    sizes: tuple[int, ...]
    groups: int = 1

    def part(self, value: Value, index: int) -> Value:
        # The parts before and after count as one each, so that a cut into many parts costs no more.
        sizes = [sum(self.sizes[:index]), self.sizes[index], sum(self.sizes[index + 1 :])]
        parts = split_value(value, self.axis, [size // self.groups for size in sizes if size], self.groups)
        return parts[1 if index else 0]


class Scale(NamedTuple):
    """A factor that is a power of a size, such as that of a head."""

    size: int
    power: float

    def step(self) -> Step:
        return scale(self.size**self.power)


class Reindex(NamedTuple):
    """The same choice of entries from each head along an axis. An entry may be taken twice."""

    axis: int
    head: int
    indices: tuple[int, ...]

    def steps(self, shape: Shape) -> list[Step]:
        before, after = shape[: self.axis], shape[self.axis + 1 :]
        by_head = reshape(*before, -1, self.head, *after)
        return [by_head, take(self.indices, self.axis + 1), reshape(*before, -1, *after)]


class Padding(NamedTuple):
    """Zeros after each of some equal parts of an axis, such as heads, which bring each part to a length."""

    axis: int
    length: int
    parts: int = 1

    def steps(self, shape: Shape) -> list[Step]:
        before, after = shape[: self.axis], shape[self.axis + 1 :]
        by_part = reshape(*before, self.parts, -1, *after)
        return [by_part, pad(self.length, self.axis + 1), reshape(*before, -1, *after)]


@dataclass(frozen=True)
class Piece:
    """A tensor of the checkpoint, or a part of one."""

    name: str
    whole: Shape
    cuts: tuple[tuple[Cut, int], ...] = ()
    scale: Scale | None = None
    """Set only on the queries among the members of a concatenation."""
    reindex: Reindex | None = None
    padding: Padding | None = None
    """Set only where the zeros lie within an axis of the weight. Those at the end of one belong to the layout."""

    @cached_property
    def shape(self) -> Shape:
        shape = list(self.whole)
        for cut, index in self.cuts:
            shape[cut.axis] = cut.sizes[index]
        if self.reindex:
            shape[self.reindex.axis] = shape[self.reindex.axis] // self.reindex.head * len(self.reindex.indices)
        if self.padding:
            shape[self.padding.axis] = self.padding.parts * self.padding.length
        return tuple(shape)

    @cached_property
    def stored_size(self) -> int:
        """How many of the tensor's elements it takes."""
        return math.prod(replace(self, reindex=None, padding=None).shape)

    @property
    def treatment(self) -> Hashable:
        """All that is done to the tensor."""
        return self.cuts, self.scale, self.reindex, self.padding

    def pieces(self) -> Iterator["Piece"]:
        yield self

    def part(self, cut: Cut, index: int) -> "Piece":
        return replace(self, cuts=(*self.cuts, (cut, index)))

    def overlaps(self, other: "Piece") -> bool:
        """For two pieces of one tensor: whether no set of `fx.split` rules gives both."""
        for (cut, index), (other_cut, other_index) in zip(self.cuts, other.cuts, strict=False):
            if cut != other_cut or index != other_index:
                return cut != other_cut
        return True

    def value(self, read: Read) -> Value:
        value = Value(from_array(read(self.name)), self.name)
        for cut, index in self.cuts:
            value = cut.part(value, index)
        if self.reindex:
            value = value.then(*self.reindex.steps(value.shape))
        if self.padding:
            value = value.then(*self.padding.steps(value.shape))
        return value.then(self.scale.step()) if self.scale else value


@dataclass(frozen=True)
class Combined:
    """Several sources as one. A concatenation is along `axis`, and its members take turns `groups` times."""

    how: Literal["concat", "stack", "sum"]
    members: tuple["Piece | Combined", ...]
    axis: int = 0
    groups: int = 1

    @cached_property
    def shape(self) -> Shape:
        first = self.members[0].shape
        if self.how == "concat":
            return (*first[: self.axis], sum(m.shape[self.axis] for m in self.members), *first[self.axis + 1 :])
        return (len(self.members), *first) if self.how == "stack" else first

    def pieces(self) -> Iterator[Piece]:
        for member in self.members:
            yield from member.pieces()

    def value(self, read: Read) -> Value:
        values = [member.value(read) for member in self.members]
        if self.how == "concat":
            return join_values(values, self.axis, self.groups)
        return Value.of(Stack(0), values) if self.how == "stack" else add_values(values)


Source = Piece | Combined


def mapped(source: Source, change: Callable[[Piece], Source | None]) -> Source | None:
    """The source with each piece changed, or None if one cannot be."""
    if isinstance(source, Piece):
        return change(source)
    members = [mapped(member, change) for member in source.members]
    return None if None in members else replace(source, members=tuple(member for member in members if member))


def names_in(source: Source | None) -> list[str]:
    return list(dict.fromkeys(piece.name for piece in source.pieces())) if source else []


@dataclass(frozen=True)
class Layout:
    """`order` lists the weight's factors as the source stores them. Their sizes are those before any padding."""

    order: Factors
    flipped: tuple[int, ...] = ()
    scale: Scale | None = None
    offset: int = 0
    in_out: bool = False
    """Whether the source is a matrix whose inputs come before its outputs."""
    skipped: int = 0
    """How many of a table's first rows are left out."""
    segments: tuple[Segment, ...] = ()
    """Where the source has each run of the weight's inputs, if no transposition puts them in order."""
    input_axis: int = 0

    def shape(self, rank: int) -> Shape:
        return tuple(math.prod(f.size for f in self.order if f.axis == axis) for axis in range(rank))

    def steps(self, shape: Shape) -> list[Step]:
        """The steps that turn a source into a weight of this shape."""
        stored = [factor for factor in self.order if factor.size > 1]
        unpadded = self.shape(len(shape))
        steps = [
            reshape([factor.size for factor in stored]),
            transpose([stored.index(factor) for factor in in_leaf_order(stored)]),
            reshape(unpadded),
        ]
        if self.flipped:
            steps.append(flip(self.flipped))
        if self.segments:
            steps.append(take(indices_of(self.segments), self.input_axis))
        if self.scale:
            steps.append(self.scale.step())
        if self.offset:
            steps.append(offset(self.offset))
        for axis, (size, wanted) in enumerate(zip(unpadded, shape, strict=True)):
            if size > wanted:
                steps.append(take(slice(self.skipped, self.skipped + wanted), axis))
            elif size < wanted:
                steps.append(pad(wanted, axis))
        return steps


@dataclass(frozen=True)
class Recipe:
    """How one weight is made. A recipe without a source keeps the model's own values."""

    source: Source | None = None
    layout: Layout = Layout(())
    follows: bool = False
    """Set on a bias that comes from the same layer as its matrix."""

    def make(self, shape: Shape, read: Read) -> Array:
        """The values of a weight of this shape."""
        assert self.source is not None
        value = self.source.value(read)
        if isinstance(self.source, Combined):
            # Joining first is a plain copy, and the layout then a view of it. Both at once would be a transposing copy.
            value = Value(from_array(value.tensor.read()), names_in(self.source)[0])
        return _as_array(value.then(*self.layout.steps(shape)).tensor)


def _as_array(tensor: LazyTensor) -> Array:
    """The values of a tensor. Most recipes only rearrange an array that is in memory, and those copy nothing."""
    if isinstance(tensor, Strided) and isinstance(tensor.storage, MemoryStorage):
        return np.ndarray(tensor.shape, tensor.dtype, tensor.storage.data, tensor.offset, tensor.strides)
    return tensor.read()
