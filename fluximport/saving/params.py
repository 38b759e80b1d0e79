"""`save_params`."""

import os
from pathlib import Path
from typing import Any

import numpy as np

from fluximport.errors import CheckpointError
from fluximport.formats.safetensors_writer import write_safetensors
from fluximport.progress import byte_progress
from fluximport.saving import structure
from fluximport.storage.output import require_local
from fluximport.targets.arrays import as_lazy

_OTHER_FORMATS = (".pt", ".pth", ".bin", ".pkl", ".npz", ".msgpack", ".safetensor")


def check_output_path(path: object) -> None:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"the parameters come first and the path second, and this path is a {type(path).__name__}")
    require_local(path)


def save_params(params: Any, path: str | os.PathLike[str], *, progress: bool | None = None) -> None:
    """Save a pytree of arrays or an NNX module, one leaf at a time.

    A `path` that ends in `.safetensors` gives one file whose names are paths joined by `/`. Any other gives an
    Orbax folder. An earlier save at `path` is replaced only once the new one is whole. From several processes,
    call this in all of them with the same folder.

    >>> fx.save_params({"blocks": {0: {"scale": np.ones(3, np.float32)}}}, "params.safetensors")
    >>> fx.load_params("params.safetensors")
    {'blocks': {0: {'scale': Array([1., 1., 1.], dtype=float32)}}}
    """
    check_output_path(path)
    if Path(path).suffix in _OTHER_FORMATS:
        raise CheckpointError(
            f"{path}: parameters go to a .safetensors file or an Orbax folder. For PyTorch, use fx.export_torch_ckpt."
        )
    layout, leaves = structure.flatten(params)
    total = sum(leaf.nbytes if hasattr(leaf, "nbytes") else np.asarray(leaf).nbytes for leaf in leaves.values())
    with byte_progress("Writing", total, progress) as advance:
        if Path(path).suffix == ".safetensors":
            tensors = {name: as_lazy(leaf, name) for name, leaf in leaves.items()}
            write_safetensors(path, tensors, metadata=structure.to_metadata(layout), advance=advance)
        else:
            # Orbax takes a second to import, which a safetensors user should not pay.
            from fluximport.saving.orbax_folder import write_orbax

            write_orbax(Path(path), layout, leaves, advance)
