"""The kernel cache: invalidation, read-only installations, and compilation outside the time limit."""

import ast
import os
import shutil
import subprocess
import sys
import time
from importlib import import_module

import pytest
from graphs import SMOKE_SETTINGS

import kgrl
from kgrl import kernels
from kgrl.trainers import training_run

PACKAGE = kernels.PACKAGE_DIRECTORY
CALL_KERNEL = """
import logging
logging.basicConfig(level=logging.INFO)
from kgrl.graph.probe_caller import call_callee
print(call_callee())
"""


@pytest.fixture
def installation(tmp_path):
    """A copy of the package, with a kernel that calls a kernel in another file."""
    package = shutil.copytree(PACKAGE, tmp_path / "site" / "kgrl", ignore=shutil.ignore_patterns("__pycache__"))
    write_callee(package, 1)
    (package / "graph" / "probe_caller.py").write_text(
        "from kgrl.graph.probe_callee import get_value\nfrom kgrl.kernels import kernel\n"
        "@kernel\ndef call_callee():\n    return get_value()\n"
    )
    return package


def write_callee(package, value):
    source = f"from kgrl.kernels import kernel\n@kernel\ndef get_value():\n    return {value}\n"
    (package / "graph" / "probe_callee.py").write_text(source)


def call_kernel(package, prelude="", **variables):
    """Return the kernel's result and the log of a new process that imports `package`."""
    inherited = {name: value for name, value in os.environ.items() if name not in ("NUMBA_CACHE_DIR", "XDG_CACHE_HOME")}
    result = subprocess.run(
        [sys.executable, "-B", "-c", prelude + CALL_KERNEL],
        cwd=package.parent,
        env=inherited | {name: str(value) for name, value in variables.items()},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    return int(result.stdout), result.stderr


def test_kernel_is_compiled_once_and_again_after_callee_changes(installation):
    value, log = call_kernel(installation)
    assert (value, log.count("Compiling CPU kernels, once")) == (1, 1)
    assert call_kernel(installation) == (1, "")
    write_callee(installation, 2)
    assert call_kernel(installation)[0] == 2


def test_kernel_is_cached_in_home_when_installation_is_read_only(installation, tmp_path):
    (installation / "__pycache__").touch()  # Unlike a permission bit, a file in its place stops root too.
    call_kernel(installation, HOME=tmp_path / "home")
    assert call_kernel(installation, HOME=tmp_path / "home") == (1, "")


def test_kernel_runs_and_leaves_nothing_when_installation_and_home_are_read_only(installation, tmp_path):
    (installation / "__pycache__").touch()
    (tmp_path / "tmp").mkdir()
    value, log = call_kernel(installation, HOME=installation / "__pycache__", TMPDIR=tmp_path / "tmp")
    assert value == 1
    assert "NUMBA_CACHE_DIR" in log
    assert not list((tmp_path / "tmp").iterdir())


def test_kernel_compiled_into_installation_is_reused_when_nothing_is_writable(installation):
    call_kernel(installation)
    prelude = "import kgrl.directories; kgrl.directories.is_writable = lambda _: False"
    assert call_kernel(installation, prelude) == (1, "")


def test_cache_key_covers_every_module_that_kernels_depend_on():
    sources = kernels.list_kernel_sources()
    all_sources = [file for file in PACKAGE.rglob("*.py", recurse_symlinks=True) if "\n@kernel" in file.read_text()]
    assert sorted(all_sources) == sources
    modules = {".".join(file.relative_to(PACKAGE.parent).with_suffix("").parts): file for file in sources}
    for module_name, file in modules.items():
        uncovered_names = {
            alias.asname or alias.name
            for node in ast.parse(file.read_text()).body
            if isinstance(node, ast.ImportFrom) and node.module.startswith("kgrl") and node.module not in modules
            for alias in node.names
        }
        for value in vars(import_module(module_name)).values():
            if getattr(value, "__module__", None) == module_name and hasattr(value, "py_func"):
                assert not uncovered_names & set(value.py_func.__code__.co_names), value


def test_time_limit_excludes_compilation(ray_runtime, synthetic_dataset_directory, monkeypatch):
    compile_seconds, remaining_seconds, clock = 1000.0, [], time.monotonic

    def compile_slowly():
        monkeypatch.setattr(time, "monotonic", lambda: clock() + compile_seconds)
        return compile_seconds

    def stop_training(progress):
        remaining_seconds.append(progress.seconds_left)
        raise KeyboardInterrupt

    monkeypatch.setattr(training_run, "compile_cluster_kernels", compile_slowly)
    settings = SMOKE_SETTINGS | {"epoch_updates": "auto"}
    with pytest.raises(KeyboardInterrupt):
        kgrl.train(synthetic_dataset_directory, minutes=10, settings=settings, on_progress=stop_training)
    assert 500 < remaining_seconds[0] < 600
