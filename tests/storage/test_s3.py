"""`s3://` through the real s3fs, against moto's server."""

import torch

import fluximport as fx
from fluximport.formats.folders import open_source
from tests.formats.builders import assert_same, saved


def test_options_and_the_environment(s3):
    state = {"w": torch.randn(30, 30)}
    s3.put("run/best.pt", saved(state))
    assert_same(fx.read_state_dict(f"{s3.url}/run"), state)
    file, _ = open_source(f"{s3.url}/run", s3.options)
    assert file.read(0, file.size) == s3.get("run/best.pt")
