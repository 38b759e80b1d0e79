"""Parameters as a folder that plain Orbax restores."""

import asyncio
import contextlib
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
from jax.experimental import multihost_utils
from jax.sharding import Sharding

from fluximport.errors import CheckpointError, FluxImportError
from fluximport.progress import Advance
from fluximport.saving import structure
from fluximport.saving.orbax_files import ENTRY_POINTS, earlier_files
from fluximport.storage.output import Output
from fluximport.targets.arrays import as_lazy
from fluximport.targets.trees import entries_of
from fluximport.tensors import LazyTensor

# Chunks of this size let each host of a later restore read little more than its own shard.
_CHUNK_BYTES = 16 << 20
_BATCH_BYTES = 32 << 20
_LONGEST_PATH = 4096


class _StreamingHandler(ocp.type_handlers.NumpyHandler):  # type: ignore[misc]
    """Reads lazy leaves a batch at a time, and lets each batch go before the next."""

    def __init__(self, advance: Advance) -> None:
        super().__init__(deepcopy_host_arrays=False)
        self._advance = advance

    async def serialize(self, values: Sequence[LazyTensor], infos: Sequence[Any], args: Any = None) -> list[Any]:
        start = 0
        while start < len(values):
            stop, size = start, 0
            while stop < len(values) and size < _BATCH_BYTES:
                size += values[stop].nbytes
                stop += 1
            chunking = [ocp.SaveArgs(chunk_byte_size=_CHUNK_BYTES)] * (stop - start)
            # A shared context would cache every version of the folder's index, and so grow with the model.
            context = ocp.type_handlers.get_ts_context(use_ocdbt=True)
            batch = [info.replace(ts_context=context) for info in infos[start:stop]]
            for write in await super().serialize([v.read() for v in values[start:stop]], batch, chunking):
                await asyncio.to_thread(write.result)
            self._advance(size)
            start = stop
        return []


def write_orbax(path: Output, layout: Any, leaves: Mapping[str, Any], advance: Advance) -> None:
    # Arrays that span devices go to Orbax as they are, so that each process writes its own shards.
    spread = {
        name for name, leaf in leaves.items() if isinstance(leaf, jax.Array) and len(leaf.sharding.device_set) > 1
    }
    values = {name: leaf if name in spread else as_lazy(leaf, name) for name, leaf in leaves.items()}
    _check_fit(path, values)
    registry = ocp.type_handlers.create_type_handler_registry(
        (LazyTensor, _StreamingHandler(advance)), (jax.Array, ocp.type_handlers.get_type_handler(jax.Array))
    )
    tree = structure.unflatten(layout, lambda name, _: values[name], freeze=False)
    with _shared_output(path) as temporary, _blamed_on(path, "cannot write it"):
        # Weights hardly compress, and trying takes several times as long as writing them.
        handler = ocp.PyTreeCheckpointHandler(type_handler_registry=registry, use_compression=False)
        with ocp.Checkpointer(handler) as checkpointer:
            checkpointer.save(temporary, args=ocp.args.PyTreeSave(tree), custom_metadata=structure.to_metadata(layout))
    advance(sum(values[name].nbytes for name in spread))


def _check_fit(path: Output, values: Mapping[str, Any]) -> None:
    dotted: dict[str, str] = {}
    for name, value in values.items():
        other = dotted.setdefault(name.replace("/", "."), name)
        if not value.size or other != name:
            cause = f"cannot tell {other!r} from {name!r}" if value.size else f"cannot hold the empty array {name!r}"
            raise CheckpointError(f"{path}: Orbax {cause}. Save to a .safetensors file.")


@contextlib.contextmanager
def _shared_output(path: Output) -> Iterator[Path]:
    """A temporary folder that every process writes into, and that the first one then renames to `path`."""
    with contextlib.ExitStack() as stack:
        if path.orbax_location is None:
            raise path.error("Orbax cannot write there")
        scratch = Path(path.location)
        if jax.process_index() == 0:
            writing = path.write_files(replaces=earlier_files(path), entry_points=ENTRY_POINTS)
            scratch = Path(stack.enter_context(writing).folder.location)
        if jax.process_count() > 1:
            name = np.frombuffer(os.fsencode(scratch).ljust(_LONGEST_PATH, b"\0"), np.uint8)
            sent = multihost_utils.broadcast_one_to_all(name)
            scratch = Path(os.fsdecode(np.asarray(sent, np.uint8).tobytes().rstrip(b"\0")))
        # Orbax makes a temporary folder of its own beside its output. One level down, a failure removes that too.
        inner = scratch.absolute() / ".checkpoint"
        yield inner
        if jax.process_index() == 0:
            for item in inner.iterdir():
                item.rename(scratch / item.name)
            inner.rmdir()
    if jax.process_count() > 1:
        multihost_utils.sync_global_devices("fluximport.save_params")


@contextlib.contextmanager
def _blamed_on(path: object, what: str) -> Iterator[None]:
    try:
        yield
    except (FluxImportError, MemoryError):
        raise
    except Exception as error:
        cause = error
        while cause.__cause__ is not None and isinstance(cause.__cause__, Exception):
            cause = cause.__cause__
        raise CheckpointError(f"{path}: {what}: {str(cause).split(' [')[0]}") from error


class OrbaxFolder:
    """The arrays of an Orbax folder, by path."""

    def __init__(self, path: Path) -> None:
        self._path = path.absolute()
        with _blamed_on(path, "cannot read this Orbax folder"), ocp.PyTreeCheckpointer() as checkpointer:
            step = checkpointer.metadata(self._path)
            self.metadata = step.custom_metadata or {}
            self.tree = step.item_metadata.tree
            entries = entries_of(self.tree)
            self.abstract = {e.path: jax.ShapeDtypeStruct(e.leaf.shape, e.leaf.dtype) for e in entries}

    def restore(self, wanted: Mapping[str, Sharding | None]) -> dict[str, Any]:
        """Read these arrays: each process its own shards, or into NumPy where there is no sharding."""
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
            _blamed_on(self._path, "cannot read this Orbax folder"),
            ocp.PyTreeCheckpointer() as checkpointer,
        ):
            restored = checkpointer.restore(self._path, args=request)
        return {entry.path: entry.leaf for entry in entries_of(restored) if entry.path in wanted}
