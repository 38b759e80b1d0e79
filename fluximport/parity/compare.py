"""Comparing two traces, and finding the first layer that diverges.

`align/` links the modules of the two traces and pairs their outputs. Each pair becomes a row of the report, which
passes or fails by its tolerance. `diagnose/` then looks for the cause of the first row that fails.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from fluximport.errors import FluxImportError
from fluximport.parity.align.false_pairs import UNRELATED, is_mispaired
from fluximport.parity.align.links import ModuleLink, TracedModel
from fluximport.parity.align.module_names import link_modules
from fluximport.parity.align.pairs import NEARBY, OutputPair, pair_up
from fluximport.parity.closeness import check_tolerances, default_rtol
from fluximport.parity.diagnose import layer_hints
from fluximport.parity.diagnose.context_hints import Context, about_surroundings
from fluximport.parity.diagnose.tolerances import Tolerances
from fluximport.parity.recording import ROOT, Recording
from fluximport.parity.report import Report
from fluximport.parity.row import Row
from fluximport.parity.skips import skipped_names
from fluximport.parity.trace import recording_of
from fluximport.patterns import prefixes
from fluximport.rules.engine.resolve import with_default_sizes
from fluximport.rules.rule import Rule, checked_rules
from fluximport.tensors import is_floating
from fluximport.text import listing

_FRAMEWORKS = {"torch": "PyTorch", "flax": "Flax"}


def compare_traces(
    a: Mapping[str, Any],
    b: Mapping[str, Any],
    rules: Rule | Iterable[Rule] = (),
    *,
    names: Mapping[str, str] | None = None,
    rtol: float | None = None,
    atol: float | None = None,
) -> Report:
    """Compare a PyTorch trace with a Flax one, and name the first layer that diverges.

    An output passes if `max|a - b| <= atol + rtol * max|a|`. NaN never passes. To learn whether a port is right, use
    `verify_rules`: this function is for looking closer, and says nothing of the modules that it cannot pair.

    Names pair up through the rules, as the weights did. A `stack` pairs layer `i` with turn `i` of the scan, and a
    `split` or `concat` pairs each part with its share of the features. A module that is called several times is
    compared call by call. Axes are arranged in whichever usual way agrees best, such as channels last. Two modules of
    one name whose outputs are unrelated count as unmatched if the models go on to agree.

    Args:
        a: The trace from `record_torch`, or any dict of arrays.
        b: The trace from `record_flax`, or any dict of arrays.
        rules: The rules of the import. The models' own outputs fail if one model lacks a layer of the other, unless
            `fresh` or `skip` names that layer.
        names: For a PyTorch module, subtree or pattern, its name in the Flax trace, or else in the checkpoint. One
            leading prefix, such as `transformer`, is found without it.
        rtol: The relative tolerance. By default it follows the coarsest dtype so far: 1e-9 for float64, 1e-4 for
            float32, 1e-2 for float16, 5e-2 for bfloat16 and 0 for integers. With the defaults, an epsilon or an
            activation that is provably wrong fails at any size. In float32 and float64 the default also follows
            rounding that grows gradually through a deep model, up to tenfold. If `rtol` or `atol` is given, those
            alone decide.
        atol: The absolute tolerance, which is 0 by default.

    Returns:
        A report with a row for each compared output, the first that diverges, and often the cause.

    Raises:
        FluxImportError: No output of one trace pairs with any of the other. Or a recorded model computed in 16 bits,
            no tolerance was given and nothing differs, which at that precision shows too little.

    Examples:
        >>> report = fx.compare_traces({"fc": [1.0, 2.0], "out": [3.0]}, {"fc": [1.0, 2.0], "out": [3.5]})
        >>> report.ok, report.first, report.compared
        (False, 'out', ['fc', 'out'])
    """
    check_tolerances(rtol=rtol, atol=atol)
    first, second = _pytorch_first(recording_of(a), recording_of(b))
    ours, theirs = TracedModel(first), TracedModel(second)
    rule_list = with_default_sizes(checked_rules(rules))
    links, prefix_note = link_modules(ours, theirs, rule_list, dict(names or {}))
    pairs, reasons = pair_up(first, second, links)

    tolerances = Tolerances(rtol, atol)
    rows = {pair: tolerances.row(pair) for pair in pairs}
    pairs, false_pairs = _without_false_pairs(pairs, rows, tolerances)
    reasons |= dict.fromkeys(false_pairs, "a twin that computes something else")
    layers_differ = _has_unpaired_layers(ours, theirs, pairs)
    if layers_differ and _rules_change_a_layer(ours, pairs, links, rule_list):
        # Where the rules leave out or resize a layer, such as a head, the models' outputs need not have one shape.
        pairs = [pair for pair in pairs if not _is_misshapen_model_output(pair)]
    if not pairs:
        raise FluxImportError(
            f"the traces have nothing to compare. The first has {listing(list(a)) or 'no arrays'}; the second has "
            f"{listing(list(b)) or 'no arrays'}. Pass the rules of the import, or pair the modules with names=."
        )

    context = Context(first, second, _layers_without_twin(ours, pairs))
    with np.errstate(all="ignore"):
        report = _diagnose(pairs, [rows[pair] for pair in pairs], tolerances, context)
        tolerance_note = _tolerance_note(pairs, report, tolerances)
    if report.ok and tolerances.has_defaults:
        _refuse_16_bit_runs(pairs)
    notes = [prefix_note] if prefix_note else []
    if tolerance_note and report.ok:
        notes.append(tolerance_note)
    elif tolerance_note:
        # The fault that the user's tolerance let pass comes before the row that failed, so it is the better hint.
        report = replace(report, hint=tolerance_note)
    notes += _notes_on_traces(pairs, report, first, second)
    notes += _notes_on_unpaired_layers(pairs, context, layers_differ)
    return replace(report, _left_out=_left_out(ours, theirs, pairs, reasons), _notes=notes)


def _pytorch_first(a: Recording, b: Recording) -> tuple[Recording, Recording]:
    return (b, a) if (a.framework, b.framework) == ("flax", "torch") else (a, b)


def _without_false_pairs(
    pairs: Sequence[OutputPair], rows: Mapping[OutputPair, Row], tolerances: Tolerances
) -> tuple[list[OutputPair], list[str]]:
    """The true pairs, and the PyTorch modules that failed only because they share a name with another module."""
    kept: list[OutputPair] = []
    false_pairs = []
    # A pair is judged by the true pairs that follow it, so the last comes first.
    for pair in reversed(pairs):
        if not rows[pair].ok and is_mispaired(pair, kept[::-1], tolerances.passes):
            false_pairs.append(pair.link.a)
        else:
            kept.append(pair)
    return kept[::-1], false_pairs


def _layers_without_twin(a: TracedModel, pairs: Sequence[OutputPair]) -> list[str]:
    paired = {pair.link.a for pair in pairs}
    return [name for name in a.names if name not in paired and a.is_layer(name)]


def _has_unpaired_layers(a: TracedModel, b: TracedModel, pairs: Sequence[OutputPair]) -> bool:
    in_a, in_b = _unpaired(a, b, pairs)
    return any(map(a.is_layer, in_a)) or any(map(b.is_layer, in_b))


def _is_misshapen_model_output(pair: OutputPair) -> bool:
    return pair.link.a == ROOT and pair.output is None


def _rules_change_a_layer(
    a: TracedModel, pairs: Sequence[OutputPair], links: Sequence[ModuleLink], rules: Sequence[Rule]
) -> bool:
    """Whether the rules skip, or resize with steps of their own, a PyTorch layer that was not compared."""
    lone = _layers_without_twin(a, pairs)
    is_resized = any(link.has_steps and link.a in lone for link in links)
    return is_resized or bool(skipped_names([f"{name}.weight" for name in lone], rules))


def _refuse_16_bit_runs(pairs: Sequence[OutputPair]) -> None:
    """The rounding of 16 bits needs a tolerance that also lets a wrong activation or a wrong scale pass."""
    for pair in pairs:
        for module, array in ((pair.a_module, pair.a), (pair.b_module, pair.b)):
            if module.kind and is_floating(array.dtype) and array.dtype.itemsize == 2:
                raise FluxImportError(
                    f"{pair.link.a} was recorded in {array.dtype}, whose rounding can hide a fault. Record it again, "
                    "with the Flax model built in float32 if jax.jit cannot trace it. To compare at this precision, "
                    f"pass rtol={default_rtol(array.dtype)}."
                )


def _diagnose(pairs: Sequence[OutputPair], rows: list[Row], tolerances: Tolerances, context: Context) -> Report:
    """Report the first row that fails, with its likely cause.

    Under the default tolerances, a row that passed fails after all if its activation or epsilon is provably wrong.
    """
    for at, (pair, row) in enumerate(zip(pairs, rows, strict=True)):
        if row.ok and (not tolerances.has_defaults or _begins_elsewhere(pair)):
            continue
        if found := layer_hints.wrong_function(pair, _before(pairs, at)):
            hint, is_before_the_layer = found
            rows[at] = replace(row, problem=row.problem or "wrong function")
            input_agreed = None if pair.input is None else not is_before_the_layer
            return Report(rows, input_agreed, hint)
        if layer_hints.epsilon_shows(pair):
            rows[at] = replace(row, problem=row.problem or "wrong epsilon")
        elif row.ok:
            continue
        elif pair in tolerances.widened:
            return Report(rows, None, layer_hints.ROUNDING)
        input_agreed = _input_agreed(pair, tolerances)
        return Report(rows, input_agreed, _likely_cause(pairs, at, input_agreed, context))
    return Report(rows)


def _likely_cause(pairs: Sequence[OutputPair], at: int, input_agreed: bool | None, context: Context) -> str | None:
    """A hint on the pair at `at`: from the modules around it, or else from its input or its own values."""
    if hint := about_surroundings(pairs[: at + 1], input_agreed, context):
        return hint
    if input_agreed is False:
        return layer_hints.about_input(pairs[at], context.a)
    return layer_hints.about_layer(pairs[at], pairs[max(at - NEARBY, 0) : at + NEARBY])


def _before(pairs: Sequence[OutputPair], at: int) -> Sequence[OutputPair]:
    return pairs[max(at - NEARBY, 0) : at]


def _begins_elsewhere(pair: OutputPair) -> bool:
    """Whether the two layers begin at different points, as a right output from an unrelated input shows."""
    return pair.input is not None and pair.input.error.rank > UNRELATED


def _tolerance_note(pairs: Sequence[OutputPair], report: Report, tolerances: Tolerances) -> str | None:
    """A note on what passed only through a tolerance that grew, or through one of the user's own."""
    if tolerances.has_defaults:
        if not report.ok or not tolerances.widened:
            return None
        return f"From {tolerances.widened[0].link.a} on, the tolerance follows an error that grew as rounding does."
    for at, (pair, row) in enumerate(zip(pairs, report.rows, strict=True)):
        if not row.ok:
            break
        if _begins_elsewhere(pair):
            continue
        found = layer_hints.wrong_function(pair, _before(pairs, at))
        if found or layer_hints.epsilon_shows(pair):
            cause = found[0] if found else layer_hints.about_epsilon(pair)
            return f"The tolerance lets a fault pass at {row.name}. {cause}"
    return None


