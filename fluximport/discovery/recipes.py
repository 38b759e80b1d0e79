"""How a weight is made from the checkpoint's tensors."""

import math
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from fluximport.dataflow.factors import Factors, in_leaf_order
from fluximport.dataflow.graph import Shape
from fluximport.discovery.functions import FUNCTIONS
from fluximport.discovery.segments import Segment, indices_of
from fluximport.parity.recording import Array

Read = Callable[[str], Array]


class Cut(NamedTuple):
    """A way to cut a tensor, as `fx.split` does. The sizes are those of the whole parts."""

    axis: int
    sizes: tuple[int, ...]
    groups: int = 1


class Reindex(NamedTuple):
    """The same choice of entries from each head along an axis. An entry may be taken twice."""

    axis: int
    head: int
    indices: tuple[int, ...]


@dataclass(frozen=True)
class Piece:
    """A tensor of the checkpoint, or a part of one."""

    name: str
    whole: Shape
    cuts: tuple[tuple[Cut, int], ...] = ()
    scale: "Scale | None" = None
    """Set only on the queries among the members of a concatenation."""
    reindex: Reindex | None = None
    functions: tuple[str, ...] = ()
    """What PyTorch computes from the tensor, in order, where the model stores the result."""

    @cached_property
    def shape(self) -> Shape:
        shape = list(self.whole)
        for cut, index in self.cuts:
            shape[cut.axis] = cut.sizes[index]
        if self.reindex:
            shape[self.reindex.axis] = shape[self.reindex.axis] // self.reindex.head * len(self.reindex.indices)
        return tuple(shape)

    @cached_property
    def stored_size(self) -> int:
        """How many of the tensor's elements it takes."""
        return math.prod(replace(self, reindex=None).shape)

    @property
    def treatment(self) -> Hashable:
        """All that is done to the tensor."""
        return self.cuts, self.scale, self.reindex, self.functions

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

    def read(self, read: Read) -> Array:
        array = read(self.name)
        for (axis, sizes, groups), index in self.cuts:
            start = sum(sizes[:index]) // groups
            part = (*[slice(None)] * (axis + 1), slice(start, start + sizes[index] // groups))
            array = _regrouped(_regrouped(array, axis, 1, groups, -1)[part], axis, 2, -1)
        for function in self.functions:
            array = FUNCTIONS[function].forward.compute(array)
        if self.reindex:
            axis, head, indices = self.reindex
            array = _regrouped(_regrouped(array, axis, 1, -1, head).take(indices, axis + 1), axis, 2, -1)
        return array * self.scale.size**self.scale.power if self.scale else array


@dataclass(frozen=True)
class Combined:
    """Several sources as one. `how` is "concat", along `axis` and in turns if there are groups, "stack" or "sum"."""

    how: str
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

    def read(self, read: Read) -> Array:
        arrays = [member.read(read) for member in self.members]
        if self.how != "concat":
            return np.stack(arrays) if self.how == "stack" else np.asarray(np.sum(arrays, axis=0))
        joined = np.concatenate([_regrouped(array, self.axis, 1, self.groups, -1) for array in arrays], self.axis + 1)
        return joined.reshape(self.shape)


Source = Piece | Combined


def _regrouped(array: Array, axis: int, count: int, *sizes: int) -> Array:
    return array.reshape(*array.shape[:axis], *sizes, *array.shape[axis + count :])


def mapped(source: Source, change: Callable[[Piece], Source | None]) -> Source | None:
    """The source with each piece changed, or None if one cannot be."""
    if isinstance(source, Piece):
        return change(source)
    members = [mapped(member, change) for member in source.members]
    return None if None in members else replace(source, members=tuple(member for member in members if member))


def names_in(source: Source | None) -> list[str]:
    return list(dict.fromkeys(piece.name for piece in source.pieces())) if source else []


class Scale(NamedTuple):
    """A factor that is a power of a size, such as that of a head."""

    size: int
    power: float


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


@dataclass(frozen=True)
class Recipe:
    """A recipe without a source keeps the model's own values."""

    source: Source | None = None
    layout: Layout = Layout(())
    follows: bool = False
    """Set on a bias that comes from the same layer as its matrix."""

    def make(self, shape: Shape, read: Read) -> Array:
        assert self.source is not None
        layout = self.layout
        order = [factor for factor in layout.order if factor.size > 1]
        array = self.source.read(read).reshape([factor.size for factor in order])
        array = array.transpose([order.index(factor) for factor in in_leaf_order(order)])
        array = np.flip(array.reshape(layout.shape(len(shape))), layout.flipped)
        if layout.segments:
            array = array.take(indices_of(layout.segments), layout.input_axis)
        if layout.scale:
            array = array * layout.scale.size**layout.scale.power
        if layout.offset:
            array = array + layout.offset
        if array.shape != shape:
            array = array[
                tuple(slice(layout.skipped * (a != b), None) for a, b in zip(array.shape, shape, strict=True))
            ]
            array = array[tuple(map(slice, shape))]
            array = np.pad(array, [(0, wanted - size) for wanted, size in zip(shape, array.shape, strict=True)])
        return np.asarray(array)
