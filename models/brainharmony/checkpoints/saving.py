"""Saving a model under the authors' names, so that the loaders and `brainharmony embed` read it."""

import json
import shutil
import tempfile
import warnings
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax.traverse_util import flatten_dict

import fluximport as fx
from brainharmony.aliases import Source, Variables
from brainharmony.checkpoints import rules
from brainharmony.checkpoints.layout import Saveable, state_dict_shapes
from brainharmony.errors import InputError
from brainharmony.files import safetensors_kind
from brainharmony.nn.harmonizer import Classifier
from brainharmony.nn.jepa import Jepa
from brainharmony.nn.t1_encoder import T1Encoder
from fluximport.storage.output import Output, StorageOptions, resolve_output

CHECKPOINT = safetensors_kind("a saved model", "pt")
_TORCH_SUFFIXES = (".pt", ".pth", ".bin", ".ckpt", ".tar")


def save_checkpoint(
    model: Saveable, variables: Variables, path: Source, *, storage_options: StorageOptions = None
) -> None:
    """Write a state dict with PyTorch's names and layouts, which the model's loader reads back.

    A path or URL that ends in `.pt`, `.pth`, `.bin`, `.ckpt` or `.tar` gets a file for `torch.load`. Any other gets
    safetensors, which also keeps the head count and a classifier's `class_names`. A `Jepa` is written in the
    converted layout, with the shared positions under both of their names.
    """
    if not isinstance(model, Saveable):
        raise InputError(f"a {type(model).__name__} has no checkpoint layout of its own; save the whole Jepa")
    write_checkpoint(model, variables, resolve_output(path, storage_options), {})


def write_checkpoint(model: Saveable, variables: Variables, file: Output, facts: Mapping[str, Any]) -> None:
    """`facts` go into a safetensors file's metadata, as JSON."""
    if isinstance(model, Jepa):
        model_rules, own = rules.JEPA_RULES, {"heads": model.encoder.heads, "predictor_heads": model.predictor.heads}
    else:
        model_rules = rules.T1_ENCODER_RULES if isinstance(model, T1Encoder) else rules.CLASSIFIER_RULES
        own = {"heads": model.heads}
    names = {"class_names": model.class_names} if isinstance(model, Classifier) and model.class_names else {}
    params = {"params": variables["params"]}
    export = partial(fx.export_torch_ckpt, params, rules=model_rules, template=_template(model, params, model_rules))
    metadata = {name: json.dumps(value, default=int) for name, value in {**own, **names, **facts}.items()}
    if file.suffix in _TORCH_SUFFIXES:
        if names:
            warnings.warn(f"{file}: only a safetensors file keeps the class names", stacklevel=3)
        export(file)
    elif file.suffix == ".safetensors":
        export(file, metadata=metadata)
    else:
        # An export would take any other name for a folder.
        with file.write(CHECKPOINT) as stream, tempfile.TemporaryDirectory() as folder:
            export(copy := Path(folder, "model.safetensors"), metadata=metadata)
            with copy.open("rb") as source:
                shutil.copyfileobj(source, stream)


def _template(model: Saveable, params: Variables, model_rules: list[fx.Rule]) -> dict[str, jax.ShapeDtypeStruct]:
    """Each tensor takes the dtype of its leaf, so that nothing is rounded."""
    shapes, leaves = state_dict_shapes(model), flatten_dict(params, sep="/")
    plan = fx.plan_import({name: np.broadcast_to(np.float32(0), shape) for name, shape in shapes.items()}, model_rules)
    dtypes = {row.sources[0]: leaves[row.target].dtype for row in plan.rows if row.target in leaves}
    originals = {name: name.replace("predictor.predictor_pos_embed", "encoder.pos_embed") for name in shapes}
    return {name: jax.ShapeDtypeStruct(shapes[name], dtypes.get(originals[name], np.float32)) for name in shapes}
