"""A doubt about a module's layout, and the problem that it becomes."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from fluximport.errors import Problem
from fluximport.patterns import Pattern, for_every_block
from fluximport.rules.engine.layouts.origin import Origin


class Call(NamedTuple):
    """A rule to paste, less the module's name."""

    function: str
    arguments: str = ""

    def text(self, name: str) -> str:
        return f"fx.{self.function}({name!r}{self.arguments and ', '}{self.arguments})"


class Advice(NamedTuple):
    origin: Origin
    is_refusal: bool
    reason: str
    fix: Call | None = None
    otherwise: Call | None = None
    """The rule that keeps the layout as it is."""
    condition: str = ""
    """When `otherwise` is the right one."""


def edit_call(steps: dict[str, list[str]]) -> Call:
    entries = (f"{tensor!r}: [{', '.join(texts)}]" for tensor, texts in steps.items())
    return Call("edit", f"{{{', '.join(entries)}}}")


def problems_of(advice: Iterable[Advice], origins: Sequence[Origin]) -> Iterator[Problem]:
    """One problem for all the blocks that need the same rule, if its pattern would name no other."""
    groups: dict[tuple[str, tuple[object, ...]], dict[str, Advice]] = {}
    for each in advice:
        for module in each.origin.modules:
            groups.setdefault((for_every_block(module), each[1:]), {}).setdefault(module, each)
    known = {module for origin in origins for module in origin.modules} if groups else set()
    for (pattern, _), group in groups.items():
        is_one_rule = len(group) > 1 and all(name in group for name, _ in Pattern(pattern).select(known))
        for module, each in list(group.items())[: 1 if is_one_rule else None]:
            name = pattern if is_one_rule else module
            facts = {"reason": each.reason}
            if each.fix is not None:
                facts["fix"] = each.fix.text(name)
                facts["reason"] += f" {'Add' if each.is_refusal else 'If so, add'} {facts['fix']}."
            if each.otherwise is not None:
                facts["otherwise"] = each.otherwise.text(name)
                facts["reason"] += f" If {each.condition}, add {facts['otherwise']}."
            yield Problem("layout" if each.is_refusal else "assumption", module, each.origin.leaf.path, facts)
