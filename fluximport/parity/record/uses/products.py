"""Recognising a product with a weight, and finding its output features in views of its result.

A result of shape [5, 12] has its 12 features at stride 1. The view `result.view(5, 2, 6)[:, :, :2]` has the strides
(12, 6, 1), of which the last two move along the features, so it has the features 0, 1, 6 and 7.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from fluximport.parity.record.torch_operations import TorchOperation, is_plain
from fluximport.parity.record.uses.weight_values import WeightView
from fluximport.parity.recording import Array

# For each matrix product, the position of its left operand. A bias comes before it.
_LEFT_OPERAND = {"mm": 0, "bmm": 0, "_grouped_mm": 0, "addmm": 1, "baddbmm": 1}


class FeatureAxis(NamedTuple):
    """The axis of a storage along which its features lie."""

    stride: int
    size: int

    @classmethod
    def of(cls, tensor: Any, axis: int) -> "FeatureAxis":
        return cls(max(tensor.stride(axis), 1), tensor.shape[axis])

    def axes_in(self, view: Any) -> list[int]:
        """The axes of a view that move along the features, counted from its end."""
        axes = range(-view.ndim, 0)
        return [a for a in axes if view.shape[a] > 1 and self.stride <= view.stride(a) < self.stride * self.size]

    def features_in(self, view: Any) -> Array:
        """The features that a view has, in its own order."""
        if any(stride < self.stride < stride * size for size, stride in zip(view.shape, view.stride(), strict=True)):
            return np.arange(self.size)  # An axis is merged with the features, which may hide any of them.
        features = np.array([view.storage_offset() // self.stride])
        for axis in self.axes_in(view):
            steps = np.arange(view.shape[axis]) * (view.stride(axis) // self.stride)
            features = np.add.outer(features, steps).ravel()
        return np.asarray(features % self.size)

    def run_in(self, view: Any) -> tuple[int, range] | None:
        """The axis of a view, and the features along it, if those are consecutive."""
        axes = self.axes_in(view)
        if len(axes) != 1 or view.stride(axes[0]) != self.stride:
            return None
        start = view.storage_offset() // self.stride % self.size
        stop = start + view.shape[axes[0]]
        return (axes[0], range(start, stop)) if stop <= self.size else None


@dataclass(frozen=True)
class WeightProduct:
    """A matrix product or a convolution, of which one operand is a weight."""

    name: str
    weight: WeightView
    output_axis: int | None
    """The weight's axis of output features, unless a reshape hides it."""
    input: Any
    bias: Any
    result: Any
    result_axis: int
    """The result's axis of features, counted from its end."""

    @property
    def outputs(self) -> range:
        """The weight's output features that the product gives."""
        size = self.result.shape[self.result_axis]
        return range(size) if self.output_axis is None else self.weight.box[self.output_axis]


def product_of(operation: TorchOperation, views: Sequence[WeightView | None]) -> WeightProduct | None:
    """`views` has an entry for each of the operation's tensors."""
    if operation.name == "convolution":
        return _convolution(operation, views[1])
    left = _LEFT_OPERAND.get(operation.name)
    if left is None or not is_plain(operation.result):
        return None
    bias = operation.args[0] if left else None
    for position, other, axis in ((left + 1, left, -1), (left, left + 1, -2)):
        if (view := views[position]) and view.name:
            output_axis = view.axes[axis] if view.axes else None
            return WeightProduct(view.name, view, output_axis, operation.args[other], bias, operation.result, axis)
    return None


def _convolution(operation: TorchOperation, view: WeightView | None) -> WeightProduct | None:
    if view is None or view.name is None or not is_plain(operation.result):
        return None
    image, kernel, bias, *_, is_transposed, _, _ = operation.args
    axis = int(is_transposed)
    has_all_outputs = kernel.shape[axis] == operation.result.shape[1]
    output_axis = view.axes[axis] if view.axes and has_all_outputs else None
    return WeightProduct(view.name, view, output_axis, image, bias, operation.result, 1 - operation.result.ndim)
