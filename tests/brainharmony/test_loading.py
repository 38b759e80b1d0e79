import jax
import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import brainharmony as bh
import fluximport as fx
from tests.brainharmony.samples import (
    CONVERTED,
    GEOMETRY,
    REFERENCE,
    RELEASED,
    SECTIONS,
    encoder,
    jepa,
    saved,
    state_dict,
)


def assert_same_tree(ours, theirs):
    assert jax.tree.structure(ours) == jax.tree.structure(theirs)
    assert jax.tree.all(jax.tree.map(np.array_equal, ours, theirs))


def without(prefix):
    return {name: tensor for name, tensor in state_dict().items() if not name.startswith(prefix)}


@pytest.mark.parametrize(
    ("name", "rules", "select", "load"),
    [
        (RELEASED, bh.ENCODER_RULES, "encoder_ema", lambda path, heads: encoder()),
        (CONVERTED, bh.ENCODER_RULES, "encoder", lambda path, heads: encoder(CONVERTED, "online")),
        (RELEASED, bh.PREDICTOR_RULES, "decoder", lambda path, heads: bh.load_predictor(path, GEOMETRY, heads)),
        (RELEASED, bh.JEPA_RULES, None, lambda path, heads: jepa()),
        (SECTIONS, bh.JEPA_RULES, None, bh.load_jepa),
        ("harmonix_s.pth", bh.T1_ENCODER_RULES, None, bh.load_t1_encoder),
        ("harmonizer.pth", bh.HARMONIZER_RULES, None, bh.load_harmonizer),
        ("classifier_pooled.pth", bh.CLASSIFIER_RULES, None, bh.load_classifier),
        ("classifier_cls_mlp.pth", bh.CLASSIFIER_RULES, None, bh.load_classifier),
    ],
)
def test_the_public_rules_give_the_loaders_variables(name, rules, select, load):
    imported = fx.import_torch_ckpt(REFERENCE / name, rules, select=select)
    assert_same_tree(imported, load(REFERENCE / name, heads=4)[1])


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        (["projector.weight", "queue"], r"unknown parts \['projector', 'queue'\]"),
        (["encoder_ema.blocks.0.ls1.gamma", "encoder_ema.reg"], r"blocks.0.ls1.gamma.*reg"),
        (["decoder.extra"], r"\(decoder\).*extra"),
        (["target_encoder.norm.weight"], "both encoder_ema and target_encoder"),
        (["encoder_ema.blocks.1.norm1.bias"], "blocks.1.norm1"),
    ],
)
def test_unknown_and_misshapen_tensors_are_listed(tmp_path, extra, message):
    path = saved(state_dict() | dict.fromkeys(extra, torch.ones(3)), tmp_path)
    with pytest.raises(fx.FluxImportError, match=f"(?s)edited.pth.*{message}"):
        bh.load_encoder(path, GEOMETRY, heads=4)


@pytest.mark.parametrize(
    ("load", "name", "message"),
    [
        (bh.load_harmonizer, "classifier_cls_mlp.pth", "head.lin1"),
        (bh.load_classifier, "harmonizer.pth", "no head.weight"),
        (bh.load_t1_encoder, "harmonizer.pth", "no patch_embed.proj.weight"),
        (bh.load_encoder, "harmonix_s.pth", "unknown parts"),
        (bh.load_encoder, RELEASED, "needs the gradient and eigenmode tables"),
    ],
)
def test_the_wrong_file_is_refused(load, name, message):
    with pytest.raises(fx.FluxImportError, match=f"(?s){name}.*{message}"):
        load(REFERENCE / name, heads=4)


def test_a_missing_tensor_is_named(tmp_path):
    with pytest.raises(fx.RuleError, match=r"blocks.1.mlp.fc2") as caught:
        bh.load_encoder(saved(without("encoder_ema.blocks.1.mlp.fc2"), tmp_path), GEOMETRY, heads=4)
    assert "fx." not in str(caught.value)  # A loader takes no rules.


@pytest.mark.parametrize(
    ("edit", "message"), [(lambda w: w.to(torch.int8), "holds int8"), (lambda w: w[:, :-1], "the shape .* it needs")]
)
def test_a_weight_of_another_type_or_size_is_refused(tmp_path, edit, message):
    name = "encoder_ema.blocks.1.mlp.fc2.weight"
    with pytest.raises(fx.RuleError, match=f"blocks.1.mlp.fc2.weight.*{message}"):
        bh.load_encoder(saved(state_dict() | {name: edit(state_dict()[name])}, tmp_path), GEOMETRY, heads=4)


def test_an_absent_part_does_not_stop_the_others(tmp_path):
    path = saved(without("encoder_ema"), tmp_path)
    assert_same_tree(bh.load_encoder(path, GEOMETRY, "online", 4)[1], encoder(RELEASED, "online")[1])
    with pytest.raises(fx.CheckpointError, match=r"no target encoder.*part='online'"):
        bh.load_encoder(path, GEOMETRY, heads=4)


