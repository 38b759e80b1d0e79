import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
import torch

import fluximport as fx
from tests.formats.builders import latent_file, saved

NAMES = "float16 bfloat16 float32 float64 uint8 int8 int16 int32 int64 bool complex64 complex128"


@pytest.mark.parametrize("name", NAMES.split())
@pytest.mark.parametrize("shape", [(), (0, 3), (2, 3)])
def test_the_bytes_follow_the_format_and_come_back(tmp_path, name, shape):
    values = np.random.default_rng(0).integers(0, 5, shape[::-1])
    array = np.asarray(values).astype(getattr(ml_dtypes, name, name)).T
    path = tmp_path / "a"
    fx.write_latent(path, array)
    assert path.read_bytes() == latent_file(shape, name, array.tobytes())
    np.testing.assert_array_equal(fx.read_latent(path), array, strict=True)
    np.testing.assert_array_equal(fx.read_state_dict(path)["tensor"], array, strict=True)


@pytest.mark.parametrize("array", [np.array([1, 2], ">i4"), jnp.int32([1, 2]), torch.tensor([1, 2]).int()])
def test_any_array_is_written_little_endian(tmp_path, array):
    fx.write_latent(tmp_path / "a", array)
    assert (tmp_path / "a").read_bytes() == latent_file((2,), "int32", b"\1\0\0\0\2\0\0\0")


@pytest.mark.parametrize("array", [np.ones(1, np.uint16), ["text"], np.empty((0, 1 << 31))])
def test_what_the_format_cannot_hold(tmp_path, array):
    with pytest.raises(fx.CheckpointError, match="a latent"):
        fx.write_latent(tmp_path / "a", array)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (latent_file((1,), "int8", b"a", version=1), "version"),
        (latent_file((-1,), "int8", b""), "non-negative"),
        (latent_file((1,), "object", b"a"), "'object'"),
        (latent_file((1,), "int8", b"ab"), "accounts for only"),
        (latent_file((1 << 30, 1 << 20), "int8", b"a"), "cut short"),
        (saved(torch.ones(1)), "not a latent file"),
        (b"", "0 bytes"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_latents(write, data, message):
    with pytest.raises(fx.CheckpointError, match=message):
        fx.read_latent(write(data))
