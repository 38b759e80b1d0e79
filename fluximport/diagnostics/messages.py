"""Turning what is wrong with a matching into one error that says how to put it right."""

import math
from collections.abc import Iterator, Sequence

from fluximport.diagnostics.fixes import likely_fix
from fluximport.diagnostics.near_names import describe_idle_rule, nearest_missing
from fluximport.name_groups import fold, folded_name, summarize
from fluximport.rules.engine.assembly import Leaf
from fluximport.rules.engine.matching import Matching
from fluximport.rules.model import Kind, Slot
from fluximport.rules.patterns import as_pattern, for_every_block, join, prefixes
from fluximport.rules.problems import error_of
from fluximport.rules.steps.arithmetic import Stack
from fluximport.rules.steps.resize import pad, take
from fluximport.rules.steps.step import Step, reshape, transpose
from fluximport.text import format_shape

# Looking for a near name takes time in proportion to the model, so only the first groups get one.
_MOST_SUGGESTIONS = 40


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
    misfits = summarize([*matching.problems.errors, *_shape_problems(matching), *_lost_scales(matching), *others])
    if not (misfits or unused or missing):
        return
    advice = likely_fix(matching) if unused or missing else None
    sections = {
        "Likely fix:": [advice] if advice else [],
        "These do not fit:": misfits,
        f"Unused tensors ({len(unused)}). {for_unused}:": list(_unused_lines(matching, unused)),
        f"Missing from the file ({len(missing)}). {for_missing}:": list(_missing_lines(matching, missing)),
        "Rules that matched nothing:": [describe_idle_rule(matching, rule) for rule in matching.idle_rules],
    }
    raise error_of(heading, sections)


def _lost_scales(matching: Matching) -> Iterator[str]:
    """An 8-bit weight means nothing without the scales beside it, so `unused=` may not drop those."""
    unused = set(matching.unused)
    for name in matching.unused:
        weight = matching.state.entries.get(join(name.rpartition(".")[0], "weight"))
        if weight and weight.tensor.dtype.itemsize == 1 and weight.name not in unused and not name.endswith("bias"):
            yield (
                f"{name} is unused, and may hold the scale of the {weight.tensor.dtype.name} weight beside it. "
                "Import it too, or dequantize in PyTorch first. To drop it all the same, fx.skip it."
            )


def _shape_problems(matching: Matching) -> Iterator[str]:
    first_needing: dict[str, str] = {}
    for leaf in matching.leaves:
        for value in (leaf.value, *leaf.twins):
            if leaf.slot is not None and value.shape != leaf.slot.shape:
                name = value.entries()[0]
                stored = matching.state.entries[name].shape
                becomes = "" if stored == value.shape else f" becomes {format_shape(value.shape)},"
                fix = _shape_fix(leaf._replace(value=value), leaf.slot.shape, is_convolution=len(stored) > 2)
                # Each fix is given once, but on every line that will be folded into one.
                pattern = for_every_block(name)
                is_first = first_needing.setdefault(fix, pattern) == pattern
                yield (
                    f"{name} {format_shape(stored)}{becomes} but {leaf.path} is {format_shape(leaf.slot.shape)}."
                    + f" {fix}" * is_first
                )


