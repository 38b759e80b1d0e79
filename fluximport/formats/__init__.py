"""Bytes to named lazy tensors and back, one module per container. Nothing here imports JAX or PyTorch."""

from fluximport.formats.checkpoint import (
    Checkpoint,
    Source,
    open_checkpoint,
    read_latent,
    read_state_dict,
    read_tree,
)
from fluximport.formats.latent import write_latent
from fluximport.formats.safetensors_writer import write_safetensors, write_safetensors_shards
from fluximport.formats.torch_zip_writer import write_torch_zip
from fluximport.formats.writing import atomic_output

__all__ = [
    "Checkpoint",
    "Source",
    "atomic_output",
    "open_checkpoint",
    "read_latent",
    "read_state_dict",
    "read_tree",
    "write_latent",
    "write_safetensors",
    "write_safetensors_shards",
    "write_torch_zip",
]
