"""`save_params` and `load_params`, in both formats."""

import json
import resource
import signal

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
import safetensors
import safetensors.numpy
from flax import nnx
from flax.core import FrozenDict
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import fluximport as fx
from fluximport.saving.orbax_folder import OrbaxFolder
from fluximport.targets import arrays
from tests.support import assert_same_trees, normal


@pytest.fixture(params=["params.safetensors", "orbax"])
def path(request, tmp_path):
    return tmp_path / "new" / request.param


def awkward_tree():
    return {
        "blocks": {0: {"w": jnp.asarray(normal(2, 3), jnp.bfloat16)}, 10: {"w": normal(3, 2).T}},
        "names": {"7": jnp.int8(3), "a/b": jnp.array([True, False])},
        "frozen": FrozenDict({"w": jnp.ones(2)}),
        "sequences": [jnp.arange(3), (jnp.float16(1), None, {})],
        "wide": np.array([2**40]),
        "step": 12,
    }


class Model(nnx.Module):
    def __init__(self, classes=2, seed=0):
        rngs = nnx.Rngs(seed)
        self.layers = nnx.List([nnx.Linear(4, 4, rngs=rngs), nnx.BatchNorm(4, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)])
        self.head = nnx.Linear(4, classes, rngs=rngs)

    def __call__(self, x):
        return self.head(nnx.Sequential(*self.layers)(x))


def test_a_tree_comes_back_with_its_structure_and_dtypes(path):
    fx.save_params(awkward_tree(), path)
    result = fx.load_params(path)
    assert_same_trees(result, awkward_tree())
    assert type(result["step"]) is int


def test_an_nnx_module_comes_back_with_its_statistics_and_random_state(path):
    model = Model(seed=3)
    model(normal(5, 4))
    fx.save_params(model, path)
    assert jax.random.key_data(fx.load_params(path)["layers"][2]["rngs"]["key"]).shape == (2,)
    np.testing.assert_array_equal(fx.load_params(path, like=Model)(normal(5, 4)), model(normal(5, 4)))


def test_an_equinox_module_gets_its_numbers_from_the_file_and_its_functions_from_like(path):
    class Counted(eqx.Module):
        weight: jax.Array
        step: int
        activation: object

    fx.save_params(Counted(jnp.ones(2), 12, jnp.tanh), path)
    loaded = fx.load_params(path, like=Counted(jnp.zeros(2), 0, jnp.tanh))
    assert (loaded.weight.tolist(), loaded.step, type(loaded.step), loaded.activation) == ([1, 1], 12, int, jnp.tanh)


def test_an_optax_state_comes_back_through_like(path):
    like = optax.adamw(1e-3).init({"w": jnp.ones(3)})
    fx.save_params(state := jax.tree.map(lambda leaf: leaf + 2, like), path)
    assert_same_trees(fx.load_params(path, like=like), state)


def test_like_checks_shapes_and_can_update_just_the_shared_names(path):
    fx.save_params({"a": normal(2), "b": normal(3)}, path)
    like = {"a": jnp.zeros(2), "c": jnp.ones(4)}
    with pytest.raises(fx.RuleError, match=r"(?s)a is \[2\] in the file and \[5\].*- b.*- c"):
        fx.load_params(path, like=like | {"a": jnp.zeros(5)})
    assert_same_trees(fx.load_params(path, like=like, unused="ignore", missing="keep"), like | {"a": normal(2)})


def test_sharded_arrays_are_saved_and_loaded_under_another_sharding(path):
    mesh = Mesh(np.array(jax.devices()).reshape(2, 4), ("x", "y"))
    fx.save_params({"w": jax.device_put(normal(8, 8), NamedSharding(mesh, P("y", "x")))}, path)
    for dtype in (np.float32, np.float16):
        w = fx.load_params(path, sharding=NamedSharding(mesh, P(None, "y")), dtype=dtype)["w"]
        assert w.sharding.spec == P(None, "y")
        np.testing.assert_array_equal(np.asarray(w), normal(8, 8).astype(dtype), strict=True)


