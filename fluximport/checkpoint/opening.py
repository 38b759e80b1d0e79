"""Opening a checkpoint, whatever holds it.

What serves only folders, parts or adapters is imported where it is needed, so that a plain file does not wait for it.
"""

import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Literal

from numpy.typing import DTypeLike, NDArray

from fluximport.checkpoint.checkpoint import Checkpoint, choices_of, opened_of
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
    """Open a checkpoint as a mapping of lazy tensors. No weight is read, and no code in the file is run.

    Neither PyTorch nor JAX is needed. The options apply in this order: `key` or `raw`, `parts`, `dequantize`,
    `adapter`, `select`, `strip_prefix`. Two tensors that end up with one name are an error.

    Without `key`, the weights are found as follows.

    1. A dict of tensors under a usual key is unwrapped, at any depth: `state_dict`, `model`, `module`,
       `model_state_dict`, `model_state`, `net`, `network`, `params` or `weights`. Two of these side by side are an
       error. An averaged copy, such as `params_ema`, is unwrapped where it stands alone.
    2. Where there is no such key, sibling dicts keep their keys as prefixes, and optimizer state goes to `extras`.
    3. The segments `_orig_mod`, `_fsdp_wrapped_module`, `_fpw_module`, `_checkpoint_wrapped_module` and
       `_forward_module` are dropped from every name. So is `module.`, where it leads all the names of a state dict.

    Args:
        source: A file, a folder, a shard index, `hf://org/repo[@revision][/file]` or an fsspec URL. A file's content
            decides its format, and a file of one bare tensor names it `tensor`. It may also be a mapping of NumPy, JAX
            or PyTorch arrays, nested or flat, or an open checkpoint, which keeps its `parts`, `dequantize` and
            `adapter`.
        key: The dotted path of the dict to read, such as `"model_ema"`. Positions in a list are numbers. On an open
            checkpoint, `key` and `raw` start again from the whole file.
        select: The subtree to keep, whose prefix is dropped. `"encoder"` keeps `encoder.fc.weight` as `fc.weight`, and
            leaves out `encoder_ema.fc.weight`. No match is an error.
        strip_prefix: A prefix to drop from the names that have it. The other names are kept. A prefix that ends in a
            letter or a digit is a whole segment.
        raw: Whether to give every tensor in the file under its full dotted path, with no name changed.
        verify: When to check the CRCs of a zip file. By default a record is checked once all its bytes have been read.
            True checks every record on opening, which reads the whole file, and False checks none. Safetensors and the
            legacy `torch.save` formats have no CRCs.
        dequantize: Whether to give the weights that `config.json` describes as quantized as dense tensors, under their
            usual names. True gives them in the model's dtype, and a dtype such as `"float32"` in that one.
        adapter: A LoRA to merge into the weights: a PEFT folder, or a file from diffusers or kohya. A folder that has
            both a model and an adapter is an error until this names the folder, or is False to read the model alone.
        parts: For a model saved in tensor-parallel files, the axis on which each tensor is cut, as in
            `{"**.wq.weight": 0}`. The source is their folder or any one of them. The first pattern that matches a name
            applies, and the slices are laid end to end. A tensor that no pattern matches, or whose axis is None, must
            be the same in every file. Optimizer state is not joined.
        storage_options: For a URL, the options of its fsspec file system, such as credentials.

    Returns:
        The open checkpoint. Close it, or use it in a `with` block.

    Raises:
        CheckpointError: The source is damaged, is no checkpoint, could mean two models, or does not fit the options.
        FileNotFoundError: The path does not exist.

    Examples:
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

        earlier = choices_of(source) if isinstance(source, Checkpoint) else Choices()
        choices = replace(earlier, dequantize=dense or earlier.dequantize)
        if key is not None or raw:
            choices = replace(choices, key=key, raw=raw, narrowings=())
        if adapter is not None and adapter is not False:
            adapters = (*choices.adapters, _open_adapter(adapter, stack, verify, storage_options))
            choices = replace(choices, adapters=adapters)
        is_only_narrowed = choices == earlier
        choices = replace(choices, narrowings=(*choices.narrowings, (select, strip_prefix)))

        with errors_about(opened.name):
            if isinstance(source, Checkpoint) and opened is opened_of(source) and is_only_narrowed:
                chosen = source._chosen
            else:
                chosen = choose(opened, choices)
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
    """Read a checkpoint's tensors into NumPy arrays. Neither PyTorch nor JAX is needed.

    `open_checkpoint` describes the sources and the options in full.

    Args:
        source: A file, a folder, a shard index, a URL, a mapping of arrays or an open checkpoint.
        key: The dotted path of the dict to read. By default the weights are found.
        select: The subtree to keep, whose prefix is dropped.
        strip_prefix: A prefix to drop from the names that have it.
        raw: Whether to give every tensor in the file under its full dotted path.
        verify: True checks all of a zip file's CRCs, and False none. By default those of what is read are checked.
        dequantize: Whether to give quantized weights as dense tensors, or the dtype to give them in.
        adapter: A LoRA to merge into the weights, or False to leave out the one in the model's folder.
        parts: For tensor-parallel files, the axis on which the tensors of each pattern are cut.
        storage_options: For a URL, the options of its fsspec file system.

    Returns:
        New arrays by name, in the file's order, layouts and dtypes. bfloat16 and the 8-bit floats are those of
        `ml_dtypes`. A sparse tensor is made dense, and one that PyTorch itself quantized becomes float32.

    Examples:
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
    """Read the one array of a latent file, whose format `write_latent` describes.

    Args:
        path: A local path or an fsspec URL.
        storage_options: For a URL, the options of its fsspec file system.

    Returns:
        A new array, with the shape and dtype that were written.

    Raises:
        CheckpointError: The file is not a latent file, or its size is not the one that its header gives.

    Examples:
        >>> fx.write_latent("scan.latent", np.zeros((2, 3), np.float32))
        >>> fx.read_latent("scan.latent").shape
        (2, 3)
    """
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
        opened = opened_of(source)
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
