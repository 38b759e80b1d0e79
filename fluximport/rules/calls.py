"""The call that makes a rule or a step, as data, and the one printer of such calls.

    call = Call.of("layer", "fc", {"weight": ("kernel", [transpose()])})

    repr(call)      layer('fc', {'weight': ('kernel', [transpose()])})          in plans
    call.advice()   fx.layer('fc', {'weight': ('kernel', [fx.transpose()])})    in messages, to paste
    call.text()     fx.layer("fc", {"weight": ("kernel", [fx.transpose()])})    in rule files

Names from a checkpoint are only ever written as string literals.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from fluximport.text import string_literal


class Expression(NamedTuple):
    """A value that reads better as Python than as its `repr`, such as `64 ** -0.5`. It never holds a file's text."""

    text: str
    value: Any = None


class _Spelling(NamedTuple):
    prefix: str
    quote: Callable[[str], str]


_PLAIN = _Spelling("", repr)
_ADVICE = _Spelling("fx.", repr)
_FILE = _Spelling("fx.", string_literal)


@dataclass(frozen=True, repr=False)
class Call:
    """A call of `fx.<function>`."""

    function: str
    arguments: tuple[Any, ...] = ()
    options: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, function: str, /, *arguments: Any, **options: Any) -> "Call":
        """The call with these arguments. Options that are None are left out, and steps become their own calls."""
        given = {name: value for name, value in options.items() if value is not None}
        return cls(function, _as_data(arguments), _as_data(given))

    def __repr__(self) -> str:
        return self._written(_PLAIN)

    def advice(self) -> str:
        """The call for a message."""
        return self._written(_ADVICE)

    def text(self, width: float = math.inf) -> str:
        """The call for a rule file: on one line if that fits the width, and else with a line for each argument."""
        one_line = self._written(_FILE)
        if len(one_line) <= width:
            return one_line
        return "\n".join([f"fx.{self.function}(", *(f"    {part}," for part in self._parts(_FILE)), ")"])

    def named(self, name: str) -> "Call":
        """The call with the name of a module put before its other arguments."""
        return Call(self.function, (name, *self.arguments), self.options)

    @property
    def holds_function(self) -> bool:
        """Whether an argument is a function, of which the text can show only the name."""
        return any(callable(value) for value in _everything_in(self))

    def uses(self, function: str) -> bool:
        """Whether this is a call of `fx.<function>`, or holds one among its arguments."""
        return any(isinstance(value, Call) and value.function == function for value in _everything_in(self))

    def _written(self, spelling: _Spelling) -> str:
        return f"{spelling.prefix}{self.function}({', '.join(self._parts(spelling))})"

    def _parts(self, spelling: _Spelling) -> list[str]:
        arguments = [_written(value, spelling) for value in self.arguments]
        return arguments + [f"{name}={_written(value, spelling)}" for name, value in self.options.items()]


def _as_data(value: Any) -> Any:
    """A copy that later changes to the caller's lists cannot reach."""
    if isinstance(value, Mapping):
        return {key: _as_data(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_as_data(item) for item in value)
    call = getattr(value, "call", None)
    return call if isinstance(call, Call) else value


def _everything_in(call: Call) -> Iterator[Any]:
    """The call, and each value that it holds at any depth."""
    waiting: list[Any] = [call]
    while waiting:
        value = waiting.pop()
        yield value
        if isinstance(value, Call):
            waiting += [*value.arguments, *value.options.values()]
        elif isinstance(value, list | tuple):
            waiting += value
        elif isinstance(value, dict):
            waiting += value.values()


def _written(value: Any, spelling: _Spelling) -> str:
    if isinstance(value, Call):
        return value._written(spelling)
    if isinstance(value, Expression):
        return value.text
    if isinstance(value, str):
        return spelling.quote(value)
    if isinstance(value, Mapping):
        entries = [f"{_written(key, spelling)}: {_written(item, spelling)}" for key, item in value.items()]
        return "{" + ", ".join(entries) + "}"
    if isinstance(value, list | tuple):
        items = ", ".join(_written(item, spelling) for item in value)
        if isinstance(value, list):
            return f"[{items}]"
        return f"({items},)" if len(value) == 1 else f"({items})"
    return _written_scalar(value)


def _written_scalar(value: Any) -> str:
    if isinstance(value, slice):
        bounds = (value.start, value.stop, value.step) if value.step else (value.start or 0, value.stop)
        return f"slice({', '.join(map(_written_scalar, bounds))})"
    if callable(value):
        return str(getattr(value, "__name__", "function"))
    if isinstance(value, np.generic):
        # NumPy's own form, `np.int64(4)`, needs an import that a rule file lacks.
        value = value.item()
    if isinstance(value, float) and not math.isfinite(value):
        return f"float('{value}')"
    return repr(value)
