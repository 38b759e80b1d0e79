"""`discover_rules`: search for the weights, write the rules, and have the checker judge them."""

import copy
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import numpy as np

from fluximport.checkpoint import open_checkpoint
from fluximport.dataflow.unrolled import UnrolledGraph
from fluximport.dataflow.views import View
from fluximport.dataflow.widening import widen
from fluximport.discovery.activations import RecordedActivations
from fluximport.discovery.conclusion import Conclusion
from fluximport.discovery.evaluation import Evaluator
from fluximport.discovery.given import apply_given_rules
from fluximport.discovery.inventory import Inventory
from fluximport.discovery.options import Options
from fluximport.discovery.outputs import Outputs
from fluximport.discovery.progress import Progress
from fluximport.discovery.result import Discovery
from fluximport.discovery.search import Search
from fluximport.discovery.weights import ModelWeights
from fluximport.loading.arguments import checked_reading_options, require_weights
from fluximport.parity.trace import recording_of
from fluximport.progress import count_progress
from fluximport.rules.model import Slot
from fluximport.rules.rule import Rule, checked_rules
from fluximport.targets import Target, target_of
from fluximport.tensors import is_floating
from fluximport.verification.checker import check_arguments, require_verifiable
from fluximport.verification.inputs import examples_to_try
from fluximport.verification.limits import LIMIT
from fluximport.verification.picked import Picker
from fluximport.verification.port import trace_model


def discover_rules(
    source: Any,
    trace: Mapping[str, Any],
    *,
    like: Any,
    rules: Iterable[Rule] = (),
    outputs: Picker | None = None,
    progress: bool | None = None,
    **reading_options: Any,
) -> Discovery:
    """Find the rules that import a checkpoint into a JAX model, from the values that flow through both models.

    No name has to agree, and PyTorch is not needed.

    Args:
        source: Anything that `open_checkpoint` takes.
        trace: What `record_torch` gave for the PyTorch model with these weights, in eval mode.
        like: A `blueprint` of the JAX model, with the input that PyTorch was given, or with its shapes.
        rules: Rules of your own. They are kept, and the rest are found.
        outputs: As for `verify_rules`, where the two models' outputs do not pair by key or position.
        progress: Whether to show a progress bar. By default there is one on a terminal.
        reading_options: As for `open_checkpoint`.

    Returns:
        A `Discovery`, with `ok`, `rules` and `save`. A model that cannot be matched is no error: print the result.

    >>> import torch
    >>> from flax import linen
    >>> model, x = torch.nn.Sequential(torch.nn.Linear(4, 4)).eval(), torch.randn(3, 4)
    >>> like = fx.blueprint(linen.Dense(4), x.numpy())
    >>> found = fx.discover_rules(model.state_dict(), fx.record_torch(model, x), like=like)
    >>> found.ok, found.rules
    (True, [linear('0', to='')])
    """
    recording = recording_of(trace)
    run = require_verifiable(recording)
    check_arguments(like, outputs)
    with open_checkpoint(source, **checked_reading_options(reading_options)) as checkpoint, np.errstate(all="ignore"):
        require_weights(checkpoint)
        target = target_of(like)
        given = apply_given_rules(checkpoint, checked_rules(rules), target)
        inventory, activations = Inventory(checkpoint, recording, given), RecordedActivations(recording)
        searches: list[tuple[Search, Target]] = []
        for example in examples_to_try(like, run):
            running = copy.copy(target)
            running.example = example
            searches.append((_search(running, inventory, activations, outputs, progress), running))
            if searches[-1][0].progress.evaluator.recipes:
                break
        # Where no input leads anywhere, the report is about the one that the user gave.
        search, running = max(searches, key=lambda pair: bool(pair[0].progress.evaluator.recipes))
        return Conclusion(search, checkpoint, running, outputs).discovery()


def _search(
    target: Target, inventory: Inventory, activations: RecordedActivations, picker: Picker | None, show: bool | None
) -> Search:
    recording, given = activations.recording, inventory.given
    state = target.initial_values({slot: None for slot in target.entries if not slot.required and slot.has_initial})

    def own_values(slot: Slot) -> Any:
        if slot in given.values:
            tensor = given.values[slot].tensor
            return tensor.read(np.dtype(np.float32)) if is_floating(tensor.dtype) else tensor.read()
        return state[slot] if slot in state else target.initial_values({slot: None})[slot]

    # State that no checkpoint could fill, or that the model may read in Python, is a constant of the program.
    def is_constant(slot: Slot) -> bool:
        is_on_host = not isinstance(target.entries[slot].leaf, jax.Array | jax.ShapeDtypeStruct)
        return (
            slot in state and slot not in given.values and (is_on_host or not (slot.places and is_floating(slot.dtype)))
        )

    slots = [slot for slot in target.entries if not is_constant(slot)]
    program, structure = trace_model(target, state, {slot: _type_of(slot, target) for slot in slots})
    program = widen(program, recording.constants)
    graph = UnrolledGraph(program, [View.whole(number, slot.shape) for number, slot in enumerate(slots)])
    dtypes = [result.dtype for result in program.out_avals]
    outputs = Outputs(graph, structure, dtypes, require_verifiable(recording), picker)
    graph.keep_only(outputs.values)
    evaluator = Evaluator(graph, ModelWeights(graph, slots), inventory, own_values)

    ready = set(activations.always_ready)
    for constant in graph.constants.values():
        ready |= activations.takers_of(constant, LIMIT)
    with count_progress("Matching weights", len(evaluator.weights.all), show) as report:
        search = Search(Progress(evaluator, Options(graph, inventory), activations, outputs, frozenset(ready)), report)
        search.run()
    return search


def _type_of(slot: Slot, target: Target) -> jax.ShapeDtypeStruct:
    """On a mesh with explicit axes, a leaf's sharding is part of its type."""
    sharding = getattr(target.entries[slot].leaf, "sharding", None)
    is_on_mesh = isinstance(sharding, jax.sharding.NamedSharding)
    dtype = jax.dtypes.canonicalize_dtype(slot.dtype)
    return jax.ShapeDtypeStruct(slot.shape, dtype, sharding=sharding if is_on_mesh else None)
