"""Rules for the layers that have one weight."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from fluximport.errors import RuleError
from fluximport.rules.layers.layer_rule import Claim, LayerRule, Module, require_rank
from fluximport.rules.model import Kind
from fluximport.rules.moves import dotted
from fluximport.rules.rule import Rule, Stored, call_text, is_in_out, shown_stored
from fluximport.rules.steps.layout import Layout
from fluximport.rules.steps.step import Step, checked_steps, flip, reshape, transpose
from fluximport.rules.values import Misfit, Value
from fluximport.text import format_shape

_TRANSPOSE = transpose()


@dataclass(frozen=True)
class CustomConversion:
    leaves: Mapping[str, tuple[str, Sequence[Step]]]
    """For each of the module's tensors, its leaf and the steps that lead there."""

    def __call__(self, module: Module) -> Iterator[Claim]:
        taken = [(module.take(tensor), leaf, steps) for tensor, (leaf, steps) in self.leaves.items()]
        for value, leaf, steps in taken:
            if value is not None:
                yield Claim(module.target(leaf), value.then(*steps))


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
    return LayerRule(call_text("layer", name, tensors, to=to), name, to, CustomConversion(leaves))


def param(name: str, steps: Sequence[Step] = (), *, to: str | None = None) -> Rule:
    """Claim single tensors by their full names, and pass each through `steps`."""
    convert = CustomConversion({"": ("", checked_steps(steps))})
    return LayerRule(call_text("param", name, steps=steps or None, to=to), name, to, convert, matches_tensors=True)


def weight_and_bias(module: Module) -> tuple[Value | None, Value | None]:
    """Take both, as far as they are unclaimed. A module with no weight is not this kind of layer."""
    if module.peek("weight") is None:
        return None, None
    return module.take("weight"), module.take("bias")


def _check_bias(weight: Value | None, bias: Value | None, axis: int, advice: str) -> None:
    if weight is not None and bias is not None and bias.shape != (weight.shape[axis],):
        raise Misfit(
            f"the bias {format_shape(bias.shape)} does not fit the weight {format_shape(weight.shape)}. {advice}"
        )


def _refuse_kind(module: Module, kind: Kind, why: str) -> None:
    found = module.scope.layer_at(module.target())
    if found is not None and found.kind is kind:
        raise Misfit(why)


@dataclass(frozen=True)
class LinearConversion:
    in_out: bool
    layout: Layout | None

    def __call__(self, module: Module) -> Iterator[Claim]:
        weight, bias = weight_and_bias(module)
        in_out = self.in_out or (weight is not None and weight.in_out)
        if weight is not None:
            require_rank(weight, self.layout is not None or len(weight.shape) == 2, "rank 2")
            found = module.scope.layer_at(module.target())
            wants_in_out = found is None or found.einsum_axes() != ([1], [0])
            steps = [self.layout] if self.layout else [] if in_out == wants_in_out else [_TRANSPOSE]
            kernel = weight.then(*steps)
            advice = "Drop stored='in_out'." if in_out else "If it is stored as [in, out], pass stored='in_out'."
            _check_bias(weight, bias, -1 if in_out else 0, advice)
            yield Claim(module.target("kernel"), kernel)
        if bias is not None:
            yield Claim(module.target("bias"), bias.then(*self.output_steps(in_out)))

    def output_steps(self, in_out: bool = False) -> list[Step]:
        """What the layout does to a vector with one entry for each output, such as the bias."""
        return [self.layout.of_axis(-1 if in_out or self.in_out else 0)] if self.layout else []


def linear(
    name: str, *, to: str | None = None, stored: Stored = "out_in", layout: str | None = None, **sizes: int
) -> Rule:
    """A linear layer: `weight` becomes `kernel`, and the bias follows.

    Args:
        name: A pattern for the PyTorch module.
        to: The path of the Flax module, if it differs.
        stored: `"out_in"` for `torch.nn.Linear`, or `"in_out"` for GPT-2's `Conv1D`.
        layout: How the weight, as stored, becomes the kernel, in einops notation.
        sizes: The axis sizes that `layout` needs.

    >>> heads = fx.linear("**.q_proj", layout="(n h) d -> d n h", h=64)
    >>> after_flatten = fx.linear("fc1", layout="o (c h w) -> (h w c) o", c=16, h=5)
    """
    call = call_text("linear", name, to=to, stored=shown_stored(stored), layout=layout, **sizes)
    if sizes and layout is None:
        raise RuleError(f"{call}: {', '.join(sizes)} is no option of linear, and there is no layout= to use it")
    convert = LinearConversion(is_in_out(stored), Layout(layout, sizes) if layout else None)
    return LayerRule(call, name, to, convert, mixes_layouts=is_in_out(stored))


