"""Saving a model under the authors' names, so that the loaders and `brainharmony embed` read it."""

import json
import shutil
import tempfile
from collections.abc import Mapping
from dataclasses import replace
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
from brainharmony.checkpoints.weights import HEAD_WIDTH
from brainharmony.errors import InputError
from brainharmony.files import open_tensors, safetensors_kind
from brainharmony.nn.harmonizer import Classifier
from brainharmony.nn.jepa import Jepa
from brainharmony.nn.t1_encoder import T1Encoder
from fluximport.formats.larger_model import check_not_larger
from fluximport.storage.output import Output, StorageOptions, resolve_output

CHECKPOINT = safetensors_kind("a saved model", "pt")
_TORCH_SUFFIXES = (".pt", ".pth", ".bin", ".ckpt", ".tar")
_RELEASED_PARTS = {"encoder": "encoder", "predictor": "decoder", "target_encoder": "encoder_ema"}


def save_checkpoint(
    model: Saveable, variables: Variables, path: Source, *, storage_options: StorageOptions = None
) -> None:
    """Write a state dict with PyTorch's names and layouts, which the model's loader reads back.

    The file keeps a classifier's `class_names` and the number of heads. The exception is a `Jepa` in the released
    layout whose width is no multiple of 64: pass `heads` again to load that.

    Args:
        model: An `Encoder`, `Jepa`, `T1Encoder`, `Harmonizer` or `Classifier`.
        variables: The model's variables.
        path: A path or an fsspec URL, where only an earlier state dict is replaced. A name that ends in `.pt`, `.pth`,
            `.bin`, `.ckpt` or `.tar` gets the layout that the authors' scripts read: the released one for a `Jepa`,
            and a state dict under `["model"]` for any other model. Any other name gets safetensors, with a `Jepa` in
            the converted layout. Given such a file, the authors' scripts keep their random weights without an error.
        storage_options: The options of the URL's file system.

    Examples:
        >>> harmonizer, variables = bh.load_harmonizer("tests/brainharmony/reference/harmonizer.pth", heads=4)
        >>> bh.save_checkpoint(harmonizer, variables, "harmonizer.safetensors")
        >>> bh.load_harmonizer("harmonizer.safetensors")[0].heads
        4
    """
    if not isinstance(model, Saveable):
        raise InputError(f"a {type(model).__name__} has no checkpoint layout of its own; save the whole Jepa")
    write_checkpoint(model, variables, resolve_output(path, storage_options), {})


def write_checkpoint(model: Saveable, variables: Variables, file: Output, facts: Mapping[str, Any]) -> None:
    """Write a model in the authors' layout. The `facts` about it are stored beside the weights, as JSON."""
    params, model_rules = {"params": variables["params"]}, _rules_for(model)
    template = _template(model, params, model_rules)
    export = partial(fx.export_torch_ckpt, params, rules=model_rules)
    metadata = {name: json.dumps(value, default=int) for name, value in {**_own_facts(model), **facts}.items()}
    if file.suffix in _TORCH_SUFFIXES and isinstance(model, Jepa):
        export(file, template=_in_released_layout(model, template))
    elif file.suffix in _TORCH_SUFFIXES:
        export(file, template=template, metadata=metadata, output_key="model")
    elif file.suffix == ".safetensors":
        export(file, template=template, metadata=metadata)
    else:
        # An export would take any other name for a folder.
        kind = replace(CHECKPOINT, check_loss=partial(_refuse_a_larger_model, template))
        with file.write(kind) as stream, tempfile.TemporaryDirectory() as folder:
            export(copy := Path(folder, "model.safetensors"), template=template, metadata=metadata)
            with copy.open("rb") as source:
                shutil.copyfileobj(source, stream)


def _refuse_a_larger_model(template: Mapping[str, jax.ShapeDtypeStruct], old: Output) -> None:
    with open_tensors(old) as tensors:
        check_not_larger(old, tensors, {name: shape.size for name, shape in template.items()})


def _rules_for(model: Saveable) -> list[fx.Rule]:
    if isinstance(model, Jepa):
        return rules.JEPA_RULES
    return rules.T1_ENCODER_RULES if isinstance(model, T1Encoder) else rules.CLASSIFIER_RULES


def _own_facts(model: Saveable) -> dict[str, Any]:
    """What a loader needs to know, and no shape says."""
    if isinstance(model, Jepa):
        return {"heads": model.encoder.heads, "predictor_heads": model.predictor.heads}
    facts: dict[str, Any] = {"heads": model.heads}
    if isinstance(model, Classifier) and model.class_names:
        facts["class_names"] = model.class_names
    if isinstance(model, Classifier) and model.classes == 1:
        facts["regression"] = model.regression
    return facts


def _in_released_layout(model: Jepa, converted: Mapping[str, Any]) -> dict[str, Any]:
    """The authors' scripts load with `strict=False`, so under any other names they would keep random weights."""
    released = {}
    for name, tensor in converted.items():
        part, _, rest = name.partition(".")
        released[f"{_RELEASED_PARTS[part]}.{rest}"] = tensor
    if model.encoder.class_token:
        released["cls_token"] = released["decoder.cls_token"] = released["encoder.cls_token"]
    # A flat state dict has no metadata. Head counts that a loader would guess wrongly go in as lone numbers.
    width, heads = model.encoder.width, model.encoder.heads
    if model.predictor.heads != heads or (width % HEAD_WIDTH == 0 and width // HEAD_WIDTH != heads):
        released |= {name: np.array(count) for name, count in _own_facts(model).items()}
    return released


def _template(model: Saveable, params: Variables, model_rules: list[fx.Rule]) -> dict[str, jax.ShapeDtypeStruct]:
    """Each tensor takes the dtype of its leaf, so that nothing is rounded."""
    shapes, leaves = state_dict_shapes(model), flatten_dict(params, sep="/")
    plan = fx.plan_import({name: np.broadcast_to(np.float32(0), shape) for name, shape in shapes.items()}, model_rules)
    dtypes = {row.sources[0]: leaves[row.target].dtype for row in plan.rows if row.target in leaves}
    originals = {name: name.replace("predictor.predictor_pos_embed", "encoder.pos_embed") for name in shapes}
    return {name: jax.ShapeDtypeStruct(shapes[name], dtypes.get(originals[name], np.float32)) for name in shapes}
