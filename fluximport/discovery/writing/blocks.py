"""The rules for one list of PyTorch's blocks that the model keeps in several places.

DeepSeek's `layers.0` is the model's `dense.0`, and `layers.1` and `layers.2` are `moe.0` and `moe.1`. In a larger
model both stacks are longer, so no formula gives a block's place. Each layer's rule therefore sends its block to
`block.{i}`, and one more rule deals the blocks out, as many to each place as the model has:

    fx.rename("block.{i}", ["dense.{n}", "moe.{n}"])

A scan over a cycle of numbered layers is `["scan.{n}.layers_{k}"]` in the same way. A cycle of named layers has a
rule for each, such as `fx.rename("block.{2*i+1}", "scan.{i}.full")`.

A scan of one turn cannot show in which order it would take more blocks. Its rules serve a longer scan only if both
programs show that they run forwards.
"""

import itertools
from collections.abc import Iterable, Sequence, Set
from dataclasses import dataclass, field

from fluximport.dataflow.unrolled import UnrolledGraph
from fluximport.discovery.writing.captures import NumberedName, formula_text
from fluximport.discovery.writing.entries import LeafEntry, StackWriter
from fluximport.discovery.writing.lines import Line, NameAt
from fluximport.patterns import Pattern, Template, join, prefixes, shared_start
from fluximport.rules.building import build
from fluximport.rules.model import Model
from fluximport.rules.moves import Moves, places_in_order

_COUNTERS = "nkmpq"


@dataclass
class _ListMember:
    """One member of a PyTorch list."""

    number: int
    entries: list[LeafEntry] = field(default_factory=list)
    tensors: list[str] = field(default_factory=list)
    """For each entry, its tensor's name within the block."""
    place: str = ""
    """The module of the model that it fills."""

    def inner_path(self, entry: LeafEntry) -> list[str]:
        return entry.path[len(self.place.split(".")) :]


class BlockWriter:
    """Rewrites the entries' paths to begin with `block.<number>` where that is needed, and writes the rules for it.

    Attributes:
        lines: The rules, which go before the stacks.
        offsets: For a list of PyTorch's and the list that its entries go to, what to add to the numbers of the first.
        places: The model's modules that the rules deal blocks out to.
        unordered: A pattern for the blocks of each list whose order in a deeper model the toy does not show.
    """

    def __init__(self, entries: Sequence[LeafEntry], stacks: StackWriter, model: Model, graph: UnrolledGraph) -> None:
        self.lines: list[Line] = []
        self.offsets: dict[tuple[str, str], int] = {}
        self.places: list[str] = []
        self.unordered: list[str] = []
        self._stacks, self._model = stacks, model
        self._taken = {entry.path[0] for entry in entries}
        for name, members in _lists(entries).items():
            blocks = _placed(members)
            if _hides_order_of_blocks(members, graph):
                self.unordered.append(join(name, "*"))
            elif len(blocks) > 1 and _have_one_inner_layout(blocks):
                self._write(name, blocks)
            elif len(blocks) == 1 and (step := _outer_entry(blocks[0].place, stacks.numbered)):
                # A scan says that more blocks would be alike, even where it has only one.
                self._note_offset(name, blocks[0].number, step)

    def _note_offset(self, list_name: str, first_number: int, first_place: str) -> None:
        first_block, place = NumberedName.of(join(list_name, str(first_number))), NumberedName.of(first_place)
        self.offsets[first_block.last_list, place.last_list] = -first_number

    def _write(self, list_name: str, blocks: Sequence[_ListMember]) -> None:
        runs = [list(run) for _, run in itertools.groupby(blocks, lambda block: NumberedName.of(block.place).texts)]
        templates = [self._template([block.place for block in run]) for run in runs]
        if len(runs) == 1 and templates[0].count("{") < 2:
            return  # A formula gives the place.
        stem = self._free_name()
        if self._are_in_a_row(runs, templates):
            lines = [Line("rename", (f"{stem}.{{i}}",), (NameAt(0), templates))]
        else:
            lines = self._cycle(stem, [block.place for block in blocks])
        if not lines:
            return
        self.lines += lines
        self._taken.add(stem)
        self._note_offset(list_name, blocks[0].number, f"{stem}.0")
        for position, block in enumerate(blocks):
            self.places.append(block.place)
            for entry in block.entries:
                entry.path = [stem, str(position), *block.inner_path(entry)]

    def _free_name(self) -> str:
        name = "block"
        while name in self._taken or self._model.find(f"{name}.0"):
            name += "_"
        return name

    def _template(self, places: Sequence[str]) -> str:
        """The places with a counter for each number that varies, that indexes a stack, or that comes last."""
        names = [NumberedName.of(place) for place in places]
        first, counters, fields = names[0], iter(_COUNTERS), {}
        for at in range(len(first.numbers)):
            varies = any(name.numbers[at] != first.numbers[at] for name in names)
            if varies or first.through(at) in self._stacks.numbered or at == len(first.numbers) - 1:
                fields[at] = f"{{{next(counters, 'z')}}}"
        return first.with_fields(fields)

    def _are_in_a_row(self, runs: Sequence[Sequence[_ListMember]], templates: Sequence[str]) -> bool:
        """Whether the blocks fill one template after another, and the toy shows that they do not take turns."""
        loops = [_outer_entry(run[0].place, self._stacks.numbered) for run in runs]
        # Outside a scan, "local, full" may be the first turn of a cycle. If the kinds of block have different tensors,
        # a wrong guess is an error at the import. If they have the same, it would go unnoticed.
        kinds = [loop or frozenset(run[0].tensors) for run, loop in zip(runs, loops, strict=True)]
        if len(set(kinds)) < len(kinds):
            return False
        moves = Moves(build(line.call) for line in self._stacks.lines)
        return places_in_order(templates, moves, self._model) == [block.place for run in runs for block in run]

    def _cycle(self, stem: str, places: Sequence[str]) -> list[Line]:
        """A rule for each layer of the shortest cycle that gives the places. There are none if no cycle does."""
        for period in range(2, len(places) + 1):
            templates = [self._template_by_turn(places[start::period], places) for start in range(period)]
            if all(templates):
                patterns = [f"{stem}.{formula_text(period, 'i', start)}" for start in range(period)]
                return [Line("rename", pair, (NameAt(0), NameAt(1))) for pair in zip(patterns, templates, strict=True)]
        return []

    def _template_by_turn(self, turns: Sequence[str], places: Sequence[str]) -> str:
        """The template that gives one layer's place in each turn of a cycle, or "" if there is none."""
        first = NumberedName.of(turns[0])
        if len(turns) == 1:
            # A single turn shows the cycle only as the one step of a scan that holds all the blocks.
            step = _outer_entry(turns[0], self._stacks.numbered)
            holds_all = step and all(place.startswith(f"{step}.") for place in places)
            return first.with_fields({len(NumberedName.of(step).numbers) - 1: "{i}"}) if holds_all else ""
        pairs = enumerate(zip(first.numbers, NumberedName.of(turns[1]).numbers, strict=False))
        text = first.with_fields({at: formula_text(b - a, "i", a) for at, (a, b) in pairs if b > a})
        template = Template(text, Pattern("{i}"))
        return text if all(template.fill({"i": str(turn)}) == place for turn, place in enumerate(turns)) else ""


