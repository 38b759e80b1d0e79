"""The guard that keeps a part of a model, or a much smaller one, from taking the place of the whole.

Every writer of weights calls `check_not_larger`, whatever its format. With a body of 90 values and a head of 10:

    the place holds    the write has         result
    body and head      body and head         replaced, as in every step of training
    body and head      another 100 values    replaced: a new model for an old one
    body and head      the head              refused: a much smaller model
    body and head      the body              refused: a part of this very model

The body is the same part if its names have lost a prefix, as they do under `select=`.
"""

from collections.abc import Iterable, Mapping, Set

from fluximport.storage.output import Output
from fluximport.tensors import LazyTensor, is_floating
from fluximport.tensors.duplicates import find_duplicates
from fluximport.text import listing

# Two files of one model may differ by some buffers. Past this share, the write is a part of it or another model.
_MOST_LOST = 1 / 4
# A smaller head or a lower rank may take the place of the old one. The toy model of a trial run may not.
_TOY_SHARE = 1 / 100
_REAL_MODEL_SIZE = 1_000_000

Sizes = Mapping[str, int]
"""The number of values in each tensor."""


def sizes_of(tensors: Mapping[str, LazyTensor]) -> Sizes:
    return {name: tensor.size for name, tensor in tensors.items()}


def check_not_larger(output: Output, old: Mapping[str, LazyTensor], new: Sizes) -> None:
    """Raise if writing the `new` tensors would destroy a larger model, the `old` one that is at `output`."""
    _check_by_names(output, old, new)
    if prefix := dropped_prefix(old, new):
        _check_by_names(output, old, {f"{prefix}{name}": size for name, size in new.items()})
    old_size, new_size = sum(sizes_of(old).values()), sum(new.values())
    if is_toy_beside(old_size, new):
        raise output.error(
            f"it holds a larger model, of {old_size:,} values, and this write has only {new_size:,}. "
            "Choose another path, or remove those weights first."
        )


def is_toy_beside(old_size: int, new: Sizes) -> bool:
    """Whether the `new` tensors are too few values to be a later state of a model that has `old_size`."""
    return old_size >= _REAL_MODEL_SIZE and sum(new.values()) < _TOY_SHARE * old_size


def dropped_prefix(old: Mapping[str, LazyTensor], new: Sizes) -> str | None:
    """The prefix, such as `model.`, under which `old` has all the `new` tensors, if it lacks them as they are named."""
    if all(name in old for name in new):
        return None
    first = next(iter(new))
    endings = (f".{first}", f"/{first}")
    prefixes = [str(name).removesuffix(str(first)) for name in old if str(name).endswith(endings)]
    old_sizes = sizes_of(old)
    for prefix in prefixes:
        if all(old_sizes.get(f"{prefix}{name}") == size for name, size in new.items()):
            return prefix
    return None


def _check_by_names(output: Output, old: Mapping[str, LazyTensor], new: Sizes) -> None:
    old_size = sum(sizes_of(old).values())
    is_much_smaller = sum(new.values()) < (1 - _MOST_LOST) * old_size
    is_part = all(name in old for name in new)
    widths = {size for name, tensor in old.items() if name in new for size in tensor.shape}

    def is_too_much(lost: Iterable[LazyTensor]) -> bool:
        tensors = list(lost)
        if is_much_smaller and sum(tensor.size for tensor in tensors) > _MOST_LOST * old_size:
            return True
        return is_part and any(_is_weight_matrix(tensor) or _is_layer_vector(tensor, widths) for tensor in tensors)

    lacking = {name: tensor for name, tensor in old.items() if name not in new}
    if not is_too_much(lacking.values()):
        return
    # The second name of a tied weight is no loss. Only this step reads any values.
    tied = find_duplicates(lacking, {name: tensor for name, tensor in old.items() if name in new})
    lost = {name: tensor for name, tensor in lacking.items() if name not in tied}
    if is_too_much(lost.values()):
        raise output.error(
            f"it holds a larger model, whose tensors {listing([str(name) for name in lost], 3)} this write lacks. "
            "Choose another path, or remove those weights first."
        )


def _is_weight_matrix(tensor: LazyTensor) -> bool:
    """Whether a tensor is surely a weight. Buffers may be vectors, integers, or masks such as [1, 1, n, n]."""
    is_matrix = tensor.ndim == 2 or (tensor.ndim > 2 and tensor.shape[0] > 1)
    return is_matrix and is_floating(tensor.dtype)


def _is_layer_vector(tensor: LazyTensor, widths: Set[int]) -> bool:
    """Whether a tensor has a value for each feature of a layer, as a bias and a norm's running statistics do."""
    return tensor.ndim == 1 and tensor.size > 1 and tensor.size in widths and is_floating(tensor.dtype)
