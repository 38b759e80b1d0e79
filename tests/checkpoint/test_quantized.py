import json
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch
import torch

import fluximport as fx
from fluximport.cli.main import main
from tests.checkpoint.packed_samples import (
    QUANTIZED,
    assert_close,
    copied,
    edit_json,
    edit_tensors,
    expected,
    renamed,
    without,
)
from tests.support import by_path

SAMPLES = sorted(path.name for path in QUANTIZED.iterdir())
Q = "model.layers.0.self_attn.q_proj"
WEIGHTS = "config_groups.group_0.weights"


@pytest.mark.parametrize("name", SAMPLES)
def test_a_sample_matches_its_library_whole_and_in_any_region(name):
    wanted, random = expected(QUANTIZED / name), np.random.default_rng(0)
    with fx.open_checkpoint(QUANTIZED / name, dequantize="float32") as checkpoint:
        assert_close(checkpoint, wanted)
        for key in filter(checkpoint.note, checkpoint):
            whole = np.asarray(checkpoint[key])
            assert whole.dtype == np.float32
            for _ in range(6):
                ends = [sorted(random.choice(size + 1, 2, replace=False)) for size in whole.shape]
                index = tuple(slice(start, stop, random.integers(1, 3)) for start, stop in ends)
                np.testing.assert_array_equal(checkpoint[key][index], whole[index])


@pytest.mark.parametrize("name", SAMPLES)
def test_true_gives_the_models_dtype_and_any_cast_rounds_once(name):
    config = json.loads((QUANTIZED / name / "config.json").read_text())
    wide = fx.read_state_dict(QUANTIZED / name, dequantize=jnp.float32)
    with fx.open_checkpoint(QUANTIZED / name, dequantize=True) as checkpoint:
        for key in filter(checkpoint.note, checkpoint):
            assert checkpoint[key].dtype.name == config.get("dtype", config.get("torch_dtype"))
            for dtype in (checkpoint[key].dtype, jnp.bfloat16, np.float16, np.float32):
                assert checkpoint[key].read(dtype).tobytes() == wide[key].astype(dtype).tobytes()


def test_float64_is_the_exact_product():
    stored = safetensors.torch.load_file(QUANTIZED / "fp8_block/model.safetensors")
    scales = stored[f"{Q}.weight_scale_inv"].double().repeat_interleave(32, 0).repeat_interleave(32, 1)
    dense = fx.read_state_dict(QUANTIZED / "fp8_block", dequantize="float64")[f"{Q}.weight"]
    np.testing.assert_array_equal(dense, stored[f"{Q}.weight"].double() * scales)


@pytest.mark.parametrize(
    "name", ["awq_int4", "bnb_nf4_double", "ct_int4_asym", "ct_nvfp4", "fp8_block_ragged", "gptq_int4_desc_act"]
)
@pytest.mark.parametrize("spec", [jax.P("x"), jax.P(None, "x")], ids=["inputs", "outputs"])
def test_shards_cut_through_groups_and_words(name, spec):
    sharding = jax.NamedSharding(jax.make_mesh((8,), ("x",)), spec)
    rules = [fx.skip("**.bias"), fx.linear("*_proj")]
    options = {"dequantize": True, "select": "model.layers.0.self_attn", "dtype": np.float32}
    params = by_path(fx.import_torch_ckpt(QUANTIZED / name, rules, sharding=sharding, **options))
    wanted = expected(QUANTIZED / name)
    kernels = {f"params/{p}_proj/kernel": wanted[f"model.layers.0.self_attn.{p}_proj.weight"].T for p in "qk"}
    assert_close(params, kernels)
    assert all(leaf.sharding == sharding for leaf in params.values())


