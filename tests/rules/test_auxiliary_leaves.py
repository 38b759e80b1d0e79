"""Codes beside their scales, and LoRA factors beside their base."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import peft
import pytest
import safetensors.torch
import torch
from flax import nnx
from hypothesis import given, settings
from hypothesis import strategies as st

import fluximport as fx
from fluximport.rules.auxiliary.scales import TiledScales
from fluximport.rules.values import Value
from fluximport.tensors import from_array
from tests.checkpoint.packed_samples import LORA, QUANTIZED, assert_close, expected
from tests.support import by_path, normal, randomized, shapes

ATTENTION = "model.layers.0.self_attn"
SYMMETRIC = [
    "bnb_int8",
    "ct_fp8_channel",
    "ct_fp8_tensor",
    "ct_int4",
    "ct_int8",
    "ct_int8_unpacked",
    "fp8_block",
    "gptq_int4",
]


def product(codes, scales):
    """The dense weight, from the shapes alone."""
    codes, scales = np.asarray(codes), np.asarray(scales)
    for axis, (size, count) in enumerate(zip(codes.shape, scales.shape, strict=True)):
        assert size % count == 0
        scales = np.repeat(scales, size // count, axis)
    return codes.astype(np.float32) * scales.astype(np.float32)


def dense(params):
    leaves = by_path(params)
    return {
        path: product(leaf, leaves[f"{path}_scale"]) if f"{path}_scale" in leaves else leaf
        for path, leaf in leaves.items()
        if not path.endswith("_scale")
    }


@pytest.mark.parametrize("name", SYMMETRIC)
@pytest.mark.parametrize("dequantize", [False, True])
def test_multiplying_with_codes_and_scales_gives_the_dense_layer(name, dequantize):
    rules = [fx.linear("*_proj"), fx.quantized("**")]
    layer = fx.import_torch_ckpt(QUANTIZED / name, rules, select=ATTENTION, dequantize=dequantize)["params"]["k_proj"]
    assert layer["kernel"].dtype == (jnp.float8_e4m3fn if "fp8" in name else np.int8)
    assert layer["kernel_scale"].size <= layer["kernel"].size // 32
    x = normal(5, 96)
    wanted = x @ expected(QUANTIZED / name)[f"{ATTENTION}.k_proj.weight"].T
    groups, blocks = layer["kernel_scale"].shape
    codes = layer["kernel"].astype(np.float32).reshape(groups, -1, blocks, 32 // blocks)
    y = jnp.einsum("ngi,gibo,gb->nbo", x.reshape(5, groups, -1), codes, layer["kernel_scale"].astype(np.float32))
    assert_close({"y": y.reshape(5, 32)}, {"y": wanted})


@pytest.mark.parametrize("name", ["ct_fp8_channel", "ct_fp8_tensor", "fp8_block", "gptq_int4", "fp8_block_ragged"])
@pytest.mark.parametrize(
    "rules",
    [
        [fx.concat(["q_proj.weight", "k_proj.weight"], "qk"), fx.param("qk", [fx.transpose()])],
        [fx.split("q_proj", ["a", "b"], groups=4), fx.linear("a"), fx.linear("b")],
        [fx.split("q_proj", ["x.0", "x.1"]), fx.linear("x.*"), fx.stack("x.{i}", "x", axis=1)],
        [fx.linear("q_proj", layout="(n two h) d -> d n (h two)", n=2, two=2)],
        [fx.param("q_proj.weight", [fx.flip(0), fx.take([5, 4, 70, 71], 1)])],
    ],
    ids=["concat", "grouped split", "stack", "layout", "take"],
)
def test_the_scales_follow_whatever_the_rules_do(name, rules):
    options = {"select": ATTENTION, "unused": "ignore"}
    kept = fx.import_torch_ckpt(QUANTIZED / name, [fx.quantized("*"), *rules], **options)
    wanted = by_path(fx.import_torch_ckpt(QUANTIZED / name / "expected.safetensors", rules, **options))
    if name == "fp8_block_ragged":
        # An axis that no rule cut still has the file's partial block.
        leaves = by_path(kept)
        for path in wanted:
            scales = np.asarray(leaves[f"{path}_scale"])
            for axis in (a for a, size in enumerate(leaves[path].shape) if (size, scales.shape[a]) == (160, 2)):
                scales = scales.take(np.arange(160) // 128, axis)
            leaves[f"{path}_scale"] = scales
        kept = leaves
    assert_close(dense(kept), wanted)


@settings(max_examples=60)
@given(st.data())
def test_scales_stay_right_under_any_chain_of_rearrangements(data):
    shape = data.draw(st.tuples(*[st.sampled_from([1, 4, 6, 12])] * 2))
    tile = [data.draw(st.integers(1, size)) for size in shape]
    counts = [-(-size // step) for size, step in zip(shape, tile, strict=True)]
    numbers = np.arange(np.prod(counts)).reshape(counts)
    scales = TiledScales(shape, tile, Value(from_array(numbers), "scales"))

    def spread(scales):
        indices = [np.arange(size) // step for size, step in zip(scales.shape, scales.tile, strict=True)]
        return scales.value.tensor.read()[np.ix_(*indices)]

    wanted = spread(scales)
    for _ in range(3):
        axis = data.draw(st.integers(0, wanted.ndim - 1))
        match data.draw(st.sampled_from(["transpose", "take", "reshape", "join"])):
            case "transpose":
                order = data.draw(st.permutations(range(wanted.ndim)))
                scales, wanted = scales.transpose(order), wanted.transpose(order)
            case "take":
                indices = np.array(data.draw(st.lists(st.integers(0, wanted.shape[axis] - 1), min_size=1, max_size=8)))
                scales, wanted = scales.take(axis, indices), wanted.take(indices, axis)
            case "reshape":
                first = data.draw(st.sampled_from([n for n in range(1, 13) if wanted.size % n == 0]))
                wanted = wanted.reshape(data.draw(st.permutations([first, 1, -1])))
                scales = scales.reshape(wanted.shape)
            case "join":
                other = scales.narrow(0, range(wanted.shape[0])[::-1])
                scales = scales.joined([scales, other], [wanted.shape[axis]] * 2, axis)
                wanted = np.concatenate([wanted, wanted[::-1]], axis)
        np.testing.assert_array_equal(spread(scales), wanted)


def test_fused_experts_are_split_with_their_scales():
    rules = [fx.quantized("experts"), fx.split("experts.down_proj", ["a", "b"], axis=1), fx.param("a"), fx.param("b")]
    params = fx.import_torch_ckpt(QUANTIZED / "fp8_experts", [*rules, fx.skip("fc")])
    halves = np.split(expected(QUANTIZED / "fp8_experts")["experts.down_proj"], 2, axis=1)
    assert_close(dense(params), {"params/a": halves[0], "params/b": halves[1]})


@pytest.mark.parametrize("how", ["one sharding", "function", "annotation"])
def test_scales_shard_with_their_codes_and_dtype_casts_neither(how):
    mesh, spec = jax.make_mesh((2, 3), ("x", "y")), jax.P("x", "y")
    sharding = jax.NamedSharding(mesh, spec)
    like = {
        "kernel": jax.ShapeDtypeStruct((96, 96), jnp.float8_e4m3fn, sharding=sharding),
        "kernel_scale": jax.ShapeDtypeStruct((3, 3), np.float32),
    }
    options = {"one sharding": {"sharding": sharding}, "function": {"sharding": lambda *_: sharding}}.get(how)
    options = (options or {"like": {"params": like}, "sharding": mesh}) | {"select": f"{ATTENTION}.q_proj"}
    rules = [fx.quantized("**"), fx.linear("")]
    layer = fx.import_torch_ckpt(QUANTIZED / "fp8_block", rules, dtype=jnp.bfloat16, **options)["params"]
    assert (layer["kernel"].dtype, layer["kernel"].sharding.spec) == (jnp.float8_e4m3fn, spec)
    assert (layer["kernel_scale"].dtype, layer["kernel_scale"].sharding.spec) == (np.float32, jax.P(None, "y"))
    assert_close(dense(layer), {"kernel": expected(QUANTIZED / "fp8_block")[f"{ATTENTION}.q_proj.weight"].T})


def test_codes_take_the_integer_type_of_their_leaf():
    like = {"kernel": jax.ShapeDtypeStruct((96, 96), jnp.int4), **shapes(kernel_scale=(3, 96))}
    rules = [fx.quantized("**"), fx.linear("")]
    layer = fx.import_torch_ckpt(QUANTIZED / "ct_int4", rules, like=like, select=f"{ATTENTION}.q_proj")
    assert layer["kernel"].dtype == jnp.int4
    assert_close(dense(layer), {"kernel": expected(QUANTIZED / "ct_int4")[f"{ATTENTION}.q_proj.weight"].T})


class QuantizedLinear(nnx.Linear):
    def __init__(self, inputs, outputs, scale_shape, **options):
        super().__init__(inputs, outputs, rngs=nnx.Rngs(0), **options)
        self.kernel = nnx.Param(jnp.zeros((inputs, outputs), jnp.float8_e4m3fn))
        self.kernel_scale = nnx.Param(jnp.ones(scale_shape))


@pytest.mark.parametrize(
    ("name", "shape"),
    [("ct_fp8_channel", (32,)), ("ct_fp8_tensor", ()), ("ct_fp8_tensor", (1, 32)), ("fp8_block", (6, 1))],
)
def test_the_models_leaf_decides_the_shape_of_the_scales(name, shape):
    options = {"select": f"{ATTENTION}.k_proj", "like": QuantizedLinear(96, 32, shape)}
    model = fx.import_torch_ckpt(QUANTIZED / name, [fx.quantized("**")], **options)
    scales = model.kernel_scale[...].reshape((1,) * (2 - len(shape)) + shape)
    wanted = expected(QUANTIZED / name)[f"{ATTENTION}.k_proj.weight"].T
    assert_close({"kernel": product(model.kernel[...], scales)}, {"kernel": wanted})


@pytest.mark.parametrize(
    ("name", "rules", "like", "message"),
    [
        ("awq_int4", [], None, "only FP8 and symmetric"),
        ("ct_int4_asym", [], None, "only FP8 and symmetric"),
        ("gptq_int4_desc_act", [], None, "only FP8 and symmetric"),
        ("ct_nvfp4", [], None, "only FP8 and symmetric"),
        ("fp8_block", [fx.param("weight", [fx.scale(2.0)])], None, "does more than rearrange"),
        ("fp8_block", [fx.param("weight", [fx.pad(128, 0)])], None, "does more than rearrange"),
        ("fp8_block", [fx.param("weight", [fx.apply(np.abs)])], None, "does more than rearrange"),
        ("fp8_block", [fx.linear("")], shapes(kernel=(96, 96)), "no leaf 'kernel_scale'"),
        ("fp8_block", [fx.linear("")], shapes(kernel=(96, 96), kernel_scale=(2, 2)), r"its scales are \[3, 3\]"),
    ],
)
def test_what_cannot_stay_quantized_is_refused(name, rules, like, message):
    with pytest.raises(fx.RuleError, match=message):
        fx.plan_import(
            QUANTIZED / name, [fx.quantized("**"), *rules], like=like, select=f"{ATTENTION}.q_proj", unused="ignore"
        )


def test_codes_are_not_joined_with_a_dense_weight():
    rules = [fx.quantized("q_proj"), fx.concat(["q_proj.weight", "k_proj.weight"], "qk"), fx.param("qk")]
    with pytest.raises(fx.RuleError, match="joined with a weight that does not stay quantized"):
        fx.plan_import(QUANTIZED / "fp8_block", rules, select=ATTENTION, dequantize=True, unused="ignore")


def test_fp8_codes_and_scales_export_to_the_file_they_came_from(tmp_path):
    rules, source = (
        [fx.quantized("**"), fx.linear("**.*_proj"), fx.skip("model.norm"), fx.skip("**.embed_tokens")],
        QUANTIZED / "ct_fp8_tensor",
    )
    params = jax.tree.map(jnp.negative, fx.import_torch_ckpt(source, rules))
    fx.export_torch_ckpt(params, tmp_path / "out.safetensors", rules, template=source)
    before, after = fx.read_state_dict(source), fx.read_state_dict(tmp_path / "out.safetensors")
    assert after.keys() == before.keys()
    for name in (f"{ATTENTION}.q_proj.weight", f"{ATTENTION}.q_proj.weight_scale"):
        np.testing.assert_array_equal(after[name].astype(np.float32), -before[name].astype(np.float32), strict=True)


class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v = (torch.nn.Linear(6, 6) for _ in range(3))


@pytest.fixture
def adapted(tmp_path):
    """Reading options and the base, with PEFT's model. The blocks differ in which layers have which rank."""
    model = randomized(torch.nn.ModuleDict({"blocks": torch.nn.ModuleList(Block() for _ in range(3))}))
    base = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    targets = r"blocks\.[01]\.(q|v)"
    config = peft.LoraConfig(
        r=2, lora_alpha=5, target_modules=targets, rank_pattern={"1.v": 1}, init_lora_weights=False
    )
    model = peft.get_peft_model(model, config)
    model.save_pretrained(tmp_path, save_embedding_layers=False)
    return base, tmp_path, model


