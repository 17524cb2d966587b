import json
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from graphs import make_synthetic_facts

import kgrl
from kgrl.nn.kge import compute_all_logits
from kgrl.tabular import ResultList
from kgrl.trainers.tune.results import Tuned
from kgrl.trainers.tune.trial import Trial

MODELS_DIRECTORY = Path(__file__).parents[1] / "models"


@pytest.fixture(scope="module")
def model():
    return kgrl.load(MODELS_DIRECTORY / "format-3")


def test_answers_table_has_facts_in_stored_direction(model):
    answers = model.ask("country1", "citizen_of", heads=True, top=3)
    frame = answers.to_pandas()
    assert frame["head"].tolist() == [answer.entity for answer in answers.answers]
    assert frame["confidence"].tolist() == [answer.confidence for answer in answers.answers]
    assert frame["rank"].tolist() == [1, 2, 3]
    assert set(frame["tail"]) == {"country1"}
    assert set(frame["tail_name"]) == {"Land 1"}
    assert frame["rule_support"][0] == answers.answers[0].paths[0].right


def test_batch_table_keeps_invalid_query(model):
    queries = [("person7", "citizen_of"), ("nobody", "citizen_of")]
    frame = model.ask_many(queries, top=2).to_pandas()
    assert frame["query"].tolist() == [0, 0, 1]
    assert frame["head"].tolist() == ["person7", "person7", "nobody"]
    assert frame["error"].notna().tolist() == [False, False, True]
    assert next(model.ask_many(queries)).entity == "person7"


def test_tables_hold_results(model):
    suggestions = model.suggest("citizen_of", top=5, questions=50)
    assert suggestions.to_pandas()["tail"].tolist() == [suggestion.tail for suggestion in suggestions]
    explanation = model.why("person7", "citizen_of", "country1")
    assert explanation.to_pandas()[["status", "rank"]].to_numpy().tolist() == [[explanation.status, explanation.rank]]
    assert model.taught().to_pandas()["best_rule"].tolist() == ["-lives_in-> -lies_in->"]
    rules = model.rules("citizen_of")
    assert rules.to_pandas()["precision"].tolist() == [rule.precision for rule in rules]
    changes = model.add([("newcomer", "lives_in", "city1")]).changes.to_pandas().set_index("change")
    assert (changes["head"]["added"], changes["entity"]["new_entities"]) == ("newcomer", "newcomer")


def test_trials_table_has_settings_and_rungs(model, tmp_path):
    trials = ResultList(
        [Trial(1, {"width": 8}, [0.1, 0.3], "finished"), Trial(0, {"width": 4}, [0.2], "stopped early")]
    )
    frame = Tuned(model, trials, result_grid=None).to_pandas()
    assert frame.equals(trials.to_pandas())
    assert frame[["number", "width", "mrr_2"]].fillna(-1).to_numpy().tolist() == [[1, 8, 0.3], [0, 4, -1]]
    trials.save(tmp_path / "trials.jsonl")
    assert json.loads((tmp_path / "trials.jsonl").read_text().splitlines()[0])["scores"] == [0.1, 0.3]


def test_empty_table_has_columns(model):
    expected = model.score([("person7", "citizen_of", "country1")]).to_pandas()
    frame = model.score([]).to_pandas()
    assert frame.empty
    assert list(frame) == list(expected)


def test_dict_results_stay_dicts(model):
    result = model.evaluate()
    assert isinstance(result, dict)
    assert json.loads(json.dumps(result)) == result == pickle.loads(pickle.dumps(result))
    assert result.to_pandas().set_index("side")["mrr"]["tail"] == result["tail"]["mrr"]
    assert result.to_pandas("by_relation")["tail_mrr"].tolist() == [row["tail"]["mrr"] for row in result["by_relation"]]
    assert result.to_pandas("alone")["alone"].tolist() == list(result["alone"])
    with pytest.raises(kgrl.KgrlError, match="by_relation"):
        result.to_pandas("relations")
    report = kgrl.check(make_synthetic_facts()[0])
    assert report.to_pandas()["facts_train"].tolist() == [report["facts"]["train"]]
    assert report.to_pandas("files")["rows"].tolist() == [report["files"][0]["rows"]]


def test_model_module_does_not_import_pandas():
    code = "import sys, kgrl.cli, kgrl.model; print('pandas' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"


def test_embeddings_reproduce_kge_scores(model):
    entities = model.embeddings()
    source = model.dataset.entities.index("person7")
    for kind, offset in (("relations", 1), ("inverse_relations", 2)):
        relation = 2 * model.dataset.relations.index("lives_in") + offset
        expected = compute_all_logits(model.predictor.candidate_generator.kge, np.array([source]), np.array([relation]))
        query = entities["person7"].view(np.complex64) * model.embeddings(kind)["lives_in"].view(np.complex64)
        scores = (entities.vectors.view(np.complex64).conj() @ query).real
        np.testing.assert_allclose(scores, expected[0], atol=1e-4)
    assert entities.source == "complex"
    assert np.array_equal(entities.to_pandas().loc["country1"], entities["Land 1"])
    assert "pays_tax_in" not in model.embeddings("relations").ids
    entities.vectors[:] = 0
    assert model.embeddings()["person7"].any()


@pytest.mark.parametrize("base_model", ["kge", "policy"])
def test_embeddings_include_added_entity(model, base_model):
    updated = model.add([("first", "lives_in", "city1"), ("second", "lives_in", "city2")])
    embeddings = updated.embeddings(base_model=base_model)
    assert len(embeddings) == len(model.embeddings()) + 2
    assert not np.allclose(embeddings["first"], embeddings["second"])


def test_embeddings_support_membership_iteration_and_list_index(model):
    embeddings = model.embeddings()
    assert "person7" in embeddings
    assert "nobody" not in embeddings
    assert list(embeddings) == embeddings.ids
    assert np.array_equal(embeddings[["city1", "Land 0"]], [embeddings["city1"], embeddings["country0"]])


def test_embeddings_reject_entities_that_share_one_vector(model, monkeypatch):
    components = model.predictor.candidate_generator.context.components
    weights = components["policy"]
    monkeypatch.setitem(weights, "entities.weight", np.zeros_like(weights["entities.weight"]))
    with pytest.raises(kgrl.KgrlError, match="trained on another graph"):
        model.embeddings(base_model="policy")


def test_embeddings_fall_back_to_policy():
    model = kgrl.load(MODELS_DIRECTORY / "variants" / "format-1-no-reranker")
    embeddings = model.embeddings()
    assert embeddings.source == "policy"
    assert embeddings.vectors.shape == (len(embeddings.ids), model.recipe.width)
    with pytest.raises(kgrl.KgrlError, match='no embeddings from "kge"'):
        model.embeddings(base_model="kge")
