"""Making a model's `config.json` agree with the weights that are written beside it.

Suppose that a user added two tokens to a model with a tied head, and trained the head apart in float32:

    the template's config    vocab_size: 100    dtype: bfloat16    tie_word_embeddings: true
    the written config       vocab_size: 102    dtype: float32     tie_word_embeddings: false

With the template's config, `from_pretrained` would refuse the new size, round the weights, and drop the head. A change
that no known key describes is an error, which `config=` settles.
"""

import copy
import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from fluximport.checkpoint.precision import DENSE_DTYPES
from fluximport.checkpoint.quantized.config import DTYPE_KEYS, QUANTIZATION_KEYS
from fluximport.errors import RuleError
from fluximport.exporting.companions import without_quantization
from fluximport.rules.engine.agreement import are_equal
from fluximport.tensors import LazyTensor, is_floating
from fluximport.tensors.duplicates import find_duplicates
from fluximport.text import format_shape, listing, printable

Config = dict[str, Any]

_TIE_KEY = "tie_word_embeddings"
_HEAD = "lm_head.weight"
# The keys that may give the length of a tensor's first axis, by the tensor's name. The first match counts.
_LENGTH_KEYS = {
    r"token_type": ("type_vocab_size",),
    r"pos(ition)?s?(_|\.)|wpe": ("max_position_embeddings", "n_positions"),
    r"": ("vocab_size", "num_classes", "num_labels"),
}
# These say how a file was saved, and nothing about its model.
_BOOKKEEPING_KEY = re.compile(r"_?name_or_path|_?\w+_version|_from_model_config|_commit_hash|use_cache|is_local")
# These do not change what the model computes, or are settled from the weights.
_HARMLESS_KEY = re.compile(
    r"_name_or_path|_?\w+_version|(torch_)?dtype|use_cache|\w+_token_id|\w*dropout\w*|\w+_pdrop|id2label|label2id"
    r"|num_labels|max_position_embeddings"
)


@dataclass(frozen=True)
class ExportedWeights:
    """What a config must describe."""

    tensors: Mapping[str, LazyTensor]
    template: Mapping[str, LazyTensor]
    exported: Collection[str]
    """The names that do not simply come from the template."""
    are_dequantized: bool
    """Whether the template is quantized, and was read as dense weights."""

    @property
    def dtype(self) -> str | None:
        """The floating dtype that most values have."""
        sizes: Counter[str] = Counter()
        for tensor in self.tensors.values():
            if is_floating(tensor.dtype):
                sizes[tensor.dtype.name] += tensor.size
        return next((name for name, _ in sizes.most_common(1) if name in DENSE_DTYPES), None)


def are_dense(weights: ExportedWeights, changes: Config, config: Config, files: Mapping[str, bytes]) -> bool:
    """Whether the weights are plain numbers. Codes need both a setting that describes them and a dtype that fits."""
    if weights.are_dequantized:
        return True
    sections = [*_sections(config), changes]
    is_declared = any(section.get(key) for section in sections for key in QUANTIZATION_KEYS)
    has_settings_file = len(without_quantization(files)) < len(files)
    return not ((is_declared or has_settings_file) and any(map(_may_be_codes, weights.tensors.values())))


def _may_be_codes(tensor: LazyTensor) -> bool:
    """Every scheme stores matrices of 8-bit numbers, or packs them into int32. A mask has a batch axis of 1."""
    is_narrow = tensor.dtype.itemsize == 1 and tensor.dtype.kind != "b"
    is_mask = tensor.ndim > 2 and tensor.shape[0] == 1
    return tensor.ndim > 1 and not is_mask and (is_narrow or tensor.dtype.name == "int32")


