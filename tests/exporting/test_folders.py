"""An exported folder loads in its library with no step by hand."""

import json
import shutil

import jax
import numpy as np
import pytest
import safetensors.numpy
import torch
from flax import nnx

import fluximport as fx
from tests.exporting.tiny_models import RULES, assert_same_logits, config_of, contents, like, llama, load, moved
from tests.support import assert_same_trees, normal, randomized

AS_IT_IS = [fx.param("**")]


def as_they_are(source):
    return jax.tree.map(lambda leaf: leaf + 1, fx.import_torch_ckpt(source, AS_IT_IS))


def test_the_config_and_the_tokenizer_come_along_and_nothing_else(base, ported, tmp_path):
    from transformers import AutoTokenizer

    expected = set(contents(base))
    for name in ("README.md", "optimizer.pt", "trainer_state.json", "train.py", "notes.txt", "pytorch_model.bin"):
        (base / name).write_text("{}")
    fx.export_torch_ckpt(trained := moved(ported, 1e-3), out := tmp_path / "out", RULES, template=base, dtype="float32")
    assert set(contents(out)) == expected
    assert config_of(out) == config_of(base) | {"dtype": "float32"}
    assert_same_logits(load(out), trained)
    tokenizer = AutoTokenizer.from_pretrained(out)
    assert (tokenizer.encode("c b"), tokenizer.chat_template) == ([2, 1], "{{ messages }}")


def test_a_single_file_brings_no_neighbours(published, ported, tmp_path):
    fx.export_torch_ckpt(ported, tmp_path, RULES, template=published / "model.safetensors")
    assert list(contents(tmp_path)) == ["model.safetensors"]


def test_a_folder_on_a_web_server_brings_the_usual_files(published, ported, server, tmp_path):
    server.files.update({f"/m/{name}": data for name, data in contents(published).items()})
    fx.export_torch_ckpt(ported, tmp_path, RULES, template=f"{server.url}/m/")
    assert set(contents(tmp_path)) == set(contents(published))


def test_custom_code_and_sentence_transformers_modules_come_along(base, ported, tmp_path):
    (base / "config.json").write_text(json.dumps(config_of(base) | {"auto_map": {"AutoModel": "mine.Mine"}}))
    (base / "modules.json").write_text(json.dumps([{"path": ""}, {"path": "1_Pooling"}, {"path": "2_Normalize"}]))
    (base / "1_Pooling").mkdir()
    for name in ("mine.py", "1_Pooling/config.json"):
        (base / name).write_text("raise SystemExit")
    fx.export_torch_ckpt(ported, tmp_path / "out", RULES, template=base)
    assert set(contents(tmp_path / "out")) == set(contents(base))
    (base / "modules.json").write_text(json.dumps([{"path": "../base"}]))
    with pytest.raises(fx.CheckpointError, match=r"modules\.json: .* not the name of a subfolder"):
        fx.export_torch_ckpt(ported, tmp_path / "other", RULES, template=base)


def test_the_users_files_stay_and_their_config_changes_only_where_it_must(published, ported, tmp_path):
    own = config_of(published) | {"mine": 1, "max_position_embeddings": 99}
    (tmp_path / "config.json").write_text(json.dumps(own))
    (tmp_path / "generation_config.json").write_text('{"max_length": 7}')
    before = contents(tmp_path)
    fx.export_torch_ckpt(ported, tmp_path, RULES, template=published)
    assert before.items() <= contents(tmp_path).items()

    stale = {"vocab_size": 24, "quantization_config": {"quant_method": "fp8"}}
    (tmp_path / "config.json").write_text(json.dumps(own | stale))
    fx.export_torch_ckpt(ported, tmp_path, RULES, template=published, dtype=torch.float32, config={"use_cache": False})
    assert config_of(tmp_path) == own | {"dtype": "float32", "use_cache": False}
    assert load(tmp_path).generation_config.max_length == 7


def test_the_config_of_another_model_in_the_output_is_refused(published, ported, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(config_of(published) | {"num_hidden_layers": 3}))
    with pytest.raises(fx.RuleError, match="differs from the template's in num_hidden_layers"):
        fx.export_torch_ckpt(ported, tmp_path, RULES, template=published)


