"""Advice for a tensor that does not have the shape of its leaf.

The two shapes suggest a cause. For a leaf [4, 8]:

    [8, 4]       a linear layer that is the other way round
    [6, 8]       a table with spare rows, or a layer of another width
    [8]          a block that was not stacked
    [4, 1, 8]    an axis of size 1 too many

Where a rule would mend it, that rule is run on the leaf's own tensors first, and is offered only if it does.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property

from fluximport.patterns import as_pattern, is_plain
from fluximport.rules import Rule, Step
from fluximport.rules.engine.matching import Leaf, Matching
from fluximport.rules.engine.pipeline import match
from fluximport.rules.layers.custom import layer
from fluximport.rules.layers.linear import linear
from fluximport.rules.moves import stack
from fluximport.rules.steps.resize import pad, take
from fluximport.rules.steps.step import reshape, transpose
from fluximport.tensors.shapes import Shape

DISCOVERY_HINT = "Shapes cannot show which is right: fx.discover_rules finds it from a run in PyTorch."
_CHECK_SIZES = "Check the model's sizes."
_NEW_LAYER = "For a new layer, use fx.fresh."
# A table for a grid may also have rows for a class token and a few registers.
_MOST_EXTRA_TOKENS = 9


def fills(matching: Matching, leaf: Leaf, rules: Sequence[Rule]) -> bool:
    """Whether these rules, run on the leaf's own tensors, give it its shape."""
    tensors = {name: matching.tensors[name] for name in leaf.value.sources()}
    trial = match(replace(matching.request, tensors=tensors, rules=rules))
    return any(new.slot is leaf.slot and new.slot and new.value.shape == new.slot.shape for new in trial.leaves)


