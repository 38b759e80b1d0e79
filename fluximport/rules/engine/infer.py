"""The fourth stage: choosing a rule for a module from the kind of layer that the model has in its place."""

import math
from collections.abc import Iterator

from fluximport.rules.edits import WEIGHT_NORM_SPELLINGS
from fluximport.rules.layers import basic
from fluximport.rules.layers.attention import AttentionConversion, tensor_of
from fluximport.rules.layers.layer_rule import Claim, Module, Scope
from fluximport.rules.layers.projections import OUT_NAMES, QKV_NAMES
from fluximport.rules.layers.recurrent import RecurrentConversion, gate_count
from fluximport.rules.model import Kind, Layer
from fluximport.rules.patterns import as_pattern, join
from fluximport.rules.steps.arithmetic import WeightNorm
from fluximport.rules.steps.step import Step, reshape, transpose
from fluximport.rules.values import Misfit, Value
from fluximport.text import format_shape

_PLAIN = {
    Kind.CONV: basic.convert_conv,
    Kind.CONV_TRANSPOSE: basic.convert_conv_transpose,
    Kind.EMBEDDING: basic.convert_embedding,
    Kind.NORM: basic.convert_norm,
    Kind.BATCH_NORM: basic.convert_batch_norm,
}


class Inference:
    def __init__(self, *, mixed_layouts: bool) -> None:
        self._mixed_layouts = mixed_layouts

    def convert(self, module: Module) -> Iterator[Claim]:
        """Claim what the layer at the module's path accounts for."""
        layer = module.scope.layer_at(module.name)
        if layer is None or layer.kind in (Kind.LSTM, Kind.GRU):
            yield from _recurrent(module)
        elif layer.kind is Kind.ATTENTION:
            yield from self._attention(module)
        elif layer.kind is Kind.PRELU:
            yield from _prelu(module)
        elif layer.kind is not Kind.WEIGHT_NORM:
            _merge_weight_norm(module)
            if layer.kind in _PLAIN:
                yield from _PLAIN[layer.kind](module)
            else:
                yield from self._linear(module, layer)

    @staticmethod
    def convert_tensor(scope: Scope, name: str) -> Claim | None:
        """Claim a tensor that no known layer accounts for."""
        value = scope.values[name]
        parent, _, leaf = name.rpartition(".")
        layer = scope.layer_at(parent)
        if layer is not None and leaf == "kernel" and value.sources()[0].endswith("weight") and not value.in_out:
            scope.problems.add(
                f"{value.sources()[0]} is renamed to kernel, which would copy it in PyTorch's layout. "
                "Drop that rename: a layer's rule, written or inferred, renames its weight as it rearranges it."
            )
        if scope.shape_at(name) is not None:
            return Claim(name, value)
        if layer is None and leaf == "weight" and len(value.shape) == 1 and scope.shape_at(join(parent, "scale")):
            return Claim(join(parent, "scale"), value)
        return None

    def _linear(self, module: Module, layer: Layer) -> Iterator[Claim]:
        weight, bias = basic.weight_and_bias(module)
        if weight is not None:
            self._check_is_plain(module, weight, layer)
            kernel = weight if weight.in_out else weight.then(transpose())
            shape = module.scope.shape_at(module.target("kernel")) or ()
            yield Claim(module.target("kernel"), kernel.then(*_kernel_steps(layer, kernel.shape, shape)))
        if bias is not None:
            shape = module.scope.shape_at(module.target("bias")) or ()
            fits = len(shape) > 1 and math.prod(shape) == bias.tensor.size
            yield Claim(module.target("bias"), bias.then(reshape(shape)) if fits else bias)

    def _check_is_plain(self, module: Module, weight: Value, layer: Layer) -> None:
        name = _module_name(weight)
        if len(weight.shape) != 2:
            raise Misfit(
                f"the model has a linear layer here, and {weight.entries()[0]} has rank {len(weight.shape)}, shape "
                f"{format_shape(weight.shape)}. For a convolution applied as a dense layer, add "
                f"fx.patch_embed({name!r}); otherwise use fx.linear with layout=, or fx.param."
            )
        self._check_orientation(weight, f"fx.linear({name!r})")
        if layer.flattened and math.prod(layer.flattened) not in weight.shape:
            raise Misfit(
                f"part of this layer's input is a channels-last feature map {format_shape(layer.flattened)}, and "
                "PyTorch flattens channels first. Transpose the map to channels first in the model, or reorder the "
                f"weight's columns with fx.layer and fx.take, or add fx.linear({name!r}) if the orders do agree."
            )
        if layer.flattened:
            *window, channels = layer.flattened
            axes = "dhw"[-len(window) :]
            inputs = f"({' '.join(axes)} c)" if layer.input_axes == 1 else f"{' '.join(axes)} c"
            sizes = "".join(f", {axis}={size}" for axis, size in zip(axes, window, strict=False))
            raise Misfit(
                f"the model flattens a channels-last feature map {format_shape(layer.flattened)} into this layer, "
                f"and PyTorch flattens channels first. Add fx.linear({name!r}, layout='o (c {' '.join(axes)}) -> "
                f"{inputs} o', c={channels}{sizes}), or fx.linear({name!r}) if the orders do agree."
            )
        if layer.may_follow_flatten:
            layout = "o (c s) -> (s c) o" if layer.input_axes == 1 else "o (c h w) -> h w c o"
            sizes = "c=CHANNELS" if layer.input_axes == 1 else "c=CHANNELS, h=HEIGHT"
            module.scope.problems.warn(
                f"{name} may take a flattened feature map, which PyTorch orders channels first. If the Flax model "
                f"flattens channels last, add fx.linear({name!r}, layout={layout!r}, {sizes}). "
                f"If not, fx.linear({name!r}) silences this warning."
            )

    def _check_orientation(self, weight: Value, rule: str) -> None:
        is_square = len(weight.shape) == 2 and weight.shape[0] == weight.shape[1] > 1
        if self._mixed_layouts and is_square and not weight.in_out:
            raise Misfit(
                f"{weight.entries()[0]} is square, {format_shape(weight.shape)}, and this file stores some weights "
                f"as [in, out], so it could be either way round. Add {rule}, with stored='in_out' if it is one of them."
            )

    def _attention(self, module: Module) -> Iterator[Claim]:
        qkv = next((names for names in QKV_NAMES if tensor_of(module, names[0], "weight")), None)
        if qkv is None:
            return
        out = next((name for name in OUT_NAMES if tensor_of(module, name, "weight")), OUT_NAMES[0])
        claims = list(AttentionConversion(qkv, out)(module))
        for name in module.took:
            self._check_orientation(module.scope.values[name], "an fx.attention rule")
        yield from claims


