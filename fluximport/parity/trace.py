"""Named arrays in the order recorded, and their file."""

import json
import os
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from fluximport.checkpoint import open_checkpoint, read_state_dict
from fluximport.errors import CheckpointError, FluxImportError
from fluximport.formats.live import lazy_tensor
from fluximport.formats.output_kinds import TRACE_VERSION_KEY, checkpoint_kind
from fluximport.formats.safetensors_writer import write_safetensors
from fluximport.parity.encoding import decode, encode
from fluximport.parity.recording import Array, ModuleCall, Recording
from fluximport.storage.messages import about
from fluximport.storage.output import StorageOptions, resolve_output
from fluximport.tensors import from_array

_VERSION = "2"
_READABLE_VERSIONS = ("1", _VERSION)
_KIND = checkpoint_kind("a saved trace", lambda contents: TRACE_VERSION_KEY in contents.metadata)


class Trace(Mapping[str, Array]):
    """Named NumPy arrays of any dtype, in the order recorded. Names can be added, but not replaced.

    `record_torch` and `record_flax` name each output after its module:

    | Name | Stands for |
    |---|---|
    | `fc` | The output of the module `fc` |
    | `fc#2` | That of its second call |
    | `lstm:0`, `head:logits` | One entry of a tuple or a dict that it returned |
    | `<model>` | The output of the model itself |

    Args:
        arrays: NumPy, JAX or PyTorch arrays to start with, by name. They are copied.

    Examples:
        >>> trace = fx.Trace({"image": np.zeros((2, 2), np.uint8)})
        >>> trace["depth"] = np.ones((2, 2), np.float32)
        >>> trace.save("traces/scene.safetensors")
        >>> list(fx.Trace.load("traces/scene.safetensors"))
        ['image', 'depth']
    """

    def __init__(self, arrays: Mapping[str, Any] | None = None, /) -> None:
        self._arrays: dict[str, Array] = {}
        self._recording = Recording()
        for name, array in (arrays or {}).items():
            self[name] = array

    def __getitem__(self, name: str) -> Array:
        return self._arrays[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._arrays)

    def __len__(self) -> int:
        return len(self._arrays)

    def __setitem__(self, name: str, array: Any) -> None:
        """Add a copy of a NumPy, JAX or PyTorch array."""
        if not isinstance(name, str) or not name:
            raise FluxImportError(f"the names in a trace are text, and not empty: {name!r} will not do")
        tensor = lazy_tensor(array if hasattr(array, "dtype") else np.asarray(array))
        if tensor is None or tensor.problem is not None:
            cause = "it is not an array of numbers" if tensor is None else tensor.problem
            raise FluxImportError(f"cannot add {name!r} to a trace: {cause}")
        self._add(ModuleCall(name, name, {"": tensor.read()}))

    def __repr__(self) -> str:
        return f"<Trace of {len(self)} arrays>"

    @property
    def unreached(self) -> list[str]:
        """The layers that have weights, but that the recorder never saw called."""
        return list(self._recording.unreached)

    def save(self, path: str | os.PathLike[str], *, storage_options: StorageOptions = None) -> None:
        """Write a plain safetensors file, which also holds the layers' inputs. Missing folders are created.

        Args:
            path: A local path or an fsspec URL. A file that is there is replaced only if it is a trace too.
            storage_options: For a URL, the options of its fsspec file system.
        """
        recording, inputs = encode(self._recording)
        tensors = {name: from_array(array) for name, array in (inputs | self._arrays).items()}
        metadata = {TRACE_VERSION_KEY: _VERSION, "order": json.dumps(list(self)), "recording": recording}
        write_safetensors(resolve_output(path, storage_options), tensors, kind=_KIND, metadata=metadata)

    @classmethod
    def load(cls, path: str | os.PathLike[str], *, storage_options: StorageOptions = None) -> "Trace":
        """Read a saved trace, or any other safetensors file, whose arrays then come in the file's order.

        A trace that version 0.2 saved still serves `compare_traces`. A verdict needs one that was recorded since.

        Args:
            path: A local path or an fsspec URL.
            storage_options: For a URL, the options of its fsspec file system.

        Returns:
            The trace, with all of its arrays in memory.
        """
        with open_checkpoint(path, raw=True, storage_options=storage_options) as file:
            version = file.metadata.get(TRACE_VERSION_KEY)
            if version not in (None, *_READABLE_VERSIONS):
                cause = f"it is a trace of version {version}, and this fluximport reads up to {_VERSION}. Upgrade."
                raise CheckpointError(about(file.source, cause))
            arrays = read_state_dict(file, raw=True)
        if version is None:
            calls = [ModuleCall(name, name, {"": array}) for name, array in arrays.items()]
            return trace_of(Recording(calls=calls, is_ordered=False))
        try:
            return trace_of(decode(file.metadata["recording"], arrays))
        except (KeyError, TypeError, ValueError, RecursionError, FluxImportError) as error:
            raise CheckpointError(about(file.source, f"its trace metadata is damaged ({error!r})")) from None

    def _add(self, call: ModuleCall) -> None:
        for key, array in call.outputs.items():
            if (name := call.name(key)) in self._arrays:
                raise FluxImportError(f"the trace already holds {name!r}. Give each array a name of its own.")
            self._arrays[name] = array
        self._recording.calls.append(call)


def trace_of(recording: Recording) -> Trace:
    trace = Trace()
    calls, recording.calls = recording.calls, []
    trace._recording = recording
    for call in calls:
        trace._add(call)
    return trace


def recording_of(trace: Mapping[str, Any]) -> Recording:
    if not isinstance(trace, Mapping):
        raise FluxImportError(
            f"a trace is a Trace or a dict of arrays, not a {type(trace).__name__}. For a file, use fx.Trace.load."
        )
    return (trace if isinstance(trace, Trace) else Trace(trace))._recording
