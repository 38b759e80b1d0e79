import pickle

import ml_dtypes
import numpy as np
import pytest
import safetensors.torch
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import fluximport as fx
from fluximport.formats import dtypes
from tests.formats.builders import Reduced, assert_same, quietly, safetensors_file, saved

DTYPES = [getattr(torch, name) for name in dtypes.TORCH_NAMES if dtypes.from_torch(name) is not None]
both_containers = pytest.mark.parametrize("legacy", [False, True], ids=["zip", "legacy"])


def random_bits(count, dtype):
    return torch.randint(2 if dtype == torch.bool else 256, (count * dtype.itemsize,)).byte().view(dtype)


class Tagged(torch.Tensor):
    pass


@both_containers
def test_views_of_every_kind(write, legacy):
    base = torch.randn(2, 3, 4, 5)
    noted = torch.randn(2)
    noted.note = "attribute"
    parameter = torch.nn.Parameter(torch.randn(2))
    parameter.note = "attribute"
    waves = torch.randn(2, 3, dtype=torch.complex64)
    with quietly():
        state = {
            "channels_last": base.contiguous(memory_format=torch.channels_last),
            "transposed": base[0, 0].T,
            "gapped": base[:, ::2, 1:, ::3],
            "broadcast": base[1, 1, :, :1].expand(3, 4, 6),
            "overlapping": base.flatten().unfold(0, 7, 2),
            "scalar": base[1, 2, 3, 4],
            "empty": base[:, :0],
            "parameter": parameter,
            "buffer": torch.nn.Buffer(torch.randn(3)),
            "subclass": torch.randn(3).as_subclass(Tagged),
            "noted": noted,
            "conj": waves.conj(),
            "neg": waves.clone().conj().imag,
            "conj_scalar": waves[0, 0].conj(),
            "größe.重み": base,
        }
    assert state["neg"].is_neg()
    assert_same(fx.read_state_dict(write(saved(state, legacy=legacy))), state)


@both_containers
def test_every_dtype(write, legacy):
    with quietly():
        state = {str(dtype): random_bits(12, dtype).reshape(3, 4)[1:].T for dtype in DTYPES}
        assert_same(fx.read_state_dict(write(saved(state, legacy=legacy))), state)


def test_every_safetensors_dtype(write):
    state = {code: random_bits(6, getattr(torch, name)) for code, name in dtypes.SAFETENSORS.items() if code != "F4"}
    found = fx.read_state_dict(write(safetensors.torch.save(state)))
    assert_same(dict(sorted(found.items())), dict(sorted(state.items())))


def test_four_bit_floats_are_unpacked_low_half_first(write):
    state = {"w": torch.tensor([[0x21, 0xF7]], dtype=torch.uint8).view(torch.float4_e2m1fn_x2)}
    for source in (write(saved(state)), write(safetensors.torch.save(state)), state):
        array = fx.read_state_dict(source)["w"]
        assert array.dtype == ml_dtypes.float4_e2m1fn
        assert array.astype(np.float32).tolist() == [[0.5, 1, 6, -6]]


def test_one_storage_under_several_dtypes_and_names(write):
    data = random_bits(16, torch.uint8)
    state = {"a": data, "tied": data[:], "b": data.view(torch.uint16)[1:], "c": data.view(torch.float8_e5m2)}
    with fx.open_checkpoint(write(saved(state))) as checkpoint:
        assert_same(checkpoint, state)
        assert checkpoint["a"].identity == checkpoint["tied"].identity != checkpoint["c"].identity


def test_indexing_reads_part_of_a_tensor(write):
    tensor = torch.randn(6, 5).T
    with fx.open_checkpoint(write(saved(tensor))) as checkpoint:
        np.testing.assert_array_equal(checkpoint["tensor"][1:4, ::-2], tensor.numpy()[1:4, ::-2])


def test_many_keys_and_odd_keys(write):
    state = {f"w{n}": torch.tensor(n) for n in range(2100)}
    assert_same(fx.read_state_dict(write(saved(state))), state)
    one = torch.ones(1)
    odd = {7: one, 1 << 70: one, (1, "a"): one, None: one, torch.float16: one, torch.ones(1): one, Tagged: one}
    names = ["7", str(1 << 70), "(1, 'a')", "None", "torch.float16", "<key 5>", f"{__name__}.Tagged"]
    assert list(fx.read_state_dict(write(saved(odd)))) == names


