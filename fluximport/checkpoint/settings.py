"""The JSON files that lie beside the weights, and typed access to their values."""

import json
import sys
from collections.abc import Collection, Mapping
from contextlib import closing
from dataclasses import dataclass
from typing import Any

from fluximport.formats import limits
from fluximport.formats.reading import Refusal, parse_json
from fluximport.storage.folder import Folder

_REQUIRED: Any = object()


def read_settings(folder: Folder | None, member: str) -> dict[str, Any] | None:
    """The object in a JSON file, or None where there is no such file."""
    if folder is None:
        return None
    try:
        file = folder.open(member)
    except FileNotFoundError:
        return None
    with closing(file):
        if file.size > limits.HEADER_BYTES:
            raise Refusal(f"{member} has {file.size} bytes, past the limit of {limits.HEADER_BYTES}")
        # Resolving puts a Hub file in the cache, so that it is there offline.
        values = parse_json(file.resolve().read(0, file.size), member)
    if not isinstance(values, dict):
        raise Refusal(f"{member} is not a JSON object")
    return values


@dataclass(frozen=True)
class JsonObject:
    """A JSON object. A null counts as absent, and a refusal names the key after `where`."""

    values: Mapping[str, Any]
    where: str

    def get(self, key: str, default: Any = None) -> Any:
        value = self.values.get(key)
        if value is None:
            if default is _REQUIRED:
                raise Refusal(f"{self.where}{key} is missing")
            return default
        # JSON has one kind of number, and some writers give 4 as 4.0.
        if type(value) is float and value.is_integer():
            return int(value)
        return value

    def refusal(self, key: str, cause: str) -> Refusal:
        return Refusal(f"{self.where}{key} is {json.dumps(self.values.get(key))}, {cause}")

    def choice(self, key: str, choices: Collection[Any], default: Any = _REQUIRED) -> Any:
        value = self.get(key, default)
        value = value.lower() if isinstance(value, str) else value
        if not any(type(value) is type(choice) and value == choice for choice in choices):
            raise self.refusal(key, f"which is not supported (only {', '.join(map(json.dumps, choices))})")
        return value

    def flag(self, key: str, default: bool = False) -> bool:
        if not isinstance(value := self.get(key, default), bool):
            raise self.refusal(key, "not true or false")
        return value

    def size(self, key: str, default: int = _REQUIRED) -> int:
        if not _is_size(value := self.get(key, default)):
            raise self.refusal(key, "not a positive whole number")
        return int(value)

    def pair(self, key: str) -> tuple[int, int]:
        match self.get(key, _REQUIRED):
            case [rows, columns] if _is_size(rows) and _is_size(columns):
                return int(rows), int(columns)
        raise self.refusal(key, "not two positive whole numbers")

    def number(self, key: str) -> float:
        if type(value := self.get(key, _REQUIRED)) not in (int, float) or not abs(value) <= sys.float_info.max:
            raise self.refusal(key, "not a finite number")
        return float(value)

    def names(self, key: str) -> list[str]:
        if not isinstance(value := self.get(key, []), list) or not all(isinstance(name, str) for name in value):
            raise self.refusal(key, "not a list of names")
        return value

    def section(self, key: str) -> "JsonObject":
        if not isinstance(value := self.get(key, {}), dict):
            raise self.refusal(key, "not an object")
        return JsonObject(value, f"{self.where}{key}.")


def _is_size(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and 0 < value < 1 << 62 and value % 1 == 0
