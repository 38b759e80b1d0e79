"""The steps of check_accelerator.py that port a small model. They need PyTorch, and run it on the GPU if it has CUDA.

Both libraries keep their default precision, which on an accelerator is too coarse to compare with. So these steps pass
only if recording, discovery and verification raise the precision by themselves.
"""

from pathlib import Path
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import torch

import fluximport as fx

WIDTH = 64
IMAGES = np.random.default_rng(0).standard_normal((8, 32, 10, 10), np.float32)


class Port(nn.Module):
    dtype: Any
    activation: Any = nn.relu

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        x = nn.relu(nn.Conv(WIDTH, (3, 3), padding="VALID", dtype=self.dtype, param_dtype=self.dtype)(x))
        x = self.activation(nn.Dense(WIDTH, dtype=self.dtype, param_dtype=self.dtype)(x.reshape(len(x), -1)))
        return nn.Dense(WIDTH, dtype=self.dtype, param_dtype=self.dtype)(x)


def recorded(dtype: str) -> tuple[dict[str, Any], fx.Trace, str]:
    """The weights of the original model, its trace, and the device that it ran on."""
    device = "cuda" if jax.default_backend() == "gpu" and torch.cuda.is_available() else "cpu"
    torch.manual_seed(0)
    original = torch.nn.Sequential(
        torch.nn.Conv2d(32, WIDTH, 3),
        torch.nn.ReLU(),
        torch.nn.Flatten(),
        torch.nn.Linear(WIDTH * 8 * 8, WIDTH),
        torch.nn.ReLU(),
        torch.nn.Linear(WIDTH, WIDTH),
    )
    original = original.eval().to(device, getattr(torch, dtype))
    images = torch.from_numpy(IMAGES).to(device, getattr(torch, dtype))
    return original.state_dict(), fx.record_torch(original, images), device


def blueprint(dtype: str, **changes: Any) -> Any:
    channels_last = np.moveaxis(IMAGES, 1, -1).astype(jnp.dtype(dtype))
    return fx.blueprint(Port(jnp.dtype(dtype), **changes), channels_last)


def discovery(dtype: str, _: Path) -> str:
    weights, trace, device = recorded(dtype)
    found = fx.discover_rules(weights, trace, like=blueprint(dtype))
    assert found.ok, str(found)
    return f"{len(found.rules)} rules, with PyTorch on {device}"


def verification(dtype: str, _: Path) -> str:
    weights, trace, device = recorded(dtype)
    rules = [
        fx.conv("0", to="Conv_0"),
        fx.linear("3", to="Dense_0", layout="o (c s) -> (s c) o", s=64),
        fx.linear("5", to="Dense_1"),
    ]
    right = fx.verify_rules(weights, rules, trace, like=blueprint(dtype))
    assert right.ok, str(right)
    wrong = fx.verify_rules(weights, rules, trace, like=blueprint(dtype, activation=nn.leaky_relu))
    assert not wrong.ok, "a port with another activation passed"
    return f"a right port is off by {right.error:.0e} and a wrong one by {wrong.error:.0e}, with PyTorch on {device}"
