"""Running one JAX primitive on NumPy arrays.

A search runs each primitive thousands of times on small arrays. NumPy does that without compiling, and without a
copy of each candidate weight. Narrow floats are computed as float32, so that only PyTorch's side has their rounding.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import JaxprEqn

from fluximport.discovery.views import COPIES
from fluximport.parity.recording import Array
from fluximport.tensors import is_floating


@functools.cache
def working_dtype(dtype: Any) -> Any:
    is_narrow = isinstance(dtype, np.dtype) and is_floating(dtype) and dtype.itemsize < 4
    return np.dtype(np.float32) if is_narrow else dtype


def as_working(value: Any) -> Any:
    """A NumPy array, unless it is of a type that only JAX has, such as a random key."""
    if not isinstance(getattr(value, "dtype", np.dtype(float)), np.dtype):
        return value
    array = np.asarray(value)
    return array.astype(working_dtype(array.dtype), copy=False)


def _dot_general(a: Array, b: Array, *, dimension_numbers: Any, **_: Any) -> Array:
    (a_summed, b_summed), (a_batch, b_batch) = dimension_numbers
    a_free = [axis for axis in range(a.ndim) if axis not in (*a_summed, *a_batch)]
    b_free = [axis for axis in range(b.ndim) if axis not in (*b_summed, *b_batch)]
    batch, inner = [a.shape[axis] for axis in a_batch], math.prod(a.shape[axis] for axis in a_summed)
    lead = [math.prod(batch)] if batch else []
    left = a.transpose([*a_batch, *a_free, *a_summed]).reshape(*lead, -1, inner)
    right = b.transpose([*b_batch, *b_summed, *b_free]).reshape(*lead, inner, -1)
    shape = [*batch, *(a.shape[axis] for axis in a_free), *(b.shape[axis] for axis in b_free)]
    return np.asarray(left @ right).reshape(shape)


def _broadcast(x: Array, *, shape: Sequence[int], broadcast_dimensions: Sequence[int], **_: Any) -> Array:
    sizes = dict(zip(broadcast_dimensions, x.shape, strict=True))
    x = x.reshape([sizes.get(axis, 1) for axis in range(len(shape))])
    return x if x.shape == tuple(shape) else np.broadcast_to(x, shape)


def _slice(x: Array, *, start_indices: Any, limit_indices: Any, strides: Any) -> Any:
    return x[tuple(map(slice, start_indices, limit_indices, strides or [1] * x.ndim))]


def _reshape(x: Array, *, new_sizes: Any, dimensions: Any, **_: Any) -> Array:
    return (x if dimensions is None else x.transpose(dimensions)).reshape(new_sizes)


def _plain(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *arrays, **_: function(*arrays)


_ELEMENTWISE: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "add_any": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "neg": np.negative,
    "abs": np.abs,
    "max": np.maximum,
    "min": np.minimum,
    "exp": np.exp,
    "log": np.log,
    "sin": np.sin,
    "cos": np.cos,
    "tanh": np.tanh,
    "sqrt": np.sqrt,
    "square": np.square,
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "logistic": lambda x: 1 / (1 + np.exp(-x)),
    "div": lambda x, y: x / y if x.dtype.kind in "fc" else np.sign(x) * np.sign(y) * (abs(x) // abs(y)),
    "select_n": lambda which, *cases: np.where(which, *cases[::-1]) if len(cases) == 2 else np.choose(which, cases),
    **dict.fromkeys(COPIES, lambda x: x),
}
_IN_NUMPY: dict[str, Callable[..., Any]] = {
    **{name: _plain(function) for name, function in _ELEMENTWISE.items()},
    "dot_general": _dot_general,
    "broadcast_in_dim": _broadcast,
    "slice": _slice,
    "reshape": _reshape,
    "transpose": lambda x, *, permutation: x.transpose(permutation),
    "squeeze": lambda x, *, dimensions: x.squeeze(tuple(dimensions)),
    "rev": lambda x, *, dimensions: np.flip(x, dimensions),
    "concatenate": lambda *arrays, dimension: np.concatenate(arrays, dimension),
    "split": lambda x, *, sizes, axis: np.split(x, np.cumsum(sizes)[:-1], axis),
    "integer_pow": lambda x, *, y: functools.reduce(np.multiply, [x] * y) if 0 < y < 5 else x**y,
    "reduce_sum": lambda x, *, axes, **_: x.sum(tuple(axes)),
    "reduce_max": lambda x, *, axes, **_: x.max(tuple(axes)),
}


def runner(equation: JaxprEqn) -> Callable[..., list[Any]]:
    """A function from the equation's operands to its results."""
    primitive, params = equation.primitive, equation.params
    before: list[Any] = [getattr(var.aval, "dtype", None) for var in equation.invars]
    after = [working_dtype(getattr(var.aval, "dtype", None)) for var in equation.outvars]
    function = _IN_NUMPY.get(primitive.name)
    is_plain = all(isinstance(dtype, np.dtype) for dtype in (*before, *after))

    def in_numpy(*operands: Any) -> list[Any]:
        assert function is not None
        results = function(*operands, **params)
        if isinstance(results, list):
            return results
        return [np.asarray(results, after[0])]

    def in_jax(*operands: Any) -> list[Any]:
        typed = [x.astype(t, copy=False) if isinstance(x, np.ndarray) else x for x, t in zip(operands, before)]  # noqa: B905
        with jax.default_matmul_precision("highest"):
            results = primitive.bind(*typed, **params)
        return [as_working(result) for result in (results if primitive.multiple_results else [results])]

    return in_numpy if function and is_plain and (primitive.name not in COPIES or len(before) == 1) else in_jax
