"""Reading many small tensors of one layout, with a row in a table in place of the usual objects for each."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from numpy.typing import NDArray

from fluximport.tensors.buffers import aligned_empty
from fluximport.tensors.copier import Copier
from fluximport.tensors.copies import Copy
from fluximport.tensors.lazy import LazyTensor
from fluximport.tensors.storage import FilePlace, MemoryStorage
from fluximport.tensors.views import Strided
from fluximport.tensors.workers import Pending


class Alike(NamedTuple):
    """Windows that differ only in where they lie: each at a place in a local file, or else in memory."""

    example: Strided
    """A window of this layout, even where the lists are empty."""
    keys: list[int]
    windows: list[Strided]
    places: list[FilePlace | None]

    def part(self, start: int, stop: int) -> "Alike":
        return Alike(self.example, self.keys[start:stop], self.windows[start:stop], self.places[start:stop])

    def start_reading(self, copier: Copier, reads: Pending) -> NDArray[Any]:
        """The array in which the windows will be stacked, once `reads` is done."""
        out = aligned_empty((len(self.windows), *self.example.shape), self.example.dtype)

        def copy_at(row: int) -> Copy:
            (copy,) = self.windows[row].copies(out[row, ...])
            return copy

        if self.windows:
            copier.add_alike(copy_at, self.places, reads)
        return out


def group_alike(tensors: Iterable[tuple[int, LazyTensor]], max_bytes: int) -> list[Alike]:
    """Group those of the tensors that are small, and that can be read in any order at no extra cost."""
    groups: dict[Any, Alike | None] = {}
    for key, tensor in tensors:
        if not isinstance(tensor, Strided):
            continue
        if (layout := tensor.layout) not in groups:
            groups[layout] = Alike(tensor, [], [], []) if 0 < tensor.nbytes <= max_bytes else None
        if (group := groups[layout]) is not None:
            place = tensor.storage.in_file(tensor.offset)
            if place or isinstance(tensor.storage, MemoryStorage):
                group.keys.append(key)
                group.windows.append(tensor)
                group.places.append(place)
    return [group for group in groups.values() if group and group.keys]