def test_nnx_layers_take_the_factors_with_no_rule(adapted):
    base, folder, model = adapted

    def like():
        rngs = nnx.Rngs(0)
        q = nnx.LoRALinear(6, 6, lora_rank=2, rngs=rngs)
        v = nnx.LoRA(6, 2, 6, base_module=nnx.Linear(6, 6, rngs=rngs), rngs=rngs)
        return nnx.Dict(q=q, k=nnx.Linear(6, 6, rngs=rngs), v=v)

    ported, x = fx.import_torch_ckpt(base, like=like, adapter=folder, select="blocks.0"), normal(4, 6)
    wanted = {name: getattr(model.blocks[0], name)(torch.tensor(x)).detach() for name in "qkv"}
    assert_close({name: ported[name](x) for name in "qkv"}, wanted)
    np.testing.assert_array_equal(ported.q.kernel[...], base["blocks.0.q.weight"].T)
    np.testing.assert_array_equal(ported.v.base_module.kernel[...], base["blocks.0.v.weight"].T)

    restarted = fx.import_torch_ckpt(base, [fx.fresh("q.lora")], like=like, adapter=folder, select="blocks.0")
    assert not restarted.q.lora.lora_b[...].any()
    assert_close({name: restarted[name](x) for name in "qkv"}, wanted)

    plain = fx.import_torch_ckpt(base, like=like, select="blocks.0", missing="keep")
    assert_close({"v": plain.v(x)}, {"v": model.blocks[0].v.base_layer(torch.tensor(x)).detach()})
    with pytest.raises(fx.RuleError, match=r"gives \[6, 1\] for v/lora_a, which is \[6, 2\]"):
        fx.plan_import(base, like=like, adapter=folder, select="blocks.1")


