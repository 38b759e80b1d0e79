"""Reading an fMRI scan, and cutting it into the model's windows."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from brainharmony.aliases import Source
from brainharmony.data.bids import ScanPath
from brainharmony.data.censoring import evenly_spaced
from brainharmony.data.content import naming
from brainharmony.data.geometry import Geometry
from brainharmony.data.regions import Rows, by_region
from brainharmony.data.scaling import Scale, scale_scan
from brainharmony.data.tables.reading import read_table
from brainharmony.data.tables.table import Names, Table
from brainharmony.errors import InputError
from brainharmony.messages import listing, note

WINDOWS = 18
# The authors' window: 48 samples at a repetition time of 0.735 s.
_WINDOW_SECONDS = 48 * 0.735
_SHORTEST_TR = 0.01
# Beyond this, a layer norm's variance overflows float32, and every token comes out the same.
_LARGEST_SAMPLE = 1e15


class PaddedScan(NamedTuple):
    """An encoder's inputs for one scan, without a batch axis."""

    signal: NDArray[np.float32]
    valid: NDArray[np.bool_]
    patch_size: int


def read_scan(
    path: Source,
    regions: int | Geometry,
    *,
    rows: Rows | None = None,
    atlas: Source | None = None,
    interpolate: bool = False,
) -> NDArray[np.float32]:
    """Read a scan as `[regions, samples]`, from delimited text, `.npy`, CIFTI, safetensors or a latent file.

    Args:
        path: The table. Titles, headers, names and row numbers are left out and logged, and it may be transposed.
        regions: The number of regions, or the geometry. Named regions are picked and put in the geometry's order.
        rows: What the table's rows are. Only a square table needs it.
        atlas: The atlas's `dseg.tsv`, to pick and order the regions by. By default, the one in the scan's dataset.
        interpolate: Fill in censored volumes, which are otherwise an error.

    Returns:
        The scan in float32.

    Examples:
        >>> import pathlib
        >>> _ = pathlib.Path("scan.csv").write_text("left;right\\n0,5;1,5\\n0,25;-2\\n4;3\\n")
        >>> bh.read_scan("scan.csv", 2).tolist()
        [[0.5, 0.25, 4.0], [1.5, -2.0, 3.0]]
    """
    table = read_scan_table(path, regions, rows, atlas, interpolate=interpolate)
    if (is_missing := np.isnan(table.values[:, 0])).any():
        missing = describe_missing(is_missing, table.row_names)
        raise InputError(f"{path}: {missing}; `brainharmony embed --mask-missing` leaves such regions out")
    if table.left_out:
        note(f"{path}: left out {table.left_out}")
    return table.values


def read_scan_table(
    path: Source, regions: int | Geometry, rows: Rows | None, atlas: Source | None = None, *, interpolate: bool = False
) -> Table:
    """A scan with a row for each region. A region that has no values is NaN."""
    if rows not in (None, "regions", "time"):
        raise InputError(f"rows is {rows!r}, but must be 'regions' or 'time'")
    table, place = read_table(path), ScanPath.of(path)
    with naming(path):
        table = by_region(table, regions, rows, place, atlas or place.atlas_table())
        return replace(table, values=evenly_spaced(table, place, interpolate=interpolate), column_labels=())


def scaled_with_gaps(scan: ArrayLike, scale: Scale, names: Names, *, mask_missing: bool) -> NDArray[np.float32]:
    """Scale `[regions, samples]`. A missing region becomes NaN, or is an error."""
    values = _as_scan(scan)
    is_missing = _missing_regions(values)
    if is_missing.all():
        raise InputError("no region of the scan has values")
    _require_signal(values[~is_missing])
    scaled = scale_scan(np.where(is_missing[:, None], np.nan, values), scale)
    if not mask_missing and (is_absent := np.isnan(scaled[:, 0])).any():
        place = "" if is_missing.any() else "in the cohort's scaling, "
        raise InputError(
            f"{place}{describe_missing(is_absent, names)}; pass mask_missing=True (--mask-missing) to leave them out"
        )
    return scaled


def _as_scan(scan: ArrayLike) -> NDArray[np.float32]:
    array = np.asarray(scan, np.float32)
    if array.ndim != 2 or array.size == 0:
        raise InputError(f"the scan has shape {array.shape}, but must be (regions, samples)")
    return array


def _require_signal(scan: NDArray[np.float32]) -> None:
    if not (peak := np.abs(scan).max()) < _LARGEST_SAMPLE:
        raise InputError(f"the scan holds {peak:g}, which is no signal; is it a marker for missing data?")


def _missing_regions(scan: NDArray[np.float32]) -> NDArray[np.bool_]:
    """Which regions have no signal. Where a scan misses one, tools write NaN, zeros or another constant."""
    is_flat = (scan == scan[:, :1]).all(axis=1)
    is_blank = np.isnan(scan).all(axis=1) | (scan == 0).all(axis=1)
    # If no region varies, as in a single volume, a constant says nothing.
    return np.asarray(is_blank if (is_flat | is_blank).all() else is_flat | is_blank)


def describe_missing(is_missing: NDArray[np.bool_], names: Names) -> str:
    missing = [repr(names[at]) if names else f"number {at + 1}" for at in np.flatnonzero(is_missing)]
    return f"these regions have no values: {listing(missing, 20)}"


def patch_size_for(tr: float) -> int:
    if not _SHORTEST_TR <= tr <= _WINDOW_SECONDS:
        raise InputError(f"tr is {tr:g}, but must be in seconds, from {_SHORTEST_TR} to {_WINDOW_SECONDS:g}")
    return round(_WINDOW_SECONDS / tr)


def pad_scan(scan: ArrayLike, *, tr: float, windows: int = WINDOWS) -> PaddedScan:
    """Pad a scan with zeros to a fixed number of windows of 35.28 s, as the authors do.

    Args:
        scan: The series, `[regions, samples]`.
        tr: The repetition time in seconds.
        windows: The number of windows to pad to. A longer scan is an error.

    Returns:
        An encoder's `signal`, `valid` and `patch_size`, without a batch axis. A window is valid if it holds any real
            sample.

    Examples:
        >>> signal, valid, patch_size = bh.pad_scan(np.ones((2, 40)), tr=2.0)
        >>> signal.shape, int(valid.sum()), patch_size
        ((2, 324), 6, 18)
    """
    patch_size, array = patch_size_for(tr), _as_scan(scan)
    _require_signal(array)
    regions, samples = array.shape
    if samples > windows * patch_size:
        raise InputError(
            f"the scan is too long: it has {samples} samples, and {windows} windows hold {windows * patch_size} "
            f"at a TR of {tr:g} s; keep its start with crop=True (--crop), "
            f"or for features only, pass windows={-(-samples // patch_size)} (--windows)"
        )
    signal = np.pad(array, [(0, 0), (0, windows * patch_size - samples)])
    return PaddedScan(signal, np.tile(np.arange(windows) * patch_size < samples, regions), patch_size)
