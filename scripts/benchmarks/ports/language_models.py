"""The sizes and the input that the language models share."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from driver import Size


@dataclass(frozen=True)
class Sizes:
    """The sizes of a language model, but for its depth, which depends on its cycle of layers."""

    vocabulary: int
    width: int
    hidden: int
    heads: int
    key_heads: int
    head: int
    experts: int
    expert_hidden: int
    batch: int

    def for_transformers(self, layers: int) -> dict[str, Any]:
        """Return the arguments that every config of transformers takes."""
        return {
            "vocab_size": self.vocabulary,
            "hidden_size": self.width,
            "intermediate_size": self.hidden,
            "num_hidden_layers": layers,
            "num_attention_heads": self.heads,
            "num_key_value_heads": self.key_heads,
            "head_dim": self.head,
            # The default suits a width of thousands. In a narrow model it would leave attention almost uniform.
            "initializer_range": self.width**-0.5,
            "use_cache": False,
        }


SIZES = {
    Size.TOY: Sizes(
        vocabulary=96, width=32, hidden=48, heads=4, key_heads=2, head=16, experts=4, expert_hidden=24, batch=2
    ),
    Size.LARGER: Sizes(
        vocabulary=256, width=96, hidden=320, heads=12, key_heads=4, head=32, experts=8, expert_hidden=80, batch=8
    ),
}
LENGTH = 16
# The window is shorter than the input, so that a sliding layer differs from a global one.
WINDOW = 6
EXPERTS_PER_TOKEN = 2


def random_tokens(sizes: Sizes) -> np.ndarray:
    """Return a batch of tokens, without the first few, which some models reserve for padding."""
    return np.random.default_rng(0).integers(3, sizes.vocabulary, (sizes.batch, LENGTH), dtype=np.int32)
