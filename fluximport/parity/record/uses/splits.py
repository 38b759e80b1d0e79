"""Noting the parts in which a model takes a weight, or the result of a weight's product, and their order of use.

`fc(x).view(-1, 2, 3, 4).unbind(2)` makes three views of 24 features. The first has 0 to 3 and 12 to 15, the second has
4 to 7 and 16 to 19, and so on. So `fc.weight` has three parts of 8 along axis 0, which take turns twice.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fluximport.parity.record.torch_operations import COPIES, ByStorage, TorchOperation, is_plain, tensors_in
from fluximport.parity.record.uses.products import FeatureAxis, WeightProduct
from fluximport.parity.record.uses.weight_values import WeightView
from fluximport.parity.recording import Array
from fluximport.parity.weight_uses import RecordedSplit


class _WeightAxis:
    """One axis of a weight, with the parts of it that views have had, and when each entry was first used."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.first_uses = np.full(size, np.inf)
        self._parts: dict[bytes, Array] = {}

    def note_part(self, entries: Array) -> None:
        if 0 < len(entries) < self.size:
            self._parts[entries.tobytes()] = entries

    def note_use(self, entries: Array, time: int) -> None:
        if len(entries) < self.size:
            self.note_part(entries)
            self.first_uses[entries] = np.minimum(self.first_uses[entries], time)

    def splits(self, axis: int) -> list[RecordedSplit]:
        """The split into the largest parts, and that into the smallest, where a part was split again."""
        parts = sorted(self._parts.values(), key=len, reverse=True)
        is_covered = np.zeros(self.size, bool)
        largest = []
        for part in parts:
            if not is_covered[part].all():
                is_covered[part] = True
                largest.append(part)
        if not is_covered.all():
            return []
        coarse, fine = self._split(axis, largest), self._split(axis, parts)
        found = [coarse] if coarse else []
        # Smaller parts that take turns are the rotary halves of each head, which no port keeps in leaves of their own.
        if fine and fine != coarse and (fine.groups == 1 or coarse is None):
            found.append(fine)
        return found

    def _split(self, axis: int, parts: Sequence[Array]) -> RecordedSplit | None:
        """The split that gives each of the parts, if the same runs of entries repeat along the whole axis."""
        # Two entries get one label if they are in the very same parts.
        labels = np.zeros(self.size, np.int64)
        for part in parts:
            labels[part] += labels.max() + 1
            labels = np.unique(labels, return_inverse=True)[1]
        runs = [(label, len(list(run))) for label, run in itertools.groupby(labels.tolist())]
        turn = runs[: labels.max() + 1]
        groups = len(runs) // len(turn)
        if len(turn) < 2 or runs != turn * groups:
            return None
        times = [self.first_uses[labels == label].min() for label, _ in turn]
        order_of_use = tuple(np.argsort(times, kind="stable").tolist())
        return RecordedSplit(axis, tuple(length * groups for _, length in turn), groups, order_of_use)


@dataclass(frozen=True)
class _Features:
    """The output features of a weight that an activation holds, one for each entry along its axis."""

    axis: FeatureAxis
    weight_axes: tuple[_WeightAxis, ...]
    """Several weights give the same features, if their products were added."""
    entries: Array


class Splits:
    def __init__(self) -> None:
        self._axes: dict[tuple[str, int], _WeightAxis] = {}
        self._features = ByStorage()
        self._clock = itertools.count()

    def found(self) -> dict[str, list[RecordedSplit]]:
        found: dict[str, list[RecordedSplit]] = {}
        for (name, axis), weight_axis in self._axes.items():
            for split in weight_axis.splits(axis):
                found.setdefault(name, []).append(split)
        return found

    def note_gates(self, weight: WeightView, count: int) -> None:
        """Note the gates of a recurrent layer, which may run as one operation."""
        for gate in np.array_split(np.arange(weight.shape[0]), count):
            self._axis(weight, 0).note_use(gate, next(self._clock))

    def observe_view(self, operation: TorchOperation) -> None:
        if features := self._features.get(operation.args[0]):
            # An empty view starts wherever the one before it ends, which may look like the next feature.
            for view in (view for view in tensors_in(operation.result) if view.numel()):
                for weight_axis in features.weight_axes:
                    weight_axis.note_part(features.entries[features.axis.features_in(view)])

    def observe(
        self, operation: TorchOperation, views: Sequence[WeightView | None], product: WeightProduct | None
    ) -> None:
        for view in views:
            for weight_axis, entries in self._slices_in(view):
                weight_axis.note_use(entries, next(self._clock))
        carriers = [(tensor, features) for tensor in operation.tensors if (features := self._features.get(tensor))]
        for tensor, features in carriers:
            for weight_axis in features.weight_axes:
                weight_axis.note_use(features.entries[features.axis.features_in(tensor)], next(self._clock))

        if carriers and _keeps_features(operation):
            self._pass_on(carriers, operation.result)
        elif product and product.output_axis is not None:
            axis = FeatureAxis.of(product.result, product.result_axis)
            weight_axis = self._axis(product.weight, product.output_axis)
            self._features.set(product.result, _Features(axis, (weight_axis,), np.array(product.outputs)))

    def _pass_on(self, carriers: Sequence[tuple[Any, _Features]], result: Any) -> None:
        """Follow features through an elementwise operation, unless it mixes different ones."""
        tensor, features = carriers[0]
        axes = features.axis.axes_in(tensor)
        entries = features.entries[features.axis.features_in(tensor)]
        if len(axes) != 1 or result.ndim < tensor.ndim or result.shape[axes[0]] != len(entries):
            return
        for other, others in carriers[1:]:
            if not np.array_equal(others.entries[others.axis.features_in(other)], entries):
                return
        # Only the latest two are followed, or a residual stream would gather every layer of the model.
        weight_axes = tuple(dict.fromkeys(each.weight_axes[-1] for _, each in carriers))
        self._features.set(result, _Features(FeatureAxis.of(result, axes[0]), weight_axes, entries))

    def _slices_in(self, view: WeightView | None) -> Iterator[tuple[_WeightAxis, Array]]:
        if view is not None and view.name is not None:
            for axis, span in enumerate(view.box):
                if len(span) < view.shape[axis]:
                    yield self._axis(view, axis), np.arange(span.start, span.stop)

    def _axis(self, weight: WeightView, axis: int) -> _WeightAxis:
        assert weight.name is not None
        if (weight.name, axis) not in self._axes:
            self._axes[weight.name, axis] = _WeightAxis(weight.shape[axis])
        return self._axes[weight.name, axis]


def _keeps_features(operation: TorchOperation) -> bool:
    """Whether an operation makes a new tensor, in which each feature comes from the same one of its operands."""
    results = tensors_in(operation.result)
    if operation.written or len(results) != 1 or results[0] is not operation.result or not is_plain(results[0]):
        return False
    if operation.name == "convolution":
        is_depthwise: bool = 1 < operation.args[-1] == operation.args[0].shape[1]
        return is_depthwise
    return operation.is_elementwise or operation.name in (*COPIES, "constant_pad_nd")
