"""The functions of a weight that a trace can name, each as it is computed and as a rule writes it."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from fluximport.parity.recording import Array


class Formula(NamedTuple):
    """A function of an array. `text` is the same function in Python, with `{}` for the array."""

    text: str
    compute: Callable[[Array], Array]


class Function(NamedTuple):
    forward: Formula
    inverse: Formula


_EXP, _LOG = Formula("np.exp({})", np.exp), Formula("np.log({})", np.log)
_NEGATIVE, _RECIPROCAL = Formula("-{}", np.negative), Formula("1 / {}", lambda w: 1 / w)

FUNCTIONS = {
    "exp": Function(_EXP, _LOG),
    "log": Function(_LOG, _EXP),
    "neg": Function(_NEGATIVE, _NEGATIVE),
    "reciprocal": Function(_RECIPROCAL, _RECIPROCAL),
    "sqrt": Function(Formula("np.sqrt({})", np.sqrt), Formula("np.square({})", np.square)),
    "tanh": Function(Formula("np.tanh({})", np.tanh), Formula("np.arctanh({})", np.arctanh)),
    "sigmoid": Function(
        Formula("1 / (1 + np.exp(-{}))", lambda w: 1 / (1 + np.exp(-w))),
        Formula("-np.log(1 / {} - 1)", lambda w: -np.log(1 / w - 1)),
    ),
    "softplus": Function(
        Formula("np.logaddexp(0, {})", lambda w: np.logaddexp(0, w)),
        Formula("np.log(np.expm1({}))", lambda w: np.log(np.expm1(w))),
    ),
}
