"""Measures the wall time, CPU time and peak memory of a block of code."""

import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

KGRL_EXECUTABLE = str(Path(sys.executable).with_name("kgrl"))
POLLING_CPU_FRACTION = 0.01
"""Reading memory maps is slow, so the polling interval adapts to use this fraction of one core."""
MIN_POLLING_SECONDS = 0.05


@contextmanager
def measure_resources(include_self: bool = False) -> Iterator[dict[str, float]]:
    """Yield a dictionary that has "gigabytes", "seconds" and "cpu_seconds" once the block has ended.

    Memory is the peak over all descendant processes and, with `include_self`, this process.
    """
    usage = {"gigabytes": 0.0}
    stop_event = threading.Event()

    def poll_memory() -> None:
        while True:
            poll_start = time.thread_time()
            usage["gigabytes"] = max(usage["gigabytes"], _read_memory_bytes(include_self) / 1e9)
            if stop_event.wait(max(MIN_POLLING_SECONDS, (time.thread_time() - poll_start) / POLLING_CPU_FRACTION)):
                return

    polling_thread = threading.Thread(target=poll_memory)
    start_time = time.monotonic()
    start_cpu_seconds = _read_cpu_seconds()
    polling_thread.start()
    try:
        yield usage
    finally:
        usage |= {"seconds": time.monotonic() - start_time, "cpu_seconds": _read_cpu_seconds() - start_cpu_seconds}
        stop_event.set()
        polling_thread.join()


def _read_memory_bytes(include_self: bool) -> int:
    """Return the processes' total memory, counting shared pages once."""
    processes = [psutil.Process()] if include_self else []
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            if "resource_tracker" not in " ".join(child.cmdline()):
                processes.append(child)
    total_bytes = 0
    for process in processes:
        with suppress(psutil.Error):
            total_bytes += process.memory_full_info().pss if len(processes) > 1 else process.memory_info().rss
    return total_bytes


def _read_cpu_seconds() -> float:
    """Return the whole machine's CPU time, so that no Ray process is missed."""
    times = psutil.cpu_times()
    return times.user + times.nice + times.system
