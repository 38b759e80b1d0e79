import argparse
import collections
import enum
import functools
import io
import pathlib
import pickle
import sys
import zipfile

import numpy as np
import omegaconf
import pytest
import safetensors.torch
import torch
from torch import nn

import fluximport as fx
from fluximport.checkpoint import read_tree
from tests.formats.builders import (
    Reduced,
    assert_same,
    members_of,
    quietly,
    saved,
    tar_file,
    without_crcs,
    zipped,
)
from tests.support import counting_reads


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Linear(3, 3, bias=False))
        self.again = self.model[0]
        self.größe = nn.Parameter(torch.randn(3))
        self.register_buffer("kept", torch.randn(3))
        self.register_buffer("transient", torch.randn(3), persistent=False)
        self.plain = torch.randn(3)
        self.sizes = [1, 2]

    def forward(self, x):
        return self.again(self.model(x)) * self.größe + self.kept + self.transient + self.plain


@pytest.fixture
def state():
    return Network().state_dict()


@pytest.mark.parametrize("protocol", range(1, 6))
@pytest.mark.parametrize("legacy", [False, True])
def test_state_dicts_and_whole_modules_in_every_protocol(write, legacy, protocol):
    network = Network()
    for value in (network.state_dict(), network, {"model": network}, nn.DataParallel(network)):
        with fx.open_checkpoint(write(saved(value, legacy=legacy, protocol=protocol))) as checkpoint:
            assert_same(checkpoint, network.state_dict())
            assert checkpoint.extras == {}


@pytest.mark.parametrize("protocol", range(6))
def test_a_plain_pickle_of_tensors(write, state, protocol):
    state["large"] = torch.randn(50, 50).T
    with quietly():
        assert_same(fx.read_state_dict(write(pickle.dumps(state, protocol))), state)


def test_the_tar_format_reads_as_pytorch_reads_it(write):
    path = write(tar_file())
    with quietly():
        expected = torch.load(path, weights_only=False)
    with fx.open_checkpoint(path) as checkpoint:
        assert checkpoint.extras == {"epoch": expected.pop("epoch")}
        assert_same(checkpoint, expected)


def test_parameters_from_before_pytorch_0_4(write):
    value = torch.randn(2)
    old = {
        "built": Reduced(nn.Parameter, value),
        "stateful": Reduced(nn.Parameter, state=(value, None, None, True, False)),
    }
    assert_same(fx.read_state_dict(write(saved(old, legacy=True))), {"built": value, "stateful": value})


@pytest.mark.parametrize(
    "options",
    [{"compression": zipfile.ZIP_DEFLATED}, {"root": "renamed é/"}, {"root": "a/b/"}, {"root": ""}],
    ids=str,
)
def test_repacked_zips(write, state, options):
    members = {"data/": b""} | members_of(saved(state))
    assert_same(fx.read_state_dict(write(zipped(members, **options)), verify=True), state)


def test_a_zip_repacked_on_a_mac(write, state):
    members = {f"m/{name}": data for name, data in members_of(saved(state)).items()}
    assert_same(fx.read_state_dict(write(zipped({"__MACOSX/m/data.pkl": b"x"} | members, root=""))), state)


def test_a_zip_saved_without_crcs(tmp_path, state):
    torch.serialization.set_crc32_options(False)
    try:
        torch.save(state, tmp_path / "a.pt")
    finally:
        torch.serialization.set_crc32_options(True)
    with fx.open_checkpoint(tmp_path / "a.pt", verify=True) as checkpoint:
        assert_same(checkpoint, state)
        assert checkpoint.remarks == ["nothing was verified, as the file has no CRCs"]


def test_verify_finds_a_flipped_bit(write):
    tensor = torch.randn(100)
    data = bytearray(saved({"w": tensor}))
    data[data.index(tensor.numpy().tobytes()) + 9] ^= 1
    assert fx.read_state_dict(write(data), verify=False)["w"].shape == (100,)
    with pytest.raises(fx.CheckpointError, match="data/0 fails its CRC check"):
        fx.open_checkpoint(write(data), verify=True)
    assert fx.read_state_dict(write(without_crcs(bytes(data))), verify=True)["w"].shape == (100,)


