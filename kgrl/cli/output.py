"""Consoles: results go to standard output; progress, log messages and errors go to standard error."""

import logging

from rich.console import Console

from kgrl.report.terminal import to_plain_text

stdout_console = Console(highlight=False, soft_wrap=True)
stderr_console = Console(stderr=True, highlight=False, soft_wrap=True)


def print_line(text: str, style: str = "") -> None:
    """Print `text` to standard output without interpreting markup or control characters."""
    stdout_console.print(to_plain_text(text, style))


class ConsoleLogHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        stderr_console.print(to_plain_text(record.getMessage(), "yellow" if record.levelno >= logging.WARNING else ""))
