"""What each tensor fills, with a number in the path wherever several are stacked into one leaf.

If `h.0.fc.weight` and `h.1.fc.weight` fill the leaf `blocks/fc/kernel`, their entries have the paths
`blocks.0.fc.kernel` and `blocks.1.fc.kernel`, and the rule `stack("blocks.{n}", "blocks")` joins them.
"""

import statistics
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from fluximport.dataflow.unrolled import UnrolledGraph
from fluximport.discovery.recipes import Combined, Recipe, Source, names_in
from fluximport.discovery.weights import ModelWeight
from fluximport.discovery.writing.lines import Line, NameAt
from fluximport.discovery.writing.notation import Notation
from fluximport.discovery.writing.sizes import SizeNames
from fluximport.patterns import join, shared_start
from fluximport.rules.model import Slot
from fluximport.rules.moves import dotted


class StackIndex(NamedTuple):
    """A place along one of a leaf's stacked axes."""

    axis: int
    number: int


@dataclass(eq=False)
class LeafEntry:
    """One tensor, and the leaf or the entry of a stacked leaf that it fills."""

    notation: Notation
    follows: bool
    """Whether it is a bias from the same layer as its matrix."""
    path: list[str]
    indices: list[StackIndex] = field(default_factory=list)
    """Its place along each stacked axis, the outermost first."""
    name: str = ""
    """Its tensor's name once the file is edited."""

    @property
    def source(self) -> Source:
        return self.notation.source

    @property
    def weight(self) -> ModelWeight:
        return self.notation.weight

    @property
    def first_tensor(self) -> str:
        return names_in(self.source)[0]

    @property
    def parent(self) -> str:
        return ".".join(self.path[:-1])


def path_of(slot: Slot) -> str:
    return dotted(".".join(slot.places[0]))


def entries_for(recipes: Mapping[ModelWeight, Recipe], size_names: SizeNames, *, every_size: bool) -> list[LeafEntry]:
    entries = []
    for weight, recipe in recipes.items():
        for source, indices in _members(weight, recipe):
            stacked = {index.axis for index in indices}
            axes = tuple(axis for axis in range(len(weight.shape)) if axis not in stacked)
            notation = Notation(weight, recipe.layout, source, axes, size_names, gives_every_size=every_size)
            entries.append(LeafEntry(notation, recipe.follows, path_of(weight.slot).split("."), indices))
    return entries


def _members(weight: ModelWeight, recipe: Recipe) -> list[tuple[Source, list[StackIndex]]]:
    """The recipe's source, or each member of a stack of experts, with its place in the leaf."""
    source = recipe.source
    indices = [StackIndex(axis, weight.box[axis].start) for axis in weight.stacked]
    if isinstance(source, Combined) and source.how == "stack":
        axis = next(factor.axis for factor in recipe.layout.order if factor.size > 1)
        return [(member, [*indices, StackIndex(axis, number)]) for number, member in enumerate(source.members)]
    return [] if source is None else [(source, indices)]


class _StackKey(NamedTuple):
    """What the leaves of one `stack` rule have in common."""

    length: int
    loop: int
    """The number of the model's loop that runs through the stack, or 0 for experts, which run side by side."""
    members: str
    """For experts, the name of PyTorch's list."""


