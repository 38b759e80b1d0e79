"""LoRA factors go to PEFT as an adapter, or merged into the base."""

import copy

import jax
import numpy as np
import pytest
import torch
from flax import nnx
from torch import nn

import fluximport as fx
from fluximport.cli.main import main
from scripts.examples import finetune_smollm2
from tests.checkpoint.packed_samples import QUANTIZED, edit_json
from tests.exporting.tiny_models import RULES, TOKENS, assert_same_logits, config_of, contents, like, load, moved
from tests.support import normal, randomized


def peft_model(base, folder):
    from peft import PeftModel

    return PeftModel.from_pretrained(copy.deepcopy(base), folder)


def lora_linear(inputs, outputs, rank=2, seed=0, **options):
    """With both factors as after training."""
    options |= {"lora_rank": rank, "b_initializer": nnx.initializers.normal(1), "rngs": nnx.Rngs(seed)}
    return nnx.LoRALinear(inputs, outputs, **options)


def imported(base, rules, model):
    return fx.import_torch_ckpt(base.state_dict(), rules, like=model, missing="keep")


def llama_with_lora():
    finetune_smollm2.add_lora(model := like(), 2, nnx.Rngs(0))
    return model


@pytest.fixture(scope="module")
def adapted(published):
    model = fx.import_torch_ckpt(published, RULES, like=llama_with_lora, missing="keep")
    nnx.update(model, moved(nnx.state(model, nnx.LoRAParam), 0.1))
    return model


@pytest.mark.slow
def test_the_example_trains_and_pytorch_gives_its_logits(published, ported, tmp_path):
    results = finetune_smollm2.finetune(str(published), like, TOKENS, tmp_path, steps=2)
    assert list(results) == ["full", "adapter", "merged"]
    untrained = load(published).float()(torch.tensor(TOKENS)).logits.detach().numpy()
    for name, logits in results.items():
        np.testing.assert_allclose(finetune_smollm2.pytorch_logits(tmp_path / name, TOKENS), logits, atol=1e-5)
        assert np.abs(logits - untrained).max() > 1e-4
    assert config_of(tmp_path / "adapter", "adapter_config.json")["target_modules"] == ["q_proj", "v_proj"]
    assert all("lora" in name for name in fx.read_state_dict(tmp_path / "adapter"))


def test_the_factors_alone_serve_from_the_command_line(base, adapted, tmp_path):
    fx.save_params(nnx.state(adapted, nnx.LoRAParam), tmp_path / "p.safetensors")
    mapping = "--rules scripts.examples.port_smollm2:RULES --like tests.exporting.test_adapters:llama_with_lora"
    command = f"export {tmp_path}/p.safetensors --template {base} {mapping}"
    assert main([*f"{command} {tmp_path}/merged --dtype fp32".split(), "--config", '{"use_cache": false}']) == 0
    assert_same_logits(merged := load(tmp_path / "merged"), adapted)
    assert merged.config.use_cache is False

    before, reference = contents(base), load(base).float()
    assert [main(f"{command} {base} --as-adapter {flag}".split()) for flag in ("", "", "--force")] == [0, 1, 0]
    assert before.items() <= contents(base).items()
    assert_same_logits(peft_model(reference, base), adapted)


def test_whatever_else_was_trained_comes_along(published, adapted, tmp_path):
    model = nnx.clone(adapted)
    for part in (model.norm, model.embed_tokens, model.layers.self_attn.q_proj, model.layers.input_layernorm):
        nnx.update(part, moved(nnx.state(part), 1e-2))
    fx.export_adapter(model, tmp_path, RULES, template=published)
    assert_same_logits(peft_model(load(published).float(), tmp_path), model)
    # The embedding is not among them, since a copy would no longer be tied to the head.
    saved = ["model.layers.0.input_layernorm", "model.layers.1.input_layernorm", "model.norm"]
    assert sorted(config_of(tmp_path, "adapter_config.json")["modules_to_save"]) == saved
    again = fx.import_torch_ckpt(published, RULES, like=llama_with_lora, adapter=tmp_path)
    assert_same_logits(peft_model(load(published).float(), tmp_path), again)


def test_a_base_that_was_only_cast_is_not_trained(tmp_path):
    base = randomized(nn.ModuleDict({"fc": nn.Linear(3, 3)}))
    model = nnx.Dict(fc=lora_linear(3, 3, param_dtype=jax.numpy.bfloat16))
    fx.export_adapter(imported(base, [], model), tmp_path, template=base.state_dict())
    assert len(fx.read_state_dict(tmp_path)) == 2


