"""Running one JAX primitive on NumPy arrays.

A search runs each primitive thousands of times on small arrays. NumPy does that without compiling, and without a
copy of each candidate weight. Any other primitive runs in JAX, on one device and at full precision.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import JaxprEqn

from fluximport.dataflow.graph import Node
from fluximport.dataflow.primitives import COPIES
from fluximport.dataflow.views import Array
from fluximport.errors import RuleError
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


def _pad(x: Array, filler: Array, *, padding_config: Sequence[tuple[int, int, int]]) -> Array:
    """Each axis has a padding before, after and between its entries. The first two crop it if they are negative."""
    shape, places, kept = [], [], []
    for size, (before, after, between) in zip(x.shape, padding_config, strict=True):
        start = max(before, 0)
        stop = start + size + max(size - 1, 0) * between
        shape.append(stop + max(after, 0))
        places.append(slice(start, stop, between + 1))
        kept.append(slice(start - before, stop + after))
    padded = np.full(shape, filler, x.dtype)
    padded[tuple(places)] = x
    return padded[tuple(kept)]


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
    "pad": _pad,
    "reshape": _reshape,
    "transpose": lambda x, *, permutation: x.transpose(permutation),
    "squeeze": lambda x, *, dimensions: x.squeeze(tuple(dimensions)),
    "rev": lambda x, *, dimensions: np.flip(x, dimensions),
    "concatenate": lambda *arrays, dimension: np.concatenate(arrays, dimension),
    "split": lambda x, *, sizes, axis: np.split(x, np.cumsum(sizes)[:-1], axis),
    "integer_pow": lambda x, *, y: functools.reduce(np.multiply, [x] * y) if 0 < y < 5 else x**y,
    # A loop may run over random keys, which only JAX can hold.
    "entry": lambda x, *, index, scan: [x[index, ...]],
    "pile": lambda *arrays: [(np if isinstance(arrays[0], np.ndarray) else jax.numpy).stack(arrays)],
    "reduce_sum": lambda x, *, axes, **_: x.sum(tuple(axes)),
    "reduce_max": lambda x, *, axes, **_: x.max(tuple(axes)),
}


def runner(node: Node) -> Callable[..., list[Any]]:
    """A function from a node's operands to its results."""
    function, params = _IN_NUMPY.get(node.primitive), node.params
    dtype = None
    if (equation := node.equation) is not None:
        dtypes = [getattr(variable.aval, "dtype", None) for variable in (*equation.invars, *equation.outvars)]
        if function is None or not all(isinstance(each, np.dtype) for each in dtypes):
            return _jax_runner(equation)
        dtype = working_dtype(dtypes[-1])
    assert function is not None

    def run(*operands: Any) -> list[Any]:
        results = function(*operands, **params)
        return results if isinstance(results, list) else [np.asarray(results, dtype)]

    return run


def _jax_runner(equation: JaxprEqn) -> Callable[..., list[Any]]:
    primitive, params = equation.primitive, dict(equation.params)
    dtypes: list[Any] = [getattr(variable.aval, "dtype", None) for variable in equation.invars]
    if primitive.name in COPIES:
        return lambda *operands: list(operands)
    # The operands are whole arrays on the host, whatever mesh the model was traced under.
    for name in params.keys() & {"sharding", "out_sharding"}:
        params[name] = None
    if "precision" in params:
        params["precision"] = (jax.lax.Precision.HIGHEST, jax.lax.Precision.HIGHEST)

    def run(*operands: Any) -> list[Any]:
        typed = [
            operand.astype(dtype, copy=False) if isinstance(operand, np.ndarray) else operand
            for operand, dtype in zip(operands, dtypes, strict=True)
        ]
        try:
            results = primitive.bind(*typed, **params)
        except Exception as error:  # A kernel or a collective may raise anything away from its own devices.
            raise RuleError(
                f"the model's operation {primitive.name} cannot run by itself on one device ({error}). "
                "For discovery, build the model with plain JAX operations in its place."
            ) from error
        return [as_working(result) for result in (results if primitive.multiple_results else [results])]

    return run
