"""The files that a library loads along with a model's weights: configs, tokenizers and processors."""

import re
from collections.abc import Iterator
from contextlib import closing
from typing import Any

from fluximport.errors import CheckpointError, warn
from fluximport.formats.reading import Refusal, errors_about, parse_json
from fluximport.storage.folder import Folder
from fluximport.text import listing

# A template may be a working folder, so only what a library reads comes along.
_COMPANION = re.compile(
    r"(\w*(config|token|vocab|merges|processor|chat_template|normalizer)[\w.-]*\.(json|txt|jinja)"
    r"|\w[\w.-]*\.(model(\.v\d+)?|spm|tiktoken)|bpe\.codes|dict\.txt|modules\.json|tekken\.json"
    r"|(LICEN[CS]E|NOTICE)[\w.-]*)"
)
_QUANTIZATION = re.compile(r"(hf_)?quant\w*_config\.json")
# A web server gives no listing, so these are tried by name.
_USUAL = (
    *("config.json", "adapter_config.json", "generation_config.json", "preprocessor_config.json"),
    *("processor_config.json", "chat_template.jinja", "tokenizer_config.json", "tokenizer.json", "tokenizer.model"),
    *("special_tokens_map.json", "added_tokens.json", "vocab.json", "vocab.txt", "merges.txt", "spiece.model"),
)
_MODULE_FILES = ("config.json", "model.safetensors", "pytorch_model.bin")


def companion_files(folder: Folder, *, are_dense: bool) -> dict[str, bytes]:
    """By their paths in the folder. One that cannot be read, as when offline, draws a warning."""
    files: dict[str, bytes] = {}
    failures: dict[str, CheckpointError] = {}

    def fetch(name: str) -> None:
        try:
            with closing(folder.open(name)) as file:
                files[name] = file.read(0, file.size)
        except CheckpointError as error:
            failures[name] = error
        except FileNotFoundError:
            pass

    try:
        members = folder.members()
    except CheckpointError:
        members = []
    names = {"config.json", *filter(_COMPANION.fullmatch, members or _USUAL)}
    folder.map(fetch, [name for name in names if not (are_dense and _QUANTIZATION.fullmatch(name))])
    # A model with code of its own says so in a config. The code is copied, and never run.
    if any(name.endswith("config.json") and b'"auto_map"' in data for name, data in files.items()):
        folder.map(fetch, [name for name in members if name.endswith(".py")])
    if modules := files.get("modules.json"):
        with errors_about(f"{folder.name}/modules.json"):
            folder.map(fetch, list(_module_files(parse_json(modules, "it"))))
    if failures:
        warn(f"the export lacks {listing(sorted(failures))}, which could not be read. {failures[min(failures)]}")
    return files


def _module_files(modules: Any) -> Iterator[str]:
    """sentence-transformers keeps each layer that follows the model, such as its pooling, in a subfolder."""
    for module in modules if isinstance(modules, list) else ():
        if isinstance(module, dict) and (path := module.get("path")):
            if not isinstance(path, str) or not re.fullmatch(r"\w[\w.-]*", path):
                raise Refusal(f"the module path {path!r} is not the name of a subfolder")
            yield from (f"{path}/{name}" for name in _MODULE_FILES)
