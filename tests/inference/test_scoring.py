import csv
import datetime
import json
from contextlib import nullcontext
from pathlib import Path

import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import kgrl
from kgrl.data import pair_file
from kgrl.inference import scoring
from kgrl.inference.pool import InferenceResources
from kgrl.inference.predictor import LinkPredictor
from kgrl.model import Model
from kgrl.trainers.worker_pool import open_worker_pool

MODEL_DIRECTORY = Path(__file__).parents[1] / "models" / "format-3"


@pytest.fixture(scope="module")
def model():
    return kgrl.load(MODEL_DIRECTORY)


@pytest.fixture(scope="module")
def missing_facts(model):
    return list(model.dataset.decode_facts(model.dataset.test))


def write_text(directory, name, text):
    (directory / name).write_text(text, "utf-8")
    return directory / name


@pytest.mark.parametrize("options", [{}, {"heads": True}, {"avoid": "lies_in"}, {"max_degree": 5}], ids=str)
def test_score_matches_why(model, missing_facts, options):
    facts = [
        *missing_facts[5:8],
        *(("person7", "citizen_of", f"country{index}") for index in range(4)),
        *(("person7", "lives_in", f"person{index}") for index in range(100, 104)),
        *model.dataset.decode_facts(model.dataset.train[:1]),
        *model.dataset.decode_facts(model.dataset.rejected),
        ("person9", "pays_tax_in", "country3"),
    ]
    scores = model.score(facts, **options)
    for fact, row in zip(facts, scores, strict=True):
        expected = model.why(*fact, **options)
        for name in ("head", "relation", "tail", "status", "rank", "shortlisted", "calibrated"):
            assert getattr(row, name) == getattr(expected, name), (fact, name)
        assert row.confidence == pytest.approx(expected.confidence, abs=1e-5)
        assert row.path == next(iter(expected.paths), None)
    assert {"known", "rejected"} < {row.status for row in scores}
    assert {row.shortlisted for row in scores} == {True, False, None}


def test_score_runs_shared_query_once(model, monkeypatch):
    tails = [answer.entity for answer in model.ask("person7", "citizen_of", top=10).answers]
    sources = []
    rank_queries = LinkPredictor.rank_queries

    def record_queries(self, source, *arguments):
        sources.extend(source.tolist())
        return rank_queries(self, source, *arguments)

    monkeypatch.setattr(LinkPredictor, "rank_queries", record_queries)
    scores = model.score([("person7", "citizen_of", tail) for tail in tails * 3])
    assert [row.rank for row in scores] == [*range(1, 11)] * 3
    assert sources.count(model.dataset.entities.index("person7")) == 1


@pytest.mark.slow
def test_score_and_rules_give_same_results_on_workers(ray_runtime, model, missing_facts):
    def compute_tables(model):
        return model.score([*missing_facts, ("person7", "country1")], max_degree=50).to_pandas(), model.rules()

    with open_worker_pool() as workers:
        assert workers.wait_until_ready() == 2
        resources = InferenceResources(open_workers=lambda: nullcontext(workers), is_eager=True)
        scores, rules = compute_tables(Model.load(MODEL_DIRECTORY, resources))
    expected_scores, expected_rules = compute_tables(model)
    pd.testing.assert_frame_equal(scores, expected_scores, atol=1e-5)
    assert rules == expected_rules


def test_score_ranks_true_relation_first(model, missing_facts):
    facts = missing_facts[10:30]
    scores = model.score([(head, tail) for head, _, tail in facts], top=5)
    for row, given_row in zip(scores, model.score(facts), strict=True):
        confidences = {fact.relation: fact.confidence for fact in row.relations}
        assert list(confidences.values()) == sorted(confidences.values(), reverse=True)
        assert row.relation == row.relations[0].relation
        assert confidences["citizen_of"] == pytest.approx(given_row.confidence, abs=1e-5)
        assert not {"lies_in", "knows", "lives_in"} & set(confidences)
    assert sum(row.relation in ("citizen_of", "pays_tax_in") for row in scores) >= 16
    (known,) = model.score([("city0", "Land 0")], top=1)
    assert (known.relation, known.status, len(known.relations)) == ("lies_in", "known", 1)


