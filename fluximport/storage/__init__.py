"""Bytes by range, wherever they are, and the one way to write an output."""