def convert_conv(module: Module, as_dense: bool = False) -> Iterator[Claim]:
    weight, bias = weight_and_bias(module)
    if weight is not None:
        require_rank(weight, len(weight.shape) >= 3, "rank 3 or more")
        _check_bias(weight, bias, 0, "For a transposed convolution, use fx.conv_transpose.")
        _refuse_kind(module, Kind.CONV_TRANSPOSE, "the model's layer is a ConvTranspose. Use fx.conv_transpose.")
        kernel = weight.then(transpose(*range(2, len(weight.shape)), 1, 0))
        yield Claim(module.target("kernel"), kernel.then(reshape(-1, weight.shape[0])) if as_dense else kernel)
    if bias is not None:
        yield Claim(module.target("bias"), bias)


def conv(name: str, *, to: str | None = None) -> Rule:
    """A convolution of any rank, grouped or not: `[out, in, *window]` becomes `[*window, in, out]`."""
    return LayerRule(call_text("conv", name, to=to), name, to, convert_conv)


def patch_embed(name: str, *, to: str | None = None) -> Rule:
    """A convolution whose stride is its window, as a dense layer on patches flattened with channels last."""
    return LayerRule(call_text("patch_embed", name, to=to), name, to, partial(convert_conv, as_dense=True))


def convert_conv_transpose(module: Module, transpose_kernel: bool | None = None) -> Iterator[Claim]:
    weight, bias = weight_and_bias(module)
    if weight is not None:
        require_rank(weight, len(weight.shape) >= 3, "rank 3 or more")
        _check_bias(weight, bias, 1, "Flax has no grouped transposed convolution: use fx.layer for your own.")
        _refuse_kind(module, Kind.CONV, "the model's layer is a plain Conv. Use fx.conv, or change the layer.")
        found = module.scope.layer_at(module.target())
        if found is not None and found.kind is Kind.CONV_TRANSPOSE:
            if transpose_kernel not in (None, found.transpose_kernel):
                raise Misfit(f"the model's layer has transpose_kernel={found.transpose_kernel}. Drop the option.")
            transpose_kernel = found.transpose_kernel
        elif transpose_kernel is None and weight.shape[0] == weight.shape[1]:
            module.scope.problems.warn(
                f"{module.name} has as many inputs as outputs, so its kernel fits a Flax layer with either value of "
                "transpose_kernel. False is assumed. Pass that option to fx.conv_transpose, or the model as like=."
            )
        window = range(2, len(weight.shape))
        steps = [transpose(*window, 1, 0)] if transpose_kernel else [flip(*window), transpose(*window, 0, 1)]
        yield Claim(module.target("kernel"), weight.then(*steps))
    if bias is not None:
        yield Claim(module.target("bias"), bias)


def conv_transpose(name: str, *, to: str | None = None, transpose_kernel: bool | None = None) -> Rule:
    """A transposed convolution of any rank.

    `transpose_kernel` must be that of the Flax layer. It is read from the layer when `like` is a blueprint or
    an NNX module, and otherwise defaults to False, as in Flax.
    """
    call = call_text("conv_transpose", name, to=to, transpose_kernel=transpose_kernel)
    return LayerRule(call, name, to, partial(convert_conv_transpose, transpose_kernel=transpose_kernel))


def convert_embedding(module: Module) -> Iterator[Claim]:
    if (weight := module.take("weight")) is not None:
        require_rank(weight, len(weight.shape) == 2, "rank 2")
        yield Claim(module.target("embedding"), weight)


def embedding(name: str, *, to: str | None = None) -> Rule:
    """An embedding table: `weight` becomes `embedding`, as it is."""
    return LayerRule(call_text("embedding", name, to=to), name, to, convert_embedding)


def convert_norm(module: Module) -> Iterator[Claim]:
    weight, bias = weight_and_bias(module)
    if weight is not None:
        require_rank(weight, bias is None or bias.shape == weight.shape, "a weight of the same shape as the bias")
        yield Claim(module.target("scale"), weight)
    if bias is not None:
        yield Claim(module.target("bias"), bias)


def norm(name: str, *, to: str | None = None) -> Rule:
    """A layer, group, instance or RMS norm: `weight` becomes `scale`."""
    return LayerRule(call_text("norm", name, to=to), name, to, convert_norm)


def convert_batch_norm(module: Module) -> Iterator[Claim]:
    module.take("num_batches_tracked")
    statistics = {"mean": module.take("running_mean"), "var": module.take("running_var")}
    yield from convert_norm(module)
    for leaf, value in statistics.items():
        if value is not None:
            yield Claim(module.target(leaf), value, "batch_stats")


def batch_norm(name: str, *, to: str | None = None) -> Rule:
    """A batch norm. Its running statistics go to `batch_stats`, and its batch counter is dropped."""

    def convert(module: Module) -> Iterator[Claim]:
        if module.peek("running_mean") is not None:
            yield from convert_batch_norm(module)

    return LayerRule(call_text("batch_norm", name, to=to), name, to, convert)
