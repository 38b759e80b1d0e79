"""Write the table of how the installed transformers renames a file's tensors when it loads them.

Run it from the repository's root after an upgrade of transformers. It builds several hundred models without weights,
which takes some minutes. `fluximport/checkpoint/adapters/loaded_names.py` reads the table and explains it.
"""

import contextlib
import importlib
import json
import re
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import huggingface_hub.constants
import torch
import transformers
from transformers import conversion_mapping, core_model_loading
from transformers.models.auto import configuration_auto, modeling_auto

TABLE = Path(__file__).parents[1] / "fluximport/checkpoint/adapters/transformers_names.json"
_KINDS = {"WeightRenaming": "rename", "PrefixChange": "rename", "GroupWeightRename": "group"}
_EXPERT_OPERATIONS = ([("MergeModulelist", 0)], [("MergeModulelist", 0), ("Concatenate", 1)])


def changes() -> dict[str, list[dict[str, Any]]]:
    """For each class or model type that has any, its changes of names, in order."""
    mapping = conversion_mapping._build_checkpoint_conversion_mapping()
    return {key: [_change(transform) for transform in transforms] for key, transforms in sorted(mapping.items())}


def _change(transform: Any) -> dict[str, Any]:
    if isinstance(transform, core_model_loading.WeightConverter):
        operations = [(type(step).__name__, getattr(step, "dim", None)) for step in transform.operations]
        stacks_experts = operations in _EXPERT_OPERATIONS and len(transform.target_patterns) == 1
        kind = "experts" if stacks_experts else "convert"
    else:
        kind = _KINDS.get(type(transform).__name__, "unknown")
    return {"kind": kind, "pattern": transform.compiled_sources.pattern, "targets": list(transform.target_patterns)}


def describe(model: Any) -> dict[str, Any]:
    """A model's type, its prefix, and the models that lie directly inside it."""
    config_keys = {id(value): key for key, value in vars(model.config).items()}
    inner = [
        {"path": path, "class": type(child).__name__, "config": config_keys.get(id(child.config))}
        for path, child in _inner_models(model, "")
    ]
    return {"type": model.config.model_type, "prefix": model.base_model_prefix, "inner": inner}


def _inner_models(module: Any, prefix: str) -> Iterator[tuple[str, Any]]:
    for name, child in module.named_children():
        if isinstance(child, transformers.PreTrainedModel):
            yield prefix + name, child
        else:
            yield from _inner_models(child, f"{prefix}{name}.")


def _candidates(keys: set[str]) -> Iterator[Any]:
    """The classes of each package that names one of `keys`, or that puts other models inside its own."""
    packages = Path(transformers.__file__).parent / "models"
    types = {configuration_auto.model_type_to_module_name(key) for key in keys}
    for file in sorted(packages.glob("*/modeling_*.py")):
        text = file.read_text()
        has_key = file.parent.name in types or keys.intersection(re.findall(r"^class (\w+)", text, re.MULTILINE))
        if file.parent.name != "auto" and (has_key or re.search(r"AutoModel\w*\.from_config|load_backbone\(", text)):
            with contextlib.suppress(ImportError):
                module = importlib.import_module(f"transformers.models.{file.parent.name}.{file.stem}")
                yield from (getattr(module, name) for name in module.__all__ if "PreTrained" not in name)


def _shrink(config: Any) -> Any:
    """Fewer layers build faster, and the models inside stay where they are."""
    for key, value in list(vars(config).items()):
        if isinstance(value, transformers.PreTrainedConfig):
            _shrink(value)
        elif type(value) is int and re.fullmatch(r"(num_hidden|num|encoder|decoder)_layers|depth", key):
            vars(config)[key] = min(value, 1)
    return config


def _build(cls: Any) -> Any:
    for prepare in (_shrink, lambda config: config):
        # Some classes have no usable default config, or need a package that is not installed.
        with contextlib.suppress(Exception), torch.device("meta"):
            return cls(prepare(cls.config_class()))
    return None


def main() -> None:
    # A default config may name a backbone on the Hub.
    huggingface_hub.constants.HF_HUB_OFFLINE = True
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    listed, classes, failed = changes(), {}, []
    for cls in _candidates(set(listed)):
        if not (isinstance(cls, type) and issubclass(cls, transformers.PreTrainedModel)) or cls.__name__ in classes:
            continue
        if (model := _build(cls)) is None:
            failed.append(cls.__name__)
            continue
        for module in model.modules():
            if isinstance(module, transformers.PreTrainedModel):
                classes.setdefault(type(module).__name__, describe(module))
    bodies = {kind: name for kind, name in modeling_auto.MODEL_MAPPING_NAMES.items() if isinstance(name, str)}
    sections = {"changes": listed, "classes": classes, "bodies": {k: v for k, v in bodies.items() if v in classes}}
    # One entry to a line, so that an upgrade gives a diff that can be read.
    texts = [f'"transformers": {json.dumps(transformers.__version__)}']
    texts.append(f'"unbuilt": {json.dumps(sorted(set(failed) - classes.keys()))}')
    for title, section in sections.items():
        lines = ",\n".join(f"{json.dumps(key)}: {json.dumps(value)}" for key, value in sorted(section.items()))
        texts.append(f'"{title}": {{\n{lines}\n}}')
    TABLE.write_text("{\n" + ",\n".join(texts) + "\n}\n")
    print(f"Described {len(classes)} classes. These could not be built: {', '.join(failed)}")


if __name__ == "__main__":
    main()