@pytest.mark.parametrize(
    "rules",
    [
        [fx.linear("blocks.*.*")],
        [fx.linear("blocks.*.*"), fx.stack("blocks.{i}", "blocks")],
        [
            fx.concat(["{m**}.q", "{m**}.k", "{m**}.v"], "{m**}.qkv"),
            fx.linear("**.qkv"),
            fx.stack("blocks.{i}", "blocks"),
        ],
        [fx.concat(["{m**}.k", "{m**}.v"], "{m**}.kv", groups=3), fx.linear("blocks.*.*")],
        [fx.split("{m**}.q", ["{m**}.a", "{m**}.b"], groups=3), fx.linear("blocks.*.*")],
        [fx.linear("blocks.*.*", layout="(two h) (x y) -> (y x) (h two)", two=2, x=3)],
    ],
    ids=["plain", "stack", "concat and stack", "grouped concat", "split", "layout"],
)
def test_the_factors_follow_whatever_the_rules_do(rules, adapted):
    base, folder, model = adapted
    leaves = by_path(fx.import_torch_ckpt(base, [*rules, fx.lora("blocks")], adapter=folder))
    factors = {path: leaves.pop(path) for path in list(leaves) if "lora" in path}
    for path, leaf in by_path(fx.import_torch_ckpt(base, rules)).items():
        np.testing.assert_array_equal(leaves[path], leaf)
    for path in (path for path in factors if path.endswith("lora_a")):
        leaves[path.replace("lora_a", "kernel")] += factors[path] @ factors[path.replace("lora_a", "lora_b")]
    assert_close(leaves, by_path(fx.import_torch_ckpt(model.merge_and_unload().state_dict(), rules)))


