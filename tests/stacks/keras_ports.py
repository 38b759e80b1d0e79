"""Helpers for the tests that run a Keras model beside its PyTorch original."""

import jax
import numpy as np
import pytest
import torch

keras = pytest.importorskip("keras")


def randomized(module):
    """The module in eval mode, with no tensor left at a neutral value."""
    with torch.no_grad():
        for name, tensor in module.state_dict().items():
            if tensor.is_floating_point():
                tensor.uniform_(*((0.5, 1.5) if name.endswith("running_var") else (-0.6, 0.6)))
    return module.eval()


def functional(shape, *layers, dtype="float32"):
    x = inputs = keras.Input(shape, dtype=dtype)
    for layer in layers:
        x = layer(x)
    return keras.Model(inputs, x)


def output_of(model, x):
    """Compiling the model whole is quicker than compiling each of its operations."""
    return jax.jit(lambda inputs: model(inputs))(np.asarray(x))


def assert_close(ours, theirs):
    np.testing.assert_allclose(ours, theirs.detach().numpy(), rtol=1e-4, atol=1e-5)


def values_of(model):
    return [np.array(variable.value) for variable in model.variables]


def assert_unchanged(model, before):
    np.testing.assert_equal(values_of(model), before)
