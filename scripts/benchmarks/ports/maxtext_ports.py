"""MaxText's Llama, Gemma 3, Qwen3-MoE and DeepSeek, with scanned layers, against those of transformers."""

import os

# This is MaxText's own switch for running without Google Cloud.
os.environ["DECOUPLE_GCLOUD"] = "TRUE"

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
import transformers
from driver import Pair, Port, Size, main
from flax import linen, nnx
from language_models import EXPERTS_PER_TOKEN, LENGTH, SIZES, WINDOW, random_tokens
from maxtext.configs import pyconfig
from maxtext.models.models import Transformer

import fluximport as fx

# These settings keep MaxText on this machine's CPU, and away from any cluster, bucket or monitor.
LOCAL = {
    "hardware": "cpu",
    "skip_jax_distributed_system": True,
    "enable_checkpointing": False,
    "enable_tensorboard": False,
    "enable_goodput_recording": False,
    "monitor_goodput": False,
    "jax_cache_dir": "",
    "base_output_directory": tempfile.gettempdir(),
    "log_config": False,
    "attention": "dot_product",
    "megablox": False,
}


def run(model: Any, tokens: jax.Array) -> jax.Array:
    positions = jnp.broadcast_to(jnp.arange(LENGTH), tokens.shape)
    return model(tokens, positions, jnp.ones_like(tokens), enable_dropout=False)


def pair_with(torch_model: Any, size: Size, model_name: str, **settings: Any) -> Pair:
    """Pair a PyTorch model with one of MaxText's configurations, resized. The toy's mesh has one device."""
    sizes = SIZES[size]
    config = pyconfig.initialize(
        ["", str(Path(pyconfig.__file__).with_name("base.yml"))],
        **LOCAL,
        run_name="ports",
        model_name=model_name,
        override_model_config=True,
        scan_layers=True,
        dtype="float32",
        per_device_batch_size=1,
        max_target_length=LENGTH,
        max_prefill_predict_length=LENGTH,
        vocab_size=sizes.vocabulary,
        base_emb_dim=sizes.width,
        base_mlp_dim=torch_model.config.intermediate_size,
        base_num_decoder_layers=torch_model.config.num_hidden_layers,
        base_num_query_heads=sizes.heads,
        base_num_kv_heads=torch_model.config.num_key_value_heads,
        head_dim=sizes.head,
        **settings,
    )
    # The CPU cannot run the collective of an `expert` axis. With a `data` axis beside these two, MaxText under a
    # plain `jax.jit` mixes up the rows of a batch on JAX 0.12.1's CPU, and the checker refuses it.
    lengths = {"fsdp": 4, "tensor": 2} if size is Size.LARGER else {}
    shape = [lengths.get(axis, 1) for axis in config.mesh_axes]
    mesh = jax.sharding.Mesh(np.reshape(jax.devices()[: np.prod(shape)], shape), config.mesh_axes)

    @contextlib.contextmanager
    def context() -> Iterator[None]:
        with jax.set_mesh(mesh), linen.logical_axis_rules(config.logical_axis_rules):
            yield

    def build() -> Any:
        return Transformer(config, mesh, quant=None, rngs=nnx.Rngs(params=0, dropout=1))

    tokens = random_tokens(sizes)
    with context():
        like = fx.blueprint(build, tokens, call=run)
    return Pair(torch_model, {"input_ids": torch.tensor(tokens)}, like, sharding=mesh, context=context)


def llama(size: Size) -> Pair:
    """Llama 3.1, which MaxText runs with interleaved rotary pairs and the scale of attention in the queries."""
    rotary = {
        "rope_type": "llama3",
        "rope_theta": 500_000.0,
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 8192,
    }
    config = transformers.LlamaConfig(
        **SIZES[size].for_transformers(layers={Size.TOY: 2, Size.LARGER: 5}[size]),
        rms_norm_eps=1e-5,
        max_position_embeddings=131_072,
        rope_parameters=rotary,
    )
    return pair_with(transformers.LlamaForCausalLM(config), size, "llama3.1-8b")


def gemma3(size: Size) -> Pair:
    """Gemma 3, which MaxText scans in cycles of six layers."""
    sizes = SIZES[size]
    rotary = {
        "sliding_attention": {"rope_type": "default", "rope_theta": 10_000.0},
        "full_attention": {"rope_type": "linear", "rope_theta": 1_000_000.0, "factor": 8.0},
    }
    config = transformers.Gemma3TextConfig(
        **sizes.for_transformers(layers={Size.TOY: 12, Size.LARGER: 18}[size]),
        query_pre_attn_scalar=sizes.head,
        sliding_window=WINDOW,
        rope_parameters=rotary,
    )
    return pair_with(transformers.Gemma3ForCausalLM(config), size, "gemma3-4b", sliding_window_size=WINDOW)


def qwen3_moe(size: Size) -> Pair:
    """Qwen3-MoE, whose experts MaxText runs with `ragged_dot` inside `shard_map`."""
    sizes = SIZES[size]
    experts = {"num_experts": sizes.experts, "num_experts_per_tok": EXPERTS_PER_TOKEN}
    config = transformers.Qwen3MoeConfig(
        **sizes.for_transformers(layers={Size.TOY: 2, Size.LARGER: 5}[size]),
        **experts,
        moe_intermediate_size=sizes.hidden,
        norm_topk_prob=True,
        rope_parameters={"rope_type": "default", "rope_theta": 10_000_000.0},
    )
    model = transformers.Qwen3MoeForCausalLM(config)
    return pair_with(model, size, "qwen3-30b-a3b", **experts, base_moe_mlp_dim=sizes.hidden)


def deepseek(size: Size) -> Pair:
    """DeepSeek-V3, with latent attention, and a stack of dense layers before a stack of layers with experts."""
    sizes = SIZES[size]
    dense_layers, layers = {Size.TOY: (2, 4), Size.LARGER: (3, 7)}[size]
    attention = {
        "q_lora_rank": 3 * sizes.width // 4,
        "kv_lora_rank": 5 * sizes.width // 8,
        "qk_nope_head_dim": sizes.head,
        "qk_rope_head_dim": sizes.head // 2,
        "v_head_dim": sizes.head,
    }
    rotary = {
        "rope_type": "yarn",
        "rope_theta": 10_000.0,
        "factor": 40.0,
        "mscale": 1.0,
        "mscale_all_dim": 1.0,
        "original_max_position_embeddings": 4096,
    }
    common = sizes.for_transformers(layers) | {"num_key_value_heads": sizes.heads, "head_dim": sizes.head // 2}
    config = transformers.DeepseekV3Config(
        **common,
        **attention,
        first_k_dense_replace=dense_layers,
        n_routed_experts=sizes.experts,
        num_experts_per_tok=EXPERTS_PER_TOKEN,
        moe_intermediate_size=sizes.expert_hidden,
        n_group=2,
        topk_group=1,
        max_position_embeddings=163_840,
        rope_parameters=rotary,
    )
    return pair_with(
        transformers.DeepseekV3ForCausalLM(config),
        size,
        "deepseek3-671b",
        **attention,
        first_num_dense_layers=dense_layers,
        num_experts=sizes.experts,
        num_experts_per_tok=EXPERTS_PER_TOKEN,
        base_moe_mlp_dim=sizes.expert_hidden,
        n_routing_groups=2,
        topk_routing_group=1,
    )


PORTS = [
    Port("MaxText Llama", llama),
    Port("MaxText Gemma 3", gemma3),
    Port("MaxText Qwen3-MoE", qwen3_moe),
    Port("MaxText DeepSeek", deepseek),
]

if __name__ == "__main__":
    main(PORTS)
