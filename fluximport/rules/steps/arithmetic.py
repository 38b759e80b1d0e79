"""The operations that are no steps: rules and layers use them, mostly to make one tensor from several."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fluximport.errors import RuleError
from fluximport.rules.values import Mismatch, Operation
from fluximport.tensors import LazyTensor, computed, concatenate, constant, elementwise, regionwise, stack, widened
from fluximport.tensors.casts import widest_dtype
from fluximport.text import format_shape


@dataclass(frozen=True)
class Concat(Operation):
    """Joins tensors along an axis that they have."""

    axis: int

    def __repr__(self) -> str:
        return f"concat(axis={self.axis})"

    def forward(self, inputs: Sequence[LazyTensor]) -> LazyTensor:
        try:
            return concatenate(inputs, self.axis)
        except ValueError as error:
            raise Mismatch(f"{error} along axis {self.axis}") from error

    def backward(self, result: LazyTensor, inputs: Sequence[LazyTensor]) -> Sequence[LazyTensor]:
        stops = np.cumsum([tensor.shape[self.axis] for tensor in inputs]).tolist()
        return [result.narrow(self.axis, range(a, b)) for a, b in zip([0, *stops], stops, strict=False)]


@dataclass(frozen=True)
class Stack(Operation):
    """Joins tensors of one shape along a new axis."""

    axis: int

    def __repr__(self) -> str:
        return f"stack(axis={self.axis})"

    def forward(self, inputs: Sequence[LazyTensor]) -> LazyTensor:
        rank = inputs[0].ndim + 1
        if not -rank <= self.axis < rank:
            raise Mismatch(f"stacked, it has rank {rank}, and so no axis {self.axis}")
        try:
            return stack(inputs, self.axis % rank)
        except ValueError as error:
            raise Mismatch(str(error)) from error

    def backward(self, result: LazyTensor, inputs: Sequence[LazyTensor]) -> Sequence[LazyTensor]:
        axis = self.axis % result.ndim
        return [result.narrow(axis, range(i, i + 1)).reshape(tensor.shape) for i, tensor in enumerate(inputs)]


class BiasSum(Operation):
    """PyTorch's recurrent layers have two biases where Flax's have one."""

    def __repr__(self) -> str:
        return "sum"

    def forward(self, inputs: Sequence[LazyTensor]) -> LazyTensor:
        if inputs[0].shape != inputs[1].shape:
            raise Mismatch(f"cannot add {format_shape(inputs[0].shape)} and {format_shape(inputs[1].shape)}")
        wide = widest_dtype(inputs[0].dtype)
        terms = [tensor.astype(wide) for tensor in inputs]
        return elementwise(np.add, terms, inputs[0].dtype, held=wide, name="a summed bias")

    def backward(self, result: LazyTensor, inputs: Sequence[LazyTensor]) -> Sequence[LazyTensor]:
        return [result, constant(0, result.shape, result.dtype)]

    def forward_moments(self, inputs: Sequence[LazyTensor]) -> LazyTensor:
        # Both biases always get the same gradient.
        return inputs[0]


@dataclass(frozen=True)
class AbsentBias(Operation):
    """Zeros, for a Flax layer that always has a bias. The input is the [out, in] weight that it goes with."""

    layer: str
    cancels: bool = False
    """Set for the keys of plain attention, whose bias shifts all of a query's scores alike, and so has no effect."""

    def __repr__(self) -> str:
        return "zeros"

    def forward(self, inputs: Sequence[LazyTensor]) -> LazyTensor:
        return constant(0, inputs[0].shape[:1], inputs[0].dtype)

    def backward(self, result: LazyTensor, inputs: Sequence[LazyTensor]) -> Sequence[LazyTensor]:
        if not self.cancels and result.read().any():
            raise Mismatch(
                f"it is no longer zero, and the template's {self.layer!r} has no bias to hold it. Use a template built "
                "with bias=True. A key bias has no effect unless the model rotates or normalises its keys, so if it is "
                "one, you can set it to zero."
            )
        return inputs


