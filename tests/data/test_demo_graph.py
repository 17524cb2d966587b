import runpy
from collections import defaultdict
from pathlib import Path

import pytest

from kgrl.data import DEMO, read, read_facts

TRAIN = read_facts(DEMO / "train.tsv.gz")
TEST = read_facts(DEMO / "test.tsv")


def test_demo_graph_loads_without_warnings(caplog):
    demo = read(DEMO)
    assert 6000 <= len(demo.train) <= 9000
    assert len(demo.test) == 8
    assert all(demo.relations.descriptions)
    assert not caplog.records


def test_demo_graph_holds_out_the_time_zone_of_lyon():
    assert ("Lyon", "time_zone", "Europe/Paris") in TEST
    assert ("Lyon", "in_country", "France") in TRAIN
    assert ("Paris", "time_zone", "Europe/Paris") in TRAIN


@pytest.mark.parametrize(("head", "relation", "tail"), TEST)
def test_demo_query_has_no_known_answer_but_a_two_hop_neighbor_has(head, relation, tail):
    assert not [fact for fact in TRAIN if fact[:2] == (head, relation)]
    neighbors = defaultdict(set)
    for source, _, target in TRAIN:
        neighbors[source].add(target)
        neighbors[target].add(source)
    two_hop_neighbors = neighbors[head].union(*(neighbors[entity] for entity in neighbors[head]))
    assert any((entity, relation, tail) in TRAIN for entity in two_hop_neighbors)


def test_demo_graph_ids_are_unambiguous():
    endpoint_types = {
        "borders": ("country", "country"),
        "capital": ("country", "city"),
        "in_country": ("city", "country"),
        "time_zone": ("city", "time zone"),
    }
    type_by_id = {}
    for head, relation, tail in TRAIN:
        for id_, entity_type in zip((head, tail), endpoint_types.get(relation, ("country", relation)), strict=True):
            assert type_by_id.setdefault(id_, entity_type) == entity_type, id_
    cities = [head for head, relation, _ in TRAIN if relation == "in_country"]
    assert len(cities) == len(set(cities))


def test_make_demo_graph_reproduces_the_packaged_graph(tmp_path):
    runpy.run_path(str(Path(__file__).parents[2] / "scripts" / "make_demo_graph.py"))["main"](tmp_path)
    assert read_facts(tmp_path / "train.tsv.gz") == TRAIN
    assert read_facts(tmp_path / "test.tsv") == TEST
    assert read(tmp_path).relations == read(DEMO).relations
