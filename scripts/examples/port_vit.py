"""Port google/vit-base-patch16-224 to Flax, on brainharmony's transformer block.

With transformers installed, it also prints the distance from that library's logits.
"""

import argparse
import importlib.util
import sys

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from einops import rearrange

import brainharmony as bh
import fluximport as fx

MODEL = "google/vit-base-patch16-224"
LAYER = "vit.encoder.layer.{i}"

RULES = [
    fx.concat([f"{LAYER}.attention.attention.{part}" for part in ("query", "key", "value")], f"{LAYER}.qkv"),
    fx.patch_embed("vit.embeddings.patch_embeddings.projection", to="patch_embed"),
    fx.param("vit.embeddings.cls_token", to="cls_token"),
    fx.param("vit.embeddings.position_embeddings", to="pos_embed"),
    fx.norm(f"{LAYER}.layernorm_before", to="blocks.{i}.norm1"),
    fx.linear(f"{LAYER}.qkv", to="blocks.{i}.attn.qkv"),
    fx.linear(f"{LAYER}.attention.output.dense", to="blocks.{i}.attn.proj"),
    fx.norm(f"{LAYER}.layernorm_after", to="blocks.{i}.norm2"),
    fx.linear(f"{LAYER}.intermediate.dense", to="blocks.{i}.mlp.fc1"),
    fx.linear(f"{LAYER}.output.dense", to="blocks.{i}.mlp.fc2"),
    fx.norm("vit.layernorm", to="norm"),
    fx.linear("classifier"),
]


class ViT(nn.Module):
    width: int = 768
    depth: int = 12
    heads: int = 12
    patch: int = 16
    classes: int = 1000
    epsilon: float = 1e-12

    @nn.compact
    def __call__(self, images: jax.Array) -> jax.Array:
        """Classify `[batch, height, width, channels]`."""
        patches = rearrange(images, "b (h i) (w j) c -> b (h w) (i j c)", i=self.patch, j=self.patch)
        x = nn.Dense(self.width, name="patch_embed")(patches)
        class_token = self.param("cls_token", nn.initializers.zeros, (1, 1, self.width))
        x = jnp.concatenate([class_token.repeat(len(x), axis=0), x], axis=1)
        x += self.param("pos_embed", nn.initializers.zeros, (1, *x.shape[1:]))
        for index in range(self.depth):
            x = bh.Block(heads=self.heads, epsilon=self.epsilon, name=f"blocks_{index}")(x)
        summary = nn.LayerNorm(self.epsilon, name="norm")(x[:, 0])
        return nn.Dense(self.classes, name="classifier")(summary)


def flax_logits(source: str, images: np.ndarray) -> np.ndarray:
    model = ViT()
    variables = fx.import_torch_ckpt(source, RULES, like=jax.eval_shape(model.init, jax.random.key(0), images))
    with jax.default_matmul_precision("highest"):
        return np.asarray(jax.jit(model.apply)(variables, images))


def transformers_logits(images: np.ndarray) -> np.ndarray:
    import torch
    from transformers import ViTForImageClassification

    model = ViTForImageClassification.from_pretrained(MODEL).eval()
    with torch.no_grad():
        return np.asarray(model(torch.from_numpy(images).permute(0, 3, 1, 2)).logits)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", nargs="?", default=f"hf://{MODEL}", help="its weights (default: %(default)s)")
    images = np.random.default_rng(0).uniform(-1, 1, (2, 224, 224, 3)).astype(np.float32)
    try:
        logits = flax_logits(parser.parse_args().source, images)
    except (fx.FluxImportError, OSError) as error:
        sys.exit(f"error: {error}")
    print(f"classes of two random images: {logits.argmax(axis=1).tolist()}")
    if importlib.util.find_spec("torch") is None or importlib.util.find_spec("transformers") is None:
        return 0
    distance = np.abs(logits - transformers_logits(images)).max()
    print(f"largest distance from transformers' logits: {distance:.1e}")
    return 0 if distance <= 1e-4 else 1


if __name__ == "__main__":
    sys.exit(main())