def test_a_cast_on_loading_is_checked(path):
    fx.save_params({"w": jnp.array([1e6])}, path)
    with pytest.raises(fx.RuleError, match="overflows"):
        fx.load_params(path, dtype="float16")


def test_a_plan_saves_what_it_would_load(path):
    weights = {"head.weight": normal(2, 4), "head.bias": normal(2)}
    plan = fx.plan_import(weights, like=Model, missing="keep", dtype=jnp.bfloat16)
    plan.save(path)
    loaded = fx.load_params(path, like=plan.load())
    assert_same_trees(nnx.state(loaded, nnx.Param), nnx.state(plan.load(), nnx.Param))


def test_a_function_runs_once_for_all_the_slabs_of_a_save(path, monkeypatch):
    def doubled(values):
        calls.append(values.any())
        return 2 * values

    calls = []
    monkeypatch.setattr("fluximport.formats.tensor_bytes._SLAB_BYTES", 16)
    rules = [fx.param("w", [fx.apply(doubled), fx.transpose(1, 0)])]
    fx.plan_import({"w": normal(8, 4)}, rules).save(path)
    assert sum(calls) == 1
    np.testing.assert_array_equal(fx.load_params(path)["params"]["w"], 2 * normal(8, 4).T)


def test_a_stack_that_is_cut_by_columns_leaves_its_devices_a_layer_at_a_time(accelerator, monkeypatch):
    def counting(array, region):
        fetched.append((part := fetch_region(array, region)).nbytes)
        return part

    fetched, fetch_region = [], arrays.fetch_region
    monkeypatch.setattr(arrays, "fetch_region", counting)
    stack = arrays.as_lazy(
        jax.device_put(normal(6, 2, 8), NamedSharding(jax.make_mesh((8,), ("x",)), P(None, None, "x")))
    )
    np.testing.assert_array_equal(stack[3], normal(6, 2, 8)[3])
    assert sum(fetched) == normal(2, 8).nbytes


def test_the_plain_libraries_read_what_we_write_and_we_read_theirs(tmp_path):
    tree = {"fc": {"kernel": normal(2, 3).T}, "list": [normal(2)]}
    fx.save_params(tree, tmp_path / "a.safetensors")
    assert_same_trees(
        safetensors.numpy.load_file(tmp_path / "a.safetensors"), {"fc/kernel": normal(2, 3).T, "list/0": normal(2)}
    )
    fx.save_params(tree, tmp_path / "ours")
    with ocp.StandardCheckpointer() as checkpointer:
        assert_same_trees(checkpointer.restore(tmp_path / "ours"), tree)
        assert_same_trees(checkpointer.restore(tmp_path / "ours", jax.device_put(tree)), tree)
        checkpointer.save(tmp_path / "theirs", jax.device_put(tree))
    assert_same_trees(fx.load_params(tmp_path / "theirs"), tree)
    safetensors.numpy.save_file({"fc/bias": normal(2)}, tmp_path / "b.safetensors")
    assert_same_trees(fx.load_params(tmp_path / "b.safetensors"), {"fc": {"bias": normal(2)}})


@pytest.mark.parametrize(
    ("name", "metadata", "cause"),
    [
        ("w", {"format": "fluximport-params", "format_version": "2"}, "Upgrade fluximport"),
        ("w", {"format": "fluximport-params", "format_version": "1", "structure": "{"}, "damaged"),
        ("w", {"format": "fluximport-params", "format_version": "1", "structure": json.dumps({"dict": []})}, "differ"),
        ("fc.weight", None, "import_torch_ckpt"),
    ],
)
def test_a_file_that_is_not_our_parameters_is_refused(tmp_path, name, metadata, cause):
    safetensors.numpy.save_file({name: normal(2)}, tmp_path / "p.safetensors", metadata)
    with pytest.raises(fx.CheckpointError, match=cause):
        fx.load_params(tmp_path / "p.safetensors")


