"""`discover_rules`: search, write the rules, and prove them."""

import functools
import inspect
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from fluximport.checkpoint import Checkpoint, open_checkpoint
from fluximport.dataflow.unrolled import UnrolledGraph
from fluximport.dataflow.views import View
from fluximport.discovery import doubts
from fluximport.discovery.attempt import Progress
from fluximport.discovery.causes import Diagnosis, is_among
from fluximport.discovery.cells import Cells
from fluximport.discovery.evaluation import Evaluator
from fluximport.discovery.examples import examples_to_try
from fluximport.discovery.inventory import Inventory
from fluximport.discovery.landmarks import Landmarks
from fluximport.discovery.options import Options
from fluximport.discovery.outputs import Outputs
from fluximport.discovery.proof import Proof, compare_outputs, import_afresh
from fluximport.discovery.result import Discovery
from fluximport.discovery.search import Search
from fluximport.discovery.writing.rule_file import RuleFile, Style, write_rules
from fluximport.errors import FluxImportError, RuleError
from fluximport.loading.arguments import checked_reading_options, require_weights
from fluximport.name_groups import fold, folded_name
from fluximport.parity.recording import ROOT
from fluximport.parity.trace import recording_of
from fluximport.progress import count_progress
from fluximport.targets import Blueprint, Target, target_of
from fluximport.tensors import is_floating
from fluximport.text import listing

# The relative error of a token's features that rounding stays below, by the coarsest type that took part.
_TOLERANCES = {"bfloat16": 4e-2, "float16": 5e-3}
_FLOAT32_TOLERANCE = 2e-5


