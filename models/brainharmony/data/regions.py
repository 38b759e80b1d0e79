"""Finding the model's regions in a table, which may be transposed, hold others too, or have another order.

The evidence counts in this order: the table's own names, the atlas's `dseg.tsv`, and the file's name. XCP-D's
`seg-4S456Parcels` table, for example, has 456 columns from `LH_Vis_1`. Its `dseg.tsv` gives 400 of those names an
`index_17network`, and the model's first region is the column whose name has the index 1.
"""

import math
import re
from dataclasses import dataclass
from typing import Literal

from brainharmony.aliases import Source
from brainharmony.data import axes, schaefer
from brainharmony.data.bids import ScanPath
from brainharmony.data.content import ContentError, decode, naming, read_bytes
from brainharmony.data.geometry import Geometry
from brainharmony.data.records import NamedColumns, parse_records
from brainharmony.data.tables.cells import is_number, is_word, parse_number
from brainharmony.data.tables.table import Names, Picks, Table, is_numbering

Rows = Literal["regions", "time"]

# HALFpipe's atlas has the 400 parcels in the 17-network order, and then 34 other regions.
_COMBINED, _COMBINED_SIZE = "schaefer2018combined", 434
_ORDER_COLUMN = "index_17network"


@dataclass(frozen=True)
class _Atlas:
    """A `dseg.tsv`, with its rows in the order of their `index`, which is that of a pipeline's columns."""

    names: Names
    spellings: list[Names]
    """What a table's header may hold: the index, or any column of distinct names."""
    picks: Picks
    """The row of each of the model's regions."""


def by_region(
    table: Table, regions: int | Geometry, rows: Rows | None, place: ScanPath, atlas_file: Source | None
) -> Table:
    """The table with a row for each of the model's regions, in its order. A region that the table lacks is NaN."""
    count = regions.regions if isinstance(regions, Geometry) else regions
    own_names = regions.region_names if isinstance(regions, Geometry) else ()
    rows = rows if table.tr is None else "regions"
    ways = [way for axis, way in (("regions", table), ("time", table.transposed())) if rows in (None, axis)]
    # With no geometry, the model may have learnt any order, so a table of the right size is taken as it is.
    has_other_size = count not in table.values.shape or _COMBINED_SIZE in table.values.shape
    is_schaefer = count == schaefer.PARCELS and (isinstance(regions, Geometry) or has_other_size)
    named = [(way, names) for way in ways for names in way.row_labels]
    # Words go first, since numbers may count the volumes.
    named.sort(key=lambda candidate: is_numbering(candidate[1]))

    picks: Picks | None
    for way, names in named:
        if not is_numbering(own_names) and (picks := _places(own_names, names)) and None not in picks:
            return way.take(picks, names)
    atlas = None if atlas_file is None else _read_atlas(atlas_file, count)
    for way, names in named:
        if atlas and (picks := _places_by_atlas(atlas, names)):
            return way.take(picks, names)
        if is_schaefer and (picks := schaefer.order_by_names(names)):
            return way.take(picks, names)

    if atlas:
        way = _only_way(table, ways, len(atlas.names), rows, f"{atlas_file} lists")
        if not is_numbering(way.row_names):
            raise ContentError(f"its regions, from {way.row_names[0]!r}, are not those of {atlas_file}")
        return way.take(atlas.picks, atlas.names)
    if is_schaefer and place.entities.get("atlas", "").lower() == _COMBINED and _COMBINED_SIZE in table.values.shape:
        # HALFpipe writes a row for each volume, which settles a run of 434 volumes.
        way = _only_way(table, ways[-1:] if len(ways[-1].values) == _COMBINED_SIZE else ways, _COMBINED_SIZE, rows)
        return way.take(list(range(count)), way.row_names)
    if is_schaefer:
        schaefer.refuse_other_order(place)
    way = _only_way(table, ways, count, rows)
    for names in way.row_labels:
        if names != own_names and sorted(names) == sorted(own_names) and (picks := _places(own_names, names)):
            return way.take(picks, names)
    if way.is_text:
        axes.refuse_time_as_region(way)
    axes.refuse_text_order(way.row_names)
    return way


