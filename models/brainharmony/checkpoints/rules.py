"""How the authors' PyTorch names map onto the Flax modules."""

import fluximport as fx

HEAD_COUNTS = ("heads", "predictor_heads")
POSITION_LAYERS = ("grad_proj", "geo_harm_proj", "decoder_pos_embed_proj")
# Sine-cosine tables fit only the scan length that they were saved with, so the modules compute their own.
_FIXED_TABLES = ("emb_h_encoder", "emb_h_decoder", "emb_w_encoder", "emb_w_decoder")


def _blocks(name: str) -> list[fx.Rule]:
    return [
        *(fx.linear(f"{name}.{{i}}.{layer}") for layer in ("attn.qkv", "attn.proj", "mlp.fc1", "mlp.fc2")),
        *(fx.norm(f"{name}.{{i}}.{layer}") for layer in ("norm1", "norm2")),
    ]


def _positions(name: str) -> list[fx.Rule]:
    return [
        *(fx.skip(f"{name}.{table}") for table in _FIXED_TABLES),
        *(fx.linear(f"{name}.{layer}") for layer in POSITION_LAYERS),
    ]


def _patch_transformer(prefix: str) -> list[fx.Rule]:
    return [
        fx.patch_embed(f"{prefix}patch_embed.proj"),
        fx.param(f"{prefix}cls_token"),
        *_blocks(f"{prefix}blocks"),
        fx.norm(f"{prefix}norm"),
    ]


def _predictor(prefix: str) -> list[fx.Rule]:
    return [
        fx.linear(f"{prefix}predictor_embed"),
        fx.param(f"{prefix}mask_token"),
        *_blocks(f"{prefix}predictor_blocks"),
        fx.norm(f"{prefix}predictor_norm"),
        fx.linear(f"{prefix}predictor_proj"),
    ]


ENCODER_RULES = [*_patch_transformer(""), *_positions("pos_embed")]
"""Rules for one fMRI encoder. Pick it with `select="encoder"`, `"encoder_ema"` or `"target_encoder"`."""

PREDICTOR_RULES = [fx.skip("cls_token"), *_predictor(""), *_positions("predictor_pos_embed")]
"""Rules for the predictor. Pick it with `select="decoder"` or `"predictor"`."""

_COPIES = {
    **dict.fromkeys(["cls_token", "decoder.cls_token", "predictor.cls_token"], "encoder.cls_token"),
    **dict.fromkeys(["decoder.predictor_pos_embed", "predictor.predictor_pos_embed"], "encoder.pos_embed"),
}
JEPA_RULES = [
    # Second copies of what the online encoder holds. The ties make an export update them too.
    *(fx.tie(name, original) for name, original in _COPIES.items()),
    *(fx.skip(name) for name in (*_COPIES, *HEAD_COUNTS)),
    *_patch_transformer("*."),
    *_positions("*.pos_embed"),
    *_predictor("*."),
    fx.rename("decoder", "predictor"),
    fx.rename("encoder_ema", "target_encoder"),
]
"""Rules for a whole fMRI checkpoint, in any of its layouts."""

T1_ENCODER_RULES = [
    # The decoder of the masked autoencoder serves pretraining only.
    *(fx.skip(name) for name in ("decoder_*", "mask_token")),
    *_patch_transformer(""),
    fx.param("pos_embed"),
]
"""Rules for the T1 encoder."""

HARMONIZER_RULES = [
    # The decoder serves pretraining only.
    *(fx.skip(name) for name in ("decoder_*", "dec_*", "mask_token")),
    fx.linear("pre_map"),
    *(fx.param(name) for name in ("cls_token", "pos_embed")),
    *(fx.param(name) for name in ("latent_tokens", "enc_latent_token_positional_embedding")),
    *_blocks("blocks"),
    fx.norm("norm"),
]
"""Rules for the harmonizer."""

CLASSIFIER_RULES = [
    *HARMONIZER_RULES,
    fx.norm("fc_norm"),
    *(fx.linear(name) for name in ("head", "head.lin*")),
]
"""Rules for a classifier, with either head."""
