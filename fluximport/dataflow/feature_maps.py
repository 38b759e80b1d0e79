"""Following the axes of feature maps, forwards and backwards from each operation that shows one.

A spatial axis has its number for a role, and the channels have `_CHANNELS`.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from enum import Enum, auto
from typing import NamedTuple

from fluximport.dataflow import labels
from fluximport.dataflow.axes import Array, Step, dot_axes
from fluximport.dataflow.channels import MapAxes
from fluximport.dataflow.graph import Shape
from fluximport.dataflow.labels import Label, Labels, pieces_of, plain, role_of, roles_in
from fluximport.dataflow.shuffles import shuffled_channels

_CHANNELS = -1


class _Origin(Enum):
    CONV = auto()
    """A channels-last convolution, whose twin in PyTorch is channels first."""
    OTHER = auto()
    """Pooling, a norm or the like, which may not show the first axis of positions."""
    DENSE = auto()
    """A dense layer at each position, whose twin in PyTorch is channels last unless it is a 1x1 convolution."""
    UNCLEAR = auto()
    """Both of those, or a map that the model itself has had channels first."""


class _Map(NamedTuple):
    labels: Labels
    origin: _Origin

    def is_whole(self) -> bool:
        roles = set(roles_in(label for axis in self.labels for label in (axis, *dict(pieces_of(axis)).values())))
        return _CHANNELS in roles and len(roles) > 1

    def is_flat(self) -> bool:
        runs = (set(roles_in([run])) for label in self.labels for _, run in pieces_of(label))
        return any(_CHANNELS in roles and len(roles) > 1 for roles in runs)


class Found(NamedTuple):
    """A channels-last map along some axes of an array."""

    axes: tuple[int, ...]
    shape: Shape
    start: int
    is_shuffle: bool = False
    is_row_major: bool = True


class FeatureMaps:
    def __init__(self, steps: Sequence[Step], shown: Mapping[int, MapAxes]) -> None:
        self._shown = dict(shown)
        self._after: dict[Array, _Map] = {}
        self._before: dict[Array, _Map] = {}
        has_convolution = any(step.name == "conv_general_dilated" for step in steps)
        self._shuffled = shuffled_channels(steps) if has_convolution else {}
        if has_convolution or shown:
            for step in steps:
                self._forward(step)
            for step in reversed(steps):
                self._backward(step)
            # Whatever is made from a flat vector that is later reshaped into a map has that order too.
            if any(known.is_flat() for known in self._before.values()):
                for step in steps:
                    self._forward(step)

    def along(self, array: Array, axes: Sequence[int]) -> list[Found]:
        """The maps along these axes, going by how the array is made, or else by how it is used."""
        last_axis = len(array.shape) - 1
        if (shuffle := self._shuffled.get(array)) and last_axis in axes:
            return [Found((last_axis,), shuffle.block, 0, is_shuffle=True, is_row_major=shuffle.is_row_major)]
        for known in (self._after.get(array), self._before.get(array)):
            if known and (found := list(_found(known, axes))):
                return found
        return []

    def _forward(self, step: Step) -> None:
        shape = step.result.shape
        if step.name == "conv_general_dilated":
            self._after[step.result] = _of_convolution(shape, step.params["dimension_numbers"].out_spec)
            return
        options = []
        for number, link in enumerate(step.links):
            if known := _known(self._after, self._before, link.operand):
                moved = _Map(labels.forward(known.labels, link, shape), known.origin)
                options.append(_through(step, number, known, moved, is_forward=True))
        _note(self._after, step.result, options)
        if (axes := self._shown.get(step.result.value)) is None:
            return
        known = self._after.get(step.result)
        if known and known.is_whole() and known.origin is not _Origin.DENSE:
            del self._shown[step.result.value]  # What made the map knows its axes better.
        else:
            self._after[step.result] = _of_axes(shape, axes)

    def _backward(self, step: Step) -> None:
        later = self._before.get(step.result)
        if (axes := self._shown.get(step.result.value)) and not (later and later.is_whole()):
            self._before[step.result] = _of_axes(step.result.shape, axes)
        for number, link in enumerate(step.links):
            if step.name == "conv_general_dilated" and number == 0:
                option = _of_convolution(link.operand.shape, step.params["dimension_numbers"].lhs_spec)
            elif known := _known(self._before, self._after, step.result):
                moved = _Map(labels.backward(known.labels, link, step.result.shape), known.origin)
                option = _through(step, number, known, moved, is_forward=False)
            else:
                continue
            earlier = self._before.get(link.operand)
            _note(self._before, link.operand, [earlier, option] if earlier else [option])


def _known(own: Mapping[Array, _Map], other: Mapping[Array, _Map], array: Array) -> _Map | None:
    """What one direction knows of an array. It takes over a flattened map that only the other has found."""
    known, rival = own.get(array), other.get(array)
    return rival if rival and rival.is_flat() and not (known and known.is_whole()) else known


def _of_convolution(shape: Shape, spec: Sequence[int]) -> _Map:
    _, channels, *space = spec
    roles = {axis: number for number, axis in enumerate(space)} | {channels: _CHANNELS}
    origin = _Origin.CONV if channels > max(space, default=-1) else _Origin.UNCLEAR
    return _Map(tuple(plain(size, roles.get(axis)) for axis, size in enumerate(shape)), origin)


def _of_axes(shape: Shape, axes: MapAxes) -> _Map:
    roles = {axis: number for number, axis in enumerate(axes.positions)} | dict.fromkeys(axes.channels, _CHANNELS)
    return _Map(tuple(plain(size, roles.get(axis)) for axis, size in enumerate(shape)), _Origin.OTHER)


def _note(maps: dict[Array, _Map], array: Array, options: Sequence[_Map]) -> None:
    whole = [option for option in options if option.is_whole()]
    if options := [*whole, *(option for option in options if option not in whole)]:
        origin = _Origin.UNCLEAR if len({option.origin for option in whole}) > 1 else options[0].origin
        result = labels.merged([option.labels for option in options])
        if any(factor.role is not None or factor.pieces for label in result for factor in label):
            maps[array] = _Map(result, origin)


def _replaced_axis(step: Step, number: int) -> tuple[int, int] | None:
    """An axis of an operand that the step consumes, and the one axis of the result that takes its place."""
    link = step.links[number]
    if step.name == "dot_general":
        consumed = dot_axes(step.params, [each.operand for each in step.links])[number].contracted
    elif step.name == "gather":
        consumed = step.params["dimension_numbers"].collapsed_slice_dims
    else:
        return None
    new = [axis for axis in range(len(step.result.shape)) if axis not in (link.axes or {}).values()]
    return (consumed[0], new[0]) if len(consumed) == len(new) == 1 else None


def _through(step: Step, number: int, known: _Map, moved: _Map, *, is_forward: bool) -> _Map:
    """`moved`, with what the step means for a map beyond moving its axes."""
    if step.name == "transpose" and moved.is_whole() and next(roles_in(moved.labels), None) == _CHANNELS:
        return moved._replace(origin=_Origin.UNCLEAR)
    if (pair := _replaced_axis(step, number)) is None or not known.is_whole():
        return moved
    source, axis = pair if is_forward else pair[::-1]
    if (role := role_of(known.labels[source])) is None:
        return moved
    # Resizing replaces a spatial axis, and a dense layer replaces the channels.
    size = (step.result if is_forward else step.links[number].operand).shape[axis]
    is_dense = role == _CHANNELS and step.name == "dot_general"
    result = (*moved.labels[:axis], plain(size, role), *moved.labels[axis + 1 :])
    return _Map(result, _Origin.DENSE if is_dense else moved.origin)


def _found(known: _Map, axes: Sequence[int]) -> Iterator[Found]:
    runs: list[tuple[tuple[int, ...], int, Label]] = [
        ((axis,), start, run) for axis in axes for start, run in pieces_of(known.labels[axis])
    ]
    separate = tuple(axis for axis in sorted(axes) if role_of(known.labels[axis]) is not None)
    runs.append((separate, 0, tuple(known.labels[axis][0] for axis in separate)))
    for along, start, run in runs:
        roles = list(roles_in([run]))
        is_known = all(factor.role is not None for factor in run[1:])
        if not is_known or len(roles) < 2 or roles != [*sorted(set(roles) - {_CHANNELS}), _CHANNELS]:
            continue
        # Part of an axis, as in patches and windows, is cut out by the same code in both frameworks.
        if not set(roles).isdisjoint(roles_in(label for axis, label in enumerate(known.labels) if axis not in along)):
            continue
        # A sequence of vectors from a dense layer is laid out alike in both.
        if known.origin is _Origin.DENSE and len(roles) == 2:
            continue
        shape = tuple(factor.size for factor in run)
        if run[0].role is not None or known.origin is _Origin.OTHER:
            yield Found(along, shape, start)
        else:
            # The maps of several frames or views lie one after another.
            yield from (Found(along, shape[1:], start + frame * math.prod(shape[1:])) for frame in range(shape[0]))
