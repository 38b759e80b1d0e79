"""Changing a folder one file at a time, in an order that leaves the old weights or the new ones whole at each step.

This serves buckets, and disks that have no links. New shards often have the names of the old ones, so they cannot
simply be copied in. Their index moves first:

    1. model.safetensors.index.json is replaced by one that points at the new shards in the hidden folder.
    2. The new shards are copied over the old ones, which no index names any more.
    3. The index is replaced again, by one that points at the copies.

Between a single file and shards, the file and the index both exist for a moment. Readers take the single file. The
index is marked as `switching` meanwhile, which tells this state from a folder that holds two different models.
"""

import json
import posixpath
from collections.abc import Collection, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from typing import Any, NamedTuple

from fluximport.storage.output.base import Output

_INDEX = ".index.json"
_RESTORABLE_BYTES = 16 << 20


def switch_in_order(
    folder: Output,
    hidden: Output,
    new: Sequence[str],
    old: Sequence[str],
    entry_points: Collection[str],
    small_files: Collection[str],
) -> None:
    """Put the `new` files of `hidden`, which lies in `folder`, in place of the `old`."""
    order = _order_of(hidden, new, old, entry_points, small_files)

    # A failure in this block can be undone, since no old weights have been overwritten.
    with _undone_on_failure(folder, hidden) as undo:
        for name in order.withheld:
            hidden._is_in_use = True
            undo.remember(name)
            (folder / name)._remove()
        for name in order.old_indexes:
            undo.remember(name)
            _mark_old_index(folder / name)
        for name in order.moved_first:
            undo.remember(name)
            (folder / name)._take(hidden / name)
        if order.redirected_index is not None:
            hidden._is_in_use = True
            undo.remember(order.redirected_index)
            _put(folder / order.redirected_index, _index_of_hidden_shards(hidden, order.redirected_index))

    for name in order.old_single_files:
        (folder / name)._remove()
    for name in order.copied_last:
        (folder / name)._copy(hidden / name)
    hidden._is_in_use = False
    # The marked index goes last, since it explains the shards that lie beside a single file.
    for name in [*order.other_old_files, *order.old_indexes]:
        (folder / name)._remove()


class _SwitchOrder(NamedTuple):
    """The names of a switch, by the step that handles them."""

    withheld: list[str]
    """Old configs that have a new version. No config is an error to a reader, where the wrong one is not."""
    moved_first: list[str]
    """New files that can take their places at once, with entry points last."""
    redirected_index: str | None
    """The new index, if it must point into the hidden folder while its shards are copied."""
    copied_last: list[str]
    old_indexes: list[str]
    """These and the next two are old files that no new one replaces."""
    old_single_files: list[str]
    other_old_files: list[str]


def _order_of(
    hidden: Output, new: Sequence[str], old: Sequence[str], entry_points: Collection[str], small_files: Collection[str]
) -> _SwitchOrder:
    indexes = {name for name in entry_points if name.endswith(_INDEX)}
    single_files = set(entry_points) - indexes
    withheld = [name for name in small_files if name in old]

    has_old_weights = not set(old) <= set(small_files)
    new_indexes = [name for name in new if name in indexes]
    redirected_index, copied_last = None, withheld
    if new_indexes and has_old_weights:
        redirected_index = new_indexes[0]
        shards = dict.fromkeys(_read_index(hidden / redirected_index)["weight_map"].values())
        copied_last = [*shards, redirected_index, *withheld]
    moved_first = [name for name in new if name not in copied_last]
    moved_first.sort(key=lambda name: (name in entry_points, name in old))

    leaving = set(old) - set(new)
    return _SwitchOrder(
        withheld,
        moved_first,
        redirected_index,
        copied_last,
        old_indexes=sorted(leaving & indexes),
        old_single_files=sorted(leaving & single_files),
        other_old_files=sorted(leaving - set(entry_points)),
    )


def _read_index(file: Output) -> Any:
    return json.loads(file.read_bytes())


def _marked(index: dict[str, Any]) -> bytes:
    return json.dumps(index | {"metadata": {**index.get("metadata", {}), "switching": True}}).encode()


def _mark_old_index(file: Output) -> None:
    try:
        marked = _marked(_read_index(file))
    except (ValueError, TypeError, AttributeError):
        # A damaged index leads to no model that must stay readable.
        return
    _put(file, marked)


def _index_of_hidden_shards(hidden: Output, name: str) -> bytes:
    index, prefix = _read_index(hidden / name), posixpath.basename(hidden.location)
    homes = {tensor: f"{prefix}/{shard}" for tensor, shard in index["weight_map"].items()}
    return _marked(index | {"weight_map": homes})


def _put(file: Output, data: bytes) -> None:
    with file._write() as stream:
        stream.write(data)


class _Undo:
    """The files that have been touched, each with its old bytes, or None if it is new."""

    def __init__(self, folder: Output) -> None:
        self._folder = folder
        self._steps: list[tuple[Output, bytes | None]] = []

    def remember(self, name: str) -> None:
        member = self._folder / name
        if not member.exists():
            self._steps.append((member, None))
            return
        with closing(member.open()) as file:
            if file.size <= _RESTORABLE_BYTES:
                self._steps.append((member, file.read(0, file.size)))

    def run(self) -> None:
        for member, data in reversed(self._steps):
            if data is not None:
                _put(member, data)
            elif member.exists():
                member._remove()


@contextmanager
def _undone_on_failure(folder: Output, hidden: Output) -> Iterator[_Undo]:
    undo = _Undo(folder)
    try:
        yield undo
    except BaseException:
        # The first failure ends this, since an entry point that stays needs the files that came before it.
        with suppress(Exception):
            undo.run()
            hidden._is_in_use = False
        raise
