"""Telling, from its contents, whether a file is an earlier output of the kind that would replace it."""

from collections.abc import Callable
from contextlib import closing
from dataclasses import replace

from fluximport.formats.detect import read_file
from fluximport.formats.larger_model import Sizes, check_not_larger
from fluximport.formats.reading import FileContents, Reading
from fluximport.storage.output import Output, OutputKind
from fluximport.tensors import LazyTensor

TRACE_VERSION_KEY = "fluximport_trace_version"


def checkpoint_kind(description: str, recognises: Callable[[FileContents], bool]) -> OutputKind:
    """A kind of file that fluximport reads. No tensor data is read to tell."""

    def opens_as(output: Output) -> bool:
        with closing(Reading()) as reading:
            return recognises(read_file(reading.adopt(output.open()), reading))

    return OutputKind(description, opens_as)


def guarding_weights(kind: OutputKind, new: Sizes, key: str | None = None) -> OutputKind:
    """The same kind of file, for a write of the `new` tensors, which must not replace a larger model.

    The old tensors are at the top of the file, or under `key`.
    """

    def check_loss(output: Output) -> None:
        with closing(Reading()) as reading:
            tree = read_file(reading.adopt(output.open()), reading).tree
            check_not_larger(output, tree[key] if isinstance(tree.get(key), dict) else tree, new)

    return replace(kind, check_loss=check_loss)


def is_plain_arrays(contents: FileContents) -> bool:
    """Whether a file holds only named arrays, and is not a trace."""
    return (
        isinstance(contents.tree, dict)
        and all(isinstance(value, LazyTensor) for value in contents.tree.values())
        and not contents.unread
        and TRACE_VERSION_KEY not in contents.metadata
    )


def _is_state_dict(contents: FileContents) -> bool:
    return is_plain_arrays(contents) and contents.metadata.get("format", "pt") == "pt"


STATE_DICT = checkpoint_kind("a PyTorch state dict with nothing else in it", _is_state_dict)


def state_dict_under(key: str) -> OutputKind:
    """A file that holds a state dict under this key with only text beside it, or else a plain state dict."""

    def recognises(contents: FileContents) -> bool:
        if not isinstance(contents.tree, dict) or not isinstance(contents.tree.get(key), dict):
            return _is_state_dict(contents)
        beside = [value for name, value in contents.tree.items() if name != key]
        inner = replace(contents, tree=contents.tree[key])
        return _is_state_dict(inner) and all(isinstance(value, str) for value in beside)

    return checkpoint_kind(STATE_DICT.description, recognises)
