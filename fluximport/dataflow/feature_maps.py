"""Finding the flattened feature maps whose channels are last, where PyTorch has them first.

`channels.py` says which arrays are maps. Their axes are followed forwards, to find a flatten, and backwards, to find a
vector that is reshaped into a map. Here a factor's `axis` is the number of an axis of positions, or `_CHANNELS`.

    y = conv(x)                   [8, 3, 3, 4]    -, 0, 1, channels
    y = y.reshape(8, 36)          [8, 36]         -, (0, 1, channels)            a map [3, 3, 4] along axis 1
    y = concatenate([z, y], 1)    [8, 41]         -, -                           the same, from index 5 on
"""

from collections.abc import Iterator, Mapping, Sequence, Set
from enum import Enum, auto
from typing import NamedTuple

from fluximport.dataflow.channels import MapAxes, convolution_maps, maps_without_convolution
from fluximport.dataflow.factors import (
    NO_AXIS,
    Factor,
    Factors,
    Labels,
    axes_in,
    flat,
    follow_loosely,
    labelled,
    size_of,
    sole_axis,
)
from fluximport.dataflow.graph import Graph, Node, Shape
from fluximport.dataflow.links import Link, links_of
from fluximport.dataflow.primitives import Kind
from fluximport.dataflow.shuffles import shuffled_channels

_CHANNELS = -2


class FoundMap(NamedTuple):
    """A channels-last map along some axes of an array. The fields are those of `rules.uses.FeatureMap`."""

    axes: tuple[int, ...]
    shape: Shape
    start: int
    is_shuffle: bool = False
    is_row_major: bool = True


class _ShownBy(Enum):
    """What last showed the axes of a map, which says how PyTorch's model has them."""

    CONVOLUTION = auto()
    """A channels-last convolution, whose twin in PyTorch is channels first."""
    POOLING_OR_NORM = auto()
    """Anything else that PyTorch does channels first. It may not show the first axis of positions."""
    DENSE = auto()
    """A dense layer at each position, whose twin in PyTorch is channels last too."""
    UNCLEAR = auto()
    """Several of those, or a map that the model itself has had channels first."""


class _Flattened(NamedTuple):
    """Several axes that were flattened into one axis of an array, or into a part of that axis."""

    axis: int
    start: int
    factors: Factors


class _MapLabels(NamedTuple):
    """Where the axes of feature maps lie in an array."""

    labels: Labels
    shown_by: _ShownBy
    parts: tuple[_Flattened, ...] = ()
    """The flattened axes that share one axis with other features, after a concatenation."""

    @classmethod
    def of(cls, shape: Shape, axes: MapAxes, shown_by: _ShownBy) -> "_MapLabels":
        names = {axis: number for number, axis in enumerate(axes.positions)} | dict.fromkeys(axes.channels, _CHANNELS)
        is_channels_last = min(axes.channels) > max(axes.positions, default=-1)
        return cls(labelled(shape, names), shown_by if is_channels_last else _ShownBy.UNCLEAR)

    @property
    def flattened(self) -> list[_Flattened]:
        whole_axes = [_Flattened(axis, 0, label) for axis, label in enumerate(self.labels) if len(label) > 1]
        return [*whole_axes, *self.parts]

    @property
    def is_whole(self) -> bool:
        """Whether the array has both the channels and some positions of a map."""
        return _has_map(flat([*self.labels, *(part.factors for part in self.parts)]))

    @property
    def is_flat(self) -> bool:
        """Whether it has both along one axis."""
        return any(_has_map(run.factors) for run in self.flattened)

    def after(self, link: Link) -> "_MapLabels":
        labels = list(follow_loosely(self.labels, link))
        parts = []
        for run in self.flattened:
            moved = _moved(run, link)
            if moved is None:
                continue
            if size_of(moved.factors) == link.target_shape[moved.axis]:
                labels[moved.axis] = moved.factors
            else:
                parts.append(moved)
        return _MapLabels(tuple(labels), self.shown_by, tuple(parts))


def _has_map(factors: Factors) -> bool:
    axes = set(axes_in(factors))
    return _CHANNELS in axes and len(axes) > 1


def _moved(run: _Flattened, link: Link) -> _Flattened | None:
    """Where flattened axes lie in the link's target, if all of them are there."""
    if link.axes is None:
        keeps_last_axis = link.source_shape[run.axis :] == link.target_shape[-1:]
        return run._replace(axis=len(link.target_shape) - 1) if keeps_last_axis else None
    start = run.start + link.shifts.get(run.axis, 0)
    if run.axis not in link.axes or not 0 <= start <= link.size_after(run.axis) - size_of(run.factors):
        return None
    return _Flattened(link.axes[run.axis], start, run.factors)


