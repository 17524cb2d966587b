"""Entity types and path constraints in the outputs of a stored model."""

import csv
from pathlib import Path

import pytest

import kgrl
from kgrl.data import read_facts

OLD_MODEL = Path(__file__).parents[1] / "models" / "format-2"
CITY_TYPE = "=<b>City[/]"
"""A spreadsheet, a page and a terminal could each interpret it."""


@pytest.fixture(scope="module")
def model_directory(tmp_path_factory):
    model = kgrl.load(OLD_MODEL)
    types = {"person": ["Person", "Agent"], "city": [CITY_TYPE], "country": ["Country"]}
    ids = model.dataset.entities.ids
    directory = tmp_path_factory.mktemp("typed") / "model"
    model.add(entities={"id": ids, "type": [types[id_.rstrip("0123456789")] for id_ in ids]}).save(directory)
    return directory


@pytest.fixture(scope="module")
def model(model_directory):
    return kgrl.load(model_directory)


def test_add_gives_types_to_an_old_model_without_changing_its_answers(model):
    old_model = kgrl.load(OLD_MODEL)
    assert not old_model.dataset.entities.type_counts
    assert model.dataset.entities.type_counts == {"Agent": 300, "Person": 300, CITY_TYPE: 60, "Country": 20}
    old_answers, answers = (each.ask("person0", "citizen_of").answers for each in (old_model, model))
    assert [(a.entity, a.confidence) for a in answers] == [(a.entity, a.confidence) for a in old_answers]


def test_terminal_shows_types(model_directory, run_cli):
    output = " ".join(run_cli("ask", model_directory, "person0", "citizen_of").split())
    assert "person0 [Agent, Person] citizen_of ?" in output
    assert "Land 11 (country11) [Country]" in output
    assert f"[{CITY_TYPE}] -lies_in-> Land 11 rule" in output


def test_notebook_and_json_show_types(model):
    answers = model.ask("person0", "citizen_of")
    assert "Land 11 [Country]" in answers._repr_html_()
    assert "[=&lt;b&gt;City[/]]" in answers._repr_html_()
    answer = answers.to_dict()["answers"][0]
    assert (answer["types"], answer["paths"][0]["steps"][0]["tail_types"]) == (["Country"], [CITY_TYPE])


def test_explanation_states_its_path_constraint(model):
    html = model.why("person0", "citizen_of", "country11", via=["Country"], max_degree=2)._repr_html_()
    assert "Paths pass only through entities of the type Country and in at most 2 facts." in html
    assert "No supporting path meets the path constraint" in html


def test_exports_show_types_and_read_back(model, tmp_path):
    suggestions = model.suggest(relation="lives_in", top=3)
    for name in ("out.csv", "out.nt"):
        suggestions.save(tmp_path / name)
        assert read_facts(tmp_path / name) == [(fact.head, fact.relation, fact.tail) for fact in suggestions]
    row = next(csv.DictReader((tmp_path / "out.csv").read_text("utf-8-sig").splitlines()))
    assert (row["head_type"], row["tail_type"]) == ("Agent;Person", f"'{CITY_TYPE}")
    assert "[Agent, Person] -lives_in->" in (tmp_path / "out.nt").read_text()


def test_check_reports_types(tmp_path, run_cli):
    (tmp_path / "edges.csv").write_text("head,relation,tail\na,r,b\nb,r,c\nc,r,d\n")
    (tmp_path / "nodes.csv").write_text("id,kind\na,Gene\nb,Gene\nc,gene\nd,\nunused,Drug\n")
    report = kgrl.check(tmp_path)
    assert (report["typed_entities"], report["types"]) == (3, {"Gene": 2, "gene": 1})
    assert 'Entity types that differ only in case stay apart: "Gene" and "gene".' in report["warnings"]
    assert "Entity types type entities Gene 2 gene 1" in " ".join(run_cli("check", tmp_path).split())
