import json
import subprocess
import sys

import pytest
import torch

import fluximport as fx
from fluximport.cli.main import main
from tests.formats.builders import quietly, saved
from tests.formats.samples import PARSERS, samples_for


@pytest.fixture
def path(write):
    weight = torch.ones(2, 3, dtype=torch.bfloat16)
    with quietly():
        model = {
            "enc.w": weight,
            "enc.tied": weight,
            "[red]\x1b[2J\udc80": torch.ones(1000),
            "sparse": torch.eye(2).to_sparse(),
            "small": torch.quantize_per_tensor(torch.ones(2), 0.1, 0, torch.qint8),
            "absent": torch.empty(1, device="meta"),
        }
    return write(saved({"model": model, "model_ema": {"w": weight}, "epoch": 7, "best": float("nan")}))


def test_the_table(path, capsys):
    assert main(["inspect", str(path), "--verify"]) == 0
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert all(line.isprintable() for line in lines)
    assert set(lines) >= {
        "enc.w [2, 3] bfloat16 12 B",
        "enc.tied [2, 3] bfloat16 12 B tied to enc.w",
        "sparse [2, 2] float32 16 B sparse (COO), read as dense",
        "small [2] float32 8 B quantized, read as dequantized float32",
        "6 tensors, 1,019 elements, 4.0 KiB (4 float32, 2 bfloat16)",
        "model_ema 1 tensor, 6 elements, 12 B (1 bfloat16)",
        "epoch 7",
    }
    for start in ("[red]\\x1b[2J", "absent [1] float32 4 B unreadable", "Note: verified the CRCs"):
        assert any(line.startswith(start) for line in lines), start


def test_blocks_come_in_numeric_order_and_fold_where_they_are_alike(write, capsys):
    path = write(saved({f"blocks.{i}.w": torch.ones(3 if i == 11 else 2) for i in sorted(range(12), key=str)}))

    def rows(*options):
        assert main(["inspect", str(path), *options]) == 0
        return [line.split()[:2] for line in capsys.readouterr().out.splitlines() if line.startswith("blocks")]

    assert [name for name, _ in rows()] == [f"blocks.{i}.w" for i in range(12)]
    assert rows("--fold") == [["blocks.{0..10}.w", "[2]"], ["blocks.11.w", "[3]"]]


def test_json_is_strict_and_follows_the_options(path, capsys):
    assert main(["inspect", str(path), "--json", "--select", "enc"]) == 0
    report = json.loads(capsys.readouterr().out, parse_constant=pytest.fail)
    tensor = {"shape": [2, 3], "dtype": "bfloat16", "bytes": 12, "note": None, "problem": None}
    assert report["tensors"] == {"w": tensor, "tied": tensor}
    assert report["totals"] == {"tensors": 2, "elements": 12, "bytes": 24}
    assert (report["key"], report["extras"]["epoch"], report["extras"]["best"]) == ("model", 7, "nan")


@pytest.mark.parametrize("parser", PARSERS)
def test_the_listing_agrees_with_open_checkpoint(tmp_path, capsys, parser):
    for sample in samples_for(parser, tmp_path):
        (tmp_path / "input").write_bytes(sample)
        for options in ([], ["--verify"], ["--json"]):
            capsys.readouterr()
            assert main(["inspect", str(tmp_path / "input"), *options]) == 0
        listed = json.loads(capsys.readouterr().out)["tensors"]
        with fx.open_checkpoint(tmp_path / "input") as checkpoint:
            expected = {name: (t.dtype.name, t.nbytes, t.problem) for name, t in checkpoint.items()}
        assert {name: (t["dtype"], t["bytes"], t["problem"]) for name, t in listed.items()} == expected


def test_a_bad_file_is_a_message_and_status_1(write, capsys):
    assert main(["inspect", str(write(b"<html>"))]) == 1
    assert "HTML" in capsys.readouterr().err


def test_inspect_imports_nothing_heavy(path):
    heavy = "{'jax', 'flax', 'torch', 'fsspec', 'huggingface_hub', 'ml_dtypes'}"
    script = f"import sys; from fluximport.cli.main import main; main(); assert not {heavy} & set(sys.modules)"
    result = subprocess.run([sys.executable, "-c", script, "inspect", path], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "6 tensors" in result.stdout
