"""The hooks on a PyTorch model's modules during one forward pass, and the `TorchRun` that comes of them."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from fluximport.parity.containers import as_plain, entries_in
from fluximport.parity.record.recorder import Recorder, arrays_in, inputs_in
from fluximport.parity.record.torch_facts import ChannelAxes, Constants, unrounded
from fluximport.parity.record.torch_operations import Operations
from fluximport.parity.record.torch_reads import Reads
from fluximport.parity.record.uses.observer import WeightUseObserver
from fluximport.parity.recording import ROOT, Array, RecordedModule, RecordedOutput, TorchRun


@dataclass(frozen=True)
class _Entered:
    """What is known of a module's call before it runs."""

    inputs: list[Array]
    input_reads: list[int]
    may_be_backbone: bool


class TorchWatcher:
    """Runs a model once. `state` has each tensor of the model once, under its name in the state dict."""

    def __init__(self, model: Any, state: Mapping[str, Any], recorder: Recorder, arguments: Mapping[str, Any]) -> None:
        self._recorder = recorder
        self._reads = Reads(state)
        self._maps = ChannelAxes()
        buffers = {name: buffer for name, buffer in model.named_buffers() if not self._reads.is_weight(buffer)}
        widths = sorted({tensor.shape[-1] for tensor in state.values() if tensor.ndim})
        restored = {buffer: values for buffer in buffers.values() if (values := unrounded(buffer, widths)) is not None}
        given = [value for value in arguments.values() if isinstance(value, torch.Tensor)]
        self.constants = Constants(buffers, self._reads.is_weight, [*given, *restored])
        self.weight_uses = WeightUseObserver(state)
        self.operations = Operations([self._reads, self._maps, self.constants, self.weight_uses])
        for buffer, values in restored.items():
            self.operations.compute_with(buffer, values)
            if len(values) == 1:
                self.constants.numbers[values.item()] = None
        self._inputs = {key: copy for key, value in arguments.items() if (copy := self._copy(value)) is not None}
        self._blocks: dict[str, tuple[Any, int]] = {}
        """For each block that started from the model's input, its output, and the count of reads when it ended."""

    def watch(self, module: Any, path: str, description: RecordedModule, stack: ExitStack) -> None:
        """Put hooks on a module until `stack` closes."""
        is_wanted = any(map(self._recorder.wants, (path, *description.aliases)))
        is_block = bool(path) and description.has_weights and next(module.children(), None) is not None
        running: list[_Entered] = []

        def before(_: Any, args: Any, kwargs: Any) -> None:
            with self.operations.paused():
                running.append(self._enter(args, kwargs, is_wanted, is_block))

        def after(_: Any, args: Any, output: Any) -> None:
            with self.operations.paused():
                self._leave(path, description, running.pop(), output, is_wanted)

        stack.callback(module.register_forward_pre_hook(before, with_kwargs=True).remove)
        stack.callback(module.register_forward_hook(after).remove)

    def finish(self, output: Any) -> TorchRun:
        """The run that gave `output`."""
        whole = self._whole(ROOT, output)
        outermost_first = sorted(self._blocks, key=lambda path: path.count("."))
        with_a_head = [path for path in outermost_first if self._blocks[path][1] < self._reads.count]
        return TorchRun(
            inputs=self._inputs,
            output=whole,
            backbones={path: self._blocks[path][0] for path in with_a_head},
            tensors=self._reads.names(),
            rows=self._reads.rows(),
            rounded=list(self.constants.rounded),
            rotary_bases=list(self.constants.rotary_bases),
            gelu_forms=sorted(self.constants.gelu_forms),
        )

    def _enter(self, args: Sequence[Any], kwargs: Mapping[str, Any], is_wanted: bool, is_block: bool) -> _Entered:
        inputs, input_reads = [], []
        for tensor in inputs_in(args, kwargs) if is_wanted else []:
            if (copy := self._copy(tensor)) is not None:
                inputs.append(copy)
                input_reads.append(self._reads.mask_of(tensor))
        given = (tensor for _, tensor in arrays_in([args, kwargs]))
        return _Entered(inputs, input_reads, is_block and not any(map(self._reads.follows_parameters, given)))

    def _leave(self, path: str, description: RecordedModule, entered: _Entered, output: Any, is_wanted: bool) -> None:
        tensors = dict(arrays_in(output)) if is_wanted else {}
        widened = {key: self.operations.widened(tensor) for key, tensor in tensors.items()}
        call = self._recorder.add(path, description, entered.inputs, widened)
        call.reads.update({key: self._reads.mask_of(tensors[key]) for key in call.outputs})
        call.input_reads.extend(entered.input_reads)
        if entered.may_be_backbone and path not in self._blocks:
            self._blocks[path] = self._whole(path, output), self._reads.count

    def _whole(self, label: str, output: Any) -> Any:
        def convert(place: str, value: Any) -> RecordedOutput | None:
            is_tensor = isinstance(value, torch.Tensor)
            array = self._copy(value if is_tensor else np.asarray(value))
            if array is None:
                return None
            is_feature_map = is_tensor and self._maps.channel_axis(value) == 1
            return RecordedOutput(
                f"{label}:{place}" if place else label, array, self._reads.mask_of(value), is_feature_map
            )

        return as_plain(output, convert, _is_array_or_number, entries_in)

    def _copy(self, value: Any) -> Array | None:
        return self._recorder.copy(self.operations.widened(value))


def _is_array_or_number(node: Any) -> bool:
    return isinstance(node, torch.Tensor | np.ndarray | np.generic | int | float)
