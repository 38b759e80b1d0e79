"""Saving a model under the authors' names, so that the loaders and `brainharmony embed` read it."""

import re
from pathlib import Path
from typing import Any

import numpy as np
from flax.traverse_util import flatten_dict

from brainharmony.aliases import Source, Variables
from brainharmony.errors import InputError
from brainharmony.files import write_safetensors
from brainharmony.nn.harmonizer import Classifier, Harmonizer
from brainharmony.nn.jepa import Jepa
from brainharmony.nn.t1_encoder import T1Encoder


def save_checkpoint(model: Jepa | T1Encoder | Harmonizer | Classifier, variables: Variables, path: Source) -> None:
    """Write a safetensors file with PyTorch's names and layouts, which the model's loader reads back.

    A `Jepa` is written in the converted layout, with the shared positions under both of their names.
    """
    if not isinstance(model, Jepa | T1Encoder | Harmonizer | Classifier):
        raise InputError(f"a {type(model).__name__} has no checkpoint layout of its own; save the whole Jepa")
    # fx.export_torch_ckpt needs a template, and a model that began as a preset has none.
    tensors: dict[str, Any] = {}
    for flax_name, leaf in flatten_dict(variables["params"], sep=".").items():
        name = re.sub(r"blocks_(\d+)", r"blocks.\1", re.sub(r"\.(kernel|scale)$", ".weight", flax_name))
        array = np.asarray(leaf).T if flax_name.endswith(".kernel") else np.asarray(leaf)
        if name.endswith("patch_embed.proj.weight"):
            patch = model.patch_shape if isinstance(model, T1Encoder) else (1, -1)
            array = array.reshape(len(array), 1, *patch)
        tensors[name] = array
        if name.startswith("encoder.pos_embed."):
            tensors[name.replace("encoder.pos_embed", "predictor.predictor_pos_embed", 1)] = array
    write_safetensors(Path(path), tensors, {"format": "pt"})
