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


def norm(name: str, *, to: str | None = None, leaf: LeafNames = None) -> Rule:
    """A layer, group, instance or RMS norm: `weight`, or `gamma`, becomes `scale`.

    `leaf` is another name for the scale's leaf, such as `"w"`, or a pair that names the bias's too.
    """
    call = Call.of("norm", name, to=to, leaf=leaf)
    return LayerRule(call, name, to, _NormConversion(*leaf_names(call, leaf, "scale")))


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


def batch_norm(name: str, *, to: str | None = None) -> Rule:
    """A batch norm. Its running statistics go to `batch_stats`, and its batch counter is dropped."""
    return LayerRule(Call.of("batch_norm", name, to=to), name, to, _BatchNormConversion(needs_statistics=True))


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
