import gymnasium
import numpy as np
import pytest
from graphs import make_dataset, make_synthetic_facts
from pytest import approx

import kgrl.envs
from kgrl.errors import KgrlError
from kgrl.evaluation.agent import evaluate_agent, evaluate_scores
from kgrl.graph.csr import encode_relation

TRAIN, TEST = make_synthetic_facts()
DATASET = make_dataset(TRAIN, test=TEST)
OPTIONS = {"data": DATASET, "miss_weight": 0, "max_hops": 2}
LIVES_IN, LIES_IN = (encode_relation(DATASET.relations.index(name)) for name in ("lives_in", "lies_in"))


def select_rule_action(observation):
    """Follow `lives_in` and then `lies_in`, which answers the synthetic test split's tail queries."""
    relation = (LIVES_IN, LIES_IN)[observation["position"][1]]
    return np.argmax(observation["action_relation"] == relation)


def select_rule_actions(observation):
    """Like `select_rule_action`, for the vector environment. A state without the edge gets an out-of-range index."""
    offsets, relation_A = observation["actions"]["offsets"], observation["actions"]["relation"]
    state_actions = []
    for state, last_relation in enumerate(observation["states"]["relation"]):
        expected_relation = LIES_IN if last_relation == LIVES_IN else LIVES_IN
        matches = np.flatnonzero(relation_A[offsets[state] : offsets[state + 1]] == expected_relation)
        state_actions.append(matches[0] if len(matches) else -1)
    return np.array([*state_actions, -1])[observation["state"]]


def test_evaluate_agent_ranks_rule_agent_above_random_agent():
    env = gymnasium.make("kgrl/KGWalk-v0", split="test", **OPTIONS)
    assert evaluate_agent(env, select_rule_action, num_rollouts=1)["tail"]["mrr"] == 1

    env.action_space.seed(0)
    random_result = evaluate_agent(env, lambda observation: env.action_space.sample(observation["action_mask"]), 4)
    assert 0 < random_result["tail"]["mrr"] < 0.3


def test_evaluate_agent_accepts_vector_env_with_incomplete_last_batch():
    envs = gymnasium.make_vec("kgrl/KGWalk-v0", num_envs=14, walks_per_question=2, split="test", **OPTIONS)
    assert evaluate_agent(envs, select_rule_actions, num_rollouts=3)["tail"]["mrr"] == 1


def test_evaluate_agent_reveals_no_target_through_rewards():
    env = gymnasium.wrappers.RecordEpisodeStatistics(gymnasium.make("kgrl/KGWalk-v0", split="test", **OPTIONS))
    evaluate_agent(env, select_rule_action, num_rollouts=1)
    assert list(env.return_queue) == [0] * 2 * len(TEST)


def test_evaluate_scores_filters_true_answers_and_averages_ties():
    train = [("a", "r", "b"), ("d", "s", "e"), ("c", "s", "f")]
    dataset = make_dataset(train, valid=[("a", "r", "c")], test=[("a", "r", "d"), ("unseen", "r", "e")])
    env = gymnasium.make("kgrl/KGWalk-v0", data=dataset, split="test", miss_weight=0)
    score_N = np.array([0, 9, 8, 5, 5, 7])  # For entities a to f.
    result = evaluate_scores(env, lambda queries: np.tile(score_N, (len(queries), 1)))
    # For (a, r, ?), b and c are filtered, f is above d, and e ties with it. An unseen source ranks 4th of 7, by chance.
    assert result["tail"]["mrr"] == approx((1 / 2.5 + 1 / 4) / 2)
    # For (?, r, d), a is below five entities. For (?, r, e), the unseen entity has no score and is last.
    assert result["head"]["mrr"] == approx((1 / 6 + 1 / 7) / 2)


def test_evaluate_scores_matches_protocol_of_model_evaluate(trained_model_directory):
    model = kgrl.load(trained_model_directory)
    beam_search = model.predictor.candidate_generator.search

    def score_entities(queries):
        scores = beam_search.search_paths(queries[:, 0].copy(), queries[:, 1].copy()).scores
        score_QN = np.full((len(queries), model.graph.num_entities), -np.inf)
        score_QN[scores.query_C, scores.entity_C] = scores.score_C
        return score_QN

    env = gymnasium.make("kgrl/KGWalk-v0", data=model.dataset, split="test", miss_weight=0)
    expected = model.evaluate()["alone"]["walker"]["both"]
    assert evaluate_scores(env, score_entities)["both"] == approx(expected, abs=0.01)


def test_evaluate_scores_rejects_training_split_and_wrong_shape():
    with pytest.raises(KgrlError, match='split="valid"'):
        evaluate_scores(gymnasium.make("kgrl/KGWalk-v0", **OPTIONS), np.zeros_like)
    with pytest.raises(KgrlError, match="must return"):
        evaluate_scores(gymnasium.make("kgrl/KGWalk-v0", split="valid", **OPTIONS), lambda queries: queries[:, 0])
