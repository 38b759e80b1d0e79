"""DeepSpeed's ZeRO stage 3, whose model files hold an empty placeholder for each parameter."""

from typing import Any

from fluximport.formats.reading import checked_shape
from fluximport.storage.messages import about
from fluximport.tensors import LazyTensor, unreadable

_CAUSE = "ZeRO stage 3 keeps its values in the *_optim_states.pt files. Join those with zero_to_fp32.py."


def mark_placeholders(tree: Any, file: str) -> None:
    """Give each placeholder its true shape, and make reading it an error."""
    match tree:
        case {"module": dict(state), "param_shapes": list(groups), "ds_version": _}:
            pass
        case _:
            return
    for group in (*groups, tree.get("frozen_param_shapes")):
        if not isinstance(group, dict):
            continue
        for name, shape in group.items():
            tensor = state.get(name)
            if isinstance(tensor, LazyTensor) and tensor.shape == (0,) and shape != (0,):
                message = about(file, f"cannot read {name}: {_CAUSE}")
                state[name] = unreadable(checked_shape(shape), tensor.dtype, message)
