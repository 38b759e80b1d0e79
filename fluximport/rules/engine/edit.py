"""Stage 1: edit the PyTorch state dict."""

from typing import TYPE_CHECKING, NamedTuple

from fluximport.errors import Problem
from fluximport.patterns import join, prefixes
from fluximport.rules.edits import Edit, EditMark, StateDict
from fluximport.rules.engine.matching import Request
from fluximport.rules.indexes import PatternIndex
from fluximport.rules.layers.conv import Conv, ConvConversion, ConvTranspose, ConvTransposeConversion
from fluximport.rules.layers.layer_rule import Conversion, LayerRule, Scope
from fluximport.rules.model import LayerTraits
from fluximport.rules.reparametrizations import WeightParts, find_parts, merge
from fluximport.rules.rule import Rule
from fluximport.rules.steps.layout import named_size
from fluximport.rules.steps.step import transpose
from fluximport.rules.values import Mismatch

if TYPE_CHECKING:
    from fluximport.rules.engine.codes import KeptCodes


class Edited(NamedTuple):
    """The state dict after the edits, with the rules that matched and what went wrong."""

    state: StateDict
    matched: set[Rule]
    problems: list[Problem]
    codes: "KeptCodes | None"


def edit(request: Request) -> Edited:
    """The state dict after the edits, with weights that are stored in parts merged."""
    state = StateDict(request.tensors)
    for name, source in request.ties.items():
        if name not in state.entries and source in state.entries:
            state.tie(name, source)
    codes = None
    if request.quantized:
        from fluximport.rules.engine.codes import keep_codes  # Few imports need this module.

        codes = keep_codes(request, state)
    edited = Edited(state, set(), [], codes)
    if codes is not None:
        edited.matched.update(codes.matched)
        edited.problems.extend(codes.problems)

    later = _LaterStages(request)
    for rule in request.rules:
        if isinstance(rule, Edit):
            result = rule.edit(state, later.size_in_model)
            edited.problems.extend(result.problems)
            if result.matched:
                edited.matched.add(rule)
    edited.problems.extend(_merge_parts(state, later))
    if request.is_channels_last:
        _put_channels_first(state, later)
    return edited


def _merge_parts(state: StateDict, later: "_LaterStages") -> list[Problem]:
    """Merge each weight that is under weight norm, spectral norm or pruning, unless its parts are wanted."""
    problems = []
    for parts in list(find_parts(list(state.entries), state.entries)):
        if parts.name not in state.entries and later.want_merged(parts):
            try:
                merge(state, parts, is_transposed_conv=later.is_transposed_conv(parts.module))
            except Mismatch as mismatch:
                facts = {"rule": parts.method, "reason": str(mismatch)}
                problems.append(Problem("unsuited_rule", parts.module, facts=facts))
    return problems


def _put_channels_first(state: StateDict, later: "_LaterStages") -> None:
    """Give the kernels of a channels-last file PyTorch's order, but for those that an edit has reordered."""
    for module in state.modules_with("weight"):
        name = join(module, "weight")
        value = state.entries[name]
        edits = [operation for operation in value.operations() if isinstance(operation, EditMark)]
        if len(value.shape) < 3 or any(step.moves_axes for each in edits for step in each.steps):
            continue
        inputs, window = len(value.shape) - 1, range(1, len(value.shape) - 1)
        if later.is_transposed_conv(module):
            state.entries[name] = value.then(transpose(inputs, 0, *window)).named(name)
        elif later.is_conv(module):
            state.entries[name] = value.then(transpose(0, inputs, *window)).named(name)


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

    def want_merged(self, parts: WeightParts) -> bool:
        """Whether something may take the whole tensor, and nothing asks for a part by name."""
        if any(self._leaf_by_rule(name) or self._scope.shape_at(name) is not None for name in parts.entries):
            return False
        rules = self._rules_near(parts.name)
        return self._request.infer or any(
            rule.pattern.match(name) is not None for rule in rules for name in (parts.name, *prefixes(parts.name))
        )

    def is_conv(self, module: str) -> bool:
        layer, conversion = self._kind_of(module)
        return isinstance(layer, Conv) or isinstance(conversion, ConvConversion)

    def is_transposed_conv(self, module: str) -> bool:
        layer, conversion = self._kind_of(module)
        return isinstance(layer, ConvTranspose) or isinstance(conversion, ConvTransposeConversion)

    def _kind_of(self, module: str) -> tuple[LayerTraits | None, Conversion | None]:
        """The model's layer for a module, and what its rule does."""
        rule = next((rule for rule in self._rules_near(module) if rule.pattern.match(module) is not None), None)
        if rule is None:
            return self._scope.layer_at(module), None
        return self._scope.layer_at(rule.target(module, layer="0", direction="forward")), rule.convert

    def _rules_near(self, name: str) -> list[LayerRule]:
        return [self._request.layer_rules[at] for at in self._index.candidates(name)]

    def _leaf_by_rule(self, entry: str) -> str | None:
        return next((leaf for rule in self._rules_near(entry) if (leaf := rule.leaf_for(entry)) is not None), None)
