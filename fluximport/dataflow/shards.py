"""A `shard_map` and its collectives as ordinary operations, with one value for each device.

Over two devices, `psum(x @ w)` with `x` cut by columns and `w` by rows becomes

    x[:, :8] @ w[:8] + x[:, 8:] @ w[8:]

so a graph runs on the host, whatever mesh the model asks for.
"""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from jax.extend.core import JaxprEqn

from fluximport.dataflow.graph import Graph

PerDevice = tuple[int, ...]
"""The value that each device has for one variable."""

_REDUCTIONS = {"psum": "add", "psum_invariant": "add", "pmax": "max", "pmin": "min"}
_EXCHANGES = {"all_gather", "all_gather_invariant", "reduce_scatter", "all_to_all", "ppermute"}


@dataclass(frozen=True)
class Devices:
    """The axes of a mesh that the code sees one device of, in order. Devices are numbered in row-major order."""

    names: tuple[str, ...] = ()
    sizes: tuple[int, ...] = ()

    @property
    def count(self) -> int:
        return math.prod(self.sizes)

    def group(self, device: int, names: Sequence[str]) -> list[int]:
        """The devices that differ from this one only along these axes, with the first axis slowest."""
        group = [device]
        for axis in map(self.names.index, names):
            size, stride = self.sizes[axis], math.prod(self.sizes[axis + 1 :])
            first = -(device // stride % size) * stride
            group = [member + first + index * stride for member in group for index in range(size)]
        return group


class ShardMap:
    """Cuts the operands of a `shard_map` into each device's share, and puts its results together."""

    def __init__(self, graph: Graph, outer: Devices, equation: JaxprEqn) -> None:
        self._graph = graph
        self._params = equation.params
        mesh = equation.params["mesh"]
        names = [name for name in mesh.axis_names if name in equation.params["newly_manual_axes"]]
        sizes = [mesh.shape[name] for name in names]
        self.inner = Devices((*outer.names, *names), (*outer.sizes, *sizes))
        self._per_outer_device = math.prod(sizes)

    def dividing_axes(self, position: int) -> dict[int, dict[str, int]]:
        """For each axis of an operand that is mapped to the mesh, the names and sizes of the axes that divide it."""
        sizes = self._params["mesh"].shape
        spec = self._params["in_specs"][position]
        return {axis: {name: sizes[name] for name in _names(names)} for axis, names in enumerate(spec) if _names(names)}

    def shares(self, operands: Sequence[PerDevice]) -> list[PerDevice]:
        return [self._cut(*pair) for pair in zip(operands, self._params["in_specs"], strict=True)]

    def wholes(self, results: Sequence[PerDevice]) -> list[PerDevice]:
        firsts = range(0, self.inner.count, self._per_outer_device)
        return [
            tuple(self._whole(result, list(enumerate(spec)), device) for device in firsts)
            for result, spec in zip(results, self._params["out_specs"], strict=True)
        ]

    def _cut(self, operand: PerDevice, spec: Any) -> PerDevice:
        shares = [value for value in operand for _ in range(self._per_outer_device)]
        for axis, names in enumerate(spec):
            groups = [self.inner.group(device, _names(names)) for device in range(self.inner.count)]
            parts = {value: _split(self._graph, value, axis, len(groups[0])) for value in dict.fromkeys(shares)}
            shares = [parts[value][groups[device].index(device)] for device, value in enumerate(shares)]
        return tuple(shares)

    def _whole(self, result: PerDevice, axes: list[tuple[int, Any]], device: int) -> int:
        if not axes:
            return result[device]
        (axis, names), *later = axes
        parts = [self._whole(result, later, member) for member in self.inner.group(device, _names(names))]
        return _concatenate(self._graph, parts, axis)


def collective(
    graph: Graph, devices: Devices, equation: JaxprEqn, operands: Sequence[PerDevice]
) -> list[PerDevice] | None:
    """The results of an equation that passes values between devices, or None for any other equation."""
    name, params = equation.primitive.name, equation.params
    if name != "axis_index" and name not in _REDUCTIONS and name not in _EXCHANGES:
        return None
    names = _names(params["axes"] if name in _REDUCTIONS else params["axis_name"])
    if not set(names) <= set(devices.names):
        return None
    groups = [_group(devices, device, names, params) for device in range(devices.count)]
    if name == "axis_index":
        return [tuple(graph.add_constant(np.int32(group.index(at)), ()) for at, group in enumerate(groups))]

    results = []
    for operand in operands:
        sent = [tuple(operand[member] for member in group) for group in groups]
        received = {values: _received(graph, name, params, values) for values in dict.fromkeys(sent)}
        results.append(tuple(received[sent[device]][group.index(device)] for device, group in enumerate(groups)))
    return results


def _group(devices: Devices, device: int, names: Sequence[str], params: Mapping[str, Any]) -> list[int]:
    """The devices that this one exchanges values with, itself included."""
    group = devices.group(device, names)
    for indices in params.get("axis_index_groups") or ():
        if group.index(device) in indices:
            return [group[index] for index in indices]
    return group


def _received(graph: Graph, name: str, params: Mapping[str, Any], sent: Sequence[int]) -> list[int]:
    """What each device of a group gets from a collective, given what each sent."""
    count = len(sent)
    if name in _REDUCTIONS:
        return [_reduce(graph, _REDUCTIONS[name], sent)] * count
    if name == "ppermute":
        shape = graph.shapes[sent[0]]
        sources = {target: sent[source] for source, target in params["perm"]}
        # A device that nothing is sent to gets zeros.
        zeros = graph.add_node("sub", {}, [sent[0], sent[0]], [shape])[0]
        return [sources.get(target, zeros) for target in range(count)]
    if name == "all_to_all":
        parts = [_split(graph, value, params["split_axis"], count) for value in sent]
        return [_concatenate(graph, column, params["concat_axis"]) for column in zip(*parts, strict=True)]
    if name == "reduce_scatter":
        axis = params["scatter_dimension"]
        shares = _split(graph, _reduce(graph, "add", sent), axis, count)
        shape = graph.shapes[shares[0]]
        return shares if params["tiled"] else [_reshape(graph, x, (*shape[:axis], *shape[axis + 1 :])) for x in shares]
    axis, shape = params["all_gather_dimension"], graph.shapes[sent[0]]
    if not params["tiled"]:
        sent = [_reshape(graph, value, (*shape[:axis], 1, *shape[axis:])) for value in sent]
    return [_concatenate(graph, sent, axis)] * count


def _names(names: Any) -> tuple[str, ...]:
    """The mesh axes in one entry of a `PartitionSpec`, or in a collective's `axis_name`."""
    if names is None:
        return ()
    return tuple(names) if isinstance(names, tuple | list) else (names,)


def _reduce(graph: Graph, primitive: str, values: Sequence[int]) -> int:
    total = values[0]
    for value in itertools.islice(values, 1, None):
        (total,) = graph.add_node(primitive, {}, [total, value], [graph.shapes[total]])
    return total


def _reshape(graph: Graph, value: int, shape: tuple[int, ...]) -> int:
    return graph.add_node("reshape", {"new_sizes": shape, "dimensions": None}, [value], [shape])[0]


def _split(graph: Graph, value: int, axis: int, count: int) -> list[int]:
    if count == 1:
        return [value]
    shape = list(graph.shapes[value])
    shape[axis] //= count
    return graph.add_node("split", {"sizes": [shape[axis]] * count, "axis": axis}, [value], [tuple(shape)] * count)


def _concatenate(graph: Graph, values: Sequence[int], axis: int) -> int:
    if len(values) == 1:
        return values[0]
    shape = list(graph.shapes[values[0]])
    shape[axis] *= len(values)
    return graph.add_node("concatenate", {"dimension": axis}, values, [tuple(shape)])[0]
