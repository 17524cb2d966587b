"""`kgrl serve` over real HTTP: one server for the module, under strace of its network calls."""

import asyncio
import inspect
import json
import os
import random
import re
import shutil
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from http.client import HTTPConnection
from pathlib import Path
from typing import NamedTuple
from unittest.mock import Mock

import pytest
import ray
from processes import ManagedProcess, start_command, wait_until
from pytest import approx
from ray import serve
from test_local_run import parse_addresses

import kgrl
from kgrl.errors import KgrlError
from kgrl.graph import rule_counts
from kgrl.inference.decoding import IndexDecoder
from kgrl.model import Model
from kgrl.trainers.serving import build_application, build_batch_handler, open_server
from kgrl.trainers.serving_http import MAX_BODY_BYTES
from kgrl.trainers.serving_requests import (
    MAX_CANDIDATES,
    MAX_NAME_LENGTH,
    MAX_NAMES,
    MAX_PAIRS,
    MAX_TOP,
    REQUEST_TYPES,
    answer_batch,
)
from kgrl.trainers.session import check_port

STORED_MODEL = Path(__file__).parents[1] / "models" / "format-3"
QUERY = {"entity": "person10", "relation": "citizen_of"}
FACT = {"head": "person10", "relation": "citizen_of", "tail": "country10"}
TRIPLE = list(FACT.values())


class Server(NamedTuple):
    command: ManagedProcess
    port: int
    trace_file: Path

    def send_request(self, endpoint, body, headers=None, method="POST"):
        """Return the status code and the parsed response. A dict is sent as JSON, and an iterator in chunks."""
        with closing(HTTPConnection("127.0.0.1", self.port, timeout=120)) as connection:
            content = json.dumps(body) if isinstance(body, dict) else body
            connection.request(method, f"/{endpoint}", content, headers or {})
            response = connection.getresponse()
            assert response.getheader("Content-Type") == "application/json"
            assert response.getheader("Access-Control-Allow-Origin") is None
            return response.status, json.loads(response.read())


@pytest.fixture(scope="module")
def model_directory(tmp_path_factory):
    """The stored model, with a type for each entity."""
    model = kgrl.load(STORED_MODEL)
    ids = model.dataset.entities.ids
    directory = tmp_path_factory.mktemp("serving") / "model"
    model.add(entities={"id": ids, "type": [id_.rstrip("0123456789") for id_ in ids]}).save(directory)
    return directory


@pytest.fixture(scope="module")
def model(model_directory):
    return kgrl.load(model_directory)


@pytest.fixture(scope="module")
def server(model_directory):
    directory = model_directory.parent
    trace_file = directory / "trace"
    # Unset the variables that this process's own Ray has set.
    prefix = ["env", *(argument for name in os.environ if name.startswith("RAY_") for argument in ("-u", name))]
    if shutil.which("strace"):
        calls = "trace=connect,sendto,sendmsg,sendmmsg,bind"
        prefix += ["strace", "-f", "--seccomp-bpf", "-qq", "-s", "0", "-e", calls, "-o", trace_file]
    with start_command(directory, "serve", model_directory, "--port", 0, prefix=prefix) as command:
        wait_until(lambda: "authentication" in command.log.read_text() or command.process.poll() is not None, 400)
        assert command.process.poll() is None, command.log.read_text()
        yield Server(command, int(re.search(r"http://127\.0\.0\.1:(\d+)", command.log.read_text())[1]), trace_file)


def parse_approximately(text):
    """Parse JSON for comparison. The batch that a query is in changes the rounding of its floats."""
    return json.loads(text, parse_float=lambda number: approx(float(number), abs=1e-4))


def compute_expected(model, endpoint, body):
    """Return the response that `body` should get, from `model` alone."""
    try:
        result = getattr(model, endpoint)(**body)
    except KgrlError as error:
        return 400, str(error)
    if endpoint == "score":
        return 200, [parse_approximately(row.to_json()) for row in result]
    return 200, parse_approximately(result.to_json())


def parse_request(endpoint, body):
    return REQUEST_TYPES[endpoint].model_validate_json(json.dumps(body))


