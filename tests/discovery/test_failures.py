"""Where the models differ, or the values leave a choice open, `ok` is false and the report says why."""

import jax.numpy as jnp
import numpy as np
import pytest
import torch
from flax import linen as nn
from torch import nn as tn

import fluximport as fx
from tests.discovery import language_models as language
from tests.discovery import other_models as other
from tests.discovery.other_models import Net
from tests.discovery.pair import TOY, Pair, channels_last, compact, tokens
from tests.support import normal


def report_of(pair, source=None):
    found = pair.discover(source)
    assert not found.ok, found
    return str(found).partition("RULES")[0], found.rules


def two_layers(model, *last):
    return Pair(tn.Sequential(tn.Linear(4, 4), tn.Tanh(), tn.Linear(4, 4), *last), (normal(5, 4),), compact(model))


def dense_tanh_dense(_, x):
    x = jnp.tanh(nn.Dense(4)(x))
    return nn.Dense(4)(x)


def test_another_gelu_is_named_and_the_rules_still_serve_the_corrected_model():
    report, rules = report_of(language.bert(TOY, gelu=nn.gelu))
    assert "intermediate_act_fn (GELUActivation): its input agrees, and its output does not" in report
    assert "approximate=False" in report
    language.bert(TOY).check(rules)


def test_another_epsilon_is_named():
    report, _ = report_of(language.gpt2(TOY, epsilon=1e-3))
    assert "that differs is transformer.h.0.ln_1" in report
    assert "1e-05 in PyTorch and 0.001 in JAX" in report


@pytest.mark.slow
def test_another_rotary_base_is_named():
    report, rules = report_of(language.scanned_llama(TOY, base=100.0))
    assert "that differs is model.layers.0.self_attn.o_proj" in report
    assert "rotary base" in report
    assert any("input_layernorm" in repr(rule) for rule in rules)


def test_another_padding_is_named():
    report, _ = report_of(other.strided(padding="SAME"))
    assert "that differs is 0 (Conv2d)" in report
    assert "padding=(1, 1)" in report


@pytest.mark.slow
def test_another_padding_before_a_batch_norm_is_named_and_the_layers_behind_it_get_rules():
    def model(_, x):
        x = nn.BatchNorm(use_running_average=True)(nn.Conv(4, (3, 3), padding=((2, 0), (2, 0)), use_bias=False)(x))
        return nn.Conv(2, (1, 1))(jnp.tanh(x))

    module = tn.Sequential(tn.Conv2d(3, 4, 3, padding=1, bias=False), tn.BatchNorm2d(4), tn.Tanh(), tn.Conv2d(4, 2, 1))
    x = normal(2, 3, 5, 5)
    report, rules = report_of(Pair(module, (x,), compact(model), (channels_last(x),)))
    assert "that differs is 0 (Conv2d)" in report
    assert "does not show that the models differ" in report
    assert repr(rules) == "[conv('3', to='Conv_1')]"


def test_an_unrelated_model_gets_no_rules():
    pair = language.bert(TOY)
    pair.like = language.scanned_llama(TOY._replace(width=24)).like
    report, rules = report_of(pair)
    assert "0 of the model's" in report
    assert not rules


def test_a_missing_last_layer_is_refused():
    report, _ = report_of(two_layers(dense_tanh_dense, tn.LayerNorm(4)))
    assert "that differs is 3 (LayerNorm)" in report


def test_another_last_step_is_refused_but_leaves_all_the_rules():
    report, rules = report_of(two_layers(lambda self, x: nn.log_softmax(dense_tanh_dense(self, x))))
    assert "The last that agrees is 2" in report
    two_layers(dense_tanh_dense).check(rules)


def test_a_leaf_that_never_runs_and_has_no_tensor_keeps_its_values_and_is_named():
    def model(self, x):
        self.param("spare", nn.initializers.zeros, (3,))
        return dense_tanh_dense(self, x)

    pair = two_layers(model)
    found = pair.discover()
    assert found.ok, found
    assert "No tensor fits params/spare" in str(found)
    pair.check(found.rules)