class FeatureMapFinder:
    """The feature maps in each value of a graph. `kernels` are the matrices that are convolutions in PyTorch."""

    def __init__(self, graph: Graph, kernels: Set[int]) -> None:
        self._graph = graph
        self._shown = maps_without_convolution(graph, kernels)
        self._as_made: dict[int, _MapLabels] = {}
        self._as_used: dict[int, _MapLabels] = {}
        has_convolution = any(node.kind is Kind.CONVOLUTION for node in graph.nodes)
        self._shuffled = shuffled_channels(graph) if has_convolution else {}
        if not has_convolution and not self._shown:
            return
        self._links = {node: links_of(graph, node) for node in graph.nodes}
        for node in graph.nodes:
            self._forward(node)
        for node in reversed(graph.nodes):
            self._backward(node)
        # Whatever is made from a flat vector that is later reshaped into a map has that order too.
        if any(known.is_flat for known in self._as_used.values()):
            for node in graph.nodes:
                self._forward(node)

    def along(self, value: int, axes: Sequence[int]) -> list[FoundMap]:
        """The maps along these axes, going by how the value is made, or else by how it is used."""
        last_axis = len(self._graph.shapes[value]) - 1
        if (shuffle := self._shuffled.get(value)) and last_axis in axes:
            return [FoundMap((last_axis,), shuffle.block, 0, is_shuffle=True, is_row_major=shuffle.is_row_major)]
        for known in (self._as_made.get(value), self._as_used.get(value)):
            if known and (found := list(_maps_along(known, axes))):
                return found
        return []

    def _forward(self, node: Node) -> None:
        result = node.results[0]
        if node.kind is Kind.CONVOLUTION:
            _, axes = convolution_maps(node)
            self._as_made[result] = _MapLabels.of(self._graph.shapes[result], axes, _ShownBy.CONVOLUTION)
            return
        arriving: dict[int, list[_MapLabels]] = {}
        for link in self._links[node]:
            if known := _best_known(link.source, self._as_made, self._as_used):
                arriving.setdefault(link.target, []).append(_through(node, link, known))
        for value, options in arriving.items():
            _note(self._as_made, value, options)

        if result not in self._shown:
            return
        known = self._as_made.get(result)
        if known and known.is_whole and known.shown_by is not _ShownBy.DENSE:
            del self._shown[result]  # What made the map knows its axes better.
        else:
            self._as_made[result] = self._as_shown(result)

    def _backward(self, node: Node) -> None:
        result = node.results[0]
        if node.kind is Kind.CONVOLUTION:
            axes, _ = convolution_maps(node)
            operand = node.operands[0]
            self._note_use(operand, _MapLabels.of(self._graph.shapes[operand], axes, _ShownBy.CONVOLUTION))
            return
        later = self._as_used.get(result)
        if result in self._shown and not (later and later.is_whole):
            self._as_used[result] = self._as_shown(result)
        for link in self._links[node]:
            if known := _best_known(link.target, self._as_used, self._as_made) or self._map_joined_by(link):
                self._note_use(link.source, _through(node, link.reversed(), known))

    def _map_joined_by(self, link: Link) -> _MapLabels | None:
        """The map that an array is combined with, as in `conv(x) + y`, if nothing else shows that array's axes."""
        made = self._as_made.get(link.target)
        is_joined = link.source_shape == link.target_shape and link.source not in self._as_made
        return made if made and made.is_whole and is_joined else None

    def _as_shown(self, value: int) -> _MapLabels:
        return _MapLabels.of(self._graph.shapes[value], self._shown[value], _ShownBy.POOLING_OR_NORM)

    def _note_use(self, value: int, use: _MapLabels) -> None:
        earlier = self._as_used.get(value)
        _note(self._as_used, value, [earlier, use] if earlier else [use])


def _best_known(value: int, own: Mapping[int, _MapLabels], other: Mapping[int, _MapLabels]) -> _MapLabels | None:
    """What one direction knows of a value. It takes over a flattened map that only the other has found."""
    known, from_other = own.get(value), other.get(value)
    if from_other and from_other.is_flat and not (known and known.is_whole):
        return from_other
    return known