def _shape_fix(leaf: Leaf, wanted: tuple[int, ...], *, is_convolution: bool) -> str:
    found = leaf.value.shape
    operations = list(leaf.value.operations())
    steps = [operation for operation in operations if isinstance(operation, Step)]
    module, _, tensor = leaf.value.entries()[0].rpartition(".")
    module = as_pattern(module)
    is_stacked = any(isinstance(operation, Stack) for operation in operations)
    matrix, wanted_matrix = (shape[1:] if is_stacked else shape for shape in (found, wanted))

    def with_step(step: Step) -> str:
        if len(steps) != len(operations):
            return f"the step fx.{step!r}, counting axes before any stack"
        listed = ", ".join(f"fx.{each!r}" for each in (*steps, step))
        return f"fx.layer({module!r}, {{{tensor!r}: ({leaf.keys[-1]!r}, [{listed}])}}) first"

    if isinstance(stack := leaf.value.operation, Stack):
        entry = list(found)
        count = entry.pop(stack.axis)
        for axis in range(len(found)):
            if (*entry[:axis], count, *entry[axis:]) == wanted:
                return f"If the model scans over axis {axis}, pass axis={axis} to fx.stack."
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
        # A layer's inputs follow from what the model is given, so resizing them would only hide a mistake.
        if leaf.keys[-1] == "kernel" and axis == len(matrix) - 2 and (len(matrix) == 2 or is_convolution):
            layout = " Flax's convolutions take channels last, so PyTorch's input needs a transpose." * is_convolution
            return (
                f"The model's layer has {size} inputs, and the file's {matrix[axis]}. Check what the model is given."
                f"{layout} For a new layer, use fx.fresh."
            )
        step = take(slice(0, size), axis) if size < matrix[axis] else pad(size, axis)
        return f"For a new layer, use fx.fresh. To resize this one, add {with_step(step)}."
    if wanted[1:] == found and wanted[0] > 1:
        return "If the model scans over blocks, join them with fx.stack."
    if math.prod(found) != math.prod(wanted):
        return "Check the model's sizes; for a new layer, use fx.fresh."
    if [size for size in matrix if size != 1] == [size for size in wanted_matrix if size != 1]:
        return f"Add {with_step(reshape(wanted_matrix))}."
    return "The sizes agree: say how the axes map, with fx.attention, layout= on fx.linear, or fx.rearrange."


def _unused_lines(matching: Matching, unused: Sequence[str]) -> Iterator[str]:
    entries = matching.state.entries
    used = {entries[name].tensor.identity: name for name in entries.keys() - set(unused)} if unused else {}
    for count, group in enumerate(fold(unused, lambda name: f"{name} {entries[name].shape}")):
        name = group[0]
        line = f"{name} {format_shape(entries[name].shape)}{_alike(group)}"
        if name in matching.homeless:
            line += f": it is bound for {matching.homeless[name]}, which the model lacks"
        if twin := used.get(entries[name].tensor.identity):
            line += f". It is tied to {twin}: say so with fx.tie({name!r}, {twin!r})."
        elif advice := _claiming_advice(matching, name):
            line += f". {advice}"
        elif count < _MOST_SUGGESTIONS and (slot := nearest_missing(matching, name)):
            line += f". Did you mean {slot.path} {format_shape(slot.shape)}?"
        yield line


def _claiming_advice(matching: Matching, name: str) -> str | None:
    module, _, leaf = name.rpartition(".")
    model, destination = matching.model, matching.destination(name)
    if name not in matching.homeless and (leaf.startswith("running_") or leaf == "num_batches_tracked"):
        return None if matching.infer else f"Use fx.batch_norm({as_pattern(module)!r})."
    if f"{module}.weight_orig" in matching.state.entries or f"{module}.0._u" in matching.state.entries:
        return "It is spectrally normalised or pruned: remove that in PyTorch before saving, or use fx.layer."
    if leaf in ("weight_g", "weight_v") or module.endswith("parametrizations.weight"):
        return f"Add fx.weight_norm({as_pattern(module.removesuffix('.parametrizations.weight'))!r})."
    if model is None:
        return None
    parent = destination.rpartition(".")[0]
    layers = (model.layer_at(path) for path in prefixes(parent))
    if leaf == "weight" and any(layer and layer.kind is Kind.ATTENTION for layer in layers):
        return "The model has an attention layer here: name its projections in fx.attention."
    if not matching.infer and name not in matching.homeless and leaf == "weight" and model.find(parent):
        return "No rule claims it, and rules are inferred only where like= is an fx.blueprint or an NNX model."
    return None


def _missing_lines(matching: Matching, missing: Sequence[Slot]) -> Iterator[str]:
    for group in fold(missing, lambda slot: f"{slot.path} {slot.shape}"):
        line = f"{group[0].path} {format_shape(group[0].shape)}{_alike([slot.path for slot in group])}"
        owner = matching.model and matching.model.layer_at(".".join(group[0].places[0][:-2]))
        if owner and owner.kind is Kind.WEIGHT_NORM:
            line += ". PyTorch's length and direction are merged into one kernel, so drop the nnx.WeightNorm wrapper."
        yield line


def _alike(names: Sequence[str]) -> str:
    return "" if len(names) == 1 else f" [{len(names)} alike: {folded_name(names)}]"
