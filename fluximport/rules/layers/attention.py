"""Multi-head attention."""

import math
from collections.abc import Iterator, Sequence, Set
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from fluximport.errors import RuleError
from fluximport.patterns import join, prefixes
from fluximport.rules.calls import Call
from fluximport.rules.fusion import cut
from fluximport.rules.layers.kind import Layer
from fluximport.rules.layers.layer_rule import (
    Claim,
    Conversion,
    LayerRule,
    OtherTrace,
    TorchModule,
    TracedLayer,
    Twin,
    require_rank,
)
from fluximport.rules.rule import Rule, Stored, is_in_out, stored_option
from fluximport.rules.steps.arithmetic import AbsentBias
from fluximport.rules.steps.step import reshape, transpose
from fluximport.rules.values import Mismatch, Value

PROJECTIONS = ("query", "key", "value", "out")
# A fused projection under any other name may interleave its heads, so it needs a rule.
QKV_NAMES = (("in_proj",), ("q_proj", "k_proj", "v_proj"), ("query", "key", "value"), ("q", "k", "v"))
OUT_NAMES = ("out_proj", "o_proj", "out", "o", "proj")
# What torch.nn.MultiheadAttention stores when keys and values have a width of their own.
_UNPACKED = ("q_proj", "k_proj", "v_proj")
_OTHER_CLASSES = ("Linear", "Conv", "Norm", "Embedding", "LSTM", "GRU", "RNN")


def tensor_of(module: TorchModule, layer: str, kind: str) -> str | None:
    """The name of a projection's weight or bias: `q_proj.weight`, or `in_proj_weight` in PyTorch's own layer."""
    return next((name for name in (f"{layer}.{kind}", f"{layer}_{kind}") if module.peek(name) is not None), None)


def projection_names(module: TorchModule) -> tuple[tuple[str, ...], str] | None:
    """The `qkv` and the `out` of a PyTorch attention module that has the usual names."""
    qkv = next((names for names in QKV_NAMES if tensor_of(module, names[0], "weight")), None)
    out = next((name for name in OUT_NAMES if tensor_of(module, name, "weight")), OUT_NAMES[0])
    return None if qkv is None else (qkv, out)


