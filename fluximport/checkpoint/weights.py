"""Finding the weights among everything else that a file holds.

the file's top level                             the path of the weights
{"fc.weight": ...}                               ()
{"epoch": 7, "model": {...}, "optimizer": ...}   ("model",)
{"encoder": {...}, "predictor": {...}}           (), so that both keys become prefixes
{"model": {...}, "state_dict": {...}}            none, until key= chooses
"""

import re
from collections.abc import Iterable, Iterator
from typing import Any

from fluximport.formats.reading import BASELINES_VERSION, Refusal
from fluximport.tensors import LazyTensor
from fluximport.text import listing

Path = tuple[Any, ...]

_WRAPPERS = (
    *("state_dict", "model", "module", "model_state_dict", "model_state"),
    *("net", "network", "params", "weights"),
)
_AVERAGED = re.compile(r"ema|ema_\w+|\w+_ema")
_BOOKKEEPING = ("callbacks", "loops", "hyper_parameters", "message_hub", "meta", "args", "cfg")
_OPTIMIZER = re.compile(r"(last_)?optim(izer)?s?(_states?(_dict)?)?")


def children(node: Any) -> Iterable[tuple[Any, Any]]:
    if isinstance(node, dict):
        return node.items()
    return enumerate(node) if isinstance(node, list | tuple) else ()


def tensors_in(node: Any) -> Iterator[LazyTensor]:
    pending = [node]
    while pending:
        node = pending.pop()
        if isinstance(node, LazyTensor):
            yield node
        elif isinstance(node, dict | list | tuple):
            pending.extend(node.values() if isinstance(node, dict) else node)


def holds_tensors(node: Any) -> bool:
    return next(tensors_in(node), None) is not None


def dotted(path: Path) -> str:
    return ".".join(map(str, path))


def is_optimizer_state(key: Any, node: Any) -> bool:
    if isinstance(node, dict) and "param_groups" in node:
        return True
    return isinstance(node, dict | list | tuple) and type(key) is str and bool(_OPTIMIZER.fullmatch(key))


def state_dicts_in(node: Any) -> list[Any]:
    """The keys of the dicts directly inside `node` that hold weights."""
    return [
        key
        for key, child in children(node)
        if isinstance(child, dict) and not is_optimizer_state(key, child) and holds_tensors(child)
    ]


def find_weights(tree: Any) -> Path:
    """The path of the dict that holds the weights: the top level, or a usual wrapper."""
    if isinstance(tree, dict) and BASELINES_VERSION in tree and isinstance(tree.get("policy"), dict):
        return ("policy",)
    path: Path = ()
    while isinstance(tree, dict):
        sections = state_dicts_in(tree)
        found = [key for key in sections if key in _WRAPPERS]
        if len(found) > 1:
            keys = [dotted((*path, key)) for key in found]
            raise Refusal(f"several of its dicts hold weights: {listing(keys)}. Pick one, as in key={keys[0]!r}.")
        if not found and len(sections) == 1 and _is_lone_average(tree, sections[0]):
            found = sections
        if not found:
            break
        path, tree = (*path, found[0]), tree[found[0]]
    return path


def _is_lone_average(tree: dict[Any, Any], key: Any) -> bool:
    """An averaged copy that stands in for a usual wrapper, as `ema` does where `model` is None."""
    if type(key) is not str or not _AVERAGED.fullmatch(key):
        return False
    return key.removeprefix("ema_").removesuffix("_ema") in _WRAPPERS or (key == "ema" and "model" in tree)


def follow_key(tree: Any, key: str) -> Path:
    """The path of the dict that a dotted `key` names. The file's own keys may have dots in them too."""
    found = next(_matches(tree, key), None)
    if found is None:
        raise Refusal(f"it has no key={key!r}. {_choices(tree, key)}")
    path, node = found
    if not isinstance(node, dict | list | tuple) or not holds_tensors(node):
        raise Refusal(f"key={key!r} is not a dict of tensors. {_choices(tree, key)}")
    return path


def _matches(node: Any, key: str) -> Iterator[tuple[Path, Any]]:
    for name, child in children(node):
        if key == str(name):
            yield (name,), child
        elif key.startswith(f"{name}."):
            yield from (((name, *path), found) for path, found in _matches(child, key[len(f"{name}.") :]))


def _choices(tree: Any, key: str) -> str:
    keys = []
    for name in state_dicts_in(tree):
        keys += [str(name), *(f"{name}.{inner}" for inner in state_dicts_in(tree[name])[:4])]
    hint = f"To keep the names that start with a prefix, use select={key!r}."
    return f"Its dicts of weights are {listing(keys, 12)}. {hint}" if keys else hint


def other_weights(tree: Any, path: Path) -> list[str]:
    """The keys of the state dicts that lie beside the chosen one, such as an averaged copy."""
    found = []
    for depth, step in enumerate(path):
        found += [dotted((*path[:depth], key)) for key in state_dicts_in(tree) if key not in (step, *_BOOKKEEPING)]
        tree = tree[step]
    return found
