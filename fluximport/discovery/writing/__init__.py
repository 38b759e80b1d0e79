"""Turning the recipes that a search found into rules. `rule_list.py` has the order of the steps, with an example."""
