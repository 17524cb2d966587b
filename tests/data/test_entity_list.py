import gzip

import pandas as pd
import pytest

from kgrl import KgrlError
from kgrl.data import Vocabulary
from kgrl.data.entity_list import read_entity_list

NAMES = {"0": "", "1": "", "007": "Bond", "D1": "Washington, D.C.", "D2": "Zürich", "T1": "twin", "T2": "twin"}
ENTITIES = Vocabulary("entity", NAMES, NAMES.values())


def read_ids(data):
    return [ENTITIES.ids[index] for index in read_entity_list(data, ENTITIES)]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("plain.txt", b"D2\nD1\nD2"),
        ("windows.csv", b"\xef\xbb\xbfID\r\n D1 \r\n\r\nD2\r\n"),
        ("utf16.txt", "Zürich\r\nD1\r\n".encode("utf-16")),
        ("names.txt", "Washington, D.C.\nZürich\n".encode()),
        ("quoted.csv", '"Washington, D.C."\nZürich\n'.encode()),
        ("comments.txt", b"# shortlist\nD1\nD2\n"),
        ("one-line.txt", b"D1, D2\n"),
        ("columns.csv", b"priority;id\n0;D1\n1;D2\n"),
        ("pandas.csv", b",drug\n0,D1\n1,D2\n"),
        ("list.tsv.gz", gzip.compress(b"D1\thigh\nD2\tlow\n")),
        ("records.jsonl", b'{"id": "D1"}\n{"id": "D2"}\n'),
        ("list.json", b'["D1", "D2"]'),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_read_entity_list_reads_text_formats_without_warning(name, content, tmp_path, caplog):
    (path := tmp_path / name).write_bytes(content)
    assert read_ids(path) == ["D1", "D2"]
    assert not caplog.text


def test_read_entity_list_reads_frames_workbooks_and_iterables(tmp_path):
    frame = pd.DataFrame({"dose": [5, 6], "drug": ["D2", "D1"]})
    frame.to_excel(tmp_path / "list.xlsx")
    frame.to_parquet(tmp_path / "list.parquet")
    for data in (frame, frame["drug"], {"D1", "Zürich"}, tmp_path / "list.xlsx", str(tmp_path / "list.parquet")):
        assert read_ids(data) == ["D1", "D2"]


def test_read_entity_list_names_unknown_ids(tmp_path, caplog):
    (path := tmp_path / "list.txt").write_text("Zurich\nD1\nmissing\n")
    assert read_ids(path) == ["D1"]
    assert "ignoring 2 of 3 entries" in caplog.text
    assert 'line 1: "Zurich". Did you mean "Zürich"?' in caplog.text
    assert 'line 3: "missing"' in caplog.text


def test_read_entity_list_restores_id_changed_by_spreadsheet(caplog):
    assert read_ids([7, "D1"]) == ["007", "D1"]
    assert read_ids([7]) == ["007"]
    assert '"7" is "007"' in caplog.text


@pytest.mark.parametrize(
    ("content", "message"),
    [("", "has no entities"), ("x\ny\n", 'line 2: "y"'), ("D1\ntwin\n", "line 2: More than one entity")],
)
def test_read_entity_list_rejects_unusable_file(content, message, tmp_path):
    (path := tmp_path / "list.txt").write_text(content)
    with pytest.raises(KgrlError, match=message):
        read_ids(path)
