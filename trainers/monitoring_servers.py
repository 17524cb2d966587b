"""Runs the installed Prometheus and Grafana on loopback, for the metrics of the Ray on this machine."""

import json
import logging
import os
import secrets
import shutil
import subprocess
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, NoReturn

from kgrl.atomic_io import write_file
from kgrl.errors import KgrlError
from kgrl.trainers.ray_directory import select_root
from kgrl.trainers.session import LOOPBACK_HOST, check_port, ensure_token_file

log = logging.getLogger(__name__)

DASHBOARD_FILE = Path(__file__).with_name("grafana_dashboard.json")
DISCOVERY_FILE = "prom_metrics_service_discovery.json"
POLL_SECONDS = 1
_GRAFANA_VARIABLES = {
    "GF_SERVER_HTTP_ADDR": LOOPBACK_HOST,
    "GF_AUTH_ANONYMOUS_ENABLED": "true",  # With the next, this lets Ray's Metrics page embed the panels.
    "GF_SECURITY_ALLOW_EMBEDDING": "true",
    "GF_ANALYTICS_REPORTING_ENABLED": "false",  # Each of the rest would contact an outside address.
    "GF_ANALYTICS_CHECK_FOR_UPDATES": "false",
    "GF_ANALYTICS_CHECK_FOR_PLUGIN_UPDATES": "false",
    "GF_PLUGINS_PREINSTALL_DISABLED": "true",
    "GF_PLUGINS_PUBLIC_KEY_RETRIEVAL_DISABLED": "true",
    "GF_SECURITY_DISABLE_GRAVATAR": "true",
    "GF_NEWS_NEWS_FEED_ENABLED": "false",
}


def run_servers(storage_directory: Path | None, prometheus_port: int, grafana_port: int) -> NoReturn:
    """Serve until interrupted. Prometheus keeps its samples in `storage_directory`, by default a temporary one."""
    prometheus = shutil.which("prometheus")
    grafana = shutil.which("grafana")
    if not prometheus:
        raise KgrlError("There is no `prometheus` on the PATH. Install Prometheus, and Grafana for the dashboard.")
    check_port(prometheus_port, "--prometheus-port")
    if grafana:
        check_port(grafana_port, "--grafana-port")
    ray_root = select_root()
    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="kgrl-")))
        servers = {}

        def start_server(name: str, command: list[str], variables: dict[str, str]) -> None:
            log_file = stack.enter_context((directory / f"{name}.log").open("wb"))
            process = subprocess.Popen(command, env=os.environ | variables, stdout=log_file, stderr=log_file)
            servers[name] = stack.enter_context(process)
            stack.callback(process.terminate)

        prometheus_flags = _configure_prometheus(directory, storage_directory or directory / "samples", prometheus_port)
        start_server("Prometheus", [prometheus, *prometheus_flags], {})
        log.info(f"Prometheus: http://{LOOPBACK_HOST}:{prometheus_port}")
        if grafana:
            variables = _configure_grafana(directory, ray_root, prometheus_port, grafana_port)
            start_server("Grafana", [grafana, "server", f"--homepath={_find_grafana_home(grafana)}"], variables)
            log.info(f"Grafana: http://{LOOPBACK_HOST}:{grafana_port}/d/kgrl")
        else:
            log.warning("There is no `grafana` on the PATH, so only Prometheus runs.")
        log.info("Runs on this machine are collected, one at a time, until Ctrl-C.")
        while True:
            copy_scrape_targets(ray_root / DISCOVERY_FILE, directory / DISCOVERY_FILE)
            time.sleep(POLL_SECONDS)
            for name, process in servers.items():
                if process.poll() is not None:
                    log_tail = (directory / f"{name}.log").read_text(errors="replace")[-1000:]
                    raise KgrlError(f"{name} exited with status {process.returncode}:\n{log_tail}")


def copy_scrape_targets(source: Path, destination: Path) -> None:
    """Copy Ray's list of targets if this user wrote it. Any user can write there, and a target receives the token."""
    content = b"[]"
    with suppress(OSError), source.open("rb") as file:
        if os.fstat(file.fileno()).st_uid == os.getuid():
            content = file.read()
    if not destination.exists() or destination.read_bytes() != content:
        write_file(destination, content)


def _configure_prometheus(directory: Path, storage_directory: Path, port: int) -> list[str]:
    """Write the configuration in `directory`, which only this user can read, and return the server's flags."""
    token = os.environ.get("RAY_AUTH_TOKEN") or ensure_token_file().read_text().strip()
    job = {
        "job_name": "ray",
        "scrape_interval": "5s",
        "authorization": {"credentials": token},
        "file_sd_configs": [{"files": [str(directory / DISCOVERY_FILE)]}],
    }
    _write_yaml(directory / "prometheus.yml", {"scrape_configs": [job]})
    return [
        f"--config.file={directory / 'prometheus.yml'}",
        f"--storage.tsdb.path={storage_directory}",
        f"--web.listen-address={LOOPBACK_HOST}:{port}",
    ]


def _configure_grafana(directory: Path, ray_root: Path, prometheus_port: int, port: int) -> dict[str, str]:
    """Provision the data source, kgrl's dashboard and Ray's in `directory`, and return the server's variables."""
    provisioning = directory / "provisioning"
    data_source = {"name": "Prometheus", "type": "prometheus", "access": "proxy", "isDefault": True}
    data_source["url"] = f"http://{LOOPBACK_HOST}:{prometheus_port}"
    _write_yaml(provisioning / "datasources" / "kgrl.yml", {"apiVersion": 1, "datasources": [data_source]})
    (directory / "dashboards").mkdir()
    shutil.copy(DASHBOARD_FILE, directory / "dashboards")
    sources = {"kgrl": directory / "dashboards", "Ray": ray_root / "session_latest/metrics/grafana/dashboards"}
    providers = [{"name": name, "type": "file", "options": {"path": str(path)}} for name, path in sources.items()]
    _write_yaml(provisioning / "dashboards" / "kgrl.yml", {"apiVersion": 1, "providers": providers})
    return _GRAFANA_VARIABLES | {
        "GF_SERVER_HTTP_PORT": str(port),
        "GF_SECURITY_ADMIN_PASSWORD": secrets.token_hex(),
        "GF_PATHS_PROVISIONING": str(provisioning),
        **{f"GF_PATHS_{name.upper()}": str(directory / name) for name in ("data", "logs", "plugins")},
    }


def _find_grafana_home(executable: str) -> Path:
    """Return the directory with Grafana's default settings: beside `bin` in an archive, or in a package's `share`."""
    prefix = Path(executable).resolve().parents[1]
    return prefix if (prefix / "conf" / "defaults.ini").exists() else prefix / "share" / "grafana"


def _write_yaml(path: Path, content: dict[str, Any]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content))  # JSON is a subset of YAML.
