"""What all rules and steps have in common."""

from collections.abc import Iterable, Mapping
from typing import Literal

from fluximport.errors import RuleError
from fluximport.rules.calls import Call

Stored = Literal["out_in", "in_out"]


class Rule:
    """One item of a rule list, made by a function such as `linear` or `rename`."""

    mixes_layouts = False
    """Whether the rule shows that the file stores some linear weights as [in, out]."""

    def __init__(self, call: Call, pattern: str) -> None:
        self.call = call
        """The function and the arguments that made the rule. Its text, wherever it is shown, comes from this."""
        self.pattern_text = pattern

    def __repr__(self) -> str:
        return repr(self.call)


def checked_rules(rules: object) -> list[Rule]:
    """The rules as a flat list."""
    if isinstance(rules, Rule):
        return [rules]
    if isinstance(rules, str | Mapping) or not isinstance(rules, Iterable):
        raise RuleError(
            f"a {type(rules).__name__} is not a rule. Rules are a list such as [fx.linear('fc'), fx.norm('ln')], "
            "and a model goes in like=."
        )
    return [rule for item in rules for rule in checked_rules(item)]


def is_in_out(stored: Stored) -> bool:
    if stored not in ("out_in", "in_out"):
        raise RuleError(f"stored= is 'out_in' (torch.nn.Linear) or 'in_out' (GPT-2's Conv1D), not {stored!r}")
    return stored == "in_out"


def shown_stored(stored: Stored) -> str | None:
    return stored if is_in_out(stored) else None