def test_config_changes_one_key_of_a_section_and_the_dtype_changes_in_all(tmp_path):
    safetensors.numpy.save_file({"w": normal(2)}, tmp_path / "model.safetensors")
    text = {"torch_dtype": "float32", "a": 1, "b": 2}
    (tmp_path / "config.json").write_text(json.dumps({"torch_dtype": "float32", "text_config": text}))
    options = {"template": tmp_path, "dtype": "float16", "config": {"text_config": {"b": 3}}}
    fx.export_torch_ckpt(as_they_are(tmp_path), tmp_path / "out", AS_IT_IS, **options)
    expected = {"torch_dtype": "float16", "text_config": {"torch_dtype": "float16", "a": 1, "b": 3}}
    assert config_of(tmp_path / "out") == expected


@pytest.mark.parametrize(
    ("out", "options", "cause"),
    [
        ("m.pt", {"config": {"a": 1}}, "goes into a folder"),
        ("out", {"config": {"a": object()}}, "JSON values"),
        ("out", {"config": {"quantization_config": {"bits": 4}}}, "not quantized"),
        ("out", {"dtype": "int8"}, "floating type"),
        ("m.pt", {"metadata": {"a": "b"}}, "only safetensors"),
        ("m.safetensors", {"metadata": {"a": 1}}, "text to text"),
    ],
)
def test_a_bad_option_is_refused_and_nothing_is_written(tmp_path, out, options, cause):
    with pytest.raises(fx.FluxImportError, match=cause):
        fx.export_torch_ckpt({"w": normal(2)}, tmp_path / out, AS_IT_IS, template={"w": normal(2)}, **options)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("way", ["new", "in place", "over a .bin", "from a mapping"])
def test_diffusers_loads_the_new_weights(tmp_path, way):
    from diffusers import AutoencoderKL

    vae = randomized(AutoencoderKL(block_out_channels=[4], norm_num_groups=2))
    vae.save_pretrained(source := tmp_path / "vae", safe_serialization=way != "over a .bin")
    out, template = tmp_path / "out" if way == "new" else source, vae.state_dict() if "mapping" in way else source
    fx.export_torch_ckpt(as_they_are(source), out, AS_IT_IS, template=template, max_shard_bytes=5000)
    assert not list(out.glob("model*"))
    expected = {name: tensor + 1 for name, tensor in vae.state_dict().items()}
    torch.testing.assert_close(dict(AutoencoderKL.from_pretrained(out).state_dict()), expected, rtol=0, atol=0)


def test_a_diffusers_pipeline_is_not_a_models_folder(tmp_path):
    (tmp_path / "model_index.json").write_text("{}")
    with pytest.raises(fx.CheckpointError, match="one of its models"):
        fx.export_torch_ckpt({"w": normal(2)}, tmp_path, AS_IT_IS, template={"w": normal(2)})


@pytest.fixture
def adapter(tmp_path):
    from peft import LoraConfig, get_peft_model

    config = LoraConfig(r=2, lora_alpha=6, target_modules=["q_proj"], init_lora_weights=False)
    get_peft_model(llama(), config).save_pretrained(tmp_path / "adapter")
    return tmp_path / "adapter"


@pytest.mark.parametrize("out", ["adapter", "base", "new"])
def test_an_adapters_tensors_go_where_peft_reads_them_and_the_base_stays(adapter, base, tmp_path, out):
    from peft import PeftModel, get_peft_model_state_dict

    before, old = contents(base), fx.read_state_dict(adapter)
    fx.export_torch_ckpt(as_they_are(adapter), tmp_path / out, AS_IT_IS, template=adapter, max_shard_bytes=100)
    assert before.items() <= contents(base).items()
    loaded = get_peft_model_state_dict(PeftModel.from_pretrained(llama(), tmp_path / out))
    torch.testing.assert_close(loaded, {name: torch.tensor(array + 1) for name, array in old.items()}, rtol=0, atol=0)


def test_factors_from_a_plain_mapping_leave_the_base_too(base):
    before, template = contents(base), {"fc.lora_A.weight": normal(1, 2), "fc.lora_B.weight": normal(2, 1)}
    fx.export_torch_ckpt(as_they_are(template), base, AS_IT_IS, template=template)
    assert contents(base) == before | {"adapter_model.safetensors": contents(base)["adapter_model.safetensors"]}


def test_a_whole_model_with_low_rank_layers_is_no_adapter(tmp_path):
    from peft import LoraConfig, get_peft_model

    wrapped = get_peft_model(llama(), LoraConfig(target_modules=["q_proj"])).state_dict()
    for at, template in enumerate([wrapped, {"w_lora.lora.0.weight": normal(2, 2), "norm.weight": normal(2)}]):
        fx.export_torch_ckpt(as_they_are(template), tmp_path / str(at), AS_IT_IS, template=template)
        assert list(contents(tmp_path / str(at))) == ["model.safetensors"]


