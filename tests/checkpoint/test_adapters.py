import json
import re

import jax
import numpy as np
import peft
import pytest
import safetensors.torch
import torch
import transformers

import fluximport as fx
from fluximport.checkpoint import files_of
from fluximport.cli.main import main
from tests.checkpoint.packed_samples import (
    LORA,
    QUANTIZED,
    assert_close,
    copied,
    edit_json,
    edit_tensors,
    expected,
    renamed,
    without,
)
from tests.support import by_path, randomized, shapes

# PEFT remarks on what it saves and on layers that it takes for transposed.
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

SAMPLES = sorted(path.name for path in LORA.iterdir())
Q = "model.layers.0.self_attn.q_proj"
KOHYA_Q = "lora_unet_down_blocks_0_attentions_0_transformer_blocks_0_attn1_to_q"


def adapter_of(folder):
    return folder / "lora.safetensors" if folder.name == "kohya" else folder


def merged(folder, **options):
    return fx.read_state_dict(folder / "base", adapter=adapter_of(folder), dequantize="float32", **options)


def llama(kind=transformers.LlamaForCausalLM, **options):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}
    return randomized(kind(transformers.LlamaConfig(vocab_size=8, **sizes, **options)))


def trained(model, folder, *, safe=True, **options):
    """Give the model a random adapter, and save that."""
    model = peft.get_peft_model(model, peft.LoraConfig(r=2, lora_alpha=5, **options))
    with torch.no_grad():
        for parameter in filter(lambda parameter: parameter.requires_grad, model.parameters()):
            parameter.normal_()
    model.save_pretrained(folder, safe_serialization=safe, save_embedding_layers=options.get("task_type") and "auto")
    return model.eval()


@pytest.mark.parametrize("name", SAMPLES)
def test_a_sample_matches_its_library_whole_and_in_any_region(name):
    base = fx.read_state_dict(LORA / name / "base")
    with fx.open_checkpoint(LORA / name / "base", adapter=adapter_of(LORA / name)) as checkpoint:
        assert_close(checkpoint, expected(LORA / name))
        assert [(key, t.dtype) for key, t in checkpoint.items()] == [(key, t.dtype) for key, t in base.items()]
        for tensor in map(checkpoint.get, filter(checkpoint.note, checkpoint)):
            np.testing.assert_array_equal(tensor[3:7, 1:], np.asarray(tensor)[3:7, 1:])


def test_dora_takes_its_norms_from_whole_rows_on_a_mesh():
    sharding = jax.NamedSharding(jax.make_mesh((4, 2), ("x", "y")), jax.P("x", "y"))
    options = {"adapter": LORA / "dora", "select": "model.layers.0.mlp", "dtype": np.float32, "unused": "ignore"}
    params = fx.import_torch_ckpt(LORA / "dora/base", [fx.linear("up_proj")], sharding=sharding, **options)
    wanted = expected(LORA / "dora")["model.layers.0.mlp.up_proj.weight"].T
    assert_close(by_path(params), {"params/up_proj/kernel": wanted})


