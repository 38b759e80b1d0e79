"""`export_state_dict`."""

from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from fluximport.checkpoint import Source
from fluximport.errors import CheckpointError
from fluximport.exporting import rounding
from fluximport.exporting.pairing import Pairing, open_pairing
from fluximport.exporting.reverse import reverse, tied_groups
from fluximport.loading.arguments import Unused, check_choices
from fluximport.loading.array_specs import floating_dtype
from fluximport.loading.on_device import DeviceReader, naming_untraceable, on_device, planning, spoiled_unless
from fluximport.rules import Rule
from fluximport.rules.model import Slot
from fluximport.targets.arrays import as_lazy
from fluximport.tensors import LazyTensor, unreadable
from fluximport.tensors.array_reader import is_traced


def export_state_dict(
    params: Any,
    rules: Iterable[Rule] = (),
    *,
    template: Source,
    like: Any = None,
    dtype: DTypeLike | None = None,
    unused: Unused = "error",
    **reading_options: Any,
) -> dict[str, jax.Array]:
    """Give JAX parameters under PyTorch's names and in its layouts, as JAX arrays that stay on their devices.

    The result has the tensors that the parameters supply, with LoRA factors merged, and none that the rules skip.
    The call can be traced: under `jax.jit` it plans once, and takes any shardings. `import_torch_ckpt` goes the
    other way, and can be traced too.

    Args:
        params: A pytree of arrays, or a module.
        rules: The rules of the import.
        template: Any checkpoint of the PyTorch model, or a mapping of shapes and dtypes. Its values are read only
            for a tensor that the parameters fill in part.
        like: The `like` of the import, where that inferred rules and `params` is not a module itself.
        dtype: The dtype of the floating tensors, instead of the template's.
        unused: What to do about tensors of the template that no rule claims. If allowed, they are left out.
        reading_options: How to read the template, as for `open_checkpoint`.

    >>> import jax
    >>> template, rules = {"fc.weight": np.zeros((1, 2), np.float32)}, [fx.linear("fc")]
    >>> to_pytorch = jax.jit(lambda params: fx.export_state_dict(params, rules, template=template))
    >>> to_pytorch({"fc": {"kernel": np.array([[3.0], [4.0]])}})
    {'fc.weight': Array([[3., 4.]], dtype=float32)}
    """
    check_choices(unused, "error")
    wanted = floating_dtype(dtype)
    with ExitStack() as stack:
        with planning():
            opened = open_pairing(params, rules, template, like, unused, reading_options, _lazy_leaf)
            pairing = stack.enter_context(opened)
        return _arrays(pairing, wanted, given={id(leaf) for leaf in jax.tree.leaves(params)})


def _lazy_leaf(leaf: Any, path: str) -> LazyTensor:
    return on_device(leaf) if isinstance(leaf, jax.Array) else as_lazy(leaf, path)


def _arrays(pairing: Pairing, dtype: np.dtype[Any] | None, given: set[int]) -> dict[str, jax.Array]:
    reader, names = DeviceReader(), pairing.names
    # For each tied tensor that several leaves give under a trace: whether they agree, which only a run can show.
    agreements: dict[str, jax.Array] = {}

    def are_equal(name: str, first: LazyTensor, second: LazyTensor) -> bool:
        if first.identity == second.identity:
            return True
        if not (is_traced(first) or is_traced(second)):
            return bool(reader.are_equal(first, second))
        agreements[name] = reader.are_equal(first, second) & agreements.get(name, True)
        return True

    pairing.check_can_cast(dtype)
    leaves = pairing.merged_leaves()
    with naming_untraceable("A tied tensor"):
        changed, problems = reverse(pairing.matching, leaves, _stand_ins(pairing, leaves), are_equal)
    pairing.refuse(problems)
    tensors = rounding.cast({names[name]: tensor for name, tensor in changed.items()}, pairing.template, dtype)

    values = {source: leaf.value for leaf in pairing.matching.leaves for source in leaf.value.sources()}
    arrays: dict[str, jax.Array] = {}
    for group in tied_groups(pairing.matching):
        if group[0] not in changed:
            continue
        tensor = tensors[names[group[0]]]
        if tensor.problem is not None:
            raise CheckpointError(f"{tensor.problem}. The parameters fill only a part of {group[0]}.")
        with naming_untraceable(group[0], values.get(group[0])):
            array = reader.read(tensor)
            for name in agreements.keys() & group:
                array = spoiled_unless(agreements[name], array)
        if id(array) in given:
            # A copy, so that donating the parameters to a training step leaves the result whole.
            array = jnp.copy(array)
        arrays |= {name: reader.cast(array, tensors[names[name]].dtype) for name in group}
    return {names[name]: arrays[name] for name in changed}


def _stand_ins(pairing: Pairing, leaves: Mapping[Slot, LazyTensor]) -> dict[str, LazyTensor]:
    """The template without its values, which a trace would hold as constants, except where a leaf leaves a gap."""
    template = pairing.matching.tensors
    shapes = {name: unreadable(tensor.shape, tensor.dtype, "a stand-in") for name, tensor in template.items()}
    changed, problems = reverse(pairing.matching, leaves, shapes, lambda *_: True)
    pairing.refuse(problems)
    return shapes | {name: template[name] for name, tensor in changed.items() if tensor.problem}
