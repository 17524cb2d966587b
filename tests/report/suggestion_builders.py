"""Suggestions that are built directly, so that tests of the exports need no model."""

from itertools import pairwise

from kgrl.data.provenance import Origin
from kgrl.inference.results import EvidencePath, Step, Suggestion, Suggestions


def build_path(*names, relation="binds", line=900, extra=None, **fields):
    """Return a path through `names`, whose ids are "id-NAME". Every second step is reversed."""
    steps = []
    for index, pair in enumerate(pairwise(names)):
        is_reversed = index % 2 == 1
        head, tail = pair[::-1] if is_reversed else pair
        sources = [Origin("edges.csv", line, extra or {})]
        steps.append(Step(f"id-{head}", relation, f"id-{tail}", head, relation, tail, is_reversed, sources))
    return EvidencePath(steps, **{"right": 30, "cases": 40, "good": True} | fields)


def build_suggestion(head, tail="asthma", paths=None, relation="treats", twin=None):
    paths = [build_path(head, "gene", tail)] if paths is None else paths
    return Suggestion(head, relation, tail, head, relation, tail, 0.9, "paths", paths, None, "", "", twin)


def build_suggestions(suggestions, completeness=None):
    return Suggestions(list(suggestions), asked=1, plausible=1, calibrated=True, completeness=completeness)
