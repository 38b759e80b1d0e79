"""The rules as a JAX function, in both directions."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from flax import nnx
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from torch import nn

import fluximport as fx
from fluximport.tensors.array_reader import ArrayReader, from_foreign_array
from tests.exporting.tiny_models import RULES, like, moved
from tests.layer_cases import CASES, PAIRS
from tests.rule_chains import random_case
from tests.support import assert_same_trees, normal, randomized


def shapes_of(weights):
    return {name: jax.ShapeDtypeStruct(array.shape, array.dtype) for name, array in weights.items()}


def jitted_export(params, rules, template, **options):
    return jax.jit(lambda params: fx.export_state_dict(params, rules, template=template, **options))(params)


def jitted_import(state, rules, **options):
    return jax.jit(lambda state: fx.import_torch_ckpt(state, rules, **options))(state)


def test_any_view_reads_as_numpy_shows_it():
    rng = np.random.default_rng(0)
    for _ in range(500):
        expected = rng.standard_normal(rng.integers(1, 7, 3))
        tensor = from_foreign_array(expected, is_traced=False)
        for _ in range(4):
            axis = int(rng.integers(expected.ndim))
            size = expected.shape[axis]
            match rng.integers(4):
                case 0:
                    order = rng.permutation(expected.ndim).tolist()
                    expected, tensor = expected.transpose(order), tensor.transpose(order)
                case 1:
                    kept = range(size)[int(rng.integers(size)) :: int(rng.choice([1, 2, -1]))]
                    expected, tensor = expected.take(kept, axis), tensor.narrow(axis, kept)
                case 2:
                    expected = expected.reshape(size, -1)
                    tensor = tensor.reshape(expected.shape)
                case 3:
                    kept = rng.integers(size, size=3)
                    expected, tensor = expected.take(kept, axis), tensor.take(axis, kept)
        np.testing.assert_array_equal(ArrayReader(np).read(tensor), expected, strict=True)


@pytest.mark.slow
def test_random_rules_run_under_jit_both_ways(monkeypatch):
    # The random rules apply this function, which must then take a traced array.
    monkeypatch.setattr(np, "negative", lambda array: -array)
    rng = np.random.default_rng(0)
    for _ in range(15):
        weights, rules, _ = random_case(rng, lossless=True)
        params = jitted_import(weights, rules)
        assert_same_trees(params, fx.import_torch_ckpt(weights, rules))
        assert_same_trees(jitted_export(params, rules, shapes_of(weights)), weights)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Explicitly requested dtype")
@pytest.mark.parametrize(("name", "api"), PAIRS)
def test_every_layer_gives_what_a_file_would_hold_or_names_its_step(tmp_path, name, api):
    case = CASES[name]
    weights = {name: tensor.numpy() for name, tensor in case.torch_model().state_dict().items()}
    like = case.flax_model(api)[0]
    params = fx.import_torch_ckpt(weights, case.always, like=like)
    options = {"template": weights, "like": like if api == "linen" else None}
    fx.export_torch_ckpt(params, tmp_path / "m.pt", case.always, **options)
    written = fx.read_state_dict(tmp_path / "m.pt")
    for export in (fx.export_state_dict, jitted_export):
        try:
            state = export(params, case.always, **options)
        except fx.RuleError as error:
            assert export is jitted_export
            assert any(step in str(error) for step in ("weight_norm", "zeros")), error
            continue
        assert all(name.endswith("num_batches_tracked") for name in written.keys() - state.keys())
        for name, array in state.items():
            np.testing.assert_allclose(array, written[name], rtol=1e-6, atol=1e-6)


def test_the_result_has_what_the_parameters_supply_in_the_templates_dtypes():
    table = normal(3, 2).astype(jnp.bfloat16)
    template = {"wte": table, "head": table, "part": np.float32([1, 2, 3]), "ids": np.arange(2)}
    rules = [fx.skip("head"), fx.skip("ids"), fx.param("wte"), fx.param("part", [fx.take([2, 0])])]
    params = {"wte": jnp.ones((3, 2)), "part": jnp.array([30.0, 10])}
    ones = np.ones((3, 2), jnp.bfloat16)
    assert_same_trees(
        jitted_export(params, rules, template), {"wte": ones, "head": ones, "part": np.float32([10, 2, 30])}
    )
    state = fx.export_state_dict(params, rules, template=template, dtype="float32")
    params["wte"].delete()
    assert list(state) == ["wte", "head", "part"]
    np.testing.assert_array_equal(state["head"], np.float32(ones), strict=True)
    with pytest.raises(fx.CheckpointError, match="only a part of part"):
        jitted_export(params | {"wte": jnp.ones((3, 2))}, rules, shapes_of(template))


def test_a_trace_holds_no_value_of_the_template_and_no_callback():
    template = {"qk": normal(16, 4), "norm": normal(64)}
    rules = [fx.split("qk", ["q", "k"], groups=4), fx.param("norm", [fx.offset(1), fx.scale(2)]), fx.param("*")]
    params = fx.import_torch_ckpt(template, rules)
    traced = jax.make_jaxpr(lambda params: fx.export_state_dict(params, rules, template=template))(params)
    assert not any(np.issubdtype(constant.dtype, np.floating) for constant in traced.consts)
    assert "callback" not in str(traced)
    for name, array in jitted_export(params, rules, template).items():
        np.testing.assert_allclose(array, template[name], atol=1e-6)


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("spec", [P("a"), P(None, "a", "b"), P("b", None, "a")])
def test_a_sharded_stack_goes_there_and_back_on_its_devices(axis_type, spec):
    weights = {f"l.{i}.qk.weight": normal(16, 8, seed=i) for i in range(4)}
    rules = [fx.split("l.{i}.qk", ["l.{i}.q", "l.{i}.k"], groups=2), fx.linear("l.*.*"), fx.stack("l.{i}", "l")]
    mesh = jax.make_mesh((4, 2), ("a", "b"), axis_types=(axis_type,) * 2)
    params = fx.import_torch_ckpt(weights, rules, sharding=(sharding := NamedSharding(mesh, spec)))
    with jax.set_mesh(mesh), jax.transfer_guard_device_to_host("disallow"):
        state = jitted_export(params, rules, shapes_of(weights))
        back = jitted_import(state, rules, sharding=sharding)
    assert_same_trees(state, weights)
    assert_same_trees(back, params)
    assert_same_trees(jitted_export(params, rules, weights), weights)
    assert_same_trees(fx.export_state_dict(params, rules, template=weights), weights)
    assert all(leaf.sharding.is_equivalent_to(sharding, 3) for leaf in jax.tree.leaves(back))


def test_a_module_goes_there_and_back(published, ported):
    trained = moved(ported, 0.1)
    state = jitted_export(trained, RULES, published, dtype="float32")
    assert_same_trees(nnx.state(jitted_import(state, RULES, like=like)), nnx.state(trained))


def test_lora_factors_are_merged():
    layer = nnx.LoRALinear(3, 2, lora_rank=2, b_initializer=nnx.initializers.normal(1), rngs=nnx.Rngs(0))
    reference = nn.ModuleDict({"fc": nn.Linear(3, 2)})
    state = jitted_export(nnx.Dict(fc=layer), [], reference.state_dict())
    reference.load_state_dict({name: torch.tensor(np.array(array)) for name, array in state.items()})
    np.testing.assert_allclose(reference.fc(torch.tensor(normal(4, 3))).detach(), layer(normal(4, 3)), atol=1e-5)


def test_gradients_through_an_import_are_pytorchs():
    def loss(state):
        layer = fx.import_torch_ckpt(state, [fx.linear("")])["params"]
        return jnp.tanh(normal(4, 3) @ layer["kernel"] + layer["bias"]).sum()

    reference = randomized(nn.Linear(3, 2))
    reference(torch.tensor(normal(4, 3))).tanh().sum().backward()
    gradients = jax.grad(loss)({name: tensor.numpy() for name, tensor in reference.state_dict().items()})
    for name, parameter in reference.named_parameters():
        np.testing.assert_allclose(gradients[name], parameter.grad, atol=1e-5)


def test_a_function_in_jax_numpy_is_traced_and_one_in_numpy_is_named():
    state = {"w": normal(3)}
    rules = [fx.param("w", [fx.apply(jnp.exp, jnp.log)])]
    np.testing.assert_allclose(jitted_export(jitted_import(state, rules), rules, state)["w"], state["w"], atol=1e-6)
    rules = [fx.param("w", [fx.apply(np.exp, np.log)])]
    for run in (lambda: jitted_import(state, rules), lambda: jitted_export(state, rules, state)):
        with pytest.raises(fx.RuleError, match=r"w cannot be traced.*apply\(exp\)"):
            run()
    np.testing.assert_array_equal(fx.export_state_dict({"w": jnp.ones(3)}, rules, template=state)["w"], np.zeros(3))


def test_loading_real_weights_under_jit_says_to_load_them_outside(tmp_path):
    state, rules = {"fc.weight": normal(2, 3)}, [fx.linear("fc")]
    torch.save({"fc.weight": torch.tensor(state["fc.weight"])}, tmp_path / "model.pt")
    fx.save_params(fx.import_torch_ckpt(state, rules), tmp_path / "params.safetensors")
    for load in (
        lambda: fx.import_torch_ckpt(state, rules),
        lambda: fx.import_torch_ckpt(tmp_path / "model.pt", rules),
        lambda: fx.load_params(tmp_path / "params.safetensors"),
    ):
        with pytest.raises(fx.FluxImportError, match=r"cannot run inside jax\.jit.*Load the weights outside"):
            jax.jit(load)()


def test_tied_leaves_that_drifted_apart_never_give_a_plausible_weight():
    template, rules = {"wte.weight": normal(3, 2)}, [fx.tie("head", "wte"), fx.embedding("wte"), fx.linear("head")]
    params = fx.import_torch_ckpt(template, rules)
    assert_same_trees(jitted_export(params, rules, template), template)
    params["params"]["head"]["kernel"] += 1
    with pytest.raises(fx.RuleError, match="one tied tensor"):
        fx.export_state_dict(params, rules, template=template)
    assert np.isnan(jitted_export(params, rules, template)["wte.weight"]).all()


def test_two_tensors_for_one_shared_parameter_must_agree():
    def shared():
        layer = nnx.Linear(2, 2, use_bias=False, rngs=nnx.Rngs(0))
        return nnx.Dict(a=layer, b=layer)

    state = {"a.weight": normal(2, 2), "b.weight": normal(2, 2)}
    np.testing.assert_array_equal(jitted_import(state, [], like=shared).b.kernel[...], normal(2, 2).T)
    assert np.isnan(jitted_import(state | {"b.weight": normal(2, 2) + 1}, [], like=shared).a.kernel[...]).all()


def test_padding_is_added_and_dropped_under_jit():
    state, rules = {"w": normal(3, 2)}, [fx.param("w", [fx.pad(4), fx.transpose()])]
    params = jitted_import(state, rules)
    assert_same_trees(params, fx.import_torch_ckpt(state, rules))
    assert_same_trees(jitted_export(params, rules, state), state)


def test_trained_padding_is_not_dropped_under_jit():
    state, rules = {"w": normal(3, 2)}, [fx.param("w", [fx.pad(4), fx.transpose()])]
    trained = jax.tree.map(lambda leaf: leaf + 1, fx.import_torch_ckpt(state, rules))
    with pytest.raises(fx.RuleError, match="has changed"):
        fx.export_state_dict(trained, rules, template=state)
    assert np.isnan(jitted_export(trained, rules, state)["w"]).all()


def test_a_cast_that_overflows_never_gives_a_plausible_weight():
    template, rules = {"w": np.zeros(3, np.float16)}, [fx.param("w")]
    fitting, large = ({"w": jnp.array([1, -np.inf, last])} for last in (6e4, 7e4))
    np.testing.assert_array_equal(jitted_export(fitting, rules, template)["w"], np.float16([1, -np.inf, 6e4]))
    with pytest.raises(fx.RuleError, match=r"w overflows in a cast from float32 to float16"):
        fx.export_state_dict(large, rules, template=template)
    assert np.isnan(jitted_export(large, rules, template)["w"]).all()
    assert np.isnan(jitted_import(large, rules, dtype="float16")["params"]["w"]).all()


def test_a_plain_call_does_not_round_the_training_away():
    template, rules = {"fc.weight": np.ones((4, 3), jnp.bfloat16)}, [fx.linear("fc")]
    params = fx.import_torch_ckpt(template, rules, dtype="float32")
    assert_same_trees(fx.export_state_dict(params, rules, template=template), template)
    trained = jax.tree.map(lambda leaf: leaf + 1e-3, params)
    with pytest.raises(fx.RuleError, match="dtype='float32' to keep the training"):
        fx.export_state_dict(trained, rules, template=template)
    assert_same_trees(fx.export_state_dict(trained, rules, template=template, dtype="bfloat16"), template)
