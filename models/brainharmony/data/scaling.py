"""Bringing a scan to the size of the values that the encoder was pretrained on."""

import io
import os
import zipfile
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from brainharmony.aliases import Source
from brainharmony.data.content import ContentError, naming, read_bytes
from brainharmony.errors import InputError

PER_SCAN = ("none", "robust", "zscore")
# The encoder was pretrained on values near 1, and a scanner's are in the hundreds or thousands.
_LARGEST_TYPICAL_VALUE = 10
# Denoising may remove the mean and leave the scanner's units. No scaling leaves a deviation over time this large.
_LARGEST_TYPICAL_DEVIATION = 4
_FEWEST_SCANS = 3


@dataclass(frozen=True, eq=False)
class CohortScaling:
    """The authors' scaling: the median and the interquartile range, across scans, of each region's mean over time.

    A region that too few scans cover has a range of 0.
    """

    medians: NDArray[np.float64]
    iqrs: NDArray[np.float64]

    @classmethod
    def fit(cls, means: Sequence[NDArray[np.float64]], deviations: Sequence[NDArray[np.float64]]) -> Self:
        """Fit to each scan's regional means and standard deviations over time, which are NaN for a missing region."""
        if len(means) < _FEWEST_SCANS:
            raise InputError(
                f"the cohort's scaling needs at least {_FEWEST_SCANS} scans, and there are {len(means)}; "
                "pass a saved scaling.npz, or zscore, as scale= (--scale)"
            )
        table = np.array(means)
        is_covered = np.isfinite(table).sum(axis=0) >= _FEWEST_SCANS
        low, medians, high = np.nanpercentile(np.where(is_covered, table, 0), [25, 50, 75], axis=0)
        if np.nanmedian(np.abs(table)) < 0.05 * np.nanmedian(deviations) or not np.median(high - low):
            raise InputError(
                "the series are centred already, so their means have no spread for the cohort's scaling to divide "
                "by; pass scale='zscore' (--scale zscore)"
            )
        return cls(medians, high - low)

    @classmethod
    def parse(cls, content: bytes, origin: Source) -> Self:
        """Read an `.npz` of `medians` and `iqrs`, as the authors keep them."""
        with naming(origin):
            try:
                with np.lib.npyio.NpzFile(io.BytesIO(content), allow_pickle=False) as arrays:
                    medians, iqrs = (np.ravel(arrays[name]).astype(np.float64) for name in ("medians", "iqrs"))
            except (KeyError, ValueError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
                raise ContentError(f"it is no .npz with the arrays medians and iqrs: {error}") from None
            if len(medians) != len(iqrs) or not np.isfinite([medians, iqrs]).all() or (iqrs < 0).any():
                raise ContentError("it needs a finite median and a range that is not negative for each region")
        return cls(medians, iqrs)

    def to_bytes(self) -> bytes:
        np.savez(content := io.BytesIO(), medians=self.medians, iqrs=self.iqrs)
        return content.getvalue()

    def apply(self, scan: NDArray[np.float64]) -> NDArray[np.float64]:
        """A region with no range becomes NaN, as a missing one is."""
        if len(scan) != len(self.medians):
            raise InputError(f"the scaling is for {len(self.medians)} regions, but the scan has {len(scan)}")
        scaled = (scan - self.medians[:, None]) / np.where(self.iqrs > 0, self.iqrs, np.nan)[:, None]
        if (offset := _typical_size(scaled.mean(axis=1))) > _LARGEST_TYPICAL_VALUE:
            raise InputError(
                f"its means lie {offset:.0f} interquartile ranges from the scaling's medians, so it is in other "
                "units than that cohort; leave it out, or pass another scale= (--scale)"
            )
        return scaled


Scale = Source | CohortScaling | None


def resolve_scale(scale: Scale) -> str | CohortScaling | None:
    """Read the scaling where `scale` names a file."""
    if scale is None or isinstance(scale, CohortScaling) or (isinstance(scale, str) and scale in PER_SCAN):
        return scale
    if not isinstance(scale, os.PathLike) and not str(scale).endswith(".npz"):
        raise InputError(
            f"scale is {scale!r}, but must be 'zscore', 'robust', 'none', an .npz file or, for `embed`, 'cohort'"
        )
    with naming(scale):
        return CohortScaling.parse(read_bytes(scale), scale)


def scale_scan(scan: ArrayLike, scale: Scale = None) -> NDArray[np.float32]:
    """Scale each region of `[regions, samples]`.

    Args:
        scan: The series.
        scale: The path of an `.npz` with a cohort's `medians` and `iqrs`, which is the authors' scaling; `"zscore"`
            or `"robust"`, for the region's own mean and deviation, or median and interquartile range; or `"none"`.
            The default does not scale either, but refuses values that look like raw BOLD.

    Returns:
        The scaled series in float32.

    Examples:
        >>> bh.scale_scan([[990, 1010]], "zscore").tolist()
        [[-1.0, 1.0]]
    """
    values, how = np.asarray(scan, np.float64), resolve_scale(scale)
    if values.ndim != 2 or values.size == 0:
        raise InputError(f"the scan has shape {values.shape}, but must be (regions, samples)")
    if how is None:
        _refuse_scanner_units(values)
    if isinstance(how, CohortScaling):
        values = how.apply(values)
    elif how in ("robust", "zscore"):
        centre, spread = values.mean(axis=1, keepdims=True), values.std(axis=1, keepdims=True)
        if how == "robust":
            low, centre, high = np.percentile(values, [25, 50, 75], axis=1, keepdims=True)
            spread = np.where(high > low, high - low, spread)
        values = (values - centre) / np.where(spread > 0, spread, 1)
    return values.astype(np.float32)


def _refuse_scanner_units(values: NDArray[np.float64]) -> None:
    if (size := _typical_size(values)) > _LARGEST_TYPICAL_VALUE:
        found = f"are near {size:.0f}"
    elif (deviation := _typical_size(values.std(axis=1))) > _LARGEST_TYPICAL_DEVIATION:
        found = f"vary by {deviation:.0f} over time"
    else:
        return
    raise InputError(
        f"its values {found}, like raw BOLD, but the encoder was pretrained on values near 1. Pass "
        "scale= (--scale): cohort or an .npz for the authors' scaling, zscore for each scan's own, or none"
    )


def _typical_size(values: NDArray[np.float64]) -> float:
    known = values[~np.isnan(values)]
    return float(np.median(np.abs(known))) if known.size else 0.0