def discover_rules(
    source: Any, trace: Mapping[str, Any], *, like: Any, progress: bool | None = None, **reading_options: Any
) -> Discovery:
    """Find the rules that import a checkpoint into a JAX model, from the values that flow through both models.

    No name has to agree, and PyTorch is not needed.

    Args:
        source: Anything that `open_checkpoint` takes.
        trace: What `record_torch` gave for the PyTorch model with these weights, in eval mode.
        like: A `blueprint` of the JAX model, with the input that PyTorch was given, or with its shapes.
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
    if recording.framework != "torch":
        raise FluxImportError("discovery needs the trace that fx.record_torch gives, which holds each layer's input")
    if not any(call.module == ROOT and call.outputs for call in recording.calls):
        raise FluxImportError(
            "the trace lacks the model's own output, which is the proof. Record without record_only=."
        )
    if inspect.isroutine(like):
        raise RuleError("like is a function: pass the blueprint itself, as in like = fx.blueprint(model, x)")
    if not isinstance(like, Blueprint):
        raise RuleError(
            "discovery runs the model, so it needs an input: pass like=fx.blueprint(model, x), "
            "or fx.blueprint(params, x, call=forward)."
        )
    with open_checkpoint(source, **checked_reading_options(reading_options)) as checkpoint, np.errstate(all="ignore"):
        require_weights(checkpoint)
        inventory, landmarks, target = Inventory(checkpoint, recording), Landmarks(recording), target_of(like)
        searches = []
        for target.example in examples_to_try(like, recording):
            searches.append((*_search(target, inventory, landmarks, progress), target.example))
            if searches[-1][0].progress.settled:
                break
        search, outputs, target.example = searches[-1] if searches[-1][0].progress.settled else searches[0]
        return _conclude(search, outputs, checkpoint, like, target)


def _search(target: Target, inventory: Inventory, landmarks: Landmarks, show: bool | None) -> tuple[Search, Outputs]:
    slots = list(target.entries)
    state = target.initial_values({slot: None for slot in slots if not slot.required and slot.has_initial})
    own = functools.cache(lambda slot: state[slot] if slot in state else target.initial_values({slot: None})[slot])
    leaves = [
        state[slot] if slot in state and not (slot.places and is_floating(slot.dtype)) else View.whole(at, slot.shape)
        for at, slot in enumerate(slots)
    ]
    program, shapes = target.trace()
    graph = UnrolledGraph(program, leaves)
    outputs = Outputs(graph, shapes, landmarks.recording)
    evaluator = Evaluator(graph, Cells(graph, slots), inventory, own)
    dtypes = [*landmarks.dtypes, *inventory.links.rounded, *(slot.dtype for slot in slots if is_floating(slot.dtype))]
    tolerance = max([_FLOAT32_TOLERANCE, *(_TOLERANCES.get(t.name, 0.1 * (t.itemsize < 2)) for t in dtypes)])
    ready = set(landmarks.always_ready)
    for constant in graph.constants.values():
        ready |= landmarks.takers_of(constant, tolerance)
    with count_progress("Matching weights", len(evaluator.cells.all), show) as report:
        search = Search(
            Progress(evaluator, Options(graph, inventory), landmarks, frozenset(ready), outputs.keys), tolerance, report
        )
        search.run()
    return search, outputs


def _conclude(search: Search, outputs: Outputs, checkpoint: Checkpoint, like: Blueprint, target: Target) -> Discovery:
    evaluator, landmarks = search.progress.evaluator, search.progress.landmarks
    recipes, inventory, cells = evaluator.recipes, evaluator.inventory, evaluator.cells.all
    write = functools.partial(write_rules, recipes, inventory, target.model, is_complete=len(recipes) == len(cells))
    file = write(Style.IDIOMATIC)
    if search.difference:
        summary = f"Not proven: {len(recipes)} of the model's {len(cells)} weights have a rule."
        return Discovery(
            False, file, [summary, *Diagnosis(search.difference, evaluator, landmarks, search.tolerance).sentences()]
        )

    tolerance = max(5 * search.tolerance if search.tolerance < 1e-3 else 1.5 * search.tolerance, 3 * search.error)
    open_questions = [*doubts.equal_tensors(recipes, inventory), *doubts.idle_tensors(file.skipped, recipes, inventory)]
    open_questions += outputs.doubts(evaluator.cells)
    if not open_questions:
        open_questions = list(doubts.standing_rivals(search.unrefuted, evaluator, landmarks, tolerance))
    evaluator.forget()
    try:
        file, leaves = import_afresh(write, checkpoint, like, target, evaluator)
    except RuleError as error:
        proof = Proof(problem=f"The weights were found, but the rules for them do not import: {error}")
    else:
        proof = compare_outputs(target, leaves, landmarks, tolerance)
    problems = [*proof.problem.splitlines(), *_gaps(file, evaluator, target)]
    if open_questions:
        problems += [
            "The values in this trace leave a choice open:",
            *(f"- {doubt.text}" for doubt in open_questions[:8]),
        ]
        problems += dict.fromkeys(doubt.advice for doubt in open_questions)
    notes = [f"The JAX model has no use for {_names(file.skipped)}."] if file.skipped else []
    if any(line.comment for line in file.lines):
        notes.append(
            "Some rules hold a size of this model that no shape shows. Read the comments before you use them for a "
            "model of another size."
        )
    notes += _about_epsilons(evaluator.graph, landmarks)
    if problems:
        return Discovery(False, file, ["Not proven.", *problems, *notes])
    agreed, worst = listing([match.name for match in proof.matches], 3), max(match.error for match in proof.matches)
    summary = f"Proven: after a fresh import, the output is PyTorch's {agreed}, with a relative error of {worst:.1e}."
    return Discovery(True, file, [summary, *notes])


def _gaps(file: RuleFile, evaluator: Evaluator, target: Target) -> Iterator[str]:
    used = {cell.slot for cell in evaluator.cells.all}
    if idle := [slot.path for slot in target.entries if slot.required and slot not in used and 0 not in slot.shape]:
        yield (
            f"The model's output does not depend on {_names(idle)}, so no values can place a tensor there. "
            "Run those layers in the blueprint's call, or write their rules by hand."
        )
    # A table that the model computes for itself is confirmed by the outputs. Zeros and ones are only neutral.
    if neutral := [
        cell.name for cell in file.unfilled if np.ptp(evaluator.array(cell).astype(np.float64)) == 0 and cell.size > 1
    ]:
        yield (
            f"The checkpoint has no tensor for {_names(neutral)}. The rules keep the initial values, "
            "with which the layers agree. Remove these from the JAX model to be sure."
        )


def _about_epsilons(graph: UnrolledGraph, landmarks: Landmarks) -> Iterator[str]:
    ours = list(graph.epsilons.values())
    for name, module in landmarks.recording.modules.items():
        if ours and module.epsilon is not None and not is_among(module.epsilon, ours):
            yield (
                f"The epsilon of {name} is {module.epsilon:g} in PyTorch, and the JAX model has {min(ours):g}. "
                "That is too small to show on this input, but make them equal."
            )
            return


def _names(names: list[str]) -> str:
    return listing([folded_name(group) for group in fold(names, str)])
