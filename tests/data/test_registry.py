import hashlib
import io
import json
import logging
import re
import subprocess
import sys
import tarfile
import threading
import time
import tomllib
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import tomli_w
from graphs import EXTERNAL_DATA_DIRECTORY

from kgrl.data import dataset_folder, read, read_facts
from kgrl.data.registry import catalog
from kgrl.errors import KgrlError

BENCHMARK_DIRECTORY = EXTERNAL_DATA_DIRECTORY / "data"
PUBLISHED_CATALOG = catalog.CATALOG_PATH.read_text()
DATASET_NAMES = ["fb15k-237", "wn18rr", "nell-995", "dbp-5l-en", "yago39k", "umls", "kinship", "codex-s", "codex-m"]

IDS = {"entities": ["007", "Zürich", "new_york", "unused"], "relations": ["idle", "lies_in", "near"]}
FACTS = {
    "train": [("007", "lies_in", "Zürich"), ("new_york", "near", "Zürich")],
    "valid": [("007", "near", "new_york")],
    "test": [("Zürich", "near", "007")],
    "extra/test_3992": [("Zürich", "near", "007"), ("new_york", "near", "007")],
    "extra/valid_negatives": [("Zürich", "lies_in", "007")],
    "extra/test_negatives": [("Zürich", "lies_in", "new_york")],
}


def encode_rows(rows, separator="\t"):
    return "".join(separator.join(map(str, row)) + "\r\n" for row in rows).encode()


def make_archive(members):
    """Return a tar.gz of `members`, in which bytes are regular files and paths are symbolic links."""
    content = io.BytesIO()
    with tarfile.open(fileobj=content, mode="w:gz") as tar:
        for name, member in members.items():
            info = tarfile.TarInfo(name)
            if isinstance(member, Path):
                info.type = tarfile.SYMTYPE
                info.linkname = str(member)
                member = b""
            info.size = len(member)
            tar.addfile(info, io.BytesIO(member))
    return content.getvalue()


SPLIT_FILES = {f"{split}.txt": encode_rows(FACTS[split]) for split in ("train", "valid", "test")}


def make_source_file(role, layout):
    ids = IDS.get(role, [])
    facts = FACTS.get(role, [])
    indexed_facts = [
        (IDS["entities"].index(h), IDS["relations"].index(r), IDS["entities"].index(t)) for h, r, t in facts
    ]
    return {
        "tar": make_archive(SPLIT_FILES),
        "facts": encode_rows(facts),
        "listed-ids": encode_rows([id_] for id_ in ids),
        "numbered-facts": encode_rows(indexed_facts),
        "openke-ids": encode_rows([[len(ids)], *((id_, ids.index(id_)) for id_ in reversed(ids))]),
        "openke-facts": encode_rows([[len(facts)], *((h, t, r) for h, r, t in indexed_facts)], " "),
        "names": encode_rows((id_, f"{id_}, Jr") for id_ in ids),
        "glosses": encode_rows((id_, f'the {id_}, one, or two; "an example"') for id_ in ids),
        "json": json.dumps({id_: {"label": f'"{id_}"', "description": "two\n\tlines"} for id_ in ids}).encode(),
    }[layout]


class FileRequestHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(self.path)
        time.sleep(self.server.delay_seconds)
        if (content := self.server.files.get(self.path)) is None:
            self.send_error(404)
            return
        self.send_response(200)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content[: self.server.max_response_bytes])

    def log_message(self, *_):
        pass


