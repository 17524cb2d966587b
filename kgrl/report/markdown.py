"""Report sections as Markdown, with user text escaped."""

import re
from collections.abc import Iterable, Sequence

from kgrl.report.metric_tables import ReportSection
from kgrl.report.terminal import to_plain_text

_SPECIAL_CHARACTER = re.compile(r"[\\`*_\[\]<>|&~$#!]")


def render_markdown(sections: Iterable[ReportSection]) -> str:
    blocks = []
    for section in sections:
        blocks.append(f"### {_escape_markdown(section.title)}")
        if section.rows:
            blocks.append(render_markdown_table(section.headings, section.rows))
        blocks += map(_escape_markdown, section.notes)
    return "\n\n".join(blocks)


def render_markdown_table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    header, *body = (f"| {' | '.join(map(_escape_markdown, cells))} |" for cells in (headings, *rows))
    return "\n".join([header, "|---" * len(headings) + "|", *body])


def _escape_markdown(text: str) -> str:
    return _SPECIAL_CHARACTER.sub(r"\\\g<0>", " ".join(to_plain_text(text).plain.split()))
