"""Tests of the input formats, layout options, fact provenance and `kgrl check`."""

import gzip
import json
import re
import shutil
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from graphs import EXTERNAL_DATA_DIRECTORY
from hypothesis import given
from hypothesis import strategies as st

import kgrl
from kgrl import KgrlError, Layout
from kgrl.data import limits, read_facts
from kgrl.data.provenance import Origin
from kgrl.data.readers.tsv import serialize_tsv
from kgrl.nn.geometric import import_torch_geometric

HEADER = ["head", "relation", "tail"]
FACTS = [("007", "calls", "7"), ("NA", "calls", "TRUE"), ("Zoë", "owns", "=1+1")]
TYPED_FACTS = [("007", "calls", 7), ("NA", "calls", True), ("Zoë", "owns", "=1+1")]


@pytest.fixture(autouse=True)
def _use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_file(name, text):
    with (gzip.open if name.endswith(".gz") else open)(name, "wt", encoding="utf-8") as file:
        file.write(text)
    return name


def write_workbook(**sheets):
    workbook = openpyxl.Workbook()
    for name, rows in sheets.items():
        sheet = workbook.create_sheet(name)
        for row in rows:
            sheet.append(row)
        for cell in (cell for row in sheet for cell in row if isinstance(cell.value, str)):
            cell.data_type = "s"
    workbook.save("book.xlsx")
    return "book.xlsx"


def write_parquet():
    pd.DataFrame(FACTS, columns=HEADER, index=[5, 3, 9]).to_parquet("facts.parquet")
    return "facts.parquet"


def get_train_facts(dataset):
    return list(dataset.decode_facts(dataset.train))


def get_origins(dataset):
    return dict(zip(get_train_facts(dataset), dataset.provenance.find_origins(dataset.train), strict=True))


RECORDS = [dict(zip(HEADER, fact, strict=True)) for fact in FACTS]
INPUT_FACTORIES = {
    "workbook": lambda: write_workbook(facts=[[], ["A title"], HEADER, *TYPED_FACTS], notes=[["Made in March"]]),
    "parquet": write_parquet,
    "json lines": lambda: write_file("a.jsonl.gz", "\n\n".join(map(json.dumps, RECORDS)).replace('"7"', "7")),
    "json lists": lambda: write_file("a.jsonl", "\n".join(map(json.dumps, FACTS))),
    "json array": lambda: write_file("a.json", json.dumps(RECORDS, indent=1)),
    "spaces": lambda: write_file("a.txt", "".join(" ".join(fact) + "\n" for fact in FACTS)),
    "two formats": lambda: [write_file("a.csv", "007,calls,7\n"), write_file("b.json", json.dumps(RECORDS[1:]))],
    "tuples": lambda: FACTS,
    "generator": lambda: (fact for fact in FACTS),
    "dicts": lambda: RECORDS,
    "array": lambda: np.array(FACTS),
    "pandas": lambda: pd.DataFrame(RECORDS)[["tail", "head", "relation"]],
    "pandas without column names": lambda: pd.DataFrame(FACTS),
    "arrow": lambda: pa.Table.from_pylist(RECORDS),
}


@pytest.mark.parametrize("input_format", INPUT_FACTORIES)
def test_read_returns_same_facts_for_every_format(input_format):
    assert get_train_facts(kgrl.read(INPUT_FACTORIES[input_format]())) == FACTS


def test_read_facts_preserves_integer_ids_and_rejects_missing_values():
    frame = pd.DataFrame({"source": [7.0, 8.0], "type": ["r", "r"], "target": [2**60 + 1, 9]})
    assert read_facts(frame) == [("7", "r", str(2**60 + 1)), ("8", "r", "9")]
    with pytest.raises(KgrlError, match=r"data frame, line 2: .* has no head"):
        read_facts(frame.assign(source=[7, None]))


@pytest.mark.parametrize("column", ["head", "head_name", "note"])
def test_read_rejects_unpaired_surrogate_in_any_column(column):
    columns = {"head": ["a", "b"], "relation": ["r", "r"], "tail": ["b", "c"]} | {column: ["é", "\ud83d cut"]}
    with pytest.raises(KgrlError, match="line 2: a cell contains an unpaired surrogate"):
        kgrl.read(columns)


