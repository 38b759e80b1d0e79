"""Layer, RMS, group, instance and batch norms."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from fluximport.rules.calls import Call
from fluximport.rules.layers.kind import Layer, in_flax
from fluximport.rules.layers.layer_rule import (
    Claim,
    Conversion,
    LayerRule,
    LeafNames,
    TorchModule,
    leaf_names,
    leaf_option,
    require_rank,
)
from fluximport.rules.rule import Rule

STATISTICS = {"running_mean": "mean", "running_var": "var"}
COUNTER = "num_batches_tracked"


@dataclass(frozen=True)
class _NormConversion(Conversion):
    scale: str = "scale"
    bias: str = "bias"

    def __call__(self, module: TorchModule) -> Iterator[Claim]:
        weight, bias = module.weight_and_bias()
        # Files that began in TensorFlow say `gamma` and `beta`. So does layer scale, which has no leaf of a norm's.
        if module.peek("weight") is None and module.peek("gamma") is not None and self._means_gamma(module):
            weight, bias = module.take("gamma"), module.take("beta")
        if weight is not None:
            require_rank(weight, bias is None or bias.shape == weight.shape, "a weight of the same shape as the bias")
            yield module.claim(self.scale, weight)
        if bias is not None:
            yield module.claim(self.bias, bias)

    def _means_gamma(self, module: TorchModule) -> bool:
        if module.scope.model is None:
            return module.peek("beta") is not None
        return module.scope.shape_at(module.target(self.scale)) is not None

    def leaves(self) -> Mapping[str, str]:
        return {"weight": self.scale, "bias": self.bias}

    def rule_call(self, name: str, to: str | None) -> Call:
        return Call.of("norm", name, to=to, leaf=leaf_option(self.scale, self.bias, "scale"))


def norm(name: str, *, to: str | None = None, leaf: LeafNames = None) -> Rule:
    """A layer, group, instance or RMS norm: `weight` becomes `scale`, and `bias` stays.

    It also takes `gamma` and `beta`, as files that began in TensorFlow call them.

    Args:
        name: A pattern for the PyTorch module.
        to: The path of the Flax module, if it differs.
        leaf: Another name for the scale's leaf, such as `"w"`, or a pair that names the bias's too.

    Returns:
        A layer rule.

    Examples:
        >>> params = fx.import_torch_ckpt({"ln.weight": np.ones(4), "ln.bias": np.zeros(4)}, [fx.norm("ln")])["params"]
        >>> sorted(params["ln"])
        ['bias', 'scale']
    """
    return LayerRule.of(name, to, _NormConversion(*leaf_names(leaf, "scale")))


@dataclass(frozen=True)
class _BatchNormConversion(Conversion):
    needs_statistics: bool

    def __call__(self, module: TorchModule) -> Iterator[Claim]:
        if self.needs_statistics and module.peek("running_mean") is None:
            return
        module.take(COUNTER)
        statistics = {leaf: module.take(tensor) for tensor, leaf in STATISTICS.items()}
        yield from _NormConversion()(module)
        for leaf, value in statistics.items():
            if value is not None:
                yield Claim(module.target(leaf), value, "batch_stats")

    def rule_call(self, name: str, to: str | None) -> Call:
        return Call.of("batch_norm", name, to=to)


def batch_norm(name: str, *, to: str | None = None) -> Rule:
    """A batch norm. Its running statistics go to `batch_stats`, and its batch counter is dropped.

    Args:
        name: A pattern for the PyTorch module. One that has no `running_mean` is passed over.
        to: The path of the Flax module, if it differs.

    Returns:
        A layer rule.

    Examples:
        >>> weights = {f"bn.{name}": np.ones(4) for name in ("weight", "bias", "running_mean", "running_var")}
        >>> variables = fx.import_torch_ckpt(weights, [fx.batch_norm("bn")])
        >>> sorted(variables["params"]["bn"]), sorted(variables["batch_stats"]["bn"])
        (['bias', 'scale'], ['mean', 'var'])
    """
    return LayerRule.of(name, to, _BatchNormConversion(needs_statistics=True))


class Norm(Layer):
    classes = in_flax("LayerNorm", "RMSNorm", "GroupNorm", "InstanceNorm")
    is_channels_last = True

    def infer(self, module: TorchModule) -> Iterator[Claim]:
        return _NormConversion()(module)


class BatchNorm(Layer):
    classes = in_flax("BatchNorm")
    is_channels_last = True

    def infer(self, module: TorchModule) -> Iterator[Claim]:
        return _BatchNormConversion(needs_statistics=False)(module)
