"""One scan's embedding, and the file that holds it."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

import jax
import numpy as np
from numpy.typing import ArrayLike, NDArray
from safetensors.numpy import save

import fluximport as fx
from brainharmony.aliases import Source, Variables
from brainharmony.data.scaling import Scale
from brainharmony.data.scans import WINDOWS, pad_scan, scaled_with_gaps
from brainharmony.errors import InputError
from brainharmony.files import open_tensors, read_metadata, safetensors_kind
from brainharmony.nn.encoder import Encoder
from brainharmony.nn.t1_encoder import T1Encoder
from fluximport.storage.output import Output, resolve_output

_FORMAT = "brainharmony-embedding"
_VERSION = "1"


@dataclass(frozen=True)
class Embedding:
    """What an encoder makes of a scan. A T1 volume has a token for each cube, and all are valid.

    Attributes:
        tokens: `[regions * windows, width]`, zero in the padded windows and the masked regions.
        valid: `[regions * windows]`, False there.
        pooled: `[width]`, the mean of the valid tokens.
        class_token: `[width]`, if the fMRI encoder has one.

    Examples:
        >>> tokens = np.ones((6, 4), np.float32)
        >>> bh.Embedding(tokens, valid=np.ones(6, bool), pooled=tokens.mean(axis=0)).pooled.shape
        (4,)
    """

    tokens: NDArray[np.float32]
    valid: NDArray[np.bool_]
    pooled: NDArray[np.float32]
    class_token: NDArray[np.float32] | None = None


@partial(jax.jit, static_argnames=("model", "patch_size"))
def _encode(
    model: Encoder, variables: Variables, signal: jax.Array, patch_size: int, valid: jax.Array | None
) -> jax.Array:
    mask = None if valid is None else valid[None]
    return jax.numpy.asarray(model.apply(variables, signal[None], patch_size, mask))[0]


@partial(jax.jit, static_argnames="model")
def _encode_volume(model: T1Encoder, variables: Variables, voxels: jax.Array) -> jax.Array:
    return jax.numpy.asarray(model.apply(variables, voxels[None, None]))[0]


def embed_scan(
    model: Encoder,
    variables: Variables,
    scan: ArrayLike,
    *,
    tr: float,
    windows: int = WINDOWS,
    scale: Scale = None,
    mask_missing: bool = False,
) -> Embedding:
    """Embed one scan that is in memory. Padded windows are not computed.

    Args:
        model: An encoder, such as one from `load_encoder`.
        variables: The encoder's variables.
        scan: The series, `[regions, samples]`.
        tr: The repetition time in seconds.
        windows: The number of windows to pad to. A longer scan is an error.
        scale: How to scale the series, as for `scale_scan`.
        mask_missing: Whether to leave out regions that are all NaN, zero or constant, which are otherwise an error.

    Returns:
        The scan's tokens, and their mean.

    Examples:
        >>> folder = "tests/brainharmony/reference"
        >>> geometry = bh.read_geometry(f"{folder}/gradients.csv", f"{folder}/eigenmodes.csv")
        >>> encoder, variables = bh.load_encoder(f"{folder}/harmonix_f.pth", geometry, heads=4)
        >>> scan = np.random.default_rng(0).normal(size=(12, 50))
        >>> bh.embed_scan(encoder, variables, scan, tr=2.0).pooled.shape
        (48,)
    """
    scaled = scaled_with_gaps(scan, scale, (), mask_missing=mask_missing)
    signal, valid, patch_size = pad_scan(np.nan_to_num(scaled), tr=tr, windows=windows)
    present = ~np.isnan(scaled[:, 0])
    # No valid token attends to the padding, and no position depends on the scan's length.
    filled = int(valid[:windows].sum())
    mask = None if present.all() else np.repeat(present, filled)
    output = np.asarray(_encode(model, variables, signal[:, : filled * patch_size], patch_size, mask), np.float32)
    tokens = np.zeros((len(valid), model.width), np.float32)
    tokens[valid] = output[int(model.class_token) :]
    valid &= np.repeat(present, windows)
    tokens[~valid] = 0
    return _with_pooled(tokens, valid, output[0] if model.class_token else None)


def embed_volume(model: T1Encoder, variables: Variables, voxels: NDArray[np.float32]) -> Embedding:
    tokens = np.asarray(_encode_volume(model, variables, voxels), np.float32)
    return _with_pooled(tokens, np.ones(len(tokens), bool), None)


def _with_pooled(
    tokens: NDArray[np.float32], valid: NDArray[np.bool_], class_token: NDArray[np.float32] | None
) -> Embedding:
    if not all(np.isfinite(array).all() for array in (tokens, class_token) if array is not None):
        raise InputError("the embedding is not finite; the weights hold NaN, or the dtype is too narrow")
    return Embedding(tokens, valid, tokens[valid].mean(axis=0, dtype=np.float64).astype(np.float32), class_token)


def write_embedding(file: Output, embedding: Embedding, metadata: dict[str, str]) -> None:
    arrays = {name: np.ascontiguousarray(array) for name, array in vars(embedding).items() if array is not None}
    with file.write(safetensors_kind("an embedding", _FORMAT)) as stream:
        stream.write(save(arrays, {"format": _FORMAT, "format_version": _VERSION, **metadata}))


def list_embeddings(folder: Output) -> tuple[dict[str, Mapping[str, str]], list[str]]:
    """The metadata of each embedding in a folder by its file's name, and the safetensors files that do not open."""
    found, damaged = {}, []
    for name in sorted(folder.files()):
        if name.endswith(".safetensors") and not name.startswith("._"):
            try:
                if (metadata := read_metadata(folder / name)).get("format") == _FORMAT:
                    found[name] = metadata
            except fx.CheckpointError:
                damaged.append(name)
    return found, damaged


def read_embedding(path: Source) -> Embedding:
    """Read a file that `embed` wrote.

    Args:
        path: A file in the `out` folder of `embed`, or its URL.

    Returns:
        The scan's tokens, and their mean.

    Examples:
        >>> embedding = bh.read_embedding("tests/released/study/embeddings/sub-01_T1w.safetensors")
        >>> bool(embedding.valid.all())
        True
    """
    file = resolve_output(path)
    if not file.exists():
        raise FileNotFoundError(f"{path}: there is no such file")
    with open_tensors(file) as tensors:
        if tensors.metadata.get("format") != _FORMAT:
            raise fx.CheckpointError(f"{path}: it is not an embedding that brainharmony wrote")
        if (version := tensors.metadata.get("format_version")) != _VERSION:
            raise fx.CheckpointError(
                f"{path}: its format version is {version!r}, and this release reads {_VERSION}; upgrade fluximport"
            )
        if missing := {"tokens", "valid", "pooled"} - set(tensors):
            raise fx.CheckpointError(f"{path}: it lacks {', '.join(sorted(missing))}")
        arrays = {name: np.array(tensor) for name, tensor in tensors.items()}
    return Embedding(arrays["tokens"], arrays["valid"], arrays["pooled"], arrays.get("class_token"))