def test_read_facts_converts_geometric_data():
    geometric = import_torch_geometric().data
    edge_index = torch.tensor([[0, 1], [1, 2]])
    assert read_facts(geometric.Data(edge_index=edge_index, edge_type=torch.tensor([3, 4]))) == [
        ("0", "3", "1"),
        ("1", "4", "2"),
    ]
    hetero_data = geometric.HeteroData()
    hetero_data["author", "wrote", "paper"].edge_index = edge_index
    assert read_facts(hetero_data) == [("author:0", "wrote", "paper:1"), ("author:1", "wrote", "paper:2")]


def test_read_preserves_geometric_splits():
    geometric = import_torch_geometric().data
    edge_index = torch.tensor([[0, 1, 2], [1, 3, 0]])
    edge_type = torch.tensor([5, 5, 5])
    masks = torch.eye(3, dtype=bool)
    with_masks = geometric.Data(
        edge_index=edge_index, edge_type=edge_type, train_mask=masks[0], val_mask=masks[1], test_mask=masks[2]
    )
    with_edge_lists = geometric.Data(edge_index=edge_index.flip(0), edge_type=edge_type + 1)
    for split, mask in zip(("train", "valid", "test"), masks, strict=True):
        with_edge_lists[f"{split}_edge_index"] = edge_index[:, mask]
        with_edge_lists[f"{split}_edge_type"] = edge_type[mask]
    for dataset in map(kgrl.read, (with_masks, with_edge_lists)):
        splits = [list(dataset.decode_facts(facts)) for facts in (dataset.train, dataset.valid, dataset.test)]
        assert splits == [[("0", "5", "1")], [("1", "5", "3")], [("2", "5", "0")]]


def test_provenance_records_file_line_and_extra_columns():
    first = write_file("a.csv", 'pmid,head,relation,tail,note\n1,a,r,b,"two\nlines"\n\n2,b,r,c,\n')
    assert get_origins(kgrl.read([first, write_file("b.tsv", "x\tr\ty\na\tr\tb\n")])) == {
        ("a", "r", "b"): [Origin("a.csv", 2, {"pmid": "1", "note": "two\nlines"}), Origin("b.tsv", 2, {})],
        ("b", "r", "c"): [Origin("a.csv", 5, {"pmid": "2"})],
        ("x", "r", "y"): [Origin("b.tsv", 1, {})],
    }
    assert get_origins(kgrl.read(INPUT_FACTORIES["workbook"]()))[FACTS[0]] == [Origin("book.xlsx [facts]", 4, {})]


@pytest.mark.parametrize(
    ("text", "layout"),
    [
        ("Drug,Illness,n,Effect\na,b,1,r\n", Layout(columns="drug, effect, illness")),
        ("a,b,1,r\n", Layout(columns="1,4,2")),
        ("x,y,z\na,b,r\n", Layout(columns="1,3,2", header=True)),
        ("x,y,z\na,r,b\n", Layout(header=True)),
        ("a,b\n", Layout(relation="r")),
        ("from,to,weight\na,b,1\n", Layout(relation="r")),
        ("a^r^b\n", Layout(delimiter="^")),
    ],
)
def test_layout_options_resolve_ambiguous_files(text, layout):
    assert read_facts(write_file("a.csv", text), layout) == [("a", "r", "b")]


@pytest.mark.parametrize(
    "header",
    [
        "from,relation,to,source,x",
        "source,type,target,start,end",
        "~from,~label,~to,source,type",
        ":START_ID,:TYPE,:END_ID,source,target",
        "node1,label,node2,source,id",
    ],
)
def test_header_detection_ignores_property_columns(header):
    assert read_facts(write_file("a.csv", f"{header}\na,r,b,PubMed,2020\n")) == [("a", "r", "b")]


@pytest.mark.parametrize("nodes", ["entity,name,description\na,Ann,x\n", "id,name,type,start,end\na,Ann,x,1,2\n"])
def test_read_distinguishes_entity_tables_from_fact_tables(nodes):
    edges = write_file("e.csv", "id,drug,effect,illness\n1,a,r,b\n")
    dataset = kgrl.read([edges, write_file("n.csv", nodes)], layout=Layout(columns="2,3,4", header=True))
    assert (get_train_facts(dataset), dataset.entities.names) == ([("a", "r", "b")], ["Ann", "b"])