def test_a_file_that_is_no_checkpoint_is_refused_with_the_cause(write):
    with pytest.raises(fx.CheckpointError, match="an HTML page"):
        fx.load_params(write(b"<html>"))


def test_a_folder_of_other_files_is_never_replaced(tmp_path):
    (tmp_path / "notes.txt").write_text("keep me")
    with pytest.raises(fx.CheckpointError, match="other files"):
        fx.save_params({"w": normal(2)}, tmp_path)
    assert (tmp_path / "notes.txt").read_text() == "keep me"


def test_a_failed_save_leaves_the_old_one_whole(path):
    def interrupt(values):
        if values.any():
            raise KeyboardInterrupt
        return values

    fx.save_params({"w": normal(2)}, path)
    with pytest.raises(KeyboardInterrupt):
        fx.plan_import({"a": normal(2), "w": normal(2)}, [fx.param("a"), fx.param("w", [fx.apply(interrupt)])]).save(
            path
        )
    limit, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (4 << 20, limit[1]))
    try:
        with pytest.raises(fx.CheckpointError, match="cannot write"):
            fx.save_params({"w": normal(2048, 1024)}, path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limit)
        signal.signal(signal.SIGXFSZ, handler)
    assert list(path.parent.iterdir()) == [path]
    assert_same_trees(fx.load_params(path), {"w": normal(2)})
    fx.save_params({"v": normal(3)}, path)
    assert_same_trees(fx.load_params(path), {"v": normal(3)})


@pytest.mark.parametrize("spec", [P(), P("x"), P("y", "x")])
def test_accelerators_save_and_load_under_a_set_mesh(path, accelerator, spec):
    mesh = jax.make_mesh((2, 4), ("x", "y"))
    tree = {"w": normal(16, 8), "scalar": np.float32(2)}
    with jax.set_mesh(mesh):
        fx.save_params(jax.device_put(tree, {"w": spec, "scalar": P()}), path)
        assert accelerator or path.name == "orbax"
        shardings = {"w": NamedSharding(mesh, spec), "scalar": NamedSharding(mesh, P())}
        for sharding in (None, shardings):
            loaded = fx.load_params(path, sharding=sharding, dtype="float16")
            assert_same_trees(loaded, jax.tree.map(np.float16, tree))
    assert accelerator


def test_accelerators_export_and_cast_fresh_leaves_under_a_set_mesh(tmp_path, accelerator):
    weights = {"fc.weight": normal(8, 16)}
    with jax.set_mesh(jax.make_mesh((8,), ("x",))):
        like = jax.device_put({"fc": {"kernel": normal(16, 8)}, "head": {"kernel": normal(8, 2)}}, P("x"))
        params = fx.import_torch_ckpt(weights, [fx.fresh("head"), fx.linear("fc")], like=like, dtype="float16")
        template = {"fc.weight": np.zeros((8, 16), np.float16), "head.weight": np.zeros((2, 8), np.float16)}
        fx.export_torch_ckpt(params, tmp_path / "m.safetensors", [fx.linear("*")], template=template)
    expected = {"fc.weight": np.float16(normal(8, 16)), "head.weight": np.float16(normal(8, 2).T)}
    assert_same_trees(safetensors.numpy.load_file(tmp_path / "m.safetensors"), expected)
    assert accelerator


def test_an_orbax_folder_comes_to_the_host_a_batch_at_a_time(tmp_path, monkeypatch):
    def counting(self, wanted):
        restored = restore(self, wanted)
        sizes.append(sum(array.nbytes for array in restored.values()))
        return restored

    sizes, restore, tree = [], OrbaxFolder.restore, {f"w{n}": normal(64, seed=n) for n in range(5)}
    fx.save_params(tree, tmp_path / "p")
    monkeypatch.setattr(OrbaxFolder, "restore", counting)
    monkeypatch.setattr("fluximport.loading.saved_params._BATCH_BYTES", 512)
    assert_same_trees(fx.load_params(tmp_path / "p"), tree)
    assert sizes == [512, 512, 256]


