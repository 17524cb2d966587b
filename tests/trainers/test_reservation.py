"""Reservations and waits while another job competes for the CPUs."""

import time
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import closing, contextmanager

import pytest
import ray
from ray.util.placement_group import placement_group, remove_placement_group

from kgrl.trainers import placement
from kgrl.trainers.reservation import Reservation, reserve_resources
from kgrl.trainers.resources import ResourceRequest

pytestmark = pytest.mark.usefixtures("ray_runtime")


@pytest.fixture(autouse=True)
def short_timeout(monkeypatch):
    monkeypatch.setenv(placement.TIMEOUT_VARIABLE, "20")


@contextmanager
def request_all_cpus():
    """Yield another job's placement group, which is pending while any CPU is in use."""
    group = placement_group([{"CPU": ray.cluster_resources()["CPU"]}])
    try:
        yield group
    finally:
        remove_placement_group(group)
        time.sleep(placement.REPORT_INTERVAL_SECONDS)


def test_restart_keeps_cpus_from_pending_job_until_close():
    with reserve_resources(ResourceRequest(device="cpu"), 1, 0) as reservation, request_all_cpus() as group:
        ray.kill(reservation.learners[0])
        reservation.restart()
        assert not group.wait(1)
        assert ray.get(reservation.learners[0].__ray_ready__.remote())
        reservation.close()
        assert group.wait(20)


def test_release_learner_keeps_a_learner_that_later_runs_can_reuse():
    with reserve_resources(ResourceRequest(device="cpu"), 1, 0) as reservation:
        reservation.release_learner(0)
        assert ray.get(reservation.learners[0].__ray_ready__.remote())


def test_release_learner_ends_a_single_use_learner():
    with closing(Reservation(ResourceRequest(device="cpu"), 1, 0, is_single_use=True)) as reservation:
        reservation.acquire_resources()
        reservation.release_learner(0)
        with pytest.raises(ray.exceptions.ActorDiedError):
            ray.get(reservation.learners[0].__ray_ready__.remote())


def test_cancel_interrupts_wait_for_resources():
    with request_all_cpus() as group, closing(Reservation(ResourceRequest(device="cpu"), 1, 0)) as reservation:
        assert group.wait(20)
        time.sleep(placement.REPORT_INTERVAL_SECONDS)
        reservation.cancel()
        with pytest.raises(CancelledError):
            reservation.acquire_resources()


def test_wait_for_free_nodes_returns_only_after_other_job_ends():
    with ThreadPoolExecutor(1) as executor:
        with request_all_cpus() as group:
            assert group.wait(20)
            time.sleep(placement.REPORT_INTERVAL_SECONDS)
            future = executor.submit(placement.wait_for_free_nodes, [{"CPU": 1}, {"CPU": 1}])
            with pytest.raises(TimeoutError):
                future.result(timeout=1)
        assert future.result() == [placement.NodeResources(2, 0)]
