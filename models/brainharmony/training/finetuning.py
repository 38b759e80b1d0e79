"""Fine-tuning a classifier from the harmonizer."""

import dataclasses
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from brainharmony.aliases import Variables
from brainharmony.errors import InputError
from brainharmony.messages import note
from brainharmony.nn.harmonizer import Classifier, Harmonizer
from brainharmony.training.loop import Batch, Batches, Run, adamw, fit
from brainharmony.training.snapshots import Snapshots

# The authors' value. It starts every logit near zero.
_HEAD_DEVIATION = 2e-5
_LATENT_PARTS = ("latent_tokens", "enc_latent_token_positional_embedding", "pre_map")


def start_classifier(
    harmonizer: Harmonizer, variables: Variables, *, classes: int, drop_path: float = 0.1, seed: int = 0
) -> tuple[Classifier, Variables]:
    """Give the harmonizer a new `fc_norm` and a linear `head`, whose weights have a deviation of 2e-5.

    Args:
        harmonizer: The module from `load_harmonizer`.
        variables: The harmonizer's variables.
        classes: The number of logits.
        drop_path: The rate of stochastic depth at the last block.
        seed: The seed of the head's weights.

    Returns:
        The classifier and its variables, for `finetune_classifier`.

    Examples:
        >>> from brainharmony.training import start_classifier
        >>> harmonizer, variables = bh.load_harmonizer("tests/brainharmony/reference/harmonizer.pth", heads=4)
        >>> classifier, variables = start_classifier(harmonizer, variables, classes=3)
        >>> variables["params"]["head"]["kernel"].shape
        (48, 3)
    """
    if classes < 1:
        raise InputError(f"classes is {classes}, but must be at least 1")
    fields = {field.name: getattr(harmonizer, field.name) for field in dataclasses.fields(harmonizer)}
    model = Classifier(**{**fields, "classes": classes, "drop_path": drop_path})
    # With no blocks and one token, little but the head is initialised.
    example = jnp.zeros((1, 1, model.input_width or model.width))
    fresh = jax.jit(model.clone(depth=0, tokens=1).init)(jax.random.key(seed), example)["params"]
    kernel = _HEAD_DEVIATION * jax.random.normal(jax.random.key(seed), (model.width, classes), jnp.float32)
    head = {**fresh["head"], "kernel": kernel}
    kept = {name: value for name, value in variables["params"].items() if name != "norm"}
    return model, {"params": {**kept, "fc_norm": fresh["fc_norm"], "head": head}}


def finetune_classifier(
    model: Classifier,
    variables: Variables,
    batches: Batches,
    run: Run,
    *,
    learning_rate: float = 5e-4,
    weight_decay: float = 0.05,
    layer_decay: float = 0.65,
    label_smoothing: float = 0.0,
    validate: Callable[[Variables], float] | None = None,
    validate_every: int = 100,
) -> Variables:
    """Minimise cross-entropy with AdamW, and return the new variables. `pos_embed` stays fixed.

    Args:
        model: From `start_classifier` or `load_classifier`. One with a single logit learns labels 0 and 1, or, if
            its `regression` is set, any numbers, by their squared error.
        variables: Where to start, unless `run.directory` holds a later state.
        batches: Gives a step's `tokens`, `labels` and, for padded scans, `valid`. It must give the
            same batch for the same step, or a resumed run differs.
        run: The length of the run, its devices and its directory.
        learning_rate: The head's, at the peak of a warm-up and cosine schedule.
        weight_decay: For matrices only.
        layer_decay: Each block's rate is this share of the next one's, and the class token comes before them all.
            Everything else has the full rate.
        label_smoothing: The share of each label that is spread over all classes. The authors use 0.1.
        validate: Scores the variables on a validation set, higher being better. The finished run then returns the
            variables that scored best, and the later ones in a tie.
        validate_every: The number of steps between validations. The last step is always validated.

    Returns:
        The trained variables.

    Examples:
        >>> import jax
        >>> from brainharmony.training import Run, finetune_classifier
        >>> model = bh.Classifier(width=8, depth=0, heads=2, tokens=3, latents=2, classes=2)
        >>> batch = {"tokens": np.ones((8, 3, 8), np.float32), "labels": np.ones(8, np.int32)}
        >>> variables = jax.jit(model.init)(jax.random.key(0), batch["tokens"])
        >>> trained = finetune_classifier(model, variables, lambda step: batch, Run(steps=3))
        >>> int(trained["params"]["head"]["bias"].argmax())
        1
    """
    if not 0 <= label_smoothing < 1:
        raise InputError(f"label_smoothing is {label_smoothing}, but must be a share from 0 to below 1")
    if validate_every < 1:
        raise InputError(f"validate_every is {validate_every}, but must be at least 1")
    optimizer = adamw(learning_rate, weight_decay, run.steps)
    state = {"params": variables["params"], "optimizer": optimizer.init(variables["params"])}
    if validate is not None:
        state["best"] = variables["params"]
    # A setting that is None is one that earlier releases did not save.
    settings = {
        "learning_rate": learning_rate,
        "weight_decay": weight_decay,
        "layer_decay": layer_decay,
        "drop_path": model.drop_path,
        "heads": model.heads,
        "dtype": jnp.dtype(model.dtype).name,
        "label_smoothing": label_smoothing or None,
        "regression": model.regression or None,
        "validate_every": None if validate is None else validate_every,
        "latent rate": "full",
    }
    rate_shares = {name: _rate_share(name, model.depth, layer_decay) for name in variables["params"]}

    def update(state: Any, batch: Batch, step: jax.Array, key: jax.Array) -> tuple[Any, jax.Array]:
        loss, gradients = jax.value_and_grad(_mean_loss)(state["params"], model, batch, key, label_smoothing)
        updates, moments = optimizer.update(gradients, state["optimizer"], state["params"])
        scaled = {name: optax.tree.scale(rate_shares[name], part) for name, part in updates.items()}
        return {**state, "params": optax.apply_updates(state["params"], scaled), "optimizer": moments}, loss

    with Snapshots(run.directory) as snapshots:
        if _is_of_an_earlier_release(snapshots):
            # That release drew another head, and gave these parts the class token's rate.
            note(f"{run.directory} holds a run of an earlier release, which goes on with that release's rates")
            del settings["latent rate"]
            snapshots.forget_starting_layer(state, "head")
            rate_shares |= dict.fromkeys(_LATENT_PARTS, rate_shares["cls_token"])
        after_step = None if validate is None else partial(_keep_the_best, validate, validate_every, run, snapshots)
        state = fit(update, state, lambda step: _checked(batches(step), model), run, settings, snapshots, after_step)
    is_finished = (run.stop_after or run.steps) >= run.steps
    if validate is not None and is_finished:
        return {"params": state["best"]}
    return {"params": state["params"]}


