"""Volumes that a pipeline censored, by dropping or by blanking them. The model needs evenly spaced ones."""

from itertools import dropwhile

import numpy as np
from numpy.typing import NDArray

from brainharmony.aliases import Source
from brainharmony.data import axes
from brainharmony.data.bids import ScanPath, read_sidecar
from brainharmony.data.content import ContentError, decode, naming, read_bytes
from brainharmony.data.records import parse_records
from brainharmony.data.tables.cells import is_word, parse_number
from brainharmony.data.tables.table import Table
from brainharmony.messages import listing

_ADVICE = "Give the uncensored series, or pass interpolate=True (--interpolate) to fill them in"
# XCP-D's columns of 0 for a kept volume and 1 for a censored one. Where there are both, the first is the final word.
_MASK_COLUMNS = ("denoising", "framewise_displacement")
_FLAGS = {"false": 0.0, "true": 1.0}
# giga_connectome records how many volumes it dropped, but not which.
_DROPPED_FIELD = "NumberOfVolumesDiscardedByMotionScrubbing"


def evenly_spaced(table: Table, place: ScanPath, *, interpolate: bool) -> NDArray[np.float32]:
    """The values of a table with a row for each region, with any censored volumes filled in or refused."""
    values = table.values
    for labels in table.column_labels:
        axes.refuse_gaps(labels)
    if table.blank_columns and not table.column_labels:
        raise ContentError(
            f"{table.blank_columns}; remove such rows, or write n/a in them if they are censored volumes"
        )

    if (outliers := place.outliers()) is None:
        _refuse_unplaced_gaps(place)
    elif (kept := _kept_volumes(outliers, values.shape[1])) is not None:
        if not interpolate:
            raise ContentError(f"{(~kept).sum()} censored volumes were dropped, as {outliers.name} shows. {_ADVICE}")
        values = np.full((len(values), len(kept)), np.nan, np.float32)
        values[:, kept] = table.values

    is_blank = (np.nan_to_num(values) == 0).all(axis=0)
    if is_blank.all():
        raise ContentError("it holds only zeros")
    if is_blank.any() and not interpolate:
        first = f"{table.hole}, and " if np.isnan(values).all(axis=0).any() else ""
        blank = listing(np.flatnonzero(is_blank) + 1)
        raise ContentError(f"{first}volume {blank} has no values, or only zeros, as after censoring. {_ADVICE}")
    return _interpolated(values, np.flatnonzero(~is_blank)) if is_blank.any() else values


def _interpolated(values: NDArray[np.float32], known: NDArray[np.intp]) -> NDArray[np.float32]:
    """Fill the gaps between known volumes with straight lines. The result has no volume outside of those."""
    times = np.arange(known[0], known[-1] + 1)
    return np.array([np.interp(times, known, region[known]) for region in values], np.float32)


def _kept_volumes(outliers: Source, samples: int) -> NDArray[np.bool_] | None:
    """Which of the run's volumes a series of this length holds, or None if none was dropped."""
    kept = ~_read_censored(outliers)
    if len(kept) == samples or kept.all():
        return None
    if kept.sum() != samples:
        raise ContentError(
            f"it has {samples} volumes, but {outliers} lists {len(kept)} and keeps {kept.sum()}; "
            "if that table is of another series, move it away"
        )
    return kept


def _read_censored(outliers: Source) -> NDArray[np.bool_]:
    with naming(outliers):
        text = decode(read_bytes(outliers))
        if records := parse_records(text, _MASK_COLUMNS):
            cells = records.column(next(name for name in _MASK_COLUMNS if name in records.header))
        else:
            # A single column, whatever its heading.
            lines = [line.strip(' \t,;"\x1a') for line in text.splitlines()]
            cells = list(dropwhile(lambda line: is_word(line) and line.lower() not in _FLAGS, filter(None, lines)))
        flags = [_FLAGS.get(cell.lower(), parse_number(cell.replace(",", "."), ".")) for cell in cells]
        odd = [cell for cell, flag in zip(cells, flags, strict=True) if flag not in (0, 1)]
        if odd or not cells:
            found = repr(odd[0][:40]) if odd else "no such column"
            raise ContentError(f"it must mark each volume with 0, or 1 if it was censored, but holds {found}")
    return np.array(flags, bool)


def _refuse_unplaced_gaps(place: ScanPath) -> None:
    if not place.subject:
        return
    for sidecar in place.sidecars():
        if sidecar.stem.endswith("timeseries") and (dropped := read_sidecar(sidecar).get(_DROPPED_FIELD)):
            raise ContentError(
                f"{sidecar.name} says that {dropped} censored volumes were dropped, but not which; "
                "denoise with a strategy that does not scrub"
            )
