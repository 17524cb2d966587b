"""Tests of downloading and pinning the text model, against a mock hub on loopback."""

import hashlib
import os
import shutil
import socket
import subprocess
import sys
import threading
import time
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
import torch
from graphs import SMOKE_SETTINGS, build_text_features, make_synthetic_facts
from huggingface_hub import constants
from safetensors.torch import load_file, save_file

import kgrl
from kgrl.errors import KgrlError
from kgrl.nn.text_encoder import encode_texts
from kgrl.recipe import Recipe
from kgrl.trainers.pipeline import Pipeline
from kgrl.trainers.warm_start import WarmStart

NAME = "kgrl-tests/tiny-bert"
OLD_COMMIT = "a" * 40
NEW_COMMIT = "b" * 40
TEXTS = ["lives in town", "knows"]
TEXT_SETTINGS = {"text": True, "text_width": 10, "reader_updates": 1, "matcher_updates": 1, "lessons": 2}
NEW_FACTS = [("knows town", "lives_in", "lies in town")]


class HubHandler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.send_file_headers()

    def do_GET(self):
        self.wfile.write(self.send_file_headers())

    def send_file_headers(self):
        """Send the status and the headers, and return the body."""
        hub = self.server
        hub.requests.append(self.path)
        revision, _, file_name = self.path.removeprefix(f"/{NAME}/resolve/").partition("/")
        commit = hub.main if revision == "main" else revision
        is_served = commit in hub.commits and (revision == "main" or hub.serves_commits)
        if is_served:
            time.sleep(hub.first_request_delay)
            hub.first_request_delay = 0
        exists = is_served and (hub.commits[commit] / file_name).is_file()
        body = (hub.commits[commit] / file_name).read_bytes() if exists else b""
        self.send_response(hub.forced_status or (200 if exists else 404))
        if is_served:
            self.send_header("X-Repo-Commit", commit)
        if not exists:
            self.send_header("X-Error-Code", "EntryNotFound")
        self.send_header("ETag", f'"{hashlib.sha256(body).hexdigest()}"')
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        return body

    def log_message(self, *_):
        pass


class MockHub(ThreadingHTTPServer):
    def __init__(self, commits):
        super().__init__(("127.0.0.1", 0), HubHandler)
        self.commits = commits
        self.main = OLD_COMMIT
        self.serves_commits = True
        self.first_request_delay = 0
        self.forced_status = None
        self.requests = []


def set_endpoint(monkeypatch, port, host="127.0.0.1"):
    """Set HF_ENDPOINT for subprocesses, and the constants that this process has already derived from it."""
    endpoint = f"http://{host}:{port}"
    monkeypatch.setenv("HF_ENDPOINT", endpoint)
    monkeypatch.setattr(constants, "ENDPOINT", endpoint)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", endpoint + "/{repo_id}/resolve/{revision}/{filename}")
    monkeypatch.setattr("huggingface_hub.hf_api.api.endpoint", endpoint)
    monkeypatch.setattr("transformers.utils.hub._hf_api", None, raising=False)


@pytest.fixture(scope="module")
def changed_bert(tiny_bert, tmp_path_factory):
    """A copy of `tiny_bert` with other weights."""
    directory = shutil.copytree(tiny_bert, tmp_path_factory.mktemp("changed") / "bert")
    weights = load_file(tiny_bert / "model.safetensors")
    save_file({name: value.flip(0) for name, value in weights.items()}, directory / "model.safetensors")
    return directory


