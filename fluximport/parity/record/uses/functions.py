"""Following what PyTorch computes from weights alone, since a port may store the result.

Mamba runs `-torch.exp(self.A_log.float())`, which gives the formulas `exp(A_log)` and `-exp(A_log)`.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch

from fluximport.parity.formulas import Formula
from fluximport.parity.record.torch_operations import COPIES, TorchOperation, tensors_in
from fluximport.parity.record.uses.weight_values import WeightValues, WeightView

# A longer formula is a computation of the model's, such as a layer on learned queries, and no form of a weight.
_LONGEST = 48
_NUMPY_NAMES = {
    **{name: name for name in ("abs", "add", "cos", "exp", "expm1", "log", "log1p", "sign", "sin", "sqrt", "tanh")},
    "neg": "negative",
    "atanh": "arctanh",
    "sub": "subtract",
    "mul": "multiply",
    "div": "divide",
    "pow": "power",
    "maximum": "maximum",
    "minimum": "minimum",
    "clamp_min": "maximum",
    "clamp_max": "minimum",
}
_of = Formula.of


class WeightFunctions:
    """`formulas` has each function of weights that PyTorch computed, in order."""

    def __init__(self, values: WeightValues) -> None:
        self.formulas: dict[Formula, None] = {}
        self._values = values

    def observe(self, operation: TorchOperation, views: Sequence[WeightView | None]) -> None:
        """`views` has an entry for each of the operation's tensors."""
        for tensor in operation.written:
            self._values.forget(tensor)
        results = tensors_in(operation.result)
        known = [view for view in views if view is not None]
        if operation.name == "cat" and known:
            self._follow_concatenation(operation, views)
        if not known or len(known) < len(views) or not results or not results[0].is_floating_point():
            return
        if operation.name in COPIES and known[0].is_whole:
            self._values.note_copy(results[0], known[0])
        elif not (operation.written and known[0].name):
            self._follow(operation, known, results[0])

    def _follow_concatenation(self, operation: TorchOperation, views: Sequence[WeightView | None]) -> None:
        """Follow vectors that are joined with zeros, as where only queries and values have a bias."""
        parts = [view.as_viewed() if view else None for view in views]
        by_shape = {tensor.shape: part for tensor, part in zip(operation.tensors, parts, strict=True) if part}
        if None not in parts or operation.result.ndim != 1:
            return  # Whole weights that are joined are no function, and `Joins` has them.
        formula = None
        for tensor, part in zip(operation.tensors, parts, strict=True):
            if part is None and (tensor.shape not in by_shape or tensor.any()):
                return
            part = part or _of("zeros_like", by_shape[tensor.shape])
            formula = part if formula is None else _of("append", formula, part)
        if formula is not None and formula.length <= _LONGEST:
            self.formulas[formula] = None

    def _follow(self, operation: TorchOperation, views: Sequence[WeightView], result: Any) -> None:
        name, tensors = operation.name.removesuffix("_"), operation.tensors
        # Where all operands are reshaped alike, an elementwise function may as well come before the reshape.
        is_reshaped_alike = _are_reshaped_alike([*tensors, result], views)
        formula = None
        if is_reshaped_alike:
            formula = _elementwise(name, _arguments(operation, [view.formula for view in views]), operation.kwargs)
        shape = None if formula is None else views[0].shape

        operands = [view.as_viewed() for view in views]
        if formula is None and None not in operands and _repeats_only_to_broadcast(tensors, result):
            arguments = _arguments(operation, operands)
            formula = _elementwise(name, arguments, operation.kwargs) or _along_axes(name, arguments, operation)
        if formula is not None and formula.length <= _LONGEST:
            self.formulas[formula] = None
            self._values.note(result, formula, shape)


def _are_reshaped_alike(tensors: Sequence[Any], views: Sequence[WeightView]) -> bool:
    if any(not tensor.is_contiguous() or tensor.shape != tensors[0].shape for tensor in tensors):
        return False
    are_in_order = all(_keeps_order(view) and view.shape == views[0].shape for view in views)
    return are_in_order and tensors[0].numel() == math.prod(views[0].shape)


def _keeps_order(view: WeightView) -> bool:
    axes = [axis for axis in view.axes or () if axis is not None]
    return axes == sorted(axes)


