"""Every command, over a seeded matrix of `max_hops`, `text`, the recipe and the update applied to the model.

The expected values come from the facts generated here, never from the model's own copy of the graph.
"""

import csv
import json
from dataclasses import dataclass
from functools import cache
from itertools import combinations, pairwise, product
from pathlib import Path

import numpy as np
import pytest
import ray
from graphs import SMOKE_SETTINGS, format_overrides, write_dataset_directory

import kgrl
from kgrl.cli import app
from kgrl.ranking import mlp
from kgrl.trainers.learner_actor import MAX_IDLE_LEARNERS, return_local_learners, take_local_learner

PERSON_COUNT = 60
CITY_COUNT = 12
COUNTRY_COUNT = 4
CHAIN = [f"station{index}" for index in range(10)]
"""A separate component that is a single path, so the distance between two of its entities is known."""
FEW_SHOT_RELATION = "stays_in"
NEW_ENTITY = "newcomer"

STEP_COUNTS = {
    "epoch_updates": 2,
    "scorer_updates": 4,
    "reader_updates": 1,
    "matcher_updates": 2,
    "surveyor_updates": 2,
    "judge_facts": 14,
    "lessons": 12,
}
"""A warm start resets these settings to "auto", so it is given them again."""
SETTINGS = SMOKE_SETTINGS | STEP_COUNTS | {"epochs": 2, "cycle_length": 2, "text_width": 10, "adaptation_steps": 1}
RESOURCE_OPTIONS = ["--device", "cpu", "--runners", 0]


@dataclass(frozen=True)
class Case:
    max_hops: int
    text: bool
    recipe: str
    update: str
    """The command applied to the trained model: "none", "teach" or "add"."""

    def __str__(self):
        return f"hops{self.max_hops}-{'text' if self.text else 'notext'}-{self.recipe}-{self.update}"


QUICK_CASES = [
    Case(1, False, "default", "none"),
    Case(1, False, "default", "teach"),
    Case(1, True, "paper", "add"),
    Case(2, True, "default", "add"),
    Case(2, False, "paper", "none"),
    Case(2, False, "paper", "teach"),
    Case(4, False, "default", "add"),
    Case(4, False, "default", "teach"),
    Case(4, True, "paper", "none"),
    Case(5, True, "default", "none"),
    Case(5, True, "default", "teach"),
    Case(5, False, "paper", "add"),
]
SLOW_CASES = [
    Case(1, True, "default", "teach"),
    Case(3, True, "default", "teach"),
    Case(3, False, "paper", "add"),
    Case(4, True, "paper", "teach"),
    Case(5, False, "paper", "teach"),
    Case(8, False, "default", "teach"),
    Case(8, True, "default", "add"),
]


def generate_facts():
    """Return the training, test and few-shot facts.

    There are rules of one hop and of two, and enough relations for `teach` to train its ranking head.
    """
    rng = np.random.default_rng(0)
    people = [f"person{index}" for index in range(PERSON_COUNT)]
    country_by_city = {f"city{index}": f"country{index % COUNTRY_COUNT}" for index in range(CITY_COUNT)}
    cities = list(country_by_city)
    city_by_person = {person: cities[rng.integers(CITY_COUNT)] for person in people}
    train = [(city, "lies_in", country) for city, country in country_by_city.items()]
    train += [(head, "precedes", tail) for head, tail in pairwise(CHAIN)]
    test = []
    few_shot = []
    for index, (person, city) in enumerate(city_by_person.items()):
        friend = people[(index + rng.integers(1, PERSON_COUNT)) % PERSON_COUNT]
        train += [(person, "lives_in", city), (person, "knows", friend)]
        train.append((person, f"member{index % 7}", f"club{rng.integers(5)}"))
        split = test if index < 10 else train
        split += [(person, "citizen_of", country_by_city[city]), (person, "works_in", city)]
        few_shot += [(person, FEW_SHOT_RELATION, target) for target in sorted({city, city_by_person[friend]})]
    return train, test, few_shot


