"""tunix's Gemma 4, in each of the three forms that it was released in, against that of transformers."""

import importlib.util
import sys
from typing import Any

import jax
import jax.numpy as jnp
import torch
import transformers
from driver import Pair, Port, Size, main
from flax import nnx
from language_models import EXPERTS_PER_TOKEN, LENGTH, SIZES, WINDOW, random_tokens

import fluximport as fx


def import_gemma4() -> Any:
    """Import the model's files without the `__init__` files above them, which load a whole training stack."""
    for package in ("tunix", "tunix.models.gemma4"):
        sys.modules[package] = importlib.util.module_from_spec(importlib.util.find_spec(package))
    return importlib.import_module("tunix.models.gemma4.model")


tunix = import_gemma4()
# The released models have four or five sliding layers before each global one.
CYCLE = (tunix.AttentionType.LOCAL_SLIDING, tunix.AttentionType.LOCAL_SLIDING, tunix.AttentionType.GLOBAL)
LAYER_TYPES = ["sliding_attention", "sliding_attention", "full_attention"]
CYCLES = {Size.TOY: 2, Size.LARGER: 4}


def run(model: Any, tokens: jax.Array) -> jax.Array:
    causal_mask = jnp.broadcast_to(jnp.tri(LENGTH, dtype=bool), (len(tokens), LENGTH, LENGTH))
    logits, _cache = model(tokens, attention_mask=causal_mask)
    return logits


def gemma4(size: Size, their_options: dict[str, Any], our_options: dict[str, Any]) -> Pair:
    sizes, layers = SIZES[size], len(CYCLE) * CYCLES[size]
    their_config = transformers.Gemma4TextConfig(
        **sizes.for_transformers(layers),
        layer_types=LAYER_TYPES * CYCLES[size],
        sliding_window=WINDOW,
        global_head_dim=2 * sizes.head,
        final_logit_softcapping=30.0,
        **their_options,
    )
    our_config = tunix.ModelConfig(
        num_layers=layers,
        num_embed=sizes.vocabulary,
        embed_dim=sizes.width,
        hidden_dim=sizes.hidden,
        num_heads=sizes.heads,
        head_dim=sizes.head,
        num_kv_heads=sizes.key_heads,
        attention_pattern=CYCLE,
        sliding_window_size=WINDOW,
        global_key_size=2 * sizes.head,
        **our_options,
    )
    tokens = random_tokens(sizes)
    like = fx.blueprint(lambda: tunix.Gemma4(our_config, rngs=nnx.Rngs(0)), tokens, call=run)
    torch_model = transformers.Gemma4ForCausalLM(their_config)
    # Gemma 4 leaves the scale of attention to its norms. At 1 the softmax is so sharp that it magnifies rounding.
    for layer in torch_model.model.layers:
        torch.nn.init.constant_(layer.self_attn.q_norm.weight, sizes.head**-0.5)
    return Pair(torch_model, {"input_ids": torch.tensor(tokens)}, like)


def per_layer_inputs(size: Size) -> Pair:
    """The form of E4B: each layer has an embedding of its own, and the last layers reuse earlier keys and values."""
    sizes = SIZES[size]
    theirs = {
        "hidden_size_per_layer_input": sizes.width // 4,
        "vocab_size_per_layer_input": sizes.vocabulary,
        "num_kv_shared_layers": len(CYCLE) * CYCLES[size] // 2,
    }
    return gemma4(size, theirs, {"per_layer_input_dim": sizes.width // 4, "frac_shared_layers": 0.5})


def dense(size: Size) -> Pair:
    """The form of 31B: the global layers use their keys as values."""
    return gemma4(size, {"hidden_size_per_layer_input": 0, "attention_k_eq_v": True}, {"k_eq_v_global": True})


def experts(size: Size) -> Pair:
    """The form of 26B-A4B: that of 31B, with a mixture of experts beside each MLP."""
    sizes = SIZES[size]
    theirs = {
        "hidden_size_per_layer_input": 0,
        "attention_k_eq_v": True,
        "enable_moe_block": True,
        "num_experts": sizes.experts,
        "top_k_experts": EXPERTS_PER_TOKEN,
        "moe_intermediate_size": sizes.expert_hidden,
    }
    ours = {
        "k_eq_v_global": True,
        "enable_moe": True,
        "num_experts": sizes.experts,
        "num_experts_per_tok": EXPERTS_PER_TOKEN,
        "expert_dim": sizes.expert_hidden,
    }
    return gemma4(size, theirs, ours)


def experts_with_the_same_router(size: Size) -> Pair:
    """The same, with PyTorch's router given what tunix's is. That this agrees shows that nothing else differs."""
    pair = experts(size)
    for layer in pair.torch_model.model.layers:
        norm = layer.pre_feedforward_layernorm_2
        layer.router.register_forward_pre_hook(lambda _router, inputs, norm=norm: norm(*inputs))
    return pair


ROUTER = "The router gets the output of the experts' norm, where transformers gives it that norm's input."
PORTS = [
    Port("tunix Gemma 4, dense", dense),
    Port("tunix Gemma 4, per-layer inputs", per_layer_inputs),
    Port("tunix Gemma 4, experts", experts, difference=ROUTER),
    Port("tunix Gemma 4, experts, with that router in PyTorch too", experts_with_the_same_router),
]

if __name__ == "__main__":
    main(PORTS)