def test_responses_equal_command_json(server, model_directory, run_cli, tmp_path):
    pairs = [TRIPLE, ["person11", "", "country11"], ["nobody", "citizen_of", "country1"]]
    (tmp_path / "pairs.tsv").write_text("".join("\t".join(pair) + "\n" for pair in pairs))
    answers = run_cli("ask", model_directory, *QUERY.values(), "--json")
    explanation = run_cli("why", model_directory, *TRIPLE, "--json")
    scores = run_cli("score", model_directory, tmp_path / "pairs.tsv", "--json").splitlines()
    assert json.loads(answers)["answers"][0]["entity"] == "country10"
    assert server.send_request("ask", QUERY) == (200, parse_approximately(answers))
    assert server.send_request("why", FACT) == (200, parse_approximately(explanation))
    assert server.send_request("score", {"pairs": pairs}) == (200, list(map(parse_approximately, scores)))


@pytest.mark.parametrize(
    ("endpoint", "options"),
    [
        ("ask", {"top": 2}),
        ("ask", {"heads": True}),
        ("ask", {"avoid": "lives_in"}),
        ("ask", {"types": ["city"]}),
        ("ask", {"candidates": ["country3", "country4"]}),
        ("ask", {"via": ["person"]}),
        ("ask", {"max_degree": 2}),
        ("why", {"heads": True}),
        ("why", {"avoid": ["lives_in", "knows"]}),
        ("why", {"via": "person"}),
        ("score", {"max_degree": 2}),
    ],
    ids=str,
)
def test_options_reach_model(server, model, endpoint, options):
    body = {"ask": QUERY, "why": FACT, "score": {"pairs": [TRIPLE]}}[endpoint]
    response = server.send_request(endpoint, body | options)
    assert response[0] == 200
    assert response == compute_expected(model, endpoint, body | options)
    assert response != server.send_request(endpoint, body)


@pytest.mark.parametrize("endpoint", REQUEST_TYPES)
def test_request_schema_has_every_model_parameter(endpoint):
    parameters = set(inspect.signature(getattr(Model, endpoint)).parameters)
    assert set(REQUEST_TYPES[endpoint].model_fields) == parameters - {"self", "layout", "on_progress"}


def test_concurrent_requests_get_their_own_responses(server, model):
    rng = random.Random(0)
    requests = []
    for index in range(60):
        person = rng.choice([f"person{index}"] * 4 + ["nobody"])
        options = rng.choice([{}, {}, {}, {"heads": True}, {"avoid": ["nothing"]}])
        pairs = [[person, "citizen_of", f"country{country}"] for country in range(rng.randint(1, 3))]
        bodies = {"ask": QUERY | {"entity": person}, "why": FACT | {"head": person}, "score": {"pairs": pairs}}
        endpoint = rng.choice(["ask", "ask", "why", "score", "score"])
        requests.append((endpoint, bodies[endpoint] | options))
    with ThreadPoolExecutor(32) as pool:
        responses = list(pool.map(lambda request: server.send_request(*request), requests))
    assert {status for status, _ in responses} == {200, 400}
    for request, (status, content) in zip(requests, responses, strict=True):
        assert (status, content if status == 200 else content["error"]) == compute_expected(model, *request)


@pytest.mark.parametrize(("batch_size", "expected_query_counts"), [(32, [3, 1]), (1, [1, 1, 1, 1])])
def test_batch_handler_makes_one_call_for_equal_options(model, monkeypatch, batch_size, expected_query_counts):
    query_counts = []

    def count_queries(queries, **options):
        query_counts.append(len(queries))
        return Model.ask_many(model, queries, **options)

    async def send_concurrently(bodies):
        handler = build_batch_handler(model, "ask", batch_size)
        return await asyncio.gather(*(handler(parse_request("ask", body)) for body in bodies))

    monkeypatch.setattr(model, "ask_many", count_queries)
    monkeypatch.setattr(serve, "get_replica_context", lambda: Mock(_deployment_config=Mock(max_ongoing_requests=32)))
    bodies = [QUERY, QUERY | {"top": 1}, QUERY | {"entity": "nobody"}, QUERY | {"top": 10, "avoid": []}]
    replies = asyncio.run(send_concurrently(bodies))
    assert query_counts == expected_query_counts
    assert [len(json.loads(reply.body)["answers"]) for reply in replies] == [10, 1, 0, 10]


