"""Taking a file's moments through the rules, to the leaves of the model."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from fluximport.checkpoint import Checkpoint, open_checkpoint
from fluximport.checkpoint.names import unwrapped
from fluximport.diagnostics.messages import check, error_of
from fluximport.errors import Problem, RuleError, unsuited, warn
from fluximport.loading.importer import match
from fluximport.optimizers.parameter_names import HOW_TO_NAME, check_names, names_from_order, names_from_shapes
from fluximport.optimizers.torch_state import MOMENTS, Parameter, TorchOptimizer
from fluximport.rules import Rule
from fluximport.rules.model import Slot
from fluximport.rules.steps.arithmetic import BiasSum
from fluximport.rules.values import Mismatch
from fluximport.targets import Target
from fluximport.tensors import LazyTensor, constant
from fluximport.text import listing

Names = Sequence[str | None]
_NEEDS_BLUEPRINT = ("possible_flatten", "possible_shuffle", "unchecked_weight", "unchecked_head_size")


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
    in_whole = {original: name for name, original in whole.original_names.items()}
    full_names = {name: in_whole[original] for name, original in checkpoint.original_names.items()}
    known = full_names | in_whole | {name: name for name in whole}
    if (positions := _names(optimizer, whole, known, names, source)) is None:
        positions = (names_from_order if is_in_model_order else names_from_shapes)(optimizer.parameters, whole, source)
    by_name = dict(zip(positions, optimizer.parameters, strict=True))

    matching = match(checkpoint, rules, target)
    matching = replace(matching, problems=[p for p in matching.problems if _concerns_moments(p, has_weights)])
    trained: dict[str, Parameter] = {}
    for group in matching.tied_groups():
        if found := [p for name in group if (p := by_name.get(full_names[name])) and p.moments]:
            trained |= {name: by_name.get(full_names[name], found[0]) for name in group}
    trained = {name: parameter for name, parameter in trained.items() if parameter.moments}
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

    def moment(name: str, field: str) -> LazyTensor:
        tensor = checkpoint[name]
        return trained[name].moments[field] if name in trained else constant(0, tensor.shape, tensor.dtype)

    states, problems, summed = {}, [], []
    stateless: list[str] = []
    for leaf in matching.leaves:
        parameters = [trained[name] for name in leaf.value.sources() if name in trained]
        if leaf.slot is None or not parameters:
            continue
        try:
            if leaf.value.tensor.dtype.kind == "c" and optimizer.kind == "Adam":
                raise Mismatch("it is complex, and PyTorch's Adam treats the two parts apart, which optax's does not.")
            moments = {
                field: leaf.value.evaluate(partial(moment, field=field), moments=True)
                for field in MOMENTS[optimizer.kind]
            }
        except Mismatch as mismatch:
            problems.append(unsuited(leaf.path, str(mismatch)))
            continue
        steps = {p.step for p in parameters if p.step is not None}
        untrained = [name for name in leaf.value.sources() if name not in trained]
        if untrained and optimizer.kind == "Adam":
            steps.add(0)
        states[leaf.slot] = LeafState(moments, steps)
        stateless += untrained
        if any(isinstance(operation, BiasSum) for operation in leaf.value.operations()):
            summed.append(leaf.path)
    if problems:
        raise error_of(heading, problems)
    if stateless:
        warn_of_zero_moments(source, list(dict.fromkeys(stateless)))
    if summed:
        warn(
            f"{listing(summed, 3)}: each is the sum of two PyTorch biases that both took a step, "
            "so in optax it moves half as fast. Double its rate to match."
        )
    return states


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
