"""The worked scripts import real checkpoints, and give PyTorch's outputs."""

import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from flax import nnx
from safetensors.torch import load_file

import fluximport as fx
from scripts.examples import port_gpt2, port_pyannote, port_resnet18, port_smollm2
from tests.examples import references
from tests.examples.references import TOKENS, assert_close_to_scale
from tests.support import normal


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


def test_resnet18():
    images = normal(2, 96, 96, 3)
    expected = references.resnet18()(torch.tensor(images).permute(0, 3, 1, 2))
    model = fx.import_torch_ckpt(port_resnet18.SOURCE, port_resnet18.RULES, like=port_resnet18.like)
    assert_close_to_scale(nnx.jit(type(model).__call__)(model, images), expected)


@pytest.mark.slow
def test_gpt2():
    expected = references.gpt2()(torch.tensor(TOKENS)).logits
    variables = fx.import_torch_ckpt(port_gpt2.SOURCE, port_gpt2.RULES, like=port_gpt2.LIKE)
    assert_close_to_scale(jax.jit(port_gpt2.GPT2().apply)(variables, TOKENS), expected)


def test_smollm2_keeps_bfloat16_when_asked():
    stored = load_file(references.hub_file(port_smollm2.REPOSITORY))
    model = port_smollm2.load(jnp.bfloat16)
    assert {leaf.dtype for leaf in jax.tree.leaves(model)} == {jnp.dtype(jnp.bfloat16)}
    expected = torch.stack([stored[f"model.layers.{i}.self_attn.q_proj.weight"].T for i in range(30)])
    np.testing.assert_array_equal(model.layers.self_attn.q_proj.kernel[...].astype(np.float32), expected.float())
    assert nnx.eval_shape(lambda model: model(TOKENS), model).dtype == jnp.bfloat16


def test_pyannote(shared):
    # The trained LSTM amplifies rounding on loud noise: at unit scale, PyTorch's float32 is 6e-3 from its float64.
    features = 0.1 * normal(2, 40, 60)
    expected = references.pyannote(shared)(torch.tensor(features))
    variables = fx.import_torch_ckpt(references.pyannote_path(shared), port_pyannote.RULES, like=port_pyannote.LIKE)
    assert_close_to_scale(jax.jit(port_pyannote.Segmenter().apply)(variables, features), expected)


@pytest.mark.parametrize(
    ("port", "printed"),
    [(port_resnet18, "class "), (port_gpt2, "city of Paris"), (port_smollm2, "The capital of France is Paris.")],
)
def test_the_scripts_print_an_answer(port, printed, monkeypatch, capsys):
    references.hub_file(port.SOURCE.removeprefix("hf://"))
    monkeypatch.setattr(sys, "argv", ["port"])
    port.main()
    assert printed in capsys.readouterr().out


def test_the_pyannote_script_prints_an_answer(shared, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["port", str(references.pyannote_path(shared))])
    port_pyannote.main()
    assert "Mean activity" in capsys.readouterr().out
