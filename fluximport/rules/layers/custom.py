"""Rules that spell out their own steps."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from fluximport.errors import RuleError
from fluximport.patterns import join
from fluximport.rules.calls import Call
from fluximport.rules.layers.layer_rule import Claim, Conversion, LayerRule, OtherTrace, TorchModule, TracedLayer, Twin
from fluximport.rules.moves import dotted
from fluximport.rules.rule import Rule
from fluximport.rules.steps.step import Step, checked_steps


class TensorRoute(NamedTuple):
    """One of a module's tensors, its leaf, and the steps that lead there."""

    tensor: str
    leaf: str
    steps: tuple[Step, ...]


@dataclass(frozen=True)
class CustomConversion(Conversion):
    """What `layer` does: each tensor goes through the steps that the user wrote."""

    routes: tuple[TensorRoute, ...]
    is_inferred = False

    def __call__(self, module: TorchModule) -> Iterator[Claim]:
        # All are taken first, so that a step that fails leaves none of them to be reported as unused.
        values = [module.take(route.tensor) for route in self.routes]
        for route, value in zip(self.routes, values, strict=True):
            if value is not None:
                yield module.claim(route.leaf, value, *route.steps)

    def rule_call(self, name: str, to: str | None) -> Call:
        tensors = {tensor: (leaf, list(steps)) if steps else leaf for tensor, leaf, steps in self.routes}
        return Call.of("layer", name, tensors, to=to)

    def leaves(self) -> Mapping[str, str]:
        return {route.tensor: route.leaf for route in self.routes}

    def steps(self, tensor: str) -> Sequence[Step]:
        return next(route.steps for route in self.routes if route.tensor == tensor)

    def twins(self, rule: LayerRule, layer: TracedLayer, other: OtherTrace) -> list[Twin] | None:
        claimed = join(layer.name, "weight") if rule.matches_tensors else layer.name
        if rule.pattern.match(claimed) is None:
            return None
        target = rule.target(claimed)
        return [Twin(target.rpartition(".")[0] if rule.matches_tensors else target, layer.features, is_sure=False)]


@dataclass(frozen=True)
class _ParamConversion(CustomConversion):
    """Its one route has empty names, since the rule's pattern and its target are those of the tensor itself."""

    matches_tensors = True

    def rule_call(self, name: str, to: str | None) -> Call:
        return Call.of("param", name, steps=list(self.routes[0].steps) or None, to=to)


def layer(name: str, tensors: Mapping[str, str | tuple[str, Sequence[Step]]], *, to: str | None = None) -> Rule:
    """A rule for a layer of your own.

    Args:
        name: A pattern for the PyTorch module.
        tensors: For each of its tensors, the Flax leaf's name, or that name and a list of steps.
            A tensor that a module lacks is passed over.
        to: The path of the Flax module, if it differs.

    Returns:
        A layer rule.

    Examples:
        >>> rule = fx.layer("proj", {"weight": ("w", [fx.transpose()]), "bias": "b"})
        >>> params = fx.import_torch_ckpt({"proj.weight": np.ones((2, 3)), "proj.bias": np.ones(2)}, [rule])["params"]
        >>> params["proj"]["w"].shape, params["proj"]["b"].shape
        ((3, 2), (2,))
    """
    routes = []
    for tensor, entry in tensors.items():
        if not isinstance(entry, str) and (len(entry) != 2 or not isinstance(entry[0], str)):
            call = Call.of("layer", name)
            raise RuleError(f"{call}: {tensor!r} must map to a name, or to (name, steps), not {entry!r}")
        leaf, steps = (entry, ()) if isinstance(entry, str) else entry
        routes.append(TensorRoute(tensor, dotted(leaf), checked_steps(steps)))
    return LayerRule.of(name, to, CustomConversion(tuple(routes)))


def param(name: str, steps: Sequence[Step] = (), *, to: str | None = None) -> Rule:
    """Claim single tensors by their full names, such as a class token or a table of positions.

    Args:
        name: A pattern for the tensors.
        steps: What to do to each. With none, it is copied as it is.
        to: The path of the leaf, if it differs.

    Returns:
        A layer rule.

    Examples:
        >>> rule = fx.param("cls_token", [fx.reshape(-1)], to="embed.cls")
        >>> fx.import_torch_ckpt({"cls_token": np.ones((1, 1, 4))}, [rule])["params"]["embed"]["cls"].shape
        (4,)
    """
    return LayerRule.of(name, to, _ParamConversion((TensorRoute("", "", checked_steps(steps)),)))
