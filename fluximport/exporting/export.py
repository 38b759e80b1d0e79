"""`export_torch_ckpt`."""

import json
import os
import sys
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from jax.typing import DTypeLike

from fluximport.checkpoint import Checkpoint, Source, choices_of
from fluximport.errors import CheckpointError, RuleError
from fluximport.exporting import rounding
from fluximport.exporting.config import Config, ExportedWeights
from fluximport.exporting.model_folder import ADAPTER, ModelFolder, check_file_among_weights
from fluximport.exporting.pairing import Pairing, with_pairing
from fluximport.exporting.replacing import check_in_place, files_behind, tensor_files
from fluximport.exporting.reverse import reverse
from fluximport.formats.safetensors_writer import write_safetensors, write_safetensors_shards
from fluximport.formats.torch_writer import write_torch_zip
from fluximport.loading.arguments import Unused, check_byte_count, check_choices
from fluximport.loading.array_specs import floating_dtype
from fluximport.progress import Advance, byte_progress
from fluximport.rules import Rule
from fluximport.rules.layers.norm import COUNTER
from fluximport.storage.output import Output, OutputKind, resolve_output
from fluximport.tensors import LazyTensor, constant
from fluximport.text import listing

_DEFAULT_SHARD_BYTES = 5 * 10**9
_FILE_SUFFIXES = (".safetensors", ".pt", ".pth", ".bin", ".ckpt", ".tar")


def export_torch_ckpt(
    params: Any,
    path: str | os.PathLike[str],
    rules: Iterable[Rule] = (),
    *,
    template: Source,
    like: Any = None,
    dtype: DTypeLike | None = None,
    resize: bool = False,
    config: Mapping[str, Any] | None = None,
    metadata: Mapping[str, str] | None = None,
    output_key: str | None = None,
    unused: Unused = "error",
    max_shard_bytes: int | None = None,
    progress: bool | None = None,
    **reading_options: Any,
) -> None:
    """Write JAX parameters as a PyTorch state dict, by running the rules of their import backwards.

    Args:
        params: A pytree of arrays, a module, or the path of what `save_params` wrote. LoRA factors are merged.
        path: A `.safetensors` file; a `.pt`, `.pth`, `.bin`, `.ckpt` or `.tar` file for `torch.load`; or else a
            folder for `from_pretrained`, which keeps its other files. Each may be an fsspec URL.
        rules: The rules of the import. `fresh` rules are set aside, so that a trained head is never left out.
        template: Any checkpoint of the PyTorch model, or a mapping of shapes and dtypes. It gives the names, dtypes
            and ties, and the values of whatever the rules skip. A folder or a Hub repository also gives its config,
            tokenizer and processor files.
        like: The `like` of the import, where that inferred rules and `params` is not a module itself.
        dtype: The dtype of the floating tensors, instead of the template's. Without it, an export is refused if
            rounding to the template's dtypes would undo much of the training.
        resize: Whether tensors take the parameters' size where that differs, as with added tokens.
        config: For a folder, keys to change in its `config.json`.
        metadata: Text to add to the header of each safetensors file, or beside `output_key`.
        output_key: For a `torch.load` file, the key to put the state dict under, as in `{"model": state_dict}`.
        unused: What to do about tensors of the template that no rule claims. If allowed, they are copied.
        max_shard_bytes: For a folder, the size at which a new shard starts. The default is 5 GB.
        progress: Whether to show a progress bar. By default, large exports show one on a terminal.
        **reading_options: How to read the template, as for `open_checkpoint`. What `strip_prefix` drops is put back,
            and `storage_options` serves `params` and `path` too.

    Raises:
        RuleError: The parameters do not map onto the template, or some training would be lost.
        CheckpointError: The template cannot be read, or `path` holds something that an export must not replace.

    Examples:
        >>> template, rules = {"fc.weight": np.zeros((1, 2), np.float32)}, [fx.linear("fc")]
        >>> fx.export_torch_ckpt({"fc": {"kernel": np.array([[3.0], [4.0]])}}, "fc.pt", rules, template=template)
        >>> fx.read_state_dict("fc.pt")
        {'fc.weight': array([[3., 4.]], dtype=float32)}
    """
    check_choices(unused, "error")
    output = resolve_output(path, reading_options.get("storage_options"))
    is_folder = _is_folder(output, max_shard_bytes, config)
    wanted, changes = floating_dtype(dtype), _checked_config(config)
    added = _checked_metadata(metadata, output, is_folder, output_key)

    def write(pairing: Pairing) -> None:
        weights = _weights(pairing, wanted)
        place = output.protecting(pairing.params_files)
        with byte_progress("Writing", sum(tensor.nbytes for tensor in weights.tensors.values()), progress) as advance:
            if is_folder:
                _write_folder(place, pairing.template, weights, added, changes, max_shard_bytes, advance)
            else:
                _write_file(place, pairing.template, weights.tensors, added, output_key, advance)

    with_pairing(write, params, rules, template, like, unused, reading_options, resize=resize)


