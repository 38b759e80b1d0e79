"""The models that diffusers 0.35 has in both PyTorch and Flax, with the Flax names hidden.

`requirements-twins.txt` says how to install that release.
"""

from collections.abc import Mapping
from functools import partial
from typing import Any

import diffusers
import jax
import jax.numpy as jnp
import numpy as np
import torch
from diffusers.models.activations import GEGLU
from driver import Pair, Port, Size, main
from hidden_names import hidden_blueprint
from twin_configs import DIMENSIONS, Settings

LATENT_SIZE = 8


def normal(*shape: int) -> np.ndarray:
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def build(name: str, settings: Settings, inputs: Mapping[str, Any]) -> Pair:
    """The PyTorch class with this name, and the Flax class that is named after it. Both take inputs in one order."""
    flax_model = getattr(diffusers, f"Flax{name}")(**settings)

    def forward(params: Any, **given: Any) -> Any:
        return flax_model.apply({"params": params}, *(jnp.asarray(given[keyword]) for keyword in inputs))

    like = hidden_blueprint(jax.eval_shape(flax_model.init_weights, jax.random.key(0)), inputs, forward)
    torch_inputs = {keyword: torch.as_tensor(array) for keyword, array in inputs.items()}
    return Pair(getattr(diffusers, name)(**settings), torch_inputs, like)


def autoencoder(size: Size) -> Pair:
    dimensions = DIMENSIONS[size]
    settings = {
        "block_out_channels": (dimensions.width // 2, dimensions.width),
        "layers_per_block": dimensions.layers,
        "down_block_types": ("DownEncoderBlock2D",) * 2,
        "up_block_types": ("UpDecoderBlock2D",) * 2,
        "norm_num_groups": 4,
    }
    return build("AutoencoderKL", settings, {"sample": normal(2, 3, 2 * LATENT_SIZE, 2 * LATENT_SIZE)})


def downward_half(size: Size) -> Settings:
    """The settings that the U-Net and the ControlNet share. Their larger models are wider, and no deeper."""
    dimensions = DIMENSIONS[size]
    return {
        # Flax's norms always have 32 groups.
        "block_out_channels": (dimensions.width + 32, dimensions.width + 64),
        "layers_per_block": 1,
        "down_block_types": ("CrossAttnDownBlock2D", "DownBlock2D"),
        "cross_attention_dim": dimensions.hidden,
        "attention_head_dim": 4,
    }


def denoising_inputs(size: Size) -> dict[str, Any]:
    return {
        "sample": normal(2, 4, LATENT_SIZE, LATENT_SIZE),
        "timestep": np.array([3, 11]),
        "encoder_hidden_states": normal(2, 5, DIMENSIONS[size].hidden),
    }


def unet(size: Size) -> Pair:
    settings = downward_half(size) | {"up_block_types": ("UpBlock2D", "CrossAttnUpBlock2D")}
    return build("UNet2DConditionModel", settings, denoising_inputs(size))


def controlnet(size: Size) -> Pair:
    settings = downward_half(size) | {"conditioning_embedding_out_channels": (8, 8, 16, 16)}
    inputs = denoising_inputs(size) | {"controlnet_cond": normal(2, 3, 8 * LATENT_SIZE, 8 * LATENT_SIZE)}
    return build("ControlNetModel", settings, inputs)


def unet_as_flax_has_it(size: Size) -> Pair:
    """The U-Net, with PyTorch's attention blocks changed to compute what Flax's do."""
    pair = unet(size)
    for module in pair.torch_model.modules():
        if isinstance(module, GEGLU):
            module.gelu = partial(torch.nn.functional.gelu, approximate="tanh")
        if isinstance(module, diffusers.Transformer2DModel):
            module.norm.eps = 1e-5
    return pair


IN_ATTENTION_BLOCKS = "Flax has the tanh GELU for the exact one, and an epsilon of 1e-5 for 1e-6"
PORTS = [
    Port("AutoencoderKL", autoencoder),
    Port("ControlNetModel", controlnet, difference=IN_ATTENTION_BLOCKS),
    Port("UNet2DConditionModel", unet, difference=IN_ATTENTION_BLOCKS),
    Port("UNet2DConditionModel with Flax's GELU and epsilon", unet_as_flax_has_it),
]

if __name__ == "__main__":
    diffusers.logging.set_verbosity_error()
    main(PORTS)
