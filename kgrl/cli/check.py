"""The `check` command, which prints the data report."""

import json as jsonlib
import logging
from pathlib import Path

import kgrl
from kgrl.cli.options import OptionalOutputPath, ReadOptionsParameter
from kgrl.cli.output import stdout_console
from kgrl.layout import DEFAULT_LAYOUT
from kgrl.report.terminal import render_sections, to_plain_text


def check(
    *data: Path,
    out: OptionalOutputPath = None,
    entities: Path | None = None,
    relations: Path | None = None,
    layout: ReadOptionsParameter = DEFAULT_LAYOUT,
    json: bool = False,
    overwrite: bool = False,
) -> None:
    """Report what was read, guessed and dropped, with statistics of the graph.

    Args:
        data: As for train.
        out: Write the training facts here as head, relation and tail, with tabs and no header.
        entities: As for train.
        relations: As for train.
        json: Print JSON.
        overwrite: Replace the output file if it exists.
    """
    from kgrl.report.data_report_tables import build_sections

    input_logger = logging.getLogger("kgrl.data.source")  # The report includes this logger's warnings.
    input_logger.disabled = True
    try:
        report = kgrl.check(data, out, entities=entities, relations=relations, layout=layout, overwrite=overwrite)
    finally:
        input_logger.disabled = False
    if json:
        print(jsonlib.dumps(report))
    else:
        warnings = [to_plain_text(f"\n{warning}", "yellow") for warning in report["warnings"]]
        stdout_console.print(render_sections(build_sections(report)), *warnings, soft_wrap=False)
