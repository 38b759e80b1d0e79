"""Scans and geometry tables, as people save them."""

import gzip
import io

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.numpy import save_file

import brainharmony as bh
import fluximport as fx
from tests.brainharmony.samples import GEOMETRY, TABLES

SCAN = np.random.default_rng(0).normal(size=(12, 9)).round(4).astype(np.float32)


def labels(kind, count):
    return {
        "names": [f"Left area {number}" for number in range(count)],
        "from 0": [str(number) for number in range(count)],
        "from 1": [str(number + 1) for number in range(count)],
        "seconds": [f"{0.735 * number:.3f}" for number in range(count)],
        "atlas": [str(1001 + number**2) for number in range(count)],
    }[kind]


def as_text(table=SCAN, *, separator=",", comma=False, header=None, index=None, corner="", quoted=False):
    rows = [[repr(float(value)) for value in row] for row in table]
    if index:
        rows = [[label, *row] for label, row in zip(labels(index, len(rows)), rows, strict=True)]
    if header:
        rows.insert(0, [corner] * bool(index) + labels(header, table.shape[1]))
    if comma:
        rows = [[cell.replace(".", ",") for cell in row] for row in rows]
    if quoted or (comma and separator == ",") or separator == " ":
        rows = [[f'"{cell}"' for cell in row] for row in rows]
    return "".join(separator.join(row) + "\n" for row in rows)


def read(folder, content, regions=12, **options):
    (folder / "scan").write_bytes(content.encode() if isinstance(content, str) else content)
    return bh.read_scan(folder / "scan", regions, **options)


def npy(array):
    np.save(buffer := io.BytesIO(), array)
    return buffer.getvalue()


def with_cell(text, *, line=3, column=2, table=SCAN):
    rows = [row.split(",") for row in as_text(table).splitlines()]
    rows[line - 1][column - 1] = text
    return "\n".join(map(",".join, rows))


LABELS = st.sampled_from([None, "names", "from 0", "from 1", "seconds", "atlas"])


