"""The loop that both kinds of training share."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from brainharmony.aliases import Source
from brainharmony.errors import InputError
from brainharmony.training.snapshots import Snapshots

Batch = Mapping[str, Any]
Batches = Callable[[int], Batch]
# (state, batch, step, key) -> (state, loss)
Update = Callable[[Any, Batch, jax.Array, jax.Array], tuple[Any, jax.Array]]


@dataclass(frozen=True, kw_only=True)
class Run:
    """How long to train, where, and what to keep.

    Give each run its own directory. One that holds a run with other steps, rates, heads, dtypes, batch shapes or
    starting weights is refused. On resuming, the first 16 batches and those at powers of two are compared too.

    Attributes:
        steps: The length of the whole run, which the schedules span.
        directory: Where Orbax keeps the latest state: a local folder, or a `gs://` URL, which is untested. A run
            resumes from what it finds there.
        save_every: The number of steps between saves. The last step is always saved.
        stop_after: Pause once this many of the steps are done.
        seed: The seed of stochastic depth.
        mesh: The devices that each batch is split over; all of this process's by default. On a mesh over several
            hosts, each host gives the same batch and takes its own rows.
        report: Called after each step with the number of steps done, and the loss.
        check_data: Whether to resume only if the batches are those of the saved run. Turn it off for batches
            that are drawn afresh each time.

    Examples:
        >>> from brainharmony.training import Run
        >>> Run(steps=1000, directory="run", stop_after=300).save_every
        100
    """

    steps: int
    directory: Source | None = None
    save_every: int = 100
    stop_after: int | None = None
    seed: int = 0
    mesh: Mesh | None = None
    report: Callable[[int, float], object] | None = None
    check_data: bool = True

    def __post_init__(self) -> None:
        for name in ("steps", "save_every", "stop_after"):
            if (value := getattr(self, name)) is not None and value < 1:
                raise InputError(f"{name} is {value}, but must be at least 1")


def adamw(peak: float, weight_decay: float, steps: int) -> optax.GradientTransformation:
    """The rate rises over the first tenth of the run, then falls toward zero. No step has a rate of zero."""
    warmup = steps // 10
    rate = optax.warmup_cosine_decay_schedule(peak / (warmup + 1), peak, warmup, steps)
    return optax.adamw(rate, weight_decay=weight_decay, mask=_matrices)


def _matrices(params: Any) -> Any:
    return jax.tree.map(lambda leaf: leaf.ndim == 2, params)


def fit(
    update: Update,
    state: Any,
    batches: Batches,
    run: Run,
    settings: dict[str, Any],
    snapshots: Snapshots,
    after_step: Callable[[int, Any], Any] | None = None,
) -> Any:
    """Run `update` to the end. All that varies is a function of the step, so a resumed run repeats exactly.

    `after_step` is given the number of steps done and the state, and returns the state to save and go on with.
    """
    devices = np.ravel(jax.local_devices() if run.mesh is None else run.mesh.devices)
    mesh = Mesh(devices, ("data",))
    replicated, split = NamedSharding(mesh, PartitionSpec()), NamedSharding(mesh, PartitionSpec("data"))
    compiled = jax.jit(update, donate_argnums=0, out_shardings=replicated)
    settings = {
        **settings,
        "steps": run.steps,
        "seed": run.seed,
        "batch shapes": {name: list(np.shape(array)) for name, array in batches(0).items()},
        "state size": sum(leaf.size for leaf in jax.tree.leaves(state)),
    }
    last = min(run.steps, run.stop_after or run.steps)
    with jax.set_mesh(mesh):
        # A copy, since each step gives up its input's buffers and the caller's must survive.
        state = jax.tree.map(jnp.copy, jax.device_put(state, replicated))
        done, state = snapshots.resume(state, settings, batches, check_data=run.check_data)
        for step in range(done, last):
            batch = _splittable(batches(step), mesh.size)
            snapshots.record(step, batch)
            batch = {name: _place(array, split) for name, array in batch.items()}
            key = jax.random.fold_in(jax.random.key(run.seed), step)
            state, device_loss = compiled(state, batch, step, key)
            if not math.isfinite(loss := float(device_loss)):
                raise InputError(f"the loss is {loss} at step {step + 1}; check the data, or lower the rate")
            if after_step is not None:
                state = after_step(step + 1, state)
            if (step + 1) % run.save_every == 0 or step + 1 == last:
                snapshots.save(step + 1, state, settings)
            if run.report is not None:
                run.report(step + 1, loss)
    return state


def _place(array: Any, sharding: NamedSharding) -> jax.Array:
    """Each host takes its own rows. `device_put` would first gather every host's whole array, to compare them."""
    if isinstance(array, jax.Array) and (sharding.is_fully_addressable or not array.is_fully_addressable):
        return jnp.asarray(jax.device_put(array, sharding))
    host = np.asarray(array)
    return jax.make_array_from_callback(host.shape, sharding, host.__getitem__)


def _splittable(batch: Batch, devices: int) -> Batch:
    sizes = {name: len(array) for name, array in batch.items()}
    if len(set(sizes.values())) != 1 or any(size % devices for size in sizes.values()):
        raise InputError(f"a batch's arrays need one length that divides by {devices} devices, but have {sizes}")
    return dict(batch)
