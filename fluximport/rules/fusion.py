"""Rules that cut fused layers apart, and make one of several."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from fluximport.errors import Problem, RuleError
from fluximport.patterns import Captures, Pattern, Template
from fluximport.rules.calls import Call
from fluximport.rules.edits import Edit, EditResult, SizeInModel, StateDict
from fluximport.rules.rule import Rule, Stored, is_in_out, shown_stored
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


class _Options(NamedTuple):
    sizes: Sequence[int] | None
    groups: Groups
    stored: Stored
    axis: int | None

    def call(self, function: str, *arguments: object) -> Call:
        call = Call.of(function, *arguments, sizes=self.sizes, stored=shown_stored(self.stored), axis=self.axis)
        # None is a value of groups=, and not its default.
        return call if self.groups == 1 else replace(call, options={**call.options, "groups": self.groups})

    def has_sizes_for(self, count: int) -> bool:
        return self.sizes is None or (len(self.sizes) == count and min(self.sizes) >= 1)


class _Fusion(Edit):
    """What `split` and `concat` share: they work on one axis of a layer, which may be cut into groups."""

    def __init__(self, call: Call, pattern: str, options: _Options) -> None:
        super().__init__(call, pattern)
        sizes, groups, stored, axis = options
        if not isinstance(groups, str | None) and groups < 1:
            raise RuleError(f"{call}: groups= must be at least 1")
        if groups is None and sizes is None:
            raise RuleError(f"{call}: groups=None takes as many groups as fit, so it needs their sizes=")
        if not isinstance(axis, int | None):
            raise RuleError(f"{call}: axis= is one whole number")
        self._pattern = Pattern(pattern)
        self._sizes = sizes
        self._groups = groups
        self._axis = axis
        self.mixes_layouts = is_in_out(stored)

    def _layers(self, state: StateDict) -> list[tuple[str, Captures]]:
        names = state.candidates(self._pattern)
        layers = {name.removesuffix(suffix): None for name in names for suffix in _SUFFIXES if name.endswith(suffix)}
        return self._pattern.select(layers)

    def _axis_of(self, tensors: Mapping[str, Value], suffix: str) -> int:
        """The axis to work on, in one of a layer's tensors."""
        value, weight = tensors[suffix], next(iter(tensors.values()))
        if not value.shape:
            raise Mismatch("it has rank 0, and so no output axis")
        output_axis = len(weight.shape) - 1 if self.mixes_layouts or weight.in_out else 0
        if self._axis is None:
            return len(value.shape) - 1 if self.mixes_layouts or value.in_out else 0
        if not -len(weight.shape) <= self._axis < len(weight.shape):
            raise Mismatch(f"the weight has rank {len(weight.shape)}, and so no axis {self._axis}")
        axis = self._axis % len(weight.shape)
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
        if not isinstance(self._groups, str):
            return self._groups
        if count := next(filter(None, (size_in_model(entry, self._groups) for entry in entries)), None):
            return count
        raise Mismatch(f"like= gives no size for {self._groups!r} in the layout of a rule for {listing(entries)}")

    def _unknown_axis(self, layer: str, tensors: Mapping[str, Value], size_in_model: int | None) -> Iterator[Problem]:
        """A convolution has its outputs first, but a tensor of the same rank may have its experts there."""
        if self._axis is not None or self.mixes_layouts or size_in_model is not None or not tensors:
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


