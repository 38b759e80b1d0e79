"""Opening a checkpoint, whatever holds it."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from typing import Any, Self

from numpy.typing import NDArray

from fluximport.checkpoint import names, weights
from fluximport.checkpoint.deepspeed import mark_placeholders
from fluximport.checkpoint.names import Entry
from fluximport.collector import collector_paused
from fluximport.errors import CheckpointError
from fluximport.formats import live
from fluximport.formats.detect import read_file
from fluximport.formats.folders import open_source
from fluximport.formats.latent import read_latent_file
from fluximport.formats.non_checkpoints import HEAD_BYTES, refuse_impostor
from fluximport.formats.reading import Contents, Reading, blame
from fluximport.storage.messages import about
from fluximport.storage.sources import source_name
from fluximport.tensors import Copier, LazyTensor, aligned_empty
from fluximport.text import listing

Source = str | os.PathLike[str] | Mapping[Any, Any]


@dataclass(frozen=True)
class _Opened:
    """A source, before any choice among its tensors."""

    name: str
    contents: Contents
    reading: Reading


class Checkpoint(Mapping[str, LazyTensor]):
    """A checkpoint's tensors by name, in the file's order. Get one from `open_checkpoint`.

    Each tensor has `.shape` and `.dtype`, and is read on `np.asarray(tensor)` or `tensor[index]`. Leaving a
    `with` block closes the files.

    Attributes:
        source: the path or URL, for messages.
        key: the dotted path of the dict that the tensors come from; empty for the top level.
        extras: everything else in the file, as plain data. Tensors in it, such as an optimizer's, are lazy.
        metadata: the text metadata of a safetensors file.
        ties: for each tied name that safetensors' `save_model` dropped, the name that it kept.
        original_names: each tensor's name in its dict, before wrapper segments and prefixes were dropped.
        remarks: sentences about the file that are worth showing, such as other weights that it holds.
    """

    def __init__(
        self,
        opened: _Opened,
        path: weights.Path,
        entries: list[Entry],
        extras: dict[Any, Any],
        release: Callable[[], None],
    ) -> None:
        self._opened, self._path, self._entries, self._release = opened, path, entries, release
        self.source = opened.name
        self.key = weights.dotted(path)
        self.extras = extras
        self.metadata = dict(opened.contents.metadata)
        named = names.by_name(entries)
        self._tensors = {name: entry.tensor for name, entry in named.items() if entry.kept is None}
        self.original_names = {name: named[name].original for name in self._tensors}
        current = {original: name for name, original in self.original_names.items()}
        self.ties = {name: current[entry.kept] for name, entry in named.items() if entry.kept in current}
        self.remarks = [
            *opened.reading.remarks,
            *([opened.reading.verdict()] if opened.reading.verify else []),
        ]
        if others := weights.other_weights(opened.contents.tree, path):
            self.remarks.append(f"it also holds weights under {listing(others)}; choose those with key=")

    def __getitem__(self, name: str) -> LazyTensor:
        return self._tensors[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Checkpoint {about(self.source, '; '.join([f'{len(self)} tensors', *self.remarks]))}>"

    def note(self, name: str) -> str | None:
        """How a tensor is stored, where that differs from how it reads: sparse, quantized or packed."""
        notes = self._opened.reading.notes
        return notes.get(self[name].identity) if notes else None

    def close(self) -> None:
        """Close the files. Arrays that were read stay valid."""
        self._release()


def open_checkpoint(
    source: Source,
    *,
    key: str | None = None,
    select: str | None = None,
    strip_prefix: str | None = None,
    raw: bool = False,
    verify: bool = False,
) -> Checkpoint:
    """Open a checkpoint as a mapping of lazy tensors. No tensor data is read, and no code in it is run.

    Args:
        source: a file, a folder, a shard index, `hf://org/repo[@revision][/file]` or an fsspec URL; or an
            open checkpoint, or a mapping of NumPy, JAX or PyTorch arrays.
        key: the dotted path of the dict to read. By default the weights are found.
        select: keep only this subtree, and drop its prefix.
        strip_prefix: drop this prefix from the names that have it, after `select`.
        raw: give every tensor under its full path, with no name changed.
        verify: check the CRCs of a zip file, which reads all of it.

    >>> state = {"module.fc.weight": np.ones((2, 3), np.float32)}
    >>> with fx.open_checkpoint({"epoch": 7, "state_dict": state}) as checkpoint:
    ...     dict(checkpoint), checkpoint.extras
    ({'fc.weight': LazyTensor(float32[2, 3])}, {'epoch': 7})
    """
    for option, value in (("key", key), ("select", select), ("strip_prefix", strip_prefix)):
        if not isinstance(value, str | None):
            raise TypeError(f"{option}= is one dotted name, as text, not {value!r}")
    with collector_paused(), ExitStack() as on_failure:
        opened, release = _open(source, verify)
        on_failure.callback(release)
        with blame(opened.name):
            if isinstance(source, Checkpoint) and key is None and not raw:
                path, entries, extras = source._path, source._entries, source.extras
            else:
                path, entries, extras = _choose(opened.contents, key, raw)
            if select:
                entries = names.select_subtree(entries, select)
            if strip_prefix:
                entries = names.without_prefix(entries, strip_prefix)
            checkpoint = Checkpoint(opened, path, entries, extras, release)
        on_failure.pop_all()
        return checkpoint


def read_state_dict(
    source: Source,
    *,
    key: str | None = None,
    select: str | None = None,
    strip_prefix: str | None = None,
    raw: bool = False,
    verify: bool = False,
) -> dict[str, NDArray[Any]]:
    """Read a checkpoint's tensors into new NumPy arrays. The options are those of `open_checkpoint`.

    >>> fx.read_state_dict({"encoder.scale": np.ones(2), "head.bias": np.zeros(3)}, select="encoder")
    {'scale': array([1., 1.])}
    """
    with open_checkpoint(
        source, key=key, select=select, strip_prefix=strip_prefix, raw=raw, verify=verify
    ) as checkpoint:
        return _read_all(checkpoint)


def read_latent(path: str | os.PathLike[str]) -> NDArray[Any]:
    """Read the one array of a latent file. See `write_latent`."""
    with closing(Reading()) as reading:
        file = reading.adopt(open_source(path)[0])
        with blame(file.name):
            refuse_impostor(file.read(0, min(file.size, HEAD_BYTES)))
            tensor: LazyTensor = read_latent_file(file, reading).tree
        return tensor.read()


@contextmanager
def read_tree(source: Source) -> Iterator[Any]:
    """The whole of a checkpoint as nested dicts, lists and tuples, with lazy tensors at the leaves."""
    opened, release = _open(source, verify=False)
    try:
        yield opened.contents.tree
    finally:
        release()


def _read_all(tensors: Mapping[str, LazyTensor]) -> dict[str, NDArray[Any]]:
    """Read on one pool of threads, so that small tensors, and requests to a server, overlap."""
    for tensor in tensors.values():
        if tensor.problem is not None:
            raise CheckpointError(tensor.problem)
    arrays = {name: aligned_empty(tensor.shape, tensor.dtype) for name, tensor in tensors.items()}
    with Copier() as copier:
        for pending in [copier.start(tensors[name].copies(array)) for name, array in arrays.items()]:
            pending.wait()
    return arrays


def _open(source: Source, verify: bool) -> tuple[_Opened, Callable[[], None]]:
    """A source's contents, and a function that closes what this call opened."""
    if isinstance(source, Checkpoint):
        if verify and not source._opened.reading.verify:
            raise CheckpointError(about(source.source, "it is open already; pass verify=True when opening it"))
        return source._opened, lambda: None
    reading = Reading(verify=verify)
    if isinstance(source, Mapping):
        with blame(live.SOURCE):
            return _Opened(live.SOURCE, Contents(live.live_tree(source)), reading), reading.close
    if not isinstance(source, str | os.PathLike):
        hint = " Pass its state_dict()." if hasattr(source, "state_dict") else ""
        raise CheckpointError(
            f"a checkpoint is a path, a URL or a mapping of arrays, not a {type(source).__name__}.{hint}"
        )
    try:
        file, folder = open_source(source)
        contents = read_file(reading.adopt(file), reading, folder)
        with blame(file.name):
            mark_placeholders(contents.tree, file.name)
    except BaseException:
        reading.close()
        raise
    return _Opened(source_name(source), contents, reading), reading.close


def _choose(contents: Contents, key: str | None, raw: bool) -> tuple[weights.Path, list[Entry], dict[Any, Any]]:
    tree = contents.tree
    path = weights.follow_key(tree, key) if key else () if raw or key == "" else weights.find_weights(tree)
    entries, extras = names.split(tree, path, raw=raw)
    return path, names.with_ties(entries, contents.metadata), contents.metadata | extras
