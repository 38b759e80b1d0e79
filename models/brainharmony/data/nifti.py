"""NIfTI and CIFTI files, through nibabel."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Literal

from brainharmony.data.content import ContentError

HEADER_BYTES = 540
_CIFTI_INTENTS = range(3000, 3100)


def image_kind(content: bytes) -> Literal["Nifti1Image", "Nifti2Image", "Cifti2Image"] | None:
    """The name of nibabel's class for a file that starts with these bytes. It works without nibabel."""
    if content[4:8] == b"n+2\0":
        intent = int.from_bytes(content[504:508], "little" if content[0] else "big")
        return "Cifti2Image" if intent in _CIFTI_INTENTS else "Nifti2Image"
    return "Nifti1Image" if content[344:348] == b"n+1\0" else None


@contextmanager
def open_image(content: bytes) -> Iterator[Any]:
    try:
        import nibabel
    except ImportError:
        raise ContentError("NIfTI and CIFTI files need nibabel: pip install 'fluximport[nifti]'") from None
    if (kind := image_kind(content)) is None:
        raise ContentError("it is no single-file NIfTI image")
    try:
        image = getattr(nibabel, kind).from_bytes(content)
        if math.prod(map(int, image.shape)) * image.get_data_dtype().itemsize > len(content):
            raise ContentError(f"it is cut short: it is too small for its shape, {image.shape}")
        yield image
    except ContentError:
        raise
    except Exception as error:  # nibabel's parsers share no exception class.
        raise ContentError(f"nibabel cannot read it: {error}") from None
