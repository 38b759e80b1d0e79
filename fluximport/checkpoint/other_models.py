"""Refusing a folder that holds more than the model which would be read from it."""

from collections.abc import Mapping
from contextlib import closing

import numpy as np

from fluximport.checkpoint.source import Opened, member_name, open_member
from fluximport.errors import CheckpointError
from fluximport.formats.folders import ADAPTER_WEIGHTS, is_usual_name, passed_over
from fluximport.formats.reading import Refusal
from fluximport.storage.folder import Folder
from fluximport.tensors import LazyTensor, is_floating, read_all

_SAMPLE_SIZE = 64
# A copy in another dtype differs by at most the rounding of bfloat16, or of float16 near zero.
_RELATIVE, _ABSOLUTE = 2.0**-7, 2.0**-24


def refuse_unapplied_adapter(folder: Folder, chosen: str) -> None:
    """The model beside an adapter may be its base or the merged result, and nothing in the folder says which."""
    if chosen not in ADAPTER_WEIGHTS and any(folder.map(folder.holds, ADAPTER_WEIGHTS)):
        raise Refusal(
            f"the folder has both a model and an adapter. Pass adapter={folder.name!r} to apply the adapter. "
            f"To read the model alone, pass adapter=False or name {folder.name}/{chosen}"
        )


def refuse_other_model(opened: Opened) -> None:
    """Refuse a folder whose weights in another format differ, as when a later save chose that format."""
    assert opened.folder is not None and opened.file is not None
    if opened.folder.reads_whole_files:
        return
    chosen = member_name(opened.file)
    for member in passed_over(opened.folder, chosen):
        try:
            other = open_member(opened.folder, member)
        except CheckpointError as error:
            # A Git LFS pointer, or an index whose shards were not downloaded, is no model. A failed read may hide one.
            if error.__cause__ is not None:
                raise
            continue
        with closing(other.reading):
            ours, theirs = _weights(opened), _weights(other)
            difference = first_differing_tensor(ours, theirs)
        # With no name in common there is nothing to compare. A file such as `statistics.pt` need not be a model.
        is_model = is_usual_name(member) and any(tensor.ndim > 1 for tensor in theirs.values())
        if is_model and ours.keys().isdisjoint(theirs):
            difference = "all their names"
        if difference:
            raise Refusal(
                f"the folder holds two models: {chosen} and {member} differ in {difference}. One is probably left "
                f"from an earlier save. Delete that, or name the one to read, as in {opened.folder.name}/{chosen}"
            )


def _weights(opened: Opened) -> dict[str, LazyTensor]:
    try:
        _, entries, _ = opened.choose(None, False)
    except Refusal:
        # It has several dicts of weights, of which key= will choose one.
        _, entries, _ = opened.choose(None, True)
    return {entry.name: entry.tensor for entry in entries}


def _has_values(tensor: LazyTensor) -> bool:
    return tensor.size > 0 and tensor.problem is None


def first_differing_tensor(first: Mapping[str, LazyTensor], second: Mapping[str, LazyTensor]) -> str | None:
    """The name of a tensor that both have, and of which a sample differs."""
    shared = [name for name in first if name in second and _has_values(first[name]) and _has_values(second[name])]
    for name in shared:
        if first[name].shape != second[name].shape:
            return name
    ours, theirs = (read_all({name: _sample(tensors[name]) for name in shared}) for tensors in (first, second))
    for name in shared:
        a, b = ours[name], theirs[name]
        if a.dtype == b.dtype:
            is_same = a.tobytes() == b.tobytes()
        elif is_floating(a.dtype) and is_floating(b.dtype):
            is_same = np.allclose(a.astype(np.float64), b.astype(np.float64), _RELATIVE, _ABSOLUTE, equal_nan=True)
        else:
            is_same = np.array_equal(a, b)
        if not is_same:
            return name
    return None


def _sample(tensor: LazyTensor) -> LazyTensor:
    """The start of the middle row. The first row of an embedding is often padding, which training leaves alone."""
    middle = [slice(size // 2, size // 2 + 1) for size in tensor.shape[:-1]]
    return tensor.region([*middle, slice(_SAMPLE_SIZE)]) if tensor.ndim else tensor