@pytest.fixture
def fp8_base(tmp_path):
    codes = normal(4, 4).astype(jax.numpy.float8_e4m3fn)
    stored = {"fc.weight": codes, "fc.weight_scale_inv": np.full((1, 1), 0.37, np.float32)}
    config = {"dtype": "bfloat16", "quantization_config": {"quant_method": "fp8", "weight_block_size": [4, 4]}}
    fx.export_torch_ckpt(stored, tmp_path / "base", [fx.param("**")], template=stored, config=config)
    return tmp_path / "base"


def test_factors_beside_codes_make_an_adapter_and_cannot_be_merged(fp8_base, tmp_path):
    rules = [fx.quantized("fc"), fx.lora("fc"), fx.linear("fc")]
    params = fx.import_torch_ckpt(fp8_base, rules)
    params["params"]["fc"] |= {"lora_a": normal(4, 2), "lora_b": normal(2, 4)}
    with pytest.raises(fx.RuleError, match="cannot be merged into codes"):
        fx.export_torch_ckpt(params, tmp_path / "merged", rules, template=fp8_base)
    fx.export_adapter(params, tmp_path / "adapter", rules, template=fp8_base)
    down, up = fx.read_state_dict(tmp_path / "adapter").values()
    np.testing.assert_allclose(up @ down, (normal(4, 2) @ normal(2, 4)).T, atol=1e-6)


@pytest.mark.parametrize("dequantize", [True, "float32"])
def test_a_quantized_base_is_not_taken_for_trained(fp8_base, tmp_path, dequantize):
    base = fp8_base
    model = nnx.Dict(fc=lora_linear(4, 4, use_bias=False))
    model = fx.import_torch_ckpt(base, like=model, missing="keep", dequantize=dequantize)
    fx.export_adapter(model, tmp_path / "adapter", template=base)
    assert len(fx.read_state_dict(tmp_path / "adapter")) == 2
    fx.export_torch_ckpt(model, tmp_path / "merged", template=base, dtype="float32")
    np.testing.assert_allclose(X @ fx.read_state_dict(tmp_path / "merged")["fc.weight"].T, model.fc(X), atol=1e-5)
    assert config_of(tmp_path / "merged") == {"dtype": "float32"}


def assert_both_ways_agree(base, model, rules, tmp_path, run_torch, expected):
    fx.export_adapter(model, tmp_path / "adapter", rules, template=base.state_dict())
    np.testing.assert_allclose(run_torch(peft_model(base, tmp_path / "adapter")).detach(), expected, atol=1e-4)
    fx.export_torch_ckpt(model, tmp_path / "merged.pt", rules, template=base.state_dict())
    base.load_state_dict(torch.load(tmp_path / "merged.pt"))
    np.testing.assert_allclose(run_torch(base).detach(), expected, atol=1e-4)


X = normal(5, 4)


@pytest.mark.parametrize("stored", ["out_in", "in_out"])
def test_the_parts_of_a_fused_layer_become_one_adapter(tmp_path, stored):
    from transformers.pytorch_utils import Conv1D

    base = randomized(nn.ModuleDict({"qkv": nn.Linear(4, 12) if stored == "out_in" else Conv1D(12, 4)}))
    rules = [fx.split("qkv", ["q", "k", "v"], groups=2, stored=stored)]
    model = nnx.Dict(q=lora_linear(4, 4), k=nnx.Linear(4, 4, rngs=nnx.Rngs(0)), v=lora_linear(4, 4, 1, seed=1))
    model = imported(base, rules, model)
    expected = np.stack([model[name](X).reshape(5, 2, 2) for name in "qkv"], 2).reshape(5, 12)
    assert_both_ways_agree(base, model, rules, tmp_path, lambda module: module.qkv(torch.tensor(X)), expected)


def test_a_layer_that_was_fused_on_import_becomes_several_adapters(tmp_path):
    base = randomized(nn.ModuleDict({"gate": nn.Linear(4, 4), "up": nn.Linear(4, 4)}))
    rules = [fx.concat(["gate", "up"], "both")]
    model = imported(base, rules, nnx.Dict(both=lora_linear(4, 8)))

    def run(module):
        return torch.cat([module.gate(torch.tensor(X)), module.up(torch.tensor(X))], 1)

    assert_both_ways_agree(base, model, rules, tmp_path, run, model.both(X))


def test_reordered_inputs_and_outputs_are_put_back(tmp_path):
    base = randomized(nn.ModuleDict({"fc": nn.Linear(4, 4)}))
    rules = [fx.linear("fc", layout="(a b) (c d) -> (d c) (b a)", a=2, c=2)]
    model, order = imported(base, rules, nnx.Dict(fc=lora_linear(4, 4))), [0, 2, 1, 3]
    assert_both_ways_agree(
        base, model, rules, tmp_path, lambda m: m.fc(torch.tensor(X[:, order]))[:, order], model.fc(X)
    )


