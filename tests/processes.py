"""Helpers that run the `kgrl` executable as a subprocess, which a test can inspect and signal."""

import json
import os
import signal
import subprocess
import sys
import time
import uuid
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
from safetensors import safe_open

KGRL_EXECUTABLE = str(Path(sys.executable).with_name("kgrl"))
PROCESS_TAG_VARIABLE = "KGRL_TEST_PROCESS_TAG"
TITLE_PREFIXES = {
    "runner": ("CycDEEnvRunner", "sample rollouts", "retrieve"),
    "learner": ("Learner", "policy", "gnn", "kge"),
}
"""Ray sets an actor's process title to its class name or to the name of its current task."""


def run_command(*arguments, **options):
    command = [KGRL_EXECUTABLE, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=600, **options)


def wait_until(condition, timeout_seconds=180):
    """Poll `condition` until it returns a true value, and return that value."""
    deadline = time.monotonic() + timeout_seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"timed out after {timeout_seconds} seconds"
        time.sleep(0.02)
    return result


def read_checkpoint_history(output_directory):
    checkpoint_file = Path(f"{output_directory}.run", "checkpoint-policy.safetensors")
    if not checkpoint_file.exists():
        return []
    with safe_open(checkpoint_file, "numpy") as checkpoint:
        return json.loads(checkpoint.metadata()["metadata"])["history"]


def read_model_history(output_directory):
    return json.loads((output_directory / "training" / "history.json").read_text())


class ManagedProcess:
    """A subprocess and its descendants, which are identified by an environment variable that they inherit."""

    def __init__(self, command, log, environment):
        self.log = log
        self.tag = uuid.uuid4().hex
        with log.open("w") as file:
            self.process = subprocess.Popen(
                list(map(str, command)),
                stdout=file,
                stderr=file,
                env=os.environ | environment | {PROCESS_TAG_VARIABLE: self.tag},
                start_new_session=True,
                preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # A background shell ignores SIGINT.
            )

    def list_processes(self):
        return [
            process
            for process in psutil.process_iter(["environ"])
            if (process.info["environ"] or {}).get(PROCESS_TAG_VARIABLE) == self.tag
        ]

    def wait_until_epoch(self, output_directory, epoch):
        wait_until(lambda: len(read_checkpoint_history(output_directory)) >= epoch or self.process.poll() is not None)
        assert self.process.poll() is None, self.log.read_text()

    def wait_until_exit(self, expected_status=0):
        """Assert that the process exits with `expected_status`, and return its output."""
        assert self.process.wait(400) == expected_status, self.log.read_text()
        return self.log.read_text()


@contextmanager
def start_command(log_directory, *arguments, prefix=(), **environment):
    """Start `kgrl` with `arguments`, and kill it and its descendants on exit from the context."""
    log = log_directory / f"{uuid.uuid4().hex}.log"
    managed_process = ManagedProcess([*prefix, KGRL_EXECUTABLE, *arguments], log, environment)
    try:
        yield managed_process
    finally:
        for process in managed_process.list_processes():
            with suppress(psutil.NoSuchProcess):
                process.kill()
        managed_process.process.wait()


def list_node_actors(node, role):
    """Return the actor processes with `role`, "learner" or "runner", on a node of the `cluster` fixture."""
    actors = []
    for child in psutil.Process(node.all_processes["raylet"][0].process.pid).children(recursive=True):
        with suppress(psutil.Error):
            if " ".join(child.cmdline()).removeprefix("ray::").startswith(TITLE_PREFIXES[role]):
                actors.append(child)
    return actors
