"""Importing onto a mesh of 8 CPU devices."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
from flax import linen, nnx
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import fluximport as fx
from fluximport.loading import blocks, placement
from fluximport.storage import local
from tests.rule_chains import random_case
from tests.storage.server import serving
from tests.support import assert_same_trees, by_path, counting_reads, normal

WEIGHTS = {"fc.weight": normal(8, 8), "fc.bias": normal(8)}
RULES = [fx.linear("fc")]


@pytest.fixture
def mesh():
    return Mesh(np.array(jax.devices()).reshape(2, 4), ("x", "y"))


@pytest.fixture
def bytes_read():
    with counting_reads() as counts:
        yield counts


@pytest.mark.parametrize(("is_remote", "count"), [(False, 150), (True, 12)])
def test_random_rules_and_shardings_equal_the_unsharded_result(tmp_path, monkeypatch, is_remote, count):
    if is_remote:
        monkeypatch.setattr(local.LocalFile, "gap_bytes", 1 << 20)
        monkeypatch.setattr(blocks, "_SMALLEST_BLOCK", 64)
    rng = np.random.default_rng(0)

    def sharding(path, leaf):
        mesh = Mesh(rng.permutation(jax.devices()).reshape(2, 2, 2), ("a", "b", "c"))
        spec = [[] for _ in leaf.shape]
        for name in rng.permutation(mesh.axis_names).tolist():
            axis = rng.integers(leaf.ndim)
            if leaf.shape[axis] % (2 << len(spec[axis])) == 0 and rng.random() < 0.8:
                spec[axis].append(name)
        return NamedSharding(mesh, P(*(tuple(names) or None for names in spec)))

    for _ in range(count):
        weights, rules, expected = random_case(rng, lossless=False)
        safetensors.numpy.save_file(weights, path := tmp_path / "m.safetensors")
        plan = fx.plan_import(path, rules, sharding=sharding, max_host_bytes=int(rng.choice([1, 1 << 20])))
        sharded = plan.load()
        assert [leaf.sharding for leaf in jax.tree.leaves(sharded)] == [
            a.sharding for a in jax.tree.leaves(plan.abstract)
        ]
        assert_same_trees(by_path(sharded), expected)
        assert_same_trees(sharded, fx.import_torch_ckpt(path, rules))


def test_every_form_of_sharding(mesh):
    rows, whole = NamedSharding(mesh, P("y")), NamedSharding(mesh, P())
    forms = [
        (rows, [rows, rows]),
        (mesh, [whole, whole]),
        ({"params": {"fc": {"kernel": rows, "bias": whole}}}, [whole, rows]),
        ({"params": rows}, [rows, rows]),
        (lambda path, leaf: rows if (path, leaf.ndim) == ("params/fc/kernel", 2) else whole, [whole, rows]),
    ]
    for sharding, expected in forms:
        result = fx.import_torch_ckpt(WEIGHTS, RULES, sharding=sharding)
        assert [leaf.sharding for leaf in jax.tree.leaves(result)] == expected
        assert_same_trees(result, fx.import_torch_ckpt(WEIGHTS, RULES))
    like = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=rows), result)
    assert {leaf.sharding for leaf in jax.tree.leaves(fx.import_torch_ckpt(WEIGHTS, RULES, like=like))} == {rows}


def test_a_memory_kind_is_honoured(mesh):
    sharding = NamedSharding(mesh, P("y"), memory_kind="pinned_host")
    kernel = fx.import_torch_ckpt(WEIGHTS, RULES, sharding=sharding)["params"]["fc"]["kernel"]
    assert {shard.data.sharding.memory_kind for shard in kernel.addressable_shards} == {"pinned_host"}
    np.testing.assert_array_equal(kernel, WEIGHTS["fc.weight"].T)


def annotated(names=(None, "y")):
    init = nnx.with_partitioning(nnx.initializers.normal(), names)
    layers = {name: nnx.Linear(8, 8, kernel_init=init, rngs=nnx.Rngs(0)) for name in ("fc", "head")}
    return nnx.Dict(layers, dropout=nnx.Dropout(0.1, rngs=nnx.Rngs(1)))


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("is_current", [False, True])
def test_nnx_annotations_are_resolved_for_imported_and_fresh_leaves(axis_type, is_current):
    mesh = jax.make_mesh((2, 4), ("x", "y"), (axis_type,) * 2)
    with jax.set_mesh(mesh) if is_current else contextlib.nullcontext():
        model = fx.import_torch_ckpt(WEIGHTS, [fx.fresh("head")], like=annotated, sharding=None if is_current else mesh)
    for layer in (model.fc, model.head):
        assert layer.kernel[...].sharding.is_equivalent_to(NamedSharding(mesh, P(None, "y")), 2)
        assert layer.bias[...].sharding.is_fully_replicated
    with jax.set_mesh(mesh):
        assert jax.tree.structure(nnx.state(model)) == jax.tree.structure(nnx.state(annotated()))
        output = nnx.jit(lambda model, x: model.fc(x))(model, normal(2, 8))
    np.testing.assert_allclose(output, normal(2, 8) @ WEIGHTS["fc.weight"].T + WEIGHTS["fc.bias"], atol=1e-5)


def test_an_abstract_nnx_module_is_resolved_on_the_mesh(mesh):
    with jax.set_mesh(mesh):
        like = nnx.eval_shape(lambda: annotated().fc)
    layer = fx.import_torch_ckpt(WEIGHTS, like=like, select="fc", sharding=mesh)
    assert layer.kernel[...].sharding == NamedSharding(mesh, P(None, "y"))


def test_an_annotated_model_also_imports_without_a_mesh():
    model = fx.import_torch_ckpt(WEIGHTS, [fx.fresh("head")], like=annotated)
    assert not model.fc.kernel[...].committed


def test_linen_annotations_are_resolved_by_name_and_by_logical_rules(mesh):
    def kernel_spec(wrap, names):
        like = fx.blueprint(linen.Dense(8, kernel_init=wrap(linen.initializers.normal(), names)), normal(1, 8))
        return fx.import_torch_ckpt(WEIGHTS, like=like, select="fc", sharding=mesh)["params"][
            "kernel"
        ].value.sharding.spec

    assert kernel_spec(linen.with_partitioning, ("x", "y")) == P("x", "y")
    with linen.logical_axis_rules([("embed", None), ("mlp", "x")]):
        assert kernel_spec(linen.with_logical_partitioning, ("embed", "mlp")) == P(None, "x")
    with pytest.raises(fx.RuleError, match="names the axis 'embed'"):
        kernel_spec(linen.with_logical_partitioning, ("embed", "mlp"))


def test_a_stacked_annotation_that_is_one_axis_short_is_refused(mesh):
    def scanned(**options):
        return lambda: nnx.Dict(l=nnx.vmap(lambda _: annotated(("x", None)).fc, **options)(jnp.arange(2)))

    weights = {f"l.{i}.{name[3:]}": value for i in range(2) for name, value in WEIGHTS.items()}
    rules = [fx.stack("l.{i}", "l")]
    with pytest.raises(fx.RuleError, match="transform_metadata"):
        fx.plan_import(weights, rules, like=scanned(), sharding=mesh)
    model = fx.import_torch_ckpt(
        weights, rules, like=scanned(transform_metadata={nnx.PARTITION_NAME: None}), sharding=mesh
    )
    assert model.l.kernel[...].sharding.spec == P(None, "x", None)


@pytest.mark.parametrize(("spec", "cause"), [(P("y"), "6 does not divide by 4"), (P(None, "x"), "more axes")])
def test_a_sharding_that_does_not_fit_fails_the_plan(mesh, spec, cause):
    with pytest.raises(fx.RuleError, match=f"params/a: .*{cause}"):
        fx.plan_import({"a": normal(6)}, [fx.param("a")], sharding=NamedSharding(mesh, spec))


@pytest.mark.parametrize("spec", [P(), P("x"), P(None, "y"), P("y", "x")])
@pytest.mark.parametrize("columns", [64, 8192])
def test_no_byte_is_read_twice(tmp_path, mesh, bytes_read, spec, columns):
    safetensors.numpy.save_file({"weight": (weight := normal(32, columns))}, tmp_path / "m.safetensors")
    plan = fx.plan_import(tmp_path / "m.safetensors", [fx.linear("")], sharding=NamedSharding(mesh, spec))
    bytes_read.clear()
    np.testing.assert_array_equal(plan.load()["params"]["kernel"], weight.T)
    assert sum(bytes_read) == weight.nbytes


def test_host_memory_in_flight_stays_within_the_setting(monkeypatch):
    held, peak = [0], [0]
    allocate, wait = placement.aligned_empty, jax.block_until_ready

    def allocating(shape, dtype):
        held[0] += (buffer := allocate(shape, dtype)).nbytes
        peak[0] = max(peak[0], held[0])
        return buffer

    def waiting(arrays):
        held[0] -= sum(array.nbytes for array in wait(arrays))

    monkeypatch.setattr(placement, "aligned_empty", allocating)
    monkeypatch.setattr(jax, "block_until_ready", waiting)
    fx.import_torch_ckpt({f"w{i}": normal(256, 256) for i in range(40)}, [fx.param("*")], max_host_bytes=1 << 20)
    assert (held[0], peak[0]) == (0, 1 << 20)


def test_replicas_can_be_donated_and_updated(mesh):
    bias = fx.import_torch_ckpt(WEIGHTS, RULES, sharding=mesh)["params"]["fc"]["bias"]
    updated = jax.jit(lambda x: x + 1, donate_argnums=0)(bias)
    for shard in updated.addressable_shards:
        np.testing.assert_array_equal(shard.data, WEIGHTS["fc.bias"] + 1)


@pytest.mark.parametrize("spec", [P(None, "y"), P(None, "y", "x"), P("x", "y"), P(None, None, "y")])
@pytest.mark.parametrize("max_host_bytes", [2 << 20, 512 << 20])
def test_a_stacked_remote_tensor_is_fetched_once_within_the_setting(mesh, spec, max_host_bytes):
    weights = {f"l.{i}.weight": normal(512, 512) + i for i in range(6)}
    rules, sharding = [fx.linear("l.*"), fx.stack("l.{i}", "l")], NamedSharding(mesh, spec)
    with serving() as server, jax.set_mesh(mesh):
        server.files["/m.safetensors"] = safetensors.numpy.save(weights)
        url = f"{server.url}/m.safetensors"
        with fx.plan_import(url, rules, sharding=sharding, max_host_bytes=max_host_bytes) as plan:
            server.sent = 0
            kernel = plan.load()["params"]["l"]["kernel"]
            assert plan.host_cost()[0] == server.sent == kernel.nbytes
            assert plan.host_cost()[1] <= 1.5 * max_host_bytes
    assert kernel.sharding == sharding
    np.testing.assert_array_equal(kernel, np.stack([weight.T for weight in weights.values()]))


def test_a_users_function_runs_once_for_all_shards_and_is_counted(mesh):
    calls = []
    step = fx.apply(lambda values: calls.append(values.any()) or values + 1)
    weight = normal(512, 512)
    plan = fx.plan_import(
        {"w": weight}, [fx.param("w", steps=[step])], sharding=NamedSharding(mesh, P("x", "y")), max_host_bytes=1
    )
    np.testing.assert_array_equal(plan.load()["params"]["w"], weight + 1)
    assert sum(calls) == 1
    assert plan.host_cost()[1] == 2 * weight.nbytes + weight.nbytes // 8
