"""A recording as JSON, for the metadata of a trace's file. Arrays go by their names in that file.

Version 2 added `run`, `constants`, `weight_uses`, `still_rounded` and the masks at the end of each call. A file of
version 1 opens without them.
"""

import json
import re
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any, TypeVar

from fluximport.parity.containers import Fields, children_of, named_tuple
from fluximport.parity.formulas import Formula
from fluximport.parity.recording import (
    ROOT,
    Array,
    ModuleCall,
    RecordedModule,
    RecordedOutput,
    Recording,
    Sample,
    TorchRun,
)
from fluximport.parity.weight_uses import Fold, RecordedSplit, SumTerm, WeightUses

T = TypeVar("T")


class _ArrayNames:
    """Gives each array one name. `extra` gathers the arrays that are no module's output."""

    def __init__(self, recording: Recording) -> None:
        self._names = {id(array): call.name(key) for call in recording.calls for key, array in call.outputs.items()}
        self.extra: dict[str, Array] = {}

    def of(self, array: Array, proposal: str) -> str:
        if id(array) not in self._names:
            self._names[id(array)] = proposal
            self.extra[proposal] = array
        return self._names[id(array)]


def encode(recording: Recording) -> tuple[str, dict[str, Array]]:
    """The recording as JSON, and the arrays that it names which are not also outputs of modules."""
    names = _ArrayNames(recording)
    data = vars(recording) | {
        "modules": {name: asdict(module) for name, module in recording.modules.items()},
        "calls": [_encode_call(call, names) for call in recording.calls],
        "samples": {name: asdict(sample) for name, sample in recording.samples.items()},
        "weight_uses": _encode_weight_uses(recording.weight_uses),
        "run": None if recording.run is None else _encode_run(recording.run, names),
    }
    return json.dumps(data), names.extra


def _encode_call(call: ModuleCall, names: _ArrayNames) -> list[Any]:
    inputs = [names.of(array, call.name(f"<input {number}>")) for number, array in enumerate(call.inputs)]
    reads = {key: _encode_mask(mask) for key, mask in call.reads.items()}
    input_reads = [_encode_mask(mask) for mask in call.input_reads]
    return [call.module, call.label, list(call.outputs), inputs, reads, input_reads]


def _encode_run(run: TorchRun, names: _ArrayNames) -> dict[str, Any]:
    return vars(run) | {
        "inputs": {key: names.of(array, f"{ROOT}:<argument {key}>") for key, array in run.inputs.items()},
        "output": _encode_output(run.output, names),
        "backbones": {module: _encode_output(output, names) for module, output in run.backbones.items()},
    }


def _encode_weight_uses(uses: WeightUses) -> dict[str, Any]:
    return vars(uses) | {
        "formulas": [formula.to_json() for formula in uses.formulas],
        "folds": {name: [weight.to_json(), bias and bias.to_json()] for name, (weight, bias) in uses.folds.items()},
        "norm_formulas": [formula.to_json() for formula in uses.norm_formulas],
    }


def _encode_output(node: Any, names: _ArrayNames) -> Any:
    if node is None:
        return None
    if isinstance(node, RecordedOutput):
        array = names.of(node.array, f"<result {len(names.extra)}>")
        return ["array", [node.name, array, _encode_mask(node.reads), node.is_feature_map]]
    kind = "named tuple" if isinstance(node, tuple) and hasattr(node, "_fields") else type(node).__name__
    return [kind, [[key, _encode_output(child, names)] for key, child in children_of(node).items()]]


def _encode_mask(mask: int) -> list[tuple[int, int]]:
    """The runs of set bits. Tensors are numbered as they are read, so there are few."""
    lowest_bit_first = f"{mask:b}"[::-1]
    return [found.span() for found in re.finditer("1+", lowest_bit_first)]


def decode(text: str, arrays: Mapping[str, Array]) -> Recording:
    """The opposite of `encode`. Damage raises `KeyError`, `TypeError` or `ValueError`."""
    data = _a(dict, json.loads(text))
    run = None if data.get("run") is None else _decode_run(_a(dict, data["run"]), arrays)
    tensor_count = len(run.tensors) if run else 0
    return Recording(
        framework=_a(str, data["framework"]),
        modules={name: _decode_module(entry) for name, entry in _a(dict, data["modules"]).items()},
        calls=[_decode_call(entry, arrays, tensor_count) for entry in data["calls"]],
        unreached=_all(str, data["unreached"]),
        is_ordered=_a(bool, data["is_ordered"]),
        samples={name: _decode_sample(entry) for name, entry in _a(dict, data.get("samples", {})).items()},
        constants=_all(float, data.get("constants", [])),
        weight_uses=_decode_weight_uses(data["weight_uses"]) if "weight_uses" in data else WeightUses(),
        still_rounded=_all(str, data.get("still_rounded", [])),
        run=run,
    )