def test_score_shows_status_of_rejected_alternative(model, run_cli, tmp_path):
    head, relation, tail = next(iter(model.dataset.decode_facts(model.dataset.rejected)))
    (row,) = model.score([(head, tail)], top=10).to_pandas().to_dict("records")
    statuses = {row[name]: row[name.replace("relation", "status")] for name in row if name[:-1] == "relation_"}
    assert statuses[relation] == "rejected"
    pairs = write_text(tmp_path, "pairs.tsv", f"{head}\t{tail}\n")
    assert "(rejected, " in run_cli("score", MODEL_DIRECTORY, pairs, "--top", 10)


def test_score_never_reports_unscored_fact_as_known(model, missing_facts, monkeypatch):
    monkeypatch.setattr(scoring, "_rank_edges", lambda *arguments: [{} for _ in arguments[-1]])
    with pytest.raises(KeyError, match="confidence"):
        model.score(missing_facts[5:8])


def test_read_pairs_restores_ids_from_review_key(model, tmp_path):
    text = "head,relation,tail,kgrl_key\n7,knows,'=x,kgrl:007/knows/%3Dx\n8,knows,b,kgrl:007/knows/b\n7,knows,b,?\n"
    path = write_text(tmp_path, "review.csv", text)
    for data in (path, pd.read_csv(path)):
        rows = pair_file.read_pairs(data, kgrl.Layout(), model.dataset)
        assert [(row.head, row.tail) for row in rows] == [("007", "=x"), ("8", "b"), ("7", "b")]


ROWS = {
    ("person7", "citizen_of", "country1"): None,
    ("city0", "lies_in", "Land 0"): None,
    ("person8", "country2"): None,
    ("person7", "citizen_of", "contry1"): 'No entity "contry1". Did you mean "country1"',
    ("person7", "citizen", "country1"): 'No relation "citizen"',
    (None, "citizen_of", "country1"): "has no head",
    (None, None, None): "blank",
}


@settings(max_examples=25)
@given(st.lists(st.sampled_from(list(ROWS)), max_size=8))
def test_score_returns_one_row_for_each_input_row(model, rows):
    rows = [("person7", "citizen_of", "country1"), *rows]
    scores = model.score(rows)
    assert [row.line for row in scores] == list(range(1, len(rows) + 1))
    for row, result in zip(rows, scores, strict=True):
        assert (result.status == "error") == bool(ROWS[row]) == (result.confidence is None)
        assert ROWS[row] in result.error if ROWS[row] else result.head == row[0]


@pytest.mark.parametrize(
    ("name", "text", "layout", "extra"),
    [
        ("a.tsv", "person7\tcitizen_of\tcountry1\n", {}, {}),
        ("a.txt", "person7 citizen_of country1\n", {}, {}),
        ("a.tsv", "person7\tcitizen_of\tcountry1\tx\n", {}, {"column_4": "x"}),
        ("a.tsv", "person7\tcountry1\n", {"relation": "citizen_of"}, {}),
        ("a.tsv", "person7\tcountry1\t0.5\n", {"relation": "citizen_of"}, {"column_3": "0.5"}),
        ("a.csv", "head,tail,label\nperson7,country1,0\n", {"relation": "citizen_of"}, {"label": "0"}),
        ("a.csv", "n,to,how,who\n1,country1,citizen_of,person7\n", {"columns": "who,how,to"}, {"n": "1"}),
        ("a.jsonl", '{"head": "person7", "relation": "citizen_of", "tail": "country1", "n": 1}\n', {}, {"n": 1}),
    ],
)
def test_read_pairs_finds_columns(model, tmp_path, name, text, layout, extra):
    (row,) = pair_file.read_pairs(write_text(tmp_path, name, text), kgrl.Layout(**layout), model.dataset)
    assert row[1:] == ("person7", "citizen_of", "country1", extra, None)