@settings(max_examples=400)
@given(
    style=st.fixed_dictionaries(
        {
            "separator": st.sampled_from(",;\t| "),
            "comma": st.booleans(),
            "header": LABELS,
            "index": LABELS,
            "corner": st.sampled_from(["", "region"]),
            "quoted": st.booleans(),
        }
    ),
    transposed=st.booleans(),
    title=st.sampled_from(["", "Subject 01, run 2\n", "# exported\n", "BOLD;;;\n\n"]),
    empty_rows=st.booleans(),
    newline=st.sampled_from(["\n", "\r\n", "\r"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    gzipped=st.booleans(),
)
def test_every_way_of_saving_gives_the_same_scan(
    tmp_path_factory, style, transposed, title, empty_rows, newline, encoding, gzipped
):
    text = title + as_text(SCAN.T if transposed else SCAN, **style)
    if empty_rows:
        text = text.replace("\n", f"\n\n{style['separator'] * 9}\n")
    content = text.replace("\n", newline).encode(encoding)
    scan = read(tmp_path_factory.getbasetemp(), gzip.compress(content) if gzipped else content)
    np.testing.assert_array_equal(scan, SCAN)


@pytest.mark.parametrize(
    "content",
    [
        as_text().replace("\n", ",\n"),
        as_text(separator="   "),
        as_text(separator=", "),
        as_text().replace("-", "\N{MINUS SIGN}"),
        as_text(header="from 1", index="names").removeprefix(","),
        as_text(index="names").replace("Left", "Région").encode("cp1252"),
        "a," * 12 + "time\n" + as_text(np.column_stack([SCAN.T, 0.8 * np.arange(9)])),
        "time" + ",a" * 12 + "\ns" + ",-" * 12 + "\n" + as_text(SCAN.T, index="seconds"),
        npy(SCAN.T.astype(">f8")),
        gzip.compress(npy(SCAN[None, None])),
    ],
    ids=range(10),
)
def test_other_forms(tmp_path, content):
    np.testing.assert_array_equal(read(tmp_path, content), SCAN)


@pytest.mark.parametrize("text", ["1,234.5;2\n3;4\n5;6", "1.234,5;2\n3;4\n5;6", "1 234,5;2\n3;4\n5;6"])
def test_thousands_separators(tmp_path, text):
    assert read(tmp_path, text, 3).tolist() == [[1234.5, 2], [3, 4], [5, 6]]


@pytest.mark.parametrize(
    "table", [np.arange(108).reshape(12, 9), np.random.default_rng(0).integers(900, 1100, (12, 9))]
)
def test_whole_numbers_are_not_taken_for_labels(tmp_path, table):
    np.testing.assert_array_equal(read(tmp_path, as_text(table)), table)


def test_safetensors_and_latent_files(tmp_path):
    halves = SCAN.astype(ml_dtypes.bfloat16)
    save_file({"bold": halves}, tmp_path / "a")
    fx.write_latent(tmp_path / "b", SCAN.T)
    np.testing.assert_array_equal(bh.read_scan(tmp_path / "a", 12), halves.astype(np.float32))
    np.testing.assert_array_equal(bh.read_scan(tmp_path / "b", 12), SCAN)
    save_file({"bold": SCAN, "motion": SCAN}, tmp_path / "a")
    with pytest.raises(bh.InputError, match=r"one tensor, but holds 2"):
        bh.read_scan(tmp_path / "a", 12)


def with_index(index, table=SCAN.T, corner=""):
    header = ",".join([corner, *labels("names", table.shape[1])])
    return "\n".join([header, *(",".join(map(str, [label, *row])) for label, row in zip(index, table, strict=True))])


KEPT = np.array([0, 1, 2, 5, 6, 7, 9, 10, 11])
BAD_SCANS = {
    "labelled with gaps, as from '2' to '5'": with_index(KEPT),
    "labelled with gaps, as from 'vol_2' to 'vol_5'": with_index([f"vol_{number}" for number in KEPT]),
    "only rises, from 0 to 8.8": with_index((0.8 * KEPT).round(1)),
    "only rises, from 0 to 7.92": with_index((0.72 * KEPT).round(2), SCAN.T[:, 1:]),
    "only rises, from 0 to 6.6": with_index([0, 0.7, 1.6, 2.1, 3.3, 4, 4.9, 5.5, 6.6], SCAN.T[:, 1:], "Time (s)"),
    "volume 1 has no values": with_index("abcdefghi", np.where(np.arange(9)[:, None], SCAN.T, np.nan)),
    "volume 3 has no values, or only zeros": as_text(SCAN * (np.arange(9) != 2)),
    "line 3 has only empty cells": as_text(SCAN.T[:2]) + "," * 11 + "\n" + as_text(SCAN.T[2:]),
    "regions have no values: number 3": npy(np.where(np.arange(12)[:, None] == 2, np.nan, SCAN)),
    "sorted as text": ",".join(["LH_Vis_1", *sorted(f"LH_Cont_Par_{n}" for n in range(1, 12))])
    + "\n"
    + as_text(SCAN.T),
    "the table is square": as_text(np.tile(SCAN[:, :6], 2)),
    "needs 12 regions, but the table has 11 rows by 9 columns": as_text(SCAN[1:]),
    "line 3, column 2 is empty": with_cell(""),
    "line 1, column 1 is empty": with_cell("", line=1, column=1, table=SCAN.T),
    "line 12, column 9 is empty": with_cell("", line=12, column=9),
    "line 3, column 2 is NaN": with_cell("NaN"),
    "line 1, column 1 is NaN": ",".join(["nan"] * 12) + "\n" + as_text(SCAN.T),
    "line 1, column 1 is 'oops'": with_cell("oops", line=1, column=1, table=SCAN.T),
    "line 1, column 2 is '#N/A'": with_cell("#N/A", line=1),
    "too large for float32": with_cell("1e39"),
    r"'\\x1b\[2J'": with_cell("\x1b[2J"),
    "line 3 has 10 cells, but the other rows have 9": with_cell("1,2"),
    "line 1 has 2 cells": "0.5,0.25\n" + as_text(SCAN.T),
    "could mark decimals or thousands": "1,234;5,678\n2,345;7,000\n",
    "commas mark both": as_text().replace(".", ","),
    "columns are numbered but out of order": ",".join(sorted(GEOMETRY.region_names)) + "\n" + as_text(SCAN.T),
    "rows are numbered but out of order": "\n".join(as_text(index="from 1").splitlines()[::-1]),
    "column 10, 'last', is empty": "t," * 9 + "last\n" + as_text().replace("\n", ",\n"),
    "first column of numbers holds only whole": as_text(np.column_stack([np.arange(12) // 4, SCAN]), index="names"),
    "last row of numbers holds only whole": as_text(np.vstack([SCAN.T, np.arange(12) ** 2])),
    "line 1, column 1 is 'censored'": ",".join(["censored"] * 12) + "\n" + as_text(SCAN.T),
    "it is empty": "\n\n",
    "no columns of numbers": "just words\n",
    "no known format": b"PK\x03\x04\x00\x00",
    "gzip data is damaged": gzip.compress(as_text().encode())[:-20],
    "row 1, column 1 is NaN": npy(SCAN * np.nan),
    "no readable .npy": npy(np.array([[{}]])),
    "complex64, not real numbers": npy(SCAN.astype(np.complex64)),
    r"shape \(2, 12, 9\)": npy(np.stack([SCAN, SCAN])),
}


@pytest.mark.parametrize("message", BAD_SCANS)
def test_a_bad_scan_gets_its_cause(tmp_path, message):
    with pytest.raises(bh.InputError, match=f"scan: .*{message}"):
        read(tmp_path, BAD_SCANS[message])


@given(st.text('01.,;-e\t \n"x#', max_size=40))
@settings(max_examples=500)
def test_any_text_is_read_or_refused(tmp_path_factory, text):
    try:
        scan = read(tmp_path_factory.getbasetemp(), text, 2)
    except bh.InputError:
        return
    assert len(scan) == 2
    assert np.isfinite(scan).all()


def test_what_is_left_out_as_labels_is_logged(tmp_path, caplog):
    read(tmp_path, as_text())
    assert not caplog.messages
    read(tmp_path, with_index(range(9)).replace("\n5,", "\n,,,\n5,"))
    assert caplog.messages[0].endswith("left out line 1, column 1 as labels, and the rows of empty cells at line 7")


def test_an_atlas_that_numbers_out_of_order_and_a_smooth_signal_still_read(tmp_path):
    names = [f"L_{name}" for name in "V1 V6 V2 V3 V4 V8 VMV1 VMV3 VMV2 4 1 2".split()]  # noqa: SIM905
    scan = np.vstack([np.sin(np.arange(9, dtype=np.float32) / 5.5), SCAN[1:]])
    np.testing.assert_array_equal(read(tmp_path, ",".join(names) + "\n" + as_text(scan.T), GEOMETRY), scan)


def test_rows_settles_a_square_table(tmp_path):
    square = np.tile(SCAN[:, :6], 2)
    np.testing.assert_array_equal(read(tmp_path, as_text(square), rows="time"), square.T)
    np.testing.assert_array_equal(read(tmp_path, as_text(square), rows="regions"), square)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("layout", ["ns", "nhs", "hns"])
def test_regions_in_another_order_than_the_geometrys_are_put_in_order(tmp_path, transposed, layout):
    geometry = bh.Geometry(GEOMETRY.gradients, GEOMETRY.eigenmodes, tuple("ABCDEFGHIJKL"))

    def table(names):
        parts = {"n": list(names), "h": list("LLLLLLRRRRRR"), "s": SCAN.astype(str)}
        cells = np.column_stack([parts[part] for part in layout])
        return "\n".join(map(",".join, cells.T if transposed else cells))

    np.testing.assert_array_equal(read(tmp_path, table("ABCDEFGHIJKL"), geometry), SCAN)
    np.testing.assert_array_equal(read(tmp_path, table("BCADEFGHIJKL"), geometry), SCAN[[2, 0, 1, *range(3, 12)]])
    with pytest.raises(bh.InputError, match="numbered but out of order"):
        read(tmp_path, table(sorted(f"ROI_{number}" for number in range(12))))


def test_names_in_the_last_column_count_too(tmp_path):
    geometry = bh.Geometry(GEOMETRY.gradients, GEOMETRY.eigenmodes, tuple("ABCDEFGHIJKL"))
    text = "\n".join(map(",".join, np.column_stack([SCAN.astype(str), list("LKJIHGFEDCBA")])))
    np.testing.assert_array_equal(read(tmp_path, text, geometry), SCAN[::-1])


@pytest.mark.parametrize("flips", [(False, False), (True, False), (False, True), (True, True)])
def test_geometry_tables_may_take_the_same_forms(tmp_path, flips):
    gradients = np.loadtxt(TABLES["gradients"], np.float32, delimiter=",")
    eigenmodes = np.loadtxt(TABLES["eigenmodes"], np.float32, delimiter=",", skiprows=1, usecols=range(1, 11))
    (tmp_path / "g").write_text(as_text(gradients.T if flips[0] else gradients, header="from 0", index="from 0"))
    (tmp_path / "e").write_text(as_text(eigenmodes.T if flips[1] else eigenmodes, separator=";", comma=True))
    for geometry in (GEOMETRY, bh.read_geometry(tmp_path / "g", tmp_path / "e")):
        np.testing.assert_array_equal(geometry.gradients, gradients)
        np.testing.assert_array_equal(geometry.eigenmodes, eigenmodes)


@pytest.mark.parametrize(("table", "message"), [(SCAN[1:], "number of regions"), (np.tile(SCAN[:, :6], 2), "square")])
def test_geometry_tables_that_do_not_fit(tmp_path, table, message):
    (tmp_path / "g").write_text(as_text(table))
    with pytest.raises(bh.InputError, match=message):
        bh.read_geometry(tmp_path / "g", TABLES["eigenmodes"])


def test_the_authors_geometry(shared):
    gradients, eigenmodes = sorted((shared / "brainharmony" / "geometry").glob("*.csv"))
    geometry = bh.read_geometry(gradients, eigenmodes)
    np.testing.assert_array_equal(geometry.gradients, np.loadtxt(gradients, np.float32, delimiter=","))
    wanted = np.loadtxt(eigenmodes, np.float32, delimiter=",", skiprows=1, usecols=range(1, 201))
    np.testing.assert_array_equal(geometry.eigenmodes, wanted)
