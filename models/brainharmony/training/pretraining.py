"""JEPA training, with a target encoder that trails the online one."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax.traverse_util import flatten_dict, unflatten_dict
from numpy.typing import NDArray

from brainharmony.aliases import Variables
from brainharmony.errors import InputError
from brainharmony.nn.jepa import Jepa
from brainharmony.training.loop import Batch, Batches, Run, adamw, fit
from brainharmony.training.snapshots import Snapshots


def random_masks(
    random: np.random.Generator, batch: int, tokens: int, *, context: float = 0.5, target: float = 0.2
) -> dict[str, NDArray[np.int32]]:
    """Draw each sample's `context` and `target` indices, with none in common.

    Args:
        random: The generator to draw from. Seed it with the step, so that a run can resume.
        batch: The number of samples.
        tokens: The number of tokens in a sample.
        context: The share of the tokens that the online encoder sees.
        target: The share of the tokens to predict.

    Returns:
        The two arrays of indices, under the names that a batch of `train_jepa` has.

    Examples:
        >>> from brainharmony.training import random_masks
        >>> {name: array.shape for name, array in random_masks(np.random.default_rng(0), 2, 60).items()}
        {'context': (2, 30), 'target': (2, 12)}
    """
    seen, wanted = int(context * tokens), int(target * tokens)
    if min(seen, wanted) < 1 or seen + wanted > tokens:
        raise InputError(f"shares of {context} and {target} do not make two separate sets of {tokens} tokens")
    order = random.permuted(np.tile(np.arange(tokens, dtype=np.int32), (batch, 1)), axis=1)
    return {"context": order[:, :seen], "target": order[:, seen : seen + wanted]}


def train_jepa(
    model: Jepa,
    variables: Variables,
    batches: Batches,
    run: Run,
    *,
    patch_size: int | None = None,
    learning_rate: float = 1e-4,
    weight_decay: float = 0.05,
    momentum: float = 0.996,
) -> Variables:
    """Train the online encoder and the predictor with AdamW, and return the new variables.

    The loss is smooth L1 at the target tokens. The default rate is this package's choice, and the momentum is I-JEPA's.

    Args:
        model: From `load_jepa` or `Jepa.preset`.
        variables: Where to start, unless `run.directory` holds a later state.
        batches: Gives a step's `signal`, `context`, `target` and, for padded scans, `valid`. It must give
            the same batch for the same step, or a resumed run differs.
        run: The length of the run, its devices and its directory.
        patch_size: Samples per window, where that differs from the weights'.
        learning_rate: The peak of a warm-up and cosine schedule.
        weight_decay: For matrices only.
        momentum: The target encoder's share of itself at the first step. It rises linearly toward 1.

    Returns:
        The trained variables.

    Examples:
        >>> import jax
        >>> from brainharmony.training import Run, random_masks, train_jepa
        >>> encoder = bh.Encoder(width=8, depth=0, heads=2, patch_size=4)
        >>> predictor = bh.Predictor(width=8, depth=0, heads=2, encoder_width=8)
        >>> model = bh.Jepa(encoder=encoder, predictor=predictor, target_encoder=encoder)
        >>> def batches(step):
        ...     random = np.random.default_rng(step)
        ...     return {"signal": random.normal(size=(8, 5, 8)), **random_masks(random, batch=8, tokens=10)}
        >>> variables = jax.jit(model.init)(jax.random.key(0), **batches(0))
        >>> sorted(train_jepa(model, variables, batches, Run(steps=2))["params"])
        ['encoder', 'predictor', 'target_encoder']
    """
    optimizer = adamw(learning_rate, weight_decay, run.steps)

    def update(state: Any, batch: Batch, step: jax.Array, key: jax.Array) -> tuple[Any, jax.Array]:
        def mean_loss(online: Any) -> jax.Array:
            params = {"params": {**online, "target_encoder": state["target"]}}
            losses = model.apply(params, **batch, patch_size=patch_size, train=True, rngs={"dropout": key})
            return jnp.asarray(losses).mean()

        loss, gradients = jax.value_and_grad(mean_loss)(state["online"])
        updates, moments = optimizer.update(gradients, state["optimizer"], state["online"])
        online = optax.apply_updates(state["online"], updates)
        target = _move_toward(state["target"], online["encoder"], (1 - momentum) * (1 - step / run.steps))
        return {"online": online, "target": target, "optimizer": moments}, loss

    online = dict(variables["params"])
    target = online.pop("target_encoder")
    state = {"online": online, "target": target, "optimizer": optimizer.init(online)}
    settings = {
        "patch_size": patch_size,
        "learning_rate": learning_rate,
        "weight_decay": weight_decay,
        "momentum": momentum,
        "drop_path": model.encoder.drop_path,
        "heads": model.encoder.heads,
        "dtype": jnp.dtype(model.encoder.dtype).name,
    }
    with Snapshots(run.directory) as snapshots:
        state = fit(update, state, batches, run, settings, snapshots)
    return {"params": {**state["online"], "target_encoder": state["target"]}}


def _move_toward(target: Any, online: Any, share: jax.Array) -> Any:
    # By name, since a target encoder may be stored without the predictor's position projection.
    goal = flatten_dict(online)
    return unflatten_dict({path: old + share * (goal[path] - old) for path, old in flatten_dict(target).items()})
