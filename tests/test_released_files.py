"""Files that a release wrote still open whole. Those in `released/` are never written again."""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from flax.core import FrozenDict

import fluximport as fx
from tests.support import assert_same_trees

RELEASED = Path(__file__).with_name("released")
WEIGHT = np.arange(6, dtype=np.float32).reshape(2, 3)
PARAMS = {
    "blocks": {0: {"kernel": WEIGHT.astype(jnp.bfloat16)}},
    "frozen": FrozenDict({"scale": WEIGHT[0]}),
    "sequences": [np.array([True, False]), (None, 0.5, 7)],
}


@pytest.mark.parametrize("name", ["params-1.safetensors", "params-1.orbax"])
def test_parameters(name):
    params = fx.load_params(RELEASED / name)
    assert params.pop("key") == jax.random.key(3)
    assert_same_trees(params, PARAMS)


def test_a_latent():
    np.testing.assert_array_equal(fx.read_latent(RELEASED / "latent-0.bin"), WEIGHT, strict=True)


@pytest.mark.parametrize("name", ["export.pt", "export.safetensors", "export-shards"])
def test_an_export(name):
    assert_same_trees(fx.read_state_dict(RELEASED / name), {"fc.weight": WEIGHT, "fc.bias": WEIGHT[:, 1]})
    if name.endswith(".pt"):
        np.testing.assert_array_equal(torch.load(RELEASED / name, weights_only=True)["fc.weight"], WEIGHT)
