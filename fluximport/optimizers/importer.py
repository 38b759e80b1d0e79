"""`import_optimizer_state`."""

from collections.abc import Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import nnx

from fluximport.checkpoint import Source, open_checkpoint
from fluximport.errors import RuleError, warn
from fluximport.loading.arguments import checked_reading_options
from fluximport.loading.placement import Job, place
from fluximport.optimizers.adamax import adamax_parameters
from fluximport.optimizers.direction import reversed_parameters
from fluximport.optimizers.moments import LeafState, Names, leaf_states, warn_of_zero_moments
from fluximport.optimizers.optax_state import Field, fields_of
from fluximport.optimizers.torch_state import OptimizerKind, TorchOptimizer, find_optimizer
from fluximport.optimizers.training_folder import read_run
from fluximport.rules import Rule
from fluximport.targets import target_of
from fluximport.targets.trees import Keys, as_tree, path_of
from fluximport.text import listing

_EQUIVALENTS = {"Adam": "optax.adam or optax.adamw", "SGD": "optax.sgd with momentum"}


def import_optimizer_state(
    source: Source,
    rules: Iterable[Rule] = (),
    *,
    optimizer: Any,
    params: Any,
    like: Any = None,
    names: Names | None = None,
    optimizer_key: str | None = None,
    step: int | None = None,
    **reading_options: Any,
) -> Any:
    """Read the state of a PyTorch Adam, AdamW or SGD optimizer into the matching optax state.

    Moments take the rearrangements and the shardings of their parameters. Rates and betas are not copied: they
    are in `open_checkpoint(source).extras`, under the optimizer's `param_groups`.

    Args:
        source: A training checkpoint, a Trainer's folder, or a file of the optimizer's state alone.
        rules: The rules of the import.
        optimizer: An optax transformation, or an `nnx.Optimizer`.
        params: The imported parameters, as the optimizer sees them, or the NNX module.
        like: The `like` of the import, where that inferred rules and `params` is not an NNX module itself.
        names: The parameters' names in `param_groups` order, where the file does not settle that. None stands for
            a parameter to leave out.
        optimizer_key: The dotted path of the optimizer, in a file with several.
        step: The value for every step count. By default it is the optimizer's own, or else the file's `global_step`.
        **reading_options: Where the weights are, as for `open_checkpoint`.

    Returns:
        The transformation's state for `params`, or the `nnx.Optimizer`, updated in place.

    Examples:
        >>> import optax
        >>> weight = np.ones((1, 2), np.float32)
        >>> moments = {"step": 7, "exp_avg": weight / 2, "exp_avg_sq": weight / 4}
        >>> adam = {"state": {0: moments}, "param_groups": [{"params": [0], "lr": 1e-3, "betas": (0.9, 0.999)}]}
        >>> run, rules = {"model": {"fc.weight": weight}, "optimizer": adam}, [fx.linear("fc")]
        >>> params = fx.import_torch_ckpt(run, rules)
        >>> state = fx.import_optimizer_state(run, rules, optimizer=optax.adam(1e-3), params=params)
        >>> int(state[0].count), state[0].mu["params"]["fc"]["kernel"].tolist()
        (7, [[0.5], [0.5]])
    """
    if not isinstance(optimizer, nnx.Optimizer) and not hasattr(optimizer, "init"):
        raise RuleError(f"optimizer= is an optax transformation or an nnx.Optimizer, not a {type(optimizer).__name__}")
    narrowing = {option: reading_options.pop(option, None) for option in ("select", "strip_prefix")}
    target = target_of(params if like is None else like)
    given = target.slots_of(as_tree(params))
    with open_checkpoint(source, **checked_reading_options(reading_options)) as whole, read_run(whole) as run:
        found = find_optimizer(run.tree, whole.source, optimizer_key)
        in_file = leaf_states(found, whole, narrowing, rules, target, names, run.is_in_model_order)
        states = {given[slot].keys: leaf for slot, leaf in in_file.items() if slot in given}
        if not states and any(parameter.moments for parameter in found.parameters):
            raise RuleError(
                f"{whole.source}: none of its optimizer's state reaches params. Check optimizer_key=, select=, names= "
                "and the rules, or start from optimizer.init(params)."
            )
        leaves = _initial_leaves(optimizer, params, found, states, whole.source)
        trainable = {entry.keys: entry.leaf for slot, entry in given.items() if slot.collection == "params"}
        leaves.set_moments(trainable, states)
    leaves.set_counts(step, _recorded_steps(found, run.tree))

    if not isinstance(optimizer, nnx.Optimizer):
        return leaves.state()
    nnx.update(optimizer, nnx.state({"opt_state": leaves.state()}))
    optimizer.step[...] = jnp.full_like(optimizer.step[...], leaves.latest_step)
    return optimizer


def _initial_leaves(
    optimizer: Any, params: Any, found: TorchOptimizer, states: Mapping[Keys, LeafState], source: str
) -> "_OptaxLeaves":
    """The optimizer's state before the import. Nothing else holds a new one, so its zeros go as they are replaced."""
    is_nnx = isinstance(optimizer, nnx.Optimizer)
    if isinstance(params, nnx.Pytree):
        params = nnx.state(params, optimizer.wrt if is_nnx else nnx.Param)
    transformation = optimizer.tx if is_nnx else optimizer
    if found.kind == "Adam":
        _refuse_adamax(transformation, params, states, source)
    # Adam's moments always come before the rate, since scaling its gradients would have no effect.
    if states and (found.kind == "SGD" or found.maximizes):
        _refuse_reversed_momentum(transformation, params, found, states, source)
    return _OptaxLeaves(optimizer.opt_state if is_nnx else optimizer.init(params), found.kind, source)