def _input_agreed(pair: OutputPair, tolerances: Tolerances) -> bool | None:
    """Whether a layer whose output fails still had the right input. It is None if the traces do not tell."""
    if pair.input is None:
        # Inputs of different sizes explain outputs of different sizes.
        both_have_inputs = pair.a_call.inputs and pair.b_call.inputs
        return False if pair.output is None and both_have_inputs else None
    if not tolerances.passes(pair, pair.input):
        return False
    # An input that only just passes may be the whole cause of an output that only just fails.
    return pair.output is None or 3 * pair.input.error.rank <= pair.output.error.rank


def _unpaired(a: TracedModel, b: TracedModel, pairs: Sequence[OutputPair]) -> tuple[list[str], list[str]]:
    """Each side's modules that no pair covers. One PyTorch layer, such as attention, covers all of its twin."""
    paired_in_a, paired_in_b = {pair.link.a for pair in pairs}, {pair.link.b for pair in pairs}
    twins_of_layers = {pair.link.b for pair in pairs if a.is_layer(pair.link.a)}
    in_a = [name for name in a.names if name not in paired_in_a]
    in_b = [name for name in b.names if name not in paired_in_b and twins_of_layers.isdisjoint(prefixes(name))]
    return in_a, in_b


def _left_out(
    a: TracedModel, b: TracedModel, pairs: Sequence[OutputPair], reasons: Mapping[str, str]
) -> dict[str, list[str]]:
    """The modules that were not compared, under headings that say which trace they are in, and why."""
    a_label, b_label = "the first trace", "the second trace"
    if a.recording.framework != b.recording.framework:
        a_label = _FRAMEWORKS.get(a.recording.framework, a_label)
        b_label = _FRAMEWORKS.get(b.recording.framework, b_label)
    in_a, in_b = _unpaired(a, b, pairs)
    return _under_headings(a, in_a, a_label, reasons) | _under_headings(b, in_b, b_label, {})


