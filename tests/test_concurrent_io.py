"""Concurrent and killed writers leave the old file or model or the new one, and readers always get one of the two."""

import errno
import fcntl
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import kgrl
from kgrl import KgrlError, serialization
from kgrl.atomic_io import lock_run_directory, write_file

MODEL_DIRECTORY = Path(__file__).parent / "models" / "format-1"
TIMEOUT_SECONDS = 120

SAVE_SCRIPT = """
import sys
from dataclasses import replace
from pathlib import Path
import numpy as np
from kgrl import serialization

source, path, version = Path(sys.argv[1]), Path(sys.argv[2]), int(sys.argv[3])
base = serialization.load_bundle(source)
components = base.components | {"version": {"id": np.array([version])}}
model = replace(base, components=components, training_files={"id": b"%d" % version})
print("ready", flush=True)
sys.stdin.readline()
try:
    serialization.save_bundle(path, model, overwrite=False)
    print("created", flush=True)
except serialization.KgrlError as error:
    print(error, flush=True)
sys.stdin.readline()
for _ in range(15):
    serialization.save_bundle(path, model, overwrite=True)
"""

KILLED_WRITE_SCRIPT = """
import os, signal, sys
from pathlib import Path
from kgrl import atomic_io

def kill_after_call(*arguments, **options):
    original(*arguments, **options)
    os.kill(os.getpid(), signal.SIGKILL)

original = getattr(os, sys.argv[1])
setattr(os, sys.argv[1], kill_after_call)
path = Path(sys.argv[3])
if sys.argv[2] == "file":
    atomic_io.write_file(path, b"content")
else:
    atomic_io.write_directory(path, {file.name: file.read_bytes() for file in Path(sys.argv[4]).iterdir()})
"""


@pytest.fixture(scope="module")
def models():
    """Models whose version, their index, is stored both in a checksummed file and in the training files."""
    base = serialization.load_bundle(MODEL_DIRECTORY)
    return [
        replace(
            base,
            components=base.components | {"version": {"id": np.array([version])}},
            training_files={"id": b"%d" % version},
        )
        for version in range(4)
    ]


@pytest.fixture
def model_path(models, tmp_path):
    """A directory that holds version 0."""
    serialization.save_bundle(tmp_path / "m", models[0], overwrite=False)
    return tmp_path / "m"


def read_version(path):
    bundle = serialization.load_bundle(path)
    version = int(bundle.components["version"]["id"][0])
    assert bundle.training_files == {"id": b"%d" % version}
    return version


def list_names(directory):
    return sorted(path.name for path in directory.iterdir())


def run_concurrently(function, count):
    """Call `function(index)` in `count` threads at once, and return each one's exception or None."""
    barrier = threading.Barrier(count)

    def call_after_barrier(index):
        barrier.wait(TIMEOUT_SECONDS)
        function(index)

    with ThreadPoolExecutor(count) as pool:
        futures = [pool.submit(call_after_barrier, index) for index in range(count)]
        return [future.exception(TIMEOUT_SECONDS) for future in futures]


def run_killed_write(system_call, kind, *paths):
    """Write a file or a directory in a process that is killed after its first `os.<system_call>`."""
    command = [sys.executable, "-c", KILLED_WRITE_SCRIPT, system_call, kind, *map(str, paths)]
    assert subprocess.run(command, timeout=TIMEOUT_SECONDS).returncode == -signal.SIGKILL


@contextmanager
def interleave(owner, name, action, before=False, condition=lambda *arguments: True):
    """Call `action()` once, after (or `before`) the first call of `owner.<name>` whose arguments meet `condition`."""
    original = getattr(owner, name)
    pending = [action]

    def call_with_action(*arguments, **options):
        if not pending or not condition(*arguments):
            return original(*arguments, **options)
        pending.clear()
        if before:
            action()
            return original(*arguments, **options)
        result = original(*arguments, **options)
        action()
        return result

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(owner, name, call_with_action)
        yield
    assert not pending, f"{name} was not called"