def _decode_module(entry: Any) -> RecordedModule:
    return RecordedModule(
        _a(str, entry["kind"]),
        _a(bool, entry["has_weights"]),
        None if entry["epsilon"] is None else _a(float, entry["epsilon"]),
        {key: _a(str, value) for key, value in _a(dict, entry["window"]).items()},
        _a(bool, entry["is_training"]),
        _all(str, entry["aliases"]),
        _a(str, entry["tied_to"]),
        None if entry.get("heads") is None else _a(int, entry["heads"]),
    )


def _decode_sample(entry: Any) -> Sample:
    return Sample(tuple(_all(int, entry["shape"])), tuple(_all(float, entry["values"])), _a(str, entry["same_as"]))


def _decode_call(entry: Any, arrays: Mapping[str, Array], tensor_count: int) -> ModuleCall:
    module, label, keys, inputs, *masks = entry
    call = ModuleCall(_a(str, module), _a(str, label), {}, [arrays[name] for name in _all(str, inputs)])
    call.outputs.update({key: arrays[call.name(key)] for key in _all(str, keys)})
    if masks:
        reads, input_reads = masks
        call.reads.update({key: _decode_mask(runs, tensor_count) for key, runs in _a(dict, reads).items()})
        call.input_reads.extend(_decode_mask(runs, tensor_count) for runs in input_reads)
    return call


def _decode_run(entry: Mapping[str, Any], arrays: Mapping[str, Array]) -> TorchRun:
    tensors = _all(str, entry["tensors"])
    backbones = _a(dict, entry["backbones"])
    return TorchRun(
        inputs={key: arrays[name] for key, name in _a(dict, entry["inputs"]).items()},
        output=_decode_output(entry["output"], arrays, len(tensors)),
        backbones={module: _decode_output(output, arrays, len(tensors)) for module, output in backbones.items()},
        tensors=tensors,
        rows={name: (_a(int, read), _a(int, total)) for name, (read, total) in _a(dict, entry["rows"]).items()},
        rounded=_all(str, entry["rounded"]),
        rotary_bases=_all(float, entry["rotary_bases"]),
        gelu_forms=_all(str, entry["gelu_forms"]),
    )


def _decode_weight_uses(entry: Any) -> WeightUses:
    return WeightUses(
        splits={name: list(map(_decode_split, splits)) for name, splits in _a(dict, entry["splits"]).items()},
        joins=[_all(str, names) for names in entry["joins"]],
        sums=[list(map(_decode_term, terms)) for terms in entry["sums"]],
        formulas=list(map(Formula.from_json, entry["formulas"])),
        folds={
            name: Fold(Formula.from_json(weight), None if bias is None else Formula.from_json(bias))
            for name, (weight, bias) in _a(dict, entry["folds"]).items()
        },
        norm_formulas=list(map(Formula.from_json, entry["norm_formulas"])),
    )


def _decode_split(entry: Any) -> RecordedSplit:
    axis, sizes, groups, order = entry
    split = RecordedSplit(_a(int, axis), tuple(_all(int, sizes)), _a(int, groups), tuple(_all(int, order)))
    are_parts = groups > 0 and len(sizes) > 1 and all(size > 0 and size % groups == 0 for size in sizes)
    if axis < 0 or not are_parts or sorted(order) != list(range(len(sizes))):
        raise ValueError(f"{entry} is no split of a tensor")
    return split


def _decode_term(entry: Any) -> SumTerm:
    name, start, stop = entry
    return SumTerm(_a(str, name), _a(int, start), _a(int, stop))


def _decode_output(entry: Any, arrays: Mapping[str, Array], tensor_count: int) -> Any:
    if entry is None:
        return None
    kind, content = entry
    if kind == "array":
        name, array, reads, is_feature_map = content
        return RecordedOutput(_a(str, name), arrays[array], _decode_mask(reads, tensor_count), _a(bool, is_feature_map))
    children = Fields({key: _decode_output(child, arrays, tensor_count) for key, child in content})
    match kind:
        case "Fields":
            return children
        case "named tuple":
            return named_tuple(children)
        case "tuple":
            return tuple(children.values())
        case "list":
            return list(children.values())
    raise ValueError(f"{kind!r} is no kind of container")


def _decode_mask(runs: Any, tensor_count: int) -> int:
    mask = 0
    for start, stop in runs:
        if not 0 <= _a(int, start) < _a(int, stop) <= tensor_count:
            raise ValueError(f"tensors {start} to {stop} are not among the {tensor_count} that were read")
        mask |= (1 << stop) - (1 << start)
    return mask


def _a(kind: type[T], value: object) -> T:
    if not isinstance(value, kind):
        raise TypeError(f"a {type(value).__name__} stands for a {kind.__name__}")
    return value


def _all(kind: type[T], values: object) -> list[T]:
    return [_a(kind, value) for value in _a(list, values)]
