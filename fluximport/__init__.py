"""Import PyTorch and safetensors checkpoints into JAX and Flax, without PyTorch."""

import importlib
from typing import TYPE_CHECKING

from fluximport.errors import CheckpointError, FluxImportError, RuleError

if TYPE_CHECKING:
    from fluximport.checkpoint import Checkpoint, open_checkpoint, read_latent, read_state_dict
    from fluximport.discovery import Discovery, discover_rules
    from fluximport.exporting import export_adapter, export_torch_ckpt
    from fluximport.formats.latent import write_latent
    from fluximport.loading import Plan, import_torch_ckpt, load_params, plan_import
    from fluximport.optimizers import import_optimizer_state
    from fluximport.parity.compare import compare_traces
    from fluximport.parity.record.flax_recorder import record_flax
    from fluximport.parity.record.torch_recorder import record_torch
    from fluximport.parity.report import Report
    from fluximport.parity.trace import Trace
    from fluximport.rules import (
        Rule,
        Step,
        add,
        apply,
        attention,
        batch_norm,
        concat,
        conv,
        conv_transpose,
        edit,
        embedding,
        expect_head_size,
        flip,
        fresh,
        gru,
        layer,
        linear,
        lora,
        lstm,
        norm,
        offset,
        pad,
        param,
        patch_embed,
        quantized,
        rearrange,
        rename,
        reshape,
        scale,
        skip,
        split,
        stack,
        take,
        tie,
        transpose,
        weight_norm,
    )
    from fluximport.saving import save_params
    from fluximport.targets import blueprint

__version__ = "0.2.0"

# Names are imported on first use, so that reading a file or recording in PyTorch never loads JAX.
# Those not listed here are rules and steps.
_EXPORTS = {
    "fluximport.discovery": ["Discovery", "discover_rules"],
    "fluximport.exporting": ["export_adapter", "export_torch_ckpt"],
    "fluximport.checkpoint": ["Checkpoint", "open_checkpoint", "read_latent", "read_state_dict"],
    "fluximport.formats.latent": ["write_latent"],
    "fluximport.loading": ["Plan", "import_torch_ckpt", "load_params", "plan_import"],
    "fluximport.optimizers": ["import_optimizer_state"],
    "fluximport.parity.compare": ["compare_traces"],
    "fluximport.parity.record.flax_recorder": ["record_flax"],
    "fluximport.parity.report": ["Report"],
    "fluximport.parity.record.torch_recorder": ["record_torch"],
    "fluximport.parity.trace": ["Trace"],
    "fluximport.saving": ["save_params"],
    "fluximport.targets": ["blueprint"],
}
_HOMES = {name: module for module, names in _EXPORTS.items() for name in names}

__all__ = [
    "Checkpoint",
    "CheckpointError",
    "Discovery",
    "FluxImportError",
    "Plan",
    "Report",
    "Rule",
    "RuleError",
    "Step",
    "Trace",
    "add",
    "apply",
    "attention",
    "batch_norm",
    "blueprint",
    "compare_traces",
    "concat",
    "conv",
    "conv_transpose",
    "discover_rules",
    "edit",
    "embedding",
    "expect_head_size",
    "export_adapter",
    "export_torch_ckpt",
    "flip",
    "fresh",
    "gru",
    "import_optimizer_state",
    "import_torch_ckpt",
    "layer",
    "linear",
    "load_params",
    "lora",
    "lstm",
    "norm",
    "offset",
    "open_checkpoint",
    "pad",
    "param",
    "patch_embed",
    "plan_import",
    "quantized",
    "read_latent",
    "read_state_dict",
    "rearrange",
    "record_flax",
    "record_torch",
    "rename",
    "reshape",
    "save_params",
    "scale",
    "skip",
    "split",
    "stack",
    "take",
    "tie",
    "transpose",
    "weight_norm",
    "write_latent",
]

if not TYPE_CHECKING:

    def __getattr__(name):
        if name not in __all__:
            raise AttributeError(f"module 'fluximport' has no attribute {name!r}")
        value = globals()[name] = getattr(importlib.import_module(_HOMES.get(name, "fluximport.rules")), name)
        return value

    def __dir__():
        return list(__all__)
