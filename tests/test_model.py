import subprocess
import sys

import pytest
from graphs import SMOKE_SETTINGS, make_dataset, make_synthetic_facts

import kgrl
from kgrl import KgrlError

TRAIN, TEST = make_synthetic_facts()


@pytest.fixture(scope="module")
def model(trained_model_directory):
    return kgrl.load(trained_model_directory)


def test_ask_supports_top_answer_with_ground_truth_path(model):
    person, _, country = TEST[0]
    [city] = [tail for head, relation, tail in TRAIN if (head, relation) == (person, "lives_in")]
    top_answer = model.ask(person, "citizen_of").to_dict()["answers"][0]
    assert top_answer["entity"] == country
    path = top_answer["paths"][0]
    steps = [(step["head"], step["relation"], step["tail"]) for step in path["steps"]]
    assert steps == [(person, "lives_in", city), (city, "lies_in", country)]
    assert [step["reversed"] for step in path["steps"]] == [False, False]
    assert [step["sources"] for step in path["steps"]] == [
        [{"file": "train.tsv", "line": TRAIN.index(step) + 1, "extra": {}}] for step in steps
    ]
    assert path["good"]
    assert (path["right"], path["cases"], path["estimated"]) == (250, 300, False)  # 50 of them are test facts.
    assert person in [answer.entity for answer in model.ask(country, "citizen_of", heads=True).answers]


@pytest.mark.parametrize("heads", [False, True])
def test_ask_many_returns_simple_paths_of_training_facts_from_query_to_answer(
    ray_runtime, synthetic_dataset_directory, heads
):
    model = kgrl.train(synthetic_dataset_directory, settings=SMOKE_SETTINGS | {"max_hops": 4})
    facts = set(TRAIN)
    path_count = 0
    for answers in model.ask_many([(fact[2 if heads else 0], fact[1]) for fact in TRAIN[::20]], heads=heads):
        scores = [answer.score for answer in answers.answers]
        assert scores == sorted(scores, reverse=True)
        for answer in answers.answers:
            assert answer.support == ("paths" if answer.paths else "embedding")
            for path in answer.paths:
                visited = [answers.entity]
                path_count += 1
                for step in path.steps:
                    assert (step.head, step.relation, step.tail) in facts
                    assert visited[-1] == (step.tail if step.reversed else step.head)
                    visited.append(step.head if step.reversed else step.tail)
                assert visited[-1] == answer.entity
                assert len(set(visited)) == len(visited)
    assert path_count > 500


def test_ask_matches_ask_many(model):
    queries = [fact[:2] for fact in TEST]
    for query, batched in zip(queries, model.ask_many(queries, top=1), strict=True):
        [single] = model.ask(*query, top=1).answers
        assert single.entity == batched.answers[0].entity
        assert single.confidence == pytest.approx(batched.answers[0].confidence, abs=1e-3)


def test_ask_many_omits_known_and_held_out_answers_unless_requested(model):
    facts = [fact for fact in TRAIN if fact[1] == "citizen_of"]
    queries = [fact[:2] for fact in facts]
    for (_, _, tail), without_known, with_known in zip(
        facts, model.ask_many(queries), model.ask_many(queries, known=True), strict=True
    ):
        assert tail not in [answer.entity for answer in without_known.answers]
        assert without_known.hidden == 1
        assert [answer.entity for answer in with_known.answers if answer.known] == [tail]
        assert with_known.answers[0].confidence == 1
        assert with_known.answers[1:] == without_known.answers[:-1]


def test_ask_many_omits_validation_facts_from_answers_and_paths(ray_runtime):
    model = kgrl.train(make_dataset(TRAIN, valid=TEST), settings=SMOKE_SETTINGS)
    for answers, (_, _, tail) in zip(model.ask_many([fact[:2] for fact in TEST]), TEST, strict=True):
        assert tail not in [answer.entity for answer in answers.answers]
    results = model.ask_many([fact[:2] for fact in TEST], known=True)
    paths = [path for result in results for answer in result.answers for path in answer.paths]
    steps = {(step.head, step.relation, step.tail) for path in paths for step in path.steps}
    assert steps
    assert steps <= set(TRAIN)
    assert model.evaluate() == model.bundle.held_out


def test_ask_many_reports_unknown_name_and_answers_other_queries(model):
    with pytest.raises(KgrlError, match=r'No entity "Person7"\. Did you mean "person7"'):
        model.ask("Person7", "citizen_of")
    invalid, valid = model.ask_many([("person7", "citizenof"), ("person7", "citizen_of")], top=1)
    assert (invalid.answers, invalid.error) == ([], 'No relation "citizenof". Did you mean "citizen_of"?')
    assert valid.answers[0].entity == TEST[7][2]


def test_evaluate_skips_training_facts_and_scores_unseen_entities(model, caplog):
    with pytest.raises(KgrlError, match="in the model's graph"):
        model.evaluate(TRAIN)
    assert model.evaluate(TRAIN[:5] + TEST) | {"split": "test"} == model.evaluate()
    assert "Not scoring 5 of 55" in caplog.text
    scores = model.evaluate([("a stranger", "citizen_of", "country0")])
    assert scores["tail"]["mrr"] == 1 / ((1 + 381) / 2)


def test_load_preserves_answers_and_special_character_ids(ray_runtime, tmp_path):
    facts = [
        ("007", "r_inverse", "7"),
        ("NA", "r", "null"),
        ("7", "r", "NA"),
        ("=1+1", "r", "=1+1"),
        ('<b>"é"</b>', "r", "007"),
    ]
    trained = kgrl.train(make_dataset(facts), settings=SMOKE_SETTINGS)
    trained.save(tmp_path / "m")
    loaded = kgrl.load(tmp_path / "m")
    queries = [(fact[0], relation) for fact in facts for relation in ("r", "r_inverse")]
    assert list(loaded.ask_many(queries, known=True)) == list(trained.ask_many(queries, known=True))
    assert {answer.entity for answer in loaded.ask("007", "r").answers} >= {"7", "NA", '<b>"é"</b>'}
    with pytest.raises(KgrlError, match="too small"):
        loaded.evaluate()


def test_save_writes_identical_files_and_scores(model, trained_model_directory, tmp_path):
    model.save(tmp_path / "copy")
    files = [
        {path.relative_to(directory): path.read_bytes() for path in directory.rglob("*.*")}
        for directory in (trained_model_directory, tmp_path / "copy")
    ]
    assert files[0] == files[1]
    assert kgrl.load(tmp_path / "copy").evaluate() == model.evaluate()


def test_ask_command_imports_no_training_dependency(trained_model_directory):
    modules = list_imported_modules("ask", trained_model_directory, "person0", "knows")
    assert "torch" in modules
    assert not modules & {"ray", "torch_geometric", "transformers", "matplotlib"}


def test_help_imports_no_numerical_library():
    modules = list_imported_modules("--help")
    assert "cyclopts" in modules
    assert not modules & {"numpy", "pyarrow", "torch"}


def list_imported_modules(*arguments):
    process = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "kgrl", *arguments], capture_output=True, text=True, check=True
    )
    return {line.split("|")[-1].strip() for line in process.stderr.splitlines()}
