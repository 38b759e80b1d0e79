"""The stages in order. Those that few imports need are loaded on first use."""

from dataclasses import replace

from fluximport.collector import collector_paused
from fluximport.rules.auxiliary.rules import AuxiliaryRule
from fluximport.rules.engine.assemble import Assembled, assemble
from fluximport.rules.engine.claim import claim
from fluximport.rules.engine.edit import Edited, edit
from fluximport.rules.engine.matching import Matching, Request
from fluximport.rules.engine.move import move
from fluximport.rules.engine.validate import validate


@collector_paused()
def match(request: Request) -> Matching:
    """Run a rule list. This raises nothing: whatever is wrong is in the result's `problems`."""
    if not request.factors and not any(isinstance(rule, AuxiliaryRule) for rule in request.rules):
        edited = edit(request)
        return validate(request, edited, _leaves(request, edited))

    from fluximport.rules.engine.auxiliary import keep_apart
    from fluximport.rules.engine.codes import KeepCodes

    codes = KeepCodes(request)
    edited = edit(replace(request, rules=[codes, *request.rules]) if codes.rules else request)
    return validate(request, edited, keep_apart(request, codes, _leaves(request, edited)))


def _leaves(request: Request, edited: Edited) -> Assembled:
    moved = move(request, edited.state, claim(request, edited.state))
    claimed = moved.claimed
    if moved.unclaimed:
        from fluximport.rules.engine.infer import infer

        claimed = claimed.plus(infer(request, moved.unclaimed))
    return assemble(request, edited.state, claimed)