def test_without_the_option_the_stored_tensors_are_read_whatever_the_config(tmp_path):
    folder = copied(QUANTIZED / "gptq_int4", tmp_path)
    with fx.open_checkpoint(folder, select=Q) as checkpoint:
        assert checkpoint["qweight"].dtype == np.int32
        assert {name: (parts[0], len(parts)) for name, parts in checkpoint._packed.items()} == {
            "weight": ("qweight", 4)
        }
    (folder / "config.json").write_text("{")
    assert fx.read_state_dict(folder).keys() == safetensors.torch.load_file(folder / "model.safetensors").keys()
    assert main(["inspect", str(folder)]) == 0
    with pytest.raises(fx.CheckpointError, match=r"config\.json is not valid JSON"):
        fx.open_checkpoint(folder, dequantize=True)


def test_a_dense_checkpoint_is_left_as_it_is():
    state = {"fc.weight": np.ones((2, 2), np.float16), "attn.bias": np.ones((1, 2, 2), np.uint8)}
    read = fx.read_state_dict(state, dequantize="float32")
    assert {name: array.dtype for name, array in read.items()} == {name: array.dtype for name, array in state.items()}


def test_a_dense_file_beside_a_quantized_model_is_left_as_it_is():
    folder = QUANTIZED / "awq_int4"
    assert_close(fx.read_state_dict(folder / "expected.safetensors", dequantize=True), expected(folder))


@pytest.mark.parametrize("name", SAMPLES)
def test_an_import_that_would_lose_packed_weights_names_the_option(name):
    dense = {key: values for key, values in expected(QUANTIZED / name).items() if values.ndim > 1}
    like = {key: jax.ShapeDtypeStruct(values.shape, np.float32) for key, values in dense.items()}
    with pytest.raises(fx.RuleError, match="dequantize="):
        fx.plan_import(QUANTIZED / name, [fx.param(key) for key in dense], like=like, unused="ignore", missing="keep")


def test_it_combines_with_key_select_and_an_open_checkpoint(tmp_path):
    folder = copied(QUANTIZED / "ct_mixed", tmp_path)
    stored = safetensors.torch.load_file(folder / "model.safetensors")
    torch.save(
        {"ema": {f"module.{name}": t for name, t in stored.items()}, "model": {"w": torch.ones(1)}}, folder / "a.pt"
    )
    wanted = {"weight": expected(folder)["k_proj.weight"]}
    assert_close(fx.read_state_dict(folder / "a.pt", key="ema", select="k_proj", dequantize="float32"), wanted)
    # The config's targets are full names, which the open checkpoint no longer shows.
    with fx.open_checkpoint(folder / "a.pt", key="ema", select="k_proj") as narrow:
        dense = fx.open_checkpoint(narrow, dequantize=True)
        assert_close(dense, wanted)
        assert dense.original_names == {"weight": "module.k_proj.weight"}
        assert_close(fx.open_checkpoint(dense, key="ema"), expected(folder))
        assert "weight_packed" in narrow


def test_shards_on_a_server_with_a_nested_config(server):
    stored = safetensors.torch.load_file(QUANTIZED / "gptq_int4/model.safetensors")
    homes = {name: f"model-{at % 3}.safetensors" for at, name in enumerate(stored)}
    for file in set(homes.values()):
        server.files[f"/m/{file}"] = safetensors.torch.save({n: t for n, t in stored.items() if homes[n] == file})
    server.files["/m/model.safetensors.index.json"] = json.dumps({"weight_map": homes}).encode()
    config = json.loads((QUANTIZED / "gptq_int4/config.json").read_text())
    server.files["/m/config.json"] = json.dumps({"text_config": config, "dtype": None}).encode()
    with fx.open_checkpoint(f"{server.url}/m", dequantize=True) as checkpoint:
        assert checkpoint[f"{Q}.weight"].dtype == np.float16
        assert_close(checkpoint, expected(QUANTIZED / "gptq_int4"))


