"""Resolves a user's queries to indices, and answers one chunk of them."""

from collections.abc import Sequence

import numpy as np

from kgrl.data import Dataset
from kgrl.errors import KgrlError
from kgrl.graph.csr import encode_relation
from kgrl.inference.result_builder import ResultBuilder
from kgrl.inference.results import Answers


def answer_queries(
    builder: ResultBuilder,
    queries: Sequence[tuple[str, str]],
    heads: bool,
    top: int,
    known: bool,
    effort: int,
) -> list[Answers]:
    """Return the `top` answers to each (entity, relation) of `queries`. An invalid query has an `error`.

    `effort` is that of the rule counts. The caller fixes it, so that they do not depend on the size of a chunk.
    """
    results = {}
    encoded_queries = {}
    for index, query in enumerate(queries):
        try:
            encoded_queries[index] = encode_query(builder, *query)
        except KgrlError as error:
            results[index] = Answers(*query, heads, [], error=str(error))
    source_Q, relation_Q = np.array(list(encoded_queries.values()), int).reshape(-1, 2).T
    answers = _predict_answers(builder, source_Q, relation_Q, heads, top, known, effort)
    results |= zip(encoded_queries, answers, strict=True)
    return [results[index] for index in range(len(queries))]


def check_argument_order(dataset: Dataset, relation: str, *entities: str) -> None:
    is_relation = dataset.relations.has_id_or_name
    if not is_relation(relation) and (misplaced := next(filter(is_relation, entities), None)):
        raise KgrlError(f'No relation "{relation}", but "{misplaced}" is one. The relation comes second.')


def encode_query(builder: ResultBuilder, entity_name: str, relation_name: str) -> tuple[int, int]:
    """Return the indices of the entity and the relation, or raise if the model cannot answer that query."""
    dataset = builder.decoder.dataset
    check_argument_order(dataset, relation_name, entity_name)
    entity = dataset.entities.index(entity_name)
    relation = resolve_relation(builder, relation_name)
    is_valid_N = builder.predictor.get_valid_entity_mask(encode_relation(relation))
    if entity >= len(is_valid_N) or not is_valid_N[entity]:
        hint = "Give it a fact with `kgrl add`, or train with --text."
        if builder.predictor.candidate_generator.text_features:
            hint = "Give it a fact or a description with `kgrl add`."
        raise KgrlError(f'Entity "{entity_name}" is in no fact of the graph, so nothing leads to it. {hint}')
    if entity in builder.fact_filter.excluded_entities:
        raise KgrlError(f'Entity "{entity_name}" cannot be both asked about and avoided.')
    return entity, relation


def resolve_relation(builder: ResultBuilder, name: str) -> int:
    """Return the index of the relation `name`, or raise if the model has not learned it."""
    relation = builder.decoder.dataset.relations.index(name)
    forward = encode_relation(relation)
    relation_sizes = builder.predictor.candidate_generator.relation_sizes
    if forward >= builder.predictor.graph.num_directed_relations and not builder.predictor.is_few_shot(forward):
        raise KgrlError(f'Relation "{name}" is in no training fact. `kgrl teach` learns it from a few examples.')
    if not builder.predictor.is_few_shot(forward) and not relation_sizes[forward] and builder.predictor.is_full_graph:
        raise KgrlError(f'Relation "{name}" has no fact left. Give it some with `kgrl add`.')
    return relation


def _predict_answers(
    builder: ResultBuilder,
    source_Q: np.ndarray,
    relation_Q: np.ndarray,
    heads: bool,
    top: int,
    known: bool,
    effort: int,
) -> list[Answers]:
    entities = builder.decoder.dataset.entities
    relations = builder.decoder.dataset.relations
    query_relation_Q = encode_relation(relation_Q, reverse=heads)
    omitted_count_Q = np.zeros(len(source_Q), int)
    for graph in () if known else (builder.fact_filter.graph, builder.fact_filter.held_out_graph):
        query_K, target_K = graph.get_targets(source_Q, query_relation_Q)
        omitted_count_Q += np.bincount(
            query_K[builder.fact_filter.is_allowed_target(target_K)], minlength=len(source_Q)
        )
    answers_by_query = builder.answer_queries(source_Q, query_relation_Q, top, known, effort)
    results = []
    for index, (source, relation) in enumerate(zip(source_Q, relation_Q, strict=True)):
        answers = answers_by_query[index]
        targets = [entities.index(answer.entity) for answer in answers]
        ids = entities.ids[source], relations.ids[relation]
        names = entities.display_names[source], relations.display_names[relation]
        result = Answers(
            *ids,
            heads,
            answers,
            *names,
            hidden=int(omitted_count_Q[index]),
            calibrated=builder.predictor.is_calibrated(query_relation_Q[index], source, *targets),
            entity_types=entities.types[source],
            path_constraint=builder.predictor.path_filter.constraint,
        )
        results.append(result)
    return results
