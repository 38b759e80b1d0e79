"""One scan's embedding, and the file that holds it."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path

import jax
import numpy as np
from numpy.typing import ArrayLike, NDArray
from safetensors import SafetensorError, safe_open

import fluximport as fx
from brainharmony.aliases import Source, Variables
from brainharmony.data.scans import WINDOWS, pad_scan
from brainharmony.errors import InputError
from brainharmony.files import write_safetensors
from brainharmony.nn.encoder import Encoder

_FORMAT = "brainharmony-embedding"
_VERSION = "1"


@dataclass(frozen=True)
class Embedding:
    """What the encoder makes of a scan.

    Attributes:
        tokens: `[regions * windows, width]`, zero in the padded windows.
        valid: `[regions * windows]`, False in the padded windows.
        pooled: `[width]`, the mean of the valid tokens.
        class_token: `[width]`, if the encoder has one.
    """

    tokens: NDArray[np.float32]
    valid: NDArray[np.bool_]
    pooled: NDArray[np.float32]
    class_token: NDArray[np.float32] | None = None


@partial(jax.jit, static_argnames=("model", "patch_size"))
def _encode(model: Encoder, variables: Variables, signal: jax.Array, patch_size: int) -> jax.Array:
    return jax.numpy.asarray(model.apply(variables, signal[None], patch_size))[0]


def embed_scan(
    model: Encoder, variables: Variables, scan: ArrayLike, *, tr: float, windows: int = WINDOWS
) -> Embedding:
    """Embed `[regions, samples]`, whose repetition time is `tr` seconds. Padded windows cost nothing."""
    signal, valid, patch_size = pad_scan(scan, tr=tr, windows=windows)
    # No valid token attends to the padding, and no position depends on the scan's length.
    filled = int(valid[:windows].sum())
    output = np.asarray(_encode(model, variables, signal[:, : filled * patch_size], patch_size), np.float32)
    if not np.isfinite(output).all():
        raise InputError("the embedding is not finite; the weights hold NaN, or the dtype is too narrow")
    tokens = np.zeros((len(valid), model.width), np.float32)
    tokens[valid] = output[int(model.class_token) :]
    pooled = tokens[valid].mean(axis=0, dtype=np.float64).astype(np.float32)
    return Embedding(tokens, valid, pooled, output[0] if model.class_token else None)


def write_embedding(path: Path, embedding: Embedding, metadata: dict[str, str]) -> None:
    arrays = {name: array for name, array in vars(embedding).items() if array is not None}
    write_safetensors(path, arrays, {"format": _FORMAT, "format_version": _VERSION, **metadata})


def read_metadata(path: Source) -> dict[str, str]:
    try:
        with safe_open(path, "np") as file:
            metadata: dict[str, str] = file.metadata() or {}
    except SafetensorError as error:
        raise fx.CheckpointError(f"{path}: it is no safetensors file: {error}") from None
    return metadata


def read_embedding(path: Source) -> Embedding:
    """Read a file that `embed` wrote."""
    metadata = read_metadata(path)
    if metadata.get("format") != _FORMAT:
        raise fx.CheckpointError(f"{path}: it is not an embedding that brainharmony wrote")
    if (version := metadata.get("format_version")) != _VERSION:
        raise fx.CheckpointError(
            f"{path}: its format version is {version!r}, and this release reads {_VERSION}; upgrade fluximport"
        )
    arrays = fx.read_state_dict(path, raw=True)
    if missing := {"tokens", "valid", "pooled"} - set(arrays):
        raise fx.CheckpointError(f"{path}: it lacks {', '.join(sorted(missing))}")
    return Embedding(arrays["tokens"], arrays["valid"], arrays["pooled"], arrays.get("class_token"))
