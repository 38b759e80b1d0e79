"""Bytes to trees of lazy tensors and back, one module for each container. Nothing here imports JAX or PyTorch."""
