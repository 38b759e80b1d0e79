"""Telling from the values which activation function each side applied."""

import itertools
import math
from collections.abc import Callable, Sequence

import numpy as np

from fluximport.parity.closeness import default_rtol, error_between
from fluximport.parity.recording import Array
from fluximport.tensors import is_floating, widened

_SAMPLE = 4096


def _sigmoid(x: Array) -> Array:
    return np.asarray(0.5 + 0.5 * np.tanh(x / 2))


# Each function, under the JAX expression that computes it.
_FUNCTIONS: dict[str, Callable[[Array], Array]] = {
    "gelu(x, approximate=False)": lambda x: x / 2 * (1 + np.vectorize(math.erf)(x / math.sqrt(2))),
    "gelu(x, approximate=True)": lambda x: x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))),
    "x * sigmoid(1.702 * x)": lambda x: x * _sigmoid(1.702 * x),
    "silu(x)": lambda x: x * _sigmoid(x),
    "relu(x)": lambda x: np.maximum(x, 0),
    "leaky_relu(x, 0.01)": lambda x: np.maximum(x, 0.01 * x),
    "leaky_relu(x, 0.2)": lambda x: np.maximum(x, 0.2 * x),
    "elu(x)": lambda x: np.where(x > 0, x, np.expm1(np.minimum(x, 0))),
    "sigmoid(x)": _sigmoid,
    "tanh(x)": np.tanh,
    "x": lambda x: x,
}


def function_between(earlier: Sequence[Array], result: Array) -> str | None:
    """The one function that turns an earlier array, perhaps gated by another, into `result`."""
    if not result.size or not is_floating(result.dtype):
        return None
    places = np.random.default_rng(0).integers(result.size, size=_SAMPLE)
    samples = [widened(x.flat[places]) for x in earlier if x.size == result.size and is_floating(x.dtype)]
    wanted = widened(result.flat[places])
    errors = dict.fromkeys(_FUNCTIONS, math.inf)
    with np.errstate(all="ignore"):
        for (number, x), (name, function) in itertools.product(enumerate(samples), _FUNCTIONS.items()):
            y = function(x)
            for candidate in (y, *(y * gate for other, gate in enumerate(samples) if other != number)):
                errors[name] = min(errors[name], error_between(wanted, candidate).rank)
    best, second = sorted(errors, key=errors.__getitem__)[:2]
    return best if errors[best] <= default_rtol(result.dtype) / 5 and 4 * errors[best] < errors[second] else None


def explain(ours: str, theirs: str, port: str = "Flax") -> str:
    """A hint on two different activations. `ours` is PyTorch's function, and `theirs` that of the `port`."""
    if ours.startswith("gelu") and theirs.startswith("gelu"):
        forms = ("exact", "tanh") if "False" in ours else ("tanh", "exact")
        default = f", which is {port}'s default" if "True" in theirs else ""
        return f"PyTorch applies the {forms[0]} GELU here, and {port} the {forms[1]} form{default}. Use {ours}."
    if ours == "x":
        return f"{port} applies {theirs} here, and PyTorch no activation function. Remove it."
    applied = "no activation function" if theirs == "x" else theirs
    return f"PyTorch applies {ours} here, and {port} {applied}. Use {ours}."