TRAIN_FACTS, TEST_FACTS, FEW_SHOT_FACTS = generate_facts()
SUPPORT_SET = FEW_SHOT_FACTS[-8:]
FEW_SHOT_TEST_FACTS = FEW_SHOT_FACTS[:16]
ADDED_FACTS = [(NEW_ENTITY, "lives_in", "city3"), (NEW_ENTITY, "member0", "club1"), ("person21", "knows", NEW_ENTITY)]


@dataclass(frozen=True)
class SavedModel:
    """A model directory, with what its commands are expected to know."""

    case: Case
    directory: Path
    facts: frozenset
    """The training facts, with those that were added and the few-shot support set."""
    relation: str
    """The relation to query: the few-shot one if there is any."""
    head: str
    """The head to query: the added entity if there is any."""
    test_facts: list


def run_command(*arguments):
    """Run a command whose output is not needed. Unlike the `run_cli` fixture, it serves module-scoped fixtures."""
    app(list(map(str, arguments)), result_action="return_value")


def write_rows(path, rows):
    path.write_text("".join("\t".join(row) + "\n" for row in rows))
    return path


@pytest.fixture(scope="module", autouse=True)
def shorten_reranker_training(ray_runtime):
    """No test here measures accuracy, and the reranker's minimum step count would take most of their time."""

    def set_min_steps(step_count):
        learners = [take_local_learner() for _ in range(MAX_IDLE_LEARNERS)]
        ray.get([learner.__ray_call__.remote(lambda _: setattr(mlp, "MIN_STEPS", step_count)) for learner in learners])
        return_local_learners(learners)

    set_min_steps(10)
    yield
    set_min_steps(mlp.MIN_STEPS)


@pytest.fixture(scope="module")
def train_model(ray_runtime, tiny_bert, tmp_path_factory):
    """Return a function that trains once for each (max_hops, text, recipe), and returns the model's directory."""
    data_directory = write_dataset_directory(
        tmp_path_factory.mktemp("matrix") / "data", train=TRAIN_FACTS, test=TEST_FACTS
    )
    entities = sorted({entity for head, _, tail in TRAIN_FACTS for entity in (head, tail)})
    descriptions = [(entity, entity, "town" if entity.startswith("city") else "lives in") for entity in entities]
    write_rows(data_directory / "entities.tsv", [("id", "name", "description"), *descriptions])

    @cache
    def train(max_hops, text, recipe):
        output_directory = tmp_path_factory.mktemp("trained") / "model"
        settings = SETTINGS | {"max_hops": max_hops, "seed": max_hops}
        arguments = [data_directory, "-o", output_directory, "--recipe", recipe, *RESOURCE_OPTIONS]
        if text:
            arguments.append("--text")
            settings["text_model"] = tiny_bert
        run_command("train", *arguments, *format_overrides(settings))
        return output_directory

    return train


@pytest.fixture(
    scope="module", params=[*QUICK_CASES, *(pytest.param(case, marks=pytest.mark.slow) for case in SLOW_CASES)], ids=str
)
def model(request, train_model, tmp_path_factory):
    case = request.param
    trained_directory = train_model(case.max_hops, case.text, case.recipe)
    if case.update == "none":
        return SavedModel(case, trained_directory, frozenset(TRAIN_FACTS), "works_in", "person0", TEST_FACTS)
    directory = tmp_path_factory.mktemp("updated") / "model"
    new_facts = SUPPORT_SET if case.update == "teach" else ADDED_FACTS
    run_command(case.update, trained_directory, write_rows(directory.with_name("new.tsv"), new_facts), "-o", directory)
    facts = frozenset(TRAIN_FACTS + new_facts)
    if case.update == "teach":
        return SavedModel(case, directory, facts, FEW_SHOT_RELATION, "person0", FEW_SHOT_TEST_FACTS)
    return SavedModel(case, directory, facts, "works_in", NEW_ENTITY, TEST_FACTS)