class StackWriter:
    """Puts each stacked entry's numbers into its path, and writes the rules that stack them.

    Attributes:
        lines: The rules, the innermost stack first.
        numbered: Each path that ends in the number of an entry of a stack, such as `blocks.0`.
    """

    def __init__(self, entries: Sequence[LeafEntry], paths: Iterable[str], graph: UnrolledGraph) -> None:
        self.lines: list[Line] = []
        self.numbered: set[str] = set()
        self._graph = graph
        self._lists = {stem for path in paths for stem in _list_stems(path)}
        for level in range(max((len(entry.indices) for entry in entries), default=0)):
            stacks = self._stacks([entry for entry in entries if len(entry.indices) > level], level)
            self.lines[:0] = [line for members in stacks.values() for line in self._stack(members, level)]

    def _stacks(self, entries: Sequence[LeafEntry], level: int) -> dict[_StackKey, list[LeafEntry]]:
        leaves: dict[tuple[str, ...], list[LeafEntry]] = {}
        for entry in entries:
            leaves.setdefault(tuple(entry.path), []).append(entry)
        loops = self._loops(list(leaves.values()), level)
        stacks: dict[_StackKey, list[LeafEntry]] = {}
        for members in leaves.values():
            first = members[0]
            loop = loops.get(first, 0)
            experts = "" if loop else "".join(shared_start(entry.first_tensor for entry in members))
            key = _StackKey(first.weight.slot.shape[first.indices[level].axis], loop, experts.rstrip("0123456789"))
            stacks.setdefault(key, []).extend(members)
        return stacks

    def _loops(self, leaves: Sequence[list[LeafEntry]], level: int) -> dict[LeafEntry, int]:
        """A number for the loop that runs through each leaf, by the leaf's first entry.

        Two stacks in a row may have one length in a toy, and not in the real model, so each needs its own rule.
        """
        loops: dict[LeafEntry, int] = {}
        looped = [members for members in leaves if members[0].indices[level].axis in members[0].weight.stacked]
        loop, last_use, last_scan = 0, -1, None
        for members in sorted(looped, key=lambda members: min(map(_first_use, members))):
            uses = [_first_use(entry) for entry in members]
            first = members[0]
            scan = dict(self._graph.views[first.weight.uses[0][1]].scans).get(first.indices[level].axis)
            # The turns of one loop overlap in time. With a single turn, only the scan shows what belongs together.
            if min(uses) > last_use and (scan is None or scan != last_scan):
                loop += 1
            loops[first], last_use, last_scan = loop, max(last_use, *uses), scan
        return loops

    def _stack(self, members: Sequence[LeafEntry], level: int) -> list[Line]:
        """The rule for one stack, after a rule for each leaf that is stacked along another axis than most."""
        segments = shared_start(entry.path[:-1] for entry in members)
        root = ".".join(segments)
        # Where the root has numbered children already, the stack's numbers need a word before them.
        word = ""
        while (root, word) in self._lists:
            word += "_" if word else "entry_"
        self._lists.add((root, word))

        axes = {".".join(entry.path[len(segments) :]): _axis_within(entry, level) for entry in members}
        for entry in members:
            segment = f"{word}{entry.indices[level].number}"
            entry.path.insert(len(segments), segment)
            self.numbered.add(join(root, segment))
        usual_axis = statistics.mode(axes.values())
        axes = {leaf: axis for leaf, axis in axes.items() if axis != usual_axis} | {"": usual_axis}
        pattern = join(root, word + "{n}")
        return [_stack_line(join(pattern, leaf), join(root, leaf), axis) for leaf, axis in axes.items()]


def _stack_line(pattern: str, to: str, axis: int) -> Line:
    return Line("stack", (pattern, to), (NameAt(0), NameAt(1)), {"axis": axis} if axis else {})


def _axis_within(entry: LeafEntry, level: int) -> int:
    """The stacked axis of this level, counted without those of the outer stacks, which are added later."""
    axis = entry.indices[level].axis
    return axis - sum(outer.axis < axis for outer in entry.indices[:level])


def _first_use(entry: LeafEntry) -> int:
    """When the model first uses the entry's weight. A graph numbers its values in the order that they are made."""
    return entry.weight.node.results[0]


def _list_stems(path: str) -> list[tuple[str, str]]:
    """The modules along the path that have a plain number as a child, each with the empty word before that number."""
    segments = path.split(".")
    return [(".".join(segments[:at]), "") for at, segment in enumerate(segments) if segment.isdigit()]
