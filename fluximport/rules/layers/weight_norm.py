"""Flax's `WeightNorm`, which rescales the kernel of the layer that it wraps on every call."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from fluximport.rules.layers.kind import Layer, in_flax
from fluximport.rules.model import Model, Path, Slot
from fluximport.rules.steps.arithmetic import lengths_along
from fluximport.rules.values import Mismatch, Operation, Value
from fluximport.tensors import LazyTensor, computed, widened

# What the rounding of 16-bit weights can do to a length.
_UNIT_TOLERANCE = 1e-2


@dataclass(frozen=True)
class WeightNormWrapper(Layer):
    classes = in_flax("WeightNorm")
    wrapped_child = "layer_instance"

    feature_axes: tuple[int, ...]
    use_scale: bool
    normalises: Callable[[Path], bool]
    """Whether it applies to the leaf at this path within the wrapped layer."""
    inner: Path | None
    """The path of the wrapped layer in linen, where that may be the wrapper's sibling."""

    @classmethod
    def of(cls, module: Any) -> Self:
        axes = tuple(np.atleast_1d(() if module.feature_axes is None else module.feature_axes).tolist())
        chosen = module.variable_filter
        # NNX chooses the leaves by a function, and linen by words in their paths.
        if callable(chosen):
            return cls(axes, module.use_scale, lambda path: bool(chosen(path, None)), None)
        inner = tuple(module.layer_instance.path) if module.layer_instance.scope else None
        words = list(chosen or [""])
        return cls(axes, module.use_scale, lambda path: any(word in "/".join(path) for word in words), inner)

    def complete(self, path: Path, model: Model, values: Mapping[Slot, Value]) -> Mapping[Slot, Value]:
        """Give each scale the lengths of its kernel, so that the wrapper leaves the kernel as it is."""
        inner = self.inner or (*path, self.wrapped_child)
        in_wrapper = dict(_slots_below(model, path))
        completed = {}
        for within, slot in _slots_below(model, inner):
            if slot not in values or values[slot].shape != slot.shape:
                continue
            scale = in_wrapper.get(_nnx_scale_path(within)) or in_wrapper.get((inner[-1], *within, "scale"))
            if scale is not None and scale not in values:
                completed[scale] = values[slot].then(_Lengths(self._axes(slot), len(slot.shape) - len(scale.shape)))
            elif not self.use_scale and self.normalises(within):
                completed[slot] = values[slot].then(_UnitLength(self._axes(slot)))
        return completed

    def _axes(self, slot: Slot) -> tuple[int, ...]:
        """The axes that a length is taken over."""
        rank = len(slot.shape)
        return tuple(
            axis for axis in range(rank) if axis not in self.feature_axes and axis - rank not in self.feature_axes
        )


def _slots_below(model: Model, path: Path) -> list[tuple[Path, Slot]]:
    """Each leaf below a path, with its own path from there."""
    return [(node.path[len(path) :], slot) for node in model.node(path).walk() for slot in node.slots]


def _nnx_scale_path(kernel: Path) -> Path:
    """NNX keeps the scales in a dict, whose keys are the kernels' paths as tuples."""
    return "scales", str(tuple(int(key) if key.isdigit() else key for key in kernel))


def _rescaled(kernel: NDArray[Any], axes: tuple[int, ...], wanted: Any) -> NDArray[Any]:
    lengths = lengths_along(kernel, axes)
    new_lengths = np.broadcast_to(wanted, lengths.size).reshape(lengths.shape)
    return np.asarray(widened(kernel) * new_lengths / np.where(lengths, lengths, 1))


@dataclass(frozen=True)
class _Lengths(Operation):
    reduced: tuple[int, ...]
    count: int
    """How many axes the scale lacks. Under a scan that is fewer than the wrapper's own settings say."""

    def __repr__(self) -> str:
        return "lengths"

    @property
    def _axes(self) -> tuple[int, ...]:
        return self.reduced[len(self.reduced) - self.count :]

    def forward(self, inputs: Sequence[LazyTensor]) -> LazyTensor:
        shape = [size for axis, size in enumerate(inputs[0].shape) if axis not in self._axes]
        return computed(
            lambda kernel: lengths_along(kernel, self._axes).reshape(shape),
            inputs,
            shape,
            inputs[0].dtype,
            held=np.float64,
        )

    def backward(self, result: LazyTensor, inputs: Sequence[LazyTensor]) -> Sequence[LazyTensor]:
        def rescale(scale: NDArray[Any], kernel: NDArray[Any]) -> NDArray[Any]:
            return _rescaled(kernel, self._axes, widened(scale).reshape(-1))

        return [computed(rescale, [result, *inputs], inputs[0].shape, inputs[0].dtype, held=np.float64)]

    def forward_moments(self, inputs: Sequence[LazyTensor]) -> LazyTensor:
        raise Mismatch("the file has no moments for the scale of Flax's WeightNorm. Mark the layer with fx.fresh.")


@dataclass(frozen=True)
class _UnitLength(Operation):
    axes: tuple[int, ...]

    def __repr__(self) -> str:
        return "unit_length"

    def forward(self, inputs: Sequence[LazyTensor]) -> LazyTensor:
        rounding = _UNIT_TOLERANCE if inputs[0].dtype.itemsize < 4 else 0
        if not np.allclose(lengths_along(inputs[0].read(), self.axes), 1, rtol=0, atol=rounding + 1e-5):
            raise Mismatch(
                "Flax's WeightNorm has use_scale=False, so it would rescale this kernel to length 1, and the file's "
                "has other lengths. Pass use_scale=True, or drop the wrapper."
            )
        return inputs[0]

    def backward(self, result: LazyTensor, inputs: Sequence[LazyTensor]) -> Sequence[LazyTensor]:
        return [computed(lambda k: _rescaled(k, self.axes, 1), [result], result.shape, result.dtype, held=np.float64)]

    def forward_moments(self, inputs: Sequence[LazyTensor]) -> LazyTensor:
        return inputs[0]
