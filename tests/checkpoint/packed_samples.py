"""The quantized checkpoints and adapters in samples/, and changed copies of them.

Each was written by the library that owns its format, and `expected.safetensors` is that library's dense result.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import safetensors.numpy
import safetensors.torch

QUANTIZED = Path(__file__).parent / "samples" / "quantized"
LORA = Path(__file__).parent / "samples" / "lora"


def expected(folder):
    return safetensors.numpy.load_file(folder / "expected.safetensors")


def assert_close(actual, wanted):
    """The same names, and values within a millionth of each tensor's largest."""
    assert sorted(actual) == sorted(wanted)
    for name, values in wanted.items():
        values = np.asarray(values)
        found = np.asarray(actual[name], np.float32)
        assert found.shape == values.shape, name
        np.testing.assert_allclose(found, values, rtol=0, atol=1e-6 * np.abs(values).max(), err_msg=name)


def copied(sample, tmp_path):
    return Path(shutil.copytree(sample, tmp_path / sample.name))


def edit_json(path, section="", **changes):
    config = node = json.loads(path.read_text())
    for key in filter(None, section.split(".")):
        node = node[key]
    node.update(changes)
    path.write_text(json.dumps(config))


def edit_tensors(path, change):
    """`change` takes the dict of PyTorch tensors, and alters it or returns another."""
    tensors = {name: tensor.clone() for name, tensor in safetensors.torch.load_file(path).items()}
    result = change(tensors)
    safetensors.torch.save_file(result if isinstance(result, dict) else tensors, path)


def renamed(old, new):
    return lambda tensors: {name.replace(old, new): tensor for name, tensor in tensors.items()}


def without(part):
    return lambda tensors: {name: tensor for name, tensor in tensors.items() if part not in name}
