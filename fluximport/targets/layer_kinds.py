"""Which of Flax's layers is which kind."""

from collections.abc import Sequence
from typing import Any

from flax import linen, nnx

from fluximport.rules.model import Kind, Layer

_KINDS: dict[Kind, tuple[type, ...]] = {
    Kind.LINEAR: (linen.Dense, linen.DenseGeneral, nnx.Linear, nnx.LinearGeneral),
    Kind.EINSUM: (linen.Einsum, nnx.Einsum),
    Kind.CONV: (linen.Conv, nnx.Conv),
    Kind.CONV_TRANSPOSE: (linen.ConvTranspose, nnx.ConvTranspose),
    Kind.EMBEDDING: (linen.Embed, nnx.Embed),
    Kind.NORM: tuple(
        getattr(api, name) for api in (linen, nnx) for name in ("LayerNorm", "RMSNorm", "GroupNorm", "InstanceNorm")
    ),
    Kind.BATCH_NORM: (linen.BatchNorm, nnx.BatchNorm),
    Kind.PRELU: (linen.PReLU, nnx.PReLU),
    Kind.ATTENTION: (linen.MultiHeadDotProductAttention, nnx.MultiHeadAttention),
    Kind.LSTM: (linen.LSTMCell, linen.OptimizedLSTMCell, nnx.LSTMCell, nnx.OptimizedLSTMCell),
    Kind.GRU: (linen.GRUCell, nnx.GRUCell),
    Kind.WEIGHT_NORM: (nnx.WeightNorm,),
}
_KIND_OF_CLASS = {cls: kind for kind, classes in _KINDS.items() for cls in classes}


def describe(module: Any) -> Layer | None:
    """The layer that a linen or NNX module is, or None for a module that Flax does not provide."""
    kind = next((_KIND_OF_CLASS[cls] for cls in type(module).__mro__ if cls in _KIND_OF_CLASS), None)
    if isinstance(module, linen.DenseGeneral | nnx.LinearGeneral):
        has_batch_axes = module.batch_dims if isinstance(module, linen.DenseGeneral) else module.batch_axis
        input_axes = len(module.axis) if isinstance(module.axis, Sequence) else 1
        return Layer(Kind.LINEAR, input_axes=0 if has_batch_axes else input_axes)
    if kind is Kind.EINSUM:
        return Layer(kind, equation=module.einsum_str or "")
    if kind is Kind.CONV_TRANSPOSE:
        return Layer(kind, transpose_kernel=module.transpose_kernel)
    return None if kind is None else Layer(kind)


def backward_cell(module: Any) -> Any:
    """The cell that a recurrent wrapper runs from the end of the sequence, or None."""
    if isinstance(module, linen.Bidirectional | nnx.Bidirectional):
        return getattr(module.backward_rnn, "cell", None)
    return module.cell if isinstance(module, linen.RNN | nnx.RNN) and module.reverse else None
