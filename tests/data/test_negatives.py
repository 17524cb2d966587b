"""Columns that mark rows as false, alone and in combination."""

import pytest

from kgrl import KgrlError, Layout
from kgrl.data import read_facts

AB, BC, CD = ("a", "r", "b"), ("b", "r", "c"), ("c", "r", "d")


def write_csv(directory, extra_header, *rows):
    path = directory / "edges.csv"
    lines = [f"head,relation,tail,{extra_header}", *(f"{','.join(fact)},{cells}" for fact, cells in rows)]
    path.write_text("\n".join(lines) + "\n")
    return path


@pytest.mark.parametrize(("name", "cell"), [("negated", "true"), ("action", "DELETE"), ("qualifier", "NOT")])
def test_truth_column_keeps_other_false_rows(tmp_path, name, cell):
    path = write_csv(tmp_path, f"y,{name}", (AB, f"1,{cell}"), (BC, "0,"), (CD, "1,"))
    assert read_facts(path, Layout(truth_column="y")) == [CD]
    assert read_facts(path, Layout(truth_column="none")) == [AB, BC, CD]
    assert read_facts(path, Layout(truth_column="y"), keep_duplicates=True) == [AB, BC, CD]


@pytest.mark.parametrize(
    ("name", "true_cell", "false_cell"),
    [("edge_label", "1", "0"), ("is_negative_sample", "0", "1"), ("true_false", "1", "0"), ("not_deleted", "1", "0")],
)
def test_compound_column_name_requires_truth_column(tmp_path, name, true_cell, false_cell):
    path = write_csv(tmp_path, name, (AB, true_cell), (BC, false_cell))
    with pytest.raises(KgrlError, match=f'line 3: "{name}" is "{false_cell}".*--truth-column 4'):
        read_facts(path)
    assert read_facts(path, Layout(truth_column="4")) == [AB]


def test_action_column_without_deletions_is_no_change_log(tmp_path):
    path = write_csv(tmp_path, "action,negated", (AB, "x,true"), (AB, "y,false"), (BC, "x,false"))
    assert read_facts(path) == [BC]


def test_read_facts_keeps_every_row_of_a_review_file(tmp_path):
    path = write_csv(tmp_path, "kgrl_mark", (AB, "reject"), (BC, "accept"), (CD, ""), (AB, "unsure"))
    assert read_facts(path, keep_duplicates=True) == [AB, BC, CD, AB]


@pytest.mark.parametrize(
    ("name", "true_cell", "false_cell"),
    [("in_trial", "True", "False"), ("ok:boolean", "t", "f"), ("gilt", "yes", "no"), ("confirmed", "1", "0")],
)
def test_unknown_boolean_column_requires_truth_column(tmp_path, name, true_cell, false_cell):
    path = write_csv(tmp_path, name, (AB, true_cell), (BC, false_cell))
    with pytest.raises(KgrlError, match=f'line 3: "{name}" is "{false_cell}".*--truth-column 4.*--truth-column none'):
        read_facts(path)
    assert read_facts(path, Layout(truth_column=name)) == [AB]
    assert read_facts(path, Layout(truth_column="none")) == [AB, BC]


@pytest.mark.parametrize(
    ("extra_header", "first_cells", "second_cells"),
    [
        ("is_directed", "true", "false"),
        ("obsolete", "false", "false"),
        ("count", "1", "0"),
        ("negated,in_trial", "false,true", "false,false"),
    ],
)
def test_boolean_column_is_ordinary_if_it_cannot_be_the_truth(tmp_path, extra_header, first_cells, second_cells):
    assert read_facts(write_csv(tmp_path, extra_header, (AB, first_cells), (BC, second_cells))) == [AB, BC]