@pytest.mark.parametrize(
    ("name", "settings", "change"),
    [
        ("fp8_block", {"weight_block_size": [32.0, 32.0]}, dict),
        ("gptq_int4", {"bits": 4.0}, without("g_idx")),
        ("ct_fp8_channel", {"quant_method": "fp8"}, dict),
        ("ct_fp8_tensor", {"quant_method": "fp8"}, dict),
        ("awq_int4", {"version": "GEMM", "modules_to_not_convert": ["q"]}, dict),
        ("ct_int8_unpacked", {}, lambda t: t | {f"{Q}.weight_zero_point": torch.zeros(96, 1, dtype=torch.int8)}),
        ("ct_int4", {"kv_cache_scheme": {"num_bits": 8}}, lambda t: t | {"model.attn.k_scale": torch.ones(1)}),
    ],
)
def test_other_spellings_give_the_same_weights(name, settings, change, tmp_path):
    folder = copied(QUANTIZED / name, tmp_path)
    edit_json(folder / "config.json", "quantization_config", **settings)
    edit_tensors(folder / "model.safetensors", change)
    assert_close(fx.read_state_dict(folder, dequantize="float32"), expected(folder))


@pytest.mark.parametrize(
    ("name", "section", "settings", "message"),
    [
        ("gptq_int4", "", {"quant_method": "hqq"}, 'quant_method is "hqq"'),
        ("gptq_int4", "", {"quant_method": "awq", "format": None}, "g_idx is no part"),
        ("gptq_int4", "", {"quant_method": "mxfp4"}, "is no part"),
        ("gptq_int4", "", {"checkpoint_format": "gptq_v2"}, "gptq_v2"),
        ("gptq_int4", "", {"format": "marlin"}, "marlin"),
        ("gptq_int4", "", {"bits": 3}, "bits is 3"),
        ("gptq_int4", "", {"bits": 8}, r"scales is float16\[2, 96\].* the shape \[1, 96\]"),
        ("gptq_int4", "", {"group_size": -1}, "scales is"),
        ("gptq_int4", "", {"group_size": 0}, "group_size is 0"),
        ("gptq_int4_desc_act", "", {"desc_act": False}, "out of order"),
        ("awq_int4", "", {"version": "gemv"}, "gemv"),
        ("awq_int4", "", {"zero_point": False}, "zero_point"),
        ("awq_int4", "", {"modules_to_not_convert": [Q]}, "modules_to_not_convert"),
        ("fp8_block", "", {"weight_block_size": [128, 128]}, "weight_scale_inv is"),
        ("fp8_block", "", {"weight_block_size": None}, "weight_scale_inv is"),
        ("fp8_block", "", {"weight_block_size": [32]}, "two positive whole numbers"),
        ("fp8_block", "", {"expert_dtype": "fp4"}, "expert_dtype"),
        ("fp8_block", "", {"fmt": "e5m2"}, "float8_e5m2"),
        ("bnb_fp4", "", {"bnb_4bit_quant_type": "nf4"}, "bitsandbytes__fp4"),
        ("bnb_fp4", "", {"load_in_8bit": True}, "exactly one"),
        ("ct_int4", "", {"format": "marlin-24"}, "marlin-24"),
        ("ct_int4", "", {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24-bitmask"),
        ("ct_int4", "", {"transform_config": {"config_groups": {}}}, "transform_config"),
        ("ct_int4", "", {"ignore": ["re:.*q_proj"]}, "under ignore"),
        ("ct_int4", "", {"ignore": ["re:("]}, "bad regular expression"),
        ("ct_int4", "config_groups.group_0", {"targets": ["re:.*mlp"]}, "none of the config's groups"),
        ("ct_int4", WEIGHTS, {"num_bits": 8}, "weight_shape"),
        ("ct_int4", WEIGHTS, {"group_size": 16}, "weight_scale is"),
        ("ct_int4", WEIGHTS, {"actorder": "group"}, "actorder"),
        ("ct_int4", WEIGHTS, {"symmetric": False}, "weight_zero_point is missing"),
        ("ct_int4_asym", WEIGHTS, {"symmetric": True}, "symmetric is true"),
        ("ct_fp8_channel", WEIGHTS, {"strategy": "tensor"}, "weight_scale is"),
    ],
)
def test_a_config_that_is_unsupported_or_wrong_is_refused_by_name(name, section, settings, message, tmp_path):
    folder = copied(QUANTIZED / name, tmp_path)
    edit_json(folder / "config.json", f"quantization_config.{section}", **settings)
    with pytest.raises(fx.CheckpointError, match=message) as raised:
        fx.read_state_dict(folder, dequantize=True)
    assert str(folder) in str(raised.value)


@pytest.mark.parametrize("name", SAMPLES)
def test_each_tensor_of_a_weight_is_needed(name, tmp_path):
    folder = copied(QUANTIZED / name, tmp_path)
    stored = safetensors.torch.load_file(QUANTIZED / name / "model.safetensors")
    with fx.open_checkpoint(QUANTIZED / name) as checkpoint:
        parts = next(iter(checkpoint._packed.values()))
    for part in parts:
        if not part.endswith("weight_format") and not (part.endswith("g_idx") and name != "gptq_int4_desc_act"):
            safetensors.torch.save_file({n: t for n, t in stored.items() if n != part}, folder / "model.safetensors")
            with pytest.raises(fx.CheckpointError, match="is missing") as raised:
                fx.open_checkpoint(folder, dequantize=True)
            assert part in str(raised.value)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("ct_int4", lambda t: t | {f"{Q}.weight_g_idx": torch.zeros(96, dtype=torch.int32)}, "weight_g_idx"),
        ("ct_nvfp4", renamed("weight_global_scale", "weight_scale_2"), "weight_scale_2"),
        ("fp8_block", lambda t: t | {f"{Q}.weight": t[f"{Q}.weight"].bfloat16()}, "q_proj.weight is bfloat16"),
        ("fp8_block", without("_proj"), "no tensor is quantized"),
        ("bnb_int8", lambda t: t[f"{Q}.weight_format"].fill_(2), "weight_format"),
        ("bnb_fp4", lambda t: t[f"{Q}.weight.quant_state.bitsandbytes__fp4"].fill_(65), "not valid JSON"),
        ("gptq_int4_desc_act", lambda t: t[f"{Q}.g_idx"].fill_(3), "a group that has no scale"),
        ("gptq_int4_desc_act", lambda t: t[f"{Q}.g_idx"].fill_(-1), "a group that has no scale"),
    ],
)
def test_tensors_that_contradict_the_config_are_refused(name, change, message, tmp_path):
    folder = copied(QUANTIZED / name, tmp_path)
    edit_tensors(folder / "model.safetensors", change)
    with pytest.raises(fx.CheckpointError, match=message):
        fx.read_state_dict(folder, dequantize=True)


