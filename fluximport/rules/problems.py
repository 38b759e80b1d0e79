"""Gathering everything that is wrong with a mapping."""

from fluximport.errors import RuleError
from fluximport.rules.rule import Rule
from fluximport.rules.values import Misfit
from fluximport.text import printable


class Problems:
    def __init__(self) -> None:
        self.errors: list[str] = []
        self.warnings: list[str] = []

    def add(self, text: str) -> None:
        """Note a problem. Its text starts with the name that it is about."""
        self.errors.append(text)

    def warn(self, text: str) -> None:
        self.warnings.append(text)

    def misfit(self, rule: Rule | str, subject: str, misfit: Misfit) -> None:
        self.add(f"{subject or '(top level)'}: under {rule}, {misfit}")


def error_of(heading: str, sections: dict[str, list[str]]) -> RuleError:
    lines = [heading]
    for title, items in sections.items():
        if items:
            lines += ["", *([title] if title else []), *(f"  - {item}" for item in items)]
    return RuleError("\n".join(map(printable, lines)))