def get_triple(record):
    return record["head"], record["relation"], record["tail"]


def assert_valid_paths(paths, source, target, facts, max_hops):
    """Assert that each of `paths` is a simple path of at most `max_hops` of `facts` from `source` to `target`."""
    for path in paths:
        assert 1 <= len(path["steps"]) <= max_hops
        visited = [source]
        for step in path["steps"]:
            assert get_triple(step) in facts
            start, end = (step["tail"], step["head"]) if step["reversed"] else (step["head"], step["tail"])
            assert start == visited[-1]
            visited.append(end)
        assert visited[-1] == target
        assert len(set(visited)) == len(visited)
        assert 0 <= path["right"] <= path["cases"]


def assert_valid_answers(result, facts, max_hops):
    """Assert that the answers of an `ask --json` result are distinct, sorted and new, with valid paths."""
    answers = result["answers"]
    scores = [answer["score"] for answer in answers]
    assert len({answer["entity"] for answer in answers}) == len(answers) > 0
    assert scores == sorted(scores, reverse=True)
    for answer in answers:
        triple = result["entity"], result["relation"], answer["entity"]
        assert (triple[::-1] if result["heads"] else triple) not in facts
        assert 0 <= answer["confidence"] <= 1
        assert (answer["support"] == "paths") == bool(answer["paths"])
        assert_valid_paths(answer["paths"], result["entity"], answer["entity"], facts, max_hops)


def count_paths(records):
    return sum(len(record["paths"]) for record in records)


def test_quick_cases_cover_every_pair_of_values():
    values = {
        "max_hops": [1, 2, 4, 5],
        "text": [False, True],
        "recipe": ["default", "paper"],
        "update": ["none", "teach", "add"],
    }
    for first, second in combinations(values, 2):
        covered = {(getattr(case, first), getattr(case, second)) for case in QUICK_CASES}
        assert covered == set(product(values[first], values[second]))


def test_train_saves_the_requested_settings(model):
    loaded = kgrl.load(model.directory)
    assert loaded.recipe.max_hops == model.case.max_hops
    assert loaded.recipe.judge == (model.case.recipe == "default")
    assert ("meta_learner" in loaded.bundle.components) == model.case.text


def test_check_exports_the_graph_of_the_model(run_cli, model, tmp_path):
    report = json.loads(run_cli("check", model.directory, "-o", tmp_path / "facts.tsv", "--json"))
    exported = {tuple(line.split("\t")) for line in (tmp_path / "facts.tsv").read_text().splitlines()}
    assert exported == model.facts - set(SUPPORT_SET)
    assert report["facts"]["train"] == len(exported)


@pytest.mark.parametrize("heads", [False, True], ids=["tails", "heads"])
def test_ask_shows_valid_paths_for_each_query(run_cli, model, tmp_path, heads):
    entities = ["city3", "city4", "city5"] if heads else [model.head, "person1", "person2"]
    queries = list(product(entities, [model.relation, "lives_in"]))
    query_file = write_rows(tmp_path / "queries.tsv", queries)
    flags = ["--heads"] if heads else []
    output = run_cli("ask", model.directory, "--queries", query_file, "--top", 30, "--json", *flags)
    results = list(map(json.loads, output.splitlines()))
    assert [(result["entity"], result["relation"], result["heads"]) for result in results] == [
        (*query, heads) for query in queries
    ]
    for result in results:
        assert_valid_answers(result, model.facts, model.case.max_hops)
    assert sum(count_paths(result["answers"]) for result in results if result["relation"] == model.relation) > 0


def test_ask_prints_the_answers_of_its_json(run_cli, model):
    arguments = "ask", model.directory, model.head, model.relation, "--top", 3
    answers = json.loads(run_cli(*arguments, "--json"))["answers"]
    output = run_cli(*arguments)
    assert len(answers) == 3
    assert all(answer["name"] in output for answer in answers)


