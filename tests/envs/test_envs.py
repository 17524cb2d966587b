import copy
import gc
import subprocess
import sys
import weakref
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from graphs import make_dataset
from gymnasium.error import ResetNeeded
from gymnasium.utils.env_checker import check_env

import kgrl.envs  # Registers the environment.
from kgrl.envs.reward import compute_rewards
from kgrl.envs.transition import FINISHED
from kgrl.errors import KgrlError
from kgrl.graph.actions import HIT, NEGATIVE
from kgrl.graph.csr import STOP, encode_relation, to_bidirectional_edges
from kgrl.graph.queries import ALL, NONE, QueryBatch

# Entities a to d have indices 0 to 3. The query is a -goal-> c, and the path a -step-> b -step-> c reaches its target.
DATASET = make_dataset([("a", "goal", "c"), ("a", "step", "b"), ("b", "step", "c"), ("b", "step", "d")])
GOAL_RELATION = encode_relation(0)
STEP_RELATION = encode_relation(1)
RESET_OPTIONS = {"questions": QueryBatch(np.array([[0, GOAL_RELATION, 2, NONE]], np.int32), seed=1)}


def take_action(env, observation, relation, entity):
    """Step `env` with the one slot that holds (`relation`, `entity`)."""
    is_match = (observation["action_relation"] == relation) & (observation["action_entity"] == entity)
    return env.step(np.flatnonzero(is_match & (observation["action_mask"] == 1)).item())


def test_walk_env_passes_gymnasium_checker(synthetic_dataset_directory):
    check_env(gymnasium.make("kgrl/KGWalk-v0", data=synthetic_dataset_directory, scorer_updates=5).unwrapped)


@pytest.mark.parametrize(("last_entity", "expected_reward"), [(2, 1), (3, 0)])
def test_walk_env_rewards_only_stop_action_at_target(last_entity, expected_reward):
    env = gymnasium.make("kgrl/KGWalk-v0", data=DATASET, miss_weight=0, max_hops=4)
    observation, _ = env.reset(options=RESET_OPTIONS)
    for entity in (1, last_entity):
        observation, *step_result = take_action(env, observation, STEP_RELATION, entity)
        assert step_result == [0, False, False, {}]
    _, *step_result = take_action(env, observation, STOP, last_entity)
    assert step_result == [expected_reward, True, False, {"hit": bool(expected_reward)}]


def test_walk_env_gives_zero_reward_for_negative_action_to_target():
    env = gymnasium.make("kgrl/KGWalk-v0", data=DATASET, scorer_updates=5, negative_actions=100, max_hops=2)
    observation, _ = env.reset(options=RESET_OPTIONS)
    observation, *_ = take_action(env, observation, STEP_RELATION, 1)
    _, reward, terminated, _, _ = take_action(env, observation, GOAL_RELATION, 2)
    assert (reward, terminated) == (0, True)


def test_walk_env_resamples_actions_when_degree_exceeds_width():
    star_dataset = make_dataset([("a", "goal", "c")] + [("a", "step", f"x{i}") for i in range(9)])
    env = gymnasium.make("kgrl/KGWalk-v0", data=star_dataset, miss_weight=0, negative_actions=0, width=4)
    env.reset(seed=0)
    options = {"questions": QueryBatch(np.array([[0, GOAL_RELATION, 1, NONE]], np.int32))}
    observations = [env.reset(options=options)[0] for _ in range(60)]
    assert all(observation["action_mask"].all() for observation in observations)
    assert all(STOP in observation["action_relation"] for observation in observations)
    assert {entity for observation in observations for entity in observation["action_entity"]} == {0, *range(2, 11)}


def test_vector_env_deduplicates_states_shapes_rewards_and_autoresets(synthetic_dataset_directory):
    envs = gymnasium.make_vec(
        "kgrl/KGWalk-v0", num_envs=256, data=synthetic_dataset_directory, walks_per_question=8, max_hops=2
    )
    observation, _ = envs.reset(seed=0)
    rng = np.random.default_rng(0)
    assert len(observation["states"]["entity"]) == 32
    for hop in (1, 2):
        assert observation in envs.observation_space
        action_counts = np.diff(observation["actions"]["offsets"])[observation["state"]]
        observation, reward, terminated, _, info = envs.step(rng.integers(action_counts))
        assert terminated.tolist() == [hop == 2] * 256
        assert len(observation["states"]["entity"]) < 200
    assert info["hit"].any()
    assert (reward[info["hit"]] == 1).all()
    assert ((reward > 0) & (reward < 1)).any()
    observation, reward, terminated, _, _ = envs.step(envs.action_space.sample())
    assert (len(observation["states"]["entity"]), reward.any(), terminated.any()) == (32, False, False)