def test_a_layer_that_was_cut_and_joined_again_keeps_its_rank(tmp_path):
    base = randomized(nn.ModuleDict({"fc": nn.Linear(4, 4)}))
    rules = [fx.split("fc", ["x", "y"]), fx.concat(["y", "x"], "swapped")]
    model = imported(base, rules, nnx.Dict(swapped=lora_linear(4, 4)))
    expected = np.roll(model.swapped(X), 2, axis=1)
    assert_both_ways_agree(base, model, rules, tmp_path, lambda module: module.fc(torch.tensor(X)), expected)
    assert config_of(tmp_path / "adapter", "adapter_config.json")["r"] == 2


def random_rules(random):
    """Rules that cut `fc` in two, reorder each part on both sides, and join the parts along either axis."""
    axis = int(random.integers(2))
    rules = [fx.split("fc.weight", ["x.weight", "y.weight"], axis=axis, groups=int(random.choice([1, 2])))]
    for part in "xy":
        steps = [fx.take(random.permutation(4), axis), fx.flip(int(random.integers(2)))]
        rules.append(fx.edit(part, {"weight": steps}))
    joined = fx.concat(["y.weight", "x.weight"], "z.weight", axis=int(random.choice([axis, 1 - axis])))
    return [*rules, joined, fx.linear("z")]


@pytest.mark.parametrize("seed", range(12))
def test_an_adapter_gives_the_trained_kernel_again_under_any_rearrangement(tmp_path, seed):
    base, rules = {"fc.weight": normal(8, 8)}, random_rules(np.random.default_rng(seed))
    kernel = fx.import_torch_ckpt(base, rules)["params"]["z"]["kernel"]
    a, b = normal(kernel.shape[0], 2, seed=1), normal(2, kernel.shape[1], seed=2)
    params = {"z": {"kernel": kernel, "lora_a": a, "lora_b": b}}
    fx.export_adapter(params, tmp_path, [*rules, fx.lora("fc")], template=base)
    down, up = fx.read_state_dict(tmp_path).values()
    again = fx.import_torch_ckpt({"fc.weight": base["fc.weight"] + up @ down}, rules)
    np.testing.assert_allclose(again["params"]["z"]["kernel"], kernel + a @ b, atol=1e-5)


def test_factors_follow_padding_and_an_offset_both_ways(tmp_path):
    base = randomized(nn.ModuleDict({"fc": nn.Linear(4, 3, bias=False)}))
    rules = [fx.layer("fc", {"weight": ("kernel", [fx.offset(1), fx.pad(5), fx.transpose()])})]
    model = imported(base, rules, nnx.Dict(fc=lora_linear(4, 5, use_bias=False)))
    model.fc.lora.lora_b[...] *= np.arange(5) < 3
    fx.export_adapter(model, tmp_path, rules, template=base.state_dict())
    theirs = peft_model(base, tmp_path).fc(torch.tensor(X)).detach()
    np.testing.assert_allclose(theirs + torch.tensor(X).sum(1, keepdim=True), model.fc(X)[:, :3], atol=1e-4)
    like = nnx.Dict(fc=lora_linear(4, 5, seed=1, use_bias=False))
    again = fx.import_torch_ckpt(base.state_dict(), rules, like=like, adapter=tmp_path)
    np.testing.assert_allclose(again.fc(X), model.fc(X), atol=1e-4)


@pytest.mark.parametrize("outputs", [4, 3])
def test_the_update_of_a_kernel_that_has_its_outputs_first_is_turned(tmp_path, outputs):
    import equinox as eqx

    base = randomized(nn.ModuleDict({"fc": nn.Linear(4, outputs)}))
    a, b = normal(4, 2, seed=1), normal(2, outputs, seed=2)

    class Model(eqx.Module):
        fc: eqx.nn.Linear
        a: jax.Array
        b: jax.Array

    rules = [fx.lora("fc", a="../a", b="../b", scale=1)]
    model = imported(base, rules, Model(eqx.nn.Linear(4, outputs, key=jax.random.key(0)), a, b))
    expected = jax.vmap(model.fc)(X) + X @ a @ b
    assert_both_ways_agree(base, model, rules, tmp_path, lambda module: module.fc(torch.tensor(X)), expected)


def test_the_update_of_a_square_weight_that_no_rule_turns_is_refused():
    params = {"fc": {"weight": normal(3, 3), "lora_a": normal(3, 2), "lora_b": normal(2, 3)}}
    with pytest.raises(fx.RuleError, match="fits both ways round"):
        fx.export_state_dict(params, [fx.param("fc.weight"), fx.lora("fc")], template={"fc.weight": normal(3, 3)})


