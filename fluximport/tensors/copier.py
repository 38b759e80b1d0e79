"""Running copies on a pool of threads."""

import threading
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Self

from fluximport.tensors.storage import Storage
from fluximport.tensors.tiles import Copy, TileReader, copy_at_once

# Long enough to outweigh the hand-over, and to keep two threads off the same pages of a result.
_TASK_BYTES = 16 << 20
# Handing less than this to another thread costs more than doing it.
_INLINE_BYTES = 128 << 10


class Pending:
    """Copies that are under way."""

    def __init__(self, futures: list[Future[None]]) -> None:
        self._futures = futures

    def wait(self) -> None:
        for future in self._futures:
            future.result()


class Copier:
    """A context manager that runs copies in the background. Leaving it cancels those not yet begun."""

    def __init__(self) -> None:
        self._pools: dict[int, ThreadPoolExecutor] = {}
        self._local = threading.local()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        for pool in self._pools.values():
            pool.shutdown(cancel_futures=True)

    def start(self, copies: Iterable[Copy], resolved: dict[Storage, Storage] | None = None) -> Pending:
        """Begin the copies. A computed storage is computed once, and once only for calls that share `resolved`."""
        resolved = {} if resolved is None else resolved
        futures = []
        for copy in copies:
            if copy.storage not in resolved:
                resolved[copy.storage] = copy.storage.resolve()
            storage = resolved[copy.storage]
            if storage is not copy.storage:
                copy = copy._replace(storage=storage)
            # A storage that reads through wide gaps is slow to answer, and wants its requests side by side.
            is_distant = storage.gap_bytes > Storage.gap_bytes
            if not is_distant and copy.out.nbytes <= _INLINE_BYTES:
                if not copy_at_once(copy):
                    self._run(copy.in_file_order())
                continue
            if storage.readers not in self._pools:
                self._pools[storage.readers] = ThreadPoolExecutor(storage.readers, "fluximport")
            for task in copy.in_file_order().tasks(0 if is_distant else _TASK_BYTES):
                futures.append(self._pools[storage.readers].submit(self._run, task))
        return Pending(futures)

    def _run(self, copy: Copy) -> None:
        if not hasattr(self._local, "reader"):
            self._local.reader = TileReader()
        self._local.reader.run(copy)
