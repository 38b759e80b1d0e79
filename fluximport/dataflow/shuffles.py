"""Finding the pixel shuffles whose order of channels is not PyTorch's.

A shuffle turns a map [h, w, 20] into [2h, 2w, 5]. PyTorch reads the 20 channels as (5, 2, 2). The usual JAX code,
depth-to-space, reads them as (2, 2, 5):

    x.reshape(n, h, w, 2, 2, 5).transpose(0, 1, 3, 2, 4, 5).reshape(n, 2 * h, 2 * w, 5)

The convolution that makes those channels then needs its outputs in another order. An unshuffle is the same backwards.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from fluximport.dataflow import labels
from fluximport.dataflow.axes import Array, Link, Step
from fluximport.dataflow.graph import Shape
from fluximport.dataflow.labels import Factor, Labels, plain

_CHANNELS = -1
_LONGEST_SHUFFLE = 6
"""In reshapes and transposes."""


class Shuffle(NamedTuple):
    block: Shape
    """The size of a block of pixels along each axis, and then the channels of one pixel."""
    is_row_major: bool
    """Whether the pixels of a block are in the usual order."""


def shuffled_channels(steps: Sequence[Step]) -> dict[Array, Shuffle]:
    """The arrays, between a convolution and a shuffle, whose last axis holds blocks of pixels with channels last."""
    producers = {step.result: step for step in steps}
    consumers: dict[Array, list[Step]] = {}
    for step in steps:
        for link in step.links:
            consumers.setdefault(link.operand, []).append(step)

    found: dict[Array, Shuffle] = {}
    for step in steps:
        for chain in _chains_ending_in(step, producers):
            first, last = chain[0].links[0].operand, step.result
            if shuffle := _shuffle(first, last, chain, is_forward=True):
                found |= dict.fromkeys(_back_to_convolutions(first, producers), shuffle)
            elif shuffle := _shuffle(last, first, chain, is_forward=False):
                found |= dict.fromkeys(_on_to_convolutions(last, consumers), shuffle)
    return found


def _chains_ending_in(last: Step, producers: Mapping[Array, Step]) -> Iterator[list[Step]]:
    """Each run of reshapes and transposes that ends with this step, and has a transpose."""
    chain: list[Step] = []
    step: Step | None = last
    while step is not None and step.name in ("reshape", "transpose") and len(chain) < _LONGEST_SHUFFLE:
        chain = [step, *chain]
        if any(each.name == "transpose" for each in chain):
            yield chain
        step = producers.get(step.links[0].operand)


def _shuffle(coarse: Array, fine: Array, chain: Sequence[Step], *, is_forward: bool) -> Shuffle | None:
    """The shuffle between these two maps, if the chain is one that has its channels last."""
    if len(coarse.shape) != len(fine.shape) or len(fine.shape) < 2 or 0 in fine.shape:
        return None
    channels = fine.shape[-1]
    sides = list(zip(coarse.shape[:-1], fine.shape[:-1], strict=True))
    factors = {axis: large // small for axis, (small, large) in enumerate(sides) if large != small}
    is_shuffle = all(large % small == 0 for small, large in sides) and len(factors) > 1
    if not is_shuffle or channels == 1 or coarse.shape[-1] != math.prod(factors.values()) * channels:
        return None

    # Label the coarse map as depth-to-space reads it, and see whether the labels arrive where they then should.
    rank = len(fine.shape)
    pixels = {axis: plain(factor, rank + axis) for axis, factor in factors.items()}
    outer = [plain(size, axis) for axis, size in enumerate(coarse.shape[:-1])]
    block = (*(factor for label in pixels.values() for factor in label), Factor(channels, _CHANNELS))
    arrived: Labels = (*outer, block)
    for step in chain if is_forward else reversed(chain):
        move = labels.forward if is_forward else labels.backward
        arrived = move(arrived, step.links[0], step.result.shape)
    if arrived[-1] != plain(channels, _CHANNELS):
        return None
    expected = tuple(label + pixels.get(axis, ()) for axis, label in enumerate(outer))
    return Shuffle((*factors.values(), channels), is_row_major=arrived[:-1] == expected)


def _keeps_channels(step: Step, link: Link) -> bool:
    """Whether each channel of the operand stays the same channel of the result."""
    before, after = link.operand.shape, step.result.shape
    if before[-1:] != after[-1:] or len(before) != len(after) or step.name == "dot_general":
        return False
    if step.name == "conv_general_dilated":
        return link is step.links[0] and bool(step.params["feature_group_count"] == after[-1])
    return link.axes is None or link.axes.get(len(before) - 1) == len(after) - 1


def _back_to_convolutions(start: Array, producers: Mapping[Array, Step]) -> set[Array]:
    """The arrays that have the channels of `start` before it does. There are none unless a convolution makes them."""
    seen, pending, has_convolution = {start}, [start], False
    while pending:
        step = producers.get(pending.pop())
        if step is None:
            continue
        has_convolution |= step.name == "conv_general_dilated"
        earlier = {link.operand for link in step.links if _keeps_channels(step, link)} - seen
        seen |= earlier
        pending += earlier
    return seen if has_convolution else set()


def _on_to_convolutions(start: Array, consumers: Mapping[Array, Sequence[Step]]) -> set[Array]:
    """The arrays that have the channels of `start` after it does. There are none unless a convolution takes them."""
    seen, pending, has_convolution = {start}, [start], False
    while pending:
        array = pending.pop()
        for step in consumers.get(array, ()):
            has_convolution |= step.name == "conv_general_dilated" and step.links[0].operand is array
            keeps = any(link.operand is array and _keeps_channels(step, link) for link in step.links)
            if keeps and step.result not in seen:
                seen.add(step.result)
                pending.append(step.result)
    return seen if has_convolution else set()
