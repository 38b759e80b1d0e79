"""Threads that can be abandoned.

`ThreadPoolExecutor` joins its threads when the interpreter exits, so one stalled request would keep the process alive.
"""

import queue
import threading
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")
Task = Callable[[], None]

_SIGNAL_SECONDS = 0.2


class Workers:
    """Runs groups of tasks on daemon threads. The first error stops them all, and every `wait` raises it."""

    def __init__(self) -> None:
        self._queues: dict[int, queue.SimpleQueue[tuple[Task, Collection[Pending]] | None]] = {}
        self._started: dict[int, int] = {}
        self._changed = threading.Condition()
        self._error: BaseException | None = None
        self._is_stopped = False

    def submit(self, task: Task, groups: "Collection[Pending]", width: int) -> None:
        """Queue a task, which each of `groups` waits for, for the pool that has up to `width` threads."""
        with self._changed:
            self._raise_error()
            for group in groups:
                group.left += 1
        if width not in self._queues:
            self._queues[width], self._started[width] = queue.SimpleQueue(), 0
        self._queues[width].put((task, groups))
        if self._started[width] < width:
            self._started[width] += 1
            threading.Thread(target=self._work, args=(self._queues[width],), name="fluximport", daemon=True).start()

    def wait(self, group: "Pending") -> None:
        with self._changed:
            group.is_awaited = True
            while group.left and self._error is None:
                # A signal that lands on another thread, or just before the wait, does not interrupt it.
                self._changed.wait(_SIGNAL_SECONDS)
            self._raise_error()

    def stop(self) -> None:
        """Drop the tasks that have not begun, and return without waiting for those that have."""
        self._is_stopped = True
        for width, tasks in self._queues.items():
            for _ in range(self._started[width]):
                tasks.put(None)

    def _raise_error(self) -> None:
        if self._error is not None:
            raise self._error

    def _work(self, tasks: "queue.SimpleQueue[tuple[Task, Collection[Pending]] | None]") -> None:
        while (item := tasks.get()) is not None:
            groups = item[1]
            try:
                if not self._is_stopped and self._error is None:
                    item[0]()
            except BaseException as error:
                self._error = self._error or error
            # The task refers to large arrays, which must be free by the time that its group is done.
            del item
            with self._changed:
                for group in groups:
                    group.left -= 1
                if self._error is not None or any(group.is_awaited and not group.left for group in groups):
                    self._changed.notify_all()


class Pending:
    """A group of tasks that are under way. `submit_rest` submits those that are being held back."""

    __slots__ = ("_submit_rest", "_workers", "is_awaited", "left")

    def __init__(self, workers: Workers, submit_rest: Task = lambda: None) -> None:
        self._workers = workers
        self._submit_rest = submit_rest
        self.left = 0
        self.is_awaited = False

    def wait(self) -> None:
        self._submit_rest()
        self._workers.wait(self)


def map_on_threads(function: Callable[[Item], Result], items: Sequence[Item], width: int) -> list[Result]:
    """`function` of each item, on up to `width` threads. An error or Ctrl-C ends the call at once."""
    results: dict[int, Result] = {}

    def run(index: int) -> None:
        results[index] = function(items[index])

    workers = Workers()
    try:
        pending = Pending(workers)
        for index in range(len(items)):
            workers.submit(partial(run, index), [pending], width)
        pending.wait()
    finally:
        workers.stop()
    return [results[index] for index in range(len(items))]