def _is_of_an_earlier_release(snapshots: Snapshots) -> bool:
    return snapshots.saved_settings is not None and "latent rate" not in snapshots.saved_settings


def _mean_loss(params: Any, model: Classifier, batch: Batch, key: jax.Array, label_smoothing: float) -> jax.Array:
    inputs = {name: array for name, array in batch.items() if name != "labels"}
    outputs = model.apply({"params": params}, **inputs, train=True, rngs={"dropout": key})
    logits = jnp.asarray(outputs, jnp.float32)
    if model.regression:
        return jnp.mean(jnp.square(logits[:, 0] - batch["labels"]))
    return _cross_entropy(logits, batch["labels"], label_smoothing)


def _keep_the_best(
    validate: Callable[[Variables], float], every: int, run: Run, snapshots: Snapshots, steps_done: int, state: Any
) -> Any:
    """Validate if it is time to, and return the state with a copy of the weights under `best` if they score best."""
    is_due = steps_done % every == 0 or steps_done >= run.steps
    if not is_due:
        return state
    score = float(validate({"params": state["params"]}))
    if math.isnan(score):
        raise InputError(f"the validation score is NaN at step {steps_done}")
    if snapshots.best is not None and score < snapshots.best["score"]:
        return state
    snapshots.best = {"step": steps_done, "score": score}
    return {**state, "best": jax.tree.map(jnp.copy, state["params"])}


def _checked(batch: Batch, model: Classifier) -> Batch:
    """The batch with its labels in the dtype that the loss takes, once they are known to fit the model."""
    labels = np.asarray(batch["labels"])
    if model.regression:
        if labels.ndim != 1 or not np.isfinite(labels).all():
            raise InputError(f"labels must be one finite number per sample, not {labels}")
        return {**batch, "labels": labels.astype(np.float32)}
    count = max(model.classes, 2)
    if labels.ndim != 1 or not np.isin(labels, np.arange(count)).all():
        raise InputError(f"labels must be one whole number from 0 to {count - 1} per sample, not {labels}")
    return {**batch, "labels": labels.astype(np.int32)}


def _cross_entropy(logits: jax.Array, labels: jax.Array, smoothing: float) -> jax.Array:
    targets = optax.smooth_labels(jax.nn.one_hot(labels, max(logits.shape[1], 2)), smoothing)
    if logits.shape[1] == 1:
        return jnp.mean(optax.sigmoid_binary_cross_entropy(logits[:, 0], targets[:, 1]))
    return jnp.mean(optax.softmax_cross_entropy(logits, targets))


def _rate_share(name: str, depth: int, decay: float) -> float:
    """The share of the peak rate that the authors give to a part of the model."""
    if name == "pos_embed":
        return 0.0
    if name == "cls_token":
        return decay ** (depth + 1)
    if name.startswith("blocks_"):
        return decay ** (depth - int(name.removeprefix("blocks_")))
    return 1.0
