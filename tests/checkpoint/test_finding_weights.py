import argparse

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

import fluximport as fx
from tests.formats.builders import assert_same, saved

ONE = np.ones(1)
OPTIMIZER = {"state": {0: {"exp_avg": torch.ones(2)}}, "param_groups": [{"lr": 0.1, "params": [0]}]}
LAYOUTS = {
    "lightning": lambda m, other: {
        "state_dict": m.state_dict(),
        "callbacks": {"ModelCheckpoint": {"best": torch.tensor(0.5)}},
        "optimizer_states": [OPTIMIZER],
        "hyper_parameters": {"model": "resnet"},
    },
    "timm": lambda m, other: {"state_dict_ema": other.state_dict(), "state_dict": m.state_dict(), "arch": "vit"},
    "mae": lambda m, other: {"model": m.state_dict(), "optimizer": OPTIMIZER, "args": argparse.Namespace()},
    "fairseq": lambda m, other: {
        "cfg": {"model": {"layers": 2}},
        "model": m.state_dict(),
        "extra_state": {"ema": other.state_dict()},
        "last_optimizer_state": OPTIMIZER,
    },
    "mmengine": lambda m, other: {"meta": {}, "state_dict": m.state_dict(), "ema_state_dict": other.state_dict()},
    "deepspeed": lambda m, other: {"module": m.state_dict(), "param_shapes": [{"w": torch.Size([2])}]},
    "ultralytics": lambda m, other: {"model": m, "ema": None, "train_args": {"model": "yolo.yaml"}},
    "ultralytics in training": lambda m, other: {"model": None, "ema": m, "optimizer": OPTIMIZER},
    "real-esrgan": lambda m, other: {"params_ema": m.state_dict()},
    "nested": lambda m, other: {"model": {"state_dict": m.state_dict(), "step": 1}, "rng": torch.ones(2)},
    "settings called params": lambda m, other: {"params": {"lr": 0.1}, "net": m.state_dict()},
}


def names(source, **options):
    return list(fx.open_checkpoint(source, **options))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_training_layouts(write, layout):
    model, other = (nn.ModuleDict({"model": nn.Linear(2, 2), "head": nn.Linear(2, 2)}) for _ in range(2))
    assert_same(fx.read_state_dict(write(saved(LAYOUTS[layout](model, other)))), model.state_dict())


def test_zero_stage_3_placeholders_are_not_read_as_weights(write):
    module = {"w": torch.empty(0), "buffer": torch.ones(1)}
    path = write(saved({"module": module, "param_shapes": [{"w": torch.Size([2, 3])}], "ds_version": "0.14"}))
    with fx.open_checkpoint(path) as checkpoint:
        assert (checkpoint["w"].shape, checkpoint["buffer"][0]) == ((2, 3), 1)
        with pytest.raises(fx.CheckpointError, match="cannot read w: ZeRO stage 3"):
            np.asarray(checkpoint["w"])


def test_siblings_are_prefixed_and_the_optimizer_is_left_out():
    source = {"encoder": {"module.w": ONE}, "predictor": {"w": ONE}, "opt": OPTIMIZER, "pos": ONE, "epoch": 2}
    checkpoint = fx.open_checkpoint(source)
    assert checkpoint.original_names == {"encoder.w": "encoder.module.w", "predictor.w": "predictor.w", "pos": "pos"}
    assert list(checkpoint.extras) == ["opt", "epoch"]
    assert names({"encoder": {"w": ONE}}) == ["encoder.w"]
    assert names(source, raw=True) == ["encoder.module.w", "predictor.w", "opt.state.0.exp_avg", "pos"]


def test_two_usual_wrappers_are_an_error_that_lists_them():
    source = {"model": {"a": ONE}, "state_dict": {"b": ONE}}
    with pytest.raises(fx.CheckpointError, match="model, state_dict"):
        fx.open_checkpoint(source)
    assert names(source, key="state_dict") == ["b"]


def test_an_averaged_copy_is_mentioned():
    checkpoint = fx.open_checkpoint({"model": {"a": ONE, "version": 2}, "model_ema": {"a": ONE}})
    assert "model_ema" in repr(checkpoint)
    assert checkpoint.extras["model"] == {"version": 2}


def test_key_follows_a_path():
    source = {"a": {"b.c": {"module.w": ONE}, "list": [{"model": {"x": ONE}, "head": {"y": ONE}}]}, "n": 1}
    assert names(source, key="a.b.c") == ["w"]
    assert names(source, key="a.list.0") == ["model.x", "head.y"]
    for key in ("a.b", "n"):
        with pytest.raises(fx.CheckpointError, match=r"key=.*a\.b\.c"):
            fx.open_checkpoint(source, key=key)
    with pytest.raises(fx.CheckpointError, match="select='model'"):
        fx.open_checkpoint({"model.w": ONE}, key="model")


