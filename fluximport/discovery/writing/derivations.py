"""The rules that make a function of the checkpoint's tensors, with the inverse that an export needs.

fx.derive(["A_log"], "A_log_negative", lambda a: -np.exp(a), inverse=lambda leaf, a: np.log(-leaf))
"""

import string
from collections.abc import Iterator, Sequence, Set
from typing import Any

from fluximport.discovery.derived import LEAF, function_of
from fluximport.discovery.inventory import Inventory, Tensor
from fluximport.discovery.writing.lines import Line, NameAt
from fluximport.parity.formulas import TENSOR, Formula
from fluximport.rules.calls import Expression

_CHECK_NUMBERS = "The numbers in this function may depend on the model's size, so shape= refuses any other."


def derive_lines(inventory: Inventory, used: Set[str]) -> Iterator[Line]:
    """A rule for each derived tensor that is used."""
    for tensor in inventory.tensors.values():
        if tensor.derived is not None and tensor.name in used:
            yield _derive_line(tensor, tensor.derived.formula, inventory)


def _derive_line(tensor: Tensor, formula: Formula, inventory: Inventory) -> Line:
    names = formula.tensors
    options: dict[str, Any] = {}
    if inverses := _inverses(tensor, formula, inventory):
        # The outermost is the likeliest to have a value for any leaf: `softplus(a) * b` is solved for `b`.
        solved = min(inverses, key=lambda name: _distance(formula, name))
        names = [solved, *(name for name in names if name != solved)]
        options["inverse"] = _lambda(inverses[solved], [LEAF, *names])
    if formula.holds_setting:
        options["shape"] = list(inventory.tensors[names[0]].piece.shape)
    arguments = ([NameAt(position) for position in range(len(names))], NameAt(len(names)), _lambda(formula, names))
    comment = _CHECK_NUMBERS if formula.holds_setting else ""
    return Line("derive", (*names, tensor.name), arguments, options, comment)


def _inverses(tensor: Tensor, formula: Formula, inventory: Inventory) -> dict[str, Formula]:
    """The formula solved for each tensor that can hold any leaf, which takes as many elements as the leaf has."""
    inverses = {}
    for name in formula.tensors:
        can_hold_leaf = formula.mentions.count(name) == 1 and inventory.tensors[name].size == tensor.size
        if can_hold_leaf and (inverse := formula.solved_for(name, Formula.of(TENSOR, LEAF))):
            inverses[name] = inverse
    return inverses


def _distance(formula: Formula, name: str) -> int:
    """How many operations lie between a tensor and the formula's result."""
    return min((1 + _distance(operand, name) for operand in formula.operands if name in operand.mentions), default=0)


def _lambda(formula: Formula, names: Sequence[str]) -> Expression:
    """The formula as a function of these tensors. A checkpoint's names never become Python, so each gets a letter."""
    letters = iter(string.ascii_letters)
    variables = {name: "leaf" if name == LEAF else next(letters) for name in names}
    return Expression(f"lambda {', '.join(variables.values())}: {formula.text(variables)}", function_of(formula, names))
