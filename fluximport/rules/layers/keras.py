"""Keras's layers. Most have Flax's layouts, under other names."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from fluximport.rules.fusion import cut
from fluximport.rules.layers.attention import MultiHeadAttention
from fluximport.rules.layers.conv import Conv, ConvTranspose
from fluximport.rules.layers.embedding import Embed
from fluximport.rules.layers.kind import Layer
from fluximport.rules.layers.layer_rule import Claim, TorchModule
from fluximport.rules.layers.linear import Einsum, Linear
from fluximport.rules.layers.norm import BatchNorm, Norm
from fluximport.rules.layers.recurrent import CellWeights, RecurrentCell, summed_bias
from fluximport.rules.model import Model, ModelNode, Path, Slot
from fluximport.rules.steps.arithmetic import AbsentBias, Concat, Stack
from fluximport.rules.steps.step import reshape, transpose
from fluximport.rules.values import Mismatch, Value
from fluximport.text import format_shape, listing

_CELL_NAMES = {4: "an LSTM", 3: "a GRU", 1: "a plain RNN"}


def _in_keras(*names: str) -> list[str]:
    return [f"keras.layers.{name}" for name in names]


class KerasDense(Linear):
    classes = _in_keras("Dense")


@dataclass(frozen=True)
class KerasEinsumDense(Einsum):
    classes = _in_keras("EinsumDense")

    @classmethod
    def of(cls, module: Any) -> Self:
        return cls(equation=module.equation)


@dataclass(frozen=True)
class KerasConv(Conv):
    classes = _in_keras("Conv1D", "Conv2D", "Conv3D")

    @classmethod
    def of(cls, module: Any) -> Self:
        return cls(groups=module.groups)


@dataclass(frozen=True)
class KerasDepthwiseConv(Conv):
    """Its kernel is `[*window, channels, multiplier]`, where Flax's is `[*window, 1, channels * multiplier]`."""

    classes = _in_keras("DepthwiseConv1D", "DepthwiseConv2D")

    @classmethod
    def of(cls, module: Any) -> Self:
        return cls(groups=module.kernel.shape[-2])

    def infer(self, module: TorchModule) -> Iterator[Claim]:
        return map(self.adapt, super().infer(module))

    def adapt(self, claim: Claim) -> Claim:
        if claim.path.rpartition(".")[2] != "kernel" or len(claim.value.shape) < 3:
            return claim
        *window, inputs, outputs = claim.value.shape
        if inputs != 1 or outputs % self.groups:
            raise Mismatch(
                f"the model's layer is a depthwise convolution of {self.groups} channels, and PyTorch's was not "
                f"built with groups={self.groups}. Use Keras's plain convolution, with PyTorch's groups."
            )
        return claim._replace(value=claim.value.then(reshape(*window, self.groups, outputs // self.groups)))


@dataclass(frozen=True)
class KerasSeparableConv(Layer):
    """One layer for two of PyTorch's, which rules find as `depthwise` and `pointwise` below it."""

    classes = _in_keras("SeparableConv1D", "SeparableConv2D")

    channels: int = 1

    @classmethod
    def of(cls, module: Any) -> Self:
        return cls(module.depthwise_kernel.shape[-2])

    def halves(self) -> dict[str, Layer]:
        return {"depthwise": KerasDepthwiseConv(groups=self.channels), "pointwise": KerasConv()}


@dataclass(frozen=True)
class KerasConvTranspose(ConvTranspose):
    """The gradient of a convolution, as PyTorch's is."""

    classes = _in_keras("Conv1DTranspose", "Conv2DTranspose", "Conv3DTranspose")

    @classmethod
    def of(cls, module: Any) -> Self:
        return cls(transpose_kernel=True)


class KerasEmbedding(Embed):
    classes = _in_keras("Embedding")


class KerasNorm(Norm):
    classes = _in_keras("LayerNormalization", "GroupNormalization", "RMSNormalization")


class KerasBatchNorm(BatchNorm):
    classes = _in_keras("BatchNormalization")


class KerasPReLU(Layer):
    classes = _in_keras("PReLU")

    def infer(self, module: TorchModule) -> Iterator[Claim]:
        if (weight := module.take("weight")) is None:
            return
        shape = module.scope.shape_at(module.target("alpha")) or ()
        if not math.prod(shape) == max(shape, default=1) == weight.tensor.size:
            raise Mismatch(
                f"it has {weight.tensor.size} slopes, and those of Keras's PReLU are {format_shape(shape)}. Build "
                "that with shared_axes=, naming each axis along which PyTorch's slope is the same."
            )
        yield module.claim("alpha", weight, reshape(shape))


@dataclass(frozen=True)
class KerasAttention(MultiHeadAttention):
    classes = ("keras.layers.MultiHeadAttention", "keras.layers.GroupQueryAttention")

    @classmethod
    def of(cls, module: Any) -> Self:
        return cls(has_plain_keys=type(module).__module__.startswith("keras."))


@dataclass(frozen=True)
class KerasCell(RecurrentCell):
    """A recurrent cell, with all its gates side by side in `kernel`, `recurrent_kernel` and `bias`."""

    classes = _in_keras("LSTMCell", "GRUCell", "SimpleRNNCell")

    gates: int = 1
    has_bias: bool = True
    resets_after: bool = True
    """Whether a GRU's reset gate multiplies the product with the hidden state, as PyTorch's does, and not the state."""

    @classmethod
    def of(cls, module: Any) -> Self:
        gates = module.recurrent_kernel.shape[1] // module.units
        return cls(gates=gates, has_bias=module.use_bias, resets_after=getattr(module, "reset_after", True))

    def own_leaves(self, gates: int, weights: CellWeights, name: str) -> Iterator[tuple[str, Value]]:
        if gates != self.gates:
            raise Mismatch(f"it is {_CELL_NAMES[gates]}, and the model's layer is {_CELL_NAMES[self.gates]}.")
        if not self.resets_after:
            raise Mismatch(
                "the model's GRU has reset_after=False, and so computes another function than PyTorch's with any "
                "weights. Build it with reset_after=True."
            )
        if weights.input_bias is not None and not self.has_bias:
            raise Mismatch("it has biases, and the model's layer has none. Build that with use_bias=True.")
        yield "kernel", self._in_gate_order(weights.input).then(transpose())
        yield "recurrent_kernel", self._in_gate_order(weights.hidden).then(transpose())
        if self.has_bias and gates == 3:
            # A GRU keeps PyTorch's two biases apart, as two rows.
            zeros = weights.hidden.then(AbsentBias(name))
            rows = [self._in_gate_order(bias or zeros) for bias in (weights.input_bias, weights.hidden_bias)]
            yield "bias", Value.of(Stack(0), rows)
        elif self.has_bias:
            yield "bias", summed_bias(weights, name)

    def _in_gate_order(self, value: Value) -> Value:
        """Keras's GRU has the update gate first, and PyTorch's the reset gate. Other cells agree."""
        if self.gates != 3:
            return value
        reset, update, new = cut(value, [value.shape[0] // 3] * 3)
        return Value.of(Concat(0), [update, reset, new])


@dataclass(frozen=True)
class RenumberedLayers(Layer):
    """Sibling layers whose names look automatic, and so have other numbers in their paths.

    Nothing shows whether Keras or the user named two layers `dense_1` and `dense_2`, and their paths are `dense` and
    `dense_1`. If PyTorch's modules have those very names then the user did, and each must fill its namesake.
    """

    paths: Mapping[str, Path] = field(default_factory=dict)
    """The path of each layer, by its name in Keras."""

    def complete(self, path: Path, model: Model, values: Mapping[Slot, Value]) -> Mapping[Slot, Value]:
        filled_from = {name: self._names_behind(model.node(own), values) for name, own in self.paths.items()}
        has_same_names = set().union(*filled_from.values()) == self.paths.keys()
        if has_same_names and any(name not in sources for name, sources in filled_from.items()):
            pairs = [f"{name} is {own[-1]}" for name, own in self.paths.items()]
            raise Mismatch(
                "PyTorch's modules would fill other layers than those of their names. A name that Keras could have "
                f"made is counted anew, so to rules {listing(pairs)}. Send each module to that path with to=, or give "
                "the layers other names."
            )
        return {}

    def _names_behind(self, layer: ModelNode, values: Mapping[Slot, Value]) -> set[str]:
        """Which of the layers' names occur in those of the tensors that fill this one."""
        slots = [slot for node in layer.walk() for slot in node.slots if slot in values]
        words = {word for slot in slots for tensor in values[slot].sources() for word in tensor.split(".")}
        return words & self.paths.keys()


_NORM_NAMES = {"gamma": "scale", "beta": "bias"}
_FLAX_NAMES: Mapping[type, Mapping[str, str]] = {
    KerasEmbedding: {"embeddings": "embedding"},
    KerasNorm: _NORM_NAMES,
    KerasBatchNorm: {**_NORM_NAMES, "moving_mean": "mean", "moving_variance": "var"},
    KerasSeparableConv: {
        "depthwise_kernel": "depthwise.kernel",
        "pointwise_kernel": "pointwise.kernel",
        "bias": "pointwise.bias",
    },
}


def flax_name(layer: Layer | None, variable: Path) -> Path:
    """The path within its layer under which stock rules look for one of a Keras layer's variables."""
    name = ".".join(variable)
    return tuple(_FLAX_NAMES.get(type(layer), {}).get(name, name).split("."))
