"""The networks in float64 PyTorch, straight from a state dict, for what the stored outputs do not cover."""

import torch
from torch.nn import functional

from tests.brainharmony.samples import GEOMETRY


class Networks:
    def __init__(self, tensors):
        self.tensors = {name: tensor.double() for name, tensor in tensors.items()}

    def linear(self, name, x):
        return functional.linear(x, self.tensors[f"{name}.weight"].flatten(1), self.tensors.get(f"{name}.bias"))

    def norm(self, name, x):
        weight, bias = self.tensors[f"{name}.weight"], self.tensors[f"{name}.bias"]
        return functional.layer_norm(x, weight.shape, weight, bias, eps=1e-6)

    def blocks(self, name, x, valid=None):
        for block in (f"{name}.0", f"{name}.1"):
            fused = self.linear(f"{block}.attn.qkv", self.norm(f"{block}.norm1", x)).unflatten(-1, (3, 4, -1))
            mask = None if valid is None else valid[:, None, None]
            attended = functional.scaled_dot_product_attention(*fused.permute(2, 0, 3, 1, 4), attn_mask=mask)
            x = x + self.linear(f"{block}.attn.proj", attended.transpose(1, 2).flatten(2))
            hidden = functional.gelu(self.linear(f"{block}.mlp.fc1", self.norm(f"{block}.norm2", x)))
            x = x + self.linear(f"{block}.mlp.fc2", hidden)
        return x

    def positions(self, name, windows, *, predictor=False):
        mixed = self.linear(f"{name}.grad_proj", torch.tensor(GEOMETRY.gradients).double())
        mixed = (mixed + self.linear(f"{name}.geo_harm_proj", torch.tensor(GEOMETRY.eigenmodes).double())) / 2
        regions = 2 * (mixed - mixed.min()) / (mixed.max() - mixed.min()) - 1
        if predictor:
            regions = self.linear(f"{name}.decoder_pos_embed_proj", regions)
        half = regions.shape[1] // 2
        angles = torch.arange(windows)[:, None] * 10000 ** (-torch.arange(half).double() / half)
        times = torch.cat([angles.sin(), angles.cos()], 1).repeat(len(regions), 1)
        return torch.cat([times, regions.repeat_interleave(windows, 0)], 1)

    def encoder(self, name, signal, valid, keep=None):
        x = self.linear(f"{name}.patch_embed.proj", signal.double().reshape(len(signal), -1, 8))
        x = x + self.positions(f"{name}.pos_embed", signal.shape[-1] // 8)
        if keep is not None:
            x, valid = x.take_along_dim(keep[..., None], 1), valid.gather(1, keep)
        if f"{name}.cls_token" in self.tensors:
            x = torch.cat([self.tensors[f"{name}.cls_token"].expand(len(x), 1, -1), x], 1)
            valid = functional.pad(valid, (1, 0), value=True)
        return self.norm(f"{name}.norm", self.blocks(f"{name}.blocks", x, valid))

    def classifier(self, tokens, valid):
        """With `pre_map`, and the head on the mean of the latent tokens."""
        x = self.linear("pre_map", tokens.double())
        x = torch.cat([self.tensors["cls_token"].expand(len(x), 1, -1), x], 1) + self.tensors["pos_embed"]
        latents = self.tensors["latent_tokens"] + self.tensors["enc_latent_token_positional_embedding"]
        x = torch.cat([x, latents.expand(len(x), -1, -1)], 1)
        valid = functional.pad(valid, (1, x.shape[1] - 1 - valid.shape[1]), value=True)
        pooled = self.blocks("blocks", x, valid)[:, -len(latents) :].mean(1)
        return self.linear("head", self.norm("fc_norm", pooled))

    def loss(self, signal, context, target, valid):
        seen = self.linear("decoder.predictor_embed", self.encoder("encoder", signal, valid, context))
        extra = seen.shape[1] - context.shape[1]
        indices = torch.cat([context, target], 1)
        positions = self.positions("encoder.pos_embed", signal.shape[-1] // 8, predictor=True)[indices]
        x = torch.cat([seen, self.tensors["decoder.mask_token"].expand(*target.shape, -1)], 1)
        x = x + functional.pad(positions, (0, 0, extra, 0))
        x = self.blocks("decoder.predictor_blocks", x, functional.pad(valid.gather(1, indices), (extra, 0), value=True))
        guess = self.linear("decoder.predictor_proj", self.norm("decoder.predictor_norm", x[:, seen.shape[1] :]))
        truth = self.encoder("encoder_ema", signal, valid)[:, extra:].take_along_dim(target[..., None], 1)
        truth = functional.layer_norm(truth, truth.shape[-1:], eps=1e-5)
        losses = functional.smooth_l1_loss(guess, truth, reduction="none").mean(-1)
        counted = valid.gather(1, target)
        return (losses * counted).sum(1) / counted.sum(1).clamp(min=1)