def test_an_unpadded_safetensors_header(write):
    header = b' {"w":{"dtype":"F32","shape":[2],"data_offsets":[0,8],"extra":1},"__metadata__":null}'
    assert len(header) % 4
    path = write(safetensors_file(header, np.float32([1, 2]).tobytes()))
    assert fx.read_state_dict(path)["w"].tolist() == [1, 2]


@both_containers
def test_sparse_tensors_read_as_dense(write, legacy):
    pattern = torch.rand(4, 6) > 0.6
    matrix, batch = torch.randn(4, 6) * pattern + 0, torch.randn(2, 3, 4, 6) * pattern + 0
    hybrid = torch.randn(4, 6, 2) * pattern[..., None] + 0
    with quietly():
        state = {
            "coo": matrix.to_sparse(),
            "bf16": matrix.bfloat16().to_sparse(),
            "bool": pattern.to_sparse(),
            "repeats": torch.sparse_coo_tensor([[0, 2, 0]], [1.0, 2.0, 4.0], (3,)),
            "scalar": torch.tensor(3.0).to_sparse(),
            "nothing": torch.zeros(2, 2).to_sparse_csr(),
            "hybrid": hybrid.to_sparse(2),
            "hybrid_csc": hybrid.to_sparse_csc(1),
            "hybrid_bsr": hybrid.to_sparse_bsr((2, 3), 1),
        }
        for name, dense in {"matrix": matrix, "batch": batch}.items():
            state |= {f"{name}_csr": dense.to_sparse_csr(), f"{name}_csc": dense.to_sparse_csc()}
            state |= {f"{name}_bsr": dense.to_sparse_bsr((2, 3)), f"{name}_bsc": dense.to_sparse_bsc((2, 3))}
    with fx.open_checkpoint(write(saved(state, legacy=legacy))) as checkpoint:
        assert_same(checkpoint, {name: tensor.to_dense() for name, tensor in state.items()})
        assert checkpoint.note("batch_bsc") == "sparse (BSC), read as dense"


@pytest.mark.parametrize("index", [-1, 3])
def test_a_sparse_index_out_of_range_is_refused(write, index):
    tensor = torch.sparse_coo_tensor([[index]], [1.0], (3,), check_invariants=False)
    with pytest.raises(fx.CheckpointError, match="w: the parts of this sparse tensor"):
        fx.read_state_dict(write(saved({"w": tensor})))


@both_containers
def test_quantized_tensors_read_as_pytorch_dequantizes_them(write, legacy):
    values = torch.randn(37, 37)
    scales = torch.rand(37, dtype=torch.float64) / 10 + 0.01
    with quietly():
        kinds = (torch.qint8, torch.quint8, torch.qint32, torch.quint4x2, torch.quint2x4)
        state = {str(kind): torch.quantize_per_tensor(values, 0.037, 2, kind) for kind in kinds}
        state["view"] = state["torch.qint8"].T[1:]
        for axis in (0, 1):
            state[f"axis{axis}"] = torch.quantize_per_channel(values, scales, torch.arange(37), axis, torch.qint8)
        state["float"] = torch.quantize_per_channel(values, scales.float(), torch.rand(37), 0, torch.quint8)
        expected = {name: tensor.dequantize() for name, tensor in state.items()}
    with fx.open_checkpoint(write(saved(state, legacy=legacy))) as checkpoint:
        assert_same(checkpoint, expected)
        assert "dequantized" in checkpoint.note("view")


def test_tensors_from_devices_without_storages(write):
    values = torch.randn(3).bfloat16()
    state = {
        "a": Reduced(torch._utils._rebuild_device_tensor_from_cpu_tensor, values.float(), values.dtype, "xla", False),
        "b": Reduced(
            torch._utils._rebuild_device_tensor_from_numpy, values.float().numpy(), values.dtype, "xla", False
        ),
    }
    assert_same(fx.read_state_dict(write(saved(state))), {"a": values, "b": values})


class Opaque(torch.Tensor):
    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        raise NotImplementedError


ABSENT = {
    "meta": lambda: torch.empty(2, 3, device="meta"),
    "uninitialized": torch.nn.UninitializedParameter,
    "nested": lambda: torch.nested.nested_tensor([torch.ones(1), torch.ones(2)]),
    "rows differ": lambda: torch.nested.nested_tensor([torch.ones(1), torch.ones(2)], layout=torch.jagged),
    "bits8": lambda: torch.zeros(2, dtype=torch.uint8).view(torch.bits8),
    "Opaque": lambda: torch.Tensor._make_wrapper_subclass(Opaque, (2, 3)),
    "NumPy array of records": lambda: np.zeros(2, "i4,f4"),
}


