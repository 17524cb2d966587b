"""Tests of the inputs that could be misread: false rows, typed ids, competing columns, directories and compression."""

import bz2
import gzip
import json
import lzma
import os
import re
import socket
import sqlite3
import threading
import tracemalloc
from contextlib import closing
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

import kgrl
from kgrl import KgrlError, Layout
from kgrl.data import limits, read_facts
from kgrl.data.loader import read_negatives, read_raw_graph
from kgrl.data.readers import decoding

HEADER = "head,relation,tail"
AB = ("a", "r", "b")
BA = ("b", "r", "a")
BC = ("b", "r", "c")
COMPRESSORS = {
    ".gz": gzip.compress,
    ".BZ2": bz2.compress,
    ".xz": lzma.compress,
    ".zst": lambda content: pa.compress(content, "zstd", asbytes=True),
}


@pytest.fixture(autouse=True)
def _use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_file(name, content):
    path = Path(name)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def read_true_and_false(data, **options):
    dataset = kgrl.read(data, layout=Layout(**options))
    return list(dataset.decode_facts(dataset.train)), list(dataset.decode_facts(dataset.rejected))


@pytest.mark.parametrize(
    ("column", "true_cell", "false_cell"),
    [
        ("negated", "", "True"),
        ("is_negated", "0", "1"),
        ("deleted:boolean", "false", "true"),
        ("label", "1", "0"),
        ("Label", "+1", "-1"),
        ("label", "1.0", "0.0"),
        ("label", "1.000e+00", "-1.000e+00"),
        ("isTrue", "yes", "no"),
        (":ACTION", "CREATE", "DELETE"),
        ("op", "u", "d"),
        ("qualifier", "enables", "NOT|enables"),
    ],
)
def test_read_keeps_false_rows_as_known_negatives(column, true_cell, false_cell):
    path = write_file("a.csv", f"{HEADER},{column}\na,r,b,{true_cell}\nb,r,a,{false_cell}\n")
    assert read_true_and_false(path) == ([AB], [BA])
    assert (read_facts(path), read_negatives(path)) == ([AB], [BA])
    assert read_facts(path, keep_duplicates=True) == [AB, BA]
    assert read_true_and_false(path, truth_column="none") == ([AB, BA], [])


def test_read_keeps_false_rows_of_a_data_frame():
    frame = pd.DataFrame([(*AB, True), (*BA, False)], columns=["head", "relation", "tail", "label"])
    assert read_true_and_false(frame) == ([AB], [BA])


@pytest.mark.parametrize(
    ("column", "cells"),
    [("weight", "1 0 1"), ("directed", "true false true"), ("label", "0 2 3"), ("action", "binds blocks binds")],
)
def test_read_does_not_take_ordinary_columns_for_truth_values(column, cells):
    rows = "".join(f"{','.join(fact)},{cell}\n" for fact, cell in zip([AB, BA, BC], cells.split(), strict=True))
    assert read_true_and_false(write_file("a.csv", f"{HEADER},{column}\n{rows}")) == ([AB, BA, BC], [])


@pytest.mark.parametrize(
    ("text", "options", "remedy"),
    [
        (f"{HEADER},y\na,r,b,1\nb,r,a,0\n", {}, {"truth_column": "y"}),
        (f"{HEADER},review\na,r,b,accept\nb,r,a,reject\n", {}, {"truth_column": "4"}),
        ("a,r,b,1\nb,r,a,-1\n", {"columns": "1,2,3"}, {"truth_column": "4"}),
        ("source,target,label\na,b,1\nb,a,0\n", {}, {"truth_column": "label", "relation": "r"}),
    ],
)
def test_read_requires_option_for_column_that_may_hold_truth_values(text, options, remedy):
    path = write_file("a.csv", text)
    with pytest.raises(KgrlError, match="--truth-column"):
        read_true_and_false(path, **options)
    assert read_true_and_false(path, **options, **remedy) == ([AB], [BA])


@pytest.mark.parametrize(
    ("column", "cells"), [("label", "0 0.5"), ("label", "0 "), ("negated", "no maybe"), ("action", "delete read")]
)
def test_read_rejects_cell_that_is_neither_true_nor_false(column, cells):
    first, second = cells.split(" ")
    with pytest.raises(KgrlError, match=r"line 3: .* neither true nor false"):
        kgrl.read(write_file("a.csv", f"{HEADER},{column}\na,r,b,{first}\nb,r,a,{second}\n"))