@dataclass(frozen=True)
class AttentionConversion(Conversion):
    """What `attention` does. `qkv` has the name of a fused projection, or the names of three."""

    qkv: tuple[str, ...]
    out: str
    heads: int | None = None
    kv_heads: int | None = None
    in_out: bool = False

    def __call__(self, module: TorchModule) -> Iterator[Claim]:
        weight_names, bias_names = self._tensor_names(module)
        weights = [module.take(name) if name else None for name in weight_names]
        biases = [module.take(name) if name else None for name in bias_names]
        if not module.took:
            return
        counts = self._head_counts(module)
        kernels = _by_projection([weight and self._in_out(weight) for weight in weights], counts)
        own_biases = _by_projection(biases, counts)
        for at, (projection, heads) in enumerate(zip(PROJECTIONS, (*counts, counts[0]), strict=True)):
            kernel, bias = kernels[at], own_biases[at]
            if kernel is not None:
                yield _kernel_claim(module, projection, kernel, heads)
                if _lacks_only_its_bias(bias_names, at):
                    bias = _zero_bias(module, projection, kernel)
            if bias is not None:
                yield _bias_claim(module, projection, bias, heads)

    def rule_call(self, name: str, to: str | None) -> Call:
        return Call.of(
            "attention",
            name,
            to=to,
            qkv=self.qkv[0] if len(self.qkv) == 1 else list(self.qkv),
            out=self.out,
            heads=self.heads,
            kv_heads=self.kv_heads,
            stored=stored_option(self.in_out),
        )

    @property
    def mixes_layouts(self) -> bool:
        return self.in_out

    def twins(self, rule: LayerRule, layer: TracedLayer, other: OtherTrace) -> list[Twin] | None:
        for parent in prefixes(layer.name):
            child = layer.name.removeprefix(parent).removeprefix(".")
            if child in (*self.qkv, self.out) and rule.pattern.match(parent) is not None:
                return _projection_twins(rule.target(parent), child, self.qkv, layer, other)
        if rule.pattern.match(layer.name) is None or any(word in layer.torch_class for word in _OTHER_CLASSES):
            return None
        return [Twin(rule.target(layer.name), layer.features)]

    def container_twin(self, rule: LayerRule, name: str) -> str | None:
        return None if rule.pattern.match(name) is None else rule.target(name)

    def _tensor_names(self, module: TorchModule) -> tuple[list[str | None], list[str | None]]:
        """The names of the weights and of the biases, with None for one that the module lacks.

        Each list has four names, or two if the first is fused. Both are empty for a module that is no attention.
        """
        weights = self._tensors(module, self.qkv, "weight")
        if not weights and self.qkv == ("in_proj",):
            weights = self._tensors(module, _UNPACKED, "weight")
        if not weights:
            return [], []
        # PyTorch's layer fuses its biases even where its weights differ in width.
        biases = self._tensors(module, self.qkv, "bias") or self._tensors(module, ["in_proj"], "bias") or [None]
        return [*weights, tensor_of(module, self.out, "weight")], [*biases, tensor_of(module, self.out, "bias")]

    @staticmethod
    def _tensors(module: TorchModule, layers: Sequence[str], kind: str) -> list[str | None]:
        names = [tensor_of(module, layer, kind) for layer in layers]
        return names if any(names) else []

    def _in_out(self, weight: Value) -> Value:
        require_rank(weight, len(weight.shape) == 2, "rank 2")
        return weight if self.in_out or weight.in_out else weight.then(transpose())

    def _head_counts(self, module: TorchModule) -> tuple[int, int, int]:
        def in_model(projection: str) -> int | None:
            shape = module.scope.shape_at(module.target(f"{projection}.kernel"))
            return shape[1] if shape is not None and len(shape) == 3 else None

        found = in_model("query")
        if self.heads and found not in (None, self.heads):
            raise Mismatch(f"the model's layer has {found} heads. Drop heads=, or build the model with {self.heads}.")
        heads = self.heads or found
        if heads is None and module.scope.model is not None:
            raise Mismatch(
                f"it is bound for {module.scope.moves.follow(module.target()).path!r}, where the model has no "
                "attention layer to give the number of heads. Send it to one with to=, fx.rename or fx.stack."
            )
        if heads is None:
            raise Mismatch("no shape in the file gives the number of heads. Pass heads=, or the model as like=.")
        kv_heads = self.kv_heads or in_model("key") or heads
        return heads, kv_heads, kv_heads


def _projection_twins(target: str, child: str, qkv: Sequence[str], layer: TracedLayer, other: OtherTrace) -> list[Twin]:
    paths = [join(target, projection) for projection in PROJECTIONS[:3]]
    if child not in qkv:
        return [Twin(join(target, "out"), layer.features)]
    if len(qkv) == 3:
        return [Twin(paths[qkv.index(child)], layer.features)]
    widths = [math.prod(next(iter(other.output_shapes(path)), ())[-2:]) for path in paths]
    if sum(widths) == len(layer.features):
        return list(map(Twin, paths, np.split(layer.features, np.cumsum(widths)[:2])))
    # A layer that `record_only` left out has no width, but its calls must still be counted.
    return [Twin(path, layer.features) for path in paths] if len(layer.features) == 1 else []


def _by_projection(values: Sequence[Value | None], counts: Sequence[int]) -> Sequence[Value | None]:
    """Four values from four, or from a fused one and the output's."""
    if len(values) == 4:
        return values
    fused, out = values
    if fused is None:
        return [None, None, None, out]
    require_rank(fused, bool(fused.shape), "rank 1 or more")
    size = _head_size(fused.shape[-1], sum(counts))
    return [*cut(fused, [count * size for count in counts], -1), out]


def _lacks_only_its_bias(bias_names: Sequence[str | None], projection: int) -> bool:
    """Whether the file has no bias for this one of the four projections, though it has one for another."""
    if len(bias_names) == 2:
        fused, out = bias_names
        bias_names = [fused, fused, fused, out]
    return bias_names[projection] is None and any(bias_names)


def _kernel_claim(module: TorchModule, projection: str, kernel: Value, heads: int) -> Claim:
    axis_of_heads = 0 if projection == "out" else 1
    return Claim(module.target(f"{projection}.kernel"), _by_head(kernel, axis_of_heads, heads))


def _bias_claim(module: TorchModule, projection: str, bias: Value, heads: int) -> Claim:
    return Claim(module.target(f"{projection}.bias"), bias if projection == "out" else _by_head(bias, 0, heads))


