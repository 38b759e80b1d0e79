"""Opening saved parameters, in either format."""

import contextlib
import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from jax.sharding import Sharding

from fluximport.checkpoint import open_checkpoint
from fluximport.errors import CheckpointError
from fluximport.saving import structure
from fluximport.storage.local import is_orbax_folder
from fluximport.targets.trees import nest
from fluximport.tensors import LazyTensor, computed


@dataclass(frozen=True)
class SavedParams:
    source: str
    structure: Any
    tensors: Mapping[str, LazyTensor]
    """The arrays by path."""
    fetch: Callable[[Mapping[str, Sharding | None]], dict[str, Any]]
    """The best way to get many of them, each as a lazy tensor, a NumPy array, or an array with that sharding."""


@contextlib.contextmanager
def open_params(path: str | os.PathLike[str]) -> Iterator[SavedParams]:
    if is_orbax_folder(Path(path)):
        yield _open_orbax(Path(path))
        return
    with open_checkpoint(path, raw=True) as checkpoint:
        layout = structure.from_metadata(checkpoint.metadata, checkpoint.source, set(checkpoint))
        yield SavedParams(
            checkpoint.source,
            layout or _structure_from_names(checkpoint),
            checkpoint,
            lambda wanted: {name: checkpoint[name] for name in wanted},
        )


def _structure_from_names(checkpoint: Any) -> Any:
    names = set(checkpoint)
    if any("." in name for name in names) and not any("/" in name for name in names):
        raise CheckpointError(
            f"{checkpoint.source}: its names are dotted, as PyTorch's are, so its weights are in PyTorch's layout. "
            "Read it with fx.import_torch_ckpt."
        )
    for name in names:
        if any(name[:at] in names for at, char in enumerate(name) if char == "/"):
            raise CheckpointError(f"{checkpoint.source}: {name!r} lies below another array, so the names are no tree")
    return structure.flatten(nest((name.split("/"), checkpoint[name]) for name in checkpoint))[0]


def _open_orbax(path: Path) -> SavedParams:
    from fluximport.saving.orbax_folder import OrbaxFolder

    folder = OrbaxFolder(path)
    layout = structure.from_metadata(folder.metadata, str(path), set(folder.abstract))

    def read(name: str) -> Any:
        return folder.restore({name: None})[name]

    tensors = {name: computed(partial(read, name), [], a.shape, a.dtype) for name, a in folder.abstract.items()}
    return SavedParams(str(path), layout or structure.flatten(folder.tree)[0], tensors, folder.restore)
