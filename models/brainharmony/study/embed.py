"""Embedding a cohort's scan files into a folder."""

import os
import sys
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal, Unpack, get_args

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

import fluximport as fx
from brainharmony.aliases import Source
from brainharmony.checkpoints.loading import load_encoder, load_t1_encoder
from brainharmony.data.axes import out_of_order
from brainharmony.data.bids import ScanPath, find_scans
from brainharmony.data.geometry import Geometry, read_geometry
from brainharmony.data.scans import WINDOWS, Rows, Scale, blank_parts, looks_raw, missing_regions, patch_size_for
from brainharmony.data.tables.table import Names
from brainharmony.errors import InputError
from brainharmony.messages import listing, note
from brainharmony.nn.encoder import Encoder
from brainharmony.nn.network import Options
from brainharmony.study.cohort import Cohort, feature_table, region_names
from brainharmony.study.embedders import FmriEmbedder, T1Embedder
from brainharmony.study.embedding import list_embeddings, write_embedding
from brainharmony.study.scan_files import ScanFile, name_outputs
from fluximport.storage.output import Kind, Output, StorageOptions, resolve_output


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
    scale: Scale | None = None,
    mask_missing: bool = False,
    table: Source | None = None,
    storage_options: StorageOptions = None,
    **options: Unpack[Options],
) -> dict[Path, Any]:
    """Write each scan's `Embedding` into the folder `out`, and return each scan's output: a `Path`, or a URL.

    A scan that is already embedded there, and has not changed, is skipped. Every good scan is written before an
    `InputError` lists the bad ones.

    Args:
        checkpoint: An fMRI checkpoint. `part`, `heads` and `options` are as for `load_encoder`.
        scans: Tables of regions by time, CIFTI series, T1 volumes, or BIDS folders. `rows` is as for `read_scan`.
        tr: The repetition time in seconds, for scans whose sidecar or CIFTI header does not state it.
        out: The folder or URL, made if need be. A file in it is replaced only by an embedding of the same scan.
        gradients: The gradient table, for a checkpoint with geometric positions.
        eigenmodes: The eigenmode table, likewise.
        windows: The number of windows to pad to. A longer scan is an error.
        regions: The number of regions, for a checkpoint with sine-cosine positions that does not store it.
        progress: Whether to show progress; by default, only on a terminal.
        t1_checkpoint: The T1 encoder. If every scan is a volume, `checkpoint` may be that instead.
        scale: Scale each region of each scan by its median and interquartile range (`"robust"`), or by its mean
            and standard deviation (`"zscore"`).
        mask_missing: Leave out regions that have no values, which are otherwise an error.
        table: A file for the pooled features of every subject in `out`, both modalities in one row.
        storage_options: For the file system of `out` and `table`.
    """
    if tr is not None:
        patch_size_for(tr)
    if scale not in (None, *get_args(Scale)):
        raise InputError(f"scale is {scale!r}, but must be 'robust', 'zscore' or None")
    if (gradients is None) != (eigenmodes is None):
        raise InputError("give both geometry tables, gradients and eigenmodes, or neither")
    folder = resolve_output(out, storage_options)
    if not folder.is_folder():
        folder.check_file(Kind("a folder", lambda _: False))
    features = None if table is None else feature_table(resolve_output(table, storage_options))
    if features:
        features.check()

    job = _Job(folder, _paths(scans, volumes=t1_checkpoint is not None))
    fmri = t1 = None
    if any(not scan.is_volume for scan in job.scans):
        geometry = None if gradients is None or eigenmodes is None else read_geometry(gradients, eigenmodes)
        model, variables = load_encoder(checkpoint, geometry, part, heads, **options)
        expected = _expected_regions(checkpoint, model, geometry, regions)
        fmri = FmriEmbedder(model, variables, expected, part, tr, windows, rows, scale, mask_missing)
    if any(scan.is_volume for scan in job.scans) and (t1_checkpoint or not fmri):
        try:
            t1 = T1Embedder(*load_t1_encoder(t1_checkpoint or checkpoint, heads, **options))
        except fx.CheckpointError as error:
            raise fx.CheckpointError(f"NIfTI volumes need the T1 encoder (--t1-checkpoint): {error}") from None

    shown = sys.stderr.isatty() if progress is None else progress
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(*columns, console=Console(stderr=True), disable=not shown) as bar:
        written = job.run(fmri, t1, bar)
    if features:
        Cohort(folder).write_features(features)
    return {path: file.location if "://" in file.location else _as_given(file) for path, file in written.items()}


def _paths(scans: Source | Iterable[Source], *, volumes: bool) -> list[Path]:
    paths = []
    for path in map(Path, [scans] if isinstance(scans, str | os.PathLike) else scans):
        found = find_scans(path.expanduser(), volumes=volumes) if path.expanduser().is_dir() else []
        paths += found or [path]
    return list(dict.fromkeys(paths))


def _as_given(file: Output) -> Path:
    """The path as the caller spelt it, where that leads to the file."""
    return Path(file.name if os.path.exists(file.name) and os.path.samefile(file.name, file) else file.location)  # noqa: PTH110, PTH121


