"""One file for each kind of layer. `kind.all_kinds` loads them all."""
