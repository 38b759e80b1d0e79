"""Objects that checkpoints often hold, turned into the plain values that they stand for.

the pickle would call                   the result
argparse.Namespace, with lr=0.1         {"lr": 0.1}
torch.device("cuda", 0)                 "cuda:0"
pathlib.PosixPath("runs", "1")          "runs/1"
my.Config, with depth=2                 {"__class__": "my.Config", "depth": 2}
"""

from pathlib import PurePosixPath, PureWindowsPath
from typing import Any

from fluximport.formats.torch.pickles.nodes import Blob, Global, Pairs, PickledCall, as_bytes, attribute

_SCRIPT_WRAPPERS = ("build_intlist", "build_doublelist", "build_boollist", "build_tensorlist")


def simplify(call: PickledCall, file: str) -> Any:
    """A well-known object as the plain value that it wraps, and any other unchanged."""
    if call.entries is not None:
        return call.entries
    if call.items is not None:
        return call.items
    if (data := as_bytes(call, file)) is not None:
        return Blob(data, is_text=False)
    function = call.function
    if not isinstance(function, Global):
        return call
    if function.is_from("torch"):
        return _torch_value(function, call)
    if function.is_from("omegaconf") and isinstance(call.state, Pairs):
        fields = call.state.named()
        return fields.get("_content", fields.get("_val", call))
    return _standard_library_value(function, call)


def _torch_value(function: Global, call: PickledCall) -> Any:
    match function.module, function.name, call.args:
        case ("torch", "Size", (value,)) | ("torch.torch_version", "TorchVersion", (value,)):
            return value
        case "torch", "device", (str(kind), int(index)):
            return f"{kind}:{index}"
        case ("torch", "device", (value,)) | ("torch.serialization", "_get_layout", (value,)):
            return value
        case "torch.jit._pickle", name, (value, *_) if name in (*_SCRIPT_WRAPPERS, "restore_type_tag"):
            return value
    return call


def _standard_library_value(function: Global, call: PickledCall) -> Any:
    match function.module, function.name, call.args:
        case ("argparse", "Namespace", _) | ("types", "SimpleNamespace", _):
            return call.state or Pairs([])
        case "builtins", "complex", (float(real), float(imaginary)):
            return complex(real, imaginary)
        case ("builtins", "set" | "frozenset" | "list", ()) | ("collections", "deque", _):
            return call.args[0] if call.args else []
        case "builtins", "set" | "frozenset" | "list" | "tuple", (value,):
            return value
        case "collections", "UserDict" | "UserList", ():
            return attribute(call.state, "data")
    if function.is_from("pathlib") and len(call.args) < 256 and all(map(_is_path_part, call.args)):
        path_class = PureWindowsPath if "Windows" in function.name else PurePosixPath
        return str(path_class(*call.args))
    return call


def _is_path_part(node: Any) -> bool:
    return type(node) is str and len(node) <= 4096


def describe(call: PickledCall) -> Pairs:
    """An unknown object as a dict: its class's name, its arguments and its attributes."""
    flat = ["__class__", call.function]
    if call.args:
        flat += ["__args__", call.args]
    match call.state:
        case None:
            pass
        case Pairs() as fields if not fields.named().keys() & {"__class__", "__args__"}:
            flat += fields.flat
        case state:
            flat += ["__state__", state]
    return Pairs(flat)


def module_members(call: PickledCall) -> list[tuple[Any, Any]] | None:
    """What `state_dict()` would visit in a pickled `nn.Module`, or None for another object."""
    # A torch.fx module passes its attributes to a function.
    for state in (call.state, *call.args[:1]):
        groups = [attribute(state, name) for name in ("_parameters", "_buffers", "_modules")]
        if all(isinstance(group, Pairs) for group in groups):
            break
    else:
        return None
    match attribute(state, "_non_persistent_buffers_set"):
        case PickledCall(Global("builtins", "set"), (list(transient),)):
            pass
        case _:
            transient = []
    skipped = {name for name in transient if type(name) is str}
    parameters, buffers, children = (list(group.items()) for group in groups)
    kept = [(name, None if type(name) is str and name in skipped else value) for name, value in buffers]
    # Quantized layers keep their weights outside the three groups.
    packed = attribute(state, "_packed_params")
    return [*parameters, *kept, *((name, None) for name in transient), *children, ("_packed_params", packed)]
