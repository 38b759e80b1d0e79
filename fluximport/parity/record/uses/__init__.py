"""Reading from PyTorch's operations how a model uses its weights. `observer.py` brings the parts together."""
