"""`save_params`."""

import os
from functools import partial
from typing import Any

import numpy as np

from fluximport.dependencies import explaining_imports
from fluximport.formats.larger_model import Sizes
from fluximport.formats.output_kinds import checkpoint_kind, guarding_weights, is_plain_arrays
from fluximport.formats.reading import FileContents
from fluximport.formats.safetensors import PARAMS_FORMAT
from fluximport.formats.safetensors_writer import write_safetensors
from fluximport.progress import byte_progress
from fluximport.saving import structure
from fluximport.saving.hosts import on_first_process
from fluximport.storage.output import OutputKind, StorageOptions, resolve_output

_OTHER_FORMATS = (".pt", ".pth", ".bin", ".pkl", ".npz", ".msgpack", ".safetensor")


def save_params(
    params: Any, path: str | os.PathLike[str], *, progress: bool | None = None, storage_options: StorageOptions = None
) -> None:
    """Save parameters, one leaf at a time.

    An earlier save at `path` is replaced only once the new one is whole, and not if it is a larger model. Nothing else
    is ever replaced. From several processes, make the same call in all of them.

    Args:
        params: A pytree of arrays, an NNX or Equinox module, or a dataclass, sharded or not. Functions and settings
            such as strings are not saved: they come back from the `like` of `load_params`.
        path: A name that ends in `.safetensors` gives one file, whose names are paths joined by `/`. Any other gives
            an Orbax folder. Either may be an fsspec URL.
        progress: Whether to show a progress bar. By default, large saves show one on a terminal.
        storage_options: The options of the URL's file system.

    Examples:
        >>> fx.save_params({"blocks": {0: {"scale": np.ones(3, np.float32)}}}, "params.safetensors")
        >>> fx.load_params("params.safetensors")
        {'blocks': {0: {'scale': Array([1., 1., 1.], dtype=float32)}}}
    """
    output = resolve_output(path, storage_options)
    if output.suffix in _OTHER_FORMATS:
        raise output.error(
            "parameters go to a .safetensors file or an Orbax folder. For PyTorch, use fx.export_torch_ckpt."
        )
    layout, leaves = structure.flatten(params)
    total = sum(leaf.nbytes if hasattr(leaf, "nbytes") else np.asarray(leaf).nbytes for leaf in leaves.values())
    sizes = {path: int(np.size(leaf)) for path, leaf in leaves.items()}
    with byte_progress("Writing", total, progress) as advance:
        if output.suffix == ".safetensors":
            record = structure.to_metadata(layout)
            write = partial(write_safetensors, output, kind=_kind(sizes), metadata=record, advance=advance)
            on_first_process(leaves, write)
        else:
            # Orbax takes a second to import, which a safetensors user should not pay.
            with explaining_imports():
                from fluximport.saving.orbax_folder import write_orbax

            write_orbax(output, layout, leaves, sizes, advance)


def _kind(new: Sizes) -> OutputKind:
    def holds_parameters(contents: FileContents) -> bool:
        if contents.metadata.get("format") == PARAMS_FORMAT:
            return True
        # Another program's file counts if its names are paths, or if this save has every one of them.
        return (
            is_plain_arrays(contents)
            and contents.metadata.get("format") != "pt"
            and (any("/" in str(name) for name in contents.tree) or all(name in new for name in contents.tree))
        )

    return guarding_weights(checkpoint_kind("a file of saved parameters", holds_parameters), new)
