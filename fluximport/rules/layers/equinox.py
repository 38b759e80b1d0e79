"""Equinox's layers. Most keep PyTorch's names and layouts."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from fluximport.patterns import join
from fluximport.rules.fusion import cut
from fluximport.rules.layers.attention import projection_names, tensor_of
from fluximport.rules.layers.conv import Conv, ConvTranspose, ConvTransposeConversion
from fluximport.rules.layers.embedding import Embed
from fluximport.rules.layers.kind import Layer
from fluximport.rules.layers.layer_rule import Claim, TorchModule, require_rank
from fluximport.rules.layers.linear import Linear
from fluximport.rules.layers.norm import BatchNorm, Norm
from fluximport.rules.model import Model, Path, Slot
from fluximport.rules.steps.arithmetic import AbsentBias, BiasSum, Concat
from fluximport.rules.steps.step import reshape, transpose
from fluximport.rules.values import Mismatch, Operation, Value
from fluximport.tensors import LazyTensor, computed, constant, widened

_PROJECTIONS = ("query_proj", "key_proj", "value_proj", "output_proj")
# So many steps that a batch norm corrects no bias, whatever its momentum.
_MANY_STEPS = 2**30


def _in_equinox(*names: str) -> list[str]:
    return [f"equinox.nn.{name}" for name in names]


def _adapted(layer: Layer, claims: Iterator[Claim]) -> Iterator[Claim]:
    return (layer.adapt(claim) for claim in claims)


def _renamed(claim: Claim, old: str, new: str = "weight") -> Claim:
    parent, _, leaf = claim.path.rpartition(".")
    return claim._replace(path=join(parent, new)) if leaf == old else claim


def _matrix(weight: Value) -> Value:
    """A linear layer's weight as [out, in]."""
    require_rank(weight, len(weight.shape) == 2, "rank 2")
    return weight.then(transpose()) if weight.in_out else weight


class EquinoxLinear(Linear):
    classes = _in_equinox("Linear")

    @property
    def stores_outputs_first(self) -> bool:
        return True

    def infer(self, module: TorchModule) -> Iterator[Claim]:
        weight, bias = module.weight_and_bias()
        if weight is not None:
            yield module.claim("weight", _matrix(weight))
        if bias is not None:
            yield module.claim("bias", bias)

    def adapt(self, claim: Claim) -> Claim:
        return _renamed(claim, "kernel")


@dataclass(frozen=True)
class _Convolution(Layer):
    is_channels_last = False

    groups: int = 1
    spatial_axes: int = 2

    @classmethod
    def of(cls, module: Any) -> Self:
        return cls(groups=module.groups, spatial_axes=module.num_spatial_dims)

    def adapt(self, claim: Claim) -> Claim:
        """From Flax's `[*window, in, out]` to `[out, in, *window]`. The bias has an axis for each of the window's."""
        value, leaf = claim.value, claim.path.rpartition(".")[2]
        if leaf == "kernel" and len(value.shape) > 2:
            value = value.then(transpose(-1, -2, *range(len(value.shape) - 2)))
        elif leaf == "bias":
            value = value.then(reshape(-1, *[1] * self.spatial_axes))
        return _renamed(claim._replace(value=value), "kernel")


@dataclass(frozen=True)
class EquinoxConv(_Convolution, Conv):
    classes = _in_equinox("Conv")

    def infer(self, module: TorchModule) -> Iterator[Claim]:
        weight, bias = module.weight_and_bias()
        if weight is not None:
            yield module.claim("weight", weight)
        if bias is not None:
            yield self.adapt(module.claim("bias", bias))


@dataclass(frozen=True)
class EquinoxConvTranspose(_Convolution, ConvTranspose):
    """A convolution of the dilated input, as Flax's is by default."""

    classes = _in_equinox("ConvTranspose")

    def infer(self, module: TorchModule) -> Iterator[Claim]:
        return _adapted(self, ConvTransposeConversion()(module))


