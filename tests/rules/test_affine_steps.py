"""`scale`, `offset` and `apply`, through imports, exports, saves and optimizer state."""

import jax
import ml_dtypes
import numpy as np
import optax
import pytest
import torch
from safetensors.torch import load_file

import fluximport as fx
from tests.support import normal


def imported(weight, *steps, **options):
    return np.asarray(fx.import_torch_ckpt({"w": weight}, [fx.param("w", steps=steps)], **options)["params"]["w"])


def exported(tmp_path, leaf, template, *steps):
    path = tmp_path / "out.safetensors"
    fx.export_torch_ckpt({"params": {"w": leaf}}, path, [fx.param("w", steps=steps)], template={"w": template})
    return load_file(path)["w"]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_steps_compute_in_float32_and_round_once(dtype):
    weight = torch.randn(300, 200).to(dtype)
    steps = [fx.offset(1), fx.transpose(), fx.scale(0.3), fx.reshape(-1)]
    wanted = ((weight.float() + 1) * 0.3).T.flatten()
    np.testing.assert_array_equal(imported(weight, *steps, dtype="float32"), wanted)
    np.testing.assert_array_equal(imported(weight, *steps).astype(np.float32), wanted.to(dtype).float())


def test_a_factor_may_follow_from_the_shape():
    weight = normal(4, 16)
    np.testing.assert_array_equal(imported(weight, fx.scale(lambda shape: shape[-1] ** -0.5)), weight / 4)


def test_integers_become_floats_and_return_rounded(tmp_path):
    codes = np.array([-128, 3, 96], np.int8)
    leaf = imported(codes, fx.scale(0.01))
    np.testing.assert_array_equal(leaf, codes * np.float32(0.01), strict=True)
    assert exported(tmp_path, leaf + 0.0199, codes, fx.scale(0.01)).tolist() == [-126, 5, 98]


@pytest.mark.parametrize("step", [fx.scale(0.01), fx.apply(lambda w: w * np.float32(0.01), inverse=lambda w: w * 100)])
def test_an_inverse_that_overflows_an_integer_is_an_error(tmp_path, step):
    with pytest.raises(fx.RuleError, match=r"301.*overflows"):
        exported(tmp_path, np.float32([3.007]), np.int8([1]), step)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_an_export_keeps_unchanged_weights_exactly_and_inverts_the_rest(tmp_path, dtype):
    weight, steps = (0.01 * torch.randn(64, 32)).to(dtype), [fx.offset(1), fx.transpose(), fx.scale(0.3)]
    leaf = imported(weight, *steps).copy()
    leaf[0] = 3
    weight_after = weight.clone()
    weight_after[:, 0] = torch.tensor(3.0) / 0.3 - 1
    assert torch.equal(exported(tmp_path, leaf, weight, *steps), weight_after)


def test_a_result_that_overflows_is_an_error():
    with pytest.raises(fx.RuleError, match=r"scale\(1000.0\).*overflows"):
        imported(np.float16([100]), fx.scale(1000))
    assert imported(np.float16([100]), fx.scale(1000), dtype="float32") == 1e5


def test_padding_must_fit_the_dtype_of_the_leaf():
    with pytest.raises(fx.RuleError, match="overflows"):
        imported(np.float16([1]), fx.pad(2, value=-1e9))
    assert imported(np.float16([1]), fx.pad(2, value=-1e9), dtype="float32").tolist() == [1, -1e9]
    assert imported(np.ones(1, ml_dtypes.bfloat16), fx.pad(2, value=-np.inf)).tolist() == [1, -np.inf]


@pytest.mark.parametrize("number", [np.nan, np.inf, "2", [1, 2], None, 1j])
def test_only_a_finite_number_will_do(number):
    for step in (fx.scale, fx.offset):
        with pytest.raises(fx.RuleError, match="finite real number"):
            step(number)


def test_a_scale_of_zero_is_refused():
    with pytest.raises(fx.RuleError, match="erase"):
        fx.scale(0)


def test_moments_pass_an_offset_and_are_refused_for_a_scale():
    weight = torch.nn.Parameter(torch.randn(3))
    adam = torch.optim.Adam([("w", weight)])
    weight.square().sum().backward()
    adam.step()
    source = {"model": {"w": weight.detach()}, "optimizer": adam.state_dict()}

    def state_after(step):
        like = {"params": {"w": jax.numpy.zeros(3)}}
        return fx.import_optimizer_state(source, [fx.param("w", steps=[step])], optimizer=optax.adam(1e-3), params=like)

    np.testing.assert_array_equal(state_after(fx.offset(1))[0].mu["params"]["w"], adam.state[weight]["exp_avg"])
    with pytest.raises(fx.RuleError, match="moments cannot follow scale"):
        state_after(fx.scale(2))


@pytest.mark.parametrize("name", ["params.safetensors", "orbax"])
def test_a_save_runs_a_users_function_once(tmp_path, name):
    calls, weight = [], np.ones((3000, 3000), np.float32)
    steps = [fx.apply(lambda values: calls.append(values[0, 0]) or values), fx.transpose(), fx.scale(2)]
    fx.plan_import({"w": weight}, [fx.param("w", steps=steps)]).save(tmp_path / name)
    assert sum(calls) == 1
    assert (fx.load_params(tmp_path / name)["params"]["w"] == 2).all()


@pytest.mark.parametrize("name", ["out.safetensors", "out.pt"])
def test_an_export_runs_an_inverse_once_for_all_parts(tmp_path, name):
    calls, template = [], {"a.weight": normal(4, 4), "b.weight": normal(4, 4)}
    step = fx.apply(np.negative, inverse=lambda values: calls.append(1) or -values)
    rules = [fx.concat(["a", "b"], "both"), fx.param("both.weight", steps=[step])]
    fx.export_torch_ckpt(fx.import_torch_ckpt(template, rules), tmp_path / name, rules, template=template)
    assert len(calls) == 1
    np.testing.assert_equal(fx.read_state_dict(tmp_path / name), template)


def test_eight_bit_floats_become_float32():
    codes = torch.randn(8).to(torch.float8_e4m3fn)
    np.testing.assert_array_equal(imported(codes, fx.scale(0.3)), (codes.float() * 0.3).numpy(), strict=True)
