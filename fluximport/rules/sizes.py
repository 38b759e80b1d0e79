"""Sizes that a rule needs, and that only the model's data flow shows. `engine/resolve.py` makes numbers of them."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from fluximport.errors import RuleError
from fluximport.rules.calls import Call
from fluximport.rules.values import Mismatch

SizeName = Literal["head", "channels"]


@dataclass(frozen=True, repr=False)
class ModelSize:
    """Stands for `times * size ** power` in a rule, until an import knows the size."""

    name: SizeName
    default: int | None = None
    shapes: tuple[tuple[str, tuple[int, ...]], ...] = ()
    """The names and shapes of the tensors of a checkpoint that the default is for."""
    times: float = 1
    power: float = 1

    @property
    def call(self) -> Call:
        arithmetic = {name: value for name, value in (("times", self.times), ("power", self.power)) if value != 1}
        return Call.of("size", self.name, default=self.default, shapes=dict(self.shapes) or None, **arithmetic)

    def __repr__(self) -> str:
        return repr(self.call)

    def __mul__(self, factor: float) -> "ModelSize":
        return replace(self, times=self.times * factor)

    __rmul__ = __mul__

    def __truediv__(self, divisor: float) -> "ModelSize":
        return replace(self, times=self.times / divisor)

    def __pow__(self, power: float) -> "ModelSize":
        return replace(self, times=self.times**power, power=self.power * power)

    def number(self, size: int) -> float:
        """The value for a model that has this size. It is an integer wherever it is a whole number."""
        value = float(self.times * size**self.power)
        if math.isclose(value, round(value)):
            return round(value)
        if self.power == 1:
            raise Mismatch(f"the size {self.name!r} is {size}, and {self.times:g} times that is no whole number.")
        return value


def size(
    name: SizeName,
    *,
    default: int | None = None,
    shapes: Mapping[str, Sequence[int]] | None = None,
    times: float = 1,
    power: float = 1,
) -> Any:
    """A size that no shape gives, which an import reads from the data flow of the blueprint in `like`.

    It can stand for a number in a layout, in the `sizes` of `split` and `concat`, in `scale` and in the `shape` of
    `expect`. The operators `*`, `/` and `**` work on it. If the model shows several sizes or none, that is an error.

    Args:
        name: `"head"` for the features of one attention head. `"channels"` for the channels of the feature map that
            the model flattens into the rule's leaf, or makes from its output.
        default: The size to use where `like` is no blueprint with example inputs, as in an export without `like`.
        shapes: The shapes of some tensors, by name. The default is used only for a checkpoint that has them. It
            cannot tell apart two models that have those shapes and divide them into heads differently, so pass `like`
            for such a model.
        times: A factor for the size, as `*` and `/` give it.
        power: A power that the size is raised to first, as `**` gives it.

    Returns:
        A value to put in a rule.

    Examples:
        >>> import jax
        >>> def attend(params, x):
        ...     heads = (x @ params["kernel"]).reshape(5, 2, 4)
        ...     return jax.nn.dot_product_attention(heads, heads, heads)
        >>> like = fx.blueprint({"kernel": np.zeros((1, 8), np.float32)}, np.ones((5, 1), np.float32), call=attend)
        >>> rule = fx.linear("q", to="", layout="(n two h) i -> i (n h two)", two=2, h=fx.size("head") / 2)
        >>> fx.import_torch_ckpt({"q.weight": np.arange(8.0)[:, None]}, [rule], like=like)["kernel"].tolist()
        [[0.0, 2.0, 1.0, 3.0, 4.0, 6.0, 5.0, 7.0]]
    """
    if name not in ("head", "channels"):
        raise RuleError(f"a size is 'head' or 'channels', not {name!r}")
    if default is not None and (type(default) is not int or default < 1):
        raise RuleError(f"the default of a size is a positive integer, not {default!r}")
    listed = tuple((tensor, tuple(shape)) for tensor, shape in (shapes or {}).items())
    return ModelSize(name, default, listed, times, power)
