"""A file's weights under flat names. Nothing here imports JAX or PyTorch."""

from fluximport.checkpoint.checkpoint import (
    Checkpoint,
    Source,
    open_checkpoint,
    read_latent,
    read_state_dict,
    read_tree,
)

__all__ = ["Checkpoint", "Source", "open_checkpoint", "read_latent", "read_state_dict", "read_tree"]