def _by_head(value: Value, axis: int, heads: int) -> Value:
    require_rank(value, len(value.shape) > axis, "rank 1 or more")
    size = _head_size(value.shape[axis], heads)
    return value.then(reshape(*value.shape[:axis], heads, size, *value.shape[axis + 1 :]))


def _zero_bias(module: TorchModule, projection: str, kernel: Value) -> Value | None:
    """Flax's layer has a bias on every projection or on none, while Whisper's keys and Qwen's output go without."""
    if module.scope.model is not None and not module.scope.shape_at(module.target(f"{projection}.bias")):
        return None
    layer = module.scope.layer_at(module.target())
    cancels = projection == "key" and isinstance(layer, MultiHeadAttention) and layer.has_plain_keys
    return kernel.then(transpose(), AbsentBias(kernel.entries()[0].rpartition(".")[0], cancels))


def _head_size(features: int, heads: int) -> int:
    if features % heads:
        raise Mismatch(f"{features} features do not divide among {heads} heads. Check heads= and kv_heads=.")
    return features // heads


def attention(
    name: str,
    *,
    to: str | None = None,
    qkv: str | Sequence[str] = "in_proj",
    out: str = "out_proj",
    heads: int | None = None,
    kv_heads: int | None = None,
    stored: Stored = "out_in",
) -> Rule:
    """Multi-head attention, into the `query`, `key`, `value` and `out` of Flax's layer.

    If only some projections have a bias, as in Whisper, the others get zeros. Inference finds attention under the
    names `in_proj`, `q_proj`, `query` or `q`, with `out_proj`, `o_proj`, `out`, `o` or `proj`. A fused projection of
    any other name needs this rule, since it may interleave its heads.

    Args:
        name: A pattern for the PyTorch attention module.
        to: The path of the Flax module, if it differs.
        qkv: Within the module, the name of a fused projection (all queries, then all keys, then all values),
            or the names of the three. These may be nested, as BERT's `self.query` is. For a file that interleaves
            them by head, `split` it first.
        out: Within the module, the name of the output projection.
        heads: The number of query heads. By default it is read from `like`.
        kv_heads: The number of key and value heads. By default it is read from `like`, or else is `heads`.
        stored: `"in_out"` if the projections are GPT-2's `Conv1D`.

    Returns:
        A layer rule.

    Examples:
        >>> weights = {"attn.in_proj_weight": np.ones((24, 8)), "attn.out_proj.weight": np.ones((8, 8))}
        >>> attn = fx.import_torch_ckpt(weights, [fx.attention("attn", heads=2)])["params"]["attn"]
        >>> attn["query"]["kernel"].shape, attn["out"]["kernel"].shape
        ((8, 2, 4), (2, 4, 8))
    """
    names = (qkv,) if isinstance(qkv, str) else tuple(qkv)
    rule = LayerRule.of(name, to, AttentionConversion(names, out, heads, kv_heads, is_in_out(stored)))
    has_bad_count = any(count is not None and count < 1 for count in (heads, kv_heads))
    if isinstance(qkv, Set) or len(names) not in (1, 3) or has_bad_count:
        raise RuleError(f"{rule!r}: qkv= is one name or a list of three, and the numbers of heads are positive")
    return rule


@dataclass(frozen=True)
class MultiHeadAttention(Layer):
    classes = ("flax.linen.MultiHeadDotProductAttention", "flax.nnx.MultiHeadAttention")

    has_plain_keys: bool = False
    """Whether the keys surely go straight into the scores, and are neither rotated nor normalised."""

    @classmethod
    def of(cls, module: Any) -> Self:
        code = (type(module), module.attention_fn)
        is_flaxs_own = all(getattr(each, "__module__", "").startswith("flax.") for each in code)
        return cls(has_plain_keys=is_flaxs_own and not module.normalize_qk)

    def infer(self, module: TorchModule) -> list[Claim]:
        if (names := projection_names(module)) is None:
            return []
        return list(AttentionConversion(*names)(module))

    @classmethod
    def inferred_twins(cls, layer: TracedLayer, other: OtherTrace) -> list[Twin] | None:
        parent, _, child = layer.name.rpartition(".")
        qkv = next((names for names in QKV_NAMES if child in names), ())
        if other.module_class(layer.name) is None and (qkv or child in OUT_NAMES):
            return _projection_twins(parent, child, qkv, layer, other)
        return None