def test_a_big_endian_zip(write):
    kinds = {torch.float32: 4, torch.int64: 8, torch.bfloat16: 2, torch.complex64: 4, torch.int8: 1}
    state = {str(kind): (torch.randn(3, 4) * 50).to(kind).T[1:] for kind in kinds}
    state["scalar"] = torch.tensor(1.5, dtype=torch.bfloat16)
    members = members_of(saved(state)) | {"byteorder": b"big"}
    for key, width in enumerate([*kinds.values(), 2]):
        members[f"data/{key}"] = np.frombuffer(members[f"data/{key}"], f"u{width}").byteswap().tobytes()
    path = write(zipped(members))
    assert_same(fx.read_state_dict(path), torch.load(path))
    assert_same(fx.read_state_dict(path), state)


def scripted(module):
    buffer = io.BytesIO()
    torch.jit.save(module, buffer)
    return buffer.getvalue()


class Scriptable(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Linear(3, 3, bias=False)])
        self.rnn = nn.GRU(3, 3)
        self.register_buffer("kept", torch.randn(3))
        self.register_buffer("transient", torch.randn(3), persistent=False)
        self.plain = torch.randn(3)
        self.sizes = [1, 2]

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return self.rnn(x)[0] + self.kept + self.transient + self.plain


def test_torchscript_gives_its_state_dict(write):
    with quietly():
        for module in (torch.jit.script(Scriptable()), torch.jit.trace(Scriptable(), torch.ones(2, 3))):
            path = write(scripted(module))
            assert_same(fx.read_state_dict(path), torch.jit.load(path).state_dict())


def test_frozen_torchscript_lists_its_constants(write):
    layer = nn.Linear(3, 2, bias=False).eval()
    with quietly():
        path = write(scripted(torch.jit.freeze(torch.jit.script(layer))))
    with fx.open_checkpoint(path) as checkpoint:
        assert_same(checkpoint, {"constants.0": layer.weight})
        assert "frozen" in checkpoint.remarks[0]


def test_traced_and_weight_normed_modules(write):
    with quietly():
        network = nn.Sequential(nn.utils.weight_norm(nn.Linear(3, 3)), nn.LSTM(3, 3))
        graph = torch.fx.symbolic_trace(nn.Sequential(nn.Linear(3, 3)))
    for module in (network, graph):
        assert_same(fx.read_state_dict(write(saved(module))), module.state_dict())


def test_a_whole_quantized_module_keeps_its_weights(write):
    with quietly():
        network = torch.ao.quantization.quantize_dynamic(nn.Sequential(nn.Linear(3, 3)))
        weight = network[0].weight().dequantize().numpy()
        for data in (saved(network), saved(network.state_dict()), scripted(torch.jit.script(network))):
            assert any(np.array_equal(array, weight) for array in fx.read_state_dict(write(data)).values())


class Colour(enum.Enum):
    RED = 1


class Settings:
    def __init__(self):
        self.depth = 2
        self.itself = self


class Record(dict):
    pass