def test_a_rule_names_the_leaves_of_a_transposed_layer_and_of_an_embedding():
    rules = [fx.linear("c_proj", stored="in_out"), fx.lora("c_proj", a="../{module}_down/kernel", b="up.kernel")]
    options = {"select": "transformer.h.0.attn", "unused": "ignore"}
    params = fx.import_torch_ckpt(LORA / "gpt2/base", rules, adapter=LORA / "gpt2", **options)["params"]
    kernel = params["c_proj"]["kernel"] + params["c_proj_down"]["kernel"] @ params["c_proj"]["up"]["kernel"]
    assert_close({"w": kernel}, {"w": expected(LORA / "gpt2")["transformer.h.0.attn.c_proj.weight"]})

    options = {"select": "model.embed_tokens", "adapter": LORA / "embed_tokens", "dtype": np.float32}
    params = fx.import_torch_ckpt(LORA / "embed_tokens/base", [fx.embedding(""), fx.lora("**")], **options)["params"]
    table = params["embedding"] + params["lora_a"] @ params["lora_b"]
    assert_close({"w": table}, {"w": expected(LORA / "embed_tokens")["model.embed_tokens.weight"]})


@pytest.mark.parametrize(
    ("name", "module", "rule", "message"),
    [
        ("dora", f"{ATTENTION}.q_proj", fx.linear(""), "DoRA"),
        ("embedding_conv2d", "vision_model.embeddings.patch_embedding", fx.conv(""), "convolution"),
        ("plain", f"{ATTENTION}.q_proj", fx.param("weight", [fx.reshape(8, 32)]), "mix the weight's inputs"),
        ("plain", f"{ATTENTION}.q_proj", fx.param("weight", [fx.scale(2.0)]), "does more than rearrange"),
    ],
)
def test_factors_that_cannot_stay_apart_are_refused(name, module, rule, message):
    with pytest.raises(fx.RuleError, match=message):
        fx.plan_import(LORA / name / "base", [rule, fx.lora("**")], adapter=LORA / name, select=module)


