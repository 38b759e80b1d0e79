"""The loaders. Each reads sizes from a checkpoint's shapes, and returns a linen module and its variables."""

from typing import Literal, Unpack

import numpy as np
from jax import ShapeDtypeStruct

import fluximport as fx
from brainharmony.aliases import Source, Variables
from brainharmony.checkpoints import rules
from brainharmony.checkpoints.parts import JepaParts
from brainharmony.checkpoints.sizes import encoder_fields, fusion_fields, head_fields, predictor_fields, t1_fields
from brainharmony.checkpoints.weights import StoredWeights, open_weights, stored_facts
from brainharmony.data.geometry import Geometry
from brainharmony.errors import InputError
from brainharmony.nn.encoder import Encoder
from brainharmony.nn.harmonizer import Classifier, Harmonizer
from brainharmony.nn.jepa import Jepa
from brainharmony.nn.network import ComputeOptions
from brainharmony.nn.predictor import Predictor
from brainharmony.nn.t1_encoder import T1Encoder

_INDEX = ShapeDtypeStruct((1, 1), np.int32)


def load_encoder(
    path: Source,
    geometry: Geometry | None = None,
    part: Literal["target", "online"] = "target",
    heads: int | None = None,
    **options: Unpack[ComputeOptions],
) -> tuple[Encoder, Variables]:
    """Load an fMRI encoder.

    Args:
        path: An fMRI checkpoint in the released, the converted or the training layout.
        geometry: What `read_geometry` gave. A checkpoint with sine-cosine positions needs none.
        part: `"target"`, the averaged encoder that the authors embed with, or `"online"`.
        heads: The number of attention heads. By default it is the saved number, or else the width / 64.
        **options: How the model computes: `dtype`, `precision`, `remat`, `drop_path` and `attention`.

    Returns:
        The linen module, and its variables in float32.

    Examples:
        >>> folder = "tests/brainharmony/reference"
        >>> geometry = bh.read_geometry(f"{folder}/gradients.csv", f"{folder}/eigenmodes.csv")
        >>> encoder, variables = bh.load_encoder(f"{folder}/harmonix_f.pth", geometry, heads=4)
        >>> encoder.width
        48
    """
    if part not in ("target", "online"):
        raise InputError(f"part is {part!r}, but must be 'target' or 'online'")
    with open_weights(path) as checkpoint:
        weights = JepaParts(path, checkpoint)[part]
        model = Encoder(**encoder_fields(weights, geometry, heads), **options)
        return model, weights.load(model, rules.ENCODER_RULES, _signal_for(model))


def load_predictor(
    path: Source, geometry: Geometry | None = None, heads: int | None = None, **options: Unpack[ComputeOptions]
) -> tuple[Predictor, Variables]:
    """Load the predictor of an fMRI checkpoint.

    Args:
        path: An fMRI checkpoint in the released, the converted or the training layout.
        geometry: What `read_geometry` gave. A checkpoint with sine-cosine positions needs none.
        heads: The number of attention heads. By default it is the saved number, or else the encoder's.
        **options: How the model computes: `dtype`, `precision`, `remat`, `drop_path` and `attention`.

    Returns:
        The linen module, and its variables in float32.

    Examples:
        >>> folder = "tests/brainharmony/reference"
        >>> geometry = bh.read_geometry(f"{folder}/gradients.csv", f"{folder}/eigenmodes.csv")
        >>> predictor, variables = bh.load_predictor(f"{folder}/harmonix_f.pth", geometry, heads=4)
        >>> predictor.encoder_width
        48
    """
    with open_weights(path) as checkpoint:
        weights = JepaParts(path, checkpoint)["predictor"]
        model = Predictor(**predictor_fields(weights, geometry, heads), **options)
        example = (_batch_of(1, model.encoder_width), _INDEX, _INDEX)
        return model, weights.load(model, rules.PREDICTOR_RULES, *example, time_patches=1)


