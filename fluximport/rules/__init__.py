"""The rule engine: from a checkpoint's names and shapes to the leaves of a model."""

from fluximport.rules.edits import skip, tie, weight_norm
from fluximport.rules.fusion import concat, split
from fluximport.rules.layers.attention import attention
from fluximport.rules.layers.basic import (
    batch_norm,
    conv,
    conv_transpose,
    embedding,
    layer,
    linear,
    norm,
    param,
    patch_embed,
)
from fluximport.rules.layers.recurrent import gru, lstm
from fluximport.rules.moves import fresh, rename, stack
from fluximport.rules.rule import Rule
from fluximport.rules.steps.apply import apply
from fluximport.rules.steps.layout import rearrange
from fluximport.rules.steps.resize import pad, take
from fluximport.rules.steps.step import Step, flip, reshape, transpose

__all__ = [
    "Rule",
    "Step",
    "apply",
    "attention",
    "batch_norm",
    "concat",
    "conv",
    "conv_transpose",
    "embedding",
    "flip",
    "fresh",
    "gru",
    "layer",
    "linear",
    "lstm",
    "norm",
    "pad",
    "param",
    "patch_embed",
    "rearrange",
    "rename",
    "reshape",
    "skip",
    "split",
    "stack",
    "take",
    "tie",
    "transpose",
    "weight_norm",
]
