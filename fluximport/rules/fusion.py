"""The rules that cut fused layers apart, and that make one layer of several: `split`, `concat` and `add`.

A fused layer may hold its parts in groups, such as one for each head. `split("qkv", ["q", "k", "v"], groups=2)`
gives the outputs an axis for the groups, cuts along the other axis, and merges the two again:

    qkv   q0 k0 v0 q1 k1 v1   ->   q0 k0 v0   ->   q = q0 q1,   k = k0 k1,   v = v0 v1
                                   q1 k1 v1
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from fluximport.errors import Problem, RuleError
from fluximport.patterns import Captures, Pattern, Template
from fluximport.rules.calls import Call
from fluximport.rules.edits import Edit, EditResult, SizeInModel, StateDict
from fluximport.rules.rule import Rule, Stored, is_in_out, stored_option
from fluximport.rules.sizes import ModelSize
from fluximport.rules.steps.arithmetic import BiasSum, Concat
from fluximport.rules.steps.resize import take
from fluximport.rules.steps.step import reshape
from fluximport.rules.values import Mismatch, Value
from fluximport.text import format_shape, listing

# How a layer's name leads to its tensors: `fc.weight`, `in_proj_weight`, or the name is a tensor's own.
_SUFFIXES = {".weight": ".weight", "_weight": ".weight", "": "", ".bias": ".bias", "_bias": ".bias"}

Groups = int | str | None


def _tensors_of(state: StateDict, layer: str) -> dict[str, Value]:
    """A layer's tensors by suffix, the weight first."""
    return {suffix: state.entries[layer + suffix] for suffix in _SUFFIXES if layer + suffix in state.entries}


@dataclass(frozen=True, repr=False)
class _FusionRule(Edit):
    """What `split` and `concat` share: they work on one axis of a layer, which may be cut into groups."""

    sizes: tuple[int, ...] | None
    groups: Groups
    in_out: bool
    axis: int | None

    @property
    def mixes_layouts(self) -> bool:
        return self.in_out

    def _call_with_options(self, function: str, *arguments: object) -> Call:
        sizes = None if self.sizes is None else list(self.sizes)
        call = Call.of(function, *arguments, sizes=sizes, stored=stored_option(self.in_out), axis=self.axis)
        # None is a value of groups=, and not its default.
        return call if self.groups == 1 else replace(call, options={**call.options, "groups": self.groups})

    def _check_options(self, parts: int) -> None:
        numbers = [size for size in self.sizes or () if not isinstance(size, ModelSize)]
        if self.sizes is not None and (len(self.sizes) != parts or min(numbers, default=1) < 1):
            raise RuleError(f"{self!r}: sizes= has one positive size for each name")
        if not isinstance(self.groups, str | None) and self.groups < 1:
            raise RuleError(f"{self!r}: groups= must be at least 1")
        if self.groups is None and self.sizes is None:
            raise RuleError(f"{self!r}: groups=None takes as many groups as fit, so it needs their sizes=")
        if not isinstance(self.axis, int | None):
            raise RuleError(f"{self!r}: axis= is one whole number")

    def _layers(self, state: StateDict) -> list[tuple[str, Captures]]:
        names = state.candidates(self.pattern)
        layers = {name.removesuffix(suffix): None for name in names for suffix in _SUFFIXES if name.endswith(suffix)}
        return self.pattern.select(layers)

    def _axis_of(self, tensors: Mapping[str, Value], suffix: str) -> int:
        """The axis to work on, in one of a layer's tensors."""
        value, weight = tensors[suffix], next(iter(tensors.values()))
        if not value.shape:
            raise Mismatch("it has rank 0, and so no output axis")
        output_axis = len(weight.shape) - 1 if self.in_out or weight.in_out else 0
        if self.axis is None:
            return len(value.shape) - 1 if self.in_out or value.in_out else 0
        if not -len(weight.shape) <= self.axis < len(weight.shape):
            raise Mismatch(f"the weight has rank {len(weight.shape)}, and so no axis {self.axis}")
        axis = self.axis % len(weight.shape)
        if value is weight:
            return axis
        # A bias has the weight's leading axes, such as the experts, and then the outputs.
        bias_axis = min(axis, len(value.shape) - 1)
        if value.shape[bias_axis] != weight.shape[axis] or (len(weight.shape) == 2 and axis != output_axis):
            raise Mismatch(
                f"the bias {format_shape(value.shape)} does not run along axis {axis} of the weight "
                f"{format_shape(weight.shape)}. Name the weight itself, and give the bias a rule of its own."
            )
        return bias_axis

    def _group_count(self, entries: Sequence[str], size_in_model: SizeInModel) -> int | None:
        if not isinstance(self.groups, str):
            return self.groups
        if count := next(filter(None, (size_in_model(entry, self.groups) for entry in entries)), None):
            return count
        raise Mismatch(f"like= gives no size for {self.groups!r} in the layout of a rule for {listing(entries)}")

    def _unknown_axis(self, layer: str, tensors: Mapping[str, Value], size_in_model: int | None) -> Iterator[Problem]:
        """A convolution has its outputs first, but a tensor of the same rank may have its experts there."""
        if self.axis is not None or self.in_out or size_in_model is not None or not tensors:
            return
        suffix, weight = next(iter(tensors.items()))
        if len(weight.shape) < 3 or weight.shape[-1] == 1:
            return
        has_one_bias_per_output = any(value.shape == weight.shape[:1] for value in tensors.values())
        is_convolution = (layer + suffix).endswith("weight") and (len(weight.shape) > 3 or has_one_bias_per_output)
        if not is_convolution:
            mismatch = Mismatch(
                f"axis 0 of {format_shape(weight.shape)} would be taken for the outputs. If it counts experts, "
                "pass the right axis=. If it does hold the outputs, pass axis=0."
            )
            yield self.problem(layer, mismatch)