def test_write_file_keeps_a_user_file_with_the_partial_suffix(tmp_path):
    (tmp_path / "a.tsv.partial").write_bytes(b"user")
    write_file(tmp_path / "a.tsv", b"new")
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {"a.tsv": b"new", "a.tsv.partial": b"user"}


def test_write_file_does_not_share_its_temporary_file(tmp_path):
    with interleave(os, "fsync", lambda: write_file(tmp_path / "a", b"inner")):
        write_file(tmp_path / "a", b"outer")
    assert (tmp_path / "a").read_bytes() == b"outer"
    assert list_names(tmp_path) == ["a"]


@pytest.mark.parametrize("has_hard_links", [True, False])
def test_write_file_without_overwrite_refuses_a_path_created_during_the_write(tmp_path, monkeypatch, has_hard_links):
    def reject_link(*arguments, **options):
        raise OSError(errno.EPERM, "Operation not permitted")

    if not has_hard_links:
        monkeypatch.setattr(os, "link", reject_link)
    path = tmp_path / "a"
    with (
        interleave(os, "fsync", lambda: write_file(path, b"first", overwrite=False)),
        pytest.raises(KgrlError, match=r"a exists.*--overwrite"),
    ):
        write_file(path, b"second", overwrite=False)
    assert path.read_bytes() == b"first"
    assert list_names(tmp_path) == ["a"]


def test_write_file_without_overwrite_refuses_a_dangling_symlink(tmp_path):
    (tmp_path / "a").symlink_to("missing")
    with pytest.raises(KgrlError, match="--overwrite"):
        write_file(tmp_path / "a", b"new", overwrite=False)
    assert list_names(tmp_path) == ["a"]


def test_save_bundle_with_overwrite_serializes_threads(models, model_path, tmp_path):
    (tmp_path / "link").symlink_to(model_path)
    paths = [model_path, model_path, tmp_path / "link"]
    for _ in range(5):
        errors = run_concurrently(
            lambda index: serialization.save_bundle(paths[index], models[index + 1], overwrite=True), 3
        )
        assert errors == [None] * 3
        assert read_version(model_path) in (1, 2, 3)
        assert list_names(tmp_path) == ["link", "m"]


def test_save_bundle_without_overwrite_succeeds_in_exactly_one_thread(models, tmp_path):
    errors = run_concurrently(
        lambda index: serialization.save_bundle(tmp_path / "m", models[index], overwrite=False), 4
    )
    assert sum("already holds a model" in str(error) for error in errors) == 3
    assert read_version(tmp_path / "m") == errors.index(None)
    assert list_names(tmp_path) == ["m"]


def test_save_bundle_serializes_processes_while_reads_succeed(tmp_path):
    path = tmp_path / "m"
    with ExitStack() as stack:
        processes = []
        for version in range(2):
            command = [sys.executable, "-c", SAVE_SCRIPT, MODEL_DIRECTORY, path, str(version)]
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            processes.append(stack.enter_context(subprocess.Popen(command, text=True, **pipes)))
            stack.callback(processes[-1].kill)
        assert [process.stdout.readline() for process in processes] == ["ready\n"] * 2

        for process in processes:
            print(file=process.stdin, flush=True)
        outcomes = [process.stdout.readline() for process in processes]
        assert sum("already holds a model" in outcome for outcome in outcomes) == 1
        assert read_version(path) == outcomes.index("created\n")

        for process in processes:
            print(file=process.stdin, flush=True)
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while any(process.poll() is None for process in processes):
            assert read_version(path) in (0, 1)
            assert time.monotonic() < deadline
        assert [process.returncode for process in processes] == [0, 0]
    assert list_names(tmp_path) == ["m"]


def test_save_bundle_keeps_a_user_file_added_to_the_model_during_the_save(models, model_path):
    with interleave(os, "fsync", (model_path / "notes.txt").touch), pytest.raises(KgrlError, match="also holds notes"):
        serialization.save_bundle(model_path, models[1], overwrite=True)
    assert (model_path / "notes.txt").exists()
    assert list_names(model_path.parent) == ["m"]


