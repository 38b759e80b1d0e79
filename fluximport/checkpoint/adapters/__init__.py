"""LoRA adapters: reading their files, finding their bases, and merging them."""
