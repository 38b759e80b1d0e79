"""Rules found on a toy must import a deeper and wider model, and export it again."""

import warnings

import jax
import numpy as np
import pytest
from jax.sharding import NamedSharding, PartitionSpec

import fluximport as fx
from tests.discovery import language_models as language
from tests.discovery import other_models as other
from tests.discovery.pair import LARGE, TOY

# The code of tunix calls what JAX has deprecated.
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")

# Each pair of models, and the most rules that a person would write for it.
PAIRS = {
    language.gpt2: 13,
    language.bert: 10,
    language.interleaved_qwen2: 13,
    language.gemma: 12,
    language.neox: 12,
    language.phi3: 15,
    language.fused_llama: 14,
    language.llama_by_head: 13,
    language.qwen3_tiled: 17,
    language.falcon: 11,
    language.t5: 25,
    language.mixtral: 13,
    language.qwen3: 14,
    language.qwen3_moe: 16,
    other.vit: 14,
    other.whisper: 9,
    other.resnet: 12,
    other.unet: 7,
    other.vae_decoder: 6,
    other.equinox_encoder: 11,
    other.equinox_cnn: 21,
    other.joined_inputs: 3,
    other.lstm: 3,
    other.gru: 3,
    other.two_way_lstm: 8,
    other.experts: 7,
    other.towers: 14,
}


@pytest.mark.parametrize("make", PAIRS, ids=lambda make: make.__name__)
def test_rules_from_a_toy_serve_a_larger_model(make, tmp_path):
    found = make(TOY).discover()
    assert found.ok, found
    assert len(found.rules) <= PAIRS[make], found

    large = make(LARGE)
    assert_exports(large.check(found.rules), found.rules, large, tmp_path)


def assert_exports(params, rules, large, tmp_path):
    state = {name: tensor.numpy() for name, tensor in large.module.state_dict().items()}
    fx.export_torch_ckpt(params, tmp_path / "back.safetensors", rules, template=state, like=large.like)
    for name, array in fx.read_state_dict(tmp_path / "back.safetensors").items():
        # A sum of two biases, and a merged weight norm, come back as other terms with the same result.
        if "bias_ih" not in name and "bias_hh" not in name and "parametrizations" not in name:
            np.testing.assert_allclose(array, state[name], atol=1e-6, err_msg=name)


def test_rules_from_a_toy_import_onto_a_mesh_and_export_from_it(tmp_path):
    found = language.scanned_llama(TOY).discover()
    assert (found.ok, len(found.rules)) == (True, 13), found
    mesh = jax.sharding.Mesh(np.array(jax.devices()[:2]), ["model"])

    def by_last_axis(_, leaf):
        return NamedSharding(mesh, PartitionSpec(*[None] * (leaf.ndim - 1), None if leaf.shape[-1] % 2 else "model"))

    large = language.scanned_llama(LARGE)
    params = large.check(found.rules, sharding=by_last_axis)
    assert params["blocks"]["q"].addressable_shards[0].data.shape == (3, 6, 72, 6)
    assert_exports(params, found.rules, large, tmp_path)


@pytest.mark.parametrize("is_decoder", [False, True])
def test_rules_read_the_size_of_a_feature_map_from_the_model(is_decoder):
    found = other.flattening(4, 6, is_decoder).discover()
    assert found.ok, found
    with warnings.catch_warnings(action="error", category=UserWarning):
        other.flattening(4, 10, is_decoder).check(found.rules)
        other.flattening(8, 6, is_decoder).check(found.rules)
