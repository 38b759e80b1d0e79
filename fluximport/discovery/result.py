"""What a discovery found."""

import os
from collections.abc import Sequence

from fluximport.discovery.writing.rule_file import HEADING, RuleFile
from fluximport.rules import Rule
from fluximport.storage.output import Kind, StorageOptions, resolve_output
from fluximport.text import printable

RULE_FILE = Kind("a file of discovered rules", lambda old: old.read_bytes(len(HEADING)) == HEADING.encode())


class Discovery:
    """The outcome of `discover_rules`. Print it for the proof, or for what stands in the way of one.

    Attributes:
        ok: whether every leaf is filled, the outputs agree, and nothing rests on a guess.
        rules: a plain rule list, the same that `save` writes. Where `ok` is false, it is the best so far.
    """

    def __init__(self, ok: bool, file: RuleFile, report: Sequence[str]) -> None:
        self.ok = ok
        self.rules: list[Rule] = file.rules()
        self._text = file.text(ok)
        self._report = [printable(line) for line in report]

    def save(self, path: str | os.PathLike[str], *, storage_options: StorageOptions = None) -> None:
        """Write a Python file that defines `RULES`. It replaces only a file that an earlier `save` wrote."""
        with resolve_output(path, storage_options).write(RULE_FILE) as file:
            file.write(self._text.encode())

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        rules = self._text[self._text.index("RULES = [") :].rstrip()
        return "\n".join([*self._report, *(["", rules] if self.rules else [])])

    def __repr__(self) -> str:
        return f"<Discovery of {len(self.rules)} rules, {'proven' if self.ok else 'not proven'}>"