class CatalogServer(ThreadingHTTPServer):
    """Serves a small file for each source, and writes a catalog to `catalog_path` with only this server's URLs."""

    def __init__(self, catalog_path):
        super().__init__(("127.0.0.1", 0), FileRequestHandler)
        self.catalog_path = catalog_path
        self.files = {}
        self.requests = []
        self.delay_seconds = 0
        self.max_response_bytes = None
        self.tables = tomllib.loads(PUBLISHED_CATALOG)
        for name, table in self.tables.items():
            for source in table["sources"]:
                self._register_source(name, source, make_source_file(source["role"], source["layout"]))
        self.catalog_path.write_text(tomli_w.dumps(self.tables))

    def replace_source(self, name, content, checksum=None):
        """Replace a data set's first source."""
        self._register_source(name, self.tables[name]["sources"][0], content, checksum)
        self.catalog_path.write_text(tomli_w.dumps(self.tables))

    def _register_source(self, name, source, content, checksum=None):
        path = f"/{name}/{source['role']}"
        self.files[path] = content
        hashes = {
            "sha256": hashlib.sha256(content),
            "git-blob": hashlib.sha1(f"blob {len(content)}\0".encode() + content),
        }
        algorithm = source["checksum"].partition(":")[0]
        source["url"] = f"http://127.0.0.1:{self.server_port}{path}"
        source["checksum"] = checksum or f"{algorithm}:{hashes[algorithm].hexdigest()}"