def test_a_patch_embedding_becomes_a_convolutions_adapter(tmp_path):
    base, images = randomized(nn.ModuleDict({"patch": nn.Conv2d(3, 4, 2, 2)})), normal(5, 2, 2, 3)
    model = imported(base, rules := [fx.patch_embed("patch")], nnx.Dict(patch=lora_linear(12, 4)))

    def run(module):
        return module.patch(torch.tensor(images).permute(0, 3, 1, 2)).flatten(1)

    assert_both_ways_agree(base, model, rules, tmp_path, run, model.patch(images.reshape(5, 12)))


def test_ranks_may_differ_and_only_the_adapted_layers_are_targets(tmp_path):
    base = randomized(nn.Sequential(nn.Linear(4, 4), nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))))
    wrapped = nnx.LoRA(4, 3, 4, base_module=nnx.Linear(4, 4, rngs=nnx.Rngs(0)), rngs=nnx.Rngs(1))
    wrapped.lora_b[...] = normal(3, 4)
    model = nnx.Sequential(lora_linear(4, 4), nnx.Sequential(nnx.Linear(4, 4, rngs=nnx.Rngs(0)), wrapped))
    model = imported(base, [], model)
    assert_both_ways_agree(base, model, [], tmp_path, lambda module: module(torch.tensor(X)), model(X))


def test_a_rule_names_the_factors_of_a_plain_tree_and_of_an_embedding(tmp_path):
    base = randomized(nn.Sequential(nn.Embedding(4, 4), nn.Linear(4, 4, bias=False)))
    rules = [fx.lora("*", a="down", b="up"), fx.embedding("0", to="table"), fx.linear("1", to="fc")]
    params = fx.import_torch_ckpt(base.state_dict(), rules)["params"]
    weights = []
    for seed, layer in enumerate([params["table"], params["fc"]]):
        (weight,) = layer.values()
        layer |= {"down": normal(4, 2, seed=seed), "up": normal(2, 4, seed=seed)}
        weights.append(weight + layer["down"] @ layer["up"])
    assert_both_ways_agree(base, params, rules, tmp_path, lambda module: module(torch.arange(4)), np.matmul(*weights))


def test_gpt2_gets_the_prefix_that_its_published_file_lacks(tmp_path):
    import safetensors.torch
    from peft import AutoPeftModelForCausalLM
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(vocab_size=9, n_embd=4, n_layer=1, n_head=1, architectures=["GPT2LMHeadModel"])
    config.save_pretrained(tmp_path / "base")
    base = randomized(GPT2LMHeadModel(config))
    safetensors.torch.save_file(base.transformer.state_dict(), tmp_path / "base/model.safetensors", {"format": "pt"})
    rules, options = [fx.linear("h.0.attn.c_proj", to="fc", stored="in_out")], {"unused": "ignore"}
    model = fx.import_torch_ckpt(
        tmp_path / "base", rules, like=nnx.Dict(fc=lora_linear(4, 4)), missing="keep", **options
    )
    fx.export_adapter(model, tmp_path / "adapter", rules, template=tmp_path / "base", **options)
    layer = AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter").transformer.h[0].attn.c_proj
    np.testing.assert_allclose(layer(torch.tensor(X)).detach(), model.fc(X), atol=1e-5)


def test_an_adapter_on_a_tied_head_cannot_be_merged_and_stays_on_the_head(tmp_path):
    base = randomized(nn.ModuleDict({"wte": nn.Embedding(4, 4), "head": nn.Linear(4, 4, bias=False)}))
    base.head.weight = base.wte.weight
    template, rules = {"wte.weight": base.wte.weight}, [fx.tie("head", "wte")]
    model = nnx.Dict(wte=nnx.Embed(4, 4, rngs=nnx.Rngs(0)), head=lora_linear(4, 4, use_bias=False))
    model = fx.import_torch_ckpt(template, rules, like=model, missing="keep")
    with pytest.raises(fx.RuleError, match="one tied tensor"):
        fx.export_torch_ckpt(model, tmp_path / "m.pt", rules, template=template)
    fx.export_adapter(model, tmp_path, rules, template=template)
    np.testing.assert_allclose(peft_model(base, tmp_path).head(torch.tensor(X)).detach(), model.head(X), atol=1e-5)


@pytest.mark.parametrize(
    ("steps", "cause"),
    [
        ([fx.apply(np.negative, np.negative)], "does more than rearrange"),
        ([fx.rearrange("(a b) (c d) -> (a c) (b d)", a=2, c=2)], "mix the weight's inputs with its outputs"),
        ([fx.take([0, 1, 1, 3]), fx.transpose()], "a row or a column of its weight twice"),
        ([fx.take([0, 1, 2]), fx.pad(4), fx.transpose()], "not zero on the padding"),
    ],
)
def test_factors_that_peft_cannot_hold_are_refused(tmp_path, steps, cause):
    template, rules = {"fc.weight": normal(4, 4)}, [fx.layer("fc", {"weight": ("kernel", steps)})]
    model = fx.import_torch_ckpt(template, rules, like=nnx.Dict(fc=lora_linear(4, 4, use_bias=False)), missing="keep")
    with pytest.raises(fx.RuleError, match=cause):
        fx.export_adapter(model, tmp_path, rules, template=template)
    assert not contents(tmp_path)


