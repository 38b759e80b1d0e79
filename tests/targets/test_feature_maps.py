"""A weight that meets a channels-last feature map comes out right, or is refused with a rule that works."""

from functools import partial

import einops
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from flax import linen, nnx
from torch import nn

import fluximport as fx
from tests.support import normal, randomized
from tests.targets.pasting import refusal

X = normal(2, 4, 4, 3)
W = 64


def compact(forward):
    return type("Net", (linen.Module,), {"__call__": linen.compact(lambda self, x: forward(self, x))})


def conv(x, name="conv", features=4):
    return linen.Conv(features, (3, 3), name=name)(x)


def dense(x, name="fc", features=W):
    return linen.Dense(features, name=name)(x)


def flat(x):
    return x.reshape(len(x), -1)


def first(x):
    return x.transpose(0, 3, 1, 2)


def norm(x, **options):
    return linen.LayerNorm(1e-5, name="ln", **options)(x)


class Pair:
    """A linen model and its PyTorch original, which by default has the layers `conv` and `fc`."""

    def __init__(self, in_jax, in_torch, wrap=lambda cls: cls, rules=(), **layers):
        layers = {"conv": nn.Conv2d(3, 4, 3, padding=1), "fc": nn.Linear(W, W)} | layers
        self.torch = randomized(nn.ModuleDict({name: layer for name, layer in layers.items() if layer}))
        self.source, self.rules, self.in_torch = self.torch.state_dict(), list(rules), in_torch
        self.model = wrap(compact(in_jax))()
        self.like = fx.blueprint(self.model, X)

    def check(self, rules=()):
        variables = fx.import_torch_ckpt(self.source, [*rules, *self.rules], like=self.like)
        expected = self.in_torch(self.torch, torch.tensor(first(X))).detach()
        expected = expected.movedim(1, -1) if expected.ndim == 4 else expected
        found = jax.jit(self.model.apply)(variables, X)
        np.testing.assert_allclose(found.reshape(expected.shape), expected, rtol=1e-4, atol=1e-3)
        return variables


def plain(m, x):
    return m.fc(m.conv(x).flatten(1))


def head(self, x):
    return dense(flat(conv(x)))


def generator(upsample=lambda x: x):
    def forward(self, x):
        return conv(upsample(linen.relu(dense(x.mean((1, 2)))).reshape(-1, 2, 8, 4)))

    return forward


def in_generator(scale=1):
    return lambda m, x: m.conv(F.interpolate(m.fc(x.mean((2, 3))).relu().view(-1, 4, 2, 8), scale_factor=scale))


DECODER = {"fc": nn.Linear(3, W), "conv": nn.Conv2d(4, 4, 3, padding=1)}


def rows(self, x):
    columns = conv(x).transpose(0, 2, 1, 3)
    return linen.RNN(linen.OptimizedLSTMCell(16, name="rnn"))(columns.reshape(2, 4, 16))


def in_rows(m, x):
    return m.rnn(m.conv(x).flatten(1, 2).transpose(1, 2))[0]


def squeezed(self, x):
    x = conv(x)
    return dense(flat(x * linen.sigmoid(dense(x.mean((1, 2)), "gate", 4))[:, None, None]))


def two_maps(self, x):
    y = conv(x)
    return dense(jnp.concatenate([x[:, 0, 0], flat(y), flat(linen.max_pool(y, (2, 2), (2, 2))), y.mean((1, 2))], 1))


def in_two_maps(m, x):
    y = m.conv(x)
    return m.fc(torch.cat([x[:, :, 0, 0], y.flatten(1), F.max_pool2d(y, 2).flatten(1), y.mean((2, 3))], 1))


def forked(self, x):
    y = dense(x.mean((1, 2)))
    return conv(y.reshape(-1, 2, 8, 4)).mean((1, 2)) + dense(jnp.tanh(y), "side", 4)


