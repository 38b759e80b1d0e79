"""Loading and saving the models under the authors' PyTorch names."""
