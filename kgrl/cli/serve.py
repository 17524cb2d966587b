"""The `serve` command."""

import threading
from contextlib import suppress
from pathlib import Path

from kgrl.cli.ask import CompletenessOption
from kgrl.cli.output import print_line


def serve(
    model: Path,
    /,
    *,
    port: int = 8000,
    replicas: int = 1,
    batch_size: int = 32,
    completeness: CompletenessOption = None,
) -> None:
    """Answer ask, why and score over HTTP on 127.0.0.1, until Ctrl-C. Needs the extra kgrl[serve].

    Args:
        model: A model directory written by `kgrl train`.
        port: The TCP port. 0 selects a free one.
        replicas: How many processes answer. They divide the CPUs, and each loads the model.
        batch_size: The most requests that are answered together. 1 disables batching.
    """
    from kgrl.trainers.serving import open_server

    with open_server(model, port, replicas, batch_size, completeness) as url, suppress(KeyboardInterrupt):
        print_line(f"Serving {model} at {url}: POST JSON to /ask, /why or /score. Ctrl-C stops it.")
        print_line("There is no authentication: every user of this machine can query the model. Other machines cannot.")
        threading.Event().wait()
    print_line("Stopped.")
