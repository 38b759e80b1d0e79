"""The exceptions and warnings that fluximport raises, and the problems that they carry."""

import inspect
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

ProblemKind = Literal[
    "unused",
    "missing",
    "shape",
    "unsuited_rule",
    "unsuited_leaf",
    "dtype",
    "abstract_leaf",
    "layout",
    "collision",
    "stack_gap",
    "leaf_and_subtree",
    "empty_target",
    "ambiguous_target",
    "fresh_without_model",
    "dropped_by_fresh",
    "unturned_weight",
    "lost_scale",
    "lost_statistics",
    "packed",
    "unmatched_rule",
    "idle_rule",
    "kept_head",
]

LayoutCause = Literal[
    "feature_map",
    "pixel_shuffle",
    "channel_count",
    "possible_flatten",
    "possible_shuffle",
    "possible_map",
    "turned_matrix",
    "mixed_file",
    "square_experts",
    "window",
    "dilated",
    "unchecked_weight",
    "stack_axis",
    "nested_stacks",
    "untraceable",
    "head_size",
    "unchecked_head_size",
    "mesh",
    "unchecked_mesh",
]
"""Why a problem of the kind `layout` arose."""

UnsuitedCause = Literal[
    "counts_from_end",
    "unkept_scheme",
    "unkept_scales",
    "shared_codes",
    "adapter_on_codes",
    "unkept_factors",
    "shared_adapter",
    "no_auxiliary_leaf",
    "filled_auxiliary_leaf",
    "factor_shape",
    "other_lora_scale",
    "unknown_lora_scale",
    "unknown_lora_orientation",
    "no_peft_factors",
    "broken_tie",
    "stale_copy",
    "stale_transposed_copy",
]
"""Why a stage of an import or an export found a leaf or a rule unsuited."""


@dataclass(frozen=True)
class Problem:
    """One thing that is wrong with a mapping, as plain data. The manual lists the kinds and their facts."""

    kind: ProblemKind
    source: str | None = None
    """The name of a tensor or a module in the checkpoint."""
    target: str | None = None
    """The path of a leaf."""
    facts: Mapping[str, Any] = field(default_factory=dict, hash=False)


def unsuited(target: str | None, reason: str) -> Problem:
    """A leaf cannot be made, placed or exported as asked."""
    return Problem("unsuited_leaf", target=target, facts={"reason": reason})


class FluxImportError(Exception):
    """The base of every error that fluximport raises about a file, a rule or a model.

    Examples:
        >>> try:
        ...     fx.import_torch_ckpt({"fc.weight": np.ones((2, 3))}, [fx.linear("head")])
        ... except fx.FluxImportError as error:
        ...     type(error).__name__
        'RuleError'
    """


class CheckpointError(FluxImportError):
    """A file cannot be read or written. The message gives its path and the cause.

    Examples:
        >>> from pathlib import Path
        >>> Path("model.pt").touch()
        >>> try:
        ...     fx.read_state_dict("model.pt")
        ... except fx.CheckpointError as error:
        ...     print(error)
        model.pt: ...empty...
    """


class RuleError(FluxImportError):
    """A checkpoint does not map onto a model. The message gives the main problems and their likely fixes.

    Args:
        *message: The text of the error.
        problems: The problems behind it.

    Attributes:
        problems: Every problem that planning found, each with a `kind`, a `source`, a `target` and `facts`.

    Examples:
        >>> try:
        ...     fx.import_torch_ckpt({"fc.weight": np.ones((2, 3)), "gain": np.ones(2)}, [fx.linear("fc")])
        ... except fx.RuleError as error:
        ...     [(problem.kind, problem.source) for problem in error.problems]
        [('unused', 'gain')]
    """

    def __init__(self, *message: object, problems: Iterable[Problem] = ()) -> None:
        super().__init__(*message)
        self.problems = list(problems)


def warn(message: str) -> None:
    """Issue a `UserWarning` that points at the caller's line, however deep in the package it arose."""
    frame, level = inspect.currentframe(), 1
    while frame is not None and frame.f_globals.get("__name__", "").startswith(("fluximport.", "contextlib")):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)