@pytest.mark.slow
def test_ppo_example_improves_mean_reward(synthetic_dataset_directory):
    command = [sys.executable, Path(__file__).parents[2] / "examples" / "ppo.py", synthetic_dataset_directory]
    stdout = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    rewards = [float(line.split()[-1]) for line in stdout.splitlines() if "mean reward" in line]
    assert rewards[-1] > 2 * rewards[0] > 0


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ([4, 1, 2, NONE], "source is 4, but in the training graph"),
        ([-1, 1, 2, NONE], "source is -1"),
        ([2**32, 1, 2, NONE], f"source is {2**32}"),
        ([0, STOP, 2, NONE], "directed relation is 0"),
        ([0, 5, 2, NONE], "directed relation is 5"),
        ([0, 1, 4, NONE], "target is 4"),
        ([0, 1, -2, NONE], "target is -2"),
        ([0, 1, 2, 5], "extra mask is 5"),
        ([0, 1, 2, -3], "extra mask is -3"),
        ([0, 1, 2.5, NONE], "integer rows"),
        ([0], "shape"),
        ([[0, 1], [0, 1]], "shape"),
    ],
)
def test_reset_rejects_invalid_query(row, message):
    env = gymnasium.make("kgrl/KGWalk-v0", data=DATASET, miss_weight=0)
    for queries in (row, QueryBatch(np.atleast_2d(row))):
        with pytest.raises(ValueError, match=message):
            env.reset(options={"questions": queries})


def test_reset_rejects_unknown_option():
    with pytest.raises(ValueError, match="'queries'"):
        gymnasium.make("kgrl/KGWalk-v0", data=DATASET, miss_weight=0).reset(options={"queries": (0, 1)})


@pytest.mark.parametrize("make", [gymnasium.make, gymnasium.make_vec])
def test_step_before_reset_raises_reset_needed(make):
    env = make("kgrl/KGWalk-v0", data=DATASET, miss_weight=0).unwrapped
    with pytest.raises(ResetNeeded):
        env.step(env.action_space.sample())


def compute_custom_reward(walks):
    return np.where(walks.entity == walks.target, 10, -1) * walks.hop_count - (walks.outcome == NEGATIVE)


@pytest.mark.parametrize(("last_entity", "expected_reward"), [(2, 20), (3, -2)])
def test_walk_env_pays_reward_function(last_entity, expected_reward):
    env = gymnasium.make("kgrl/KGWalk-v0", data=DATASET, reward_function=compute_custom_reward, max_hops=4)
    observation, _ = env.reset(options={"questions": (0, GOAL_RELATION, 2)})
    for relation, entity in [(STEP_RELATION, 1), (STEP_RELATION, last_entity), (STOP, last_entity)]:
        observation, reward, *_ = take_action(env, observation, relation, entity)
    assert reward == expected_reward


def test_vector_env_pays_reward_function_for_hits_misses_and_invalid_actions():
    envs = gymnasium.make_vec(
        "kgrl/KGWalk-v0", num_envs=3, data=DATASET, reward_function=compute_custom_reward, max_hops=1
    )
    envs.reset(options={"questions": [(0, STEP_RELATION, 2), (1, GOAL_RELATION, 2), (0, GOAL_RELATION, 2)]})
    # The first walk's only edge leads to c, as b is a known target. The second walk's first edge leads to a.
    assert envs.step(np.array([0, 0, 99]))[1].tolist() == [10, -1, -1]
    hits = envs.get_finished_walks()._replace(query_index=np.array([1]), outcome=np.array([HIT]))
    unsampled_hits = hits._replace(steps=np.array([[[STEP_RELATION, 2]]]))
    assert compute_rewards(envs.reward_function, unsampled_hits).tolist() == [10]


@pytest.mark.parametrize(("reward", "message"), [(1.0, "shape"), ([np.nan], "finite")])
def test_step_rejects_invalid_reward(reward, message):
    env = gymnasium.make("kgrl/KGWalk-v0", data=DATASET, reward_function=lambda _: reward)
    env.reset()
    with pytest.raises(KgrlError, match=message):
        env.step(0)


