"""Parameters as a folder that plain Orbax restores."""

import asyncio
import contextlib
import json
import tempfile
import uuid
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
from jax.sharding import Sharding
from numpy.typing import NDArray
from orbax.checkpoint._src.metadata import array_metadata_store
from orbax.checkpoint._src.serialization.types import DefaultSerializationStatusCallback, TransferPriority

from fluximport.errors import CheckpointError, FluxImportError
from fluximport.formats.larger_model import Sizes, check_not_larger, is_toy_beside
from fluximport.formats.orbax_files import ENTRY_POINTS, earlier_files, orbax_files
from fluximport.progress import Advance
from fluximport.saving import structure
from fluximport.saving.hosts import from_process, on_first_process
from fluximport.storage.messages import about
from fluximport.storage.output import FolderChange, Output, Staging, resolve_output
from fluximport.targets.arrays import as_lazy
from fluximport.targets.trees import entries_of
from fluximport.tensors import Copier, LazyTensor, computed

# Chunks of this size let each host of a later restore read little more than its own shard.
_CHUNK_BYTES = 16 << 20
_BATCH_BYTES = 32 << 20
# How much of the arrays that span devices each host holds at a time. Orbax counts in whole gigabytes.
_HOST_GIGABYTES = 1


class _StreamingHandler(ocp.type_handlers.NumpyHandler):  # type: ignore[misc]
    """Reads lazy leaves a batch at a time, and lets each batch go before the next."""

    def __init__(self, copier: Copier, advance: Advance) -> None:
        super().__init__(deepcopy_host_arrays=False)
        self._copier, self._advance = copier, advance

    async def serialize(self, values: Sequence[LazyTensor], infos: Sequence[Any], args: Any = None) -> list[Any]:
        start = 0
        while start < len(values):
            stop, size = start, 0
            while stop < len(values) and size < _BATCH_BYTES:
                size += values[stop].nbytes
                stop += 1
            chunking = [ocp.SaveArgs(chunk_byte_size=_CHUNK_BYTES)] * (stop - start)
            # A shared context would cache every version of the folder's index, and so grow with the model.
            context = type(infos[start].ts_context)(infos[start].ts_context.spec)
            batch = [info.replace(ts_context=context) for info in infos[start:stop]]
            for write in await super().serialize(list(map(self._read, values[start:stop])), batch, chunking):
                await asyncio.to_thread(write.result)
            self._advance(size)
            start = stop
        return []

    def _read(self, tensor: LazyTensor) -> NDArray[Any]:
        (array,) = self._copier.slabs(tensor, tensor.nbytes)
        return array


class _NoArrayIsUrgent(DefaultSerializationStatusCallback):  # type: ignore[misc]
    def key_priority(self, _: object) -> Any:
        return TransferPriority.ASYNCHRONOUS_DEPRIORITIZED


def _bounded_array_handler() -> Any:
    """Orbax's handler of JAX arrays, made to obey the limit on host memory.

    Urgent arrays are exempt from that limit, and by default all are urgent. Orbax has no stable public name for this.
    """
    handler = ocp.type_handlers.get_type_handler(jax.Array)
    if type(handler) is not ocp.type_handlers.ArrayHandler:
        # The program has registered a handler of its own, which it needs.
        return handler
    return type(handler)(array_metadata_store=array_metadata_store.Store(), callback=_NoArrayIsUrgent())


def write_orbax(output: Output, layout: Any, leaves: Mapping[str, Any], sizes: Sizes, advance: Advance) -> None:
    """Every process must call this."""
    if output.orbax_location is None:
        on_first_process(leaves, partial(_write_and_upload, output, layout, sizes, advance), always=True)
        return
    # Arrays that span devices go to Orbax as they are, so that each process writes its own shards.
    spread = {
        name for name, leaf in leaves.items() if isinstance(leaf, jax.Array) and len(leaf.sharding.device_set) > 1
    }
    values = {name: leaf if name in spread else as_lazy(leaf, name) for name, leaf in leaves.items()}
    _check_fit(output, values)
    # The first process alone judges the output, and moves the files into it.
    with contextlib.ExitStack() as stack:
        scratch = from_process(0, lambda: stack.enter_context(_staging(output, sizes)).folder.orbax_location)
        with _errors_about(output.name, "cannot write it"):
            _save(str(scratch), layout, values, advance, ocp.options.MultiprocessingOptions())
        from_process(0, stack.close)
    advance(sum(values[name].nbytes for name in spread))


def _write_and_upload(
    output: Output, layout: Any, sizes: Sizes, advance: Advance, tensors: Mapping[str, LazyTensor]
) -> None:
    """For a store that Orbax cannot open: write a local folder from this one process, and upload that."""
    _check_fit(output, tensors)
    with _staging(output, sizes) as staging, tempfile.TemporaryDirectory(prefix="fluximport-") as scratch:
        local = resolve_output(scratch) / "checkpoint"
        with _errors_about(output.name, f"cannot write its temporary copy in {scratch}"):
            _save(local.location, layout, tensors, advance, _first_process_alone())
        local.copy_files(local.walk(), staging.folder)


def _first_process_alone() -> Any:
    """Options under which Orbax waits for no other process."""
    return ocp.options.MultiprocessingOptions(active_processes={0}, barrier_sync_key_prefix=uuid.uuid4().hex)


def _staging(output: Output, new: Sizes) -> contextlib.AbstractContextManager[Staging]:
    def judge() -> FolderChange:
        earlier = earlier_files(output)
        # Opening a save may mean downloading it, so its list of names and the size of its files are asked first.
        if "_METADATA" in earlier and (not _has_only(output, new) or is_toy_beside(_bytes_in(output, earlier), new)):
            with open_orbax_folder(output) as old:
                check_not_larger(output, old.tensors(_first_process_alone()), new)
        return FolderChange(set(earlier))

    return output.write_files(judge, entry_points=ENTRY_POINTS)


