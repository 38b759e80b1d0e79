"""Thousands of small tensors, which are read in stacks and reach the device through a compiled call."""

import json
import os
from contextlib import nullcontext

import jax
import numpy as np
import pytest
import safetensors.torch
import torch

import fluximport as fx
from fluximport.loading import placement, small_tensors
from fluximport.tensors import alike
from fluximport.tensors.native import kernel
from tests.support import assert_same_trees

RULES = [
    fx.linear("*.fc"),
    fx.edit("*.fc", {"weight": []}),  # It takes no flattened feature map.
    fx.conv("*.conv"),
    fx.param("*.flipped", steps=[fx.flip()]),
    fx.param("**"),
]


def blocks(count=173):
    """Two layouts have one shape, some are too rare for a call, and the counts divide by nothing."""
    state = {"rare": torch.randn(5, 7), "large": torch.randn(200, 200), "empty": torch.zeros(0, 3)}
    for i in range(count):
        block = {
            "fc.weight": torch.randn(6, 6),
            "fc.bias": torch.randn(6),
            "conv.weight": torch.randn(3, 3, 2, 2),
            "square": torch.randn(6, 6),
            "flipped": torch.randn(2, 4),
            "half": torch.randn(()).bfloat16(),
            "steps": torch.tensor(i - 5),
            "mask": torch.randn(9) > 0,
        }
        state |= {f"b{i}.{name}": tensor for name, tensor in block.items()}
        if i % 7 == 0:
            state[f"b{i}.extra"] = torch.randn(3).to(torch.float8_e4m3fn)
    return state


def in_flax(name, tensor):
    if name.endswith(".weight"):
        return name.replace("weight", "kernel"), tensor.permute(*range(2, tensor.ndim), 1, 0)
    return name, tensor.flip(0, 1) if name.endswith("flipped") else tensor


def assert_imported(result, state, dtype=None):
    arrays = {
        jax.tree_util.keystr(path, simple=True, separator="."): x for path, x in jax.tree.leaves_with_path(result)
    }
    assert len(arrays) == len(state)
    for name, tensor in (in_flax(*item) for item in state.items()):
        array = arrays[f"params.{name}"]
        tensor = tensor.to(dtype) if dtype and tensor.is_floating_point() else tensor
        tensor = tensor.int() if tensor.dtype == torch.int64 else tensor
        assert isinstance(array, jax.Array)
        assert not array.committed
        assert not array.weak_type
        assert (f"torch.{array.dtype}", array.shape) == (str(tensor.dtype), tensor.shape), name
        np.testing.assert_array_equal(np.asarray(array).astype(float), tensor.double(), name)


def as_safetensors(state, folder):
    safetensors.torch.save_file(state, path := folder / "model.safetensors")
    return path


def as_shards(state, folder):
    homes = {name: f"part{at % 3}.safetensors" for at, name in enumerate(state)}
    for file in set(homes.values()):
        safetensors.torch.save_file({name: state[name] for name in state if homes[name] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))
    return folder


def as_zip(state, folder):
    torch.save(state, path := folder / "model.pt")
    return path


def as_views_of_one_storage(state, folder):
    floats = {name: tensor for name, tensor in state.items() if tensor.dtype == torch.float32}
    flat = torch.cat([tensor.ravel() for tensor in floats.values()]).repeat_interleave(2)[::2]
    parts = flat.split([tensor.numel() for tensor in floats.values()])
    return as_zip(
        state | {name: part.view(state[name].shape) for name, part in zip(floats, parts, strict=True)}, folder
    )


def as_mapping(state, folder):
    return state


@pytest.fixture(params=["numpy", "kernel"])
def either_path(request, monkeypatch):
    if request.param == "numpy":
        monkeypatch.setattr(kernel, "best_kernel", lambda: None)


@pytest.fixture
def placed_singly(monkeypatch):
    """The tensors that take the usual way."""
    seen, place_each = [], placement._place_each

    def recording(jobs, *rest):
        seen.extend(jobs)
        return place_each(jobs, *rest)

    monkeypatch.setattr(placement, "_place_each", recording)
    return seen


@pytest.mark.parametrize("store", [as_safetensors, as_shards, as_zip, as_views_of_one_storage, as_mapping])
@pytest.mark.parametrize("dtype", [None, "bfloat16"])
def test_each_tensor_reaches_its_own_leaf(store, dtype, either_path, placed_singly, tmp_path):
    state = blocks()
    assert_imported(fx.import_torch_ckpt(store(state, tmp_path), RULES, dtype=dtype), state, dtype and torch.bfloat16)
    assert 3 <= len(placed_singly) < 100


