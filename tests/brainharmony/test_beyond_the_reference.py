"""What the stored outputs do not cover, against a float64 PyTorch implementation."""

import flax.linen as nn
import jax
import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import brainharmony as bh
from brainharmony.nn.patches import resize_matrix
from brainharmony.nn.positions import sincos
from tests.brainharmony.pytorch_models import Networks
from tests.brainharmony.samples import GEOMETRY, REFERENCE, RELEASED, assert_close, encoder, expected, saved, state_dict

pytestmark = pytest.mark.usefixtures("quick_compiles")

INPUTS = {name: expected(RELEASED)[name] for name in ("signal", "context", "valid")}
INPUTS["target"] = expected(RELEASED)["target_a"]


def pytorch_loss(tensors, inputs=INPUTS):
    given = {name: torch.tensor(array) for name, array in inputs.items()}
    return Networks(tensors).loss(
        given["signal"], given["context"].long(), given["target"].long(), given["valid"].bool()
    )


def assert_same_loss(path, tensors, inputs=INPUTS):
    model, variables = bh.load_jepa(path, GEOMETRY, heads=4)
    loss = jax.jit(model.apply)(variables, **inputs)
    assert_close(loss, pytorch_loss(tensors, inputs))
    return model, variables, loss


def test_the_pytorch_implementation_gives_the_stored_loss():
    assert_close(pytorch_loss(state_dict()), expected(RELEASED)["loss_valid"], 1e-6)


def test_loss_with_a_class_token_and_its_aliases(tmp_path):
    online, target = torch.randn(2, 1, 1, 48, generator=torch.Generator().manual_seed(0))
    tensors = state_dict() | dict.fromkeys(["encoder.cls_token", "decoder.cls_token", "cls_token"], online)
    tensors["encoder_ema.cls_token"] = target
    path = saved(tensors, tmp_path)
    assert_same_loss(path, tensors)
    assert "cls_token" not in bh.load_predictor(path, GEOMETRY, heads=4)[1]["params"]
    assert_close(bh.load_encoder(path, GEOMETRY, heads=4)[1]["params"]["cls_token"], target, 0)


def test_a_sample_without_valid_targets_has_no_loss(tmp_path):
    valid = INPUTS["valid"].copy()
    valid[0, INPUTS["target"][0]] = 0
    _, _, loss = assert_same_loss(saved(state_dict(), tmp_path), state_dict(), INPUTS | {"valid": valid})
    assert loss[0] == 0 < loss[1]


def test_absent_biases(tmp_path):
    absent = [
        "encoder.blocks.0.attn.qkv.bias",
        "encoder_ema.blocks.1.mlp.fc2.bias",
        "encoder_ema.patch_embed.proj.bias",
        "encoder_ema.pos_embed.grad_proj.bias",
        "decoder.predictor_proj.bias",
    ]
    tensors = {name: tensor for name, tensor in state_dict().items() if name not in absent}
    model, variables, _ = assert_same_loss(saved(tensors, tmp_path), tensors)
    assert set(variables["params"]["encoder"]["blocks_0"]["attn"]["qkv"]) == {"kernel"}
    assert jax.tree.structure(jax.eval_shape(model.init, jax.random.key(0), **INPUTS)) == jax.tree.structure(variables)


def test_float16_files_are_computed_on_in_float32(tmp_path):
    tensors = {name: tensor.half() for name, tensor in state_dict().items()}
    renamed = {
        name.replace("encoder_ema.", "target_encoder.").replace("decoder.", "predictor."): tensor
        for name, tensor in tensors.items()
    }
    save_file(renamed, tmp_path / "half.safetensors")
    _, variables, _ = assert_same_loss(tmp_path / "half.safetensors", tensors)
    assert {leaf.dtype.name for leaf in jax.tree.leaves(variables)} == {"float32"}


def test_epsilon_of_the_loss(tmp_path):
    # The target's tokens shrink until their variance is near the epsilon.
    tensors = {name: tensor * (3e-3 if "encoder_ema.norm." in name else 1) for name, tensor in state_dict().items()}
    assert_same_loss(saved(tensors, tmp_path), tensors)


@pytest.mark.parametrize(
    ("name", "load", "inputs", "norm"),
    [
        (RELEASED, lambda path, heads: bh.load_encoder(path, GEOMETRY, heads=heads), ["signal"], "norm"),
        (
            RELEASED,
            lambda path, heads: bh.load_predictor(path, GEOMETRY, heads=heads),
            ["encoder_context", "context", "target_a"],
            "predictor_norm",
        ),
        ("harmonix_s.pth", bh.load_t1_encoder, ["volume"], "norm"),
        ("harmonizer.pth", bh.load_harmonizer, ["tokens"], "norm"),
        ("classifier_pooled.pth", bh.load_classifier, ["tokens"], "fc_norm"),
        ("classifier_cls_mlp.pth", bh.load_classifier, ["tokens"], "norm"),
    ],
)
def test_epsilon_of_the_final_norms(name, load, inputs, norm):
    model, variables = load(REFERENCE / name, heads=4)
    static = {"time_patches": 5} if norm == "predictor_norm" else {}
    faint = 1e-3 * np.random.default_rng(0).normal(size=model.width).astype(np.float32)

    def feed_faint_tokens(call, arguments, keywords, context):
        if context.module.name == norm and context.method_name == "__call__":
            arguments = (np.broadcast_to(faint, arguments[0].shape),)
        return call(*arguments, **keywords)

    with nn.intercept_methods(feed_faint_tokens):
        arguments = [expected(name)[key] for key in inputs]
        _, state = jax.jit(lambda: model.apply(variables, *arguments, **static, capture_intermediates=True))()
    scale, bias = (torch.tensor(np.array(variables["params"][norm][leaf])) for leaf in ("scale", "bias"))
    wanted = torch.nn.functional.layer_norm(torch.tensor(faint), faint.shape, scale, bias, eps=1e-6)
    assert_close(state["intermediates"][norm]["__call__"][0].reshape(-1, model.width)[0], wanted)


def test_a_scan_longer_than_one_tile():
    signal = np.random.default_rng(0).normal(size=(1, 12, 8 * 83)).astype(np.float32)
    valid = np.tile(np.arange(83) < 70, (1, 12))
    model, variables = encoder()
    tokens = jax.jit(model.apply)(variables, signal, valid=valid)
    wanted = Networks(state_dict()).encoder("encoder_ema", torch.tensor(signal), torch.tensor(valid))
    assert_close(tokens[valid], wanted[torch.tensor(valid)])


@pytest.mark.parametrize("new", [1, 12, 18, 47, 49, 353])
def test_resizing_is_antialiased_bicubic_interpolation(new):
    units = torch.eye(48, dtype=torch.float64)[:, None, None]
    wanted = torch.nn.functional.interpolate(units, (1, new), mode="bicubic", antialias=True)
    assert_close(resize_matrix(48, new), wanted[:, 0, 0], 1e-12)


def test_sine_cosine_positions_stay_exact_for_distant_regions():
    angles = np.arange(1000)[:, None] * 10000.0 ** (-np.arange(192) / 192)
    ours = jax.jit(sincos, static_argnums=1)(np.arange(1000), 384)
    assert_close(ours, np.concatenate([np.sin(angles), np.cos(angles)], axis=1), 2e-6)
