"""Which attributes of a TorchScript module are in its state dict. Only the archive's code says."""

import re
from typing import Any

from fluximport.formats.archive import Archive
from fluximport.formats.reading import Refusal
from fluximport.formats.torch.pickles.nodes import Global, Pairs, PickledCall, decode

_CLASS = re.compile(
    r"^class (\w+)\((?:Module|torch\.nn\.Module)\):\n"
    r" +__parameters__ = \[([^\n]*)\]\n"
    r"(?: +__buffers__ = \[([^\n]*)\]\n)?",
    re.MULTILINE,
)
_NAME = re.compile(r'"((?:[^"\\]|\\.)*+)"?')
_ESCAPE = re.compile(rb"\\([0-3][0-7]{2}|.)")


class ScriptClasses:
    """The parameters and buffers of TorchScript's classes, found by searching their code as text. None of it is run."""

    def __init__(self, archive: Archive, root: str) -> None:
        self._archive = archive
        self._root = root
        self._files: dict[str, dict[str, list[str]]] = {}

    def members(self, call: PickledCall) -> list[tuple[Any, Any]] | None:
        """A module's parameters, buffers and children, in `state_dict()` order; None for another object."""
        names = self._stored_names(call)
        if names is None or not isinstance(call.state, Pairs):
            return None
        fields = call.state.named()
        # Quantized layers keep their weights in an object that is no module.
        others = [
            (name, value if name == "_packed_params" or self._stored_names(value) is not None else None)
            for name, value in fields.items()
        ]
        return [*((name, fields.get(name)) for name in names), *others]

    def _stored_names(self, node: Any) -> list[str] | None:
        match node:
            case PickledCall(Global(module, name) as cls) if cls.is_from("__torch__"):
                if module not in self._files:
                    self._files[module] = self._classes(module)
                return self._files[module].get(name)
        return None

    def _classes(self, module: str) -> dict[str, list[str]]:
        member = f"{self._root}code/{module.replace('.', '/')}.py"
        if member not in self._archive.members:
            # Classes that are written in C++ have no code.
            if module.startswith("__torch__.torch.classes"):
                return {}
            raise Refusal(f"the TorchScript archive lacks {member}")
        return {
            name: [_unescape(text) for text in _NAME.findall(f"{parameters} {buffers}")]
            for name, parameters, buffers in _CLASS.findall(decode(self._archive.read(member)))
        }


def _unescape(text: str) -> str:
    """Undo the escapes in a string of TorchScript, which writes each byte outside ASCII in octal."""
    data = text.encode("utf-8", "surrogateescape")
    return decode(_ESCAPE.sub(lambda found: bytes([int(found[1], 8)]) if found[1][1:] else found[1], data))
