"""Turning what is wrong with a matching into one error that says how to put it right."""

import difflib
import math
from collections import Counter
from collections.abc import Iterator, Sequence

from fluximport.rules.assembly import Leaf
from fluximport.rules.matching import Matching
from fluximport.rules.model import Slot, spellings
from fluximport.rules.prefixes import prefix_advice
from fluximport.rules.problems import as_pattern, error_of, fold, folded_name, summarize
from fluximport.rules.rule import Rule
from fluximport.rules.steps import Step, pad, reshape, take, transpose
from fluximport.text import format_shape

# Looking for a near name takes time in proportion to the model, so only the first groups get one.
_MOST_SUGGESTIONS = 40
_MOST_CANDIDATES = 2000
_FLAX_LEAVES = {
    "kernel": "weight",
    "scale": "weight",
    "embedding": "weight",
    "mean": "running_mean",
    "var": "running_var",
}


def check(
    matching: Matching,
    heading: str,
    *,
    unused: Sequence[str],
    missing: Sequence[Slot],
    others: Sequence[str] = (),
    for_unused: str = "Claim them with a rule, fx.skip them, or pass unused='ignore'",
    for_missing: str = "Fill them with a rule, or keep the model's initial values with fx.fresh or missing='keep'",
) -> None:
    """Raise the error for a matching, if one is due. `unused` and `missing` are those that count against it."""
    misfits = summarize([*matching.problems.errors, *_shape_problems(matching), *others])
    if not (misfits or unused or missing):
        return
    advice = prefix_advice(matching) if unused or missing else None
    sections = {
        "Likely fix:": [advice] if advice else [],
        "These do not fit:": misfits,
        f"Unused tensors ({len(unused)}). {for_unused}:": list(_unused_lines(matching, unused)),
        f"Missing from the file ({len(missing)}). {for_missing}:": list(_missing_lines(missing)),
        "Rules that matched nothing:": [describe_idle_rule(matching, rule) for rule in matching.idle_rules],
    }
    raise error_of(heading, sections)


def _shape_problems(matching: Matching) -> Iterator[str]:
    for leaf in matching.leaves:
        for value in (leaf.value, *leaf.twins):
            if leaf.slot is not None and value.shape != leaf.slot.shape:
                name = value.entries()[0]
                stored = matching.state.entries[name].shape
                becomes = "" if stored == value.shape else f" becomes {format_shape(value.shape)},"
                yield (
                    f"{name} {format_shape(stored)}{becomes} but {leaf.path} is {format_shape(leaf.slot.shape)}. "
                    f"{_shape_fix(leaf._replace(value=value), leaf.slot.shape)}"
                )


def _shape_fix(leaf: Leaf, wanted: tuple[int, ...]) -> str:
    found = leaf.value.shape
    operations = list(leaf.value.operations())
    steps = [operation for operation in operations if isinstance(operation, Step)]
    module, _, tensor = leaf.value.entries()[0].rpartition(".")
    module = as_pattern(module)
    is_stacked = any(repr(operation).startswith("stack") for operation in operations)
    matrix, wanted_matrix = (shape[1:] if is_stacked else shape for shape in (found, wanted))

    def with_step(step: Step) -> str:
        if len(steps) != len(operations):
            return f"the step fx.{step!r}, counting axes before any stack"
        listed = ", ".join(f"fx.{each!r}" for each in (*steps, step))
        return f"fx.layer({module!r}, {{{tensor!r}: ({leaf.keys[-1]!r}, [{listed}])}}) first"

    if is_stacked and found[:1] != wanted[:1] and matrix == wanted_matrix:
        return f"The file has {found[0]} blocks to stack, and the model {wanted[0]}."
    if leaf.keys[-1] == "kernel" and len(matrix) == 2 and matrix[::-1] == wanted_matrix:
        if transpose() in steps:
            return f"If the file stores it as [in, out], as GPT-2 does, add fx.linear({module!r}, stored='in_out')."
        return f"If it is a torch.nn.Linear, use fx.linear({module!r}) with the default stored='out_in'."
    differing = [axis for axis, (a, b) in enumerate(zip(matrix, wanted_matrix, strict=False)) if a != b]
    if len(found) == len(wanted) and len(differing) == 1:
        axis = differing[0]
        size = wanted_matrix[axis]
        step = take(slice(0, size), axis) if size < matrix[axis] else pad(size, axis)
        return f"For a new layer, use fx.fresh. To resize this one, add {with_step(step)}."
    if wanted[1:] == found and wanted[0] > 1:
        return "If the model scans over blocks, join them with fx.stack."
    if math.prod(found) != math.prod(wanted):
        return "Check the model's sizes; for a new layer, use fx.fresh."
    if [size for size in matrix if size != 1] == [size for size in wanted_matrix if size != 1]:
        return f"Add {with_step(reshape(wanted_matrix))}."
    return "The sizes agree: say how the axes map, with layout= on fx.linear, or the step fx.rearrange."


