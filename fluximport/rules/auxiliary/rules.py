"""The rules `quantized` and `lora`."""

import math
import numbers
from collections.abc import Iterable, Sequence
from typing import TypeVar

from fluximport.errors import RuleError
from fluximport.patterns import Pattern
from fluximport.rules.calls import Call
from fluximport.rules.model import Path
from fluximport.rules.rule import Rule


class AuxiliaryRule(Rule):
    """Names further leaves beside those that some weights fill."""

    def __init__(
        self, function: str, name: str, leaves: dict[str, str], defaults: Sequence[str], **options: object
    ) -> None:
        shown = {option: leaf for (option, leaf), usual in zip(leaves.items(), defaults, strict=True) if leaf != usual}
        super().__init__(Call.of(function, name, **shown, **options), name)
        self.pattern, self.leaves = Pattern(name), tuple(leaves.values())
        for option, leaf in leaves.items():
            if not isinstance(leaf, str) or not leaf or {"{", "}"} & set(_filled(leaf, "", "")):
                raise RuleError(f"{self!r}: {option}= is the name of a leaf, which may use {{leaf}} and {{module}}")

    def places(self, weight: Path) -> list[Path]:
        """The paths of the further leaves, from that of the weight's leaf."""
        places = []
        for leaf in self.leaves:
            path = list(weight[:-1])
            for step in _filled(leaf, weight[-1], "".join(weight[-2:-1])).split("/"):
                path = path[:-1] if step == ".." else [*path, *step.split(".")]
            places.append(tuple(path))
        return places


def _filled(text: str, leaf: str, module: str) -> str:
    return text.replace("{leaf}", leaf).replace("{module}", module)


class QuantizedRule(AuxiliaryRule):
    pass


class LoraRule(AuxiliaryRule):
    def __init__(self, name: str, a: str, b: str, scale: float | None) -> None:
        super().__init__("lora", name, {"a": a, "b": b}, ["lora_a", "lora_b"], scale=scale)
        if scale is not None and not (isinstance(scale, numbers.Real) and math.isfinite(scale) and scale):
            raise RuleError(f"{self!r}: scale= is the layer's alpha / rank, a finite number other than 0")
        self.scale = None if scale is None else float(scale)


Kind = TypeVar("Kind", bound=AuxiliaryRule)


def rule_for(rules: Iterable[Kind], names: Sequence[str]) -> Kind | None:
    """The first rule that names one of these tensors of the checkpoint, or a module above one."""
    return next((rule for rule in rules if any(rule.pattern.match_start(name) is not None for name in names)), None)


def quantized(name: str, *, scale: str = "{leaf}_scale") -> Rule:
    """Keep FP8 and symmetric integer weights as two leaves: the codes, and their scales.

    The other rules see the codes as the weight, under its usual name. Whatever they do to it, such as a transpose, a
    split or a stack, is done to the scales too.

    Args:
        name: A pattern for PyTorch modules or tensors. It covers the quantized weights at or below them.
        scale: The name of the scales' leaf, beside the codes'. `{leaf}` is the name of that.

    >>> fx.quantized("**.mlp", scale="scale")
    quantized('**.mlp', scale='scale')
    """
    return QuantizedRule("quantized", name, {"scale": scale}, ["{leaf}_scale"])


def lora(name: str, *, a: str = "lora_a", b: str = "lora_b", scale: float | None = None) -> Rule:
    """Keep the factors of `adapter=` apart from the base, for a layer that adds `scale * x @ a @ b`.

    `nnx.LoRA` and `nnx.LoRALinear` need no rule, nor does a layer whose blueprint shows its factors and its scale.
    The adapter's scale, divided by the layer's, is folded into `b`.

    Args:
        name: A pattern for PyTorch modules. It covers the adapted weights at or below them.
        a: The name of the `[in, rank]` leaf, beside the weight's. `..` leaves the layer, whose name is `{module}`.
        b: The name of the `[rank, out]` leaf.
        scale: The layer's own `alpha / rank`. By default it is read from a blueprint, and a model without one is
            refused. For a bare tree of arrays the default is 1, unless its factors have qwix's names.

    >>> fx.lora("**.q_proj", a="down/kernel", b="up/kernel")
    lora('**.q_proj', a='down/kernel', b='up/kernel')
    """
    return LoraRule(name, a, b, scale)
