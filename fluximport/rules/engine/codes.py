"""The edit, ahead of all others, that puts codes in the place of the weights that stay quantized."""

from dataclasses import dataclass, field

from fluximport.errors import Problem
from fluximport.rules.auxiliary.rules import QuantizedRule, rule_for
from fluximport.rules.auxiliary.scales import TiledScales
from fluximport.rules.edits import StateDict
from fluximport.rules.engine.matching import Request
from fluximport.rules.steps.arithmetic import Decoded
from fluximport.rules.steps.step import reshape
from fluximport.rules.values import Value
from fluximport.tensors import LazyTensor


@dataclass(frozen=True)
class KeptCodes:
    """The weights whose codes stand in the state dict in their place."""

    matched: set[QuantizedRule] = field(default_factory=set)
    rule_of: dict[str, QuantizedRule] = field(default_factory=dict)
    """The rule for each of the checkpoint's tensors that is part of such a weight."""
    scales: dict[Value, TiledScales] = field(default_factory=dict)
    """The scales for each value of codes."""
    problems: list[Problem] = field(default_factory=list)


def keep_codes(request: Request, state: StateDict) -> KeptCodes:
    """Replace the stored tensors of each weight that `fx.quantized` covers by its codes, under the weight's name."""
    rules = [rule for rule in request.rules if isinstance(rule, QuantizedRule)]
    kept = KeptCodes()
    for name, weight in request.quantized.items():
        rule = rule_for(rules, [name])
        if rule is None or not state.entries.keys() >= set(weight.stored):
            continue
        kept.matched.add(rule)
        if weight.codes is None:
            facts = {"rule": repr(rule), "cause": "unkept_scheme", "scheme": weight.scheme}
            kept.problems.append(Problem("unsuited_rule", name, facts=facts))
            continue
        stored = [state.entries.pop(source) for source in weight.stored]
        codes = _value_of(weight.codes.codes, stored, "codes")
        state.add(name, codes)
        state.optional.update(weight.activations)
        kept.rule_of.update(dict.fromkeys(weight.stored, rule))
        scales = _value_of(weight.codes.scales, stored, "scales")
        kept.scales[codes] = TiledScales(codes.shape, weight.codes.tile, scales)
    return kept


def _value_of(tensor: LazyTensor, stored: list[Value], text: str) -> Value:
    """A stored tensor itself, where that is all there is to it, so that an export can write it back."""
    for value in stored:
        if value.tensor.size == tensor.size and value.tensor.reshape(tensor.shape).identity == tensor.identity:
            return value if value.shape == tensor.shape else value.then(reshape(tensor.shape))
    return Value.of(Decoded(tensor, text), stored)
