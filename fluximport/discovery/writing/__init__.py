"""Turning the recipes that a search found into the text of a rule file."""
