"""Reading lazy tensors on a pool of threads."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, Self, TypeVar

import numpy as np
from numpy.typing import NDArray

from fluximport.tensors.buffers import aligned_empty
from fluximport.tensors.copies import SMALL_COPY, Copy, Readable
from fluximport.tensors.file_batches import FileBatches
from fluximport.tensors.native import kernel
from fluximport.tensors.regions import RegionStorage
from fluximport.tensors.storage import ComputedStorage, FilePlace, Storage
from fluximport.tensors.tiles import ThreadReaders, copy_at_once
from fluximport.tensors.workers import Pending, Task, Workers

Part = TypeVar("Part", bound=Readable)

# Long enough to outweigh the hand-over, and to keep two threads off the same pages of a result.
_TASK_BYTES = 16 << 20


class Copier:
    """A context manager that runs copies in the background. Leaving it abandons those that are not done.

    `tensors` are those that will be read. A result that exists only whole is computed once for all of them, and is
    dropped when the last one that uses it has been through `parts`, `slabs` or `release`.
    """

    def __init__(self, tensors: Iterable[Readable] = ()) -> None:
        self._workers = Workers()
        self._readers = ThreadReaders()
        self._batches = FileBatches(self._workers, self._readers)
        self._users: dict[Storage, int] = {}
        self._resolved: dict[Storage, Storage] = {}
        self._using_results: set[Pending] = set()
        for tensor in tensors:
            self._hold(tensor)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._workers.stop()
        self._batches.drop()
        self._resolved.clear()

    def read(self, tensor: Readable) -> NDArray[Any]:
        out = aligned_empty(tensor.shape, tensor.dtype)
        self.start(tensor.copies(out)).wait()
        return out

    def slabs(self, tensor: Readable, max_bytes: int) -> Iterator[NDArray[Any]]:
        """The values of one of the copier's tensors, in consecutive row-major parts of at most `max_bytes`."""
        return map(self.read, self.parts(tensor, list(tensor.slabs(max_bytes))))

    def parts(self, tensor: Readable, parts: Sequence[Part]) -> Iterator[Part]:
        """Yield the parts in which one of the copier's tensors is read. Start each before taking the next."""
        for part in parts:
            self._hold(part)
        self.release(tensor)
        for part in parts:
            yield part
            self.release(part)

    def start(self, copies: Iterable[Copy]) -> Pending:
        """Start copies that will be awaited by themselves."""
        self._start(copies, group := self.group(), gathers_small=False)
        return group

    def group(self) -> Pending:
        """An empty group, for `add`."""
        return Pending(self._workers, self._batches.submit)

    def add(self, copies: Iterable[Copy], group: Pending) -> None:
        """Start copies that will be awaited along with many others, so that small ones can share a task."""
        self._start(copies, group, gathers_small=True)

    def add_alike(self, copy_at: Callable[[int], Copy], places: Sequence[FilePlace | None], group: Pending) -> None:
        """Start small copies of one layout, into consecutive rows of an array. `places` has where each begins."""
        for row in self._batches.add_alike(copy_at, places, group):
            self.add([copy_at(row)], group)

    def _start(self, copies: Iterable[Copy], group: Pending, *, gathers_small: bool) -> None:
        resolved: dict[Storage, Storage] = {}
        has_tasks = False
        for copy in copies:
            storage = self._resolve(copy.storage, resolved)
            if storage is not copy.storage:
                copy = copy._replace(storage=storage)
            # A distant storage wants even small requests side by side.
            is_distant = storage.is_distant
            if not is_distant and copy.out.nbytes <= SMALL_COPY:
                if not (gathers_small and self._batches.add(copy, group)) and not copy_at_once(copy):
                    self._run(copy.in_file_order(), resolved)
                continue
            ordered = copy.in_file_order()
            tasks = list(_tasks(ordered, 0 if is_distant else _TASK_BYTES))
            if len(tasks) > 1 and ordered.is_transposing() and not is_distant:
                for task in _page_tasks(ordered.out):
                    self._workers.submit(task, [group], storage.readers)
            for part in tasks:
                if not self._batches.add(part, group):
                    self._workers.submit(partial(self._run, part, resolved), [group], storage.readers)
            has_tasks = True
        if has_tasks and any(isinstance(storage, ComputedStorage) for storage in resolved):
            self._using_results.add(group)

    def _run(self, copy: Copy, resolved: Mapping[Storage, Storage]) -> None:
        self._readers.reader.run(copy, resolved)

    def _resolve(self, storage: Storage, resolved: dict[Storage, Storage]) -> Storage:
        """Prepare a storage and those under it, so that no copy thread downloads a file or runs a user's function."""
        if (result := resolved.get(storage)) is None:
            if storage.inputs and isinstance(storage, RegionStorage):
                for tensor in storage.inputs:
                    for below in tensor.storages():
                        self._resolve(below, resolved)
            result = resolved[storage] = self._resolved.get(storage) or self._resolve_anew(storage)
        return result

    def _resolve_anew(self, storage: Storage) -> Storage:
        if isinstance(storage, ComputedStorage):
            # Earlier results stay in memory until their copies are done.
            while self._using_results:
                self._using_results.pop().wait()
            result = storage.compute(self.read)
        else:
            result = storage.resolve()
        if result is not storage and storage in self._users:
            self._resolved[storage] = result
            for tensor in storage.inputs:
                self.release(tensor)
        return result

    def _hold(self, tensor: Readable) -> None:
        for storage in tensor.storages():
            self._users[storage] = count = self._users.get(storage, 0) + 1
            for below in storage.inputs if count == 1 else ():
                self._hold(below)

    def release(self, tensor: Readable) -> None:
        """Say that every copy of one of the copier's tensors has been started."""
        for storage in tensor.storages():
            if (count := self._users.get(storage, 0)) > 1:
                self._users[storage] = count - 1
            elif count:
                del self._users[storage]
                # A storage that was computed has released its inputs already.
                for below in () if self._resolved.pop(storage, None) else storage.inputs:
                    self.release(below)


def _tasks(copy: Copy, task_bytes: int) -> Iterable[Copy]:
    if isinstance(copy.storage, RegionStorage):
        # Computing takes longer than copying, so shorter tasks are worth handing over.
        return (part for part, _ in copy.storage.tiles(copy, task_bytes // 2))
    return [copy] if copy.out.nbytes <= task_bytes else copy.tasks(task_bytes)


def _page_tasks(out: NDArray[Any]) -> Iterator[Task]:
    """Tasks that each fault in a part of `out`.

    Every tile of a transposition writes to every page. Threads that met at a new page would each clear one for it.
    """
    dense = out.transpose(sorted(range(out.ndim), key=lambda axis: -out.strides[axis]))
    if (native := kernel.best_kernel()) and dense.flags.c_contiguous:
        data = dense.ravel().view(np.uint8)
        for start in range(0, data.size, _TASK_BYTES // 2):
            yield partial(native.fault_in, data[start : start + _TASK_BYTES // 2])