def test_a_layer_that_only_has_the_names_of_nnx_may_have_a_scale_and_needs_a_rule(tmp_path):
    model = nnx.Dict(fc=nnx.Linear(4, 4, use_bias=False, rngs=nnx.Rngs(0)))
    model.fc.lora = nnx.Dict(lora_a=nnx.Param(normal(4, 2)), lora_b=nnx.Param(normal(2, 4)))
    with pytest.raises(fx.RuleError, match=r"fx\.lora"):
        fx.export_torch_ckpt(model, tmp_path / "m.pt", template={"fc.weight": normal(4, 4)})


def test_a_model_with_no_factors_is_refused(published, ported, tmp_path):
    with pytest.raises(fx.RuleError, match="no LoRA factors"):
        fx.export_adapter(ported, tmp_path, RULES, template=published)


def test_an_adapter_from_peft_makes_a_round_trip(published, tmp_path):
    from peft import LoraConfig, get_peft_model

    options = {"use_rslora": True, "alpha_pattern": {"v_proj": 3}, "modules_to_save": ["model.norm"]}
    config = LoraConfig(r=2, lora_alpha=6, target_modules=["q_proj", "v_proj"], init_lora_weights=False, **options)
    original = get_peft_model(load(published).float(), config)
    randomized(original.base_model.model.model.norm.modules_to_save, seed=1)
    original.save_pretrained(tmp_path / "theirs")
    model = fx.import_torch_ckpt(published, RULES, like=llama_with_lora, adapter=tmp_path / "theirs")
    assert_same_logits(original, model)
    # With the reading options of the import, and onto the adapter that it read.
    options = {"template": published, "adapter": tmp_path / "theirs"}
    factors = nnx.state(model, nnx.LoRAParam)
    fx.export_torch_ckpt(factors, tmp_path / "merged", RULES, like=llama_with_lora, dtype="float32", **options)
    assert_same_logits(load(tmp_path / "merged"), model)
    fx.export_adapter(model, tmp_path / "theirs", RULES, **options)
    assert_same_logits(peft_model(load(published).float(), tmp_path / "theirs"), model)


@pytest.mark.parametrize("fresh", [[], [fx.fresh("**.lora_*")]])
def test_the_factors_alone_keep_what_the_imported_adapter_changed_outside_them(fresh, tmp_path):
    from peft import LoraConfig, get_peft_model

    base = randomized(nn.Sequential(*(nn.Linear(4, 4) for _ in range(3))))
    config = LoraConfig(r=2, lora_alpha=6, target_modules=["0", "1"], modules_to_save=["2"], init_lora_weights=False)
    original = get_peft_model(copy.deepcopy(base), config)
    randomized(original.base_model.model[2].modules_to_save, seed=1)
    original.save_pretrained(tmp_path / "adapter")

    def build():
        rngs = nnx.Rngs(0)
        return nnx.Sequential(lora_linear(4, 4), nnx.Linear(4, 4, rngs=rngs), nnx.Linear(4, 4, rngs=rngs))

    rules, x = [fx.linear("{i}", to="layers.{i}"), *fresh], normal(3, 4)
    options = {"like": build, "adapter": tmp_path / "adapter"}
    model = fx.import_torch_ckpt(base.state_dict(), rules, **options)
    factors = nnx.state(model, nnx.LoRAParam)
    fx.export_torch_ckpt(factors, tmp_path / "merged.pt", rules, template=base.state_dict(), **options)
    fx.export_adapter(factors, tmp_path / "adapter", rules, template=base.state_dict(), **options)
    (merged := copy.deepcopy(base)).load_state_dict(torch.load(tmp_path / "merged.pt"))
    for exported in (merged, peft_model(base, tmp_path / "adapter")):
        np.testing.assert_allclose(exported(torch.tensor(x)).detach(), model(x), rtol=1e-5, atol=1e-5)


def test_half_of_an_adapted_model_gets_an_error_that_names_the_other_half(tmp_path):
    model = nnx.Dict(fc=lora_linear(4, 4, use_bias=False))
    template = {"fc.weight": np.asarray(model.fc.kernel[...]).T}
    with pytest.raises(fx.RuleError, match="only LoRA factors, so pass the whole model as like="):
        fx.export_torch_ckpt(nnx.state(model, nnx.LoRAParam), tmp_path / "m.pt", [fx.linear("fc")], template=template)
    fx.export_adapter(model, tmp_path, template=template)
    with pytest.raises(fx.RuleError, match="import its base, and pass it as adapter="):
        fx.plan_import(tmp_path, like=model)


