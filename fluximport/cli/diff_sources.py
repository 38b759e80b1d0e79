"""Opening the two sides of `diff`, of which only one may have what a reading option names."""

from collections.abc import Mapping
from contextlib import ExitStack, closing
from typing import Any

from fluximport.checkpoint import Checkpoint, open_checkpoint
from fluximport.checkpoint.parts import NUMBERED
from fluximport.errors import CheckpointError
from fluximport.formats.folders import open_weights
from fluximport.formats.orbax_files import find_orbax_folder
from fluximport.formats.reading import Refusal
from fluximport.storage.messages import about
from fluximport.storage.sources import locate
from fluximport.tensors import LazyTensor

Options = Mapping[str, Any]
LeftOut = dict[str, CheckpointError]
"""The options that do not apply to a side, each with the error to raise if it applies to neither."""


def open_both(a: str, b: str, options: Options, stack: ExitStack) -> list[Mapping[str, LazyTensor]]:
    """An option need apply to only one side, since an export of a part holds nothing else. An adapter is for `a`."""
    given = {name: value for name, value in options.items() if value not in (None, False)}
    first, left_out_of_a = _open(a, given, options["verify"], stack)
    second, left_out_of_b = _open(
        b, {name: given[name] for name in given if name != "adapter"}, options["verify"], stack
    )
    for name, error in left_out_of_a.items():
        if name in left_out_of_b or name == "adapter":
            raise error
    return [first, second]


def _open(
    source: str, options: Options, verify: bool | None, stack: ExitStack
) -> tuple[Mapping[str, LazyTensor], LeftOut]:
    if folder := find_orbax_folder(source):
        # This imports JAX, which two checkpoints do not need.
        from fluximport.saving.saved import open_orbax

        error = folder.error("the reading options do not apply to an Orbax folder")
        return stack.enter_context(open_orbax(folder)).tensors, dict.fromkeys(options, error)
    left_out: LeftOut = {}
    if "parts" in options and not _is_in_parts(source):
        left_out["parts"] = CheckpointError(about(source, "--parts is for files named like consolidated.00.pth"))

    def opened(*names: str) -> Checkpoint:
        fitting = {name: options[name] for name in names if name in options and name not in left_out}
        return stack.enter_context(open_checkpoint(source, verify=verify, **fitting))

    if key := options.get("key"):
        try:
            opened("parts", "key")
        except CheckpointError as error:
            # Only a flat file stands for a key. One with other keys holds other weights.
            if _has(flat := opened("parts"), key) or flat.key:
                raise
            left_out["key"] = error
    if select := options.get("select"):
        weights = opened("parts", "key", "raw")
        try:
            open_checkpoint(weights, select=select)
        except CheckpointError as error:
            if _has(weights, select):
                raise
            left_out["select"] = error
    return opened(*options), left_out


def _has(checkpoint: Checkpoint, prefix: str) -> bool:
    return any(f"{name}.".startswith(f"{prefix}.") for name in checkpoint)


def _is_in_parts(source: str) -> bool:
    file, folder = locate(source)
    if file is not None:
        file.close()
        return NUMBERED.fullmatch("/".join(source.split("/")[-2:])) is not None
    try:
        with closing(open_weights(folder)) as weights:
            return NUMBERED.fullmatch(weights.name.removeprefix(folder.name)) is not None
    except Refusal:
        # It has no one file of weights, and opening its parts says what is wrong, if anything is.
        return True
