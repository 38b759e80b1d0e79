"""What the parsers share: the state of one opening, their result, and their way to refuse a file."""

import json
import math
import re
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from fluximport.errors import CheckpointError
from fluximport.formats import limits
from fluximport.storage.folder import Folder, Unavailable
from fluximport.storage.messages import about
from fluximport.tensors import LazyTensor, Storage, unreadable
from fluximport.text import format_bytes, format_shape

# A Stable-Baselines3 zip has a member of this name, and its tree a key.
BASELINES_VERSION = "_stable_baselines3_version"


class Refusal(Exception):
    """Why a file cannot be read, said without the file's name. `errors_about` adds that."""


@contextmanager
def errors_about(name: str) -> Iterator[None]:
    """Turn a refusal into a `CheckpointError` about `name`."""
    try:
        yield
    except Refusal as refusal:
        raise CheckpointError(about(name, refusal)) from refusal.__cause__
    except RecursionError:
        raise CheckpointError(about(name, "its contents are nested too deeply")) from None


def cut_short(size: int, needed: int) -> Refusal:
    return Refusal(
        f"the file is cut short: it has {size} bytes and needs at least {needed}. Download or copy it again."
    )


def read_exactly(storage: Storage, offset: int, length: int) -> bytes:
    if offset + length > storage.size:
        raise cut_short(storage.size, offset + length)
    return storage.read(offset, length)


def checked_sizes(values: object, what: str) -> tuple[int, ...]:
    """A shape, strides or offsets from a file, once they are known to be such."""
    if isinstance(values, (list, tuple)) and len(values) <= limits.RANK:
        for value in values:
            if type(value) is not int or not 0 <= value < 1 << 63:
                break
        else:
            return tuple(values)
    raise Refusal(f"{what} is not a list of at most {limits.RANK} non-negative 64-bit integers")


def checked_shape(values: object) -> tuple[int, ...]:
    shape = checked_sizes(values, "a tensor's shape")
    # NumPy refuses such a shape even where a zero makes it empty.
    if math.prod(filter(None, shape)) >= 1 << 58:
        raise Refusal(f"the shape {format_shape(shape)} is too large for any array")
    return shape


def path_inside(member: object, role: str) -> str:
    """A relative path from a file, in one spelling, once it is known to stay in its folder."""
    if not isinstance(member, str) or not member:
        raise Refusal(f"the name of a {role} is not text")
    parts = [part for part in member.split("/") if part != "."]
    if not member.isprintable() or not parts or {"", ".."} & set(parts) or re.search(r"[\\:]|%2[eEfF]|%5[cC]", member):
        raise Refusal(f"the {role} name {member!r} points outside its folder")
    return "/".join(parts)


def parse_json(text: bytes, what: str) -> Any:
    """Parse JSON that has a bounded number of objects, and no name with two meanings."""
    if text.count(b"[") + text.count(b"{") > limits.OBJECTS or text.count(b",") > 2 * limits.OBJECTS:
        raise Refusal(f"{what} passes the limit of {limits.OBJECTS} objects")

    def unambiguous(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        result = dict(pairs)
        if len(result) < len(pairs):
            for name, value in pairs:
                if result[name] is not value and result[name] != value:
                    raise Refusal(f"{what} has two different entries for the duplicate name {name!r}")
        return result

    try:
        return json.loads(text.decode().removeprefix("\ufeff"), object_pairs_hook=unambiguous)
    except ValueError as error:
        raise Refusal(f"{what} is not valid JSON ({error})") from None


@dataclass
class FileContents:
    """A whole file, as nested dicts and lists with lazy tensors at the leaves."""

    tree: Any
    metadata: dict[str, str] = field(default_factory=dict)
    unread: list[str] = field(default_factory=list)
    """What else the file holds, such as a module's code, which the tree does not show and a rewrite would lose."""


class RankShard(NamedTuple):
    """What one rank's file holds of a DTensor."""

    local: LazyTensor
    coordinates: tuple[int, ...]
    """The rank's place on each axis of the mesh."""
    cut_axes: tuple[int | None, ...]
    """For each axis of the mesh, the tensor's axis that is cut along it. None where the ranks hold copies."""


class Reading:
    """The files of one checkpoint, and what has been learnt about their tensors."""

    def __init__(self, *, verify: bool | None = None) -> None:
        self.verify = verify
        """When CRCs are checked: on opening if True, as records are read if None, and never if False."""
        self.files: list[Storage] = []
        self._named_files: dict[tuple[Folder, str], Storage] = {}
        self.notes: dict[Hashable, str] = {}
        self.rank_shards: dict[Hashable, RankShard] = {}
        """By the identity of the tensor that is listed for the whole DTensor."""
        self.remarks: list[str] = []
        self.checked = self.unchecked = 0
        self._allowance = limits.EXPANSION_BYTES

    def adopt(self, file: Storage) -> Storage:
        self.files.append(file)
        self._allowance += limits.EXPANSION_RATIO * file.size
        return file

    def open_named(self, folder: Folder, member: object, role: str) -> Storage:
        """Open a file that another file names, once however it is spelt.

        Links are followed, since the Hub's cache is made of them.
        """
        path = path_inside(member, role)
        if (folder, path) not in self._named_files:
            try:
                self._named_files[folder, path] = self.adopt(folder.open(path))
            except Unavailable:
                raise
            except FileNotFoundError:
                raise Refusal(f"the {role} {member} is missing from {folder.name}") from None
        return self._named_files[folder, path]

    def open_named_files(self, folder: Folder, members: Iterable[object], role: str) -> list[Storage]:
        """As `open_named` for each, but side by side on a server."""
        paths = [path_inside(member, role) for member in members]
        folder.map(lambda path: self.open_named(folder, path, role), list(dict.fromkeys(paths)))
        return [self._named_files[folder, path] for path in paths]

    def note(self, tensor: LazyTensor, text: str) -> LazyTensor:
        """Record that a tensor is stored otherwise than it reads."""
        self.notes[tensor.identity] = text
        return tensor

    def spend(self, size: int) -> str | None:
        """Count bytes that reading will allocate. The result says why not, if they are too many."""
        if size > self._allowance:
            return (
                f"its {format_bytes(size)} would pass the limit on how far a file may expand "
                f"({format_bytes(limits.EXPANSION_BYTES)} plus {limits.EXPANSION_RATIO} times its size)"
            )
        self._allowance -= size
        return None

    def require(self, size: int, what: str) -> None:
        """Count bytes without which the file cannot be opened."""
        if (cause := self.spend(size)) is not None:
            raise Refusal(f"cannot read {what}: {cause}")

    def admit(self, tensor: LazyTensor, file: str, name: Callable[[], str]) -> LazyTensor:
        """The tensor, or a stand-in that names it and says why it cannot be read."""
        cause = tensor.problem or self.spend(tensor.nbytes)
        if cause is None:
            return tensor
        stand_in = unreadable(tensor.shape, tensor.dtype, about(file, f"cannot read {name()}: {cause}"))
        if tensor.problem and tensor.identity in self.rank_shards:
            self.rank_shards[stand_in.identity] = self.rank_shards[tensor.identity]
        return stand_in

    def verdict(self) -> str:
        """What `verify` came to, given that it found no fault."""
        if not self.checked:
            return "nothing was verified, as the file has no CRCs"
        rest = f"; {self.unchecked} more have none" if self.unchecked else ""
        return f"verified the CRCs of {self.checked} zip members{rest}"

    def close(self) -> None:
        for file in self.files:
            file.close()
