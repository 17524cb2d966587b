"""End-to-end commands on a host like a batch scheduler's, with a long TMPDIR and a read-only HOME."""

import os

import pytest
from graphs import SMOKE_SETTINGS, format_overrides
from processes import start_command

from kgrl import KgrlError, kernels
from kgrl.trainers.compilation import compile_kernels
from kgrl.trainers.ray_directory import use_ray_directory


def list_compiled_kernels():
    return set(kernels.get_cache_directory().rglob("*.nbc"))


def test_train_runs_with_long_tmpdir_and_read_only_home_and_leaves_nothing(
    synthetic_dataset_directory, tiny_bert, tmp_path
):
    compile_kernels()
    kernels_before = list_compiled_kernels()
    temporary_directory = tmp_path / ("scratch-of-job-0123456789-" * 4)
    temporary_directory.mkdir()
    (tmp_path / "file").touch()  # Unlike a permission bit, a file as the parent stops root too.
    prefix = [
        "env",
        *(argument for name in os.environ if name.startswith(("RAY_", "XDG_", "TORCH")) for argument in ("-u", name)),
    ]
    settings = format_overrides(SMOKE_SETTINGS | {"text_model": tiny_bert})
    options = "--runners", 1, "--device", "cpu", *settings
    arguments = "train", synthetic_dataset_directory, "-o", tmp_path / "model", *options
    variables = {"TMPDIR": str(temporary_directory), "HOME": str(tmp_path / "file" / "home")}
    with start_command(tmp_path, *arguments, prefix=prefix, **variables) as run:
        output = run.wait_until_exit()
    assert "Dashboard: http://127.0.0.1" in output
    assert "Saved to" in output
    assert "Compiling" not in output
    assert list_compiled_kernels() == kernels_before, "the remote runner compiled a kernel"
    assert not list(temporary_directory.iterdir())
    with use_ray_directory() as root:
        assert not list(root.glob(f"session_*_{run.process.pid}"))


def test_ray_directory_deletes_own_sessions_only(monkeypatch, tmp_path):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.setattr("kgrl.trainers.ray_directory.MAX_ROOT_BYTES", 1000)
    with use_ray_directory() as root:
        (root / f"session_2000-01-01_{os.getpid()}" / "logs").mkdir(parents=True)
        (root / "session_latest").symlink_to(root / f"session_2000-01-01_{os.getpid()}")
        (root / "session_2000-01-01_0").mkdir()
    assert list(tmp_path.glob("*/*")) == [tmp_path / "ray" / "session_2000-01-01_0"]
    (root / "session_2000-01-01_0").rmdir()
    with use_ray_directory():
        pass
    assert not list(tmp_path.iterdir())


def test_ray_directory_keeps_logs_under_explicit_ray_tmpdir(monkeypatch, tmp_path):
    monkeypatch.setenv("RAY_TMPDIR", str(tmp_path))
    monkeypatch.setattr("kgrl.trainers.ray_directory.MAX_ROOT_BYTES", 1000)
    with use_ray_directory() as root:
        session = root / f"session_2000-01-01_{os.getpid()}"
        session.mkdir()
    assert list(tmp_path.glob("*/*")) == [session]


def test_ray_directory_refuses_ray_tmpdir_too_long_for_sockets(monkeypatch, tmp_path):
    monkeypatch.setenv("RAY_TMPDIR", str(tmp_path / ("x" * 60)))
    with pytest.raises(KgrlError, match=r"Set RAY_TMPDIR .* at most \d+ characters"), use_ray_directory():
        pass