REFUSED = {
    "remat": lambda: Pair(lambda s, x: linen.remat(lambda s, x: dense(x))(s, flat(conv(x))), plain),
    "jit": lambda: Pair(lambda s, x: dense(flat(linen.jit(lambda s, x: conv(x))(s, x))), plain),
    "all in remat": lambda: Pair(head, plain, linen.remat),
    "vmap": lambda: Pair(
        lambda s, x: dense(conv(x).ravel()),
        plain,
        lambda cls: linen.vmap(cls, variable_axes={"params": None}, split_rngs={"params": False}),
    ),
    "cond and while": lambda: Pair(
        lambda s, x: dense(
            jax.lax.while_loop(lambda y: y[0, 0] > 1e9, jnp.sin, jax.lax.cond(x.sum() < 1e9, flat, flat, conv(x)))
        ),
        plain,
    ),
    "einsum": lambda: Pair(lambda s, x: linen.Einsum((W, W), "bi,oi->bo", name="fc")(flat(conv(x))), plain),
    "einsum of the map": lambda: Pair(
        lambda s, x: linen.Einsum((4, W, 4, 4), "bhwc,cohw->bo", name="fc")(conv(x)), plain
    ),
    "general": lambda: Pair(lambda s, x: linen.DenseGeneral(W, (1, 2, 3), name="fc")(conv(x)), plain),
    "lstm": lambda: Pair(rows, in_rows, fc=None, rnn=nn.LSTM(16, 16, batch_first=True)),
    "lstm by rule": lambda: Pair(rows, in_rows, rules=[fx.lstm("rnn")], fc=None, rnn=nn.LSTM(16, 16, batch_first=True)),
    "norm before": lambda: Pair(
        lambda s, x: dense(norm(flat(conv(x)))), lambda m, x: m.fc(m.ln(m.conv(x).flatten(1))), ln=nn.LayerNorm(W)
    ),
    "batch norm before": lambda: Pair(
        lambda s, x: dense(linen.BatchNorm(True, name="bn")(flat(conv(x)))),
        lambda m, x: m.fc(m.bn(m.conv(x).flatten(1))),
        bn=nn.BatchNorm1d(W),
    ),
    "group norm": lambda: Pair(
        lambda s, x: dense(flat(linen.GroupNorm(2, epsilon=1e-5, name="gn")(conv(x)))),
        lambda m, x: m.fc(m.gn(m.conv(x)).flatten(1)),
        gn=nn.GroupNorm(2, 4),
    ),
    "weight norm": lambda: Pair(head, plain, fc=nn.utils.parametrizations.weight_norm(nn.Linear(W, W))),
    "squeeze and excite": lambda: Pair(
        squeezed,
        lambda m, x: m.fc(((y := m.conv(x)) * m.gate(y.mean((2, 3))).sigmoid()[..., None, None]).flatten(1)),
        gate=nn.Linear(4, 4),
    ),
    "residual": lambda: Pair(
        lambda s, x: dense((y := flat(conv(x))) + dense(y, "inner")),
        lambda m, x: m.fc((y := m.conv(x).flatten(1)) + m.inner(y)),
        inner=nn.Linear(W, W),
    ),
    "beside other features": lambda: Pair(two_maps, in_two_maps, fc=nn.Linear(87, W)),
    "several frames": lambda: Pair(
        lambda s, x: dense(flat(conv(jnp.stack([x, -x], 1)))),
        lambda m, x: m.fc(torch.cat([m.conv(x).flatten(1), m.conv(-x).flatten(1)], 1)),
        fc=nn.Linear(2 * W, W),
    ),
    "decoder": lambda: Pair(generator(), in_generator(), **DECODER),
    "decoder that repeats": lambda: Pair(generator(lambda x: x.repeat(2, 1).repeat(2, 2)), in_generator(2), **DECODER),
    "decoder that resizes": lambda: Pair(
        generator(lambda x: jax.image.resize(x, (2, 4, 16, 4), "nearest")), in_generator(2), **DECODER
    ),
    "decoder with a fork": lambda: Pair(
        forked,
        lambda m, x: m.conv((y := m.fc(x.mean((2, 3)))).view(-1, 4, 2, 8)).mean((2, 3)) + m.side(y.tanh()),
        side=nn.Linear(W, 4),
        **DECODER,
    ),
    "added to a map": lambda: Pair(
        lambda s, x: conv(x) + dense(x.mean((1, 2))).reshape(-1, 4, 4, 4),
        lambda m, x: m.conv(x) + m.fc(x.mean((2, 3))).view(-1, 4, 4, 4),
        fc=nn.Linear(3, W),
    ),
    "autoencoder": lambda: Pair(
        lambda s, x: linen.ConvTranspose(4, (1, 1), name="up")(head(s, x).reshape(-1, 4, 4, 4)),
        lambda m, x: m.up(plain(m, x).view(-1, 4, 4, 4)),
        up=nn.ConvTranspose2d(4, 4, 1),
    ),
    "norm of the map": lambda: Pair(
        lambda s, x: norm(conv(x), reduction_axes=(1, 2, 3), feature_axes=(1, 2, 3)),
        lambda m, x: m.ln(m.conv(x)),
        fc=None,
        ln=nn.LayerNorm([4, 4, 4]),
    ),
    "norm of the input": lambda: Pair(
        lambda s, x: conv(norm(x[:, 1:, 1:], reduction_axes=(1, 2, 3), feature_axes=(1, 2, 3))),
        lambda m, x: m.conv(m.ln(x[:, :, 1:, 1:])),
        fc=None,
        ln=nn.LayerNorm([3, 3, 3]),
    ),
}


