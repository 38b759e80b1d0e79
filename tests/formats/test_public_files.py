import hashlib
import json

import numpy as np
import torch

import fluximport as fx
from tests.formats.builders import quietly


def test_every_public_file_has_the_digests_that_pytorch_gives(shared):
    folder = shared / "checkpoints/public"
    expected = json.loads((folder / "expected.json").read_text())
    assert len(expected) == 225
    for name, entry in expected.items():
        found = {
            key: [array.dtype.name, list(array.shape), hashlib.sha256(array.tobytes()).hexdigest()[:16]]
            for key, array in fx.read_state_dict(folder / name, **entry["options"]).items()
        }
        assert found == entry["tensors"], name


def test_files_of_numpy_arrays_storages_and_plain_values(shared):
    folder = shared / "checkpoints/public/elixir-nx-bumblebee"
    for container in ("zip", "legacy"):
        arrays = fx.read_state_dict(folder / f"numpy_arrays.{container}.pt")
        assert len(arrays) == 14
        np.testing.assert_array_equal(arrays["0"], np.array([-1.0, 1.0]), strict=True)
        transposed = fx.read_state_dict(folder / f"noncontiguous_numpy_array.{container}.pt")
        assert transposed["tensor"].tolist() == [[1, 4], [2, 5], [3, 6]]
        with fx.open_checkpoint(folder / f"ordered_dict.{container}.pt") as checkpoint:
            assert (len(checkpoint), checkpoint.extras) == (0, {"x": 1, "y": 2})
    with quietly():
        storages = torch.load(folder / "storage_view.legacy.pt", weights_only=True)
        values = [storage.tolist() for storage in storages]
    assert [a.tolist() for a in fx.read_state_dict(folder / "storage_view.legacy.pt").values()] == values


def test_a_lightning_file_has_plain_hyper_parameters(shared):
    with fx.open_checkpoint(shared / "checkpoints/public/pyannote/pytorch_model.bin") as checkpoint:
        assert checkpoint.key == "state_dict"
        assert checkpoint.extras["hyper_parameters"]["lstm"]["hidden_size"] == 128
