"""What PyTorch's operations showed about how a model uses its weights. Discovery reads its candidates from this.

    gate, up = F.linear(x, w, b).chunk(2, -1)       splits    w and b each have two parts along axis 0
    y = q(x), k(x), v(x)                            joins     [q.weight, k.weight, v.weight]
    y = x @ w + b1 + b2                             sums      [w, b1, b2]
    y = x * -torch.exp(a)                           formulas  exp(a) and -exp(a)
    y = batch_norm(conv(x))                         folds     the weight and the bias of one layer that does both

These are hints. They say what discovery tries, and no verdict rests on them. Names are those of the state dict.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

from fluximport.parity.formulas import Formula


class RecordedSplit(NamedTuple):
    """The parts in which a weight, or the result of its product, was taken along one of the weight's axes."""

    axis: int
    sizes: tuple[int, ...]
    groups: int
    """How many times the parts take turns, as queries, keys and values may do head by head."""
    order_of_use: tuple[int, ...]
    """The numbers of the parts, in the order in which the model first computed with them."""


class SumTerm(NamedTuple):
    """A term of a sum: a run of a vector's entries, or of the output features of a matrix."""

    name: str
    start: int
    stop: int


class Fold(NamedTuple):
    """A layer and the scale and shift of each feature that follow it, as one layer."""

    weight: Formula
    bias: Formula | None


@dataclass
class WeightUses:
    splits: dict[str, list[RecordedSplit]] = field(default_factory=dict)
    joins: list[list[str]] = field(default_factory=list)
    """The weights that were applied to one input or concatenated, in the order in which their results were used."""
    sums: list[list[SumTerm]] = field(default_factory=list)
    """In each sum, a matrix is followed by the vectors that were added to its product first."""
    formulas: list[Formula] = field(default_factory=list)
    """What was computed from weights alone."""
    folds: dict[str, Fold] = field(default_factory=dict)
    """By the name of the layer's weight."""
    norm_formulas: list[Formula] = field(default_factory=list)
    """The one scale and the one shift that each batch norm amounts to."""
