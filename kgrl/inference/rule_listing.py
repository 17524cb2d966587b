"""Lists each relation's best rules, with the counts that its paths show and an example path.

A model stores only the hashes of its rules, so they are mined again here, from the graph as it is now.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from string import ascii_uppercase

import numpy as np

from kgrl.data import Dataset
from kgrl.errors import KgrlError
from kgrl.graph.csr import STOP, decode_relation, encode_relation, to_forward_edges
from kgrl.graph.path_quality import score_paths
from kgrl.graph.path_search import find_paths
from kgrl.graph.paths import sample_paths
from kgrl.graph.queries import NONE
from kgrl.graph.rule_counts import BULK_EFFORT, FULL_EFFORT
from kgrl.graph.rules import NUM_MINING_QUERIES, RuleStatistics, hash_rules
from kgrl.inference.decoding import IndexDecoder
from kgrl.inference.path_selection import SelectedPaths
from kgrl.inference.predictor import LinkPredictor
from kgrl.inference.results import EvidencePath, Result
from kgrl.tabular import ResultList

MIN_QUERIES, MAX_QUERIES = 256, 2048
"""Bounds on one relation's share of `NUM_MINING_QUERIES`."""
MAX_SAMPLES_PER_FACT = 8
MAX_SEARCHED_RULES = 64
"""For each fact, under a path constraint, which few sampled paths would meet."""
MAX_RULES_PER_RELATION = 1000
MIN_CANDIDATE_RULES = 200
CANDIDATES_PER_RULE = 4
"""This many rules are counted roughly for each one that is listed."""
FINALIST_RATIO = 1.2
"""This many are then counted with full effort, which takes most of the time."""
MIN_FACTS_FOR_THRESHOLD = 10
"""In a relation with fewer facts, a rule that covers a single fact is listed too."""


@dataclass(frozen=True)
class RuleStep:
    relation: str
    relation_name: str
    reversed: bool
    """Whether the rule's body traverses the relation from tail to head."""


@dataclass(frozen=True)
class Rule(Result):
    """If a simple path along `body` leads from X to Y, then (X, relation, Y) is a fact with probability `precision`."""

    relation: str
    relation_name: str
    rule: str
    """As in "citizen_of(X, Y) <= lives_in(X, A), lies_in(A, Y)"."""
    body: list[RuleStep]
    support: int
    """How many of the `groundings` are stored facts."""
    groundings: int
    """The number of entity pairs in the whole graph that the body connects."""
    precision: float
    estimated: bool
    """Whether the counts are extrapolated from a sample. Otherwise they are exact."""
    good: bool
    """Whether the rule beats the relation's base rate."""
    taught: bool
    example: EvidencePath
    """A path along `body` between the head and the tail of a stored fact."""


