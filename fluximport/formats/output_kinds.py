"""Telling, from its contents, whether a file is an earlier output of the kind that would replace it."""

from collections.abc import Callable
from contextlib import closing

from fluximport.formats.detect import read_file
from fluximport.formats.reading import Contents, Reading
from fluximport.storage.output import Kind, Output
from fluximport.tensors import LazyTensor

TRACE_VERSION_KEY = "fluximport_trace_version"


def checkpoint_kind(description: str, recognises: Callable[[Contents], bool]) -> Kind:
    """A kind of file that fluximport reads. No tensor data is read to tell."""

    def opens_as(output: Output) -> bool:
        with closing(Reading()) as reading:
            return recognises(read_file(reading.adopt(output.open()), reading))

    return Kind(description, opens_as)


def is_plain_arrays(contents: Contents) -> bool:
    """Whether a file holds only named arrays, and is not a trace."""
    return (
        isinstance(contents.tree, dict)
        and all(isinstance(value, LazyTensor) for value in contents.tree.values())
        and not contents.unread
        and TRACE_VERSION_KEY not in contents.metadata
    )


def _is_state_dict(contents: Contents) -> bool:
    return is_plain_arrays(contents) and contents.metadata.get("format", "pt") == "pt"


STATE_DICT = checkpoint_kind("a PyTorch state dict with nothing else in it", _is_state_dict)
