"""What a model expects, described without JAX: its leaves, its layers, its data flow, and how names find them.

The model's paths are kept as a tree. Libraries spell the members of a list in different ways, so the dotted name
`blocks.0.fc` finds any of these:

    blocks_0/fc    blocks/0/fc    blocks/layers_0/fc    blocks/layers/0/fc
"""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

import numpy as np

from fluximport.patterns import FROM_END, is_index
from fluximport.rules.uses import Use

Path = tuple[str, ...]


@dataclass(frozen=True, eq=False)
class Slot:
    """One leaf of the model."""

    path: str
    """The full path, joined by slashes."""
    places: Sequence[Path]
    """The path without its collection. A shared parameter has several."""
    collection: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    required: bool = True
    """False for state that checkpoints need not hold, such as a cache."""
    has_initial: bool = True
    """Whether the model can supply a value of its own."""


@dataclass(frozen=True)
class LayerTraits:
    """What is known of any layer of the model. Its subclass `layers.kind.Layer` adds how the layer takes tensors."""

    wrapped_child: ClassVar[str] = ""
    """For a wrapper that PyTorch has no name for, the attribute that holds the layer."""
    is_embedding: ClassVar[bool] = False
    is_channels_last: ClassVar[bool] = False
    """Set for a convolution or a norm whose feature maps have their channels last, where PyTorch has them first."""


class KernelUpdate(NamedTuple):
    """The model computes with `kernel + scale * a @ b` wherever it uses the kernel."""

    a: Slot
    b: Slot
    scale: float


class Traced(NamedTuple):
    uses: Mapping[Slot, Use]
    head_sizes: Set[int]
    mesh_axes: Set[tuple[str, int]]
    low_rank_updates: Callable[[Set[Slot]], Mapping[Slot, KernelUpdate]]
    uses_with_kernels: Callable[[Set[Slot]], Mapping[Slot, Use]]


class Untraceable(Exception):
    """Why the forward pass could not be traced."""


class Flow:
    """A model's data flow. It is read on first use, since tracing takes time and most imports need none."""

    def __init__(self, read: Callable[[], Traced], *, may_take_map: bool) -> None:
        self._read = read
        self.may_take_map = may_take_map
        """Whether an example argument has enough axes to be a batch of feature maps."""
        self.failure = ""
        """Set once `uses` has been asked for, if it is empty because the user's model could not be traced.
        Whatever needed the flow must then refuse."""

    @property
    def uses(self) -> Mapping[Slot, Use]:
        """The use of each leaf that the forward pass reads."""
        return self._traced.uses

    @property
    def head_sizes(self) -> Set[int]:
        return self._traced.head_sizes

    @property
    def mesh_axes(self) -> Set[tuple[str, int]]:
        """The name and the size of each axis of the meshes that the model's `shard_map`s run on."""
        return self._traced.mesh_axes

    def flattened_channels(self, slot: Slot) -> set[int]:
        """The number of channels of each feature map that lies flattened along one axis of the leaf."""
        use = self.uses.get(slot)
        return {each.shape[-1] for each in use.maps if len(each.axes) == 1} if use else set()

    def uses_with_kernels(self, kernels: Set[Slot]) -> Mapping[Slot, Use]:
        """`uses`, given that these matrices are convolutions in PyTorch, and so make feature maps."""
        return self._traced.uses_with_kernels(kernels) if kernels else self.uses

    def low_rank_updates(self, spare: Set[Slot]) -> Mapping[Slot, KernelUpdate]:
        """The update of each kernel that has one whose factors are among the `spare` leaves."""
        return self._traced.low_rank_updates(spare)

    @cached_property
    def _traced(self) -> Traced:
        try:
            return self._read()
        except Untraceable as error:
            self.failure = str(error)
            return Traced({}, set(), set(), lambda spare: {}, lambda kernels: {})


class ModelNode:
    """One path of the model, with the leaves and the layer that are there."""

    __slots__ = ("children", "layer", "path", "slots")

    def __init__(self, path: Path) -> None:
        self.path = path
        self.children: dict[str, ModelNode] = {}
        self.slots: list[Slot] = []
        self.layer: LayerTraits | None = None

    def walk(self) -> Iterator["ModelNode"]:
        yield self
        for child in self.children.values():
            yield from child.walk()