def _under_headings(
    model: TracedModel, unpaired: Sequence[str], where: str, reasons: Mapping[str, str]
) -> dict[str, list[str]]:
    groups: dict[str, list[str]] = {}
    for name in unpaired:
        if name in model.output_shapes:
            what = "Layers with weights" if model.is_layer(name) and name in model.recording.modules else "Outputs"
            why = f"with {reasons[name]}" if name in reasons else "without a twin"
            groups.setdefault(f"{what} in {where} {why}", []).append(name)
    groups[f"Layers with weights in {where} that were never called"] = model.recording.unreached
    return groups


def _notes_on_traces(pairs: Sequence[OutputPair], report: Report, a: Recording, b: Recording) -> Iterator[str]:
    other_epsilons = [pair.link.a for pair in pairs if layer_hints.epsilons_differ(pair)]
    if names := [name for name in dict.fromkeys(other_epsilons) if name != report.first]:
        yield f"The two sides set another epsilon in {listing(names)}."
    if ROOT not in report.compared and _has_model_output(a) and _has_model_output(b):
        yield "The models' own outputs were not compared, as one model has layers that the other lacks."
    if not report.ok and b.still_rounded:
        yield (
            f"The Flax model holds {listing(b.still_rounded, 3)} in 16 bits. Where PyTorch has more digits, that alone "
            "can give errors near 1e-2. Build the model in float32, or use verify_rules."
        )
    if not report.ok and not a.is_ordered and not b.is_ordered:
        yield "Neither file records an order of execution, so the order is that of the first file's names."


def _has_model_output(recording: Recording) -> bool:
    return any(call.module == ROOT and call.outputs for call in recording.calls)


def _notes_on_unpaired_layers(pairs: Sequence[OutputPair], context: Context, layers_differ: bool) -> Iterator[str]:
    if layers_differ and any(map(_is_misshapen_model_output, pairs)):
        yield "If the port is meant to lack a layer, such as a head, pass rules that say so with fx.skip."
    if len(context.lone) > len({pair.link.a for pair in pairs}):
        yield "Most layers have no twin, so this says little. Pass the rules of the import, or names=."
