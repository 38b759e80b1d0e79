"""Progress bars. rich is imported only for a bar that is shown, since most work shows none."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.progress import Progress, ProgressColumn

# Anything smaller is over before a bar could be read.
_WORTH_A_BAR = 256 << 20

Advance = Callable[[int], None]


def unreported(count: int) -> None:
    """The `Advance` of work that no one watches."""


@contextlib.contextmanager
def byte_progress(label: str, total: int, show: bool | None) -> Iterator[Advance]:
    """Yield a function to call with each count of bytes done. `show=None` shows large jobs on a terminal."""
    if not (total >= _WORTH_A_BAR and _is_terminal() if show is None else show):
        yield unreported
        return
    from rich.progress import DownloadColumn, TimeRemainingColumn, TransferSpeedColumn

    with _bar(label, DownloadColumn(True), TransferSpeedColumn(), TimeRemainingColumn()) as bar:
        task = bar.add_task(label, total=total)
        yield lambda count: bar.advance(task, count)


@contextlib.contextmanager
def count_progress(label: str, total: int, show: bool | None) -> Iterator[Callable[[int], None]]:
    """Yield a function to call with the number of items done so far, which may fall again."""
    if not (_is_terminal() if show is None else show):
        yield unreported
        return
    from rich.progress import MofNCompleteColumn, TimeElapsedColumn

    with _bar(label, MofNCompleteColumn(), TimeElapsedColumn()) as bar:
        task = bar.add_task(label, total=total)
        yield lambda count: bar.update(task, completed=count)


def _is_terminal() -> bool:
    return sys.stderr is not None and sys.stderr.isatty()


def _bar(label: str, *figures: "ProgressColumn") -> "Progress":
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn

    columns = TextColumn(label), BarColumn(), *figures
    return Progress(*columns, console=Console(stderr=True), redirect_stdout=False, redirect_stderr=False)
