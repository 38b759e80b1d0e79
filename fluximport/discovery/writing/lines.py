"""One rule of a rule file, with its names kept apart so that the rules of numbered blocks can be merged."""

from dataclasses import dataclass
from typing import Any

from fluximport.rules.calls import Call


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
        """All that the line says but its names."""
        return self._call_with(("",) * len(self.names)).text() + self.comment

    @property
    def call(self) -> Call:
        return self._call_with(self.names)

    def _call_with(self, names: tuple[str, ...]) -> Call:
        def filled(value: Any) -> Any:
            if isinstance(value, list):
                return [filled(item) for item in value]
            return names[value.at] if isinstance(value, Name) else value

        # A target that repeats the pattern goes without saying.
        options = {key: filled(value) for key, value in self.options if value != Name(1) or names[0] != names[1]}
        return Call(self.function, tuple(map(filled, self.arguments)), options)
