"""Which tensors of a base model are tied, and what an adapter may do to them.

A language model often uses one table both as its embedding and as its output layer, and its file then holds only the
embedding. No file says which layers a model ties, so these functions go by the names that transformers gives them.
"""

import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from fluximport.checkpoint.adapters.adapter import Adapter
from fluximport.checkpoint.names import NamedTensor
from fluximport.formats.reading import Refusal

ModelConfig = Callable[[], Mapping[str, Any]]
"""A function that gives the base's `config.json`, so that the file is read only if it is needed."""

_EMBEDDINGS = ("embed_tokens", "wte", "word_embeddings", "embed_in", "shared")
_OUTPUT_LAYERS = ("lm_head", "embed_out", "proj_out")


def is_embedding(name: str) -> bool:
    """Whether a tensor is the embedding of a vocabulary."""
    return _module_of_weight(name) in _EMBEDDINGS


def is_output_layer(name: str) -> bool:
    """Whether a tensor is the weight of the layer that gives a language model's logits."""
    return _module_of_weight(name) in _OUTPUT_LAYERS


def _module_of_weight(name: str) -> str | None:
    """The last module in a name: `wte` for `transformer.wte.weight`. It is None for any tensor but a weight."""
    path, _, leaf = name.rpartition(".")
    return path.rpartition(".")[2] if leaf == "weight" else None


def _embeds_positions_or_types(name: str) -> bool:
    module = name.removesuffix(".weight").rpartition(".")[2]
    return module == "wpe" or "position" in module or "token_type" in module


def tied_to(name: str, base: Mapping[str, NamedTensor], config: ModelConfig) -> list[NamedTensor]:
    """The base's tensors that share their values with `name` in the loaded model."""
    if name not in base:
        # A file leaves out an output layer only where that layer is tied to its one embedding.
        embeddings = [entry for entry in base.values() if is_embedding(entry.name)]
        return embeddings if len(embeddings) == 1 and _may_tie(config) else []
    tensor = base[name].tensor
    if tensor.ndim < 2:
        return []
    identity = tensor.identity
    return [entry for entry in base.values() if entry.tensor.identity == identity]


def refuse_lost_output_layer(
    adapter: Adapter, names: Mapping[str, str], entries: Iterable[NamedTensor], config: ModelConfig
) -> None:
    """Refuse to change an embedding that also serves as the output layer, which PEFT leaves as it was.

    The base's file holds one table for the two, and the adapted model needs two.

    Args:
        names: The base's name for each of the adapter's keys, but only for the tensors that are selected.
        entries: The tensors of the adapted model.
    """
    changed = [names[key] for key in _changed_embeddings(adapter) if key in names]
    if not changed or any(is_output_layer(entry.name) for entry in entries):
        return
    if _has_output_layer(adapter, config) and _may_tie(config):
        raise Refusal(
            "it changes the embedding, but not the output layer that is tied to it, so the model needs an output "
            "layer of its own. Open the base without the adapter, and pass "
            f"{{**base, 'lm_head.weight': base[{changed[0]!r}]}} as the source. If your model has no output "
            "layer, do the same and add fx.skip('lm_head')."
        )


def _changed_embeddings(adapter: Adapter) -> list[str]:
    """The keys under which the adapter updates or replaces the embedding of a vocabulary."""
    updated = [
        key for key, update in adapter.updates.items() if update.is_embedding and not _embeds_positions_or_types(key)
    ]
    replaced = [key for key, part in adapter.replacements.items() if part.is_saved_module and is_embedding(key)]
    return updated + replaced


def _has_output_layer(adapter: Adapter, config: ModelConfig) -> bool:
    """Whether the adapter's task or the base's config shows that the model computes logits over its vocabulary."""
    if adapter.is_language_model:
        return True
    if architectures := config().get("architectures"):
        return re.search("LM|Generation", str(architectures)) is not None
    return config().get("tie_word_embeddings") is True


def _may_tie(config: ModelConfig) -> bool:
    return bool(config().get("tie_word_embeddings", True))
