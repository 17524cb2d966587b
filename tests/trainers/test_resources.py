import pytest
from hypothesis import given
from hypothesis import strategies as st

from kgrl.errors import KgrlError
from kgrl.trainers.placement import NodeResources, divide_gpus
from kgrl.trainers.resources import ResourcePlan, ResourceRequest

FACT_COUNT = 10**7


def fit_request(nodes, fact_count=FACT_COUNT, shares_cpus=False, **options):
    request = ResourceRequest(**({"device": "cpu"} | options))
    return request.fit_to_nodes([NodeResources(*node) for node in nodes], 2, fact_count, shares_cpus)


@pytest.mark.parametrize(
    ("nodes", "options", "expected"),
    [
        ([(1, 0)], {}, ("cpu", 1, 1, 0, 0, 0)),
        ([(2, 0)], {}, ("cpu", 2, 2, 0, 0, 0)),
        ([(4, 1)], {}, ("cpu", 2, 2, 0, 2, 1)),
        ([(0, 0), *[(64, 0)] * 10], {}, ("cpu", 2, 16, 0, 624, 6)),
        ([(64, 0)] * 10, {"fact_count": 9000}, ("cpu", 2, 16, 0, 4, 2)),
        ([(64, 0)], {"max_cpus": 2}, ("cpu", 2, 2, 0, 0, 0)),
        ([(64, 0)], {"runners": 3}, ("cpu", 2, 16, 0, 6, 3)),
        ([(2, 0)], {"runners": 2, "shares_cpus": True}, ("cpu", 1, 0, 0, 2, 2)),
        ([(16, 1)], {"device": "cuda"}, ("cuda", 2, 2, 1, 14, 7)),
        ([(16, 8)], {"device": "cuda"}, ("cuda", 2, 2, 2, 14, 7)),
        ([(64, 0), (4, 0.5)], {"device": "cuda"}, ("cuda", 2, 2, 0.5, 66, 32)),
        ([(16, 1)], {"device": "cuda", "max_gpus": 0.25}, ("cuda", 2, 2, 0.25, 14, 7)),
    ],
    ids=str,
)
def test_plan_follows_free_resources(nodes, options, expected):
    assert fit_request(nodes, **options) == ResourcePlan(*expected)


@pytest.mark.parametrize(
    ("nodes", "options"),
    [([(2, 0), (2, 0)], {"runners": 4}), ([(8, 0), (0, 1)], {"device": "cuda"}), ([(0, 0)], {})],
    ids=str,
)
def test_plan_is_none_if_resources_are_missing(nodes, options):
    assert fit_request(nodes, **options) is None


@given(
    st.lists(st.tuples(st.integers(0, 70), st.sampled_from([0, 0.3, 1, 1.5, 4])), min_size=1, max_size=5),
    st.sampled_from(["cpu", "cuda"]),
    st.none() | st.integers(0, 80),
    st.integers(1, FACT_COUNT),
)
def test_plan_fits_the_nodes(nodes, device, runners, fact_count):
    if plan := fit_request(nodes, fact_count, device=device, runners=runners):
        assert any(plan.learner_cpus <= cpus and plan.gpus <= gpus for cpus, gpus in nodes)
        assert sum(bundle["CPU"] for bundle in plan.list_bundles()) <= sum(cpus for cpus, _ in nodes)
        assert plan.learner_count <= plan.learner_cpus
        assert plan.runner_count <= plan.worker_count
        assert runners in (None, plan.runner_count)
        assert (device == "cuda") == (0 < plan.learner_count * divide_gpus(plan.gpus, plan.learner_count) <= plan.gpus)


@pytest.mark.parametrize(
    ("is_private", "torch_has_gpu", "ray_gpus", "expected"),
    [(True, True, 1, "cuda"), (True, True, 0, "cpu"), (True, False, 1, "cpu"), (False, False, 1, "cuda")],
)
def test_auto_device_needs_ray_gpu_and_on_private_ray_also_torch(
    monkeypatch, is_private, torch_has_gpu, ray_gpus, expected
):
    monkeypatch.setattr("kgrl.trainers.resources.is_private_cluster", lambda: is_private)
    monkeypatch.setattr("torch.cuda.is_available", lambda: torch_has_gpu)
    assert ResourceRequest().select_device([NodeResources(4, ray_gpus)]) == expected


@pytest.mark.parametrize(
    ("bundles", "expected_plan", "expected_indices"),
    [
        ([{"CPU": 4, "GPU": 0.5}], ("cuda", 2, 2, 0.5, 2, 0), [0, 0]),
        ([{"CPU": 2, "GPU": 1}, {"CPU": 1}, {"CPU": 1}], ("cuda", 2, 2, 1, 2, 1), [1, 2]),
        ([{"CPU": 1, "GPU": 1}, {"CPU": 8}], ("cuda", 1, 1, 1, 8, 1), [1] * 8),
        ([{"GPU": 1}], ("cuda", 1, 1, 1, 0, 0), []),
    ],
    ids=str,
)
def test_plan_in_trial_uses_only_its_bundles(bundles, expected_plan, expected_indices):
    assert ResourceRequest(device="cuda").fit_to_bundles(bundles, 2, FACT_COUNT) == (expected_plan, expected_indices)


def test_plan_in_trial_rejects_runners_without_bundles():
    with pytest.raises(KgrlError, match="each runner needs a further bundle"):
        ResourceRequest(1, "cpu").fit_to_bundles([{"CPU": 4}], 2, FACT_COUNT)
