"""Review files after a person, a spreadsheet or a data frame has changed their column names or ids."""

import csv
import json
from dataclasses import replace
from pathlib import Path

import pandas as pd
import pytest

import kgrl
from kgrl import KgrlError
from kgrl.data import read_facts
from kgrl.data.coercion import is_coerced_from

COERCIONS = {
    "005": "5",
    "007": "7",
    "1E5": "1.00E+05",
    "2e3": "2000",
    "1.10": "1.1",
    "+44": "44",
    "1234567890123456789": "1.23457E+18",
    "9876543210987654321": "9876543210987650000",
    "2020-01-02": "1/2/2020",
    "SEPT2": "2-Sep",
    "3-4": "2027-03-04",
    "true": "TRUE",
    "NA": "",
    "東京": "??",
}
"""Each id, and what a spreadsheet or a data frame saves for it."""
IDS = [*COERCIONS, "7", "1.1", "TRUE", "2-Sep", "9876543210987650000", "=1+1", "a/b %41", "http://example.org/x"]
FACTS = [(id_, "citizen_of", "country0") for id_ in IDS]
LABELS = [("accept", "reject")[index % 2] for index in range(len(IDS))]
EXPORT_HEADER = "head,relation,tail,head_name,relation_name,tail_name"
KEYLESS_HEADER = f"{EXPORT_HEADER},kgrl_mark"


@pytest.fixture(scope="module")
def model():
    return kgrl.load(Path(__file__).parents[1] / "models" / "format-1").add([(id_, "lives_in", "city0") for id_ in IDS])


@pytest.fixture(scope="module")
def suggestions(model):
    """One suggestion for each of FACTS."""
    result = model.suggest("citizen_of", top=1, questions=10)
    fields = {"relation_name": "citizen_of", "tail_name": "country0", "paths": [], "support": "none", "twin": None}
    rows = [replace(result[0], head=h, relation=r, tail=t, head_name=h, **fields) for h, r, t in FACTS]
    return replace(result, suggestions=rows)


@pytest.fixture(params=["csv", "html"])
def rows(request, suggestions, tmp_path):
    """The header and the labeled rows of review.csv, or of the file that the page downloads."""
    path = tmp_path / f"review.{request.param}"
    suggestions.save(path)
    if request.param == "csv":
        header, *body = csv.reader(path.read_text("utf-8-sig").splitlines())
    else:
        data = json.loads(path.read_text().split('type="application/json">')[1].split("</script>")[0])
        facts = [card["facts"][0] for card in data["cards"]]
        header, *body = csv.reader([data["header"], *(f'{fact["row"]},"{fact["key"]}","",""' for fact in facts)])
    return [header, *([*row[:-1], label] for row, label in zip(body, LABELS, strict=True))]


@pytest.fixture
def write_csv(tmp_path):
    def write(rows, quoting=csv.QUOTE_MINIMAL):
        path = tmp_path / "labels.csv"
        with path.open("w", newline="", encoding="utf-8") as file:
            csv.writer(file, quoting=quoting).writerows(row.split(",") if isinstance(row, str) else row for row in rows)
        return path

    return write


@pytest.fixture
def edges_file(model, tmp_path):
    path = tmp_path / "edges.csv"
    pd.DataFrame(list(model.dataset.decode_facts(model.dataset.train)), columns=["head", "relation", "tail"]).to_csv(
        path, index=False
    )
    return path


def remove_column(rows, name):
    return [[cell for column_name, cell in zip(rows[0], row, strict=True) if column_name != name] for row in rows]


def assert_labels_applied(before, after, facts=FACTS, labels=LABELS):
    """Assert that the data set `after` differs from `before` by exactly these labels."""
    expected = {
        label: {fact for fact, fact_label in zip(facts, labels, strict=True) if fact_label == label} for label in LABELS
    }
    assert set(after.decode_facts(after.train)) - set(before.decode_facts(before.train)) == expected["accept"]
    assert set(after.decode_facts(after.rejected)) == set(before.decode_facts(before.rejected)) | expected["reject"]
    assert (after.entities, after.relations) == (before.entities, before.relations)


@pytest.mark.parametrize("column_name", ["KGRL_MARK", "Kgrl Mark", "kgrl-mark", "kgrl_mark:string"])
def test_label_column_name_is_normalized(model, rows, write_csv, column_name):
    rows[0][-1] = column_name
    for data in (write_csv(rows), pd.DataFrame(rows[1:], columns=rows[0])):
        assert_labels_applied(model.dataset, model.add(data).dataset)


