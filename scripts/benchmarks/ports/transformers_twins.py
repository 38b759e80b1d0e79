"""Every family of models that transformers 4.57 has in both PyTorch and Flax, with the Flax names hidden.

`requirements-twins.txt` says how to install that release.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
import transformers
import twin_configs as configs
from driver import Pair, Port, Size, main
from hidden_names import hidden_blueprint

random = np.random.default_rng(0)
TEXT = {"input_ids": random.integers(3, 49, (2, 12))}
# Where a call leaves out the token types, Flax's ELECTRA takes ones and PyTorch's takes zeros.
TYPED_TEXT = TEXT | {"token_type_ids": random.integers(0, 2, (2, 12))}
DECODER_TEXT = {"decoder_input_ids": random.integers(3, 49, (2, 7))}
TWO_TEXTS = TEXT | DECODER_TEXT
IMAGE = {"pixel_values": random.standard_normal((2, 3, configs.IMAGE_SIZE, configs.IMAGE_SIZE), np.float32)}
SOUND = random.standard_normal((2, 200), np.float32)
SPECTROGRAM = {"input_features": random.standard_normal((2, configs.MEL_BINS, configs.FRAMES), np.float32)}

Configure = Callable[[configs.Dimensions], configs.Settings]


def build(name: str, configure: Configure, inputs: Mapping[str, Any], size: Size) -> Pair:
    torch_class, flax_class = getattr(transformers, name), getattr(transformers, f"Flax{name}")
    config = torch_class.config_class(**configure(configs.DIMENSIONS[size]), use_cache=False)
    # Some Flax classes insist on initialising their weights. While tracing, that computes nothing.
    built = []
    jax.eval_shape(lambda: built.append(flax_class(config)))
    like = hidden_blueprint(built[0].params_shape_tree, inputs, built[0])
    return Pair(torch_class(config), {keyword: torch.as_tensor(array) for keyword, array in inputs.items()}, like)


def twin(name: str, configure: Configure, inputs: Mapping[str, Any]) -> Port:
    """The row of the PyTorch class with this name, and of the Flax class that is named after it."""
    return Port(name, partial(build, name, configure, inputs))


PORTS = [
    twin("AlbertForMaskedLM", configs.albert, TEXT),
    twin("BartForConditionalGeneration", configs.bart, TWO_TEXTS),
    twin("BeitForImageClassification", configs.beit, IMAGE),
    twin("BertForPreTraining", configs.bert, TEXT),
    twin("BigBirdForMaskedLM", configs.big_bird, TEXT),
    twin("BlenderbotForConditionalGeneration", configs.bart, TWO_TEXTS),
    twin("BlenderbotSmallForConditionalGeneration", configs.bart, TWO_TEXTS),
    twin("BloomForCausalLM", configs.bloom, TEXT),
    twin("CLIPModel", configs.clip, TEXT | IMAGE),
    twin("Dinov2Model", configs.vit, IMAGE),
    twin("DistilBertForMaskedLM", configs.distilbert, TEXT),
    twin("ElectraForMaskedLM", configs.albert, TYPED_TEXT),
    twin("EncoderDecoderModel", configs.bert_to_gpt2, TWO_TEXTS),
    twin("GemmaForCausalLM", configs.llama, TEXT),
    twin("GPT2LMHeadModel", configs.gpt2, TEXT),
    twin("GPTJForCausalLM", configs.gptj, TEXT),
    twin("GPTNeoForCausalLM", configs.gpt_neo, TEXT),
    twin("LlamaForCausalLM", configs.llama, TEXT),
    twin("LongT5ForConditionalGeneration", configs.long_t5, TWO_TEXTS),
    twin("LongT5Model", configs.long_t5_with_global_tokens, TWO_TEXTS),
    twin("MarianMTModel", configs.bart, TWO_TEXTS),
    twin("MBartForConditionalGeneration", configs.bart, TWO_TEXTS),
    twin("MistralForCausalLM", configs.llama, TEXT),
    twin("MT5ForConditionalGeneration", configs.t5, TWO_TEXTS),
    twin("OPTForCausalLM", configs.opt, TEXT),
    twin("PegasusForConditionalGeneration", configs.bart, TWO_TEXTS),
    twin("RegNetForImageClassification", configs.regnet, IMAGE),
    twin("ResNetForImageClassification", configs.resnet, IMAGE),
    twin("RobertaForMaskedLM", configs.bert, TEXT),
    twin("RobertaPreLayerNormForMaskedLM", configs.bert, TEXT),
    twin("RoFormerForMaskedLM", configs.bert, TEXT),
    twin("SpeechEncoderDecoderModel", configs.wav2vec2_to_bert, {"inputs": SOUND} | DECODER_TEXT),
    twin("T5ForConditionalGeneration", configs.t5, TWO_TEXTS),
    twin("VisionEncoderDecoderModel", configs.vit_to_gpt2, IMAGE | DECODER_TEXT),
    twin("VisionTextDualEncoderModel", configs.vit_and_bert, TEXT | IMAGE),
    twin("ViTForImageClassification", configs.vit, IMAGE),
    twin("Wav2Vec2ForCTC", configs.wav2vec2, {"input_values": SOUND}),
    twin("WhisperForConditionalGeneration", configs.whisper, SPECTROGRAM | DECODER_TEXT),
    twin("XGLMForCausalLM", configs.xglm, TEXT),
    twin("XLMRobertaForMaskedLM", configs.bert, TEXT),
    Port(
        "LlamaForCausalLM with the rotary base of Llama 3",
        partial(build, "LlamaForCausalLM", configs.llama_3, TEXT),
        difference="Flax ignores `rope_theta`, and always takes 10,000",
    ),
    Port(
        "MistralForCausalLM past its window",
        partial(build, "MistralForCausalLM", configs.mistral_with_a_short_window, TEXT),
        difference="Flax's sliding window is one token longer",
    ),
]


def restore_keyword_of_clip() -> None:
    """The T5 models call `jnp.clip(x, a_max=...)`, and JAX has since renamed that keyword."""
    clip = jnp.clip
    jnp.clip = lambda x, min=None, max=None, *, a_max=None: clip(x, min, max if a_max is None else a_max)


if __name__ == "__main__":
    transformers.logging.set_verbosity_error()
    restore_keyword_of_clip()
    main(PORTS)