def test_a_whole_model_does_not_go_under_an_old_adapter(adapter, published, ported):
    before = contents(adapter)
    with pytest.raises(fx.CheckpointError, match="would stay in force"):
        fx.export_torch_ckpt(ported, adapter, RULES, template=published)
    assert contents(adapter) == before


def test_a_quantized_template_gives_dense_weights_and_a_config_that_says_so(shared, tmp_path):
    for sample in sorted((shared / "packed" / "quantized").iterdir()):
        source = shutil.copytree(sample, tmp_path / sample.name, ignore=shutil.ignore_patterns("expected*"))
        params = fx.import_torch_ckpt(source, AS_IT_IS, dequantize="float32")
        fx.export_torch_ckpt(params, out := tmp_path / "out" / sample.name, AS_IT_IS, template=source, dtype="float32")
        written = safetensors.numpy.load_file(out / "model.safetensors")
        for name, array in safetensors.numpy.load_file(sample / "expected.safetensors").items():
            np.testing.assert_allclose(written[name], array, atol=1e-6, err_msg=sample.name)
        assert "quantization_config" not in config_of(out)
        # Rounding what was only dequantized loses no training, and so draws no warning.
        fx.export_torch_ckpt(params, out, AS_IT_IS, template=source, dtype="bfloat16")
        with pytest.raises(fx.CheckpointError, match="it is the template"):
            fx.export_torch_ckpt(params, source, AS_IT_IS, template=source)


def test_codes_and_scales_stay_quantized(tmp_path):
    (source := tmp_path / "source").mkdir()
    codes = normal(4, 4).astype(jax.numpy.float8_e4m3fn)
    template = {"fc.weight": codes, "fc.weight_scale_inv": np.ones((1, 1), np.float32)}
    params = fx.import_torch_ckpt(template, AS_IT_IS)
    config = {"dtype": "bfloat16", "quantization_config": {"quant_method": "fp8", "weight_block_size": [4, 4]}}
    fx.export_torch_ckpt(params, source, AS_IT_IS, template=template, config=config)
    fx.export_torch_ckpt(params, out := tmp_path / "out", AS_IT_IS, template=source)
    assert_same_trees(fx.read_state_dict(out), template)
    assert config_of(out) == config
    with pytest.raises(fx.RuleError, match="stay quantized"):
        fx.export_torch_ckpt(params, out, AS_IT_IS, template=source, dtype="float16")


def test_added_tokens_change_the_config_and_the_head_stays_tied(published, ported, tmp_path):
    model = nnx.clone(ported)
    model.embed_tokens.embedding = nnx.Param(normal(24, 16))
    with pytest.raises(fx.RuleError, match="resize=True"):
        fx.export_torch_ckpt(model, tmp_path, RULES, template=published)
    fx.export_torch_ckpt(model, tmp_path, RULES, template=published, resize=True, dtype="float32")
    loaded = load(tmp_path)
    assert loaded.lm_head.weight is loaded.model.embed_tokens.weight
    assert_same_logits(loaded, model, np.array([[23, 1, 21]]))


@pytest.mark.parametrize("labels", [None, {0: "a", 1: "b", 2: "c"}])
def test_a_resized_classifier_gets_its_labels(tmp_path, labels):
    from transformers import BertConfig, BertForSequenceClassification

    sizes = {"hidden_size": 4, "num_attention_heads": 1, "intermediate_size": 4, "num_hidden_layers": 2}
    BertForSequenceClassification(BertConfig(vocab_size=9, **sizes)).save_pretrained(tmp_path)
    params = as_they_are(tmp_path)
    params["params"]["classifier"] = {"weight": normal(3, 4), "bias": normal(3)}
    config = labels and {"id2label": labels}
    fx.export_torch_ckpt(params, tmp_path, AS_IT_IS, template=tmp_path, resize=True, config=config)
    loaded = BertForSequenceClassification.from_pretrained(tmp_path)
    np.testing.assert_array_equal(loaded.classifier.weight.detach(), normal(3, 4))
    assert loaded.config.id2label[2] == ("c" if labels else "LABEL_2")


