import json
import os
import re
import shutil
import socket
import struct
import subprocess
import urllib.error
import urllib.parse
import urllib.request
from contextlib import closing, suppress
from pathlib import Path

import pytest
from graphs import SMOKE_SETTINGS, format_overrides
from processes import read_checkpoint_history, read_model_history, run_command, start_command, wait_until
from tensorboardX.proto.event_pb2 import Event
from tensorboardX.record_writer import RecordWriter

import kgrl
from kgrl.trainers.metrics import EVENTS_FILE, MetricsLogger, describe_metrics
from kgrl.trainers.monitoring_servers import DASHBOARD_FILE, copy_scrape_targets

ROOT = Path(__file__).parents[2]
TEXT_STAGES = ("text_", "meta_learner_", "few_shot_")
METRICS_WITHOUT_TEXT = {metric for metric in describe_metrics() if not metric.startswith(TEXT_STAGES)}


def read_events(file):
    """Yield the events of a TensorBoard file, whose records are: length, checksum, event, checksum."""
    content = file.read_bytes()
    while content:
        [length] = struct.unpack("<Q", content[:8])
        yield Event.FromString(content[12 : 12 + length])
        content = content[16 + length :]


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def query_prometheus(port, expression):
    """Return the series of `expression`, or none while the server is starting."""
    url = f"http://127.0.0.1:{port}/api/v1/query?query={urllib.parse.quote(expression)}"
    with suppress(OSError), urllib.request.urlopen(url) as response:
        return json.load(response)["data"]["result"]
    return []


def test_metrics_logger_writes_each_step_once_across_a_resume(ray_runtime, tmp_path):
    history = [{"loss": float(step), "elapsed": float(step)} for step in range(1, 5)]
    for interval_counts in ([1, 2, 3], [2, 2, 3, 4]):  # The resumed run repeats the third interval.
        logger = MetricsLogger(tmp_path, "m")
        for interval_count in interval_counts:
            logger.publish_histories({"kge": history[:interval_count]})
    events = list(read_events(tmp_path / EVENTS_FILE))
    points = [(event.step, entry.simple_value) for event in events for entry in event.summary.value]
    assert points == [(step, step) for step in range(1, 5)]
    with closing(RecordWriter(str(tmp_path / "expected"))) as writer:
        for event in events:
            writer.write(event.SerializeToString())
    assert (tmp_path / EVENTS_FILE).read_bytes() == (tmp_path / "expected").read_bytes()


def test_train_saves_tensorboard_metrics_and_learning_curve(trained_model_directory):
    [file] = (trained_model_directory / "training").glob("events.out.tfevents.*")
    logged = {
        (entry.tag, event.step): entry.simple_value for event in read_events(file) for entry in event.summary.value
    }
    history = read_model_history(trained_model_directory)
    assert {tag for tag, _ in logged} == {f"kgrl/{metric}" for metric in METRICS_WITHOUT_TEXT}
    assert [logged["kgrl/phase", step] for step in range(1, 9)] == [metrics["phase"] == "rl" for metrics in history]
    assert logged["kgrl/valid_mrr", 8] == pytest.approx(history[-1]["valid_mrr"])
    assert (trained_model_directory / "training" / "curve.png").read_bytes().startswith(b"\x89PNG")
    stage_histories = json.loads((trained_model_directory / "training" / "stages.json").read_text())
    for stage in ("kge", "gnn", "reranker"):
        losses = [metrics["loss"] for metrics in stage_histories[stage]]
        assert [logged[f"kgrl/{stage}_loss", step] for step in range(1, 11)] == pytest.approx(losses)
        assert logged[f"kgrl/{stage}_valid_mrr", 10] == pytest.approx(stage_histories[stage][-1]["valid_mrr"])
    assert stage_histories["gnn"][-1]["loss"] < stage_histories["gnn"][0]["loss"]


