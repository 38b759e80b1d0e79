"""Weights that become several leaves: codes and their scales, or a base and its LoRA factors.

The rules see one weight. Whatever they did to it is then done again to a stand-in, which works out the other leaves.
"""
