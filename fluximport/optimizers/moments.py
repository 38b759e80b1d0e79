"""Taking a file's moments through the rules, to the leaves of the model.

A moment has its parameter's shape, so it takes the same steps. With `concat(["q", "k"], "qk")` and `linear("qk")`:

    qk/kernel       = transpose(concatenate(q.weight, k.weight))
    its moment mu   = transpose(concatenate(exp_avg of q.weight, exp_avg of k.weight))

A part that PyTorch never trained contributes zeros.
"""

from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from fluximport.checkpoint import Checkpoint, open_checkpoint
from fluximport.checkpoint.names import unwrapped
from fluximport.diagnostics.messages import check, error_of
from fluximport.errors import Problem, RuleError, unsuited, warn
from fluximport.loading.importer import match
from fluximport.optimizers.parameter_names import HOW_TO_NAME, check_names, names_from_order, names_from_shapes
from fluximport.optimizers.torch_state import MOMENTS, OptimizerKind, Parameter, TorchOptimizer
from fluximport.rules import Rule
from fluximport.rules.engine.matching import Leaf, Matching
from fluximport.rules.model import Slot
from fluximport.rules.steps.arithmetic import BiasSum
from fluximport.rules.values import Mismatch, Value
from fluximport.targets import Target
from fluximport.tensors import LazyTensor, constant
from fluximport.text import listing

Names = Sequence[str | None]
_NEEDS_BLUEPRINT = (
    "possible_flatten",
    "possible_shuffle",
    "possible_map",
    "unchecked_weight",
    "unchecked_head_size",
    "unchecked_mesh",
)


class LeafState(NamedTuple):
    moments: dict[str, LazyTensor]
    steps: set[int]


def leaf_states(
    optimizer: TorchOptimizer,
    whole: Checkpoint,
    narrowing: Mapping[str, Any],
    rules: Iterable[Rule],
    target: Target,
    names: Names | None,
    is_in_model_order: bool,
) -> dict[Slot, LeafState]:
    """The state of each leaf that PyTorch has trained. `narrowing` holds `select` and `strip_prefix`."""
    source, has_weights = whole.source, bool(optimizer.key) and len(whole) > 0
    if not has_weights:
        whole = _stand_in_weights(optimizer, names, source)
    checkpoint = open_checkpoint(whole, **narrowing)
    by_name = _parameters_by_name(optimizer, whole, checkpoint, names, is_in_model_order, source)

    matching = match(checkpoint, rules, target)
    matching = replace(matching, problems=[p for p in matching.problems if _concerns_moments(p, has_weights)])
    trained = _trained_parameters(matching, by_name)
    heading = f"Cannot import the optimizer state of {source}."
    entries = matching.state.entries
    check(
        matching,
        heading,
        unused=[name for name in matching.unused if not trained.keys().isdisjoint(entries[name].sources())],
        missing=matching.missing if has_weights else [],
        for_unused="They have optimizer state. Pass the rules and like= of the import, or fx.skip them",
        for_missing="Pass the rules and like= of the import, or mark them with fx.fresh",
    )

    states, problems = {}, []
    for leaf in matching.leaves:
        if leaf.slot is None or trained.keys().isdisjoint(leaf.value.sources()):
            continue
        try:
            states[leaf.slot] = _state_of(leaf.value, optimizer.kind, trained, checkpoint)
        except Mismatch as mismatch:
            problems.append(unsuited(leaf.path, str(mismatch)))
    if problems:
        raise error_of(heading, problems)
    _tell_of_special_leaves([leaf for leaf in matching.leaves if leaf.slot in states], trained, source)
    return states


def _parameters_by_name(
    optimizer: TorchOptimizer,
    whole: Checkpoint,
    narrowed: Checkpoint,
    names: Names | None,
    is_in_model_order: bool,
    source: str,
) -> dict[str, Parameter]:
    """The optimizer's parameters, under the names that the rules see: those of `narrowed`, a part of `whole`."""
    in_whole = {original: name for name, original in whole.original_names.items()}
    full_names = {name: in_whole[original] for name, original in narrowed.original_names.items()}
    # The user may name a parameter in any of these three ways.
    spellings = full_names | in_whole | {name: name for name in whole}
    positions = _names(optimizer, whole, spellings, names, source)
    if positions is None and is_in_model_order:
        positions = names_from_order(optimizer.parameters, whole, source)
    elif positions is None:
        positions = names_from_shapes(optimizer.parameters, whole, source)
    by_full_name = dict(zip(positions, optimizer.parameters, strict=True))
    return {name: by_full_name[full] for name, full in full_names.items() if full in by_full_name}


