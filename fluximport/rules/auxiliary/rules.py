"""The rules `quantized` and `lora`."""

import math
import numbers
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from fluximport.errors import RuleError
from fluximport.patterns import Pattern
from fluximport.rules.calls import Call
from fluximport.rules.model import Path
from fluximport.rules.rule import Rule

_SCALE_LEAF = "{leaf}_scale"


class AuxiliaryRule(Rule):
    """A rule that names further leaves beside those that some weights fill."""

    def _check_leaf(self, option: str, leaf: str) -> None:
        if not isinstance(leaf, str) or not leaf or {"{", "}"} & set(_filled(leaf, "", "")):
            raise RuleError(f"{self!r}: {option}= is the name of a leaf, which may use {{leaf}} and {{module}}")


@dataclass(frozen=True, repr=False)
class QuantizedRule(AuxiliaryRule):
    """The rule `quantized`."""

    scale: str

    def __post_init__(self) -> None:
        self._check_leaf("scale", self.scale)

    @property
    def call(self) -> Call:
        return Call.of("quantized", self.pattern.text, scale=None if self.scale == _SCALE_LEAF else self.scale)

    def place(self, codes: Path) -> Path:
        """The path of the scales' leaf, from that of the codes'."""
        return _beside(codes, self.scale)


@dataclass(frozen=True, repr=False)
class LoraRule(AuxiliaryRule):
    """The rule `lora`."""

    a: str
    b: str
    scale: float | None

    def __post_init__(self) -> None:
        self._check_leaf("a", self.a)
        self._check_leaf("b", self.b)

    @property
    def call(self) -> Call:
        a = None if self.a == "lora_a" else self.a
        b = None if self.b == "lora_b" else self.b
        return Call.of("lora", self.pattern.text, a=a, b=b, scale=self.scale)

    def places(self, weight: Path) -> list[Path]:
        """The paths of the two factors' leaves, from that of the weight's."""
        return [_beside(weight, self.a), _beside(weight, self.b)]


def _beside(weight: Path, name: str) -> Path:
    """The path that `name` leads to from the layer of a weight's leaf, where `..` leaves the layer."""
    path = list(weight[:-1])
    module = path[-1] if path else ""
    for part in _filled(name, weight[-1], module).split("/"):
        if part == "..":
            del path[-1:]
        else:
            path += part.split(".")
    return tuple(path)


def _filled(text: str, leaf: str, module: str) -> str:
    return text.replace("{leaf}", leaf).replace("{module}", module)


Kind = TypeVar("Kind", bound=AuxiliaryRule)


def rule_for(rules: Iterable[Kind], names: Sequence[str]) -> Kind | None:
    """The first rule that names one of these tensors of the checkpoint, or a module above one."""
    return next((rule for rule in rules if any(rule.pattern.match_start(name) is not None for name in names)), None)


def quantized(name: str, *, scale: str = _SCALE_LEAF) -> Rule:
    """Keep FP8 and symmetric integer weights as two leaves: the codes, and their scales.

    The other rules see the codes as the weight, under its usual name. Whatever they do to it, such as a transpose, a
    split or a stack, is done to the scales too. The weight is the codes times the scales.

    FP8 codes stay as they are stored. Integers are unpacked to signed `int8`, or to the dtype of their leaf in `like`.
    The integer schemes are compressed-tensors' symmetric ones, GPTQ without `desc_act`, and bitsandbytes' int8. Any
    other quantized weight that the pattern covers is an error. With `dequantize=` too, the rest become dense.

    Args:
        name: A pattern for PyTorch modules or tensors. It covers the quantized weights at or below them.
        scale: The name of the scales' leaf, beside the codes'. `{leaf}` is the name of that.

    Returns:
        A rule that adds leaves.

    Examples:
        >>> import jax.numpy as jnp
        >>> stored = {"fc.weight": np.ones((8, 4), jnp.float8_e4m3fn), "fc.weight_scale_inv": np.ones((2, 1), "f4")}
        >>> config = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [4, 4]}}
        >>> fx.export_torch_ckpt(stored, "fp8_model", [fx.param("**")], template=stored, config=config)
        >>> fc = fx.import_torch_ckpt("fp8_model", [fx.quantized("fc"), fx.linear("fc")])["params"]["fc"]
        >>> fc["kernel"].dtype.name, fc["kernel"].shape, fc["kernel_scale"].shape
        ('float8_e4m3fn', (4, 8), (1, 2))
    """
    return QuantizedRule(Pattern(name), scale)


def lora(name: str, *, a: str = "lora_a", b: str = "lora_b", scale: float | None = None) -> Rule:
    """Name the leaves of a layer's LoRA factors, for a layer that adds `scale * x @ a @ b` to its output.

    An import with `adapter=` then fills those leaves, and does not merge the adapter into the base. The adapter's
    scale, divided by the layer's, is folded into `b`. An export finds the factors by the same rule.

    `nnx.LoRA` and `nnx.LoRALinear` need no rule, nor does a layer whose blueprint shows its factors and its scale.

    Args:
        name: A pattern for PyTorch modules. It covers the adapted weights at or below them.
        a: The name of the `[in, rank]` leaf, beside the weight's. `..` leaves the layer, whose name is `{module}`.
        b: The name of the `[rank, out]` leaf.
        scale: The layer's own `alpha / rank`. By default it is read from a blueprint, and a model without one is
            refused. For a bare tree of arrays the default is 1, unless its factors have qwix's names.

    Returns:
        A rule that adds leaves.

    Examples:
        >>> base = {"fc.weight": np.zeros((2, 3), np.float32)}
        >>> rules = [fx.lora("fc", a="down", b="up"), fx.linear("fc")]
        >>> tuned = {"fc": {"kernel": base["fc.weight"].T, "down": np.ones((3, 1), "f4"), "up": np.ones((1, 2), "f4")}}
        >>> fx.export_adapter(tuned, "adapter", rules, template=base)
        >>> fc = fx.import_torch_ckpt(base, rules, adapter="adapter")["params"]["fc"]
        >>> fc["down"].shape, fc["up"].shape
        ((3, 1), (1, 2))
    """
    if scale is not None and not (isinstance(scale, numbers.Real) and math.isfinite(scale) and scale):
        call = Call.of("lora", name, scale=scale)
        raise RuleError(f"{call}: scale= is the layer's alpha / rank, a finite number other than 0")
    return LoraRule(Pattern(name), a, b, None if scale is None else float(scale))