@pytest.mark.parametrize("dropped", ["encoder.pos_embed", "decoder.predictor_pos_embed"])
def test_one_copy_of_the_shared_positions_is_enough(tmp_path, dropped):
    assert_same_tree(bh.load_jepa(saved(without(dropped), tmp_path), GEOMETRY, heads=4)[1], jepa()[1])


@pytest.mark.parametrize(
    "edits",
    [
        {"decoder.predictor_pos_embed.grad_proj.bias": torch.ones(24)},
        {"encoder.cls_token": torch.ones(1, 1, 48), "cls_token": torch.zeros(1, 1, 48)},
    ],
)
def test_copies_that_differ_are_refused(tmp_path, edits):
    with pytest.raises(fx.CheckpointError, match="stored copies differ"):
        bh.load_jepa(saved(state_dict() | edits, tmp_path), GEOMETRY, heads=4)


def test_swapped_tables_are_named():
    with pytest.raises(bh.InputError, match=r"needs 6 gradients and 10 eigenmodes.*swapped"):
        bh.load_encoder(REFERENCE / RELEASED, bh.Geometry(GEOMETRY.eigenmodes, GEOMETRY.gradients), heads=4)


def test_heads_default_to_the_encoders_width_over_64(tmp_path):
    with pytest.raises(bh.InputError, match="48, is no multiple of 64; pass heads="):
        bh.load_encoder(REFERENCE / RELEASED, GEOMETRY)
    wide = bh.Encoder(width=128, depth=1, heads=2, mlp_width=24)
    model = bh.Jepa(
        encoder=wide, predictor=bh.Predictor(width=16, depth=1, heads=2, encoder_width=128), target_encoder=wide
    )
    index = np.zeros((1, 1), np.int32)
    shapes = jax.eval_shape(model.init, jax.random.key(0), np.zeros((1, 1, 48)), index, index)
    bh.save_checkpoint(model, jax.tree.map(lambda leaf: np.ones(leaf.shape, "f4"), shapes), tmp_path / "wide")
    loaded, _ = bh.load_jepa(tmp_path / "wide")
    assert (loaded.encoder.heads, loaded.predictor.heads, loaded.encoder.mlp_width) == (2, 2, 24)


@pytest.mark.parametrize(
    ("name", "load"), [("harmonix_s.pth", bh.load_t1_encoder), ("classifier_cls_mlp.pth", bh.load_classifier)]
)
def test_saving_gives_back_pytorchs_tensors(tmp_path, name, load):
    bh.save_checkpoint(*load(REFERENCE / name, heads=4), tmp_path / "saved.safetensors")
    torch.testing.assert_close(load_file(tmp_path / "saved.safetensors"), state_dict(name), rtol=0, atol=0)


def test_a_saved_jepa_loads_again(tmp_path):
    bh.save_checkpoint(*jepa(), tmp_path / "new/saved.safetensors")
    assert_same_tree(bh.load_jepa(tmp_path / "new/saved.safetensors", GEOMETRY, heads=4)[1], jepa()[1])


def test_another_network_beside_the_model_is_refused_and_bookkeeping_is_not(tmp_path):
    stored = {
        "model": state_dict("harmonizer.pth"),
        "optimizer": {"state": {}, "param_groups": []},
        "loss": torch.ones(()),
    }
    assert bh.load_harmonizer(saved(stored, tmp_path), heads=4)[0].depth == 2
    with pytest.raises(fx.CheckpointError, match=r"unknown parts \['adapter'\]"):
        bh.load_harmonizer(saved(stored | {"adapter": {"weight": torch.ones(2)}}, tmp_path), heads=4)
    sections = state_dict(SECTIONS) | {"loss": torch.ones(())}
    assert_same_tree(bh.load_encoder(saved(sections, tmp_path), heads=4)[1], encoder(SECTIONS)[1])


def test_a_pth_name_gets_a_file_that_pytorch_loads(tmp_path):
    (tmp_path / "m.pth").write_bytes((REFERENCE.parents[1] / "released" / "classifier.safetensors").read_bytes())
    bh.save_checkpoint(*jepa(), tmp_path / "m.pth")
    saved = dict(torch.load(tmp_path / "m.pth", weights_only=True))
    torch.testing.assert_close(saved, dict(without_tables()), rtol=0, atol=0)


def test_a_pth_has_the_class_tokens_aliases_and_head_counts_that_are_not_the_default(tmp_path):
    wide = bh.Encoder(width=64, depth=1, heads=4, mlp_width=8, class_token=True)
    predictor = bh.Predictor(width=16, depth=1, heads=2, encoder_width=64)
    model, index = bh.Jepa(encoder=wide, predictor=predictor, target_encoder=wide), np.zeros((1, 1), np.int32)
    shapes = jax.eval_shape(model.init, jax.random.key(0), np.zeros((1, 1, 48)), index, index)
    variables = jax.tree.map(lambda leaf: np.random.default_rng(0).random(leaf.shape, "f4"), shapes)
    bh.save_checkpoint(model, variables, tmp_path / "m.pth")
    stored = torch.load(tmp_path / "m.pth", weights_only=True)
    for alias in ("cls_token", "decoder.cls_token"):
        np.testing.assert_array_equal(stored[alias], variables["params"]["encoder"]["cls_token"])
    loaded, weights = bh.load_jepa(tmp_path / "m.pth")
    assert (loaded.encoder.heads, loaded.predictor.heads) == (4, 2)
    assert_same_tree(weights, variables)


