"""Time `fx.verify_rules` on SmolLM2-135M in bfloat16, at 512 tokens, for a right port and for a wrong rotary base.

The port is a plain function of a pytree, with its layers stacked under `scan` and `remat`, and rules written by hand.
"""

import argparse
import functools
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import torch
import transformers
from huggingface_hub import hf_hub_download

import fluximport as fx

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"
LAYERS, WIDTH, HEAD, HIDDEN, VOCABULARY, ROTARY_BASE = 30, 576, 64, 1536, 49152, 1e5
MATRICES = {
    "self_attn.q_proj": (WIDTH, WIDTH),
    "self_attn.k_proj": (WIDTH, 3 * HEAD),
    "self_attn.v_proj": (WIDTH, 3 * HEAD),
    "self_attn.o_proj": (WIDTH, WIDTH),
    "mlp.gate_proj": (WIDTH, HIDDEN),
    "mlp.up_proj": (WIDTH, HIDDEN),
    "mlp.down_proj": (HIDDEN, WIDTH),
}
NORMS = ("input_layernorm", "post_attention_layernorm")
RULES = [
    fx.param("model.embed_tokens.weight", to="table"),
    fx.param("model.norm.weight", to="norm"),
    *(fx.param(f"model.layers.{{i}}.{name}.weight", to=f"layers.{{i}}.{name}") for name in NORMS),
    *(
        fx.param(f"model.layers.{{i}}.{name}.weight", [fx.transpose()], to=f"layers.{{i}}.{name.split('.')[1]}")
        for name in MATRICES
    ),
    fx.stack("layers.{i}", "layers"),
]


def shapes() -> dict[str, Any]:
    def leaf(*shape: int) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(shape, jnp.bfloat16)

    layers = {name.split(".")[1]: leaf(LAYERS, *shape) for name, shape in MATRICES.items()}
    layers |= {name: leaf(LAYERS, WIDTH) for name in NORMS}
    return {"table": leaf(VOCABULARY, WIDTH), "layers": layers, "norm": leaf(WIDTH)}


def norm(x: jax.Array, scale: jax.Array) -> jax.Array:
    wide = x.astype(jnp.float32)
    return (wide * jax.lax.rsqrt(jnp.mean(wide * wide, -1, keepdims=True) + 1e-5)).astype(x.dtype) * scale


def smollm2(params: Any, tokens: jax.Array, base: float) -> jax.Array:
    frequencies = base ** (-jnp.arange(0, HEAD, 2) / HEAD)
    angles = jnp.arange(tokens.shape[1])[:, None, None] * frequencies
    cos, sin = jnp.cos(angles).astype(jnp.bfloat16), jnp.sin(angles).astype(jnp.bfloat16)

    def rotate(x: jax.Array) -> jax.Array:
        first, second = jnp.split(x, 2, -1)
        return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], -1)

    @jax.checkpoint
    def block(x: jax.Array, layer: Any) -> tuple[jax.Array, None]:
        hidden = norm(x, layer["input_layernorm"])
        q, k, v = ((hidden @ layer[f"{name}_proj"]).reshape(*tokens.shape, -1, HEAD) for name in "qkv")
        attended = jax.nn.dot_product_attention(rotate(q), rotate(k), v, is_causal=True)
        x += attended.reshape(x.shape) @ layer["o_proj"]
        hidden = norm(x, layer["post_attention_layernorm"])
        return x + (jax.nn.silu(hidden @ layer["gate_proj"]) * (hidden @ layer["up_proj"])) @ layer["down_proj"], None

    x, _ = jax.lax.scan(block, params["table"][tokens], params["layers"])
    return norm(x, params["norm"]) @ params["table"].T


@contextmanager
def timed(what: str) -> Iterator[None]:
    start, start_of_cpu = time.perf_counter(), time.process_time()
    yield
    print(f"\n{what}: {time.perf_counter() - start:.1f} s ({time.process_time() - start_of_cpu:.1f} s of CPU)")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=512)
    length = parser.parse_args().tokens
    weights = hf_hub_download(REPOSITORY, "model.safetensors")
    model = transformers.AutoModelForCausalLM.from_pretrained(REPOSITORY, dtype=torch.bfloat16).eval()
    tokenizer = transformers.AutoTokenizer.from_pretrained(REPOSITORY)
    tokens = tokenizer(Path(__file__).read_text(), return_tensors="pt").input_ids[:, :length]

    with timed("Recording"):
        trace = fx.record_torch(model, tokens)
    verdicts = []
    for what, base in (("The right port", ROTARY_BASE), ("A wrong rotary base", 1e4)):
        like = fx.blueprint(shapes(), tokens.numpy(), call=functools.partial(smollm2, base=base))
        with timed(what):
            verdicts.append(fx.verify_rules(weights, RULES, trace, like=like))
        print(verdicts[-1], flush=True)
    right, wrong = verdicts
    if not right or wrong or "rotary base" not in str(wrong):
        raise SystemExit("the verdicts are not the right ones")


if __name__ == "__main__":
    main()
