"""Checkpoints, traces and examples as users have them."""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import transformers as hf
from flax import linen as nn
from torch import nn as tn

import fluximport as fx
from fluximport.parity.trace import recording_of
from tests.discovery import language_models as language
from tests.discovery import other_models as other
from tests.discovery.pair import LARGE, TOY, Pair, compact, first
from tests.support import normal

# The code of tunix calls what JAX has deprecated.
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


def verified(pair, source=None, trace=None, like=None, **options):
    found = fx.discover_rules(
        source or pair.module.state_dict(), trace or pair.trace(), like=like or pair.like, **options
    )
    assert found.ok, str(found)
    return found.rules


def test_a_checkpoint_whose_names_say_nothing():
    pair = language.bert(TOY)
    tensors = list(pair.module.state_dict().values())
    source = {f"t{n}": tensors[at] for n, at in enumerate(np.random.default_rng(0).permutation(len(tensors)))}
    pair.check(verified(pair, source), source)


def test_a_saved_model_has_a_module_for_each_expert_where_the_recorded_one_has_one_tensor(tmp_path):
    toy, large = language.qwen3_moe(TOY), language.qwen3_moe(LARGE)
    toy.module.save_pretrained(tmp_path / "toy")
    large.module.save_pretrained(tmp_path / "large")
    with fx.open_checkpoint(tmp_path / "toy") as checkpoint:
        assert "model.layers.0.mlp.experts.3.up_proj.weight" in checkpoint
    large.check(verified(toy, tmp_path / "toy"), tmp_path / "large")


def test_a_file_without_the_prefix():
    pair = language.gpt2(TOY)
    source = pair.module.transformer.state_dict()
    pair.check(verified(pair, source), source)


def test_reading_options_apply():
    pair = other.strided()
    source = {
        "ema": {f"net.{name}": tensor for name, tensor in pair.module.state_dict().items()},
        "model": {"w": torch.ones(2)},
    }
    pair.check(verified(pair, source, key="ema", select="net"))


@pytest.mark.parametrize(("make", "stored"), [(language.gemma, torch.bfloat16), (language.gpt2, torch.float32)])
def test_a_model_that_was_recorded_in_bfloat16(make, stored):
    pair = make(TOY)
    state = {name: tensor.to(stored).clone() for name, tensor in pair.module.state_dict().items()}
    make(TOY).check(verified(pair, state, fx.record_torch(pair.module.bfloat16(), *pair.inputs)))


def test_small_weights_as_transformers_initialises_them():
    pair = language.interleaved_qwen2(TOY)
    for weight in pair.module.parameters():
        weight.data *= 0.05 if weight.ndim == 2 else 1
    assert repr(verified(pair)).count("two=2") == 3


def test_large_weights_magnify_rounding_and_are_still_verified():
    pair = language.scanned_llama(TOY._replace(layers=3))
    for weight in pair.module.parameters():
        weight.data *= 4
    assert "(n h) i -> n i h" in repr(verified(pair))


def test_a_scalar_weight_in_attention():
    module = other.Net(
        lambda m, x: (m.heat * m.fc(x) @ x.tanh().T).softmax(-1), fc=tn.Linear(4, 4), heat=tn.Parameter(torch.ones(()))
    )
    model = compact(
        lambda self, x: nn.softmax(self.param("t", nn.initializers.ones, ()) * nn.Dense(4)(x) @ jnp.tanh(x).T)
    )
    pair = Pair(module, (normal(5, 4),), model)
    pair.check(verified(pair))


def test_a_backbone_is_verified_without_the_head_that_was_recorded():
    pair = language.bert(TOY)
    whole = hf.BertForSequenceClassification(pair.module.config).eval()
    whole.bert = pair.module
    pair.check(verified(pair, whole.state_dict(), fx.record_torch(whole, *pair.inputs)), whole.state_dict())


@pytest.mark.parametrize(
    "example",
    [jax.ShapeDtypeStruct((2, 8, 6, 3), np.float32), np.zeros((1, 8, 6, 3), np.float32), normal(2, 8, 6, 3, seed=1)],
)
def test_the_recorded_input_stands_in_for_an_example_that_only_gives_its_shape(example):
    pair = other.strided()
    pair.check(verified(pair, like=fx.blueprint(pair.model, example)))


def test_one_key_head_still_gives_general_rules():
    language.gemma(LARGE).check(verified(language.gemma(TOY._replace(kv_heads=1))))


def test_as_many_heads_as_features_in_a_head():
    language.scanned_llama(LARGE).check(verified(language.scanned_llama(TOY._replace(heads=8, kv_heads=8, width=64))))


def test_a_trace_of_version_1_says_how_to_record_again():
    trace = fx.Trace.load(Path(__file__).parents[1] / "released" / "trace-with-samples.safetensors")
    assert recording_of(trace).samples["0.bias"].values == (7, -4)
    source = {"a": np.float32([7, -4]), "b": np.float32([[1, 2], [3, 5]])}
    with pytest.raises(fx.FluxImportError, match=r"version 1.*fx\.record_torch"):
        fx.discover_rules(source, trace, like=fx.blueprint(nn.Dense(2), np.zeros((1, 2), np.float32)))


@pytest.mark.parametrize("kind", ["GRUCell", "LSTMCell", "OptimizedLSTMCell"])
def test_a_recurrent_cell_that_runs_once_on_a_given_state(kind):
    def state(h):
        return h if kind == "GRUCell" else (h, h)

    module = other.Net(
        lambda m, x, h: first(m.cell(x, state(h))), cell=getattr(tn, kind.removeprefix("Optimized"))(6, 6)
    )
    model = compact(lambda _, x, h: getattr(nn, kind)(6)(state(h), x)[1])
    pair = Pair(module, (normal(5, 6), normal(5, 6, seed=1)), model)
    pair.check(verified(pair))


def test_a_norm_near_1_that_is_folded_into_the_next_layer_is_not_called_a_difference():
    def ours(w, x):
        return jnp.tanh(x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-6) @ w["w"])

    module = tn.Sequential(tn.RMSNorm(6, 1e-6), tn.Linear(6, 8, False), tn.Tanh())
    pair = Pair(module, (normal(9, 6),), {"w": np.zeros((6, 8), np.float32)}, call=ours)
    with torch.no_grad():
        module[0].weight.mul_(0.05).add_(1)
    found = pair.discover()
    assert not found.ok
    assert "has 0.weight folded into another layer" in str(found)
    assert "most likely differ" not in str(found)


def test_a_numpy_input_that_the_model_indexes_with_its_own_result():
    """A mixture of experts sorts its tokens in this way."""
    module = other.Net(lambda m, x: x[m.fc(x)[:, 0].argsort()] + m.fc(x), fc=tn.Linear(6, 6, False))
    leaves = {"w": np.zeros((6, 6), np.float32)}
    pair = Pair(module, (normal(9, 6),), leaves, call=lambda w, x: x[(x @ w["w"])[:, 0].argsort()] + x @ w["w"])
    pair.check(verified(pair))
