"""`verify_rules`: import with the rules, run the JAX model, and compare it with what PyTorch recorded.

A port is verified only if all of these hold:

1. The rules import (`port.py`).
2. Run on PyTorch's input (`inputs.py`), the JAX model gives outputs that each stand for one of PyTorch's (`outputs.py`,
   `backbones.py` for a port without the head, or `picked.py` for the user's own choice).
3. With both models in float32, each agrees within a fixed limit (`limits.py`). It is lower if the two programs state
   different epsilons or forms of GELU (`settings.py`).
4. The JAX outputs depend on each tensor that PyTorch read on the way there, unless the user's own rule skips it
   (`tensors.py`, with `twins.py` to find those tensors in the checkpoint).

The search for the first layer that differs only explains a refusal, and has no say in it.
"""

import inspect
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fluximport.checkpoint import Checkpoint, open_checkpoint
from fluximport.dataflow.outline import outline
from fluximport.errors import FluxImportError, RuleError
from fluximport.loading.arguments import checked_reading_options, require_weights
from fluximport.loading.importer import match
from fluximport.meshes import mesh_of
from fluximport.parity.containers import leaves_in
from fluximport.parity.diagnose.first_difference import first_difference
from fluximport.parity.recording import ROOT, RecordedOutput, Recording, TorchRun
from fluximport.parity.trace import recording_of
from fluximport.rules.rule import Rule, checked_rules
from fluximport.targets import Blueprint, Target, target_of
from fluximport.text import listing
from fluximport.verification.backbones import pair_with_backbone, reads_of
from fluximport.verification.inputs import examples_to_try
from fluximport.verification.limits import (
    LIMIT,
    LIMIT_WITH_OTHER_SETTINGS,
    LIMIT_WITH_ROUNDED_CONSTANTS,
    is_inexact,
    relative_error,
)
from fluximport.verification.outputs import ADVICE, Pair, Unpaired, pair_outputs
from fluximport.verification.picked import Paired, Picker, pick
from fluximport.verification.port import Port, import_leaves
from fluximport.verification.settings import contradictions
from fluximport.verification.tensors import TensorAccount
from fluximport.verification.twins import Twins
from fluximport.verification.verdict import Comparison, Verdict, sentence


def verify_rules(
    source: Any,
    rules: Iterable[Rule],
    trace: Mapping[str, Any],
    *,
    like: Any,
    sharding: Any = None,
    outputs: Picker | None = None,
    **reading_options: Any,
) -> Verdict:
    """Import a checkpoint with these rules, run the JAX model, and compare its outputs with PyTorch's.

    Both models compute in float32 at full precision, whatever their dtypes and devices. PyTorch is not needed.

    The port is verified if each of its outputs is within a relative error of 1e-4 of PyTorch's, and if it uses every
    tensor that PyTorch read on the way there. Only your own `skip` excuses a tensor, or a constant of the JAX model
    that has its values. Where a model holds constants that were rounded to 16 bits, the limit rises to at most 3e-3.
    Where the two programs state different epsilons or forms of GELU, it falls to 2e-5.

    Args:
        source: Anything that `open_checkpoint` takes.
        rules: The rules of the import, written by hand or discovered.
        trace: What `record_torch` gave for the PyTorch model with these weights, in eval mode.
        like: A `blueprint` of the JAX model, with the input that PyTorch was given, or with its shapes.
        sharding: As for `import_torch_ckpt`. The model runs on those shards.
        outputs: A function `(ours, theirs) -> (ours, theirs)` that picks what to compare, where the outputs do not
            pair by key or position. It gets both whole outputs, as NumPy arrays in their containers.
        **reading_options: As for `open_checkpoint`.

    Returns:
        A `Verdict`, with `ok` and `error`. A wrong port is no error, even if its rules do not import: print the result.

    Examples:
        >>> import torch
        >>> from flax import linen
        >>> model, x = torch.nn.Linear(4, 4).eval(), torch.randn(3, 4)
        >>> trace = fx.record_torch(model, x)
        >>> fx.verify_rules(model.state_dict(), [], trace, like=fx.blueprint(linen.Dense(4), x.numpy())).ok
        True

        A square weight fits either way round, and only a run shows which is right:

        >>> turned = [fx.edit("", {"weight": [fx.transpose()]})]
        >>> fx.verify_rules(model.state_dict(), turned, trace, like=fx.blueprint(linen.Dense(4), x.numpy())).ok
        False
    """
    recording = recording_of(trace)
    require_verifiable(recording)
    check_arguments(like, outputs)
    with open_checkpoint(source, **checked_reading_options(reading_options)) as checkpoint:
        require_weights(checkpoint)
        target = target_of(like, mesh_of(sharding), only_to_run=True)
        return check(checkpoint, rules, recording, target, outputs=outputs, sharding=sharding)


