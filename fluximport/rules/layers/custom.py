"""Rules that spell out their own steps."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from fluximport.errors import RuleError
from fluximport.patterns import join
from fluximport.rules.calls import Call
from fluximport.rules.layers.layer_rule import Claim, Conversion, LayerRule, OtherTrace, TorchModule, TracedLayer, Twin
from fluximport.rules.moves import dotted
from fluximport.rules.rule import Rule
from fluximport.rules.steps.step import Step, checked_steps


@dataclass(frozen=True)
class CustomConversion(Conversion):
    tensors: Mapping[str, tuple[str, Sequence[Step]]]
    """For each of the module's tensors, its leaf and the steps that lead there."""
    is_inferred = False

    def __call__(self, module: TorchModule) -> Iterator[Claim]:
        taken = [(module.take(tensor), leaf, steps) for tensor, (leaf, steps) in self.tensors.items()]
        for value, leaf, steps in taken:
            if value is not None:
                yield module.claim(leaf, value, *steps)

    def leaves(self) -> Mapping[str, str]:
        return {tensor: leaf for tensor, (leaf, _) in self.tensors.items()}

    def steps(self, tensor: str) -> Sequence[Step]:
        return self.tensors[tensor][1]

    def twins(self, rule: LayerRule, layer: TracedLayer, other: OtherTrace) -> list[Twin] | None:
        claimed = join(layer.name, "weight") if rule.matches_tensors else layer.name
        if rule.pattern.match(claimed) is None:
            return None
        target = rule.target(claimed)
        return [Twin(target.rpartition(".")[0] if rule.matches_tensors else target, layer.features, is_sure=False)]


def layer(name: str, tensors: Mapping[str, str | tuple[str, Sequence[Step]]], *, to: str | None = None) -> Rule:
    """A rule for a layer of your own.

    Args:
        name: A pattern for the PyTorch module.
        tensors: For each of its tensors, the Flax leaf's name, or that name and a list of steps.
            A tensor that a module lacks is passed over.
        to: The path of the Flax module, if it differs.

    >>> rule = fx.layer("**.lora_*", {"weight": ("kernel", [fx.transpose()]), "bias": "bias"})
    """
    leaves = {}
    for tensor, entry in tensors.items():
        if not isinstance(entry, str) and (len(entry) != 2 or not isinstance(entry[0], str)):
            raise RuleError(f"layer({name!r}): {tensor!r} must map to a name, or to (name, steps), not {entry!r}")
        leaf, steps = (entry, ()) if isinstance(entry, str) else entry
        leaves[tensor] = (dotted(leaf), checked_steps(steps))
    return LayerRule(Call.of("layer", name, tensors, to=to), name, to, CustomConversion(leaves))


def param(name: str, steps: Sequence[Step] = (), *, to: str | None = None) -> Rule:
    """Claim single tensors by their full names, and pass each through `steps`."""
    convert = CustomConversion({"": ("", checked_steps(steps))})
    return LayerRule(Call.of("param", name, steps=steps or None, to=to), name, to, convert, matches_tensors=True)
