"""Embedding many scan files into a folder."""

import hashlib
import os
import sys
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Literal, Unpack

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

import fluximport as fx
from brainharmony.aliases import Source
from brainharmony.checkpoints.loading import load_encoder
from brainharmony.checkpoints.parts import region_count
from brainharmony.data.geometry import read_geometry
from brainharmony.data.scans import WINDOWS, Rows, patch_size_for, read_scan
from brainharmony.errors import InputError
from brainharmony.nn.network import Options
from brainharmony.study.embedding import embed_scan, read_metadata, write_embedding


def embed(
    checkpoint: Source,
    scans: Source | Iterable[Source],
    *,
    tr: float,
    out: Source,
    gradients: Source | None = None,
    eigenmodes: Source | None = None,
    part: Literal["target", "online"] = "target",
    heads: int | None = None,
    windows: int = WINDOWS,
    regions: int | None = None,
    rows: Rows | None = None,
    progress: bool | None = None,
    **options: Unpack[Options],
) -> dict[Path, Path]:
    """Write each scan's `Embedding` into the folder `out`, and return each scan's output file.

    Every good scan is written before an `InputError` lists the bad ones.

    Args:
        checkpoint: An fMRI checkpoint. `part`, `heads` and `options` are as for `load_encoder`.
        scans: Tables of regions by time. `rows` is as for `read_scan`.
        tr: The scans' repetition time, in seconds.
        out: The folder, made if need be. A file in it is replaced only by an embedding of the same scan file.
        gradients: The gradient table, for a checkpoint with geometric positions.
        eigenmodes: The eigenmode table, likewise.
        windows: The number of windows to pad to. A longer scan is an error.
        regions: The number of regions, for a checkpoint with sine-cosine positions that does not store it.
        progress: Whether to show progress; by default, only on a terminal.
    """
    patch_size = patch_size_for(tr)
    if (gradients is None) != (eigenmodes is None):
        raise InputError("give both geometry tables, gradients and eigenmodes, or neither")
    geometry = None if gradients is None or eigenmodes is None else read_geometry(gradients, eigenmodes)
    model, variables = load_encoder(checkpoint, geometry, part, heads, **options)
    if geometry is not None and regions not in (None, geometry.regions):
        raise InputError(f"regions is {regions}, but the geometry has {geometry.regions}")
    expected = geometry or region_count(checkpoint, part, regions)
    paths = list(dict.fromkeys(map(Path, [scans] if isinstance(scans, str | os.PathLike) else scans)))
    stems = Counter(_stem(path).casefold() for path in paths)
    Path(out).mkdir(parents=True, exist_ok=True)

    written: dict[Path, Path] = {}
    problems: list[str] = []
    shown = sys.stderr.isatty() if progress is None else progress
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(*columns, console=Console(stderr=True), disable=not shown) as bar:
        for path in bar.track(paths, description="Embedding"):
            try:
                scan = read_scan(path, expected, rows=rows)
                embedding = embed_scan(model, variables, scan, tr=tr, windows=windows)
                output = _output_path(Path(out), path, stem_is_shared=stems[_stem(path).casefold()] > 1)
                facts = {"tr": tr, "patch_size": patch_size, "windows": windows, "samples": scan.shape[1]}
                facts_as_text = {name: str(value) for name, value in facts.items()}
                write_embedding(output, embedding, {**facts_as_text, "part": part, **_identity(path)})
                written[path] = output
            except (fx.FluxImportError, OSError) as error:
                cause = error.strerror if isinstance(error, OSError) and error.strerror else str(error)
                problems.append(f"{path}: {cause.removeprefix(f'{path}: ')}")
    if problems:
        summary = f"{len(problems)} of {len(paths)} scans failed, and {len(written)} are written to {out}:"
        raise InputError("\n  ".join([summary, *problems]))
    return written


def _stem(scan: Path) -> str:
    return Path(scan.stem).stem if scan.suffix.lower() == ".gz" else scan.stem


def _identity(scan: Path) -> dict[str, str]:
    """Tell scan files apart without recording their folders, which may name a subject."""
    digest = hashlib.sha256(os.fsencode(scan.resolve())).hexdigest()
    return {"scan": os.fsencode(scan.name).decode(errors="replace"), "scan_id": digest[:16]}


def _output_path(folder: Path, scan: Path, *, stem_is_shared: bool) -> Path:
    """The plainest name that is free, or that holds this scan's earlier embedding."""
    stem, scan_id = _stem(scan), _identity(scan)["scan_id"]
    names = [stem, f"{scan.absolute().parent.name}_{stem}", f"{stem}_{scan_id}"]
    paths = [folder / f"{name}.safetensors" for name in names]
    earlier = [path for path in paths if _embeds(path, scan_id)]
    free = [path for path in paths[stem_is_shared:] if not os.path.lexists(path)]
    if not earlier + free:
        raise InputError(f"{paths[-1]} is in the way, and is not this scan's embedding")
    return (earlier + free)[0]


def _embeds(path: Path, scan_id: str) -> bool:
    try:
        return read_metadata(path).get("scan_id") == scan_id
    except (fx.CheckpointError, OSError):
        return False
