"""The `monitor` command."""

from pathlib import Path


def monitor(*, storage: Path | None = None, prometheus_port: int = 9090, grafana_port: int = 3000) -> None:
    """Start Prometheus and Grafana for the runs on this machine, until Ctrl-C.

    Args:
        storage: Keep Prometheus's samples in this directory. Default: they are deleted on exit.
        prometheus_port: Ray's Metrics page expects the default.
        grafana_port: Ray's Metrics page expects the default.
    """
    from kgrl.trainers.monitoring_servers import run_servers

    run_servers(storage, prometheus_port, grafana_port)