def load_jepa(
    path: Source, geometry: Geometry | None = None, heads: int | None = None, **options: Unpack[ComputeOptions]
) -> tuple[Jepa, Variables]:
    """Load both encoders and the predictor as one module, for pretraining.

    Args:
        path: An fMRI checkpoint in the released, the converted or the training layout.
        geometry: What `read_geometry` gave. A checkpoint with sine-cosine positions needs none.
        heads: The number of attention heads. By default it is the saved number, or else the width / 64.
        **options: How the model computes: `dtype`, `precision`, `remat`, `drop_path` and `attention`.

    Returns:
        The linen module, and its variables in float32.

    Examples:
        >>> folder = "tests/brainharmony/reference"
        >>> geometry = bh.read_geometry(f"{folder}/gradients.csv", f"{folder}/eigenmodes.csv")
        >>> jepa, variables = bh.load_jepa(f"{folder}/harmonix_f.pth", geometry, heads=4)
        >>> sorted(variables["params"])
        ['encoder', 'predictor', 'target_encoder']
    """
    with open_weights(path) as checkpoint:
        parts = JepaParts(path, checkpoint)
        online, predictor, target = parts["online"], parts["predictor"], parts["target"]
        parts.require_shared_positions()
        predictor_heads = predictor.heads(None, "predictor_heads") or heads
        model = Jepa(
            encoder=Encoder(**encoder_fields(online, geometry, heads), **options),
            predictor=Predictor(**predictor_fields(predictor, geometry, predictor_heads), **options),
            target_encoder=Encoder(**encoder_fields(target, geometry, heads), **options),
        )
        named = {"encoder": online, "predictor": predictor, "target_encoder": target}
        tensors = {f"{part}.{name}": value for part in named for name, value in named[part].tensors.items()}
        example = (_signal_for(model.encoder), _INDEX, _INDEX)
        return model, StoredWeights(str(path), tensors).load(model, rules.JEPA_RULES, *example)


def load_t1_encoder(
    path: Source, heads: int | None = None, **options: Unpack[ComputeOptions]
) -> tuple[T1Encoder, Variables]:
    """Load the encoder of T1 volumes, without the decoder of its pretraining.

    Args:
        path: A checkpoint such as the authors' `harmonix-s`.
        heads: The number of attention heads. By default it is the saved number, or else the width / 64.
        **options: How the model computes: `dtype`, `precision`, `remat`, `drop_path` and `attention`.

    Returns:
        The linen module, and its variables in float32.

    Examples:
        >>> encoder, variables = bh.load_t1_encoder("tests/brainharmony/reference/harmonix_s.pth", heads=4)
        >>> encoder.width
        48
    """
    with open_weights(path) as checkpoint:
        weights = StoredWeights(str(path), checkpoint, stored_facts(checkpoint))
        model = T1Encoder(**t1_fields(weights, heads), **options)
        x, y, z = model.patch_shape
        return model, weights.load(model, rules.T1_ENCODER_RULES, _batch_of(1, x * model.tokens, y, z))


def load_harmonizer(
    path: Source, heads: int | None = None, **options: Unpack[ComputeOptions]
) -> tuple[Harmonizer, Variables]:
    """Load the harmonizer, without the decoder of its pretraining.

    Args:
        path: The harmonizer's checkpoint.
        heads: The number of attention heads. By default it is the saved number, or else the width / 64.
        **options: How the model computes: `dtype`, `precision`, `remat`, `drop_path` and `attention`.

    Returns:
        The linen module, and its variables in float32.

    Examples:
        >>> harmonizer, variables = bh.load_harmonizer("tests/brainharmony/reference/harmonizer.pth", heads=4)
        >>> harmonizer.tokens, harmonizer.width
        (84, 48)
    """
    with open_weights(path) as checkpoint:
        weights = StoredWeights(str(path), checkpoint, stored_facts(checkpoint))
        model = Harmonizer(**fusion_fields(weights, heads), **options)
        return model, weights.load(model, rules.HARMONIZER_RULES, _tokens_for(model))


def load_classifier(
    path: Source, heads: int | None = None, **options: Unpack[ComputeOptions]
) -> tuple[Classifier, Variables]:
    """Load a fine-tuned classifier, whose head is a linear layer or an MLP.

    Args:
        path: The classifier's checkpoint.
        heads: The number of attention heads. By default it is the saved number, or else the width / 64.
        **options: How the model computes: `dtype`, `precision`, `remat`, `drop_path` and `attention`.

    Returns:
        The linen module, and its variables in float32.

    Examples:
        >>> classifier, variables = bh.load_classifier("tests/brainharmony/reference/classifier_pooled.pth", heads=4)
        >>> classifier.pooled
        True
    """
    with open_weights(path) as checkpoint:
        weights = StoredWeights(str(path), checkpoint, stored_facts(checkpoint))
        model = Classifier(**fusion_fields(weights, heads), **head_fields(weights), **options)
        unread = [fx.skip("norm")] if model.pooled else []
        return model, weights.load(model, [*unread, *rules.CLASSIFIER_RULES], _tokens_for(model))


def _batch_of(*shape: int) -> ShapeDtypeStruct:
    return ShapeDtypeStruct((1, *shape), np.float32)


def _signal_for(model: Encoder) -> ShapeDtypeStruct:
    return _batch_of(1 if model.geometry is None else model.geometry.regions, model.patch_size)


def _tokens_for(model: Harmonizer | Classifier) -> ShapeDtypeStruct:
    return _batch_of(model.tokens, model.input_width or model.width)
