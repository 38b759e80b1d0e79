"""What a pickle holds besides plain values. All of it is inert: a record of names, never the named thing."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from fluximport.formats import limits
from fluximport.formats.reading import Refusal, errors_about
from fluximport.tensors import ComputedStorage, MemoryStorage, Storage


@dataclass(frozen=True, slots=True)
class Global:
    """The name of a class or function."""

    module: str
    name: str

    def __str__(self) -> str:
        return f"{self.module}.{self.name}"

    def is_from(self, package: str) -> bool:
        return self.module == package or self.module.startswith(package + ".")


class Pairs:
    """A dict as alternating keys and values. Hashing a key from a file could take for ever."""

    __slots__ = ("_named", "flat")

    def __init__(self, flat: list[Any]) -> None:
        self.flat = flat
        self._named: dict[str, Any] | None = None

    def items(self) -> "zip[tuple[Any, Any]]":
        return zip(self.flat[::2], self.flat[1::2], strict=True)

    def named(self) -> dict[str, Any]:
        """The entries whose keys are text. Only for a pickle that has been read to its end."""
        if self._named is None:
            self._named = {key: value for key, value in self.items() if type(key) is str}
        return self._named


@dataclass(slots=True, eq=False, repr=False)
class PickledCall:
    """An object that the pickle would make by calling `function`, and what it would then put into it."""

    function: Any
    args: tuple[Any, ...]
    state: Any = None
    entries: Pairs | None = None
    items: list[Any] | None = None


@dataclass(slots=True, eq=False)
class Blob:
    """A long string, left in the file since it is most likely an array's data."""

    data: Storage
    is_text: bool

    def load(self) -> str | bytes:
        if self.data.size > limits.TEXT_BYTES:
            raise Refusal(f"a string of {self.data.size} bytes passes the limit of {limits.TEXT_BYTES}")
        data = self.data.read(0, self.data.size)
        return decode(data) if self.is_text else data


@dataclass(slots=True, eq=False)
class TorchStorage:
    """The bytes behind PyTorch tensors. `kind` is the name of the storage's class."""

    data: Storage
    kind: str
    big_endian: bool = False


def decode(data: bytes) -> str:
    """Bytes as text, from which they can be recovered even if they are not UTF-8. Python 2 wrote both alike."""
    return data.decode("utf-8", "surrogateescape")


def attribute(state: Any, name: str) -> Any:
    """An entry of an object's state, which is a dict, or a dict and its slots."""
    parts = state[:2] if type(state) is tuple else (state,)
    for part in parts:
        if isinstance(part, Pairs) and name in part.named():
            return part.named()[name]
    return None


def unwrap_size(node: Any) -> Any:
    """The tuple inside a `torch.Size`, and any other node unchanged."""
    match node:
        case PickledCall(Global("torch", "Size"), (sizes,)):
            return sizes
    return node


def as_bytes(node: Any, name: str, size: int | None = None) -> Storage | None:
    """The bytes that a node spells, in any protocol's way. Given their `size`, none are read or made yet."""
    match node:
        case bytes():
            return MemoryStorage(name, node)
        case str():
            return _encoded(lambda: node, len(node), "utf-8", name, size)
        case Blob(data, False):
            return data
        case PickledCall(Global("_codecs", "encode"), (str(text), "latin1" | "latin-1")):
            return _encoded(lambda: text, len(text), "latin-1", name, size)
        case PickledCall(Global("_codecs", "encode"), (Blob(data, True), "latin1" | "latin-1")):
            return _encoded(lambda: decode(data.read(0, data.size)), data.size, "latin-1", name, size)
        case PickledCall(Global("builtins", "bytes" | "bytearray"), ()):
            return MemoryStorage(name, b"")
        case PickledCall(Global("builtins", "bytearray"), (content,)):
            return as_bytes(content, name, size)
    return None


def _encoded(text: Callable[[], str], length: int, encoding: str, name: str, size: int | None) -> Storage:
    def produce() -> bytes:
        with errors_about(name):
            try:
                data = text().encode(encoding, "surrogateescape")
            except UnicodeError:
                raise Refusal("the pickle holds text where bytes belong") from None
            if size is not None and len(data) != size:
                raise Refusal(f"an array needs {size} bytes, but the pickle holds {len(data)}")
            return data

    # A character takes one to four bytes in UTF-8. Outside that ratio, `produce` is sure to refuse.
    if size is not None and size <= 4 * length and length <= 4 * size:
        return ComputedStorage(name, size, produce)
    return MemoryStorage(name, produce())
