"""What each tensor fills, with a number in the path wherever several are stacked into one leaf."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace

from fluximport.dataflow.factors import size_of
from fluximport.discovery.inventory import Inventory
from fluximport.discovery.links import shared_start
from fluximport.discovery.recipes import Combined, Recipe, Source, names_in
from fluximport.discovery.weights import ModelWeight
from fluximport.discovery.writing.lines import Line, Name
from fluximport.discovery.writing.notation import Notation
from fluximport.rules.moves import dotted


@dataclass(eq=False)
class Entry:
    """`indices` has its place along each stacked axis of the leaf, the outermost first."""

    source: Source
    notation: Notation
    follows: bool
    path: list[str]
    indices: list[tuple[int, int]] = field(default_factory=list)
    hides_head_order: bool = False
    """Set where the model has one key head, so that parts by head and parts one after another look the same."""
    name: str = ""
    """Its tensor's name once the file is edited."""

    @property
    def weight(self) -> ModelWeight:
        return self.notation.weight

    @property
    def parent(self) -> str:
        return ".".join(self.path[:-1])


def path_of(weight: ModelWeight) -> list[str]:
    return dotted(".".join(weight.slot.places[0])).split(".")


def entries_for(recipes: Mapping[ModelWeight, Recipe], inventory: Inventory) -> list[Entry]:
    entries = []
    for weight, recipe in recipes.items():
        if (source := recipe.source) is None:
            continue
        indices = [(axis, weight.box[axis].start) for axis in weight.stacked]
        members: list[tuple[Source, list[tuple[int, int]]]] = [(source, indices)]
        if isinstance(source, Combined) and source.how == "stack":
            axis = next(factor.axis for factor in recipe.layout.order if factor.size > 1)
            members = [(member, [*indices, (axis, index)]) for index, member in enumerate(source.members)]
        for member, place in members:
            axes = tuple(axis for axis in range(len(weight.shape)) if axis not in dict(place))
            notation = Notation(weight, recipe.layout, member.shape, axes)
            hides_head_order = _has_one_key_head(weight.leader or weight) and not inventory.is_stock_attention(member)
            # A leaf with an axis for its heads says where more of them would go. A flat one does not.
            if hides_head_order and notation.is_flat and notation.reorders_outputs:
                notation = replace(notation, is_pinned=True)
            entries.append(Entry(member, notation, recipe.follows, path_of(weight), place, hides_head_order))
    return entries


def _has_one_key_head(weight: ModelWeight) -> bool:
    """Whether the weight makes attention's queries, keys or values, and the keys are a single head."""
    head = max((sibling.head for sibling in weight.siblings), default=0)
    sizes = [size_of(other.product.outputs) for other in weight.siblings if other.product and other.is_attention]
    if not (weight.product and weight.is_attention and head):
        return False
    return min(sizes) == head or sizes == [3 * head]


def stack_lines(entries: list[Entry], paths: Iterable[str]) -> list[Line]:
    """Put each stacked entry's numbers into its path, and give the rules that stack them, the innermost first."""
    numbered = {
        ".".join(parts[:at])
        for path in paths
        for parts in [path.split(".")]
        for at in range(len(parts))
        if parts[at].isdigit()
    }
    lines: list[Line] = []
    for level in range(max((len(entry.indices) for entry in entries), default=0)):
        leaves: dict[tuple[str, ...], list[Entry]] = {}
        for entry in entries:
            if len(entry.indices) > level:
                leaves.setdefault(tuple(entry.path), []).append(entry)
        stacks: dict[tuple[int, int, str], list[Entry]] = {}
        for members in leaves.values():
            axis = members[0].indices[level][0]
            position = axis - sum(outer < axis for outer, _ in members[0].indices[:level])
            names = [names_in(entry.source)[0] for entry in members]
            block = "".join(shared_start(names)).rstrip("0123456789") if len(set(names)) > 1 else ""
            stacks.setdefault((position, members[0].weight.slot.shape[axis], block), []).extend(members)
        level_lines = []
        for (position, _, _), members in stacks.items():
            segments = shared_start(entry.path[:-1] for entry in members)
            root, mark = ".".join(segments), ""
            while (f"{root}.{mark}" if mark else root) in numbered:
                mark += "_" if mark else "entry_"
            numbered.add(f"{root}.{mark}" if mark else root)
            for entry in members:
                entry.path.insert(len(segments), f"{mark}{entry.indices[level][1]}")
            options = (("axis", position),) if position else ()
            level_lines.append(
                Line("stack", (".".join([*segments, f"{mark}{{n}}"]), root), (Name(0), Name(1)), options)
            )
        lines = level_lines + lines
    return lines
