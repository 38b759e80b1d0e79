"""Giving a name to each position in `param_groups`, without ever choosing between two readings.

PyTorch stores optimizer state by position. A group lists its parameters in the model's order, so its shapes are a
subsequence of the state dict's:

    state dict     a.weight [4, 3]    a.bias [4]    b.weight [2, 4]    b.bias [2]
    a group        [4, 3]                           [2, 4]

Each position is matched once as early as it fits, and once as late. Where both give one name, no other reading exists.
"""

import re
from collections.abc import Mapping, Sequence

from fluximport.errors import RuleError
from fluximport.optimizers.torch_state import Parameter
from fluximport.patterns import numbers_in
from fluximport.rules.layers.norm import STATISTICS
from fluximport.tensors import LazyTensor, is_floating
from fluximport.text import format_shape, listing, printable

HOW_TO_NAME = (
    "Pass names=, the parameters' names in param_groups order. In PyTorch: "
    "name = {p: n for n, p in model.named_parameters()}; "
    "[name[p] for group in optimizer.param_groups for p in group['params']]"
)
_BLOCK_NUMBER = re.compile(r"(?<![^.])[0-9]{1,9}(?![^.])")


def check_names(
    parameters: Sequence[Parameter], names: Sequence[str | None], tensors: Mapping[str, LazyTensor], source: str
) -> None:
    problems = []
    for at, (parameter, name) in enumerate(zip(parameters, names, strict=True)):
        if name is None or parameter.shape is None:
            continue
        if name not in tensors:
            problems.append(f"position {at} is named {name}, and the file has no such tensor")
        elif tensors[name].shape != parameter.shape:
            found, wanted = format_shape(tensors[name].shape), format_shape(parameter.shape)
            problems.append(f"position {at} has the shape {wanted}, and {name} has {found}")
    if len(known := [name for name in names if name is not None]) != len(set(known)):
        problems.append("a name stands at two positions")
    if problems:
        raise RuleError(f"{source}: the names do not fit its optimizer state: {listing(problems, 4)}. {HOW_TO_NAME}")


def names_from_order(
    parameters: Sequence[Parameter], tensors: Mapping[str, LazyTensor], source: str
) -> list[str | None]:
    """Read each group as a subsequence of the state dict, and accept only what every such reading agrees on."""
    candidates = _candidates(tensors)
    names = _only_reading(parameters, candidates, tensors, source)
    # Groups are made by hand, and a recipe that is often copied sorts each by name.
    if len({parameter.group for parameter in parameters}) > 1:
        try:
            others = _only_reading(parameters, sorted(candidates), tensors, source)
        except RuleError:
            return names
        for at, (name, other) in enumerate(zip(names, others, strict=True)):
            if name != other and parameters[at].moments:
                raise _unsettled(f"position {at} could be {name} or, if its groups are sorted by name, {other}", source)
    return names


def names_from_shapes(
    parameters: Sequence[Parameter], tensors: Mapping[str, LazyTensor], source: str
) -> list[str | None]:
    """Name each position by its shape, where the weights' file has lost the model's order.

    Several of one shape are settled only if they are the same parameter of numbered blocks, all in one group.
    """
    positions: dict[tuple[int, ...], list[int]] = {}
    for at, parameter in enumerate(parameters):
        if parameter.shape is not None:
            positions.setdefault(parameter.shape, []).append(at)
    names: dict[int, str] = {}
    candidates = _candidates(tensors)
    for shape, places in positions.items():
        fitting = sorted(name for name in candidates if tensors[name].shape == shape)
        in_order = sorted(fitting, key=numbers_in)
        is_one_series = len({_BLOCK_NUMBER.sub("0", name) for name in fitting}) == 1
        is_one_group = len({parameters[at].group for at in places}) == 1
        # A group may also be sorted by name, which puts block 10 before block 2.
        if not (len(fitting) == len(places) and is_one_series and is_one_group and fitting == in_order):
            could_be = f"any of {listing(fitting, 4)}" if fitting else "none of them"
            doubt = f"its weights are not in the model's order, so position {places[0]} could be {could_be}"
            raise _unsettled(doubt, source)
        names |= zip(places, fitting, strict=True)
    return [names.get(at) for at in range(len(parameters))]


def _candidates(tensors: Mapping[str, LazyTensor]) -> list[str]:
    """The names that may be parameters, and of tied ones the first."""
    first_names = {tensor.identity: name for name, tensor in reversed(list(tensors.items()))}
    return [
        name
        for name, tensor in tensors.items()
        if first_names[tensor.identity] == name and is_floating(tensor.dtype) and not name.endswith(tuple(STATISTICS))
    ]


def _unsettled(doubt: str, source: str) -> RuleError:
    return RuleError(f"{source}: PyTorch stores optimizer state by position, and {printable(doubt)}. {HOW_TO_NAME}")


def _only_reading(
    parameters: Sequence[Parameter], candidates: Sequence[str], tensors: Mapping[str, LazyTensor], source: str
) -> list[str | None]:
    """The names, if each group lists its parameters in the order of `candidates`."""
    groups: dict[int, list[int]] = {}
    for at, parameter in enumerate(parameters):
        groups.setdefault(parameter.group, []).append(at)
    owners: dict[str, int] = {}

    def fit(positions: Sequence[int], order: Sequence[str]) -> dict[int, str]:
        """The earliest place for each position."""
        remaining = iter(order)
        found = {}
        for at in positions:
            fitting = (
                n for n in remaining if parameters[at].shape in (None, tensors[n].shape) and owners.get(n, at) == at
            )
            if (name := next(fitting, None)) is None:
                raise RuleError(
                    f"{source}: its optimizer's parameters do not follow the order of its state dict. {HOW_TO_NAME}"
                )
            found[at] = name
        return found

    while True:
        settled, doubts = len(owners), []
        for positions in groups.values():
            earliest, latest = fit(positions, candidates), fit(positions[::-1], candidates[::-1])
            for at in positions:
                if earliest[at] == latest[at]:
                    owners[earliest[at]] = at
                elif parameters[at].moments:
                    doubts.append(f"position {at} could be {earliest[at]} or {latest[at]}")
        if not doubts:
            names = {at: name for name, at in owners.items()}
            return [names.get(at) for at in range(len(parameters))]
        if len(owners) == settled:
            raise _unsettled(doubts[0], source)