def test_codes_scales_and_factors_stay_apart_together(tmp_path):
    down, up, module = torch.randn(4, 96), torch.randn(96, 4), f"{ATTENTION}.q_proj"
    factors = {f"{module}.lora_A.weight": down, f"{module}.lora_B.weight": up}
    safetensors.torch.save_file(factors, tmp_path / "adapter_model.safetensors")
    (tmp_path / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": 4, "lora_alpha": 2}))
    rules, options = [fx.linear(""), fx.quantized("**")], {"dequantize": True, "adapter": tmp_path, "select": module}
    params = fx.import_torch_ckpt(QUANTIZED / "ct_int4", [*rules, fx.lora("**")], **options)["params"]
    kernel = product(params["kernel"], params["kernel_scale"]) + params["lora_a"] @ params["lora_b"]
    assert_close(
        {"w": kernel}, {"w": (expected(QUANTIZED / "ct_int4")[f"{module}.weight"] + (up @ down).numpy() / 2).T}
    )
    with pytest.raises(fx.RuleError, match="cannot be merged into codes"):
        fx.plan_import(QUANTIZED / "ct_int4", rules, **options)


def test_the_scales_take_another_name_and_the_other_weights_become_dense():
    rules = [fx.quantized("q_proj", scale="{leaf}_step"), fx.linear("*_proj")]
    params = fx.import_torch_ckpt(QUANTIZED / "ct_int4", rules, select=ATTENTION, dequantize="float32")["params"]
    found = {"q": product(params["q_proj"]["kernel"], params["q_proj"]["kernel_step"]), "k": params["k_proj"]["kernel"]}
    assert_close(found, {name: expected(QUANTIZED / "ct_int4")[f"{ATTENTION}.{name}_proj.weight"].T for name in "qk"})


def export_negated(name, rules, path):
    options = {"select": f"{ATTENTION}.q_proj"}
    params = jax.tree.map(jnp.negative, fx.import_torch_ckpt(QUANTIZED / name, rules, **options))
    fx.export_torch_ckpt(params, path, rules, template=QUANTIZED / name, **options)
    return fx.read_state_dict(QUANTIZED / name, **options), fx.read_state_dict(path)


@pytest.mark.parametrize("name", ["ct_int8_unpacked", "ct_fp8_channel", "fp8_block"])
def test_codes_and_scales_that_are_stored_as_they_are_go_back(name, tmp_path):
    before, after = export_negated(name, [fx.quantized("**"), fx.linear("")], tmp_path / "out.safetensors")
    assert_close(after, {key: (-array).astype(np.float32) for key, array in before.items()})


def test_scales_that_a_layout_repeated_go_back(tmp_path):
    rules = [fx.quantized("**"), fx.linear("", layout="(h two) d -> d (two h)", two=2)]
    before, after = export_negated("fp8_block", rules, tmp_path / "out.safetensors")
    assert_close(after, {key: (-array).astype(np.float32) for key, array in before.items()})


@pytest.mark.parametrize(
    ("name", "rule"),
    [
        ("ct_int4", fx.linear("")),
        ("gptq_int4", fx.linear("")),
        ("bnb_int8", fx.linear("")),
    ],
)
def test_codes_that_were_unpacked_or_scales_that_were_changed_do_not_go_back(name, rule, tmp_path):
    with pytest.raises(fx.RuleError, match=r"cannot be written back|has no inverse"):
        export_negated(name, [fx.quantized("**"), rule], tmp_path / "out.safetensors")
    assert not list(tmp_path.iterdir())


def test_a_lora_layer_that_the_adapter_does_not_touch_has_missing_factors(adapted):
    base, folder, _ = adapted
    like = nnx.Dict({name: nnx.LoRALinear(6, 6, lora_rank=2, rngs=nnx.Rngs(0)) for name in "qkv"})
    options = {"like": like, "adapter": folder, "select": "blocks.0"}
    with pytest.raises(fx.RuleError, match="Missing from the file"):
        fx.plan_import(base, **options)
    assert sorted(fx.plan_import(base, missing="keep", **options).missing) == ["k/lora/lora_a", "k/lora/lora_b"]


def test_scales_may_have_a_sharding_of_their_own():
    mesh, specs = jax.make_mesh((3,), ("x",)), {"kernel": jax.P("x"), "kernel_scale": jax.P(None, "x")}
    sharding = {"params": {name: jax.NamedSharding(mesh, spec) for name, spec in specs.items()}}
    rules = [fx.quantized("**"), fx.linear("")]
    layer = fx.import_torch_ckpt(QUANTIZED / "fp8_block", rules, select=f"{ATTENTION}.q_proj", sharding=sharding)
    assert {name: leaf.sharding.spec for name, leaf in layer["params"].items()} == specs
