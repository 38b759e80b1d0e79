"""From a pickle's graph to a tree of plain data with lazy tensors at the leaves."""

from collections.abc import Callable, Iterable
from typing import Any

from fluximport.formats import limits
from fluximport.formats.reading import FileContents, Reading, Refusal
from fluximport.formats.torch.pickles import objects, views
from fluximport.formats.torch.pickles.nodes import Blob, Global, Pairs, PickledCall, TorchStorage
from fluximport.formats.torch.pickles.rebuild import Rebuilder
from fluximport.tensors import LazyTensor, Storage

Members = Callable[[PickledCall], list[tuple[Any, Any]] | None]

_NUMBERS = (type(None), bool, int, float, complex)
_TEXT = (str, bytes, Blob, Global)
# An unknown object of more items than this is spelt out only where it first appears. Such objects often
# point at each other, and following every path between them would never end.
_SMALL_OBJECT = 256


class TreeBuilder:
    """Builds the tree of a pickle's graph. It unfolds shared containers and cuts cycles, within the limits."""

    def __init__(
        self,
        file: str,
        reading: Reading,
        unpack: Callable[[Storage], Any],
        members: Members = objects.module_members,
    ) -> None:
        """`members` lists the state of an object that is a module, and is None for any other."""
        self._file = file
        self._reading = reading
        self._members = members
        self._tensors = Rebuilder(file, reading, self._where, unpack)
        self._path: list[str] = []
        self._path_length = 0
        self._open: set[int] = set()
        self._seen: dict[int, Any] = {}
        self._large: set[PickledCall] = set()
        self._has_modules = False
        self._items = self._text = 0
        self._repeats_left = limits.REPEATS

    def build(self, root: Any) -> Any:
        try:
            return self._convert(root)
        except Refusal as refusal:
            where = f"item {self._where()}" if self._where().isdigit() else self._where()
            raise Refusal(f"{where}: {refusal}" if self._path else str(refusal)) from None

    def contents(self, root: Any) -> FileContents:
        tree = self.build(root)
        return FileContents(tree, unread=["a whole module"] if self._has_modules else [])

    def _where(self) -> str:
        return ".".join(self._path) or "tensor"

    def _convert(self, node: Any) -> Any:
        node = self._tensors.rebuild(node)
        if isinstance(node, (LazyTensor, TorchStorage)):
            # Its name is put together one level at a time.
            self._visit(node, len(self._path))
            self._spend_text(self._path_length)
            tensor = views.whole(node) if isinstance(node, TorchStorage) else node
            return self._reading.admit(tensor, self._file, self._where)
        if isinstance(node, _NUMBERS):
            self._spend_text(node.bit_length() >> 3 if type(node) is int else 0)
            return node
        if isinstance(node, _TEXT):
            if isinstance(node, Blob):
                node = node.load()
            elif isinstance(node, Global):
                node = str(node)
            self._spend_text(len(node))
            return node
        if id(node) in self._open:
            return "<cycle>"
        if len(self._open) >= limits.DEPTH:
            raise Refusal(f"the nesting passes the limit of {limits.DEPTH} levels")
        self._open.add(id(node))
        if isinstance(node, PickledCall):
            result = self._object(node)
        elif isinstance(node, Pairs):
            self._visit(node, len(node.flat) // 2)
            result = self._dict(node.items())
        else:
            self._visit(node, len(node))
            result = type(node)(self._children(enumerate(node)))
        self._open.remove(id(node))
        return result

    def _visit(self, node: Any, size: int) -> None:
        self._items += 1 + size
        if id(node) not in self._seen:
            self._repeats_left += limits.REPEAT_RATIO * (1 + size)
        else:
            # A container takes several times as long to unfold as a plain item does.
            self._repeats_left -= 4 + size
            if self._repeats_left < 0:
                raise Refusal("its containers are referenced too many times, past the limit on expansion")
        if self._items > limits.ITEMS or len(self._seen) > limits.CONTAINERS:
            raise Refusal(f"it passes the limit of {limits.CONTAINERS} containers, or of {limits.ITEMS} items")
        # Holding the node keeps its id from being reused.
        self._seen[id(node)] = node

    def _spend_text(self, length: int) -> None:
        self._text += length
        if self._text > limits.TEXT_BYTES:
            raise Refusal(f"its names and text expand past the limit of {limits.TEXT_BYTES} bytes")

    def _children(self, entries: Iterable[tuple[Any, Any]]) -> list[Any]:
        values = []
        for key, node in entries:
            if type(node) is float or (type(node) is int and node.bit_length() < 64):
                values.append(node)
                continue
            name = str(key)
            self._path.append(name)
            self._path_length += len(name) + 1
            values.append(self._convert(node))
            self._path_length -= len(name) + 1
            self._path.pop()
        return values

    def _dict(self, entries: Iterable[tuple[Any, Any]]) -> dict[Any, Any]:
        nodes: dict[Any, Any] = {}
        for position, (pickled, node) in enumerate(entries):
            if (key := self._key(pickled, position)) in nodes:
                raise Refusal(f"two keys of a dict collide as {key!r}")
            nodes[key] = node
        return dict(zip(nodes, self._children(nodes.items()), strict=True))

    def _key(self, node: Any, position: int) -> Any:
        """Text and ordinary numbers are kept. Any other key becomes text that tells it apart."""
        node = self._tensors.rebuild(node)
        if isinstance(node, PickledCall):
            node = objects.simplify(node, self._file)
        if isinstance(node, _TEXT + _NUMBERS):
            key = self._convert(node)
            is_cheap_to_hash = not isinstance(key, complex) and (type(key) is not int or abs(key) < 1 << 64)
            return key if is_cheap_to_hash else str(key)
        match node:
            case tuple() if len(node) <= 16 and all(map(_is_brief, node)):
                return self._convert(repr(node))
            case PickledCall(Global(_, name), (str() | int() as value,), None):
                return self._convert(f"{name}({value!r})")
            case PickledCall(Global(_, name)):
                return self._convert(f"<{name} {position}>")
        return f"<key {position}>"

    def _object(self, call: PickledCall) -> Any:
        if (members := self._members(call)) is not None:
            self._visit(call, len(members))
            self._has_modules = True
            return self._state_dict(members)
        if (simple := objects.simplify(call, self._file)) is not call:
            self._visit(call, 0)
            value = self._convert(simple)
            is_set = isinstance(call.function, Global) and call.function.name in ("set", "frozenset")
            if is_set and isinstance(value, list) and all(type(item) is str for item in value):
                return set(value)
            return value
        if call in self._large:
            return self._dict([("__class__", call.function)])
        before = self._items
        fields = objects.describe(call)
        self._visit(call, len(fields.flat) // 2)
        result = self._dict(fields.items())
        if self._items - before > _SMALL_OBJECT:
            self._large.add(call)
        return result

    def _state_dict(self, members: list[tuple[Any, Any]]) -> dict[str, Any]:
        """A module's tensors under flat dotted names, so that no child is mistaken for a wrapper."""
        present = {name: node for name, node in members if type(name) is str and node is not None}
        result: dict[str, Any] = {}
        for name, value in self._dict(present.items()).items():
            inner = value.items() if isinstance(value, dict) else None
            flat = {name: value} if inner is None else {f"{name}.{key}": item for key, item in inner}
            self._spend_text(sum(map(len, flat)))
            if not result.keys().isdisjoint(flat):
                raise Refusal(f"two names under {name} collide")
            result |= flat
        return result


def _is_brief(node: Any) -> bool:
    return isinstance(node, _NUMBERS) or (isinstance(node, str) and len(node) < 256)
