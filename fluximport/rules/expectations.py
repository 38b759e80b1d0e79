"""The rules that change nothing, and keep a rule list from a model that it does not suit."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from fluximport.errors import Problem, RuleError
from fluximport.patterns import Pattern, Template, prefixes
from fluximport.rules.calls import Call
from fluximport.rules.model import Model
from fluximport.rules.rule import Rule
from fluximport.rules.values import Value
from fluximport.tensors import LazyTensor
from fluximport.text import format_shape, listing

_FOR_ANOTHER_MODEL = (
    "The rules may be wrong for this model. Discover them on a toy that is like it in this respect, or check them "
    "with fx.verify_rules after you remove this rule."
)


@dataclass(frozen=True, repr=False)
class Expect(Rule):
    shape: tuple[int | None, ...] | None
    same_shape_as: Template | None
    count: int | None
    inferred: bool

    @property
    def call(self) -> Call:
        inferred = None if self.inferred else False
        other = self.same_shape_as.text if self.same_shape_as else None
        options = {"shape": self.shape, "same_shape_as": other, "count": self.count, "inferred": inferred}
        return Call.of("expect", self.pattern.text, **options)

    def problems(self, tensors: Mapping[str, LazyTensor]) -> Iterator[Problem]:
        """How the checkpoint differs from what the rule expects. The first tensor that differs stands for the rest."""
        if self.count is not None:
            count = len(self.pattern.select({module for name in tensors for module in (name, *prefixes(name))}))
            if count != self.count:
                yield self.problem(self.pattern.text, f"the checkpoint has {count} of these.")
        if self.shape is not None or self.same_shape_as is not None:
            yield from itertools.islice(self._shape_problems(tensors), 1)

    def _shape_problems(self, tensors: Mapping[str, LazyTensor]) -> Iterator[Problem]:
        matches = self.pattern.select(tensors)
        if not matches:
            yield self.problem(self.pattern.text, "the checkpoint has no such tensor.")
        for name, captures in matches:
            shape = tensors[name].shape
            if self.shape is not None and not _fits(shape, self.shape):
                yield self.problem(name, f"it is {format_shape(shape)}.")
            other = self.same_shape_as.fill(captures) if self.same_shape_as else name
            if other not in tensors or tensors[other].shape != shape:
                yield self.problem(name, f"it is {format_shape(shape)}, and {other} is not.")

    def problem(self, source: str, finding: str) -> Problem:
        return Problem("unsuited_rule", source, facts={"rule": repr(self), "reason": f"{finding} {_FOR_ANOTHER_MODEL}"})


def _fits(shape: Sequence[int], expected: Sequence[int | None]) -> bool:
    pairs = zip(shape, expected, strict=False)
    return len(shape) == len(expected) and all(wanted in (None, length) for length, wanted in pairs)


def forbidden_inference(rules: Iterable[Rule], inferred: Sequence[Value]) -> Iterator[Problem]:
    """A problem for each rule that allows no inference where some of these values come from."""
    for rule in rules:
        if isinstance(rule, Expect) and not rule.inferred:
            sources = dict.fromkeys(name for value in inferred for name in value.sources())
            if names := [name for name in sources if rule.pattern.match_start(name)]:
                yield rule.problem(rule.pattern.text, f"no rule claims {listing(names, 3)}.")


def expect(
    name: str,
    *,
    shape: Sequence[int | None] | None = None,
    same_shape_as: str | None = None,
    count: int | None = None,
    inferred: bool = True,
) -> Rule:
    """Refuse a checkpoint that the other rules were not made for.

    The rule changes nothing. Discovery writes it wherever a toy did not show what is right for a larger model.

    Args:
        name: A pattern for tensors or modules, by their names in the checkpoint.
        shape: The shape that each matching tensor must have, with None for any length. At least one must match.
        same_shape_as: Another tensor, whose shape each matching one must have. It may use the pattern's captures.
        count: How many tensors or modules must match, as the blocks of a list do for `"layers.*"`.
        inferred: False if every tensor at or below `name` needs a rule, so that no layout is inferred there.

    Returns:
        A rule that checks the checkpoint.

    Examples:
        >>> weights = {"layers.0.w": np.ones((8, 3)), "layers.1.w": np.ones((8, 3))}
        >>> rules = [fx.param("**"), fx.expect("layers.*.w", shape=(8, None))]
        >>> sorted(fx.import_torch_ckpt(weights, rules)["params"])
        ['layers_0', 'layers_1']
        >>> fx.import_torch_ckpt(weights, [*rules, fx.expect("layers.*", count=12)])
        Traceback (most recent call last):
        fluximport.errors.RuleError: ...the checkpoint has 2 of these...
    """
    if shape is not None and not isinstance(shape, list | tuple):
        raise RuleError(f"{Call.of('expect', name)}: shape= is a tuple of lengths, with None for any length")
    if shape is None and same_shape_as is None and count is None and inferred:
        raise RuleError(
            f"{Call.of('expect', name)} checks nothing. Pass shape=, same_shape_as=, count= or inferred=False."
        )
    pattern = Pattern(name)
    other = None if same_shape_as is None else Template(same_shape_as, pattern)
    return Expect(pattern, None if shape is None else tuple(shape), other, count, inferred)


@dataclass(frozen=True, repr=False)
class ExpectHeadSize(Rule):
    size: int

    @property
    def call(self) -> Call:
        return Call.of("expect_head_size", self.size)

    def problems(self, model: Model | None) -> Iterator[Problem]:
        sizes = model.flow.head_sizes if model and model.flow else set()
        facts = {"rule": repr(self), "size": self.size}
        if not sizes:
            yield Problem("layout", facts=facts | {"cause": "unchecked_head_size"})
        elif self.size not in sizes:
            yield Problem("layout", facts=facts | {"cause": "head_size", "sizes": tuple(sorted(sizes))})


def expect_head_size(size: int) -> Rule:
    """Refuse a model that has no attention heads of this size.

    The rule changes nothing. It guards other rules whose numbers follow from the size, and discovery writes it where
    it has to. It needs a blueprint with example inputs as `like`, and is an error without one. An export ignores it.

    Args:
        size: The number of features in one head.

    Returns:
        A rule that checks the model.

    Examples:
        >>> from flax import linen
        >>> like = fx.blueprint(linen.MultiHeadAttention(num_heads=2, use_bias=False), np.ones((1, 3, 8)))
        >>> weights = {"in_proj_weight": np.ones((24, 8)), "out_proj.weight": np.ones((8, 8))}
        >>> fx.import_torch_ckpt(weights, [fx.expect_head_size(4)], like=like)["params"]["query"]["kernel"].shape
        (8, 2, 4)
        >>> fx.import_torch_ckpt(weights, [fx.expect_head_size(64)], like=like)
        Traceback (most recent call last):
        fluximport.errors.RuleError: ...the rules are for attention heads of size 64, and the model's have 4...
    """
    rule = ExpectHeadSize(Pattern(""), size)
    if type(size) is not int or size < 1:
        raise RuleError(f"{rule!r}: the size is a positive integer")
    return rule