@pytest.fixture(autouse=True)
def server(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("KGRL_DATA", str(tmp_path / "datasets"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(catalog, "CATALOG_PATH", tmp_path / "catalog.toml")
    with CatalogServer(catalog.CATALOG_PATH) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def start_python(code):
    """Start a Python subprocess that runs `code` with the test's catalog."""
    setup = (
        "import pathlib, sys; from kgrl.data import read; from kgrl.data.registry import catalog; "
        "catalog.CATALOG_PATH = pathlib.Path(sys.argv[1])"
    )
    return subprocess.Popen([sys.executable, "-c", f"{setup}\n{code}", str(catalog.CATALOG_PATH)])


def list_cached_datasets():
    return [path.name for path in Path("datasets").glob("*") if path.suffix != ".lock"]


def test_catalog_pins_commit_and_checksum_of_every_source():
    tables = tomllib.loads(PUBLISHED_CATALOG)
    assert list(tables) == DATASET_NAMES
    for source in (source for table in tables.values() for source in table["sources"]):
        assert re.fullmatch(r"https://.+/[0-9a-f]{40}/.+", source["url"])
        assert re.fullmatch(r"sha256:[0-9a-f]{64}|git-blob:[0-9a-f]{40}", source["checksum"])


@pytest.mark.parametrize("name", DATASET_NAMES)
def test_conversion_returns_same_facts_and_no_unused_ids_for_every_layout(name, caplog):
    dataset = read(name)
    assert (dataset.entities.ids, dataset.relations.ids) == (["007", "Zürich", "new_york"], ["lies_in", "near"])
    for split in ("train", "valid", "test"):
        assert read_facts(dataset_folder(name) / f"{split}.tsv") == FACTS[split]
    assert all(record.levelno < logging.WARNING for record in caplog.records)


@pytest.mark.parametrize(
    ("name", "expected_entity", "expected_relation"),
    [
        ("fb15k-237", ("new_york, Jr", ""), "lies in"),
        ("wn18rr", ("the new_york", 'one, or two; "an example"'), "lies in"),
        ("nell-995", ("new york", ""), "lies_in"),
        ("codex-s", ('"new_york"', "two lines"), '"lies_in"'),
        ("kinship", ("new_york", ""), "lies_in"),
    ],
)
def test_conversion_takes_names_from_source_or_ids(name, expected_entity, expected_relation):
    dataset = read(name)
    assert (dataset.entities.names[2], dataset.entities.descriptions[2]) == expected_entity
    assert dataset.relations.names[0] == expected_relation


@pytest.mark.parametrize("name", ["codex-s", "codex-m"])
def test_conversion_keeps_codex_negatives(name):
    for role in ("extra/valid_negatives", "extra/test_negatives"):
        assert read_facts(dataset_folder(name) / f"{role}.tsv") == FACTS[role]


def test_read_downloads_once_and_logs_credit(server, caplog):
    caplog.set_level(logging.INFO)
    for data in ("kinship", "Kinship", [Path("KINSHIP")]):
        assert len(read(data).train) == 2
    assert server.requests == ["/kinship/splits"]
    (message,) = caplog.messages
    assert re.match(r"Downloading kinship from 127\.0\.0\.1.* by Kok and Domingos", message)


@pytest.mark.skipif(sys.platform != "linux", reason="other systems have other cache directories")
def test_dataset_folder_defaults_to_user_cache(tmp_path, monkeypatch):
    monkeypatch.delenv("KGRL_DATA")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    assert dataset_folder("umls") == tmp_path / "cache/kgrl/data/umls"


@pytest.mark.skipif(sys.platform != "linux", reason="other systems have other cache directories")
def test_dataset_folder_falls_back_to_temporary_directory_under_read_only_home(tmp_path, monkeypatch, server):
    Path("file").touch()
    Path("tmp").mkdir()
    monkeypatch.delenv("KGRL_DATA")
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.setenv("HOME", str(tmp_path / "file" / "home"))
    monkeypatch.setenv("TMPDIR", str(tmp_path / "tmp"))
    assert start_python("assert len(read('umls').train) == len(read('umls').train) > 0").wait() == 0
    assert server.requests == ["/umls/splits", "/umls/entities"]
    assert list(Path("tmp").iterdir()) == []


@pytest.mark.skipif(sys.platform != "linux", reason="other systems have other cache directories")
def test_dataset_folder_uses_copy_in_read_only_cache(tmp_path, monkeypatch, server):
    monkeypatch.delenv("KGRL_DATA")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    expected = dataset_folder("umls")
    monkeypatch.setattr("kgrl.directories.is_writable", lambda _: False)
    assert dataset_folder("umls") == expected
    assert server.requests == ["/umls/splits", "/umls/entities"]


def test_cached_dataset_needs_no_network_writes_or_pooch(server):
    Path("datasets/umls").mkdir(parents=True)
    Path("datasets/umls/train.txt").write_text("a\tr\tb\n")
    mtime_before = Path("datasets").stat().st_mtime_ns
    assert start_python("assert read('umls').entities.ids == ['a', 'b']; assert 'pooch' not in sys.modules").wait() == 0
    assert not server.requests
    assert Path("datasets").stat().st_mtime_ns == mtime_before


def test_existing_path_takes_precedence_over_dataset_name(server):
    Path("umls").write_text("a\tr\tb\n")
    Path("wn18rr").mkdir()
    Path("wn18rr/train.tsv").write_text("a\tr\tb\n")
    assert read("umls").entities.ids == read("wn18rr").entities.ids == ["a", "b"]
    assert not server.requests


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("fb15k237", 'No file, directory or data set "fb15k237". Did you mean "fb15k-237"?'),
        ("CoDEx_S", 'No file, directory or data set "CoDEx_S". Did you mean "codex-s"?'),
        ("kinships", 'No file or directory "kinships". Did you mean "kinships2"?'),
        ("nothing.tsv", 'No file or directory "nothing.tsv".'),
        ("umls.tsv", 'No file or directory "umls.tsv".'),
        ("./umls", 'No file or directory "umls".'),
        (["kinships2", "umls"], '"umls" is a data set, which cannot be combined with other data. Pass it alone.'),
    ],
)
def test_read_rejects_invalid_name_without_download(server, data, message):
    Path("kinships2").write_text("a\tr\tb\n")
    with pytest.raises(KgrlError) as error:
        read(data)
    assert str(error.value) == message
    assert not server.requests


def test_dataset_folder_lists_names_for_unknown_name():
    with pytest.raises(KgrlError, match=r'Did you mean "wn18rr"\? The names are fb15k-237, wn18rr'):
        dataset_folder("wn18")


@pytest.mark.parametrize(
    ("path", "algorithm"), [("/codex-s/relations", "sha256"), ("/codex-s/entities", "git-blob")], ids=["sha256", "blob"]
)
def test_download_rejects_checksum_mismatch_and_writes_nothing(server, path, algorithm):
    original = server.files[path]
    server.files[path] = b"{}"
    with pytest.raises(KgrlError, match=f"{path} has the checksum {algorithm}:.*try again"):
        read("codex-s")
    assert list_cached_datasets() == []
    server.files[path] = original
    assert len(read("codex-s").train) == 2


def test_blob_checksum_matches_git(server):
    server.replace_source("codex-s", b"a\tr\tb\n", "git-blob:eb365133a3b6c6ae45e81b5653f5361354170ccb")
    assert read_facts(dataset_folder("codex-s") / "train.tsv") == [("a", "r", "b")]


def test_download_writes_nothing_when_truncated(server):
    server.max_response_bytes = 20
    with pytest.raises(KgrlError, match="try again"):
        read("umls")
    assert list_cached_datasets() == []


def test_download_reports_http_status(server):
    del server.files["/umls/entities"]
    with pytest.raises(KgrlError, match="/umls/entities: the server returned HTTP 404"):
        read("umls")
    assert list_cached_datasets() == []


def test_download_suggests_manual_copy_when_offline(server):
    server.shutdown()
    server.server_close()
    with pytest.raises(KgrlError, match=r"Check the network.*copy the directory umls .*datasets.umls"):
        read("umls")


def test_download_leaves_no_partial_dataset_after_crash():
    assert start_python("import os; os.fsync = lambda _: os._exit(9); read('umls')").wait() == 9
    assert "umls" not in list_cached_datasets()
    assert len(read("umls").test) == 1
    assert list_cached_datasets() == ["umls"]


def test_download_runs_once_for_concurrent_processes(server):
    server.delay_seconds = 1
    processes = [start_python("assert len(read('kinship').test) == 1") for _ in range(2)]
    assert [process.wait() for process in processes] == [0, 0]
    assert server.requests == ["/kinship/splits"]


def test_conversion_never_writes_archive_paths(server, tmp_path):
    server.replace_source("kinship", make_archive(SPLIT_FILES | {"../escaped": b"!", str(tmp_path / "escaped"): b"!"}))
    assert len(read("kinship").train) == 2
    assert not list(tmp_path.rglob("escaped"))


def test_conversion_rejects_archive_symlink(server, tmp_path):
    (tmp_path / "private").write_text("a\tr\tb\n")
    server.replace_source("kinship", make_archive(SPLIT_FILES | {"test.txt": tmp_path / "private"}))
    with pytest.raises(KgrlError, match=r"test\.txt is not a regular file"):
        read("kinship")
    assert list_cached_datasets() == []


def test_download_does_not_replace_unrelated_directory(server):
    Path("datasets/umls").mkdir(parents=True)
    Path("datasets/umls/notes.md").write_text("mine")
    with pytest.raises(KgrlError, match=r"is not a data directory.*Move it away"):
        read("umls")
    assert not server.requests
    Path("datasets/umls/notes.md").unlink()
    assert len(read("umls").train) == 2


def test_dataset_folder_reports_unwritable_cache_before_download(server):
    Path("datasets").write_text("a file")
    with pytest.raises(KgrlError, match="Set KGRL_DATA"):
        read("umls")
    assert not server.requests


@pytest.mark.skipif(not (BENCHMARK_DIRECTORY / "downloads").is_dir(), reason="needs the published archives")
@pytest.mark.parametrize("name", ["wn18rr", "umls", "kinship"])
def test_published_archive_matches_checksum_and_benchmark_facts(server, name):
    source = tomllib.loads(PUBLISHED_CATALOG)[name]["sources"][0]
    server.replace_source(
        name, (BENCHMARK_DIRECTORY / "downloads" / Path(source["url"]).name).read_bytes(), source["checksum"]
    )
    for split in ("train", "valid", "test"):
        assert read_facts(dataset_folder(name) / f"{split}.tsv") == read_facts(
            BENCHMARK_DIRECTORY / name / f"{split}.tsv.gz"
        )
