"""One rule of a rule file, with its names kept apart so that the rules of numbered blocks can be merged.

    Line("linear", ("h.0.fc", "Dense_0"), (NameAt(0),), {"to": NameAt(1)})

stands for `fx.linear("h.0.fc", to="Dense_0")`.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from fluximport.rules.calls import Call


@dataclass(frozen=True)
class NameAt:
    """Stands for the line's name at this position."""

    position: int


@dataclass(frozen=True, eq=False)
class Line:
    """A call of `fx.<function>`. The first of `names` is its pattern, and the others are filled from that."""

    function: str
    names: tuple[str, ...]
    arguments: tuple[Any, ...] = (NameAt(0),)
    options: Mapping[str, Any] = field(default_factory=dict)
    comment: str = ""

    @cached_property
    def form(self) -> str:
        """All that the line says but its names. Only lines of one form can be merged."""
        return self._call_with(("",) * len(self.names)).text() + self.comment

    @property
    def call(self) -> Call:
        return self._call_with(self.names)

    def _call_with(self, names: tuple[str, ...]) -> Call:
        options = {key: _with_names(value, names) for key, value in self.options.items()}
        # A target that repeats the pattern goes without saying. `{-1}` does not, as each side has its own last entry.
        if "to" in options and options["to"] == names[0] and "{-" not in names[0]:
            del options["to"]
        return Call(self.function, tuple(_with_names(value, names) for value in self.arguments), options)


def _with_names(value: Any, names: tuple[str, ...]) -> Any:
    if isinstance(value, list):
        return [_with_names(item, names) for item in value]
    return names[value.position] if isinstance(value, NameAt) else value


def step(function: str, /, *arguments: Any, **options: Any) -> Call:
    """The call of a step, such as `step("transpose", 1, 0)`."""
    return Call(function, arguments, options)
