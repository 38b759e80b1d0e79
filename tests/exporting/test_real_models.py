"""Real checkpoints go in, take an optax step, come back, and give PyTorch the Flax model's outputs."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
from flax import nnx

import brainharmony as bh
import fluximport as fx
from scripts.examples import port_gpt2, port_resnet18
from tests.brainharmony.pytorch_models import Networks
from tests.brainharmony.samples import GEOMETRY, REFERENCE
from tests.examples import references
from tests.examples.references import TOKENS, assert_close_to_scale, hub_file
from tests.support import normal


def stepped(forward, params, rate):
    """The parameters after one step, and their outputs, which the step must have moved."""

    @jax.jit
    def step(params):
        tx = optax.chain(optax.clip_by_global_norm(1.0), optax.sgd(rate))
        outputs, pull_back = jax.vjp(forward, params)
        updates, _ = tx.update(pull_back(jnp.sin(outputs))[0], tx.init(params))
        return outputs, optax.apply_updates(params, updates)

    before, params = step(params)
    after = jax.jit(forward)(params)
    assert jnp.abs(after - before).max() > 1e-2 * jnp.abs(before).max()
    return params, after


def stepped_module(model, inputs, rate):
    structure, params, rest = nnx.split(model, nnx.Param, ...)
    params, outputs = stepped(lambda params: nnx.merge(structure, params, rest, copy=True)(inputs), params, rate)
    return nnx.merge(structure, params, rest), outputs


@pytest.mark.slow
def test_resnet18(tmp_path):
    source, images = hub_file("timm/resnet18.a1_in1k"), normal(1, 64, 64, 3)
    model, outputs = stepped_module(fx.import_torch_ckpt(source, like=port_resnet18.like), images, 0.1)
    fx.export_torch_ckpt(model, tmp_path / "m.pt", template=source)
    reference = references.ResNet18().eval()
    reference.load_state_dict(torch.load(tmp_path / "m.pt", weights_only=True, mmap=True), strict=True)
    assert_close_to_scale(outputs, reference(torch.tensor(images).permute(0, 3, 1, 2)).detach())


def assert_transformers_agrees(folder, outputs):
    from transformers import AutoModelForCausalLM

    model, info = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not info["missing_keys"]
    assert not info["mismatched_keys"]
    assert all(name.endswith(".attn.bias") for name in info["unexpected_keys"])
    assert model.get_output_embeddings().weight is model.get_input_embeddings().weight
    assert_close_to_scale(outputs, model(torch.tensor(TOKENS)).logits.detach())


@pytest.mark.slow
def test_gpt2(tmp_path):
    hub_file(port_gpt2.REPOSITORY)
    source = f"hf://{port_gpt2.REPOSITORY}"
    variables = fx.import_torch_ckpt(source, port_gpt2.RULES, like=port_gpt2.LIKE)
    variables, outputs = stepped(lambda variables: port_gpt2.GPT2().apply(variables, TOKENS), variables, 0.1)
    fx.export_torch_ckpt(
        variables, tmp_path, port_gpt2.RULES, template=source, like=port_gpt2.LIKE, max_shard_bytes=2 * 10**8
    )
    assert (tmp_path / "model.safetensors.index.json").exists()
    assert_transformers_agrees(tmp_path, outputs)


@pytest.mark.slow
def test_the_brain_harmony_encoder(tmp_path):
    source = REFERENCE / "harmonix_f.pth"
    model, variables = bh.load_encoder(source, GEOMETRY, heads=4)
    signal = normal(2, 12, 40)
    variables, outputs = stepped(lambda variables: model.apply(variables, signal), variables, 0.1)
    fx.export_torch_ckpt(variables, tmp_path / "m.pt", bh.ENCODER_RULES, template=source, select="encoder_ema")

    # A module with the original's very parameters and buffers, for `strict=True` to check the file against.
    skeleton = torch.nn.Module()
    for name, tensor in torch.load(source).items():
        if name.startswith("encoder_ema."):
            *parents, leaf = name.split(".")[1:]
            node = skeleton
            for parent in parents:
                node.add_module(parent, node := getattr(node, parent, torch.nn.Module()))
            node.register_buffer(leaf, torch.zeros_like(tensor))
    skeleton.load_state_dict(torch.load(tmp_path / "m.pt", weights_only=True), strict=True)
    networks = Networks(skeleton.state_dict(prefix="encoder."))
    assert_close_to_scale(outputs, networks.encoder("encoder", torch.tensor(signal), None))


@pytest.mark.parametrize("name", ["harmonix_f.pth", "converted_cls_bf16.safetensors"])
def test_a_brain_harmony_export_updates_both_copies_of_the_shared_positions(tmp_path, name):
    variables = jax.tree.map(lambda leaf: 2 * leaf, bh.load_jepa(REFERENCE / name, GEOMETRY, heads=4)[1])
    fx.export_torch_ckpt(variables, tmp_path / "m.pt", bh.JEPA_RULES, template=REFERENCE / name)
    before, after = fx.read_state_dict(REFERENCE / name), fx.read_state_dict(tmp_path / "m.pt")
    assert any("predictor_pos_embed.grad_proj" in name for name in before)
    for name, array in before.items():
        np.testing.assert_array_equal(after[name], array if ".emb_" in name else array + array)
