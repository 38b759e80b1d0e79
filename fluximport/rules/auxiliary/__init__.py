"""Weights that become several leaves: codes with their scales, or a base with its LoRA factors.

The rules see one weight. `tracking` then repeats what they did to it on its `scales`, or on its `low_rank` factors.
"""
