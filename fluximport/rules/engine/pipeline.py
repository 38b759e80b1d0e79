"""The stages in order."""

from dataclasses import replace

from fluximport.collector import collector_paused
from fluximport.rules.engine.apart import keep_apart
from fluximport.rules.engine.assemble import assemble
from fluximport.rules.engine.claim import claim
from fluximport.rules.engine.codes import KeepCodes
from fluximport.rules.engine.edit import edit
from fluximport.rules.engine.infer import infer
from fluximport.rules.engine.matching import Matching, Request
from fluximport.rules.engine.move import move
from fluximport.rules.engine.validate import validate


@collector_paused()
def match(request: Request) -> Matching:
    """Run a rule list. This raises nothing: whatever is wrong is in the result's `problems`."""
    codes = KeepCodes(request)
    edited = edit(replace(request, rules=[codes, *request.rules]) if codes.rules else request)
    claimed = claim(request, edited.state)
    moved = move(request, edited.state, claimed)
    inferred = infer(request, moved.unclaimed)
    assembled = assemble(request, edited.state, moved.claimed.plus(inferred))
    return validate(request, edited, keep_apart(request, codes, assembled))
