"""The Ray Serve application for `ask`, `why` and `score`, and a private server for it on loopback."""

import asyncio
import gc
import logging
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

import ray

from kgrl.cpu import GC_THRESHOLD, count_usable_cpus
from kgrl.data.readers.decoding import FilePath
from kgrl.errors import KgrlError
from kgrl.names import to_name_list
from kgrl.process_environment import override_environment
from kgrl.trainers.session import LOOPBACK_HOST, check_port, ray_session

try:
    from ray import serve
except ModuleNotFoundError as error:
    raise KgrlError("Serving needs Ray Serve, which is not installed. Run: pip install 'kgrl[serve]'") from error

from kgrl.model import Model
from kgrl.trainers.serving_http import Handler, build_asgi_app
from kgrl.trainers.serving_requests import REQUEST_TYPES, ModelRequest, Reply, answer_batch

if TYPE_CHECKING:
    from starlette.applications import Starlette

APPLICATION_NAME = "kgrl"
LOOPBACK_HOST_NAMES = (LOOPBACK_HOST, "localhost", "[::1]")
MAX_ONGOING_REQUESTS = 256
"""Per replica. As many again wait in the proxy, which answers further requests with status 503."""
_SERVE_VARIABLES = {"RAY_SERVE_ENABLE_HA_PROXY": "0", "RAY_SERVE_ENABLE_DIRECT_INGRESS": "0"}
"""Either mode opens ports on every interface."""


def build_application(
    model: FilePath,
    *,
    replicas: int = 1,
    cpus_per_replica: int = 1,
    batch_size: int = 32,
    completeness: float | None = None,
    allowed_hosts: Sequence[str] = LOOPBACK_HOST_NAMES,
) -> serve.Application:
    """Return the application for `serve.run`. Each replica loads the directory `model`, so its node needs that path.

    A batch has at most `batch_size` requests. A request's Host header, without its port, must be in `allowed_hosts`.
    """
    if replicas < 1 or not 1 <= batch_size <= MAX_ONGOING_REQUESTS:
        raise KgrlError(f"--replicas must be at least 1, and --batch-size from 1 to {MAX_ONGOING_REQUESTS}.")
    _load_model(Path(model), completeness)  # Serve would retry a replica that raises, and then report a traceback.
    deployment = serve.deployment(
        serve.ingress()(ModelReplica),
        name=APPLICATION_NAME,
        num_replicas=replicas,
        ray_actor_options={"num_cpus": cpus_per_replica},
        max_ongoing_requests=MAX_ONGOING_REQUESTS,
        max_queued_requests=MAX_ONGOING_REQUESTS,
        graceful_shutdown_wait_loop_s=0.1,
    )
    return deployment.bind(Path(model).absolute(), completeness, batch_size, to_name_list(allowed_hosts))


@contextmanager
def open_server(model: Path, port: int, replicas: int, batch_size: int, completeness: float | None) -> Iterator[str]:
    """Serve `model` on a private Ray, and yield the URL once it answers. On exit, ongoing requests are completed."""
    check_port(port, "--port")  # The proxy sets SO_REUSEPORT, so it would share the port with another server.
    cpu_count = count_usable_cpus()
    if not 1 <= replicas <= cpu_count:
        raise KgrlError(f"--replicas must be from 1 to {cpu_count}, the number of CPUs, not {replicas}.")
    application = build_application(
        model,
        replicas=replicas,
        cpus_per_replica=cpu_count // replicas,
        batch_size=batch_size,
        completeness=completeness,
    )
    logging_config = {"log_level": logging.ERROR, "enable_access_log": False}
    logging.getLogger("ray.serve").setLevel(logging.ERROR)
    with override_environment(_SERVE_VARIABLES), ray_session(include_dashboard=False):
        port = check_port(port, "--port")
        serve.start(http_options={"host": LOOPBACK_HOST, "port": port}, logging_config=logging_config)
        serve.run(application, name=APPLICATION_NAME, logging_config=logging_config)
        yield f"http://{LOOPBACK_HOST}:{port}"
        serve.delete(APPLICATION_NAME)  # `serve.shutdown` would stop the proxy before the requests are complete.


class ModelReplica:
    """The deployment: a loaded model, and a handler for each endpoint."""

    def __init__(self, path: Path, completeness: float | None, batch_size: int, allowed_hosts: list[str]) -> None:
        _restrict_grpc_server_to_node_address()
        self.model = _load_model(path, completeness)
        self.allowed_hosts = allowed_hosts
        self.handlers = {name: build_batch_handler(self.model, name, batch_size) for name in REQUEST_TYPES}
        self._run_warmup()
        gc.set_threshold(GC_THRESHOLD)
        gc.freeze()

    def __serve_build_asgi_app__(self) -> Starlette:
        return build_asgi_app(self.handlers, self.allowed_hosts)

    def _run_warmup(self) -> None:
        """Explain one answer, so that no request waits for lazy imports and kernel compilation."""
        dataset = self.model.dataset
        for head, relation, tail in dataset.decode_facts(dataset.train[:1]):
            with suppress(KgrlError):
                answers = self.model.ask(head, relation, top=1).answers
                self.model.why(head, relation, answers[0].entity if answers else tail)


def build_batch_handler(model: Model, endpoint: str, batch_size: int) -> Handler:
    """Return a handler with its own batch queue and thread, so that a slow endpoint does not block the others."""
    executor = ThreadPoolExecutor(1, thread_name_prefix=endpoint)

    async def handle_batch(requests: list[ModelRequest]) -> list[Reply]:
        return await asyncio.wrap_future(executor.submit(answer_batch, model, requests))

    handle_batch.__name__ = f"handle_{endpoint}_batch"  # It labels Serve's batch metrics.
    # With no timeout, a request to an idle server starts at once, and those that arrive meanwhile form a batch.
    return serve.batch(max_batch_size=batch_size, batch_wait_timeout_s=0)(handle_batch)


def _load_model(path: Path, completeness: float | None) -> Model:
    """Load a model that answers in this process, and starts no Ray workers for a large batch."""
    model = Model.load(path)
    return model if completeness is None else model.with_completeness(completeness)


def _restrict_grpc_server_to_node_address() -> None:
    """Make this replica's internal gRPC server bind to its node's address, which is loopback on a private Ray.

    Serve binds it to every interface right after the replica's constructor returns, and has no option for that.
    """
    from ray._common.network_utils import build_address
    from ray._common.tls_utils import add_port_to_grpc_server
    from ray.serve._private import replica

    address = build_address(ray.util.get_node_ip_address(), 0)
    vars(replica)["add_port_to_grpc_server"] = lambda server, _: add_port_to_grpc_server(server, address)