@pytest.mark.parametrize("name", REFUSED)
def test_the_offered_rules_give_pytorchs_output_and_export_again(name, tmp_path):
    pair = REFUSED[name]()
    rules = refusal(pair.source, pair.rules, like=pair.like, match="channels-last feature map")
    variables = pair.check(rules)
    if name in ("lstm", "batch norm before", "beside other features"):
        fx.export_torch_ckpt(variables, tmp_path / "m.pt", rules, template=pair.source, like=pair.like)
        for key, tensor in torch.load(tmp_path / "m.pt").items():
            assert "rnn.bias" in key or torch.equal(tensor, pair.source[key])


def after(in_jax, in_torch, width=48, **layers):
    """A model with no convolution: these steps on the image, a flatten and a dense layer."""
    return Pair(
        lambda s, x: dense(flat(in_jax(x))),
        lambda m, x: m.fc(in_torch(m, x).flatten(1)),
        **{"conv": None, "fc": nn.Linear(width, W)} | layers,
    )


def normed(ours, theirs):
    return after(lambda x: ours(name="n")(x), lambda m, x: m.n(x), n=theirs)


MEAN = np.float32([0.1, 0.2, 0.3])
WITHOUT_CONVOLUTION = {
    "max pool": lambda: after(lambda x: linen.max_pool(x, (2, 2), (2, 2)), lambda m, x: F.max_pool2d(x, 2), 12),
    "pooled rows": lambda: after(lambda x: linen.avg_pool(x, (1, 2), (1, 2)), lambda m, x: F.avg_pool2d(x, (1, 2)), 24),
    "pooled sequence": lambda: after(
        lambda x: linen.avg_pool(x[:, 0], (2,), (2,)), lambda m, x: F.avg_pool1d(x[:, :, 0], 2), 6
    ),
    "pooled by a mean": lambda: after(
        lambda x: x.reshape(2, 2, 2, 2, 2, 3).mean((2, 4)), lambda m, x: F.adaptive_avg_pool2d(x, 2), 12
    ),
    "resized": lambda: after(
        lambda x: jax.image.resize(x, (2, 8, 8, 3), "linear"), lambda m, x: F.interpolate(x, 8, mode="bilinear"), 192
    ),
    "cropped": lambda: after(lambda x: x[:, 1:, 1:], lambda m, x: x[..., 1:, 1:], 27),
    "less its mean colour": lambda: after(lambda x: x - MEAN, lambda m, x: x - torch.tensor(MEAN)[:, None, None]),
    "batch norm": lambda: normed(partial(linen.BatchNorm, True), nn.BatchNorm2d(3)),
    "layer norm": lambda: after(norm, lambda m, x: m.ln(x.movedim(1, -1)).movedim(-1, 1), ln=nn.LayerNorm(3)),
    "RMS norm": lambda: after(
        lambda x: x / jnp.sqrt((x * x).mean(-1, keepdims=True)), lambda m, x: x / (x * x).mean(1, keepdim=True).sqrt()
    ),
    "instance norm": lambda: normed(
        partial(linen.InstanceNorm, epsilon=1e-5, use_bias=False, use_scale=False), nn.InstanceNorm2d(3)
    ),
    "group norm of a sequence": lambda: after(
        lambda x: linen.GroupNorm(1, epsilon=1e-5, name="n")(x[:, 0]),
        lambda m, x: m.n(x[:, :, 0]),
        12,
        n=nn.GroupNorm(1, 3),
    ),
    "batch norm after a dense layer": lambda: after(
        lambda x: linen.BatchNorm(True, name="n")(dense(x[:, 0], "mix", 4)),
        lambda m, x: m.n(m.mix(x[:, :, 0].mT).mT),
        16,
        n=nn.BatchNorm1d(4),
        mix=nn.Linear(3, 4),
    ),
    "a dense layer for a convolution of size 1": lambda: after(
        lambda x: dense(x[:, 0], "mix", 4),
        lambda m, x: m.mix(x[:, :, 0]),
        16,
        rules=[fx.patch_embed("mix")],
        mix=nn.Conv1d(3, 4, 1),
    ),
    "decoder": lambda: Pair(
        lambda s, x: linen.BatchNorm(True, name="n")(dense(x.mean((1, 2))).reshape(-1, 2, 8, 4)),
        lambda m, x: m.n(m.fc(x.mean((2, 3))).view(-1, 4, 2, 8)),
        conv=None,
        fc=nn.Linear(3, W),
        n=nn.BatchNorm2d(4),
    ),
}


