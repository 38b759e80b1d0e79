"""Import PyTorch and safetensors checkpoints into JAX and Flax, without PyTorch."""

import importlib
from typing import TYPE_CHECKING

from fluximport.dependencies import explaining_imports

__version__ = "0.2.0"

# Each name is imported on first use, so that a call loads only what it needs: reading a file or recording in PyTorch
# loads no JAX, and an import by rules loads no Flax.
_NAMES_BY_MODULE = {
    "checkpoint": ["Checkpoint", "open_checkpoint", "read_latent", "read_state_dict"],
    "discovery": ["Discovery", "discover_rules"],
    "errors": ["CheckpointError", "FluxImportError", "RuleError"],
    "exporting": ["export_adapter", "export_state_dict", "export_torch_ckpt"],
    "formats.latent": ["write_latent"],
    "loading.importer": ["import_torch_ckpt", "plan_import"],
    "loading.plan": ["Plan"],
    "loading.saved_params": ["load_params"],
    "optimizers": ["import_optimizer_state"],
    "parity.compare": ["compare_traces"],
    "parity.record.flax_recorder": ["record_flax"],
    "parity.record.torch_recorder": ["record_torch"],
    "parity.report": ["Report"],
    "parity.trace": ["Trace"],
    "rules.auxiliary.rules": ["lora", "quantized"],
    "rules.edits": ["edit", "skip", "tie"],
    "rules.expectations": ["expect_head_size"],
    "rules.fusion": ["add", "concat", "split"],
    "rules.layers.attention": ["attention"],
    "rules.layers.conv": ["conv", "conv_transpose", "patch_embed"],
    "rules.layers.custom": ["layer", "param"],
    "rules.layers.embedding": ["embedding"],
    "rules.layers.linear": ["linear"],
    "rules.layers.norm": ["batch_norm", "norm"],
    "rules.layers.recurrent": ["gru", "lstm"],
    "rules.moves": ["fresh", "rename", "stack"],
    "rules.reparametrizations": ["weight_norm"],
    "rules.rule": ["Rule"],
    "rules.steps.affine": ["offset", "scale"],
    "rules.steps.apply": ["apply"],
    "rules.steps.layout": ["rearrange"],
    "rules.steps.resize": ["pad", "take"],
    "rules.steps.step": ["Step", "flip", "reshape", "transpose"],
    "saving": ["save_params"],
    "targets": ["blueprint"],
    "verification": ["Verdict", "verify_rules"],
}
_MODULE_OF = {name: module for module, names in _NAMES_BY_MODULE.items() for name in names}

if TYPE_CHECKING:
    # Type checkers and editors run no code, so they need the same names as statements.
    from fluximport.checkpoint import Checkpoint as Checkpoint
    from fluximport.checkpoint import open_checkpoint as open_checkpoint
    from fluximport.checkpoint import read_latent as read_latent
    from fluximport.checkpoint import read_state_dict as read_state_dict
    from fluximport.discovery import Discovery as Discovery
    from fluximport.discovery import discover_rules as discover_rules
    from fluximport.errors import CheckpointError as CheckpointError
    from fluximport.errors import FluxImportError as FluxImportError
    from fluximport.errors import RuleError as RuleError
    from fluximport.exporting import export_adapter as export_adapter
    from fluximport.exporting import export_state_dict as export_state_dict
    from fluximport.exporting import export_torch_ckpt as export_torch_ckpt
    from fluximport.formats.latent import write_latent as write_latent
    from fluximport.loading.importer import import_torch_ckpt as import_torch_ckpt
    from fluximport.loading.importer import plan_import as plan_import
    from fluximport.loading.plan import Plan as Plan
    from fluximport.loading.saved_params import load_params as load_params
    from fluximport.optimizers import import_optimizer_state as import_optimizer_state
    from fluximport.parity.compare import compare_traces as compare_traces
    from fluximport.parity.record.flax_recorder import record_flax as record_flax
    from fluximport.parity.record.torch_recorder import record_torch as record_torch
    from fluximport.parity.report import Report as Report
    from fluximport.parity.trace import Trace as Trace
    from fluximport.rules.auxiliary.rules import lora as lora
    from fluximport.rules.auxiliary.rules import quantized as quantized
    from fluximport.rules.edits import edit as edit
    from fluximport.rules.edits import skip as skip
    from fluximport.rules.edits import tie as tie
    from fluximport.rules.expectations import expect_head_size as expect_head_size
    from fluximport.rules.fusion import add as add
    from fluximport.rules.fusion import concat as concat
    from fluximport.rules.fusion import split as split
    from fluximport.rules.layers.attention import attention as attention
    from fluximport.rules.layers.conv import conv as conv
    from fluximport.rules.layers.conv import conv_transpose as conv_transpose
    from fluximport.rules.layers.conv import patch_embed as patch_embed
    from fluximport.rules.layers.custom import layer as layer
    from fluximport.rules.layers.custom import param as param
    from fluximport.rules.layers.embedding import embedding as embedding
    from fluximport.rules.layers.linear import linear as linear
    from fluximport.rules.layers.norm import batch_norm as batch_norm
    from fluximport.rules.layers.norm import norm as norm
    from fluximport.rules.layers.recurrent import gru as gru
    from fluximport.rules.layers.recurrent import lstm as lstm
    from fluximport.rules.moves import fresh as fresh
    from fluximport.rules.moves import rename as rename
    from fluximport.rules.moves import stack as stack
    from fluximport.rules.reparametrizations import weight_norm as weight_norm
    from fluximport.rules.rule import Rule as Rule
    from fluximport.rules.steps.affine import offset as offset
    from fluximport.rules.steps.affine import scale as scale
    from fluximport.rules.steps.apply import apply as apply
    from fluximport.rules.steps.layout import rearrange as rearrange
    from fluximport.rules.steps.resize import pad as pad
    from fluximport.rules.steps.resize import take as take
    from fluximport.rules.steps.step import Step as Step
    from fluximport.rules.steps.step import flip as flip
    from fluximport.rules.steps.step import reshape as reshape
    from fluximport.rules.steps.step import transpose as transpose
    from fluximport.saving import save_params as save_params
    from fluximport.targets import blueprint as blueprint
    from fluximport.verification import Verdict as Verdict
    from fluximport.verification import verify_rules as verify_rules
else:
    __all__ = sorted(_MODULE_OF)

    def __getattr__(name):
        if name not in _MODULE_OF:
            raise AttributeError(f"module 'fluximport' has no attribute {name!r}")
        with explaining_imports():
            module = importlib.import_module(f"fluximport.{_MODULE_OF[name]}")
        value = globals()[name] = getattr(module, name)
        return value

    def __dir__():
        return list(__all__)
