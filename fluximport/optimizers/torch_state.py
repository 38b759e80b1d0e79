"""Finding a PyTorch optimizer's state in a file, and telling which optimizer it is."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from fluximport.checkpoint.weights import children, dotted
from fluximport.errors import CheckpointError, RuleError, warn
from fluximport.tensors import LazyTensor
from fluximport.text import listing

OptimizerKind = Literal["Adam", "SGD"]
MOMENTS: dict[OptimizerKind, dict[str, str]] = {
    "Adam": {"mu": "exp_avg", "nu": "exp_avg_sq"},
    "SGD": {"trace": "momentum_buffer"},
}
# A file does not name its optimizer, but each has a state entry or a setting that no other has.
_DISTINCTIVE_KEYS = {
    "max_exp_avg_sq": "Adam with amsgrad",
    "mu_product": "NAdam",
    "momentum_decay": "NAdam",
    "exp_inf": "Adamax",
    "acc_delta": "Adadelta",
    "rho": "Adadelta",
    "square_avg": "RMSprop",
    "centered": "RMSprop",
    "lr_decay": "Adagrad",
    "lambd": "ASGD",
    "etas": "Rprop",
    "beta2_decay": "Adafactor",
    "clip_threshold": "Adafactor",
    "history_size": "LBFGS",
    "ns_steps": "Muon",
    "trust_clip": "LAMB",
    "trust_coeff": "LARS",
}


@dataclass(frozen=True)
class Parameter:
    """One position in `param_groups`."""

    group: int
    name: str | None
    moments: Mapping[str, LazyTensor]
    step: int | None

    @property
    def shape(self) -> tuple[int, ...] | None:
        return next((moment.shape for moment in self.moments.values()), None)


@dataclass(frozen=True)
class TorchOptimizer:
    key: str
    kind: OptimizerKind
    parameters: list[Parameter]
    maximizes: bool


def holds_optimizer(tree: Any) -> bool:
    return next(_optimizers(tree, ()), None) is not None


def find_optimizer(tree: Any, source: str, key: str | None) -> TorchOptimizer:
    if any(isinstance(section, dict) and "zero_stage" in section for _, section in children(tree)):
        raise CheckpointError(
            f"{source}: it holds one rank's flat slice of a DeepSpeed ZeRO optimizer, which cannot be imported. "
            "Start from optimizer.init(params) instead."
        )
    found = dict(_optimizers(tree, ()))
    if not found:
        raise CheckpointError(f"{source}: it holds no optimizer state (a dict of 'state' and 'param_groups')")
    chosen = [path for path in found if key is None or path == key or path.startswith(f"{key}.")]
    if len(chosen) != 1:
        raise CheckpointError(
            f"{source}: its optimizers are {listing([repr(path) for path in found])}. Pick one with optimizer_key=."
        )
    try:
        return _parse(chosen[0], found[chosen[0]], source)
    except (AttributeError, KeyError, TypeError, ValueError, IndexError) as error:
        raise CheckpointError(f"{source}: its optimizer state is not laid out as PyTorch's is ({error!r})") from error


def _optimizers(node: Any, path: tuple[Any, ...]) -> Iterator[tuple[str, Any]]:
    if isinstance(node, dict) and {"state", "param_groups"} <= node.keys():
        yield dotted(path), node
        return
    if isinstance(node, dict) and (nested := _unflattened(node)) is not None:
        yield dotted(path), nested
        return
    for key, child in children(node):
        yield from _optimizers(child, (*path, key))


def _unflattened(node: dict[Any, Any]) -> dict[str, Any] | None:
    """Undo `flatten_optimizer_state_dict`, whose keys are `state.NAME.exp_avg` and `param_groups.NAME.lr`."""
    sections: dict[str, dict[str, dict[str, Any]]] = {"state": {}, "param_groups": {}}
    for key, value in node.items():
        section, _, rest = key.partition(".") if isinstance(key, str) else ("", "", "")
        name, _, entry = rest.rpartition(".")
        if section in sections and name:
            sections[section].setdefault(name, {})[entry] = value
    if not any("lr" in settings for settings in sections["param_groups"].values()):
        return None
    groups = [settings | {"params": [name], "param_names": None} for name, settings in sections["param_groups"].items()]
    return {"state": sections["state"], "param_groups": groups}


def _parse(key: str, optimizer: Any, source: str) -> TorchOptimizer:
    groups = [group for _, group in children(optimizer["param_groups"])]
    # A distributed checkpoint turns the positions that are the state's keys into text.
    state = {str(identifier): own for identifier, own in children(optimizer["state"])}
    if len(state) != len(optimizer["state"]):
        raise ValueError("two entries of its state have one key")
    kind = _kind(groups, state, source)
    maximizes = any(group.get("maximize") for group in groups)
    if maximizes:
        warn(
            f"{source}: its optimizer has maximize=True, so its moments are those of the negated gradient. "
            "In optax, minimise the negated objective; do not negate the rate."
        )
    parameters = []
    for number, group in enumerate(groups):
        for identifier, name in zip(group["params"], _names_in(group), strict=True):
            own = state.get(str(identifier), {})
            moments = _moments_in(own, kind, identifier)
            parameters.append(Parameter(number, name, moments, _step_in(own, group) if moments else None))
    _refuse_unlisted_state(groups, state, source)
    return TorchOptimizer(key, kind, parameters, maximizes)


def _names_in(group: Mapping[str, Any]) -> list[str | None]:
    """A group lists its parameters by number. Some also name them, and a distributed checkpoint lists them by name."""
    if group.get("param_names"):
        return list(group["param_names"])
    return [identifier if isinstance(identifier, str) else None for identifier in group["params"]]


def _moments_in(own: Mapping[str, Any], kind: OptimizerKind, identifier: object) -> dict[str, LazyTensor]:
    """One parameter's moments, under optax's names. A parameter that never had a gradient has none."""
    moments = {field: own[entry] for field, entry in MOMENTS[kind].items() if own.get(entry) is not None}
    shapes = {moment.shape for moment in moments.values()}
    if moments and (len(shapes) > 1 or len(moments) < len(MOMENTS[kind])):
        raise ValueError(f"the moments of parameter {identifier} do not agree")
    return moments


def _step_in(own: Mapping[str, Any], group: Mapping[str, Any]) -> int | None:
    step = own.get("step", group.get("step"))
    return None if step is None else int(np.asarray(step).item())


def _refuse_unlisted_state(groups: list[Any], state: Mapping[str, Any], source: str) -> None:
    listed = {str(identifier) for group in groups for identifier in group["params"]}
    if unlisted := [identifier for identifier, own in state.items() if own and identifier not in listed]:
        raise CheckpointError(
            f"{source}: its optimizer has state for {listing(unlisted)}, which no entry of param_groups lists, "
            "so that state would reach no parameter."
        )


def _kind(groups: list[Any], state: Mapping[Any, Any], source: str) -> OptimizerKind:
    name = _optimizer_name(groups, state)
    if name == "Adam":
        return "Adam"
    if name == "SGD":
        return "SGD"
    raise RuleError(
        f"{source}: its optimizer is {name}, whose state has no equivalent in optax that fluximport can fill. "
        "It imports Adam, AdamW and SGD with momentum. Start from optimizer.init(params) instead."
    )


def _optimizer_name(groups: list[Any], state: Mapping[Any, Any]) -> str:
    """Which optimizer keeps these entries for each parameter, and has these settings."""
    entries = {entry for own in state.values() for entry, value in own.items() if value is not None} - {"step"}
    settings = set().union(*groups)
    for key, name in _DISTINCTIVE_KEYS.items():
        if key in entries | settings:
            return name
    has_not_stepped = not entries
    if entries == set(MOMENTS["Adam"].values()) or (has_not_stepped and "betas" in settings):
        return _variant_of_adam(groups, settings)
    if entries <= {"momentum_buffer"}:
        return "SGD with dampening" if any(group.get("dampening") for group in groups) else "SGD"
    return f"one that keeps {listing(sorted(map(str, entries)))}"


def _variant_of_adam(groups: list[Any], settings: set[str]) -> str:
    """Several optimizers keep Adam's two moments, and differ only in their settings."""
    for group in groups:
        if not group.get("correct_bias", group.get("bias_correction", True)):
            return "Adam without bias correction"
    # PyTorch's Adam always has the setting `amsgrad`. Those of other libraries have none of PyTorch's usual ones.
    is_from_pytorch = bool(settings & {"foreach", "maximize", "decoupled_weight_decay"})
    if "amsgrad" in settings or not is_from_pytorch:
        return "Adam"
    return "RAdam" if "weight_decay" in settings else "SparseAdam"
