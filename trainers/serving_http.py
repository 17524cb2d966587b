"""The ASGI application: checks each HTTP request's sender, size and schema, then awaits its endpoint's handler."""

import asyncio
import re
from collections.abc import Awaitable, Callable, Collection, Mapping
from http import HTTPStatus

from pydantic import ValidationError
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from kgrl.errors import format_suggestion
from kgrl.trainers.serving_requests import MAX_NAME_LENGTH, REQUEST_TYPES, ModelRequest, Reply

MAX_BODY_BYTES = 2**20
BODY_TIMEOUT_SECONDS = 10

Handler = Callable[[ModelRequest], Awaitable[Reply]]


def build_asgi_app(handlers: Mapping[str, Handler], allowed_hosts: Collection[str]) -> Starlette:
    """Return an application that answers `POST /NAME` with `handlers[NAME]`, and gives every error as JSON."""

    async def handle_request(request: Request) -> Response:
        _check_sender(request, allowed_hosts)
        endpoint = request.path_params["endpoint"]
        if endpoint not in handlers:
            raise HTTPException(HTTPStatus.NOT_FOUND, f"No such endpoint. POST JSON to /{', /'.join(handlers)}.")
        if request.method != "POST":
            raise HTTPException(HTTPStatus.METHOD_NOT_ALLOWED, f"POST JSON to /{endpoint}.", {"Allow": "POST"})
        if request.url.query:
            raise HTTPException(HTTPStatus.BAD_REQUEST, "Options belong in the JSON body, not in the query string.")
        model_request = _parse_body(await _read_body(request), REQUEST_TYPES[endpoint])
        return Response(*await handlers[endpoint](model_request), media_type="application/json")

    async def render_error(_: Request, error: Exception) -> Response:
        assert isinstance(error, HTTPException)
        return Response(*Reply.from_error(error.detail, error.status_code), error.headers, "application/json")

    route = Route("/{endpoint:path}", handle_request, methods=["GET", "POST"])
    return Starlette(routes=[route], exception_handlers={HTTPException: render_error})


def _check_sender(request: Request, allowed_hosts: Collection[str]) -> None:
    """Reject web pages: DNS rebinding leaves the page's domain in `Host`, and a browser's POST has an `Origin`."""
    host = re.sub(r":\d+$", "", request.headers.get("host", ""))
    if host.lower() not in map(str.lower, allowed_hosts):
        raise HTTPException(HTTPStatus.FORBIDDEN, f"The Host header must be one of: {', '.join(allowed_hosts)}.")
    if "origin" in request.headers:
        raise HTTPException(HTTPStatus.FORBIDDEN, "Requests from web pages, which have an Origin header, are refused.")


async def _read_body(request: Request) -> bytearray:
    """Return the body. Stop at `MAX_BODY_BYTES`, since a chunked body declares no length."""
    size_error = HTTPException(413, f"The body exceeds {MAX_BODY_BYTES:,} bytes. Split it into several requests.")
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise size_error
    body = bytearray()
    try:
        async with asyncio.timeout(BODY_TIMEOUT_SECONDS):
            async for chunk in request.stream():
                body += chunk
                if len(body) > MAX_BODY_BYTES:
                    raise size_error
    except TimeoutError:
        message = f"The body was incomplete after {BODY_TIMEOUT_SECONDS} seconds."
        raise HTTPException(HTTPStatus.REQUEST_TIMEOUT, message) from None
    return body


def _parse_body(body: bytearray, request_type: type[ModelRequest]) -> ModelRequest:
    try:
        return request_type.model_validate_json(body)
    except ValidationError as error:
        details = error.errors(include_url=False, include_input=False)[0]
        location = ".".join(map(str, details["loc"]))[:MAX_NAME_LENGTH] or "body"
        message = f"{location}: {details['msg']}."
        if details["type"] == "extra_forbidden":
            fields = request_type.model_fields
            message = f'No field "{location}".{format_suggestion(location, fields)} The fields are {", ".join(fields)}.'
        raise HTTPException(HTTPStatus.BAD_REQUEST, message) from None
