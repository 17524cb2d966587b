"""Runs the manual's commands and Python code unmodified, on the demo graph, with few training steps."""

import csv
import re
import shlex
import shutil
from pathlib import Path

import pandas as pd
import pytest
import torch
from graphs import SMOKE_SETTINGS, write_dataset_directory

import kgrl
from kgrl import api
from kgrl.cli import app
from kgrl.data import DEMO, read_facts
from kgrl.trainers import CycDEConfig

ROOT = Path(__file__).parents[1]
CODE_BLOCK = re.compile(r"^```(sh|python|toml)\n(.*?)^```", re.M | re.S)
SLOW_PAGES = (
    "walkthrough",
    "reviewing",
    "training",
    "tuning",
    "few-shot",
    "rllib",
    "updating",
    "serving",
    "treatments",
)
SKIPPED_PAGES = ("results", "speed", "install")
"""Their code blocks run benchmarks or pip."""
PAGES = [
    pytest.param(page, id=page.stem, marks=[pytest.mark.slow] if page.stem in SLOW_PAGES else [])
    for page in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
    if CODE_BLOCK.search(page.read_text("utf-8")) and page.stem not in SKIPPED_PAGES
]
DOCS_SETTINGS = SMOKE_SETTINGS | {"epochs": 4, "cycle_length": 2, "epoch_updates": 1}
DOCS_TEXT_SETTINGS = {"text_width": 10, "reader_updates": 1, "matcher_updates": 1, "lessons": 2}


def write_treatment_files(directory):
    """Write a small graph with Hetionet's layout, in which a compound treats the diseases of the gene that it binds."""
    entity_counts = {"Compound": 90, "Gene": 30, "Disease": 30}
    entities = [
        (f"{entity_type}::{index}", f"{entity_type.lower()} {index}", entity_type)
        for entity_type, count in entity_counts.items()
        for index in range(count)
    ]
    treatments = [(f"Compound::{index}", "CtD", f"Disease::{index % 30}") for index in range(90)]
    bindings = [(f"Compound::{index}", "CbG", f"Gene::{index % 30}") for index in range(90)]
    associations = [(f"Disease::{index}", "DaG", f"Gene::{index}") for index in range(30)]
    write_dataset_directory(
        directory / "hetionet",
        train=treatments[10:] + bindings + associations,
        test=treatments[:5],
        entities=[("id", "name", "description"), *entities],
    )
    (directory / "pairs.csv").write_text("head,tail\ncompound 5,disease 5\n")
    marks = pd.DataFrame([(*treatments[6], "accept")], columns=["head", "relation", "tail", "kgrl_mark"])
    marks.to_csv(directory / "marks.csv", index=False)


@pytest.fixture(scope="module")
def workspace(ray_runtime, tmp_path_factory):
    """A directory with the files that the examples refer to."""
    directory = tmp_path_factory.mktemp("examples")
    facts = read_facts(DEMO / "train.tsv.gz")
    frame = pd.DataFrame(facts, columns=["head", "relation", "tail"])
    heads = {fact[0] for fact in facts}
    tables = {
        "nodes.csv": [("id", "name"), *((head, head.upper()) for head in sorted(heads))],
        "relations.csv": [("id", "name"), ("in_country", "lies in")],
        "new.csv": [("id", "name", "description"), ("Annecy", "Annecy", "town in France")],
        "examples.csv": [frame.columns, ("Lyon", "capital_of_its_country", "Paris")],
        "marks.csv": [[*frame.columns, "kgrl_mark"], ("Lyon", "time_zone", "Asia/Tokyo", "reject")],
        "questions.tsv": [("Lyon", "time_zone")],
        "facts.tsv": read_facts(DEMO / "test.tsv"),
        "false.tsv": [("Lyon", "time_zone", "Asia/Tokyo"), ("Porto", "in_country", "Kenya")],
        "edges.csv": [frame.columns, *facts],
    }
    for name, rows in tables.items():
        with (directory / name).open("w", encoding="utf-8", newline="") as file:
            csv.writer(file, delimiter="\t" if name.endswith("tsv") else ",").writerows(rows)
    frame[:100].to_excel(directory / "export.xlsx", index=False)
    write_dataset_directory(directory / "sets" / "codex-s", train=facts[:9])
    write_dataset_directory(directory / "sets" / "codex-s" / "extra", test_negatives=tables["false.tsv"])
    shutil.copytree(DEMO, directory / "DATA")
    shutil.copytree(DEMO, directory / "kgrl" / "data" / "demo")
    kgrl.train(DEMO, directory / "MODEL", settings=DOCS_SETTINGS)
    shutil.copytree(directory / "MODEL", directory / "my-model")
    return directory


