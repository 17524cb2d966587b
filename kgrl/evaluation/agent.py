"""Scores an external agent on an environment's held-out split, by the filtered protocol of `kgrl evaluate`.

Each fact gives a tail query and a head query. The other true answers in any split are filtered out, and tied entities
get their mean rank. A query whose source or relation is not in the training graph ranks as by chance.
"""

from collections.abc import Callable
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import VectorEnv

from kgrl.envs.vector_env import KGWalkVectorEnv
from kgrl.envs.walk_env import KGWalkEnv
from kgrl.errors import KgrlError
from kgrl.evaluation.metrics import MetricsBySide, compute_side_metrics
from kgrl.evaluation.protocol import build_filter_graph
from kgrl.graph.actions import NEGATIVE
from kgrl.graph.csr import to_bidirectional_edges
from kgrl.graph.packed_keys import pack_keys, unpack_keys
from kgrl.ranking.ranks import compute_filtered_ranks, compute_random_ranks
from kgrl.ranking.sparse_scores import SparseScores

WalkEnv = gymnasium.Env | VectorEnv


def evaluate_agent(
    env: WalkEnv, select_action: Callable[[Any], Any], num_rollouts: int = 32, seed: int = 0
) -> MetricsBySide:
    """Return the filtered MRR and Hits@k of an agent, ranking entities by how many of its rollouts end at them.

    `env` is a single or vector `kgrl/KGWalk-v0` with the split "valid" or "test", and may be wrapped. `select_action`
    maps its observation to its action. Each query gets at least `num_rollouts` rollouts. The queries are passed to
    `env` without their targets, so that no observation, reward or info can reveal one.
    """
    if num_rollouts < 1:
        raise KgrlError(f"num_rollouts must be at least 1, not {num_rollouts}.")
    vector_env = _unwrap_env(env)
    walks_per_query = vector_env.num_envs // vector_env.num_queries
    env.reset(seed=seed)

    def count_endpoints(queries_Q2: np.ndarray) -> SparseScores:
        padded_queries = np.resize(queries_Q2, (vector_env.num_queries, 2))
        keys = []
        for _ in range(0, num_rollouts, walks_per_query):
            observation, _ = env.reset(options={"questions": padded_queries})
            is_done = False
            while not is_done:
                observation, _, terminated, truncated, _ = env.step(select_action(observation))
                is_done = bool(np.all(terminated | truncated))
            if np.all(terminated):
                walks = vector_env.get_finished_walks()
                is_counted_W = (walks.outcome != NEGATIVE) & (walks.query_index < len(queries_Q2))
                keys.append(pack_keys(walks.query_index, walks.entity)[is_counted_W])
        unique_keys, counts = np.unique(np.concatenate([np.zeros(0, np.int64), *keys]), return_counts=True)
        return SparseScores(*unpack_keys(unique_keys), counts)

    return _evaluate_split(vector_env, count_endpoints, vector_env.num_queries)


def evaluate_scores(
    env: WalkEnv, score_entities: Callable[[np.ndarray], np.ndarray], batch_size: int = 64
) -> MetricsBySide:
    """Return the filtered MRR and Hits@k of an agent that scores entities itself, for example by beam search.

    `env` is as in `evaluate_agent`. `score_entities` maps up to `batch_size` rows of (source, directed relation) to
    a row of scores for each, indexed by entity. Higher is better. -inf, NaN and omitted columns tie for the last rank.
    """
    if batch_size < 1:
        raise KgrlError(f"batch_size must be at least 1, not {batch_size}.")
    vector_env = _unwrap_env(env)
    entity_count = len(vector_env.data.dataset.entities) if vector_env.data else 0

    def score_queries(queries_Q2: np.ndarray) -> SparseScores:
        score_QN = np.asarray(score_entities(queries_Q2), float)
        if score_QN.ndim != 2 or len(score_QN) != len(queries_Q2) or score_QN.shape[1] > entity_count:
            raise KgrlError(
                f"score_entities must return {len(queries_Q2)} rows of at most {entity_count} scores, "
                f"not shape {score_QN.shape}."
            )
        query_C, entity_C = np.nonzero(score_QN > -np.inf)
        return SparseScores(query_C, entity_C, score_QN[query_C, entity_C])

    return _evaluate_split(vector_env, score_queries, batch_size)


def _unwrap_env(env: WalkEnv) -> KGWalkVectorEnv:
    unwrapped = env.unwrapped
    vector_env = unwrapped.vector_env if isinstance(unwrapped, KGWalkEnv) else unwrapped
    if not isinstance(vector_env, KGWalkVectorEnv):
        raise KgrlError(
            f"env must be kgrl/KGWalk-v0 from gymnasium.make, or from make_vec without a vectorization_mode, not {env}."
        )
    return vector_env


def _evaluate_split(
    env: KGWalkVectorEnv, score_queries: Callable[[np.ndarray], SparseScores], batch_size: int
) -> MetricsBySide:
    if env.data is None or env.split == "train":
        raise KgrlError('Evaluation needs held-out facts. Make the environment with split="valid" or split="test".')
    dataset = env.data.dataset
    filter_graph = build_filter_graph(dataset, dataset.test)
    edges = to_bidirectional_edges(env.data.get_held_out_facts(env.split))
    ranks = compute_random_ranks(edges, filter_graph)
    in_vocabulary = np.flatnonzero(env.transition_model.graph.is_in_vocabulary(edges[:, 0], edges[:, 1]))
    # In the order of the facts, a head query's source would be the target of the tail query at a known offset.
    order = np.random.default_rng(0).permutation(in_vocabulary)
    for start in range(0, len(order), batch_size):
        batch = order[start : start + batch_size]
        ranks[batch] = compute_filtered_ranks(score_queries(edges[batch, :2]), edges[batch], filter_graph)
    return compute_side_metrics(ranks)