@pytest.mark.parametrize("name", WITHOUT_CONVOLUTION)
def test_a_map_is_found_with_no_convolution(name):
    pair = WITHOUT_CONVOLUTION[name]()
    pair.check(refusal(pair.source, pair.rules, like=pair.like, match="channels-last feature map"))


def merged_patches(x):
    return x.reshape(2, 2, 2, 2, 2, 4).transpose(0, 1, 3, 2, 4, 5).reshape(2, 4, 16)


class Compensating(linen.Module):
    @linen.compact
    def __call__(self, x):
        weight = self.param("weight", linen.initializers.zeros, (W, W))
        return x @ weight.reshape(W, 4, 16).swapaxes(1, 2).reshape(W, W).T


def tokens(self, x):
    x = conv(x).reshape(2, 16, 4) + self.param("position", linen.initializers.zeros, (1, 16, 4))
    return dense(norm(x), features=4)


def with_position(pair):
    pair.torch.position = nn.Parameter(torch.tensor(normal(1, 16, 4)))
    pair.source = pair.torch.state_dict()
    return pair


def last(m, x):
    return m.fc(m.conv(x).movedim(1, -1).flatten(1))


ACCEPTED = {
    "channels first": lambda: Pair(
        lambda s, x: dense(norm(flat(first(conv(x))))),
        lambda m, x: m.fc(m.ln(m.conv(x).flatten(1))),
        ln=nn.LayerNorm(W),
    ),
    "a flattened input": lambda: after(lambda x: x / 255, lambda m, x: x.movedim(1, -1) / 255),
    "pooled with channels first": lambda: after(
        lambda x: jax.lax.reduce_window(first(x), 0.0, jax.lax.add, (1, 1, 2, 2), (1, 1, 2, 2), "VALID"),
        lambda m, x: 4 * F.avg_pool2d(x, 2),
        12,
    ),
    "a normalized sequence": lambda: after(
        lambda x: norm(x[:, 0]), lambda m, x: m.ln(x[:, :, 0].mT), 12, ln=nn.LayerNorm(3)
    ),
    "normalized heads": lambda: after(
        lambda x: norm(dense(x[:, 0], "mix", 8).reshape(2, 4, 2, 4)),
        lambda m, x: m.ln(m.mix(x[:, :, 0].mT).view(2, 4, 2, 4)),
        32,
        ln=nn.LayerNorm(4),
        mix=nn.Linear(3, 8),
    ),
    "decoder, channels first": lambda: Pair(
        lambda s, x: conv(linen.relu(dense(x.mean((1, 2)))).reshape(-1, 4, 2, 8).transpose(0, 2, 3, 1)),
        in_generator(),
        **DECODER,
    ),
    "global pooling": lambda: Pair(
        lambda s, x: dense(conv(x).mean((1, 2))), lambda m, x: m.fc(m.conv(x).mean((2, 3))), fc=nn.Linear(4, W)
    ),
    "one position": lambda: Pair(
        lambda s, x: dense(flat(linen.max_pool(conv(x), (4, 4)))),
        lambda m, x: m.fc(m.conv(x).amax((2, 3))),
        fc=nn.Linear(4, W),
    ),
    "one channel": lambda: Pair(
        lambda s, x: dense(flat(conv(x, features=1))), plain, conv=nn.Conv2d(3, 1, 3, padding=1), fc=nn.Linear(16, W)
    ),
    "tokens": lambda: with_position(
        Pair(
            tokens,
            lambda m, x: m.fc(m.ln(m.conv(x).flatten(2).mT + m.position)),
            fc=nn.Linear(4, 4),
            ln=nn.LayerNorm(4),
        )
    ),
    "merged patches": lambda: Pair(
        lambda s, x: dense(merged_patches(conv(x))),
        lambda m, x: m.fc(m.conv(x).view(2, 4, 2, 2, 2, 2).permute(0, 2, 4, 3, 5, 1).reshape(2, 4, 16)),
        fc=nn.Linear(16, W),
    ),
    "a convolution as a dense layer": lambda: Pair(
        head, lambda m, x: m.fc(m.conv(x)).flatten(1), rules=[fx.patch_embed("f*")], fc=nn.Conv2d(4, W, 4)
    ),
    "the model reorders its weight": lambda: Pair(
        lambda s, x: Compensating(name="fc")(flat(conv(x))), plain, fc=nn.Linear(W, W, bias=False)
    ),
    "said to agree": lambda: Pair(head, last, rules=[fx.linear("fc", layout="o i -> i o")]),
    "said to agree by an edit": lambda: Pair(head, last, rules=[fx.edit("fc", {"weight": []})]),
}


