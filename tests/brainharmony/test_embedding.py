import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import brainharmony as bh
import fluximport as fx
from brainharmony.cli import main
from tests.brainharmony.cohorts import SCANS, TOKENS, TR
from tests.brainharmony.samples import (
    CONVERTED,
    REFERENCE,
    RELEASED,
    SECTIONS,
    TABLES,
    assert_close,
    encoder,
)

pytestmark = pytest.mark.usefixtures("quick_compiles")

FILLED = np.tile(np.arange(18) < 5, 12)
OPTIONS = [f"--tr={TR}", "--heads=4", *(f"--{name}={path}" for name, path in TABLES.items())]


def write_scan(path, scan):
    path.parent.mkdir(exist_ok=True)
    np.savetxt(path, scan, delimiter=",")
    return path


def embed(scans, out):
    return bh.embed(REFERENCE / RELEASED, scans, tr=TR, out=out, heads=4, **TABLES)


def assert_embeds(path, tokens):
    stored = load_file(path)
    np.testing.assert_array_equal(stored["valid"], FILLED)
    assert_close(stored["tokens"][FILLED], tokens)
    assert not stored["tokens"][~FILLED].any()
    assert_close(stored["pooled"], tokens.mean(axis=0))


def test_the_command_writes_the_authors_tokens(tmp_path):
    scans = [write_scan(tmp_path / "a.csv", SCANS[0]), write_scan(tmp_path / "b.run1.csv.gz", SCANS[1].T)]
    command = [sys.executable, "-m", "brainharmony", "embed", REFERENCE / RELEASED, *scans, *OPTIONS]
    result = subprocess.run([*command, "--out", tmp_path / "out"], capture_output=True, text=True, check=True)
    assert "2/2" in result.stderr
    assert_embeds(tmp_path / "out" / "a.safetensors", TOKENS[0])
    assert_embeds(tmp_path / "out" / "b.run1.safetensors", TOKENS[1])


@pytest.mark.parametrize("name", [RELEASED, CONVERTED, SECTIONS])
def test_skipping_the_padding_equals_masking_it(name):
    model, variables = encoder(name)
    scan = SCANS[0, :, :37]
    signal = np.pad(scan, [(0, 0), (0, 18 * 18 - 37)])[None]
    valid = np.tile(np.arange(18) < 3, 12)
    masked = jax.jit(model.apply, static_argnums=2)(variables, signal, 18, valid[None])[0]
    embedding = bh.embed_scan(model, variables, scan, tr=2.0)
    np.testing.assert_array_equal(embedding.valid, valid)
    assert_close(embedding.tokens[valid], masked[-216:][valid])
    if name == CONVERTED:
        assert_close(embedding.class_token, masked[0])


def test_a_sine_cosine_checkpoint_knows_its_regions(tmp_path):
    scan = write_scan(tmp_path / "a.csv", SCANS[0, :, :37].T)
    written = bh.embed(REFERENCE / SECTIONS, scan, tr=2.0, out=tmp_path, heads=4)
    wanted = bh.embed_scan(*encoder(SECTIONS), SCANS[0, :, :37], tr=2.0)
    assert_close(bh.read_embedding(written[scan]).tokens, wanted.tokens, 0)


def test_bad_scans_do_not_lose_the_good_one(tmp_path, capsys):
    scans = [
        write_scan(tmp_path / "long.csv", np.tile(SCANS[0], 4)),
        write_scan(tmp_path / "huge.csv", np.full((12, 5), 3e38)),
        tmp_path / "absent\x1b.csv",
        write_scan(tmp_path / "good.csv", SCANS[0]),
    ]
    assert main(["embed", str(REFERENCE / RELEASED), *map(str, scans), *OPTIONS, f"--out={tmp_path / 'out'}"]) == 1
    message = capsys.readouterr().err
    for part in [
        "3 of 4",
        "long.csv: the scan is too long",
        "huge.csv: the scan holds 3",
        r"absent\x1b.csv: No such",
    ]:
        assert part in message
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["good.safetensors"]
    assert_embeds(tmp_path / "out" / "good.safetensors", TOKENS[0])


@pytest.mark.parametrize("together", [True, False])
def test_scans_with_one_stem_keep_their_own_outputs(tmp_path, together):
    names = ["sub-1/bold.csv", "sub-2/bold.csv", "sub-2/bold.txt"]
    scans = [write_scan(tmp_path / name, SCANS[number % 2]) for number, name in enumerate(names)]
    written = {}
    for group in [scans] if together else [[scan] for scan in scans]:
        written |= embed(group, tmp_path / "out")
    assert embed(scans[::-1], tmp_path / "out") == written
    assert len(list((tmp_path / "out").iterdir())) == 3
    assert written[scans[1]].name == "sub-2_bold.safetensors"
    for number, scan in enumerate(scans):
        assert_embeds(written[scan], TOKENS[number % 2])


def test_a_scan_is_not_replaced_by_its_embedding(tmp_path):
    scan = tmp_path / "bold.safetensors"
    save_file({"bold": SCANS[0]}, scan)
    assert_embeds(embed([scan], tmp_path)[scan], TOKENS[0])
    assert list(load_file(scan)) == ["bold"]


@pytest.mark.parametrize("tr", [0, -1, float("nan"), 735])
def test_the_repetition_time_must_be_in_seconds(tr):
    with pytest.raises(bh.InputError, match="must be in seconds"):
        bh.pad_scan(SCANS[0], tr=tr)


def test_an_embedding_of_format_version_1_still_opens():
    embedding = bh.read_embedding(Path(__file__).parent / "embedding_v1.safetensors")
    assert_close(embedding.tokens[embedding.valid], TOKENS[0])
    assert_close(embedding.pooled, TOKENS[0].mean(axis=0))


def test_a_later_format_version_is_refused(tmp_path):
    save_file({"tokens": SCANS}, tmp_path / "later", {"format": "brainharmony-embedding", "format_version": "2"})
    with pytest.raises(fx.CheckpointError, match="format version is '2'"):
        bh.read_embedding(tmp_path / "later")


def test_a_region_count_that_the_checkpoint_contradicts_is_refused(tmp_path):
    np.save(tmp_path / "scan.npy", np.ones((12, 50), np.float32))
    with pytest.raises(bh.InputError, match="it is for 12 regions, not 50"):
        bh.embed(REFERENCE / SECTIONS, tmp_path / "scan.npy", tr=2.0, out=tmp_path, heads=4, regions=50)
