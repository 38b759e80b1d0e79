"""Traces keep their arrays and their order, on disk too, and are compared at the precision of their dtype."""

import json
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import torch
from flax import nnx
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

import fluximport as fx
from tests.parity import twins
from tests.support import normal

X = normal(2, 4, 4, 4)


def test_any_dtype_survives_in_order_as_plain_safetensors(tmp_path):
    arrays = {"z": np.arange(6, dtype=np.uint8).reshape(2, 3).T, "a": X, "m/0": np.float64(2), "mask": X > 0}
    path = tmp_path / "new" / "folder" / "trace.safetensors"
    fx.Trace(arrays).save(path)
    loaded = fx.Trace.load(path)
    assert list(loaded) == list(arrays)
    for other in (loaded, load_file(path)):
        assert other.keys() == arrays.keys()
        for name, array in arrays.items():
            np.testing.assert_array_equal(other[name], array, strict=True)
    with safe_open(path, "np") as file:
        assert (file.metadata()["fluximport_trace_version"], json.loads(file.metadata()["order"])) == (
            "2",
            list(arrays),
        )


def test_an_added_array_is_a_copy():
    tensor, trace = torch.ones(2, requires_grad=True), fx.Trace()
    trace["x"] = tensor
    tensor.data += 1
    assert trace["x"].tolist() == [1, 1]


@pytest.mark.parametrize(
    ("name", "value", "message"), [("x", 2, "already holds 'x'"), ("y", "text", "not an array"), (3, 1, "are text")]
)
def test_a_bad_entry_is_refused(name, value, message):
    trace = fx.Trace({"x": 1})
    with pytest.raises(fx.FluxImportError, match=message):
        trace[name] = value
    assert dict(trace) == {"x": 1}


def test_saved_traces_give_the_same_report(tmp_path):
    traces = twins.net_traces("gelu")
    for name, trace in zip("ab", traces, strict=True):
        trace.save(tmp_path / name)
    assert str(fx.compare_traces(*(fx.Trace.load(tmp_path / name) for name in "ab"))) == str(fx.compare_traces(*traces))


def test_a_trace_of_the_first_version_opens():
    """It is of `Sequential(Linear(2, 2), ReLU())`, with weight [[1, 2], [3, -4]] and no bias, on [[1, 1]]."""
    trace = fx.Trace.load(Path(__file__).with_name("trace_v1.safetensors"))
    assert [(name, array.tolist()) for name, array in trace.items()] == [
        ("0", [[3, -1]]),
        ("1", [[3, 0]]),
        ("<model>", [[3, 0]]),
    ]
    model = nnx.Sequential(twins.dense(2, 2), nnx.relu)
    model.layers[0].kernel[...] = np.array([[1, 2], [3, -4]], np.float32)
    report = fx.compare_traces(trace, fx.record_flax(model, np.ones((1, 2), np.float32)))
    assert (report.first, report.input_agreed) == ("0", True)
    assert "transposed" in report.hint


def test_another_programs_file_loads_and_takes_the_other_traces_order(tmp_path):
    a, b = twins.net_traces("same")
    save_file({name: np.array(array) for name, array in a.items()}, tmp_path / "plain")
    plain = fx.Trace.load(tmp_path / "plain")
    assert plain.keys() == a.keys()
    assert fx.compare_traces(plain, b).first == "stem"
    assert fx.compare_traces(plain, twins.net_traces()[1]).ok


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"fluximport_trace_version": "3"}, "version 3"),
        ({"recording": "{"}, "damaged"),
        ({"recording": "[]"}, "damaged"),
        ({"calls": [["y", "y", [""], []]]}, "damaged"),
        ({"calls": [[1, "x", [""], []]]}, "damaged"),
        ({"modules": {"x": {"kind": 3}}}, "damaged"),
    ],
)
def test_bad_metadata_is_refused(tmp_path, change, message):
    path = tmp_path / "trace.safetensors"
    fx.Trace({"x": X}).save(path)
    with safe_open(path, "np") as file:
        metadata = file.metadata()
    if not change.keys() <= metadata.keys():
        change = {"recording": json.dumps(json.loads(metadata["recording"]) | change)}
    save_file({"x": X}, path, metadata | change)
    with pytest.raises(fx.CheckpointError, match=rf"trace\.safetensors: .*{message}"):
        fx.Trace.load(path)


def agree(a, b, **options):
    return fx.compare_traces({"x": a}, {"x": b}, **options).ok


@pytest.mark.parametrize(
    ("dtype", "passes", "fails"),
    [(np.float64, 1e-11, 1e-7), (np.float32, 1e-5, 1e-3), (np.float16, 2e-3, 5e-2), (ml_dtypes.bfloat16, 2e-2, 0.2)],
)
@pytest.mark.parametrize("scale", [1e-3, 1e3])
def test_the_tolerance_follows_the_coarser_dtype(dtype, passes, fails, scale):
    x = X.astype(np.float64) * scale
    assert agree(x, (x * (1 + passes)).astype(dtype))
    assert not agree(x, (x * (1 + fails)).astype(dtype))


def test_integers_must_be_equal():
    assert agree(np.uint8([0, 255]), np.int64([0, 255]))
    assert not agree(np.int64([2**60]), np.int64([2**60 + 1]))
    assert not agree(np.uint8([0, 255]), np.uint8([1, 255]))
    assert agree(np.uint8([0, 255]), np.uint8([1, 255]), atol=1)


def test_nan_never_passes_and_masks_hide_nothing():
    assert not agree([1, np.nan], [1, np.nan], atol=1e9)
    assert not agree([1.0, 2.0], [1, np.nan], atol=1e9)
    assert not agree([1, np.inf], [1.0, 2.0])
    for mask in (-np.inf, -1e9, np.finfo(np.float32).min):
        assert agree(np.float32([1, mask]), np.float32([1, mask]))
        assert not agree(np.float32([1, mask]), np.float32([1.1, mask]))


def test_layouts_line_up_and_other_shapes_fail():
    assert agree(X, np.moveaxis(X, 1, -1))
    assert not agree(X, X[..., ::-1])
    assert not agree(X[0, 0], X[0, 0].T)
    assert not agree(np.ones((2, 3)), np.ones((3, 2)))
    assert not agree(np.ones((2, 3)), np.ones((1, 3)))
    assert agree(np.ones((0, 3)), np.ones((0, 3)))


@pytest.mark.parametrize(
    ("a", "b", "options", "message"),
    [
        ({"x": 1}, {"y": 1}, {}, "nothing to compare. The first has x; the second has y"),
        ({}, {}, {}, "nothing to compare"),
        ({"x": 1}, {"x": 1}, {"rtol": np.nan}, "rtol must be"),
        ("a.safetensors", {"x": 1}, {}, "Trace.load"),
    ],
)
def test_a_comparison_that_means_nothing_is_an_error(a, b, options, message):
    with pytest.raises(fx.FluxImportError, match=message):
        fx.compare_traces(a, b, **options)