class Model:
    """Finds a model's leaves and layers by dotted name, however the model spells its indices."""

    def __init__(self, slots: Sequence[Slot], layers: Mapping[Path, LayerTraits], flow: Flow | None = None) -> None:
        self.flow = flow
        self.slots = slots
        self.layers = layers
        self._root = ModelNode(())
        self._found: dict[str, list[ModelNode]] = {"": [self._root]}
        for slot in slots:
            for place in slot.places:
                self.node(place).slots.append(slot)
        for path, layer in layers.items():
            self.node(path).layer = layer
        for path, layer in layers.items():
            # PyTorch adds no name for a wrapper, so the wrapper's name also finds what is inside it.
            if inner := self.node(path).children.get(layer.wrapped_child):
                wrapper = self.node(path)
                wrapper.children, wrapper.layer = inner.children | wrapper.children, inner.layer

    def find(self, name: str) -> list[ModelNode]:
        """The nodes that `name` may mean: `x.0` is any of `x_0`, `x/0`, `x/layers_0` and `x/layers/0`."""
        if name not in self._found:
            self._found[name] = list(dict.fromkeys(self._search(self._resolved(name))))
        return self._found[name]

    def layer_at(self, name: str) -> LayerTraits | None:
        layers = [node.layer for node in self.find(name) if node.layer]
        return layers[0] if len(layers) == 1 else None

    def slots_at(self, name: str, collection: str = "params") -> list[tuple[Slot, Path]]:
        """The leaves that `name` may mean, and where. The collection only breaks a tie."""
        parent, _, leaf = self._resolved(name).rpartition(".")
        nodes = (
            self.find(name) if is_index(leaf) else [n.children[leaf] for n in self.find(parent) if leaf in n.children]
        )
        found = {slot: node.path for node in nodes for slot in node.slots}
        if len(found) > 1:
            return [item for item in found.items() if item[0].collection == collection] or list(found.items())
        return list(found.items())

    def _resolved(self, name: str) -> str:
        """The name with dots for slashes, and for each `{-n}` the n-th highest number among the siblings."""
        name = name.replace("/", ".")
        while "{-" in name and (field := FROM_END.search(name)):
            parent, _, stem = name[: field.start()].rpartition(".")
            keys = (
                key.removeprefix(stem) for node in self.find(parent) for key in node.children if key.startswith(stem)
            )
            numbers = sorted({int(key) for key in keys if is_index(key)})
            if len(numbers) < int(field[1]):
                break
            name = f"{name[: field.start()]}{numbers[-int(field[1])]}{name[field.end() :]}"
        return name

    def _search(self, name: str) -> Iterator[ModelNode]:
        parent, _, key = name.rpartition(".")
        if not is_index(key):
            yield from (node.children[key] for node in self.find(parent) if key in node.children)
            return
        # linen joins indices to the name before them, so `a.0.1` may be `a/0/1`, `a/0_1` or `a_0_1`.
        while is_index(key.partition("_")[0]):
            for node in self.find(parent):
                yield from _members(node, key)
            if not parent:
                return
            parent, _, previous = parent.rpartition(".")
            key = f"{previous}_{key}"
        yield from (node.children[key] for node in self.find(parent) if key in node.children)

    def node(self, path: Path) -> ModelNode:
        """The node at exactly this path, made if need be."""
        node = self._root
        for key in path:
            # A key may hold slashes, as Haiku's do, which rules take for dots.
            for segment in key.replace("/", ".").split("."):
                if segment not in node.children:
                    node.children[segment] = ModelNode((*node.path, segment))
                node = node.children[segment]
        return node


def _members(node: ModelNode, index: str) -> Iterator[ModelNode]:
    """The children that may be this member of a list, or of a `Sequential`."""
    for key in (index, f"layers_{index}"):
        if key in node.children:
            yield node.children[key]
    layers = node.children.get("layers")
    if layers is not None and index in layers.children:
        yield layers.children[index]


def linen_path(name: str) -> Path:
    """Join each index to its parent, as linen names the members of a list."""
    path: list[str] = []
    for segment in name.split("."):
        if not (segment.isdigit() and is_index(segment)):
            path.append(segment)
        elif path:
            path[-1] += f"_{segment}"
        else:
            path.append(f"layers_{segment}")
    return tuple(path)


def spellings(path: Iterable[str]) -> list[str]:
    """The dotted names that would find `path`, the literal one first."""
    literal = ".".join(path)
    indexed = re.sub(r"_(\d+)(?=(?:_\d+)*(?:\.|$))", r".\1", literal)
    return list(dict.fromkeys([literal, indexed, re.sub(r"(?<![^.])layers\.(?=\d+(?![^.]))", "", indexed)]))
