"""Short digests, which tell whether two files, places or sets of weights are the same."""

import hashlib
import os
from pathlib import Path
from typing import Any

import jax
import numpy as np

_LENGTH = 16


def text_id(text: str | os.PathLike[str]) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:_LENGTH]


def file_id(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:_LENGTH]


def arrays_id(tree: Any) -> str:
    """A digest of the arrays' values, so that neither a checkpoint's name nor its layout matters."""
    digest = hashlib.sha256()
    for leaf in jax.tree.leaves(tree):
        digest.update(np.ascontiguousarray(leaf).data)
    return digest.hexdigest()[:_LENGTH]
