"""Fresh modules, their options, and what they say to inputs that do not fit."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import brainharmony as bh
from tests.brainharmony.samples import GEOMETRY, REFERENCE, RELEASED, SECTIONS, assert_close, encoder, expected, jepa

pytestmark = pytest.mark.usefixtures("quick_compiles")

KEY = jax.random.key(0)
SIGNAL = expected(RELEASED)["signal"]
INDEX = np.zeros((2, 1), np.int32)


@pytest.mark.parametrize(("size", "millions"), [("small", 21), ("base", 85), ("large", 302)])
def test_presets_have_the_usual_sizes(size, millions):
    model = bh.Encoder.preset(size)
    shapes = jax.eval_shape(model.init, KEY, np.zeros((1, 2, 48)))
    assert sum(leaf.size for leaf in jax.tree.leaves(shapes)) // 10**6 == millions
    assert model.width == 64 * model.heads


@pytest.mark.parametrize("geometry", [GEOMETRY, None])
def test_the_jepa_preset_has_three_networks(geometry):
    model = bh.Jepa.preset("small", geometry=geometry)
    params = jax.eval_shape(model.init, KEY, np.zeros((2, 12, 48)), INDEX, INDEX)["params"]
    assert set(params) == {"encoder", "predictor", "target_encoder"}
    assert "predictor_pos_embed" not in params["predictor"]


def test_a_fresh_target_encoder_is_a_copy_of_the_online_one():
    tiny = bh.Encoder(width=8, depth=0, heads=1, patch_size=8)
    model = bh.Jepa(
        encoder=tiny, predictor=bh.Predictor(width=4, depth=0, heads=1, encoder_width=8), target_encoder=tiny
    )
    params = jax.jit(model.init)(KEY, SIGNAL, INDEX, INDEX)["params"]
    assert np.any(params["encoder"]["patch_embed"]["proj"]["kernel"])
    assert jax.tree.all(jax.tree.map(np.array_equal, params["encoder"], params["target_encoder"]))


def test_bfloat16_compute_keeps_float32_weights():
    model, variables = bh.load_encoder(REFERENCE / RELEASED, GEOMETRY, heads=4, dtype=jnp.bfloat16)
    tokens = jax.jit(model.apply)(variables, SIGNAL)
    assert tokens.dtype == jnp.bfloat16
    assert {leaf.dtype.name for leaf in jax.tree.leaves(variables)} == {"float32"}
    assert np.abs(np.asarray(tokens, np.float32) - expected(RELEASED)["target_encoder"]).mean() < 0.02


def test_precision_reaches_every_product():
    model, variables = bh.load_jepa(REFERENCE / RELEASED, GEOMETRY, heads=4, precision="highest")
    text = jax.jit(jax.grad(lambda v: model.apply(v, SIGNAL, INDEX, INDEX).sum())).lower(variables).as_text()
    products = [line for line in text.splitlines() if "stablehlo.dot_general" in line]
    assert products
    assert all("HIGHEST" in line for line in products)


def test_stochastic_depth_rises_over_the_blocks_and_is_per_sample():
    model, variables = encoder()
    model = model.clone(drop_path=0.5)
    copies = np.repeat(SIGNAL[:1], 400, axis=0)
    run = jax.jit(lambda: model.apply(variables, copies, train=True, rngs={"dropout": KEY}, capture_intermediates=True))
    first, last = (np.asarray(run()[1]["intermediates"][f"blocks_{index}"]["__call__"][0]) for index in (0, 1))
    assert_close(first, np.repeat(expected(RELEASED)["target_encoder_block_0"][:1], 400, axis=0))
    # Two branches, each kept or dropped whole, make four outcomes that are equally likely.
    _, counts = np.unique(last[:, 0, 0].round(2), return_counts=True)
    assert len(counts) == 4
    assert counts.min() > 70
    assert_close(jax.jit(model.apply)(variables, SIGNAL), expected(RELEASED)["target_encoder"])


def test_long_scans_keep_little_for_the_backward_pass():
    def scratch_bytes(remat):
        model = bh.Encoder(width=64, depth=3, heads=1, remat=remat)
        signal = jax.ShapeDtypeStruct((1, 1600, 18 * 48), np.float32)
        gradient = jax.jit(jax.grad(lambda variables, signal: (model.apply(variables, signal) ** 2).sum()))
        compiled = gradient.lower(jax.eval_shape(model.init, KEY, signal), signal).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    assert scratch_bytes(None) < 0.6 * scratch_bytes(False)


def test_remat_recomputes_the_same_stochastic_depth():
    model = bh.Encoder(width=8, depth=2, heads=1, patch_size=8, drop_path=0.5, remat=True)
    shapes = jax.eval_shape(model.init, KEY, SIGNAL)
    random = np.random.default_rng(0)
    variables = jax.tree.map(lambda leaf: random.normal(size=leaf.shape).astype(np.float32) / 2, shapes)

    @jax.jit
    @jax.value_and_grad
    def loss(scale):
        signal = scale * np.tile(SIGNAL, (4, 1, 1, 1))
        return (model.apply(variables, signal, train=True, rngs={"dropout": KEY}) ** 2).mean()

    np.testing.assert_allclose(loss(1.0)[1], (loss(1.01)[0] - loss(0.99)[0]) / 0.02, rtol=0.01)


def test_an_index_past_the_last_token_gives_nan_instead_of_another_token():
    model, variables = jepa()
    assert np.isnan(jax.jit(model.apply)(variables, SIGNAL, INDEX, INDEX + 60)).all()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"signal": SIGNAL[0, 0]}, r"must be \(batch, regions, samples\)"),
        ({"signal": SIGNAL[:, :, :11]}, "11 regions, but the geometry has 12"),
        ({"signal": SIGNAL[..., :39]}, "39 samples do not divide into windows of 8"),
        ({"signal": SIGNAL, "valid": np.ones((2, 5))}, r"must be \(2, 60\)"),
        ({"signal": SIGNAL, "keep": np.ones((2, 60), bool)}, "must be token indices"),
        ({"signal": SIGNAL, "patch_size": 5}, "static_argnames"),
    ],
)
def test_the_encoder_names_what_does_not_fit(arguments, message):
    model, variables = encoder()
    with pytest.raises(bh.InputError, match=message):
        jax.jit(model.apply).trace(variables, **arguments)


@pytest.mark.parametrize(
    ("model", "shape", "message"),
    [
        (bh.T1Encoder.preset("small"), (1, 1, 160, 160, 160), "1200 cubes"),
        (bh.Harmonizer.preset("small"), (1, 7200, 384), r"must be \(batch, 8400, 384\)"),
        (bh.Block(heads=5), (1, 3, 8), "8 does not divide into 5 heads"),
        (bh.Block(heads=1, attention="flash"), (1, 3, 8), "use 'chunked', 'cudnn'"),
    ],
)
def test_other_modules_name_what_does_not_fit(model, shape, message):
    with pytest.raises(bh.InputError, match=message):
        jax.eval_shape(model.init, KEY, jax.ShapeDtypeStruct(shape, np.float32))


@pytest.mark.parametrize("index", [-1, 60])
def test_an_index_outside_the_tokens_never_gives_a_loss(index):
    model, variables = bh.load_jepa(REFERENCE / SECTIONS, heads=4)
    signal, target = expected(SECTIONS)["signal"][:1], np.array([[index]])
    assert signal.size == 60 * model.encoder.patch_size
    with pytest.raises(bh.InputError, match=f"target holds the index {index}"):
        model.apply(variables, signal, INDEX[:1], target)
    assert np.isnan(jax.jit(model.apply)(variables, signal, INDEX[:1], target)).all()


def test_no_targets_give_a_loss_of_zero():
    model, variables = jepa()
    np.testing.assert_array_equal(jax.jit(model.apply)(variables, SIGNAL, INDEX, INDEX[:, :0]), [0, 0])


@pytest.mark.parametrize("name", [RELEASED, "harmonizer.pth"])
def test_nan_in_the_padding_reaches_no_gradient(name):
    if name == RELEASED:
        (model, variables), clean = encoder(), SIGNAL.copy()
        valid = np.tile(np.arange(5) < 4, (2, 12))
        padding = np.s_[..., 4 * model.patch_size :]
    else:
        (model, variables), clean = bh.load_harmonizer(REFERENCE / name, heads=4), expected(name)["tokens"].copy()
        valid, padding = np.tile(np.arange(60) < 50, (2, 1)), np.s_[:, 50:60]
    dirty = clean.copy()
    clean[padding], dirty[padding] = 0, np.nan
    gradients = jax.jit(jax.grad(lambda v, x: model.apply(v, x, valid=valid)[:, 0].sum()))
    assert jax.tree.all(jax.tree.map(np.array_equal, gradients(variables, dirty), gradients(variables, clean)))


@pytest.mark.parametrize(
    ("fields", "options", "message"),
    [
        ({}, {"valid": np.where(np.eye(2, 60), -np.inf, 0)}, "additive mask"),
        ({}, {"keep": INDEX[:, :0]}, "keep is empty"),
        ({}, {"patch_size": 8.0}, "must be a Python int"),
        ({"drop_path": 10}, {}, "from 0 to 1"),
    ],
)
def test_an_option_that_would_mislead_is_refused(fields, options, message):
    model, variables = encoder()
    with pytest.raises(bh.InputError, match=message):
        model.clone(**fields).apply(variables, SIGNAL, **options)


def test_a_long_inputs_mlp_layers_are_captured():
    block, x = bh.Block(heads=1), np.ones((1, 1000, 4), np.float32)
    run = partial(block.apply, capture_intermediates=True)
    _, state = jax.eval_shape(run, jax.eval_shape(block.init, KEY, x), x)
    assert state["intermediates"]["mlp"]["fc1"]["__call__"][0].shape == (1, 1000, 16)