def list_rules(decoder: IndexDecoder, relations: Sequence[int], top: int) -> ResultList[Rule]:
    """Return the `top` rules of each of `relations`, or of every relation if there are none."""
    if not 1 <= top <= MAX_RULES_PER_RELATION:
        raise KgrlError(f"--top must be from 1 to {MAX_RULES_PER_RELATION:,}, not {top}.")
    dataset, predictor = decoder
    facts = np.concatenate([dataset.train, dataset.few_shot])
    facts = facts[np.argsort(facts[:, 1].astype(np.uint16), kind="stable")]
    offsets = np.searchsorted(facts[:, 1], np.arange(len(dataset.relations) + 1))
    all_relations = sorted(np.flatnonzero(np.diff(offsets)).tolist(), key=dataset.relations.display_names.__getitem__)
    query_count = int(np.clip(NUM_MINING_QUERIES // len(all_relations), MIN_QUERIES, MAX_QUERIES))
    relations = list(dict.fromkeys(relations)) or all_relations
    samples = (
        np.random.default_rng(0).permutation(facts[offsets[relation] : offsets[relation + 1]])[:query_count]
        for relation in relations
    )
    results = predictor.pool.map("rules", predictor, partial(_mine_rules, dataset, top), samples, len(relations))
    return ResultList((rule for rules in results for rule in rules), Rule)


def _mine_rules(dataset: Dataset, top: int, predictor: LinkPredictor, facts: np.ndarray) -> list[Rule]:
    """Return the `top` rules among the paths that connect `facts`, which have one relation."""
    relation = encode_relation(int(facts[0, 1]))
    source_P, steps_PH2 = _sample_example_paths(predictor, facts, max(MIN_CANDIDATE_RULES, CANDIDATES_PER_RULE * top))
    relation_P = np.full(len(source_P), relation)
    selected = np.arange(len(source_P))
    for effort, count in ((BULK_EFFORT, int(FINALIST_RATIO * top) + 1), (FULL_EFFORT, top)):
        steps_SH2 = steps_PH2[selected]
        support, groundings, _ = predictor.rule_counter.count_rules(relation_P[selected], steps_SH2, effort)
        score = score_paths(
            RuleStatistics(support, groundings), predictor.rule_evaluator.base_rate[relation], steps_SH2
        )
        selected = selected[np.argsort(-score, kind="stable")[:count]]
    edges = np.column_stack([source_P, relation_P, steps_PH2[:, -1, 1]])[selected].astype(np.int32)
    examples = SelectedPaths(np.arange(len(selected)), steps_PH2[selected], np.zeros(len(selected), bool))
    paths = IndexDecoder(dataset, predictor).decode_paths(edges, examples, FULL_EFFORT)
    rules = [_build_rule(dataset, relation, predictor.is_few_shot(relation), path) for (path,) in paths if path.right]
    return sorted(rules, key=lambda rule: not rule.good)


def _sample_example_paths(predictor: LinkPredictor, facts: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the source and the steps of a path for each of up to `count` rules, the short and frequent ones first."""
    min_fact_count = 2 if len(facts) >= MIN_FACTS_FOR_THRESHOLD else 1
    fact_W, steps_WH2 = _find_connecting_paths(predictor, facts)
    distinct = np.sort(np.unique(hash_rules(fact_W, steps_WH2), return_index=True)[1])
    rule_keys = hash_rules(np.zeros_like(distinct), steps_WH2[distinct])
    _, first_index, fact_count_P = np.unique(rule_keys, return_index=True, return_counts=True)
    walk_P = distinct[first_index]
    length_P = (steps_WH2[walk_P, :, 0] != STOP).sum(1)
    order = np.lexsort((-fact_count_P, length_P > 2))
    walk_P = walk_P[order[fact_count_P[order] >= min_fact_count][:count]]
    return facts[fact_W[walk_P], 0], steps_WH2[walk_P]


def _find_connecting_paths(predictor: LinkPredictor, facts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return (fact index, steps) of allowed paths from the head to the tail of each of `facts`, other than itself."""
    graph = predictor.graph.pad_entities(len(predictor.candidate_mask_N))
    edges = to_forward_edges(facts)
    fact_Q = np.flatnonzero(graph.get_degrees(facts[:, ::2]).all(1) & (facts[:, 0] != facts[:, 2]))
    path_filter = predictor.path_filter
    if not path_filter.constraint or not len(fact_Q):
        fact_Q = np.resize(fact_Q, max(len(fact_Q), min(MIN_QUERIES, MAX_SAMPLES_PER_FACT * len(fact_Q))))
        queries = np.column_stack([edges[fact_Q], np.full(len(fact_Q), NONE)]).astype(np.int32)
        query_W, steps_WH2 = sample_paths(graph, queries, predictor.max_hops, 1)
        return fact_Q[query_W], steps_WH2
    limits = path_filter.inner_mask_N, path_filter.min_hops, predictor.max_hops, MAX_SEARCHED_RULES
    found = [find_paths(graph, source, target, *limits) for source, target in edges[fact_Q, ::2].tolist()]
    fact_W = np.repeat(fact_Q, list(map(len, found)))
    steps_WH2 = np.concatenate(found)
    is_other_path_W = (steps_WH2[:, 0] != edges[fact_W, 1:]).any(1)
    return fact_W[is_other_path_W], steps_WH2[is_other_path_W]


def _build_rule(dataset: Dataset, directed_relation: int, is_taught: bool, example: EvidencePath) -> Rule:
    relation, _ = decode_relation(directed_relation)
    name = dataset.relations.display_names[relation]
    body = [RuleStep(step.relation, step.relation_name, step.reversed) for step in example.steps]
    variables = ["X", *ascii_uppercase[: len(body) - 1], "Y"]
    atoms = [
        f"{step.relation_name}({target}, {source})" if step.reversed else f"{step.relation_name}({source}, {target})"
        for step, source, target in zip(body, variables, variables[1:], strict=False)
    ]
    return Rule(
        relation=dataset.relations.ids[relation],
        relation_name=name,
        rule=f"{name}(X, Y) <= {', '.join(atoms)}",
        body=body,
        support=example.right,
        groundings=example.cases,
        precision=example.right / example.cases,
        estimated=example.estimated,
        good=example.good,
        taught=is_taught,
        example=example,
    )