def test_answer_batch_counts_rules_independently_of_batch_size(model_directory, monkeypatch):
    monkeypatch.setattr(rule_counts, "MAX_SMALL_GRAPH_EDGES", 0)
    efforts = set()
    decode_paths = IndexDecoder.decode_paths

    def record_effort(self, edges, selected, effort):
        efforts.add(effort)
        return decode_paths(self, edges, selected, effort)

    monkeypatch.setattr(IndexDecoder, "decode_paths", record_effort)
    model = kgrl.load(model_directory)
    queries = [(f"person{index}", "citizen_of") for index in (10, 11)]
    requests = [parse_request("ask", QUERY | {"entity": entity}) for entity, _ in queries]
    replies = [json.loads(reply.body) for reply in answer_batch(model, requests)]
    assert replies == [parse_approximately(answer_batch(model, [request])[0].body) for request in requests]
    assert efforts == {rule_counts.FULL_EFFORT}


def test_answer_batch_rejects_unknown_candidate(model):
    bodies = [QUERY | {"candidates": ["country3", name]} for name in ("contry4", "country4")]
    invalid, valid = answer_batch(model, [parse_request("ask", body) for body in bodies])
    assert (invalid.status_code, valid.status_code) == (400, 200)
    assert 'No entity "contry4"' in json.loads(invalid.body)["error"]


def test_answer_batch_confines_unexpected_exception_to_its_request(model, monkeypatch):
    def fail_on_person11(queries, **options):
        if ("person11", "citizen_of") in queries:
            raise IndexError("/a/server/path")
        return Model.ask_many(model, queries, **options)

    monkeypatch.setattr(model, "ask_many", fail_on_person11)
    replies = answer_batch(
        model, [parse_request("ask", QUERY | {"entity": f"person{index}"}) for index in (10, 11, 12)]
    )
    assert [reply.status_code for reply in replies] == [200, 500, 200]
    assert "IndexError" in replies[1].body
    assert "/a/server/path" not in replies[1].body


@pytest.mark.parametrize(
    "bad_pairs",
    [
        [["head", "relation", "tail"]],
        [["city1", "city2", "city3"]] * 5,
        [["", "", ""], [" ", None, "\n"]],
        [["#", "x"]],
    ],
    ids=["header", "entity as relation", "blank", "comment"],
)
def test_answer_batch_reads_score_rows_independently(model, bad_pairs):
    bad_request, good_request = (parse_request("score", {"pairs": pairs}) for pairs in (bad_pairs, [TRIPLE]))
    replies = answer_batch(model, [bad_request, good_request, bad_request])
    assert json.loads(replies[1].body) == compute_expected(model, "score", {"pairs": [TRIPLE]})[1]
    assert [row["status"] for row in json.loads(replies[0].body)] == ["error"] * len(bad_pairs)
    assert replies[0] == replies[2]


INVALID_REQUESTS = [
    ("ask", b"", "body: Invalid JSON"),
    ("ask", b'{"entity": ', "body: Invalid JSON"),
    ("ask", b"\xff\xfe", "body: Invalid JSON"),
    ("ask", b'{"entity": "\\ud800", "relation": "knows"}', "body: Invalid JSON"),
    ("ask", b"[" * 100_000, "body: Invalid JSON"),
    ("ask", b"[]", "body: Input should be an object"),
    ("ask", {"entity": "person10"}, "relation: Field required"),
    ("ask", QUERY | {"entity": 10}, "entity: Input should be a valid string"),
    ("ask", QUERY | {"entity": "persn10"}, 'Did you mean "person10"'),
    ("ask", QUERY | {"entity": "x" * (MAX_NAME_LENGTH + 1)}, f"at most {MAX_NAME_LENGTH} characters"),
    ("ask", QUERY | {"tops": 3}, 'No field "tops". Did you mean "top"?'),
    ("ask", QUERY | {"top": 0}, "top: Input should be greater"),
    ("ask", QUERY | {"top": True}, "top: Input should be a valid integer"),
    ("ask", QUERY | {"top": MAX_TOP + 1}, f"top: Input should be less than or equal to {MAX_TOP}"),
    ("ask", QUERY | {"max_degree": 10**30}, "max_degree: Input should be less"),
    ("ask", QUERY | {"avoid": ["knows"] * (MAX_NAMES + 1)}, f"at most {MAX_NAMES} items"),
    ("ask", QUERY | {"candidates": ["city1"] * (MAX_CANDIDATES + 1)}, f"at most {MAX_CANDIDATES} items"),
    ("ask", QUERY | {"types": ["citty"]}, 'Did you mean "city"'),
    ("ask?top=3", QUERY, "not in the query string"),
    ("why", FACT | {"tail": "nowhere"}, 'No entity "nowhere"'),
    ("score", {"pairs": []}, "at least 1 item"),
    ("score", {"pairs": [TRIPLE, ["person10"]]}, "pairs.1: Value error, expected [head, relation, tail]"),
    ("score", {"pairs": [TRIPLE] * (MAX_PAIRS + 1)}, f"at most {MAX_PAIRS} items"),
    ("score", {"pairs": [TRIPLE], "layout": {}}, 'No field "layout"'),
]