class ShapeAdvice:
    """What to do about each misshapen leaf of one matching."""

    def __init__(self, matching: Matching, *, is_export: bool) -> None:
        self._matching = matching
        self._rules = matching.request.rules
        self._is_export = is_export

    def about(self, leaf: Leaf, wanted: Shape) -> str:
        found = leaf.value.shape
        if leaf.positions and (advice := self._about_stack(leaf, wanted)):
            return advice
        # One block of a stack has the shape that its rule gave it.
        block, wanted_block = found[len(leaf.positions) :], wanted[len(leaf.positions) :]
        if len(block) == 2 and block[::-1] == wanted_block and (advice := self._about_transposed(leaf)):
            return advice
        differing = [axis for axis, (a, b) in enumerate(zip(block, wanted_block, strict=False)) if a != b]
        if len(found) == len(wanted) and len(differing) == 1:
            return self._about_length(leaf, block, differing[0], wanted_block[differing[0]])
        return self._about_axes(leaf, wanted)

    def _about_stack(self, leaf: Leaf, wanted: Shape) -> str | None:
        found, outermost = leaf.value.shape, leaf.positions[-1].rule
        for axis in range(len(found)):
            other = stack(outermost.pattern.text, outermost.to.text, axis=axis)
            if fills(self._matching, leaf, [other if rule is outermost else rule for rule in self._rules]):
                return f"If the model scans over axis {axis}, pass axis={axis} to fx.stack."
        if found[:1] != wanted[:1] and found[1:] == wanted[1:]:
            return f"The file has {found[0]} blocks to stack, and the model {wanted[0]}."
        return None

    def _about_transposed(self, leaf: Leaf) -> str | None:
        was_transposed = transpose() in leaf.value.operations()
        for name, to in _ways_to_name(leaf):
            rule = linear(name, to=to, stored="in_out" if was_transposed else "out_in", leaf=leaf.keys[-1])
            if fills(self._matching, leaf, [rule, *self._rules]):
                if was_transposed:
                    return f"If the file stores it as [in, out], as GPT-2 does, add {rule.call.advice()}."
                return f"If it is a torch.nn.Linear, add {rule.call.advice()}."
        return None

    def _about_axes(self, leaf: Leaf, wanted: Shape) -> str:
        """Advice where the shapes differ in rank, or in more than one axis."""
        found, stacks = leaf.value.shape, len(leaf.positions)
        if wanted[1:] == found and wanted[0] > 1:
            return "If the model scans over blocks, join them with fx.stack."
        if math.prod(found) != math.prod(wanted):
            return _CHECK_SIZES if self._is_export else f"{_CHECK_SIZES} {_NEW_LAYER}"
        differs_in_unit_axes = _squeezed(found[stacks:]) == _squeezed(wanted[stacks:])
        if differs_in_unit_axes and (rule := self._with_step(leaf, reshape(wanted[stacks:]))):
            return f"Add {rule} first."
        return "The sizes agree: say how the axes map, with layout= on fx.linear, or with fx.rearrange."

    def _about_length(self, leaf: Leaf, block: Shape, axis: int, new_size: int) -> str:
        """Advice where the shapes differ only in the length of one axis."""
        if self._is_export:
            return (
                "If training changed its size, pass resize=True to fx.export_torch_ckpt. For a tensor that is fused, "
                "or overlaps another, use a resized template instead."
            )
        size = block[axis]
        is_input = self._is_input_axis(leaf, block, axis)
        is_only_input = is_input and len(self._misshapen) == 1
        if new_size > size > 0 and new_size / size == self._common_ratio and not is_only_input:
            return (
                f"The file has 1/{new_size // size} of each tensor that differs. If it is one tensor-parallel part, "
                "open them all with parts=. Otherwise check the model's sizes."
            )
        if is_input:
            return _about_inputs(block, size, new_size)
        if leaf.keys[-1] not in ("kernel", "bias") and (advice := self._about_table(leaf, block, axis, new_size)):
            return advice
        return self._about_resizing(leaf, axis, size, new_size)

    def _about_table(self, leaf: Leaf, block: Shape, axis: int, new_size: int) -> str | None:
        size = block[axis]
        is_bare = leaf.value.entries()[0].rpartition(".")[2] not in ("weight", "bias")
        if _are_grids(size, new_size) or (is_bare and len(block) > 2):
            return (
                "If it is a table of positions for another grid or length, interpolate it in fx.apply: "
                "cutting or padding would put its rows in the wrong places. To start it anew, use fx.fresh."
            )
        if new_size > size or self._inputs_differ:
            return None
        # A vocabulary is padded at its end, and some tables of positions have an offset at their start.
        first_rows = self._with_step(leaf, take(slice(0, new_size), axis))
        last_rows = self._with_step(leaf, take(slice(size - new_size, None), axis))
        if first_rows is None or last_rows is None:
            return f"{_CHECK_SIZES} {_NEW_LAYER}"
        return (
            f"{_NEW_LAYER} If the spare rows come last, as padding does, add {first_rows} first. "
            f"If they come first, as with the offset of RoBERTa's positions, add {last_rows} first. {DISCOVERY_HINT}"
        )

    def _about_resizing(self, leaf: Leaf, axis: int, size: int, new_size: int) -> str:
        # A multiple of the size suggests a wider model, or a fused layer, sooner than padding.
        is_multiple = new_size > size and new_size % max(size, 1) == 0
        if self._inputs_differ or is_multiple:
            return f"{_CHECK_SIZES} {_NEW_LAYER}"
        if new_size < size and (rule := self._with_step(leaf, take(slice(0, new_size), axis))):
            return (
                f"{_CHECK_SIZES} {_NEW_LAYER} If the spare outputs come last, add {rule} first. If they come first, "
                f"as a background class may, take slice({size - new_size}, None) in that rule. {DISCOVERY_HINT}"
            )
        if new_size > size and (rule := self._with_step(leaf, pad(new_size, axis))):
            return (
                f"{_CHECK_SIZES} {_NEW_LAYER} If the model only adds entries at the end, as for new tokens, add {rule} "
                f"first. That is wrong for padded heads, or for positions with an offset. {DISCOVERY_HINT}"
            )
        return f"{_CHECK_SIZES} {_NEW_LAYER}"

    def _is_input_axis(self, leaf: Leaf, block: Shape, axis: int) -> bool:
        stored = self._matching.state.entries[leaf.value.entries()[0]].shape
        is_kernel = leaf.keys[-1] == "kernel" or transpose() in leaf.value.operations()
        return is_kernel and axis == len(block) - 2 and (len(block) == 2 or len(stored) > 2)

    def _with_step(self, leaf: Leaf, step: Step) -> str | None:
        """The source of a rule that is the leaf's with one more step, if that fills the leaf."""
        entry = leaf.value.entries()[0]
        edits = list(self._matching.state.entries[entry].operations())
        later = list(leaf.value.operations())[len(edits) :]
        steps = [operation for operation in later if isinstance(operation, Step)]
        tensor = entry.rpartition(".")[2]
        for name, to in _ways_to_name(leaf):
            rule = layer(name, {tensor: (leaf.keys[-1], [*steps, step])}, to=to)
            if fills(self._matching, leaf, [rule, *self._rules]):
                return rule.call.advice()
        return None

    @cached_property
    def _misshapen(self) -> list[tuple[Leaf, Shape]]:
        """Each leaf whose value has the wrong shape, with the right one."""
        leaves = self._matching.leaves
        return [(leaf, leaf.slot.shape) for leaf in leaves if leaf.slot and leaf.slot.shape != leaf.value.shape]

    @cached_property
    def _inputs_differ(self) -> bool:
        """Whether some layer takes other inputs. The model then has other widths, and no layer is to be resized."""
        for leaf, wanted in self._misshapen:
            found = leaf.value.shape
            is_comparable = len(found) == len(wanted) > 1 and found[::-1] != wanted
            if is_comparable and found[-2] != wanted[-2] and self._is_input_axis(leaf, found, len(found) - 2):
                return True
        return False

    @cached_property
    def _common_ratio(self) -> int | None:
        """How many times larger each misshapen leaf is than its tensor, if that is one whole number for all."""
        ratios = {math.prod(wanted) / max(leaf.value.tensor.size, 1) for leaf, wanted in self._misshapen}
        if len(ratios) != 1:
            return None
        ratio = ratios.pop()
        return int(ratio) if ratio.is_integer() else None


