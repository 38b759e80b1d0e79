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
    if isinstance(regions, Geometry):
        count, own_names = regions.regions, regions.region_names
    else:
        count, own_names = regions, ()
    if table.tr is not None:
        rows = "regions"  # A CIFTI file says so itself.
    orientations = _orientations(table, rows)
    is_schaefer = _wants_schaefer_order(table, regions)

    if found := _by_model_names(orientations, own_names):
        return found
    atlas = None if atlas_file is None else _read_atlas(atlas_file, count)
    if found := _by_atlas_names(orientations, atlas, is_schaefer):
        return found

    # The table's names do not place its regions, so its size must show which way round it is.
    if atlas:
        oriented = _with_row_count(table, orientations, len(atlas.names), rows, f"{atlas_file} lists")
        if not is_numbering(oriented.row_names):
            raise ContentError(f"its regions, from {oriented.row_names[0]!r}, are not those of {atlas_file}")
        return oriented.take(atlas.picks, atlas.names)
    if is_schaefer:
        if place.entities.get("atlas", "").lower() == _COMBINED and _COMBINED_SIZE in table.values.shape:
            return _from_combined_atlas(table, orientations, rows)
        schaefer.refuse_other_order(place)
    return _in_own_order(_with_row_count(table, orientations, count, rows), own_names)


def _orientations(table: Table, rows: Rows | None) -> list[Table]:
    """The table in each way round that may have a region in each row."""
    if rows is None:
        return [table, table.transposed()]
    return [table if rows == "regions" else table.transposed()]


def _wants_schaefer_order(table: Table, regions: int | Geometry) -> bool:
    """Whether the model's regions are taken to be the Schaefer atlas's parcels, in the order of its 17 networks."""
    if isinstance(regions, Geometry):
        return regions.regions == schaefer.PARCELS
    # With no geometry, the model may have learnt any order, so a table of the right size is taken as it is.
    has_other_size = regions not in table.values.shape or _COMBINED_SIZE in table.values.shape
    return regions == schaefer.PARCELS and has_other_size


def _row_labels(orientations: list[Table]) -> list[tuple[Table, Names]]:
    """Each orientation with each of its columns of labels. Words come first, since numbers may count the volumes."""
    labelled = [(oriented, names) for oriented in orientations for names in oriented.row_labels]
    return sorted(labelled, key=lambda candidate: is_numbering(candidate[1]))


def _by_model_names(orientations: list[Table], own_names: Names) -> Table | None:
    """The model's regions, if the table has every one of them under the name that the geometry gives it."""
    if is_numbering(own_names):
        return None
    for oriented, names in _row_labels(orientations):
        picks = _places(own_names, names)
        if picks and None not in picks:
            return oriented.take(picks, names)
    return None


def _by_atlas_names(orientations: list[Table], atlas: _Atlas | None, is_schaefer: bool) -> Table | None:
    """The model's regions, if the table has the names of the given atlas, or the Schaefer atlas's own."""
    for oriented, names in _row_labels(orientations):
        if atlas and (picks := _places_by_atlas(atlas, names)):
            return oriented.take(picks, names)
        if is_schaefer and (parcels := schaefer.order_by_names(names)):
            return oriented.take(parcels, names)
    return None


def _from_combined_atlas(table: Table, orientations: list[Table], rows: Rows | None) -> Table:
    """The Schaefer parcels, which come first in HALFpipe's combined atlas."""
    if len(orientations[-1].values) == _COMBINED_SIZE:
        # HALFpipe writes a row for each volume, which settles a run of 434 volumes.
        orientations = orientations[-1:]
    oriented = _with_row_count(table, orientations, _COMBINED_SIZE, rows)
    return oriented.take(list(range(schaefer.PARCELS)), oriented.row_names)


def _in_own_order(table: Table, own_names: Names) -> Table:
    """A table with the right number of rows, as it is, unless its labels are the model's in another order."""
    for names in table.row_labels:
        if names != own_names and sorted(names) == sorted(own_names) and (picks := _places(own_names, names)):
            return table.take(picks, names)
    if table.is_text:
        axes.refuse_time_as_region(table)
    axes.refuse_text_order(table.row_names)
    return table


def _places(wanted: Names, names: Names) -> Picks:
    """The place among `names` of each wanted name. There are none if `names` repeats itself."""
    places = {name: at for at, name in enumerate(names)}
    return [places.get(name) for name in wanted] if len(places) == len(names) else []


def _places_by_atlas(atlas: _Atlas, names: Names) -> Picks:
    """The place among `names` of each of the model's regions. There are none if these are not the atlas's names."""
    # Numbers could as well count the volumes, unless they are all of the atlas's.
    could_be_regions = len(names) == len(atlas.names) or (is_word(names[0]) and not is_numbering(names))
    for spelling in atlas.spellings:
        if could_be_regions and set(names) <= set(spelling):
            picks = _places(tuple("" if row is None else spelling[row] for row in atlas.picks), names)
            # A pipeline may drop some regions, but a coarser atlas may share its names with this one.
            return picks if 4 * picks.count(None) < len(picks) else []
    return []


def _with_row_count(
    table: Table, orientations: list[Table], count: int, rows: Rows | None, who: str = "the model needs"
) -> Table:
    """The one orientation of the table that has `count` rows. `who` says in an error who wants that many."""
    fits = [oriented for oriented in orientations if len(oriented.values) == count]
    if not fits:
        for oriented in orientations:
            if len(oriented.values) == count + 1:
                axes.refuse_time_as_region(oriented)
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
    """The rows sorted by their index, without the background, whose index is 0."""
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
    return bool(words) and len(set(words)) == len(words)


def _atlas_picks(columns: dict[str, Names], names: Names, count: int) -> Picks:
    """The atlas's row for each of the model's regions."""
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