def test_ask_known_lists_stored_facts_first(run_cli, model):
    head, relation, _ = max(fact for fact in model.facts if fact[1] == model.relation)
    expected = {fact[2] for fact in model.facts if fact[:2] == (head, relation)}
    answers = json.loads(run_cli("ask", model.directory, head, relation, "--known", "--json"))["answers"]
    assert {answer["entity"] for answer in answers[: len(expected)] if answer["known"]} == expected
    for answer in answers:
        assert_valid_paths(answer["paths"], head, answer["entity"], model.facts, model.case.max_hops)


def test_ask_avoid_keeps_an_entity_and_a_relation_off_every_path(run_cli, model):
    arguments = "ask", model.directory, model.head, model.relation, "--top", 100, "--json"
    home_city = next(tail for head, relation, tail in model.facts if (head, relation) == (model.head, "lives_in"))
    assert home_city in {answer["entity"] for answer in json.loads(run_cli(*arguments))["answers"] if answer["paths"]}

    result = json.loads(run_cli(*arguments, "--avoid", home_city, "--avoid", "knows"))
    remaining_facts = {fact for fact in model.facts if home_city not in fact and "knows" not in fact}
    assert_valid_answers(result, remaining_facts, model.case.max_hops)
    assert home_city not in {answer["entity"] for answer in result["answers"]}


def test_why_agrees_with_ask(run_cli, model):
    answers = json.loads(run_cli("ask", model.directory, model.head, model.relation, "--json"))["answers"]
    arguments = "why", model.directory, model.head, model.relation, answers[1]["entity"]
    explanation = json.loads(run_cli(*arguments, "--json"))
    assert explanation["rank"] == 2
    [confidence] = kgrl.load(model.directory).confidence([(model.head, model.relation, answers[1]["entity"])])
    assert explanation["confidence"] == pytest.approx(confidence)
    assert [answer["entity"] for answer in explanation["outranked_by"]] == [answers[0]["entity"]]
    assert_valid_paths(explanation["paths"], model.head, answers[1]["entity"], model.facts, model.case.max_hops)
    assert answers[0]["name"] in run_cli(*arguments)


def test_why_finds_a_path_of_max_hops_and_none_longer(run_cli, model):
    max_hops = model.case.max_hops
    arguments = "why", model.directory, CHAIN[0], model.relation
    in_range = json.loads(run_cli(*arguments, CHAIN[max_hops], "--json"))
    paths = in_range["paths"] or [in_range["unsupported_path"]]
    assert [len(path["steps"]) for path in paths] == [max_hops]
    assert_valid_paths(paths, CHAIN[0], CHAIN[max_hops], model.facts, max_hops)
    out_of_range = json.loads(run_cli(*arguments, CHAIN[max_hops + 1], "--json"))
    assert (out_of_range["status"], out_of_range["paths"]) == ("no path", [])


def test_suggest_exports_new_facts_with_valid_paths(run_cli, model, tmp_path):
    suggestions = kgrl.load(model.directory).suggest([model.relation, "lives_in"], top=12, questions=40)
    records = suggestions.to_dict()["suggestions"]
    triples = list(map(get_triple, records))
    confidences = [record["confidence"] for record in records]
    assert len(set(triples)) == len(triples) == 12
    assert not set(triples) & (model.facts | set(TEST_FACTS))
    assert confidences == sorted(confidences, reverse=True)
    for record in records:
        assert_valid_paths(record["paths"], record["head"], record["tail"], model.facts, model.case.max_hops)

    arguments = "--relation", model.relation, "--relation", "lives_in", "--top", 12, "--questions", 40
    run_cli("suggest", model.directory, *arguments, "-o", tmp_path / "review.csv")
    with (tmp_path / "review.csv").open(encoding="utf-8-sig", newline="") as file:
        assert list(map(get_triple, csv.DictReader(file))) == triples
    for suffix in ("nt", "html"):
        suggestions.save(tmp_path / f"review.{suffix}")
    statements = [line for line in (tmp_path / "review.nt").read_text().splitlines() if line.startswith("<")]
    for triple, statement in zip(triples, statements, strict=True):
        assert all(iri.endswith(f"{id_}>") for id_, iri in zip(triple, statement.split()[:3], strict=True))
    assert json.dumps(triples[0]) in (tmp_path / "review.html").read_text()