def test_a_step_of_a_checkpoint_manager_loads(tmp_path):
    tree = jax.device_put({"fc": {"kernel": normal(2, 3)}})
    state, notes = ocp.args.StandardSave(tree), ocp.args.JsonSave({"a": 1})
    runs = {
        "plain": state,
        "noted": ocp.args.Composite(state=state, notes=notes),
        "two": ocp.args.Composite(params=state, ema=state),
        "none": ocp.args.Composite(notes=notes),
    }
    for name, items in runs.items():
        with ocp.CheckpointManager(tmp_path / name) as manager:
            manager.save(7, args=items)
    for step in ("plain/7", "noted/7", "two/7/ema"):
        assert_same_trees(fx.load_params(tmp_path / step), tree)
    for folder, cause in {"two/7": "ema, params.*two/7/ema", "plain": "plain/7", "none/7": "no tree"}.items():
        with pytest.raises(fx.CheckpointError, match=cause):
            fx.load_params(tmp_path / folder)


def test_leniency_does_not_excuse_loading_nothing(tmp_path):
    fx.save_params({"params": {"w": np.ones(2, np.float32)}}, tmp_path / "p.safetensors")
    with pytest.raises(fx.RuleError, match=r"none of its paths is in the model"):
        fx.load_params(tmp_path / "p.safetensors", like={"w": np.zeros(2)}, unused="ignore", missing="keep")


@pytest.mark.parametrize(
    ("name", "other", "array"),
    [("p.safetensors", "orbax", np.complex128([1j])), ("orbax", "p.safetensors", np.ones((0, 2), np.float32))],
)
def test_what_one_format_cannot_hold_is_refused_and_fits_the_other(tmp_path, name, other, array):
    with pytest.raises(fx.CheckpointError, match="cannot hold"):
        fx.save_params({"w": array}, tmp_path / name)
    assert not list(tmp_path.iterdir())
    fx.save_params({"w": array}, tmp_path / other)
    assert_same_trees(fx.load_params(tmp_path / other), {"w": array})


def test_without_like_keys_and_scalars_come_back_and_other_containers_are_dicts(path):
    key, state = jax.random.key(3, impl="rbg"), optax.scale_by_adam().init({"w": jnp.ones(2)})
    fx.save_params({"key": key, "rate": 0.1, "on": True, "state": state, "box": nnx.Param(jnp.ones(2))}, path)
    loaded = fx.load_params(path)
    assert loaded["key"] == key
    assert repr([loaded["rate"], loaded["on"]]) == "[0.1, True]"
    assert_same_trees([loaded["state"], loaded["box"]], [state._asdict(), jnp.ones(2)])


def test_arrays_that_span_devices_come_to_the_host_a_batch_at_a_time(tmp_path, monkeypatch):
    from orbax.checkpoint._src.serialization import replica_slices

    def counting(arrays, *arguments, **options):
        counts.append(len(arrays))
        return transfer(arrays, *arguments, **options)

    counts, transfer = [], replica_slices.transfer_arrays_to_host
    monkeypatch.setattr(replica_slices, "transfer_arrays_to_host", counting)
    monkeypatch.setattr("fluximport.saving.orbax_folder._HOST_GIGABYTES", 600e-9)
    tree = {f"w{n}": normal(64, seed=n) for n in range(6)}
    fx.save_params(jax.device_put(tree, NamedSharding(jax.make_mesh((8,), ("x",)), P("x"))), tmp_path / "p")
    assert (max(counts), sum(counts)) == (2, 6)
    assert_same_trees(fx.load_params(tmp_path / "p"), tree)