class Mixed(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.transposed = torch.nn.Embedding(6, 6), transformers.Conv1D(6, 6)
        self.conv1, self.conv2, self.conv3 = (getattr(torch.nn, f"Conv{n}d")(3, 4, 2) for n in (1, 2, 3))
        self.plain = torch.nn.Linear(6, 6)


@pytest.mark.parametrize("targets", [["embed", "plain", "conv1", "conv2", "conv3"], ["transposed"]], ids=str)
@pytest.mark.parametrize("options", [{"use_dora": True}, {"bias": "all", "use_rslora": True}], ids=str)
def test_fresh_adapters_of_every_kind_of_layer_match_peft(targets, options, tmp_path):
    model = randomized(Mixed())
    base = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    wanted = trained(model, tmp_path, safe=False, target_modules=targets, **options).merge_and_unload().state_dict()
    assert_close(fx.read_state_dict(base, adapter=tmp_path), wanted)


@pytest.mark.parametrize(
    "targets", [["c_attn", "c_proj", "lm_head"], ["attn.c_proj"], ["attn.c_proj", "lm_head"]], ids=str
)
def test_gpt2_has_layers_of_both_orientations(targets, tmp_path):
    config = transformers.GPT2Config(vocab_size=8, n_embd=8, n_layer=1, n_head=2, tie_word_embeddings=False)
    model = randomized(transformers.GPT2LMHeadModel(config))
    base = {name.removeprefix("transformer."): tensor.clone() for name, tensor in model.state_dict().items()}
    wanted = trained(model, tmp_path, target_modules=targets).merge_and_unload().state_dict()
    assert_close(fx.read_state_dict(base, adapter=tmp_path), renamed("transformer.", "")(wanted))


@pytest.mark.parametrize("labels", [2, 8])
def test_a_classifier_does_not_decide_the_orientation_of_the_blocks(labels, tmp_path):
    config = transformers.GPT2Config(vocab_size=8, n_embd=8, n_layer=1, n_head=2, num_labels=labels)
    model = randomized(transformers.GPT2ForSequenceClassification(config))
    base = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    wanted = trained(model, tmp_path, target_modules=["attn.c_proj", "score"]).merge_and_unload().state_dict()
    assert_close(fx.read_state_dict(base, adapter=tmp_path), wanted)


@pytest.mark.parametrize("options", [{"target_modules": ["lm_head"]}, {"modules_to_save": ["lm_head"]}], ids=str)
def test_an_output_layer_is_found_under_the_files_name(options, tmp_path):
    model, as_in_file = llama(tie_word_embeddings=False), renamed("lm_head", "embed_out")
    base = as_in_file({name: tensor.clone() for name, tensor in model.state_dict().items()})
    wanted = trained(model, tmp_path, **options).merge_and_unload().state_dict()
    assert_close(fx.read_state_dict(base, adapter=tmp_path), as_in_file(wanted))


def test_a_square_weight_among_layers_of_both_orientations_is_refused(tmp_path):
    layers = {"a": transformers.Conv1D(4, 6), "b": torch.nn.Linear(4, 6), "c": torch.nn.Linear(6, 6)}
    model = torch.nn.ModuleDict(layers)
    base = model.state_dict()
    trained(model, tmp_path, target_modules=list(layers))
    with pytest.raises(fx.CheckpointError, match=r"c\.weight is square"):
        fx.open_checkpoint(base, adapter=tmp_path)


@pytest.mark.parametrize(
    ("kind", "options", "module"),
    [
        (transformers.LlamaForSequenceClassification, {"task_type": "SEQ_CLS"}, "score"),
        (transformers.LlamaForCausalLM, {"modules_to_save": ["lm_head", "input_layernorm"]}, "input_layernorm"),
    ],
)
def test_an_adapter_that_lost_a_saved_module_is_refused_as_peft_refuses_it(kind, options, module, tmp_path):
    model = llama(kind)
    base = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    wanted = trained(model, tmp_path, **options).merge_and_unload().state_dict()
    assert_close(fx.read_state_dict(base, adapter=tmp_path), wanted)

    edit_tensors(tmp_path / "adapter_model.safetensors", without(module))
    with pytest.raises(KeyError, match=module):
        peft.PeftModel.from_pretrained(llama(kind), tmp_path)
    with pytest.raises(fx.CheckpointError, match=f"modules_to_save has {module}, but it holds no tensor"):
        fx.open_checkpoint(base, adapter=tmp_path)


def test_a_new_head_is_added_and_can_be_selected(tmp_path):
    model = llama(transformers.LlamaForSequenceClassification)
    model.model.save_pretrained(tmp_path / "base")
    wanted = trained(model, tmp_path, target_modules="all-linear", task_type="SEQ_CLS").merge_and_unload().state_dict()
    read = fx.read_state_dict(tmp_path / "base", adapter=tmp_path)
    assert_close(read, {name.removeprefix("model."): tensor for name, tensor in wanted.items()})
    assert_close(
        fx.read_state_dict(tmp_path / "base", adapter=tmp_path, select="score"), {"weight": read["score.weight"]}
    )


@pytest.mark.parametrize(
    "options",
    [
        {"target_modules": ["embed_tokens", "lm_head"]},
        {"target_modules": ["lm_head"]},
        {"target_modules": ["embed_tokens"], "ensure_weight_tying": True},
        {"target_modules": ["q_proj"], "modules_to_save": ["lm_head"]},
        {"target_modules": ["q_proj"], "modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
        {"target_modules": ["q_proj"]},
    ],
    ids=str,
)
def test_a_tied_model_with_added_tokens_gives_the_outputs_of_peft(options, tmp_path):
    model = llama(tie_word_embeddings=True)
    model.save_pretrained(tmp_path / "base")
    model = transformers.LlamaForCausalLM.from_pretrained(tmp_path / "base")
    model.resize_token_embeddings(11, mean_resizing=False)
    model = trained(model, tmp_path, task_type="CAUSAL_LM", **options)
    state = {name: torch.tensor(a) for name, a in fx.read_state_dict(tmp_path / "base", adapter=tmp_path).items()}
    rebuilt = llama()
    rebuilt.resize_token_embeddings(11, mean_resizing=False)
    rebuilt.load_state_dict({"lm_head.weight": state["model.embed_tokens.weight"]} | state)
    tokens = torch.arange(11)[None]
    torch.testing.assert_close(rebuilt(tokens).logits, model(tokens).logits, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    "options", [{"target_modules": ["embed_tokens"]}, {"modules_to_save": ["embed_tokens"]}], ids=str
)
@pytest.mark.parametrize("task", ["CAUSAL_LM", None])
def test_changing_only_the_embedding_of_a_tied_model_needs_a_head_of_its_own(options, task, tmp_path):
    model = llama(tie_word_embeddings=True)
    model.save_pretrained(tmp_path / "base")
    model = trained(model, tmp_path, task_type=task, **options)
    with pytest.raises(fx.CheckpointError, match="not the output layer that is tied to it") as raised:
        fx.open_checkpoint(tmp_path / "base", adapter=tmp_path)
    with fx.open_checkpoint(tmp_path / "base") as base:
        advised = eval(re.search(r"\{.*\}", str(raised.value))[0], {"base": base})
        state = {name: torch.tensor(array) for name, array in fx.read_state_dict(advised, adapter=tmp_path).items()}
    rebuilt, tokens = llama(tie_word_embeddings=False), torch.arange(8)[None]
    rebuilt.load_state_dict(state)
    torch.testing.assert_close(rebuilt(tokens).logits, model(tokens).logits, rtol=1e-4, atol=1e-4)


def test_a_weight_that_shares_its_bytes_with_an_adapted_one_stays_as_it_was(tmp_path):
    model = randomized(Mixed())
    model.plain.weight = model.embed.weight
    safetensors.torch.save_model(model, tmp_path / "base.safetensors")
    before = model.embed.weight.detach().clone()
    delta = trained(model, tmp_path, target_modules=["embed"]).embed.get_delta_weight("default").detach()
    with fx.open_checkpoint(tmp_path / "base.safetensors", adapter=tmp_path) as checkpoint:
        assert checkpoint.ties == {}
        both = {name: checkpoint[name] for name in ("embed.weight", "plain.weight")}
        assert_close(both, {"embed.weight": before + delta, "plain.weight": before})


@pytest.mark.parametrize("name", ["bnb_nf4_double", "gptq_int4_desc_act", "fp8_block"])
def test_a_quantized_base_is_merged_before_it_is_rounded(name, tmp_path):
    down, up = torch.randn(4, 96), torch.randn(96, 4)
    factors = {f"base_model.model.{Q}.lora_A.weight": down, f"base_model.model.{Q}.lora_B.weight": up}
    safetensors.torch.save_file(factors, tmp_path / "adapter_model.safetensors")
    peft.LoraConfig(r=4, lora_alpha=0.01).save_pretrained(tmp_path)
    wanted = expected(QUANTIZED / name)
    wanted[f"{Q}.weight"] += 0.0025 * (up @ down).numpy()
    with fx.open_checkpoint(QUANTIZED / name, dequantize=True, adapter=tmp_path) as checkpoint:
        assert_close(checkpoint, wanted)
    with pytest.raises(fx.CheckpointError, match="Pass dequantize=True"):
        fx.open_checkpoint(QUANTIZED / name, adapter=tmp_path)


@pytest.mark.parametrize(("old", "new"), [("transformer.", ""), ("transformer.", "language.transformer.")])
def test_the_base_may_differ_by_a_prefix(old, new, tmp_path):
    folder = copied(LORA / "gpt2", tmp_path)
    edit_tensors(folder / "base/model.safetensors", renamed(old, new))
    assert_close(merged(folder), renamed(old, new)(expected(folder)))


def test_a_base_that_holds_the_model_twice_needs_select():
    model = fx.read_state_dict(LORA / "gpt2/base")
    both = {f"{copy}.{name}": array.copy() for copy in ("student", "teacher") for name, array in model.items()}
    with pytest.raises(fx.CheckpointError, match=r"student.*teacher.*select="):
        fx.open_checkpoint(both, adapter=LORA / "gpt2")
    assert_close(fx.read_state_dict(both, adapter=LORA / "gpt2", select="teacher"), expected(LORA / "gpt2"))


def test_an_open_checkpoint_takes_an_adapter_and_keeps_it():
    folder, key = LORA / "rslora_patterns", "model.layers.0.self_attn.v_proj"
    base, wanted = fx.read_state_dict(folder / "base")[f"{key}.weight"], expected(folder)[f"{key}.weight"]
    with fx.open_checkpoint(folder / "base", select=key) as plain:
        with fx.open_checkpoint(plain, adapter=folder / "adapter_model.safetensors") as once:
            assert len(files_of(once)) == 2
            assert_close(fx.open_checkpoint(once, strip_prefix="model"), {"weight": wanted})
            assert_close(fx.open_checkpoint(once, key=""), expected(folder))
            with fx.open_checkpoint(once, adapter=folder) as twice:
                assert_close(twice, {"weight": 2 * wanted - base.astype(np.float32)})
        with pytest.raises(fx.CheckpointError, match="closed"):
            np.asarray(once["weight"])
        np.testing.assert_array_equal(plain["weight"], base)


def test_one_remote_folder_with_both_is_refused_unless_the_adapter_is_given(server):
    for file in ("base/model.safetensors", "adapter_model.safetensors", "adapter_config.json"):
        server.files[f"/m/{file.removeprefix('base/')}"] = (LORA / "plain" / file).read_bytes()
    url = f"{server.url}/m"
    assert_close(fx.read_state_dict(url, adapter=url, dequantize="float32"), expected(LORA / "plain"))
    with pytest.raises(fx.CheckpointError, match="adapter="):
        fx.open_checkpoint(url).close()
    assert_close(fx.read_state_dict(url, adapter=False), fx.read_state_dict(LORA / "plain/base"))


@pytest.mark.slow
def test_a_base_and_an_adapter_in_a_bucket(s3):
    for file in ("base/model.safetensors", "base/config.json", "adapter_model.safetensors", "adapter_config.json"):
        s3.put(f"run/{file}", (LORA / "dora" / file).read_bytes())
    read = fx.read_state_dict(
        f"{s3.url}/run/base", adapter=f"{s3.url}/run", dequantize="float32", storage_options=s3.options
    )
    assert_close(read, expected(LORA / "dora"))


def test_options_that_are_off_are_harmless(tmp_path):
    folder = copied(LORA / "plain", tmp_path)
    edit_json(
        folder / "adapter_config.json", future_config=None, use_future=False, lora_dropout=0.1, r=4.0, rank_pattern=None
    )
    assert_close(merged(folder), expected(folder))


@pytest.mark.parametrize(
    "settings",
    [
        {"peft_type": "IA3"},
        {"init_lora_weights": "pissa_niter_4"},
        {"init_lora_weights": "olora"},
        {"init_lora_weights": "loftq"},
        {"lora_bias": True},
        {"use_qalora": True},
        {"layer_replication": [[0, 2]]},
        {"target_parameters": "experts.up"},
        {"trainable_token_indices": [0]},
        {"alora_invocation_tokens": [0]},
        {"use_future": True},
        {"r": 8},
        {"rank_pattern": {"q_proj": 2}},
        {"alpha_pattern": {"(": 2}},
        {"lora_alpha": "16"},
        {"lora_alpha": None},
        {"use_rslora": "false"},
    ],
    ids=str,
)
def test_an_option_that_is_unsupported_or_wrong_is_refused_by_name(settings, tmp_path):
    folder = copied(LORA / "plain", tmp_path)
    edit_json(folder / "adapter_config.json", **settings)
    with pytest.raises(fx.CheckpointError, match=rf"adapter_config\.json: {next(iter(settings))}"):
        merged(folder)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("plain", renamed("layers.1.", "layers.7."), "no tensor for model.layers.7"),
        ("plain", lambda t: t | {"base_model.model.score.weight": torch.ones(2, 16)}, "no tensor for .*score.weight"),
        ("plain", lambda t: t | {"base_model.model.lm_head.weight": torch.ones(20, 4)}, r"\[20, 4\], but lm_head"),
        ("plain", lambda t: t | {f"base_model.model.{Q}.lora_E": torch.ones(4)}, "lora_E"),
        ("plain", without("0.mlp.down_proj.lora_B"), "down_proj.lora_B.weight is missing"),
        ("plain", renamed("down_proj", "up_proj"), r"is for a weight of \[16, 24\]"),
        ("plain", without("lora"), "no LoRA factors"),
        ("dora", without("magnitude"), "lora_magnitude_vector is missing"),
        ("modules_to_save", renamed("1.input_layernorm", "5.input_layernorm"), "no tensor for .*layers.5"),
        ("kohya", lambda t: t | {f"{KOHYA_Q}.dora_scale": torch.ones(8, 1)}, "dora_scale"),
        ("kohya", lambda t: t[f"{KOHYA_Q}.alpha"].fill_(torch.nan), "alpha is not one finite"),
        ("kohya", without("to_q.lora_up"), "lora_up.weight is missing"),
        ("kohya", renamed(KOHYA_Q, "lora_te_text_model_q"), "no tensor for lora_te_text_model_q.*several models"),
    ],
)
def test_a_tensor_that_does_not_fit_is_refused_by_name(name, change, message, tmp_path):
    folder = copied(LORA / name, tmp_path)
    edit_tensors(folder / ("lora.safetensors" if name == "kohya" else "adapter_model.safetensors"), change)
    with pytest.raises(fx.CheckpointError, match=message):
        merged(folder)