def test_add_makes_a_fact_of_a_new_entity_known(run_cli, model, tmp_path):
    new_facts = [("visitor", "lives_in", "city1"), ("visitor", model.relation, "city2")]
    run_cli("add", model.directory, write_rows(tmp_path / "new.tsv", new_facts), "-o", tmp_path / "model")
    assert json.loads(run_cli("why", tmp_path / "model", *new_facts[1], "--json"))["status"] == "known"
    result = json.loads(run_cli("ask", tmp_path / "model", "visitor", model.relation, "--top", 100, "--json"))
    assert_valid_answers(result, model.facts | set(new_facts), model.case.max_hops)
    assert "city1" in {answer["entity"] for answer in result["answers"] if answer["paths"]}


def test_teach_finds_the_rule_of_a_support_set(run_cli, model, tmp_path):
    support_set = [(tail, "contains", head) for head, relation, tail in TRAIN_FACTS if relation == "lies_in"][:3]
    run_cli("teach", model.directory, write_rows(tmp_path / "support.tsv", support_set), "-o", tmp_path / "model")
    updated = kgrl.load(tmp_path / "model")
    (summary,) = (summary for summary in updated.taught() if summary.relation == "contains")
    assert summary.rules[0] == ([("lies_in", True)], 3)
    result = updated.ask("country3", "contains", top=100).to_dict()
    assert_valid_answers(result, model.facts | set(support_set), model.case.max_hops)
    assert {"city3", "city7", "city11"} <= {answer["entity"] for answer in result["answers"] if answer["paths"]}


def test_evaluate_matches_the_ranks_of_why(run_cli, model, tmp_path):
    """`evaluate` filters out every test fact and `why` does not, so each query here has one test answer."""
    facts = list({fact[:2]: fact for fact in model.test_facts if fact[1] == model.relation}.values())[:4]
    scores = json.loads(run_cli("evaluate", model.directory, write_rows(tmp_path / "test.tsv", facts), "--json"))
    loaded = kgrl.load(model.directory)
    ranks = np.array([loaded.why(*fact).rank for fact in facts])
    assert scores["facts"] == len(facts)
    assert scores["tail"]["mrr"] == pytest.approx(np.mean(1 / ranks))
    assert "MRR" in run_cli("evaluate", model.directory, "--by", "relation", "--by", "distance")


def test_warm_start_updates_the_policy_and_keeps_the_facts(run_cli, model, tmp_path):
    step_counts = STEP_COUNTS | {"epochs": 1}
    run_cli("train", model.directory, "-o", tmp_path / "model", *RESOURCE_OPTIONS, *format_overrides(step_counts))
    before = kgrl.load(model.directory)
    after = kgrl.load(tmp_path / "model")
    assert (after.recipe.max_hops, after.recipe.text) == (model.case.max_hops, model.case.text)
    dataset = after.dataset
    assert {*dataset.decode_facts(dataset.train), *dataset.decode_facts(dataset.few_shot)} == model.facts
    old_embeddings = before.bundle.components["policy"]["relations"]
    assert not np.array_equal(old_embeddings, after.bundle.components["policy"]["relations"])
    result = after.ask(model.head, model.relation, top=100).to_dict()
    assert_valid_answers(result, model.facts, model.case.max_hops)
    assert count_paths(result["answers"]) > 0