def test_a_size_that_the_config_cannot_follow_is_refused(tmp_path):
    llama(tie_word_embeddings=False).save_pretrained(tmp_path)
    params = as_they_are(tmp_path)
    params["params"]["model"]["embed_tokens"]["weight"] = normal(24, 16)
    with pytest.raises(fx.RuleError, match=r"20 remains in lm_head\.weight"):
        fx.export_torch_ckpt(params, tmp_path / "a", AS_IT_IS, template=tmp_path, resize=True)
    params = as_they_are(tmp_path)
    params["params"]["model"]["norm"]["weight"] = normal(5)
    with pytest.raises(fx.RuleError, match="Set it with config="):
        fx.export_torch_ckpt(params, tmp_path / "b", AS_IT_IS, template=tmp_path, resize=True, config={"a": True})


def test_a_head_that_was_stored_as_a_copy_and_trained_apart_is_untied(tmp_path):
    (model := llama()).config.save_pretrained(tmp_path)
    safetensors.numpy.save_file({k: v.numpy() for k, v in model.state_dict().items()}, tmp_path / "model.safetensors")
    fx.export_torch_ckpt(as_they_are(tmp_path), tmp_path / "a", AS_IT_IS, template=tmp_path)
    fx.export_torch_ckpt(moved(as_they_are(tmp_path), 1), tmp_path / "b", AS_IT_IS, template=tmp_path)
    assert [config_of(tmp_path / name)["tie_word_embeddings"] for name in "ab"] == [True, False]


def test_a_bucket_serves_for_the_template_the_parameters_and_the_output(published, ported, bucket, tmp_path):
    for name, data in contents(published).items():
        bucket.put(f"base/{name}", data)
    bucket.put("out/generation_config.json", b"{}")
    fx.save_params(ported, f"{bucket.url}/p.safetensors", storage_options=bucket.options)
    options = {"template": f"{bucket.url}/base", "like": like, "storage_options": bucket.options}
    fx.export_torch_ckpt(f"{bucket.url}/p.safetensors", f"{bucket.url}/out", RULES, dtype="float32", **options)
    for name in contents(published):
        (tmp_path / name).write_bytes(bucket.get(f"out/{name}"))
    assert config_of(tmp_path, "generation_config.json") == {}
    assert_same_logits(load(tmp_path), ported)


def test_the_head_of_an_encoder_decoder_is_untied_only_on_request(tmp_path):
    config = {"is_encoder_decoder": True, "tie_word_embeddings": True}
    (tmp_path / "config.json").write_text(json.dumps(config))
    weights = {"shared.weight": normal(4, 2), "lm_head.weight": normal(4, 2)}
    safetensors.numpy.save_file(weights, tmp_path / "model.safetensors")
    with pytest.raises(fx.RuleError, match="also scales the logits"):
        fx.export_torch_ckpt(moved(as_they_are(tmp_path), 1), tmp_path / "out", AS_IT_IS, template=tmp_path)
    untied = {"tie_word_embeddings": False}
    fx.export_torch_ckpt(moved(as_they_are(tmp_path), 1), tmp_path / "out", AS_IT_IS, template=tmp_path, config=untied)
    assert config_of(tmp_path / "out") == config | untied


def test_resized_token_types_and_positions_reach_the_config(tmp_path):
    from transformers import BertConfig, BertModel

    sizes = {"hidden_size": 4, "num_attention_heads": 1, "intermediate_size": 4, "num_hidden_layers": 1}
    BertModel(BertConfig(vocab_size=6, type_vocab_size=6, max_position_embeddings=6, **sizes)).save_pretrained(tmp_path)
    params = as_they_are(tmp_path)
    params["params"]["embeddings"]["token_type_embeddings"]["weight"] = normal(3, 4)
    params["params"]["embeddings"]["position_embeddings"]["weight"] = normal(9, 4)
    fx.export_torch_ckpt(params, tmp_path, AS_IT_IS, template=tmp_path, resize=True)
    config = BertModel.from_pretrained(tmp_path).config
    assert (config.vocab_size, config.type_vocab_size, config.max_position_embeddings) == (6, 3, 9)


@pytest.mark.parametrize("name", ["", "model.safetensors"])
def test_a_whole_model_beside_its_base_and_an_adapter_is_refused(adapter, base, published, ported, name):
    shutil.copytree(adapter, base, dirs_exist_ok=True)
    with pytest.raises(fx.CheckpointError, match="would stay in force"):
        fx.export_torch_ckpt(ported, base / name, RULES, template=published)
    assert contents(adapter).items() <= contents(base).items()


