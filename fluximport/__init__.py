"""Import PyTorch and safetensors checkpoints into JAX and Flax, without PyTorch."""

import importlib
from typing import TYPE_CHECKING

from fluximport.errors import CheckpointError, FluxImportError, RuleError

if TYPE_CHECKING:
    from fluximport.formats import Checkpoint, open_checkpoint, read_latent, read_state_dict, write_latent

# Names are imported on first use, so that reading a file or recording in PyTorch never loads JAX.
_EXPORTS = {
    "fluximport.formats": ["Checkpoint", "open_checkpoint", "read_latent", "read_state_dict", "write_latent"],
}
_HOMES = {name: module for module, names in _EXPORTS.items() for name in names}

__all__ = [
    "Checkpoint",
    "CheckpointError",
    "FluxImportError",
    "RuleError",
    "open_checkpoint",
    "read_latent",
    "read_state_dict",
    "write_latent",
]

if not TYPE_CHECKING:

    def __getattr__(name):
        if name not in _HOMES:
            raise AttributeError(f"module 'fluximport' has no attribute {name!r}")
        value = globals()[name] = getattr(importlib.import_module(_HOMES[name]), name)
        return value

    def __dir__():
        return list(__all__)