def _module_name(weight: Value) -> str:
    return as_pattern(weight.entries()[0].rpartition(".")[0])


def _recurrent(module: Module) -> Iterator[Claim]:
    kind = {4: Kind.LSTM, 3: Kind.GRU}.get(gate_count(module) or 0)
    # A model that keeps PyTorch's own parameter names gets the tensors as they are.
    if kind and not any(module.scope.shape_at(module.target(name)) for name in ("weight_ih", "weight_ih_l0")):
        yield from RecurrentConversion(kind)(module)


def _prelu(module: Module) -> Iterator[Claim]:
    if (weight := module.take("weight")) is None:
        return
    if weight.tensor.size != 1:
        raise Misfit(
            f"it has {weight.tensor.size} slopes, and Flax's PReLU has one. Write a layer with a parameter "
            f"named weight, of shape {format_shape(weight.shape)}."
        )
    yield Claim(module.target("negative_slope"), weight.then(reshape()))


def _merge_weight_norm(module: Module) -> None:
    for spelling in WEIGHT_NORM_SPELLINGS:
        if module.peek("weight") is None and all(module.peek(name) is not None for name in spelling):
            parts = [value for name in spelling if (value := module.take(name)) is not None]
            module.scope.values[join(module.name, "weight")] = Value.of(WeightNorm(), parts)


def _kernel_steps(layer: Layer, matrix: tuple[int, ...], kernel: tuple[int, ...]) -> list[Step]:
    """Steps from `[in, out]` to the kernel's axes. There are none if the sizes disagree, which is reported later."""
    if layer.kind is Kind.EINSUM:
        if (axes := layer.einsum_axes()) is None:
            raise Misfit(
                f"the model's Einsum ({layer.equation or 'its equation is given per call'}) is not a plain linear "
                "map, so it needs fx.linear with layout=, or fx.param."
            )
        inputs, outputs = axes
    elif layer.input_axes:
        inputs, outputs = list(range(layer.input_axes)), list(range(layer.input_axes, len(kernel)))
    else:
        raise Misfit("the model's layer has batch axes, so it needs fx.linear with layout=.")
    order = inputs + outputs
    if len(order) != len(kernel) or matrix != tuple(math.prod(kernel[a] for a in axes) for axes in (inputs, outputs)):
        return []
    steps = [] if len(inputs) == len(outputs) == 1 else [reshape([kernel[axis] for axis in order])]
    return steps if order == sorted(order) else [*steps, transpose([order.index(a) for a in range(len(order))])]
