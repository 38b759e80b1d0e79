"""Computed tensors against NumPy doing the same thing eagerly."""

import threading
import weakref

import ml_dtypes
import numpy as np
import pytest

from fluximport import RuleError
from fluximport.tensors import Copier, computed, concatenate, constant, elementwise, reading_cost, regionwise, stack
from tests.tensors.test_views import fresh, random_operation, random_shape, stored


def test_views_of_a_regionwise_tensor_equal_numpy_and_round_once():
    rng = np.random.default_rng(0)
    for _ in range(100):
        source, array = fresh(rng, random_shape(rng, int(rng.choice([12, 72, 240]))), np.float32)
        grain = rng.integers(1, 4, array.ndim).tolist()
        added = rng.random(array.shape, np.float32)

        def add(region, values, added=added, grain=grain):
            for part, step, size in zip(region, grain, added.shape, strict=True):
                assert part.start % step == 0 and (part.stop % step == 0 or part.stop == size)
            return values + added[region]

        tensor = regionwise(
            add, [source], array.shape, np.float16, needs=lambda region: [region], grain=grain, held=np.float32
        )
        array = array + added
        for _ in range(rng.integers(1, 6)):
            tensor, array = random_operation(rng, tensor, array)
            if rng.random() < 0.2:
                other, values = fresh(rng, array.shape, np.float32)
                inputs = [tensor.astype(np.float32), other]
                tensor, array = elementwise(np.subtract, inputs, np.float16, held=np.float32), array - values
        assert tensor.read(np.float32).tobytes() == array.tobytes()
        slabs = tensor.astype(np.float16).slabs(100)
        assert b"".join(slab.read().tobytes() for slab in slabs) == array.astype(np.float16).tobytes()


def test_tiles_run_on_the_copy_threads_and_a_shard_reads_only_its_own_bytes():
    array = np.random.default_rng(0).random((2048, 1024), np.float32)
    source, calls = stored(array), []

    def double(values):
        calls.append((threading.current_thread(), values.nbytes))
        return 2 * values

    shard = elementwise(double, [source.transpose([1, 0])], np.float32).narrow(1, range(512, 1536))
    read, held = reading_cost([shard])
    np.testing.assert_array_equal(shard, 2 * array.T[:, 512:1536])
    assert read == sum(source.storage.requests) == array.nbytes // 2
    assert all(thread is not threading.current_thread() and size <= 1 << 20 for thread, size in calls)
    assert held > 0


def test_a_slice_across_merged_axes_computes_little_more_than_itself():
    source = stored(np.arange(4 * 64 * 8, dtype=np.float32).reshape(4, 64, 8), gap_bytes=1, block_bytes=512)
    part = elementwise(np.negative, [source], np.float32).reshape((256, 8)).narrow(0, range(53, 139))
    np.testing.assert_array_equal(part.read().ravel(), -np.arange(53 * 8, 139 * 8))
    assert sum(source.storage.requests) == part.nbytes


def test_a_whole_result_is_computed_once_and_dropped_after_its_last_user():
    array, results = np.arange(4096.0).reshape(64, 64), []

    def function(values):
        result = values + 1
        results.append(weakref.ref(result))
        return result

    whole = computed(function, [stored(array)], array.shape, array.dtype)
    left = whole.narrow(1, range(32)).transpose([1, 0])
    right = elementwise(np.negative, [whole.narrow(1, range(32, 64))], array.dtype)
    again = computed(np.sqrt, [whole], array.shape, array.dtype)
    expected = [(array + 1)[:, :32].T, -(array + 1)[:, 32:], np.sqrt(array + 1)]
    with Copier([left, right, again]) as copier:
        for tensor, values in zip([left, right, again], expected, strict=True):
            np.testing.assert_array_equal(np.concatenate(list(copier.slabs(tensor, 2048))), values)
        assert [result() for result in results] == [None]
    assert reading_cost([left, again]) == (array.nbytes, 3 * array.nbytes)


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("is_transposed", [False, True])
@pytest.mark.parametrize("gap_bytes", [4096, 256 << 10])
def test_a_permutation_reads_each_byte_once_in_few_requests(axis, is_transposed, gap_bytes):
    rng = np.random.default_rng(0)
    array, order = rng.random((1200, 1200), np.float32), rng.permutation(1200)
    source = stored(array, gap_bytes=gap_bytes)
    tensor, array = (source.transpose([1, 0]), array.T) if is_transposed else (source, array)
    np.testing.assert_array_equal(tensor.take(axis, order), array.take(order, axis))
    assert sum(source.storage.requests) == array.nbytes
    assert len(source.storage.requests) < 20


def test_a_few_rows_of_a_large_table_are_read_alone():
    source = stored(np.zeros((4096, 256), np.float32))
    source.take(0, np.array([4000, 3, 70])).read()
    assert sum(source.storage.requests) == 3 * 1024


def test_layers_taken_from_a_stack_stay_views():
    layers = [stored(np.full((4, 4), float(i))) for i in range(40)]
    taken = stack(layers, 0).take(0, np.arange(39, 0, -2))
    assert taken.read()[:, 0, 0].tolist() == list(range(39, 0, -2))
    assert reading_cost([taken]) == (taken.nbytes, 0)


def test_a_second_cast_starts_from_the_rounded_values():
    array = np.random.default_rng(0).random((8, 8), np.float32)
    result = stored(array).astype(ml_dtypes.bfloat16).read(np.float32)
    np.testing.assert_array_equal(result, array.astype(ml_dtypes.bfloat16).astype(np.float32))


def test_computed_values_and_constants_pass_the_range_check():
    ones = stored(np.ones(2, np.float16))
    padded = concatenate([ones, constant(-1e9, (1,), ones.dtype)], 0)
    for tensor in (
        padded,
        constant(-1, (1,), np.dtype(np.uint64)),
        constant(0.5, (1,), np.dtype(np.int32)),
        computed(lambda: np.array([300.0]), [], (1,), np.int8),
        elementwise(lambda values: values.astype(np.float32) * 1e9, [ones], np.float16),
        elementwise(lambda values: values * 3e38 * 2, [ones.astype(np.float32)], np.float32),
    ):
        with pytest.raises(RuleError, match="overflows"):
            tensor.read()
    np.testing.assert_array_equal(padded.read(np.float32), [1, 1, -1e9])


@pytest.mark.parametrize("dtype", [np.bool_, np.int8, np.complex64, ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn])
def test_a_constant_of_any_dtype(dtype):
    np.testing.assert_array_equal(constant(1, (2, 3), np.dtype(dtype)).read(), np.ones((2, 3), dtype), strict=True)
