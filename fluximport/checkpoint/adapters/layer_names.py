"""A file does not say which layers a model ties, so these go by the names that transformers gives them."""

_EMBEDDINGS = ("embed_tokens", "wte", "word_embeddings", "embed_in", "shared")
_OUTPUT_LAYERS = ("lm_head", "embed_out", "proj_out")


def is_embedding(name: str) -> bool:
    return name.split(".")[-2:] in ([module, "weight"] for module in _EMBEDDINGS)


def is_output_layer(name: str) -> bool:
    return name.split(".")[-2:] in ([module, "weight"] for module in _OUTPUT_LAYERS)


def is_side_table(name: str) -> bool:
    """Whether an embedding is one of positions or of token types, and not of the vocabulary."""
    module = name.removesuffix(".weight").rpartition(".")[2]
    return module == "wpe" or "position" in module or "token_type" in module