def check_arguments(like: Any, outputs: Any) -> None:
    """Raise an error unless `like` can be run, and `outputs` can be called."""
    if inspect.isroutine(like):
        raise RuleError("like is a function: pass the blueprint itself, as in like = fx.blueprint(model, x)")
    if not isinstance(like, Blueprint):
        raise RuleError(
            "a verdict runs the model, so it needs an input: pass like=fx.blueprint(model, x), "
            "or fx.blueprint(params, x, call=forward)."
        )
    if outputs is not None and not callable(outputs):
        raise FluxImportError("outputs= is a function, such as lambda ours, theirs: (ours[0], theirs['logits'])")


def require_verifiable(recording: Recording) -> TorchRun:
    """The run that a trace holds, or an error that says how to record one."""
    again = "Record it with this release: trace = fx.record_torch(model.eval(), x)."
    if recording.framework != "torch":
        raise FluxImportError(f"a verdict needs a trace of the PyTorch model, and this is none. {again}")
    if recording.run is None:
        raise FluxImportError(
            "this trace is of version 1, which does not say what tensors PyTorch read, and may have been computed "
            f"in 16 bits. compare_traces still takes it, but a verdict needs a new one. {again}"
        )
    return recording.run


def check(
    checkpoint: Checkpoint,
    rules: Iterable[Rule],
    recording: Recording,
    target: Target,
    *,
    own_rules: Iterable[Rule] | None = None,
    outputs: Picker | None = None,
    sharding: Any = None,
    diagnose: bool = True,
) -> Verdict:
    """`verify_rules` for an open checkpoint and the target of a blueprint.

    Args:
        own_rules: Those of the rules that the user wrote, if not all. Only their skips excuse a tensor.
        diagnose: Whether to run a wrong port again, to find the first layer that differs.
    """
    assert target.example is not None
    run, all_rules = require_verifiable(recording), checked_rules(rules)
    twins = Twins(checkpoint, recording.samples)
    try:
        matching, leaves = import_leaves(checkpoint, all_rules, target, sharding, twins.held_as)
    except RuleError as error:
        return Verdict([f"The rules do not import. {error}"], import_error=error)
    if own_rules is None:
        account = TensorAccount(run, twins, matching, all_rules, matching)
    else:
        own = checked_rules(own_rules)
        account = TensorAccount(run, twins, matching, own, match(checkpoint, own, target))
    checker = _Checker(recording, run, account, outputs)

    filled = {leaf.slot for leaf in matching.leaves if leaf.slot}
    for example in examples_to_try(target.example, run):
        port = Port(target, example, leaves, filled, recording.constants)
        verdict, reads = checker.verdict(port)
        if verdict.compared and all(comparison.ok for comparison in verdict.compared):
            return verdict
    return checker.with_difference(verdict, port, reads, twins.altered) if diagnose else verdict


