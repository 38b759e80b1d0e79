"""Pairing the modules, and then the arrays, of two traces."""