def test_codes_without_a_config_are_refused():
    stored = safetensors.torch.load_file(QUANTIZED / "fp8_block/model.safetensors")
    with pytest.raises(fx.CheckpointError, match="no quantization_config"):
        fx.open_checkpoint(stored, dequantize=True)


@pytest.mark.parametrize("value", ["int8", "yes", 1, np.int32])
def test_the_option_is_true_or_a_floating_dtype(value):
    with pytest.raises(TypeError, match="dequantize="):
        fx.open_checkpoint({}, dequantize=value)


def test_a_weight_that_overflows_its_dtype_is_an_error(tmp_path):
    folder = copied(QUANTIZED / "fp8_block", tmp_path)
    edit_tensors(folder / "model.safetensors", lambda t: t[f"{Q}.weight_scale_inv"].fill_(1000))
    with pytest.raises(fx.RuleError, match=r"q_proj\.weight.*overflows"):
        fx.read_state_dict(folder, dequantize="float16")


def test_a_weight_of_many_tiles_needs_little_more_memory_than_its_result(tmp_path):
    codes, scales = torch.randn(2000, 4100).to(torch.float8_e4m3fn), torch.rand(16, 33)
    safetensors.torch.save_file({"fc.weight": codes, "fc.weight_scale_inv": scales}, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text('{"quantization_config": {"quant_method": "fp8"}}')
    wanted = codes.float() * scales.repeat_interleave(128, 0).repeat_interleave(128, 1)[:2000, :4100]
    with fx.open_checkpoint(tmp_path, dequantize="float32") as checkpoint:
        tracemalloc.start()
        try:
            for start in range(0, 2000, 500):
                assert np.array_equal(checkpoint["fc.weight"][start : start + 50], wanted[start : start + 50])
            assert tracemalloc.get_traced_memory()[1] < wanted.nbytes / 4
        finally:
            tracemalloc.stop()
        assert np.array_equal(checkpoint["fc.weight"].transpose((1, 0)).read(), wanted.T)


def test_the_commands_show_the_scheme_and_take_the_option(tmp_path, capsys):
    source = str(QUANTIZED / "gptq_int4")
    assert main(["inspect", source]) == 0
    assert "Stored as gptq, 4 bits, groups of 32. Pass --dequantize" in capsys.readouterr().out
    assert main(["inspect", source, "--json", "--dequantize"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["quantization"] == "gptq, 4 bits, groups of 32"
    assert report["tensors"][f"{Q}.weight"]["shape"] == [96, 96]
    (tmp_path / "rules.py").write_text("import fluximport as fx\nRULES = [fx.linear('q_proj')]")
    options = ["--dequantize", "float32", "--select", Q.removesuffix(".q_proj"), "--unused", "ignore"]
    assert (
        main(["convert", source, str(tmp_path / "out.safetensors"), "--rules", str(tmp_path / "rules.py"), *options])
        == 0
    )
    wanted = {"params/q_proj/kernel": expected(QUANTIZED / "gptq_int4")[f"{Q}.weight"].T}
    assert_close(by_path(fx.load_params(tmp_path / "out.safetensors")), wanted)


def test_dtype_options_take_pytorchs_dtypes():
    folder = QUANTIZED / SAMPLES[0]
    assert_close(fx.read_state_dict(folder, dequantize=torch.float32), expected(folder))
    imported = fx.import_torch_ckpt({"w": np.float32([1.5])}, [fx.param("w")], dtype=torch.bfloat16)
    assert imported["params"]["w"].dtype == jnp.bfloat16


def test_without_a_dtype_in_the_config_most_of_the_floating_values_decide(tmp_path):
    folder = copied(QUANTIZED / "fp8_block", tmp_path)
    edit_json(folder / "config.json", dtype=None, torch_dtype=None)
    edit_tensors(folder / "model.safetensors", lambda t: t | {"large": torch.ones(100_000).half()})
    assert fx.read_state_dict(folder, dequantize=True)[f"{Q}.weight"].dtype == np.float16


def test_the_scale_of_an_activation_is_dropped_and_dense_tensors_keep_their_dtype(tmp_path):
    folder = copied(QUANTIZED / "fp8_block", tmp_path)
    added = {f"{Q}.input_scale": torch.ones(1), "dense": torch.ones(2).half()}
    edit_tensors(folder / "model.safetensors", lambda t: t | added)
    read = fx.read_state_dict(folder, dequantize="float32")
    assert read.pop("dense").dtype == np.float16
    assert_close(read, expected(folder))


@pytest.mark.parametrize("bits", [2, 4, 8])
@pytest.mark.parametrize("quantizer", [None, ["optimum:1.24.0", "auto_gptq:0.7.1"], ["gptqmodel:5.0.0"], "gptqmodel:1"])
def test_gptq_zero_points_of_every_value(bits, quantizer, tmp_path):
    def packed(values):
        fields = values.reshape(len(values), -1, 32 // bits).astype(np.uint32)
        return (fields << np.arange(0, 32, bits, dtype=np.uint32)).sum(-1, dtype=np.uint32)

    rng, top = np.random.default_rng(0), 2**bits - 1
    codes, scales = rng.integers(top + 1, size=(64, 32)), rng.random((2, 32), np.float32)
    zeros = rng.choice([0, 0, 1, top // 2, top // 2 + 1, top], (2, 32))
    is_whole_word = "gptqmodel" in str(quantizer)
    qzeros = packed(zeros) - packed(np.ones_like(zeros)) if is_whole_word else packed((zeros - 1) & top)
    stored = {"fc.qweight": packed(codes.T).T.copy().view("i4"), "fc.qzeros": qzeros.view("i4"), "fc.scales": scales}
    safetensors.numpy.save_file(stored, tmp_path / "model.safetensors")
    config = {"quant_method": "gptq", "bits": bits, "group_size": 32, "sym": False, "meta": {"quantizer": quantizer}}
    (tmp_path / "config.json").write_text(json.dumps({"quantization_config": config}))
    wanted = (codes - zeros.repeat(32, 0)) * scales.repeat(32, 0)
    assert_close(fx.read_state_dict(tmp_path, dequantize="float32"), {"fc.weight": wanted.T})


BLOCKS = {"quant_method": "fp8", "weight_block_size": [4, 4]}
EXPONENTS = torch.tensor([[120, 127, 130], [125, 126, 129]], dtype=torch.uint8)


@pytest.mark.parametrize(
    ("config", "others"),
    [
        (BLOCKS | {"scale_fmt": "ue8m0"}, {"fc.weight_scale_inv": EXPONENTS}),
        (BLOCKS | {"scale_fmt": "ue8m0"}, {"fc.scale": EXPONENTS.view(torch.float8_e8m0fnu)}),
        (BLOCKS, {"fc.weight_scale": torch.tensor([0.3])}),
        (None, {"fc.scale_weight": torch.tensor(0.3), "fc.scale_input": torch.ones(()), "scaled_fp8": torch.ones(0)}),
        (None, {"fc.weight_scale": torch.arange(8.0)[:, None], "fc.comfy_quant": torch.ones(9, dtype=torch.uint8)}),
    ],
    ids=["bytes", "named scale", "one scale among blocks", "no config", "no config, by row"],
)
def test_fp8_variants_match_transformers(config, others, tmp_path):
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    codes = torch.randn(8, 12).to(torch.float8_e4m3fn)
    plain = {"norm.scale": torch.rand(3), "norm.weight": torch.rand(3)}
    safetensors.torch.save_file({"fc.weight": codes} | others | plain, tmp_path / "model.safetensors")
    if config:
        (tmp_path / "config.json").write_text(json.dumps({"quantization_config": config}))
    dense = Fp8Dequantize(None)._dequantize_one(codes, next(iter(others.values())), torch.float32)
    assert_close(fx.read_state_dict(tmp_path, dequantize="float32"), {"fc.weight": dense} | plain)
    with pytest.raises(fx.RuleError, match="dequantize="):
        fx.import_torch_ckpt(tmp_path, [fx.linear("fc")], unused="ignore")


@pytest.mark.parametrize(
    ("others", "message"),
    [
        ({"fc.weight_scale_inv": EXPONENTS}, "is uint8"),
        ({"fc.scale": torch.ones(1), "fc.weight_scale": torch.ones(1)}, "no part of that scheme"),
    ],
)
def test_fp8_scales_that_are_unclear_are_refused(others, message, tmp_path):
    stored = {"fc.weight": torch.ones(8, 12).to(torch.float8_e4m3fn)} | others
    safetensors.torch.save_file(stored, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps({"quantization_config": BLOCKS}))
    with pytest.raises(fx.CheckpointError, match=message):
        fx.open_checkpoint(tmp_path, dequantize=True)


def test_a_damaged_config_does_not_let_packed_weights_be_dropped(tmp_path):
    folder = copied(QUANTIZED / "gptq_int4", tmp_path)
    (folder / "config.json").write_text("{")
    with pytest.raises(fx.RuleError, match="is quantized"):
        fx.import_torch_ckpt(folder, [fx.param(f"{Q}.bias"), fx.param(f"{Q}.weight")], unused="ignore")
