"""How a plan is shown."""

import io
import math
from collections.abc import Mapping, Sequence
from typing import Any

from rich import box
from rich.console import Console, Group, RenderableType
from rich.table import Column, Table
from rich.text import Text

from fluximport.loading.array_specs import PlanRow
from fluximport.name_groups import fold, folded_name
from fluximport.text import format_bytes, format_shape, printable

_PLAIN_TEXT_WIDTH = 400


def _folded(names: Sequence[str]) -> list[str]:
    return [printable(folded_name(group)) for group in fold(names, str)]


def _details(row: PlanRow) -> list[str]:
    steps = ", ".join(row.steps) or "copy"
    sharding = "" if row.sharding is None else str(getattr(row.sharding, "spec", row.sharding))
    return [
        f"{steps} (inferred)" if row.inferred else steps,
        format_shape(row.shape),
        row.dtype.name,
        sharding,
    ]


def plan_display(rows: Sequence[PlanRow], notes: Mapping[str, Sequence[str]], remarks: Sequence[str]) -> RenderableType:
    headers = ["source", "steps", "target", "shape", "dtype", "sharding"]
    if all(row.sharding is None for row in rows):
        headers.pop()
    table = Table(
        *(Column(header, overflow="fold") for header in headers),
        box=box.SIMPLE_HEAD,
        show_edge=False,
        pad_edge=False,
    )
    for group in fold(rows, lambda row: f"{row.sources[0]} {row.target}"):
        alike: dict[tuple[str, ...], list[PlanRow]] = {}
        for row in group:
            alike.setdefault(tuple(_details(row)), []).append(row)
        for (steps, *rest), members in alike.items():
            sources = "\n".join(_folded([name for row in members for name in row.sources]))
            cells = [sources, printable(steps), *_folded([row.target for row in members])[:1], *rest]
            table.add_row(*map(Text, cells[: len(headers)]))
    values = sum(math.prod(row.shape) for row in rows)
    lines = [f"{len(rows)} leaves, {values:,} values, {format_bytes(sum(row.nbytes for row in rows))}"]
    lines += [f"{title}: {', '.join(_folded(names))}" for title, names in notes.items() if names]
    lines += map(printable, remarks)
    return Group(table, Text("\n".join(["", *lines])))


def plain_text(renderable: Any) -> str:
    buffer = io.StringIO()
    Console(file=buffer, width=_PLAIN_TEXT_WIDTH, color_system=None, force_jupyter=False).print(renderable)
    return "\n".join(line.rstrip() for line in buffer.getvalue().splitlines())
