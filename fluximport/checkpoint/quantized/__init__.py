"""Quantized checkpoints: which tensors make up each weight, and how each scheme decodes them."""
