"""keras-hub's Qwen3.5, with gated delta nets and gated attention, against that of transformers."""

import os

os.environ["KERAS_BACKEND"] = "jax"

import keras_hub
import numpy as np
import torch
import transformers
from driver import Pair, Port, Size, main
from language_models import SIZES, random_tokens

import fluximport as fx

ROTARY_BASE = 10_000_000
# The toy has two layers of each kind. The larger model has the cycle of the released ones.
LAYER_TYPES = {
    Size.TOY: ["linear_attention", "full_attention"] * 2,
    Size.LARGER: ["linear_attention", "linear_attention", "linear_attention", "full_attention"] * 2,
}


def qwen3_5(size: Size) -> Pair:
    sizes = SIZES[size]
    layer_types = LAYER_TYPES[size]
    shared = {
        "layer_types": layer_types,
        "linear_num_key_heads": sizes.key_heads,
        "linear_num_value_heads": sizes.heads,
        "linear_key_head_dim": sizes.head,
        "linear_value_head_dim": sizes.head,
    }
    config = transformers.Qwen3_5TextConfig(
        **sizes.for_transformers(len(layer_types)),
        **shared,
        rope_parameters={"rope_type": "default", "rope_theta": ROTARY_BASE, "partial_rotary_factor": 0.25},
    )
    backbone = keras_hub.models.Qwen3_5Backbone(
        vocabulary_size=sizes.vocabulary,
        num_layers=len(layer_types),
        num_query_heads=sizes.heads,
        num_key_value_heads=sizes.key_heads,
        head_dim=sizes.head,
        hidden_dim=sizes.width,
        intermediate_dim=sizes.hidden,
        rope_max_wavelength=ROTARY_BASE,
        **shared,
    )
    tokens = random_tokens(sizes)
    like = fx.blueprint(
        keras_hub.models.Qwen3_5CausalLM(backbone), {"token_ids": tokens, "padding_mask": np.ones_like(tokens)}
    )
    return Pair(transformers.Qwen3_5ForCausalLM(config), {"input_ids": torch.tensor(tokens)}, like)


PORTS = [Port("keras-hub Qwen3.5", qwen3_5)]

if __name__ == "__main__":
    main(PORTS)