def _places(wanted: Names, names: Names) -> Picks:
    places = {name: at for at, name in enumerate(names)}
    return [places.get(name) for name in wanted] if len(places) == len(names) else []


def _places_by_atlas(atlas: _Atlas, names: Names) -> Picks:
    # Numbers could as well count the volumes, unless they are all of the atlas's.
    could_be_regions = len(names) == len(atlas.names) or (is_word(names[0]) and not is_numbering(names))
    for spelling in atlas.spellings:
        if could_be_regions and set(names) <= set(spelling):
            picks = _places(tuple("" if row is None else spelling[row] for row in atlas.picks), names)
            # A pipeline may drop some regions, but a coarser atlas may share its names with this one.
            return picks if 4 * picks.count(None) < len(picks) else []
    return []


def _only_way(table: Table, ways: list[Table], count: int, rows: Rows | None, who: str = "the model needs") -> Table:
    fits = [way for way in ways if len(way.values) == count]
    if not fits:
        for way in ways:
            if len(way.values) == count + 1:
                axes.refuse_time_as_region(way)
        told = f", with {rows} as its rows" if rows else ""
        told += f"; {table.hole}" if table.hole else ""
        if max(table.values.shape) > count:
            told += "; to pick regions from a larger atlas, pass its dseg.tsv as atlas= (--atlas)"
        raise ContentError(f"{who} {count} regions, but the table has {table.size}{told}")
    if len(fits) == 2:
        raise ContentError(
            f"the table is square, {table.size}, so the regions could run either way; "
            "pass rows='regions' or rows='time' (--rows on the command line)"
        )
    return fits[0]


def _read_atlas(path: Source, count: int) -> _Atlas:
    with naming(path):
        text = decode(read_bytes(path))
        # HALFpipe's table has no header.
        records = parse_records(text, ["index"]) or parse_records(f"index\tname\n{text}", ["index"])
        if records is None or not records.rows or not all(map(is_number, records.column("index"))):
            raise ContentError("it is no atlas table: that has a column `index` of numbers, and one of names")
        records = _in_index_order(records)
        columns = {name: tuple(records.column(name)) for name in records.header}
        names = columns.get("label") or columns.get("name") or columns["index"]
        spellings = [columns["index"], *filter(_has_distinct_words, columns.values())]
        return _Atlas(names, spellings, _atlas_picks(columns, names, count))


def _in_index_order(records: NamedColumns) -> NamedColumns:
    """Without the background, whose index is 0."""
    indices = {line: parse_number(cell, ".") for line, cell in zip(records.rows, records.column("index"), strict=True)}
    if len(set(indices.values())) < len(indices):
        raise ContentError("two of its rows have the same index")
    at = records.header.index("index")
    lines = sorted(indices, key=indices.__getitem__)
    first_cells = " ".join(records.rows[lines[0]][at:]).lower()
    if indices[lines[0]] == 0 and re.search("background|unknown|medial.?wall", first_cells):
        del lines[0]
    return NamedColumns(records.header, {line: records.rows[line] for line in lines})


def _has_distinct_words(column: Names) -> bool:
    words = list(filter(is_word, column))
    return len(set(words)) == len(words) > 0


def _atlas_picks(columns: dict[str, Names], names: Names, count: int) -> Picks:
    if _ORDER_COLUMN in columns:
        numbers = [parse_number(cell.replace(",", "."), ".") for cell in columns[_ORDER_COLUMN]]
        ranked = sorted((number, row) for row, number in enumerate(numbers) if not math.isnan(number))
        if [number for number, _ in ranked] != list(range(1, count + 1)):
            raise ContentError(f"its {_ORDER_COLUMN} must hold each of 1 to {count} once, for the model's regions")
        return [row for _, row in ranked]
    if count == schaefer.PARCELS and (picks := schaefer.order_by_names(names)):
        return picks
    if len(names) != count:
        raise ContentError(f"it lists {len(names)} regions, and no column {_ORDER_COLUMN} picks the model's {count}")
    return list(range(count))