@pytest.mark.parametrize("store", [as_safetensors, as_shards, as_zip, as_views_of_one_storage])
def test_read_state_dict_gathers_small_copies(store, either_path, tmp_path):
    state = {name: tensor for name, tensor in blocks().items() if not name.endswith(("half", "extra"))}
    arrays = fx.read_state_dict(store(state, tmp_path))
    assert arrays.keys() == state.keys()
    for name, tensor in state.items():
        np.testing.assert_array_equal(arrays[name], tensor.numpy(), name, strict=True)


@pytest.mark.parametrize("budget", [100, 4000, 20_000])
def test_host_memory_stays_within_the_setting(budget, monkeypatch, tmp_path):
    state, sizes, allocate = blocks(), [], alike.aligned_empty
    reported = []

    def allocating(shape, dtype):
        sizes.append((buffer := allocate(shape, dtype)).nbytes)
        assert sum(sizes) - sum(reported) <= budget
        return buffer

    monkeypatch.setattr(alike, "aligned_empty", allocating)
    with fx.open_checkpoint(as_safetensors(state, tmp_path)) as checkpoint:
        tensors = [tensor for tensor in checkpoint.values() if tensor.dtype != np.int64]
        arrays = placement.place([(each, None) for each in tensors], max_host_bytes=budget, advance=reported.append)
        assert [np.asarray(array).tobytes() for array in arrays] == [tensor.read().tobytes() for tensor in tensors]
    assert sum(reported) == sum(tensor.nbytes for tensor in tensors)
    assert bool(sizes) == (budget > 100)


@pytest.mark.parametrize(
    "context",
    [
        nullcontext,
        jax.disable_jit,
        lambda: jax.transfer_guard("disallow"),
        lambda: jax.default_device(jax.devices()[-1]),
        lambda: jax.set_mesh(jax.make_mesh((jax.device_count(),), ("x",))),
    ],
)
def test_the_arrays_are_like_those_of_a_smaller_import(context, monkeypatch):
    state = {f"w{i}": np.full(3, i, np.float32) for i in range(1000)}
    with context():
        many = fx.import_torch_ckpt(state, [fx.param("*")], sharding=lambda *_: None)["params"]
        monkeypatch.setattr(small_tensors, "_WORTH_COMPILING", 1 << 30)
        usual = fx.import_torch_ckpt(state, [fx.param("*")], sharding=lambda *_: None)["params"]
    for name, array in many.items():
        assert (array.committed, array.devices()) == (usual[name].committed, usual[name].devices())
        np.testing.assert_array_equal(array, state[name], strict=True)


@pytest.mark.parametrize(("debugging", "value"), [(jax.debug_infs, -np.inf), (jax.debug_nans, np.nan)])
def test_stored_values_do_not_trip_jaxs_debugging(debugging, value):
    state = {f"w{i}": np.full(3, value, np.float32) for i in range(1000)}
    with debugging(True):
        params = fx.import_torch_ckpt(state, [fx.param("*")])["params"]
    assert_same_trees(params, state)


def test_donating_an_array_leaves_its_neighbours_and_the_source_whole():
    state = {f"w{i}": np.full(16, i, np.float32) for i in range(1000)}
    params = fx.import_torch_ckpt(state, [fx.param("*")])["params"]
    updated = jax.jit(lambda x: x + 1, donate_argnums=0)(donated := params.pop("w500"))
    assert donated.is_deleted()
    np.testing.assert_array_equal(updated, state.pop("w500") + 1)
    assert_same_trees(params, state)


def test_an_infinity_is_kept_and_an_overflow_names_its_own_tensor(either_path, tmp_path):
    state = blocks()
    state["b100.fc.weight"][1, 2] = np.inf
    assert_imported(fx.import_torch_ckpt(as_shards(state, tmp_path), RULES, dtype="float16"), state, torch.float16)
    state["b101.fc.weight"][1, 2] = 1e6
    with pytest.raises(fx.RuleError, match=r"b101\.fc\.weight"):
        fx.import_torch_ckpt(as_shards(state, tmp_path), RULES, dtype="float16")


@pytest.mark.parametrize(
    ("change", "cause"),
    [(lambda path: os.truncate(path, path.stat().st_size - 9000), "cut short|changed"), (os.utime, "changed")],
)
def test_a_file_that_has_changed_is_refused(change, cause, either_path, tmp_path):
    path = as_safetensors({f"w{i}": torch.randn(4) for i in range(1024)}, tmp_path)
    os.utime(path, (0, 0))
    with fx.plan_import(path, [fx.param("*")]) as plan:
        change(path)
        with pytest.raises(fx.CheckpointError, match=rf"model\.safetensors.*({cause})"):
            plan.load()