@pytest.mark.parametrize(
    ("name", "load"),
    [
        ("harmonix_s.pth", bh.load_t1_encoder),
        ("harmonizer.pth", bh.load_harmonizer),
        ("classifier_pooled.pth", bh.load_classifier),
    ],
)
def test_the_authors_scripts_find_the_other_models_under_model(tmp_path, name, load):
    wanted = {key: value for key, value in state_dict(name).items() if not key.startswith(("dec", "mask_token"))}
    # Earlier releases wrote a flat state dict, which still loads and may be replaced.
    model, variables = load(saved(wanted, tmp_path), heads=4)
    bh.save_checkpoint(model, variables, tmp_path / "edited.pth")
    stored = torch.load(tmp_path / "edited.pth", weights_only=True)["model"]
    torch.testing.assert_close(dict(stored), wanted, rtol=0, atol=0)


def test_the_t1_encoder_loads_beside_its_decoder_and_no_other_part(tmp_path):
    decoder = dict.fromkeys(["mask_token", "decoder_pos_embed", "decoder_blocks.0.norm1.weight"], torch.ones(3))
    whole = state_dict("harmonix_s.pth") | decoder
    wanted = bh.load_t1_encoder(REFERENCE / "harmonix_s.pth", heads=4)[1]
    assert_same_tree(bh.load_t1_encoder(saved({"model": whole}, tmp_path), heads=4)[1], wanted)
    with pytest.raises(fx.RuleError, match="register_token"):
        bh.load_t1_encoder(saved(whole | {"register_token": torch.ones(3)}, tmp_path), heads=4)


def without_tables():
    return [(name, tensor) for name, tensor in state_dict().items() if ".emb_" not in name]


@pytest.mark.parametrize("name", ["notes", "notes.safetensors", "notes.pth"])
def test_saving_replaces_only_a_saved_model(tmp_path, name):
    (tmp_path / name).write_text("notes")
    with pytest.raises(fx.CheckpointError, match="it exists, and is not"):
        bh.save_checkpoint(*jepa(), tmp_path / name)
    assert (tmp_path / name).read_text() == "notes"


@pytest.mark.parametrize("name", ["model", "model.safetensors", "model.pth"])
def test_a_small_model_does_not_replace_a_large_one(tmp_path, name):
    bh.save_checkpoint(*jepa(), tmp_path / name)
    before = (tmp_path / name).read_bytes()
    with pytest.raises(fx.CheckpointError, match="larger model"):
        bh.save_checkpoint(*bh.load_t1_encoder(REFERENCE / "harmonix_s.pth", heads=4), tmp_path / name)
    assert (tmp_path / name).read_bytes() == before


@pytest.mark.parametrize(
    "model",
    [
        bh.Classifier(
            width=8, depth=1, heads=2, tokens=3, latents=2, classes=1, head_widths=(5,), class_names=("a", "é")
        ),
        bh.Harmonizer(width=8, depth=2, heads=4, tokens=3, latents=2, without_bias=frozenset(["blocks_1.attn.qkv"])),
        bh.Classifier(width=8, depth=1, heads=2, tokens=3, latents=2, classes=1, regression=True),
    ],
    ids=["classifier", "harmonizer", "regression"],
)
@pytest.mark.parametrize("name", ["m.safetensors", "m.pth"])
def test_a_fresh_model_comes_back_with_its_heads_its_names_and_its_dtypes(tmp_path, model, name):
    random = np.random.default_rng(0)
    shapes = jax.eval_shape(model.init, jax.random.key(0), np.zeros((1, 3, 8)))
    variables = jax.tree.map(lambda leaf: random.normal(size=leaf.shape).astype(f"f{2 * min(leaf.ndim, 2)}"), shapes)
    for _ in range(2):
        bh.save_checkpoint(model, variables, tmp_path / name)
    load = bh.load_classifier if isinstance(model, bh.Classifier) else bh.load_harmonizer
    loaded, weights = load(tmp_path / name)
    assert loaded == model.clone(mlp_width=32)
    assert_same_tree(weights, variables)
    assert fx.read_state_dict(tmp_path / name)["blocks.0.norm1.bias"].dtype == np.float16


def test_a_model_is_saved_to_a_bucket(s3):
    bh.save_checkpoint(*jepa(), f"{s3.url}/model.safetensors", storage_options=s3.options)
    assert_same_tree(bh.load_jepa(f"{s3.url}/model.safetensors", GEOMETRY)[1], jepa()[1])
