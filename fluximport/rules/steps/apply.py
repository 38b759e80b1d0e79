"""The step that runs a function of the user's own."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fluximport.rules.calls import Call
from fluximport.rules.steps.step import Step
from fluximport.rules.values import Mismatch
from fluximport.tensors import LazyTensor, computed, is_floating

ArrayFunction = Callable[[NDArray[Any]], Any]


@dataclass(frozen=True, repr=False)
class _Apply(Step):
    # Not every callable has a hash.
    function: ArrayFunction = field(hash=False)
    inverse: ArrayFunction | None = field(hash=False)

    @property
    def call(self) -> Call:
        return Call.of("apply", self.function, inverse=self.inverse)

    def summary(self) -> str:
        return repr(Call.of("apply", self.function))

    @cached_property
    def _results(self) -> dict[tuple[Any, ...], tuple[tuple[int, ...], np.dtype[Any]]]:
        """The shape and dtype of the function's result, for each shape and dtype that it was tried on."""
        return {}

    def do(self, tensor: LazyTensor) -> LazyTensor:
        kind = (tensor.shape, tensor.dtype)
        if kind not in self._results:
            sample = self._try_out(tensor)
            self._results[kind] = (sample.shape, sample.dtype)
        return computed(self.function, [tensor], *self._results[kind], name=f"the result of {self.summary()}")

    def undo(self, result: LazyTensor, original: LazyTensor) -> LazyTensor:
        if self.inverse is None:
            raise Mismatch(f"{self.summary()} has no inverse. Give it one: fx.apply(function, inverse=...).")
        name = f"the result of the inverse of {self.summary()}"
        inverse = self.inverse
        if is_floating(original.dtype):
            # Wide, so that it is the export's checked cast that narrows the values.
            return computed(inverse, [result], original.shape, np.float64, name=name)

        def nearest(values: NDArray[Any]) -> NDArray[Any]:
            restored = np.asarray(inverse(values))
            return np.rint(restored) if is_floating(restored.dtype) and original.dtype.kind != "c" else restored

        return computed(nearest, [result], original.shape, original.dtype, name=name)

    def forward_moments(self, inputs: Sequence[LazyTensor]) -> LazyTensor:
        raise Mismatch(
            f"optimizer moments cannot follow {self.summary()}, which may change the scale of the gradients. "
            "Say the same with transpose, reshape, rearrange, flip or take."
        )

    def _try_out(self, tensor: LazyTensor) -> NDArray[Any]:
        try:
            return call_on_made_up_values(self.function, [tensor])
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
    """Pass the whole tensor, as a NumPy array, through a function.

    Planning calls `function` on made-up values, to learn the shape and dtype of its result. An import or a save then
    calls it once for each tensor, and holds the whole result in memory. Optimizer moments cannot follow this step.

    Args:
        function: It gets the array in the file's dtype, so widen a 16-bit one before any arithmetic.
        inverse: The opposite function, which an export needs. For integers in the file, its result is rounded to the
            nearest.

    Returns:
        A step.

    Examples:
        >>> weights = {"w": np.array([4.0, 9.0])}
        >>> fx.import_torch_ckpt(weights, [fx.param("w", [fx.apply(np.sqrt, np.square)])])["params"]["w"].tolist()
        [2.0, 3.0]
    """
    return _Apply(function, inverse)