@pytest.mark.parametrize(
    ("stored", "expected"),
    [
        (["model.layers.0.w"], ["model.layers.0.w"]),
        (["module.a", "module.module.b"], ["a", "module.b"]),
        (["module.a", "b"], ["module.a", "b"]),
        (["a.module.w"], ["a.module.w"]),
        (["_orig_mod.module.a", "module._orig_mod._orig_mod.b"], ["a", "b"]),
        (["a._fsdp_wrapped_module._checkpoint_wrapped_module.w", "not_orig_mod.w"], ["a.w", "not_orig_mod.w"]),
    ],
)
def test_wrapper_segments(stored, expected):
    source = dict.fromkeys(stored, ONE)
    assert fx.open_checkpoint(source).original_names == dict(zip(expected, stored, strict=True))
    assert names(source, raw=True) == stored


def test_select_and_strip_prefix():
    source = dict.fromkeys(["module.encoder.a", "module.encoder.net.b", "module.encoder_ema.a"], ONE)
    for prefix in ("encoder", "encoder.", "module.encoder"):
        assert names(source, select=prefix) == ["a", "net.b"]
        assert names(source, strip_prefix=prefix) == ["a", "net.b", "encoder_ema.a"]
    assert names(source, select="encoder", strip_prefix="net") == ["a", "b"]
    assert names(source, strip_prefix="absent") == names(source, strip_prefix="module.") == names(source)
    with pytest.raises(fx.CheckpointError, match="encoder, encoder_ema"):
        fx.open_checkpoint(source, select="enc")


@pytest.mark.parametrize(
    ("source", "options"),
    [
        ({"a.w": ONE, "a": {"w": ONE}}, {"raw": True}),
        ({1: ONE, "1": ONE}, {}),
        ({"w": ONE, "_orig_mod.w": ONE}, {}),
        ({"w": ONE, "net.w": ONE}, {"strip_prefix": "net"}),
    ],
)
def test_names_that_collide_are_an_error(source, options):
    with pytest.raises(fx.CheckpointError, match="collide"):
        fx.open_checkpoint(source, **options)


def test_a_bare_tensor_and_a_list(write):
    path = write(saved(torch.ones(1)))
    assert names(path) == names(path, raw=True) == ["tensor"]
    assert names(write(saved([torch.ones(1), 5, {"a": torch.ones(1)}]))) == ["0", "2.a"]


def test_ties_are_renamed_like_tensors(tmp_path):
    inner = nn.ModuleDict({"wte": nn.Embedding(3, 3), "lm_head": nn.Linear(3, 3, bias=False)})
    inner.lm_head.weight = inner.wte.weight
    model = nn.DataParallel(nn.ModuleDict({"text": inner}))
    safetensors.torch.save_model(model, tmp_path / "a", {"author": "nobody"})
    with fx.open_checkpoint(tmp_path / "a") as checkpoint:
        assert list(checkpoint) == ["text.lm_head.weight"]
        assert checkpoint.ties == {"text.wte.weight": "text.lm_head.weight"}
        assert checkpoint.metadata["author"] == checkpoint.extras["author"] == "nobody"
        assert fx.open_checkpoint(checkpoint, select="text").ties == {"wte.weight": "lm_head.weight"}
        assert fx.open_checkpoint(checkpoint, select="text.lm_head").ties == {}
        assert_same(fx.read_state_dict(checkpoint, select="text.wte"), inner.wte.state_dict())


def test_an_open_checkpoint_is_a_source_and_stays_open(write):
    path = write(saved({"model": {"module.a.b.w": torch.ones(1)}, "ema": {"v": torch.ones(1)}}))
    with fx.open_checkpoint(path, select="a") as outer:
        with fx.open_checkpoint(outer, select="b") as inner:
            assert inner.original_names == {"w": "module.a.b.w"}
        assert names(outer, key="ema") == ["v"]
        assert outer["b.w"][0] == 1
    with pytest.raises(fx.CheckpointError, match="closed"):
        np.asarray(inner["w"])


@pytest.mark.parametrize("option", [{"key": 5}, {"select": ["a"]}, {"strip_prefix": ("a", "b")}])
def test_a_reading_option_that_is_not_text_is_named(option):
    with pytest.raises(TypeError, match=f"{next(iter(option))}= is one dotted name"):
        fx.open_checkpoint({}, **option)


@pytest.mark.parametrize(
    "key", ["state_dict", "model", "module", "model_state_dict", "model_state", "net", "network", "params", "weights"]
)
def test_each_usual_key_is_unwrapped(key):
    assert names({key: {"w": ONE}, "epoch": 1}) == ["w"]


@pytest.mark.parametrize("segment", ["_fpw_module", "_forward_module"])
def test_the_segments_of_older_wrappers_are_dropped(segment):
    assert names({f"{segment}.a.{segment}.w": ONE}) == ["a.w"]


def test_only_a_prefix_that_ends_in_a_letter_or_digit_is_a_whole_segment():
    source = dict.fromkeys(["net_a", "net.b", "network.c"], ONE)
    assert names(source, strip_prefix="net") == ["net_a", "b", "network.c"]
    assert names(source, strip_prefix="net_") == ["a", "net.b", "network.c"]
