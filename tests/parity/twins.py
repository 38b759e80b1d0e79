"""Small models in PyTorch and in Flax. Each Flax one can be built with a fault."""

import jax
import numpy as np
import torch
from flax import linen, nnx
from torch import nn

import fluximport as fx
from tests.support import normal, randomized

WIDTH = 8
# Channels, height and width are all 8 after the stem, so shapes cannot tell the layouts apart.
IMAGES = normal(2, 16, 16, 3)
SEQUENCES = normal(2, 5, WIDTH)


def channels_first(x):
    return torch.tensor(np.moveaxis(x, -1, 1))


class TorchBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.q, self.k, self.v, self.fc1, self.fc2 = (nn.Linear(WIDTH, WIDTH) for _ in range(5))
        self.act, self.drop = nn.GELU(), nn.Dropout(0.1)

    def forward(self, x):
        y = self.norm(x)
        x = x + (self.q(y) @ self.k(y).mT).softmax(-1) @ self.v(y)
        return x + self.drop(self.fc2(self.act(self.fc1(x))))


class TorchNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.bn, self.relu = nn.Conv2d(3, WIDTH, 3, 2, 1), nn.BatchNorm2d(WIDTH), nn.ReLU(inplace=True)
        self.pool = nn.MaxPool2d(3, 2, 1)
        self.up = nn.ConvTranspose2d(WIDTH, WIDTH, 2, 2)
        self.blocks = nn.Sequential(TorchBlock(), TorchBlock())
        self.head = nn.Linear(WIDTH, 3)

    def forward(self, x):
        x = self.up(self.pool(self.relu(self.bn(self.stem(x)))))
        return self.head(self.blocks(x.flatten(2).mT)[:, 0])


class Block(nnx.Module):
    def __init__(self, rngs, fault=None):
        self.norm = nnx.LayerNorm(WIDTH, epsilon=1e-6 if fault == "epsilon" else 1e-5, rngs=rngs)
        self.q, self.k, self.v, self.fc1, self.fc2 = (nnx.Linear(WIDTH, WIDTH, rngs=rngs) for _ in range(5))
        self.fault = fault

    def __call__(self, x):
        y = self.norm(x)
        x = x + nnx.softmax(self.q(y) @ self.k(y).mT) @ self.v(y)
        hidden = self.fc1(x)
        return x + self.fc2(nnx.relu(hidden) if self.fault == "relu" else nnx.gelu(hidden, self.fault == "gelu"))


class Net(nnx.Module):
    def __init__(self, rngs, fault=None):
        self.stem = nnx.Conv(3, WIDTH, (3, 3), 2, padding={"same": "SAME", "valid": "VALID"}.get(fault, 1), rngs=rngs)
        self.bn = nnx.BatchNorm(WIDTH, use_running_average=fault != "training", rngs=rngs)
        self.up = nnx.ConvTranspose(WIDTH, WIDTH, (2, 2), 2, padding="VALID", rngs=rngs)
        self.blocks = nnx.List([Block(rngs), Block(rngs, fault)])
        self.head = nnx.Linear(WIDTH, 3, rngs=rngs)
        self.fault = fault

    def __call__(self, x):
        x = nnx.relu(self.bn(self.stem(x)))
        x = self.up(nnx.max_pool(x, (3, 3), (2, 2), "SAME" if self.fault == "pool" else ((1, 1), (1, 1))))
        x = x.reshape(len(x), -1, WIDTH)
        for block in self.blocks:
            x = block(x)
        return self.head(x[:, 0])


class LinenBlock(linen.Module):
    approximate: bool = False

    @linen.compact
    def __call__(self, x, _=None):
        y = linen.LayerNorm(1e-5, name="norm")(x)
        q, k, v = (linen.Dense(WIDTH, name=name)(y) for name in "qkv")
        x = x + linen.softmax(q @ k.mT) @ v
        return x + linen.Dense(WIDTH, name="fc2")(linen.gelu(linen.Dense(WIDTH, name="fc1")(x), self.approximate)), None


def net_traces(fault=None, rules=()):
    """The traces of `TorchNet` and of a `Net` that was imported with these rules."""
    original = randomized(TorchNet())
    model = fx.import_torch_ckpt(original.state_dict(), rules, like=Net(nnx.Rngs(0), fault))
    return fx.record_torch(original, channels_first(IMAGES)), fx.record_flax(model, IMAGES)


def compare(original, model, x, rules=(), *, torch_input=None, **options):
    """Import `original` into an NNX or linen model, and compare the two on `x`."""
    weights = randomized(original).state_dict()
    if isinstance(model, linen.Module):
        model = model.bind(fx.import_torch_ckpt(weights, rules, like=fx.blueprint(model, x)))
    else:
        model = fx.import_torch_ckpt(weights, rules, like=model)
    a = fx.record_torch(original, torch.tensor(x) if torch_input is None else torch_input)
    return fx.compare_traces(a, fx.record_flax(model, jax.numpy.asarray(x)), rules, **options)


def torch_module(forward, **children):
    module = type("Model", (nn.Module,), {"forward": forward})()
    for name, child in children.items():
        setattr(module, name, child)
    return module


def nnx_module(call, **children):
    module = type("Model", (nnx.Module,), {"__call__": call})()
    for name, child in children.items():
        setattr(module, name, child)
    return module


def linen_module(call, **options):
    call.__name__ = "__call__"
    return type("Model", (linen.Module,), {"__call__": linen.compact(call)})(**options)


def dense(inputs=WIDTH, outputs=WIDTH):
    return nnx.Linear(inputs, outputs, rngs=nnx.Rngs(0))
