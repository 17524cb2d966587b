"""Entity types: the columns and statements that give them, and what updates do to them."""

import json

import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import kgrl
from kgrl import KgrlError, Layout
from kgrl.data.loader import read_metadata, read_raw_graph
from kgrl.data.merge import extend_dataset, reduce_dataset, synchronize_dataset
from kgrl.data.raw_graph import RawGraph
from kgrl.data.readers.typed_ids import parse_types

FACTS = [("a", "treats", "b"), ("a", "binds", "c")]
TYPES = {"a": ("Drug",), "b": ("Disease",), "c": ("Gene", "Protein")}
ENTITIES = {"id": list(TYPES), "name": ["Aspirin", "Pain", "PTGS2"], "type": list(map(list, TYPES.values()))}


@pytest.fixture
def write_file(tmp_path):
    def write(name, text):
        (tmp_path / name).write_text(text)
        return tmp_path / name

    return write


def get_types(dataset):
    return {id_: types for id_, types in zip(dataset.entities.ids, dataset.entities.types, strict=True) if types}


def add_entities(dataset, entities):
    return extend_dataset(dataset, RawGraph(entity_metadata=read_metadata(entities, "entities", Layout())[0]))


@pytest.mark.parametrize(
    "text",
    [
        "id,type\na,Drug\nb,Disease\nc,Protein;Gene\n",
        "entity,Kind\na,Drug\nb,Disease\nc,Gene\nc,Protein\n",
        "id,name,category\na,A,Drug\nb,B,Disease\nc,C,Gene|Protein\n",
        "id:ID,name,:LABEL\na,A,Drug\nb,B,Disease\nc,C,Gene;Protein\n",
        "_id,_labels,type\na,:Drug,x\nb,:Disease,y\nc,:Gene:Protein,z\n",
        "~id,~label\na,Drug\nb,Disease\nc,Gene;Protein\n",
        "id,node_types\na,['Drug']\nb,[Disease]\nc,\"['Gene', 'Protein']\"\n",
        "".join(json.dumps({"id": id_, "types": types}) + "\n" for id_, types in TYPES.items()),
    ],
)
def test_read_takes_types_from_entity_table(write_file, text):
    assert get_types(kgrl.read(FACTS, entities=write_file("nodes.csv", text))) == TYPES


def test_read_takes_types_from_parquet_lists(tmp_path):
    pd.DataFrame(ENTITIES).to_parquet(tmp_path / "nodes.parquet")
    for entities in (tmp_path / "nodes.parquet", pd.read_parquet(tmp_path / "nodes.parquet")):
        assert get_types(kgrl.read(FACTS, entities=entities)) == TYPES


def test_read_takes_label_as_type_only_beside_a_name_and_if_it_repeats():
    ids = ["a", "b", "c", "d"]
    repeated_labels = ["X", "X", "Y", "Y"]
    without_name = kgrl.read(FACTS, entities={"id": ids, "label": repeated_labels})
    assert (get_types(without_name), without_name.entities.names) == ({}, repeated_labels)
    assert get_types(kgrl.read(FACTS, entities={"id": ids, "name": ids, "label": list("WXYZ")})) == {}
    assert get_types(kgrl.read(FACTS, entities={"id": ids, "name": ids, "label": repeated_labels}))["c"] == ("Y",)


def test_type_column_names_any_column_or_none(write_file):
    path = write_file("nodes.csv", "id,name,description,type\na,A,Drug,x\nb,B,Disease,y\n")
    dataset = kgrl.read(FACTS, entities=path, layout=Layout(type_column="description"))
    assert get_types(dataset) == {"a": ("Drug",), "b": ("Disease",)}
    assert not any(dataset.entities.descriptions)
    assert get_types(kgrl.read(FACTS, entities=path, layout=Layout(type_column="none"))) == {}
    with pytest.raises(KgrlError, match=r'--type-column .* "descripton"\. Did you mean "description"'):
        kgrl.read(FACTS, entities=path, layout=Layout(type_column="descripton"))
    with pytest.raises(KgrlError, match="is the id column"):
        kgrl.read(FACTS, entities=path, layout=Layout(type_column="id"))


def test_type_column_takes_a_number_without_a_header(write_file):
    path = write_file("nodes.tsv", "a\tDrug\tAspirin\nb\tDisease\tPain\n")
    dataset = kgrl.read(FACTS, entities=path, layout=Layout(type_column="2"))
    assert dataset.entities.get_metadata([0]) == {"a": ("Aspirin", "", ("Drug",))}
    with pytest.raises(KgrlError, match="Give the number of a column"):
        kgrl.read(FACTS, entities=path, layout=Layout(type_column="kind"))


def test_read_takes_types_from_both_ends_of_an_edge_table(write_file):
    path = write_file("edges.csv", "head,head_type,relation,tail,tail_type\na,Drug,r,b,Disease\na,,r,c,Gene;Protein\n")
    assert get_types(kgrl.read(path)) == TYPES
    assert get_types(kgrl.read(path, entities={"id": ["a"], "type": ["Salt"]}))["a"] == ("Drug", "Salt")
    assert get_types(kgrl.read(path, layout=Layout(type_column="none"))) == {}


def test_read_takes_types_from_neo4j_json(write_file):
    records = [{"type": "node", "id": id_, "labels": types} for id_, types in TYPES.items()]
    records += [{"type": "relationship", "label": r, "start": {"id": h}, "end": {"id": t}} for h, r, t in FACTS]
    assert get_types(kgrl.read(write_file("all.json", "\n".join(map(json.dumps, records))))) == TYPES