def _through(node: Node, link: Link, known: _MapLabels) -> _MapLabels:
    """The labels after a link, in either direction, with what the node means for a map beyond moving its axes."""
    moved = known.after(link)
    if link.transposes and moved.is_whole and axes_in(flat(moved.labels))[:1] == [_CHANNELS]:
        return moved._replace(shown_by=_ShownBy.UNCLEAR)
    if node.kind not in (Kind.MATMUL, Kind.GROUPED_MATMUL, Kind.LOOKUP) or not known.is_whole:
        return moved

    # Resizing puts a new axis in the place of an axis of positions, and a dense layer in that of the channels.
    kept = link.axes or {}
    consumed = set(range(len(link.source_shape))) - set(kept)
    new = set(range(len(link.target_shape))) - set(kept.values())
    name = sole_axis(known.labels[consumed.pop()]) if len(consumed) == len(new) == 1 else None
    if name is None:
        return moved
    labels, place = list(moved.labels), new.pop()
    labels[place] = (Factor(name, 1, link.target_shape[place]),)
    is_dense = name == _CHANNELS and node.kind is not Kind.LOOKUP
    return _MapLabels(tuple(labels), _ShownBy.DENSE if is_dense else moved.shown_by, moved.parts)


def _note(maps: dict[int, _MapLabels], value: int, options: Sequence[_MapLabels]) -> None:
    """Note what all the options say of a value, if they say anything."""
    merged = options[0] if len(options) == 1 else _merged(options)
    if merged.parts or axes_in(flat(merged.labels)):
        maps[value] = merged


def _merged(options: Sequence[_MapLabels]) -> _MapLabels:
    """For each axis, the label that says most. In a tie, a whole map wins, and then the earlier option."""
    whole = [option for option in options if option.is_whole]
    ranked = [*whole, *options]
    labels = [
        max(of_axis, key=lambda label: len(set(axes_in(label))))
        for of_axis in zip(*(option.labels for option in ranked), strict=True)
    ]
    parts = {(part.axis, part.start): part for option in options for part in option.parts}
    for axis, _ in parts:
        labels[axis] = (Factor(NO_AXIS, 1, size_of(labels[axis])),)
    is_unclear = len({option.shown_by for option in whole}) > 1
    return _MapLabels(tuple(labels), _ShownBy.UNCLEAR if is_unclear else ranked[0].shown_by, tuple(parts.values()))


def _maps_along(known: _MapLabels, axes: Sequence[int]) -> Iterator[FoundMap]:
    """The maps that are flattened along one of these axes, and the map that has several of them as its own."""
    for run in known.flattened:
        if run.axis in axes and _is_channels_last(known, [run.axis], run.factors):
            yield from _maps_in(run, known.shown_by)
        elif run.axis in axes and _is_in_unusual_order(known, run):
            yield FoundMap((run.axis,), tuple(factor.size for factor in run.factors), run.start, is_row_major=False)
    own = tuple(axis for axis in sorted(axes) if sole_axis(known.labels[axis]) is not None)
    factors = flat(known.labels[axis] for axis in own)
    if _is_channels_last(known, own, factors):
        yield FoundMap(own, tuple(factor.size for factor in factors), 0)


def _is_channels_last(known: _MapLabels, axes: Sequence[int], factors: Factors) -> bool:
    """Whether these factors, which lie along some axes of the array, are a map that PyTorch has in another order."""
    names = axes_in(factors)
    positions = sorted(set(names) - {_CHANNELS})
    if not positions or names != [*positions, _CHANNELS] or any(factor.axis == NO_AXIS for factor in factors[1:]):
        return False
    if _has_part_of_an_axis(known, axes, factors):
        return False
    # A sequence of vectors from a dense layer is laid out alike in both.
    return known.shown_by is not _ShownBy.DENSE or len(positions) > 1


def _is_in_unusual_order(known: _MapLabels, run: _Flattened) -> bool:
    """Whether a map was transposed and flattened in neither framework's order, as by `x.transpose(0, 3, 2, 1)`."""
    names = axes_in(run.factors)
    positions = sorted(set(names) - {_CHANNELS})
    is_map = _has_map(run.factors) and len(names) == len(positions) + 1
    is_usual = names in ([_CHANNELS, *positions], [*positions, _CHANNELS])
    return is_map and not is_usual and not _has_part_of_an_axis(known, [run.axis], run.factors)


def _has_part_of_an_axis(known: _MapLabels, axes: Sequence[int], factors: Factors) -> bool:
    """Such a part, as in patches and windows, is taken to be cut out by the same code in both frameworks."""
    elsewhere = axes_in(flat(label for axis, label in enumerate(known.labels) if axis not in axes))
    return not set(axes_in(factors)).isdisjoint(elsewhere)


def _maps_in(run: _Flattened, shown_by: _ShownBy) -> Iterator[FoundMap]:
    shape = tuple(factor.size for factor in run.factors)
    if run.factors[0].axis != NO_AXIS or shown_by is _ShownBy.POOLING_OR_NORM:
        yield FoundMap((run.axis,), shape, run.start)
        return
    # The maps of several frames or views lie one after another.
    size = size_of(run.factors[1:])
    for frame in range(shape[0]):
        yield FoundMap((run.axis,), shape[1:], run.start + frame * size)