def test_an_adapter_goes_to_a_bucket(published, adapted, bucket, tmp_path):
    fx.export_adapter(adapted, f"{bucket.url}/out", RULES, template=published, storage_options=bucket.options)
    fx.export_adapter(adapted, tmp_path, RULES, template=published)
    assert {name: bucket.get(f"out/{name}") for name in contents(tmp_path)} == contents(tmp_path)


@pytest.mark.parametrize(
    ("kind", "options", "name"),
    [
        ("bloom", {}, "h.0.self_attention.dense"),
        ("opt", {"ffn_dim": 4, "word_embed_proj_dim": 4}, "decoder.layers.0.fc1"),
        ("openai-gpt", {}, "h.0.attn.c_proj"),
    ],
)
def test_other_models_get_the_prefix_that_their_published_files_lack(tmp_path, kind, options, name):
    from transformers import AutoConfig, AutoModelForCausalLM

    sizes = {"vocab_size": 9, "hidden_size": 4, "num_hidden_layers": 1, "num_attention_heads": 1}
    base = randomized(AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **sizes, **options)))
    base.base_model.save_pretrained(folder := tmp_path / "base")
    edit_json(folder / "config.json", architectures=[type(base).__name__])
    rules = [fx.linear(name, to="fc", stored="in_out" if kind == "openai-gpt" else "out_in")]
    model = fx.import_torch_ckpt(folder, rules, like=nnx.Dict(fc=lora_linear(4, 4)), missing="keep", unused="ignore")
    fx.export_adapter(model, tmp_path / "adapter", rules, template=folder, unused="ignore")
    layer = peft_model(base, tmp_path / "adapter").get_base_model().base_model.get_submodule(name)
    np.testing.assert_allclose(layer(torch.tensor(X)).detach(), model.fc(X), atol=1e-5)


def test_factors_beside_four_bit_codes_make_an_adapter_only_alone(tmp_path):
    options, name = {"template": QUANTIZED / "ct_int4", "unused": "ignore"}, "model.layers.0.self_attn.q_proj"
    factors = {"lora_a": normal(96, 2), "lora_b": normal(2, 96)}
    rules = [fx.quantized(name), fx.lora(name), linear := fx.linear(name, to="fc")]
    params = fx.import_torch_ckpt(QUANTIZED / "ct_int4", rules, dequantize=True, unused="ignore")
    params["params"]["fc"] |= factors
    with pytest.raises(fx.RuleError, match="not made from matrices"):
        fx.export_adapter(params, tmp_path, rules, **options)
    dense = nnx.Dict(fc=lora_linear(96, 96, use_bias=False))
    fx.export_adapter({"fc": {"lora": factors}}, tmp_path, [linear], like=dense, **options)
    down, up = fx.read_state_dict(tmp_path).values()
    np.testing.assert_allclose(up @ down, (factors["lora_a"] @ factors["lora_b"]).T, atol=1e-5)


def test_a_kernel_that_a_rule_computes_can_be_merged(tmp_path):
    template, rules = (
        {"fc.weight": normal(4, 4)},
        [fx.layer("fc", {"weight": ("kernel", [fx.transpose(), fx.scale(2)])})],
    )
    model = fx.import_torch_ckpt(template, rules, like=nnx.Dict(fc=lora_linear(4, 4, use_bias=False)), missing="keep")
    fx.export_torch_ckpt(model, tmp_path / "m.pt", rules, template=template)
    np.testing.assert_allclose(2 * X @ torch.load(tmp_path / "m.pt")["fc.weight"].numpy().T, model.fc(X), atol=1e-5)


def test_a_template_without_values_cannot_show_what_else_was_trained(tmp_path):
    model, template = nnx.Dict(fc=lora_linear(3, 2, use_bias=False)), {"fc.weight": torch.empty(2, 3, device="meta")}
    with pytest.raises(fx.RuleError, match="would be left out"):
        fx.export_adapter(model, tmp_path, template=template)
    fx.export_adapter(nnx.state(model, nnx.LoRAParam), tmp_path, template=template, like=model)
    assert len(fx.read_state_dict(tmp_path)) == 2


def test_a_merge_that_rounding_undoes_is_refused_though_every_leaf_is_narrow(tmp_path):
    model = nnx.Dict(fc=lora_linear(16, 16, use_bias=False))
    model.fc.lora.lora_b[...] *= 1e-5
    model = jax.tree.map(lambda leaf: leaf.astype("bfloat16"), model)
    with pytest.raises(fx.RuleError, match="rounding to bfloat16"):
        fx.export_torch_ckpt(model, tmp_path / "m.pt", template={"fc.weight": np.asarray(model.fc.kernel[...]).T})


