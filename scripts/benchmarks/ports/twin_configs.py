"""The settings of transformers' configs at each size, one function for each family of models."""

from typing import Any, NamedTuple

from driver import Size

Settings = dict[str, Any]


class Dimensions(NamedTuple):
    layers: int
    width: int
    heads: int
    key_heads: int
    hidden: int
    vocabulary: int


# The larger model differs in every dimension, the size of a head included.
DIMENSIONS = {
    Size.TOY: Dimensions(layers=2, width=32, heads=4, key_heads=2, hidden=48, vocabulary=50),
    Size.LARGER: Dimensions(layers=3, width=96, heads=8, key_heads=2, hidden=80, vocabulary=72),
}
POSITIONS = 128
MEL_BINS = 10
FRAMES = 24
IMAGE_SIZE = 32


def encoder(size: Dimensions) -> Settings:
    return {
        "num_hidden_layers": size.layers,
        "hidden_size": size.width,
        "num_attention_heads": size.heads,
        "intermediate_size": size.hidden,
    }


def text(size: Dimensions) -> Settings:
    return {"vocab_size": size.vocabulary, "max_position_embeddings": POSITIONS}


def bert(size: Dimensions) -> Settings:
    return encoder(size) | text(size)


def albert(size: Dimensions) -> Settings:
    return bert(size) | {"embedding_size": size.width // 2}


def big_bird(size: Dimensions) -> Settings:
    return bert(size) | {"attention_type": "original_full"}


def distilbert(size: Dimensions) -> Settings:
    return text(size) | {"n_layers": size.layers, "dim": size.width, "n_heads": size.heads, "hidden_dim": size.hidden}


def gpt2(size: Dimensions) -> Settings:
    return text(size) | {"n_layer": size.layers, "n_embd": size.width, "n_head": size.heads, "n_inner": size.hidden}


def gptj(size: Dimensions) -> Settings:
    return gpt2(size) | {"rotary_dim": 4}


def gpt_neo(size: Dimensions) -> Settings:
    kinds = ["local" if layer % 2 else "global" for layer in range(size.layers)]
    return bert(size) | {"num_layers": size.layers, "attention_types": [[kinds, 1]], "window_size": 6}


def bloom(size: Dimensions) -> Settings:
    return {"n_layer": size.layers, "hidden_size": size.width, "n_head": size.heads, "vocab_size": size.vocabulary}


def llama(size: Dimensions) -> Settings:
    return bert(size) | {"num_key_value_heads": size.key_heads, "head_dim": size.width // size.heads}


def llama_3(size: Dimensions) -> Settings:
    return llama(size) | {"rope_theta": 500_000.0}


def mistral_with_a_short_window(size: Dimensions) -> Settings:
    return llama(size) | {"sliding_window": 6}


def opt(size: Dimensions) -> Settings:
    return bert(size) | {"ffn_dim": size.hidden, "word_embed_proj_dim": size.width}


def xglm(size: Dimensions) -> Settings:
    blocks = {"num_layers": size.layers, "attention_heads": size.heads, "ffn_dim": size.hidden}
    return text(size) | blocks | {"d_model": size.width}


def bart(size: Dimensions) -> Settings:
    settings = text(size) | {"d_model": size.width, "pad_token_id": 1, "decoder_start_token_id": 2}
    for half in ("encoder", "decoder"):
        settings[f"{half}_layers"] = size.layers
        settings[f"{half}_attention_heads"] = size.heads
        settings[f"{half}_ffn_dim"] = size.hidden
    return settings


def whisper(size: Dimensions) -> Settings:
    positions = {"max_source_positions": FRAMES // 2, "max_target_positions": POSITIONS}
    return bart(size) | positions | {"num_mel_bins": MEL_BINS, "begin_suppress_tokens": None}


def t5(size: Dimensions) -> Settings:
    return {
        "num_layers": size.layers,
        "d_model": size.width,
        "num_heads": size.heads,
        "d_kv": size.width // size.heads,
        "d_ff": size.hidden,
        "vocab_size": size.vocabulary,
    }


def long_t5(size: Dimensions) -> Settings:
    return t5(size) | {"local_radius": 3}


def long_t5_with_global_tokens(size: Dimensions) -> Settings:
    return long_t5(size) | {"encoder_attention_type": "transient-global", "global_block_size": 4}


def vit(size: Dimensions) -> Settings:
    return encoder(size) | {"image_size": IMAGE_SIZE, "patch_size": 8}


def beit(size: Dimensions) -> Settings:
    return vit(size) | {"use_relative_position_bias": True}


def clip(size: Dimensions) -> Settings:
    return {"text_config": bert(size) | {"eos_token_id": 2}, "vision_config": vit(size), "projection_dim": size.hidden}


def resnet(size: Dimensions) -> Settings:
    widths = [size.width, 2 * size.width]
    return {"embedding_size": size.width // 2, "hidden_sizes": widths, "depths": [size.layers] * len(widths)}


def regnet(size: Dimensions) -> Settings:
    return resnet(size) | {"groups_width": 8}


def wav2vec2(size: Dimensions) -> Settings:
    return encoder(size) | {
        "vocab_size": size.vocabulary,
        "conv_dim": [size.width // 2] * 2,
        "conv_kernel": [10, 3],
        "conv_stride": [5, 2],
        "num_conv_pos_embeddings": 8,
        "num_conv_pos_embedding_groups": 4,
        # The Flax model has only this variant.
        "do_stable_layer_norm": True,
        "feat_extract_norm": "layer",
    }


def as_part(model_type: str, settings: Settings) -> Settings:
    """The settings of one model inside another."""
    return settings | {"model_type": model_type}


def as_decoder(model_type: str, settings: Settings) -> Settings:
    return as_part(model_type, settings) | {"is_decoder": True, "add_cross_attention": True, "use_cache": False}


def bert_to_gpt2(size: Dimensions) -> Settings:
    return {"encoder": as_part("bert", bert(size)), "decoder": as_decoder("gpt2", gpt2(size))}


def vit_to_gpt2(size: Dimensions) -> Settings:
    return {"encoder": as_part("vit", vit(size)), "decoder": as_decoder("gpt2", gpt2(size))}


def wav2vec2_to_bert(size: Dimensions) -> Settings:
    return {"encoder": as_part("wav2vec2", wav2vec2(size)), "decoder": as_decoder("bert", bert(size))}


def vit_and_bert(size: Dimensions) -> Settings:
    towers = {"vision_config": as_part("vit", vit(size)), "text_config": as_part("bert", bert(size))}
    return towers | {"projection_dim": size.hidden}