def test_peft_tensors_without_their_config_are_refused(tmp_path):
    (copied(LORA / "plain", tmp_path) / "adapter_config.json").unlink()
    with pytest.raises(fx.CheckpointError, match=r"no adapter_config\.json"):
        merged(tmp_path / "plain")


@pytest.mark.parametrize("prefix", ["text_model.", "", "cond_stage_model.transformer.text_model."])
@pytest.mark.parametrize("model", ["te", "te2"])
def test_kohya_finds_a_text_encoder_and_takes_the_rank_for_a_missing_alpha(prefix, model):
    weight, down, up = torch.randn(4, 4), torch.randn(2, 4), torch.randn(4, 2)
    label, name = (
        f"lora_{model}_text_model_encoder_layers_0_self_attn_q_proj",
        f"{prefix}encoder.layers.0.self_attn.q_proj",
    )
    adapter = {f"{label}.lora_down.weight": down, f"{label}.lora_up.weight": up}
    assert_close(
        fx.read_state_dict({f"{name}.weight": weight}, adapter=adapter), {f"{name}.weight": weight + up @ down}
    )


def test_a_kohya_name_with_two_meanings_is_refused():
    adapter = {"lora_unet_a_b_c.lora_down.weight": torch.ones(1, 2), "lora_unet_a_b_c.lora_up.weight": torch.ones(2, 1)}
    with pytest.raises(fx.CheckpointError, match="could mean any of"):
        fx.open_checkpoint({"a.b_c.weight": torch.ones(2, 2), "a_b.c.weight": torch.ones(2, 2)}, adapter=adapter)


