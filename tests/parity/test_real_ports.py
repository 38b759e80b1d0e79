"""The worked ports compare clean, layer by layer."""

import jax
import pytest
import torch

import fluximport as fx
from scripts.examples import port_gpt2, port_resnet18
from tests.examples import references
from tests.examples.references import TOKENS
from tests.parity.twins import channels_first
from tests.support import normal


def layers_with_parameters(model):
    return {name for name, module in model.named_modules() if list(module.parameters(recurse=False))}


def test_resnet18():
    original, images = references.resnet18(), normal(1, 64, 64, 3)
    model = fx.import_torch_ckpt(port_resnet18.SOURCE, like=port_resnet18.like)
    report = fx.compare_traces(fx.record_torch(original, channels_first(images)), fx.record_flax(model, images))
    assert report.ok
    assert layers_with_parameters(original) <= set(report.compared)


@pytest.mark.slow
def test_gpt2_and_its_wrong_gelu():
    original = references.gpt2()
    trace = fx.record_torch(original, torch.tensor(TOKENS))
    model = port_gpt2.GPT2().bind(fx.import_torch_ckpt(port_gpt2.SOURCE, port_gpt2.RULES, like=port_gpt2.LIKE))
    report = fx.compare_traces(trace, fx.record_flax(model, TOKENS), port_gpt2.RULES)
    assert report.ok
    assert layers_with_parameters(original) <= set(report.compared)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(port_gpt2.nn, "gelu", lambda x, approximate: jax.nn.gelu(x, approximate=False))
        report = fx.compare_traces(trace, fx.record_flax(model, TOKENS), port_gpt2.RULES)
    assert (report.first, report.input_agreed) == ("transformer.h.0.mlp.c_proj", False)
    assert "approximate=True" in report.hint
