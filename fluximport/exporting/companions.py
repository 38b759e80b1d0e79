"""The files that a library loads along with a model's weights: configs, tokenizers and processors."""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing
from pathlib import Path
from typing import Any

from fluximport.errors import CheckpointError
from fluximport.formats.reading import Refusal, errors_about, parse_json
from fluximport.storage.folder import Folder, Unavailable
from fluximport.storage.local import LocalFile, LocalFolder
from fluximport.storage.messages import about
from fluximport.storage.output import Output
from fluximport.storage.output.local import is_in_hub_cache
from fluximport.tensors import Storage

CONFIG = "config.json"
CHAT_TEMPLATES = "additional_chat_templates"
"""The subfolder in which transformers keeps each chat template that has a name, such as `tool_use.jinja`."""
USUAL_FILES = (
    *(CONFIG, "adapter_config.json", "generation_config.json", "preprocessor_config.json", "processor_config.json"),
    *("video_preprocessor_config.json", "chat_template.jinja", "chat_template.json", "tokenizer_config.json"),
    *("tokenizer.json", "tokenizer.model", "special_tokens_map.json", "added_tokens.json", "vocab.json", "vocab.txt"),
    *("merges.txt", "spiece.model", "sentencepiece.bpe.model", "tekken.json", "modules.json"),
)
"""The names that the libraries look for. A web server gives no listing, so there these are tried one by one."""

# A template may be a working folder, so only what a library reads comes along.
_COMPANION = re.compile(
    r"(\w*(config|token|vocab|merges|processor|chat_template|normalizer)[\w.-]*\.(json|txt|jinja)"
    r"|\w[\w.-]*\.(model(\.v\d+)?|spm|tiktoken)|bpe\.codes|dict\.txt|modules\.json|tekken\.json"
    r"|(LICEN[CS]E|NOTICE)[\w.-]*)"
)
_QUANTIZATION = re.compile(r"(hf_)?quant\w*_config\.json")
_MODULE_FILES = (CONFIG, "model.safetensors", "pytorch_model.bin")


def template_companions(template: Folder, output: Output) -> dict[str, bytes]:
    """The template's companion files, which are to be copied into `output`, by their paths in the folder."""

    def check_link(name: str, file: Storage) -> None:
        # A downloaded or unpacked model could otherwise make an export publish any file of its user's.
        if _leads_outside(template, file) and not (output / name).is_among([file]):
            cause = "it links to a file outside the template's folder, which an export does not copy."
            raise CheckpointError(about(file.name, f"{cause} Replace the link with the file, or remove it."))

    try:
        return _read_companions(template, check_link)
    except Unavailable as error:
        advice = "To export the weights alone, name the template's weights file and not its folder."
        raise CheckpointError(f"{error}. An export needs the template's config and tokenizer. {advice}") from error


def output_companions(output: Output) -> dict[str, bytes]:
    """The companion files that are in the output already."""
    return _read_companions(output.as_folder(), lambda name, file: None) if output.is_folder() else {}


def without_quantization(files: Mapping[str, bytes]) -> dict[str, bytes]:
    """The files that still apply once the weights are dense."""
    return {name: data for name, data in files.items() if not _QUANTIZATION.fullmatch(name)}


def _read_companions(folder: Folder, check: Callable[[str, Storage], None]) -> dict[str, bytes]:
    files: dict[str, bytes] = {}

    def fetch(name: str) -> None:
        try:
            file = folder.open(name)
        except FileNotFoundError:
            return
        with closing(file):
            check(name, file)
            files[name] = file.read(0, file.size)

    members = folder.members()
    names = {CONFIG, *filter(_COMPANION.fullmatch, members or USUAL_FILES), *_named_chat_templates(folder)}
    folder.map(fetch, sorted(names))
    # A model with code of its own says so in a config. The code is copied, and never run.
    if any(name.endswith(CONFIG) and b'"auto_map"' in data for name, data in files.items()):
        folder.map(fetch, [name for name in members if name.endswith(".py")])
    if modules := files.get("modules.json"):
        with errors_about(f"{folder.name}/modules.json"):
            folder.map(fetch, list(_module_files(parse_json(modules, "it"))))
    return files


def _named_chat_templates(folder: Folder) -> list[str]:
    try:
        members = folder.subfolder(CHAT_TEMPLATES).members()
    except FileNotFoundError:
        return []
    return [f"{CHAT_TEMPLATES}/{name}" for name in members if name.endswith(".jinja")]


def _module_files(modules: Any) -> Iterator[str]:
    """sentence-transformers keeps each layer that follows the model, such as its pooling, in a subfolder."""
    for module in modules if isinstance(modules, list) else ():
        if isinstance(module, dict) and (path := module.get("path")):
            if not isinstance(path, str) or not re.fullmatch(r"\w[\w.-]*", path):
                raise Refusal(f"the module path {path!r} is not the name of a subfolder")
            yield from (f"{path}/{name}" for name in _MODULE_FILES)


def _leads_outside(folder: Folder, file: Storage) -> bool:
    """Whether a local file really lies neither in its folder nor in the Hub's cache, whose folders are all links."""
    if not isinstance(folder, LocalFolder) or not isinstance(file, LocalFile):
        return False
    target = file.path.resolve()
    return not target.is_relative_to(Path(folder.name).resolve()) and not is_in_hub_cache(target)
