"""Fuzz tests: a corrupt file yields either valid facts or an error that names the file."""

import gzip
import io
import json
import zipfile

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from mutations import mutate_bytes

import kgrl
from kgrl.data.query_file import read_queries

FRAME = pd.DataFrame(
    [("007", "calls", "Zoë", 1.5), ("a, b", "owns", '12" record', 2), ("Zoë", "calls", "NA", 3)],
    columns=["head", "relation", "tail", "weight"],
)
TURTLE = '@prefix : <http://e.org/> .\n:a :r :b, :c ; <http://www.w3.org/2000/01/rdf-schema#label> "A"@en .\n'
NEO4J = [
    {"type": "node", "id": "0", "labels": ["P"], "properties": {"name": "Ann"}},
    {"type": "relationship", "id": "0", "label": "KNOWS", "start": {"id": "0"}, "end": {"id": "1"}, "properties": {}},
]
WORKBOOK = io.BytesIO()
FRAME.to_excel(WORKBOOK, index=False)
SAMPLES = {
    "a.csv": FRAME.to_csv().encode(),
    "a.tsv": FRAME.to_csv(sep="\t", index=False).encode(),
    "a.txt": FRAME.iloc[:, :3].to_csv(sep=";", index=False, header=False).encode("utf-16"),
    "a.csv.gz": gzip.compress(FRAME.to_csv().encode(), mtime=0),
    "a.json": FRAME.to_json(orient="records").encode(),
    "a.jsonl": FRAME.to_json(orient="records", lines=True).encode(),
    "a.parquet": FRAME.to_parquet(),
    "a.xlsx": WORKBOOK.getvalue(),
    "a.ttl": TURTLE.encode(),
    "a.nt": b"<http://e.org/a> <http://e.org/r> <http://e.org/b> .\n_:c <http://e.org/r> <http://e.org/b> .\n",
    "a.jsonld": json.dumps({"@id": "http://e.org/a", "http://e.org/r": {"@id": "http://e.org/b"}}).encode(),
    "apoc.json": "\n".join(map(json.dumps, NEO4J)).encode(),
    "apoc.csv": b"_id,_labels,name,_start,_end,_type\n0,:P,Ann,,,\n1,:P,Bo,,,\n,,,0,1,KNOWS\n",
    "roles.csv": b":START_ID(P),role,:END_ID(M),:TYPE\n1,Neo,1,ACTED_IN\n2,,1,DIRECTED\n",
    "review.csv": b"head,relation,tail,kgrl_mark\na,r,b,accept\nb,r,c,reject\n",
}


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return tmp_path_factory.mktemp("fuzz")


def assert_valid_or_rejected(file, content, read=kgrl.read):
    file.write_bytes(content)
    error_message = None
    try:
        dataset = read(file)
    except kgrl.KgrlError as error:
        error_message = str(error)
    if error_message:
        assert file.name in error_message or "nothing to train on" in error_message
        return
    assert len(dataset.train)
    for id_ in dataset.entities.ids + dataset.relations.ids:
        assert id_.encode() and id_ == id_.strip() and not {"\t", "\n"} & set(id_)  # noqa: PT018


@pytest.mark.parametrize("name", SAMPLES)
def test_read_accepts_unmodified_sample(directory, name):
    (directory / name).write_bytes(SAMPLES[name])
    assert len(kgrl.read(directory / name).train)


@pytest.mark.parametrize("name", SAMPLES)
@given(st.data())
def test_read_handles_corrupt_fact_file(directory, name, data):
    assert_valid_or_rejected(directory / name, data.draw(mutate_bytes(SAMPLES[name])))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.parquet", FRAME.to_parquet(compression=None).replace(b"calls", b"\xd2alls")),
        ("apoc.json", SAMPLES["apoc.json"].replace(b'{"name": "Ann"}', b"-1")),
        ("roles.csv", SAMPLES["roles.csv"].replace(b"(P)", b"(\tP)")),
        ("a.jsonl", SAMPLES["a.jsonl"].replace(b"NA", rb"\ud83d")),
        ("a.json", b"[" * 100_000),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_read_handles_rare_corruptions(directory, name, content):
    assert_valid_or_rejected(directory / name, content)


@given(st.data())
def test_read_handles_corrupt_workbook_sheet(directory, data):
    buffer = io.BytesIO()
    with zipfile.ZipFile(WORKBOOK) as original, zipfile.ZipFile(buffer, "w") as corrupt:
        for name in original.namelist():
            content = original.read(name)
            corrupt.writestr(name, data.draw(mutate_bytes(content)) if "sheet1" in name else content)
    assert_valid_or_rejected(directory / "a.xlsx", buffer.getvalue())


@given(mutate_bytes(b'id,name,description\na,Ann,"one, or two"\nb,Bo,\n'))
def test_read_handles_corrupt_entity_file(directory, content):
    assert_valid_or_rejected(directory / "names.csv", content, lambda file: kgrl.read([("a", "r", "b")], entities=file))


@given(mutate_bytes(b"a\tr\nb c\tr\n"))
def test_read_queries_handles_corrupt_file(directory, content):
    file = directory / "queries.tsv"
    file.write_bytes(content)
    try:
        assert all(query.error or (query.entity and query.relation) for query in read_queries(file))
    except kgrl.KgrlError as error:
        assert file.name in str(error)  # noqa: PT017