def test_envs_share_graph_and_kge_model_until_freed(synthetic_dataset_directory):
    options = {"data": synthetic_dataset_directory, "scorer_updates": 3}
    envs = gymnasium.make_vec("kgrl/KGWalk-v0", num_envs=2, vectorization_mode="sync", **options)
    first, second = (env.unwrapped.vector_env for env in envs.envs)
    assert first.transition_model.graph is second.transition_model.graph
    assert first.reward_function.shaped_reward.kge is second.reward_function.shaped_reward.kge
    other_steps = gymnasium.make_vec("kgrl/KGWalk-v0", **options | {"scorer_updates": 4})
    assert other_steps.reward_function is not first.reward_function
    assert gymnasium.make_vec("kgrl/KGWalk-v0", data=DATASET, miss_weight=0).data is not first.data

    data_reference = weakref.ref(gymnasium.make_vec("kgrl/KGWalk-v0", data=[("x", "y", "z")], miss_weight=0).data)
    gc.collect()
    assert data_reference() is None


def test_vector_env_returns_separate_arrays_and_honors_reset_mask():
    envs = gymnasium.make_vec(
        "kgrl/KGWalk-v0", num_envs=4, walks_per_question=2, data=DATASET, miss_weight=0, max_hops=2
    )
    with pytest.raises(ResetNeeded, match="partial"):
        envs.reset(options={"reset_mask": np.arange(4) < 2})
    envs.reset(seed=0)
    actions = np.zeros(4, int)
    for hop in (1, 2, 0, 1, 2):  # Hop 0 is the autoreset.
        _, _, terminated, truncated, _ = envs.step(actions)
        assert not np.shares_memory(terminated, truncated)
        assert (terminated.tolist(), truncated.any()) == ([hop == 2] * 4, False)
    envs.reset(options={"reset_mask": terminated | truncated})
    assert not envs.step(actions)[2].any()
    with pytest.raises(ValueError, match="selects 1 of the 2 walks of query 0"):
        envs.reset(options={"reset_mask": np.arange(4) == 0})
    assert envs.step(actions)[2].all()  # The rejected reset left the episode intact.


def get_walk_state(observation, walk):
    """Return the last edge and the action set of the state of `walk`, or None if it has finished."""
    state = observation["state"][walk]
    if state == FINISHED:
        return None
    states = observation["states"]
    actions = observation["actions"]
    rows = slice(*actions["offsets"][state : state + 2])
    return states["relation"][state], states["entity"][state], actions["relation"][rows], actions["entity"][rows]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("walks_per_query", "max_hops"), [(1, 1), (1, 3), (3, 2), (3, 3)])
