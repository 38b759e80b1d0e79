"""Opening a checkpoint, whatever holds it.

What serves only folders, parts or adapters is imported where it is needed, so that a plain file does not wait for it.
"""

import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Literal

from numpy.typing import DTypeLike, NDArray

from fluximport.checkpoint.checkpoint import Checkpoint
from fluximport.checkpoint.choices import Choices, choose
from fluximport.checkpoint.names import Axes
from fluximport.checkpoint.precision import checked_dequantize
from fluximport.checkpoint.source import Opened, Source, member_name, open_files
from fluximport.collector import collector_paused
from fluximport.errors import CheckpointError
from fluximport.formats.non_checkpoints import HEAD_BYTES, refuse_non_checkpoint
from fluximport.formats.reading import Reading, errors_about
from fluximport.storage.messages import about
from fluximport.storage.sources import StorageOptions
from fluximport.tensors import LazyTensor, read_all

if TYPE_CHECKING:
    from fluximport.checkpoint.adapters.applying import OpenedAdapter


def open_checkpoint(
    source: Source,
    *,
    key: str | None = None,
    select: str | None = None,
    strip_prefix: str | None = None,
    raw: bool = False,
    verify: bool | None = None,
    dequantize: bool | DTypeLike | None = False,
    adapter: Source | Literal[False] | None = None,
    parts: Axes | None = None,
    storage_options: StorageOptions = None,
) -> Checkpoint:
    """Open a checkpoint as a mapping of lazy tensors. No weight is read, and no code in it is run.

    Args:
        source: a file, a folder, a shard index, `hf://org/repo[@revision][/file]` or an fsspec URL; or an
            open checkpoint, or a mapping of NumPy, JAX or PyTorch arrays.
        key: the dotted path of the dict to read. By default the weights are found.
        select: keep only this subtree, and drop its prefix.
        strip_prefix: drop this prefix from the names that have it, after `select`.
        raw: give every tensor under its full path, with no name changed.
        verify: when to check the CRCs of a zip file. By default each record is checked as it is read. True checks
            all of them on opening, which reads the whole file, and False checks none.
        dequantize: give the weights that `config.json` describes as quantized as dense tensors, under their usual
            names. True gives them in the model's dtype, and a dtype such as `"float32"` in that.
        adapter: a PEFT folder or a kohya file, whose LoRA is merged into the weights. False reads a folder that
            has both a model and an adapter as the model alone. Without the option, such a folder is an error.
        parts: join tensor-parallel files. It maps patterns of names to the axis on which those tensors are cut.
        storage_options: for a URL, the options of its fsspec file system, such as credentials.

    >>> state = {"module.fc.weight": np.ones((2, 3), np.float32)}
    >>> with fx.open_checkpoint({"epoch": 7, "state_dict": state}) as checkpoint:
    ...     dict(checkpoint), checkpoint.extras
    ({'fc.weight': LazyTensor(float32[2, 3])}, {'epoch': 7})
    """
    for option, value in (("key", key), ("select", select), ("strip_prefix", strip_prefix)):
        if not isinstance(value, str | None):
            raise TypeError(f"{option}= is one dotted name, as text, not {value!r}")
    dense = checked_dequantize(dequantize)
    if parts is not None:
        from fluximport.checkpoint.parts import checked_axes

        parts = checked_axes(parts)
    with collector_paused(), ExitStack() as on_failure:
        stack = on_failure.enter_context(ExitStack())
        opened = _open(source, stack, verify, storage_options, parts)
        if not isinstance(source, Checkpoint):
            _refuse_ambiguous_folder(opened, is_adapter_settled=adapter is not None)
        earlier = source._choices if isinstance(source, Checkpoint) else Choices()
        choices = replace(earlier, dequantize=dense or earlier.dequantize)
        if key is not None or raw:
            choices = replace(choices, key=key, raw=raw, narrowings=())
        if adapter is not None and adapter is not False:
            adapters = (*choices.adapters, _open_adapter(adapter, stack, verify, storage_options))
            choices = replace(choices, adapters=adapters)
        is_only_narrowed = isinstance(source, Checkpoint) and opened is source._opened and choices == earlier
        choices = replace(choices, narrowings=(*choices.narrowings, (select, strip_prefix)))
        with errors_about(opened.name):
            chosen = source._chosen if isinstance(source, Checkpoint) and is_only_narrowed else choose(opened, choices)
            checkpoint = Checkpoint(opened, choices, chosen, stack.close)
        on_failure.pop_all()
        return checkpoint


