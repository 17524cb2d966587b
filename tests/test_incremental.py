"""Updating a trained model's facts, and warm starts from the result."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from graphs import SMOKE_SETTINGS, make_synthetic_facts, write_dataset_directory
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from pytest import approx

import kgrl
from kgrl import KgrlError
from kgrl.atomic_io import lock_run_directory
from kgrl.data.provenance import Origin
from kgrl.model import Model
from kgrl.trainers.pipeline import Pipeline
from kgrl.trainers.warm_start import WarmStart

TRAIN, TEST = make_synthetic_facts()
NEW_FACTS = [(f"a newcomer {i}", "lives_in", f"a town {i % 10}" if i % 2 else f"city{i % 10}") for i in range(60)]
NEW_FACTS += [(f"a town {i}", "lies_in", f"country{i}") for i in range(1, 10, 2)]
NEW_FACTS += [(f"a newcomer {i}", "visited", f"country{(7 * i + 3) % 20}") for i in range(60)]
MISSING_FACTS = [(f"a newcomer {i}", "citizen_of", f"country{i % 10}") for i in range(60)]


@pytest.fixture(scope="module")
def model(trained_model_directory):
    return kgrl.load(trained_model_directory)


@pytest.fixture(scope="module")
def extended_model(model):
    return model.add(NEW_FACTS)


@pytest.fixture(scope="module")
def stored_model():
    """Needs no training. It has a text model, a taught relation and a rejected fact."""
    return kgrl.load(Path(__file__).parent / "models" / "format-2")


def make_marks(label, *facts):
    return [{"head": head, "relation": relation, "tail": tail, "kgrl_mark": label} for head, relation, tail in facts]


def get_answers(model, entity, relation, **options):
    return [answer.entity for answer in model.ask(entity, relation, top=400, **options).answers]


def get_embedding(model, component, entity):
    return model.bundle.components[component]["entities.weight"][model.dataset.entities.index(entity)]


def get_eligible_facts(model):
    dataset = model.dataset
    return set(dataset.decode_facts(dataset.train[WarmStart.from_bundle(model.bundle).eligible_F]))


def list_incident_facts(entity):
    return [fact for fact in TRAIN if entity in fact[::2]]


ENTITY_IDS = ["a newcomer", "z newcomer", "city0", "country3", "person0", "person7", "person99"]
entity_ids = st.sampled_from(ENTITY_IDS)
fact_lists = st.lists(st.tuples(entity_ids, st.sampled_from(["knows", "visited"]), entity_ids), min_size=1, max_size=4)


@settings(max_examples=6, phases=[Phase.generate])
@given(st.lists(st.tuples(fact_lists, entity_ids, st.integers(1, 9)), min_size=1, max_size=2))
def test_updates_equal_a_full_rebuild(stored_model, operations):
    model = stored_model
    expected_facts = set(TRAIN)
    for added_facts, entity, removed_count in operations:
        expected_facts |= set(added_facts)
        extended = model.add(added_facts)
        removed_facts = sorted(fact for fact in expected_facts if entity in fact[::2])[:removed_count] or added_facts
        expected_facts -= set(removed_facts)
        model = extended.remove(removed_facts)
        assert set(model.dataset.decode_facts(model.dataset.train)) == expected_facts
        for updated in (extended, model):
            components = {
                name: state for name, state in updated.bundle.components.items() if name != "policy_encodings"
            }
            rebuilt = Model(replace(updated.bundle, components=components))
            np.testing.assert_equal(tuple(updated.graph), tuple(rebuilt.graph))
            encodings = [other.bundle.components["policy_encodings"]["encoded_NE"] for other in (updated, rebuilt)]
            np.testing.assert_allclose(*encodings, atol=1e-5)
            scores = [
                {a.entity: a.score for a in other.ask("person1", "knows").answers} for other in (updated, rebuilt)
            ]
            assert scores[0] == approx(scores[1], abs=1e-3)
            for component in ("policy", "kge"):
                embeddings = [get_embedding(other, component, "person98") for other in (updated, stored_model)]
                assert np.array_equal(*embeddings)


def test_add_encodes_only_the_entities_whose_edges_changed(stored_model):
    cache = stored_model.bundle.components["policy_encodings"]
    zeroed = {"policy_encodings": cache | {"encoded_NE": np.zeros_like(cache["encoded_NE"])}}
    model = Model(replace(stored_model.bundle, components=stored_model.bundle.components | zeroed))
    updated = model.add([("a newcomer", "knows", "person7")])
    rows = np.flatnonzero(updated.bundle.components["policy_encodings"]["encoded_NE"].any(1))
    assert [updated.dataset.entities.ids[row] for row in rows] == ["person7", "a newcomer"]


def test_remove_undoes_add(stored_model, caplog):
    restored = stored_model.add(NEW_FACTS).remove(NEW_FACTS)
    assert restored.dataset.entities == stored_model.dataset.entities
    for name, arrays in stored_model.bundle.components.items():
        for key, array in arrays.items():
            np.testing.assert_allclose(restored.bundle.components[name][key], array, atol=1e-5, err_msg=f"{name}.{key}")
    assert sorted(restored.changes.removed) == sorted(NEW_FACTS)
    assert "The weights keep what they learned until training goes on" in caplog.text


def test_remove_fits_a_new_entity_again_without_the_removed_fact(stored_model):
    kept, mistaken = ("newcomer", "lives_in", "city3"), ("newcomer", "visited", "country9")
    corrected = stored_model.add([kept, mistaken]).remove([mistaken])
    expected = get_embedding(stored_model.add([kept]), "kge", "newcomer")
    assert get_embedding(corrected, "kge", "newcomer") == approx(expected, abs=1e-5)


def test_remove_takes_a_fact_off_paths_and_an_entity_out_of_answers(stored_model):
    lives_in, _, knows = TRAIN[60:63]
    assert knows[2] in get_answers(stored_model, "person0", "knows", known=True)
    reduced = stored_model.remove([lives_in, *list_incident_facts(knows[2])])
    assert knows[2] not in get_answers(reduced, "person0", "knows", known=True)
    assert reduced.changes.removed_entities == [knows[2]]
    steps = [
        step for answer in reduced.ask("person0", "citizen_of").answers for path in answer.paths for step in path.steps
    ]
    assert steps
    assert lives_in not in {(step.head, step.relation, step.tail) for step in steps}
    assert reduced.why(*lives_in).status not in ("known", "rejected")


def test_remove_takes_out_a_taught_relation(stored_model):
    reduced = stored_model.remove(list(stored_model.dataset.decode_facts(stored_model.dataset.few_shot)))
    assert (reduced.taught(), reduced.changes.removed_relations) == ([], ["pays_tax_in"])
    with pytest.raises(KgrlError, match='No relation "pays_tax_in"'):
        reduced.ask("person0", "pays_tax_in")


@pytest.mark.parametrize("relation", ["knows", "visited"], ids=["middle", "last"])
def test_relation_without_facts_keeps_its_index_through_save_and_warm_start(ray_runtime, model, tmp_path, relation):
    facts = [fact for fact in TRAIN if fact[1] == relation]
    model.remove([*facts, *list_incident_facts("city0")]).save(tmp_path / "reduced")
    overrides = dict.fromkeys(("epoch_updates", "scorer_updates", "surveyor_updates"), 2) | {"judge_facts": 14}
    overrides |= {"epochs": 2, "cycle_length": 2, "learning_rate": 1e-5, "entity_learning_rate": 1e-5}
    retrained = kgrl.train(tmp_path / "reduced", settings=overrides)
    assert get_embedding(retrained, "policy", "person7") == approx(get_embedding(model, "policy", "person7"), abs=1e-3)
    assert relation not in {suggestion.relation for suggestion in retrained.suggest(questions=200)}
    with pytest.raises(KgrlError, match=f'"{relation}" has no fact left'):
        retrained.ask("person0", relation)
    restored = retrained.add(facts)
    assert restored.why(*facts[0]).status == "known"
    assert get_eligible_facts(restored) & set(facts) <= get_eligible_facts(model)


def test_warm_start_never_holds_out_a_trained_fact_that_was_removed_and_added_again(stored_model, tmp_path):
    eligible = get_eligible_facts(stored_model)
    facts = [next(fact for fact in TRAIN if fact not in eligible), min(eligible)]
    stored_model.remove(facts).save(tmp_path / "reduced")
    reduced = kgrl.load(tmp_path / "reduced")
    assert get_eligible_facts(reduced.add(facts)) == eligible
    export = write_dataset_directory(tmp_path / "export", train=[f for f in TRAIN if f not in facts], test=facts)
    synchronized = reduced.sync(export).dataset
    assert list(synchronized.decode_facts(synchronized.test)) == facts[1:]


def test_add_removes_an_accepted_fact_that_is_rejected_later(stored_model, run_cli, tmp_path):
    stored_model.add(make_marks("accept", TEST[0])).save(tmp_path / "accepted")
    (tmp_path / "marks.csv").write_text(f"head,relation,tail,kgrl_mark\n{','.join(TEST[0])},reject\n")
    output = run_cli("add", tmp_path / "accepted", tmp_path / "marks.csv", "-o", tmp_path / "rejected")
    assert "Removed 1 fact:\n  - person0 -citizen_of-> Land 11\n" in output
    rejected = kgrl.load(tmp_path / "rejected")
    assert rejected.why(*TEST[0]).status == "rejected"
    assert TEST[0][2] not in get_answers(rejected, *TEST[0][:2], known=True)


def test_marks_keep_the_score_from_before_the_first_mark(stored_model):
    def get_marks(model):
        marks = model.bundle.components["marks"]
        values = zip(marks["is_accepted"].tolist(), marks["score"].tolist(), strict=True)
        return dict(zip(model.dataset.decode_facts(marks["facts"]), values, strict=True))

    accepted = stored_model.add(make_marks("accept", TEST[0]))
    (expected_score,) = stored_model.predictor.score_marks(stored_model.dataset.test[:1])
    assert get_marks(accepted)[TEST[0]] == (True, approx(expected_score))
    rejected = accepted.remove(list_incident_facts("city0")).add(make_marks("reject", TEST[0]))
    assert get_marks(rejected)[TEST[0]] == (False, approx(expected_score))
    assert TEST[0] not in get_marks(rejected.remove(make_marks("reject", TEST[0])))


def test_symmetric_declaration_hides_the_reverses_of_rejected_and_stored_facts(stored_model, tmp_path):
    offered = get_answers(stored_model, "person0", "knows")[0]
    undeclared = stored_model.add(make_marks("reject", (offered, "knows", "person0")))
    assert offered in get_answers(undeclared, "person0", "knows")
    undeclared.add(layout=kgrl.Layout(symmetric=("knows",))).save(tmp_path / "declared")
    declared = kgrl.load(tmp_path / "declared")
    assert offered not in get_answers(declared, "person0", "knows")
    assert declared.why("person0", "knows", offered).status == "rejected"
    assert declared.why(*TRAIN[62][::-1]).status == "known" != undeclared.why(*TRAIN[62][::-1]).status
    suggested = {(fact.tail, "knows", fact.head) for fact in declared.suggest("knows", top=500, questions=40)}
    assert not suggested & {*TRAIN, (offered, "knows", "person0")}
    assert offered in get_answers(declared.remove(layout=kgrl.Layout(symmetric=("knows",))), "person0", "knows")


def test_remove_and_sync_commands_print_the_changes(stored_model, run_cli, tmp_path, caplog):
    stored_model.add(make_marks("accept", TEST[0]) + make_marks("reject", TRAIN[1])).save(tmp_path / "reviewed")
    export = write_dataset_directory(tmp_path / "export", train=[*TRAIN[1:], ("new", "knows", "person0")], test=TEST)
    assert run_cli("sync", tmp_path / "reviewed", export, "-o", tmp_path / "synced").splitlines() == [
        "Added 1 fact:",
        "  + new -knows-> person0",
        "Removed 1 fact:",
        "  - city0 -lies_in-> Land 0",
        "Added 1 new entity (new).",
        f"The model has 3 marks from reviews. Saved to {tmp_path / 'synced'}.",
    ]
    assert "A reviewer rejected 1 of the data's facts" in caplog.text
    synced = kgrl.load(tmp_path / "synced")
    assert [synced.why(*fact).status for fact in (TEST[0], TRAIN[1])] == ["known", "rejected"]
    assert synced.why(*TRAIN[4]).sources == [Origin("train.tsv", 4, {})]
    (tmp_path / "wrong.tsv").write_text("new\tknows\tperson0\n")
    output = run_cli("remove", tmp_path / "synced", tmp_path / "wrong.tsv", "-o", tmp_path / "synced", "--overwrite")
    assert "Removed 1 fact:\n  - new -knows-> person0\nNo fact is left of 1 entity (new)." in output
    assert "new" not in kgrl.load(tmp_path / "synced").dataset.entities


def test_add_predicts_new_entities_and_preserves_old_accuracy(model, extended_model):
    result = extended_model.evaluate(MISSING_FACTS)
    assert min(result["tail"]["mrr"], result["head"]["mrr"]) >= 0.9
    assert extended_model.evaluate()["tail"]["mrr"] == approx(model.evaluate()["tail"]["mrr"], abs=0.02)
    assert "a town 1" not in model.dataset.entities


def test_add_reindexes_embeddings_and_provenance_and_fits_new_embeddings(model, extended_model):
    new_indices = [extended_model.dataset.entities.index(id_) for id_ in model.dataset.entities.ids]
    for component in ("policy", "kge"):
        old_embeddings = model.bundle.components[component]["entities.weight"]
        new_embeddings = extended_model.bundle.components[component]["entities.weight"]
        assert np.array_equal(new_embeddings[new_indices], old_embeddings[: len(new_indices)])
    assert np.linalg.norm(extended_model.bundle.components["kge"]["entities.weight"], axis=1).min() > 0
    assert extended_model.why(*TRAIN[4]).sources == [Origin("train.tsv", 5, {})]
    assert extended_model.why(*NEW_FACTS[2]).sources == [Origin("tuples", 3, {})]


def test_add_resolves_names_and_moves_test_fact_into_graph(model, tmp_path):
    (tmp_path / "names.csv").write_text("id,name\nperson0,Ann\nperson1,Bo\nperson2,Bo\nnew,Cy\n")
    named_model = model.add(entities=tmp_path / "names.csv")
    updated = named_model.add([("Ann", *TEST[0][1:]), ("Cy", "knows", "Ann")])
    assert updated.why(*TEST[0]).status == updated.why("new", "knows", "person0").status == "known"
    assert (len(updated.dataset.test), updated.graph.num_entities) == (49, 381)
    assert updated.ask("Cy", "knows", known=True).answers[0].name == "Ann"
    with pytest.raises(KgrlError, match=r"(?s)More than one entity .*person1.*person2"):
        named_model.add([("Bo", "knows", "Ann")])


def test_add_resolves_names_from_same_call_and_display_names(model):
    names = {"id": ["new", "person1", "person2"], "name": ["Cy", "Bo", "Bo"]}
    updated = model.add([("Cy", "knows", "Bo (person2)")], entities=names)
    assert updated.why("new", "knows", "person2").status == "known"
    assert len(updated.dataset.entities) == len(model.dataset.entities) + 1


def test_add_is_idempotent(extended_model):
    updated = extended_model.add(NEW_FACTS)
    assert updated.why(*NEW_FACTS[2]) == extended_model.why(*NEW_FACTS[2])
    assert np.array_equal(updated.dataset.train, extended_model.dataset.train)


def test_add_command_takes_lock_and_recovers_from_interrupted_save(model, run_cli, tmp_path):
    directory = tmp_path / "m"
    model.save(directory)
    facts_file = tmp_path / "a.tsv"
    facts_file.write_text("x\tknows\tperson0\n")
    with lock_run_directory(tmp_path / "m.run"), pytest.raises(KgrlError, match="Another run"):
        run_cli("add", directory, facts_file, "-o", directory, "--overwrite")
    directory.rename(tmp_path / "m.kgrl-replaced")
    assert "1 fact and 1 new entity (x)" in run_cli("add", directory, facts_file, "-o", directory, "--overwrite")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.tsv", "m"]


def test_warm_start_never_holds_out_accepted_suggestions(model):
    reviewed = model.add([{"head": h, "relation": r, "tail": t, "kgrl_mark": "accept"} for h, r, t in TEST])
    control = model.add(TEST)
    eligible_count = WarmStart.from_bundle(reviewed.bundle).eligible_F.sum()
    assert eligible_count == WarmStart.from_bundle(control.bundle).eligible_F.sum() - len(TEST)


def test_add_refuses_new_relation(model):
    with pytest.raises(KgrlError, match=r'"know"\. Did you mean "knows"'):
        model.add([("person0", "know", "person1")])


def test_train_warm_starts_from_extended_model(ray_runtime, extended_model, tmp_path):
    extended_model.save(tmp_path / "extended")
    budget_keys = ("epoch_updates", "scorer_updates", "surveyor_updates", "judge_facts")
    overrides = {key: SMOKE_SETTINGS[key] for key in budget_keys}
    overrides |= {"learning_rate": 1e-5, "entity_learning_rate": 1e-5}  # Too low to learn the rule from scratch.
    retrained = kgrl.train(tmp_path / "extended", tmp_path / "retrained", settings=overrides)
    assert retrained.evaluate(MISSING_FACTS)["alone"]["walker"]["tail"]["mrr"] > 0.9
    for component, key, max_change in (("policy", "relations", 1e-3), ("gnn", "relation_count_embedding", 0.05)):
        change = retrained.bundle.components[component][key] - extended_model.bundle.components[component][key]
        assert 0 < abs(change).max() < max_change
    with pytest.raises(KgrlError, match="cannot change width"):
        kgrl.train(extended_model, settings={"width": 32})
    with pytest.raises(KgrlError, match="is a model, but data is required"):
        kgrl.read(tmp_path / "extended")


def test_warm_start_holds_out_only_untrained_facts(model, extended_model):
    dataset = extended_model.dataset
    warm_start = WarmStart.from_bundle(extended_model.bundle)
    old_held_out = set(model.dataset.decode_facts(Pipeline(model.dataset).data.split.held_out_from_train))
    new_split = Pipeline(dataset, warm_start=warm_start).data.split
    new_held_out = set(dataset.decode_facts(new_split.held_out_from_train))
    assert len(new_held_out) >= len(old_held_out)
    assert new_held_out <= old_held_out | set(NEW_FACTS)
    assert not warm_start.states["kge"]["entities.weight"][dataset.entities.index("a town 1")].any()


@pytest.mark.parametrize("facts", [[("a", "r", "b")], [("a", "r", "a")], [(f"a{i}", "r", f"b{i}") for i in range(40)]])
def test_model_methods_handle_tiny_or_disconnected_graph(ray_runtime, facts):
    model = kgrl.train(facts, settings=SMOKE_SETTINGS).add([("c", "r", facts[0][0])])
    assert model.why("c", "r", facts[0][0]).status == "known" != model.why("c", "r", "c").status
    assert not {(suggestion.head, suggestion.relation, suggestion.tail) for suggestion in model.suggest()} & set(facts)
    assert model.ask("c", "r", known=True, avoid="r").answers[0].entity == facts[0][0]
