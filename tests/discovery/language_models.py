"""Models from transformers, each with a JAX twin in a style of its own."""

import functools
import importlib.util
import sys
import types
import warnings
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import transformers as hf
from flax import linen as nn
from flax import nnx

from tests.discovery.pair import Pair, compact, shapes_of, tokens

exact_gelu = functools.partial(jax.nn.gelu, approximate=False)


def rms(x, epsilon=1e-6):
    return x * jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + epsilon)


def rotate(x, base=10000.0, interleaved=False):
    """x is [batch, time, heads, features]."""
    half = x.shape[-1] // 2
    angles = jnp.arange(x.shape[1])[:, None, None] * base ** (-jnp.arange(half) / half)
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    if interleaved:
        a, b = x[..., ::2], x[..., 1::2]
        return jnp.stack([a * cos - b * sin, b * cos + a * sin], -1).reshape(x.shape)
    a, b = jnp.split(x, 2, -1)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1)


def attend(q, k, v, scale=None, causal=True, bias=0):
    k, v = (jnp.repeat(x, q.shape[2] // x.shape[2], 2) for x in (k, v))
    scores = jnp.einsum("btnh,bsnh->bnts", q, k) * (scale or q.shape[-1] ** -0.5) + bias
    if causal:
        scores = jnp.where(jnp.tri(q.shape[1], dtype=bool), scores, -1e30)
    return jnp.einsum("bnts,bsnh->btnh", jax.nn.softmax(scores), v)


def decoder_sizes(s, **more):
    sizes = {"num_hidden_layers": s.layers, "hidden_size": s.width, "num_attention_heads": s.heads}
    return (
        sizes
        | {
            "intermediate_size": s.hidden,
            "vocab_size": s.vocab,
            "pad_token_id": 0,
            "bos_token_id": 1,
            "eos_token_id": 1,
        }
        | more
    )


def grouped_sizes(s, **more):
    return decoder_sizes(s, num_key_value_heads=s.kv_heads, head_dim=s.head, **more)


def gpt2(s, gelu=nn.gelu, epsilon=1e-5):
    """Automatic names in one flat scope, fused projections stored [in, out], and a tied head."""

    class Model(nn.Module):
        @nn.compact
        def __call__(self, ids):
            embed = nn.Embed(s.vocab, s.width)
            x = embed(ids) + nn.Embed(16, s.width)(jnp.arange(ids.shape[1]))
            for _ in range(s.layers):
                h = nn.LayerNorm(epsilon)(x)
                q, k, v = (nn.Dense(s.width)(h).reshape(*ids.shape, s.heads, -1) for _ in range(3))
                x += nn.Dense(s.width)(attend(q, k, v).reshape(x.shape))
                h = gelu(nn.Dense(4 * s.width)(nn.LayerNorm(epsilon)(x)))
                x += nn.Dense(s.width)(h)
            return embed.attend(nn.LayerNorm(epsilon)(x))

    config = hf.GPT2Config(
        vocab_size=s.vocab,
        n_positions=16,
        n_embd=s.width,
        n_layer=s.layers,
        n_head=s.heads,
        bos_token_id=1,
        eos_token_id=1,
    )
    return Pair(hf.GPT2LMHeadModel(config), (tokens(),), Model())


def bert(s, gelu=exact_gelu):
    """Flax's own attention, summed embeddings, and a pooler that the JAX model lacks."""

    class Block(nn.Module):
        @nn.compact
        def __call__(self, x):
            x = nn.LayerNorm(1e-12)(x + nn.MultiHeadDotProductAttention(s.heads)(x))
            return nn.LayerNorm(1e-12)(x + nn.Dense(s.width)(gelu(nn.Dense(s.hidden)(x))))

    class Model(nn.Module):
        @nn.compact
        def __call__(self, ids):
            x = self.param("where", nn.initializers.zeros, (1, 16, s.width))[:, : ids.shape[1]]
            x = nn.LayerNorm(1e-12)(x + nn.Embed(2, s.width)(0 * ids) + nn.Embed(s.vocab, s.width)(ids))
            for _ in range(s.layers):
                x = Block()(x)
            return {"hidden": x}

    return Pair(hf.BertModel(hf.BertConfig(**decoder_sizes(s, max_position_embeddings=16))), (tokens(),), Model())


def scanned_llama(s, base=10000.0):
    """A pytree with stacked layers, fused einsums, heads in several axis orders, and a padded vocabulary."""
    n, d = s.layers, s.width
    blocks = shapes_of(a=(n, d), b=(n, d), q=(n, s.heads, d, s.head), kv=(n, 2, s.head, d, s.kv_heads))
    blocks |= shapes_of(o=(n, s.head, s.heads, d), up=(n, 2, d, s.hidden), down=(n, s.hidden, d))

    def block(x, p):
        h = rms(x) * p["a"]
        k, v = jnp.einsum("btd,chdn->cbtnh", h, p["kv"])
        h = attend(rotate(jnp.einsum("btd,ndh->btnh", h, p["q"]), base), rotate(k, base), v)
        x += jnp.einsum("btnh,hnd->btd", h, p["o"])
        up, gate = jnp.einsum("btd,cdf->cbtf", rms(x) * p["b"], p["up"])
        return x + (jax.nn.silu(gate) * up) @ p["down"], None

    def forward(p, ids):
        return (rms(jax.lax.scan(block, p["table"][ids], p["blocks"])[0]) * p["last"]) @ p["out"]

    params = shapes_of(table=(64, d), blocks=blocks, last=(d,), out=(d, 64))
    return Pair(hf.LlamaForCausalLM(hf.LlamaConfig(**grouped_sizes(s))), (tokens(),), params, call=forward)


def interleaved_qwen2(s):
    """NNX, with interleaved rotary pairs and the scale of attention folded into the queries and their bias."""

    class Block(nnx.Module):
        def __init__(self, rngs):
            self.n1, self.n2 = nnx.RMSNorm(s.width, rngs=rngs), nnx.RMSNorm(s.width, rngs=rngs)
            self.a, self.b = (nnx.LinearGeneral(s.width, (s.kv_heads, s.head), rngs=rngs) for _ in range(2))
            self.c = nnx.LinearGeneral(s.width, (s.heads, s.head), rngs=rngs)
            self.d = nnx.LinearGeneral((s.heads, s.head), s.width, axis=(-2, -1), use_bias=False, rngs=rngs)
            self.w1, self.w3 = (nnx.Linear(s.width, s.hidden, use_bias=False, rngs=rngs) for _ in range(2))
            self.w2 = nnx.Linear(s.hidden, s.width, use_bias=False, rngs=rngs)

        def __call__(self, x):
            h = self.n1(x)
            v, k, q = self.a(h), rotate(self.b(h), interleaved=True), rotate(self.c(h), interleaved=True)
            x += self.d(attend(q, k, v, scale=1))
            h = self.n2(x)
            return x + self.w2(self.w3(h) * jax.nn.silu(self.w1(h)))

    class Model(nnx.Module):
        def __init__(self, rngs):
            self.tokens = nnx.Embed(s.vocab, s.width, rngs=rngs)
            self.stages = nnx.List([Block(rngs) for _ in range(s.layers)])
            self.last = nnx.RMSNorm(s.width, rngs=rngs)
            self.logits = nnx.Linear(s.width, s.vocab, use_bias=False, rngs=rngs)

        def __call__(self, ids):
            x = self.tokens(ids)
            for stage in self.stages:
                x = stage(x)
            return self.logits(self.last(x))

    module = hf.Qwen2ForCausalLM(hf.Qwen2Config(**grouped_sizes(s, tie_word_embeddings=True)))
    return Pair(module, (tokens(),), lambda: Model(nnx.Rngs(0)))


def gemma(s):
    """Linen's scan and remat, plain norms for PyTorch's 1 + w, and a table with its scale folded in."""
    dense = functools.partial(nn.DenseGeneral, use_bias=False)

    class Block(nn.Module):
        @nn.compact
        def __call__(self, x, _):
            h = nn.RMSNorm()(x)
            q, k, v = (dense((heads, s.head))(h) for heads in (s.heads, s.kv_heads, s.kv_heads))
            x += dense(s.width, axis=(-2, -1))(jax.nn.dot_product_attention(rotate(q), rotate(k), v, is_causal=True))
            gate, up = jnp.split(dense(2 * s.hidden)(nn.RMSNorm()(x)), 2, -1)
            return x + dense(s.width)(nn.gelu(gate) * up), None

    class Model(nn.Module):
        @nn.compact
        def __call__(self, ids):
            layers = nn.scan(nn.remat(Block), variable_axes={"params": 1}, split_rngs={"params": True}, length=s.layers)
            return nn.RMSNorm()(layers()(nn.Embed(s.vocab, s.width)(ids), None)[0])

    return Pair(hf.GemmaModel(hf.GemmaConfig(**grouped_sizes(s))), (tokens(),), Model())


def neox(s):
    """PyTorch interleaves queries, keys and values by head, and runs attention beside the MLP."""

    class Block(nn.Module):
        @nn.compact
        def __call__(self, x):
            mlp = nn.Dense(s.width)(exact_gelu(nn.Dense(s.hidden)(nn.LayerNorm(1e-5)(x))))
            h = nn.LayerNorm(1e-5)(x)
            q, k, v = (nn.DenseGeneral((s.heads, s.head))(h) for _ in range(3))
            q, k = (jnp.concatenate([rotate(y[..., : s.head // 2]), y[..., s.head // 2 :]], -1) for y in (q, k))
            return x + mlp + nn.DenseGeneral(s.width, axis=(-2, -1))(attend(q, k, v))

    class Model(nn.Module):
        @nn.compact
        def __call__(self, ids):
            x = nn.Embed(s.vocab, s.width)(ids)
            for _ in range(s.layers):
                x = Block()(x)
            return nn.Dense(s.vocab, use_bias=False)(nn.LayerNorm(1e-5)(x)[:, -1])

    module = hf.GPTNeoXForCausalLM(hf.GPTNeoXConfig(**decoder_sizes(s, rotary_pct=0.5)))
    return Pair(module, (tokens(),), Model(), as_jax=lambda logits: logits[:, -1])


def phi3(s):
    """PyTorch fuses unequal queries, keys and values, and the gate. JAX has a list of flat dicts."""
    d, kv = s.width, s.kv_heads * s.head
    layer = shapes_of(g1=(d,), g2=(d,), wq=(d, d), wk=(d, kv), wv=(d, kv), wo=(d, d))
    layer |= shapes_of(w1=(s.hidden, d), w2=(d, s.hidden), w3=(s.hidden, d))

    def forward(params, ids):
        x = params["e"][ids]
        for p in params["l"]:
            h = (1 + p["g1"]) * rms(x, 1e-5)
            q, k, v = ((h @ p[name]).reshape(*ids.shape, -1, s.head) for name in ("wq", "wk", "wv"))
            x += attend(rotate(q, interleaved=True), rotate(k, interleaved=True), v).reshape(x.shape) @ p["wo"]
            h = (1 + p["g2"]) * rms(x, 1e-5)
            x += (jax.nn.silu(h @ p["w1"].T) * (h @ p["w3"].T)) @ p["w2"].T
        return (1 + params["g"]) * rms(x, 1e-5) @ params["u"]

    params = shapes_of(e=(s.vocab, d), l=[layer] * s.layers, g=(d,), u=(d, s.vocab))
    module = hf.Phi3ForCausalLM(hf.Phi3Config(**decoder_sizes(s, num_key_value_heads=s.kv_heads)))
    return Pair(module, (tokens(),), params, call=forward)


def fused_llama(s):
    """JAX fuses unequal queries, keys and values, with the scale folded in, and loops over stacked leaves."""
    n, d, kv = s.layers, s.width, s.kv_heads * s.head

    def forward(p, ids):
        x = jnp.take(p["table"], ids, axis=0)
        for i in range(n):
            parts = jnp.split((rms(x) * p["a"][i]) @ p["qkv"][i], [d, d + kv], -1)
            q, k, v = (part.reshape(*ids.shape, -1, s.head) for part in parts)
            x += attend(rotate(q), rotate(k), v, scale=1).reshape(x.shape) @ p["o"][i]
            h = (rms(x) * p["b"][i]) @ p["up"][i]
            x += (jax.nn.silu(h[..., ::2]) * h[..., 1::2]) @ p["down"][i]
        return (rms(x) * p["last"]) @ p["table"].T

    params = shapes_of(table=(s.vocab, d), a=(n, d), b=(n, d), qkv=(n, d, d + 2 * kv), o=(n, d, d), last=(d,))
    params |= shapes_of(up=(n, d, 2 * s.hidden), down=(n, s.hidden, d))
    module = hf.LlamaForCausalLM(hf.LlamaConfig(**grouped_sizes(s, tie_word_embeddings=True)))
    return Pair(module, (tokens(),), params, call=forward)


def llama_by_head(s):
    """JAX fuses queries, keys and values head by head, in a flat kernel."""
    d = s.width
    layer = shapes_of(a=(d,), b=(d,), qkv=(d, 3 * d), o=(d, d), g=(d, s.hidden), u=(d, s.hidden), w=(s.hidden, d))

    def forward(params, ids):
        x = params["e"][ids]
        for p in params["l"]:
            q, k, v = jnp.split(((rms(x) * p["a"]) @ p["qkv"]).reshape(*ids.shape, s.heads, -1), 3, -1)
            x += attend(rotate(q), rotate(k), v).reshape(x.shape) @ p["o"]
            h = rms(x) * p["b"]
            x += (jax.nn.silu(h @ p["g"]) * (h @ p["u"])) @ p["w"]
        return (rms(x) * params["last"]) @ params["e"].T

    module = hf.LlamaForCausalLM(hf.LlamaConfig(**decoder_sizes(s, tie_word_embeddings=True)))
    return Pair(module, (tokens(),), shapes_of(e=(s.vocab, d), l=[layer] * s.layers, last=(d,)), call=forward)


def t5(s):
    """An encoder and a decoder with relative biases. Flax's attention scales its queries, and T5 does not."""
    length = 7
    distance = np.arange(length)[None] - np.arange(length)[:, None]

    class Stack(nn.Module):
        @nn.compact
        def __call__(self, x, memory=None):
            buckets = np.abs(distance) + 16 * (distance > 0) if memory is None else np.maximum(-distance, 0)
            bias = nn.Embed(32, s.heads)(buckets).transpose(2, 0, 1)
            for _ in range(s.layers):
                x = Block()(x, memory, bias)
            return nn.RMSNorm()(x)

    class Block(nn.Module):
        @nn.compact
        def __call__(self, x, memory, bias):
            attention = functools.partial(nn.MultiHeadDotProductAttention, s.heads, use_bias=False)
            mask = None if memory is None else np.tri(length, dtype=bool)
            biased = lambda q, k, v, mask: nn.dot_product_attention(q, k, v, bias, mask)  # noqa: E731
            x += attention(attention_fn=biased)(nn.RMSNorm()(x), mask=mask)
            if memory is not None:
                x += attention()(nn.RMSNorm()(x), memory)
            return x + nn.Dense(s.width, use_bias=False)(nn.relu(nn.Dense(s.hidden, use_bias=False)(nn.RMSNorm()(x))))

    class Model(nn.Module):
        @nn.compact
        def __call__(self, source, target):
            embed = nn.Embed(s.vocab, s.width)
            return Stack()(embed(target), Stack()(embed(source)))

    config = hf.T5Config(
        vocab_size=s.vocab, d_model=s.width, d_kv=s.head, d_ff=s.hidden, num_layers=s.layers, num_heads=s.heads
    )
    ids = tokens(4, length)
    pair = Pair(hf.T5Model(config), (ids[:2],), Model(), keywords={"decoder_input_ids": ids[2:]})
    for name, weight in pair.module.named_parameters():
        # Without a scale, the usual random weights would saturate the softmax.
        weight.data *= 0.3 if name.endswith(".q.weight") else 1
    return pair


def mixtral(s):
    """PyTorch holds all experts in two tensors, and JAX gathers each token's experts from three."""
    d, e, f = s.width, s.experts, s.hidden
    layer = shapes_of(a=(d,), b=(d,), q=(d, s.heads, s.head), k=(d, s.kv_heads, s.head), v=(d, s.kv_heads, s.head))
    layer |= shapes_of(o=(s.heads, s.head, d), moe=shapes_of(r=(d, e), x=(e, d, f), y=(e, d, f), z=(e, f, d)))

    def forward(params, ids):
        x = params["e"][ids]
        for p in params["l"]:
            h = rms(x, 1e-5) * p["a"]
            q, k, v = (jnp.einsum("btd,dnh->btnh", h, p[name]) for name in "qkv")
            x += jnp.einsum("btnh,nhd->btd", attend(rotate(q, 1e6), rotate(k, 1e6), v), p["o"])
            h, m = rms(x, 1e-5) * p["b"], p["moe"]
            scores, chosen = jax.lax.top_k(h @ m["r"], 2)
            up, gate = (jnp.einsum("btd,btkdf->btkf", h, m[name][chosen]) for name in "xy")
            x += jnp.einsum("btkf,btkfd,btk->btd", jax.nn.silu(gate) * up, m["z"][chosen], jax.nn.softmax(scores))
        return rms(x, 1e-5) * params["g"]

    params = shapes_of(e=(s.vocab, d), l=[layer] * s.layers, g=(d,))
    module = hf.MixtralModel(hf.MixtralConfig(**grouped_sizes(s, num_local_experts=e)))
    return Pair(module, (tokens(4),), params, call=forward)


def qwen3_tiled(s):
    """Query heads with the group outermost, interleaved pairs under norms, and a padded table that is tied."""
    d, g = s.width, s.heads // s.kv_heads

    class Block(nnx.Module):
        def __init__(self):
            shapes = {
                "a": (d,),
                "b": (d,),
                "qn": (s.head,),
                "kn": (s.head,),
                "q": (d, g, s.kv_heads, s.head),
                "kv": (2, s.kv_heads, d, s.head),
            }
            shapes |= {"o": (g, s.kv_heads, s.head, d), "up": (2, s.hidden, d), "down": (s.hidden, d)}
            for name, shape in shapes.items():
                setattr(self, name, nnx.Param(jnp.zeros(shape)))

        def __call__(self, x):
            h = rms(x) * self.a
            q = jnp.einsum("btd,dgkh->btgkh", h, self.q[...])
            k, v = (jnp.einsum("btd,kdh->btkh", h, self.kv[i]) for i in range(2))
            q = rotate((rms(q) * self.qn).reshape(*x.shape[:2], -1, s.head), interleaved=True).reshape(q.shape)
            scores = jnp.einsum("btgkh,bskh->bgkts", q, rotate(rms(k) * self.kn, interleaved=True)) / s.head**0.5
            weights = jax.nn.softmax(jnp.where(jnp.tri(x.shape[1], dtype=bool), scores, -1e30))
            x += jnp.einsum("btgkh,gkhd->btd", jnp.einsum("bgkts,bskh->btgkh", weights, v), self.o[...])
            h = rms(x) * self.b
            return x + (jax.nn.silu(h @ self.up[0].T) * (h @ self.up[1].T)) @ self.down[...]

    class Model(nnx.Module):
        def __init__(self, rngs):
            self.embed, self.norm = nnx.Embed(128, d, rngs=rngs), nnx.RMSNorm(d, rngs=rngs)
            self.blocks = nnx.vmap(lambda _: Block())(jnp.arange(s.layers))

        def __call__(self, ids):
            x = nnx.scan(lambda x, b: b(x), in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)(self.embed(ids), self.blocks)
            return self.embed.attend(self.norm(x))

    return Pair(
        hf.Qwen3ForCausalLM(hf.Qwen3Config(**grouped_sizes(s, tie_word_embeddings=True))),
        (tokens(),),
        lambda: Model(nnx.Rngs(0)),
    )


def falcon(s):
    """PyTorch interleaves unequal queries, keys and values by key head."""

    def block(self, x):
        h, m = nn.LayerNorm(1e-5)(x), nn.LayerNorm(1e-5)(x)
        q, k, v = (nn.DenseGeneral((n, s.head), use_bias=False)(h) for n in (s.heads, s.kv_heads, s.kv_heads))
        x += nn.DenseGeneral(s.width, axis=(-2, -1), use_bias=False)(attend(rotate(q), rotate(k), v))
        return x + nn.Dense(s.width, use_bias=False)(exact_gelu(nn.Dense(4 * s.width, use_bias=False)(m)))

    def model(self, ids):
        x = nn.Embed(s.vocab, s.width)(ids)
        for _ in range(s.layers):
            x = compact(block)(x)
        return nn.LayerNorm(1e-5)(x)

    c = hf.FalconConfig(
        vocab_size=s.vocab,
        hidden_size=s.width,
        num_hidden_layers=s.layers,
        num_attention_heads=s.heads,
        num_kv_heads=s.kv_heads,
        new_decoder_architecture=True,
    )
    return Pair(hf.FalconModel(c), (tokens(),), compact(model))


@functools.cache
def tunix_qwen3():
    """The model file alone: the package around it imports a whole training stack."""
    package = importlib.util.find_spec("tunix") or pytest.skip("needs pip install --no-deps google-tunix")
    folder = Path(package.submodule_search_locations[0])
    spec = importlib.util.spec_from_file_location("tunix_qwen3", folder / "models/qwen3/model.py")
    utils = types.SimpleNamespace(compat=types.SimpleNamespace(ModuleList=nnx.List), env_utils=mock.Mock())
    stand_ins = {
        "tunix.utils": utils,
        "tunix.generate.mappings": types.SimpleNamespace(BackendMappingMixin=type("Mixin", (), {})),
    }
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    sys.modules.update(stand_ins)
    try:
        with warnings.catch_warnings(action="ignore"):
            spec.loader.exec_module(module)
    finally:
        for name in stand_ins:
            del sys.modules[name]
    return module


def qwen3(s, is_sparse=False, base=10000):
    tunix = tunix_qwen3()
    experts = {"num_experts": s.experts, "num_experts_per_tok": 2} if is_sparse else {}
    config = tunix.ModelConfig(s.layers, s.vocab, s.width, s.hidden, s.heads, s.head, s.kv_heads, base, 1e-6, **experts)
    # That model always rotates with a base of a million, whatever its config says.
    sizes = grouped_sizes(s, rope_parameters={"rope_type": "default", "rope_theta": 1e6}, **experts)
    if is_sparse:
        module = hf.Qwen3MoeForCausalLM(hf.Qwen3MoeConfig(**sizes, moe_intermediate_size=s.hidden, norm_topk_prob=True))
    else:
        module = hf.Qwen3ForCausalLM(hf.Qwen3Config(**sizes))

    def build():
        with nnx.use_eager_sharding(False):
            return tunix.Qwen3(config, rngs=nnx.Rngs(0))

    def call(model, ids):
        batch, length = ids.shape
        mask = jnp.broadcast_to(jnp.tri(length, dtype=bool), (batch, length, length))
        return model(ids, jnp.broadcast_to(jnp.arange(length), ids.shape), None, mask)

    return Pair(module, (tokens(4),), build, call=call)


def qwen3_moe(s):
    return qwen3(s, is_sparse=True)