def _recorded_steps(optimizer: TorchOptimizer, file: Any) -> int | None:
    """How many steps the run has taken. SGD keeps no count, but a training checkpoint may."""
    steps = [parameter.step for parameter in optimizer.parameters if parameter.step is not None]
    if steps:
        return max(steps)
    global_step = file.get("global_step") if isinstance(file, dict) else None
    return global_step if isinstance(global_step, int) else None


def _refuse_adamax(transformation: Any, params: Any, states: Mapping[Keys, LeafState], source: str) -> None:
    if found := sorted(map(path_of, adamax_parameters(transformation, params) & states.keys())):
        raise RuleError(
            f"{source}: its optimizer is Adam, and optimizer= is Adamax for {listing(found, 3)}. Adamax keeps the "
            f"largest gradient where Adam keeps the mean square. Use {_EQUIVALENTS['Adam']}."
        )


def _refuse_reversed_momentum(
    transformation: Any, params: Any, found: TorchOptimizer, states: Mapping[Keys, LeafState], source: str
) -> None:
    reversed_keys = reversed_parameters(transformation, params, found.kind, maximizes=found.maximizes)
    if paths := sorted(map(path_of, reversed_keys & states.keys())):
        objective = ", and minimise the negated objective" if found.maximizes else ""
        raise RuleError(
            f"{source}: PyTorch steps against its momentum, and optimizer= would step along it for "
            f"{listing(paths, 3)}. It applies its rate before the momentum, or has the rate's sign reversed. "
            f"Use {_EQUIVALENTS[found.kind]} and a positive rate{objective}, or start from optimizer.init(params)."
        )


class _OptaxLeaves:
    """The leaves of an optax state, while they are being replaced."""

    def __init__(self, state: Any, kind: OptimizerKind, source: str) -> None:
        self._fields = fields_of(state)
        self._leaves, self._structure = jax.tree.flatten(state)
        self._kind, self._source = kind, source
        self._steps: dict[Keys, set[int]] = {}
        self._unfilled: dict[Keys, type] = {}
        self.latest_step = 0

    def state(self) -> Any:
        return jax.tree.unflatten(self._structure, self._leaves)

    def set_moments(self, params: Mapping[Keys, Any], states: Mapping[Keys, LeafState]) -> None:
        jobs, stateless = {}, []
        for at, field in enumerate(self._fields):
            if not field.is_moment(self._kind):
                is_statistic = field.below in params and field.owner_type is not optax.MultiStepsState
                if is_statistic or field.is_other_count():
                    self._unfilled[field.owner] = field.owner_type
            elif field.below in states:
                jobs[at] = self._take_place(at, states[field.below], params.get(field.below))
            elif field.below in params:
                stateless.append(path_of(field.below))
                if self._kind == "Adam":
                    # Zero moments need the bias correction of a first step. A later count makes their steps too long.
                    self._steps.setdefault(field.owner, set()).add(0)
        if states and not jobs:
            raise RuleError(
                f"{self._source}: its optimizer is {self._kind}, and optimizer= has no such state for params. "
                f"Use {_EQUIVALENTS[self._kind]}, and not under optax.flatten."
            )
        if stateless and states:
            warn_of_zero_moments(self._source, sorted(set(stateless)))
        self._warn_of_unfilled()
        for at, array in zip(jobs, place(jobs.values()), strict=True):
            self._leaves[at] = array

    def _take_place(self, at: int, state: LeafState, parameter: Any) -> Job:
        """Drop the zeros of one moment, and say what to read in their place, onto the devices of its parameter."""
        field = self._fields[at]
        moment = state.moments[field.name].astype(self._leaves[at].dtype, f"the {field.name} of {path_of(field.below)}")
        self._steps.setdefault(field.owner, set()).update(state.steps)
        self._leaves[at] = None
        is_placed = isinstance(parameter, jax.Array) and parameter.committed
        return moment, parameter.sharding if is_placed else None

    def _warn_of_unfilled(self) -> None:
        if self._unfilled:
            kinds = sorted({"state" if owner is type(None) else owner.__name__ for owner in self._unfilled.values()})
            warn(f"{self._source} has nothing for optax's {listing(kinds)}, which starts afresh.")

    def set_counts(self, chosen: int | None, recorded: int | None) -> None:
        latest = recorded if chosen is None else chosen
        self.latest_step = latest or 0
        counts = {at: field for at, field in enumerate(self._fields) if field.is_step_count()}
        if latest is None and any(f.owner not in self._unfilled for f in counts.values()):
            raise RuleError(
                f"{self._source} does not say how many steps were taken, so schedules would restart. "
                "Pass step=, the number of steps taken, or step=0 to restart them."
            )
        for at, field in counts.items():
            if field.owner not in self._unfilled:
                count = self._own_count(field) if chosen is None else chosen
                self._leaves[at] = jnp.full_like(self._leaves[at], count)

    def _own_count(self, field: Field) -> int:
        steps = self._steps.get(field.owner)
        if not steps:
            # An Adam that has no parameters has taken no step.
            return 0 if field.owner_type is optax.ScaleByAdamState else self.latest_step
        if len(steps) > 1:
            raise RuleError(
                f"{self._source}: its parameters have taken between {min(steps)} and {max(steps)} steps, and optax "
                "counts one number for them all. Give them separate optimizers with optax.partition, with "
                f"optax.set_to_zero() for frozen ones. To use one count all the same, pass step={max(steps)}."
            )
        return min(steps)
