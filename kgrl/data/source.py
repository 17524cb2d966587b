"""The diagnostics collected while an input file is read."""

import logging
from dataclasses import dataclass, field
from pathlib import Path

from kgrl.errors import KgrlError

log = logging.getLogger(__name__)


@dataclass
class InputFile:
    """One file, sheet or Python object, with what its reader inferred and dropped."""

    file: str
    """The path as it was given, or the type of the Python object."""
    format: str = ""
    sheet: str = ""
    """The sheet's name, if the workbook has several."""
    role: str = ""
    row_count: int = 0
    false_row_count: int = 0
    inferred: list[str] = field(default_factory=list)
    dropped: list[str] = field(default_factory=list)
    is_unlabeled: bool = False
    """Whether it is a review file in which no row has a label."""
    unsure_row_count: int = 0

    @property
    def name(self) -> str:
        return f"{self.file} [{self.sheet}]" if self.sheet else self.file

    @property
    def short_name(self) -> str:
        return Path(self.file).name + self.name.removeprefix(self.file)

    @property
    def stem(self) -> str:
        return Path(self.file).name.split(".")[0]

    def warn_inferred(self, message: str, line: int | None = None) -> None:
        """Record an uncertain inference, and log it as a warning."""
        self.inferred.append(f"line {line}: {message}" if line else message)
        log.warning(self._prefix_location(message, line))

    def warn_dropped(self, message: str) -> None:
        self.dropped.append(message)
        log.warning(self._prefix_location(message, None))

    def make_error(self, message: str, line: int | None = None) -> KgrlError:
        return KgrlError(self._prefix_location(message, line))

    def _prefix_location(self, message: str, line: int | None) -> str:
        return f"{self.name}, line {line}: {message}" if line else f"{self.name}: {message}"
