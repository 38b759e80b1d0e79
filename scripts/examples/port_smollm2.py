"""SmolLM2 in NNX, with scanned layers. The tokenizer needs `pip install tokenizers`.

python scripts/examples/port_smollm2.py [--dtype bfloat16]
"""

import argparse
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike

import fluximport as fx

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"
SOURCE = f"hf://{REPOSITORY}"
RULES = [
    fx.rename("model", ""),
    fx.stack("layers.{i}", "layers"),
]

Linear = partial(nnx.Linear, use_bias=False)
RMSNorm = partial(nnx.RMSNorm, epsilon=1e-5)


def rotate(x: jax.Array, base: float = 100_000.0) -> jax.Array:
    """Rotary positions on [batch, length, heads, size]. Each feature pairs with the one half a head away."""
    first, second = jnp.split(x, 2, -1)
    half = first.shape[-1]
    angles = jnp.arange(x.shape[1])[:, None, None] * base ** (-jnp.arange(half) / half)
    cos, sin = jnp.cos(angles).astype(x.dtype), jnp.sin(angles).astype(x.dtype)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], -1)


class Attention(nnx.Module):
    def __init__(self, width: int, heads: int, kv_heads: int, rngs: nnx.Rngs) -> None:
        self.head_size = width // heads
        self.q_proj = Linear(width, width, rngs=rngs)
        self.k_proj = Linear(width, kv_heads * self.head_size, rngs=rngs)
        self.v_proj = Linear(width, kv_heads * self.head_size, rngs=rngs)
        self.o_proj = Linear(width, width, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        q, k, v = (f(x).reshape(*x.shape[:2], -1, self.head_size) for f in (self.q_proj, self.k_proj, self.v_proj))
        return self.o_proj(jax.nn.dot_product_attention(rotate(q), rotate(k), v, is_causal=True).reshape(x.shape))


class Mlp(nnx.Module):
    def __init__(self, width: int, hidden: int, rngs: nnx.Rngs) -> None:
        self.gate_proj = Linear(width, hidden, rngs=rngs)
        self.up_proj = Linear(width, hidden, rngs=rngs)
        self.down_proj = Linear(hidden, width, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.down_proj(nnx.silu(self.gate_proj(x)) * self.up_proj(x))


class Block(nnx.Module):
    def __init__(self, width: int, hidden: int, heads: int, kv_heads: int, rngs: nnx.Rngs) -> None:
        self.input_layernorm = RMSNorm(width, rngs=rngs)
        self.self_attn = Attention(width, heads, kv_heads, rngs)
        self.post_attention_layernorm = RMSNorm(width, rngs=rngs)
        self.mlp = Mlp(width, hidden, rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        x += self.self_attn(self.input_layernorm(x))
        return x + self.mlp(self.post_attention_layernorm(x))


class SmolLM2(nnx.Module):
    """It computes in the dtype of its weights, which `dtype=` of the import sets."""

    def __init__(
        self,
        rngs: nnx.Rngs,
        vocabulary: int = 49152,
        width: int = 576,
        hidden: int = 1536,
        depth: int = 30,
        heads: int = 9,
        kv_heads: int = 3,
    ) -> None:
        self.embed_tokens = nnx.Embed(vocabulary, width, rngs=rngs)
        self.embed_tokens.dtype = None  # follow the table, as the other layers follow their weights
        self.layers = nnx.vmap(lambda rngs: Block(width, hidden, heads, kv_heads, rngs))(rngs.split(depth))
        self.norm = RMSNorm(width, rngs=rngs)

    def __call__(self, tokens: jax.Array) -> jax.Array:
        """Tokens [batch, length] to logits [batch, length, vocabulary]."""
        run_layers = nnx.scan(lambda x, layer: layer(x), in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)
        x = self.norm(run_layers(self.embed_tokens(tokens), self.layers))
        return x @ self.embed_tokens.embedding[...].T


def like() -> SmolLM2:
    return SmolLM2(nnx.Rngs(0))


def load(dtype: DTypeLike = jnp.float32) -> SmolLM2:
    return fx.import_torch_ckpt(SOURCE, RULES, like=like, dtype=dtype)


def main() -> None:
    from tokenizers import Tokenizer

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    model, tokenizer = load(parser.parse_args().dtype), Tokenizer.from_pretrained(REPOSITORY)
    chat = "<|im_start|>user\nWhat is the capital of France?<|im_end|>\n<|im_start|>assistant\n"
    prompt = tokenizer.encode(chat).ids
    tokens, forward = np.array([prompt + [0] * 7]), nnx.jit(SmolLM2.__call__)
    for position in range(len(prompt), tokens.shape[1]):
        tokens[0, position] = forward(model, tokens)[0, position - 1].argmax()
    print(tokenizer.decode(tokens[0].tolist()))


if __name__ == "__main__":
    main()
