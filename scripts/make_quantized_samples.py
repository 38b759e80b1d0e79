"""Write quantized test samples with the libraries that own the formats, each beside that library's dense result.

The libraries are no dependency of the tests. Install them apart, and run this from the repository's root:

    pip install --no-deps --target /tmp/owners compressed-tensors loguru bitsandbytes auto-gptq
    PYTHONPATH=/tmp/owners python scripts/make_quantized_samples.py
"""

import importlib.util
import json
import runpy
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

FOLDER = Path("tests/checkpoint/samples/quantized")
Tensors = dict[str, torch.Tensor]


def save(name: str, quantization: dict[str, Any], stored: Tensors, dense: Tensors) -> None:
    (folder := FOLDER / name).mkdir(exist_ok=True)
    config = {"torch_dtype": "bfloat16", "quantization_config": quantization}
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")
    save_file({key: tensor.detach().contiguous() for key, tensor in stored.items()}, folder / "model.safetensors")
    save_file({key: t.detach().float().contiguous() for key, t in dense.items()}, folder / "expected.safetensors")


def compressed_tensors(name: str, modules: dict[str, torch.nn.Module], groups: list[Any], ignore: list[str]) -> None:
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config

    config = QuantizationConfig(
        config_groups={
            f"group_{at}": {"targets": targets, "format": form, "weights": weights}
            for at, (targets, form, weights) in enumerate(groups)
        },
        ignore=ignore,
        format="mixed-precision",
    )
    model = torch.nn.ModuleDict(modules)
    apply_quantization_config(model, config, show_progress=False)
    stored, dense = {}, {}
    for key, module in modules.items():
        state = {role: tensor.detach() for role, tensor in module.state_dict().items()}
        weight = state["weight"] = torch.randn_like(state["weight"])
        if scheme := getattr(module, "quantization_scheme", None):
            shape, is_mx = state["weight_scale"].shape, "mxfp4" in scheme.format
            state["weight_scale"] = 2.0 ** torch.randint(-3, 1, shape) if is_mx else 0.1 + torch.rand(shape)
            if not scheme.weights.symmetric:
                state["weight_zero_point"] = torch.randint(-2, 2, shape, dtype=torch.int8)
            compressor = BaseCompressor.get_value_from_registry(getattr(scheme.format, "value", scheme.format))
            state = compressor.compress(state, scheme)
            weight = compressor.decompress(state, scheme)["weight"]
        stored |= {f"{key}.{role}": tensor for role, tensor in state.items()}
        dense[f"{key}.weight"] = weight
    save(name, config.model_dump(mode="json") | {"quantization_status": "compressed"}, stored, dense)


def gptq_layer_class(file: str) -> Any:
    """The package itself does not import beside a recent transformers, but this file of it does."""
    spec = importlib.util.find_spec("auto_gptq")
    assert spec is not None and spec.origin is not None
    return runpy.run_path(str(Path(spec.origin).parent / "nn_modules/qlinear" / file))["QuantLinear"]


def gptq(name: str, bits: int, group_size: int, *, desc_act: bool = False) -> None:
    inputs, outputs = 160, 32
    # The library's default layer wraps a zero point of 0, but takes neither reordered nor partial groups.
    is_plain = not desc_act and inputs % group_size == 0
    layer_class = gptq_layer_class("qlinear_cuda_old.py" if is_plain else "qlinear_cuda.py")
    layer = layer_class(bits, group_size, inputs, outputs, bias=False)
    groups = layer.g_idx[torch.randperm(inputs)] if desc_act else layer.g_idx
    scales = (0.1 + torch.rand(outputs, len(layer.scales))).bfloat16().float()
    zeros = torch.randint(1, 1 << bits, scales.shape).float()
    if is_plain:
        # Packing a zero of 0 overwrites the fields above it, so only the last of a word can have one.
        zeros[-1] = 0
    linear = torch.nn.Linear(inputs, outputs, bias=False)
    linear.weight.data = (torch.randint(0, 1 << bits, (outputs, inputs)) - zeros[:, groups]) * scales[:, groups]
    layer.pack(linear, scales, zeros, groups)
    dense = layer(torch.eye(inputs)).T
    stored = layer.state_dict() | {"scales": layer.scales.bfloat16()}
    config = {"quant_method": "gptq", "bits": bits, "group_size": group_size, "desc_act": desc_act, "sym": False}
    save(name, config, {f"fc.{role}": tensor for role, tensor in stored.items()}, {"fc.weight": dense})


