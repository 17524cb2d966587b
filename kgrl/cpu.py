"""Counts the CPUs that this process may use, and sets the defaults of the libraries' thread pools."""

import math
import os
import sys
from contextlib import suppress
from pathlib import Path

OPENMP_SPIN_COUNT = 300
"""Iterations that an idle OpenMP thread spins before it sleeps.

With libgomp's default of 300,000, a thread spins for most of a time slice while the thread that it waits for has
been preempted by another process. With 0, every parallel operation has to wake its threads.
"""
GC_THRESHOLD = 100_000
"""For kgrl's own processes. Imports and inference allocate many objects but few cycles. Default: 700 to 2,000."""


def count_usable_cpus() -> int:
    """Return the number of CPUs that this process may keep busy, given its affinity mask and its cgroup quota."""
    return max(1, math.floor(min(_count_affinity_cpus(), read_cgroup_quota())))


def read_cgroup_quota(membership_file: Path = Path("/proc/self/cgroup"), mount: Path = Path("/sys/fs/cgroup")) -> float:
    """Return the lowest CPU quota, in CPUs, of this process's cgroup (v1 or v2) and its ancestors; inf if none."""
    quotas = [math.inf]
    lines = membership_file.read_text().splitlines() if membership_file.exists() else []
    for line in lines:
        _, controllers, group = line.split(":", 2)
        if not controllers:
            hierarchy, file_names = mount, ["cpu.max"]
        elif "cpu" in controllers.split(","):
            hierarchy, file_names = mount / "cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        else:
            continue
        relative_path = Path(group.lstrip("/"))
        for ancestor in (relative_path, *relative_path.parents):
            with suppress(OSError):  # A container sees its own cgroup at the mount point, and none of its ancestors.
                quota, period = " ".join((hierarchy / ancestor / name).read_text() for name in file_names).split()
                if quota not in ("max", "-1"):
                    quotas.append(int(quota) / int(period))
    return min(quotas)


def set_thread_defaults() -> None:
    """Set the OpenMP variables that the user has not set. The libraries read them when they are first imported."""
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", str(OPENMP_SPIN_COUNT))
    cpu_count = count_usable_cpus()
    if "OMP_NUM_THREADS" in os.environ or cpu_count == os.cpu_count():
        return
    os.environ["OMP_NUM_THREADS"] = str(cpu_count)  # PyTorch, OpenBLAS, MKL and Arrow all read it.
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(min(torch.get_num_threads(), cpu_count))


def _count_affinity_cpus() -> int:
    """Equivalent to `os.process_cpu_count()`, which the Python 3.12 of the GPU tests lacks."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
