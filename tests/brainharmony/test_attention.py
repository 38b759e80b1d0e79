from contextlib import nullcontext
from functools import partial
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import brainharmony as bh
from brainharmony.nn.attention import attend, default_implementation
from brainharmony.nn.chunked_attention import ChunkSizes, chunked_attention
from brainharmony.nn.exponential import softmax_exp
from brainharmony.nn.tiles import join_tokens, split_tokens
from tests.brainharmony.samples import GEOMETRY, assert_close, encoder, jepa


def random_inputs(batch, tokens, masked):
    random = np.random.default_rng(tokens)
    query, key, value, cotangent = random.normal(size=(4, batch, tokens, 2, 8)).astype(np.float32)
    valid = random.random((batch, tokens)) < 0.6 if masked else np.ones((batch, tokens), bool)
    if masked:
        valid[0, : tokens // 2] = False  # Whole tiles without a key.
        valid[:, -1] = True
    return (query, key, value), cotangent, valid


def pytorch_attention(parts, cotangent, valid):
    tensors = [torch.tensor(part, dtype=torch.float64, requires_grad=True) for part in parts]
    mask = torch.tensor(valid)
    heads_first = [tensor.transpose(1, 2) for tensor in tensors]
    output = torch.nn.functional.scaled_dot_product_attention(*heads_first, attn_mask=mask[:, None, None])
    output = output.transpose(1, 2) * mask[..., None, None]
    output.backward(torch.tensor(cotangent))
    return [output.detach(), *(tensor.grad for tensor in tensors)]


def output_and_gradients(function, parts, cotangent):
    @jax.jit
    def run(parts, cotangent):
        output, pull_back = jax.vjp(function, *parts)
        return [output, *pull_back(cotangent)]

    return run(parts, cotangent)


def assert_all_close(ours, theirs, tolerance=2e-5):
    for our_array, their_array in zip(ours, theirs, strict=True):
        assert_close(np.asarray(our_array, np.float32), their_array, tolerance)


@pytest.mark.parametrize(
    ("batch", "tokens", "masked"),
    [(1, 1, False), (2, 61, True), (4, 1009, True), (1, 3611, False)],
)
def test_outputs_and_gradients_match_pytorch(batch, tokens, masked):
    parts, cotangent, valid = random_inputs(batch, tokens, masked)
    ours = output_and_gradients(partial(attend, valid=valid if masked else None), parts, cotangent)
    assert_all_close(ours, pytorch_attention(parts, cotangent, valid))


@pytest.mark.usefixtures("quick_compiles")
def test_the_accelerator_tiling_matches_pytorch(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "tpu")
    parts, cotangent, valid = random_inputs(2, 1100, masked=True)
    ours = output_and_gradients(partial(attend, valid=valid), parts, cotangent)
    assert_all_close(ours, pytorch_attention(parts, cotangent, valid))


@pytest.mark.parametrize(("batch", "tokens"), [(1, 700), (1, 60), (2, 60)])
def test_bfloat16_stays_near_float32(batch, tokens):
    parts, cotangent, valid = random_inputs(batch, tokens, masked=True)
    *halves, half_cotangent = (array.astype(jnp.bfloat16) for array in (*parts, cotangent))
    ours = output_and_gradients(partial(attend, valid=valid), halves, half_cotangent)
    assert {array.dtype.name for array in ours} == {"bfloat16"}
    assert_all_close(ours, pytorch_attention(parts, cotangent, valid), 3e-2)


@pytest.mark.parametrize("offset", [-1000.0, 1000.0])
def test_huge_scores_do_not_overflow(offset):
    value = np.random.default_rng(0).normal(size=(100, 1)).astype(np.float32)
    key = (offset + np.arange(100, dtype=np.float32) / 8)[:, None]
    output = chunked_attention(np.ones_like(key), key, value, None, ChunkSizes(32, 32), None)
    wanted = torch.softmax(torch.tensor(key).double(), 0).T @ torch.tensor(value).double()
    assert_close(output, wanted.expand(100, 1))


def test_the_softmax_exponential_is_as_exact_as_float32():
    x = np.linspace(-100, 0, 1_000_001, dtype=np.float32)
    assert_close(jax.jit(softmax_exp)(x), np.exp(x.astype(np.float64)), 2e-7)
    np.testing.assert_array_equal(jax.jit(softmax_exp)(np.float32([0, -1e30, -np.inf, np.nan])), [1, 0, 0, np.nan])


def test_padding_may_hold_nan_and_fill_a_whole_sample():
    parts, cotangent, valid = random_inputs(2, 40, masked=True)
    wanted = pytorch_attention(parts, cotangent, valid)
    valid[1] = False
    spoiled = [np.where(valid[..., None, None], part, np.nan) for part in parts]
    ours = output_and_gradients(partial(attend, valid=valid), spoiled, cotangent)
    assert_all_close(ours, [torch.stack([array[0], 0 * array[1]]) for array in wanted])


@pytest.mark.usefixtures("quick_compiles")
def test_memory_grows_linearly_in_the_backward_pass_too():
    def scratch_bytes(tokens):
        part = jax.ShapeDtypeStruct((1, tokens, 2, 64), np.float32)
        gradient = jax.jit(jax.grad(lambda *parts: (attend(*parts) ** 2).sum(), argnums=(0, 1, 2)))
        return gradient.lower(part, part, part).compile().memory_analysis().temp_size_in_bytes

    assert scratch_bytes(2 * 7200) < 2 * scratch_bytes(7200) < 7200**2 * 4


@pytest.mark.usefixtures("quick_compiles")
@pytest.mark.slow
def test_a_long_block_trains_on_a_sharded_batch_without_gathering_it():
    block = bh.Block(heads=2)
    x = np.random.default_rng(0).normal(size=(2, 1000, 16)).astype(np.float32)
    variables = jax.jit(block.init)(jax.random.key(0), x[:, :1])
    gradient = jax.jit(jax.grad(lambda variables, x: (block.apply(variables, x) ** 2).mean()))
    sharded = jax.device_put(x, NamedSharding(Mesh(jax.devices()[:2], "data"), PartitionSpec("data")))
    compiled = gradient.lower(variables, sharded).compile()
    assert "all-gather" not in compiled.as_text()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(jax, "default_backend", lambda: "tpu")  # Its MLP is not cut into tiles.
        wanted = jax.jit(jax.grad(lambda variables: (block.apply(variables, x) ** 2).mean()))(variables)
    assert_all_close(jax.tree.leaves(compiled(variables, sharded)), jax.tree.leaves(wanted), 1e-6)


@pytest.mark.parametrize(
    ("backend", "capability", "dtype", "features", "wanted"),
    [
        ("gpu", "9.0", jnp.bfloat16, 64, "cudnn"),
        ("gpu", "12.0", jnp.float16, 32, "cudnn"),
        ("gpu", "9.0", jnp.float32, 64, "chunked"),
        ("gpu", "9.0", jnp.bfloat16, 12, "chunked"),
        ("gpu", "7.5", jnp.float16, 64, "chunked"),
        ("gpu", "gfx90a", jnp.float16, 64, "chunked"),
        ("tpu", "", jnp.bfloat16, 64, "chunked"),
        ("cpu", "", jnp.bfloat16, 64, "chunked"),
    ],
)
def test_the_implementation_follows_the_backend(monkeypatch, backend, capability, dtype, features, wanted):
    monkeypatch.setattr(jax, "default_backend", lambda: backend)
    monkeypatch.setattr(jax, "local_devices", lambda: [SimpleNamespace(compute_capability=capability)])
    assert default_implementation(dtype, features) == wanted


@pytest.fixture
def cudnn(monkeypatch, quick_compiles):
    """JAX's own cuDNN path, with its typing, batching and partitioning rules. XLA stands in for the kernel alone."""
    from jax._src.cudnn import fused_attention_stablehlo as fused

    def kernel(query, key, value, lengths):
        assert query.shape[1] % 2 == 0
        masks = {"query_seq_lengths": lengths, "key_value_seq_lengths": lengths} if lengths.size else {}
        parts = (part.astype(np.float32) for part in (query, key, value))
        return jax.nn.dot_product_attention(*parts, implementation="xla", **masks).astype(query.dtype)

    # The real kernel is one call on a shard. Under the caller's mesh, the stand-in's many steps would be annotated.
    no_mesh = partial(jax.sharding.use_abstract_mesh, jax.sharding.AbstractMesh((), ()))

    def forward(query, key, value, bias, lengths, *others, is_training, **settings):
        with no_mesh():
            output = kernel(query, key, value, lengths)
            return [output, output[..., 0].mT.astype(np.float32)][: 1 + is_training]

    def backward(query, key, value, bias, lengths, *others, **settings):
        with no_mesh():
            return list(jax.vjp(partial(kernel, lengths=lengths), query, key, value)[1](others[-1]))

    monkeypatch.setattr(fused, "check_cudnn_version", lambda: 91000)
    monkeypatch.setattr(fused, "_dot_product_attention_fwd_p", SimpleNamespace(bind=forward))
    monkeypatch.setattr(fused, "_dot_product_attention_bwd_p", SimpleNamespace(bind=backward))


def half_inputs(tokens, masked):
    parts, cotangent, valid = random_inputs(2, tokens, masked)
    *parts, cotangent = (array.astype(np.float16) for array in (*parts, cotangent))
    return parts, cotangent, valid


@pytest.mark.parametrize("context", [nullcontext, jax.set_mesh], ids=["arguments", "set_mesh"])
@pytest.mark.parametrize(("tokens", "masked"), [(40, False), (41, False), (41, True)])
def test_cudnn_and_its_gradient_under_explicit_axes(cudnn, context, tokens, masked):
    parts, cotangent, valid = half_inputs(tokens, masked)
    mesh = jax.make_mesh((2,), ("data",), (jax.sharding.AxisType.Explicit,))
    *sharded, sharded_cotangent, mask = jax.device_put([*parts, cotangent, valid], NamedSharding(mesh, jax.P("data")))
    with context(mesh):
        function = partial(attend, valid=mask if masked else None, implementation="cudnn")
        ours = output_and_gradients(function, sharded, sharded_cotangent)
    assert {array.sharding.spec[0] for array in ours} == {"data"}
    assert_all_close(ours, pytorch_attention(parts, cotangent, valid), 3e-3)


@pytest.mark.parametrize(("tokens", "masked"), [(40, False), (41, False), (41, True)])
def test_cudnn_under_vmap_with_no_mask_or_a_shared_one(cudnn, tokens, masked):
    parts, cotangent, valid = half_inputs(tokens, masked)
    function = jax.vmap(partial(attend, valid=valid[:1] if masked else None, implementation="cudnn"))
    ours = output_and_gradients(function, [part[:, None] for part in parts], cotangent[:, None])
    assert_all_close([array[:, 0] for array in ours], pytorch_attention(parts, cotangent, valid[[0, 0]]), 3e-3)


@pytest.mark.parametrize(("attention", "backend"), [("cudnn", "gpu"), ("chunked", "cpu")])
def test_the_models_gradients_are_well_typed_under_explicit_axes(cudnn, monkeypatch, attention, backend):
    monkeypatch.setattr(jax, "default_backend", lambda: backend)
    sizes = {"width": 16, "depth": 1, "heads": 2, "dtype": jnp.float16, "attention": attention, "drop_path": 0.1}
    online = bh.Encoder(**sizes, geometry=GEOMETRY, patch_size=2, class_token=True, predictor_width=16)
    predictor = bh.Predictor(**sizes, geometry=GEOMETRY, encoder_width=16)
    signal, indices, valid = np.ones((2, 12, 200), "f4"), np.zeros((2, 7), "i4"), np.ones((2, 1200), bool)
    cases = [
        (bh.Jepa(encoder=online, predictor=predictor, target_encoder=online), (signal, indices, indices, None, valid)),
        (bh.Classifier(**sizes, tokens=9, latents=2, classes=2), (np.ones((2, 9, 16), "f4"), valid[:, :5])),
    ]
    for model, inputs in cases:
        variables = jax.eval_shape(model.init, jax.random.key(0), *inputs)
        with jax.set_mesh(jax.make_mesh((2,), ("data",), (jax.sharding.AxisType.Explicit,))):
            gradient = jax.grad(lambda variables, *inputs, model=model: model.apply(variables, *inputs).sum())
            shapes = jax.eval_shape(gradient, variables, *jax.device_put(inputs, jax.P("data")))
        assert jax.tree.map(np.shape, shapes) == jax.tree.map(np.shape, variables)


@pytest.mark.parametrize(("platform", "backend"), [("tpu", "tpu"), ("cuda", "gpu")])
def test_the_encoder_and_a_training_step_lower_for_accelerators(monkeypatch, platform, backend):
    (model, variables), (trained, weights) = encoder(), jepa()
    monkeypatch.setattr(jax, "default_backend", lambda: backend)
    signal, valid = np.zeros((2, 12, 8 * 100), np.float32), np.ones((2, 1200), bool)
    indices = np.zeros((2, 600), np.int32)
    optimizer = optax.adamw(1e-3)

    def step(weights):
        gradients = jax.grad(lambda w: trained.apply(w, signal, indices, indices, valid=valid).mean())(weights)
        return optax.apply_updates(weights, optimizer.update(gradients, optimizer.init(weights), weights)[0])

    encode = jax.export.export(jax.jit(model.apply), platforms=[platform])(variables, signal, valid=valid)
    assert (encode.platforms, encode.out_avals[0].shape) == ((platform,), (2, 1200, 48))
    train = jax.export.export(jax.jit(step), platforms=[platform])(weights)
    assert (train.platforms, len(train.out_avals)) == ((platform,), len(jax.tree.leaves(weights)))


@pytest.mark.parametrize(("tokens", "shape"), [(3600, (9, 400)), (7200, (15, 480)), (1001, (3, 336)), (7, (1, 7))])
def test_tiles_avoid_padding_where_a_few_more_will_do(tokens, shape):
    x = np.arange(tokens, dtype=np.float32)[:, None]
    tiles = split_tokens(x, 480)
    assert tiles.shape[:2] == shape
    np.testing.assert_array_equal(join_tokens(tiles, tokens), x)