@pytest.fixture(autouse=True)
def hub(tiny_bert, changed_bert, tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1,localhost")
    monkeypatch.setenv("HF_HUB_OFFLINE", "0")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_XET_CACHE", str(tmp_path / "xet"))
    monkeypatch.setattr(constants, "AGENT_HARNESSES_PATH", str(tmp_path / "agents.json"), raising=False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 1_000_000)
    with MockHub({OLD_COMMIT: tiny_bert, NEW_COMMIT: changed_bert}) as hub:
        set_endpoint(monkeypatch, hub.server_port)
        threading.Thread(target=hub.serve_forever, args=[0.01], daemon=True).start()
        yield hub
        hub.shutdown()


@pytest.fixture
def short_timeout(monkeypatch):
    monkeypatch.setattr("kgrl.nn.text_model.HUB_TIMEOUT_SECONDS", 2.0)


def move_main(hub):
    """Move `main` to NEW_COMMIT on the hub and in the cache."""
    hub.main = NEW_COMMIT
    shutil.rmtree(constants.HF_HUB_CACHE)
    encode_texts(NAME, TEXTS)


def assert_fails_quickly(pattern, text_model=NAME):
    start_time = time.monotonic()
    with pytest.raises(KgrlError, match=f"(?s){pattern}.*--set text_model=none"):
        encode_texts(text_model, TEXTS)
    assert time.monotonic() - start_time < 8


def test_encode_texts_fails_quickly_on_a_refused_connection(monkeypatch):
    with socket.socket() as bound_socket:
        bound_socket.bind(("127.0.0.1", 0))
        set_endpoint(monkeypatch, bound_socket.getsockname()[1])
        assert_fails_quickly("is unreachable.*Check the network")


@pytest.mark.parametrize("delay", [0, 60])
def test_encode_texts_fails_quickly_on_a_failed_name_lookup(hub, monkeypatch, short_timeout, delay):
    finished = threading.Event()

    def fail_lookup(*_, **__):
        finished.wait(delay)
        raise socket.gaierror(socket.EAI_AGAIN, "Temporary failure in name resolution")

    set_endpoint(monkeypatch, hub.server_port, "localhost")
    monkeypatch.setattr(socket, "getaddrinfo", fail_lookup)
    try:
        assert_fails_quickly("is unreachable.*Check the network")
    finally:
        finished.set()


def test_encode_texts_fails_quickly_on_a_server_that_never_answers(monkeypatch, short_timeout):
    with socket.create_server(("127.0.0.1", 0)) as unresponsive_server:
        set_endpoint(monkeypatch, unresponsive_server.getsockname()[1])
        assert_fails_quickly("no answer in 2 s.*Check the network")


def test_encode_texts_fails_quickly_on_an_http_error(hub):
    assert_fails_quickly("answered 404 for revision v9. Check the name", f"{NAME}@v9")
    hub.forced_status = 503
    assert_fails_quickly("answered 503.*Try again later")


def test_encode_texts_waits_for_a_reachable_hub_that_is_slow(hub, tiny_bert, short_timeout):
    hub.first_request_delay = 3
    assert torch.equal(encode_texts(NAME, TEXTS), encode_texts(str(tiny_bert), TEXTS))


def test_encode_texts_loads_a_cached_sharded_model_without_a_request(hub, tiny_bert, tmp_path):
    from transformers import AutoModel

    directory = tmp_path / "cache" / "models--kgrl-tests--tiny-bert" / "snapshots" / OLD_COMMIT
    shutil.copytree(tiny_bert, directory, ignore=shutil.ignore_patterns("model.*"))
    AutoModel.from_pretrained(tiny_bert).save_pretrained(directory, max_shard_size="2KB")
    assert torch.equal(encode_texts(f"{NAME}@{OLD_COMMIT}", TEXTS), encode_texts(str(tiny_bert), TEXTS))
    assert hub.requests == []


def test_encode_texts_loads_a_cached_model_without_a_request(hub, monkeypatch):
    expected = encode_texts(NAME, TEXTS)
    hub.requests.clear()
    monkeypatch.setattr("kgrl.directories.is_writable", lambda _: False)
    assert torch.equal(encode_texts(NAME, TEXTS), expected)
    assert torch.equal(encode_texts(f"{NAME}@{OLD_COMMIT}", TEXTS), expected)
    assert hub.requests == []


def test_encode_texts_downloads_a_pinned_commit_from_a_mirror_that_serves_only_main(hub, changed_bert):
    hub.serves_commits = False
    hub.main = NEW_COMMIT
    assert torch.equal(encode_texts(f"{NAME}@{NEW_COMMIT}", TEXTS), encode_texts(str(changed_bert), TEXTS))
    assert_fails_quickly(f"answered 404 for revision {OLD_COMMIT}", f"{NAME}@{OLD_COMMIT}")


def test_encode_texts_downloads_under_a_read_only_home_and_leaves_no_temporary_files(tmp_path):
    (tmp_path / "file").touch()
    (tmp_path / "tmp").mkdir()
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("HF_", "HUGG", "XDG_"))}
    environment |= {
        "HF_ENDPOINT": constants.ENDPOINT,
        "HOME": str(tmp_path / "file" / "home"),
        "TMPDIR": str(tmp_path / "tmp"),
    }
    environment.pop("TORCHINDUCTOR_CACHE_DIR", None)
    code = f"""
from kgrl.nn.text_encoder import encode_texts
encode_texts({NAME!r}, ['knows'])
encode_texts({NAME!r}, ['town'])"""
    result = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr
    assert result.stderr.count("downloaded to a temporary directory") == 1
    assert list((tmp_path / "tmp").iterdir()) == []