def _about_inputs(block: Shape, size: int, new_size: int) -> str:
    """A layer's inputs follow from what the model is given, so resizing them would only hide a mistake."""
    sentences = [f"The model's layer has {new_size} inputs, and the file's {size}. Check what the model is given."]
    if len(block) > 2:
        sentences.append("Flax's convolutions take channels last, so PyTorch's input needs a transpose.")
    elif size > 0 and new_size % size == 0:
        sentences.append("For a tensor-parallel part, pass parts=.")
    return " ".join([*sentences, _NEW_LAYER])


def _ways_to_name(leaf: Leaf) -> Iterator[tuple[str, str | None]]:
    """A pattern for the leaf's module and a `to=`: for every block if that will do, and else for this one."""
    entry = leaf.value.entries()[0]
    module = entry.rpartition(".")[0]
    if not is_plain(module):
        return
    yield as_pattern(module), None
    claimed_path = leaf.rule.leaf_for(entry) if leaf.rule else None
    if claimed_path is not None and is_plain(claimed_path):
        yield module, claimed_path.rpartition(".")[0]


def _squeezed(shape: Shape) -> list[int]:
    return [size for size in shape if size != 1]


def _are_grids(first: int, second: int) -> bool:
    """Whether both numbers are squares, give or take the same few extra tokens."""
    sides = ((first - extra, second - extra) for extra in range(_MOST_EXTRA_TOKENS))
    return any(min(pair) >= 4 and all(math.isqrt(count) ** 2 == count for count in pair) for pair in sides)
