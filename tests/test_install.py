"""The wheel works outside the checkout, in a project whose packages have the names of kgrl's source directories."""

import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest
from graphs import SMOKE_SETTINGS, format_overrides

ROOT = Path(__file__).parents[1]
TOP_LEVEL_PACKAGES = ("envs", "trainers", "tune_configs")
UV_COMMAND = [sys.executable, "-m", "uv", "--quiet"]

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    directory = tmp_path_factory.mktemp("wheel")
    source = shutil.copytree(ROOT, directory / "source", symlinks=True, ignore=shutil.ignore_patterns(".*", "build"))
    subprocess.run(
        [*UV_COMMAND, "build", "--wheel", "--python", sys.executable, "--out-dir", directory, source], check=True
    )
    return next(directory.glob("*.whl"))


@pytest.fixture(scope="module")
def run_installed_cli(wheel, tmp_path_factory):
    """Return a function that runs the wheel's `kgrl`, with this environment's libraries but not the checkout."""
    venv_directory = tmp_path_factory.mktemp("environment")
    project = tmp_path_factory.mktemp("project")
    venv.create(venv_directory, symlinks=True)
    subprocess.run(
        [*UV_COMMAND, "pip", "install", "--python", venv_directory, "--no-deps", "--no-index", wheel], check=True
    )
    (next(venv_directory.glob("lib/*/site-packages")) / "libraries.pth").write_text(sysconfig.get_path("purelib"))
    for name in TOP_LEVEL_PACKAGES:
        (project / name).mkdir()
        (project / name / "__init__.py").write_text("raise ImportError('This belongs to the user.')")

    def run_executable(*arguments):
        process = subprocess.run(
            [venv_directory / "bin" / "kgrl", *arguments], cwd=project, capture_output=True, text=True
        )
        assert process.returncode == 0, process.stderr
        assert {path.name for path in project.iterdir()} == set(TOP_LEVEL_PACKAGES)
        return process.stdout

    return run_executable


def test_wheel_has_every_package_file_under_one_top_level_name(wheel):
    files = [path for name in ("kgrl", *TOP_LEVEL_PACKAGES) for path in (ROOT / name).rglob("*.*")]
    source_files = [path.relative_to(ROOT) for path in files if "__pycache__" not in path.parts]
    expected = {"kgrl/" + path.as_posix().removeprefix("kgrl/") for path in source_files}
    assert {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info" not in name} == expected


def test_demo_predicts_held_out_facts(run_installed_cli):
    output = run_installed_cli("demo")
    assert "1. Europe/Paris" in output
    assert output.count("That is a miss") <= 2


def test_remote_runner_imports_installed_packages(run_installed_cli, synthetic_dataset_directory, tmp_path):
    assert "Saved to" in run_installed_cli(
        "train", synthetic_dataset_directory, "-o", tmp_path / "m", "--runners", "1", *format_overrides(SMOKE_SETTINGS)
    )
