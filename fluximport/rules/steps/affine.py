"""The steps that multiply by a number, or add one."""

import math
import numbers
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from fluximport.errors import RuleError
from fluximport.rules.calls import Call
from fluximport.rules.sizes import ModelSize
from fluximport.rules.steps.step import Step
from fluximport.rules.values import Mismatch
from fluximport.tensors import LazyTensor, elementwise, is_floating


@dataclass(frozen=True, repr=False)
class _Affine(Step):
    number: float

    name: ClassVar[str]
    operation: ClassVar[np.ufunc]
    inverse: ClassVar[np.ufunc]

    @property
    def moves_axes(self) -> bool:
        return False

    @property
    def call(self) -> Call:
        return Call.of(self.name, self.number)

    def do(self, tensor: LazyTensor) -> LazyTensor:
        wide = self._wide_dtype(tensor)
        is_code = tensor.dtype.kind != "c" and (tensor.dtype.itemsize == 1 or not is_floating(tensor.dtype))
        return elementwise(
            lambda values: self.operation(values, self.number, out=values),
            [tensor.astype(wide)],
            np.float32 if is_code else tensor.dtype,
            held=wide,
            name=f"the result of {self!r}",
        )

    def undo(self, result: LazyTensor, original: LazyTensor) -> LazyTensor:
        wide = np.result_type(self._wide_dtype(result), self._wide_dtype(original))
        is_integer = original.dtype.kind != "c" and not is_floating(original.dtype)

        def invert(values: NDArray[Any]) -> Any:
            restored = self.inverse(values, self.number)
            return np.rint(restored) if is_integer else restored

        def restore(before: NDArray[Any], values: NDArray[Any]) -> Any:
            # The import rounded, so the inverse alone would alter weights that nothing has changed since.
            with np.errstate(over="ignore"):
                imported = self.operation(before, self.number).astype(result.dtype)
            return np.where(imported.astype(wide) == values, before, invert(values))

        dtype, name = original.dtype if is_integer else wide, f"the result of the inverse of {self!r}"
        if original.problem is not None or original.shape != result.shape:
            return elementwise(invert, [result.astype(wide)], dtype, name=name)
        return elementwise(
            restore, [original.astype(self._wide_dtype(original)), result.astype(wide)], dtype, name=name
        )

    def forward_moments(self, inputs: Sequence[LazyTensor]) -> LazyTensor:
        # An offset leaves every gradient as it was.
        if self.operation is np.add or self.number == 1:
            return inputs[0]
        raise Mismatch(
            f"optimizer moments cannot follow {self!r}: a scaled weight takes steps of another size, so the run "
            "would not continue as in PyTorch. Apply the factor in the model instead, or mark the leaf with fx.fresh."
        )

    def _wide_dtype(self, tensor: LazyTensor) -> np.dtype[Any]:
        """float32 where that holds the tensor's values and the size of the number, and otherwise 64 bits."""
        is_ordinary = not self.number or 1e-30 < abs(self.number) < 1e30
        if tensor.dtype.kind == "c":
            return np.result_type(tensor.dtype, np.float32 if is_ordinary else np.float64)
        fits = tensor.dtype.itemsize <= (4 if is_floating(tensor.dtype) else 2)
        return np.dtype(np.float32 if fits and is_ordinary else np.float64)


class _Multiply(_Affine):
    name, operation, inverse = "scale", np.multiply, np.divide


class Offset(_Affine):
    """The step `offset`."""

    name, operation, inverse = "offset", np.add, np.subtract


@dataclass(frozen=True, repr=False)
class _ScaleByShape(Step):
    # Not every callable has a hash.
    factor_of: Callable[[tuple[int, ...]], float] = field(hash=False)

    @property
    def moves_axes(self) -> bool:
        return False

    @property
    def call(self) -> Call:
        return Call.of("scale", self.factor_of)

    def do(self, tensor: LazyTensor) -> LazyTensor:
        return self._step_for(tensor).do(tensor)

    def undo(self, result: LazyTensor, original: LazyTensor) -> LazyTensor:
        return self._step_for(original).undo(result, original)

    def forward_moments(self, inputs: Sequence[LazyTensor]) -> LazyTensor:
        return self._step_for(inputs[0]).forward_moments(inputs)

    def _step_for(self, tensor: LazyTensor) -> Step:
        try:
            return scale(self.factor_of(tensor.shape))
        except Exception as error:
            raise self.mismatch(tensor, f"working out the factor raised {error!r}") from error


def _checked(name: str, number: Any) -> float:
    value = np.asarray(number)
    is_real = isinstance(number, numbers.Real) or value.dtype.kind in "iu" or is_floating(value.dtype)
    if value.ndim or not is_real or not math.isfinite(float(number)):
        raise RuleError(f"{name} needs one finite real number, not {number!r}. For anything else, use fx.apply.")
    return float(number)


def scale(factor: float | Callable[[tuple[int, ...]], float]) -> Step:
    """Multiply by `factor`, in float32 or wider, and round once, to the leaf's dtype. An export divides.

    Integers and 8-bit floats become float32. Optimizer moments cannot follow this step.

    Args:
        factor: A finite number other than 0, an `fx.size`, or a function that gives a number from the shape of
            the tensor at this step.

    Returns:
        A step.

    Examples:
        >>> weights = {"w": np.ones(4)}
        >>> step = fx.scale(lambda shape: shape[0] ** -0.5)
        >>> fx.import_torch_ckpt(weights, [fx.param("w", [step])])["params"]["w"].tolist()
        [0.5, 0.5, 0.5, 0.5]
    """
    if isinstance(factor, ModelSize):
        return _Multiply(factor)  # An import rebuilds the step with a number before it runs.
    if callable(factor):
        return _ScaleByShape(factor)
    if not (number := _checked("scale", factor)):
        raise RuleError("scale(0) would erase the tensor, and has no inverse. To start a leaf anew, use fx.fresh.")
    return _Multiply(number)


def offset(amount: float) -> Step:
    """Add `amount`, in float32 or wider, and round once, to the leaf's dtype. An export subtracts.

    Integers and 8-bit floats become float32. Optimizer moments pass through unchanged.

    Args:
        amount: A finite number. Gemma's norms multiply by `1 + weight`, so for a plain norm they take 1.

    Returns:
        A step.

    Examples:
        >>> weights = {"w": np.array([0.0, 0.5])}
        >>> fx.import_torch_ckpt(weights, [fx.param("w", [fx.offset(1)])])["params"]["w"].tolist()
        [1.0, 1.5]
    """
    return Offset(_checked("offset", amount))