def test_layout_options_do_not_apply_to_review_files():
    review_file = write_file("review.csv", "head,relation,tail,kgrl_mark\na,r,c,reject\nc,r,b,accept\n")
    dataset = kgrl.read(
        [write_file("e.csv", "a,b,r\nb,c,r\n"), review_file], layout=Layout(columns="1,3,2", header=False)
    )
    assert (get_train_facts(dataset), list(dataset.decode_facts(dataset.rejected))) == (
        [("a", "r", "b"), ("b", "r", "c"), ("c", "r", "b")],
        [("a", "r", "c")],
    )


def test_layout_options_override_header_and_are_validated():
    path = write_file("a.csv", "head,relation,tail\na,r,b\n")
    assert read_facts(path, Layout(header=False))[0] == tuple(HEADER)
    with pytest.raises(KgrlError, match=r'"taill". Did you mean "tail"'):
        read_facts(path, Layout(columns="head,relation,taill"))


def test_read_requires_sheet_option_for_multiple_fact_sheets():
    path = write_workbook(old=[HEADER, FACTS[0]], new=[HEADER, FACTS[1]])
    with pytest.raises(KgrlError, match=r"\[old\], \[new\].*--sheet"):
        kgrl.read(path)
    assert read_facts(path, Layout(sheet="new")) == [FACTS[1]]


TURTLE = """@prefix : <http://example.org/> . @prefix rdfs: <http://www.w3.org/2000/01/rdf-schema#> .
:lyon :in :france ; rdfs:label "Lione"@it, "Lyon"@en ; rdfs:comment "A city" ; :population 522000 .
:in rdfs:label "lies in" .
:france :ruledBy [ :in :france ] .
"""


def test_rdf_parser_extracts_facts_and_metadata_and_counts_skipped_literals(caplog):
    dataset = kgrl.read(write_file("a.ttl.gz", TURTLE))
    reloaded = kgrl.read("a.ttl.gz")
    assert dataset.entities.names[1:] == ["france", "Lyon"]
    assert dataset.entities.ids[0] != kgrl.read(write_file("b.ttl", TURTLE + ":a :in :b .")).entities.ids[0]
    assert dataset.entities.descriptions == ["", "", "A city"]
    assert (dataset.relations.ids[0], dataset.relations.names) == ("http://example.org/in", ["lies in", "ruledBy"])
    assert get_train_facts(dataset) == get_train_facts(reloaded)
    assert "1 statements are skipped" in caplog.text


def test_n_triples_parser_reports_line_numbers():
    valid_text = "# one\n\n<a:x> <a:r> <a:y> .\n"
    assert get_origins(kgrl.read(write_file("a.nt", valid_text))) == {("a:x", "a:r", "a:y"): [Origin("a.nt", 3, {})]}
    with pytest.raises(KgrlError, match=r"a\.nt: .*line 4"):
        kgrl.read(write_file("a.nt", valid_text + "<a:x> <a:r> y .\n"))


def test_read_supports_neo4j_header_files_and_id_spaces():
    dataset = kgrl.read(
        [
            write_file("roles.csv", "1,Neo,1,ACTED_IN\n"),
            write_file("roles_header.csv", ":START_ID(Actor),role,:END_ID(Movie),:TYPE\n"),
            write_file("actors.csv", "personId:ID(Actor),name:string,:LABEL\n1,Ann,Actor\n"),
            write_file("movies.csv", "movieId:ID(Movie),title,:LABEL\n1,The Film,Movie\n"),
        ]
    )
    assert get_origins(dataset) == {("Actor:1", "ACTED_IN", "Movie:1"): [Origin("roles.csv", 1, {"role": "Neo"})]}
    assert dataset.entities.names == ["Ann", "The Film"]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("all.csv", "_id,_labels,id,name,_start,_end,_type\n0,:P,x,Ann,,,\n1,:P,y,Bo,,,\n,,,,0,1,KNOWS\n"),
        (
            "all.json",
            '{"type":"node","id":"0","labels":["P"],"properties":{"name":"Ann"}}\n'
            '{"type":"node","id":"1","labels":["P"],"properties":{"name":"Bo"}}\n'
            '{"type":"relationship","id":"0","label":"KNOWS","start":{"id":"0"},"end":{"id":"1"}}\n',
        ),
    ],
)
def test_read_splits_combined_node_and_relationship_export(name, text):
    dataset = kgrl.read(write_file(name, text))
    assert (get_train_facts(dataset), dataset.entities.names) == ([("0", "KNOWS", "1")], ["Ann", "Bo"])