def _trained_parameters(matching: Matching, by_name: Mapping[str, Parameter]) -> dict[str, Parameter]:
    """The parameters that have moments. The optimizer knows a tied weight by one name, and it serves them all."""
    trained = {}
    for group in matching.tied_groups():
        with_moments = [by_name[name] for name in group if name in by_name and by_name[name].moments]
        if not with_moments:
            continue
        for name in group:
            parameter = by_name.get(name, with_moments[0])
            if parameter.moments:
                trained[name] = parameter
    return trained


def _state_of(
    value: Value, kind: OptimizerKind, trained: Mapping[str, Parameter], weights: Mapping[str, LazyTensor]
) -> LeafState:
    """The moments of the leaf that `value` makes, and how many steps its parts have taken."""
    if value.tensor.dtype.kind == "c" and kind == "Adam":
        raise Mismatch("it is complex, and PyTorch's Adam treats the two parts apart, which optax's does not.")

    def moment(name: str, field: str) -> LazyTensor:
        if name in trained:
            return trained[name].moments[field]
        return constant(0, weights[name].shape, weights[name].dtype)

    moments = {field: value.evaluate(partial(moment, field=field), moments=True) for field in MOMENTS[kind]}
    steps = set()
    for name in value.sources():
        if name not in trained:
            if kind == "Adam":
                steps.add(0)
        elif (step := trained[name].step) is not None:
            steps.add(step)
    return LeafState(moments, steps)


def _tell_of_special_leaves(leaves: Sequence[Leaf], trained: Container[str], source: str) -> None:
    """The state of these leaves is right. The warnings say what their user may not expect of the next steps."""
    untrained = [name for leaf in leaves for name in leaf.value.sources() if name not in trained]
    if untrained:
        warn_of_zero_moments(source, list(dict.fromkeys(untrained)))
    summed = [leaf.path for leaf in leaves if any(isinstance(each, BiasSum) for each in leaf.value.operations())]
    if summed:
        warn(
            f"{listing(summed, 3)}: each is the sum of two PyTorch biases that both took a step, "
            "so in optax it moves half as fast. Double its rate to match."
        )


def _concerns_moments(problem: Problem, has_weights: bool) -> bool:
    """False for what only the import of the weights had to settle."""
    if problem.kind == "layout":
        # Moments take the same steps as their parameters, whose import has had the blueprint to check those against.
        return problem.facts["cause"] not in _NEEDS_BLUEPRINT
    if problem.kind == "idle_rule":
        # A file of the optimizer alone has no tensor for a frozen parameter.
        return has_weights
    return problem.kind != "lost_statistics"


def warn_of_zero_moments(source: str, names: Sequence[str]) -> None:
    warn(f"{source} has no optimizer state for {listing(names)}, whose moments start at zero.")


def _stand_in_weights(optimizer: TorchOptimizer, names: Names | None, source: str) -> Checkpoint:
    """A file with an optimizer alone has no state dict, but its moments have the weights' shapes."""
    given = _given_names(optimizer, names, source)
    if not given:
        raise RuleError(f"{source}: it holds no weights to name the optimizer's parameters by. {HOW_TO_NAME}")
    pairs = zip(given[0], optimizer.parameters, strict=True)
    return open_checkpoint({name: next(iter(p.moments.values())) for name, p in pairs if name and p.moments})


def _given_names(optimizer: TorchOptimizer, names: Names | None, source: str) -> list[Names]:
    """The lists of names on offer, the file's own first."""
    count = len(optimizer.parameters)
    if names is not None and len(names) != count:
        raise RuleError(f"{source}: its optimizer has {count} parameters, and names= has {len(names)}. {HOW_TO_NAME}")
    in_file = [parameter.name for parameter in optimizer.parameters]
    return [*([in_file] if None not in in_file else []), *([] if names is None else [names])]


def _names(
    optimizer: TorchOptimizer, whole: Checkpoint, known: Mapping[str, str], names: Names | None, source: str
) -> Names | None:
    """The name at each position, if the file or the caller gives them."""

    def resolve(name: str) -> str:
        return known.get(name) or known.get(unwrapped(name)) or unwrapped(name).removeprefix("module.")

    offers = [[name and resolve(name) for name in offer] for offer in _given_names(optimizer, names, source)]
    if not offers:
        return None
    # The file's names may be those of a submodule, which only names= can place.
    chosen = next((offer for offer in offers if all(name in whole for name in offer)), offers[-1])
    check_names(optimizer.parameters, chosen, whole, source)
    return chosen
