"""A scan's repetition time, from its sidecar, its CIFTI header or the user. All that state one must agree."""

import math

from brainharmony.data.bids import ScanPath, read_sidecar_tr
from brainharmony.data.scans import patch_size_for
from brainharmony.errors import InputError


def stated_tr(scan: ScanPath, given: float | None) -> float | None:
    """The time that the nearest sidecar states, or else the one given."""
    for sidecar in scan.sidecars():
        try:
            if (stored := read_sidecar_tr(sidecar)) is None:
                continue
            # Some converters write milliseconds. Only the given time can confirm that.
            if given is not None and math.isclose(stored, 1000 * given, rel_tol=1e-3):
                return given
            patch_size = _patch_size(stored, f"{sidecar}: RepetitionTime")
        except (InputError, OSError) as error:
            raise InputError(f"its sidecar gives no TR: {error}; correct it, or remove it and pass --tr") from None
        # Times that give the same windows give the same embedding.
        if given is not None and patch_size != patch_size_for(given):
            raise InputError(
                f"tr is {given:g}, but {sidecar} says that RepetitionTime is {stored:g}; leave out tr= (--tr), "
                "or correct the sidecar"
            )
        return stored
    return given


def header_tr(in_header: float | None, stated: float | None) -> float:
    """A scan's repetition time, from its CIFTI header or as stated. The two must agree if both are given."""
    if in_header is None:
        if stated is None:
            raise InputError("no JSON sidecar gives its RepetitionTime; pass tr= (--tr)")
        return stated
    if _patch_size(in_header, "the TR in its CIFTI header") != patch_size_for(stated or in_header):
        raise InputError(
            f"its CIFTI header says that the TR is {in_header:g}, but its sidecar or tr= (--tr) says {stated:g}; "
            "correct the one that is wrong"
        )
    return in_header


def _patch_size(tr: float, origin: str) -> int:
    try:
        return patch_size_for(tr)
    except InputError as error:
        raise InputError(f"{origin}{str(error).removeprefix('tr')}") from None