@given(st.lists(st.tuples(st.sampled_from([AB, BA, BC]), st.sampled_from(["CREATE", "DELETE"])), min_size=1))
def test_read_raw_graph_applies_the_last_action_of_each_fact(changes):
    graph = read_raw_graph(
        [dict(zip([*HEADER.split(","), "action"], [*fact, action], strict=True)) for fact, action in changes]
    )
    assert set(graph.facts) == {fact for fact, action in dict(changes).items() if action == "CREATE"}
    assert set(graph.rejected) == {fact for fact, action in dict(changes).items() if action == "DELETE"}


@pytest.mark.parametrize("facts_name", ["edges.csv", "train.csv"])
@pytest.mark.parametrize("negatives_name", ["negative_edges.csv", "train_neg.csv", "falseFacts.csv"])
def test_read_takes_file_of_negatives_from_its_name(facts_name, negatives_name):
    paths = [write_file(facts_name, "a,r,b\n"), write_file(negatives_name, "b,r,a\n")]
    assert read_true_and_false(".") == read_true_and_false(paths) == ([AB], [BA])
    assert read_facts(paths[1]) == read_negatives(paths[1]) == [BA]


def test_read_requires_option_for_file_name_that_may_mean_negatives():
    write_file("edges.csv", "a,r,b\n")
    write_file("negative_regulation_edges.csv", "b,r,a\n")
    with pytest.raises(KgrlError, match=r"regulation_edges\.csv: .*--truth-column none"):
        kgrl.read(".")
    assert read_true_and_false(".", truth_column="none") == ([AB, BA], [])


def test_truth_column_option_needs_to_match_only_one_file():
    paths = [write_file("a.csv", "a,r,b\n"), write_file("b.csv", "b,r,a,-1\n")]
    assert read_true_and_false(paths, columns="1,2,3", truth_column="4") == ([AB], [BA])
    with pytest.raises(KgrlError, match='--truth-column matches no unique column with "5"'):
        read_true_and_false(paths, columns="1,2,3", truth_column="5")


def test_read_declares_symmetric_relations():
    layout = Layout(symmetric="r")
    assert kgrl.read([AB], layout=layout).symmetric == kgrl.read(kgrl.read([AB]), layout=layout).symmetric == {"r"}


def test_read_keeps_test_negatives_out_of_the_dataset():
    write_file("train.csv", "a,r,b\nb,r,c\n")
    write_file("test.csv", f"{HEADER},label\na,r,c,1\nb,r,a,0\n")
    write_file("test_negatives.csv", "c,r,a\n")
    dataset = kgrl.read(".")
    assert (len(dataset.train), len(dataset.test), len(dataset.rejected)) == (2, 1, 0)


def test_read_keeps_valid_negatives_out_of_the_dataset(caplog):
    write_file("train.csv", f"{HEADER},label\na,r,b,1\nb,r,c,1\nc,r,a,0\n")
    write_file("valid.csv", f"{HEADER},label\na,r,c,1\nb,r,a,0\n")
    dataset = kgrl.read(".")
    assert list(dataset.decode_facts(dataset.rejected)) == [("c", "r", "a")]
    assert "its false rows" in caplog.text


@pytest.mark.parametrize("role", ["valid", "test"])
def test_read_ignores_held_out_types_of_training_entities(role):
    write_file("train.csv", f"{HEADER},head_type,tail_type\na,r,b,Drug,\n")
    write_file(f"{role}.csv", f"{HEADER},head_type,tail_type\nc,r,b,Salt,Disease\n")
    entities = kgrl.read(".").entities
    assert dict(zip(entities.ids, entities.types, strict=True)) == {"a": ("Drug",), "b": (), "c": ("Salt",)}


def test_check_reports_false_rows(run_cli):
    path = write_file("a.csv", f"{HEADER},negated\na,r,b,\nb,r,a,true\n")
    assert kgrl.check(path)["files"][0]["false_rows"] == 1
    output = " ".join(run_cli("check", path).split())
    assert "1 marked false" in output
    assert "known negatives 1" in output


TYPED_HEADER = "head_type,head_id,relation,tail_type,tail_id\n"


def test_read_prefixes_types_in_every_file_if_any_number_has_two_types():
    write_file("train.csv", f"{TYPED_HEADER}drug,0,treats,disease,1\n")
    write_file("test.csv", f"{TYPED_HEADER}drug,1,treats,disease,2\n")
    write_file("entities.csv", "id,type,name\n1,drug,Aspirin\n1,disease,Migraine\n")
    entities = kgrl.read(".").entities
    assert entities.ids == ["disease:1", "drug:0", "disease:2", "drug:1"]
    assert entities.names == ["Migraine", "drug:0", "disease:2", "Aspirin"]