def _expected_regions(
    checkpoint: Source, model: Encoder, geometry: Geometry | None, given: int | None
) -> int | Geometry:
    """A wrong count would transpose a scan, so it is never guessed."""
    if geometry is not None and given not in (None, geometry.regions):
        raise InputError(f"regions is {given}, but the geometry has {geometry.regions}")
    if geometry is None and model.regions and given not in (None, model.regions):
        raise InputError(
            f"{checkpoint}: it is for {model.regions} regions, not {given}; leave out regions= (--regions)"
        )
    if not (expected := geometry or model.regions or given):
        raise InputError(f"{checkpoint}: it does not store its number of regions; pass regions= (--regions)")
    return expected


def _tracked(bar: Progress, scans: list[ScanFile], description: str) -> Iterable[ScanFile]:
    return bar.track(scans, description=description) if scans else []


class _Job:
    """The scans of one call. One that fails is set aside, and the others go on."""

    def __init__(self, folder: Output, paths: list[Path]) -> None:
        self._folder, self._paths = folder, paths
        self._problems: dict[Path, str] = {}
        self._files: dict[ScanPath, ScanFile] = {}
        for path in paths:
            with self._attempt(path):
                if (place := ScanPath.of(path)) not in self._files:
                    self._files[place] = ScanFile(path)
        self._earlier = list_embeddings(folder)[0]
        self._names = name_outputs(self.scans, self._earlier, list(folder.entries()))

    @property
    def scans(self) -> list[ScanFile]:
        return [scan for scan in self._files.values() if scan.path not in self._problems]

    def run(self, fmri: FmriEmbedder | None, t1: T1Embedder | None, bar: Progress) -> dict[Path, Output]:
        pending = {}
        for scan in self.scans:
            with self._attempt(scan.path):
                if (embedder := t1 if scan.is_volume else fmri) is None:
                    raise InputError("it is a NIfTI volume; for a T1 volume, pass t1_checkpoint= (--t1-checkpoint)")
                if scan not in self._names:
                    raise InputError(f"other files in {self._folder} have every name that its embedding could take")
                recipe = embedder.recipe(scan) | {"content_id": scan.identity["content_id"]}
                if not recipe.items() <= self._earlier.get(self._names[scan], {}).items():
                    pending[scan] = embedder, recipe
        if skipped := len(self.scans) - len(pending):
            note(f"skipped {skipped} unchanged scans, whose embeddings are in {self._folder}")
        if fmri:
            self._check_series(fmri, [scan for scan in pending if not scan.is_volume], bar)
        for scan in _tracked(bar, [scan for scan in self.scans if scan in pending], "Embedding"):
            with self._attempt(scan.path):
                embedder, recipe = pending[scan]
                embedding, facts = embedder.embed(scan)
                write_embedding(self._folder / self._names[scan], embedding, scan.identity | recipe | facts)
        self._note_leftovers()
        if self._problems:
            good = len(self.scans)
            summary = (
                f"{len(self._problems)} of {len(self._paths)} scans failed, and {good} are written to {self._folder}:"
            )
            raise InputError("\n  ".join([summary, *(f"{path}: {cause}" for path, cause in self._problems.items())]))
        return {path: self._folder / self._names[self._files[ScanPath.of(path)]] for path in self._paths}

    def _note_leftovers(self) -> None:
        datasets = {scan.identity["dataset_id"] for scan in self._files.values() if scan.place.subject}
        current = {self._names.get(scan) for scan in self.scans}
        if left := [
            name for name, old in self._earlier.items() if old.get("dataset_id") in datasets and name not in current
        ]:
            note(
                f"{listing(left)}: these earlier embeddings in {self._folder} are of scans that are gone, failed or "
                "were not given. Tables, training and predictions still use them, so remove any that you exclude"
            )

    def _check_series(self, fmri: FmriEmbedder, scans: list[ScanFile], bar: Progress) -> None:
        """Read every series before any is embedded, since only the whole cohort shows which order is the odd one."""
        replaced = {self._names[scan] for scan in scans}
        orders: dict[Any, Names] = {
            name: region_names(old, name) for name, old in self._earlier.items() if name not in replaced
        }
        notes, raw = defaultdict(list), []
        for scan in _tracked(bar, scans, "Checking"):
            with self._attempt(scan.path):
                table, _ = fmri.read(scan)
                orders[scan.path] = table.row_names
                if table.left_out:
                    notes[f"left out {table.left_out}"].append(scan.path)
                if missing := missing_regions(table):
                    notes[f"{missing}; they are masked"].append(scan.path)
                if blank := blank_parts(table):
                    notes[f"{blank}, and are embedded as signal; write n/a for missing values"].append(scan.path)
                if fmri.scale is None and looks_raw(table.values):
                    raw.append(scan.path)
        odd = out_of_order(orders)
        self._problems |= {scan.path: odd[scan.path] for scan in scans if scan.path in odd}
        for text, paths in notes.items():
            note(f"{listing(paths, 3)}: {text}")
        if raw:
            warnings.warn(
                f"{listing(raw, 3)}: the values look like raw BOLD, but the encoder was pretrained on values near 1; "
                "pass scale='robust' (--scale robust)",
                stacklevel=4,
            )

    @contextmanager
    def _attempt(self, path: Path) -> Iterator[None]:
        try:
            yield
        except (fx.FluxImportError, OSError) as error:
            cause = error.strerror if isinstance(error, OSError) and error.strerror else str(error)
            self._problems[path] = cause.removeprefix(f"{path}: ")
