"""Lazy views against NumPy doing the same thing eagerly."""

import math

import ml_dtypes
import numpy as np
import pytest

from fluximport import RuleError
from fluximport.tensors import Storage, Strided, concatenate, from_array, stack


class CountingStorage(Storage):
    def __init__(self, data, *, gap_bytes=4096, block_bytes=1 << 20):
        self.name, self.data, self.size = "test", data, len(data)
        self.gap_bytes, self.block_bytes = gap_bytes, block_bytes
        self.requests = []

    def read_into(self, offset, buffers):
        self.requests.append(sum(buffer.nbytes for buffer in buffers))
        for buffer in buffers:
            assert 0 <= offset <= offset + buffer.nbytes <= self.size
            buffer[:] = self.data[offset : offset + buffer.nbytes]
            offset += buffer.nbytes


def stored(array, **tuning):
    return Strided.row_major(CountingStorage(array.tobytes(), **tuning), 0, array.shape, array.dtype)


def random_shape(rng, size):
    shape = []
    while size > 1 and len(shape) < 3:
        shape.append(int(rng.choice([d for d in range(1, size + 1) if size % d == 0])))
        size //= shape[-1]
    return (*shape, size)


def fresh(rng, shape, dtype):
    array = rng.integers(-100, 100, shape).astype(dtype)
    if rng.random() < 0.2:
        return from_array(np.asfortranarray(array[::-1])[::-1]), array
    return stored(array, gap_bytes=int(rng.choice([1, 16, 4096])), block_bytes=int(rng.choice([8, 200]))), array


def random_operation(rng, tensor, array):
    axis = int(rng.integers(array.ndim))
    match rng.integers(7):
        case 0:
            axes = rng.permutation(array.ndim).tolist()
            return tensor.transpose(axes), array.transpose(axes)
        case 1:
            start, stop = sorted(rng.choice(array.shape[axis] + 1, 2, replace=False).tolist())
            indices = range(start, stop)[:: int(rng.choice([1, 1, -1, 2, -3]))]
            return tensor.narrow(axis, indices), array.take(indices, axis)
        case 2 | 3:
            shape = random_shape(rng, array.size)
            return tensor.reshape(shape), array.reshape(shape)
        case 5:
            indices = rng.integers(array.shape[axis], size=rng.integers(1, 13))
            return tensor.take(axis, indices), array.take(indices, axis)
        case 4:
            shape = (*array.shape[:axis], int(rng.integers(1, 5)), *array.shape[axis + 1 :])
            other, values = fresh(rng, shape, array.dtype)
            return concatenate([other, tensor], axis), np.concatenate([values, array], axis)
    other, values = fresh(rng, array.shape, array.dtype)
    return stack([tensor, other], axis), np.stack([array, values], axis)


@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16, np.int8, np.complex128])
def test_random_chains_of_views_equal_numpy(dtype):
    rng = np.random.default_rng(0)
    for _ in range(120):
        tensor, array = fresh(rng, random_shape(rng, int(rng.choice([12, 48, 72, 240]))), dtype)
        for _ in range(rng.integers(1, 8)):
            tensor, array = random_operation(rng, tensor, array)
        assert tensor.shape == array.shape
        assert np.asarray(tensor).tobytes() == array.tobytes()
        assert b"".join(slab.read().tobytes() for slab in tensor.slabs(100)) == array.tobytes()
        np.testing.assert_array_equal(tensor.read(np.complex128), array.astype(np.complex128))


@pytest.mark.parametrize("shape", [(1500, 1024), (300, 70, 3, 3), (3, 600_000), (600_000, 3)])
@pytest.mark.parametrize("source", [np.float32, ml_dtypes.bfloat16])
@pytest.mark.parametrize("target", [np.float32, ml_dtypes.bfloat16])
def test_large_transposes_and_casts_equal_numpy(shape, source, target):
    array = np.random.default_rng(0).standard_normal(shape, np.float32).astype(source)
    result = stored(array).transpose(range(len(shape))[::-1]).read(target)
    assert result.tobytes() == array.T.astype(target).tobytes()