def test_train_with_text_logs_the_text_stages(ray_runtime, synthetic_dataset_directory, tiny_bert, tmp_path):
    text_settings = {"text_model": str(tiny_bert), "text_width": 10, "reader_updates": 10, "matcher_updates": 10}
    settings = SMOKE_SETTINGS | text_settings | {"epochs": 1, "generator": False}
    phases = []
    kgrl.train(
        synthetic_dataset_directory,
        tmp_path / "m",
        settings=settings,
        text=True,
        device="cpu",
        on_progress=lambda progress: phases.append(progress.phase),
    )
    events = read_events(tmp_path / "m" / "training" / EVENTS_FILE)
    tags = {entry.tag for event in events for entry in event.summary.value}
    assert tags >= {"kgrl/text_loss", "kgrl/text_valid_mrr", "kgrl/meta_learner_loss"}
    assert len(phases) == 1 + 4 * 10 + 2  # Four supervised stages report ten intervals each, in any order.
    assert [phase for phase in phases if phase != "embedding"] == ["text", "seq2seq", "judge"]
    assert phases[-1] == "judge"


@pytest.fixture(scope="module")
def running_job(synthetic_dataset_directory, tmp_path_factory):
    """The directory, dashboard address and token file of a run that is longer than these tests."""
    directory = tmp_path_factory.mktemp("running_job")
    token_file = directory / "token"
    settings = format_overrides(SMOKE_SETTINGS | {"epochs": 10_000, "epoch_updates": 20})
    arguments = "train", synthetic_dataset_directory, "-o", directory / "m", "--runners", 1, *settings
    with start_command(directory, *arguments, RAY_AUTH_TOKEN_PATH=str(token_file)) as run:
        run.wait_until_epoch(directory / "m", 5)
        address, printed_token_file = re.search(r"Dashboard: (\S+) .* token in (\S+)\)", run.log.read_text()).groups()
        assert Path(printed_token_file) == token_file
        yield directory, address, token_file
        run.process.terminate()
        run.wait_until_exit(130)


@pytest.mark.slow
def test_dashboard_requires_token_that_only_owner_can_read(running_job):
    _, address, token_file = running_job
    with pytest.raises(urllib.error.HTTPError, match="401"):
        urllib.request.urlopen(f"{address}/api/jobs/")
    assert token_file.stat().st_mode & 0o777 == 0o600


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")
def test_dashboard_shows_actors_and_each_stage_with_its_progress(running_job):
    from playwright.sync_api import expect, sync_playwright

    directory, address, token_file = running_job
    with sync_playwright() as playwright:
        offline = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
        page = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=[offline]).new_page()
        page.set_viewport_size({"width": 1500, "height": 1300})
        page.goto(address)
        page.locator("input[type=password]").fill(token_file.read_text())
        page.keyboard.press("Enter")
        expect(page.get_by_text("Recent jobs")).to_be_visible(timeout=30_000)
        page.wait_for_url("**/#/overview")
        page.goto(f"{address}/#/actors")
        expect(page.get_by_text("kgrl runner 1: demonstrations and rollouts")).to_be_visible(timeout=30_000)
        page.goto(f"{address}/#/jobs/01000000")
        page.get_by_text("Ray Core Overview").wait_for()
        page.get_by_test_id("progress-bar-segment").first.locator("../..").locator("svg").click()
        learners = page.get_by_role("row").filter(has_text="kgrl learner: training stages")
        learners.first.locator("svg").last.click()  # With one learner, its row lists the tasks.
        for task_name in ("kge 10/10", "gnn 10/10", "policy 4/10000"):
            expect(page.get_by_text(task_name, exact=True)).to_be_visible(timeout=30_000)
        page.screenshot(path=directory / "dashboard.png", full_page=True)


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("prometheus"), reason="needs prometheus")
def test_prometheus_example_config_collects_every_metric(running_job):
    directory, _, token_file = running_job
    config = (ROOT / "examples" / "prometheus.yml").read_text().replace("/home/you/.ray/auth_token", str(token_file))
    (directory / "prometheus.yml").write_text(config)
    port = find_free_port()

    def query_metrics():
        rows = query_prometheus(port, '{run="m", stage=""}')
        return {row["metric"]["__name__"]: float(row["value"][1]) for row in rows}

    flags = (
        f"--config.file={directory}/prometheus.yml",
        f"--storage.tsdb.path={directory}/data",
        f"--web.listen-address=127.0.0.1:{port}",
    )
    with subprocess.Popen(["prometheus", *flags], stderr=subprocess.DEVNULL) as server:
        try:
            expected = {f"ray_kgrl_{metric}" for metric in METRICS_WITHOUT_TEXT if not metric.startswith("reranker_")}
            wait_until(lambda: query_metrics().keys() == expected, 90)  # The run never reaches the reranker.
            epoch = query_metrics()["ray_kgrl_epoch"]
            wait_until(lambda: query_metrics()["ray_kgrl_epoch"] > epoch, 60)
            assert query_metrics()["ray_kgrl_valid_mrr"] in [
                metrics.get("valid_mrr") for metrics in read_checkpoint_history(directory / "m")
            ]
        finally:
            server.terminate()


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("prometheus"), reason="needs prometheus")
def test_monitor_has_data_for_every_query_of_the_grafana_dashboard(running_job, tmp_path):
    _, _, token_file = running_job
    port = find_free_port()
    options = "--prometheus-port", port, "--grafana-port", find_free_port()
    panels = json.loads(DASHBOARD_FILE.read_text())["panels"]
    expressions = [target["expr"].replace("$run", "m") for panel in panels for target in panel["targets"]]
    with start_command(tmp_path, "monitor", *options, RAY_AUTH_TOKEN_PATH=str(token_file)) as monitor:
        wait_until(lambda: all(query_prometheus(port, expression) for expression in expressions), 90)
        progress = {row["metric"]["stage"]: float(row["value"][1]) for row in query_prometheus(port, expressions[0])}
        assert progress["kge"] == 1
        assert 0 < progress["policy"] < 1
        assert progress["reranker"] == 0
        monitor.process.terminate()
        monitor.wait_until_exit(130)
        assert not monitor.list_processes()


