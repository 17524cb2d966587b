"""The evaluation protocol: which facts `evaluate` ranks, and which ones it filters out as true."""

import os
from dataclasses import replace

import numpy as np

from kgrl.data import Data, Dataset, read_facts
from kgrl.data.loader import read_negatives
from kgrl.errors import KgrlError
from kgrl.evaluation.backtest import CUTOFFS, run_backtest
from kgrl.evaluation.calibration import evaluate_classification
from kgrl.evaluation.evaluator import EvaluationResult, RestrictionSummary, evaluate_facts
from kgrl.evaluation.inputs import encode_negatives, encode_positives
from kgrl.graph.csr import Graph, to_forward_edges
from kgrl.inference.discovery import SuggestionRequest
from kgrl.inference.filters import KnownFactFilter
from kgrl.inference.predictor import LinkPredictor
from kgrl.layout import Layout


def build_filter_graph(dataset: Dataset, evaluated_facts: np.ndarray) -> Graph:
    """Return the graph of all true facts, which filtered ranking excludes from the competing candidates."""
    held_out = np.unique(np.concatenate([dataset.valid, dataset.test, evaluated_facts]), axis=0)
    return Graph.from_facts(np.concatenate([dataset.train, dataset.few_shot, held_out]), len(dataset.entities))


def evaluate_model(
    predictor: LinkPredictor,
    known_facts: KnownFactFilter,
    dataset: Dataset,
    facts: Data,
    false_facts: Data,
    layout: Layout,
    request: SuggestionRequest,
    *,
    is_targeted: bool = False,
    backtest: bool = False,
) -> EvaluationResult:
    """Evaluate the `facts` (default: the test split) that `request.restriction` allows.

    With `false_facts`, also evaluate triple classification. `is_targeted` keeps only the facts of `request.relations`,
    and back-tests each of those relations. Otherwise `backtest` back-tests one list for all of them.
    """
    if request.top < CUTOFFS[-1]:
        raise KgrlError(f"--top must be at least {CUTOFFS[-1]:,}, the largest cutoff of precision, not {request.top}.")
    restriction = request.restriction

    def select_relations(all_facts: np.ndarray) -> np.ndarray:
        return all_facts[np.isin(all_facts[:, 1], request.relations)] if is_targeted else all_facts

    if facts is None:
        split = "test"
        true_facts = dataset.test
    else:
        split = str(facts) if isinstance(facts, str | os.PathLike) else "given"
        true_facts = encode_positives(read_facts(facts, layout, known_ids=dataset.entities), dataset, known_facts)
    filter_graph = build_filter_graph(dataset, true_facts)
    targeted_facts = select_relations(true_facts)
    positives = targeted_facts[restriction.is_allowed_fact(targeted_facts)]
    if len(targeted_facts) and not len(positives):
        cause = f"No fact to score ({split}) has a {restriction.end} that --type and --candidates allow."
        raise KgrlError(f"{cause} {restriction.other_end_hint}")
    if is_targeted and len(missing := np.setdiff1d(request.relations, positives[:, 1])):
        name = dataset.relations.ids[missing[0]]
        raise KgrlError(f'No fact to score ({split}) has the relation "{name}". Give a file of its withheld facts.')
    negatives = None
    if false_facts is not None:
        negatives = encode_negatives(read_negatives(false_facts, layout, dataset.entities), dataset, filter_graph)
        negatives = select_relations(negatives[restriction.is_allowed_fact(negatives)])
        if min(len(positives), len(negatives)) < 2:
            raise KgrlError("Telling true facts from false takes at least two of each.")
    is_evaluated = Graph.from_facts(true_facts).has_edges(to_forward_edges(dataset.valid))
    known_graph = Graph.from_facts(np.concatenate([dataset.train, dataset.few_shot, dataset.valid[~is_evaluated]]))
    result = evaluate_facts(predictor, positives, filter_graph, known_graph, split, dataset.relations.ids, restriction)
    if restriction.allowed_N is not None:
        result["restriction"] = RestrictionSummary(
            end=restriction.end,
            entities=int(restriction.allowed_N.sum()),
            omitted_facts=len(targeted_facts) - len(positives),
        )
    if is_targeted or backtest:
        relation_sets = request.relations[:, None] if is_targeted else [request.relations]
        result["backtest"] = [
            run_backtest(predictor, known_facts, dataset, replace(request, relations=relations), true_facts)
            for relations in relation_sets
        ]
    if negatives is not None:
        edge_sets = map(to_forward_edges, (positives, negatives))
        confidences = [predictor.predict_confidence(edges, known_graph.has_edges(edges)) for edges in edge_sets]
        result["false_facts"] = evaluate_classification(*confidences)
    return result
