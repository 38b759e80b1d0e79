"""The step that runs a function of the user's own."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fluximport.rules.calls import Call
from fluximport.rules.steps.step import Step
from fluximport.rules.values import Mismatch
from fluximport.tensors import LazyTensor, computed, is_floating

ArrayFunction = Callable[[NDArray[Any]], Any]


class _Apply(Step):
    def __init__(self, function: ArrayFunction, inverse: ArrayFunction | None) -> None:
        self._function = function
        self._inverse = inverse
        self._results: dict[tuple[Any, ...], tuple[tuple[int, ...], np.dtype[Any]]] = {}

    @property
    def call(self) -> Call:
        return Call.of("apply", self._function)

    def do(self, tensor: LazyTensor) -> LazyTensor:
        kind = (tensor.shape, tensor.dtype)
        if kind not in self._results:
            sample = self._try_out(tensor)
            self._results[kind] = (sample.shape, sample.dtype)
        return computed(self._function, [tensor], *self._results[kind], name=f"the result of {self!r}")

    def undo(self, result: LazyTensor, original: LazyTensor) -> LazyTensor:
        if self._inverse is None:
            raise Mismatch(f"{self!r} has no inverse. Give it one: fx.apply(function, inverse=...).")
        name = f"the result of the inverse of {self!r}"
        inverse = self._inverse
        if is_floating(original.dtype):
            # Wide, so that it is the export's checked cast that narrows the values.
            return computed(inverse, [result], original.shape, np.float64, name=name)

        def nearest(values: NDArray[Any]) -> NDArray[Any]:
            restored = np.asarray(inverse(values))
            return np.rint(restored) if is_floating(restored.dtype) and original.dtype.kind != "c" else restored

        return computed(nearest, [result], original.shape, original.dtype, name=name)

    def forward_moments(self, inputs: Sequence[LazyTensor]) -> LazyTensor:
        raise Mismatch(
            f"optimizer moments cannot follow {self!r}, which may change the scale of the gradients. "
            "Say the same with transpose, reshape, rearrange, flip or take."
        )

    def _try_out(self, tensor: LazyTensor) -> NDArray[Any]:
        try:
            return call_on_made_up_values(self._function, [tensor])
        except Exception as error:
            raise self.mismatch(tensor, f"on made-up values it raised {error!r}") from error


def call_on_made_up_values(function: Callable[..., Any], tensors: Sequence[LazyTensor]) -> NDArray[Any]:
    """Planning reads no data, so a result's shape and dtype come from a call on made-up values."""
    with np.errstate(all="ignore"):
        try:
            return np.asarray(function(*(np.zeros(tensor.shape, tensor.dtype) for tensor in tensors)))
        except Exception:
            # Zeros cost no memory, but a matrix of them is singular.
            generator = np.random.default_rng(0)
            arrays = [generator.random(tensor.shape, np.float32).astype(tensor.dtype) for tensor in tensors]
        return np.asarray(function(*arrays))


def apply(function: ArrayFunction, inverse: ArrayFunction | None = None) -> Step:
    """Pass the whole tensor, as a NumPy array, through `function`. An export needs the `inverse`.

    The array has the file's dtype, so widen a 16-bit one before any arithmetic.
    Planning calls `function` on made-up values, to learn the shape and dtype of its result. An import or a save
    then calls it once for each tensor. For integers in the file, the result of `inverse` is rounded to the nearest.
    """
    return _Apply(function, inverse)