def test_bin_weights_and_variants_stay_and_the_library_loads_the_new_ones(published, ported, tmp_path):
    (old := llama()).save_pretrained(tmp_path, variant="fp16", max_shard_size=4000)
    torch.save(old.state_dict(), tmp_path / "pytorch_model.bin")
    before = {name: data for name, data in contents(tmp_path).items() if "model" in name}
    fx.export_torch_ckpt(trained := moved(ported, 0.1), tmp_path, RULES, template=published, dtype="float32")
    assert before.items() <= contents(tmp_path).items()
    assert_same_logits(load(tmp_path), trained)


def test_a_shard_index_brings_the_licence_and_the_processor_and_a_selected_part_brings_nothing(tmp_path):
    weights = {"a.w": normal(2), "b.w": normal(3)}
    fx.export_torch_ckpt(params := as_they_are(weights), tmp_path / "t", AS_IT_IS, template=weights, max_shard_bytes=8)
    companions = ["LICENSE", "config.json", "preprocessor_config.json"]
    for name in companions:
        (tmp_path / "t" / name).write_text("{}")
    fx.export_torch_ckpt(params, tmp_path / "all", AS_IT_IS, template=tmp_path / "t/model.safetensors.index.json")
    assert set(contents(tmp_path / "all")) == {*companions, "model.safetensors"}
    with pytest.warns(UserWarning, match="only the selected"):
        fx.export_torch_ckpt({"w": normal(2)}, tmp_path / "part", AS_IT_IS, template=tmp_path / "t", select="a")
    assert list(contents(tmp_path / "part")) == ["model.safetensors"]


def small_model(folder, files, weights=None):
    """A model folder with these files, each given as JSON data or as bytes."""
    folder.mkdir(exist_ok=True)
    for name, data in ({"config.json": {"model_type": "x"}} | files).items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(data if isinstance(data, bytes) else json.dumps(data).encode())
    safetensors.numpy.save_file(weights or {"w": normal(2, 2)}, folder / "model.safetensors")
    return folder


def export(template, out, **options):
    fx.export_torch_ckpt(as_they_are(template), out, AS_IT_IS, template=template, **options)


@pytest.mark.filterwarnings("ignore:.*only the selected")
@pytest.mark.parametrize("holds", ["the whole model", "its config"])
def test_a_selected_part_never_lands_under_the_config_of_the_whole(tmp_path, holds):
    whole = small_model(tmp_path / "whole", {}, {"body.w": normal(2, 2)})
    shutil.copytree(whole, out := tmp_path / "out")
    if holds == "its config":
        (out / "model.safetensors").unlink()
    template = whole if holds == "its config" else whole / "model.safetensors"
    params, before = {"w": normal(2, 2, seed=1)}, contents(out)
    with pytest.raises(fx.CheckpointError, match=r"describes a whole model.*strip_prefix="):
        fx.export_torch_ckpt(params, out, AS_IT_IS, template=template, select="body")
    assert contents(out) == before

    fx.export_torch_ckpt(params, out, AS_IT_IS, template=template, strip_prefix="body")
    assert_same_trees(safetensors.numpy.load_file(out / "model.safetensors"), {"body.w": params["w"]})

    part = small_model(tmp_path / "part", {"config.json": {"model_type": "body"}})
    fx.export_torch_ckpt(params, part, AS_IT_IS, template=template, select="body")
    assert_same_trees(safetensors.numpy.load_file(part / "model.safetensors"), params)


@pytest.mark.parametrize("is_our_export", [False, True])
@pytest.mark.parametrize(
    ("first", "second"),
    [
        ({"vocab.txt": b"a\nb"}, {"vocab.txt": b"b\na"}),
        ({"preprocessor_config.json": {"size": 224}}, {"preprocessor_config.json": {"size": 384}}),
        ({"chat_template.jinja": b"chat"}, {}),
        ({"additional_chat_templates/tool_use.jinja": b"tools"}, {}),
        ({"config.json": {"model_type": "x", "sliding_window": 4}}, {}),
        ({"config.json": {"model_type": "x", "eos_token_id": 1}}, {"config.json": {"model_type": "x"}}),
    ],
)
def test_new_weights_never_land_under_another_models_files(tmp_path, first, second, is_our_export):
    out = small_model(tmp_path / "first", first)
    if is_our_export:
        export(out, out := tmp_path / "out")
    before = contents(out)
    with pytest.raises(fx.CheckpointError, match="may describe another model"):
        export(small_model(tmp_path / "second", second), out)
    assert contents(out) == before


def test_files_that_differ_only_in_who_saved_them_are_the_same_models(tmp_path):
    old, new = (
        small_model(tmp_path / version, {"generation_config.json": {"top_k": 5, "transformers_version": version}})
        for version in "45"
    )
    (old / "train_config.json").write_text("{}")
    export(new, old)
    np.testing.assert_array_equal(fx.read_state_dict(old)["w"], normal(2, 2) + 1)


