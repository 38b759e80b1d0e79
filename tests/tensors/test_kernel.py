"""The native kernel against NumPy, bit for bit. `scripts/check_kernel` runs these under sanitizers."""

import itertools
import math
import os
import shutil
import zlib
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

from fluximport import CheckpointError, RuleError
from fluximport.formats.streams import Window
from fluximport.storage.local import LocalFile
from fluximport.tensors import Copier, Strided, copier, file_batches, from_array
from fluximport.tensors.native import build, kernel
from fluximport.tensors.tables import look_up
from tests.tensors.test_views import stored

FLOATS = [np.dtype(dtype) for dtype in (np.float32, ml_dtypes.bfloat16, np.float16)]
CASTS = list(itertools.permutations(FLOATS, 2))
PAIRS = [(np.dtype(f"u{size}"),) * 2 for size in (1, 2, 4, 8)] + CASTS


@pytest.fixture(scope="session")
def kernels(tmp_path_factory):
    folder = Path(os.environ.get("KERNEL_FOLDER", build.FOLDER))
    if folder == build.FOLDER and not kernel.usable_kernels(folder):
        if not shutil.which("cc"):
            pytest.skip("there is no C compiler")
        build.build(folder := tmp_path_factory.mktemp("kernel"))
    assert kernel.usable_kernels(folder)
    return {found.name: found for found in kernel.usable_kernels(folder)}


@pytest.fixture(params=list(build.VARIANTS))
def native(request, kernels):
    return kernels.get(request.param) or pytest.skip(f"this processor has no {request.param}")


@pytest.fixture(params=["numpy", "kernel"])
def either_path(request, monkeypatch):
    chosen = request.getfixturevalue("kernels")["baseline"] if request.param == "kernel" else None
    monkeypatch.setattr(kernel, "best_kernel", lambda: chosen)


def scattered(rng, shape, dtype):
    """An array with its axes in any order, gaps, a reversed axis and any alignment, that ends where its memory does."""
    strides, step = [0] * len(shape), dtype.itemsize
    for axis in (order := rng.permutation(len(shape))):
        strides[axis] = step
        step = step * shape[axis] + int(rng.choice([0, 0, 0, 1, 24, 4096]))
    start = int(rng.integers(64))
    memory = np.full(start + dtype.itemsize + np.dot(np.subtract(shape, 1), strides), 0xA5, np.uint8)
    array = np.ndarray(shape, dtype, memory, start, strides)
    return memory, np.flip(array, order[-1]) if len(shape) > 1 and rng.random() < 0.2 else array


def random_values(rng, shape, dtype):
    if dtype.kind == "u":
        return np.frombuffer(rng.bytes(math.prod(shape) * dtype.itemsize), dtype).reshape(shape)
    return (rng.standard_normal(shape) * 10.0 ** rng.integers(-9, 4, shape)).astype(dtype)


@pytest.mark.parametrize(("source", "target"), PAIRS, ids=str)
def test_random_layouts_equal_numpy_and_nothing_else_is_written(native, source, target):
    rng = np.random.default_rng(0)
    for _ in range(40):
        rank = int(rng.integers(1, 5))
        shape = tuple(rng.integers(2, [3000, 600, 40, 12][rank - 1], rank).tolist())
        _, values = scattered(rng, shape, source)
        values[...] = random_values(rng, shape, source)
        memory, out = scattered(rng, shape, target)
        assert native.copy(out, values)
        written = memory.copy()
        memory[...] = 0xA5
        out[...] = values.astype(target)
        assert np.array_equal(written, memory)


