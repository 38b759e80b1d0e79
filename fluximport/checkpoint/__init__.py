"""A file's weights under flat names. Nothing here imports JAX or PyTorch."""

from fluximport.checkpoint.checkpoint import Checkpoint, files_of
from fluximport.checkpoint.opening import open_checkpoint, read_latent, read_state_dict, read_tree
from fluximport.checkpoint.source import Source

__all__ = ["Checkpoint", "Source", "files_of", "open_checkpoint", "read_latent", "read_state_dict", "read_tree"]