def write_fake_server(path, script):
    path.parent.mkdir(exist_ok=True)
    path.write_text(f"#!/bin/sh\n{script}\n")
    path.chmod(0o755)


def test_monitor_provisions_grafana_on_loopback_and_reports_its_exit(tmp_path):
    write_fake_server(tmp_path / "bin" / "prometheus", "exec sleep 60")
    script = f'env > {tmp_path}/variables; cp -r "$GF_PATHS_PROVISIONING/.." {tmp_path}/copy; echo "$@"; exit 3'
    write_fake_server(tmp_path / "bin" / "grafana", script)
    port = find_free_port()
    options = "--prometheus-port", port, "--grafana-port", find_free_port()
    result = run_command("monitor", *options, env=os.environ | {"PATH": f"{tmp_path}/bin:{os.environ['PATH']}"})
    assert result.returncode == 1
    assert "Grafana exited with status 3" in result.stderr
    assert f"server --homepath={tmp_path}/share/grafana" in result.stderr
    assert "GF_SERVER_HTTP_ADDR=127.0.0.1" in (tmp_path / "variables").read_text().splitlines()
    [source] = json.loads((tmp_path / "copy/provisioning/datasources/kgrl.yml").read_text())["datasources"]
    assert source["url"] == f"http://127.0.0.1:{port}"
    assert (tmp_path / "copy" / "dashboards" / DASHBOARD_FILE.name).read_text() == DASHBOARD_FILE.read_text()


def test_monitor_names_a_missing_prometheus_and_a_used_port(tmp_path):
    environment = os.environ | {"PATH": str(tmp_path)}
    assert "no `prometheus` on the PATH" in run_command("monitor", env=environment).stderr
    write_fake_server(tmp_path / "prometheus", "")
    with socket.create_server(("127.0.0.1", 0)) as server:
        result = run_command("monitor", "--prometheus-port", server.getsockname()[1], env=environment)
    assert "Choose another with --prometheus-port" in result.stderr


def test_copy_scrape_targets_ignores_another_users_file(tmp_path, monkeypatch):
    source = tmp_path / "source.json"
    destination = tmp_path / "destination.json"
    source.write_text('[{"targets": ["127.0.0.1:1"]}]')
    copy_scrape_targets(source, destination)
    assert destination.read_text() == source.read_text()
    monkeypatch.setattr(os, "getuid", lambda: source.stat().st_uid + 1)
    copy_scrape_targets(source, destination)
    assert destination.read_text() == "[]"