def test_encode_texts_reports_a_configured_cache_that_is_read_only(tmp_path, monkeypatch):
    (tmp_path / "cache").touch()
    monkeypatch.setenv("HF_HUB_CACHE", constants.HF_HUB_CACHE)
    assert_fails_quickly("Set HF_HUB_CACHE to a writable")


def test_pipeline_import_does_not_import_transformers():
    code = "import sys, kgrl.trainers.pipeline; assert 'transformers' not in sys.modules"
    assert subprocess.run([sys.executable, "-c", code], timeout=300).returncode == 0


def test_recipe_for_warm_start_keeps_the_pinned_revision():
    recipe = Recipe.load().with_overrides({"text_model": f"{NAME}@{OLD_COMMIT}"})
    assert recipe.for_warm_start({"text_model": NAME}).text_model == recipe.text_model
    with pytest.raises(KgrlError, match="cannot change text_model"):
        recipe.for_warm_start({"text_model": f"{NAME}@{NEW_COMMIT}"})


def test_saved_model_encodes_new_text_with_pinned_revision(ray_runtime, hub, synthetic_dataset_directory, tmp_path):
    settings = SMOKE_SETTINGS | TEXT_SETTINGS | {"text_model": NAME}
    kgrl.train(synthetic_dataset_directory, tmp_path / "model", settings=settings, device="cpu")
    model = kgrl.load(tmp_path / "model")
    expected = model.add(NEW_FACTS).bundle.components["text"]["entities"]
    move_main(hub)
    assert np.array_equal(model.add(NEW_FACTS).bundle.components["text"]["entities"], expected)

    text_features = build_text_features(Pipeline(model.dataset), Recipe.load(tmp_path / "model" / "recipe.toml"))
    assert np.array_equal(text_features.entities, model.bundle.components["text"]["entities"])

    # A model that was saved without a revision follows `main`, which is also the control for the assertions above.
    unpinned = type(model)(replace(model.bundle, recipe=model.recipe.with_overrides({"text_model": NAME})))
    assert not np.array_equal(unpinned.add(NEW_FACTS).bundle.components["text"]["entities"], expected)

    # A warm start encodes nothing: it needs no text model, and must not claim a revision that it did not use.
    shutil.rmtree(constants.HF_HUB_CACHE)
    hub.requests.clear()
    for source_model in (model, unpinned):
        pipeline = Pipeline(source_model.dataset, warm_start=WarmStart.from_bundle(source_model.bundle))
        assert pipeline.build_inputs(source_model.recipe).recipe.text_model == source_model.recipe.text_model
    assert hub.requests == []


def test_train_resumes_with_the_pinned_revision(ray_runtime, hub, synthetic_dataset_directory, tmp_path):
    def interrupt_training(progress):
        if progress.phase == "embedding":
            raise KeyboardInterrupt

    options = {"settings": SMOKE_SETTINGS | TEXT_SETTINGS | {"text_model": NAME}, "device": "cpu"}
    with pytest.raises(KeyboardInterrupt):
        kgrl.train(synthetic_dataset_directory, tmp_path / "model", on_progress=interrupt_training, **options)
    move_main(hub)
    model = kgrl.train(synthetic_dataset_directory, tmp_path / "model", resume=True, **options)
    assert model.recipe.text_model == f"{NAME}@{OLD_COMMIT}"
    expected = build_text_features(Pipeline(model.dataset), model.recipe).entities
    assert np.array_equal(model.bundle.components["text"]["entities"], expected)


def test_encode_texts_refuses_a_pinned_directory_whose_weights_changed(tiny_bert, changed_bert, tmp_path):
    directory = shutil.copytree(tiny_bert, tmp_path / "bert@2")
    recipe = Recipe.load().with_overrides(SMOKE_SETTINGS | {"text_model": str(directory), "scorer_updates": 0})
    pinned_name = Pipeline(kgrl.read(make_synthetic_facts()[0])).build_inputs(recipe).recipe.text_model
    (directory / "README.md").write_text("Not a part of the model.")
    assert torch.equal(encode_texts(pinned_name, TEXTS), encode_texts(str(tiny_bert), TEXTS))
    shutil.copy(changed_bert / "model.safetensors", directory)
    with pytest.raises(KgrlError, match=r"have changed.*Restore them"):
        encode_texts(pinned_name, TEXTS)
    shutil.rmtree(directory)
    with pytest.raises(KgrlError, match="there is no directory"):
        encode_texts(pinned_name, TEXTS)
