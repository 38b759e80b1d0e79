"""The rules that change nothing, and keep a rule list from a model that it does not suit."""

import itertools
from abc import abstractmethod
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
    as_large_as: Template | None
    times: int
    count: int | None
    inferred: bool

    @property
    def call(self) -> Call:
        inferred = None if self.inferred else False
        other = self.as_large_as.text if self.as_large_as else None
        times = None if self.times == 1 else self.times
        options = {"shape": self.shape, "as_large_as": other, "times": times, "count": self.count}
        return Call.of("expect", self.pattern.text, **options, inferred=inferred)

    def problems(self, tensors: Mapping[str, LazyTensor]) -> Iterator[Problem]:
        """How the checkpoint differs from what the rule expects. The first tensor that differs stands for the rest."""
        if self.count is not None:
            count = len(self.pattern.select({module for name in tensors for module in (name, *prefixes(name))}))
            if count != self.count:
                yield self.problem(self.pattern.text, f"the checkpoint has {count} of these.")
        if self.shape is not None or self.as_large_as is not None:
            yield from itertools.islice(self._shape_problems(tensors), 1)

    def _shape_problems(self, tensors: Mapping[str, LazyTensor]) -> Iterator[Problem]:
        matches = self.pattern.select(tensors)
        if not matches:
            yield self.problem(self.pattern.text, "the checkpoint has no such tensor.")
        for name, captures in matches:
            shape = tensors[name].shape
            if self.shape is not None and not _fits(shape, self.shape):
                yield self.problem(name, f"it is {format_shape(shape)}.")
            if self.as_large_as is None:
                continue
            other = self.as_large_as.fill(captures)
            if other not in tensors:
                yield self.problem(name, f"the checkpoint has no {other}.")
            elif tensors[name].size != self.times * tensors[other].size:
                other_shape = format_shape(tensors[other].shape)
                yield self.problem(name, f"it is {format_shape(shape)}, and {other} is {other_shape}.")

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
    as_large_as: str | None = None,
    times: int = 1,
    count: int | None = None,
    inferred: bool = True,
) -> Rule:
    """Refuse a checkpoint that the other rules were not made for.

    The rule changes nothing. Discovery writes it wherever a toy did not show what is right for a larger model.

    Args:
        name: A pattern for tensors or modules, by their names in the checkpoint.
        shape: The shape that each matching tensor must have, with None for any length. At least one must match.
        as_large_as: Another tensor, whose number of values each matching one must have. It may use the pattern's
            captures.
        times: A factor for that number, such as 3 for fused queries, keys and values beside their output projection.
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
    if shape is None and as_large_as is None and count is None and inferred:
        raise RuleError(
            f"{Call.of('expect', name)} checks nothing. Pass shape=, as_large_as=, count= or inferred=False."
        )
    pattern = Pattern(name)
    other = None if as_large_as is None else Template(as_large_as, pattern)
    return Expect(pattern, None if shape is None else tuple(shape), other, times, count, inferred)


class ExpectOfModel(Rule):
    """A rule that checks the model's data flow, where `Expect` checks the checkpoint."""

    @abstractmethod
    def problems(self, model: Model | None) -> Iterator[Problem]:
        """How the model differs from what the rule expects, or that nothing shows whether it does."""


@dataclass(frozen=True, repr=False)
class ExpectHeadSize(ExpectOfModel):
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


@dataclass(frozen=True, repr=False)
class ExpectMesh(ExpectOfModel):
    axes: tuple[tuple[str, int], ...]

    @property
    def call(self) -> Call:
        return Call.of("expect_mesh", dict(self.axes))

    def problems(self, model: Model | None) -> Iterator[Problem]:
        mesh_axes = model.flow.mesh_axes if model and model.flow else set()
        for name, size in self.axes:
            sizes = sorted(found for found_name, found in mesh_axes if found_name == name)
            facts = {"rule": repr(self), "axis": name, "size": size}
            if not sizes:
                yield Problem("layout", facts=facts | {"cause": "unchecked_mesh"})
            elif sizes != [size]:
                yield Problem("layout", facts=facts | {"cause": "mesh", "sizes": tuple(sizes)})


def expect_mesh(sizes: Mapping[str, int]) -> Rule:
    """Refuse a model whose `shard_map` runs on a mesh of another size.

    The rule changes nothing. It guards rules that order a fused layer for a number of devices, each of which takes its
    own share apart. It needs a blueprint with example inputs as `like`, and is an error without one. An export
    ignores it.

    Args:
        sizes: The size of some of the mesh's axes, by name.

    Returns:
        A rule that checks the model.

    Examples:
        >>> import jax
        >>> mesh = jax.sharding.Mesh(jax.devices()[:1], ("model",))
        >>> def forward(params, x):
        ...     return jax.shard_map(lambda w: x @ w, mesh=mesh, in_specs=jax.P(), out_specs=jax.P())(params["kernel"])
        >>> like = fx.blueprint({"kernel": np.zeros((3, 8), np.float32)}, np.ones((1, 3), np.float32), call=forward)
        >>> rules = [fx.expect_mesh({"model": 4}), fx.linear("fc", to="")]
        >>> fx.import_torch_ckpt({"fc.weight": np.ones((8, 3))}, rules, like=like)
        Traceback (most recent call last):
        fluximport.errors.RuleError: ...for 4 devices along the mesh's axis 'model', and the model has 1...
    """
    if not isinstance(sizes, Mapping) or not sizes or any(type(size) is not int or size < 1 for size in sizes.values()):
        raise RuleError(f"{Call.of('expect_mesh', sizes)}: give a positive size for each axis, as in {{'model': 4}}")
    return ExpectMesh(Pattern(""), tuple(sizes.items()))
