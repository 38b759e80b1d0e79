"""A PyTorch model and a JAX model of the same function, which share no names."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import equinox as eqx
import jax
import numpy as np
import torch
from flax import linen

import fluximport as fx
from tests.support import randomized


class Size(NamedTuple):
    layers: int
    width: int
    heads: int
    kv_heads: int
    head: int
    hidden: int
    vocab: int
    experts: int


TOY = Size(layers=2, width=32, heads=4, kv_heads=2, head=8, hidden=48, vocab=50, experts=4)
# Other heads of another size, for rules that can read both from the model.
LARGE = Size(layers=3, width=72, heads=6, kv_heads=3, head=12, hidden=40, vocab=61, experts=5)


def tokens(batch=2, length=9):
    return np.random.default_rng(0).integers(2, 50, (batch, length))


def channels_last(x):
    return np.moveaxis(x, 1, -1)


def first(output):
    if isinstance(output, dict):
        return next(iter(output.values()))
    return output[0] if isinstance(output, tuple | list) else output


def shapes_of(**leaves):
    return {k: jax.ShapeDtypeStruct(v, np.float32) if isinstance(v, tuple) else v for k, v in leaves.items()}


def compact(function):
    """A linen model with automatic names."""

    class Model(linen.Module):
        @linen.compact
        def __call__(self, *inputs):
            return function(self, *inputs)

    return Model()


@dataclass
class Pair:
    module: torch.nn.Module
    inputs: tuple
    model: Any
    arguments: tuple | None = None
    call: Callable | None = None
    as_jax: Callable = np.asarray
    """Rearranges PyTorch's first output as the JAX model returns it."""
    keywords: dict = field(default_factory=dict)

    def __post_init__(self):
        randomized(self.module)
        self.inputs = tuple(map(torch.as_tensor, self.inputs))
        self.keywords = {name: torch.as_tensor(value) for name, value in self.keywords.items()}
        if self.arguments is None:
            self.arguments = tuple(x.numpy() for x in (*self.inputs, *self.keywords.values()))
        self.like = fx.blueprint(self.model, *self.arguments, **({"call": self.call} if self.call else {}))

    def trace(self):
        return fx.record_torch(self.module, *self.inputs, **self.keywords)

    def discover(self, source=None):
        return fx.discover_rules(source or self.module.state_dict(), self.trace(), like=self.like)

    def check(self, rules, source=None, **options):
        """Import with the rules, and compare the two models' outputs."""
        params = fx.import_torch_ckpt(source or self.module.state_dict(), rules, like=self.like, **options)
        call = self.model.apply if isinstance(self.model, linen.Module) else self.call or type(params).__call__
        output = eqx.filter_jit(call)(params, *self.arguments)
        with torch.no_grad():
            expected = self.as_jax(first(self.module(*self.inputs, **self.keywords)).float().numpy())
        actual = np.asarray(first(output))[..., : expected.shape[-1]]
        np.testing.assert_allclose(actual, expected, atol=2e-4 * np.abs(expected).max())
        return params
