"""Reading a T1 volume, and preparing it as the authors do."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from brainharmony.aliases import Source
from brainharmony.data.content import ContentError, naming, read_bytes, read_start
from brainharmony.data.nifti import HEADER_BYTES, image_kind, open_image

RELEASED_SHAPE = (160, 192, 160)
_PADDING = ((6, 9), (2, 4), (0, 22))
# The authors state no input shape. This one is inferred: their padding turns it into the 1 mm MNI152 grid.
_UNPADDED, _MNI152 = (167, 212, 160), (182, 218, 182)
_RESAMPLE = "register it to the 1 mm MNI152 grid of FSL, 182 x 218 x 182"


class Volume(NamedTuple):
    voxels: NDArray[np.float32]
    orientation: str
    """The direction of each axis, such as `LAS`."""


def is_volume(path: Source) -> bool:
    with naming(path):
        return image_kind(read_start(path, HEADER_BYTES)) in ("Nifti1Image", "Nifti2Image")


def read_volume(path: Source, *, released: bool) -> Volume:
    """Standardise a volume. For an encoder of the `released` size, pad it before that and crop it after."""
    with naming(path):
        with open_image(read_bytes(path)) as image:
            from nibabel.orientations import aff2axcodes

            if len(image.shape) < 3 or any(length != 1 for length in image.shape[3:]):
                raise ContentError(f"it has shape {image.shape}, so it is no T1 volume; parcellate a BOLD series first")
            if image.get_data_dtype().kind not in "iuf":
                raise ContentError(f"it holds {image.get_data_dtype()}, not real numbers")
            voxels = image.get_fdata().reshape(image.shape[:3])
            orientation = "".join(code or "?" for code in aff2axcodes(image.affine))  # type: ignore[no-untyped-call]
            spacing = np.linalg.norm(image.affine[:3, :3], axis=0)
        if len(bad := np.argwhere(~np.isfinite(voxels))):
            raise ContentError(
                f"{len(bad)} of its voxels are NaN or infinite, the first at {tuple(bad[0].tolist())}; "
                "set those outside the brain to 0"
            )
        if voxels.min() == voxels.max():
            raise ContentError(f"every voxel is {voxels.min():g}")
        # The authors use the array as stored, in a left-right direction that they do not state.
        if orientation not in ("LAS", "RAS"):
            raise ContentError(
                f"its axes are swapped or flipped: they run {orientation}, and must run LAS or RAS; "
                "reorient it, as fslreorient2std does"
            )
        if not released:
            return Volume(_standardised(voxels), orientation)
        _require_the_grid(voxels.shape, spacing)
    padded = _standardised(np.pad(voxels, _PADDING) if voxels.shape == _UNPADDED else voxels)
    margins = [(whole - kept) // 2 for whole, kept in zip(_MNI152, RELEASED_SHAPE, strict=True)]
    return Volume(padded[tuple(slice(margin, -margin) for margin in margins)], orientation)


def _standardised(voxels: NDArray[np.float64]) -> NDArray[np.float32]:
    return np.asarray((voxels - voxels.mean()) / (voxels.std() + 1e-9), np.float32)


def _require_the_grid(shape: tuple[int, ...], spacing: NDArray[np.float64]) -> None:
    if shape not in (_UNPADDED, _MNI152):
        swapped = sorted(shape) in (sorted(_UNPADDED), sorted(_MNI152))
        cause = ", so its axes are swapped" if swapped else ""
        raise ContentError(f"it has shape {shape}{cause}; {_RESAMPLE}, or give that grid's crop to {_UNPADDED}")
    if not np.allclose(spacing, 1, atol=0.02):
        raise ContentError(f"its voxels measure {spacing.round(2).tolist()} mm; {_RESAMPLE}")
