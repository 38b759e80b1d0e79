"""Stage 2: layer rules claim tensors, and say where each goes."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cache, partial
from typing import NamedTuple

from fluximport.errors import Problem
from fluximport.rules.edits import StateDict
from fluximport.rules.engine.matching import Request
from fluximport.rules.indexes import NameIndex
from fluximport.rules.layers.custom import CustomConversion
from fluximport.rules.layers.kind import Layer
from fluximport.rules.layers.layer_rule import Claim, LayerRule, Scope, TorchModule
from fluximport.rules.moves import Positions
from fluximport.rules.rule import Rule
from fluximport.rules.values import Mismatch, Value


class Item(NamedTuple):
    """A value that is bound for a leaf, or for one entry of a stacked leaf."""

    path: str
    value: Value
    collection: str
    rule: LayerRule | None
    positions: Positions = ()


class Failure(NamedTuple):
    """A module that did not suit its rule."""

    path: str
    entries: list[str]
    problem: Problem


@dataclass(frozen=True)
class Claimed:
    """What the layer rules, or inference, made of the tensors."""

    items: list[Item] = field(default_factory=list)
    failures: list[Failure] = field(default_factory=list)
    used: set[str] = field(default_factory=set)
    """The entries that are accounted for, with or without a leaf."""
    matched: set[Rule] = field(default_factory=set)
    problems: list[Problem] = field(default_factory=list)
    collisions: list[tuple[str, Value, Value]] = field(default_factory=list)
    """Pairs of unclaimed tensors that were moved to one path."""
    left: list[Item] = field(default_factory=list)
    """The tensors that inference found no leaf for."""

    def plus(self, other: "Claimed") -> "Claimed":
        return Claimed(
            self.items + other.items,
            self.failures + other.failures,
            self.used | other.used,
            self.matched | other.matched,
            self.problems + other.problems,
            self.collisions + other.collisions,
            self.left + other.left,
        )

    def record(
        self, module: TorchModule, convert: Callable[[TorchModule], Iterable[Claim]], rule: LayerRule | None
    ) -> None:
        """Run a conversion, written or inferred, and add its outcome."""
        scope, reason = module.scope, None
        try:
            self.items.extend([Item(*claim, rule, scope.positions) for claim in convert(module)])
        except Mismatch as mismatch:
            reason = str(mismatch)
        if not module.took and reason is None:
            return
        entries: list[str] = []
        for name in module.took:
            entries += scope.values[name].entries()
        self.used.update(entries)
        if reason is not None:
            problem = Problem("unsuited_rule", module.name, facts={"rule": rule and repr(rule), "reason": reason})
            self.failures.append(Failure(module.target(layer="0", direction="forward"), entries, problem))


def claim(request: Request, state: StateDict) -> Claimed:
    """The paths in the result are from before the moves. The first claim on a tensor wins."""
    claimed, scope = Claimed(), Scope(state.entries, request.model, request.moves)
    tensors, modules = cache(lambda: NameIndex(state.entries)), cache(lambda: NameIndex(state.modules()))
    weighted = cache(lambda: NameIndex(state.modules_with("weight")))
    for rule in request.layer_rules:
        if rule.matches_tensors:
            names = tensors()
        elif rule.convert.needs_weight:
            names = weighted()
        else:
            names = modules()
        convert = partial(_adapted, rule) if request.model else rule.convert
        candidates = names.names if rule.pattern.is_literal else names.candidates(rule.pattern)
        taken_before = len(scope.taken)
        for name, captures in rule.pattern.select(candidates):
            claimed.record(TorchModule(scope, name, rule.to, captures), convert, rule)
        if len(scope.taken) > taken_before:
            claimed.matched.add(rule)
    return claimed


def _adapted(rule: LayerRule, module: TorchModule) -> Iterator[Claim]:
    """The rule's claims, in the terms of the model's layer. `layer` and `param` name their own leaves."""
    is_stock = not isinstance(rule.convert, CustomConversion)
    for found in rule.convert(module):
        layer = module.scope.layer_at(found.path.rpartition(".")[0]) if is_stock else None
        yield layer.adapt(found) if isinstance(layer, Layer) else found