def test_partial_reset_matches_independent_envs(synthetic_dataset_directory, seed, walks_per_query, max_hops):
    """The reference has one environment for each query, which is given the sampled query and its seed on each reset."""
    query_count = 5
    walk_count = query_count * walks_per_query
    walks_QW = np.arange(walk_count).reshape(query_count, -1)
    options = {"data": kgrl.read(synthetic_dataset_directory), "max_hops": max_hops}
    options["walks_per_question"] = walks_per_query
    options["reward_function"] = lambda walks: compute_custom_reward(walks) + 100 * walks.target + walks.source
    envs = gymnasium.make_vec("kgrl/KGWalk-v0", num_envs=walk_count, **options)
    references = [gymnasium.make_vec("kgrl/KGWalk-v0", num_envs=walks_per_query, **options) for _ in walks_QW]
    rng = np.random.default_rng(seed)

    def reset_reference(query, queries=None):
        if queries is None:
            [queries] = [cohort.frontier.queries for cohort in envs.cohorts if cohort.mask_W[walks_QW[query, 0]]]
        return references[query].reset(options={"questions": queries._replace(rows=queries.rows[[query]])})[0]

    observation, _ = envs.reset(seed=seed)
    expected_observations = [reset_reference(query) for query in range(query_count)]
    needs_autoreset_Q = np.zeros(query_count, bool)
    partial_termination_count = 0
    for _ in range(80):
        previous_observation = observation
        previous_snapshot = copy.deepcopy(observation)
        if rng.random() < 0.3:
            mask_Q = rng.random(query_count) < 0.4
            queries = None
            if rng.random() < 0.5:
                queries = envs.edge_masking.sample_queries(envs.transition_model.graph, query_count, rng)
            observation, _ = envs.reset(options={"reset_mask": mask_Q.repeat(walks_per_query), "questions": queries})
            for query in np.flatnonzero(mask_Q):
                expected_observations[query] = reset_reference(query, queries)
            needs_autoreset_Q &= ~mask_Q
        else:
            action_W = rng.integers(4, size=walk_count)
            observation, reward_W, terminated_W, truncated_W, info = envs.step(action_W)
            assert not truncated_W.any()
            assert set(info) == ({"hit", "_hit", "steps", "_steps"} if terminated_W.any() else set())
            partial_termination_count += 0 < terminated_W.sum() < walk_count
            for query, walks in enumerate(walks_QW):
                result = references[query].step(action_W[walks])
                expected_observations[query], expected_reward, expected_terminated, _, expected_info = result
                np.testing.assert_equal((reward_W[walks], terminated_W[walks]), (expected_reward, expected_terminated))
                for key, value_W in info.items():
                    np.testing.assert_equal(value_W[walks], expected_info.get(key, 0))
                if needs_autoreset_Q[query]:
                    expected_observations[query] = reset_reference(query)
                else:
                    active_walks = walks[observation["state"][walks] != FINISHED]
                    parents = observation["states"]["parent"][observation["state"][active_walks]]
                    np.testing.assert_equal(parents, previous_observation["state"][active_walks])
                needs_autoreset_Q[query] = expected_terminated.all()
        np.testing.assert_equal(previous_observation, previous_snapshot)
        assert observation in envs.observation_space
        is_active_W = observation["state"] != FINISHED
        active_states = observation["state"][is_active_W]
        assert set(active_states) == set(range(len(observation["states"]["entity"])))
        np.testing.assert_equal(observation["states"]["question"][active_states], envs.query_index_W[is_active_W])
        for (query, index), walk in np.ndenumerate(walks_QW):
            expected_state = get_walk_state(expected_observations[query], index)
            np.testing.assert_equal(get_walk_state(observation, walk), expected_state)
    assert partial_termination_count


@pytest.mark.parametrize("split", ["valid", "test"])
def test_held_out_split_samples_facts_that_are_not_edges(synthetic_dataset_directory, split):
    dataset = kgrl.read(synthetic_dataset_directory)
    envs = gymnasium.make_vec("kgrl/KGWalk-v0", num_envs=64, data=dataset, split=split, miss_weight=0)
    envs.reset(seed=0)
    graph = envs.transition_model.graph
    sampled_edges = envs.cohorts[0].frontier.queries.rows[:, :3]
    facts = dataset.test if split == "test" else np.concatenate([dataset.train, dataset.valid])
    assert set(map(tuple, sampled_edges)) <= set(map(tuple, to_bidirectional_edges(facts)))
    assert not graph.has_edges(np.concatenate([sampled_edges, to_bidirectional_edges(dataset.test)])).any()
    assert graph.has_edges(to_bidirectional_edges(dataset.train)).all() == (split == "test")


def test_held_out_observations_do_not_depend_on_target(synthetic_dataset_directory):
    dataset = kgrl.read(synthetic_dataset_directory)
    edges = to_bidirectional_edges(dataset.test)
    envs = gymnasium.make_vec("kgrl/KGWalk-v0", num_envs=len(edges), data=dataset, split="test", miss_weight=0)

    def collect_observations(queries):
        observations = [envs.reset(options={"questions": queries})[0]]
        rng = np.random.default_rng(0)
        for _ in range(envs.transition_model.max_hops):
            observations.append(envs.step(rng.integers(3, size=len(edges)))[0])
        return observations

    np.testing.assert_equal(collect_observations(edges), collect_observations(edges[:, :2]))
    with pytest.raises(ValueError, match="reveal the target"):
        envs.reset(options={"questions": np.column_stack([edges, np.full(len(edges), ALL)])})


@pytest.mark.parametrize(("split", "message"), [("test", "has no fact"), ("dev", "split must be")])
def test_make_rejects_empty_or_unknown_split(split, message):
    with pytest.raises(KgrlError, match=message):
        gymnasium.make("kgrl/KGWalk-v0", data=DATASET, split=split, miss_weight=0)
