"""Each module's attributes, read from the shapes of its tensors."""

from itertools import count, takewhile
from typing import Any

import numpy as np

from brainharmony.checkpoints.weights import StoredWeights
from brainharmony.data.geometry import Geometry
from brainharmony.errors import InputError
from brainharmony.files import stored_json


def encoder_fields(weights: StoredWeights, geometry: Geometry | None, heads: int | None) -> dict[str, Any]:
    projection = "pos_embed.decoder_pos_embed_proj"
    return {
        **weights.network_fields(weights.heads(heads)),
        "geometry": _fitting_geometry(weights, "pos_embed", geometry),
        "patch_size": weights.shape("patch_embed.proj.weight", 4)[-1],
        "class_token": weights.has("cls_token"),
        "predictor_width": 2 * weights.shape(f"{projection}.weight", 2)[0] if weights.has(projection) else None,
        "regions": _stored_regions(weights),
    }


def predictor_fields(weights: StoredWeights, geometry: Geometry | None, heads: int | None) -> dict[str, Any]:
    encoder_width = weights.shape("predictor_embed.weight", 2)[1]
    heads = weights.heads(heads, "predictor_heads")
    heads = weights.default_heads(encoder_width) if heads is None else heads
    return {
        **weights.network_fields(heads, blocks="predictor_blocks"),
        "encoder_width": encoder_width,
        "geometry": _fitting_geometry(weights, "predictor_pos_embed", geometry),
    }


def t1_fields(weights: StoredWeights, heads: int | None) -> dict[str, Any]:
    return {
        "patch_shape": weights.shape("patch_embed.proj.weight", 5)[2:],
        "tokens": weights.shape("pos_embed", 3)[1] - 1,
        **weights.network_fields(weights.heads(heads)),
    }


def fusion_fields(weights: StoredWeights, heads: int | None) -> dict[str, Any]:
    return {
        "latents": weights.shape("latent_tokens", 2)[0],
        "tokens": weights.shape("pos_embed", 3)[1] - 1,
        "input_width": weights.shape("pre_map.weight", 2)[1] if weights.has("pre_map") else None,
        **weights.network_fields(weights.heads(heads)),
    }


def head_fields(weights: StoredWeights) -> dict[str, Any]:
    layers = list(takewhile(weights.has, (f"head.lin{number}" for number in count(1)))) or ["head"]
    *hidden, classes = (weights.shape(f"{layer}.weight", 2)[0] for layer in layers)
    names = tuple(stored_json(weights.metadata, "class_names", list, weights.origin))
    return {
        "classes": classes,
        "head_widths": tuple(hidden),
        "pooled": weights.has("fc_norm"),
        "class_names": names,
        "regression": stored_json(weights.metadata, "regression", bool, weights.origin),
    }


def _stored_regions(weights: StoredWeights) -> int | None:
    stored = weights.tensors.get("pos_embed.emb_h_encoder")
    if weights.has("pos_embed.grad_proj") or stored is None or len(stored.shape) != 2 or 0 in stored.shape:
        return None
    # The time table has one token at time 0 for each region.
    table = np.asarray(stored)
    return int((table == table[0]).all(axis=1).sum())


def _fitting_geometry(weights: StoredWeights, module: str, geometry: Geometry | None) -> Geometry | None:
    if not weights.has(f"{module}.grad_proj"):
        return None
    if not isinstance(geometry, Geometry):
        raise InputError(
            f"{weights.origin}: its positions are geometric, so it needs the gradient and eigenmode tables; "
            "pass read_geometry(gradients, eigenmodes), or --gradients and --eigenmodes"
        )
    needed = [weights.shape(f"{module}.{layer}.weight", 2)[1] for layer in ("grad_proj", "geo_harm_proj")]
    given = [geometry.gradients.shape[1], geometry.eigenmodes.shape[1]]
    if given != needed:
        raise InputError(
            f"{weights.origin}: it needs {needed[0]} gradients and {needed[1]} eigenmodes per region, but the "
            f"tables hold {given[0]} and {given[1]}" + ("; they are swapped" if given == needed[::-1] else "")
        )
    return geometry