class EquinoxEmbedding(Embed):
    classes = _in_equinox("Embedding")

    def infer(self, module: TorchModule) -> Iterator[Claim]:
        return _adapted(self, super().infer(module))

    def adapt(self, claim: Claim) -> Claim:
        return _renamed(claim, "embedding")


class EquinoxNorm(Norm):
    classes = _in_equinox("LayerNorm", "GroupNorm")
    is_channels_last = False

    def infer(self, module: TorchModule) -> Iterator[Claim]:
        return _adapted(self, super().infer(module))

    def adapt(self, claim: Claim) -> Claim:
        return _renamed(claim, "scale")


class EquinoxRMSNorm(EquinoxNorm):
    classes = _in_equinox("RMSNorm")

    def complete(self, path: Path, model: Model, values: Mapping[Slot, Value]) -> Mapping[Slot, Value]:
        """It has a bias by default, and PyTorch's never has."""
        weight, bias = (_slot_at(model, path, name) for name in ("weight", "bias"))
        if weight is None or bias is None or weight not in values or bias in values:
            return {}
        return {bias: values[weight].then(reshape(-1), AbsentBias(".".join(path)), reshape(values[weight].shape))}


def _slot_at(model: Model, path: Path, name: str) -> Slot | None:
    node = model.node(path).children.get(name)
    return node.slots[0] if node and node.slots else None


@dataclass(frozen=True)
class EquinoxBatchNorm(BatchNorm):
    """Its state's leaves have the names `mean`, `var`, and `progress` for what says how far training has come."""

    classes = _in_equinox("BatchNorm")
    is_channels_last = False

    momentum: float = 0.0
    """Only where the layer counts steps, to correct its statistics for their start at zero."""

    @classmethod
    def of(cls, module: Any) -> Self:
        return cls(module.momentum if module.mode == "batch" else 0.0)

    def infer(self, module: TorchModule) -> Iterator[Claim]:
        yield from _adapted(self, super().infer(module))
        if module.peek("running_mean") is not None and module.scope.shape_at(module.target("mean")) is None:
            raise Mismatch(
                "the model's BatchNorm keeps its statistics in an eqx.nn.State. Pass both: like=(model, state)."
            )

    def adapt(self, claim: Claim) -> Claim:
        return _renamed(claim, "scale")

    def complete(self, path: Path, model: Model, values: Mapping[Slot, Value]) -> Mapping[Slot, Value]:
        progress, *slots = (_slot_at(model, path, name) for name in ("progress", "mean", "var"))
        statistics = [values[slot] for slot in slots if slot in values and slot is not None]
        if progress is None or len(statistics) < 2:
            return {}
        return {progress: Value.of(_Trained(progress, self.momentum), statistics)}


@dataclass(frozen=True)
class _Trained(Operation):
    """Says that these statistics are settled, so that the next training step neither replaces nor inflates them."""

    slot: Slot
    momentum: float

    def __repr__(self) -> str:
        return "trained"

    def forward(self, inputs: Sequence[LazyTensor]) -> LazyTensor:
        # The leaf is a flag for the first step, or else a count of steps.
        return constant(0 if self.slot.dtype.kind == "b" else _MANY_STEPS, self.slot.shape, self.slot.dtype)

    def backward(self, result: LazyTensor, inputs: Sequence[LazyTensor]) -> Sequence[LazyTensor]:
        steps = result.read()[..., None].astype(np.float64)
        scale = np.where(steps == 0, 1, 1 - self.momentum**steps)
        if (scale == 1).all():
            return inputs

        def corrected(statistic: NDArray[Any]) -> NDArray[Any]:
            return np.asarray(widened(statistic) / scale)

        return [computed(corrected, [each], each.shape, each.dtype, held=np.float64) for each in inputs]


class EquinoxPReLU(Layer):
    classes = _in_equinox("PReLU")

    def infer(self, module: TorchModule) -> Iterator[Claim]:
        if (weight := module.take("weight")) is not None:
            leaf = module.target("negative_slope")
            fits = module.scope.size_at(leaf) == weight.tensor.size
            yield Claim(leaf, weight.then(reshape(module.scope.shape_at(leaf) or ())) if fits else weight)