@pytest.mark.parametrize("is_saved_first", [False, True])
def test_a_tokenizer_with_added_tokens_stays_through_every_export(published, ported, tmp_path, is_saved_first):
    from transformers import AutoTokenizer

    (tokenizer := AutoTokenizer.from_pretrained(published)).add_tokens(["new"])
    if not is_saved_first:
        fx.export_torch_ckpt(ported, tmp_path, RULES, template=published)
    tokenizer.save_pretrained(tmp_path)
    for template in (published, published / "model.safetensors", published):
        fx.export_torch_ckpt(ported, tmp_path, RULES, template=template)
    assert AutoTokenizer.from_pretrained(tmp_path).encode("new") == [20]


def test_another_vocabulary_is_refused_in_a_folder_without_weights_too(tmp_path):
    template = small_model(tmp_path / "template", {"vocab.json": {"a": 0, "b": 1}})
    (tmp_path / "vocab.json").write_text(json.dumps({"b": 0, "a": 1}))
    with pytest.raises(fx.CheckpointError, match="another vocabulary"):
        export(template, tmp_path)


@pytest.mark.parametrize("other", [{"l.0.w": normal(3, 3)}, {"l.0.w": normal(2, 2), "l.1.w": normal(2, 2)}])
def test_weights_with_no_config_do_not_land_under_that_of_other_sizes(tmp_path, other):
    small_model(tmp_path, {}, {"l.0.w": normal(2, 2)})
    with pytest.raises(fx.CheckpointError, match="describes weights of other sizes"):
        export(other, tmp_path)


@pytest.mark.parametrize("name", ["LICENSE", "config.json", "additional_chat_templates"])
def test_a_link_out_of_the_template_is_not_copied(tmp_path, name):
    template, private = small_model(tmp_path / "template", {}), small_model(tmp_path / "private", {"a.jinja": b"key"})
    (template / name).unlink(missing_ok=True)
    (template / name).symlink_to(private if "chat" in name else private / "config.json")
    with pytest.raises(fx.CheckpointError, match="links to a file outside"):
        export(template, tmp_path / "out")
    assert not (tmp_path / "out").exists()
    export(template, template)


def test_links_within_the_template_or_into_the_hubs_cache_are_followed(tmp_path):
    template = small_model(tmp_path / "template", {"legal/terms": b"terms"})
    (template / "LICENSE").symlink_to("legal/terms")
    (blobs := tmp_path / "models--org--name/blobs").mkdir(parents=True)
    (blobs / "0f").write_text("a")
    (template / "vocab.txt").symlink_to(blobs / "0f")
    (tmp_path / "alias").symlink_to(template)
    export(tmp_path / "alias", tmp_path / "out")
    assert {"LICENSE": b"terms", "vocab.txt": b"a"}.items() <= contents(tmp_path / "out").items()


def test_named_chat_templates_come_along(base, ported, tmp_path):
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(base)
    tokenizer.chat_template = {"default": "plain", "tool_use": "with tools"}
    tokenizer.save_pretrained(base)
    fx.export_torch_ckpt(ported, tmp_path / "out", RULES, template=base)
    assert AutoTokenizer.from_pretrained(tmp_path / "out").chat_template == tokenizer.chat_template


@pytest.mark.parametrize("buffer", [np.ones((1, 1, 2, 2), np.uint8), np.ones((2, 2), np.uint8), np.int32([[0, 1]])])
def test_an_integer_buffer_does_not_pass_for_codes(tmp_path, buffer):
    weights = {"w": normal(2, 2).astype(np.float16), "buffer": buffer}
    export(small_model(tmp_path, {"config.json": {"dtype": "float16"}}, weights), tmp_path / "out", dtype="float32")
    assert config_of(tmp_path / "out") == {"dtype": "float32"}


def test_a_head_is_untied_where_the_config_leaves_the_tie_to_its_default(tmp_path):
    small_model(tmp_path, {}, {"wte.weight": normal(4, 2), "lm_head.weight": normal(4, 2)})
    export(tmp_path, tmp_path / "alike")
    fx.export_torch_ckpt(moved(as_they_are(tmp_path), 1), tmp_path / "apart", AS_IT_IS, template=tmp_path)
    assert [config_of(tmp_path / name).get("tie_word_embeddings") for name in ("alike", "apart")] == [None, False]
