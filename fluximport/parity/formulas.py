"""A function of a model's tensors as data, which can be computed, written as Python, and solved for one tensor.

Mamba runs `-torch.exp(self.A_log)`, and a port may store the result. That is

    formula = Formula.of("negative", Formula.of("exp", Formula.of(TENSOR, "A_log")))

    formula.text({"A_log": "a"})                               -np.exp(a)
    formula.solved_for("A_log", leaf).text({"leaf": "leaf"})   np.log(-leaf)

A formula comes from a trace's file. So its text holds only the operations below and numbers, and no text is ever run.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

TENSOR = "tensor"
"""The operation whose one argument is the name of a tensor."""
_LARGEST_EPSILON = 1e-3


class _Function(NamedTuple):
    text: str
    """The function in Python, with `{}` for each argument."""
    compute: Callable[..., Any]


_OPERATORS = {
    "negative": _Function("-{}", np.negative),
    "add": _Function("{} + {}", np.add),
    "subtract": _Function("{} - {}", np.subtract),
    "multiply": _Function("{} * {}", np.multiply),
    "divide": _Function("{} / {}", np.divide),
    "power": _Function("{} ** {}", np.power),
    "matmul": _Function("{} @ {}", np.matmul),
}
_OF_ONE = ("abs", "arctanh", "cos", "exp", "expm1", "log", "log1p", "sign", "sin", "sqrt", "tanh", "zeros_like")
_OF_TWO = ("append", "cumsum", "expand_dims", "flip", "logaddexp", "maximum", "minimum", "squeeze", "transpose")
_FUNCTIONS = {
    **_OPERATORS,
    **{name: _Function(f"np.{name}({{}})", getattr(np, name)) for name in _OF_ONE},
    **{name: _Function(f"np.{name}({{}}, {{}})", getattr(np, name)) for name in _OF_TWO},
    "sum": _Function("np.sum({}, {}, keepdims=True)", lambda x, axes: np.sum(x, axes, keepdims=True)),
    "mean": _Function("np.mean({}, {}, keepdims=True)", lambda x, axes: np.mean(x, axes, keepdims=True)),
    "var": _Function("np.var({}, {}, ddof={}, keepdims=True)", lambda x, a, d: np.var(x, a, ddof=d, keepdims=True)),
}
_PAIRS_OF_INVERSES = [("exp", "log"), ("expm1", "log1p"), ("tanh", "arctanh"), ("expand_dims", "squeeze")]
_INVERSES = {"negative": "negative", "flip": "flip"} | dict(_PAIRS_OF_INVERSES) | {b: a for a, b in _PAIRS_OF_INVERSES}
# These give their own result again, so that result is an argument that gives it.
_PROJECTIONS = ("abs", "maximum", "minimum", "sign")


@dataclass(frozen=True)
class Formula:
    """An operation with its arguments: formulas, numbers as floats, and axes as integers or tuples of them."""

    operation: str
    arguments: tuple[Any, ...]

    @classmethod
    def of(cls, operation: str, *arguments: Any) -> "Formula":
        return cls(operation, arguments)

    @cached_property
    def mentions(self) -> tuple[str, ...]:
        """The name of each tensor, as often as it occurs."""
        if self.operation == TENSOR:
            return self.arguments
        return tuple(name for operand in self.operands for name in operand.mentions)

    @property
    def tensors(self) -> list[str]:
        return list(dict.fromkeys(self.mentions))

    @property
    def operands(self) -> list["Formula"]:
        return [argument for argument in self.arguments if isinstance(argument, Formula)]

    @cached_property
    def length(self) -> int:
        """How many operations and tensors its text has."""
        return 1 + sum(operand.length for operand in self.operands)

    @property
    def holds_setting(self) -> bool:
        """Whether it has a number that a model of another size may set otherwise, such as `width ** -0.5`."""
        numbers = [argument for argument in self.arguments if isinstance(argument, float)]
        if self.operation == "add":
            numbers = [number for number in numbers if abs(number) > _LARGEST_EPSILON]
        is_setting = self.operation not in ("power", "maximum") and not set(numbers) <= {-1, 0, 1}
        # Nobody writes a factor of 1. It is a ratio that happens to be 1, as that of LoRA's alpha and rank often is.
        is_setting |= self.operation in ("multiply", "divide") and self.arguments[1] == 1
        is_setting |= self.operation == "multiply" and self.arguments[0] == 1
        return is_setting or any(operand.holds_setting for operand in self.operands)

    def renamed(self, names: Mapping[str, str]) -> "Formula":
        if self.operation == TENSOR:
            return Formula.of(TENSOR, names[self.arguments[0]])
        arguments = [each.renamed(names) if isinstance(each, Formula) else each for each in self.arguments]
        return Formula.of(self.operation, *arguments)

    def compute(self, arrays: Mapping[str, Any]) -> Any:
        if self.operation == TENSOR:
            return arrays[self.arguments[0]]
        values = [each.compute(arrays) if isinstance(each, Formula) else each for each in self.arguments]
        return _FUNCTIONS[self.operation].compute(*values)

    def text(self, variables: Mapping[str, str]) -> str:
        """The formula in Python, with a variable for each tensor."""
        if self.operation == TENSOR:
            return variables[self.arguments[0]]
        texts = []
        for argument in self.arguments:
            text = argument.text(variables) if isinstance(argument, Formula) else repr(argument)
            is_compound = text.startswith("-") or getattr(argument, "operation", None) in _OPERATORS
            texts.append(f"({text})" if is_compound and self.operation in _OPERATORS else text)
        return _FUNCTIONS[self.operation].text.format(*texts)

    def solved_for(self, name: str, result: "Formula") -> "Formula | None":
        """What a tensor that occurs once must be for the formula to give `result`, or None if there is no inverse."""
        if self.operation == TENSOR:
            return result
        operand = next(operand for operand in self.operands if name in operand.mentions)
        others = [argument for argument in self.arguments if argument is not operand]
        wanted = _undone(self.operation, result, others, is_first=self.arguments[0] is operand)
        return None if wanted is None else operand.solved_for(name, wanted)

    def to_json(self) -> list[Any]:
        return [self.operation, *(each.to_json() if isinstance(each, Formula) else each for each in self.arguments)]

    @classmethod
    def from_json(cls, data: Any) -> "Formula":
        """The opposite of `to_json`. Damage raises `KeyError`, `TypeError` or `ValueError`."""
        operation, *arguments = data
        if operation == TENSOR and [type(argument) for argument in arguments] == [str]:
            return cls.of(TENSOR, *arguments)
        formula = cls.of(operation, *map(_argument_from_json, arguments))
        if len(arguments) != _FUNCTIONS[operation].text.count("{}") or not formula.operands:
            raise ValueError(f"{operation} has the wrong arguments")
        return formula


def _argument_from_json(data: Any) -> Any:
    if type(data) is int or (type(data) is float and math.isfinite(data)):
        return data
    if isinstance(data, list) and all(type(axis) is int for axis in data):
        return tuple(data)
    return Formula.from_json(data)


def _undone(operation: str, result: Formula, others: list[Any], *, is_first: bool) -> Formula | None:
    """One argument of an operation, from its result and its other arguments."""
    if operation in _INVERSES:
        return Formula.of(_INVERSES[operation], result, *others)
    if operation in _PROJECTIONS:
        return result
    match operation, others, is_first:
        case "sqrt", _, _:
            return Formula.of("power", result, 2.0)
        case "add", [term], _:
            return Formula.of("subtract", result, term)
        case "multiply", [factor], _:
            return Formula.of("divide", result, factor)
        case "subtract", [term], True:
            return Formula.of("add", result, term)
        case "divide", [divisor], True:
            return Formula.of("multiply", result, divisor)
        case "subtract" | "divide", [first], False:
            return Formula.of(operation, first, result)
        case "power", [exponent], True:
            return Formula.of("power", result, Formula.of("divide", 1.0, exponent))
        case "logaddexp", [0.0], _:
            return Formula.of("log", Formula.of("expm1", result))
        case "transpose", [axes], _:
            return Formula.of("transpose", result, tuple(np.argsort(axes).tolist()))
    return None
