"""Saving and exporting arrays that span two real processes."""

import json
from collections import ChainMap

import pytest
import safetensors.numpy
import safetensors.torch
import torch

import fluximport as fx
from tests.formats.builders import tensor_bytes
from tests.saving.processes import run_two_processes
from tests.saving.writing_process import PART_BYTES, values
from tests.support import assert_same_trees, by_path


@pytest.mark.slow
def test_two_processes_write_one_output_a_part_at_a_time(tmp_path, s3):
    (tmp_path / "notes.safetensors").write_text("mine")
    run_two_processes("tests.saving.writing_process", tmp_path, s3.url)

    for data in ((tmp_path / f"{name}.safetensors").read_bytes() for name in ("p", "accelerator")):
        assert data == s3.get("p.safetensors")
    assert_same_trees(safetensors.numpy.load_file(tmp_path / "p.safetensors"), by_path(values()))
    assert_same_trees(fx.load_params(f"{s3.url}/orbax"), values())
    shards = [safetensors.torch.load(s3.get(key)) for key in s3.keys() if key.startswith("shards/model-")]  # noqa: SIM118
    assert len(shards) == 4
    for exported in (torch.load(tmp_path / "m.pt"), ChainMap(*shards)):
        for name, leaves in values().items():
            assert tensor_bytes(exported[f"{name}.weight"]) == leaves["kernel"].T.tobytes()
    first, second = (json.loads((tmp_path / f"report{rank}.json").read_text()) for rank in range(2))
    assert first == second
    assert first["largest"] <= PART_BYTES
    assert "is not a file of saved parameters" in first["refusals"][0]
    assert "holds other files" in first["refusals"][1]
    assert (tmp_path / "notes.safetensors").read_text() == "mine"
