"""Opening saved parameters, in either format."""

import contextlib
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from jax.sharding import Sharding

from fluximport.checkpoint import Checkpoint, files_of, open_checkpoint
from fluximport.dependencies import explaining_imports
from fluximport.errors import CheckpointError
from fluximport.formats.orbax_files import find_orbax_folder
from fluximport.nesting import nest
from fluximport.saving import structure
from fluximport.storage.messages import about
from fluximport.storage.output import Output
from fluximport.storage.sources import StorageOptions, source_name
from fluximport.tensors import LazyTensor, Storage


@dataclass(frozen=True)
class SavedParams:
    source: str
    structure: Any
    tensors: Mapping[str, LazyTensor]
    """The arrays by path."""
    fetch: Callable[[Mapping[str, Sharding | None]], dict[str, Any]]
    """The best way to get many of them, each as a lazy tensor, a NumPy array, or an array with that sharding."""
    files: Sequence[Storage] = ()
    """The open files, which a write must not replace."""
    is_lazy: bool = True
    """Whether `fetch` gives lazy tensors, and so takes no memory."""


@contextlib.contextmanager
def open_params(path: str | os.PathLike[str], storage_options: StorageOptions = None) -> Iterator[SavedParams]:
    if (folder := find_orbax_folder(path, storage_options)) is not None:
        with open_orbax(folder) as saved:
            yield saved
        return
    with _open_file(path, storage_options) as checkpoint:
        layout = structure.from_metadata(checkpoint.metadata, checkpoint.source, set(checkpoint))
        yield SavedParams(
            checkpoint.source,
            layout or _structure_from_names(checkpoint),
            checkpoint,
            lambda wanted: {name: checkpoint[name] for name in wanted},
            files_of(checkpoint),
        )


def _open_file(path: str | os.PathLike[str], storage_options: StorageOptions) -> Checkpoint:
    try:
        return open_checkpoint(path, raw=True, storage_options=storage_options)
    except CheckpointError as error:
        # For an Orbax folder on the Hub or behind a chained URL, the reader would advise this very call.
        if str(error).endswith("Read it with load_params."):
            cause = "an Orbax folder cannot be read from this address. Download it, and give the local path."
            raise CheckpointError(about(source_name(path), cause)) from None
        raise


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


@contextlib.contextmanager
def open_orbax(source: Output) -> Iterator[SavedParams]:
    # Orbax takes a second to import, which a safetensors user should not pay.
    with explaining_imports():
        from fluximport.saving.orbax_folder import open_orbax_folder

    with open_orbax_folder(source) as folder:
        layout = structure.from_metadata(folder.metadata, source.name, set(folder.abstract))
        layout = layout or structure.flatten(folder.tree)[0]
        yield SavedParams(source.name, layout, folder.tensors(), folder.restore, is_lazy=False)
