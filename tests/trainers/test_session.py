"""The environment variables of a program that imports kgrl. No Ray process is started."""

import os
import subprocess
import sys

USER_VARIABLES = {
    "RAY_ENABLE_AUTO_CONNECT": "1",
    "RAY_USAGE_STATS_ENABLED": "1",
    "RAY_USAGE_STATS_REPORT_URL": "user-value",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "1",
    "OMP_NUM_THREADS": "1",
    "GOMP_SPINCOUNT": "7",
}
PROGRAM = """
import os

user_environment = dict(os.environ)

def assert_environment_unchanged():
    changed = [name for name, value in user_environment.items() if os.environ.get(name) != value]
    assert not changed, changed

import kgrl.trainers.session as session
import ray

init_calls = []
ray.init = lambda *args, **kwargs: init_calls.append(args)
session._start_local_cluster = lambda *_: None

import kgrl.cli, kgrl.trainers.training_run, kgrl.trainers.tune.tuner
from ray._common.usage import usage_lib
from ray._private.auto_init_hook import auto_init_ray

assert_environment_unchanged()
with session.ray_session():
    auto_init_ray()
    assert not init_calls
    assert not usage_lib.usage_stats_enabled()
    assert usage_lib._usage_stats_report_url() == "disabled"
assert_environment_unchanged()

# The control: outside the session, the user's values apply.
auto_init_ray()
assert init_calls
assert usage_lib.usage_stats_enabled()
"""


def test_ray_session_disables_auto_start_and_usage_reports_and_import_overwrites_no_variable():
    result = subprocess.run(
        [sys.executable, "-c", PROGRAM], env=os.environ | USER_VARIABLES, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
