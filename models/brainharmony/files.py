"""Reading safetensors metadata, and writing files that replace only an earlier one of the same kind."""

import csv
import io
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import fluximport as fx
from fluximport.storage.output import Output, OutputKind

_FORMULA = re.compile(r"[=@]|[+-].*[(|!]")
_Value = TypeVar("_Value")


def open_tensors(file: Output) -> fx.Checkpoint:
    return fx.open_checkpoint(file.location, raw=True, storage_options=file.storage_options)


def read_metadata(file: Output) -> Mapping[str, str]:
    with open_tensors(file) as tensors:
        return tensors.metadata


def safetensors_kind(description: str, format_name: str) -> OutputKind:
    return OutputKind(description, lambda old: read_metadata(old).get("format") == format_name)


@dataclass(frozen=True)
class TableFile:
    """A table with a row for each subject. Its columns are the id, those in `leading`, and some that match `others`."""

    file: Output
    description: str
    leading: tuple[str, ...]
    others: str

    @property
    def kind(self) -> OutputKind:
        return OutputKind(self.description, self._has_our_header)

    @property
    def _separator(self) -> str:
        return "," if self.file.suffix.lower() == ".csv" else "\t"

    def _has_our_header(self, old: Output) -> bool:
        line = old.read_bytes(1 << 17).split(b"\n")[0].split(b"\r")[0].decode(errors="replace")
        names = next(csv.reader([line], delimiter=self._separator), [])
        first = ["participant_id", *self.leading]
        # The last name of a long line may be cut short.
        ours = [re.fullmatch(self.others, name) for name in names[len(first) : 4096]]
        return names[: len(first)] == first and bool(ours or self.leading) and all(ours)

    def check(self) -> None:
        self.file.check_file(self.kind)

    def write(self, others: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
        text = io.StringIO()
        writer = csv.writer(text, delimiter=self._separator, lineterminator="\n")
        for row in (["participant_id", *self.leading, *others], *rows):
            # A spreadsheet must not run a name as a formula.
            writer.writerow(f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) else cell for cell in row)
        with self.file.write(self.kind) as stream:
            stream.write(text.getvalue().encode(errors="replace"))


def stored_json(metadata: Mapping[str, str], key: str, kind: type[_Value], file: object) -> _Value:
    """A JSON value in a file's metadata. An absent one is empty, or zero."""
    try:
        value = json.loads(metadata[key]) if key in metadata else kind()
    except (ValueError, RecursionError):
        value = None
    if not isinstance(value, kind) or (isinstance(value, list) and not all(isinstance(item, str) for item in value)):
        raise fx.CheckpointError(f"{file}: its metadata is damaged: {key} is {metadata[key][:60]!r}")
    return value
