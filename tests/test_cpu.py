"""Thread pools and Ray's CPU count follow the affinity mask and the cgroup quota."""

import math
import os
import subprocess
import sys

import pytest

from kgrl import cpu

THREAD_VARIABLES = ("OMP_NUM_THREADS", "OMP_WAIT_POLICY", "GOMP_SPINCOUNT")


def run_python(code, **variables):
    environment = {name: value for name, value in os.environ.items() if name not in THREAD_VARIABLES} | variables
    result = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/", {"cpu.max": "150000 100000"}, 1.5),
        ("0::/", {"cpu.max": "max 100000"}, math.inf),
        ("0::/job/step", {"job/cpu.max": "200000 100000", "job/step/cpu.max": "max 100000"}, 2),
        ("0::/job/step", {"job/cpu.max": "800000 100000", "job/step/cpu.max": "300000 100000"}, 3),
        ("0::/job", {"other/cpu.max": "100000 100000"}, math.inf),
        ("2:cpu,cpuacct:/docker/1", {"cpu/cpu.cfs_quota_us": "50000", "cpu/cpu.cfs_period_us": "100000"}, 0.5),
        ("2:cpu:/\n1:cpuset:/job\n0::/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, math.inf),
    ],
)
def test_read_cgroup_quota_returns_lowest_of_group_and_ancestors(tmp_path, membership, files, expected):
    for name, content in (files | {"membership": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    assert cpu.read_cgroup_quota(tmp_path / "membership", tmp_path) == expected


@pytest.mark.parametrize(("quota", "expected"), [(0.5, 1), (2.5, 2), (64, 8), (math.inf, 8)])
def test_count_usable_cpus_is_bounded_by_quota_and_affinity(monkeypatch, quota, expected):
    monkeypatch.setattr(cpu, "read_cgroup_quota", lambda: quota)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)))
    assert cpu.count_usable_cpus() == expected


@pytest.mark.parametrize("first_import", ["sys", "torch"])
def test_thread_defaults_apply_quota_to_torch_in_either_import_order(first_import):
    code = f"""
import {first_import}
from kgrl import cpu
cpu.read_cgroup_quota = lambda: 1.0
cpu.set_thread_defaults()
import torch
print(torch.get_num_threads())
"""
    assert run_python(code).stdout.split() == ["1"]


@pytest.mark.parametrize(
    ("variables", "expected"),
    [({}, cpu.OPENMP_SPIN_COUNT), ({"GOMP_SPINCOUNT": "7"}, 7), ({"OMP_WAIT_POLICY": "passive"}, 0)],
)
def test_openmp_spin_count_is_short_unless_user_sets_it(variables, expected):
    result = run_python("import kgrl, torch", OMP_DISPLAY_ENV="verbose", **variables)
    assert f"GOMP_SPINCOUNT = '{expected}'" in result.stderr


def test_ray_and_torch_use_one_cpu_under_affinity_mask():
    code = """
import os
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
from kgrl.trainers.session import ray_session
import ray, torch
with ray_session(include_dashboard=False):
    print(int(ray.cluster_resources()["CPU"]), torch.get_num_threads())
"""
    assert run_python(code).stdout.split() == ["1", "1"]
