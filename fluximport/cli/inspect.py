"""List a checkpoint's tensors and its other contents, without reading any tensor."""

import argparse
import json
import math
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from typing import Any

from fluximport.checkpoint import Checkpoint, open_checkpoint, packed_weights_of, scheme_of
from fluximport.checkpoint.weights import tensors_in
from fluximport.cli.options import add_reading_options, reading_options
from fluximport.cli.output import show
from fluximport.formats.dtypes import name_of, names_only
from fluximport.name_groups import fold, folded_name
from fluximport.tensors import LazyTensor
from fluximport.text import format_bytes, format_shape, listing, printable

_MOST_SECTIONS = 40
_WIDEST_COLUMN = 100


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", help="a file, a folder, hf://org/repo or a URL")
    add_reading_options(parser)
    parser.add_argument("--verify", action="store_const", const=True, help="check a zip's CRCs, which reads all of it")
    layout = parser.add_mutually_exclusive_group()
    layout.add_argument("--fold", action="store_true", help="show repeated blocks as one row")
    layout.add_argument("--json", action="store_true", help="print one JSON object instead of a table")


def run(arguments: argparse.Namespace) -> int:
    options = reading_options(arguments)
    # Decoding, merging and joining need the real dtypes.
    dtypes = nullcontext() if arguments.dequantize or arguments.adapter or arguments.parts else names_only()
    with dtypes, open_checkpoint(arguments.source, **options) as checkpoint:
        text = json.dumps(_report(checkpoint)) if arguments.json else "\n".join(_lines(checkpoint, arguments.fold))
    show(text)
    return 0


def _report(checkpoint: Checkpoint) -> dict[str, Any]:
    notes = _notes(checkpoint)
    tensors = {
        name: _describe(tensor) | {"note": notes[name], "problem": tensor.problem}
        for name, tensor in checkpoint.items()
    }
    return {
        "source": checkpoint.source,
        "key": checkpoint.key,
        "quantization": scheme_of(checkpoint),
        "tensors": tensors,
        "totals": {
            "tensors": len(checkpoint),
            "elements": sum(tensor.size for tensor in checkpoint.values()),
            "bytes": sum(tensor.nbytes for tensor in checkpoint.values()),
        },
        "ties": checkpoint.ties,
        "extras": _as_json(checkpoint.extras),
        "remarks": checkpoint.remarks,
    }


def _notes(checkpoint: Checkpoint) -> dict[str, str | None]:
    codes = {stored[0] for stored in packed_weights_of(checkpoint).values()}
    return {name: "quantized codes" if name in codes else checkpoint.note(name) for name in checkpoint}


def _describe(tensor: LazyTensor) -> dict[str, Any]:
    return {"shape": tensor.shape, "dtype": name_of(tensor.dtype), "bytes": tensor.nbytes}


def _as_json(value: Any) -> Any:
    if isinstance(value, dict):
        return {str(key): _as_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple | set):
        return [_as_json(item) for item in (sorted(value) if isinstance(value, set) else value)]
    if isinstance(value, LazyTensor):
        return _describe(value)
    if isinstance(value, bytes):
        return f"<{len(value)} bytes>"
    # JSON has no NaN or infinity.
    is_number = isinstance(value, int) or (isinstance(value, float) and math.isfinite(value))
    return value if is_number or value is None else str(value)


def _lines(checkpoint: Checkpoint, is_folded: bool) -> Iterator[str]:
    yield printable(checkpoint.source + (f", key {checkpoint.key}" if checkpoint.key else ""))
    yield ""
    if checkpoint:
        rows = list(_tensor_rows(checkpoint))
        if is_folded:
            rows = [row for group in fold(rows, lambda row: row[0]) for row in _folded(group)]
        yield from _columns([("name", "shape", "dtype", "size", ""), *rows])
        yield ""
    yield _totals(list(checkpoint.values()))
    if scheme_of(checkpoint) is not None:
        advice = ". Pass --dequantize for the dense weights." if packed_weights_of(checkpoint) else ""
        yield printable(f"Stored as {scheme_of(checkpoint)}{advice}")
    sections = [(f"  {key}", _summary(value)) for key, value in checkpoint.extras.items()]
    if sections:
        yield from ("", "Also in the file:", *_columns(sections[:_MOST_SECTIONS]))
    if len(sections) > _MOST_SECTIONS:
        yield f"  and {len(sections) - _MOST_SECTIONS} more, which --json lists"
    if checkpoint.remarks:
        yield from ("", *(printable(f"Note: {remark}.") for remark in checkpoint.remarks))


def _tensor_rows(checkpoint: Checkpoint) -> Iterator[tuple[str, ...]]:
    first_names: dict[object, str] = {}
    stored = _notes(checkpoint)
    for name in _in_reading_order(list(checkpoint)):
        tensor = checkpoint[name]
        first = first_names.setdefault(tensor.identity, name)
        notes = [stored[name], None if first == name else f"tied to {first}"]
        if tensor.problem is not None:
            notes = ["unreadable: " + tensor.problem.removeprefix(f"{checkpoint.source}: ")]
        size = format_bytes(tensor.nbytes)
        yield name, format_shape(tensor.shape), name_of(tensor.dtype), size, "; ".join(filter(None, notes))


def _in_reading_order(names: list[str]) -> list[str]:
    """A file's own order, unless that is merely alphabetical, and so has block 10 before block 2."""
    if names != sorted(names):
        return names
    return sorted(names, key=lambda name: re.sub(r"[0-9]+", lambda number: number[0].zfill(12), name))


def _folded(rows: Sequence[tuple[str, ...]]) -> Iterator[tuple[str, ...]]:
    names: dict[tuple[str, ...], list[str]] = {}
    for name, *details in rows:
        names.setdefault(tuple(details), []).append(name)
    return ((folded_name(group), *details) for details, group in names.items())


def _totals(tensors: list[LazyTensor]) -> str:
    elements, size = sum(tensor.size for tensor in tensors), sum(tensor.nbytes for tensor in tensors)
    text = f"{_count(len(tensors), 'tensor')}, {_count(elements, 'element')}, {format_bytes(size)}"
    kinds = Counter(tensor.dtype for tensor in tensors).most_common()
    return f"{text} ({', '.join(f'{count:,} {name_of(dtype)}' for dtype, count in kinds)})" if kinds else text


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def _summary(value: Any) -> str:
    if isinstance(value, LazyTensor):
        return f"{name_of(value.dtype)}{format_shape(value.shape)}"
    if tensors := list(tensors_in(value)):
        return _totals(tensors)
    if len(text := repr(value)) <= _WIDEST_COLUMN:
        return text
    text = f"{{{listing([str(key) for key in value], 6)}}}" if isinstance(value, dict) else text
    return text if len(text) <= _WIDEST_COLUMN else f"{text[:_WIDEST_COLUMN]}..."


def _columns(rows: Sequence[Sequence[str]]) -> Iterator[str]:
    """Plain padded text: no name is ever cut or wrapped, and 100,000 rows take no time to lay out."""
    rows = [[printable(cell) for cell in row] for row in rows]
    widths = [min(max(map(len, column)), _WIDEST_COLUMN) for column in zip(*rows, strict=True)]
    for row in rows:
        yield "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip()