class _Split(_Fusion):
    def __init__(self, name: str, into: Sequence[str], options: _Options) -> None:
        super().__init__(options.call("split", name, into), name, options)
        if not isinstance(into, list | tuple) or not into or not options.has_sizes_for(len(into)):
            raise RuleError(f"{self!r}: `into` is a list of names, and sizes= has one positive size for each")
        self._into = [Template(part, self._pattern) for part in into]

    def edit(self, state: StateDict, size_in_model: SizeInModel) -> EditResult:
        layers, problems = self._layers(state), list[Problem]()
        for layer, captures in layers:
            tensors, sizes, groups = _tensors_of(state, layer), self._sizes, None
            for suffix, value in tensors.items():
                del state.entries[layer + suffix]
                names = [template.fill(captures) + _SUFFIXES[suffix] for template in self._into]
                try:
                    axis = self._axis_of(tensors, suffix)
                    sizes = sizes or _sizes_in_model(value, axis, [size_in_model(name) for name in names])
                    groups = (
                        groups
                        or self._group_count(names, size_in_model)
                        or max(1, value.shape[axis] // sum(sizes or ()))
                    )
                    for name, part in zip(names, self._parts(value, axis, sizes, groups), strict=True):
                        state.add(name, part, in_out=self.mixes_layouts or value.in_out)
                except Mismatch as mismatch:
                    problems.append(self.problem(f"{layer}{suffix}", mismatch))
            problems += self._unknown_axis(layer, tensors, size_in_model(self._into[0].fill(captures)))
        return EditResult(bool(layers), problems)

    def _parts(self, value: Value, axis: int, sizes: Sequence[int] | None, groups: int) -> list[Value]:
        return split_value(value, axis, self._sizes_per_group(value.shape[axis], sizes, groups), groups)

    def _sizes_per_group(self, total: int, sizes: Sequence[int] | None, groups: int) -> Sequence[int]:
        count = len(self._into)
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

    Args:
        name: A pattern for the layer, or for one tensor.
        into: The whole names of the parts, which may use the pattern's captures.
        sizes: The outputs of each part, in all or per group. By default they are read from `like`, or else equal.
        groups: How many times the parts take turns: with one group per head, the file has q, k, v, q, k, v...
            It may be the name of an axis in a part's `layout=`, or None for as many as `sizes` allow.
        stored: `"in_out"` if the output axis of the weight is its last.
        axis: The weight's axis to cut, if it is another, as in fused experts. The bias follows.
    """
    return _Split(name, into, _Options(sizes, groups, stored, axis))


class _Concat(_Fusion):
    def __init__(self, names: Sequence[str], into: str, options: _Options) -> None:
        call = options.call("concat", names, into)
        if not isinstance(names, list | tuple) or not names:
            raise RuleError(f"{call}: the first argument is a list of names")
        super().__init__(call, names[0], options)
        if not options.has_sizes_for(len(names)):
            raise RuleError(f"{call}: sizes= has one positive size for each name")
        self._others = [Template(name, self._pattern) for name in names[1:]]
        self._into = Template(into, self._pattern)

    def edit(self, state: StateDict, size_in_model: SizeInModel) -> EditResult:
        layers, problems = self._layers(state), list[Problem]()
        for first, captures in layers:
            names, into = [first, *(template.fill(captures) for template in self._others)], self._into.fill(captures)
            parts, groups = [_tensors_of(state, name) for name in names], None
            for suffix in dict.fromkeys(suffix for part in parts for suffix in part):
                absent = [name + suffix for name in names if state.entries.pop(name + suffix, None) is None]
                try:
                    if absent:
                        raise Mismatch(f"{absent[0]} is absent, and every part needs the same tensors")
                    groups = groups or self._group_count([into + _SUFFIXES[suffix]], size_in_model)
                    in_out = self.mixes_layouts or parts[0][suffix].in_out
                    state.add(into + _SUFFIXES[suffix], self._joined(parts, suffix, groups), in_out=in_out)
                except Mismatch as mismatch:
                    problems.append(self.problem(first + suffix, mismatch))
            problems += self._unknown_axis(first, parts[0], size_in_model(into))
        return EditResult(bool(layers), problems)

    def _joined(self, parts: Sequence[Mapping[str, Value]], suffix: str, groups: int | None) -> Value:
        values, axis = [part[suffix] for part in parts], self._axis_of(parts[0], suffix)
        if len({(len(part[suffix].shape), self._axis_of(part, suffix)) for part in parts}) > 1:
            raise Mismatch("the parts differ in rank or in how they are stored")
        if self._sizes:
            lengths = [value.shape[axis] for value in values]
            groups = groups or max(1, lengths[0] // self._sizes[0])
            if lengths not in ([*self._sizes], [size * groups for size in self._sizes]):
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
    """Fuse layers, weights and biases, into one along their output axis, or along `axis`. The opposite of `split`.

    The first of `names` is a pattern; the others and `into` may use its captures. The options are those of `split`.
    """
    return _Concat(names, into, _Options(sizes, groups, stored, axis))


class _Add(Edit):
    def __init__(self, names: Sequence[str], into: str) -> None:
        call = Call.of("add", names, into)
        if not isinstance(names, list | tuple) or len(names) < 2:
            raise RuleError(f"{call}: the first argument is a list of two or more tensors' names")
        super().__init__(call, names[0])
        self._pattern = Pattern(names[0])
        self._others = [Template(name, self._pattern) for name in names[1:]]
        self._into = Template(into, self._pattern)

    def edit(self, state: StateDict, size_in_model: SizeInModel) -> EditResult:
        matches, problems = self._pattern.select(state.candidates(self._pattern)), list[Problem]()
        for name, captures in matches:
            names = [name, *(template.fill(captures) for template in self._others)]
            try:
                state.add(self._into.fill(captures), add_values(_terms(state, names)))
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
    """Sum two or more tensors that the model holds as one, such as a recurrent cell's biases.

    The first of `names` is a pattern, and the other names may use its captures. An export puts the sum in the first,
    and zeros in the others.
    """
    return _Add(names, into)