@pytest.mark.parametrize(("endpoint", "body", "message"), INVALID_REQUESTS, ids=[case[2] for case in INVALID_REQUESTS])
def test_invalid_request_gets_400_with_cause(server, endpoint, body, message):
    status, content = server.send_request(endpoint, body)
    assert status == 400
    assert message in content["error"]


def test_unknown_endpoint_and_method_are_rejected(server):
    assert server.send_request("save", QUERY) == (404, {"error": "No such endpoint. POST JSON to /ask, /why, /score."})
    assert server.send_request("ask", None, method="GET") == (405, {"error": "POST JSON to /ask."})


@pytest.mark.parametrize("is_chunked", [False, True])
@pytest.mark.parametrize(("size", "expected_status"), [(MAX_BODY_BYTES, 200), (MAX_BODY_BYTES + 1, 413)])
def test_body_size_limit_is_exact(server, is_chunked, size, expected_status):
    body = json.dumps(QUERY).encode().ljust(size)
    chunks = (body[start : start + 10_000] for start in range(0, size, 10_000))
    assert server.send_request("ask", chunks if is_chunked else body)[0] == expected_status


@pytest.mark.parametrize(
    ("header", "body_start", "expected_status"),
    [
        (f"Content-Length: {10**12}", b"", 413),
        ("Transfer-Encoding: chunked", b"fffffff\r\n" + b" " * (MAX_BODY_BYTES + 1), 413),
        ("Content-Length: 100", b"{", 408),
    ],
    ids=["declared size", "chunked", "stalled"],
)
def test_incomplete_body_is_rejected_without_waiting_for_its_end(server, header, body_start, expected_status):
    with socket.create_connection(("127.0.0.1", server.port), timeout=60) as connection:
        connection.sendall(f"POST /ask HTTP/1.1\r\nHost: localhost\r\n{header}\r\n\r\n".encode() + body_start)
        assert connection.recv(100).startswith(f"HTTP/1.1 {expected_status}".encode())


def test_request_cannot_name_file(server, model, tmp_path):
    candidates_file = tmp_path / "candidates.txt"
    candidates_file.write_text("country3\n")
    pairs_file = tmp_path / "pairs.tsv"
    pairs_file.write_text("\t".join(TRIPLE))
    assert model.ask(**QUERY, candidates=str(candidates_file)).answers[0].entity == "country3"
    assert model.score(str(pairs_file))[0].rank == 1
    for endpoint, body in [
        ("ask", QUERY | {"candidates": str(candidates_file)}),
        ("ask", QUERY | {"candidates": [str(candidates_file)]}),
        ("score", {"pairs": str(pairs_file)}),
        ("score", {"pairs": [str(pairs_file)]}),
    ]:
        status, content = server.send_request(endpoint, body)
        assert status == 400
        assert "country" not in content["error"]


