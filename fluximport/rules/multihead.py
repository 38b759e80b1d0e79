"""The rule for multi-head attention."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from fluximport.errors import RuleError
from fluximport.rules.claims import Claim, LayerRule, Module, require_rank
from fluximport.rules.fusing import cut
from fluximport.rules.rule import Rule, Stored, call_text, is_in_out, shown_stored
from fluximport.rules.steps import reshape, transpose
from fluximport.rules.values import Misfit, Value

_PROJECTIONS = ("query", "key", "value")
# What torch.nn.MultiheadAttention stores when keys and values have a width of their own.
_UNPACKED = ("q_proj", "k_proj", "v_proj")


def tensor_of(module: Module, layer: str, kind: str) -> str | None:
    return next((name for name in (f"{layer}.{kind}", f"{layer}_{kind}") if module.peek(name) is not None), None)


@dataclass(frozen=True)
class AttentionConversion:
    qkv: Sequence[str]
    out: str
    heads: int | None = None
    kv_heads: int | None = None
    in_out: bool = False

    def __call__(self, module: Module) -> Iterator[Claim]:
        weights = self._tensors(module, self.qkv, "weight")
        if not weights and self.qkv == ("in_proj",):
            weights = self._tensors(module, _UNPACKED, "weight")
        if not any(weights):
            return
        biases = self._tensors(module, self.qkv, "bias") or self._tensors(module, ["in_proj"], "bias")
        outputs = [tensor_of(module, self.out, kind) for kind in ("weight", "bias")]
        taken = [[module.take(name) if name else None for name in names] for names in (weights, biases, outputs)]
        if not module.took:
            return
        counts = self._head_counts(module)
        matrices = [None if weight is None else self._in_out(weight) for weight in taken[0]]
        for leaf, values in (("kernel", matrices), ("bias", taken[1])):
            for projection, count, value in zip(_PROJECTIONS, counts, self._three(values, counts), strict=False):
                if value is not None:
                    split_heads = reshape(*value.shape[:-1], count, _head_size(value.shape[-1], count))
                    yield Claim(module.target(f"{projection}.{leaf}"), value.then(split_heads))
        weight, bias = taken[2]
        if weight is not None:
            kernel = self._in_out(weight)
            split_heads = reshape(counts[0], _head_size(kernel.shape[0], counts[0]), kernel.shape[1])
            yield Claim(module.target("out.kernel"), kernel.then(split_heads))
        if bias is not None:
            yield Claim(module.target("out.bias"), bias)

    @staticmethod
    def _tensors(module: Module, layers: Sequence[str], kind: str) -> list[str | None]:
        names = [tensor_of(module, layer, kind) for layer in layers]
        return names if any(names) else []

    def _in_out(self, weight: Value) -> Value:
        require_rank(weight, len(weight.shape) == 2, "rank 2")
        return weight if self.in_out or weight.in_out else weight.then(transpose())

    @staticmethod
    def _three(values: Sequence[Value | None], counts: Sequence[int]) -> Sequence[Value | None]:
        if len(values) != 1 or values[0] is None:
            return values
        require_rank(values[0], bool(values[0].shape), "rank 1 or more")
        size = _head_size(values[0].shape[-1], sum(counts))
        return list(cut(values[0], [count * size for count in counts], -1))

    def _head_counts(self, module: Module) -> tuple[int, int, int]:
        def in_model(projection: str) -> int | None:
            shape = module.scope.shape_at(module.target(f"{projection}.kernel"))
            return shape[1] if shape is not None and len(shape) == 3 else None

        heads = self.heads or in_model("query")
        if heads is None:
            raise Misfit("no shape in the file gives the number of heads, nor does the model. Pass heads=.")
        kv_heads = self.kv_heads or in_model("key") or heads
        return heads, kv_heads, kv_heads


def _head_size(features: int, heads: int) -> int:
    if features % heads:
        raise Misfit(f"{features} features do not divide among {heads} heads. Check heads= and kv_heads=.")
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

    Args:
        name: A pattern for the PyTorch attention module.
        to: The path of the Flax module, if it differs.
        qkv: Within the module, the name of a fused projection (all queries, then all keys, then all values),
            or the names of the three. For a file that interleaves them by head, `split` it first.
        out: Within the module, the name of the output projection.
        heads: The number of query heads. By default it is read from `like`.
        kv_heads: The number of key and value heads. By default it is read from `like`, or else is `heads`.
        stored: `"in_out"` if the projections are GPT-2's `Conv1D`.

    >>> rule = fx.attention("**.self_attn", qkv=("q_proj", "k_proj", "v_proj"), out="o_proj", heads=9, kv_heads=3)
    """
    call = call_text(
        "attention",
        name,
        to=to,
        qkv=qkv,
        out=out,
        heads=heads,
        kv_heads=kv_heads,
        stored=shown_stored(stored),
    )
    names = (qkv,) if isinstance(qkv, str) else tuple(qkv)
    if len(names) not in (1, 3) or any(count is not None and count < 1 for count in (heads, kv_heads)):
        raise RuleError(f"{call}: qkv= is one name or three, and the numbers of heads are positive")
    convert = AttentionConversion(names, out, heads, kv_heads, is_in_out(stored))
    return LayerRule(call, name, to, convert, mixes_layouts=is_in_out(stored))
