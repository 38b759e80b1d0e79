"""GPT-2 in linen, with its head tied to the embedding. The tokenizer needs `pip install tokenizers`.

python scripts/examples/port_gpt2.py
"""

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn

import fluximport as fx

REPOSITORY = "openai-community/gpt2"
SOURCE = f"hf://{REPOSITORY}"
RULES = [
    fx.skip("h.{i}.attn.bias"),  # the causal mask, not a weight
    fx.attention("h.{i}.attn", qkv="c_attn", out="c_proj", stored="in_out"),
    fx.linear("h.{i}.mlp.c_*", stored="in_out"),
]


class Mlp(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        hidden = nn.Dense(4 * x.shape[-1], name="c_fc")(x)
        return nn.Dense(x.shape[-1], name="c_proj")(nn.gelu(hidden, approximate=True))


class Block(nn.Module):
    heads: int

    @nn.compact
    def __call__(self, x: jax.Array, mask: jax.Array) -> jax.Array:
        x += nn.MultiHeadAttention(self.heads, name="attn")(nn.LayerNorm(1e-5, name="ln_1")(x), mask=mask)
        return x + Mlp(name="mlp")(nn.LayerNorm(1e-5, name="ln_2")(x))


class GPT2(nn.Module):
    vocabulary: int = 50257
    context: int = 1024
    width: int = 768
    depth: int = 12
    heads: int = 12

    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        """Tokens [batch, length] to logits [batch, length, vocabulary]."""
        wte = nn.Embed(self.vocabulary, self.width, name="wte")
        x = wte(tokens) + nn.Embed(self.context, self.width, name="wpe")(jnp.arange(tokens.shape[1])[None])
        for i in range(self.depth):
            x = Block(self.heads, name=f"h_{i}")(x, nn.make_causal_mask(tokens))
        return wte.attend(nn.LayerNorm(1e-5, name="ln_f")(x))


LIKE = fx.blueprint(GPT2(), np.zeros((1, 1), np.int32))


def main() -> None:
    from tokenizers import Tokenizer

    variables = fx.import_torch_ckpt(SOURCE, RULES, like=LIKE)
    tokenizer = Tokenizer.from_pretrained(REPOSITORY)
    prompt = tokenizer.encode("The Eiffel Tower stands in the city of").ids
    tokens, forward = np.array([prompt + [0] * 8]), jax.jit(GPT2().apply)
    for position in range(len(prompt), tokens.shape[1]):
        tokens[0, position] = forward(variables, tokens)[0, position - 1].argmax()
    print(tokenizer.decode(tokens[0].tolist()))


if __name__ == "__main__":
    main()
