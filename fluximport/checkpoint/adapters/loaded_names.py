"""The names that a file's tensors have once transformers has loaded them, which are the ones that adapters use.

Gemma 3's file has `language_model.model.layers.0.mlp.up_proj.weight`, and the loaded model has
`model.language_model.layers.0.mlp.up_proj.weight`. Two changes lead there: the outer model's puts `model.` in front,
and that of the model inside it, which sees the name without that prefix, drops the second `model`.

`transformers_names.json`, which `scripts/make_transformers_names.py` writes, holds the facts:

    changes   for a class or a model type, the regular expressions that change names, in order
    classes   for a class, its model type, its base prefix, and where other models lie inside it
    bodies    for a model type, the class that stands for it inside another model
    unbuilt   the classes that the script could not build, of which only the outer changes are known
"""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

# These kinds of change move values, and not only names.
_CONVERSIONS = ("experts", "convert")
_DEEPEST_NESTING = 8
# Some of the expressions take quadratic time, and no model's names are this long.
_LONGEST_NAME = 512


class LoadedName(NamedTuple):
    name: str
    is_converted: bool = False
    """Whether the values are cut, turned or reordered on loading, so that the two tensors do not correspond."""
    expert: tuple[int, int] | None = None
    """Where the loaded tensor stacks several experts: which expert this is, and its place among that one's parts."""


@dataclass(frozen=True)
class _Change:
    kind: str
    pattern: re.Pattern[str]
    """It has a group `g0`, `g1` and so on for each kind of name that it applies to."""
    targets: list[str]
    scopes: tuple[str, ...]
    """The prefixes under which it applies. The first that a name has is set aside while the rest is changed."""

    def apply(self, name: str) -> tuple[str, int] | None:
        """The changed name, and the number of the group that matched. None if the change does not apply."""
        scope = next((scope for scope in self.scopes if name.startswith(scope)), None)
        if scope is None or (found := self.pattern.search(rest := name.removeprefix(scope))) is None:
            return None
        group = next(key for key, text in found.groupdict().items() if text is not None)
        number, position = int(group[1:]), self.pattern.groupindex[group]
        target = self.targets[number if self.kind == "group" else 0]
        target = re.sub(r"\\(\d)", lambda reference: found[position + int(reference[1])] or "", target)
        return scope + rest.replace(found[0], target, 1), number


def loaded_names(names: Iterable[str], config: Mapping[str, Any], *, outer_only: bool = False) -> dict[str, LoadedName]:
    """For each of a file's names, that in the model which its `config.json` describes.

    `outer_only` leaves the names within the inner models alone, as late releases of transformers 4 did.
    """
    changes = list(_changes_for(config, outer_only))
    conversions = [change for change in changes if change.kind in _CONVERSIONS]
    renamings = [change for change in changes if change.kind not in _CONVERSIONS]
    renamed, unknown = _renamed(names, renamings)
    return {
        name: LoadedName(new, is_converted=True) if name in unknown else _converted(new, conversions)
        for name, new in renamed.items()
    }


def _renamed(names: Iterable[str], renamings: list[_Change]) -> tuple[dict[str, str], set[str]]:
    """Each name after all the renamings, and the names to which a change of an unknown kind applies."""
    current = {name: name for name in names if len(name) <= _LONGEST_NAME}
    unknown: set[str] = set()
    for change in renamings:
        results = {name: result for name, now in current.items() if (result := change.apply(now))}
        if change.kind == "unknown":
            unknown.update(results)
        # A group's first name shows that the file has the old names. Without it, the others mean something else.
        elif change.kind == "rename" or any(number == 0 for _, number in results.values()):
            current |= {name: changed for name, (changed, _) in results.items()}
    return current, unknown


def are_loaded_names_certain(config: Mapping[str, Any]) -> bool:
    """Whether `loaded_names` knows the changes of every model inside this one."""
    return _outer_class(config) not in _table()["unbuilt"]


def _outer_class(config: Mapping[str, Any]) -> str:
    architectures = config.get("architectures")
    if isinstance(architectures, list) and architectures:
        return str(architectures[0])
    return str(_table()["bodies"].get(str(config.get("model_type")), ""))


def _converted(name: str, conversions: list[_Change]) -> LoadedName:
    """Apply the first conversion that fits. These come after every renaming."""
    for conversion in conversions:
        if result := conversion.apply(name):
            numbers = re.findall(r"\.([0-9]{1,9})\.", name)
            if conversion.kind == "experts" and numbers:
                return LoadedName(result[0], expert=(int(numbers[-1]), result[1]))
            return LoadedName(result[0], is_converted=True)
    return LoadedName(name)


@cache
def _table() -> Any:
    return json.loads(Path(__file__).with_name("transformers_names.json").read_bytes())


def _changes_for(config: Mapping[str, Any], outer_only: bool) -> Iterator[_Change]:
    if not config:
        return
    outer, model_type = _outer_class(config), str(config.get("model_type"))
    base_prefix = _table()["classes"].get(outer, {}).get("prefix", "")
    for path, key in _keys_within("", outer, model_type, config, ()):
        if path and outer_only and path != base_prefix:
            continue
        # A file of the bare model has the same names without the base prefix.
        scope = path.removeprefix(base_prefix).removeprefix(".")
        scopes = (_dotted(base_prefix) + _dotted(scope), _dotted(scope)) if path else ("",)
        for change in _table()["changes"][key]:
            yield _Change(change["kind"], re.compile(change["pattern"]), change["targets"], scopes)


def _keys_within(
    path: str, cls: str, model_type: str, config: Mapping[str, Any], used: tuple[str, ...]
) -> Iterator[tuple[str, str]]:
    """For a model and those inside it: the path, and the key of its changes, unless an outer model `used` that."""
    table = _table()
    key = cls if cls in table["changes"] else model_type
    if key in table["changes"] and key not in used and cls not in used:
        yield path, key
        used = (*used, key, cls)
    if path.count(".") >= _DEEPEST_NESTING:
        return
    for inner in table["classes"].get(cls, {}).get("inner", ()):
        inner_class, inner_type = inner["class"], table["classes"][inner["class"]]["type"]
        inner_config = config.get(inner["config"]) if inner["config"] else config
        inner_config = inner_config if isinstance(inner_config, dict) else {}
        # Models such as LLaVA take whichever tower their config names.
        named_type = str(inner_config.get("model_type", inner_type))
        if inner["config"] and named_type != inner_type:
            inner_class, inner_type = table["bodies"].get(named_type, ""), named_type
        yield from _keys_within(_dotted(path) + inner["path"], inner_class, inner_type, inner_config, used)


def _dotted(prefix: str) -> str:
    return f"{prefix}." if prefix else ""