def test_review_file_ignores_layout_below_a_title(model, rows, write_csv):
    path = write_csv([["My review"], *rows])
    assert_labels_applied(model.dataset, model.add(path, layout=kgrl.Layout(columns="3,2,1")).dataset)


@pytest.mark.parametrize("command", ["add", "teach", "train", "tune"])
@pytest.mark.parametrize("change", ["renamed", "renamed_without_key", "removed", "translated", "no_header"])
def test_commands_refuse_export_columns_without_labels(model, rows, write_csv, edges_file, tmp_path, command, change):
    rows[0][-1] = "decision"
    changed = {
        "renamed": rows,
        "renamed_without_key": remove_column(rows, "kgrl_key"),
        "removed": remove_column(rows, "decision"),
        "translated": [rows[0], *([*row[:-1], "nein"] for row in rows[1:])],
        "no_header": rows[1:],
    }[change]
    path = write_csv(changed)
    layout = kgrl.Layout(columns=None if change == "renamed_without_key" else "1,2,3")
    frame = pd.DataFrame(changed[1:], columns=changed[0])
    for data in (path, frame):
        run_command = {
            "add": model.add,
            "teach": model.teach,
            "train": lambda data, layout: kgrl.train([edges_file, data] if data is path else data, layout=layout),
            "tune": lambda data, layout: kgrl.tune(data, tmp_path / "search", layout=layout),
        }[command]
        with pytest.raises(KgrlError, match="kgrl_mark"):
            run_command(data, layout=layout)


def test_review_file_refuses_two_label_columns(model, write_csv):
    path = write_csv(["head,relation,tail,kgrl_mark,KGRL_MARK", "person0,knows,person1,accept,reject"])
    with pytest.raises(KgrlError, match="2 columns are named kgrl_mark"):
        model.add(path)


@pytest.mark.parametrize(
    "lines",
    [
        [f"{EXPORT_HEADER},decision", "5,knows,person1,5,knows,Bo,ok", "7,knows,person1,7,knows,Bo,wrong"],
        [f"{EXPORT_HEADER},decision", "5,knows,person1,5,knows,Bo,yes", "7,knows,person1,7,knows,Bo,"],
        [EXPORT_HEADER, "5,knows,person1,5,knows,Bo"],
        [f",{EXPORT_HEADER}", "0,5,knows,person1,5,knows,Bo"],
        [f"{EXPORT_HEADER},inferred", "a,knows,b,Ann,knows,Bo,true", "b,knows,a,Bo,knows,Ann,false"],
        ["head,relation,tail,confidence,evidence,decision", "a,knows,b,0.9,x,yes", "b,knows,a,0.8,x,no"],
        ["head,relation,tail,confidence,evidence,decision", "a,knows,b,0.9,x,yes", "b,knows,a,0.8,x,"],
    ],
)
def test_export_layout_without_labels_is_refused_unless_columns_are_given(model, write_csv, lines):
    path = write_csv(lines)
    with pytest.raises(KgrlError, match=r"no column kgrl_mark.*--columns head,relation,tail"):
        model.add(path)
    # A column of yes and no may also mark false rows.
    layout = kgrl.Layout(columns="head,relation,tail", truth_column="none" if lines[-1].endswith(",no") else None)
    assert len(read_facts(path, layout)) == len(lines) - 1


@pytest.mark.parametrize(
    "lines",
    [
        ["head,head_name,relation,relation_name,tail,tail_name,inferred", "a,Ann,r,likes,b,Bo,false"],
        ["head_name,relation_name,tail_name,confidence,evidence", "a,r,b,0.9,x"],
        ["head,relation,tail,confidence,evidence,weight", "a,r,b,0,no,1"],
    ],
)
def test_ordinary_table_is_not_detected_as_a_review_file(write_csv, lines):
    assert read_facts(write_csv(lines)) == [("a", "r", "b")]


def test_dotted_ids_are_not_coerced(model, write_csv):
    extended = model.add([(id_, "lives_in", "city0") for id_ in ("1.1.1", "1.1.1.1", "1.1.1.101")])
    header = "head,relation,tail,kgrl_mark,kgrl_key"
    with pytest.raises(KgrlError, match=r'line 2: the tail is "1\.1\.1\.101", but kgrl_key'):
        extended.add(write_csv([header, "person0,knows,1.1.1.101,accept,kgrl:person0/knows/1.1.1.1"]))
    result = extended.add(write_csv([header, "person0,knows,1.1.1.1,accept,"]))
    assert_labels_applied(extended.dataset, result.dataset, [("person0", "knows", "1.1.1.1")], ["accept"])


