"""Embedding a cohort's scan files into a folder."""

import os
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Literal, Unpack, get_args

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

import fluximport as fx
from brainharmony.aliases import Source
from brainharmony.checkpoints.loading import load_encoder, load_t1_encoder
from brainharmony.data.geometry import Geometry, read_geometry
from brainharmony.data.regions import Rows
from brainharmony.data.scaling import resolve_scale
from brainharmony.data.scans import WINDOWS, patch_size_for
from brainharmony.data.selection import Filters, select
from brainharmony.data.volumes import Orientation
from brainharmony.errors import InputError
from brainharmony.files import TableFile
from brainharmony.nn.encoder import Encoder
from brainharmony.nn.network import ComputeOptions
from brainharmony.study.cohort import Cohort, feature_table
from brainharmony.study.embedders import FmriEmbedder, T1Embedder
from brainharmony.study.job import Job
from fluximport.storage.output import Output, OutputKind, StorageOptions, resolve_output


def embed(
    checkpoint: Source,
    scans: Source | Iterable[Source],
    *,
    tr: float | None = None,
    out: Source,
    gradients: Source | None = None,
    eigenmodes: Source | None = None,
    part: Literal["target", "online"] = "target",
    heads: int | None = None,
    windows: int = WINDOWS,
    regions: int | None = None,
    rows: Rows | None = None,
    progress: bool | None = None,
    t1_checkpoint: Source | None = None,
    scale: Source | None = None,
    mask_missing: bool = False,
    table: Source | None = None,
    storage_options: StorageOptions = None,
    filters: Filters | None = None,
    t1_filters: Filters | None = None,
    atlas: Source | None = None,
    crop: bool = False,
    interpolate: bool = False,
    orientation: Orientation | None = None,
    **options: Unpack[ComputeOptions],
) -> dict[Path, Any]:
    """Write each scan's `Embedding` into the folder `out`.

    A scan that is already embedded there, and has not changed, is skipped. Every good scan is written before an
    `InputError` lists the bad ones. Earlier embeddings of scans that failed, are gone or were not selected are
    listed in `excluded.json`, and no table or study uses them.

    Args:
        checkpoint: An fMRI checkpoint.
        scans: Tables of regions by time, CIFTI series, T1 volumes, or BIDS folders.
        tr: The repetition time in seconds, for scans whose sidecar or CIFTI header does not state it.
        out: The folder or URL, made if need be. A file in it is replaced only by an embedding of the same scan.
        gradients: The gradient table, for a checkpoint with geometric positions.
        eigenmodes: The eigenmode table, likewise.
        part: `"target"`, the averaged encoder that the authors embed with, or `"online"`.
        heads: The number of attention heads. By default it is the saved number, or else the width / 64.
        windows: The number of windows to pad to. A longer scan is an error.
        regions: The number of regions, for a checkpoint with sine-cosine positions that does not store it.
        rows: `"regions"` or `"time"`, for what the rows of a square table are.
        progress: Whether to show progress; by default, only on a terminal.
        t1_checkpoint: The T1 encoder. If every scan is a volume, `checkpoint` may be that instead.
        scale: `"cohort"` for the authors' scaling, which is fitted over these scans and saved as `scaling.npz` in
            `out`, unless that is there already; or any `scale` of `scale_scan`.
        mask_missing: Leave out regions that are all `n/a`, zero or constant, which are otherwise an error.
        table: A file for the pooled features of every subject in `out`, both modalities in one row.
        storage_options: For the file system of `out` and `table`.
        filters: The series to take, by their BIDS entities, as in `{"task": "rest"}`. Several values are pooled.
        t1_filters: The same for T1 volumes. By default, a folder gives those in the space nearest to FSL's MNI152.
        atlas: The atlas's `dseg.tsv`, as for `read_scan`.
        crop: Keep only the first `windows` windows of a longer scan.
        interpolate: Fill in censored volumes, which are otherwise an error.
        orientation: What to turn T1 volumes to: by default `"LAS"` for an encoder of the released size, else `"RAS"`.
        **options: How the model computes: `dtype`, `precision`, `remat`, `drop_path` and `attention`.

    Returns:
        For each scan, the path or the URL of its embedding.

    Examples:
        >>> folder = "tests/brainharmony/reference"
        >>> tables = {"gradients": f"{folder}/gradients.csv", "eigenmodes": f"{folder}/eigenmodes.csv"}
        >>> np.save("sub-01.npy", np.random.default_rng(0).normal(size=(12, 50)))
        >>> written = bh.embed(f"{folder}/harmonix_f.pth", "sub-01.npy", tr=2.0, out="embeddings", heads=4, **tables)
        >>> [path.name for path in written.values()]
        ['sub-01.safetensors']
    """
    # Every option and both outputs are checked before any scan or checkpoint is read.
    if tr is not None:
        patch_size_for(tr)
    scaling = "cohort" if scale == "cohort" else resolve_scale(scale)
    _check_options(orientation, gradients, eigenmodes)
    folder, features = _checked_outputs(out, table, storage_options)

    geometry = None if gradients is None or eigenmodes is None else read_geometry(gradients, eigenmodes)
    filters = filters or {}
    volume_filters = _volume_filters(t1_checkpoint, t1_filters)
    job = Job(folder, select(_as_paths(scans), filters, volume_filters, geometry.regions if geometry else regions))

    fmri = t1 = None
    if job.has_series:
        model, variables = load_encoder(checkpoint, geometry, part, heads, **options)
        fmri = FmriEmbedder(
            model=model,
            variables=variables,
            regions=_expected_regions(checkpoint, model, geometry, regions),
            part=part,
            tr=tr,
            windows=windows,
            rows=rows,
            scale=scaling,
            mask_missing=mask_missing,
            atlas=atlas,
            filters=filters,
            crop=crop,
            interpolate=interpolate,
        )
    if job.has_volumes and (t1_checkpoint or not fmri):
        t1 = _t1_embedder(t1_checkpoint or checkpoint, heads, orientation, options)

    with _progress_bar(progress) as bar:
        if fmri:
            job.settle_scaling(fmri, bar)
        written = job.run(fmri, t1, bar)
    if features:
        Cohort(folder).write_features(features)
    return {path: _as_given(file) for path, file in written.items()}