def test_score_reads_tuples_as_head_relation_tail(model):
    assert 'No relation "country1"' in model.score([("person7", "country1", "city1")])[0].error


def test_read_pairs_refuses_too_many_rows(model, monkeypatch):
    monkeypatch.setattr(pair_file, "MAX_ROWS", 2)
    with pytest.raises(kgrl.KgrlError, match="more than 2 rows"):
        model.score([("a", "b")] * 3)


def test_score_command_keeps_rows_columns_and_text(run_cli, tmp_path):
    text = (
        "head,relation,tail,note,rank\n"
        "person7,citizen_of,country1,=1+1,-2.5\n"
        "\n"
        'person7,citizen_of,country1,"two\nlines",3\n'
        "@nobody,citizen_of,country1,,\n"
        "person7,citizen_of\n"
        "person7,,country1,,\n"
    )
    pairs = write_text(tmp_path, "pairs.csv", text)
    output = tmp_path / "scores.csv"
    assert "Wrote 6 rows" in run_cli("score", MODEL_DIRECTORY, pairs, "-o", output)
    with output.open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    assert [row["line"] for row in rows] == ["2", "3", "4", "6", "7", "8"]
    assert [row["status"] == "error" for row in rows] == [False, True, False, True, True, False]
    assert (rows[0]["note"], rows[0]["input_rank"], rows[2]["note"]) == ("'=1+1", "-2.5", "two\nlines")
    assert rows[3]["head"] == "'@nobody"
    assert rows[0]["confidence"] == rows[2]["confidence"]
    assert rows[5]["relation_2"]
    assert len(run_cli("score", MODEL_DIRECTORY, pairs).splitlines()) == 6
    printed = [json.loads(line) for line in run_cli("score", MODEL_DIRECTORY, pairs, "--json").splitlines()]
    assert [row["status"] for row in printed] == [row["status"] for row in rows]
    assert printed[0]["extra"] == {"note": "=1+1", "rank": "-2.5"}

    content = output.read_bytes()
    with pytest.raises(kgrl.KgrlError, match="--overwrite"):
        run_cli("score", MODEL_DIRECTORY, pairs, "-o", output)
    with pytest.raises(kgrl.KgrlError, match="is the file to score"):
        run_cli("score", MODEL_DIRECTORY, pairs, "-o", pairs, "--overwrite")
    with pytest.raises(kgrl.KgrlError, match=r'No row .* No entity "x"'):
        run_cli("score", MODEL_DIRECTORY, write_text(tmp_path, "bad.tsv", "x\ty\n"), "-o", output, "--overwrite")
    assert output.read_bytes() == content
    with pytest.raises(kgrl.KgrlError):  # Scores are not facts.
        kgrl.read(output)


def test_scores_keep_column_types_through_files(model, tmp_path):
    frame = pd.DataFrame({"head": ["person7", "person8"], "relation": "citizen_of", "tail": "country1"})
    extra = pd.DataFrame({"label": [1, 0], "weight": [0.5, None], "day": datetime.date(2020, 1, 2)})
    frame.join(extra).to_parquet(tmp_path / "pairs.parquet")
    for data in (frame.join(extra), tmp_path / "pairs.parquet"):
        scores = model.score(data)
        scores.save(tmp_path / "scores.parquet", overwrite=True)
        pd.testing.assert_frame_equal(pd.read_parquet(tmp_path / "scores.parquet")[list(extra)], extra)
    scores.save(tmp_path / "scores.jsonl")
    last_row = json.loads((tmp_path / "scores.jsonl").read_text().splitlines()[-1])
    assert last_row["extra"] == {"label": 0, "weight": None, "day": "2020-01-02"}
