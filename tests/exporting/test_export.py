"""The way back to PyTorch."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.torch
import torch
from flax import nnx
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from torch import nn

import fluximport as fx
from tests.layer_cases import CASES, PAIRS
from tests.rule_chains import random_case
from tests.support import assert_same_trees, normal, randomized


def zeros_like(weights):
    return {name: np.zeros_like(array) for name, array in weights.items()}


def shapes_of(weights):
    return {name: jax.ShapeDtypeStruct(array.shape, array.dtype) for name, array in weights.items()}


@pytest.mark.slow
def test_export_after_import_is_the_original_bit_for_bit(tmp_path):
    rng = np.random.default_rng(0)
    for at in range(200):
        weights, rules, _ = random_case(rng, lossless=True)
        path = tmp_path / [f"{at}.pt", f"{at}.safetensors"][at % 2]
        template = zeros_like(weights) if at % 3 else shapes_of(weights)
        fx.export_torch_ckpt(fx.import_torch_ckpt(weights, rules), path, rules, template=template)
        result = fx.read_state_dict(path)
        assert list(result) == list(weights)
        assert_same_trees(result, weights)


@pytest.mark.parametrize(("name", "api"), PAIRS)
def test_every_layer_comes_back_as_the_same_function(tmp_path, name, api):
    case = CASES[name]
    original, other = case.torch_model(), case.torch_model(seed=1)
    like = case.flax_model(api)[0]
    params = fx.import_torch_ckpt(original.state_dict(), case.always, like=like)
    like = like if api == "linen" else None
    fx.export_torch_ckpt(params, tmp_path / "m.pt", case.always, template=other.state_dict(), like=like)
    shapes = {name: tensor.to("meta") for name, tensor in other.state_dict().items()}
    fx.export_torch_ckpt(params, tmp_path / "meta.pt", case.always, template=shapes, like=like)
    assert (tmp_path / "meta.pt").read_bytes() == (tmp_path / "m.pt").read_bytes()
    other.load_state_dict(torch.load(tmp_path / "m.pt", weights_only=True, mmap=True), strict=True)
    np.testing.assert_allclose(case.expected(other), case.expected(original), atol=1e-5)


def exported(tmp_path, params, rules, template, **options):
    (tmp_path / "out.pt").unlink(missing_ok=True)
    fx.export_torch_ckpt(params, tmp_path / "out.pt", rules, template=template, **options)
    return torch.load(tmp_path / "out.pt", weights_only=True)


def test_what_the_model_does_not_hold_comes_from_the_template(tmp_path):
    template = {"a": torch.arange(5.0).half(), "b": torch.zeros(2), "ids": torch.arange(3)}
    rules = [fx.param("a", [fx.take([3, 0])]), fx.param("b", [fx.pad(3)]), fx.skip("ids")]
    with pytest.raises(fx.RuleError, match="the export would drop it"):
        exported(tmp_path, {"a": jnp.array([30.0, 10]), "b": jnp.array([1.0, 2, 3])}, rules, template)
    result = exported(tmp_path, {"a": jnp.array([30.0, 10]), "b": jnp.array([1.0, 2, 0])}, rules, template)
    expected = {"a": torch.tensor([10.0, 1, 2, 30, 4]).half(), "b": torch.tensor([1.0, 2]), "ids": torch.arange(3)}
    torch.testing.assert_close(dict(result), expected, rtol=0, atol=0)


def test_an_entry_that_was_taken_twice_goes_back_if_its_copies_agree(tmp_path):
    rules, template = [fx.param("a", [fx.take([2, 0, 2])])], {"a": torch.arange(3.0)}
    assert exported(tmp_path, {"a": jnp.array([7.0, 5, 7])}, rules, template)["a"].tolist() == [5, 1, 7]


def test_a_summed_bias_comes_back_in_the_input_bias(tmp_path):
    weights = randomized(nn.LSTM(3, 3)).state_dict()
    result = exported(tmp_path, fx.import_torch_ckpt(weights, [fx.lstm("")]), [fx.lstm("")], weights)
    assert torch.equal(result["bias_ih_l0"], weights["bias_ih_l0"] + weights["bias_hh_l0"])
    assert not result["bias_hh_l0"].any()


@pytest.mark.parametrize(
    ("params", "rules", "cause"),
    [
        ({"w": normal(2)}, [fx.param("w", [fx.apply(np.exp)])], "has no inverse"),
        ({"w": normal(2)}, [fx.param("w", [fx.take([0, 0])])], "takes index 0 twice"),
        ({"w": normal(3)}, [fx.param("w")], r"w \[2\] but w is \[3\]"),
        ({"w": normal(2), "adapter": normal(2)}, [fx.param("w"), fx.fresh("adapter")], "(?s)would be lost.*adapter"),
        ({"w": np.array([1e9, 0])}, [fx.param("w")], "overflows"),
    ],
)
def test_what_cannot_go_back_is_refused_and_nothing_is_written(tmp_path, params, rules, cause):
    with pytest.raises(fx.RuleError, match=cause):
        exported(tmp_path, params, rules, {"w": np.zeros(2, np.float16)})
    assert not list(tmp_path.iterdir())


def test_a_trained_bias_that_pytorch_lacks_is_refused(tmp_path):
    weights = nn.LSTM(3, 3, bias=False).state_dict()
    params = jax.tree.map(lambda leaf: leaf + 1, fx.import_torch_ckpt(weights, [fx.lstm("")]))
    with pytest.raises(fx.RuleError, match="bias=True"):
        exported(tmp_path, params, [fx.lstm("")], weights)


def test_a_fresh_head_is_exported_as_trained(tmp_path):
    model = nnx.Dict(head=nnx.Linear(2, 2, use_bias=False, rngs=nnx.Rngs(0)))
    result = exported(tmp_path, model, [fx.fresh("head")], {"head.weight": torch.zeros(2, 2)})
    np.testing.assert_array_equal(result["head.weight"], model.head.kernel[...].T)


def tied_model():
    model = randomized(nn.ModuleDict({"wte": nn.Embedding(3, 3), "head": nn.Linear(3, 3, bias=False)}))
    model.head.weight = model.wte.weight
    return model


@pytest.mark.parametrize("rule", [fx.skip("head"), fx.tie("head.weight", "wte.weight")], ids=repr)
def test_tied_weights_stay_tied(tmp_path, rule):
    result = exported(
        tmp_path, {"wte": {"embedding": normal(3, 3)}}, [rule, fx.embedding("wte")], tied_model().state_dict()
    )
    assert result["head.weight"].data_ptr() == result["wte.weight"].data_ptr()
    np.testing.assert_array_equal(result["head.weight"], normal(3, 3))


def test_a_safetensors_template_keeps_its_one_name_for_a_tie(tmp_path):
    safetensors.torch.save_model(model := tied_model(), template := tmp_path / "template.safetensors")
    fx.export_torch_ckpt(
        {"wte": {"embedding": normal(3, 3)}},
        out := tmp_path / "out.safetensors",
        [fx.embedding("wte")],
        template=template,
    )
    assert list(safetensors.torch.load_file(out)) == ["head.weight"]
    safetensors.torch.load_model(model, out)
    np.testing.assert_array_equal(model.wte.weight.detach(), normal(3, 3))


@pytest.mark.parametrize("template", [tied_model().state_dict(), {"wte.weight": torch.zeros(3, 3)}])
def test_tied_weights_that_drifted_apart_are_refused(tmp_path, template):
    rules = [fx.tie("head", "wte"), fx.embedding("wte"), fx.linear("head")]
    params = {"wte": {"embedding": normal(3, 3)}, "head": {"kernel": normal(3, 3).T}}
    np.testing.assert_array_equal(exported(tmp_path, params, rules, template)["wte.weight"], normal(3, 3))
    with pytest.raises(fx.RuleError, match="one tied tensor"):
        exported(tmp_path, params | {"head": {"kernel": normal(3, 3)}}, rules, template)


PADDED_TABLE = np.concatenate([np.zeros((1, 2048), np.float32), normal(2, 2048)])
COPIES = {
    "a table": (normal(3, 3), np.copy),
    "a table that starts with its padding row": (PADDED_TABLE, np.copy),
    "a bias": (normal(5), np.copy),
    "in another dtype": (normal(3, 3).astype(np.float16), np.float32),
    "transposed": (normal(3, 4), lambda array: array.T.copy()),
}


@pytest.mark.parametrize(("original", "copy"), COPIES.values(), ids=COPIES)
def test_a_skipped_copy_of_a_trained_weight_is_refused(tmp_path, original, copy):
    template, rules = {"w": original, "copy": copy(original)}, [fx.skip("copy"), fx.param("w")]
    with pytest.raises(fx.RuleError, match="it equals w, which has changed"):
        exported(tmp_path, {"w": original + 1}, rules, template)
    np.testing.assert_array_equal(exported(tmp_path, {"w": original}, rules, template)["copy"], copy(original))


def test_either_advice_about_a_skipped_copy_settles_it(tmp_path):
    template, trained = {"w": normal(3, 3), "copy": normal(3, 3)}, normal(3, 3) + 1
    tied = exported(tmp_path, {"w": trained}, [fx.tie("copy", "w"), fx.skip("copy"), fx.param("w")], template)
    np.testing.assert_array_equal(tied["copy"], trained)
    apart = exported(tmp_path, {"w": trained, "copy": normal(3, 3)}, [fx.param("*")], template)
    np.testing.assert_array_equal(apart["copy"], normal(3, 3))


def test_constant_tensors_that_are_equal_do_not_pass_for_tied(tmp_path):
    template = {"a": torch.zeros(4), "b": torch.zeros(4)}
    assert not exported(tmp_path, {"a": normal(4)}, [fx.param("a"), fx.skip("b")], template)["b"].any()


def test_a_stripped_prefix_is_put_back_and_a_selected_one_is_not(tmp_path):
    template = {"state_dict": {"module.body.w": torch.zeros(2), "module.v": torch.zeros(2)}}
    rules, params = [fx.param("*")], {"w": normal(2), "v": normal(2)}
    assert list(exported(tmp_path, params, rules, template, strip_prefix="body.")) == ["body.w", "v"]
    assert list(exported(tmp_path, {"w": normal(2)}, rules, template, select="body")) == ["w"]


def test_sharded_arrays_go_into_shards_with_an_index(tmp_path):
    weights = {f"l.{i}.weight": normal(8, 8, seed=i) for i in range(4)}
    rules = [fx.linear("l.*"), fx.stack("l.{i}", "l")]
    sharding = NamedSharding(Mesh(np.array(jax.devices()).reshape(2, 2, 2), ("a", "b", "c")), P("a", None, "b"))
    params = fx.import_torch_ckpt(weights, rules, sharding=sharding)
    fx.export_torch_ckpt(params, tmp_path / "out", rules, template=zeros_like(weights), max_shard_bytes=512)
    shards = [safetensors.torch.load_file(path) for path in (tmp_path / "out").glob("*.safetensors")]
    assert len(shards) == 2
    assert_same_trees({name: tensor.numpy() for shard in shards for name, tensor in shard.items()}, weights)
    assert_same_trees(fx.read_state_dict(tmp_path / "out" / "model.safetensors.index.json"), weights)


def test_a_key_bias_that_drifted_is_dropped_only_where_it_has_no_effect(tmp_path):
    case = CASES["attention with some biases"]
    original, (like, run) = case.torch_model(), case.flax_model("nnx")
    model = fx.import_torch_ckpt(original.state_dict(), like=like)
    model.layer.key.bias[...] = normal(2, 2)
    original.load_state_dict(exported(tmp_path, model, [], original.state_dict()))
    np.testing.assert_allclose(case.expected(original), run(model), atol=1e-5)
    model.layer.attention_fn = lambda *arguments, **options: None
    with pytest.raises(fx.RuleError, match="key bias"):
        exported(tmp_path, model, [], original.state_dict())


def test_a_doubtful_output_is_pointed_out(tmp_path):
    params, rules, template = {"w": normal(2)}, [fx.param("w")], {"body.w": torch.zeros(2)}
    with pytest.raises(fx.CheckpointError, match="end a file's name"):
        fx.export_torch_ckpt(params, tmp_path / "m.safetensor", rules, template=template)
    with pytest.raises(fx.CheckpointError, match="export_torch_ckpt"):
        fx.save_params(params, tmp_path / "m.pt")
    with pytest.warns(UserWarning, match="strip_prefix="):
        fx.export_torch_ckpt(params, tmp_path / "folder", rules, template=template, select="body")


def test_a_template_of_shapes_cannot_supply_what_is_skipped(tmp_path):
    with pytest.raises(fx.CheckpointError, match="No leaf gives v"):
        exported(tmp_path, {"w": normal(2)}, [fx.param("w"), fx.skip("v")], shapes_of({"w": normal(2), "v": normal(2)}))


@pytest.mark.parametrize("rule", [fx.skip("head"), fx.tie("head", "wte")], ids=repr)
def test_a_model_on_the_meta_device_keeps_its_ties(tmp_path, rule):
    with torch.device("meta"):
        model = nn.ModuleDict({"wte": nn.Embedding(3, 3), "head": nn.Linear(3, 3, bias=False)})
    model.head.weight = model.wte.weight
    result = exported(tmp_path, {"wte": {"embedding": normal(3, 3)}}, [rule, fx.embedding("wte")], model.state_dict())
    np.testing.assert_array_equal(result["head.weight"], normal(3, 3))


VIEWS = {
    "transposed": lambda w: w.t(),
    "rows": lambda w: w[1:3],
    "every other column": lambda w: w[:, ::2].t(),
    "flat": lambda w: w.view(-1),
    "diagonal": lambda w: w.diagonal(),
}


@pytest.mark.parametrize("saved", [False, True])
@pytest.mark.parametrize("trained", ["whole", "view"])
@pytest.mark.parametrize("view", VIEWS)
def test_a_weight_that_is_tied_through_a_view_follows_its_twin(tmp_path, view, trained, saved):
    whole = torch.randn(4, 4)
    template = live = {"whole": whole, "view": VIEWS[view](whole)}
    if saved:
        torch.save(live, template := tmp_path / "template.pt")
    new, rules = normal(*live[trained].shape), [fx.param(trained), fx.skip("whole" if trained == "view" else "view")]
    result = exported(tmp_path, {trained: new}, rules, template)
    live[trained].copy_(torch.tensor(new))
    torch.testing.assert_close(dict(result), live, rtol=0, atol=0)


def test_two_leaves_over_the_same_bytes_must_agree(tmp_path):
    whole = torch.randn(3, 3)
    template, rules = {"a": whole, "b": whole.t()}, [fx.param("*")]
    result = exported(tmp_path, {"a": normal(3, 3), "b": normal(3, 3).T}, rules, template)
    np.testing.assert_array_equal(result["b"], normal(3, 3).T)
    for other in (normal(3, 3), whole.t().numpy()):
        with pytest.raises(fx.RuleError, match="one tied tensor"):
            exported(tmp_path, {"a": normal(3, 3), "b": other}, rules, template)


def test_views_of_one_storage_that_share_no_trained_byte_are_independent(tmp_path):
    whole = torch.randn(3, 4)
    template = {"left": whole[:, :2], "right": whole[:, 2:], "whole": whole}
    rules = [fx.param("left"), fx.param("whole", [fx.take([3], 1)]), fx.skip("right")]
    result = exported(tmp_path, {"left": normal(3, 2), "whole": normal(3, 1)}, rules, template)
    whole[:, :2], whole[:, 3:] = torch.tensor(normal(3, 2)), torch.tensor(normal(3, 1))
    torch.testing.assert_close(dict(result), template, rtol=0, atol=0)


def test_training_that_rounding_erases_is_refused_and_dtype_keeps_it(tmp_path):
    template = {"w": torch.randn(64, 64).bfloat16(), "head": torch.zeros(4), "ids": torch.arange(2)}
    base, rules = template["w"].float().numpy(), [fx.skip("ids"), fx.param("*")]
    params = {"w": base + 1e-5 * normal(64, 64), "head": 100 * normal(4)}
    with pytest.raises(fx.RuleError, match=r"rounding to bfloat16 returns about (9\d|100)% .* dtype='float32'"):
        exported(tmp_path, params, rules, template)
    assert exported(tmp_path, params, rules, template, dtype="bfloat16")["w"].dtype == torch.bfloat16
    result = exported(tmp_path, params, rules, template, dtype="float32")
    np.testing.assert_array_equal(result["w"], params["w"], strict=True)
    assert result["ids"].dtype == torch.int64
    # Neither an untrained model nor a large change is refused.
    for step in (0, 0.1):
        exported(tmp_path, params | {"w": base + step * normal(64, 64)}, rules, template)


def test_rounding_is_seen_when_only_the_last_rows_were_trained(tmp_path):
    template = {"w": torch.randn(600, 128).bfloat16()}
    trained = template["w"].float().numpy()
    trained[-2:] *= 1.0005
    with pytest.raises(fx.RuleError, match="rounding to bfloat16"):
        exported(tmp_path, {"w": trained}, [fx.param("w")], template)


def test_a_template_of_shapes_cannot_show_that_rounding_is_harmless(tmp_path):
    template, rules = {"w": jax.ShapeDtypeStruct((8,), jnp.bfloat16)}, [fx.param("w")]
    with pytest.raises(fx.RuleError, match="no values to tell by"):
        exported(tmp_path, {"w": normal(8)}, rules, template)
    rounded = normal(8).astype(jnp.bfloat16).astype(np.float32)
    np.testing.assert_array_equal(exported(tmp_path, {"w": rounded}, rules, template)["w"].float(), rounded)


def test_a_state_dict_goes_under_a_key_with_text_beside_it(tmp_path):
    def export(value, path=tmp_path / "m.pt", template=None):
        params = {"w": np.full(2, value, np.float32)}
        options = {"template": template or params, "output_key": "model", "metadata": {"note": str(value)}}
        fx.export_torch_ckpt(params, path, [fx.param("w")], **options)

    for value, template in ((1, None), (2, None), (3, tmp_path / "m.pt")):
        export(value, template=template)
        loaded = torch.load(tmp_path / "m.pt", weights_only=True)
        assert (loaded["model"]["w"].tolist(), loaded["note"]) == ([value] * 2, str(value))
    for old, cause in (({"epoch": 3}, "nothing else in it"), ({"model": {"big": torch.ones(9)}}, "larger model")):
        torch.save(loaded | old, tmp_path / "m.pt")
        with pytest.raises(fx.CheckpointError, match=cause):
            export(4)
    with pytest.raises(fx.CheckpointError, match="no place for output_key"):
        export(4, tmp_path / "m.safetensors")


def test_an_inverse_runs_again_only_if_nothing_else_shows_what_rounding_erases(tmp_path):
    calls = []
    step = fx.apply(np.negative, lambda w: calls.append(w) or -w)
    template = {"a": torch.randn(64).bfloat16(), "b": torch.randn(64).bfloat16()}
    rules = [fx.param("a", [step]), fx.param("b")]
    base = {"a": -template["a"].float().numpy(), "b": template["b"].float().numpy()}
    trained = {name: array + 1e-5 for name, array in base.items()}
    exported(tmp_path, trained, rules, template, dtype="float32")
    with pytest.raises(fx.RuleError, match="rounding to bfloat16"):
        exported(tmp_path, trained, rules, template)
    assert len(calls) == 1
    with pytest.raises(fx.RuleError, match="rounding to bfloat16"):
        exported(tmp_path, base | {"a": trained["a"]}, rules, template)


def test_arithmetic_in_a_rule_does_not_pass_for_training(tmp_path):
    template = {"w": (0.1 * torch.randn(256)).bfloat16()}
    rules = [fx.param("w", [fx.apply(lambda w: w.astype(np.float32) * 3.3, lambda w: w / 3.3)])]
    assert torch.equal(exported(tmp_path, fx.import_torch_ckpt(template, rules), rules, template)["w"], template["w"])


@pytest.mark.parametrize(
    ("rule", "leaf", "expected"),
    [
        (fx.param("w", [fx.transpose()]), normal(5, 7), normal(5, 7).T),
        (fx.param("w", [fx.pad(6), fx.transpose()]), normal(4, 6), normal(4, 6).T),
        (fx.param("w", [fx.pad(None), fx.offset(1)]), np.ones((6, 4), np.float32), np.zeros((6, 4))),
        (fx.param("w", [fx.take(slice(0, 3))]), normal(3, 4), normal(3, 4)),
        (fx.param("w", [fx.rearrange("(n h) d -> d n h", h=2)]), normal(4, 3, 2), normal(4, 3, 2).reshape(4, 6).T),
    ],
    ids=["both axes", "padded", "padded to the leaf", "cut", "heads"],
)
def test_resize_gives_a_tensor_and_its_tie_the_parameters_size(tmp_path, rule, leaf, expected):
    template = dict.fromkeys(["w", "tied"], torch.zeros(4, 4))
    result = exported(tmp_path, {"w": leaf}, [rule, fx.skip("tied")], template, resize=True)
    np.testing.assert_array_equal(result["w"], expected)
    assert result["tied"].data_ptr() == result["w"].data_ptr()


def test_resize_reaches_stacked_layers_and_leaves_fused_ones_whole(tmp_path):
    template = {"l.0.w": normal(2), "l.1.w": normal(2, seed=1), "qk": normal(4)}
    rules = [fx.split("qk", ["q", "k"]), fx.skip("k"), fx.param("**"), fx.stack("l.{i}", "l")]
    result = exported(tmp_path, {"l": {"w": normal(2, 3)}, "q": normal(2)}, rules, template, resize=True)
    np.testing.assert_array_equal(result["l.1.w"], normal(2, 3)[1])
    np.testing.assert_array_equal(result["qk"], [*normal(2), *normal(4)[2:]])
    with pytest.raises(fx.RuleError, match=r"q \[2\] but q is \[3\]"):
        exported(tmp_path, {"l": {"w": normal(2, 3)}, "q": normal(3)}, rules, template, resize=True)


def test_resize_changes_neither_the_number_of_layers_nor_a_tensor_that_overlaps_another(tmp_path):
    template, rules = {"l.0.w": normal(2), "l.1.w": normal(2, seed=1)}, [fx.param("**"), fx.stack("l.{i}", "l")]
    for layers in (1, 3):
        with pytest.raises(fx.RuleError, match="2 blocks to stack"):
            exported(tmp_path, {"l": {"w": normal(layers, 2)}}, rules, template, resize=True)
    whole, rules = torch.randn(4, 2), [fx.param("whole"), fx.skip("rows")]
    with pytest.raises(fx.RuleError, match=r"whole \[4, 2\] but whole is \[5, 2\]"):
        exported(tmp_path, {"whole": normal(5, 2)}, rules, {"whole": whole, "rows": whole[1:]}, resize=True)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("suffix", [".pt", ".pth", ".bin", ".ckpt", ".tar"])
def test_each_of_pytorchs_endings_gives_a_file_that_it_loads(tmp_path, suffix):
    fx.export_torch_ckpt({"w": normal(2)}, tmp_path / f"m{suffix}", [fx.param("w")], template={"w": torch.zeros(2)})
    np.testing.assert_array_equal(torch.load(tmp_path / f"m{suffix}")["w"], normal(2))


def test_a_batch_norms_counter_is_copied_from_the_template_or_else_zero(tmp_path):
    template, rules = nn.BatchNorm1d(2).state_dict() | {"num_batches_tracked": torch.tensor(7)}, [fx.batch_norm("")]
    params, empty = fx.import_torch_ckpt(template, rules), {name: t.to("meta") for name, t in template.items()}
    assert [exported(tmp_path, params, rules, each)["num_batches_tracked"] for each in (template, empty)] == [7, 0]


def test_a_part_goes_back_into_the_whole_model(tmp_path):
    template = {"model.encoder.w": torch.zeros(2), "model.decoder.w": torch.ones(2)}
    rules = [fx.param("w"), fx.skip("model.decoder")]
    result = exported(tmp_path, {"w": normal(2)}, rules, template, strip_prefix="model.encoder")
    torch.testing.assert_close(dict(result), template | {"model.encoder.w": torch.tensor(normal(2))}, rtol=0, atol=0)


def test_rules_that_tie_also_export_a_model_whose_head_is_its_own(tmp_path):
    template = {"wte.weight": normal(3, 2), "head.weight": normal(3, 2, seed=1)}
    rules = [fx.tie("head.weight", "wte.weight"), fx.embedding("wte"), fx.linear("head")]
    result = exported(tmp_path, fx.import_torch_ckpt(template, rules), rules, template)
    assert_same_trees({name: tensor.numpy() for name, tensor in result.items()}, template)