@pytest.mark.parametrize("protocol", [1, 2, 5])
def test_objects_become_plain_data(write, protocol):
    config = omegaconf.OmegaConf.create({"lr": 0.1, "layers": [1, {"act": "gelu"}], "none": None})
    pairs = {
        "config": (config, {"lr": 0.1, "layers": [1, {"act": "gelu"}], "none": None}),
        "args": (argparse.Namespace(out=pathlib.PurePosixPath("/a/b"), n=1 << 40), {"out": "/a/b", "n": 1 << 40}),
        "torch": ([torch.Size([2]), torch.device("cuda:1"), torch.half], [(2,), "cuda:1", "torch.float16"]),
        "version": (torch.__version__, str(torch.__version__)),
        "bytes": ([b"", b"\xff", bytearray(b"a"), b"\x80" * 9000], [b"", b"\xff", b"a", b"\x80" * 9000]),
        "text": ("é" * 9000, "é" * 9000),
        "containers": (
            [collections.Counter("aa"), collections.defaultdict(list, a=[1]), collections.deque([1], 2), {"a"}],
            [{"a": 2}, {"a": [1]}, [1], {"a"}],
        ),
        "subclass": (Record(a=1j), {"a": 1j}),
        "enum": (Colour.RED, {"__class__": f"{__name__}.Colour", "__args__": (1,)}),
        "unknown": (Settings(), {"__class__": f"{__name__}.Settings", "depth": 2, "itself": "<cycle>"}),
    }
    content = {name: value for name, (value, _) in pairs.items()} | {"f": functools.partial(max, 1)}
    with fx.open_checkpoint(write(saved(content, protocol=protocol))) as checkpoint:
        assert checkpoint.extras.pop("f")["__class__"] == "functools.partial"
        assert checkpoint.extras == {name: plain for name, (_, plain) in pairs.items()}


def test_objects_that_all_point_at_each_other(write):
    group = [Settings() for _ in range(30)]
    for member in group:
        member.others = list(group)
    assert list(fx.read_state_dict(write(saved({"model": {"w": torch.ones(1)}, "trainer": group})))) == ["w"]


def test_a_large_list_that_many_settings_share(write):
    words = [str(number) for number in range(30_000)]
    content = {"w": torch.ones(1), "settings": [{"words": words} for _ in range(20)]}
    assert fx.open_checkpoint(write(saved(content))).extras["settings"] == content["settings"]


def test_read_tree_keeps_integer_keys(write):
    layer = nn.Linear(2, 2)
    optimizer = torch.optim.Adam(layer.parameters())
    layer(torch.ones(2)).sum().backward()
    optimizer.step()
    content = {"model": layer.state_dict(), "optimizer": optimizer.state_dict()}
    for source in (write(saved(content)), content):
        with read_tree(source) as tree:
            assert list(tree["model"]) == ["weight", "bias"]
            assert tree["optimizer"]["param_groups"] == content["optimizer"]["param_groups"]
            assert_same(tree["optimizer"]["state"][1], content["optimizer"]["state"][1])


@pytest.mark.parametrize("legacy", [False, True])
def test_no_function_that_a_pickle_names_is_run_or_imported(tmp_path, write, monkeypatch, legacy):
    marker = tmp_path / "marker"
    (tmp_path / "planted.py").write_text(f"open({str(marker)!r}, 'w').close()\nclass Thing: pass\n")
    monkeypatch.syspath_prepend(tmp_path)
    path = write(saved({"w": torch.ones(1), "trap": Reduced(pathlib.Path.touch, marker)}, legacy=legacy))
    assert list(fx.read_state_dict(path)) == ["w"]
    assert fx.read_state_dict(write(b"\x80\x02cplanted\nThing\n)R.")) == {}
    assert not marker.exists()
    assert "planted" not in sys.modules
    torch.load(path, weights_only=False)
    assert marker.exists()


@pytest.mark.parametrize("container", ["zip", "legacy", "pickle", "numpy", "safetensors"])
def test_opening_reads_no_tensor_data(write, monkeypatch, container):
    state = {f"w{n}": torch.randn(1 << 20) for n in range(2)}
    with quietly():
        data = {
            "zip": lambda: saved(state),
            "legacy": lambda: saved(state, legacy=True),
            "pickle": lambda: pickle.dumps(state),
            "numpy": lambda: saved({name: tensor.numpy() for name, tensor in state.items()}),
            "safetensors": lambda: safetensors.torch.save(state),
        }[container]()
    with counting_reads() as counts, fx.open_checkpoint(write(data)) as checkpoint:
        # A pickle is read through a buffer, which may run on into data.
        assert sum(counts) < (4096 if container in ("zip", "safetensors") else 400_000)
        assert_same(checkpoint, state)