def _as_torch_name(slot: Slot) -> str:
    parent, dot, leaf = spellings(slot.places[0])[-1].rpartition(".")
    return parent + dot + _FLAX_LEAVES.get(leaf, leaf)


def _nearest(name: str, candidates: Sequence[str]) -> str | None:
    return next(iter(difflib.get_close_matches(name, candidates[:_MOST_CANDIDATES], 1, 0.7)), None)


def _unused_lines(matching: Matching, unused: Sequence[str]) -> Iterator[str]:
    entries = matching.state.entries
    missing = {_as_torch_name(slot): slot for slot in reversed(matching.missing)}
    candidates = list(missing)[::-1]
    used = {entries[name].tensor.identity: name for name in entries.keys() - set(unused)} if unused else {}
    for count, group in enumerate(fold(unused, lambda name: f"{name} {entries[name].shape}")):
        name = group[0]
        line = f"{name} {format_shape(entries[name].shape)}{_alike(group)}"
        if name in matching.homeless:
            line += f": it is bound for {matching.homeless[name]}, which the model lacks"
        parent, dot, leaf = matching.destination(name).rpartition(".")
        wanted = parent + dot + _FLAX_LEAVES.get(leaf, leaf)
        if twin := used.get(entries[name].tensor.identity):
            line += f". It is tied to {twin}: say so with fx.tie({name!r}, {twin!r})."
        elif count < _MOST_SUGGESTIONS and (near := _nearest(wanted, candidates)):
            line += f". Did you mean {missing[near].path} {format_shape(missing[near].shape)}?"
        elif name not in matching.homeless:
            line += _claiming_advice(matching, name)
        yield line


def _claiming_advice(matching: Matching, name: str) -> str:
    module, _, leaf = name.rpartition(".")
    if leaf.startswith("running_") or leaf == "num_batches_tracked":
        return f". Use fx.batch_norm({as_pattern(module)!r})."
    if leaf in ("weight_g", "weight_v") or module.endswith("parametrizations.weight"):
        return f". Add fx.weight_norm({as_pattern(module.removesuffix('.parametrizations.weight'))!r})."
    if matching.model is not None and not matching.infer and leaf == "weight":
        return ". Rules are inferred only when like= is an fx.blueprint or an NNX model."
    return ""


def _missing_lines(missing: Sequence[Slot]) -> Iterator[str]:
    for group in fold(missing, lambda slot: f"{slot.path} {slot.shape}"):
        yield f"{group[0].path} {format_shape(group[0].shape)}{_alike([slot.path for slot in group])}"


def _alike(names: Sequence[str]) -> str:
    return "" if len(names) == 1 else f" [{len(names)} alike: {folded_name(names)}]"


def describe_idle_rule(matching: Matching, rule: Rule) -> str:
    names = Counter(as_pattern(f"{name}.")[:-1] for name in (*matching.state.modules(), *matching.unused))
    tail = rule.pattern_text.rpartition("**.")[2]
    depth = tail.count(".") + 1
    known = list(names) if tail == rule.pattern_text else [".".join(name.split(".")[-depth:]) for name in names]
    near = _nearest(tail, list(dict.fromkeys(known)))
    return f"{rule!r}. The nearest name is {near}." if near and near != tail else repr(rule)