def test_ordinary_table_keeps_names(write_csv):
    path = write_csv([f"{EXPORT_HEADER},weight", "a,r,b,Ann,likes,Bo,1"])
    assert kgrl.read(path, layout=kgrl.Layout(columns="1,2,3")).entities.names == ["Ann", "Bo"]


def test_key_restores_coerced_ids(model, rows, write_csv, edges_file):
    coerced = [[COERCIONS.get(cell.lstrip("'"), cell) for cell in row] for row in rows]
    path = write_csv(coerced)
    assert_labels_applied(model.dataset, model.add(path).dataset)
    assert_labels_applied(kgrl.read(edges_file), kgrl.read([edges_file, path]))


def test_key_restores_ids_after_pandas_and_a_workbook(model, rows, write_csv, tmp_path):
    frame = pd.read_csv(write_csv(rows[:5]))
    assert frame["head"].tolist() == [5, 7, 100000, 2000]
    frame.to_excel(tmp_path / "labels.xlsx")
    for data in (frame, tmp_path / "labels.xlsx"):
        assert_labels_applied(model.dataset, model.add(data).dataset, FACTS[:4], LABELS[:4])


def test_key_mismatch_is_refused_until_the_key_is_cleared(model, rows, write_csv):
    rows[1][2] = "country1"
    with pytest.raises(KgrlError, match=r'line 2: the tail is "country1", but kgrl_key says that "country0"'):
        model.add(write_csv(rows))
    rows[1][rows[0].index("kgrl_key")] = ""
    assert model.add(write_csv(rows)).why("005", "citizen_of", "country1").status == "known"
    rows[1][rows[0].index("kgrl_key")] = "accept"
    with pytest.raises(KgrlError, match='line 2: kgrl_key is "accept"'):
        model.add(write_csv(rows))


@pytest.mark.parametrize("label", ["accept", "reject"])
@pytest.mark.parametrize("id_", COERCIONS)
def test_keyless_file_refuses_coerced_id_by_line(model, write_csv, edges_file, id_, label):
    cell = COERCIONS[id_]
    path = write_csv(
        [KEYLESS_HEADER, "person0,knows,person1,,,,accept", [cell, "knows", "person1", cell, "", "", label]]
    )
    with pytest.raises(KgrlError, match=r"labels\.csv, line 3"):
        model.add(path)
    with pytest.raises(KgrlError, match=r"labels\.csv, line 3"):
        kgrl.read([edges_file, path])


def test_keyless_file_is_read_whole_when_intact(model, rows, write_csv):
    path = write_csv(remove_column(rows, "kgrl_key"), csv.QUOTE_ALL)
    assert_labels_applied(model.dataset, model.add(path).dataset)


def test_ambiguous_id_without_a_distinct_name_is_refused_after_a_spreadsheet_saved_it(model, write_csv):
    path = write_csv([KEYLESS_HEADER, "7,knows,person1,7,knows,person1,accept"], csv.QUOTE_MINIMAL)
    with pytest.raises(KgrlError, match='line 2: the graph has both "7" and "007"'):
        model.add(path)


@pytest.mark.parametrize("quoting", [csv.QUOTE_ALL, csv.QUOTE_MINIMAL])
def test_ambiguous_id_is_refused_until_it_has_a_key(model, write_csv, quoting):
    rows = ["head,relation,tail,kgrl_mark,kgrl_key", "7,knows,person1,accept,"]
    with pytest.raises(KgrlError, match=r"line 2: .* write kgrl:7/knows/person1 in a column kgrl_key"):
        model.add(write_csv(rows, quoting))
    rows[1] += "kgrl:7/knows/person1"
    assert model.add(write_csv(rows)).why("7", "knows", "person1").status == "known"


