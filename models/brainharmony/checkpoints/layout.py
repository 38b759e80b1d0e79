"""The names and shapes of the authors' state dicts, for a model that has no checkpoint to serve as a template."""

from brainharmony.nn.encoder import Encoder
from brainharmony.nn.harmonizer import Classifier, Harmonizer
from brainharmony.nn.jepa import Jepa
from brainharmony.nn.network import Network
from brainharmony.nn.predictor import Predictor
from brainharmony.nn.t1_encoder import T1Encoder

Shapes = dict[str, tuple[int, ...]]
Saveable = Jepa | T1Encoder | Harmonizer | Classifier


def state_dict_shapes(model: Saveable) -> Shapes:
    if isinstance(model, Jepa):
        online = _encoder(model.encoder)
        shared = {f"predictor_{name}": shape for name, shape in online.items() if name.startswith("pos_embed.")}
        parts = {
            "encoder": online,
            "predictor": _predictor(model.predictor) | shared,
            "target_encoder": _encoder(model.target_encoder),
        }
        return {f"{part}.{name}": shape for part, shapes in parts.items() for name, shape in shapes.items()}
    width = model.width
    shapes: Shapes = {"cls_token": (1, 1, width), "pos_embed": (1, 1 + model.tokens, width)}
    if isinstance(model, T1Encoder):
        return shapes | _layers(model, {"patch_embed.proj": (width, 1, *model.patch_shape), "norm": (width,)})
    shapes |= dict.fromkeys(["latent_tokens", "enc_latent_token_positional_embedding"], (model.latents, width))
    weights: Shapes = {"pre_map": (width, model.input_width)} if model.input_width else {}
    weights["fc_norm" if isinstance(model, Classifier) and model.pooled else "norm"] = (width,)
    if isinstance(model, Classifier):
        widths = (width, *model.head_widths, model.classes)
        for number in range(1, len(widths)):
            weights[f"head.lin{number}" if model.head_widths else "head"] = (widths[number], widths[number - 1])
    return shapes | _layers(model, weights)


def _encoder(model: Encoder) -> Shapes:
    width, half = model.width, model.width // 2
    weights: Shapes = {"patch_embed.proj": (width, 1, 1, model.patch_size), "norm": (width,)}
    if model.geometry is not None:
        weights["pos_embed.grad_proj"] = (half, model.geometry.gradients.shape[1])
        weights["pos_embed.geo_harm_proj"] = (half, model.geometry.eigenmodes.shape[1])
        if model.predictor_width is not None:
            weights["pos_embed.decoder_pos_embed_proj"] = (model.predictor_width // 2, half)
    return _layers(model, weights) | ({"cls_token": (1, 1, width)} if model.class_token else {})


def _predictor(model: Predictor) -> Shapes:
    weights: Shapes = {
        "predictor_embed": (model.width, model.encoder_width),
        "predictor_norm": (model.width,),
        "predictor_proj": (model.encoder_width, model.width),
    }
    return _layers(model, weights, "predictor_blocks") | {"mask_token": (1, 1, model.width)}


def _layers(model: Network, weights: Shapes, blocks: str = "blocks") -> Shapes:
    """The weights and biases of these layers, and of the model's blocks."""
    width, hidden = model.width, model.mlp_width or 4 * model.width
    block: Shapes = {
        "norm1": (width,),
        "attn.qkv": (3 * width, width),
        "attn.proj": (width, width),
        "norm2": (width,),
        "mlp.fc1": (hidden, width),
        "mlp.fc2": (width, hidden),
    }
    weights = weights | {f"{blocks}.{at}.{name}": shape for at in range(model.depth) for name, shape in block.items()}
    shapes = {}
    for layer, shape in weights.items():
        shapes[f"{layer}.weight"] = shape
        if layer.replace("blocks.", "blocks_") not in model.without_bias:
            shapes[f"{layer}.bias"] = shape[:1]
    return shapes