def test_save_bundle_does_not_wait_for_the_run_lock(models, model_path):
    with lock_run_directory(serialization.get_run_directory(model_path)):
        serialization.save_bundle(model_path, models[1], overwrite=True)
    assert read_version(model_path) == 1
    assert list_names(model_path.parent) == ["m"]


@pytest.mark.parametrize(("system_call", "expected_version"), [("fsync", 0), ("rename", 0), ("unlink", 1)])
def test_save_bundle_recovers_from_a_killed_writer(models, model_path, tmp_path_factory, system_call, expected_version):
    source = tmp_path_factory.mktemp("source") / "m"
    serialization.save_bundle(source, replace(models[1], training_files={}), overwrite=False)
    run_killed_write(system_call, "directory", model_path, source)
    assert serialization.load_bundle(model_path).components["version"]["id"] == [expected_version]
    with pytest.raises(KgrlError, match="already holds a model"):
        serialization.save_bundle(model_path, models[2], overwrite=False)
    assert list_names(model_path.parent) == ["m"]
    serialization.save_bundle(model_path, models[2], overwrite=True)
    assert read_version(model_path) == 2


def test_check_output_directory_waits_for_a_save_between_its_renames(models, model_path):
    futures = []

    def start_check():
        futures.append(pool.submit(serialization.check_output_directory, model_path, overwrite=True))
        with pytest.raises(TimeoutError):
            futures[0].result(timeout=0.3)

    with ThreadPoolExecutor(1) as pool, interleave(os, "rename", start_check):
        serialization.save_bundle(model_path, models[1], overwrite=True)
    assert futures[0].exception() is None
    assert read_version(model_path) == 1


def test_load_bundle_between_the_renames_returns_the_old_model_and_lets_the_save_finish(models, model_path):
    versions = []
    with interleave(os, "rename", lambda: versions.append(read_version(model_path))):
        serialization.save_bundle(model_path, models[1], overwrite=True)
    assert [*versions, read_version(model_path)] == [0, 1]


@pytest.mark.parametrize("is_interrupted", [False, True])
@pytest.mark.parametrize("file_name", ["model.json", "train.parquet", "version.safetensors", "policy.safetensors"])
def test_load_bundle_overlapped_by_a_save_returns_one_version(models, model_path, file_name, is_interrupted):
    if is_interrupted:
        model_path.rename(model_path.with_name("m.kgrl-replaced"))

    def save_model():
        serialization.save_bundle(model_path, models[1], overwrite=True)

    with interleave(Path, "read_bytes", save_model, condition=lambda path: path.name == file_name):
        assert read_version(model_path) in (0, 1)


def test_load_bundle_finds_the_model_when_a_save_finishes_between_its_lookups(model_path):
    replaced = model_path.rename(model_path.with_name("m.kgrl-replaced"))
    with interleave(
        Path, "stat", lambda: replaced.rename(model_path), before=True, condition=lambda path: path == replaced
    ):
        assert read_version(model_path) == 0


@pytest.mark.parametrize("name", ["m", "link"])
def test_load_bundle_of_an_interrupted_save_writes_nothing(model_path, tmp_path, name):
    (tmp_path / "link").symlink_to(model_path)
    model_path.rename(tmp_path / "m.kgrl-replaced")
    os.utime(tmp_path, ns=(0, 0))  # Root ignores a read-only mode, but any new or renamed entry changes the mtime.
    assert read_version(tmp_path / name) == 0
    assert tmp_path.stat().st_mtime_ns == 0


def test_check_reads_a_model_as_data_between_the_renames(models, model_path, tmp_path):
    with interleave(os, "rename", lambda: kgrl.check(model_path, tmp_path / "during.tsv")):
        serialization.save_bundle(model_path, models[1], overwrite=True)
    kgrl.check(model_path, tmp_path / "after.tsv")
    assert (tmp_path / "during.tsv").read_bytes() == (tmp_path / "after.tsv").read_bytes()