@pytest.mark.parametrize(
    ("headers", "expected_status"),
    [
        ({"Host": "LocalHost:9000"}, 200),
        ({"Host": "[::1]"}, 200),
        ({"Host": "rebound.example:8000"}, 403),
        ({"Host": "localhost.example"}, 403),
        ({"Host": "localhost:80@rebound.example"}, 403),
        ({"Host": "rebound.example", "X-Forwarded-Host": "localhost"}, 403),
        ({"Host": ""}, 403),
        ({"Origin": "https://page.example", "Content-Type": "text/plain"}, 403),
        ({"Origin": "null"}, 403),
    ],
    ids=str,
)
def test_web_page_requests_are_forbidden(server, headers, expected_status):
    status, content = server.send_request("ask", QUERY, headers)
    assert status == expected_status
    assert ("answers" in content) == (expected_status == 200)


def test_open_server_rejects_port_in_use(server):
    with (
        pytest.raises(KgrlError, match=r"Cannot listen on port .* --port"),
        open_server(STORED_MODEL, server.port, 1, 1, None),
    ):
        pass


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"model": "missing"}, 'No model at "missing"'),
        ({"batch_size": 0}, "--batch-size from 1"),
        ({"replicas": 0}, "--replicas must be"),
        ({"completeness": 2}, "--completeness must be"),
    ],
)
def test_build_application_rejects_invalid_arguments(arguments, message):
    with pytest.raises(KgrlError, match=message):
        build_application(**{"model": STORED_MODEL} | arguments)


@pytest.mark.slow
def test_application_runs_in_existing_serve_and_survives_replica_loss(ray_runtime, model_directory, model):
    port = check_port(0, "--port")
    serve.start(http_options={"host": "127.0.0.1", "port": port})
    try:
        application = build_application(model_directory, completeness=0.5, allowed_hosts=["kg.example"])
        serve.run(application, name="graph", route_prefix="/graph")
        client = Server(None, port, None)
        expected = compute_expected(model.with_completeness(0.5), "ask", QUERY)
        assert client.send_request("graph/ask", QUERY, {"Host": "kg.example"}) == expected
        assert client.send_request("graph/ask", QUERY)[0] == 403
        (replica,) = (actor for actor in ray.util.list_named_actors(True) if "#kgrl#" in actor["name"])
        ray.kill(ray.get_actor(**replica))
        wait_until(
            lambda: any("#kgrl#" in actor["name"] and actor != replica for actor in ray.util.list_named_actors(True))
        )
        assert client.send_request("graph/ask", QUERY, {"Host": "kg.example"}) == expected
    finally:
        serve.shutdown()


def test_serve_without_extra_says_how_to_install():
    code = "import sys; sys.modules['fastapi'] = sys.modules['starlette'] = None; from kgrl.cli import main; main()"
    result = subprocess.run(
        [sys.executable, "-c", code, "serve", STORED_MODEL], capture_output=True, text=True, timeout=120
    )
    assert result.returncode == 1
    assert result.stderr == "Serving needs Ray Serve, which is not installed. Run: pip install 'kgrl[serve]'\n"


@pytest.mark.skipif(not shutil.which("strace"), reason="needs strace")
@pytest.mark.parametrize("calls", ["connect|sendto|sendmsg|sendmmsg", "bind"])
def test_server_uses_only_loopback_addresses(server, calls):
    assert server.send_request("ask", QUERY)[0] == 200
    trace = server.trace_file.read_text()
    addresses = parse_addresses(trace, calls)
    assert addresses
    assert [address for address in addresses if not address.is_loopback] == []
    assert "htons(53)" not in trace


def test_interrupt_completes_ongoing_request_and_stops_every_process(server):
    """This test stops the module's server, so it must be the last."""
    body = json.dumps(QUERY).encode()
    with closing(HTTPConnection("127.0.0.1", server.port, timeout=60)) as connection:
        connection.request("POST", "/ask", body[:1], {"Content-Length": str(len(body))})
        assert server.send_request("ask", QUERY)[0] == 200  # By now the first request has reached the replica.
        os.killpg(server.command.process.pid, signal.SIGINT)
        with suppress(subprocess.TimeoutExpired):
            server.command.process.wait(2)
        connection.send(body[1:])
        assert connection.getresponse().status == 200
    output = server.command.wait_until_exit()
    assert re.fullmatch(
        r"Serving .* at http://127\.0\.0\.1:\d+: .*\nThere is no authentication: .*\nStopped\.\n", output
    )
    assert server.command.list_processes() == []