def _lists(entries: Iterable[LeafEntry]) -> dict[str, list[_ListMember]]:
    """PyTorch's outermost lists by name, each with its blocks in order."""
    lists: dict[str, dict[int, _ListMember]] = {}
    for entry in entries:
        segments = entry.first_tensor.split(".")
        at = next((at for at, segment in enumerate(segments) if segment.isascii() and segment.isdigit()), None)
        if at is not None:
            number = int(segments[at])
            block = lists.setdefault(".".join(segments[:at]), {}).setdefault(number, _ListMember(number))
            block.entries.append(entry)
            block.tensors.append(".".join(segments[at + 1 :]))
    return {name: [blocks[number] for number in sorted(blocks)] for name, blocks in lists.items()}


def _hides_order_of_blocks(members: Sequence[_ListMember], graph: UnrolledGraph) -> bool:
    """Whether a list fills a scan of one turn, which may take the blocks of a longer list in another order."""
    for weight in (entry.weight for member in members for entry in member.entries):
        single_turns = [axis for axis in weight.stacked if weight.slot.shape[axis] == 1]
        if not single_turns:
            continue
        # PyTorch may run a list from its end, as some decoders do. With one member, nothing shows whether it does.
        if len(members) == 1:
            return True
        # Nor does an axis of length 1 show whether it counts faster or slower than another stacked axis.
        if len(weight.stacked) > 1:
            return True
        _, view = weight.uses[0]
        if graph.runs_backwards(graph.views[view], single_turns[0]):
            return True
    return False


def _placed(members: Sequence[_ListMember]) -> list[_ListMember]:
    """The members that are blocks, with their places set. A head or an embedding in the same list is left out."""
    with_layers = [block for block in members if any("." in tensor for tensor in block.tensors)]
    blocks = []
    for block in with_layers or members:
        block.place = ".".join(shared_start(entry.path[:-1] for entry in block.entries))
        if NumberedName.of(block.place).numbers:
            blocks.append(block)
    # All the layers of a block may lie in one submodule, which is no part of the block's place.
    shortened = [_through_last_number(block.place) for block in blocks]
    if len(set(shortened)) == len(blocks):
        for block, place in zip(blocks, shortened, strict=True):
            block.place = place
    return blocks if with_layers or _are_one_kind_or_stacked(blocks) else []


def _are_one_kind_or_stacked(layers: Sequence[_ListMember]) -> bool:
    """Whether plain layers are repeated blocks, and not a `Sequential` of a convolution, a norm and so on."""
    kinds = {NumberedName.of(layer.place).texts for layer in layers}
    return len(kinds) < 2 or any(layer.entries[0].indices for layer in layers)


def _through_last_number(place: str) -> str:
    return next(path for path in (place, *prefixes(place)) if NumberedName.of(path.rpartition(".")[2]).numbers)


def _have_one_inner_layout(blocks: Iterable[_ListMember]) -> bool:
    """Whether a tensor goes to the same leaves in every block that has it, so that one rule serves them all."""
    seen: dict[str, set[tuple[str, ...]]] = {}
    for block in blocks:
        leaves: dict[str, set[tuple[str, ...]]] = {}
        for tensor, entry in zip(block.tensors, block.entries, strict=True):
            leaves.setdefault(tensor, set()).add(tuple(block.inner_path(entry)))
        if any(seen.setdefault(tensor, paths) != paths for tensor, paths in leaves.items()):
            return False
    return True


def _outer_entry(place: str, stack_entries: Set[str]) -> str:
    """The outermost entry of a stack that holds the place, or "" if none does."""
    holders = [path for path in (place, *prefixes(place)) if path in stack_entries]
    return holders[-1] if holders else ""