SCALED_LAYERS = {
    "on the output": lambda x, w: x @ w["kernel"] + w["bias"] + x @ w["a"] @ w["b"] * 4,
    "on the input": lambda x, w: 4 * x @ w["a"] @ w["b"] + w["bias"] + x @ w["kernel"],
    "as alpha and rank": lambda x, w: x @ (w["kernel"] + 8 * (w["a"] @ w["b"]) / 2) + w["bias"],
    "in two parts": lambda x, w: x @ w["kernel"] + w["bias"] + x @ w["a"] @ w["b"] + 3 * (x @ w["a"] @ w["b"]),
    "out of sight": lambda x, w: x @ w["kernel"] + w["bias"] + x @ w["a"] @ w["b"] * jax.numpy.full(2, 4.0).max(),
}


@pytest.mark.parametrize("way", SCALED_LAYERS)
def test_a_layers_own_scale_is_read_from_a_blueprint_or_else_asked_for(tmp_path, way):
    base, x, layer = randomized(nn.Sequential(nn.Linear(3, 2))), normal(4, 3), SCALED_LAYERS[way]
    plain, scaled = ([fx.linear("0", to="fc"), fx.lora("0", a="a", b="b", scale=scale)] for scale in (None, 4))
    weights = fx.import_torch_ckpt(base.state_dict(), plain)["params"]["fc"] | {"a": normal(3, 2), "b": normal(2, 2)}
    params = {"fc": weights}
    options = {"template": base.state_dict(), "like": fx.blueprint(params, x, call=lambda p, x: layer(x, p["fc"]))}
    if way == "out of sight":
        with pytest.raises(fx.RuleError, match="scale="):
            fx.export_adapter(params, tmp_path, plain, **options)
    rules = scaled if way == "out of sight" else plain
    fx.export_adapter(params, tmp_path, rules, **options)
    np.testing.assert_allclose(peft_model(base, tmp_path)(torch.tensor(x)).detach(), layer(x, weights), atol=1e-4)
    merged = fx.export_state_dict(params, rules, **options)
    np.testing.assert_allclose(x @ merged["0.weight"].T + merged["0.bias"], layer(x, weights), atol=1e-4)
    back = fx.import_torch_ckpt(base.state_dict(), scaled, adapter=tmp_path)["params"]["fc"]
    np.testing.assert_allclose(layer(x, back), layer(x, weights), atol=1e-4)


def test_an_adapter_has_the_names_that_transformers_gives_its_base_on_loading(tmp_path):
    from transformers import ViTConfig, ViTForImageClassification

    sizes = {"hidden_size": 4, "num_attention_heads": 1, "intermediate_size": 4, "num_hidden_layers": 1}
    base = randomized(ViTForImageClassification(ViTConfig(image_size=4, patch_size=2, **sizes)))
    base.save_pretrained(tmp_path)
    query, value = (f"vit.encoder.layer.0.attention.attention.{name}" for name in ("query", "value"))
    rules = [fx.linear(query, to="q"), fx.linear(value, to="v"), fx.lora(query)]
    params = fx.import_torch_ckpt(tmp_path, rules, unused="ignore")["params"]
    params["q"] |= {"lora_a": normal(4, 2), "lora_b": normal(2, 4)}
    params["v"]["kernel"] += normal(4, 4)
    for export, name in ((fx.export_adapter, "adapter"), (fx.export_torch_ckpt, "merged")):
        export(params, tmp_path / name, rules, template=tmp_path, unused="ignore")
    image = torch.tensor(normal(1, 3, 4, 4))
    expected = ViTForImageClassification.from_pretrained(tmp_path / "merged")(image).logits
    torch.testing.assert_close(peft_model(base, tmp_path / "adapter")(image).logits, expected)
    assert not torch.allclose(base(image).logits, expected)


@pytest.mark.parametrize("way", ["on the output", "on the input", "as alpha and rank"])
def test_a_blueprint_shows_factors_of_any_name_with_no_lora_rule(way):
    weights = {"kernel": normal(3, 3), "bias": normal(3), "a": normal(3, 2, seed=1), "b": normal(2, 3, seed=2)}
    x, layer = normal(4, 3), SCALED_LAYERS[way]
    like = fx.blueprint(weights, x, call=lambda w, x: layer(x, w))
    merged = fx.export_state_dict(weights, [fx.linear("")], template=nn.Linear(3, 3).state_dict(), like=like)
    np.testing.assert_allclose(x @ merged["weight"].T + merged["bias"], layer(x, weights), atol=1e-4)


