"""PyTorch is recorded in float32, with its whole output and the tensors behind each part of it."""

import copy
from collections import namedtuple

import numpy as np
import pytest
import torch
from torch import nn

import fluximport as fx
from fluximport.parity.containers import leaves_in
from fluximport.parity.trace import recording_of
from tests.parity.twins import torch_module
from tests.support import randomized

X = torch.randn(2, 5, 8, generator=torch.Generator().manual_seed(0))


def run_of(model, *args):
    return recording_of(fx.record_torch(model.eval(), *args)).run


def cached(m, x):
    m.cache[:, 2:] = m.fc(x)[:, 2:]
    m.cache.mul_(1.1)
    return m.cache + torch.ones(8, dtype=x.dtype) / 3


def with_cache():
    model = torch_module(cached, fc=nn.Linear(8, 8))
    model.register_buffer("cache", torch.zeros(2, 5, 8), persistent=False)
    return model


MODELS = {
    "transformer": lambda: nn.TransformerEncoderLayer(8, 2, 16, batch_first=True),
    "convolution": lambda: nn.Sequential(nn.Conv1d(5, 4, 3), nn.BatchNorm1d(4), nn.SiLU(inplace=True)),
    "lstm": lambda: torch_module(lambda m, x: m.rnn(x)[0], rnn=nn.LSTM(8, 4, batch_first=True)),
    "a convolution after a layer": lambda: nn.Sequential(nn.Linear(8, 8), nn.Conv1d(5, 4, 3), nn.PReLU()),
    "a transposed one": lambda: nn.Sequential(nn.GroupNorm(1, 5), nn.ConvTranspose1d(5, 4, 3)),
    "recurrent layers": lambda: torch_module(
        lambda m, x: m.cell(m.lstm(m.gru(m.fc(x))[0])[0][0])[0],
        fc=nn.Linear(8, 8),
        gru=nn.GRU(8, 8),
        lstm=nn.LSTM(8, 8),
        cell=nn.LSTMCell(8, 8),
    ),
    "rare layers": lambda: torch_module(
        lambda m, x: m.both(h := m.norm(x * 2), m.attention(h, x, x)[0]),
        norm=nn.RMSNorm(8),
        both=nn.Bilinear(8, 8, 3),
        attention=nn.MultiheadAttention(8, 2),
    ),
    "casts": lambda: torch_module(lambda m, x: m.fc(x.float().softmax(-1).to(x.dtype)), fc=nn.Linear(8, 8)),
    "cache": with_cache,
}


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_16_bit_model_computes_in_float32_and_stays_as_it_is(name, dtype):
    model, x = randomized(MODELS[name]()).to(dtype), X.to(dtype)
    expected = copy.deepcopy(model).float()(x.float()).detach()
    before = {name: (tensor.dtype, tensor.data_ptr()) for name, tensor in model.state_dict().items()}
    recorded = fx.record_torch(model, x)["<model>"]
    np.testing.assert_allclose(recorded, expected.numpy(), rtol=1e-5, atol=1e-6, strict=True)
    assert {name: (tensor.dtype, tensor.data_ptr()) for name, tensor in model.state_dict().items()} == before


@pytest.mark.parametrize(("base", "is_restored"), [(5e5, True), (12345.0, False)])
def test_rotary_frequencies_that_a_cast_rounded_are_restored_or_reported(base, is_restored):
    model = torch_module(lambda m, x: (x[:, None] * m.frequencies).cos())
    frequencies, positions = 1 / base ** (torch.arange(0, 64, 2) / 64), torch.arange(100.0)
    model.register_buffer("frequencies", frequencies, persistent=False)
    run = run_of(model.bfloat16(), positions)
    used = frequencies if is_restored else model.frequencies.float()
    np.testing.assert_allclose(run.output.array, (positions[:, None] * used).cos(), atol=1e-6)
    assert run.rounded == ([] if is_restored else ["frequencies"])


def test_a_scale_by_the_root_of_the_width_is_restored_too():
    model = torch_module(lambda m, x: x * m.scale.to(x.dtype), fc=nn.Linear(8, 8))
    model.register_buffer("scale", torch.tensor(8**0.5), persistent=False)
    run = run_of(model.bfloat16(), X)
    np.testing.assert_allclose(run.output.array, X * 8**0.5, rtol=1e-6)
    assert not run.rounded