def test_read_takes_types_from_hetero_data():
    import torch

    from kgrl.nn.geometric import import_torch_geometric

    import_torch_geometric()
    from torch_geometric.data import HeteroData

    data = HeteroData()
    data["author", "writes", "paper"].edge_index = torch.tensor([[0], [0]])
    assert get_types(kgrl.read(data)) == {"author:0": ("author",), "paper:0": ("paper",)}


def test_read_takes_types_from_rdf_training_facts_only(write_file):
    prefixes = "@prefix : <http://e.org/> . @prefix rdfs: <http://www.w3.org/2000/01/rdf-schema#> .\n"
    write_file("test.ttl", f"{prefixes}:b a :Disease .")
    train = write_file("train.ttl", f'{prefixes}:a a :Q1, :Salt, [] ; :treats :b . :Q1 rdfs:label "Drug" .')
    dataset = kgrl.read(train.parent)
    assert get_types(dataset) == {"http://e.org/a": ("Drug", "Salt")}
    assert len(dataset.train) == 4


def test_rdf_types_follow_added_and_removed_facts():
    dataset = kgrl.read([*FACTS, ("a", "rdf:type", "Drug")], entities={"id": ["b"], "type": ["Disease"]})
    statements = read_raw_graph([("a", "rdf:type", "Salt"), ("b", "rdf:type", "Symptom")])
    added = extend_dataset(dataset, statements)
    assert get_types(added.dataset) == {"a": ("Drug", "Salt"), "b": ("Disease", "Symptom")}
    assert added.changes.retyped_entities == ["a", "b"]
    assert get_types(reduce_dataset(added.dataset, statements).dataset) == get_types(dataset)


def test_entity_table_replaces_types_and_edge_table_adds_to_them():
    dataset = add_entities(kgrl.read(FACTS), ENTITIES).dataset
    assert get_types(dataset) == TYPES
    update = add_entities(dataset, {"id": ["a", "b"], "name": ["ASA", "Ache"], "type": ["Salt", ""]})
    assert get_types(update.dataset) == TYPES | {"a": ("Salt",)}
    assert update.changes.retyped_entities == ["a"]
    edges = {"head": ["a"], "head_type": ["Salt"], "relation": ["binds"], "tail": ["d"], "tail_type": ["Gene"]}
    extended = extend_dataset(dataset, read_raw_graph(edges)).dataset
    assert get_types(extended) == TYPES | {"a": ("Drug", "Salt"), "d": ("Gene",)}


def test_types_survive_remove_and_sync():
    dataset = kgrl.read(FACTS, entities={"id": ENTITIES["id"], "type": ENTITIES["type"]})
    assert get_types(reduce_dataset(dataset, read_raw_graph(FACTS[:1])).dataset) == TYPES
    assert get_types(synchronize_dataset(dataset, kgrl.read([*FACTS, ("0", "binds", "c")])).dataset) == TYPES
    export = kgrl.read(FACTS[1:], entities={"id": ["a"], "name": ["Aspirin"], "type": ["Salt"]})
    assert get_types(synchronize_dataset(dataset, export).dataset) == {"a": ("Salt",), "c": TYPES["c"]}


def test_get_type_mask_selects_any_of_the_types():
    entities = kgrl.read(FACTS, entities=ENTITIES).entities
    assert entities.get_type_mask(["Drug", "Protein"]).tolist() == [True, False, True]
    assert entities.get_type_mask("Disease").tolist() == [False, True, False]
    with pytest.raises(KgrlError, match=r'No entity type "gene"\. Did you mean "Gene"\? The types are: Disease, Drug'):
        entities.get_type_mask(["gene"])
    with pytest.raises(KgrlError, match=r"have no types.*--entities"):
        kgrl.read(FACTS).entities.get_type_mask(["Gene"])


def test_index_shows_types_in_its_errors():
    with pytest.raises(KgrlError, match=r'Did you mean "Aspirin" \[Drug\]\?'):
        kgrl.read(FACTS, entities=ENTITIES).entities.index("Asprin")
    with pytest.raises(KgrlError, match=r"b \[Disease\]\n  c \[Gene, Protein\]"):
        kgrl.read(FACTS, entities=ENTITIES | {"name": ["A", "X", "X"]}).entities.index("X")


@settings(max_examples=100, derandomize=True, database=None, deadline=None)
@given(st.lists(st.text("ab:, é", min_size=1).map(lambda name: " ".join(name.split())).filter(bool)))
def test_parse_types_reads_every_list_spelling_alike(names):
    cells = [";".join(names), " | ".join(names), json.dumps(names), repr(names)]
    assert parse_types(cells) == [tuple(sorted(set(names)))] * len(cells)


def test_types_ignore_unicode_normalization():
    entities = kgrl.read(FACTS, entities={"id": ["a", "b"], "type": ["Café bar", "Cafe\u0301\u00a0bar"]}).entities
    assert entities.type_counts == {"Café bar": 2}
    assert entities.get_type_mask(["Cafe\u0301 bar"]).tolist() == [True, True, False]


def test_type_column_needs_an_entity_table():
    with pytest.raises(KgrlError, match="is for a table of entities, and there is none"):
        kgrl.read(FACTS, layout=Layout(type_column="kind"))


def test_entity_table_follows_the_typed_ids_of_a_model():
    metadata, _ = read_metadata({"id": [0], "name": ["Ada"], "type": ["author"]}, "entities", Layout(), {"author:0"})
    assert metadata == {"author:0": ("Ada", "", ("author",))}


def test_rdf_entity_file_gives_types(write_file):
    path = write_file("types.ttl", "<http://e.org/a> a <http://e.org/Drug> .")
    assert get_types(kgrl.read([("http://e.org/a", "r", "b")], entities=path)) == {"http://e.org/a": ("Drug",)}