def _check_options(orientation: Orientation | None, gradients: Source | None, eigenmodes: Source | None) -> None:
    if orientation not in (None, *get_args(Orientation)):
        raise InputError(f"orientation is {orientation!r}, but must be 'LAS' or 'RAS'")
    if (gradients is None) != (eigenmodes is None):
        raise InputError("give both geometry tables, gradients and eigenmodes, or neither")


def _checked_outputs(
    out: Source, table: Source | None, storage_options: StorageOptions
) -> tuple[Output, TableFile | None]:
    """The folder of embeddings and the table of features, once it is known that they may be written."""
    folder = resolve_output(out, storage_options)
    if not folder.is_folder():
        # No file counts as this kind, so any file in the folder's place is refused.
        folder.check_file(OutputKind("a folder", lambda _: False))
    if table is None:
        return folder, None
    features = feature_table(resolve_output(table, storage_options))
    features.check()
    return folder, features


def _as_paths(scans: Source | Iterable[Source]) -> list[Path]:
    if isinstance(scans, str | os.PathLike):
        return [Path(scans)]
    return [Path(scan) for scan in scans]


def _volume_filters(t1_checkpoint: Source | None, t1_filters: Filters | None) -> Filters | None:
    """The filters for the T1 volumes in folders. They are None, which takes no volume, unless a T1 option is given."""
    if t1_filters:
        return t1_filters
    return None if t1_checkpoint is None else {}


def _t1_embedder(
    checkpoint: Source, heads: int | None, orientation: Orientation | None, options: ComputeOptions
) -> T1Embedder:
    try:
        return T1Embedder(*load_t1_encoder(checkpoint, heads, **options), orientation)
    except fx.CheckpointError as error:
        raise fx.CheckpointError(f"NIfTI volumes need the T1 encoder (--t1-checkpoint): {error}") from None


def _progress_bar(is_shown: bool | None) -> Progress:
    if is_shown is None:
        is_shown = sys.stderr.isatty()
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    return Progress(*columns, console=Console(stderr=True), disable=not is_shown)


def _as_given(file: Output) -> Path | str:
    """A file's URL, or else its path, spelt as the caller did where that leads to the file."""
    if "://" in file.location:
        return file.location
    # Unlike Path.exists, os.path.exists never raises.
    if os.path.exists(file.name) and Path(file.name).samefile(file):  # noqa: PTH110
        return Path(file.name)
    return Path(file.location)


def _expected_regions(
    checkpoint: Source, model: Encoder, geometry: Geometry | None, given: int | None
) -> int | Geometry:
    """The regions that each scan must have. A wrong count would transpose a scan, so it is never guessed."""
    if geometry is not None and given not in (None, geometry.regions):
        raise InputError(f"regions is {given}, but the geometry has {geometry.regions}")
    if geometry is None and model.regions and given not in (None, model.regions):
        raise InputError(
            f"{checkpoint}: it is for {model.regions} regions, not {given}; leave out regions= (--regions)"
        )
    if not (expected := geometry or model.regions or given):
        raise InputError(f"{checkpoint}: it does not store its number of regions; pass regions= (--regions)")
    return expected
