"""The only module that starts or joins a Ray cluster. A cluster started here binds to loopback only."""

import logging
import os
import secrets
import signal
import site
import socket
import tempfile
import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import ray
from ray._private import auto_init_hook, ray_constants

from kgrl.cpu import count_usable_cpus
from kgrl.devices import LOCAL_ADDRESSES
from kgrl.directories import select_cache_directory
from kgrl.errors import KgrlError
from kgrl.kernels import get_cache_directory
from kgrl.process_environment import override_environment
from kgrl.trainers.ray_directory import use_ray_directory

log = logging.getLogger(__name__)

LOOPBACK_HOST = "127.0.0.1"
_SESSION_VARIABLES = {
    "RAY_ENABLE_AUTO_CONNECT": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "disabled",
}
"""Without these, Ray reports usage, and starts itself on first use with defaults that contact outside addresses."""
_NO_PRESTART_VARIABLES = {"RAY_enable_worker_prestart": "0", "RAY_prestart_worker_first_driver": "0"}
"""Ray would start a worker for each CPU, none of which has the job's runtime environment, so that none is used."""
_LOGGING_OPTIONS: dict[str, Any] = {"logging_level": logging.CRITICAL, "log_to_driver": False}
_private_node_ids: set[str] = set()


def is_private_cluster() -> bool:
    """Return whether this process started the running Ray. No other node can join such a cluster."""
    return ray.get_runtime_context().get_node_id() in _private_node_ids


@contextmanager
def ray_session(address: str | None = None, **options: Any) -> Iterator[None]:
    """Connect to the Ray cluster at `address` for the duration of the block, or else start a private local one.

    If Ray is already initialized, it is used unchanged. `options` are passed to `ray.init`.
    Within the block Ray neither starts itself nor reports usage, whatever the environment variables were before it.
    """
    with ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", module=r"ray\.")
        stack.enter_context(override_environment(_SESSION_VARIABLES))
        stack.callback(setattr, auto_init_hook, "enable_auto_connect", auto_init_hook.enable_auto_connect)
        auto_init_hook.enable_auto_connect = False  # Ray read its variable when it was imported.
        if not ray.is_initialized():
            sigterm_handler = signal.getsignal(signal.SIGTERM)
            if address in LOCAL_ADDRESSES:
                _start_local_cluster(stack, options)
            else:
                stack.callback(ray.shutdown)
                _join_cluster(address, options)
            if callable(sigterm_handler) and threading.current_thread() is threading.main_thread():
                signal.signal(signal.SIGTERM, sigterm_handler)  # Ray installed its own, which dumps the stack.
        yield


@contextmanager
def restrict_to_loopback() -> Iterator[tuple[Path, dict[str, str | None]]]:
    """Configure Ray to bind to loopback, to require a token, and to leave no temporary files after the block.

    Yields Ray's root directory, and the variables to override only while Ray's own processes are being started.
    """
    variables = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_AUTH_MODE": "token"}
    if "RAY_AUTH_TOKEN" not in os.environ:
        variables["RAY_AUTH_TOKEN_PATH"] = str(ensure_token_file())
    with ExitStack() as stack:
        root = stack.enter_context(use_ray_directory())
        process_home = stack.enter_context(
            tempfile.TemporaryDirectory(prefix="kgrl-", dir=root, ignore_cleanup_errors=True)
        )
        stack.enter_context(override_environment(variables))
        stack.callback(setattr, ray_constants, "ENABLE_RAY_CLUSTER", ray_constants.ENABLE_RAY_CLUSTER)
        ray_constants.ENABLE_RAY_CLUSTER = False
        # Even with statistics off, Ray asks cloud metadata services where it runs unless HOME has this file.
        Path(process_home, "ray_bootstrap_config.yaml").write_text("{}")
        startup_variables = {
            "HOME": process_home,
            "PYTHONUSERBASE": site.getuserbase(),
            "TMPDIR": process_home,  # Ray kills its processes, so they cannot delete their own temporary files.
            "NUMBA_CACHE_DIR": str(get_cache_directory().parent),
            "OMP_NUM_THREADS": None,  # Unless it is set, Ray gives each worker a thread for each CPU that it reserves.
            # The stages run in workers, and at Ray's default of 15 any other busy process would starve them.
            "RAY_worker_niceness": os.environ.get("RAY_worker_niceness", "0"),  # noqa: SIM112 - Ray's spelling
        }
        yield root, startup_variables


def _start_local_cluster(stack: ExitStack, options: dict[str, Any]) -> None:
    worker_environment = {"env_vars": {"HOME": str(Path.home())}}
    root, startup_variables = stack.enter_context(restrict_to_loopback())
    stack.callback(ray.shutdown, wait_for_processes=True)
    defaults: dict[str, Any] = {"num_cpus": count_usable_cpus(), "_temp_dir": str(root)}
    with override_environment(startup_variables | _NO_PRESTART_VARIABLES):
        context = ray.init("local", runtime_env=worker_environment, **_LOGGING_OPTIONS, **(defaults | options))
    _private_node_ids.add(ray.get_runtime_context().get_node_id())
    if context.dashboard_url:
        token_location = "in $RAY_AUTH_TOKEN" if "RAY_AUTH_TOKEN" in os.environ else f"in {ensure_token_file()}"
        log.info(f"Dashboard: http://{context.dashboard_url} (this machine only; paste the token {token_location})")


def _join_cluster(address: str | None, options: dict[str, Any]) -> None:
    try:
        context = ray.init(address, **_LOGGING_OPTIONS, **options)
    except (ConnectionError, ValueError, RuntimeError, ray.exceptions.RayError) as error:
        raise KgrlError(f'Cannot join the Ray cluster at "{address}": {error}') from error
    if context.dashboard_url:
        log.info(f"Dashboard: http://{context.dashboard_url} (the cluster's own, with its token)")


def ensure_token_file() -> Path:
    """Return Ray's token file, created if necessary with mode 0600. It is temporary if HOME is read-only."""
    file = Path(os.environ.get("RAY_AUTH_TOKEN_PATH", Path.home() / ".ray" / "auth_token"))
    if not os.access(file, os.R_OK):
        file = select_cache_directory("ray-token", file.parent) / file.name
    if not file.exists():
        file.touch(mode=0o600)
        file.write_text(secrets.token_hex(32))
    return file


def check_port(port: int, option: str) -> int:
    """Return `port`, or a free port if it is 0. Raise if it cannot be bound on loopback, naming the flag `option`."""
    try:
        with socket.create_server((LOOPBACK_HOST, port)) as server:
            return int(server.getsockname()[1])
    except (OSError, OverflowError) as error:
        raise KgrlError(f"Cannot listen on port {port}: {error}. Choose another with {option}.") from error
