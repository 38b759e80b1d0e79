"""Whether the configs and the tokenizer that are in an export's folder belong to the weights that are coming.

An export never replaces these files, since a user may have edited them, or added tokens. It must then not leave new
weights under another model's files either. What the folder holds says whose they are:

    no weights                       The user put them there for this export. They stay, unless the vocabulary is
                                     not the template's, with or without added tokens.
    an export of the same template   They were copied from it, and any difference is the user's. They stay.
    any other weights                They belong to those weights, so they must say what the template's say.

To recognise the second case, an export records a digest of its template's files in its safetensors header.
"""

import hashlib
import json
import re
from collections.abc import Iterable, Mapping
from typing import Any

from fluximport.checkpoint.adapters.peft import ADAPTER_CONFIG
from fluximport.exporting.companions import CHAT_TEMPLATES, CONFIG, USUAL_FILES
from fluximport.exporting.config import ExportedWeights, differing_keys
from fluximport.storage.output import Output
from fluximport.tensors import LazyTensor, is_floating
from fluximport.text import listing

DIGEST_KEY = "fluximport_template_files"

_VOCABULARY = re.compile(r"(tokenizer|tekken|vocab)\.json|(vocab|merges|dict)\.txt|.*\.(model(\.v\d+)?|spm|tiktoken)")

Files = Mapping[str, bytes]


def digest_of(files: Files) -> str:
    digest = hashlib.sha256()
    for name in sorted(files):
        digest.update(hashlib.sha256(name.encode(errors="replace")).digest() + hashlib.sha256(files[name]).digest())
    return digest.hexdigest()[:32]


def check_same_files(output: Output, own: Files, template: Files) -> None:
    """Raise unless the output's `own` files, which came with other weights, say what the template's say."""
    differing = []
    for name, data in own.items():
        if name in (CONFIG, ADAPTER_CONFIG):
            # These follow the weights, so they are compared once they have been brought up to date.
            continue
        if name in template:
            if not _say_the_same(data, template[name]):
                differing.append(name)
        elif name in USUAL_FILES or name.startswith(f"{CHAT_TEMPLATES}/"):
            differing.append(name)
    if differing:
        raise foreign_files_error(output, listing(sorted(differing)))


def foreign_files_error(output: Output, what: str) -> Exception:
    return output.error(
        f"its {what} came with other weights and not from this template, so it may describe another model. "
        "Remove that or choose another folder. If it is right for these weights, pass this folder as the template."
    )


def check_vocabulary(output: Output, own: Files, template: Files) -> None:
    """Raise unless each of the template's tokens has the same number in the output's `own` tokenizer."""
    for name in sorted(own.keys() & template.keys()):
        if _VOCABULARY.fullmatch(name) and not _extends(name, own[name], template[name]):
            raise output.error(
                f"its {name} has another vocabulary than the template's, so it may be another model's. "
                "Remove it to get the template's. If it is right for these weights, save it after the export."
            )


def check_same_architecture(output: Output, earlier: Mapping[str, LazyTensor], weights: ExportedWeights) -> None:
    """With no config of the template's to compare, the weights that the output's config describes stand in for it."""
    known_shapes = {tensor.shape for tensor in earlier.values()}
    other_shapes = [
        name
        for name, tensor in weights.tensors.items()
        if tensor.ndim == 2
        and is_floating(tensor.dtype)
        and not known_shapes & {tensor.shape, weights.template[name].shape}
    ]
    if other_shapes or _highest_block(earlier) != _highest_block(weights.tensors):
        raise output.error(
            f"its {CONFIG} describes weights of other sizes, and the template brings no config. "
            "Remove those weights and that config, or choose another folder."
        )


def _highest_block(names: Iterable[str]) -> int:
    return max((int(part) for name in names for part in str(name).split(".") if part.isdecimal()), default=0)


def _parsed(data: bytes) -> Any:
    """A file's JSON value, or its bytes if it has none."""
    try:
        return json.loads(data)
    except (ValueError, RecursionError):
        return data


def _say_the_same(first: bytes, second: bytes) -> bool:
    values = _parsed(first), _parsed(second)
    if isinstance(values[0], dict) and isinstance(values[1], dict):
        return not differing_keys(*values)
    return bool(values[0] == values[1])


def _extends(name: str, own: bytes, template: bytes) -> bool:
    if _say_the_same(own, template):
        return True
    if name.endswith(".txt"):
        template_lines = _lines(template)
        return _lines(own)[: len(template_lines)] == template_lines
    own_numbers, template_numbers = _token_numbers(own), _token_numbers(template)
    return bool(template_numbers) and template_numbers.items() <= own_numbers.items()


def _lines(data: bytes) -> list[bytes]:
    return [line for line in data.splitlines() if not line.startswith(b"#version")]


def _token_numbers(data: bytes) -> dict[str, Any]:
    """The number of each token in a `tokenizer.json` or a `vocab.json`. Empty for any other file."""
    match _parsed(data):
        case {"model": {"vocab": dict(vocabulary)}} as tokenizer:
            numbers = dict(vocabulary)
        case {"model": {"vocab": [[_, _], *_] as pieces}} as tokenizer:
            # A unigram model lists each piece with its score.
            numbers = {str(piece[:1]): number for number, piece in enumerate(pieces)}
        case dict(vocabulary) if all(isinstance(number, int) for number in vocabulary.values()):
            return vocabulary
        case _:
            return {}
    for token in tokenizer.get("added_tokens") or ():
        match token:
            case {"content": str(text), "id": number}:
                numbers[text] = number
    return numbers
