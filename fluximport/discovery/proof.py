"""Importing afresh with the written rules, running the model in JAX, and comparing its output with PyTorch's."""

import math
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

from fluximport.checkpoint import Checkpoint
from fluximport.dataflow.execution import as_working
from fluximport.dataflow.views import inside
from fluximport.discovery.evaluation import Evaluator
from fluximport.discovery.landmarks import Landmarks, OutputMatch
from fluximport.discovery.writing.rule_file import RuleFile, Style
from fluximport.errors import Problem, RuleError
from fluximport.loading import import_torch_ckpt, plan_import
from fluximport.parity.closeness import default_rtol
from fluximport.parity.recording import ROOT, Call, Recording
from fluximport.rules.model import Slot
from fluximport.targets import Target
from fluximport.targets.leaves import is_array
from fluximport.targets.trees import as_tree
from fluximport.tensors import is_floating
from fluximport.text import format_shape

_SAMPLE = 97
_SMALL_MODEL = 5_000_000


@dataclass
class Proof:
    matches: list[OutputMatch] = field(default_factory=list)
    problem: str = ""


def import_afresh(
    write: Callable[..., RuleFile], checkpoint: Checkpoint, like: Any, target: Target, evaluator: Evaluator
) -> tuple[RuleFile, dict[Slot, Any]]:
    """The most idiomatic rules under which a user's import gives what the search found, and its leaves."""
    errors = []
    for style in Style:
        try:
            file = write(style)
            # The engine says which leaves it cannot fill, and which plain rules it would question.
            if problems := _problems(file, checkpoint, like):
                missing = {problem.target for problem in problems if problem.kind == "missing"}
                questioned = {problem.source for problem in problems if problem.kind != "missing" and problem.source}
                file = write(style, fresh=missing, spelled_out=questioned)
            return file, _checked_leaves(file, checkpoint, like, target, evaluator)
        except RuleError as error:
            errors.append(error)
    raise errors[0]


def _problems(file: RuleFile, checkpoint: Checkpoint, like: Any) -> Sequence[Problem]:
    try:
        with warnings.catch_warnings(action="ignore"), plan_import(checkpoint, file.rules(), like=like) as plan:
            return plan.problems
    except RuleError as error:
        return error.problems


def _checked_leaves(
    file: RuleFile, checkpoint: Checkpoint, like: Any, target: Target, evaluator: Evaluator
) -> dict[Slot, Any]:
    with warnings.catch_warnings(action="ignore"):
        result = import_torch_ckpt(checkpoint, file.rules(), like=like, missing="keep", progress=False)
    leaves = {slot: entry.leaf for slot, entry in target.slots_of(as_tree(result)).items()}
    for cell, recipe in evaluator.recipes.items():
        if recipe.source is not None:
            found = evaluator.make(cell, recipe)
            got = inside(np.asarray(leaves[cell.slot]), cell.box)
            some = slice(None, None, _SAMPLE if found.size > _SAMPLE**2 else 1)
            rtol = default_rtol(
                got.dtype, *(evaluator.inventory.tensors[p.name].data.dtype for p in recipe.source.pieces())
            )
            if not np.allclose(
                as_working(got.flat[some]), found.flat[some], rtol, rtol * np.abs(found.flat[some]).max(), True
            ):
                raise RuleError(f"they give {cell.name} other values than the search found")
            evaluator.forget()
    return leaves


def compare_outputs(target: Target, leaves: Mapping[Slot, Any], landmarks: Landmarks, tolerance: float) -> Proof:
    slots = [slot for slot in leaves if slot.required]

    def run(weights: list[Any]) -> list[Any]:
        output = target.forward({**leaves, **dict(zip(slots, weights, strict=True))})
        return [leaf for leaf in jax.tree.leaves(as_tree(output)) if is_array(leaf)]

    # Compiling the whole is quicker for a toy. A deep model repeats its operations, and is quicker one at a time.
    is_small = sum(math.prod(slot.shape) for slot in slots) < _SMALL_MODEL
    with target.context(), jax.default_matmul_precision("highest"):
        outputs = (jax.jit(run) if is_small else run)([leaves[slot] for slot in slots])
    arrays = [as_working(leaf) for leaf in outputs if isinstance(leaf.dtype, np.dtype) and is_floating(leaf.dtype)]
    recording = landmarks.recording
    found = [landmarks.match_output(array, tolerance) for array in arrays]
    matches = [match for match in found if match]
    whole = [match for match in matches if match.call in _whole_models(recording)]
    unmatched = [array for array, match in zip(arrays, found, strict=True) if match is None]
    shown = {match.key for match in matches if match.call.module == ROOT}
    theirs = {key: array for call in recording.calls if call.module == ROOT for key, array in call.outputs.items()}
    for array in unmatched:
        if any(key not in shown and array.ndim and other.shape == array.shape for key, other in theirs.items()):
            return Proof(
                matches, f"The JAX model's output {format_shape(array.shape)} differs from PyTorch's. {_AFTER}"
            )
    if whole:
        return Proof(matches)
    if matches:
        return Proof(
            matches,
            f"The JAX model's output is that of {matches[0].name}, and the PyTorch model goes on from there. "
            "Add what is missing, or record only the part that the JAX model stands for.",
        )
    return Proof(matches, f"No output of the JAX model equals one of PyTorch's. {_AFTER}")


_AFTER = "Every weight was confirmed before that, so compare what the two models do after their last layer."


def _whole_models(recording: Recording) -> Iterator[Call]:
    """The model's own call, and that of a backbone: a module of its own class that takes the model's input."""
    roots = [call for call in recording.calls if call.module == ROOT]
    yield from roots
    for call in recording.calls:
        takes_input = any(array is other for root in roots for array in root.inputs[:1] for other in call.inputs)
        has_blocks = (
            any(name.startswith(f"{call.module}.") and name.count(".") > 1 for name in recording.modules)
            if takes_input
            else False
        )
        if has_blocks and "." not in call.module and recording.module(call.module).kind != "Sequential":
            yield call