def test_a_bare_dequantize_flag_may_come_before_the_source(capsys):
    assert main(["inspect", "--dequantize", str(next(iter(QUANTIZED.iterdir())))]) == 0
    assert "tensors" in capsys.readouterr().out


def test_inspect_marks_the_merged_weights(capsys):
    assert main(["inspect", str(LORA / "plain/base"), "--adapter", str(LORA / "plain"), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["tensors"][f"{Q}.weight"]["note"] == "merged with LoRA of rank 4"


def test_the_first_pattern_that_matches_a_module_wins(tmp_path):
    model = llama()
    base = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    # In the order in which PEFT saves them, which is sorted.
    patterns = {"0.self_attn.q_proj": 1, "q_proj": 3}
    adapted = trained(model, tmp_path, target_modules=["q_proj"], rank_pattern=patterns, alpha_pattern=patterns)
    assert_close(fx.read_state_dict(base, adapter=tmp_path), adapted.merge_and_unload().state_dict())


@pytest.mark.parametrize("parts", [["hada_w1_a", "hada_w1_b", "hada_w2_a", "hada_w2_b"], ["lokr_w1", "lokr_w2"]])
def test_the_lycoris_kinds_are_refused(parts):
    adapter = {f"lora_unet_fc.{part}": torch.ones(2, 2) for part in parts}
    with pytest.raises(fx.CheckpointError, match="not a kohya file"):
        fx.open_checkpoint({"fc.weight": torch.ones(2, 2)}, adapter=adapter)
    with pytest.raises(fx.CheckpointError, match=parts[0]):
        fx.open_checkpoint({"fc.weight": torch.ones(2, 2)}, adapter=adapter | {"lora_unet_fc.alpha": torch.tensor(1)})


def test_a_float32_model_keeps_an_update_that_the_bfloat16_base_would_round_away():
    base, factor = {"fc.weight": torch.ones(1, 1).bfloat16()}, torch.full((1, 1), 2.0**-6)
    adapter = {"lora_unet_fc.lora_down.weight": factor, "lora_unet_fc.lora_up.weight": factor}
    assert fx.read_state_dict(base, adapter=adapter)["fc.weight"] == 1
    params = fx.import_torch_ckpt(base, [fx.linear("fc")], adapter=adapter, like=shapes(fc__kernel=(1, 1)))
    assert params["fc"]["kernel"] == 1 + 2.0**-12


def test_a_folder_with_two_different_adapters_is_refused(tmp_path):
    folder = copied(LORA / "plain", tmp_path)
    tensors = safetensors.torch.load_file(folder / "adapter_model.safetensors")
    torch.save(tensors, folder / "adapter_model.bin")
    assert_close(merged(folder), expected(folder))
    torch.save({name: 2 * tensor for name, tensor in tensors.items()}, folder / "adapter_model.bin")
    with pytest.raises(fx.CheckpointError, match="two models"):
        merged(folder)
