"""Rules that cut fused layers apart, and fuse separate ones."""

from collections.abc import Iterator, Sequence

from fluximport.errors import RuleError
from fluximport.rules.edits import Edit, StateDict
from fluximport.rules.patterns import Pattern, Template
from fluximport.rules.problems import Problems
from fluximport.rules.rule import Rule, Stored, call_text, is_in_out, shown_stored
from fluximport.rules.steps.arithmetic import Concat
from fluximport.rules.steps.resize import take
from fluximport.rules.steps.step import reshape
from fluximport.rules.values import Misfit, Value
from fluximport.text import format_shape

# How a layer's name leads to its tensors: `fc.weight`, `in_proj_weight`, or the name is a tensor's own.
_SUFFIXES = {".weight": ".weight", ".bias": ".bias", "_weight": ".weight", "_bias": ".bias", "": ""}


def _layers(state: StateDict) -> dict[str, list[str]]:
    """For each name that a rule here can take, the suffixes that lead to its tensors."""
    found: dict[str, list[str]] = {}
    for name in state.entries:
        for suffix in _SUFFIXES:
            if name.endswith(suffix):
                found.setdefault(name.removesuffix(suffix), []).append(suffix)
    return found


class _Fusion(Edit):
    """What `split` and `concat` share: they work on a layer's output axis, which may be cut into groups."""

    def __init__(self, call: str, pattern: str, groups: int, stored: Stored) -> None:
        super().__init__(call, pattern)
        if groups < 1:
            raise RuleError(f"{call}: groups= must be at least 1")
        self._pattern = Pattern(pattern)
        self._groups = groups
        self.mixes_layouts = is_in_out(stored)

    def _output_axis(self, value: Value) -> int:
        if not value.shape:
            raise Misfit("it has rank 0, and so no output axis")
        return len(value.shape) - 1 if self.mixes_layouts or value.in_out else 0


def _grouped(value: Value, axis: int, groups: int) -> Value:
    if value.shape[axis] % groups:
        raise Misfit(f"its {value.shape[axis]} outputs do not divide into {groups} groups")
    return value.then(reshape(*value.shape[:axis], groups, -1, *value.shape[axis + 1 :]))


def _ungrouped(value: Value, axis: int) -> Value:
    return value.then(reshape(*value.shape[:axis], -1, *value.shape[axis + 2 :]))


def cut(value: Value, sizes: Sequence[int], axis: int = 0) -> Iterator[Value]:
    start = 0
    for size in sizes:
        yield value.then(take(slice(start, start + size), axis))
        start += size


class _Split(_Fusion):
    def __init__(
        self, name: str, into: Sequence[str], sizes: Sequence[int] | None, groups: int, stored: Stored
    ) -> None:
        options = {"sizes": sizes, "groups": groups if groups != 1 else None, "stored": shown_stored(stored)}
        super().__init__(call_text("split", name, into, **options), name, groups, stored)
        if (
            not isinstance(into, list | tuple)
            or not into
            or (sizes is not None and (len(sizes) != len(into) or min(sizes) < 1))
        ):
            raise RuleError(f"{self!r}: `into` is a list of names, and sizes= has one positive size for each")
        self._into = [Template(part, self._pattern) for part in into]
        self._sizes = sizes

    def edit(self, state: StateDict, problems: Problems) -> bool:
        layers = _layers(state)
        matches = self._pattern.select(layers)
        for layer, captures in matches:
            for suffix in layers[layer]:
                if (value := state.entries.pop(layer + suffix, None)) is None:
                    continue
                names = [template.fill(captures) + _SUFFIXES[suffix] for template in self._into]
                try:
                    for name, part in zip(names, self._parts(value), strict=True):
                        state.add(name, part, in_out=self.mixes_layouts or value.in_out)
                except Misfit as misfit:
                    problems.misfit(self, f"{layer}{suffix} {format_shape(value.shape)}", misfit)
        return bool(matches)

    def _parts(self, value: Value) -> list[Value]:
        axis = self._output_axis(value)
        sizes = self._sizes_per_group(value.shape[axis])
        if self._groups == 1:
            return list(cut(value, sizes, axis))
        return [_ungrouped(part, axis) for part in cut(_grouped(value, axis, self._groups), sizes, axis + 1)]

    def _sizes_per_group(self, total: int) -> Sequence[int]:
        count = len(self._into)
        if self._sizes is None:
            if total % (count * self._groups):
                raise Misfit(f"its {total} outputs do not divide into {count * self._groups} equal parts. Pass sizes=.")
            return [total // (count * self._groups)] * count
        if sum(self._sizes) * self._groups == total:
            return self._sizes
        if sum(self._sizes) != total or any(size % self._groups for size in self._sizes):
            raise Misfit(f"it has {total} outputs, which sizes= and groups= do not add up to")
        return [size // self._groups for size in self._sizes]


def split(
    name: str,
    into: Sequence[str],
    *,
    sizes: Sequence[int] | None = None,
    groups: int = 1,
    stored: Stored = "out_in",
) -> Rule:
    """Cut a fused layer, weight and bias, into several along its output axis.

    Args:
        name: A pattern for the layer, or for one tensor.
        into: The whole names of the parts, which may use the pattern's captures.
        sizes: The outputs of each part, in all or per group. By default they are equal.
        groups: How many times the parts take turns: with one group per head, the file has q, k, v, q, k, v...
        stored: `"in_out"` if the output axis of the weight is its last.
    """
    return _Split(name, into, sizes, groups, stored)


class _Concat(_Fusion):
    def __init__(self, names: Sequence[str], into: str, groups: int, stored: Stored) -> None:
        call = call_text("concat", names, into, groups=groups if groups != 1 else None, stored=shown_stored(stored))
        if not isinstance(names, list | tuple) or not names:
            raise RuleError(f"{call}: the first argument is a list of names")
        super().__init__(call, names[0], groups, stored)
        self._others = [Template(name, self._pattern) for name in names[1:]]
        self._into = Template(into, self._pattern)

    def edit(self, state: StateDict, problems: Problems) -> bool:
        layers = _layers(state)
        matches = self._pattern.select(layers)
        for first, captures in matches:
            members = [first, *(template.fill(captures) for template in self._others)]
            for suffix in dict.fromkeys(suffix for member in members for suffix in layers.get(member, ())):
                names = [member + suffix for member in members]
                values = [state.entries.pop(name) for name in names if name in state.entries]
                try:
                    if absent := [name for name in names if all(name != value.name for value in values)]:
                        raise Misfit(f"{absent[0]} is absent, and every part needs the same tensors")
                    in_out = self.mixes_layouts or values[0].in_out
                    state.add(self._into.fill(captures) + _SUFFIXES[suffix], self._joined(values), in_out=in_out)
                except Misfit as misfit:
                    problems.misfit(self, names[0], misfit)
        return bool(matches)

    def _joined(self, values: Sequence[Value]) -> Value:
        axis = self._output_axis(values[0])
        if len({(len(value.shape), self._output_axis(value)) for value in values}) > 1:
            raise Misfit("the parts differ in rank or in how they are stored")
        if self._groups == 1:
            return Value.of(Concat(axis), values)
        return _ungrouped(Value.of(Concat(axis + 1), [_grouped(v, axis, self._groups) for v in values]), axis)


def concat(names: Sequence[str], into: str, *, groups: int = 1, stored: Stored = "out_in") -> Rule:
    """Fuse layers, weights and biases, into one along their output axis. The opposite of `split`.

    The first of `names` is a pattern; the others and `into` may use its captures.
    """
    return _Concat(names, into, groups, stored)