@pytest.mark.parametrize("name", ACCEPTED)
def test_an_import_that_is_right_draws_no_complaint(name):
    ACCEPTED[name]().check()


SILENT_ON_THE_ORDER = [
    fx.linear("fc"),
    fx.linear("f*"),
    fx.linear("fc", to="fc"),
    fx.layer("fc", {"weight": ("kernel", [fx.transpose()]), "bias": "bias"}),
    fx.param("fc.weight", [fx.transpose()], to="fc.kernel"),
    fx.edit("fc", {"weight": [fx.scale(1)]}),
]


@pytest.mark.parametrize("rule", SILENT_ON_THE_ORDER, ids=repr)
def test_a_rule_that_does_not_state_the_order_is_no_consent(rule):
    pair = Pair(head, plain, rules=[rule])
    pair.check(refusal(pair.source, pair.rules, like=pair.like, match="channels first"))


def test_picking_some_classes_of_a_head_is_no_consent():
    source = {"conv.weight": np.ones((4, 3, 3, 3), np.float32), "fc.weight": np.ones((5, 64), np.float32)}
    rules = [fx.edit("fc", {"weight": [fx.take([0, 2])]}), fx.conv("conv"), fx.linear("fc")]
    assert refusal(source, rules, like=None, match="flattened feature map", key="otherwise")


@pytest.mark.parametrize(("name", "rule"), [("decoder", fx.linear("fc")), ("norm of the map", fx.norm("ln"))])
def test_either_offered_rule_settles_the_doubt(name, rule):
    pair = REFUSED[name]()
    pair.check([rule, *refusal(pair.source, [rule], like=pair.like)])
    rules = [rule, *refusal(pair.source, [rule], like=pair.like, key="otherwise")]
    assert not fx.plan_import(pair.source, rules, like=pair.like).problems


@pytest.mark.parametrize(
    "rule",
    [
        fx.linear("fc", layout="o (c s) -> (s c) o", c=8),
        fx.edit("fc", {"weight": [fx.rearrange("o (c s) -> o (s c)", c=8)]}),
    ],
    ids=["layout", "edit"],
)
def test_a_layout_with_another_models_channels_is_refused(rule):
    pair = Pair(head, plain)
    refusal(pair.source, [rule], like=pair.like, match=r"8 channels last.*\[4, 4, 4\]", key="otherwise")


def test_a_map_that_dense_layers_work_on_is_a_doubt_too():
    pair = Pair(
        lambda s, x: dense(flat((y := conv(x)) + dense(y, "mix", 4))),
        lambda m, x: m.fc(((y := m.conv(x).movedim(1, -1)) + m.mix(y)).flatten(1)),
        mix=nn.Linear(4, 4),
    )
    pair.check(refusal(pair.source, like=pair.like, key="otherwise"))