def test_read_facts_spells_typed_ids_as_the_model_does():
    path = write_file("a.csv", f"{TYPED_HEADER}drug,0,treats,disease,1\n")
    assert read_facts(path) == [("0", "treats", "1")]
    assert read_facts(path, known_ids={"drug:0"}) == [("drug:0", "treats", "disease:1")]
    with pytest.raises(KgrlError, match="--typed-ids"):
        read_facts(write_file("b.csv", f"{TYPED_HEADER}drug,0,treats,disease,0\n"), known_ids={"0"})


def test_read_facts_requires_option_for_text_id_with_two_types():
    path = write_file("a.csv", f"{TYPED_HEADER}person,Paris,visited,city,Paris\n")
    with pytest.raises(KgrlError, match=r'line 2: the id "Paris" has the types "person" and "city".*--typed-ids'):
        read_facts(path)
    assert read_facts(path, Layout(typed_ids=True)) == [("person:Paris", "visited", "city:Paris")]
    assert read_facts(path, Layout(typed_ids=False)) == [("Paris", "visited", "Paris")]


@pytest.mark.parametrize(
    "text",
    [
        "subject,predicate,object,relation\na,r,b,RO:1",
        "head,relation,tail,predicate\na,r,b,RO:1",
        "entity,relation,target,source\na,r,b,wiki",
        "subject,relation,target,source\na,r,b,wiki",
        "source,relation,target,subject\na,r,b,Hello",
        "target,relation,source\nb,r,a",
        "Source,Target,Type,Kind,Label\na,b,Directed,r,",
        "source,target,type,label\na,b,undirected,r",
        "source,target,type,label\na,b,r,r",
        "source,metaedge,target\na,r,b",
        ":start_id,:type,:end_id,source,target\na,r,b,x,y",
        "relation,display_relation,x_index,x_id,y_index,y_id\nr,R,a,7,b,7",
    ],
)
def test_header_detection_selects_among_competing_columns(text):
    assert read_facts(write_file("a.csv", text)) == [AB]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("source,target,type,label\na,b,r,s", '"type" or "label" could be the relation.*--columns'),
        ("from,to,relation,predicate\na,b,r,s", '"relation" or "predicate"'),
        ("from,to,relation,source,target\na,b,r,c,d", '"source" or "from" could be the head'),
        ("drug,relation,target,source\na,r,b,wiki", '"source" or "drug"'),
        ("source,entity,relation,target\nwiki,a,r,b", '"source" or "entity"'),
        ("head,relation,tail,tail\na,r,b,c", '"tail" or "tail"'),
        (":START_ID,:START_ID,:TYPE,:END_ID\na,1,r,b", "composite id"),
        ("n.name,type(r),m.name\na,r,b", "looks like a header"),
        ("drug_id,effect,illness_id\na,r,b", "looks like a header"),
        ("a b 0.5\nc d 1", "looks like weights.*--relation"),
        ("a;b;0,5\nc;d;1,5", "looks like weights"),
        ("a,b,1\nb,c,2\nc,a,1", "looks like entities"),
        ("\n".join(f"user{i % 9},item{i % 40},{i % 5}" for i in range(300)), "looks like entities"),
        ("a,r,b\nb,r,c\0", "line 2: it contains a NUL"),
        ("2\n0 1 0\n1 2 0", "OpenKE"),
        ("a\tr\tb\tc\nb\tr\tc", "line 1: .*several tails"),
        ("a\tr\tb\nb\tr\t\\N", "line 2: .*NULL"),
        ('{"head": "a", "relation": "r", "tail": ["b", "c"]}', "the tail is a list"),
        (json.dumps({"nodes": [{"id": 1}, {"id": 2}], "links": [{"source": 1}]}), r"one document.*\.links"),
        (json.dumps({"facts": [AB]}, indent=1), r"one document.*\.facts"),
        ('{"head": "a"}\n{"head": a}', "line 2: this is not valid JSON"),
        ('<?xml version="1.0"?>\n<gexf version="1.3"></gexf>', "GEXF"),
        ('<?xml version="1.0"?>\n<rows></rows>', "is XML"),
        ("graph [\n node [ id 1 ]\n]", "GML"),
        ("<!DOCTYPE html>\n<html></html>", "web page"),
    ],
    ids=lambda value: value[:40],
)
def test_read_rejects_ambiguous_or_unsupported_file_with_its_cause(text, message):
    with pytest.raises(KgrlError, match=rf"a\.txt.*{message}"):
        kgrl.read(write_file("a.txt", text))


