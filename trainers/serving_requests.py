"""The request schemas of the HTTP endpoints, and the function that answers a batch of requests."""

import inspect
import json
import logging
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from http import HTTPStatus
from itertools import islice
from typing import Annotated, Any, NamedTuple, Self

from pydantic import BaseModel, BeforeValidator, Field, create_model

from kgrl.errors import KgrlError
from kgrl.layout import Layout
from kgrl.model import Model
from kgrl.nn.parallel import parallel_map

log = logging.getLogger(__name__)

MAX_TOP = 1_000
MAX_PAIRS = 1_000
MAX_NAMES = 100
MAX_CANDIDATES = 10_000
MAX_NAME_LENGTH = 2_000


def _convert_to_tuple(names: object) -> tuple[object, ...]:
    return tuple(names) if isinstance(names, list) else (names,)


def _convert_to_triple(pair: object) -> tuple[object, ...]:
    if not isinstance(pair, list) or len(pair) not in (2, 3):
        raise ValueError("expected [head, relation, tail] or [head, tail]")
    return tuple(pair) if len(pair) == 3 else (pair[0], None, pair[1])


Name = Annotated[str, Field(max_length=MAX_NAME_LENGTH)]
NameTuple = Annotated[tuple[Name, ...], Field(max_length=MAX_NAMES), BeforeValidator(_convert_to_tuple)]
CandidateTuple = Annotated[tuple[Name, ...], Field(max_length=MAX_CANDIDATES), BeforeValidator(_convert_to_tuple)]
Pair = Annotated[tuple[Name, Name | None, Name], BeforeValidator(_convert_to_triple)]
PAIR_LAYOUT = Layout(columns="1,2,3", header=False)
"""If the columns and the header were inferred, one request's rows could change how those of its batch are read."""

OPTION_TYPES: dict[str, Any] = {
    "heads": bool,
    "known": bool,
    "top": Annotated[int, Field(ge=1, le=MAX_TOP)],
    "avoid": NameTuple,
    "types": NameTuple,
    "candidates": CandidateTuple | None,
    "via": NameTuple,
    "max_degree": Annotated[int, Field(ge=1, lt=2**31)] | None,
}
"""The allowlist of `Model`'s keyword arguments. None has the type `str`, which `Model` could read as a file path."""


class Reply(NamedTuple):
    body: str
    """JSON."""
    status_code: int = HTTPStatus.OK

    @classmethod
    def from_error(cls, message: str, status_code: int = HTTPStatus.BAD_REQUEST) -> Reply:
        return cls(json.dumps({"error": message}), status_code)


class ModelRequest(BaseModel, strict=True, frozen=True, extra="forbid"):
    def get_options(self) -> tuple[tuple[str, Any], ...]:
        return tuple((name, value) for name, value in self if name in OPTION_TYPES)

    @classmethod
    @abstractmethod
    def answer_group(cls, model: Model, requests: Sequence[Self], **options: Any) -> list[Reply]:
        """Return a reply to each of `requests`, which all have the same `options`."""


class AskRequest(ModelRequest, frozen=True):
    entity: Name
    relation: Name

    @classmethod
    def answer_group(cls, model: Model, requests: Sequence[Self], **options: Any) -> list[Reply]:
        for name in options["candidates"] or ():
            model.dataset.entities.index(name)  # It raises for an unknown name, which `ask_many` would only log.
        queries = [(request.entity, request.relation) for request in requests]
        results = model.ask_many(queries, full_counts=True, **options)
        return [
            Reply(result.to_json(), HTTPStatus.BAD_REQUEST if result.error else HTTPStatus.OK) for result in results
        ]


class WhyRequest(ModelRequest, frozen=True):
    head: Name
    relation: Name
    tail: Name

    @classmethod
    def answer_group(cls, model: Model, requests: Sequence[Self], **options: Any) -> list[Reply]:
        def explain_fact(request: Self) -> Reply:
            try:
                return Reply(model.why(request.head, request.relation, request.tail, **options).to_json())
            except KgrlError as error:
                return Reply.from_error(str(error))

        # Each explanation ablates its own edges, so they share threads but no forward pass.
        return list(parallel_map(explain_fact, requests))


class ScoreRequest(ModelRequest, frozen=True):
    pairs: Annotated[list[Pair], Field(min_length=1, max_length=MAX_PAIRS)]

    @classmethod
    def answer_group(cls, model: Model, requests: Sequence[Self], **options: Any) -> list[Reply]:
        pairs = [pair for request in requests for pair in request.pairs]
        remaining_rows = iter(model.score(pairs, layout=PAIR_LAYOUT, **options))
        replies = []
        for request in requests:
            rows = islice(remaining_rows, len(request.pairs))
            objects = [replace(row, line=line).to_json() for line, row in enumerate(rows, start=1)]
            replies.append(Reply(f"[{', '.join(objects)}]"))
        return replies


def _add_options(request_type: type[ModelRequest], method: Callable[..., object]) -> type[ModelRequest]:
    """Subclass `request_type` with a field for each parameter of `method` in `OPTION_TYPES`, with the same default."""
    parameters = inspect.signature(method).parameters
    fields: dict[str, Any] = {
        name: (option_type, parameters[name].default)
        for name, option_type in OPTION_TYPES.items()
        if name in parameters
    }
    return create_model(request_type.__name__, __base__=request_type, **fields)


REQUEST_TYPES = {
    "ask": _add_options(AskRequest, Model.ask),
    "why": _add_options(WhyRequest, Model.why),
    "score": _add_options(ScoreRequest, Model.score),
}
"""The request schema of each endpoint."""


def answer_batch(model: Model, requests: Sequence[ModelRequest]) -> list[Reply]:
    """Return a reply to each of one endpoint's `requests`. Those with equal options are answered together."""
    indices_by_options = defaultdict(list)
    for index, request in enumerate(requests):
        indices_by_options[request.get_options()].append(index)
    replies: dict[int, Reply] = {}
    for indices in indices_by_options.values():
        replies.update(zip(indices, _answer_group(model, [requests[index] for index in indices]), strict=True))
    return [replies[index] for index in range(len(requests))]


def _answer_group(model: Model, requests: Sequence[ModelRequest]) -> list[Reply]:
    """Answer `requests` in one call or, if that raises, one at a time, so that an exception fails only its request."""
    try:
        return requests[0].answer_group(model, requests, **dict(requests[0].get_options()))
    except Exception as error:
        if len(requests) == 1:
            if isinstance(error, KgrlError):
                return [Reply.from_error(str(error))]
            log.exception("A request raised an unexpected exception.")
            message = f"kgrl raised {type(error).__name__}. Run the same query as a command to see the traceback."
            return [Reply.from_error(message, HTTPStatus.INTERNAL_SERVER_ERROR)]
    return [reply for request in requests for reply in _answer_group(model, [request])]
