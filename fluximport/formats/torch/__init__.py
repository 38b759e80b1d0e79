"""The containers that PyTorch writes."""