class Nnx(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.conv, self.fc = nnx.Conv(3, 4, (3, 3), rngs=rngs), nnx.Linear(W, 5, rngs=rngs)
        self.ln = nnx.LayerNorm(W, epsilon=1e-5, rngs=rngs)

    def __call__(self, x):
        return self.fc(self.ln(flat(nnx.remat(lambda layer, x: layer(x))(self.conv, x))))


def test_nnx_is_checked_with_an_example_and_refused_without():
    net = Pair(head, None, fc=nn.Linear(W, 5), ln=nn.LayerNorm(W)).torch
    like = fx.blueprint(Nnx, jax.ShapeDtypeStruct(X.shape, X.dtype))
    model = fx.import_torch_ckpt(net.state_dict(), refusal(net.state_dict(), like=like), like=like)
    np.testing.assert_allclose(
        model(X), net.fc(net.ln(net.conv(torch.tensor(first(X))).flatten(1))).detach(), atol=1e-4
    )
    with pytest.raises(fx.RuleError, match=r"may take a flattened feature map.*fx\.blueprint"):
        fx.plan_import(net.state_dict(), like=Nnx)


def test_a_pytree_is_checked_whatever_its_leaves_are_called():
    def forward(p, x):
        y = jax.lax.conv_general_dilated(
            x, p["conv"]["kernel"], (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC")
        )
        return flat(y + p["conv"]["bias"]) @ p["fc"]["w"] + p["fc"]["b"]

    net = Pair(head, plain).torch
    params = {"conv": {"kernel": normal(3, 3, 3, 4), "bias": normal(4)}, "fc": {"w": normal(W, W), "b": normal(W)}}
    like, rules = fx.blueprint(params, X, call=forward), [fx.conv("conv"), fx.linear("fc", leaf=("w", "b"))]
    params = fx.import_torch_ckpt(net.state_dict(), rules + refusal(net.state_dict(), rules, like=like), like=like)
    np.testing.assert_allclose(forward(params, X), plain(net, torch.tensor(first(X))).detach(), atol=1e-4)


def test_a_model_may_read_its_example_in_python():
    pair = Pair(lambda s, x: head(s, x if np.asarray(x).any() else -x), plain)
    assert len(refusal(pair.source, like=pair.like)) == 1


def test_a_forward_pass_that_cannot_be_traced_is_refused_until_the_order_is_confirmed():
    def forward(self, x):
        if not self.is_initializing():
            raise NotImplementedError("only for init")
        return dense(conv(x).mean((1, 2)))

    pair = Pair(forward, None, fc=nn.Linear(4, W))
    match = r"could not be traced \(NotImplementedError: only for init"
    rules = refusal(pair.source, like=pair.like, match=match, key="otherwise")
    variables = fx.import_torch_ckpt(pair.source, rules, like=pair.like)
    np.testing.assert_array_equal(variables["params"]["fc"]["kernel"], pair.source["fc.weight"].T)


def test_a_failure_in_reading_the_data_flow_is_not_taken_for_the_models(monkeypatch):
    def fail(*arguments):
        raise KeyError("ours")

    monkeypatch.setattr("fluximport.dataflow.uses.uses_in", fail)
    pair = Pair(head, plain)
    with pytest.raises(KeyError, match="ours"):
        fx.plan_import(pair.source, like=pair.like)


def test_a_table_that_is_only_added_to_a_map_is_a_doubt_too():
    def forward(self, x):
        return conv(x) + self.param("table", linen.initializers.zeros, (4, 4, 4))

    pair = Pair(forward, lambda m, x: m.conv(x) + torch.tensor(normal(4, 4, 4)), fc=None)
    pair.source["table"] = normal(4, 4, 4)
    pair.check(refusal(pair.source, like=pair.like))


def test_a_learned_input_of_a_convolution_is_a_doubt_too():
    def forward(self, x):
        return conv(self.param("start", linen.initializers.zeros, (1, 4, 4, 4))) + x[..., :1]

    start = normal(1, 4, 4, 4)
    pair = Pair(forward, lambda m, x: m.conv(torch.tensor(start)) + x[:, :1], conv=DECODER["conv"], fc=None)
    pair.source["start"] = start
    pair.check(refusal(pair.source, like=pair.like))


@pytest.mark.parametrize("order", [(3, 2, 1), (2, 3, 1), (2, 1, 3), (1, 3, 2)])
def test_a_map_that_is_flattened_in_neither_order_is_refused_until_it_is_confirmed(order):
    pair = Pair(
        lambda s, x: dense(flat(conv(x).transpose(0, *order))),
        lambda m, x: m.fc(m.conv(x).movedim(1, -1).permute(0, *order).flatten(1)),
    )
    pair.check(refusal(pair.source, like=pair.like, match="a transposed feature map", key="otherwise"))


def test_a_recurrent_state_that_is_reshaped_into_a_map_is_refused():
    def forward(self, x):
        return conv(linen.GRUCell(W, name="rnn")(jnp.zeros((2, W)), x.mean((1, 2)))[1].reshape(-1, 2, 8, 4))

    pair = Pair(forward, None, conv=DECODER["conv"], fc=None, rnn=nn.GRUCell(3, W))
    rules = refusal(pair.source, like=pair.like, match="No rule can reorder", key="otherwise")
    assert fx.plan_import(pair.source, rules, like=pair.like).rows


def depth_to_space(x):
    return einops.rearrange(x, "n h w (a b c) -> n (h a) (w b) c", a=2, b=2)


def space_to_depth(x):
    n, h, w, c = x.shape
    return x.reshape(n, h // 2, 2, w // 2, 2, c).swapaxes(2, 3).reshape(n, h // 2, w // 2, 4 * c)


def widened(**layers):
    return {"conv": nn.Conv2d(3, 12, 3, padding=1), "fc": None} | layers


SHUFFLES = {
    "last of all": lambda: Pair(
        lambda s, x: depth_to_space(conv(x, features=12)), lambda m, x: F.pixel_shuffle(m.conv(x), 2), **widened()
    ),
    "after a norm, and before a convolution": lambda: Pair(
        lambda s, x: conv(depth_to_space(linen.relu(linen.BatchNorm(True, name="bn")(conv(x, features=12)))), "out"),
        lambda m, x: m.out(F.pixel_shuffle(m.bn(m.conv(x)).relu(), 2)),
        **widened(bn=nn.BatchNorm2d(12), out=nn.Conv2d(3, 4, 3, padding=1)),
    ),
    "after a depthwise convolution": lambda: Pair(
        lambda s, x: depth_to_space(linen.Conv(12, (3, 3), feature_group_count=12, name="each")(conv(x, features=12))),
        lambda m, x: F.pixel_shuffle(m.each(m.conv(x)), 2),
        **widened(each=nn.Conv2d(12, 12, 3, padding=1, groups=12)),
    ),
    "along a sequence": lambda: Pair(
        lambda s, x: linen.Conv(2, (1,), name="out")(linen.Conv(8, (1,), name="conv")(x[:, 0]).reshape(2, 8, 4)),
        lambda m, x: m.out(einops.rearrange(m.conv(x[:, :, 0]), "n (c r) t -> n c (t r)", r=2)).mT,
        conv=nn.Conv1d(3, 8, 1),
        out=nn.Conv1d(4, 2, 1),
        fc=None,
    ),
    "an unshuffled image": lambda: Pair(
        lambda s, x: conv(space_to_depth(x)),
        lambda m, x: m.conv(F.pixel_unshuffle(x, 2)),
        conv=nn.Conv2d(12, 4, 3, padding=1),
        fc=None,
    ),
}


@pytest.mark.parametrize("name", SHUFFLES)
def test_a_shuffle_with_channels_last_is_refused_with_a_rule_that_works(name):
    pair = SHUFFLES[name]()
    pair.check(refusal(pair.source, like=pair.like, match="PixelShuffle"))


def test_a_shuffle_in_pytorchs_order_needs_no_rule():
    def forward(self, x):
        return conv(einops.rearrange(conv(x, features=12), "n h w (c a b) -> n (h a) (w b) c", a=2, b=2), "out")

    layers = widened(out=nn.Conv2d(3, 4, 3, padding=1))
    Pair(forward, lambda m, x: m.out(F.pixel_shuffle(m.conv(x), 2)), **layers).check()
