"""Convolutions, plain and transposed."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from fluximport.rules.calls import Call
from fluximport.rules.layers.kind import Layer, in_flax
from fluximport.rules.layers.layer_rule import (
    Claim,
    Conversion,
    LayerRule,
    TorchModule,
    require_bias_fits,
    require_rank,
)
from fluximport.rules.layers.linear import Linear
from fluximport.rules.rule import Rule
from fluximport.rules.steps.layout import rearrange
from fluximport.rules.steps.step import flip, reshape, transpose
from fluximport.rules.values import Mismatch


@dataclass(frozen=True)
class ConvConversion(Conversion):
    """What `conv` does, and with `as_dense` what `patch_embed` does."""

    as_dense: bool = False
    needs_weight = True

    def __call__(self, module: TorchModule) -> Iterator[Claim]:
        weight, bias = module.weight_and_bias()
        if weight is not None:
            require_rank(weight, len(weight.shape) >= 3, "rank 3 or more")
            require_bias_fits(weight, bias, 0, "For a transposed convolution, use fx.conv_transpose.")
            if isinstance(found := module.scope.layer_at(module.target()), ConvTranspose):
                raise Mismatch("the model's layer is a ConvTranspose. Use fx.conv_transpose.")
            steps = [transpose(*range(2, len(weight.shape)), 1, 0)]
            if self.as_dense:
                steps.append(reshape(-1, weight.shape[0]))
                if isinstance(found, Linear) and found.stores_outputs_first:
                    steps.append(transpose())
            yield module.claim("kernel", weight, *steps)
        if bias is not None:
            yield module.claim("bias", bias)

    def leaves(self) -> Mapping[str, str]:
        return {"weight": "kernel", "bias": "bias"}

    def rule_call(self, name: str, to: str | None) -> Call:
        return Call.of("patch_embed" if self.as_dense else "conv", name, to=to)


def conv(name: str, *, to: str | None = None) -> Rule:
    """A convolution of any rank, grouped or not: `[out, in, *window]` becomes `[*window, in, out]`.

    A file that MLX wrote says so, and has its convolutions as `[out, *window, in]`. They are first put in PyTorch's
    order, unless an `edit` reorders them.

    Args:
        name: A pattern for the PyTorch module.
        to: The path of the Flax module, if it differs.

    Returns:
        A layer rule.

    Examples:
        >>> params = fx.import_torch_ckpt({"stem.weight": np.ones((16, 3, 7, 7))}, [fx.conv("stem")])["params"]
        >>> params["stem"]["kernel"].shape
        (7, 7, 3, 16)
    """
    return LayerRule.of(name, to, ConvConversion())


def patch_embed(name: str, *, to: str | None = None) -> Rule:
    """A convolution whose stride is its window, as a dense layer on patches that are flattened with channels last.

    This rule is never inferred.

    Args:
        name: A pattern for the PyTorch module.
        to: The path of the Flax module, if it differs.

    Returns:
        A layer rule.

    Examples:
        >>> params = fx.import_torch_ckpt({"patch.weight": np.ones((16, 3, 4, 4))}, [fx.patch_embed("patch")])["params"]
        >>> params["patch"]["kernel"].shape
        (48, 16)
    """
    return LayerRule.of(name, to, ConvConversion(as_dense=True))


@dataclass(frozen=True)
class ConvTransposeConversion(Conversion):
    """What `conv_transpose` does."""

    transpose_kernel: bool | None = None
    needs_weight = True

    def __call__(self, module: TorchModule) -> Iterator[Claim]:
        weight, bias = module.weight_and_bias()
        if weight is not None:
            require_rank(weight, len(weight.shape) >= 3, "rank 3 or more")
            found = module.scope.layer_at(module.target())
            groups = found.groups if isinstance(found, Conv | ConvTranspose) else 1
            window = range(2, len(weight.shape))
            if groups == 1:
                advice = "For groups, the model needs a Conv with input_dilation and feature_group_count, in like=."
                require_bias_fits(weight, bias, 1, advice)
            if self._transposes_kernel(module, weight.shape):
                yield module.claim("kernel", weight, transpose(*window, 1, 0))
            elif groups > 1:
                regrouped = weight.then(flip(*window), rearrange("(g i) o ... -> ... i (g o)", g=groups))
                yield module.claim("kernel", regrouped)
            else:
                yield module.claim("kernel", weight, flip(*window), transpose(*window, 0, 1))
        if bias is not None:
            yield module.claim("bias", bias)

    def _transposes_kernel(self, module: TorchModule, shape: tuple[int, ...]) -> bool:
        found = module.scope.layer_at(module.target())
        if isinstance(found, Conv) and found.dilates_input:
            if self.transpose_kernel:
                raise Mismatch("the model's layer is a Conv, which never transposes its kernel. Drop the option.")
            return False
        if isinstance(found, Conv):
            raise Mismatch("the model's layer is a plain Conv. Use fx.conv, or change the layer.")
        if isinstance(found, ConvTranspose):
            if self.transpose_kernel not in (None, found.transpose_kernel):
                raise Mismatch(f"the model's layer has transpose_kernel={found.transpose_kernel}. Drop the option.")
            return found.transpose_kernel
        if self.transpose_kernel is None and shape[0] == shape[1]:
            raise Mismatch(
                "it has as many inputs as outputs, so its kernel fits a Flax layer with either value of "
                "transpose_kernel. Pass the layer's to fx.conv_transpose (Flax's default is transpose_kernel=False), "
                "or the model as like=."
            )
        return bool(self.transpose_kernel)

    def leaves(self) -> Mapping[str, str]:
        return {"weight": "kernel", "bias": "bias"}

    def rule_call(self, name: str, to: str | None) -> Call:
        return Call.of("conv_transpose", name, to=to, transpose_kernel=self.transpose_kernel)


def conv_transpose(name: str, *, to: str | None = None, transpose_kernel: bool | None = None) -> Rule:
    """A transposed convolution of any rank, into Flax's `ConvTranspose`, or into a `Conv` with `input_dilation`.

    Only the `Conv` can have groups, and for it the rule is never inferred.

    Args:
        name: A pattern for the PyTorch module.
        to: The path of the Flax module, if it differs.
        transpose_kernel: That of the Flax layer. It is read from the layer when `like` is a blueprint or an NNX
            module. Otherwise it is needed where the kernel would fit with either value, and else defaults to False.

    Returns:
        A layer rule.

    Examples:
        >>> weights = {"up.weight": np.ones((16, 3, 2, 2))}
        >>> fx.import_torch_ckpt(weights, [fx.conv_transpose("up")])["params"]["up"]["kernel"].shape
        (2, 2, 16, 3)
    """
    return LayerRule.of(name, to, ConvTransposeConversion(transpose_kernel))


@dataclass(frozen=True)
class Conv(Layer):
    classes = in_flax("Conv")
    is_channels_last = True

    groups: int = 1
    dilates_input: bool = False
    """Set where it does the work of a transposed convolution."""

    @classmethod
    def of(cls, module: Any) -> Self:
        return cls(module.feature_group_count, bool(np.max(module.input_dilation or 1) > 1))

    def infer(self, module: TorchModule) -> Iterator[Claim]:
        return ConvConversion()(module)


@dataclass(frozen=True)
class ConvTranspose(Layer):
    classes = in_flax("ConvTranspose")
    is_channels_last = True

    transpose_kernel: bool = False
    groups: int = 1

    @classmethod
    def of(cls, module: Any) -> Self:
        return cls(module.transpose_kernel)

    def infer(self, module: TorchModule) -> Iterator[Claim]:
        return ConvTransposeConversion()(module)