NO_LORA_LAYERS = {
    "an activation between the factors": lambda w, x: x @ w["kernel"] + jax.nn.relu(x @ w["a"]) @ w["b"],
    "a shift between the factors": lambda w, x: x @ w["kernel"] + (x @ w["a"] + 1) @ w["b"],
    "another input": lambda w, x: x @ w["kernel"] + jax.nn.relu(x) @ w["a"] @ w["b"],
    "a turned update": lambda w, x: x @ w["kernel"] + x @ (w["a"] @ w["b"]).T,
    "turned factors": lambda w, x: x @ w["kernel"] + x @ w["b"].T @ w["a"].T,
    "a turned sum": lambda w, x: x @ (w["kernel"] + (w["a"] @ w["b"]).T),
    "a second use of the kernel": lambda w, x: (x @ w["kernel"] + x @ w["a"] @ w["b"]) @ w["kernel"],
}


@pytest.mark.parametrize("way", NO_LORA_LAYERS)
def test_factors_that_are_no_update_of_the_kernel_are_not_merged(way):
    weights = {"kernel": normal(3, 3), "a": normal(3, 2), "b": normal(2, 3)}
    like = fx.blueprint(weights, normal(4, 3), call=NO_LORA_LAYERS[way])
    with pytest.raises(fx.RuleError, match="would be lost"):
        fx.export_state_dict(weights, [fx.linear("")], template={"weight": normal(3, 3)}, like=like)


def test_a_model_with_a_lora_layer_of_its_own_needs_a_scale():
    layer = nnx.Linear(3, 3, use_bias=False, rngs=nnx.Rngs(0))
    layer.lora_a, layer.lora_b = nnx.LoRAParam(normal(3, 2)), nnx.LoRAParam(normal(2, 3))
    with pytest.raises(fx.RuleError, match="scale of its LoRA update is unknown"):
        fx.export_state_dict(layer, [fx.lora("**")], template={"weight": normal(3, 3)})


def test_a_subclass_of_flaxs_layer_may_have_a_scale():
    class Scaled(nnx.LoRALinear):
        def __call__(self, x):
            return x @ self.kernel[...] + 4 * self.lora(x)

    layer = Scaled(3, 3, lora_rank=2, use_bias=False, b_initializer=nnx.initializers.normal(1), rngs=nnx.Rngs(0))
    template, x = {"weight": normal(3, 3)}, normal(4, 3)
    with pytest.raises(fx.RuleError, match="a='lora/lora_a', b='lora/lora_b', scale="):
        fx.export_state_dict(layer, [], template=template)
    merged = fx.export_state_dict(layer, [], template=template, like=fx.blueprint(layer, x))
    np.testing.assert_allclose(x @ merged["weight"].T, layer(x), atol=1e-4)


def test_the_advice_for_a_scaled_wrapper_leads_out_of_the_wrapped_layer():
    class Scaled(nnx.LoRA):
        def __call__(self, x):
            return self.base_module(x) + 4 * x @ self.lora_a[...] @ self.lora_b[...]

    inner = nnx.Linear(3, 2, use_bias=False, rngs=nnx.Rngs(0))
    layer = Scaled(3, 2, 2, base_module=inner, b_initializer=nnx.initializers.normal(1), rngs=nnx.Rngs(0))
    model, template, x = nnx.Dict(fc=layer), {"fc.weight": normal(2, 3)}, normal(4, 3)
    with pytest.raises(fx.RuleError, match=r"a='\.\./lora_a', b='\.\./lora_b', scale="):
        fx.export_state_dict(model, template=template)
    merged = fx.export_state_dict(model, [fx.lora("fc", a="../lora_a", b="../lora_b", scale=4)], template=template)
    np.testing.assert_allclose(x @ merged["fc.weight"].T, layer(x), atol=1e-4)


def test_an_adapter_goes_beside_a_copy_of_its_base_and_not_beside_the_merged_model(tmp_path):
    base = randomized(nn.Sequential(nn.Linear(3, 2)))
    rules, options = [fx.linear("0", to="fc")], {"template": base.state_dict()}
    fx.export_torch_ckpt(fx.import_torch_ckpt(base.state_dict(), rules), tmp_path / "copy", rules, **options)
    model = imported(base, rules, nnx.Dict(fc=lora_linear(3, 2)))
    fx.export_torch_ckpt(model, tmp_path / "merged", rules, **options)
    fx.export_adapter(model, tmp_path / "copy", rules, **options)
    assert (tmp_path / "copy" / "adapter_config.json").exists()
    with pytest.raises(fx.CheckpointError, match=r"differs from the adapter's base in 0\.weight"):
        fx.export_adapter(model, tmp_path / "merged", rules, **options)
    assert [file.name for file in (tmp_path / "merged").iterdir()] == ["model.safetensors"]
