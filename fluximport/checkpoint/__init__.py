"""A file's weights under flat names. Nothing here imports JAX or PyTorch."""

from fluximport.checkpoint.checkpoint import (
    Checkpoint,
    choices_of,
    files_of,
    kept_weights_of,
    lora_factors_of,
    opened_of,
    packed_weights_of,
    require_whole_model,
    scheme_of,
    tensors_of,
)
from fluximport.checkpoint.opening import open_checkpoint, read_latent, read_state_dict, read_tree
from fluximport.checkpoint.source import Source

__all__ = [
    "Checkpoint",
    "Source",
    "choices_of",
    "files_of",
    "kept_weights_of",
    "lora_factors_of",
    "open_checkpoint",
    "opened_of",
    "packed_weights_of",
    "read_latent",
    "read_state_dict",
    "read_tree",
    "require_whole_model",
    "scheme_of",
    "tensors_of",
]
