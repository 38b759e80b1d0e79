"""A zip's records are checked against their CRCs on every way by which they can be read."""

import zipfile
import zlib

import jax
import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp

import fluximport as fx
from fluximport.cli.main import main
from fluximport.tensors import copier
from fluximport.tensors.checksums import Checksum
from fluximport.tensors.native import kernel
from tests.formats.builders import members_of, quietly, saved, zipped
from tests.support import counting_reads

DAMAGED = "fails its CRC check"


@pytest.fixture(params=["numpy", "kernel"])
def either_path(request, monkeypatch):
    if request.param == "numpy":
        monkeypatch.setattr(kernel, "best_kernel", lambda: None)
    monkeypatch.setattr(copier, "_TASK_BYTES", 1 << 20)


def with_flipped_bit(data, tensor, share=0.5):
    data = bytearray(data)
    data[data.index(tensor.numpy().tobytes()) + 4 * int(share * (tensor.numel() - 1))] ^= 1
    return bytes(data)


def kernel_of(source, **options):
    return np.asarray(fx.import_torch_ckpt(source, [fx.linear("fc")], **options)["params"]["fc"]["kernel"]).T


def sharded(source, *axes, **options):
    mesh = jax.sharding.Mesh(np.array(jax.devices()[:4]), ("x",))
    return kernel_of(source, sharding=jax.sharding.NamedSharding(mesh, jax.P(*axes)), **options)


def in_slices(source, *indices):
    with fx.open_checkpoint(source) as checkpoint:
        weight = np.zeros(checkpoint["fc.weight"].shape, np.float32)
        for index in indices:
            weight[index] = checkpoint["fc.weight"][index]
    return weight


READS = {
    "verbatim": lambda source: fx.read_state_dict(source)["fc.weight"],
    "transposed": kernel_of,
    "cast": lambda source: kernel_of(source, dtype="float16"),
    "sharded by outputs": lambda source: sharded(source, None, "x"),
    "sharded by inputs": lambda source: sharded(source, "x", max_host_bytes=1 << 19),
    "replicated": sharded,
    "flipped": lambda source: in_slices(source, np.s_[::-1]),
    "halves of each row": lambda source: in_slices(source, np.s_[:, 1200:], np.s_[:, :1200]),
    "alternate columns": lambda source: in_slices(source, np.s_[:, ::2], np.s_[:, 1::2]),
    "overlapping rows": lambda source: in_slices(source, np.s_[2:5], np.s_[:3], np.s_[1:]),
}


@pytest.mark.parametrize("shape", [(8, 8), (400, 2400)], ids=str)
@pytest.mark.parametrize("read", READS.values(), ids=READS)
def test_each_way_of_reading_passes_an_intact_file_and_refuses_a_damaged_one(either_path, write, read, shape):
    weight = torch.randn(shape).half().float()
    data = saved({"fc.weight": weight})
    np.testing.assert_array_equal(read(write(data)), weight)
    for share in (0, 0.6, 1):
        with pytest.raises(fx.CheckpointError, match=f"data/0 {DAMAGED}"):
            read(write(with_flipped_bit(data, weight, share)))


def test_tied_tensors_that_are_read_in_different_tiles(either_path, write):
    table = torch.randn(1500, 700)
    data = saved({"top.weight": table[:777], "head.weight": table, "embed.weight": table})
    rules = [fx.linear("top"), fx.linear("head"), fx.embedding("embed")]
    params = fx.import_torch_ckpt(write(data), rules)["params"]
    np.testing.assert_array_equal(params["head"]["kernel"], table.T)
    with pytest.raises(fx.CheckpointError, match=DAMAGED):
        fx.import_torch_ckpt(write(with_flipped_bit(data, table, 0.55)), [*rules[:2], fx.skip("embed")])


