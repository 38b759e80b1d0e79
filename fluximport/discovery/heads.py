"""What a port may do to the heads of attention before it stores them: repeat them, pair or scale their features."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from fluximport.dataflow.factors import size_of
from fluximport.discovery.features import RotaryPairs
from fluximport.discovery.joins import in_parts
from fluximport.discovery.recipes import Combined, Cut, Piece, Reindex, Scale, Source
from fluximport.discovery.weights import MatrixUse, ModelWeight
from fluximport.parity.weight_uses import RecordedSplit


def repeated_heads(piece: Piece, product: MatrixUse, head: int) -> Iterator[Piece]:
    """A matrix with each head repeated, as a server does where shards outnumber key heads.

    `head` is the size of the model's heads, which may be the matrix's own with padding.
    """
    count = size_of(product.outputs) // head
    for axis in _output_axes(piece, product):
        outputs = piece.shape[axis]
        sizes = [head] if outputs % head == 0 else range(head // 2, head)
        for size in (size for size in sizes if size and outputs % size == 0):
            times, remainder = divmod(count, outputs // size)
            if times > 1 and not remainder:
                yield _repeated(piece, axis, size, times)


def with_repeated_keys(projections: Sequence[Piece], product: MatrixUse, head: int) -> Iterator[Combined]:
    """Queries, keys and values joined into one matrix, with each head of the last two repeated."""
    queries, keys, values = sorted(projections, key=lambda piece: -math.prod(piece.shape))
    for axis in _output_axes(queries, product):
        if keys.shape == values.shape and axis in _output_axes(keys, product) and keys.shape[axis] % head == 0:
            times, remainder = divmod(size_of(product.outputs) - queries.shape[axis], 2 * keys.shape[axis])
            if times > 1 and not remainder:
                repeated = [_repeated(piece, axis, head, times) for piece in (keys, values)]
                yield Combined("concat", (queries, *repeated), axis)


def _output_axes(piece: Piece, product: MatrixUse) -> list[int]:
    """The axes of a matrix that may hold its outputs, since the other has the product's inputs."""
    if len(piece.shape) != 2:
        return []
    return [axis for axis in (0, 1) if piece.shape[1 - axis] == size_of(product.inputs)]


def _repeated(piece: Piece, axis: int, head: int, times: int) -> Piece:
    return replace(piece, reindex=Reindex(axis, head, tuple(range(head)) * times))


def as_projections(weight: ModelWeight, source: Source, splits: Sequence[RecordedSplit]) -> Combined | None:
    """The source as queries, keys and values, if the weight may make all three at once.

    `splits` are those that PyTorch made of the source's first tensor.
    """
    if weight.product is None or not weight.head or len(source.shape) != 2:
        return None
    if any(sibling.is_attention for sibling in weight.siblings if sibling is not weight):
        return None
    if isinstance(source, Combined):
        return source if len(source.members) == 3 else None
    return None if source.reindex or source.padding else _in_three(source, splits)


def _in_three(piece: Piece, splits: Sequence[RecordedSplit]) -> Combined | None:
    for split in [] if piece.cuts else splits:
        if len(split.sizes) == 3 and split.groups == 1:
            return in_parts(piece, split)
    if max(piece.shape) != 3 * min(piece.shape):
        return None
    axis = piece.shape.index(max(piece.shape))
    thirds = Cut(axis, (min(piece.shape),) * 3)
    return Combined("concat", tuple(piece.part(thirds, index) for index in range(3)), axis)


def with_scaled_queries(projections: Combined, head: int) -> Iterator[Source]:
    """Queries, keys and values, with the scale of attention's scores folded into the first."""
    queries, *rest = projections.members
    if isinstance(queries, Piece):
        for power in (-0.5, 0.5):
            yield replace(projections, members=(replace(queries, scale=Scale(head, power)), *rest))


def with_other_pairs(source: Source, features: int, pairs: RotaryPairs) -> Iterator[Source]:
    """The source with the rotary features of each head paired in the other of the two usual ways."""
    if isinstance(source, Piece):
        for axis, length in enumerate(source.shape):
            if length == features and (paired := _paired(source, axis, pairs)):
                yield paired
    elif source.how == "concat" and len(source.members) == 3:
        queries, keys = (_paired(member, source.axis, pairs) for member in source.members[:2])
        if queries and keys:
            yield replace(source, members=(queries, keys, source.members[2]))


def _paired(source: Source, axis: int, pairs: RotaryPairs) -> Piece | None:
    if not isinstance(source, Piece) or source.padding or source.shape[axis] % pairs.head:
        return None
    if source.reindex is None:
        return replace(source, reindex=Reindex(axis, pairs.head, pairs.order()))
    if (source.reindex.axis, source.reindex.head) != (axis, pairs.head):
        return None
    copies = len(source.reindex.indices) // pairs.head
    return replace(source, reindex=Reindex(axis, pairs.head, pairs.order() * copies))
