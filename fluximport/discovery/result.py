"""What a discovery found, and the file that it saves."""

import hashlib
import os
from collections.abc import Sequence

from fluximport.discovery.writing.rule_file import Draft
from fluximport.rules import Rule
from fluximport.storage.output import Output, OutputKind, StorageOptions, resolve_output
from fluximport.text import printable

_HEADING = '"""Rules found by fluximport from the values in a trace."""\n'
_UNVERIFIED = "# These rules are not verified, and may be incomplete. The report that came with them says why.\n"
_CHECKSUM = "# fluximport replaces this file only while the text above has this checksum: "
_LONGEST_FILE = 64 << 20


def _checksum_line(text: bytes) -> bytes:
    return f"{_CHECKSUM}{hashlib.sha256(text).hexdigest()[:32]}\n".encode()


def _holds_rules(old: Output) -> bool:
    text = old.read_bytes(_LONGEST_FILE)
    return text.startswith(_HEADING.encode()) or _CHECKSUM.encode() in text or b"RULES" in text


def _refuse_if_edited(old: Output) -> None:
    # Git may have changed the line endings, which loses nothing.
    *lines, last = old.read_bytes(_LONGEST_FILE).replace(b"\r\n", b"\n").splitlines(keepends=True)
    if last != _checksum_line(b"".join(lines)):
        raise old.error(
            "its rules were written or edited by hand, or may have been. Choose another path, or remove it."
        )


RULE_FILE = OutputKind("a file of discovered rules", _holds_rules, check_loss=_refuse_if_edited)


class Discovery:
    """The rules that `discover_rules` found, and the verdict on them.

    Printing it gives a report, and then the rules as Python. A `Discovery` is true if `ok` is. Where it is not, the
    report says which of these is the case:

    - No layout was found for some leaves. That alone does not show that the models differ. Pass rules for those
      leaves as `rules=`, and discovery finds the rest.
    - The weights fit, and the two models compute something else. The report names the first layer that differs.
    - The outputs agree, but the values leave a choice open, as when two tensors are equal. Record a richer trace.

    Attributes:
        ok: Whether `verify_rules` accepts the rules, and the values leave no choice open.
        rules: The rule list, for `import_torch_ckpt` and the other functions that take one. Your own rules come
            first. Where `ok` is false, it is the best that was found, and may be incomplete.

    Examples:
        >>> import torch
        >>> from flax import linen
        >>> model, x = torch.nn.Sequential(torch.nn.Linear(4, 4)).eval(), torch.randn(3, 4)
        >>> like = fx.blueprint(linen.Dense(4), x.numpy())
        >>> found = fx.discover_rules(model.state_dict(), fx.record_torch(model, x), like=like)
        >>> found.ok, found.rules
        (True, [linear('0', to='')])
        >>> print(found)
        Verified...
        RULES = [
            fx.linear("0", to=""),
        ]
    """

    def __init__(self, ok: bool, draft: Draft, report: Sequence[str]) -> None:
        self.ok = ok
        self.rules: list[Rule] = draft.rules()
        self._listing = draft.text()
        self._report = [printable(line) for text in report for line in text.split("\n")]

    def save(self, path: str | os.PathLike[str], *, storage_options: StorageOptions = None) -> None:
        """Write the rules as a Python file that defines `RULES`, to read, edit and keep with the model's code.

        The file says so if the rules are not verified. A rule of your own that holds a function cannot be written, so
        the file has a placeholder for it, and does not load until you have filled that in.

        Args:
            path: Where to write the file. An existing one is replaced only if `save` wrote it and nobody edited it.
            storage_options: Settings for the file system of a remote `path`, as for `open_checkpoint`.

        Examples:
            >>> import runpy, tempfile, torch
            >>> from flax import linen
            >>> model, x = torch.nn.Sequential(torch.nn.Linear(4, 4)).eval(), torch.randn(3, 4)
            >>> like = fx.blueprint(linen.Dense(4), x.numpy())
            >>> found = fx.discover_rules(model.state_dict(), fx.record_torch(model, x), like=like)
            >>> with tempfile.TemporaryDirectory() as folder:
            ...     found.save(f"{folder}/rules.py")
            ...     runpy.run_path(f"{folder}/rules.py")["RULES"]
            [linear('0', to='')]
        """
        imports = "import numpy as np\n\n" if "np." in self._listing else ""
        imports += "import fluximport as fx\n"
        text = f"{_HEADING}\n{imports}\n{'' if self.ok else _UNVERIFIED}{self._listing}\n\n".encode()
        with resolve_output(path, storage_options).write(RULE_FILE) as file:
            file.write(text + _checksum_line(text))

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        return "\n".join([*self._report, "", self._listing] if self.rules else self._report)

    def __repr__(self) -> str:
        return f"<Discovery of {len(self.rules)} rules, {'verified' if self.ok else 'not verified'}>"
