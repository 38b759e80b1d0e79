"""The stages in order. Those that few imports need are loaded on first use."""

from fluximport.collector import collector_paused
from fluximport.rules.auxiliary.rules import AuxiliaryRule
from fluximport.rules.edits import StateDict
from fluximport.rules.engine.assemble import assemble
from fluximport.rules.engine.claim import claim
from fluximport.rules.engine.edit import edit
from fluximport.rules.engine.matching import Matching, Request
from fluximport.rules.engine.move import move
from fluximport.rules.engine.resolve import resolve
from fluximport.rules.engine.validate import validate
from fluximport.rules.expectations import forbidden_inference


@collector_paused()
def match(request: Request) -> Matching:
    """Run a rule list. This raises nothing: whatever is wrong is in the result's `problems`."""
    request, problems = resolve(request)
    if problems:
        # The rules are for another model, so whatever else they led to would only mislead.
        return Matching(request, StateDict(request.tensors), [], [], [], [], [], {}, problems)
    edited = edit(request)
    moved = move(request, edited.state, claim(request, edited.state))
    claimed = moved.claimed
    if moved.unclaimed:
        from fluximport.rules.engine.infer import infer

        inferred = infer(request, moved.unclaimed)
        inferred.problems.extend(forbidden_inference(request.rules, [item.value for item in inferred.items]))
        claimed = claimed.plus(inferred)
    assembled = assemble(request, edited.state, claimed)
    if request.factors or any(isinstance(rule, AuxiliaryRule) for rule in request.rules):
        from fluximport.rules.engine.auxiliary import add_auxiliary_leaves

        assembled = add_auxiliary_leaves(request, edited.codes, assembled)
    return validate(request, edited, assembled)