@pytest.mark.parametrize(
    "index",
    [
        1,
        -1,
        (0, 1, 2),
        np.s_[::-1, 1],
        np.s_[..., 1:3],
        np.s_[None, 1, ..., None],
        np.s_[2:1],
        [1, 0],
        (),
        True,
    ],
)
def test_indexing_equals_numpy(index):
    array = np.arange(24.0).reshape(2, 3, 4)
    np.testing.assert_array_equal(stored(array)[index], array[index], strict=True)


@pytest.mark.parametrize("strides", [(0, 0), (0, 4), (4, 0), (4, 4), (4, 12), (12, 4)])
def test_a_view_whose_elements_overlap_reads_only_its_span(strides):
    data = np.arange(1 + sum(strides) // 2, dtype=np.int32)
    tensor = Strided(CountingStorage(data.tobytes()), 0, (3, 3), strides, np.int32)
    array = np.lib.stride_tricks.as_strided(data, (3, 3), strides)
    np.testing.assert_array_equal(tensor, array)
    np.testing.assert_array_equal(tensor[:, 2], array[:, 2])


def test_an_index_out_of_bounds_is_refused():
    with pytest.raises(IndexError):
        stored(np.zeros(3))[3]


def test_a_slice_of_a_rearranged_tensor_reads_only_its_own_bytes():
    array = np.arange(64 * 6 * 2048, dtype=np.float32).reshape(64, 6, 2048)
    tensor = stored(array)
    part = tensor.transpose([2, 1, 0]).reshape((6 * 2048, 64)).narrow(1, range(16, 32))
    np.testing.assert_array_equal(part, array.T.reshape(-1, 64)[:, 16:32])
    assert sum(tensor.storage.requests) == array.nbytes // 4


@pytest.mark.parametrize(("columns", "requests", "share"), [(2048, 8, 0.5), (512, 1, 15 / 16)])
def test_runs_merge_when_their_gap_is_under_a_page(columns, requests, share):
    tensor = stored(np.zeros((8, columns), np.float32))
    tensor[:, : columns // 2]
    assert len(tensor.storage.requests) == requests
    assert sum(tensor.storage.requests) == share * tensor.nbytes


@pytest.mark.parametrize(
    ("value", "source", "target"),
    [
        (70000, np.float32, np.float16),
        (-70000, ml_dtypes.bfloat16, np.float16),
        (3.4e38, np.float32, ml_dtypes.bfloat16),
        (1e300, np.float64, np.float32),
        (500, np.float32, ml_dtypes.float8_e4m3fn),
        (math.inf, np.float32, ml_dtypes.float8_e4m3fn),
        (7, np.float32, ml_dtypes.float4_e2m1fn),
        (math.nan, np.float32, ml_dtypes.float4_e2m1fn),
        (-1, np.float32, ml_dtypes.float8_e8m0fnu),
        (0, np.float32, ml_dtypes.float8_e8m0fnu),
        (2.0**31, np.float32, np.int32),
        (1j, np.complex64, np.float32),
        (2**31, np.int64, np.int32),
        (-1, np.int32, np.uint32),
        (1e300j, np.complex128, np.complex64),
    ],
)
def test_a_cast_that_overflows_is_an_error(value, source, target):
    tensor = stored(np.array([[4, 1], [value, 2]], source)).astype(target, "layer/kernel")
    for view in (tensor, tensor.transpose([1, 0])):
        with pytest.raises(RuleError, match=r"layer/kernel.*overflows"):
            view.read()


def test_values_that_were_not_finite_pass_through_a_cast():
    array = np.array([np.inf, -np.inf, np.nan, 65519], np.float32)
    np.testing.assert_array_equal(stored(array).read(np.float16), [np.inf, -np.inf, np.nan, 65504])
