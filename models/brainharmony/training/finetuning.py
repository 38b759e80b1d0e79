"""Fine-tuning a classifier from the harmonizer."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from brainharmony.aliases import Variables
from brainharmony.errors import InputError
from brainharmony.nn.harmonizer import Classifier, Harmonizer
from brainharmony.training.loop import Batch, Batches, Run, adamw, fit


def start_classifier(
    harmonizer: Harmonizer, variables: Variables, *, classes: int, drop_path: float = 0.1, seed: int = 0
) -> tuple[Classifier, Variables]:
    """Give the harmonizer a new `fc_norm` and a linear `head`, and stochastic depth."""
    if classes < 1:
        raise InputError(f"classes is {classes}, but must be at least 1")
    fields = {field.name: getattr(harmonizer, field.name) for field in dataclasses.fields(harmonizer)}
    model = Classifier(**{**fields, "classes": classes, "drop_path": drop_path})
    # With no blocks and one token, little but the head is initialised.
    example = jnp.zeros((1, 1, model.input_width or model.width))
    fresh = jax.jit(model.clone(depth=0, tokens=1).init)(jax.random.key(seed), example)["params"]
    kept = {name: value for name, value in variables["params"].items() if name != "norm"}
    return model, {"params": {**kept, "fc_norm": fresh["fc_norm"], "head": fresh["head"]}}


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
) -> Variables:
    """Minimise cross-entropy with AdamW, and return the new variables. `pos_embed` stays fixed.

    Args:
        model: From `start_classifier` or `load_classifier`. One with a single logit learns labels 0 and 1.
        variables: Where to start, unless `run.directory` holds a later state.
        batches: Gives a step's `tokens`, integer `labels` and, for padded scans, `valid`. It must give the
            same batch for the same step, or a resumed run differs.
        run: The length of the run, its devices and its directory.
        learning_rate: The head's, at the peak of a warm-up and cosine schedule.
        weight_decay: For matrices only.
        layer_decay: Each block's rate is this share of the next one's, and the embeddings come before them all.
        label_smoothing: The share of each label that is spread over all classes. The authors use 0.1.
    """
    if not 0 <= label_smoothing < 1:
        raise InputError(f"label_smoothing is {label_smoothing}, but must be a share from 0 to below 1")
    optimizer = adamw(learning_rate, weight_decay, run.steps)

    def update(state: Any, batch: Batch, step: jax.Array, key: jax.Array) -> tuple[Any, jax.Array]:
        def mean_loss(params: Any) -> jax.Array:
            inputs = {name: array for name, array in batch.items() if name != "labels"}
            logits = model.apply({"params": params}, **inputs, train=True, rngs={"dropout": key})
            return _cross_entropy(jnp.asarray(logits, jnp.float32), batch["labels"], label_smoothing)

        loss, gradients = jax.value_and_grad(mean_loss)(state["params"])
        updates, moments = optimizer.update(gradients, state["optimizer"], state["params"])
        scaled = {
            name: optax.tree.scale(_rate_share(name, model.depth, layer_decay), part) for name, part in updates.items()
        }
        return {"params": optax.apply_updates(state["params"], scaled), "optimizer": moments}, loss

    def checked(step: int) -> Batch:
        batch = batches(step)
        labels, count = np.asarray(batch["labels"]), max(model.classes, 2)
        if labels.ndim != 1 or not np.isin(labels, np.arange(count)).all():
            raise InputError(f"labels must be one whole number from 0 to {count - 1} per sample, not {labels}")
        return {**batch, "labels": labels.astype(np.int32)}

    state = {"params": variables["params"], "optimizer": optimizer.init(variables["params"])}
    settings = {
        "learning_rate": learning_rate,
        "weight_decay": weight_decay,
        "layer_decay": layer_decay,
        "drop_path": model.drop_path,
        "heads": model.heads,
        "dtype": jnp.dtype(model.dtype).name,
        "label_smoothing": label_smoothing or None,
    }
    return {"params": fit(update, state, checked, run, settings)["params"]}


def _cross_entropy(logits: jax.Array, labels: jax.Array, smoothing: float) -> jax.Array:
    targets = optax.smooth_labels(jax.nn.one_hot(labels, max(logits.shape[1], 2)), smoothing)
    if logits.shape[1] == 1:
        return jnp.mean(optax.sigmoid_binary_cross_entropy(logits[:, 0], targets[:, 1]))
    return jnp.mean(optax.softmax_cross_entropy(logits, targets))


def _rate_share(name: str, depth: int, decay: float) -> float:
    if name == "pos_embed":
        return 0.0
    if name in ("head", "fc_norm", "norm"):
        return 1.0
    if name.startswith("blocks_"):
        return decay ** (depth - int(name.removeprefix("blocks_")))
    return decay ** (depth + 1)