def differing_keys(first: Config, second: Config) -> list[str]:
    """The keys in which two configs say different things about a model. An absent key counts as null."""
    keys = []
    for key in first | second:
        if _is_section(key, first.get(key)) and _is_section(key, second.get(key)):
            keys += [f"{key}.{inner}" for inner in differing_keys(first[key], second[key])]
        elif first.get(key) != second.get(key) and not _BOOKKEEPING_KEY.fullmatch(key) and key not in DTYPE_KEYS:
            keys.append(key)
    return keys


def agreeing_config(
    own: Config | None, template: Config | None, weights: ExportedWeights, changes: Config, *, is_dense: bool
) -> Config:
    """The output's `own` config, or else the template's, with `changes` and with what the weights require."""
    config = copy.deepcopy((own if template is None else template) or {})
    _change(config, changes)
    if own or template:
        _set_lengths(config, weights, changes)
    if _TIE_KEY not in changes:
        _untie_head(config, weights)
    if own is not None and template is not None:
        described, config = config, copy.deepcopy(own)
        _change(config, changes)
        _carry_over(described, config, _keys_from_weights(weights))
    if is_dense:
        if given := [key for key in QUANTIZATION_KEYS if changes.get(key)]:
            raise RuleError(f"config= sets {given[0]}, and the exported weights are not quantized.")
        for section in _sections(config):
            for key in QUANTIZATION_KEYS:
                section.pop(key, None)
        _set_dtype(config, next((changes[key] for key in DTYPE_KEYS if key in changes), weights.dtype))
    # It names a weights file, which would be loaded instead of the new one.
    config.pop("transformers_weights", None)
    return config


def _is_section(key: str, value: object) -> bool:
    """Whether this is the config of one part of a model, such as `text_config`."""
    is_part = key.endswith("_config") or key in ("encoder", "decoder")
    return isinstance(value, dict) and is_part and key not in QUANTIZATION_KEYS


def _sections(config: Config) -> Iterator[Config]:
    yield config
    for key, value in list(config.items()):
        if _is_section(key, value):
            yield from _sections(value)


def _change(config: Config, changes: Config) -> None:
    for key, value in changes.items():
        if _is_section(key, value) and _is_section(key, config.get(key)):
            _change(config[key], value)
        else:
            config[key] = copy.deepcopy(value)
    if isinstance(labels := changes.get("id2label"), dict):
        if "label2id" not in changes and all(map(str.isdecimal, labels)):
            config["label2id"] = {str(label): int(number) for number, label in labels.items()}
    elif isinstance(count := changes.get("num_labels"), int):
        _set_label_count(config, count)


def _is_classifier(config: Config) -> bool:
    return "Classification" in str(config.get("architectures"))


def _label_count(config: Config) -> int:
    """As transformers counts: a config that names no labels has two."""
    labels = config.get("id2label")
    return len(labels) if isinstance(labels, dict) else config.get("num_labels", 2)


def _set_label_count(config: Config, count: int) -> None:
    if _label_count(config) != count:
        _change(config, {"id2label": {str(number): f"LABEL_{number}" for number in range(count)}})
    if "num_labels" in config:
        config["num_labels"] = count


def _set_dtype(config: Config, dtype: object) -> None:
    for section in _sections(config):
        for key in DTYPE_KEYS:
            if dtype and section.get(key) in DENSE_DTYPES:
                section[key] = dtype


def _is_outside_blocks(name: str) -> bool:
    return not any(map(str.isdecimal, name.split(".")))


def _set_lengths(config: Config, weights: ExportedWeights, changes: Config) -> None:
    gives_sizes = any(
        type(value) in (int, list, dict) and not key.endswith("_token_id") for key, value in changes.items()
    )
    unexplained = []
    for name, tensor in weights.tensors.items():
        before = weights.template[name].shape
        if tensor.shape == before:
            continue
        old, new = before[0], tensor.shape[0]
        if tensor.shape[1:] == before[1:] and _set_length(config, name, old, new):
            if not changes.keys() & _length_keys(name):
                _check_all_resized(config, weights, name)
        elif not gives_sizes:
            unexplained.append(f"{name} from {format_shape(before)} to {format_shape(tensor.shape)}")
    if unexplained:
        raise RuleError(
            f"the export resizes {listing(unexplained, 3)}, and no key of config.json is known to hold that size. "
            "Set it with config=, since from_pretrained would expect the old one."
        )


