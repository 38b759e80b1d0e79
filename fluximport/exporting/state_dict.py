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
from fluximport.loading.on_device import DeviceReader, errors_naming, on_device, planning, spoiled_unless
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

    The call can be traced: under `jax.jit` it plans once, and takes any shardings. `import_torch_ckpt` goes the
    other way, and can be traced too.

    A compiled function cannot raise. So where a plain call is refused because of its values, a traced one makes that
    tensor NaN throughout: if a cast overflows, if two leaves for one tied tensor differ, or if padding has changed.

    Args:
        params: A pytree of arrays, or a module.
        rules: The rules of the import.
        template: Any checkpoint of the PyTorch model, or a mapping of shapes and dtypes.
        like: The `like` of the import, where that inferred rules and `params` is not a module itself.
        dtype: The dtype of the floating tensors. By default each is rounded to its dtype in the template, as a sampler
            in bfloat16 needs. A plain call with a checkpoint as its template is refused if that would undo much of the
            training, as `export_torch_ckpt` is.
        unused: What to do about tensors of the template that no rule claims. If allowed, they are left out.
        **reading_options: How to read the template, as for `open_checkpoint`.

    Returns:
        The tensors that the parameters supply, with LoRA factors merged, and none that the rules skip.

    Examples:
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
        return _state_dict(pairing, wanted, jax.tree.leaves(params))


def _lazy_leaf(leaf: Any, path: str) -> LazyTensor:
    return on_device(leaf) if isinstance(leaf, jax.Array) else as_lazy(leaf, path)


class _TieCheck:
    """Compares the versions of a tied tensor that several leaves give."""

    def __init__(self, reader: DeviceReader) -> None:
        self._reader = reader
        self.traced_results: dict[str, jax.Array] = {}
        """For each tensor that was compared under a trace, whether its versions agree. Only a run can show that."""

    def are_equal(self, name: str, first: LazyTensor, second: LazyTensor) -> bool:
        if first.identity == second.identity:
            return True
        are_equal = self._reader.are_equal(first, second)
        if not (is_traced(first) or is_traced(second)):
            return bool(are_equal)
        self.traced_results[name] = are_equal & self.traced_results.get(name, True)
        return True


def _state_dict(pairing: Pairing, dtype: np.dtype[Any] | None, given: list[Any]) -> dict[str, jax.Array]:
    """The result of an export, of which `given` are the caller's own arrays."""
    reader, names = DeviceReader(), pairing.names
    ties = _TieCheck(reader)
    pairing.check_can_cast(dtype)
    leaves = pairing.merged_leaves()
    with errors_naming("A tied tensor"):
        changed, problems = reverse(pairing.matching, leaves, _stand_ins(pairing, leaves), ties.are_equal)
    pairing.refuse(problems)
    for name, tensor in changed.items():
        if tensor.problem is not None:
            raise CheckpointError(f"{tensor.problem}. The parameters fill only a part of {name}.")

    exact = {names[name]: tensor for name, tensor in changed.items()}
    if dtype is None and all(map(_is_on_this_host, given)):
        _check_rounding(exact, pairing.template, leaves)
    tensors = rounding.cast(exact, pairing.template, dtype)

    values = {source: leaf.value for leaf in pairing.matching.leaves for source in leaf.value.sources()}
    given_ids = set(map(id, given))
    arrays: dict[str, jax.Array] = {}
    for group in tied_groups(pairing.matching):
        if group[0] not in changed:
            continue
        with errors_naming(group[0], values.get(group[0])):
            array = reader.read(tensors[names[group[0]]])
            for name in ties.traced_results.keys() & group:
                array = spoiled_unless(ties.traced_results[name], array)
            if id(array) in given_ids:
                # A copy, so that donating the parameters to a training step leaves the result whole.
                array = jnp.copy(array)
            for name in group:
                arrays[name] = reader.cast(array, tensors[names[name]].dtype)
    return {names[name]: arrays[name] for name in changed}


def _is_on_this_host(leaf: Any) -> bool:
    if isinstance(leaf, jax.core.Tracer):
        return False
    return not isinstance(leaf, jax.Array) or leaf.is_fully_addressable


def _check_rounding(
    exact: Mapping[str, LazyTensor], template: Mapping[str, LazyTensor], leaves: Mapping[Slot, LazyTensor]
) -> None:
    """A template of shapes was written to say which dtypes are wanted, so only a checkpoint's dtypes are doubted."""
    comparable = {name: tensor for name, tensor in exact.items() if template[name].problem is None}
    with planning():
        rounding.check_training_survives(comparable, template, {leaf.dtype for leaf in leaves.values()})


def _stand_ins(pairing: Pairing, leaves: Mapping[Slot, LazyTensor]) -> dict[str, LazyTensor]:
    """The template without its values, which a trace would hold as constants, except where a leaf leaves a gap."""
    template = pairing.matching.tensors
    shapes = {name: unreadable(tensor.shape, tensor.dtype, "a stand-in") for name, tensor in template.items()}
    changed, problems = reverse(pairing.matching, leaves, shapes, lambda *_: True)
    pairing.refuse(problems)
    return shapes | {name: template[name] for name, tensor in changed.items() if tensor.problem}
