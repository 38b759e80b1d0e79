"""Recognising a weight, or a value computed from weights alone, in any view that an operation is given.

For a weight `w` of shape [48, 16], the view `w[16:32].t()` has the strides (1, 16) and the offset 256. From those it
is rows 16 to 32 of `w`, with the axes in the order (1, 0).
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from fluximport.parity.formulas import TENSOR, Formula
from fluximport.parity.record.torch_operations import ByStorage, is_plain


@dataclass(frozen=True)
class _Stored:
    """Where a value lies in its storage."""

    formula: Formula
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int

    def holds(self, offset: int) -> bool:
        last = sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))
        return self.offset <= offset <= self.offset + last


@dataclass(frozen=True)
class WeightView:
    """A view of a weight, or of a function of weights."""

    formula: Formula
    shape: tuple[int, ...]
    """The shape of the whole value."""
    axes: tuple[int | None, ...] | None
    """The value's axis for each of the view's, or None for one that only repeats. A reshaped view has no axes."""
    box: tuple[range, ...]
    """The part of the value that the view has, unless it is reshaped."""

    @property
    def name(self) -> str | None:
        """The name of the weight, if the value is a weight as it is."""
        return self.formula.arguments[0] if self.formula.operation == TENSOR else None

    @property
    def is_whole(self) -> bool:
        return self.axes is not None and self.box == tuple(map(range, self.shape))

    def as_viewed(self) -> Formula | None:
        """The formula for the view itself, if that is the whole value with its axes moved."""
        if self.axes is None or not self.is_whole:
            return None
        if self.axes == tuple(axis if size > 1 else None for axis, size in enumerate(self.shape)):
            return self.formula
        formula = self.without_unit_axes()
        moved = [axis for axis in self.axes if axis is not None]
        if moved != sorted(moved):
            formula = Formula.of("transpose", formula, tuple(map(sorted(moved).index, moved)))
        added = tuple(position for position, axis in enumerate(self.axes) if axis is None)
        return Formula.of("expand_dims", formula, added) if added else formula

    def without_unit_axes(self) -> Formula:
        units = tuple(axis for axis, size in enumerate(self.shape) if size == 1)
        return Formula.of("squeeze", self.formula, units) if units else self.formula

    def vector_axis(self) -> int | None:
        """The view's axis, counted from its end, along which the value runs if it is a vector."""
        if self.axes is None or not 1 < math.prod(self.shape) == max(self.shape):
            return None
        return next((at - len(self.axes) for at, axis in enumerate(self.axes) if axis is not None), None)


class WeightValues:
    """The weights and what was computed from them alone, by storage. Several weights may share one storage."""

    def __init__(self, state: Mapping[str, Any]) -> None:
        self._stored = ByStorage()
        for name, tensor in state.items():
            if is_plain(tensor) and tensor.numel() and not tensor.is_meta:
                stored = _Stored(
                    Formula.of(TENSOR, name), tuple(tensor.shape), tensor.stride(), tensor.storage_offset()
                )
                self._stored.set(tensor, [*self._stored.get(tensor, []), stored])

    def view_of(self, tensor: Any) -> WeightView | None:
        for stored in self._stored.get(tensor, ()):
            if stored.holds(tensor.storage_offset()):
                return _locate(tensor, stored)
        return None

    def note(self, tensor: Any, formula: Formula, shape: tuple[int, ...] | None = None) -> None:
        """Note what a new tensor holds. With a `shape`, the tensor is the formula's result in that shape, reshaped."""
        if shape is None:
            self._stored.set(tensor, [_Stored(formula, tuple(tensor.shape), tensor.stride(), tensor.storage_offset())])
        else:
            strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
            self._stored.set(tensor, [_Stored(formula, shape, strides, tensor.storage_offset())])

    def note_copy(self, copy: Any, view: WeightView) -> None:
        """Note that a new tensor is a copy of a whole view, such as a weight in another dtype."""
        assert view.axes is not None
        strides = tuple(copy.stride(view.axes.index(axis)) if size > 1 else 0 for axis, size in enumerate(view.shape))
        self._stored.set(copy, [_Stored(view.formula, view.shape, strides, copy.storage_offset())])

    def forget(self, tensor: Any) -> None:
        """Forget a computed value that was written over. A weight stays what the checkpoint has for it."""
        if stored := self._stored.get(tensor):
            self._stored.set(tensor, [each for each in stored if each.formula.operation == TENSOR])


def _locate(view: Any, stored: _Stored) -> WeightView:
    axis_by_stride = {stride: axis for axis, stride in enumerate(stored.strides) if stored.shape[axis] > 1 and stride}
    box = [range(1)] * len(stored.shape)
    offset = view.storage_offset() - stored.offset
    for stride in sorted(axis_by_stride, reverse=True):
        start, offset = divmod(offset, stride)
        box[axis_by_stride[stride]] = range(start, start + 1)

    axes: list[int | None] = []
    for size, stride in zip(view.shape, view.stride(), strict=True):
        if size == 1 or stride == 0:
            axes.append(None)
            continue
        axis = axis_by_stride.get(stride)
        if axis is None or axis in axes or box[axis].start + size > stored.shape[axis]:
            return WeightView(stored.formula, stored.shape, None, ())
        axes.append(axis)
        box[axis] = range(box[axis].start, box[axis].start + size)
    return WeightView(stored.formula, stored.shape, tuple(axes), tuple(box))
