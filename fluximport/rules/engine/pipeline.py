"""The stages in order. Those that few imports need are loaded on first use."""

from fluximport.collector import collector_paused
from fluximport.rules.auxiliary.rules import AuxiliaryRule
from fluximport.rules.engine.assemble import assemble
from fluximport.rules.engine.claim import claim
from fluximport.rules.engine.edit import edit
from fluximport.rules.engine.matching import Matching, Request
from fluximport.rules.engine.move import move
from fluximport.rules.engine.validate import validate


@collector_paused()
def match(request: Request) -> Matching:
    """Run a rule list. This raises nothing: whatever is wrong is in the result's `problems`."""
    edited = edit(request)
    moved = move(request, edited.state, claim(request, edited.state))
    claimed = moved.claimed
    if moved.unclaimed:
        from fluximport.rules.engine.infer import infer

        claimed = claimed.plus(infer(request, moved.unclaimed))
    assembled = assemble(request, edited.state, claimed)
    if request.factors or any(isinstance(rule, AuxiliaryRule) for rule in request.rules):
        from fluximport.rules.engine.auxiliary import add_auxiliary_leaves

        assembled = add_auxiliary_leaves(request, edited.codes, assembled)
    return validate(request, edited, assembled)