def _write_folder(
    output: Output,
    template: Checkpoint,
    weights: ExportedWeights,
    metadata: dict[str, str],
    changes: Config,
    max_shard_bytes: int | None,
    advance: Advance,
) -> None:
    folder = ModelFolder(output, template, weights, changes)
    write_safetensors_shards(
        output,
        weights.tensors,
        # PEFT reads no index of shards.
        max_shard_bytes=sys.maxsize if folder.stem == ADAPTER else max_shard_bytes or _DEFAULT_SHARD_BYTES,
        stem=folder.stem,
        small_files=folder.small_files,
        metadata=folder.metadata() | {"format": "pt"} | metadata | template.ties,
        advance=advance,
    )


def _write_file(
    output: Output,
    template: Checkpoint,
    tensors: Mapping[str, LazyTensor],
    metadata: dict[str, str],
    key: str | None,
    advance: Advance,
) -> None:
    kind, kept = None, {}
    if output.is_among(files_behind(template)):
        if len(tensor_files(template)) > 1:
            raise output.error("it is one of several files of the template. Name their folder, or another path.")
        rewritten = metadata if key else ()
        kept = check_in_place(output, output, tensors, rewritten)

        def check_loss(old: Output) -> None:
            check_in_place(old, old, tensors, rewritten)

        # A template may be a file of any kind, as long as all that it holds is written back.
        kind = OutputKind("the template", lambda _: True, check_loss)
    check_file_among_weights(output)
    if output.suffix == ".safetensors":
        header = kept | {"format": "pt"} | metadata | template.ties
        write_safetensors(output, tensors, kind=kind, metadata=header, advance=advance)
    else:
        write_torch_zip(output, tensors, kind=kind, key=key, metadata=metadata, advance=advance)


def _is_folder(output: Output, max_shard_bytes: int | None, config: object) -> bool:
    suffix = output.suffix
    if max_shard_bytes is not None:
        check_byte_count("max_shard_bytes", max_shard_bytes)
        if suffix in _FILE_SUFFIXES:
            raise output.error("shards go into a folder. Give a folder's name, or drop max_shard_bytes=.")
    elif suffix[1:].isalpha() and suffix not in _FILE_SUFFIXES and not output.is_folder():
        raise output.error(f"end a file's name in one of {listing(_FILE_SUFFIXES)}, or make the folder first.")
    if config and suffix in _FILE_SUFFIXES:
        raise output.error("a config.json goes into a folder. Give a folder's name, or drop config=.")
    return suffix not in _FILE_SUFFIXES


def _checked_config(config: Mapping[str, Any] | None) -> Config:
    try:
        changes: Config = json.loads(json.dumps({**(config or {})}))
    except (TypeError, ValueError) as error:
        raise RuleError(
            f"config= is a mapping of keys to JSON values, such as {{'use_cache': False}}: {error}"
        ) from None
    return changes


def _checked_metadata(
    metadata: Mapping[str, str] | None, output: Output, is_folder: bool, key: str | None
) -> dict[str, str]:
    added = dict(metadata or {})
    if "format" in added or not all(isinstance(text, str) for item in added.items() for text in item):
        raise RuleError("metadata= maps text to text, and cannot set 'format'.")
    is_safetensors = is_folder or output.suffix == ".safetensors"
    if key is None:
        if added and not is_safetensors:
            raise output.error("only safetensors has a place for metadata=, unless output_key= is given.")
    elif is_safetensors:
        raise output.error("safetensors is flat, and has no place for output_key=. Write a .pt file.")
    elif not isinstance(key, str) or not key or key in added:
        raise RuleError("output_key= is a name, such as 'model', that metadata= does not have.")
    return added


def _weights(pairing: Pairing, dtype: np.dtype[Any] | None) -> ExportedWeights:
    """The tensors to write, under the template's names and in its order."""
    template, names = pairing.template, pairing.names
    pairing.check_can_cast(dtype)
    leaves = pairing.merged_leaves()
    changed, problems = reverse(pairing.matching, leaves)
    pairing.refuse(problems)
    exact = {names[name]: tensor for name, tensor in changed.items()}
    copied = {name: _copied(name, tensor) for name, tensor in template.items() if name not in exact}
    if empty := [name for name, tensor in copied.items() if tensor.problem]:
        raise CheckpointError(
            f"{copied[empty[0]].problem}. No leaf gives {listing(empty, 3)}, so the template must. "
            "Give it those values, leave those names out of it, or declare a tied weight with fx.tie."
        )
    tensors = rounding.cast(dict(template) | copied | exact, template, dtype)
    if dtype is None:
        # A kernel that factors were merged into counts here with the wide dtype of that sum.
        rounding.check_training_survives(exact, template, {leaf.dtype for leaf in leaves.values()})
    return ExportedWeights(tensors, template, exact.keys(), are_dequantized=bool(choices_of(template).dequantize))


def _copied(name: str, tensor: LazyTensor) -> LazyTensor:
    """A template of shapes has no value for a batch norm's counter, which no rule imports."""
    is_counter = tensor.problem is not None and name.rpartition(".")[2] == COUNTER
    return constant(0, tensor.shape, tensor.dtype) if is_counter else tensor