def test_one_damaged_tensor_among_a_thousand_small_ones(either_path, write):
    state = {f"fc{i}.weight": torch.randn(4, 6) for i in range(1100)}
    data = saved(state)
    assert len(fx.import_torch_ckpt(write(data), [fx.linear("*")])["params"]) == len(state)
    with pytest.raises(fx.CheckpointError, match=f"data/700 {DAMAGED}"):
        fx.import_torch_ckpt(write(with_flipped_bit(data, state["fc700.weight"])), [fx.linear("*")])


def test_the_check_reads_no_byte_twice(either_path, write):
    path = write(saved({"fc.weight": torch.randn(400, 2400)}))
    with counting_reads() as counts:
        kernel_of(path)
    assert sum(counts) == pytest.approx(path.stat().st_size, rel=0.01)


def test_a_damaged_tensor_stays_refused_and_the_others_stay_readable(either_path, write):
    state = {"bad": torch.randn(300, 300), "good": torch.randn(5)}
    with fx.open_checkpoint(write(with_flipped_bit(saved(state), state["bad"]))) as checkpoint:
        for read in (np.asarray, np.asarray, lambda tensor: tensor.transpose([1, 0]).read(), lambda tensor: tensor[0]):
            with pytest.raises(fx.CheckpointError, match=DAMAGED):
                read(checkpoint["bad"])
        np.testing.assert_array_equal(checkpoint["good"], state["good"])


def test_a_damaged_name_in_the_pickle(write):
    data = saved({"layer1.weight": torch.ones(2)}).replace(b"layer1", b"layer3")
    with pytest.raises(fx.CheckpointError, match=f"data.pkl {DAMAGED}"):
        fx.open_checkpoint(write(data))


@pytest.mark.parametrize("read", ["verbatim", "sharded by inputs"])
def test_a_damaged_file_on_a_server(server, read):
    weight = torch.randn(400, 400)
    data = saved({"fc.weight": weight})
    server.files |= {"/good.pt": data, "/bad.pt": with_flipped_bit(data, weight)}
    np.testing.assert_array_equal(READS[read](f"{server.url}/good.pt"), weight)
    with pytest.raises(fx.CheckpointError, match=DAMAGED):
        READS[read](f"{server.url}/bad.pt")


def test_a_damaged_distributed_checkpoint(tmp_path):
    weight = torch.randn(300, 300)
    with quietly():
        dcp.save({"fc.weight": weight}, checkpoint_id=tmp_path, no_dist=True)
    (file,) = tmp_path.glob("*.distcp")
    file.write_bytes(with_flipped_bit(file.read_bytes(), weight))
    with pytest.raises(fx.CheckpointError, match=DAMAGED):
        kernel_of(tmp_path)


@pytest.mark.parametrize("compression", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_the_check_can_be_turned_off(write, compression):
    weight = torch.randn(8, 8)
    data = zipped(members_of(saved({"fc.weight": weight})), compression=compression)
    crc = zlib.crc32(weight.numpy().tobytes())
    path = write(data.replace(crc.to_bytes(4, "little"), (crc ^ 1).to_bytes(4, "little")))
    with pytest.raises(fx.CheckpointError, match="verify=False"):
        kernel_of(path)
    np.testing.assert_array_equal(kernel_of(path, verify=False), weight)
    assert main(["diff", str(path), str(write(data))]) != 0
    assert main(["diff", str(path), str(write(data)), "--no-verify"]) == 0


def test_random_pieces_add_up_to_zlibs_crc():
    rng = np.random.default_rng(0)
    for _ in range(50):
        data = memoryview(rng.bytes(int(rng.integers(1, 60))))
        checksum, unseen = Checksum(len(data), zlib.crc32(data), ValueError), set(range(len(data)))
        while unseen:
            assert not checksum.is_intact
            start, middle, stop = sorted(rng.integers(len(data) + 1, size=3).tolist())
            checksum.add_bytes(start, [data[start:middle], data[middle:stop]])
            unseen -= set(range(start, stop))
        assert checksum.is_intact
