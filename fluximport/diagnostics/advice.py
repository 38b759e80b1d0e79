"""Advice about a single problem. A rule is offered only once it has been tried on the tensors in question."""

import math
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property

from fluximport.diagnostics.near_names import NearNames
from fluximport.errors import Problem
from fluximport.patterns import as_pattern, is_plain, join, prefixes
from fluximport.rules import Rule, Step
from fluximport.rules.calls import Call
from fluximport.rules.edits import tie
from fluximport.rules.engine.matching import Leaf, Matching
from fluximport.rules.engine.pipeline import match
from fluximport.rules.layers.attention import MultiHeadAttention
from fluximport.rules.layers.custom import layer
from fluximport.rules.layers.linear import linear
from fluximport.rules.model import spellings
from fluximport.rules.moves import fresh, stack
from fluximport.rules.steps.resize import pad, take
from fluximport.rules.steps.step import reshape, transpose
from fluximport.text import format_shape, listing

Shape = tuple[int, ...]
# A table for a grid may also have rows for a class token and a few registers.
_MOST_EXTRA_TOKENS = 9
_MOST_TIES = 3
_DISCOVERY = "Shapes cannot show which is right: fx.discover_rules finds it from a run in PyTorch."


class Advice:
    def __init__(self, matching: Matching, *, is_export: bool) -> None:
        self._matching = matching
        self._is_export = is_export
        self._near = NearNames(matching)

    def about(self, problem: Problem) -> str:
        """Text to follow the problem's own words, or none."""
        if problem.kind == "shape" and problem.target in self._leaves:
            leaf = self._leaves[problem.target]
            value = next(value for value in (leaf.value, *leaf.twins) if value.entries()[0] == problem.source)
            return f" {self._shape(leaf._replace(value=value), problem.facts['wanted'])}"
        if problem.kind == "unused" and problem.source is not None:
            bound = f": it is bound for {problem.target}, which the model lacks" if problem.target else ""
            return bound + (f". {advice}" if (advice := self._unused(problem.source)) else "")
        if problem.kind == "missing" and (rule := self._ties.get(problem.target or "")):
            return f". If it is tied to the embedding, add {rule.call.advice()}."
        return ""

    def kept_heads(self) -> list[Problem]:
        """The missing leaves that may be tied to a table, and so must not keep their initial values unasked."""
        modules = {slot.path: ".".join(slot.places[0][:-1]) for slot in self._matching.missing}
        problems = []
        for path, rule in self._ties.items():
            offers = {"fix": rule.call.advice(), "otherwise": fresh(modules[path]).call.advice()}
            problems.append(Problem("kept_head", target=path, facts=offers))
        return problems

    @cached_property
    def _tables(self) -> dict[Shape, list[Leaf]]:
        """The embeddings that are imported, by their shapes."""
        tables: dict[Shape, list[Leaf]] = {}
        for leaf in self._matching.embeddings():
            tables.setdefault(leaf.value.shape, []).append(leaf)
        return tables

    @cached_property
    def _ties(self) -> dict[str, Rule]:
        """For each missing head that an embedding would fill: the rule that ties the two."""
        request = self._matching.request
        found: dict[str, Rule] = {}
        if self._is_export or not self._tables:
            return found
        counts = Counter(slot.shape for slot in self._matching.missing)
        for slot in self._matching.missing:
            tables = self._tables.get(slot.shape[::-1]) or self._tables.get(slot.shape)
            module = spellings(slot.places[0][:-1])[0]
            # A numbered layer is a head only if no other block lacks its like.
            is_in_block = any(map(str.isdigit, module)) and counts[slot.shape] > 1
            if not tables or is_in_block or len(found) == _MOST_TIES:
                continue
            source = tables[-1].value.entries()[0]
            if is_plain(module) and is_plain(source):
                rule = tie(join(module, "weight"), source)
                if self._fills(tables[-1]._replace(slot=slot), [*request.rules, rule]):
                    found[slot.path] = rule
        return found

    def _unused(self, name: str) -> str | None:
        request, destination = self._matching.request, self._matching.destination(name)
        if twin := self._used.get(self._matching.state.entries[name].tensor.identity):
            return f"It is tied to {twin}: say so with {Call.of('tie', name, twin).advice()}."
        if request.model is None:
            return None
        parent = destination.rpartition(".")[0]
        if name.endswith("weight") and any(
            isinstance(request.model.layer_at(p), MultiHeadAttention) for p in prefixes(parent)
        ):
            return "The model has an attention layer here: name its projections in fx.attention."
        if (
            not request.infer
            and name not in self._matching.unplaced
            and name.endswith("weight")
            and request.model.find(parent)
        ):
            return "No rule claims it, and rules are inferred only where like= is an fx.blueprint or a module."
        slots = self._near.missing_leaves(name)
        if len(slots) == 1:
            return f"Did you mean {slots[0].path} {format_shape(slots[0].shape)}?"
        if slots:
            return f"It fits each of {listing([slot.path for slot in slots], 4)}. {_DISCOVERY}"
        return self._spare_head(name)

    def _spare_head(self, name: str) -> str | None:
        """Advice for an unused tensor of an embedding's shape, which is probably a head that the model ties."""
        tables = self._tables.get(self._matching.state.entries[name].shape)
        if not tables or not is_plain(name) or not is_plain(table := tables[0].value.entries()[0]):
            return None
        return (
            f"If the model uses its embedding as this head, add {tie(name, table).call.advice()}. "
            "That checks that the two are equal, where dropping a head that differs would give another model."
        )

    def _shape(self, leaf: Leaf, wanted: Shape) -> str:
        found = leaf.value.shape
        if leaf.positions:
            if (axis := next(self._stack_axes(leaf), None)) is not None:
                return f"If the model scans over axis {axis}, pass axis={axis} to fx.stack."
            if found[:1] != wanted[:1] and found[1:] == wanted[1:]:
                return f"The file has {found[0]} blocks to stack, and the model {wanted[0]}."
        block, wanted_block = found[len(leaf.positions) :], wanted[len(leaf.positions) :]
        if len(block) == 2 and block[::-1] == wanted_block and (text := self._turned(leaf)):
            return text
        differing = [axis for axis, (a, b) in enumerate(zip(block, wanted_block, strict=False)) if a != b]
        if len(found) == len(wanted) and len(differing) == 1:
            return self._resized(leaf, block, wanted_block, differing[0])
        if wanted[1:] == found and wanted[0] > 1:
            return "If the model scans over blocks, join them with fx.stack."
        if math.prod(found) != math.prod(wanted):
            return "Check the model's sizes." + " For a new layer, use fx.fresh." * (not self._is_export)
        if [size for size in block if size != 1] == [size for size in wanted_block if size != 1] and (
            rule := self._with_step(leaf, reshape(wanted_block))
        ):
            return f"Add {rule} first."
        return "The sizes agree: say how the axes map, with layout= on fx.linear, or with fx.rearrange."

    def _stack_axes(self, leaf: Leaf) -> Iterator[int]:
        rules, last = self._matching.request.rules, leaf.positions[-1].rule
        for axis in range(len(leaf.value.shape)):
            turned = stack(last.pattern.text, last.to.text, axis=axis)
            if self._fills(leaf, [turned if rule is last else rule for rule in rules]):
                yield axis

    def _turned(self, leaf: Leaf) -> str | None:
        is_turned = transpose() in leaf.value.operations()
        for name, to in self._ways_to_name(leaf):
            options = {"to": to, "leaf": None if leaf.keys[-1] == "kernel" else leaf.keys[-1]}
            rule = linear(name, stored="in_out" if is_turned else "out_in", **options)  # type: ignore[arg-type]
            if self._fills(leaf, [rule, *self._matching.request.rules]):
                cause = "the file stores it as [in, out], as GPT-2 does" if is_turned else "it is a torch.nn.Linear"
                return f"If {cause}, add {rule.call.advice()}."
        return None

    def _resized(self, leaf: Leaf, found: Shape, wanted: Shape, axis: int) -> str:
        size, new_size = found[axis], wanted[axis]
        is_input = self._is_input_axis(leaf, found, axis)
        if self._is_export:
            return (
                "If training changed its size, pass resize=True to fx.export_torch_ckpt. For a tensor that is fused, "
                "or overlaps another, use a resized template instead."
            )
        if (
            new_size > size > 0
            and new_size % size == 0
            and self._share_of_model == new_size // size
            and not (is_input and len(self._wrong) == 1)
        ):
            return (
                f"The file has 1/{new_size // size} of each tensor that differs. If it is one tensor-parallel part, "
                "open them all with parts=. Otherwise check the model's sizes."
            )
        # A layer's inputs follow from what the model is given, so resizing them would only hide a mistake.
        if is_input:
            is_part = len(found) == 2 and size > 0 and new_size % size == 0
            layout = " Flax's convolutions take channels last, so PyTorch's input needs a transpose." * (len(found) > 2)
            return (
                f"The model's layer has {new_size} inputs, and the file's {size}. Check what the model is given."
                f"{layout}{' For a tensor-parallel part, pass parts=.' * is_part} For a new layer, use fx.fresh."
            )
        is_bare = leaf.value.entries()[0].rpartition(".")[2] not in ("weight", "bias")
        if leaf.keys[-1] not in ("kernel", "bias") and (_are_grids(size, new_size) or (is_bare and len(found) > 2)):
            return (
                "If it is a table of positions for another grid or length, interpolate it in fx.apply: "
                "cutting or padding would put its rows in the wrong places. To start it anew, use fx.fresh."
            )
        if new_size < size and leaf.keys[-1] not in ("kernel", "bias") and not self._inputs_differ:
            return self._shortened_table(leaf, size, new_size, axis)
        step = take(slice(0, new_size), axis) if new_size < size else pad(new_size, axis)
        is_alone = not self._inputs_differ and (new_size < size or new_size % max(size, 1))
        rule = self._with_step(leaf, step) if is_alone else None
        return (
            f"For a new layer, use fx.fresh. To resize this one, add {rule} first."
            if rule
            else "Check the model's sizes. For a new layer, use fx.fresh."
        )

    def _shortened_table(self, leaf: Leaf, size: int, new_size: int, axis: int) -> str:
        """A vocabulary is padded at its end, and some tables of positions have an offset at their start."""
        first_rows = self._with_step(leaf, take(slice(0, new_size), axis))
        last_rows = self._with_step(leaf, take(slice(size - new_size, None), axis))
        if first_rows is None or last_rows is None:
            return "Check the model's sizes. For a new layer, use fx.fresh."
        return (
            f"For a new layer, use fx.fresh. If the spare rows come last, as padding does, add {first_rows} first. "
            f"If they come first, as with the offset of RoBERTa's positions, add {last_rows} first. {_DISCOVERY}"
        )

    def _is_input_axis(self, leaf: Leaf, block: Shape, axis: int) -> bool:
        stored = self._matching.state.entries[leaf.value.entries()[0]].shape
        is_turned = leaf.keys[-1] == "kernel" or transpose() in leaf.value.operations()
        return is_turned and axis == len(block) - 2 and (len(block) == 2 or len(stored) > 2)

    def _with_step(self, leaf: Leaf, step: Step) -> str | None:
        """The source of a rule that is the leaf's with one more step, if that fills the leaf."""
        entry = leaf.value.entries()[0]
        operations = list(leaf.value.operations())[len(list(self._matching.state.entries[entry].operations())) :]
        steps = [*(operation for operation in operations if isinstance(operation, Step)), step]
        tensor = entry.rpartition(".")[2]
        for name, to in self._ways_to_name(leaf):
            rule = layer(name, {tensor: (leaf.keys[-1], steps)}, to=to)
            if self._fills(leaf, [rule, *self._matching.request.rules]):
                return rule.call.advice()
        return None

    def _ways_to_name(self, leaf: Leaf) -> Iterator[tuple[str, str | None]]:
        """A pattern for the leaf's module and a `to=`: for every block if that will do, and else for this one."""
        module, path = leaf.value.entries()[0].rpartition(".")[0], self._claimed_path(leaf)
        if is_plain(module):
            yield as_pattern(module), None
            if path is not None and is_plain(path):
                yield module, path.rpartition(".")[0]

    @staticmethod
    def _claimed_path(leaf: Leaf) -> str | None:
        return leaf.rule.leaf_for(leaf.value.entries()[0]) if leaf.rule else None

    def _fills(self, leaf: Leaf, rules: Sequence[Rule]) -> bool:
        """Whether these rules, run on the leaf's own tensors, give it its shape."""
        request = self._matching.request
        trial = match(
            replace(request, tensors={name: request.tensors[name] for name in leaf.value.sources()}, rules=rules)
        )
        return any(new.slot is leaf.slot and new.slot and new.value.shape == new.slot.shape for new in trial.leaves)

    @cached_property
    def _leaves(self) -> dict[str, Leaf]:
        return {leaf.path: leaf for leaf in self._matching.leaves}

    @cached_property
    def _used(self) -> dict[Hashable, str]:
        unused = set(self._matching.unused)
        return {
            value.tensor.identity: name for name, value in self._matching.state.entries.items() if name not in unused
        }

    @cached_property
    def _wrong(self) -> list[Leaf]:
        return [leaf for leaf in self._matching.leaves if leaf.slot and leaf.slot.shape != leaf.value.shape]

    @cached_property
    def _inputs_differ(self) -> bool:
        """Then the model has other widths than the file, and no one layer is to be resized."""
        pairs = ((leaf, leaf.value.shape, leaf.slot.shape) for leaf in self._wrong if leaf.slot)
        return any(
            len(found) == len(wanted) > 1
            and found[::-1] != wanted
            and found[-2] != wanted[-2]
            and self._is_input_axis(leaf, found, len(found) - 2)
            for leaf, found, wanted in pairs
        )

    @cached_property
    def _share_of_model(self) -> int | None:
        """How many times larger each differing leaf is than its tensor, if several layers agree on that."""
        ratios = {math.prod(leaf.slot.shape) / max(leaf.value.tensor.size, 1) for leaf in self._wrong if leaf.slot}
        return int(ratio) if len(ratios) == 1 and (ratio := ratios.pop()).is_integer() else None


def _are_grids(first: int, second: int) -> bool:
    """Whether both numbers are squares, give or take the same few extra tokens."""
    sides = ((first - extra, second - extra) for extra in range(_MOST_EXTRA_TOKENS))
    return any(min(pair) >= 4 and all(math.isqrt(count) ** 2 == count for count in pair) for pair in sides)