def bitsandbytes(name: str) -> None:
    from bitsandbytes import functional

    cases: dict[str, tuple[tuple[int, int], dict[str, Any]]] = {
        "odd": ((33, 35), {}),
        "crossing": ((24, 40), {"blocksize": 128, "compress_statistics": True}),
        "float_storage": ((16, 64), {"quant_storage": torch.bfloat16}),
    }
    stored, dense = {}, {}
    for key, (shape, options) in cases.items():
        codes, state = functional.quantize_4bit(torch.randn(shape), quant_type="nf4", **options)
        stored[f"{key}.weight"] = codes
        stored |= {f"{key}.weight.{role}": tensor.clone() for role, tensor in state.as_dict(packed=True).items()}
        dense[f"{key}.weight"] = functional.dequantize_4bit(codes, state)
    save(name, {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}, stored, dense)


def fp8(name: str, block: list[int] | None, cases: dict[str, tuple[tuple[int, ...], torch.Tensor]]) -> None:
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    stored, dense = {}, {}
    for key, (shape, scales) in cases.items():
        stored[key], stored[f"{key}_scale_inv"] = (50 * torch.randn(shape)).to(torch.float8_e4m3fn), scales
        dense[key] = Fp8Dequantize(None)._dequantize_one(stored[key], scales, torch.float32)
    save(name, {"quant_method": "fp8", "weight_block_size": block}, stored, dense)


def main() -> None:
    torch.manual_seed(0)

    def linear(outputs: int, inputs: int) -> torch.nn.Module:
        return torch.nn.Linear(inputs, outputs, bias=False)

    def ints(bits: int, strategy: str, **more: Any) -> dict[str, Any]:
        return {"type": "int", "num_bits": bits, "strategy": strategy, **more}

    packed = "pack-quantized"
    blocks = {"type": "float", "num_bits": 8, "strategy": "block", "block_structure": [16, 32]}
    mxfp4 = {"type": "float", "num_bits": 4, "strategy": "group", "group_size": 32, "scale_dtype": torch.uint8}
    names = ("q_proj", "k_proj", "v_proj", "up", "down", "gate", "router", "lm_head")
    shapes = ((40, 72), (13, 35), (8, 24), (12, 64), (8, 64), (10, 64), (4, 8), (4, 8))
    modules = {name: linear(*shape) for name, shape in zip(names, shapes, strict=True)}
    groups = [
        (["Linear"], packed, ints(2, "group", group_size=16, symmetric=False)),
        (["Embedding"], packed, ints(8, "tensor", symmetric=False)),
        (["re:.*_proj"], "float-quantized", blocks),
        (["k_proj"], packed, ints(4, "channel", symmetric=False)),
        (["v_proj"], "int-quantized", ints(8, "channel", symmetric=False)),
        (["down"], "mxfp4-pack-quantized", mxfp4),
        (["gate"], "naive-quantized", ints(4, "group", group_size=32)),
    ]
    compressed_tensors("ct_mixed", modules | {"embed": torch.nn.Embedding(9, 10)}, groups, ["lm_head", "re:rout.*"])
    gptq("gptq_int2_partial_group", 2, 64)
    gptq("gptq_int4_zero_of_zero", 4, 32)
    gptq("gptq_int4_one_group", 4, -1, desc_act=True)
    gptq("gptq_int8_desc_act", 8, 64, desc_act=True)
    bitsandbytes("bnb_nf4_odd")
    fp8("fp8_tensor", None, {"fc.weight": ((12, 20), torch.rand(())), "up": ((3, 8, 8), torch.rand(3, 1, 1))})
    exponents = (2.0 ** torch.randint(-9, 0, (2, 2))).to(torch.float8_e8m0fnu)
    experts = {"experts.down_proj": ((3, 16, 32), torch.rand(3, 2, 2).bfloat16()), "fc.weight": ((16, 32), exponents)}
    fp8("fp8_experts", [8, 16], experts)


if __name__ == "__main__":
    main()
