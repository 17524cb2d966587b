"""Moves values and errors between Ray processes."""

import pickle
from typing import Any

import ray
from ray import cloudpickle
from ray.exceptions import RayTaskError

from kgrl.errors import KgrlError


class Payload:
    """Is unpickled as `value`, whose read-only arrays are views of the object store and whose others are copies.

    Ray alone would make every array read-only, and numba compiles a kernel again for a read-only argument.
    """

    def __init__(self, value: Any) -> None:
        self.value = value

    def __reduce__(self) -> tuple[Any, ...]:
        buffers: list[pickle.PickleBuffer] = []
        content = cloudpickle.dumps(self.value, protocol=5, buffer_callback=buffers.append)
        return _load_payload, (content, buffers, [buffer.raw().readonly for buffer in buffers])


def _load_payload(content: bytes, buffers: list[Any], read_only_flags: list[bool]) -> Any:
    pairs = zip(buffers, read_only_flags, strict=True)
    return pickle.loads(
        content, buffers=[buffer if is_read_only else bytearray(buffer) for buffer, is_read_only in pairs]
    )


def get_remote_result(object_ref: ray.ObjectRef, timeout: float | None = None) -> Any:
    """Return `ray.get(object_ref)`. A remote `KgrlError` is raised as itself, without the remote traceback."""
    try:
        return ray.get(object_ref, timeout=timeout)
    except RayTaskError as error:
        raise (error.cause if isinstance(error.cause, KgrlError) else error) from None
