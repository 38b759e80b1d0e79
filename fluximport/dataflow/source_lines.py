"""The lines of the user's own code that an operation of a JAX program comes from."""

import linecache
import sysconfig
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from fluximport.dataflow.graph import Node

# A model may itself be an installed package, so only the libraries that models are built from are passed over.
_LIBRARIES = {"jax", "jaxlib", "flax", "equinox", "keras", "haiku", "einops", "jaxtyping", "qwix"}
_PACKAGE_FOLDERS = ("site-packages", "dist-packages")
_OUR_FOLDER = Path(__file__).parents[1]


class SourceLine(NamedTuple):
    file: str
    number: int

    def __str__(self) -> str:
        return f"{self.file}:{self.number}"

    @property
    def text(self) -> str:
        return linecache.getline(self.file, self.number).strip()


def source_lines(node: Node) -> list[SourceLine]:
    """The user's line that made a node of an `Evaluation`, and then the lines that called it."""
    lines: list[SourceLine] = []
    own = [node.equation] if node.equation else []
    for equation in (*own, *reversed(node.callers)):
        traceback = equation.source_info.traceback
        frames: Sequence[Any] = traceback.frames if traceback else []
        for frame in frames:
            # What lies beyond the start of a trace is whoever traced that function first, which JAX has cached.
            if frame.function_name.startswith("trace_to_jaxpr"):
                break
            if _is_users(frame.file_name):
                lines.append(SourceLine(frame.file_name, frame.line_num))
    return lines


def _is_users(file: str) -> bool:
    path = Path(file)
    for folder in _PACKAGE_FOLDERS:
        if folder in path.parts:
            return path.parts[path.parts.index(folder) + 1] not in (*_LIBRARIES, _OUR_FOLDER.name)
    is_pythons = path.is_relative_to(sysconfig.get_path("stdlib")) or file.startswith("<frozen")
    return not is_pythons and not path.is_relative_to(_OUR_FOLDER)