class WeightNorm(Operation):
    """`g * v / norm(v)`, with the norm taken over the axes that `g` does not span."""

    def __repr__(self) -> str:
        return "weight_norm"

    def forward(self, inputs: Sequence[LazyTensor]) -> LazyTensor:
        direction, length = inputs
        axes = self._axes(direction, length)

        def combine(v: NDArray[Any], g: NDArray[Any]) -> NDArray[Any]:
            norm = lengths_along(v, axes)
            if not norm.all():
                raise RuleError("a weight-normed tensor has a direction of length zero, so it has no value")
            return np.asarray(v * (g / norm))

        wide = widest_dtype(direction.dtype)
        operands = [direction.astype(wide), length.astype(widest_dtype(length.dtype))]
        return _by_rows(combine, operands, axes, direction.dtype, wide)

    def backward(self, result: LazyTensor, inputs: Sequence[LazyTensor]) -> Sequence[LazyTensor]:
        axes, wide = self._axes(*inputs), np.dtype(np.float64)

        def direction(w: NDArray[Any]) -> NDArray[Any]:
            # Any direction serves for a length of zero, except zero itself.
            return np.where(lengths_along(w, axes) > 0, w, np.ones_like(w))

        # Tiles are sized by their results, so each length is repeated for all the elements that it is the norm of.
        lengths = _by_rows(lambda w: np.broadcast_to(lengths_along(w, axes), w.shape), [result], axes, wide, wide)
        first = [slice(1 if axis in axes else None) for axis in range(result.ndim)]
        return [
            _by_rows(direction, [result], axes, result.dtype, result.dtype),
            lengths.region(first).reshape(inputs[1].shape),
        ]

    def forward_moments(self, inputs: Sequence[LazyTensor]) -> LazyTensor:
        raise Mismatch(
            "PyTorch trained a length and a direction, and their moments say nothing about the merged weight. "
            "Import the two as parameters of their own, or mark the layer with fx.fresh."
        )

    @staticmethod
    def _axes(direction: LazyTensor, length: LazyTensor) -> tuple[int, ...]:
        sizes = length.shape or (1,) * direction.ndim
        if len(sizes) != direction.ndim or any(g not in (1, v) for g, v in zip(sizes, direction.shape, strict=True)):
            raise Mismatch(
                f"the length {format_shape(length.shape)} does not fit the direction {format_shape(direction.shape)}"
            )
        return tuple(axis for axis, size in enumerate(sizes) if size == 1)


def _by_rows(
    function: Callable[..., Any],
    inputs: Sequence[LazyTensor],
    axes: tuple[int, ...],
    dtype: np.dtype[Any],
    held: np.dtype[Any],
) -> LazyTensor:
    """A result of the first input's shape, in tiles that are whole from the first of `axes` on."""
    shape, name = inputs[0].shape, "a weight-normed tensor"
    # Where a norm spans the first axis, every tile would need the whole tensor.
    if 0 in axes and shape[0] > 1:
        return computed(function, inputs, shape, dtype, held=held, name=name)
    cut = min((axis for axis in axes if shape[axis] > 1), default=len(shape))
    return regionwise(
        lambda _, *arrays: function(*arrays),
        inputs,
        shape,
        dtype,
        needs=lambda region: [region[: min(cut, tensor.ndim)] for tensor in inputs],
        grain=(1,) * cut + shape[cut:],
        held=held,
        name=name,
    )


def lengths_along(values: NDArray[Any], axes: tuple[int, ...]) -> NDArray[np.float64]:
    """The Euclidean norms over these axes, which stay with size 1."""
    return np.asarray(np.sqrt(np.square(np.abs(widened(values))).sum(axes, keepdims=True)))


@dataclass(frozen=True, eq=False, repr=False)
class Decoded(Operation):
    """A tensor that the checkpoint worked out from the inputs. It cannot be made from others, or undone."""

    tensor: LazyTensor
    text: str

    def __repr__(self) -> str:
        return self.text

    def forward(self, inputs: Sequence[LazyTensor]) -> LazyTensor:
        return self.tensor

    def backward(self, result: LazyTensor, inputs: Sequence[LazyTensor]) -> Sequence[LazyTensor]:
        raise Mismatch(
            f"it is the {self.text} of a weight that the template stores otherwise, and cannot be written back"
        )

    def forward_moments(self, inputs: Sequence[LazyTensor]) -> LazyTensor:
        raise Mismatch(f"the optimizer has no moments for the {self.text} of a weight")
