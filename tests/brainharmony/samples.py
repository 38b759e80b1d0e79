"""The reference checkpoints, and edited copies of them."""

import functools
from pathlib import Path

import numpy as np
import torch
from safetensors.numpy import load_file

import brainharmony as bh

REFERENCE = Path(__file__).parent / "reference"
SCRIPTS = Path(__file__).parents[2] / "scripts" / "examples"
RELEASED, CONVERTED, SECTIONS = "harmonix_f.pth", "converted_cls_bf16.safetensors", "sections_sincos.pth"
TABLES = {"gradients": REFERENCE / "gradients.csv", "eigenmodes": REFERENCE / "eigenmodes.csv"}
GEOMETRY = bh.read_geometry(**TABLES)


@functools.cache
def expected(name):
    return load_file(REFERENCE / f"{Path(name).stem}.expected.safetensors")


@functools.cache
def encoder(name=RELEASED, part="target"):
    return bh.load_encoder(REFERENCE / name, None if name == SECTIONS else GEOMETRY, part=part, heads=4)


@functools.cache
def jepa():
    return bh.load_jepa(REFERENCE / RELEASED, GEOMETRY, heads=4)


def state_dict(name=RELEASED):
    stored = torch.load(REFERENCE / name, weights_only=False)
    return dict(stored.get("model", stored))


def saved(tensors, folder):
    torch.save(tensors, folder / "edited.pth")
    return folder / "edited.pth"


def assert_close(actual, wanted, tolerance=2e-5):
    assert np.shape(actual) == np.shape(wanted)
    np.testing.assert_allclose(actual, wanted, rtol=0, atol=tolerance, equal_nan=False)
