"""One rule of a rule file. Names reach the text only through `literal`."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from fluximport.text import string_literal


class Code(str):
    """Python that is written as it stands. It never holds a name from a file."""


@dataclass(frozen=True)
class Name:
    """Stands for the line's name at this position."""

    at: int


@dataclass(frozen=True)
class Line:
    """A call of `fx.<function>`. The first of `names` is its pattern, and the others are filled from that."""

    function: str
    names: tuple[str, ...]
    arguments: tuple[Any, ...] = (Name(0),)
    options: tuple[tuple[str, Any], ...] = ()
    comment: str = ""

    @property
    def form(self) -> str:
        """All that it says but its names."""
        return self.text(("",) * len(self.names)) + self.comment

    def text(self, names: tuple[str, ...] | None = None, *, width: float = math.inf) -> str:
        names = self.names if names is None else names
        options = [(key, value) for key, value in self.options if value != Name(1) or names[0] != names[1]]
        shown = [literal(value, names) for value in self.arguments]
        shown += [f"{key}={literal(value, names)}" for key, value in options]
        call = f"fx.{self.function}({', '.join(shown)})"
        return (
            call
            if len(call) <= width
            else "\n".join([f"fx.{self.function}(", *(f"    {part}," for part in shown), ")"])
        )


def literal(value: Any, names: tuple[str, ...] = ()) -> str:
    if isinstance(value, Code):
        return value
    if isinstance(value, Name):
        return literal(names[value.at])
    if isinstance(value, str):
        return string_literal(value)
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{literal(key)}: {literal(item, names)}" for key, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        items = ", ".join(literal(item, names) for item in value)
        return f"[{items}]" if isinstance(value, list) else f"({items})"
    return repr(value)


def step(function: str, *arguments: Any, **options: Any) -> Code:
    return Code(Line(function, (), arguments, tuple(options.items())).text())
