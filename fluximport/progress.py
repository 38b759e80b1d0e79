"""A progress bar for work that is measured in bytes."""

import contextlib
import sys
from collections.abc import Callable, Iterator

# Anything smaller is over before a bar could be read.
_WORTH_A_BAR = 256 << 20

Advance = Callable[[int], None]


def unreported(count: int) -> None:
    """The `Advance` of work that no one watches."""


@contextlib.contextmanager
def byte_progress(label: str, total: int, show: bool | None) -> Iterator[Advance]:
    """Yield a function to call with each count of bytes done. `show=None` shows large jobs on a terminal."""
    if show is None:
        show = total >= _WORTH_A_BAR and sys.stderr is not None and sys.stderr.isatty()
    if not show:
        yield unreported
        return
    # Most work shows no bar, and should not wait for this import.
    from rich.console import Console
    from rich.progress import BarColumn, DownloadColumn, Progress, TextColumn, TimeRemainingColumn, TransferSpeedColumn

    columns = TextColumn(label), BarColumn(), DownloadColumn(True), TransferSpeedColumn(), TimeRemainingColumn()
    with Progress(*columns, console=Console(stderr=True), redirect_stdout=False, redirect_stderr=False) as bar:
        task = bar.add_task(label, total=total)
        yield lambda count: bar.advance(task, count)
