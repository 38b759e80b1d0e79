"""Reading a T1 volume, and preparing it as the authors do."""

from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from brainharmony.aliases import Source
from brainharmony.data.content import ContentError, naming, read_bytes, read_start
from brainharmony.data.nifti import HEADER_BYTES, image_kind, open_image

RELEASED_SHAPE = (160, 192, 160)
_PADDING = ((6, 9), (2, 4), (0, 22))
# The authors state no input shape. This one is inferred: their padding turns it into the 1 mm MNI152 grid.
_UNPADDED, _MNI152 = (167, 212, 160), (182, 218, 182)
_RESAMPLE = (
    "register it to the 1 mm MNI152 grid of FSL, 182 x 218 x 182, as fMRIPrep does with "
    "--output-spaces MNI152NLin6Asym:res-1"
)
Orientation = Literal["LAS", "RAS"]


class Volume(NamedTuple):
    voxels: NDArray[np.float32]
    orientation: str
    """The direction of each axis, such as `LAS`."""


def is_volume(path: Source) -> bool:
    with naming(path):
        return image_kind(read_start(path, HEADER_BYTES)) in ("Nifti1Image", "Nifti2Image")


def default_orientation(*, released: bool) -> Orientation:
    """The authors state none. FSL stores the grid that the released size implies as LAS; RAS is NIfTI's own."""
    return "LAS" if released else "RAS"


def read_volume(path: Source, *, released: bool, orientation: Orientation | None = None) -> Volume:
    """Turn and standardise a volume. For an encoder of the `released` size, pad it before that and crop it after."""
    wanted = orientation or default_orientation(released=released)
    with naming(path):
        with open_image(read_bytes(path)) as image:
            from nibabel import orientations

            if len(image.shape) < 3 or any(length != 1 for length in image.shape[3:]):
                raise ContentError(f"it has shape {image.shape}, so it is no T1 volume; parcellate a BOLD series first")
            if image.get_data_dtype().kind not in "iuf":
                raise ContentError(f"it holds {image.get_data_dtype()}, not real numbers")
            voxels = image.get_fdata().reshape(image.shape[:3])
            if image.header["sform_code"] or image.header["qform_code"]:
                stored = orientations.io_orientation(image.affine)
                turn = orientations.ornt_transform(stored, orientations.axcodes2ornt(wanted))
                voxels = orientations.apply_orientation(voxels, turn)
            elif orientation is None:
                raise ContentError(
                    "its header does not say which way its axes run; to take it as stored, pass orientation= "
                    "(--orientation LAS or RAS)"
                )
            spacing = np.linalg.norm(image.affine[:3, :3], axis=0)
        if len(bad := np.argwhere(~np.isfinite(voxels))):
            raise ContentError(
                f"{len(bad)} of its voxels are NaN or infinite, the first at {tuple(bad[0].tolist())}; "
                "set those outside the brain to 0"
            )
        if voxels.min() == voxels.max():
            raise ContentError(f"every voxel is {voxels.min():g}")
        if not released:
            return Volume(_standardised(voxels), wanted)
        _require_the_grid(voxels.shape, spacing)
    padded = _standardised(np.pad(voxels, _PADDING) if voxels.shape == _UNPADDED else voxels)
    margins = [(whole - kept) // 2 for whole, kept in zip(_MNI152, RELEASED_SHAPE, strict=True)]
    return Volume(padded[tuple(slice(margin, -margin) for margin in margins)], wanted)


def _standardised(voxels: NDArray[np.float64]) -> NDArray[np.float32]:
    return np.asarray((voxels - voxels.mean()) / (voxels.std() + 1e-9), np.float32)


def _require_the_grid(shape: tuple[int, ...], spacing: NDArray[np.float64]) -> None:
    if shape not in (_UNPADDED, _MNI152):
        swapped = sorted(shape) in (sorted(_UNPADDED), sorted(_MNI152))
        cause = ", so its axes are swapped" if swapped else ""
        raise ContentError(f"it has shape {shape}{cause}; {_RESAMPLE}, or give that grid's crop to {_UNPADDED}")
    if not np.allclose(spacing, 1, atol=0.02):
        raise ContentError(f"its voxels measure {spacing.round(2).tolist()} mm; {_RESAMPLE}")