def read_state_dict(
    source: Source,
    *,
    key: str | None = None,
    select: str | None = None,
    strip_prefix: str | None = None,
    raw: bool = False,
    verify: bool | None = None,
    dequantize: bool | DTypeLike | None = False,
    adapter: Source | Literal[False] | None = None,
    parts: Axes | None = None,
    storage_options: StorageOptions = None,
) -> dict[str, NDArray[Any]]:
    """Read a checkpoint's tensors into new NumPy arrays. The options are those of `open_checkpoint`.

    >>> fx.read_state_dict({"encoder.scale": np.ones(2), "head.bias": np.zeros(3)}, select="encoder")
    {'scale': array([1., 1.])}
    """
    with open_checkpoint(
        source,
        key=key,
        select=select,
        strip_prefix=strip_prefix,
        raw=raw,
        verify=verify,
        dequantize=dequantize,
        adapter=adapter,
        parts=parts,
        storage_options=storage_options,
    ) as checkpoint:
        return read_all(checkpoint)


def read_latent(path: str | os.PathLike[str], *, storage_options: StorageOptions = None) -> NDArray[Any]:
    """Read the one array of a latent file. See `write_latent`."""
    from fluximport.formats.folders import open_source
    from fluximport.formats.latent import read_latent_file

    with closing(Reading()) as reading:
        file = reading.adopt(open_source(path, storage_options)[0])
        with errors_about(file.name):
            refuse_non_checkpoint(file.read(0, min(file.size, HEAD_BYTES)))
            tensor: LazyTensor = read_latent_file(file, reading).tree
        return tensor.read()


@contextmanager
def read_tree(source: Source, storage_options: StorageOptions = None) -> Iterator[Any]:
    """The whole of a checkpoint as nested dicts, lists and tuples, with lazy tensors at the leaves."""
    with ExitStack() as stack:
        opened = _open(source, stack, None, storage_options, None)
        if len(opened.parts) > 1:
            raise CheckpointError(about(opened.name, "parts= joins only weights, and not an optimizer's state"))
        yield opened.contents.tree


def _refuse_ambiguous_folder(opened: Opened, *, is_adapter_settled: bool) -> None:
    if not opened.is_folder or opened.folder is None or opened.file is None:
        return
    from fluximport.checkpoint.other_models import refuse_other_model, refuse_unapplied_adapter

    with errors_about(opened.name):
        if not is_adapter_settled:
            refuse_unapplied_adapter(opened.folder, member_name(opened.file))
        refuse_other_model(opened)


def _open(
    source: Source,
    stack: ExitStack,
    verify: bool | None,
    storage_options: StorageOptions,
    axes: Axes | None,
    preferred: tuple[str, ...] = (),
) -> Opened:
    """A source's contents. `stack` closes what this call opens."""
    if isinstance(source, Checkpoint):
        opened = source._opened
        if axes is None or axes == opened.axes:
            if verify and not opened.reading.verify:
                raise CheckpointError(about(source.source, "it is open already; pass verify=True when opening it"))
            return opened
        # The other parts are further files, so all are opened anew.
        source, storage_options = opened.address or ({}, None)
    opened = open_files(source, verify=verify, storage_options=storage_options, axes=axes, preferred=preferred)
    stack.callback(opened.reading.close)
    return opened


def _open_adapter(
    source: Source, stack: ExitStack, verify: bool | None, storage_options: StorageOptions
) -> "OpenedAdapter":
    from fluximport.checkpoint.adapters.applying import read_adapter
    from fluximport.formats.folders import ADAPTER_WEIGHTS

    if not isinstance(source, str | os.PathLike | Mapping):
        raise TypeError(
            f"adapter= is a PEFT folder or a kohya file, as one path or URL, not {source!r}. To merge several, "
            "open the checkpoint with the first, and pass that as the source with the next."
        )
    opened = _open(source, stack, verify, storage_options, None, ADAPTER_WEIGHTS)
    with errors_about(opened.name):
        if isinstance(source, Checkpoint):
            return read_adapter(opened, source, source.original_names)
        _refuse_ambiguous_folder(opened, is_adapter_settled=True)
        return read_adapter(opened, {entry.name: entry.tensor for entry in opened.choose(None, False)[1]}, {})
