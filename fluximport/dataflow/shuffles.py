"""Finding the pixel shuffles whose order of channels is not PyTorch's.

A shuffle turns a map [h, w, 20] into [2h, 2w, 5]. PyTorch reads the 20 channels as (5, 2, 2). The usual JAX code,
depth-to-space, reads them as (2, 2, 5):

    x.reshape(n, h, w, 2, 2, 5).transpose(0, 1, 3, 2, 4, 5).reshape(n, 2 * h, 2 * w, 5)

The convolution that makes those channels then needs its outputs in another order. An unshuffle is the same backwards.
Along a sequence, the JAX code is a plain reshape from [t, 10] to [2t, 5].
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from fluximport.dataflow.factors import Factor, Labels, follow_loosely
from fluximport.dataflow.graph import Graph, Node, Shape
from fluximport.dataflow.links import Link, links_of
from fluximport.dataflow.primitives import Kind
from fluximport.dataflow.products import group_count

_CHANNELS = -2
_LONGEST_SHUFFLE = 6
"""In reshapes and transposes."""


class Shuffle(NamedTuple):
    block: Shape
    """The size of a block of pixels along each axis, and then the channels of one pixel."""
    is_row_major: bool
    """Whether the pixels of a block are in the usual order."""


def shuffled_channels(graph: Graph) -> dict[int, Shuffle]:
    """The values, between a convolution and a shuffle, whose last axis holds blocks of pixels with channels last."""
    found: dict[int, Shuffle] = {}
    for node in graph.nodes:
        for chain in _chains_ending_in(graph, node):
            if not _may_be_shuffle(graph, chain):
                continue
            if shuffle := _shuffle(chain):
                found |= dict.fromkeys(_back_to_convolutions(graph, chain[0].source), shuffle)
            elif shuffle := _shuffle([link.reversed() for link in reversed(chain)]):
                found |= dict.fromkeys(_on_to_convolutions(graph, chain[-1].target), shuffle)
    return found


def _chains_ending_in(graph: Graph, last: Node) -> Iterator[list[Link]]:
    """Each run of reshapes and transposes that ends with this node."""
    chain: list[Link] = []
    node: Node | None = last
    while node is not None and node.kind is Kind.REARRANGEMENT and len(chain) < _LONGEST_SHUFFLE:
        chain = [links_of(graph, node)[0], *chain]
        yield chain
        node = graph.makers.get(node.operands[0])


def _may_be_shuffle(graph: Graph, chain: Sequence[Link]) -> bool:
    before, after = chain[0].source_shape, chain[-1].target_shape
    changed = _enlargements(before, after) or _enlargements(after, before)
    if len(changed) > 1:
        return any(link.transposes for link in chain)
    # Tokens, anchors and heads are regrouped by such a reshape too, but not between two convolutions.
    is_along_sequence = len(before) - 2 in changed
    return is_along_sequence and bool(
        _back_to_convolutions(graph, chain[0].source) and _on_to_convolutions(graph, chain[-1].target)
    )


def _enlargements(coarse: Shape, fine: Shape) -> dict[int, int]:
    """By how much each axis of positions grows, if a shuffle can lead from one shape to the other."""
    if len(coarse) != len(fine) or len(fine) < 2 or 0 in (*coarse, *fine) or fine[-1] == 1:
        return {}
    sides = list(zip(coarse[:-1], fine[:-1], strict=True))
    if any(large % small for small, large in sides):
        return {}
    factors = {axis: large // small for axis, (small, large) in enumerate(sides) if large != small}
    return factors if coarse[-1] == math.prod(factors.values()) * fine[-1] else {}


def _shuffle(chain: Sequence[Link]) -> Shuffle | None:
    """The shuffle that a chain is, if it leads from a coarse map to a fine one with the channels last."""
    coarse, fine = chain[0].source_shape, chain[-1].target_shape
    enlargements = _enlargements(coarse, fine)
    if not enlargements:
        return None

    # Label the coarse map as depth-to-space reads it, and see whether the labels arrive where they then should.
    blocks = [(Factor(axis, 1, size),) if size > 1 else () for axis, size in enumerate(coarse[:-1])]
    pixels = {axis: Factor(len(fine) + axis, 1, size) for axis, size in enlargements.items()}
    channels = Factor(_CHANNELS, 1, fine[-1])
    labels: Labels = (*blocks, (*pixels.values(), channels))
    for link in chain:
        labels = follow_loosely(labels, link)
    if labels[-1] != (channels,):
        return None
    expected = tuple((*label, pixels[axis]) if axis in pixels else label for axis, label in enumerate(blocks))
    return Shuffle((*enlargements.values(), channels.size), is_row_major=labels[:-1] == expected)


def _channel_links(graph: Graph, node: Node) -> Iterator[Link]:
    """The node's links along which each channel stays the same channel."""
    for link in links_of(graph, node):
        before, after = link.source_shape, link.target_shape
        if not before or before[-1:] != after[-1:] or len(before) != len(after):
            continue
        if node.kind is Kind.CONVOLUTION:
            keeps_channels = link.source == node.operands[0] and group_count(node) == after[-1]
        else:
            last = len(after) - 1
            keeps_channels = node.kind is not Kind.MATMUL and (link.axes is None or link.axes.get(last) == last)
        if keeps_channels:
            yield link


def _back_to_convolutions(graph: Graph, start: int) -> set[int]:
    """The values that have the channels of `start` before it does. There are none unless a convolution makes them."""
    seen, waiting, has_convolution = {start}, [start], False
    while waiting:
        node = graph.makers.get(waiting.pop())
        if node is None:
            continue
        has_convolution |= node.kind is Kind.CONVOLUTION
        earlier = {link.source for link in _channel_links(graph, node)} - seen
        seen |= earlier
        waiting += earlier
    return seen if has_convolution else set()


def _on_to_convolutions(graph: Graph, start: int) -> set[int]:
    """The values that have the channels of `start` after it does. There are none unless a convolution takes them."""
    seen, waiting, has_convolution = {start}, [start], False
    while waiting:
        value = waiting.pop()
        for node in graph.users.get(value, ()):
            has_convolution |= node.kind is Kind.CONVOLUTION and node.operands[0] == value
            later = {link.target for link in _channel_links(graph, node) if link.source == value} - seen
            seen |= later
            waiting += later
    return seen if has_convolution else set()
