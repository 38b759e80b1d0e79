"""Adapters of models whose tensors transformers renames or fuses on loading, against PEFT's own merge."""

import json

import peft
import pytest
import safetensors.torch
import torch
import transformers as tf

import fluximport as fx
from fluximport.checkpoint.adapters import loaded_names
from scripts import make_transformers_names
from tests.checkpoint.packed_samples import assert_close, edit_tensors, renamed
from tests.support import randomized

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft", "ignore::RuntimeWarning:peft")

SIZES = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
TEXT = SIZES | {"vocab_size": 32, "num_key_value_heads": 2, "head_dim": 8}
VISION = SIZES | {"image_size": 8, "patch_size": 4}
EXPERTS = {"num_experts_per_tok": 2}
ROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [1, 1, 2]}}
QWEN_VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 16}


def llava(tower):
    config = tf.LlavaConfig(text_config=TEXT | {"model_type": "llama"}, vision_config=VISION | {"model_type": tower})
    return tf.LlavaForConditionalGeneration(config)


def qwen_moe(width=12):
    return tf.Qwen3MoeForCausalLM(tf.Qwen3MoeConfig(**TEXT, **EXPERTS, num_experts=11, moe_intermediate_size=width))


MODELS = {
    "gemma3": lambda: tf.Gemma3ForConditionalGeneration(
        tf.Gemma3Config(text_config=TEXT, vision_config=VISION, mm_tokens_per_image=4)
    ),
    "llava": lambda: llava("clip_vision_model"),
    "llava with another tower": lambda: llava("dinov2"),
    "qwen2.5-vl": lambda: tf.Qwen2_5_VLForConditionalGeneration(
        tf.Qwen2_5_VLConfig(text_config=TEXT | ROPE, vision_config=QWEN_VISION)
    ),
    "vit": lambda: tf.ViTForImageClassification(tf.ViTConfig(**VISION)),
    "dinov2": lambda: tf.Dinov2Model(tf.Dinov2Config(**VISION)),
    "qwen3-moe": qwen_moe,
    "square experts": lambda: qwen_moe(8),
    "mixtral": lambda: tf.MixtralForCausalLM(tf.MixtralConfig(**TEXT, **EXPERTS, num_local_experts=3)),
    "gpt-oss": lambda: tf.GptOssForCausalLM(
        tf.GptOssConfig(**TEXT | {"intermediate_size": 16}, **EXPERTS, num_local_experts=3)
    ),
}
FUSED = {"target_modules": ["q_proj"], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}


def save_all(model, folder, **options):
    randomized(model).save_pretrained(folder / "base")
    loaded = type(model).from_pretrained(folder / "base")
    adapted = peft.get_peft_model(loaded, peft.LoraConfig(r=2, lora_alpha=3, **options))
    with torch.no_grad():
        for parameter in filter(lambda parameter: parameter.requires_grad, adapted.parameters()):
            parameter.normal_()
    adapted.save_pretrained(folder / "adapter", save_embedding_layers=False)
    adapted.merge_and_unload().save_pretrained(folder / "merged")


def assert_merges(folder):
    assert_close(fx.read_state_dict(folder / "base", adapter=folder / "adapter"), fx.read_state_dict(folder / "merged"))


@pytest.mark.parametrize("name", MODELS)
def test_an_adapter_of_every_layer_merges_into_its_own_base(name, tmp_path):
    save_all(MODELS[name](), tmp_path, **(FUSED if name == "gpt-oss" else {"target_modules": "all-linear"}))
    assert_merges(tmp_path)


@pytest.mark.parametrize("name", MODELS)
def test_the_loaded_names_are_those_of_transformers(name, tmp_path):
    (model := MODELS[name]()).save_pretrained(tmp_path)
    with fx.open_checkpoint(tmp_path) as checkpoint:
        found = loaded_names.loaded_names(checkpoint, json.loads((tmp_path / "config.json").read_text()))
    assert {new.name for new in found.values()} | {"lm_head.weight"} == {*model.state_dict(), "lm_head.weight"}


def test_the_table_is_that_of_the_installed_transformers():
    table = json.loads(make_transformers_names.TABLE.read_text())
    assert table["changes"] == make_transformers_names.changes(), "run scripts/make_transformers_names.py"


@pytest.mark.parametrize("start", ["mica", "nora"])
def test_starts_that_leave_the_base_alone(start, tmp_path):
    save_all(tf.LlamaForCausalLM(tf.LlamaConfig(**TEXT)), tmp_path, target_modules=["q_proj"], init_lora_weights=start)
    assert_merges(tmp_path)


def test_an_adapter_with_the_names_of_transformers_4(tmp_path):
    save_all(MODELS["llava"](), tmp_path, target_modules=["q_proj"])
    file = tmp_path / "adapter/adapter_model.safetensors"
    with fx.open_checkpoint(tmp_path / "base") as base:
        tower = next(name for name in base if "vision_tower" in name and "encoder" in name).partition("encoder")[0]
    edit_tensors(file, renamed("vision_tower.", tower))
    assert_merges(tmp_path)
    edit_tensors(file, renamed("model.vision_tower.", "vision_tower."))
    edit_tensors(file, renamed("model.language_model.", "language_model.model."))
    assert_merges(tmp_path)


def test_factors_that_fit_square_experts_both_ways_are_refused(tmp_path):
    save_all(qwen_moe(16), tmp_path, target_modules=[], target_parameters=["experts.down_proj"])
    with pytest.raises(fx.CheckpointError, match="in more than one way"):
        assert_merges(tmp_path)


def test_experts_of_another_base_are_refused(tmp_path):
    save_all(qwen_moe(), tmp_path, **FUSED)
    qwen_moe(10).save_pretrained(tmp_path / "other")
    with pytest.raises(fx.CheckpointError, match="do not fit its tensors"):
        fx.open_checkpoint(tmp_path / "other", adapter=tmp_path / "adapter")


@pytest.mark.parametrize("components", [[], ["transformer"], ["transformer", "text_encoder"]], ids=str)
def test_one_file_that_diffusers_wrote(components, tmp_path):
    from diffusers import FluxPipeline, FluxTransformer2DModel

    model = randomized(FluxTransformer2DModel(1, 4, 4, 1, 1, 8, 2, 8, 8, axes_dims_rope=(2, 2, 4)))
    base = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    options = {"target_modules": ["to_q", "to_k"], "alpha_pattern": {"to_k": 7}, "init_lora_weights": False}
    model.add_adapter(config := peft.LoraConfig(r=2, lora_alpha=5, **options))
    layers = {f"{name}_lora_layers": peft.get_peft_model_state_dict(model) for name in components}
    if components:
        layers = {key: {name: tensor.clone() for name, tensor in state.items()} for key, state in layers.items()}
        headers = {f"{name}_lora_adapter_metadata": config.to_dict() for name in components}
        FluxPipeline.save_lora_weights(tmp_path, **layers, **headers)
    else:
        model.save_lora_adapter(tmp_path)
    model.fuse_lora()
    model.unload_lora()
    adapter = tmp_path / "pytorch_lora_weights.safetensors"
    assert "lora_adapter_metadata" in safetensors.safe_open(adapter, "pt").metadata()
    if len(components) > 1:
        with pytest.raises(fx.CheckpointError, match=r"several models.*select="):
            fx.open_checkpoint(base, adapter=adapter)
        adapter = fx.open_checkpoint(adapter, select="transformer")
    assert_close(fx.read_state_dict(base, adapter=adapter), model.state_dict())
