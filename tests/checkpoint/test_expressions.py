"""A regular expression in a config cannot hang a read."""

import pytest

import fluximport as fx
from fluximport.checkpoint import expressions
from tests.checkpoint.packed_samples import LORA, QUANTIZED, assert_close, copied, edit_json, expected

ENDLESS = [r"(.|.|.|.)*\1\d\d\d", r"(((x{999}){999}){999})"]


@pytest.fixture(autouse=True)
def _short_limit(monkeypatch):
    monkeypatch.setattr(expressions, "_MATCH_SECONDS", 0.2)


@pytest.mark.parametrize("expression", ENDLESS)
@pytest.mark.parametrize("key", ["rank_pattern", "alpha_pattern"])
def test_in_an_adapter(key, expression, tmp_path):
    folder = copied(LORA / "plain", tmp_path)
    # The groups that PEFT puts around a key come first.
    edit_json(folder / "adapter_config.json", **{key: {expression.replace(r"\1", r"\3"): 4}})
    with pytest.raises(fx.CheckpointError, match=f"{key} holds.*more simply"):
        fx.open_checkpoint(folder / "base", adapter=folder)


@pytest.mark.parametrize("expression", ENDLESS)
@pytest.mark.parametrize(("section", "key"), [("", "ignore"), ("config_groups.group_0", "targets")])
def test_in_a_quantization_config(section, key, expression, tmp_path):
    folder = copied(QUANTIZED / "ct_int4", tmp_path)
    edit_json(folder / "config.json", f"quantization_config.{section}", **{key: [f"re:{expression}"]})
    with pytest.raises(fx.CheckpointError, match=f"{key} holds.*more simply"):
        fx.open_checkpoint(folder, dequantize=True)


def test_many_expressions_share_one_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(expressions, "_TOTAL_SECONDS", 0.01)
    folder = copied(LORA / "plain", tmp_path)
    edit_json(folder / "adapter_config.json", alpha_pattern={f"other{n}": 1 for n in range(20_000)})
    with pytest.raises(fx.CheckpointError, match="together take too long"):
        fx.open_checkpoint(folder / "base", adapter=folder)


def test_an_ordinary_expression_with_a_look_ahead_and_a_count(tmp_path):
    folder = copied(QUANTIZED / "ct_int4", tmp_path)
    edit_json(folder / "config.json", "quantization_config.config_groups.group_0", targets=[r"re:(?!x).*\d{1,2}\."])
    assert_close(fx.read_state_dict(folder, dequantize="float32"), expected(folder))
