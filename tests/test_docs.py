import inspect
import pkgutil
import re
import runpy
from pathlib import Path

import pytest

import kgrl
from kgrl.model import Model

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def test_reference_tables_match_code():
    for page, table in runpy.run_path(ROOT / "scripts" / "make_reference_tables.py")["build_tables"]().items():
        assert page.read_text("utf-8").endswith(table), "run scripts/make_reference_tables.py"


def test_method_page_maps_every_equation_to_existing_code():
    rows = re.findall(
        r"^\| ([\d, -]+) \|.*`(kgrl\.[\w.]+)` \|$", (ROOT / "docs" / "method.md").read_text("utf-8"), re.M
    )
    spans = [list(map(int, span.split("-"))) for numbers, _ in rows for span in numbers.split(",")]
    assert sorted(number for span in spans for number in range(span[0], span[-1] + 1)) == list(range(1, 27))
    assert all(callable(pkgutil.resolve_name(name)) for _, name in rows)


def test_api_reference_matches_signatures():
    rows = re.findall(
        r"^\| `((?:kgrl|model)\.[\w.]+)\((.*?)\)` \|", (ROOT / "docs" / "api.md").read_text("utf-8"), re.M
    )
    functions = {f"kgrl.{name}" for name in kgrl.__all__ if name.islower()}
    methods = {f"model.{name}" for name, _ in inspect.getmembers(Model, inspect.isfunction) if not name.startswith("_")}
    assert functions | methods <= {name for name, _ in rows}
    for name, documented in rows:
        function = pkgutil.resolve_name(name.replace("model.", "kgrl.model:Model."))
        expected = [parameter for parameter in inspect.signature(function).parameters if parameter != "self"]
        assert re.findall(r"\w+", documented) == expected, name


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve_to_files_and_headings(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)", page.read_text("utf-8")):
        file = page.parent / target if target else page
        assert file.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", file.read_text("utf-8").lower(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings]
