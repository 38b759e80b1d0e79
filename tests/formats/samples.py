"""Small valid inputs for each parser. The mutation test and scripts/fuzz.py start from them."""

import argparse
import collections
import io
import json
import pathlib
import pickle
import shutil
import zipfile
from contextlib import suppress

import numpy as np
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp

import fluximport as fx
from tests.formats.builders import (
    latent_file,
    members_of,
    quietly,
    safetensors_file,
    saved,
    tar_file,
    tarred,
    without_crcs,
    zipped,
)


def read_everything(path):
    """Use a file as a user would. Only `CheckpointError` may come of it."""
    with suppress(fx.CheckpointError), fx.open_checkpoint(path, raw=True, verify=True) as checkpoint:
        for tensor in checkpoint.values():
            with suppress(fx.CheckpointError):
                array = np.asarray(tensor)
                assert (array.shape, array.dtype) == (tensor.shape, tensor.dtype)
        fx.open_checkpoint(checkpoint, key="")
    with suppress(fx.CheckpointError):
        fx.open_checkpoint(path).close()


def _objects():
    grid = torch.arange(12.0).reshape(3, 4)
    layer = torch.nn.BatchNorm1d(2)
    return [
        {"state_dict": collections.OrderedDict({"module.a": grid.T, "module.b": grid[1]}), "epoch": 1},
        {"p": torch.nn.Parameter(grid.bfloat16()), "c": grid.cfloat().conj(), "u": grid.to(torch.uint16)},
        {"coo": grid.to_sparse(), "csr": grid.to_sparse_csr(), "bsc": grid.to_sparse_bsc((1, 2))},
        {"q": torch.quantize_per_tensor(grid, 0.5, 1, torch.quint4x2), "m": torch.empty(2, device="meta")},
        [torch.quantize_per_channel(grid, torch.ones(3), torch.zeros(3).long(), 0, torch.qint8)],
        {"model": torch.nn.Sequential(layer, layer), "b": torch.nn.Buffer(grid), (1, 2): {3}},
        {"args": argparse.Namespace(out=pathlib.Path("a"), z=1j), "n": np.eye(2).T, "s": np.float32(2)},
        [np.array(["ab"]), np.array([None]), b"\xff", 1 << 70, collections.deque([1]), torch.Size([1])],
    ]


def _pickles(folder):
    legacy = [saved(value, legacy=True, protocol=1 + n % 5) for n, value in enumerate(_objects())]
    plain = [pickle.dumps({"a": np.arange(3), "b": _objects()[-1]}, protocol) for protocol in (0, 2, 5)]
    return [*legacy, *plain, pickle.dumps({"w": torch.ones(2)}, 4)]


def _zips(folder):
    script = io.BytesIO()
    torch.jit.save(torch.jit.trace(torch.nn.Sequential(torch.nn.Linear(1, 1)), torch.ones(1)), script)
    archives = [members_of(data) for data in (*map(saved, _objects()), script.getvalue())]
    # Hidden records only take up room, and with CRCs nearly every mutation would stop at the check.
    archives = [
        {name: data for name, data in members.items() if name[0] != "." and "debug" not in name} for members in archives
    ]
    archives.append(archives[1] | {"byteorder": b"big"})
    deflated = zipped(archives[0], compression=zipfile.ZIP_DEFLATED)
    return [saved(_objects()[0]), deflated, *(without_crcs(zipped(members)) for members in archives)]


def _safetensors(folder):
    tensors = {
        "a.b": torch.ones(2, 3),
        "c": torch.ones(2).bfloat16(),
        "e": torch.ones(0),
        "s": torch.tensor(1),
    }
    packed = {
        "f": {"dtype": "F4", "shape": [2, 2], "data_offsets": [0, 2]},
        "g": {"dtype": "F6_E2M3", "shape": [4], "data_offsets": [2, 5]},
    }
    return [safetensors.torch.save(tensors, {"tied": "c"}), safetensors_file(packed, b"abcde")]


def _indexes(folder):
    safetensors.torch.save_file({"a": torch.ones(2), "b": torch.ones(1)}, folder / "1.safetensors")
    torch.save({"c": torch.ones(2)}, folder / "2.bin")
    homes = {"a": "1.safetensors", "b": "1.safetensors", "c": "2.bin"}
    return [json.dumps({"metadata": {"total_size": 20}, "weight_map": homes}).encode()]


def _distributed(folder):
    state = {"model": {"w": torch.ones(2, 3).T, "n": torch.tensor(1)}, "groups": [{"lr": 0.1}]}
    dcp.save(state, checkpoint_id=folder, no_dist=True)
    metadata = pickle.loads((folder / ".metadata").read_bytes())
    metadata.storage_meta = None
    return [pickle.dumps(metadata)]


def _latents(folder):
    return [latent_file((2, 3), "bfloat16", bytes(range(12))), latent_file((), "bool", b"\1")]


def _nemos(folder):
    weights = without_crcs(zipped(members_of(saved({"w": torch.ones(2)}))))
    return [tarred({"./model_config.yaml": b"a: 1", "./model_weights.ckpt": weights, "./" + "long" * 30: b""})]


def _baselines(folder):
    members = {"policy.pth": saved({"w": torch.ones(2)}, legacy=True), "_stable_baselines3_version": b"2.0"}
    members["policy.optimizer.pth"] = zipped(members_of(saved({"state": {}, "param_groups": []})))
    return [
        without_crcs(zipped(members, root="", compression=kind)) for kind in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)
    ]


PARSERS = {
    "nemo": _nemos,
    "baselines": _baselines,
    "latent": _latents,
    "index": _indexes,
    "safetensors": _safetensors,
    "tar": lambda folder: [tar_file()],
    "distributed": _distributed,
    "pickle": _pickles,
    "zip": _zips,
}


def samples_for(parser, folder):
    """Valid contents for a file in `folder`, where the files that they refer to are written."""
    with quietly():
        return PARSERS[parser](folder)


_PACKED = pathlib.Path(__file__).parents[1] / "checkpoint" / "samples"
# Parsers of a file that describes others: the samples' folders, and that file's name.
DESCRIPTIONS = {
    "quantization_config": ("quantized/*", "config.json"),
    "quantized_tensors": ("quantized/*", "model.safetensors"),
    "adapter_config": ("lora/*", "adapter_config.json"),
    "adapter_tensors": ("lora/*", "adapter_model.safetensors"),
    "kohya": ("lora/kohya", "lora.safetensors"),
}


def described_samples(parser, folder):
    """Copy the parser's samples into `folder`. The result has the path of the file to vary in each."""
    pattern, name = DESCRIPTIONS[parser]
    originals = sorted(_PACKED.glob(f"{pattern}/{name}"))
    return [shutil.copytree(path.parent, folder / path.parent.name, dirs_exist_ok=True) / name for path in originals]


def read_described(path):
    """Read the sample that `path` belongs to."""
    if (base := path.parent / "base").exists():
        return fx.read_state_dict(base, adapter=path if path.name == "lora.safetensors" else path.parent)
    return fx.read_state_dict(path.parent, dequantize=True)