@pytest.mark.parametrize("cause", ABSENT)
def test_a_tensor_without_values_is_listed_and_refused(write, cause):
    with quietly():
        path = write(saved({"model": {"odd.weight": ABSENT[cause](), "fine": torch.ones(2)}}))
    with fx.open_checkpoint(path) as checkpoint:
        assert list(checkpoint) == ["odd.weight", "fine"]
        assert checkpoint["fine"][:].tolist() == [1, 1]
        with pytest.raises(fx.CheckpointError, match=rf"{path.name}.*odd\.weight.*{cause}"):
            np.asarray(checkpoint["odd.weight"])
    with pytest.raises(fx.CheckpointError, match=cause):
        fx.read_state_dict(path)


def test_skip_data_is_not_read_as_zeros(tmp_path):
    with torch.serialization.skip_data():
        torch.save({"w": torch.ones(2, 3)}, tmp_path / "a.pt")
    with fx.open_checkpoint(tmp_path / "a.pt") as checkpoint:
        assert checkpoint["w"].shape == (2, 3)
        with pytest.raises(fx.CheckpointError, match=r"cannot read w: .*skip_data"):
            checkpoint["w"][0]


def test_six_bit_floats_are_listed_and_refused(write):
    path = write(safetensors_file({"w": {"dtype": "F6_E2M3", "shape": [4], "data_offsets": [0, 3]}}, b"abc"))
    with fx.open_checkpoint(path) as checkpoint:
        assert "cannot read w: its dtype, F6_E2M3" in checkpoint["w"].problem
        assert checkpoint["w"].dtype == ml_dtypes.float6_e2m3fn


@pytest.mark.parametrize("protocol", range(6))
def test_numpy_arrays_in_a_pickle(write, protocol):
    large = np.random.default_rng(0).normal(size=(30, 20, 4))
    arrays = {
        "large": large,
        "fortran": np.asfortranarray(large),
        "permuted": large.transpose(1, 0, 2),
        "gapped": large[::2, 1],
        "big_endian": large[0].astype(">f4"),
        "bfloat16": large[0].astype(ml_dtypes.bfloat16),
        "scalar": np.array(True),
        "empty": np.zeros((0, 2), np.int16),
    }
    plain = {"best": np.float32(0.5), "names": np.array(["cat", "ünï"]), "mixed": np.array([None, 1])}
    with fx.open_checkpoint(write(pickle.dumps(arrays | plain, protocol))) as checkpoint:
        assert list(checkpoint) == list(arrays)
        for name, array in arrays.items():
            np.testing.assert_array_equal(checkpoint[name], array)
            assert checkpoint[name].dtype.name == array.dtype.name
        assert checkpoint.extras == {"best": 0.5, "names": ["cat", "ünï"], "mixed": [None, 1]}


@st.composite
def nests_of_views(draw):
    torch.manual_seed(0)
    bases = [random_bits(800, dtype) for dtype in draw(st.lists(st.sampled_from(DTYPES), min_size=1, max_size=3))]
    axes = st.lists(st.tuples(st.integers(0, 5), st.integers(0, 40)), max_size=4)
    views = st.builds(
        lambda base, axes, offset: base.as_strided([n for n, _ in axes], [s for _, s in axes], offset),
        st.sampled_from(bases),
        axes,
        st.integers(0, 100),
    )
    keys = st.text("abé_", min_size=1, max_size=3) | st.integers(0, 9)
    leaves = views | views | st.integers() | st.none()
    nests = st.recursive(leaves, lambda x: st.lists(x) | st.tuples(x, x) | st.dictionaries(keys, x), max_leaves=12)
    return draw(st.dictionaries(keys, nests, min_size=1, max_size=4))


def flattened(node, prefix=""):
    if isinstance(node, torch.Tensor):
        return {prefix[:-1]: node}
    items = node.items() if isinstance(node, dict) else enumerate(node) if isinstance(node, list | tuple) else ()
    return {name: tensor for key, child in items for name, tensor in flattened(child, f"{prefix}{key}.").items()}


@settings(max_examples=150)
@given(data=st.data(), legacy=st.booleans(), protocol=st.integers(1, 5))
@pytest.mark.slow
def test_random_nests_of_random_views_come_back_bit_for_bit(tmp_path_factory, data, legacy, protocol):
    path = tmp_path_factory.getbasetemp() / "nest.pt"
    with quietly():
        nest = data.draw(nests_of_views())
        path.write_bytes(saved(nest, legacy=legacy, protocol=protocol))
        assert_same(fx.read_state_dict(path, raw=True), flattened(nest))
