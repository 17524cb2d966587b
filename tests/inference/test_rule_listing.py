import json
from collections import defaultdict
from pathlib import Path

import pytest

import kgrl

MODEL_DIRECTORY = Path(__file__).parents[1] / "models" / "format-3"


@pytest.fixture(scope="module")
def model():
    return kgrl.load(MODEL_DIRECTORY)


def test_rules_list_generating_rule_first(model):
    for relation in ("citizen_of", "pays_tax_in"):
        rule = model.rules(relation)[0]
        assert rule.rule == f"{relation}(X, Y) <= lives_in(X, A), lies_in(A, Y)"
        assert rule.taught == (relation == "pays_tax_in")
    assert model.rules("lives_in") == [rule for rule in model.rules() if rule.relation == "lives_in"]
    assert len(model.rules(["lives_in", "lies_in"], top=1)) == 2


def test_rules_match_brute_force_counts(model):
    dataset = model.dataset
    facts = {*dataset.decode_facts(dataset.train), *dataset.decode_facts(dataset.few_shot)}
    neighbors = defaultdict(list)
    for head, relation, tail in facts:
        neighbors[head, relation, False].append(tail)
        neighbors[tail, relation, True].append(head)
    rules = model.rules()
    assert len(rules) > 10
    for rule in rules:
        paths = [(entity,) for entity in dataset.entities.ids]
        for step in rule.body:
            edges = ((path, entity) for path in paths for entity in neighbors[path[-1], step.relation, step.reversed])
            paths = [(*path, entity) for path, entity in edges if entity not in path]
        groundings = {(path[0], rule.relation, path[-1]) for path in paths}
        assert (rule.support, rule.groundings, rule.estimated) == (len(groundings & facts), len(groundings), False)
        assert rule.precision == rule.support / rule.groundings
        steps = [(step.tail, step.head) if step.reversed else (step.head, step.tail) for step in rule.example.steps]
        example = (steps[0][0], *(target for _, target in steps))
        assert example in paths
        assert (example[0], rule.relation, example[-1]) in facts


def test_rules_obey_path_constraint(model):
    cities = [f"city{index}" for index in range(60)]
    typed_model = model.add(entities={"id": cities, "type": ["City"] * 60})
    (rule,) = typed_model.rules("citizen_of", via="City")
    assert rule.example.steps[0].tail in cities
    assert len(model.rules("citizen_of")) > 1
    assert not typed_model.rules("citizen_of", via="City", max_degree=2)
    (row,) = typed_model.score([next(iter(model.dataset.decode_facts(model.dataset.test[5:])))], via="City")
    assert row.path.steps[0].tail in cities
    assert typed_model.score([("person7", "lives_in", "city1")]).to_pandas()["tail_types"].tolist() == ["City"]


def test_rules_command_prints_one_rule_on_each_line(model, run_cli):
    expected = model.rules("citizen_of")
    lines = run_cli("rules", MODEL_DIRECTORY, "--relation", "citizen_of").splitlines()
    assert [line.split("  |  ")[0] for line in lines] == [rule.rule for rule in expected]
    lines = run_cli("rules", MODEL_DIRECTORY, "--relation", "citizen_of", "--json").splitlines()
    assert list(map(json.loads, lines)) == [rule.to_dict() for rule in expected]
    with pytest.raises(kgrl.KgrlError, match='Did you mean "citizen_of"'):
        run_cli("rules", MODEL_DIRECTORY, "--relation", "citizen")