class EquinoxAttention(Layer):
    classes = _in_equinox("MultiheadAttention")

    def infer(self, module: TorchModule) -> Iterator[Claim]:
        if (names := projection_names(module)) is None:
            return
        qkv, out = names
        weights = self._projections(module, qkv, out, "weight")
        # PyTorch's layer fuses its biases even where its weights differ in width.
        biases = self._projections(module, ("in_proj",) if module.peek("in_proj_bias") else qkv, out, "bias")
        for name, weight, bias in zip(_PROJECTIONS, weights, biases, strict=True):
            if weight is not None:
                yield module.claim(f"{name}.weight", weight)
            if bias is not None:
                yield module.claim(f"{name}.bias", bias)

    @staticmethod
    def _projections(module: TorchModule, qkv: Sequence[str], out: str, kind: str) -> list[Value | None]:
        """The query's, the key's, the value's and the output's."""
        names = [tensor_of(module, layer, kind) for layer in (*qkv, out)]
        values = [module.take(name) if name else None for name in names]
        values = [_matrix(value) if value and kind == "weight" else value for value in values]
        if len(values) == 4:
            return values
        if (fused := values[0]) is None:
            return [None, None, None, values[1]]
        require_rank(fused, bool(fused.shape) and fused.shape[0] % 3 == 0, "three equal parts along its first axis")
        return [*cut(fused, [fused.shape[0] // 3] * 3), values[1]]


class EquinoxCell(Layer):
    """An LSTM or GRU cell, from PyTorch's cell or from the first layer of its `LSTM` or `GRU`."""

    classes = _in_equinox("LSTMCell", "GRUCell")

    def infer(self, module: TorchModule) -> Iterator[Claim]:
        suffix = "_l0" if module.peek("weight_ih_l0") is not None else ""
        for name in ("weight_ih", "weight_hh"):
            if (weight := module.take(name + suffix)) is not None:
                yield module.claim(name, weight)
        if module.peek(f"bias_ih{suffix}") is None or module.peek(f"bias_hh{suffix}") is None:
            return
        biases = [bias for name in ("bias_ih", "bias_hh") if (bias := module.take(name + suffix))]
        for bias in biases:
            require_rank(bias, bias.shape == biases[0].shape[:1] != (), "two biases of one length")
        if (hidden := module.scope.size_at(module.target("bias_n"))) is None or biases[0].shape != (3 * hidden,):
            yield module.claim("bias", Value.of(BiasSum(), biases))
            return
        # The reset gate multiplies the new gate's hidden bias, so that one cannot join the other.
        (input_gates, input_new), (hidden_gates, hidden_new) = (cut(bias, [2 * hidden, hidden]) for bias in biases)
        yield module.claim("bias", Value.of(Concat(0), [Value.of(BiasSum(), [input_gates, hidden_gates]), input_new]))
        yield module.claim("bias_n", hidden_new)


@dataclass(frozen=True)
class EquinoxMLP(Layer):
    """It numbers only its linear layers, where PyTorch's `Sequential` counts the activations between them too."""

    classes = _in_equinox("MLP")

    count: int = 0

    @classmethod
    def of(cls, module: Any) -> Self:
        return cls(len(module.layers))

    def infer(self, module: TorchModule) -> Iterator[Claim]:
        for parent in ("", "layers"):
            # No more than a few modules stand between two linear layers.
            names = (join(parent, str(number)) for number in range(8 * self.count))
            found = [name for name in names if (weight := module.peek(f"{name}.weight")) and len(weight.shape) == 2]
            for number, name in enumerate(found if len(found) == self.count else ()):
                if (weight := module.take(f"{name}.weight")) is not None:
                    yield module.claim(f"layers.{number}.weight", _matrix(weight))
                if (bias := module.take(f"{name}.bias")) is not None:
                    yield module.claim(f"layers.{number}.bias", bias)
