"""Write the tables of settings and metrics in docs/ from their definitions in the code."""

import re
from pathlib import Path

from kgrl.recipe import Recipe
from kgrl.trainers.metrics import describe_metrics

DOCS = Path(__file__).parents[1] / "docs"


def build_tables() -> dict[Path, str]:
    default, paper = (Recipe.load(name).model_dump() for name in ("default", "paper"))
    settings = ["| Setting | `default` | `paper` | Description |", "|---|---|---|---|"]
    for name, field in Recipe.model_fields.items():
        paper_value = "" if paper[name] == default[name] else paper[name]
        settings.append(f"| `{name}` | {default[name]} | {paper_value} | {field.description} |")
    metrics = [
        "| Metric | Description |",
        "|---|---|",
        *(f"| `{name}` | {description} |" for name, description in describe_metrics().items()),
    ]
    return {DOCS / "settings.md": "\n".join(settings) + "\n", DOCS / "monitoring.md": "\n".join(metrics) + "\n"}


if __name__ == "__main__":
    for page, table in build_tables().items():
        page.write_text(re.sub(r"(^\|.*\n)+\Z", "", page.read_text("utf-8"), flags=re.MULTILINE) + table, "utf-8")