def _grouped(value: Value, axis: int, groups: int) -> Value:
    if value.shape[axis] % groups:
        raise Mismatch(f"its {value.shape[axis]} outputs do not divide into {groups} groups")
    return value.then(reshape(*value.shape[:axis], groups, -1, *value.shape[axis + 1 :]))


def _ungrouped(value: Value, axis: int) -> Value:
    return value.then(reshape(*value.shape[:axis], -1, *value.shape[axis + 2 :]))


def cut(value: Value, sizes: Sequence[int], axis: int = 0) -> Iterator[Value]:
    """Consecutive parts of a value, of these lengths along an axis."""
    start = 0
    for size in sizes:
        yield value.then(take(slice(start, start + size), axis))
        start += size


def split_value(value: Value, axis: int, sizes: Sequence[int], groups: int) -> list[Value]:
    """The parts of a value along an axis, which take turns `groups` times. `sizes` are those of one turn."""
    if groups == 1:
        return list(cut(value, sizes, axis))
    return [_ungrouped(part, axis) for part in cut(_grouped(value, axis, groups), sizes, axis + 1)]


def join_values(values: Sequence[Value], axis: int, groups: int) -> Value:
    """The opposite of `split_value`."""
    if groups == 1:
        return Value.of(Concat(axis), values)
    return _ungrouped(Value.of(Concat(axis + 1), [_grouped(value, axis, groups) for value in values]), axis)


def add_values(values: Sequence[Value]) -> Value:
    """The sum of values of one shape."""
    total, *terms = values
    for term in terms:
        total = Value.of(BiasSum(), [total, term])
    return total


