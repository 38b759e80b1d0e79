"""The stages that run a rule list: edit, claim, move, infer and validate."""
