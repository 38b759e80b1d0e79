"""Reading an fMRI scan, and cutting it into the model's windows."""

from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from brainharmony.aliases import Source
from brainharmony.data.geometry import Geometry
from brainharmony.data.tables.reading import read_table
from brainharmony.errors import InputError

Rows = Literal["regions", "time"]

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
    """Read a scan as `[regions, samples]`, from delimited text, `.npy`, safetensors or a latent file.

    Args:
        path: The table. Titles, headers, names and row numbers are left out, and it may be transposed.
        regions: The number of regions, or the geometry, whose order of region names is then checked too.
        rows: What the table's rows are. Only a square table needs it.

    >>> import pathlib, brainharmony as bh
    >>> _ = pathlib.Path("scan.csv").write_text("left;right\\n0,5;1,5\\n0,25;-2\\n4;3\\n")
    >>> bh.read_scan("scan.csv", 2).tolist()
    [[0.5, 0.25, 4.0], [1.5, -2.0, 3.0]]
    """
    if rows not in (None, "regions", "time"):
        raise InputError(f"rows is {rows!r}, but must be 'regions' or 'time'")
    count = regions.regions if isinstance(regions, Geometry) else regions
    table = read_table(path)
    fits = [axis for axis, length in zip(("regions", "time"), table.values.shape, strict=True) if length == count]
    if rows is not None:
        fits = [axis for axis in fits if axis == rows]
    if not fits:
        told = f", with {rows} as its rows" if rows else ""
        raise InputError(f"{path}: the model needs {count} regions, but the table has {table.size}{told}")
    if len(fits) == 2:
        raise InputError(
            f"{path}: the table is square, {table.size}, so the regions could run either way; "
            "pass rows='regions' or rows='time' (--rows on the command line)"
        )
    table = table if fits == ["regions"] else table.transposed()
    if isinstance(regions, Geometry) and table.has_rows_in_another_order(regions.region_names):
        raise InputError(f"{path}: it names the geometry's regions in another order; put them in that order")
    return table.values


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