def _length_keys(name: str) -> tuple[str, ...]:
    return next(keys for pattern, keys in _LENGTH_KEYS.items() if re.search(pattern, name))


def _set_length(config: Config, name: str, old: int, new: int) -> bool:
    """Whether the config now has the new length of this tensor."""
    keys = _length_keys(name)
    is_head = "num_labels" in keys and "embed" not in name and _is_outside_blocks(name)
    if is_head and _is_classifier(config) and _label_count(config) in (old, new):
        _set_label_count(config, new)
        return True
    found = [(section, key) for section in _sections(config) for key in keys if section.get(key) in (old, new)]
    for section, key in found:
        section[key] = new
    return bool(found)


def _check_all_resized(config: Config, weights: ExportedWeights, resized: str) -> None:
    old = weights.template[resized].shape
    if any(value == old[0] for section in _sections(config) for value in section.values()):
        return
    left = [n for n, t in weights.tensors.items() if t.shape in (old, old[:1]) and _is_outside_blocks(n)]
    if left and old[0] not in old[1:]:
        raise RuleError(
            f"{printable(resized)} is resized, and config.json with it, but the old length of {old[0]} remains in "
            f"{listing(left)}. If the two go together, resize that too, or fx.tie it. "
            "If not, set the new length with config=."
        )


def _untie_head(config: Config, weights: ExportedWeights) -> None:
    """A file may hold a tied head as a copy, which training can then move away from the embedding."""
    if config.get(_TIE_KEY) is False or _HEAD not in weights.exported:
        return
    head = weights.tensors[_HEAD]
    tables = [
        name
        for name, tensor in weights.tensors.items()
        if name != _HEAD and tensor.shape == head.shape and _is_outside_blocks(name)
    ]
    if _TIE_KEY not in config:
        # Configs leave the key out where it has the model's default, so the template's values must show the tie.
        old_head = {_HEAD: weights.template[_HEAD]}
        twins = find_duplicates(old_head, {name: weights.template[name] for name in tables})
        tables = twins.get(_HEAD, []) if config else []
    if not tables or any(are_equal(head, weights.tensors[name]) for name in tables):
        return
    if config.get("is_encoder_decoder"):
        raise RuleError(
            f"{_HEAD} differs from the embedding, and config.json ties the two. In models such as T5, {_TIE_KEY} "
            "also scales the logits, so the export cannot simply turn it off. Choose its value with config=."
        )
    config[_TIE_KEY] = False


def _keys_from_weights(weights: ExportedWeights) -> set[str]:
    """Without a table of positions, as in a rotary model, their number is the user's to choose."""
    tables = [name for name, tensor in weights.tensors.items() if tensor.ndim == 2]
    return {_TIE_KEY}.union(*map(_length_keys, tables))


def _carry_over(described: Config, config: Config, keys: Collection[str]) -> None:
    """Give a config that was in the output those `keys` of the `described` one that it has too."""
    differing = []
    for key, value in described.items():
        if key in QUANTIZATION_KEYS or (key in keys and (key in config or (key == _TIE_KEY and not value))):
            config[key] = value
        elif _is_section(key, value) and _is_section(key, config.get(key)):
            _carry_over(value, config[key], keys)
        elif not _HARMLESS_KEY.fullmatch(key) and config.get(key, None if key == "model_type" else value) != value:
            differing.append(key)
    if _is_classifier(config) and _is_classifier(described):
        _set_label_count(config, _label_count(described))
    if differing:
        raise RuleError(
            f"the config.json in the output differs from the template's in {listing(differing)}, so it "
            "may describe another model. Delete it to get the template's, or set those keys with config=."
        )
