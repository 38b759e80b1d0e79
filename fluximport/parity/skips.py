"""What a rule list leaves out, among names for which there is no file."""

from collections.abc import Sequence

import numpy as np

from fluximport.rules.engine.edit import edit
from fluximport.rules.engine.matching import Request
from fluximport.rules.rule import Rule
from fluximport.tensors import constant


def skipped_names(names: Sequence[str], rules: Sequence[Rule]) -> set[str]:
    """Those of the names that the rules would skip, if a checkpoint had tensors under them."""
    state = edit(Request({name: constant(0, (1,), np.dtype(np.float32)) for name in names}, rules)).state
    return set(names) - {source for value in state.entries.values() for source in value.sources()}