def test_a_leaf_with_no_tensor_is_named():
    pair = two_layers(lambda self, x: dense_tanh_dense(self, x) * self.param("gain", nn.initializers.ones, (4,)))
    assert "no tensor for params/gain" in report_of(pair)[0]


def test_another_checkpoint_than_the_recorded_one_is_named():
    pair = two_layers(dense_tanh_dense)
    state = pair.module.state_dict() | {"0.weight": torch.randn(4, 4)}
    assert "0.weight differ from the weights that the trace was recorded with" in report_of(pair, state)[0]


def test_a_fresh_model_is_ambiguous():
    pair = language.gpt2(TOY)
    pair.module = type(pair.module)(pair.module.config).eval()
    report, _ = report_of(pair)
    assert "transformer.h.0.ln_1.weight, transformer.h.0.ln_2.weight" in report
    assert "random values" in report


def test_a_zero_bias_that_jax_lacks_is_not_dropped_in_silence():
    pair = Pair(tn.Sequential(tn.Linear(4, 3)), (normal(5, 4),), nn.Dense(3, use_bias=False))
    pair.module[0].bias.data.zero_()
    assert "PyTorch read 0.bias" in report_of(pair)[0]


def test_a_symmetric_matrix_is_ambiguous():
    pair = two_layers(dense_tanh_dense)
    pair.module[2].weight.data += pair.module[2].weight.data.T.clone()
    assert "2.weight fits params/Dense_1/kernel in more than one layout" in report_of(pair)[0]


def test_an_expert_without_a_token_is_named():
    pair = other.experts(TOY)
    pair.module[1].router.bias.data[2] = -100
    report, _ = report_of(pair)
    assert "1.experts.2.0.weight has no effect" in report
    assert "every expert gets some" in report


def test_one_token_cannot_place_queries_and_keys():
    pair = language.bert(TOY)
    report, _ = report_of(Pair(pair.module, (tokens(2, 1),), pair.model))
    assert "encoder.layer.0.attention.self.query.weight has no effect" in report


def test_heads_of_one_shape_under_other_names_are_ambiguous():
    module = Net(lambda m, x: {"mean": m.a(x), "spread": m.b(x)}, a=tn.Linear(4, 2), b=tn.Linear(4, 2))
    model = compact(lambda _, x: {"sigma": nn.Dense(2)(x), "mu": nn.Dense(2)(x)})
    assert "could stand for any of <model>:mean, <model>:spread" in report_of(Pair(module, (normal(5, 4),), model))[0]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"like": {"w": np.zeros(3)}}, "fx.blueprint"),
        ({"like": lambda: None}, "pass the blueprint itself"),
        ({"trace": {"fc": np.zeros(3)}}, "fx.record_torch"),
        ({"trace": "trace.safetensors"}, "fx.Trace.load"),
        ({"source": {"epoch": 3}}, "no weights|no tensors"),
    ],
)
def test_unsuitable_arguments_are_refused(change, message):
    pair = two_layers(dense_tanh_dense)
    with pytest.raises(fx.FluxImportError, match=message):
        fx.discover_rules(**{"source": pair.module.state_dict(), "trace": pair.trace(), "like": pair.like} | change)


@pytest.mark.parametrize(("theirs", "ours"), [(1e-5, 1e-3), (1e-12, 5e-5), (1e-5, 0.5)])
def test_a_scale_that_would_soften_or_hide_another_epsilon_is_not_taken_for_a_rule(theirs, ours):
    model = compact(lambda _, ids: nn.Dense(3)(nn.LayerNorm(ours)(nn.Embed(50, 16)(ids))))
    module = tn.Sequential(tn.Embedding(50, 16), tn.LayerNorm(16, theirs), tn.Linear(16, 3))
    report, rules = report_of(Pair(module, (tokens(),), model))
    assert f"The epsilon is {theirs:g} in PyTorch and {ours:g} in JAX" in report
    assert "scale" not in repr(rules)