def test_read_takes_gremlin_names_from_descriptions_not_node_types(tmp_path):
    write_file("edges.csv", "~id,~from,~to,~label,dist:int\n9,1,2,route,80\n")
    write_file("nodes.csv", "~id,~label,code:string,desc:string\n1,airport,AAA,Alpha Field\n2,airport,BBB,Beta Field\n")
    dataset = kgrl.read(tmp_path)
    assert get_origins(dataset) == {("1", "route", "2"): [Origin("edges.csv", 2, {"~id": "9", "dist": "80"})]}
    assert dataset.entities.names == ["Alpha Field", "Beta Field"]
    assert kgrl.read(tmp_path, layout=Layout(name_column="code")).entities.names == ["AAA", "BBB"]
    with pytest.raises(KgrlError, match="only names"):
        kgrl.read("nodes.csv")


def test_read_extracts_name_columns():
    dataset = kgrl.read(write_file("a.csv", 'head_id,head_name,relation,tail_id,tail_name\n1,Ann,1,2,"B\no"\n'))
    assert (dataset.entities.ids, dataset.entities.names, dataset.relations.names) == (
        ["1", "2"],
        ["Ann", "B o"],
        ["1"],
    )


@pytest.mark.parametrize(("unit", "limit"), [("bytes", 200), ("facts", 50), ("entities", 50), ("relations", 50)])
def test_read_rejects_input_above_limit(monkeypatch, unit, limit):
    monkeypatch.setitem(limits.LIMITS, unit, limit)
    with pytest.raises(KgrlError, match=f"more than {limit} {unit}"):
        kgrl.read(write_file("a.csv.gz", "head,relation,tail\n" + "".join(f"a{i},r{i},b\n" for i in range(60))))


def test_read_rejects_truncated_parquet(tmp_path):
    pq.write_table(pa.Table.from_pylist(RECORDS), "a.parquet")
    (tmp_path / "a.parquet").write_bytes((tmp_path / "a.parquet").read_bytes()[:-20])
    with pytest.raises(KgrlError, match="incomplete Parquet"):
        kgrl.read("a.parquet")


@given(st.lists(st.tuples(*[st.text('ab",; ', min_size=1).map(str.strip).filter(bool)] * 3), min_size=1, unique=True))
def test_serialize_tsv_round_trips(tmp_path_factory, facts):
    path = tmp_path_factory.getbasetemp() / "clean.tsv"
    path.write_bytes(serialize_tsv(facts))
    assert read_facts(path, Layout(columns="1,2,3", header=False)) == facts


def test_check_reports_graph_statistics(run_cli, tmp_path):
    routes = [(f"a{i}", "route", f"a{j}") for i in range(80) for j in ((i + 1) % 80, (i - 1) % 80)]
    rows = [*routes, *((f"a{i}", "in", "world") for i in range(80)), routes[0], ("a0", "in", "a0")]
    write_file("train.csv", "".join(",".join(row) + "\n" for row in [HEADER, *rows]))
    write_file("test.csv", "a1,in,world\nunseen,in,world\n")
    report = json.loads(run_cli("check", tmp_path, "--json", "-o", tmp_path / "clean.out"))
    assert report["facts"] == {"train": 240, "valid": 0, "test": 2, "rejected": 0}
    assert (report["duplicates"], report["self_loops"], report["overlap"]["removed_from_train"]) == (1, 1, 1)
    assert [(hub["entity"], hub["edges"]) for hub in report["hubs"]] == [("world", 79)]
    assert report["mirrored"] == [{"relation": "route", "mirror": "route", "share": 1}]
    assert (report["reach"]["test"]["unseen"], report["reach"]["test"]["within"]["2"]) == (0.5, 0.5)
    assert len(read_facts("clean.out")) == 240
    assert 'head is "head"' in run_cli("check", "train.csv")
    with pytest.raises(KgrlError, match="one of the files that were read"):
        run_cli("check", "train.csv", "-o", "./train.csv")


