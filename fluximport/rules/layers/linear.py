"""Linear layers: plain, with several axes, or written as an einsum."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np

from fluximport.errors import RuleError
from fluximport.patterns import as_pattern
from fluximport.rules.calls import Call
from fluximport.rules.layers.kind import Layer, in_flax
from fluximport.rules.layers.layer_rule import (
    Claim,
    Conversion,
    LayerRule,
    LeafNames,
    OtherTrace,
    TorchModule,
    TracedLayer,
    Twin,
    leaf_names,
    leaf_option,
    require_bias_fits,
    require_rank,
)
from fluximport.rules.rule import Rule, Stored, is_in_out, stored_option
from fluximport.rules.steps.layout import Rearrange
from fluximport.rules.steps.step import Step, reshape, transpose
from fluximport.rules.values import Mismatch, Value
from fluximport.tensors import from_array
from fluximport.text import format_shape

_TRANSPOSE = transpose()


@dataclass(frozen=True)
class LinearConversion(Conversion):
    """What `linear` does. `kernel` and `bias` are the names of the two leaves."""

    in_out: bool
    layout: Rearrange | None
    kernel: str = "kernel"
    bias: str = "bias"
    needs_weight = True

    def __call__(self, module: TorchModule) -> Iterator[Claim]:
        weight, bias = module.weight_and_bias()
        in_out = self.in_out or (weight is not None and weight.in_out)
        output_axis = -1 if in_out else 0
        layout = self.layout
        if weight is not None:
            if layout is None:
                yield self._plain_kernel(module, weight, in_out)
            else:
                layout = layout.fit(weight.shape, module.scope.shape_at(module.target(self.kernel)))
                yield module.claim(self.kernel, weight, layout)
            advice = "Drop stored='in_out'." if in_out else "If it is stored as [in, out], pass stored='in_out'."
            require_bias_fits(weight, bias, output_axis, advice)
        if bias is not None:
            steps = [] if layout is None else [layout.of_axis(output_axis)]
            yield module.claim(self.bias, bias, *steps)

    def _plain_kernel(self, module: TorchModule, weight: Value, in_out: bool) -> Claim:
        require_rank(weight, len(weight.shape) == 2, "rank 2")
        layer = module.scope.layer_at(module.target())
        wants_in_out = layer is None or not (isinstance(layer, Linear) and layer.stores_outputs_first)
        if in_out == wants_in_out:
            return module.claim(self.kernel, weight)
        return module.claim(self.kernel, weight, _TRANSPOSE)

    def rule_call(self, name: str, to: str | None) -> Call:
        options: dict[str, object] = {
            "to": to,
            "stored": stored_option(self.in_out),
            "layout": None if self.layout is None else self.layout.pattern,
            "leaf": leaf_option(self.kernel, self.bias, "kernel"),
        }
        if self.layout is not None:
            options.update(self.layout.sizes)
        return Call.of("linear", name, **options)

    @property
    def mixes_layouts(self) -> bool:
        return self.in_out

    def leaves(self) -> Mapping[str, str]:
        return {"weight": self.kernel, "bias": self.bias}

    def steps(self, tensor: str) -> Sequence[Step]:
        if self.layout is None:
            return ()
        return [self.layout if tensor == "weight" else self.layout.of_axis(-1 if self.in_out else 0)]

    def twins(self, rule: LayerRule, layer: TracedLayer, other: OtherTrace) -> list[Twin] | None:
        """A layout reorders the outputs as it does the bias."""
        found = super().twins(rule, layer, other)
        if found is None or self.layout is None:
            return found
        layout, path = self.layout.of_axis(-1 if self.in_out else 0), found[0].path
        output = next(iter(other.output_shapes(path)), None)
        try:
            step = layout.fit(layer.features.shape, output and output[-layout.result_rank :])
            features = step.do(from_array(layer.features)).read().reshape(-1)
        except Mismatch:
            return found
        return [Twin(path, features, np.array_equal(features, layer.features))]


def linear(
    name: str,
    *,
    to: str | None = None,
    stored: Stored = "out_in",
    layout: str | None = None,
    leaf: LeafNames | int = None,
    **sizes: int,
) -> Rule:
    """A linear layer: `weight` becomes `kernel`, and the bias follows.

    It fills Flax's `Dense` and `Linear`, and with `layout` also `DenseGeneral`, `LinearGeneral` and `Einsum`.

    Args:
        name: A pattern for the PyTorch module.
        to: The path of the Flax module, if it differs.
        stored: `"out_in"` for `torch.nn.Linear`, or `"in_out"` for GPT-2's `Conv1D`.
        layout: How the weight, as stored, becomes the kernel, in einops notation. The bias follows the output axis.
            A layer after a flatten of channels-last maps takes `"o (c h w) -> (h w c) o"`.
        leaf: Another name for the kernel's leaf, such as `"w"`, or a pair that names the bias's too.
        **sizes: The sizes of the axes in `layout`. Leave out those that the leaf's shape in `like` gives, and the
            rule serves every size of the model.

    Returns:
        A layer rule.

    Examples:
        >>> weights = {"q.weight": np.ones((8, 5)), "q.bias": np.ones(8)}
        >>> fx.import_torch_ckpt(weights, [fx.linear("q")])["params"]["q"]["kernel"].shape
        (5, 8)
        >>> heads = fx.import_torch_ckpt(weights, [fx.linear("q", layout="(n h) d -> d n h", h=4)])["params"]["q"]
        >>> heads["kernel"].shape, heads["bias"].shape
        ((5, 2, 4), (2, 4))
    """
    if isinstance(leaf, int):
        # It is the size of an axis that the layout calls `leaf`.
        sizes, leaf = sizes | {"leaf": leaf}, None
    if sizes and layout is None:
        call = Call.of("linear", name, **sizes)
        raise RuleError(f"{call}: {', '.join(sizes)} is no option of linear, and there is no layout= to use it")
    step = Rearrange.of(layout, sizes) if layout else None
    return LayerRule.of(name, to, LinearConversion(is_in_out(stored), step, *leaf_names(leaf, "kernel")))


@dataclass(frozen=True)
class Linear(Layer):
    classes: ClassVar[Sequence[str]] = (
        "flax.linen.Dense",
        "flax.linen.DenseGeneral",
        "flax.nnx.Linear",
        "flax.nnx.LinearGeneral",
    )

    input_axes: int = 1
    """How many leading axes of the kernel are contracted. 0 if it has batch axes."""

    @classmethod
    def of(cls, module: Any) -> Self:
        if not hasattr(module, "batch_dims") and not hasattr(module, "batch_axis"):
            return cls()
        has_batch_axes = getattr(module, "batch_dims", None) or getattr(module, "batch_axis", None)
        if has_batch_axes:
            return cls(input_axes=0)
        return cls(input_axes=len(module.axis) if isinstance(module.axis, Sequence) else 1)

    @property
    def stores_outputs_first(self) -> bool:
        return False

    def kernel_axes(self, rank: int) -> tuple[list[int], list[int]]:
        """The kernel's input and output axes, in the activations' order."""
        if not self.input_axes:
            raise Mismatch("the model's layer has batch axes, so it needs fx.linear with layout=.")
        return list(range(self.input_axes)), list(range(self.input_axes, rank))

    def infer(self, module: TorchModule) -> Iterator[Claim]:
        weight, bias = module.weight_and_bias()
        if weight is not None:
            self._require_plain(module, weight)
            matrix = weight if weight.in_out else weight.then(_TRANSPOSE)
            kernel = module.scope.shape_at(module.target("kernel")) or ()
            yield module.claim("kernel", matrix, *self._kernel_steps(matrix.shape, kernel))
        if bias is not None:
            shape = module.scope.shape_at(module.target("bias")) or ()
            fits = len(shape) > 1 and math.prod(shape) == bias.tensor.size
            yield module.claim("bias", bias, *([reshape(shape)] if fits else []))

    def _kernel_steps(self, matrix: tuple[int, ...], kernel: tuple[int, ...]) -> list[Step]:
        """Steps from `[in, out]` to the kernel's axes. There are none if the sizes disagree: validation reports it."""
        inputs, outputs = self.kernel_axes(len(kernel))
        order = inputs + outputs
        if len(order) != len(kernel):
            return []
        sizes = [kernel[axis] for axis in order]
        if matrix != (math.prod(sizes[: len(inputs)]), math.prod(sizes[len(inputs) :])):
            return []
        steps = [] if len(inputs) == len(outputs) == 1 else [reshape(sizes)]
        if order != sorted(order):
            steps.append(transpose([order.index(axis) for axis in range(len(order))]))
        return steps

    def _require_plain(self, module: TorchModule, weight: Value) -> None:
        if len(weight.shape) != 2:
            name = as_pattern(weight.entries()[0].rpartition(".")[0])
            raise Mismatch(
                f"the model has a linear layer here, and {weight.entries()[0]} has rank {len(weight.shape)}, shape "
                f"{format_shape(weight.shape)}. For a convolution applied as a dense layer, add "
                f"{Call.of('patch_embed', name).advice()}; otherwise use fx.linear with layout=, or fx.param."
            )


@dataclass(frozen=True)
class Einsum(Linear):
    classes = in_flax("Einsum")

    equation: str = ""

    @classmethod
    def of(cls, module: Any) -> Self:
        return cls(equation=module.einsum_str or "")

    @property
    def stores_outputs_first(self) -> bool:
        return self._axes() == ([1], [0])

    def kernel_axes(self, rank: int) -> tuple[list[int], list[int]]:
        if (axes := self._axes()) is None:
            raise Mismatch(
                f"the model's Einsum ({self.equation or 'its equation is given per call'}) is not a plain linear "
                "map, so it needs fx.linear with layout=, or fx.param."
            )
        return axes

    def _axes(self) -> tuple[list[int], list[int]] | None:
        if parts := re.fullmatch(r"([\w.]*),(\w+)->([\w.]*)", self.equation.replace(" ", "")):
            before, kernel, after = parts.groups()
            inputs = [kernel.index(axis) for axis in before if axis in kernel and axis not in after]
            outputs = [kernel.index(axis) for axis in after if axis in kernel and axis not in before]
            if sorted(inputs + outputs) == list(range(len(kernel))):
                return inputs, outputs
        return None