def _bytes_in(folder: Output, names: Collection[str]) -> int:
    """The size of these files. A save is not compressed, so it has no more values than that."""
    total = 0
    for name in names:
        # A killed save may have left a link to nothing, which holds no values.
        with contextlib.suppress(FileNotFoundError), contextlib.closing((folder / name).open()) as file:
            total += file.size
    return total


def _has_only(folder: Output, paths: Collection[str]) -> bool:
    """Whether the folder's record shows that its save has no array besides these."""
    try:
        entries = json.loads((folder / "_METADATA").read_bytes())["tree_metadata"].values()
        arrays = [entry for entry in entries if not entry["value_metadata"].get("skip_deserialize")]
        return all("/".join(str(key["key"]) for key in array["key_metadata"]) in paths for array in arrays)
    except (ValueError, LookupError, TypeError, AttributeError):
        return False


def _save(location: str, layout: Any, values: Mapping[str, Any], advance: Advance, processes: Any) -> None:
    copier = Copier(value for value in values.values() if isinstance(value, LazyTensor))
    registry = ocp.type_handlers.create_type_handler_registry(
        (LazyTensor, _StreamingHandler(copier, advance)), (jax.Array, _bounded_array_handler())
    )
    tree = structure.unflatten(layout, lambda name, _: values[name], freeze=False)
    # Weights hardly compress, and trying takes several times as long as writing them.
    handler = ocp.PyTreeCheckpointHandler(
        type_handler_registry=registry,
        use_compression=False,
        multiprocessing_options=processes,
        save_device_host_concurrent_gb=_HOST_GIGABYTES,
    )
    with copier, jax.set_mesh(None), ocp.Checkpointer(handler, multiprocessing_options=processes) as checkpointer:
        checkpointer.save(location, args=ocp.args.PyTreeSave(tree), custom_metadata=structure.to_metadata(layout))


def _check_fit(output: Output, values: Mapping[str, Any]) -> None:
    dotted: dict[str, str] = {}
    for name, value in values.items():
        other = dotted.setdefault(name.replace("/", "."), name)
        if not value.size or other != name:
            cause = f"cannot tell {other!r} from {name!r}" if value.size else f"cannot hold the empty array {name!r}"
            raise output.error(f"Orbax {cause}. Save to a .safetensors file.")


@contextlib.contextmanager
def _errors_about(name: str, what: str) -> Iterator[None]:
    try:
        yield
    except (FluxImportError, MemoryError):
        raise
    except Exception as error:
        cause = error
        while cause.__cause__ is not None and isinstance(cause.__cause__, Exception):
            cause = cause.__cause__
        raise CheckpointError(about(name, f"{what}: {str(cause).split(' [')[0]}")) from error


class OrbaxFolder:
    """The arrays of an Orbax folder, by path."""

    def __init__(self, location: str, name: str) -> None:
        self._path, self._name = location, name
        with _errors_about(name, "cannot read this Orbax folder"), ocp.PyTreeCheckpointer() as checkpointer:
            step = checkpointer.metadata(self._path)
            self.metadata = step.custom_metadata or {}
            self.tree = step.item_metadata.tree
            entries = entries_of(self.tree)
            self.abstract = {e.path: jax.ShapeDtypeStruct(e.leaf.shape, e.leaf.dtype) for e in entries}

    def tensors(self, processes: Any = None) -> dict[str, LazyTensor]:
        """The arrays as lazy tensors, each of which is read whole."""

        def read(name: str) -> Any:
            return self.restore({name: None}, processes)[name]

        return {name: computed(partial(read, name), [], a.shape, a.dtype) for name, a in self.abstract.items()}

    def restore(self, wanted: Mapping[str, Sharding | None], processes: Any = None) -> dict[str, Any]:
        """Read these arrays: each process its own shards, or into NumPy where there is no sharding.

        `processes` are Orbax's options for who takes part. By default, every process must make the call.
        """
        processes = processes or ocp.options.MultiprocessingOptions()
        handler = ocp.PyTreeCheckpointHandler(multiprocessing_options=processes)
        layout = jax.tree.structure(self.tree)
        items, arguments = [], []
        for name, abstract in self.abstract.items():
            items.append(abstract if name in wanted else ocp.PLACEHOLDER)
            if (sharding := wanted.get(name)) is None:
                arguments.append(ocp.RestoreArgs(restore_type=np.ndarray))
            else:
                arguments.append(ocp.ArrayRestoreArgs(restore_type=jax.Array, sharding=sharding))
        request = ocp.args.PyTreeRestore(jax.tree.unflatten(layout, items), jax.tree.unflatten(layout, arguments))
        with (
            _errors_about(self._name, "cannot read this Orbax folder"),
            jax.set_mesh(None),
            ocp.Checkpointer(handler, multiprocessing_options=processes) as checkpointer,
        ):
            restored = checkpointer.restore(self._path, args=request)
        return {entry.path: entry.leaf for entry in entries_of(restored) if entry.path in wanted}


@contextlib.contextmanager
def open_orbax_folder(source: Output) -> Iterator[OrbaxFolder]:
    """The folder where it lies, or a temporary copy if Orbax cannot work there."""
    if source.orbax_location is not None:
        yield OrbaxFolder(source.orbax_location, source.name)
        return
    with tempfile.TemporaryDirectory(prefix="fluximport-") as scratch:
        source.copy_files(orbax_files(source), resolve_output(scratch))
        yield OrbaxFolder(scratch, source.name)