def test_check_warns_about_tiny_or_sparse_graph():
    assert "No relation has ten facts" in kgrl.check(FACTS)["warnings"][-1]
    assert "very sparse" in kgrl.check([(f"a{i}", "r", f"b{i}") for i in range(100)])["warnings"][0]


INPUTS_DIRECTORY = EXTERNAL_DATA_DIRECTORY / "inputs"
SAMPLE_INPUTS = sorted(
    path
    for kind in ("same", "refused", "exports", "ambiguous")
    for path in INPUTS_DIRECTORY.glob(f"{kind}/*")
    if not path.name.endswith(".expected.tsv")
)
EXPECTED_ERRORS = {
    "empty-cell-line-4.csv": "line 4: .* has no tail",
    "empty.csv": "is empty",
    "header-only.csv": "header but no facts",
    "short-row-line-3.tsv": "line 3: 2 cells",
    "unknown-columns.csv": "--columns",
    "bad-iri.nt": "line 7.*IRI",
    "cypher.csv": "looks like a header.*--header",
    "graph.graphml": "GraphML",
    "htr-many-relations.txt": "--columns 1,3,2",
    "list-tail.jsonl": "line 1: the tail is a list",
    "multi-target.sif": "line 1: .*several tails",
    "neo4j-composite-ids.csv": "composite id",
    "node-link.json": "one document.*edges",
    "openke": "OpenKE",
    "sql-null.tsv": "line 8: .*NULL",
    "weighted-edges.txt": "weights.*--relation",
}
EXPECTED_WARNINGS = {"float-ids.csv": '"1" and "1.0"', "nfd.csv": "Unicode normalization.*Orl"}


@pytest.mark.parametrize("path", SAMPLE_INPUTS, ids=lambda path: path.name)
def test_check_normalizes_or_rejects_sample_inputs(path):
    if path.name in EXPECTED_ERRORS:
        with pytest.raises(KgrlError, match=f"{re.escape(path.name)}.*{EXPECTED_ERRORS[path.name]}"):
            kgrl.check(path)
        return
    report = kgrl.check(path, "out.tsv")
    if path.name in EXPECTED_WARNINGS:
        assert re.search(EXPECTED_WARNINGS[path.name], report["warnings"][0])
        return
    expected_file = INPUTS_DIRECTORY / "expected.tsv" if path.parent.name == "same" else Path(f"{path}.expected.tsv")
    actual = Path("out.tsv").read_text("utf-8")
    assert sorted(actual.splitlines()) == sorted(expected_file.read_text("utf-8").splitlines())


def test_check_replaces_existing_output_only_with_overwrite(run_cli, tmp_path):
    data = tmp_path / "facts.tsv"
    output = tmp_path / "notes.txt"
    data.write_text("a\tr\tb\n")
    output.write_text("user's notes")
    with pytest.raises(KgrlError, match=r"notes\.txt exists.*--overwrite"):
        run_cli("check", data, "-o", output)
    assert output.read_text() == "user's notes"
    run_cli("check", data, "-o", output, "--overwrite")
    assert output.read_text() == "a\tr\tb\n"
    with pytest.raises(KgrlError, match="one of the files that were read"):
        run_cli("check", data, "-o", data, "--overwrite")


@pytest.mark.parametrize("name", ["train.parquet", "training/facts.tsv"])
def test_check_never_writes_into_model_directory(tmp_path, name):
    model = shutil.copytree(Path(__file__).parents[1] / "models" / "format-1", tmp_path / "model")
    contents = {file: file.read_bytes() for file in model.iterdir()}
    with pytest.raises(KgrlError, match="inside the model"):
        kgrl.check(FACTS, model / name, overwrite=True)
    assert {file: file.read_bytes() for file in model.iterdir()} == contents
