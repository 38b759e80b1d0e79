"""Reading an fMRI scan, and cutting it into the model's windows."""

from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from brainharmony.aliases import Source
from brainharmony.data import axes
from brainharmony.data.content import ContentError, naming
from brainharmony.data.geometry import Geometry
from brainharmony.data.tables.reading import read_table
from brainharmony.data.tables.table import Table
from brainharmony.errors import InputError
from brainharmony.messages import listing, note

Rows = Literal["regions", "time"]
Scale = Literal["robust", "zscore"]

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


def read_scan(path: Source, regions: int | Geometry, *, rows: Rows | None = None) -> NDArray[np.float32]:
    """Read a scan as `[regions, samples]`, from delimited text, `.npy`, CIFTI, safetensors or a latent file.

    Args:
        path: The table. Titles, headers, names and row numbers are left out and logged, and it may be transposed.
        regions: The number of regions, or the geometry, whose order of region names is then checked too.
        rows: What the table's rows are. Only a square table needs it.

    >>> import pathlib, brainharmony as bh
    >>> _ = pathlib.Path("scan.csv").write_text("left;right\\n0,5;1,5\\n0,25;-2\\n4;3\\n")
    >>> bh.read_scan("scan.csv", 2).tolist()
    [[0.5, 0.25, 4.0], [1.5, -2.0, 3.0]]
    """
    table = read_scan_table(path, regions, rows)
    if missing := missing_regions(table):
        raise InputError(f"{path}: {missing}; `brainharmony embed --mask-missing` leaves such regions out")
    if table.left_out:
        note(f"{path}: left out {table.left_out}")
    return table.values


def read_scan_table(path: Source, regions: int | Geometry, rows: Rows | None) -> Table:
    """A scan with a row for each region. A region that has no values is NaN."""
    if rows not in (None, "regions", "time"):
        raise InputError(f"rows is {rows!r}, but must be 'regions' or 'time'")
    geometry = regions if isinstance(regions, Geometry) else None
    table = read_table(path)
    with naming(path):
        table = _by_region(table, regions.regions if isinstance(regions, Geometry) else regions, rows)
        if (censored := np.flatnonzero(np.isnan(table.values).all(axis=0))).size:
            raise ContentError(f"{table.hole}, and volume {listing(censored + 1)} has no values. {axes.UNCENSORED}")
        for labels in table.column_labels:
            axes.refuse_gaps(labels)
        if table.is_text:
            axes.refuse_time_as_region(table)
        if geometry and table.has_rows_in_another_order(geometry.region_names):
            raise ContentError("it names the geometry's regions in another order; put them in that order")
        if not geometry or geometry.region_names not in table.row_labels:
            axes.refuse_text_order(table.row_names)
            if geometry:
                axes.refuse_other_schaefer_order(table.row_names)
    return table


def missing_regions(table: Table) -> str:
    """A sentence that names the regions with no values, if there are any."""
    missing = np.flatnonzero(np.isnan(table.values[:, 0]))
    names = [repr(table.row_names[at]) if table.row_names else f"number {at + 1}" for at in missing]
    return f"these regions have no values: {listing(names, 20)}" if names else ""


def blank_parts(table: Table) -> str:
    """A clause that counts the regions and volumes of only zeros, which some tools write for missing ones."""
    is_zero = np.nan_to_num(table.values) == 0
    regions, volumes = (table.values == 0).all(axis=1).sum(), is_zero.all(axis=0).sum()
    return f"{regions} regions and {volumes} volumes are all zero" if regions or volumes else ""


def _by_region(table: Table, count: int, rows: Rows | None) -> Table:
    rows = rows if table.tr is None else "regions"
    ways = [way for axis, way in (("regions", table), ("time", table.transposed())) if rows in (None, axis)]
    fits = [way for way in ways if len(way.values) == count]
    if not fits:
        for way in ways:
            if len(way.values) == count + 1:
                axes.refuse_time_as_region(way)
        told = f", with {rows} as its rows" if rows else ""
        told += f"; {table.hole}" if table.hole else ""
        raise ContentError(f"the model needs {count} regions, but the table has {table.size}{told}")
    if len(fits) == 2:
        raise ContentError(
            f"the table is square, {table.size}, so the regions could run either way; "
            "pass rows='regions' or rows='time' (--rows on the command line)"
        )
    return fits[0]


def scaled(scan: NDArray[np.float32], scale: Scale | None) -> NDArray[np.float32]:
    """Centre and scale each region over time. A constant region becomes zero."""
    if scale is None:
        return scan
    wide = scan.astype(np.float64)
    if scale == "robust":
        low, centre, high = np.percentile(wide, [25, 50, 75], axis=1, keepdims=True)
        spread = np.where(high > low, high - low, wide.std(axis=1, keepdims=True))
    else:
        centre, spread = wide.mean(axis=1, keepdims=True), wide.std(axis=1, keepdims=True)
    return np.asarray((wide - centre) / np.where(spread > 0, spread, 1), np.float32)


def looks_raw(scan: NDArray[np.float32]) -> bool:
    """The encoder was pretrained on values near 1, and a scanner's are in the hundreds or thousands."""
    return bool(np.nanmedian(np.abs(scan)) > 10)


def patch_size_for(tr: float) -> int:
    if not _SHORTEST_TR <= tr <= _WINDOW_SECONDS:
        raise InputError(f"tr is {tr:g}, but must be in seconds, from {_SHORTEST_TR} to {_WINDOW_SECONDS:g}")
    return round(_WINDOW_SECONDS / tr)


def pad_scan(scan: ArrayLike, *, tr: float, windows: int = WINDOWS) -> PaddedScan:
    """Pad `[regions, samples]` with zeros to `windows` windows of 35.28 s, as the authors do.

    A window is valid if it holds any real sample. `tr` is the repetition time in seconds.

    >>> import brainharmony as bh
    >>> signal, valid, patch_size = bh.pad_scan(np.ones((2, 40)), tr=2.0)
    >>> signal.shape, int(valid.sum()), patch_size
    ((2, 324), 6, 18)
    """
    patch_size = patch_size_for(tr)
    array = np.asarray(scan, np.float32)
    if array.ndim != 2 or array.size == 0:
        raise InputError(f"the scan has shape {array.shape}, but must be (regions, samples)")
    if not (peak := np.abs(array).max()) < _LARGEST_SAMPLE:
        raise InputError(f"the scan holds {peak:g}, which is no signal; is it a marker for missing data?")
    regions, samples = array.shape
    if samples > windows * patch_size:
        raise InputError(
            f"the scan is too long: it has {samples} samples, and {windows} windows hold {windows * patch_size} "
            f"at a TR of {tr:g} s; shorten it, or pass windows={-(-samples // patch_size)} (--windows)"
        )
    signal = np.pad(array, [(0, 0), (0, windows * patch_size - samples)])
    return PaddedScan(signal, np.tile(np.arange(windows) * patch_size < samples, regions), patch_size)