def test_read_names_sqlite_as_unsupported():
    with closing(sqlite3.connect("graph.db")) as connection:
        connection.execute("create table edges (head, relation, tail)")
    with pytest.raises(KgrlError, match="SQLite"):
        kgrl.read("graph.db")


@pytest.mark.parametrize(("entity_count", "relation_count"), [(100, 30), (5000, 1500), (1_000_000, 1000)])
def test_read_facts_tells_head_relation_tail_from_head_tail_relation(entity_count, relation_count):
    facts = np.random.default_rng(0).integers([entity_count, relation_count, entity_count], size=(6000, 3))
    np.savetxt("a.txt", facts, "%d")
    np.savetxt("b.txt", facts[:, [0, 2, 1]], "%d")
    with pytest.raises(KgrlError, match="--columns 1,3,2"):
        read_facts("b.txt")
    assert read_facts("a.txt") == read_facts("b.txt", Layout(columns="1,3,2"))


def test_read_rejects_weighted_edge_tuples():
    with pytest.raises(KgrlError, match="looks like weights"):
        kgrl.read([("a", "b", 0.5), ("b", "c", 1.5)])


def test_relation_option_never_overrides_a_relation_column():
    with_column = write_file("a.csv", f"{HEADER}\na,r,b\n")
    with pytest.raises(KgrlError, match=r"--relation is for a table without relations.*--columns head,tail"):
        read_facts(with_column, Layout(relation="s"))
    assert read_facts(with_column, Layout(relation="s", columns="head,tail")) == [("a", "s", "b")]
    assert read_facts([with_column, write_file("b.csv", "from,to\nb,c\n")], Layout(relation="s")) == [
        AB,
        ("b", "s", "c"),
    ]


def test_read_combines_partitions_and_skips_empty_ones():
    write_file("part-00000-c000.csv", f"{HEADER}\na,r,b\n")
    write_file("part-00001-c000.csv.bz2", bz2.compress(f"{HEADER}\nb,r,c\n".encode()))
    write_file("part-00002-c000.csv", f"{HEADER}\n")
    write_file("part-00003-c000.csv", "")
    for name in ("_SUCCESS", ".part-00000-c000.csv.crc", "README.txt"):
        write_file(name, "no facts")
    assert read_true_and_false(".") == ([AB, BC], [])


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("edges.csv", "knows.csv"),
        ("edges.csv", "edges_2.zip"),
        ("edges.csv", "more_edges/a.csv"),
        ("edges.csv", "day=2/part-0.csv"),
        ("edges.csv", "relations.csv"),
        ("train.csv", "train_2.csv"),
    ],
)
def test_read_rejects_directory_instead_of_skipping_facts(first, second):
    write_file(first, f"{HEADER}\na,r,b\n")
    write_file(second, f"{HEADER}\nb,r,c\n")
    with pytest.raises(KgrlError, match=Path(second).parts[0]):
        kgrl.read(".")


@pytest.mark.parametrize("suffix", COMPRESSORS)
def test_read_decompresses_by_suffix_and_names_a_mismatch(suffix):
    content = COMPRESSORS[suffix](b"a,r,b\n") + COMPRESSORS[suffix](b"b,r,c\n")
    write_file(f"data/train.csv{suffix}", content)
    assert read_true_and_false("data") == ([AB, BC], [])
    with pytest.raises(KgrlError, match=f"is compressed with .* Add {suffix.lower()}"):
        kgrl.read(write_file("a.csv", content))
    for corrupt_content in (content[:-4], b"a,r,b\n" * 9):
        with pytest.raises(KgrlError, match=f"corrupt or incomplete {suffix} file"):
            kgrl.read(write_file(f"a.csv{suffix}", corrupt_content))


@pytest.mark.parametrize("name", ["http://localhost/a.csv.gz", "zip::a.csv.gz", "file:a.csv.gz", "~/a.csv.gz"])
def test_read_treats_url_like_name_as_a_local_path(monkeypatch, name):
    monkeypatch.delattr(socket, "getaddrinfo")
    write_file(name, gzip.compress(b"a,r,b\n"))
    assert read_facts(name) == [AB]