@pytest.mark.parametrize(("source", "target"), CASTS, ids=str)
def test_every_rounding_case_equals_numpy(native, source, target):
    bits = np.arange(1 << 16, dtype=f"u{source.itemsize}")
    if source.itemsize == 4:
        # Each of these is at, or next to, a tie for one of the two narrow types.
        lows = [base + near for base in range(0, 1 << 16, 1 << 12) for near in (0, 1, 0xFFF)]
        bits = (bits[:, None] << 16 | np.array(lows, np.uint32)).ravel()
    values = bits.view(source)
    with np.errstate(all="ignore"):
        expected = values.astype(target)
        fits = np.isfinite(expected)
    out = np.empty(fits.sum(), target)
    assert native.copy(out, values[fits])
    assert out.tobytes() == expected[fits].tobytes()
    for position in np.flatnonzero(np.diff(fits)):
        assert not native.copy(out[:2], values[position : position + 2])


def test_rare_layouts_and_casts_are_left_to_numpy(native):
    values = np.ones((4, 6), np.float32)
    assert not native.copy(np.empty((4, 3), np.float32), values[:, ::2])
    assert not native.copy(np.empty((4, 6), np.float32), values.astype(">f4"))
    assert not native.copy(np.empty((4, 6), np.float64), values)
    assert not native.copy(np.empty((6, 4), np.complex128).T, values.astype(np.complex128))


@pytest.mark.parametrize(("source", "target"), [*PAIRS[:5], (np.dtype(np.float64), FLOATS[1])], ids=str)
def test_both_paths_read_the_same_tensor(either_path, source, target):
    array = random_values(np.random.default_rng(0), (700, 90, 3, 3), source)
    for tensor in (stored(array, block_bytes=1 << 16), from_array(array)):
        for axes in ([2, 3, 1, 0], [1, 0, 2, 3]):
            assert tensor.transpose(axes).read(target).tobytes() == array.transpose(axes).astype(target).tobytes()


def test_both_paths_transpose_a_tensor_of_several_tasks(either_path, monkeypatch):
    monkeypatch.setattr(copier, "_TASK_BYTES", 1 << 18)
    array = random_values(np.random.default_rng(0), (1000, 1031), np.dtype("u2"))
    np.testing.assert_array_equal(stored(array).transpose([1, 0]), array.T)


def test_both_paths_keep_infinities_and_refuse_overflow(either_path):
    array = np.ones((300, 300), np.float32)
    array[7, :3] = np.inf, -np.inf, np.nan
    assert stored(array).transpose([1, 0]).read(np.float16).tobytes() == array.T.astype(np.float16).tobytes()
    array[299, 299] = 65520
    with pytest.raises(RuleError, match="65520"):
        stored(array).transpose([1, 0]).read(np.float16)


@pytest.mark.parametrize("dtype", ["u1", "u2", "u4"])
@pytest.mark.parametrize("entries", [16, 256])
def test_look_up(either_path, dtype, entries):
    rng = np.random.default_rng(0)
    codes = random_values(rng, (37, 19), np.dtype("u1")).T
    tables = random_values(rng, (3, 5, entries), np.dtype(dtype))
    rows, columns = rng.integers(3, size=19), rng.integers(5, size=37)
    expected = tables[rows[:, None], columns, codes.astype(int) % entries]
    np.testing.assert_array_equal(look_up(codes, tables, rows, columns), expected, strict=True)
    with pytest.raises(IndexError):
        look_up(codes, tables, rows, columns + 1)


@pytest.mark.parametrize(("source", "target"), PAIRS, ids=str)
def test_the_kernel_reads_random_windows_of_a_file(native, source, target, tmp_path, monkeypatch):
    monkeypatch.setattr(kernel, "best_kernel", lambda: native)
    monkeypatch.setattr(copier, "_TASK_BYTES", 1 << 17)
    declined, run = [], kernel.Batch.run
    monkeypatch.setattr(kernel.Batch, "run", lambda *args: declined.append(run(*args)))
    rng = np.random.default_rng(0)
    for _ in range(12):
        rank = int(rng.integers(2, 5))
        least, most = [(300, 700), (40, 90), (14, 30)][rank - 2]
        array, start = random_values(rng, tuple(rng.integers(least, most, rank)), source), int(rng.integers(64))
        (tmp_path / "file").write_bytes(bytes(start) + array.tobytes())
        file = LocalFile(tmp_path / "file")
        file.block_bytes = int(rng.choice([1 << 10, 1 << 14, 1 << 20]))
        region = [slice(int(rng.integers(3)), size - int(rng.integers(3))) for size in array.shape]
        axes = rng.permutation(rank).tolist()
        tensor = Strided.row_major(file, start, array.shape, source).region(region).transpose(axes)
        assert tensor.read(target).tobytes() == array[tuple(region)].transpose(axes).astype(target).tobytes()
    assert set(declined) == {None}


