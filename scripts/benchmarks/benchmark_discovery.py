"""Measure the time and the peak memory of `fluximport discover` on real weights. Linux only.

One process records each model with transformers. Another, without PyTorch, then finds and verifies the rules for a JAX
model that shares no name with it. The figures are for that whole process, start-up included.
"""

import argparse
import math
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn

import fluximport as fx

TOKENS = np.random.default_rng(0).integers(100, 20_000, (2, 12))


class Gpt2(nn.Module):
    """Automatic names, all in one scope."""

    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        embed = nn.Embed(50257, 768)
        x = embed(tokens) + nn.Embed(1024, 768)(jnp.arange(tokens.shape[1]))
        for _ in range(12):
            x += nn.MultiHeadAttention(12)(nn.LayerNorm(1e-5)(x), mask=nn.make_causal_mask(tokens))
            hidden = nn.gelu(nn.Dense(3072)(nn.LayerNorm(1e-5)(x)))
            x += nn.Dense(768)(hidden)
        return embed.attend(nn.LayerNorm(1e-5)(x))


def smollm2(params: Any, tokens: jax.Array) -> jax.Array:
    """A pytree with stacked layers, fused einsums and interleaved rotary pairs."""
    angles = jnp.arange(tokens.shape[1])[:, None, None] * 1e5 ** (-jnp.arange(32) / 32)

    def norm(x: jax.Array, scale: jax.Array) -> jax.Array:
        return x * jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + 1e-5) * scale

    def rotate(x: jax.Array) -> jax.Array:
        a, b, cos, sin = x[..., ::2], x[..., 1::2], jnp.cos(angles), jnp.sin(angles)
        return jnp.stack([a * cos - b * sin, b * cos + a * sin], -1).reshape(x.shape)

    def block(x: jax.Array, p: Any) -> tuple[jax.Array, None]:
        q, k, v = (jnp.einsum("btd,ndh->btnh", norm(x, p["a"]), p[name]) for name in ("b", "c", "d"))
        x += jnp.einsum("btnh,nhd->btd", jax.nn.dot_product_attention(rotate(q), rotate(k), v, is_causal=True), p["e"])
        gate, up = jnp.einsum("btd,cdf->cbtf", norm(x, p["f"]), p["g"])
        return x + (jax.nn.silu(gate) * up) @ p["h"], None

    x = jax.lax.scan(block, params["table"][tokens], params["blocks"])[0]
    return jnp.einsum("btd,vd->btv", norm(x, params["last"]), params["table"])


def floats(*shape: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, np.float32)


BLOCK = [(576,), (9, 576, 64), (3, 576, 64), (3, 576, 64), (9, 64, 576), (576,), (2, 576, 1536), (1536, 576)]
STACKED = {name: floats(30, *shape) for name, shape in zip("abcdefgh", BLOCK, strict=True)}
GPT2 = fx.blueprint(Gpt2(), TOKENS)
SMOLLM2 = fx.blueprint({"table": floats(49152, 576), "blocks": STACKED, "last": floats(576)}, TOKENS, call=smollm2)
MODELS = {"GPT2": "openai-community/gpt2", "SMOLLM2": "HuggingFaceTB/SmolLM2-135M-Instruct"}

RECORD = """
import sys, numpy, torch, transformers, fluximport as fx
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype=torch.float32).eval()
fx.record_torch(model, torch.tensor(numpy.load(sys.argv[2]))).save(sys.argv[3])
"""
DISCOVER = "import sys; sys.modules['torch'] = None; from fluximport.cli.main import main; sys.exit(main())"


def measure(name: str, folder: Path) -> None:
    from huggingface_hub import hf_hub_download

    weights, trace = hf_hub_download(MODELS[name], "model.safetensors"), folder / f"{name}.safetensors"
    np.save(tokens := folder / "tokens.npy", TOKENS)
    subprocess.run([sys.executable, "-c", RECORD, MODELS[name], tokens, trace], check=True)
    arguments = ["discover", weights, "--trace", str(trace), "--like", f"{__file__}:{name}"]
    start = time.perf_counter()
    with subprocess.Popen([sys.executable, "-c", DISCOVER, *arguments]) as process:
        _, status, usage = os.wait4(process.pid, 0)
    seconds = time.perf_counter() - start
    if status:
        raise SystemExit(f"the rules for {MODELS[name]} were not verified")
    with fx.open_checkpoint(weights) as checkpoint:
        size = 4 * sum(math.prod(tensor.shape) for tensor in checkpoint.values() if tensor.ndim < 3)
    peak = usage.ru_maxrss * 1024
    print(
        f"{MODELS[name]}: {seconds:.1f} s ({usage.ru_utime + usage.ru_stime:.1f} s of CPU), "
        f"peak {peak / 2**20:.0f} MiB, {peak / size:.2f} times the model's {size / 2**20:.0f} MiB in float32\n",
        flush=True,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=MODELS)
    only = parser.parse_args().only
    with tempfile.TemporaryDirectory() as temporary:
        for model in [only] if only else MODELS:
            measure(model, Path(temporary))