def limit_training(api_function, text_model, **tune_kwargs):
    """Wrap `api_function` to use few steps and a local `text_model`, and to replace any existing output."""

    def wrapper(data, out, minutes=None, settings=None, **kwargs):
        shutil.rmtree(out, ignore_errors=True)
        text_settings = DOCS_TEXT_SETTINGS | {"text_model": str(text_model)} if kwargs.get("text") else {}
        overrides = {key: value for key, value in DOCS_SETTINGS.items() if key != "cycle_length" or not tune_kwargs}
        if kwargs.get("scheduler") == "pbt":
            overrides["epochs"] = 16  # The default space needs two cycles of 8.
        return api_function(data, out, settings=(settings or {}) | overrides | text_settings, **kwargs | tune_kwargs)

    return wrapper


def limit_algorithm_training(training):
    """Wrap `CycDEConfig.training` to use few steps, except in the settings that the example gives."""

    def wrapper(config, **settings):
        return training(config, **DOCS_SETTINGS | settings)

    return wrapper


def list_commands(code):
    """Return the arguments of each `kgrl` command in `code`, except `kgrl demo`."""
    lines = re.findall(r"^kgrl (?!demo)(.*)", code.replace("\\\n", ""), re.M)
    return [shlex.split(line, comments=True) for line in lines]


def should_run(arguments, page):
    """Return false for a command that never returns, needs a missing GPU, or is repeated from a slow page."""
    if arguments[0] == "serve" or ("cuda" in arguments and not torch.cuda.is_available()):
        return False
    slow_blocks = [
        code for name in SLOW_PAGES for _, code in CODE_BLOCK.findall((ROOT / "docs" / f"{name}.md").read_text("utf-8"))
    ]
    return page.stem != "README" or arguments not in list_commands("".join(slow_blocks))


@pytest.mark.parametrize("page", PAGES)
def test_manual_examples_run(page, workspace, tiny_bert, run_cli, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(workspace, tmp_path / "workspace"))
    monkeypatch.setenv("KGRL_DATA", "sets")
    monkeypatch.setattr(api, "train", limit_training(api.train, tiny_bert))
    monkeypatch.setattr(api, "tune", limit_training(api.tune, tiny_bert, trials=1))
    if page.stem == "rllib":
        monkeypatch.setattr(CycDEConfig, "training", limit_algorithm_training(CycDEConfig.training))
    if page.stem == "treatments":
        write_treatment_files(Path())
    namespace = {"__name__": "__main__"}  # A page's Python blocks continue one another.
    blocks = CODE_BLOCK.findall(page.read_text("utf-8"))
    example_count = 0
    Path("my-space.toml").write_text("".join(code for language, code in blocks if language == "toml"))
    for language, code in blocks:
        if language == "python":
            shutil.rmtree("my-model-2", ignore_errors=True)
            exec(code, namespace)
            example_count += 1
        for arguments in list_commands(code):
            if should_run(arguments, page):
                assert run_cli(*arguments).strip(), arguments
            else:
                app.parse_args(arguments, exit_on_error=False)
            example_count += 1
    assert example_count
