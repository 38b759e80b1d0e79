"""The edit, ahead of all others, that puts codes in the place of the weights that stay quantized."""

from fluximport.checkpoint.quantized.kept import KeptWeight
from fluximport.errors import Problem
from fluximport.rules.auxiliary.rules import QuantizedRule, rule_for
from fluximport.rules.auxiliary.scales import TiledScales
from fluximport.rules.auxiliary.tracking import Decoded
from fluximport.rules.calls import Call
from fluximport.rules.edits import Edit, EditResult, SizeInModel, StateDict
from fluximport.rules.engine.matching import Request
from fluximport.rules.steps.step import reshape
from fluximport.rules.values import Value
from fluximport.tensors import LazyTensor


class KeepCodes(Edit):
    def __init__(self, request: Request) -> None:
        super().__init__(Call("quantized"), "")
        self.rules = [rule for rule in request.rules if isinstance(rule, QuantizedRule)]
        self.matched: set[QuantizedRule] = set()
        self.rule_of: dict[str, QuantizedRule] = {}
        """By the names of the checkpoint's tensors."""
        self.scales: dict[Value, TiledScales] = {}
        """By the value of the codes."""
        self._weights = request.quantized

    def edit(self, state: StateDict, size_in_model: SizeInModel) -> EditResult:
        problems = []
        for name, weight in self._weights.items():
            rule = rule_for(self.rules, [name])
            if rule is None or not state.entries.keys() >= set(weight.stored):
                continue
            self.matched.add(rule)
            if weight.codes is None:
                reason = (
                    f"it is stored as {weight.scheme}, and only FP8 and symmetric integers in ordered groups can stay "
                    "quantized. Leave it out of the rule, and pass dequantize=True."
                )
                problems.append(Problem("unsuited_rule", name, facts={"rule": repr(rule), "reason": reason}))
            else:
                self.rule_of |= dict.fromkeys(weight.stored, rule)
                self._replace(state, name, weight)
        return EditResult(False, problems)

    def _replace(self, state: StateDict, name: str, weight: KeptWeight) -> None:
        assert weight.codes is not None
        stored = [state.entries.pop(source) for source in weight.stored]
        codes = _value_of(weight.codes.codes, stored, "codes")
        state.add(name, codes)
        state.optional.update(weight.activations)
        scales = _value_of(weight.codes.scales, stored, "scales")
        self.scales[codes] = TiledScales(codes.shape, weight.codes.tile, scales)


def _value_of(tensor: LazyTensor, stored: list[Value], text: str) -> Value:
    """A stored tensor itself, where that is all there is to it, so that an export can write it back."""
    for value in stored:
        if value.tensor.size == tensor.size and value.tensor.reshape(tensor.shape).identity == tensor.identity:
            return value if value.shape == tensor.shape else value.then(reshape(tensor.shape))
    return Value.of(Decoded(tensor, text), stored)