@dataclass(frozen=True)
class _Checker:
    """All that a verdict rests on, apart from the JAX model's run."""

    recording: Recording
    run: TorchRun
    account: TensorAccount
    picker: Picker | None

    def verdict(self, port: Port) -> tuple[Verdict, int]:
        """The verdict, and a mask of the tensors behind the outputs that it compared."""
        inputs = {key: array.shape for key, array in self.run.inputs.items()}
        try:
            paired = self._pair(port.output)
        except Unpaired as reason:
            problem = sentence(str(reason) if self.picker else f"{reason} {ADVICE}")
            return Verdict([problem], inputs=inputs), reads_of(self.run.output)

        other_settings = list(contradictions(outline(port.widening.program), self.recording, self.run))
        compared, limit = self._compare(port, paired, has_other_settings=bool(other_settings))
        reads = reads_of(paired.their_outputs)
        live = port.slots_behind(paired.our_places)
        tensors = self.account.findings(reads, live, port.constants_behind(paired.our_places))
        verdict = Verdict(
            [*_problems_with_outputs(paired, compared), *tensors.problems],
            compared,
            limit,
            inputs,
            paired.backbone,
            dropped=tensors.dropped,
            unreached_tensors=tensors.unreached,
            unreached_leaves=[slot.path for slot in port.slots if slot not in live],
            notes=[*other_settings, *tensors.notes, *_notes_on_rounding(self._still_rounded(port), compared)],
        )
        return verdict, reads

    def with_difference(self, verdict: Verdict, port: Port, reads: int, altered: Sequence[str]) -> Verdict:
        """The verdict with the first layer that differs, among those whose tensors are in the mask `reads`."""
        program, masks = port.widening.program, self.account.masks_of(port.slots)
        # Single values are noisier than whole outputs, so the search for a layer never uses the lower limit.
        tolerance = max(verdict.limit, LIMIT)
        with port.target.context():
            difference = first_difference(self.recording, reads, program, port.arrays, masks, tolerance, altered)
        # If the outputs do not pair and every layer agrees, the models need not differ at all.
        if difference is None or (difference.module == ROOT and not verdict.compared):
            return verdict
        return replace(verdict, difference=difference)

    def _pair(self, ours: Any) -> Paired:
        if self.picker is not None:
            return pick(self.picker, ours, self.run.output)
        if not any(leaves_in(ours)):
            raise Unpaired("the JAX model returns no array.")

        def is_wanted(output: RecordedOutput) -> bool:
            return not output.reads & self.account.skipped_mask

        backbone = None
        try:
            pairs = pair_outputs(ours, self.run.output, is_wanted)
        except Unpaired:
            found = pair_with_backbone(ours, self.recording, self.run, is_wanted, self.account.imported_mask)
            if found is None:
                raise
            backbone, pairs = found
        return Paired(pairs, [pair.place for pair in pairs], [pair.output for pair in pairs], backbone)

    def _compare(self, port: Port, paired: Paired, *, has_other_settings: bool) -> tuple[list[Comparison], float]:
        """A comparison for each pair, and the limit that they were held to."""
        if has_other_settings:
            return [_comparison(pair, LIMIT_WITH_OTHER_SETTINGS) for pair in paired.pairs], LIMIT_WITH_OTHER_SETTINGS
        compared = [_comparison(pair, LIMIT) for pair in paired.pairs]
        error = max(comparison.error for comparison in compared)
        if not self._still_rounded(port) or not LIMIT < error <= LIMIT_WITH_ROUNDED_CONSTANTS:
            return compared, LIMIT
        limit = self._limit_with_rounded_constants(port, paired)
        return [_comparison(pair, limit) for pair in paired.pairs], limit

    def _still_rounded(self, port: Port) -> list[str]:
        """A few words for each thing in either model that has the rounding of 16 bits."""
        in_jax = [f"{what} in JAX" for what in port.widening.still_rounded]
        return in_jax + [f"{what} in PyTorch" for what in self.run.rounded]

    def _limit_with_rounded_constants(self, port: Port, paired: Paired) -> float:
        if self.run.rounded or port.widening.computes_narrow:
            return LIMIT_WITH_ROUNDED_CONSTANTS
        # A fault in a constant makes it unknown to PyTorch, and that alone must not excuse the fault.
        nudged = self._pair(port.nudged_output())
        effects = [
            relative_error(after.views[0].ours, before.views[0].ours)
            for before, after in zip(paired.pairs, nudged.pairs, strict=True)
        ]
        return min(LIMIT + max(effects), LIMIT_WITH_ROUNDED_CONSTANTS)


def _comparison(pair: Pair, limit: float) -> Comparison:
    errors = [relative_error(view.ours, view.theirs) for view in pair.views]
    error = min(errors)
    view = pair.views[errors.index(error)]
    are_inexact = is_inexact(view.ours) and is_inexact(view.theirs)
    is_ok = error <= limit if are_inexact else np.array_equal(view.ours, view.theirs)
    return Comparison(pair.place, pair.output.name, view.theirs.shape, view.how, error, is_ok)


def _problems_with_outputs(paired: Paired, compared: Sequence[Comparison]) -> Iterator[str]:
    yield from (str(comparison) for comparison in compared if not comparison.ok)
    if not any(view.theirs.any() for pair in paired.pairs for view in pair.views):
        yield "PyTorch's output is empty or all zeros, which shows nothing. Record a trained model."


def _notes_on_rounding(rounded: Sequence[str], compared: Sequence[Comparison]) -> Iterator[str]:
    if rounded and any(comparison.error > LIMIT for comparison in compared):
        yield f"The rounding of 16 bits remains in {listing(rounded, 3)}. Build that in float32 for a closer check."