def test_read_bytes_returns_all_of_an_unbuffered_file_or_pipe(monkeypatch):
    monkeypatch.setattr(decoding, "_MAX_BUFFERED_BYTES", 1)
    content = b"a,r,b\n" * 9
    assert decoding.read_bytes(write_file("a.csv.gz", gzip.compress(content))) == content
    os.mkfifo("pipe")
    writer = threading.Thread(target=write_file, args=("pipe", content))
    writer.start()
    assert decoding.read_bytes(Path("pipe")) == content
    writer.join()


@pytest.mark.parametrize(
    ("name", "make_content", "message"),
    [
        ("a.tsv.gz", lambda: gzip.compress(b"a\tr\tb\n" * 1_000_000) * 50, "more than 20,000,000 lines"),
        ("a.json.gz", lambda: gzip.compress(b"[1,2,3]," * 1_000_000) * 50, "more than 20,000,000 facts"),
        ("a.csv.gz", lambda: gzip.compress(b"a," * 1_000_000) * 900, "line 1: this line has more than"),
        ("a.tsv", lambda: "a\tr\tb\n" * 9 + "a\t" * 100_000, "line 10 has more than 20,000 columns"),
        ("a.tsv", lambda: "a\tr\tb\n" * 20_000 + "a\t" * 10_000, "line 20001: this row has 10,001 cells"),
        ("a.csv", lambda: "a,r,b\n" * 20_000 + "a," * 10_000, "line 20001: this row has 10,001 cells"),
        ("a.json", lambda: json.dumps([AB] * 20_000 + [["a"] * 10_000]), "this row has 10,000 cells"),
        ("a.json", lambda: json.dumps([{f"k{i}": 1} for i in range(20_000)]), "more than 2,000 keys"),
    ],
)
def test_read_rejects_oversized_input_before_allocating_it(name, make_content, message):
    path = write_file(name, make_content())
    tracemalloc.start()
    try:
        with pytest.raises(KgrlError, match=message):
            kgrl.read(path)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < limits.LIMITS["bytes"] / 8


def test_read_accepts_long_cell():
    assert read_facts(write_file("a.csv", f'{HEADER},abstract\na,r,b,"{"word, " * 50_000}"\n')) == [AB]


def test_read_accepts_indented_json_objects_in_sequence():
    records = [json.dumps(dict(zip(HEADER.split(","), fact, strict=True)), indent=1) for fact in (AB, BC)]
    assert read_facts(write_file("a.json", "\n".join(records))) == [AB, BC]


@pytest.mark.parametrize(
    ("tails", "message"), [(["b"], '"head" has 2 values, but "tail" has 1'), ("bc", "of type str"), (7, "of type int")]
)
def test_read_rejects_malformed_dict_column(tails, message):
    with pytest.raises(KgrlError, match=message):
        kgrl.read({"head": ["a", "b"], "relation": ["r", "r"], "tail": tails})


def test_rdf_parser_detects_xml_that_starts_with_a_comment():
    namespaces = 'xmlns:x="http://www.w3.org/1999/02/22-rdf-syntax-ns#" xmlns:e="e:"'
    description = '<x:Description x:about="e:a"><e:r x:resource="e:b"/></x:Description>'
    text = f"<!-- note -->\n<x:RDF {namespaces}>{description}</x:RDF>"
    assert read_facts(write_file("a.owl", text)) == read_facts(write_file("b.owl", "<e:a> <e:r> <e:b> ."))


def test_rdf_parser_converts_existential_restrictions_and_drops_others(caplog):
    text = """@prefix owl: <http://www.w3.org/2002/07/owl#> . @prefix rdfs: <http://www.w3.org/2000/01/rdf-schema#> .
    <e:a> rdfs:subClassOf [ a owl:Restriction ; owl:onProperty <e:r> ; owl:someValuesFrom <e:b> ] .
    <e:c> rdfs:subClassOf [ a owl:Restriction ; owl:onProperty <e:r> ; owl:allValuesFrom <e:b> ] ."""
    assert read_facts(write_file("a.ttl", text)) == [("e:a", "e:r", "e:b")]
    assert "1 other OWL restrictions, such as one on e:c" in caplog.text


@pytest.mark.parametrize(
    ("ids", "warning"),
    [
        (("7", "7.0"), '"7" and "7.0"'),
        (("\xe9", "e\u0301"), "Unicode normalization"),
        (("a", "NULL"), 'missing values.*"NULL"'),
    ],
)
def test_check_warns_about_suspect_ids(ids, warning):
    assert re.search(warning, kgrl.check([{"head": ids[0], "relation": "r", "tail": ids[1]}])["warnings"][0])
