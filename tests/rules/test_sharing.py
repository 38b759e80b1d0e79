"""Weights that a model reaches by more than one way, on the way in and on the way back."""

import numpy as np
import pytest
from flax import nnx

import fluximport as fx
from tests.support import normal

TABLE, OTHER = normal(4, 4), normal(4, 4, seed=1)


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def embed():
    return nnx.Embed(4, 4, rngs=nnx.Rngs(0))


def linear(outputs=4):
    return nnx.Linear(4, outputs, use_bias=False, rngs=nnx.Rngs(0))


@pytest.mark.parametrize("head", [lambda m: m.table.attend, lambda m: lambda x: m.table.attend(x)])
def test_a_bound_method_or_a_closure_uses_the_imported_weights(head):
    class Model(nnx.Module):
        def __init__(self):
            self.table = embed()
            self.head = head(self)

    plan = fx.plan_import({"table.weight": TABLE}, like=Model)
    first, second = plan.load(), plan.load()
    np.testing.assert_allclose(first.head(OTHER), OTHER @ TABLE.T, atol=1e-6)
    assert first.table is not second.table
    with pytest.raises(fx.RuleError, match="Pass a function that builds"):
        fx.plan_import({"table.weight": TABLE}, like=Model())
    fx.export_torch_ckpt(first, "back.pt", template={"table.weight": OTHER})
    np.testing.assert_array_equal(fx.read_state_dict("back.pt")["table.weight"], TABLE)


def test_a_fresh_head_does_not_quietly_reset_the_table_that_it_shares():
    def like():
        return nnx.Dict(table=(table := embed()), head=nnx.Dict(table=table, fc=linear()))

    source = {"table.weight": TABLE, "head.fc.weight": OTHER}
    with pytest.raises(fx.RuleError, match=r"table\.weight would be dropped"):
        fx.plan_import(source, [fx.fresh("head")], like=like)
    model = fx.import_torch_ckpt(source, [fx.fresh("head.fc")], like=like)
    np.testing.assert_array_equal(model.head.table.embedding[...], TABLE)
    assert fx.plan_import(source, [fx.fresh("head"), fx.fresh("table")], like=like).rows == []


@pytest.mark.parametrize("name", ["shared", "encoder", "decoder"])
def test_any_one_name_of_a_chain_of_ties_will_do(name):
    source = {f"{each}.weight": TABLE for each in ("shared", "encoder", "decoder")}
    rules = [fx.tie("encoder", "shared"), fx.tie("decoder", "shared")]
    model = fx.import_torch_ckpt(source, rules, like=nnx.Dict({name: embed()}))
    np.testing.assert_array_equal(model[name].embedding[...], TABLE)


FUSED = np.concatenate([TABLE, OTHER])
SPLIT_AND_TIED = [fx.split("fused", ["a", "b"]), fx.tie("c", "a")]


@pytest.mark.parametrize(
    ("template", "rules", "outputs"),
    [
        ({"q.weight": TABLE, "k.weight": TABLE}, [fx.concat(["q", "k"], "a")], {"a": 8}),
        ({"fused.weight": FUSED}, SPLIT_AND_TIED, {"a": 4, "b": 4, "c": 4}),
        ({"a.weight_v": TABLE, "a.weight_g": OTHER[:, :1]}, [fx.weight_norm("a"), fx.tie("c", "a")], {"a": 4, "c": 4}),
    ],
)
def test_an_export_refuses_a_tie_that_training_broke(template, rules, outputs):
    model = fx.import_torch_ckpt(template, rules, like=nnx.Dict({name: linear(n) for name, n in outputs.items()}))
    fx.export_torch_ckpt(model, "back.pt", rules, template=template)
    model.a.kernel[0, 0] += 1
    with pytest.raises(fx.RuleError, match="one tied tensor"):
        fx.export_torch_ckpt(model, "back.pt", rules, template=template)


def test_an_export_updates_the_side_of_a_tie_that_the_model_lacks():
    template = {"fused.weight": FUSED, "c.weight": TABLE}
    model = fx.import_torch_ckpt(template, SPLIT_AND_TIED, like=nnx.Dict(a=linear(), b=linear()))
    model.a.kernel[...] += 1
    fx.export_torch_ckpt(model, "back.pt", SPLIT_AND_TIED, template=template)
    np.testing.assert_array_equal(fx.read_state_dict("back.pt")["c.weight"], TABLE + 1)