def test_lock_run_directory_excludes_threads_and_reports_only_contention(tmp_path):
    holder = threading.Lock()
    unexpected_errors = []

    def acquire_repeatedly(index):
        for _ in range(300):
            try:
                with lock_run_directory(tmp_path / "m.run"):
                    assert holder.acquire(blocking=False)
                    time.sleep(0)
                    holder.release()
            except KgrlError as error:
                if "Another run" not in str(error):
                    unexpected_errors.append(error)

    assert run_concurrently(acquire_repeatedly, 4) == [None] * 4
    assert unexpected_errors == []
    assert list_names(tmp_path) == []


def test_lock_run_directory_releases_while_the_next_run_acquires(tmp_path):
    directory = tmp_path / "m.run"
    with ExitStack() as next_run:
        with (
            interleave(os, "rmdir", lambda: next_run.enter_context(lock_run_directory(directory)), before=True),
            lock_run_directory(directory),
        ):
            pass
        with pytest.raises(KgrlError, match="Another run"), lock_run_directory(directory):
            pass
    assert list_names(tmp_path) == []


def test_lock_run_directory_rejects_a_lock_file_unlinked_by_the_previous_holder(tmp_path):
    directory = tmp_path / "m.run"

    def replace_lock_file():
        shutil.rmtree(directory)
        next_run.enter_context(lock_run_directory(directory))

    with (
        ExitStack() as next_run,
        interleave(fcntl, "flock", replace_lock_file, before=True),
        pytest.raises(KgrlError, match="Another run"),
        lock_run_directory(directory),
    ):
        pass


def test_lock_run_directory_keeps_a_user_file_named_lock(tmp_path):
    (tmp_path / "lock").write_text("user")
    with lock_run_directory(tmp_path):
        pass
    assert (tmp_path / "lock").read_text() == "user"


def create_run_state(model, path):
    from kgrl.trainers.run_state import RunState

    return RunState(path, model.dataset, model.recipe, minutes=None, overwrite=False)


def test_run_state_refuses_a_model_saved_just_before_it_acquires_the_lock(models, tmp_path):
    from kgrl.trainers import checkpoint

    path = tmp_path / "m"
    with (
        interleave(
            checkpoint,
            "lock_run_directory",
            lambda: serialization.save_bundle(path, models[0], overwrite=False),
            before=True,
        ),
        pytest.raises(KgrlError, match="already holds a model"),
        create_run_state(models[0], path).acquire_directory(resume=False, keep_on_failure=True),
    ):
        pass


@pytest.mark.parametrize("resume", [False, True])
def test_run_state_removes_the_temporary_file_of_a_killed_checkpoint(models, tmp_path, resume):
    run = create_run_state(models[0], tmp_path / "m")
    run.run_directory.mkdir()
    run_killed_write("fsync", "file", run.run_directory / "checkpoint-policy.safetensors")
    with run.acquire_directory(resume, keep_on_failure=True):
        pass
    assert list_names(tmp_path) == []


def test_run_state_resume_finds_its_finished_model_between_the_renames(models, tmp_path):
    from kgrl.trainers.metrics import EVENTS_FILE

    path = tmp_path / "m"
    run = create_run_state(models[0], path)
    with run.acquire_directory(resume=False, keep_on_failure=True):
        (run.run_directory / EVENTS_FILE).touch()
        run.save_model(serialization.load_bundle(MODEL_DIRECTORY))
    path.rename(tmp_path / "m.kgrl-replaced")
    with run.acquire_directory(resume=True, keep_on_failure=True):
        assert run.finished_model is not None


def test_open_search_removes_the_temporary_file_of_a_killed_checkpoint(models, tmp_path):
    from kgrl.trainers.resources import ResourceRequest
    from kgrl.trainers.tune.search_space import SearchSpace
    from kgrl.trainers.tune.tuner import SearchRequest, open_search

    directory = tmp_path / "search"
    directory.mkdir()
    run_killed_write("fsync", "file", directory / "checkpoint-search.safetensors")
    request = SearchRequest(SearchSpace.load("default", models[0].recipe), ResourceRequest())
    with open_search(directory, models[0].dataset, request, resume=False):
        pass
    assert list_names(tmp_path) == []