@dataclass(frozen=True, repr=False)
class _SplitRule(_FusionRule):
    into: tuple[Template, ...]

    def __post_init__(self) -> None:
        self._check_options(len(self.into))

    @property
    def call(self) -> Call:
        return self._call_with_options("split", self.pattern.text, [part.text for part in self.into])

    def edit(self, state: StateDict, size_in_model: SizeInModel) -> EditResult:
        layers = self._layers(state)
        problems: list[Problem] = []
        for layer, captures in layers:
            parts = [template.fill(captures) for template in self.into]
            problems += self._split_layer(state, layer, parts, size_in_model)
        return EditResult(bool(layers), problems)

    def _split_layer(
        self, state: StateDict, layer: str, parts: Sequence[str], size_in_model: SizeInModel
    ) -> list[Problem]:
        tensors = _tensors_of(state, layer)
        problems = []
        # The weight comes first, and the bias is cut by the sizes and the groups that were found for it.
        sizes: Sequence[int] | None = self.sizes
        groups = None
        for suffix, value in tensors.items():
            del state.entries[layer + suffix]
            names = [part + _SUFFIXES[suffix] for part in parts]
            try:
                axis = self._axis_of(tensors, suffix)
                sizes = sizes or _sizes_in_model(value, axis, [size_in_model(name) for name in names])
                groups = groups or self._group_count(names, size_in_model)
                if groups is None:
                    groups = max(1, value.shape[axis] // sum(sizes or ()))
                for name, part in zip(names, self._parts(value, axis, sizes, groups), strict=True):
                    state.add(name, part, in_out=self.in_out or value.in_out)
            except Mismatch as mismatch:
                problems.append(self.problem(layer + suffix, mismatch))
        return [*problems, *self._unknown_axis(layer, tensors, size_in_model(parts[0]))]

    def _parts(self, value: Value, axis: int, sizes: Sequence[int] | None, groups: int) -> list[Value]:
        return split_value(value, axis, self._sizes_per_group(value.shape[axis], sizes, groups), groups)

    def _sizes_per_group(self, total: int, sizes: Sequence[int] | None, groups: int) -> Sequence[int]:
        count = len(self.into)
        if sizes is None:
            if total % (count * groups):
                raise Mismatch(f"its {total} outputs do not divide into {count * groups} equal parts. Pass sizes=.")
            return [total // (count * groups)] * count
        if sum(sizes) * groups == total:
            return sizes
        if sum(sizes) != total or any(size % groups for size in sizes):
            raise Mismatch(f"it has {total} outputs, which sizes= and groups= do not add up to")
        return [size // groups for size in sizes]


def _sizes_in_model(value: Value, axis: int, leaves: Sequence[int | None]) -> list[int] | None:
    """The parts' lengths along `axis`, if leaves of these sizes take exactly the whole tensor."""
    known = [size for size in leaves if size]
    if len(known) < len(leaves) or sum(known) != value.tensor.size:
        return None
    row = value.tensor.size // value.shape[axis]
    return None if any(size % row for size in known) else [size // row for size in known]


def split(
    name: str,
    into: Sequence[str],
    *,
    sizes: Sequence[int] | None = None,
    groups: Groups = 1,
    stored: Stored = "out_in",
    axis: int | None = None,
) -> Rule:
    """Cut a fused layer, weight and bias, into several along its output axis.

    A tensor of rank 3 or more may be a convolution's weight or a stack of experts. Where its shapes do not show
    which, it is refused unless `axis` or `like` settles it.

    Args:
        name: A pattern for the layer, or for one tensor. `in_proj` also finds `in_proj_weight` and `in_proj_bias`.
        into: The whole names of the parts, which may use the pattern's captures.
        sizes: The outputs of each part, in all or per group. By default they are read from `like`, or else equal.
        groups: How many times the parts take turns: with one group per head, the file has q, k, v, q, k, v...
            It may be the name of an axis in the `layout=` of a part's rule, whose size `like` then gives, or None
            for as many groups of `sizes` as fit.
        stored: `"in_out"` if the output axis of the weight is its last. The parts remember that.
        axis: The weight's axis to cut, if it is another, as in fused experts `[experts, 2 * hidden, width]`. The bias
            follows.

    Returns:
        A rule that edits the state dict.

    Examples:
        >>> weights = {"qkv.weight": np.ones((6, 4)), "qkv.bias": np.arange(6.0)}
        >>> rules = [fx.split("qkv", ["q", "k", "v"], groups=2), fx.linear("*")]
        >>> params = fx.import_torch_ckpt(weights, rules)["params"]
        >>> params["k"]["kernel"].shape, params["k"]["bias"].tolist()
        ((4, 2), [1.0, 4.0])
    """
    if not isinstance(into, list | tuple) or not into:
        raise RuleError(f"{Call.of('split', name, into)}: `into` is a list of names")
    pattern = Pattern(name)
    parts = tuple(Template(part, pattern) for part in into)
    return _SplitRule(pattern, None if sizes is None else tuple(sizes), groups, is_in_out(stored), axis, parts)


@dataclass(frozen=True, repr=False)
class _ConcatRule(_FusionRule):
    """The pattern matches the first of the layers."""

    others: tuple[Template, ...]
    into: Template

    def __post_init__(self) -> None:
        self._check_options(1 + len(self.others))

    @property
    def call(self) -> Call:
        names = [self.pattern.text, *(other.text for other in self.others)]
        return self._call_with_options("concat", names, self.into.text)

    def edit(self, state: StateDict, size_in_model: SizeInModel) -> EditResult:
        blocks = {}
        for first, captures in self._layers(state):
            blocks[first, *(template.fill(captures) for template in self.others)] = self.into.fill(captures)
        # Some kinds of block may lack a layer. If all do, its name is wrong, and joining them says so.
        whole = [names for names in blocks if all(_tensors_of(state, name) for name in names)]
        problems: list[Problem] = []
        for names in whole or blocks:
            problems += self._join_layers(state, names, blocks[names], size_in_model)
        return EditResult(bool(blocks), problems)

    def _join_layers(
        self, state: StateDict, names: Sequence[str], into: str, size_in_model: SizeInModel
    ) -> list[Problem]:
        parts = [_tensors_of(state, name) for name in names]
        problems = []
        groups = None
        for suffix in dict.fromkeys(suffix for part in parts for suffix in part):
            absent = [name + suffix for name in names if state.entries.pop(name + suffix, None) is None]
            fused = into + _SUFFIXES[suffix]
            try:
                if absent:
                    raise Mismatch(f"{absent[0]} is absent, and every part needs the same tensors")
                groups = groups or self._group_count([fused], size_in_model)
                state.add(fused, self._joined(parts, suffix, groups), in_out=self.in_out or parts[0][suffix].in_out)
            except Mismatch as mismatch:
                problems.append(self.problem(names[0] + suffix, mismatch))
        return [*problems, *self._unknown_axis(names[0], parts[0], size_in_model(into))]

    def _joined(self, parts: Sequence[Mapping[str, Value]], suffix: str, groups: int | None) -> Value:
        values, axis = [part[suffix] for part in parts], self._axis_of(parts[0], suffix)
        if len({(len(part[suffix].shape), self._axis_of(part, suffix)) for part in parts}) > 1:
            raise Mismatch("the parts differ in rank or in how they are stored")
        if self.sizes:
            lengths = [value.shape[axis] for value in values]
            groups = groups or max(1, lengths[0] // self.sizes[0])
            if lengths not in ([*self.sizes], [size * groups for size in self.sizes]):
                raise Mismatch(f"the parts have {lengths} outputs, which sizes= and groups= do not add up to")
        return join_values(values, axis, groups or 1)


def concat(
    names: Sequence[str],
    into: str,
    *,
    sizes: Sequence[int] | None = None,
    groups: Groups = 1,
    stored: Stored = "out_in",
    axis: int | None = None,
) -> Rule:
    """Fuse layers, weights and biases, into one along their output axis. It is the opposite of `split`.

    A block that lacks one of the layers altogether is passed over, as long as another block has them all.

    Args:
        names: The layers, or single tensors. The first is a pattern, and the others may use its captures.
        into: The whole name of the fused layer, which may use the captures too.
        sizes: The outputs of each part, in all or per group, which are then checked.
        groups: How many times the parts take turns. As in `split`, it may be the name of an axis, or None.
        stored: `"in_out"` if the output axis of the weights is their last. The fused layer remembers that.
        axis: The weights' axis to join along, if it is another. The biases follow.

    Returns:
        A rule that edits the state dict.

    Examples:
        >>> weights = {"gate.weight": np.zeros((2, 1)), "up.weight": np.ones((2, 1))}
        >>> rules = [fx.concat(["gate", "up"], "gate_up"), fx.linear("gate_up")]
        >>> fx.import_torch_ckpt(weights, rules)["params"]["gate_up"]["kernel"].tolist()
        [[0.0, 0.0, 1.0, 1.0]]
    """
    if not isinstance(names, list | tuple) or not names:
        raise RuleError(f"{Call.of('concat', names, into)}: the first argument is a list of names")
    pattern = Pattern(names[0])
    others = tuple(Template(name, pattern) for name in names[1:])
    listed_sizes = None if sizes is None else tuple(sizes)
    return _ConcatRule(pattern, listed_sizes, groups, is_in_out(stored), axis, others, Template(into, pattern))


@dataclass(frozen=True, repr=False)
class _AddRule(Edit):
    """The pattern matches the first of the tensors."""

    others: tuple[Template, ...]
    into: Template

    @property
    def call(self) -> Call:
        return Call.of("add", [self.pattern.text, *(other.text for other in self.others)], self.into.text)

    def edit(self, state: StateDict, size_in_model: SizeInModel) -> EditResult:
        matches = self.pattern.select(state.candidates(self.pattern))
        problems = []
        for name, captures in matches:
            names = [name, *(template.fill(captures) for template in self.others)]
            try:
                state.add(self.into.fill(captures), add_values(_terms(state, names)))
            except Mismatch as mismatch:
                problems.append(self.problem(name, mismatch))
        return EditResult(bool(matches), problems)


def _terms(state: StateDict, names: Sequence[str]) -> list[Value]:
    """Take the terms of a sum out of the state dict."""
    terms: list[Value] = []
    for name in names:
        term = state.entries.pop(name, None)
        if term is None or (terms and term.shape != terms[0].shape):
            raise Mismatch(f"{name} is absent, or has another shape")
        terms.append(term)
    return terms


def add(names: Sequence[str], into: str) -> Rule:
    """Sum two or more tensors that the model holds as one, such as the biases of a recurrent cell of your own.

    An export puts the sum in the first tensor, and zeros in the others.

    Args:
        names: The tensors. The first is a pattern, and the others may use its captures.
        into: The whole name of the sum, which may use the captures too.

    Returns:
        A rule that edits the state dict.

    Examples:
        >>> weights = {"cell.bias_ih": np.array([1.0, 2.0]), "cell.bias_hh": np.array([10.0, 20.0])}
        >>> rules = [fx.add(["cell.bias_ih", "cell.bias_hh"], "cell.bias"), fx.param("cell.bias")]
        >>> fx.import_torch_ckpt(weights, rules)["params"]["cell"]["bias"].tolist()
        [11.0, 22.0]
    """
    if not isinstance(names, list | tuple) or len(names) < 2:
        raise RuleError(f"{Call.of('add', names, into)}: the first argument is a list of two or more tensors' names")
    pattern = Pattern(names[0])
    others = tuple(Template(name, pattern) for name in names[1:])
    return _AddRule(pattern, others, Template(into, pattern))