def _repeats_only_to_broadcast(tensors: Sequence[Any], result: Any) -> bool:
    """A formula leaves out `expand`, which is harmless where another operand has the result's shape anyway."""
    plain = [tensor for tensor in tensors if 0 not in tensor.stride()]
    return len(plain) == len(tensors) or any(tensor.shape == result.shape for tensor in plain)


def _arguments(operation: TorchOperation, operands: Sequence[Formula | None]) -> list[Any]:
    """The operation's positional arguments, with a formula in place of each tensor."""
    waiting = iter(operands)
    return [next(waiting) if isinstance(argument, torch.Tensor) else argument for argument in operation.args]


def _elementwise(name: str, arguments: Sequence[Any], options: Any) -> Formula | None:
    numbers = [argument for argument in arguments if isinstance(argument, int | float)]
    if options or not all(map(math.isfinite, numbers)):
        return None
    arguments = [float(argument) if isinstance(argument, int) else argument for argument in arguments]
    if name in _NUMPY_NAMES and len(arguments) <= 2:
        return _of(_NUMPY_NAMES[name], *arguments)
    return _composed(name, arguments)


def _composed(name: str, arguments: Sequence[Any]) -> Formula | None:
    """The formula of an elementwise operation that NumPy has no function for."""
    match name, arguments:
        case "rsub", [x, first]:
            return _of("subtract", first, x)
        case "reciprocal", [x]:
            return _of("divide", 1.0, x)
        case "rsqrt", [x]:
            return _of("divide", 1.0, _of("sqrt", x))
        case "exp2", [x]:
            return _of("exp", _of("multiply", x, math.log(2)))
        case "relu", [x]:
            return _of("maximum", x, 0.0)
        case "sigmoid", [x]:
            return _sigmoid(x)
        case "silu", [x]:
            return _of("multiply", x, _sigmoid(x))
        case "softplus", [x]:
            return _of("logaddexp", 0.0, x)
        case "log_sigmoid_forward", [x]:
            return _of("negative", _of("logaddexp", 0.0, _of("negative", x)))
        case "clamp" | "hardtanh", [x, *bounds] if bounds:
            return _clamped(x, *bounds)
    return None


def _sigmoid(x: Formula) -> Formula:
    return _of("divide", 1.0, _of("add", 1.0, _of("exp", _of("negative", x))))


def _clamped(x: Formula, lowest: Any, highest: Any = None) -> Formula:
    x = x if lowest is None else _of("maximum", x, lowest)
    return x if highest is None else _of("minimum", x, highest)


def _along_axes(name: str, arguments: Sequence[Any], operation: TorchOperation) -> Formula | None:
    """The formula of an operation that combines elements."""
    match name, arguments:
        case "mm" | "bmm" | "mv", [left, right]:
            return _of("matmul", left, right)
        case "cumsum", [x, int(axis)]:
            return _of("cumsum", x, axis)
        case "flip", [x, axes]:
            return _of("flip", x, tuple(axes))
        case "_softmax", [x, int(axis), _]:
            return _of("divide", _of("exp", x), _of("sum", _of("exp", x), axis))
        case "sum" | "mean", [x, *rest]:
            return _reduced(operation, _of(name, x, _axes(operation, rest)))
        case "var" | "std", [x, *rest]:
            correction = operation.kwargs.get("correction")
            variance = _of("var", x, _axes(operation, rest), 1 if correction is None else int(correction))
            return _reduced(operation, variance, with_root=name == "std")
        case "linalg_vector_norm" | "norm", [x, *rest] if rest[:1] in ([], [2]):
            return _reduced(operation, _of("sum", _of("power", x, 2.0), _axes(operation, rest[1:])), with_root=True)
    return None


def _axes(operation: TorchOperation, arguments: Sequence[Any]) -> tuple[int, ...]:
    """The axes of a reduction, which are the first of these arguments, or else all."""
    return tuple(arguments[0] if arguments and arguments[0] else range(operation.args[0].ndim))


def _reduced(operation: TorchOperation, reduction: Formula, *, with_root: bool = False) -> Formula:
    """A formula's reductions keep their axes, and PyTorch's may not."""
    formula = _of("sqrt", reduction) if with_root else reduction
    keeps_axes = operation.result.ndim == operation.args[0].ndim
    return formula if keeps_axes else _of("squeeze", formula, reduction.arguments[1])
