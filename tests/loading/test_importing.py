"""`like`, `dtype`, `unused`, `missing` and the plan."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from flax import linen, nnx
from flax.core import FrozenDict
from torch import nn

import fluximport as fx
from fluximport.storage import local
from tests.support import assert_same_trees, by_path, normal, randomized, shapes

WEIGHTS = {"body.weight": normal(3, 3), "body.bias": normal(3), "head.weight": normal(9, 3), "head.bias": normal(9)}


class Linen(linen.Module):
    @linen.compact
    def __call__(self, x, *, double=False):
        body = linen.Dense(
            3, name="body", kernel_init=linen.with_partitioning(linen.initializers.normal(), (None, "x"))
        )
        return linen.Dense(2, name="head")(body(2 * x if double else x))


class Nnx(nnx.Module):
    def __init__(self, rngs):
        self.body, self.head = nnx.Linear(3, 3, rngs=rngs), nnx.Linear(3, 2, rngs=rngs)
        self.dropout = nnx.Dropout(0.5, rngs=rngs)
        self.table = jnp.arange(3.0) / 7

    def __call__(self, x):
        return self.head(self.dropout(self.body(x) + self.table))


def test_a_pytree_keeps_its_structure_and_its_boxes():
    like = FrozenDict(Linen().init(jax.random.key(1), normal(1, 3)))
    result = fx.import_torch_ckpt(WEIGHTS, [fx.linear("*"), fx.fresh("head")], like=like)
    assert jax.tree.structure(result) == jax.tree.structure(like)
    np.testing.assert_array_equal(result["params"]["body"]["kernel"].value, WEIGHTS["body.weight"].T)
    assert_same_trees(result["params"]["head"], like["params"]["head"])


def test_bare_params_and_nnx_state_serve_as_like():
    rules = [fx.linear("body"), fx.skip("head")]
    bare = fx.import_torch_ckpt(WEIGHTS, rules, like=shapes(body__kernel=(3, 3), body__bias=(3,)))
    like = nnx.state(Nnx(nnx.Rngs(0)), nnx.Param)
    state = fx.import_torch_ckpt(WEIGHTS, rules, like=like, missing="keep")
    assert jax.tree.structure(state) == jax.tree.structure(like)
    assert_same_trees(nnx.to_pure_dict(state)["body"], bare["body"])


def test_a_blueprint_initialises_fresh_leaves_as_init_would():
    key = jax.random.key(5)
    like = fx.blueprint(Linen(), jax.ShapeDtypeStruct((1, 3), np.float32), rngs=key, double=True)
    result = fx.import_torch_ckpt(WEIGHTS, [fx.fresh("head")], like=like)
    expected = Linen().init(key, normal(1, 3))
    assert jax.tree.structure(result) == jax.tree.structure(expected)
    np.testing.assert_allclose(result["params"]["head"]["kernel"], expected["params"]["head"]["kernel"], rtol=1e-6)


def test_a_cached_jit_does_not_hide_layers():
    jitted = linen.jit(Linen)()
    jitted.init(jax.random.key(0), normal(1, 3))
    for _ in range(2):
        assert len(fx.plan_import(WEIGHTS, [fx.fresh("head")], like=fx.blueprint(jitted, normal(1, 3))).rows) == 2


def test_a_factory_gives_a_ready_module_and_initialises_nothing_that_is_imported():
    ran = []

    def noisy(key, shape, dtype):
        return jax.pure_callback(lambda: ran.append(1) or np.ones(shape, dtype), jax.ShapeDtypeStruct(shape, dtype))

    def build():
        model = Nnx(nnx.Rngs(0))
        model.body = nnx.Linear(3, 3, kernel_init=noisy, rngs=nnx.Rngs(0))
        return model

    model, expected = fx.import_torch_ckpt(WEIGHTS, [fx.fresh("head")], like=build), Nnx(nnx.Rngs(0))
    assert not ran
    expected.body.kernel[...], expected.body.bias[...] = WEIGHTS["body.weight"].T, WEIGHTS["body.bias"]
    np.testing.assert_allclose(nnx.jit(Nnx.__call__)(model, normal(4, 3)), expected(normal(4, 3)), atol=1e-6)


def needs_values():
    model = Nnx(nnx.Rngs(0))
    model.dropout.rate = float(jnp.linspace(0, 1, 3)[1])
    return model


def hides_an_array():
    model = Nnx(nnx.Rngs(0))
    model.shift = functools.partial(jnp.add, jnp.ones(3) * 2)
    return model


@pytest.mark.parametrize("factory", [functools.partial(Nnx, nnx.Rngs(0)), needs_values, hides_an_array])
def test_a_factory_that_cannot_be_traced_still_works(factory):
    model = fx.import_torch_ckpt(WEIGHTS, [fx.fresh("head")], like=factory)
    x = getattr(model, "shift", jnp.asarray)(normal(1, 3))
    np.testing.assert_allclose(model.body(x), x @ WEIGHTS["body.weight"].T + WEIGHTS["body.bias"], atol=1e-6)


def test_a_module_gives_a_new_one_in_the_same_mode():
    like = Nnx(nnx.Rngs(0))
    like.eval()
    before = np.array(like.body.kernel[...])
    model = fx.import_torch_ckpt(WEIGHTS, [fx.fresh("head")], like=like)
    assert model.dropout.deterministic
    model.head.bias[...] += 1
    np.testing.assert_array_equal(like.body.kernel[...], before)
    assert not like.head.bias[...].any()


def test_a_leaf_is_never_left_abstract():
    like = nnx.eval_shape(
        lambda: nnx.Dict(body=nnx.Linear(3, 3, rngs=nnx.Rngs(0)), head=nnx.Linear(3, 2, rngs=nnx.Rngs(0)))
    )
    with pytest.raises(fx.RuleError, match=r"head/kernel .* left abstract"):
        fx.plan_import(WEIGHTS, [fx.fresh("head")], like=like)


def test_an_unknown_layer_takes_its_own_names_and_a_scale():
    def build():
        return nnx.Dict(a=nnx.Dict(scale=nnx.Param(jnp.ones(3)), weight2=nnx.Param(jnp.ones((3, 3)))))

    model = fx.import_torch_ckpt({"a.weight": normal(3), "a.weight2": normal(3, 3)}, like=build)
    np.testing.assert_array_equal(model.a.scale[...], normal(3))
    np.testing.assert_array_equal(model.a.weight2[...], normal(3, 3))


def test_dtype_then_like_then_the_file_decides():
    source = {"a": torch.randn(4).bfloat16(), "n": torch.arange(3)}

    def dtypes(**options):
        return [leaf.dtype.name for leaf in jax.tree.leaves(fx.import_torch_ckpt(source, [fx.param("*")], **options))]

    like = {"a": jnp.zeros(4), "n": jnp.zeros(3, jnp.int8)}
    assert dtypes() == ["bfloat16", "int32"]
    assert dtypes(like=like) == ["float32", "int8"]
    assert dtypes(like=like, dtype=jnp.float16) == ["float16", "int8"]
    assert dtypes(dtype={"params/a": "float32"}.get) == ["float32", "int32"]


def test_a_cast_rounds_as_pytorch_does():
    weight = torch.randn(300, 200)
    kernel = fx.import_torch_ckpt({"weight": weight}, [fx.linear("")], dtype=jnp.bfloat16)["params"]["kernel"]
    np.testing.assert_array_equal(np.asarray(kernel, np.float32), weight.T.bfloat16().float())


def test_narrowing_is_shown_and_checked():
    plan = fx.plan_import({"n": np.array([2**40])}, [fx.param("n")])
    assert "narrowed from int64" in str(plan)
    with pytest.raises(fx.RuleError, match=r"params/n .* overflows"):
        plan.load()
    with jax.enable_x64():
        assert fx.import_torch_ckpt({"n": np.array([2**40])}, [fx.param("n")])["params"]["n"].item() == 2**40


def test_unused_and_missing_are_listed_when_allowed():
    like = shapes(body__kernel=(3, 3), body__bias=(3,)) | {"gain": np.ones(2, np.float32)}
    with pytest.warns(UserWarning, match=r"head\.weight") as caught:
        plan = fx.plan_import(WEIGHTS, [fx.linear("*"), fx.conv("stem")], like=like, unused="warn", missing="keep")
    assert caught[0].filename == __file__
    assert (plan.unused, plan.missing) == (["head.weight", "head.bias"], ["gain"])
    assert "Matched nothing: conv('stem')" in str(plan)
    assert plan.abstract == jax.eval_shape(plan.load)


def test_a_plan_reads_no_data_and_folds_its_table(tmp_path, monkeypatch):
    torch.save(nn.Sequential(*(nn.Linear(64, 32) for _ in range(12))).state_dict(), tmp_path / "m.pt")
    with fx.open_checkpoint(tmp_path / "m.pt") as checkpoint:
        monkeypatch.setattr(local.LocalFile, "read_into", None)
        table = str(fx.plan_import(checkpoint, [fx.linear("{i}", to="fc.{i}")]))
    assert "{0..11}.weight transpose() params/fc_{0..11}/kernel [64, 32] float32" in " ".join(table.split())
    assert "24 leaves, 24,960 values, 97.5 KiB" in table


@pytest.mark.parametrize("from_file", [False, True])
def test_results_do_not_alias_their_source(tmp_path, from_file):
    model = randomized(nn.Embedding(1024, 64))
    expected = model.weight.detach().clone()
    torch.save(model.state_dict(), path := tmp_path / "m.pt")
    result = fx.import_torch_ckpt(path if from_file else model.state_dict(), [fx.embedding("")])
    model.weight.data.zero_()
    with path.open("r+b") as file:
        file.write(bytes(path.stat().st_size))
    np.testing.assert_array_equal(result["params"]["embedding"], expected)
    assert not any(leaf.committed for leaf in by_path(result).values())


def test_a_source_cut_short_after_planning_is_an_error(tmp_path):
    torch.save({"weight": torch.randn(512, 512)}, path := tmp_path / "m.pt")
    plan = fx.plan_import(path, [fx.linear("")])
    with path.open("r+b") as file:
        file.truncate(300_000)
    with pytest.raises(fx.CheckpointError, match=r"m\.pt"):
        plan.load()


def test_a_tensor_without_values_fails_the_plan_unless_it_is_skipped(tmp_path):
    torch.save({"a": torch.ones(2), "b": torch.ones(2, device="meta")}, tmp_path / "m.pt")
    with pytest.raises(fx.CheckpointError, match="meta"):
        fx.plan_import(tmp_path / "m.pt", [fx.param("*")])
    assert list(fx.import_torch_ckpt(tmp_path / "m.pt", [fx.param("*"), fx.skip("b")])["params"]) == ["a"]


def test_a_plan_mentions_an_averaged_copy():
    assert "model_ema" in str(fx.plan_import({"model": WEIGHTS, "model_ema": WEIGHTS}, [fx.linear("*")]))


def test_a_source_without_weights_is_an_error():
    with pytest.raises(fx.CheckpointError, match="holds no weights"):
        fx.import_torch_ckpt({"epoch": 3})
    with pytest.raises(FileNotFoundError, match="hf://"):
        fx.import_torch_ckpt("some-organisation/some-model")


def test_a_plan_describes_each_leaf():
    (row,) = fx.plan_import({"fc.weight": normal(2, 3)}, [fx.linear("fc")], dtype="float16").rows
    assert (list(row.sources), row.target, row.shape, row.dtype) == (["fc.weight"], "params/fc/kernel", (3, 2), "f2")
    assert (row.nbytes, row.inferred, row.sharding) == (12, False, None)


def test_a_plan_closes_its_file_at_the_end_of_a_with_block(tmp_path):
    torch.save({"w": torch.ones(2)}, tmp_path / "m.pt")
    with fx.plan_import(tmp_path / "m.pt", [fx.param("w")]) as plan:
        assert plan.load()["params"]["w"].tolist() == [1, 1]
    with pytest.raises(fx.CheckpointError, match="closed"):
        plan.load()


@pytest.mark.parametrize(
    ("progress", "is_terminal", "is_large", "is_shown"),
    [
        (None, True, True, True),
        (None, True, False, False),
        (None, False, True, False),
        (False, True, True, False),
        (True, False, False, True),
    ],
)
def test_a_bar_shows_on_request_or_for_a_large_import_on_a_terminal(
    capsys, monkeypatch, progress, is_terminal, is_large, is_shown
):
    monkeypatch.setattr("sys.stderr.isatty", lambda: is_terminal)
    if is_large:
        monkeypatch.setattr("fluximport.progress._WORTH_A_BAR", 1)
    fx.import_torch_ckpt(WEIGHTS, [fx.linear("*")], progress=progress)
    assert bool(capsys.readouterr().err) == is_shown


def test_state_that_is_no_weight_is_imported_by_name_or_else_left_as_it_is():
    def like():
        return nnx.Dict(
            w=nnx.Param(jnp.zeros(2)), named=nnx.Variable(jnp.zeros(2)), other=nnx.Variable(jnp.full(2, 0.1))
        )

    plan = fx.plan_import({"w": normal(2), "named": np.float32([1, 2])}, like=like, dtype=jnp.bfloat16)
    model = plan.load()
    assert (plan.missing, model.w.dtype, model.named[...].tolist()) == ([], jnp.bfloat16, [1, 2])
    np.testing.assert_array_equal(np.asarray(model.other[...]), np.float32([0.1, 0.1]), strict=True)
    with pytest.raises(fx.RuleError, match=r"Unused tensors \(1\)"):
        fx.plan_import({"w": normal(2), "c": normal(2)}, like=nnx.Dict(w=model.w, c=nnx.Cache(jnp.zeros(2))))
