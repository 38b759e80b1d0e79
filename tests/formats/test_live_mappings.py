import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import fluximport as fx
from tests.formats.builders import assert_same, quietly


def test_live_torch_tensors():
    base, waves = torch.randn(4, 6), torch.randn(3, dtype=torch.complex64)
    state = {
        "parameter": torch.nn.Parameter(base),
        "bf16": base.bfloat16().T[1::2],
        "fp8": base.to(torch.float8_e4m3fn)[:, 1],
        "bf16_scalar": torch.tensor(2.5).bfloat16(),
        "broadcast": base[0].expand(3, 6),
        "conj": waves.conj(),
        "neg": waves.conj().imag,
        "bool": base > 0,
        "empty": base[:0].bfloat16(),
    }
    with quietly():
        packed = {"sparse": base.to_sparse(), "quantized": torch.quantize_per_tensor(base, 0.1, 0, torch.qint8)}
        expected = state | {"sparse": base, "quantized": packed["quantized"].dequantize()}
        assert_same(fx.read_state_dict(state | packed), expected)


def test_cpu_tensors_are_not_copied_until_read_and_stay_tied():
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2)).bfloat16()
    model[1].weight = model[0].weight
    checkpoint = fx.open_checkpoint(model.state_dict())
    assert checkpoint["0.weight"].identity == checkpoint["1.weight"].identity
    assert checkpoint["0.bias"].identity != checkpoint["1.bias"].identity
    before = np.asarray(checkpoint["0.weight"])
    model[0].weight.data.fill_(7)
    assert (np.asarray(checkpoint["0.weight"]) == 7).all()
    assert not (before == 7).any()


def test_nested_numpy_and_jax_arrays():
    shared = jnp.arange(3, dtype=jnp.bfloat16)
    source = {"a": [shared, shared], "b": np.arange(4)[::-2], "c": np.float32(2), "name": "x", "n": 1}
    checkpoint = fx.open_checkpoint(source)
    found = {name: np.asarray(tensor).tolist() for name, tensor in checkpoint.items()}
    assert found == {"a.0": [0, 1, 2], "a.1": [0, 1, 2], "b": [3, 1], "c": 2}
    assert checkpoint["a.0"].identity == checkpoint["a.1"].identity
    assert checkpoint.extras == {"name": "x", "n": 1}


@pytest.mark.parametrize(
    "value", [torch.empty(2, device="meta"), torch.nn.UninitializedParameter(), jax.ShapeDtypeStruct((2,), "f4")]
)
def test_a_live_tensor_without_values_is_refused_by_name(value):
    with pytest.raises(fx.CheckpointError, match=r"cannot read a\.w"):
        fx.read_state_dict({"a": {"w": value}})


def test_what_is_no_source():
    with pytest.raises(fx.CheckpointError, match=r"Pass its state_dict\(\)"):
        fx.open_checkpoint(torch.nn.Linear(1, 1))
    cycle = {}
    cycle["a"] = cycle
    with pytest.raises(fx.CheckpointError, match="nested too deeply"):
        fx.open_checkpoint(cycle)


def test_tied_meta_tensors_are_one_tensor():
    model = torch.nn.Sequential(*(torch.nn.Linear(2, 2, bias=False, device="meta") for _ in range(3)))
    model[2].weight = model[0].weight
    first, second, third = fx.open_checkpoint(model.state_dict()).values()
    assert first is third
    assert first.identity != second.identity


class _OnAccelerator(torch.Tensor):
    """Stands in for a tensor on a GPU: it must be copied to the host before NumPy can see it."""

    device = property(lambda self: torch.device("cuda", 0))

    def cpu(self):
        return self.as_subclass(torch.Tensor).clone()

    def numpy(self):
        raise TypeError("copy the tensor to the host first")


@pytest.fixture(
    params=[
        "stand-in",
        pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")),
    ]
)
def to_accelerator(request):
    return torch.Tensor.cuda if request.param == "cuda" else lambda tensor: tensor.as_subclass(_OnAccelerator)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float8_e4m3fn, torch.int8, torch.bool])
def test_views_on_an_accelerator_keep_their_values_and_ties(to_accelerator, dtype):
    def views(base, other):
        return {
            "base": base.detach(),
            "tied": base.detach(),
            "equal_but_not_tied": other,
            "top": base[:3],
            "bottom": base[3:],
            "transposed": base.T,
            "columns": base[1:, 1::2],
            "broadcast": base[2].expand(3, 6),
            "scalar": base[4, 1],
            "empty": base[:0],
        }

    base = torch.arange(36).reshape(6, 6).remainder(11).to(dtype)
    state = views(to_accelerator(base), to_accelerator(base.clone()))
    assert_same(fx.read_state_dict(state), views(base, base))
    checkpoint = fx.open_checkpoint(state)
    assert checkpoint["base"].identity == checkpoint["tied"].identity
    assert len({tensor.identity for tensor in checkpoint.values()}) == len(state) - 1


@pytest.mark.parametrize("is_transposed", [False, True])
def test_an_export_updates_a_tied_head_of_a_template_on_an_accelerator(to_accelerator, is_transposed, tmp_path):
    table = to_accelerator(torch.randn(6, 4))
    template = {"embed.weight": table.detach(), "head.weight": table.T if is_transposed else table.detach()}
    trained = np.arange(24, dtype=np.float32).reshape(6, 4)
    rules = [fx.embedding("embed"), fx.skip("head")]
    fx.export_torch_ckpt({"embed": {"embedding": trained}}, tmp_path / "out.pt", rules, template=template)
    written = torch.load(tmp_path / "out.pt")
    np.testing.assert_array_equal(written["embed.weight"], trained)
    np.testing.assert_array_equal(written["head.weight"], trained.T if is_transposed else trained)
