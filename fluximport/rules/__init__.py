"""The rule engine: from a checkpoint's names and shapes to the leaves of a model."""

from fluximport.rules.apart.rules import lora, quantized
from fluximport.rules.edits import skip, tie
from fluximport.rules.expectations import expect_head_size
from fluximport.rules.fusion import add, concat, split
from fluximport.rules.layers.attention import attention
from fluximport.rules.layers.conv import conv, conv_transpose, patch_embed
from fluximport.rules.layers.custom import layer, param
from fluximport.rules.layers.embedding import embedding
from fluximport.rules.layers.linear import linear
from fluximport.rules.layers.norm import batch_norm, norm
from fluximport.rules.layers.recurrent import gru, lstm
from fluximport.rules.moves import fresh, rename, stack
from fluximport.rules.reparametrizations import weight_norm
from fluximport.rules.rule import Rule
from fluximport.rules.steps.affine import offset, scale
from fluximport.rules.steps.apply import apply
from fluximport.rules.steps.layout import rearrange
from fluximport.rules.steps.resize import pad, take
from fluximport.rules.steps.step import Step, flip, reshape, transpose
from fluximport.rules.tensor_edit import edit

__all__ = [
    "Rule",
    "Step",
    "add",
    "apply",
    "attention",
    "batch_norm",
    "concat",
    "conv",
    "conv_transpose",
    "edit",
    "embedding",
    "expect_head_size",
    "flip",
    "fresh",
    "gru",
    "layer",
    "linear",
    "lora",
    "lstm",
    "norm",
    "offset",
    "pad",
    "param",
    "patch_embed",
    "quantized",
    "rearrange",
    "rename",
    "reshape",
    "scale",
    "skip",
    "split",
    "stack",
    "take",
    "tie",
    "transpose",
    "weight_norm",
]
