"""The `kgrl` command: thin wrappers that call the Python API and print its results."""

import gc
import logging
import os
import signal
import sys
from collections.abc import Callable
from importlib.metadata import version

from cyclopts import App, Parameter

from kgrl.cli.ask import ask, evaluate, why
from kgrl.cli.check import check
from kgrl.cli.export import rules, score
from kgrl.cli.monitor import monitor
from kgrl.cli.output import ConsoleLogHandler, stderr_console
from kgrl.cli.serve import serve
from kgrl.cli.suggest import suggest
from kgrl.cli.train import compile_kernels, demo, train
from kgrl.cli.tune import tune
from kgrl.cli.update import add, remove, sync, teach
from kgrl.cpu import GC_THRESHOLD
from kgrl.errors import KgrlError
from kgrl.report.terminal import to_plain_text

app = App(
    name="kgrl",
    help="Find the facts missing from a knowledge graph, with the paths that support them.",
    help_format="plaintext",
    version=lambda: version("kgrl"),
    default_parameter=Parameter(negative=()),
    suppress_keyboard_interrupt=False,
)
_COMMANDS: list[Callable[..., None]] = [
    demo,
    check,
    train,
    suggest,
    add,
    remove,
    sync,
    teach,
    ask,
    why,
    score,
    rules,
    evaluate,
    tune,
    serve,
    monitor,
]
for index, command in enumerate(_COMMANDS):
    app.command(command, sort_key=index)
app.command(compile_kernels, name="compile", sort_key=len(_COMMANDS))


def main() -> None:
    gc.set_threshold(GC_THRESHOLD)
    logger = logging.getLogger("kgrl")
    logger.addHandler(ConsoleLogHandler())
    logger.setLevel(logging.INFO)
    logger.propagate = False
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        app()
    except KgrlError as error:
        _exit_with_error(str(error), error, 1)
    except KeyboardInterrupt as error:
        _exit_with_error("Interrupted.", error, 130)
    except BrokenPipeError:  # For example after `| head`. Python would raise it again when flushing stdout at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _exit_with_error(message: str, error: BaseException, exit_status: int) -> None:
    stderr_console.print(to_plain_text(message, "red"), *map(to_plain_text, getattr(error, "__notes__", [])), sep="\n")
    sys.exit(exit_status)