def test_autocast_rounds_nothing():
    model = randomized(nn.Linear(8, 8))
    with torch.autocast("cpu", torch.bfloat16):
        recorded = fx.record_torch(model, X)["<model>"]
    np.testing.assert_allclose(recorded, model(X).detach(), atol=1e-6)


def test_tf32_is_off_while_recording_and_then_as_before():
    def settings():
        kinds = torch.backends.cuda.matmul, torch.backends.cudnn.conv, torch.backends.cudnn.rnn
        return [kind.fp32_precision for kind in kinds], torch.backends.cudnn.allow_tf32

    seen = []
    torch.set_float32_matmul_precision("high")
    try:
        fx.record_torch(torch_module(lambda m, x: seen.append(settings()) or x).eval(), X)
        assert seen == [(["ieee"] * 3, False)]
        assert (settings(), torch.get_float32_matmul_precision()) == ((["tf32"] * 3, True), "high")
    finally:
        torch.set_float32_matmul_precision("highest")


def test_each_output_knows_the_tensors_upstream_of_it():
    def forward(m, x):
        h = m.fc(x)
        m.idle(h)
        choice = m.router(h).argmax(-1)
        return {"aux": m.aux(h), "y": torch.zeros_like(m.aux.weight).sum() + h[..., :2].add_(choice[..., None])}

    layers = {name: nn.Linear(8, 8, bias=False) for name in ("fc", "idle", "router", "aux")}
    run = run_of(torch_module(forward, **layers), X)
    assert run.names(run.output["aux"].reads) == ["fc.weight", "aux.weight"]
    assert run.names(run.output["y"].reads) == ["fc.weight", "router.weight"]


@pytest.mark.parametrize("leave", [torch.Tensor.item, torch.Tensor.tolist, torch.Tensor.numpy, bool])
def test_a_value_that_steers_python_is_upstream_of_what_follows(leave):
    model = torch_module(lambda m, x: x * 2 if leave(m.gate(x).sum() > 0) else x * 3, gate=nn.Linear(8, 1, bias=False))
    run = run_of(model, X)
    assert run.names(run.output.reads) == ["gate.weight"]


def test_weights_in_one_storage_are_told_apart():
    flat = torch.randn(2, 8, 8)
    run = run_of(torch_module(lambda m, x: x @ m.b.T, a=nn.Parameter(flat[0]), b=nn.Parameter(flat[1])), X)
    assert run.names(run.output.reads) == ["b"]


def test_rows_that_were_not_read_are_counted():
    parts = {"table": nn.Embedding(10, 8), "positions": nn.Parameter(torch.randn(1, 6, 8))}
    model = torch_module(lambda m, ids: m.table(ids) + m.positions[:, :3], **parts)
    assert run_of(model, torch.tensor([[1, 7, 1]])).rows == {"table.weight": (2, 10), "positions": (3, 6)}


def test_only_a_convolutions_channels_make_a_feature_map():
    def forward(m, x):
        y = m.conv(x).relu()
        return y, y.transpose(1, 2) * 2, y.transpose(1, 2).exp().transpose(1, 2), y @ y.transpose(1, 2)

    run = run_of(torch_module(forward, conv=nn.Conv1d(5, 8, 1)), X)
    assert [output.is_feature_map for output in run.output] == [True, False, True, False]


def test_the_whole_output_survives_a_file(tmp_path):
    pair = namedtuple("Pair", ["values", "count"])

    def forward(m, x):
        return {"pair": pair(m.fc(x), 3), "more": [x.argmax(), None, (0.5,)], "text": "dropped"}

    model = torch_module(forward, fc=nn.Linear(8, 8)).eval()
    fx.record_torch(model, X, record_only="fc").save(tmp_path / "trace")
    run = recording_of(fx.Trace.load(tmp_path / "trace")).run
    assert [place for place, _ in leaves_in(run.output)] == ["pair.values", "pair.count", "more.0", "more.2.0"]
    values, count = run.output.pair
    np.testing.assert_array_equal(values.array, model.fc(X).detach())
    assert (count.array, run.output["more"][0].array, run.output[1][2][0].array) == (3, X.argmax().item(), 0.5)
    assert sorted(run.names(values.reads)) == ["fc.bias", "fc.weight"]
    np.testing.assert_array_equal(run.inputs["0"], X)
