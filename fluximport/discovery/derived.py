"""The functions of tensors that a port may store in their place, as tensors that the search can choose.

PyTorch ran `-exp(A_log)`, so the search is offered `A_log_negative`. It ran `bn(conv(x))`, so the search is offered
`conv.folded.weight` and `conv.folded.bias`. If it takes one, the rule `fx.derive` makes that tensor under that name.
"""

from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

from fluximport.parity.formulas import TENSOR, Formula
from fluximport.parity.weight_uses import WeightUses
from fluximport.patterns import join

LEAF = "{leaf}"
"""Stands for the leaf in an inverse. No tensor that discovery uses has braces in its name."""


class DerivedFrom(Enum):
    FUNCTION = auto()
    """PyTorch computed it from weights alone."""
    FOLD = auto()
    """It is the weight or the bias of a layer with the following norm or scale folded in."""
    BATCH_NORM = auto()
    """It is the one scale or the one shift that a batch norm amounts to."""


@dataclass(frozen=True)
class DerivedTensor:
    """A function of the checkpoint's tensors, by their names in the checkpoint."""

    formula: Formula
    origin: DerivedFrom
    anchor: str
    """The tensor whose module it belongs to."""


def function_of(formula: Formula, names: Sequence[str]) -> Callable[..., Any]:
    """A formula as a function of the arrays for these names."""
    return lambda *arrays: formula.compute(dict(zip(names, arrays, strict=True)))


def derived_tensors(
    uses: WeightUses, in_file: Mapping[str, str], used_names: Container[str]
) -> dict[str, DerivedTensor]:
    """Each recorded function whose tensors the checkpoint has, under a new name.

    `in_file` has the checkpoint's name for each recorded tensor that may be used.
    """
    found: dict[str, DerivedTensor] = {}
    for formula, origin, anchor, leaf in _recorded(uses):
        if not in_file.keys() >= {anchor, *formula.tensors} or _has_plainer_rule(formula):
            continue
        anchor = in_file[anchor]
        if origin is DerivedFrom.FOLD:
            name = join(anchor.removesuffix(".weight"), f"folded.{leaf}")
        else:
            name = f"{anchor}_{leaf}"
        while name in found or name in used_names:
            name += "_"
        found[name] = DerivedTensor(formula.renamed(in_file), origin, anchor)
    return found


def _recorded(uses: WeightUses) -> Iterator[tuple[Formula, DerivedFrom, str, str]]:
    """Each formula with its origin, its anchor, and a word for its name."""
    for formula in uses.formulas:
        yield formula, DerivedFrom.FUNCTION, formula.tensors[0], formula.operation
    for formula in uses.norm_formulas:
        yield formula, DerivedFrom.BATCH_NORM, formula.tensors[0], "folded"
    for name, fold in uses.folds.items():
        yield fold.weight, DerivedFrom.FOLD, name, "weight"
        if fold.bias is not None:
            yield fold.bias, DerivedFrom.FOLD, name, "bias"


def _has_plainer_rule(formula: Formula) -> bool:
    """Whether the search finds the formula anyway: as a tensor, or as one with an offset of 1."""
    if formula.operation == TENSOR:
        return True
    numbers = [argument for argument in formula.arguments if isinstance(argument, float)]
    if numbers == [1.0] and formula.length == 2:
        return formula.operation == "add" or (formula.operation == "subtract" and formula.arguments[1] == 1)
    return False
