"""Every tensor that the authors' code produced."""

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file

import brainharmony as bh
from tests.brainharmony.samples import (
    CONVERTED,
    GEOMETRY,
    REFERENCE,
    RELEASED,
    SECTIONS,
    assert_close,
    encoder,
    expected,
    jepa,
)


@pytest.mark.parametrize("name", [RELEASED, CONVERTED, SECTIONS])
def test_encoders_and_predictor(name):
    stored = expected(name)
    online, online_variables = encoder(name, "online")
    target, target_variables = encoder(name)
    predictor, variables = bh.load_predictor(REFERENCE / name, None if name == SECTIONS else GEOMETRY, heads=4)

    assert_close(jax.jit(online.apply)(online_variables, stored["signal"]), stored["encoder"])
    assert_close(jax.jit(target.apply)(target_variables, stored["signal"][:, 0]), stored["target_encoder"])
    seen = jax.jit(online.apply)(online_variables, stored["signal"], keep=stored["context"])
    assert_close(seen, stored["encoder_context"])
    predict = jax.jit(predictor.apply, static_argnames="time_patches")
    for which in "ab":
        guess = predict(variables, seen, stored["context"], stored[f"target_{which}"], time_patches=5)
        assert_close(guess, stored[f"predictor_{which}"])

    tokens = np.arange(60)
    positions = jax.jit(lambda: online.bind(online_variables).pos_embed.for_encoder(tokens, 5))()
    assert_close(positions, stored["positions_encoder"][0, -60:])
    positions = jax.jit(lambda: predictor.bind(variables).predictor_pos_embed.for_predictor(tokens, 5))()
    assert_close(positions, stored["positions_predictor"][0, -60:])


@pytest.mark.parametrize(("case", "patch_size"), [("patch3", 3), ("patch5", 5), ("patch12", 12), ("7_patches", None)])
def test_other_patch_sizes_and_lengths(case, patch_size):
    (model, variables), stored = encoder(), expected(RELEASED)
    tokens = jax.jit(model.apply, static_argnames="patch_size")(
        variables, stored[f"signal_{case}"], patch_size=patch_size
    )
    assert_close(tokens, stored[f"target_encoder_{case}"])


def test_padding_mask():
    (model, variables), stored = encoder(), expected(RELEASED)
    valid = stored["valid"].astype(bool)
    tokens = jax.jit(model.apply)(variables, stored["signal"], valid=stored["valid"])
    assert_close(tokens[valid], stored["target_encoder_valid"][valid])


def test_inner_activations():
    (model, variables), stored = encoder(), expected(RELEASED)
    _, state = jax.jit(lambda: model.apply(variables, stored["signal"], capture_intermediates=True))()
    for ours, theirs in [("patch_embed", "patch_embed"), ("blocks_0", "block_0"), ("blocks_1", "block_1")]:
        assert_close(state["intermediates"][ours]["__call__"][0], stored[f"target_encoder_{theirs}"])


def test_loss_with_padding():
    (model, variables), stored = jepa(), expected(RELEASED)
    loss = jax.jit(model.apply)(
        variables, stored["signal"], stored["context"], stored["target_a"], valid=stored["valid"]
    )
    assert_close(loss, stored["loss_valid"])


@pytest.mark.parametrize("remat", [False, True])
def test_loss_and_gradients(remat, tmp_path, request):
    if remat:
        request.getfixturevalue("quick_compiles")
    model, variables = bh.load_jepa(REFERENCE / RELEASED, GEOMETRY, heads=4, remat=remat)
    stored = expected(RELEASED)

    def mean_loss(variables):
        losses = model.apply(variables, stored["signal"], stored["context"], stored["target_a"])
        return losses.mean(), losses

    gradients, losses = jax.jit(jax.grad(mean_loss, has_aux=True))(variables)
    assert_close(losses, stored["loss_full"])
    assert not any(np.any(leaf) for leaf in jax.tree.leaves(gradients["params"]["target_encoder"]))

    bh.save_checkpoint(model, gradients, tmp_path / "gradients.safetensors")
    ours = load_file(tmp_path / "gradients.safetensors")
    names = [name for name in stored if name.startswith("grad.")]
    assert len(names) == 41
    for name in names:
        assert_close(ours[name.removeprefix("grad.").replace("decoder.", "predictor.")], stored[name])


@pytest.mark.parametrize(
    ("name", "load", "inputs", "output"),
    [
        ("harmonix_s.pth", bh.load_t1_encoder, ["volume"], "tokens"),
        ("harmonizer.pth", bh.load_harmonizer, ["tokens", "valid"], "hub"),
        ("classifier_pooled.pth", bh.load_classifier, ["tokens", "valid"], "logits"),
        ("classifier_cls_mlp.pth", bh.load_classifier, ["tokens", "valid"], "logits"),
    ],
)
def test_t1_encoder_harmonizer_and_classifiers(name, load, inputs, output):
    model, variables = load(REFERENCE / name, heads=4)
    stored = expected(name)
    assert_close(jax.jit(model.apply)(variables, *(stored[key] for key in inputs)), stored[output])