def test_ambiguous_id_is_resolved_by_name_but_not_by_evidence(model, write_csv, caplog):
    named_model = model.add(entities={"id": ["7", "007"], "name": ["Seven", "Bond"]})
    header = "head,relation,tail,kgrl_mark,head_name,evidence"
    assert (
        named_model.add(write_csv([header, "7,knows,person1,accept,Seven,"])).why("7", "knows", "person1").status
        == "known"
    )
    assert "the graph has both" not in caplog.text
    with pytest.raises(KgrlError, match='line 2: the head "7" appears to be "007"'):
        named_model.add(write_csv([header, "7,knows,person1,accept,Bond,"], csv.QUOTE_ALL))
    for row in (
        "7,knows,person1,accept,,Seven -knows-> person1 (1)",
        "person1,knows,7,accept,,person1 <-knows- Seven (1)",
    ):
        with pytest.raises(KgrlError, match='line 2: the graph has both "7" and "007"'):
            named_model.add(write_csv([header, row]))


def test_coerced_id_does_not_resolve_to_another_entitys_name(model, write_csv):
    named_model = model.add(entities={"id": ["person0"], "name": ["5"]})
    with pytest.raises(KgrlError, match='"5" appears to be "005"'):
        named_model.add(write_csv(["head,relation,tail,kgrl_mark", "5,knows,person1,accept"]))


@pytest.mark.parametrize("fact", ["nobody,knows,person1", "person0,admires,person1", "person0,knows,nobody"])
def test_label_cannot_create_an_entity_or_a_relation(model, write_csv, edges_file, fact):
    path = write_csv(["head,relation,tail,kgrl_mark", f"{fact},accept"])
    for read_labels in (model.add, model.teach, lambda path: kgrl.read([edges_file, path])):
        with pytest.raises(KgrlError, match=r"line 2: .* a mark cannot create one"):
            read_labels(path)


def test_label_may_use_an_entity_that_another_file_creates(model, write_csv, tmp_path):
    (tmp_path / "new.tsv").write_text("newcomer\tlives_in\tcity0\n")
    path = write_csv(["head,relation,tail,kgrl_mark", "newcomer,knows,person1,accept"])
    assert model.add([path, tmp_path / "new.tsv"]).why("newcomer", "knows", "person1").status == "known"


def test_label_cannot_rename_an_entity_or_a_relation(model, write_csv, edges_file):
    path = write_csv([KEYLESS_HEADER, "005,citizen_of,country0,5,is from,Utopia,accept"])
    assert_labels_applied(model.dataset, model.add(path).dataset, FACTS[:1], LABELS[:1])
    assert_labels_applied(kgrl.read(edges_file), kgrl.read([edges_file, path]), FACTS[:1], LABELS[:1])
    with pytest.raises(KgrlError, match="a review file cannot create or name entities"):
        model.add(entities=path)


def test_suggested_triples_cannot_create_or_rename_an_entity(model, suggestions, tmp_path):
    suggestions.save(path := tmp_path / "review.nt")
    assert_labels_applied(model.dataset, model.add(path).dataset, FACTS, ["accept"] * len(FACTS))
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b":005>", b":5>").replace(b"\n", b"\r\n"))
    with pytest.raises(KgrlError, match='line 3: the head "5" is no entity id'):
        model.add(path)


@pytest.mark.parametrize(
    ("id_", "cell"),
    [("005", "6"), ("7", "007"), ("12", "13"), ("2020-01-02", "2020-02-01"), ("1-2", "3-Jan"), ("a", "A"), ("a", "")],
)
def test_coercion_is_not_assumed_for_an_edit(id_, cell):
    assert not is_coerced_from(cell, id_)


@pytest.mark.parametrize(
    ("id_", "cell"),
    [("1.1.1", "1.1.1.1"), ("1.2.3", "1.2.103"), ("1.1", "1.10"), ("2020-02-31", "2/31/2020"), ("25:61", "25:61:00")],
)
def test_coercion_is_not_assumed_for_versions_or_invalid_dates(id_, cell):
    assert not is_coerced_from(cell, id_)


@pytest.mark.parametrize(
    ("id_", "cell"),
    [("13:30", "1:30:00 PM"), ("2020-01-02", "2020-01-02T00:00:00"), ("2020-03", "Mar-20"), ("1.2.20", "01.02.2020")],
)
def test_coercion_is_recognized_for_valid_dates_and_times(id_, cell):
    assert is_coerced_from(cell, id_)


@pytest.mark.parametrize(
    ("id_", "cell"),
    [("2020-01-02", "43832"), ("Zo\xeb", "Zoe\u0308"), ("1.50", "1,5"), ("7", "7.0"), ("1000", "1,000"), ("'=2", "=2")],
)
def test_coercion_is_recognized_in_other_cell_formats(id_, cell):
    assert is_coerced_from(cell, id_)
