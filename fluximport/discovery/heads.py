"""What a port may do to the heads of attention before it stores them: repeat them, pair or scale their features."""

import math
from collections.abc import Iterator
from dataclasses import replace

from fluximport.discovery.features import RotaryPairs
from fluximport.discovery.recipes import Combined, Cut, Piece, Reindex, Scale, Source
from fluximport.discovery.weights import ModelWeight


def repeated_heads(piece: Piece, size: int, width: int, head: int) -> Iterator[Piece]:
    """A matrix of `width` inputs with each head repeated, as a server does where shards outnumber key heads."""
    times, remainder = divmod(size, math.prod(piece.shape))
    if len(piece.shape) == 2 and times > 1 and not remainder:
        for axis in (0, 1):
            if piece.shape[1 - axis] == width and piece.shape[axis] % head == 0:
                yield replace(piece, reindex=Reindex(axis, head, tuple(range(head)) * times))


def with_other_pairs(source: Source, features: int, pairs: RotaryPairs) -> Iterator[Source]:
    """The source with the rotary features of each head paired in the other of the two usual ways."""
    if isinstance(source, Piece):
        for axis, length in enumerate(source.shape):
            if length == features and source.reindex is None:
                yield replace(source, reindex=Reindex(axis, pairs.head, pairs.order()))
    elif source.how == "concat" and len(source.members) == 3:
        queries, keys, values = source.members
        if isinstance(queries, Piece) and isinstance(keys, Piece):
            reindex = Reindex(source.axis, pairs.head, pairs.order())
            if not (queries.shape[source.axis] % pairs.head or keys.shape[source.axis] % pairs.head):
                members = (replace(queries, reindex=reindex), replace(keys, reindex=reindex), values)
                yield replace(source, members=members)


def may_be_fused(weight: ModelWeight, source: Source) -> bool:
    """Whether the weight may make queries, keys and values at once."""
    if weight.product is None or not weight.head or len(source.shape) != 2:
        return False
    if any(sibling.is_attention for sibling in weight.siblings if sibling is not weight):
        return False
    if isinstance(source, Combined):
        return len(source.members) == 3
    return max(source.shape) == 3 * min(source.shape) and source.reindex is None


def with_scaled_queries(source: Source, head: int) -> Iterator[Source]:
    """A source of queries, keys and values, with the scale of attention's scores folded into the first."""
    if isinstance(source, Piece):
        axis = source.shape.index(max(source.shape))
        cut = Cut(axis, (source.shape[axis] // 3,) * 3)
        source = Combined("concat", tuple(source.part(cut, index) for index in range(3)), axis)
    queries, *rest = source.members
    if isinstance(queries, Piece):
        for power in (-0.5, 0.5):
            yield replace(source, members=(replace(queries, scale=Scale(head, power)), *rest))
