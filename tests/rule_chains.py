"""Random checkpoints and rule lists, with the result worked out separately in NumPy."""

import ml_dtypes
import numpy as np

import fluximport as fx
from tests.tensors.test_views import random_shape


def random_step(rng, array, lossless):
    axis = int(rng.integers(array.ndim))
    size = array.shape[axis]
    match rng.integers(5 if lossless else 7):
        case 0:
            axes = rng.permutation(array.ndim).tolist()
            return fx.transpose(axes), lambda x: x.transpose(axes)
        case 1:
            shape = random_shape(rng, array.size)
            return fx.reshape(shape), lambda x: x.reshape(shape)
        case 2:
            return fx.flip(axis), lambda x: np.flip(x, axis)
        case 3:
            order = np.roll(np.arange(size), int(rng.integers(size)))
            return fx.take(order, axis), lambda x: x.take(order, axis)
        case 4 if array.shape[0] % 2 == 0:
            step = fx.rearrange("(a b) ... -> (b a) ...", a=2)
            return step, lambda x: x.reshape(2, -1, *x.shape[1:]).swapaxes(0, 1).reshape(x.shape)
        case 5:
            return fx.take(slice(size // 2, size), axis), lambda x: x.take(range(size // 2, size), axis)
        case 6:
            widths = [(0, size * (a == axis)) for a in range(array.ndim)]
            return fx.pad(2 * size, axis), lambda x: np.pad(x, widths)
    return fx.apply(np.negative, np.negative), np.negative


def random_case(rng, *, lossless):
    """Weights, rules, and the expected leaves by path."""
    dtype = [np.float32, ml_dtypes.bfloat16, np.float16][rng.integers(3)]
    count, groups, stored = int(rng.choice([1, 2, 4])), int(rng.choice([1, 2])), ["out_in", "in_out"][rng.integers(2)]
    parts = {name: rng.standard_normal((count, rows, 8)).astype(dtype) for name, rows in (("q", 16), ("k", 8))}
    fused = np.concatenate([part.reshape(count, groups, -1, 8) for part in parts.values()], 2).reshape(count, 24, 8)
    if stored == "in_out":
        parts, fused = {name: part.swapaxes(1, 2) for name, part in parts.items()}, fused.swapaxes(1, 2)
    names = ["l.{i}.q", "l.{i}.k"]
    before, after, rules = [
        (parts, parts, []),
        ({"f": fused}, parts, [fx.split("l.{i}.f", names, sizes=[16, 8], groups=groups, stored=stored)]),
        (parts, {"f": fused}, [fx.concat(names, "l.{i}.f", groups=groups, stored=stored)]),
    ][rng.integers(3)]
    weights = {f"l.{i}.{name}.weight": np.ascontiguousarray(a[i]) for name, a in before.items() for i in range(count)}
    axis = [None, 0, -1][rng.integers(3)]
    expected = {}
    for name, layers in after.items():
        steps = []
        for _ in range(rng.integers(5)):
            step, function = random_step(rng, layers[0], lossless)
            steps.append(step)
            layers = [function(layer) for layer in layers]
        rules.append(fx.layer(f"l.{{i}}.{name}", {"weight": ("w", steps)}))
        if axis is None:
            expected |= {f"params/l_{i}/{name}/w": layer for i, layer in enumerate(layers)}
        else:
            expected[f"params/l/{name}/w"] = np.stack(layers, axis)
    return weights, rules + ([] if axis is None else [fx.stack("l.{i}", "l", axis=axis)]), expected
