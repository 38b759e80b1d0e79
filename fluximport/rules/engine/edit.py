"""Stage 1: edit the PyTorch state dict."""

from typing import NamedTuple

from fluximport.errors import Problem
from fluximport.patterns import join, prefixes
from fluximport.rules.edits import Edit, StateDict
from fluximport.rules.engine.matching import Request
from fluximport.rules.indexes import PatternIndex
from fluximport.rules.layers.conv import ConvTranspose, ConvTransposeConversion
from fluximport.rules.layers.layer_rule import LayerRule, Scope
from fluximport.rules.reparametrizations import Parts, find_parts, merge
from fluximport.rules.rule import Rule
from fluximport.rules.steps.layout import named_size
from fluximport.rules.values import Mismatch


class Edited(NamedTuple):
    state: StateDict
    matched: set[Rule]
    problems: list[Problem]


def edit(request: Request) -> Edited:
    state, later = StateDict(request.tensors), _LaterStages(request)
    edited = Edited(state, set(), [])
    for name, source in request.ties.items():
        if name not in state.entries and source in state.entries:
            state.tie(name, source)
    for rule in request.rules:
        if isinstance(rule, Edit):
            result = rule.edit(state, later.size_in_model)
            edited.problems.extend(result.problems)
            edited.matched.update([rule] if result.matched else [])
    for parts in list(find_parts(list(state.entries), state.entries)):
        if parts.name not in state.entries and later.want_merged(parts):
            try:
                merge(state, parts, is_transposed_conv=later.is_transposed_conv(parts.module))
            except Mismatch as mismatch:
                facts = {"rule": parts.method, "reason": str(mismatch)}
                edited.problems.append(Problem("unsuited_rule", parts.module, facts=facts))
    return edited


class _LaterStages:
    """What the layer rules and the model will make of an entry."""

    def __init__(self, request: Request) -> None:
        self._request = request
        self._scope = Scope({}, request.model, request.moves)
        self._index = PatternIndex([rule.pattern for rule in request.layer_rules])

    def size_in_model(self, entry: str, axis: str = "") -> int | None:
        if axis:
            rule = next((rule for rule in self._rules_near(entry) if rule.leaf_for(entry) is not None), None)
            shape = self._scope.shape_at(rule.leaf_for(entry) or "") if rule else None
            return named_size(rule.steps_for(entry), shape, axis) if rule and shape else None
        if (leaf := self._leaf_by_rule(entry)) is not None:
            return self._scope.size_at(leaf)
        module, _, tensor = entry.rpartition(".")
        as_kernel = self._scope.size_at(join(module, "kernel")) if tensor == "weight" else None
        return as_kernel or self._scope.size_at(entry)

    def want_merged(self, parts: Parts) -> bool:
        """Whether something may take the whole tensor, and nothing asks for a part by name."""
        if any(self._leaf_by_rule(name) or self._scope.shape_at(name) is not None for name in parts.entries):
            return False
        rules = self._rules_near(parts.name)
        return self._request.infer or any(
            rule.pattern.match(name) is not None for rule in rules for name in (parts.name, *prefixes(parts.name))
        )

    def is_transposed_conv(self, module: str) -> bool:
        rule = next((rule for rule in self._rules_near(module) if rule.pattern.match(module) is not None), None)
        layer = self._scope.layer_at(module if rule is None else rule.target(module, layer="0", direction="forward"))
        return isinstance(layer, ConvTranspose) or isinstance(rule and rule.convert, ConvTransposeConversion)

    def _rules_near(self, name: str) -> list[LayerRule]:
        return [self._request.layer_rules[at] for at in self._index.candidates(name)]

    def _leaf_by_rule(self, entry: str) -> str | None:
        return next((leaf for rule in self._rules_near(entry) if (leaf := rule.leaf_for(entry)) is not None), None)
