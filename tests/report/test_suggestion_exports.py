"""The CSV and N-Triples exports, and reading them back."""

import csv
from pathlib import Path

import pytest
from suggestion_builders import build_path, build_suggestion, build_suggestions

import kgrl
from kgrl import KgrlError
from kgrl.data import read_facts
from kgrl.inference.results import Completeness

LABELS = ["Person:1", "person:1", "GO:0008150", "Gene::5468", "tag:7", "geo:GSE1", "C:/a", "urn:kgrl:x", "http://a b"]
IRIS = ["http://e.example/a#b", "urn:isbn:0451450523", "mailto:a@e.example", "tag:e.example,2020:a", "doi:10.1/x"]


@pytest.mark.parametrize("id_", LABELS + IRIS)
def test_ntriples_export_writes_only_iris_verbatim_and_round_trips(id_, tmp_path):
    build_suggestions([build_suggestion(id_, id_, relation=id_)]).save(path := tmp_path / "out.nt")
    [triple] = [line for line in path.read_text().splitlines() if not line.startswith("#")]
    assert triple.count(f"<{id_}>") == (3 if id_ in IRIS else 0)
    assert triple.count("<urn:kgrl:") == (0 if id_ in IRIS else 3)
    assert read_facts(path) == [(id_, id_, id_)]


def test_ntriples_export_keeps_line_breaks_of_names_in_comments(tmp_path):
    path = build_path("a", "x\n<urn:a:1> <urn:a:2> <urn:a:3> . #\r\x00", "asthma")
    build_suggestions([build_suggestion("a", paths=[path])]).save(file := tmp_path / "out.nt")
    assert read_facts(file) == [("a", "treats", "asthma")]


def test_reader_accepts_released_exports(tmp_path):
    (ntriples := tmp_path / "review.nt").write_text(
        "# Suggested by kgrl, and not reviewed.\n<Person:1> <urn:kgrl:knows> <urn:kgrl:a%20b> . # confidence 0.9000\n"
    )
    (marks := tmp_path / "marks.csv").write_text(
        '"head","relation","tail","head_name","relation_name","tail_name","kgrl_mark"\n'
        '"Person:1","knows","a b","Ann","knows","Bo","accept"\n"Person:1","knows","c","Ann","knows","Cy","reject"\n',
        "utf-8-sig",
    )
    assert read_facts(ntriples) == read_facts(marks) == [("Person:1", "knows", "a b")]


@pytest.mark.parametrize(("suffix", "expected"), [(".csv", '"0.8000","user"'), (".nt", "80% complete (as given)")])
def test_export_states_path_origins_estimates_and_completeness(suffix, expected, tmp_path):
    paths = [build_path("a", "b", "c"), build_path("a", "d", "c", found_by="search", estimated=True)]
    suggestions = build_suggestions([build_suggestion("a", "c", paths)], Completeness(0.8, "user"))
    suggestions.save(file := tmp_path / f"out{suffix}")
    text = file.read_text("utf-8-sig")
    assert "30 of 40 cases (75%); found by the policy" in text
    assert "about 30 of 40 cases (75%, estimated); found by search" in text
    assert expected in text
    assert read_facts(file) == [("a", "treats", "c")]


def test_add_ignores_unsure_rows_and_keeps_notes(tmp_path):
    model = kgrl.load(Path(__file__).parents[1] / "models" / "format-1")
    heads = ["ann", "bo", "cy"]
    model = model.add([(head, "lives_in", "city0") for head in heads])
    facts = [(head, "citizen_of", "country0") for head in heads]
    suggestions = build_suggestions(build_suggestion(head, tail, relation=relation) for head, relation, tail in facts)

    def write_labels(*labels):
        suggestions.save(path := tmp_path / "review.csv", overwrite=True)
        rows = list(csv.DictReader(path.read_text("utf-8-sig").splitlines()))
        with path.open("w", newline="") as file:
            writer = csv.DictWriter(file, rows[0])
            writer.writeheader()
            for row, label in zip(rows, labels, strict=True):
                writer.writerow(row | {"kgrl_mark": label, "kgrl_note": "'=see passport"})
        return path

    reviewed_model = model.add(write_labels("accept", "reject", "Unsure"))
    statuses = [reviewed_model.why(*fact).status for fact in facts]
    assert statuses[:2] == ["known", "rejected"]
    assert statuses[2] not in ("known", "rejected")
    assert reviewed_model.why(*facts[0]).sources[0].extra["kgrl_note"] == "=see passport"

    unsure_file = write_labels("unsure", "unsure", "")
    for updated_model in (reviewed_model.add(unsure_file), reviewed_model.remove(unsure_file)):
        assert [updated_model.why(*fact).status for fact in facts] == statuses
    with pytest.raises(KgrlError, match="nothing to train on"):
        kgrl.read(unsure_file)