@pytest.mark.parametrize("threads", [1, 2, 7])
@pytest.mark.parametrize("batch_bytes", [1, 1 << 21, 1 << 30])
def test_each_tensor_of_a_batch_is_whole_once_it_is_awaited(native, threads, batch_bytes, tmp_path, monkeypatch):
    monkeypatch.setattr(kernel, "best_kernel", lambda: native)
    monkeypatch.setattr(file_batches, "_BATCH_BYTES", batch_bytes)
    monkeypatch.setattr(LocalFile, "readers", threads)
    rng, tensors, expected = np.random.default_rng(0), [], []
    for name in "abc":
        arrays = random_values(rng, (12, 300, 300), FLOATS[0])
        # The kernel declines these tensors part of the way through.
        arrays[::5, 200, 7] = np.inf
        (tmp_path / name).write_bytes(bytes(5) + arrays.tobytes())
        file = LocalFile(tmp_path / name, hold_open=name != "b")
        file.block_bytes = 1 << 14
        for at, array in enumerate(arrays):
            window = Window(Window(file, 5, arrays.nbytes), at * array.nbytes, array.nbytes)
            tensors.append(Strided.row_major(window, 0, array.shape, array.dtype).transpose([1, 0]))
            expected.append(array.T.astype(np.float16))
    outs = np.zeros_like(expected)
    with Copier() as reads:
        order = [*range(15), *rng.permutation(range(15, 30)), *range(30, 36)]
        started = {at: reads.start(tensors[at].copies(outs[at])) for at in order}
        for at in [35, *rng.permutation(35)]:
            started[at].wait()
            assert outs[at].tobytes() == expected[at].tobytes()


@pytest.mark.parametrize("width", [0, 16, 32, 64])
def test_the_crc_equals_zlibs(native, width, monkeypatch):
    if width > native.crc_width:
        pytest.skip(f"this processor cannot fold {width} bytes at once")
    monkeypatch.setattr(native, "crc_width", width)
    rng = np.random.default_rng(0)
    for length in [*range(1, 800), 1 << 16, 1_000_003]:
        data, start = memoryview(rng.bytes(length + 3))[3:], int(rng.integers(1 << 32))
        assert native.crc32(data, start) == zlib.crc32(data, start)


@pytest.fixture
def in_file(tmp_path):
    array = np.ones((1000, 600), np.float32)
    array[500, :2] = np.inf, np.nan
    array.tofile(path := tmp_path / "file")
    os.utime(path, (0, 0))
    return path, array, Strided.row_major(LocalFile(path), 0, array.shape, array.dtype).transpose([1, 0])


def test_both_paths_keep_the_infinities_of_a_file(either_path, in_file):
    _, array, tensor = in_file
    assert tensor.read(np.float16).tobytes() == array.T.astype(np.float16).tobytes()


@pytest.mark.parametrize(
    ("change", "cause"),
    [(lambda path: os.truncate(path, 1_500_000), "cut short"), (os.utime, "changed after it was opened")],
)
def test_both_paths_refuse_a_file_that_has_changed(either_path, in_file, change, cause):
    path, _, tensor = in_file
    change(path)
    with pytest.raises(CheckpointError, match=cause):
        tensor.read()


def test_both_paths_name_a_file_that_cannot_be_reopened(either_path, in_file):
    path, array, _ = in_file
    tensor = Strided.row_major(LocalFile(path, hold_open=False), 0, array.shape, array.dtype).transpose([1, 0])
    path.unlink()
    with pytest.raises(CheckpointError, match="file: cannot read it"):
        tensor.read()
