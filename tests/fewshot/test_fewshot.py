"""New relations from a support set, and new entities from their descriptions."""

import json
from itertools import islice

import numpy as np
import pytest
import torch
from devices import needs_cuda
from graphs import (
    SMOKE_SETTINGS,
    build_text_features,
    fact_sets,
    make_graph,
    make_resolved_recipe,
    make_synthetic_facts,
    write_dataset_directory,
)
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx
from torch.nn import functional as F

import kgrl
from kgrl import KgrlError
from kgrl.base_models.registry import build_feature_schema
from kgrl.budget import Budget
from kgrl.fewshot.adaptation import FewShotTextModel
from kgrl.fewshot.encoders import TARGET, CNNTextEncoder, TraitMemory
from kgrl.fewshot.episodic_training import EpisodicTrainer, evaluate_meta_learner
from kgrl.fewshot.features import FEW_SHOT_SCHEMA
from kgrl.fewshot.meta_learner import MetaLearner
from kgrl.fewshot.reptile import InnerLoop, build_meta_learner_trainer
from kgrl.fewshot.support_rules import RuleGroundings
from kgrl.fewshot.tcvae import compute_gaussian_kl, compute_prior_penalty
from kgrl.graph.csr import STOP, decode_relation, encode_relation, invert_relation, to_bidirectional_edges
from kgrl.nn.mentions import IN_DESCRIPTION, IN_NAME
from kgrl.nn.tensor_utils import fork_rng, to_arrays
from kgrl.nn.text_features import TextFeatures
from kgrl.recipe import Recipe
from kgrl.trainers.pipeline import Pipeline

TRAIN, TEST = make_synthetic_facts()
# A relation that the synthetic graph lacks: stays_in is knows followed by lives_in.
CITY_BY_PERSON = {head: tail for head, relation, tail in TRAIN if relation == "lives_in"}
STAYS_IN = [(head, "stays_in", CITY_BY_PERSON[tail]) for head, relation, tail in TRAIN if relation == "knows"]

COLORS = ["red", "blue", "green", "pink", "grey", "gold", "teal", "plum"]
KINDS = [f"kind{i}" for i in range(24)]


def make_text_dataset():
    """Return facts and entity metadata. Relation i links a thing to the shop of kind i in its described color."""
    rng = np.random.default_rng(0)
    color_by_id = {f"t{i}": COLORS[rng.integers(8)] for i in range(400)}
    rows = [(id_, "", f"{color} thing") for id_, color in color_by_id.items()]
    rows += [(f"{color}-{kind}", "", f"{color} {kind} shop") for color in COLORS for kind in KINDS]
    facts = []
    for i, kind in enumerate(KINDS):
        facts += [(f"t{j}", f"r{i}", f"{color_by_id[f't{j}']}-{kind}") for j in rng.choice(400, 70, replace=False)]
    return facts, dict(zip(["id", "name", "description"], zip(*rows, strict=True), strict=True))


SHOP_FACTS, METADATA = make_text_dataset()
BASE_FACTS = [fact for fact in SHOP_FACTS if fact[1] != "r0"]
FEW_SHOT_FACTS = [fact for fact in SHOP_FACTS if fact[1] == "r0"]
DESCRIPTION_FACTS = [
    (id_, "is", word)
    for id_, description in zip(METADATA["id"], METADATA["description"], strict=True)
    for word in description.split()[:-1]
]
"""The information in the descriptions, as edges."""


@pytest.fixture(scope="module")
def shop_bert(tmp_path_factory):
    """An untrained BERT whose states distinguish the words of `METADATA`, as a trained one's would."""
    from transformers import BertConfig, BertModel, BertTokenizer

    directory = tmp_path_factory.mktemp("bert")
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", ":", "thing", "shop", *COLORS, *KINDS]
    BertTokenizer(vocab={token: index for index, token in enumerate(tokens)}).save_pretrained(directory)
    with fork_rng(0):
        sizes = {"hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
        BertModel(BertConfig(vocab_size=len(tokens), **sizes)).save_pretrained(directory)
    return str(directory)


@pytest.fixture(scope="module")
def text_settings(shop_bert):
    return {
        "text_model": shop_bert,
        "text_width": 40,
        "reader_updates": 30,
        "reader_rate": 0.003,
        "lessons": 60,
        "matcher_updates": 150,
    }


@pytest.fixture(scope="module")
def model(trained_model_directory):
    return kgrl.load(trained_model_directory)


@pytest.fixture(scope="module")
def model_with_text(ray_runtime, text_settings):
    settings = SMOKE_SETTINGS | text_settings | {"judge_facts": "auto"}
    return kgrl.train(BASE_FACTS, entities=METADATA, text=True, settings=settings)


@pytest.fixture(scope="module")
def pipeline():
    return Pipeline(kgrl.read(BASE_FACTS, entities=METADATA))


def build_inner_loop(pipeline, recipe):
    text_features = build_text_features(pipeline, recipe)
    return InnerLoop(pipeline.resolve_recipe(recipe), text_features, pipeline.data.graph.num_entities)


def test_teach_learns_relation_from_support_paths(model):
    adapted = model.teach(STAYS_IN[:3])
    result = adapted.evaluate(STAYS_IN[3:])
    assert min(result["tail"]["mrr"], result["head"]["mrr"]) > 0.9
    assert adapted.taught()[0].rules[0] == ([("knows", False), ("lives_in", False)], 3)
    prediction = adapted.ask(*STAYS_IN[5][:2])
    assert [step.relation for step in prediction.answers[0].paths[0].steps] == ["knows", "lives_in"]
    steps = [step for answer in prediction.answers for path in answer.paths for step in path.steps]
    assert {(step.head, step.relation, step.tail) for step in steps} <= set(TRAIN)
    assert not prediction.calibrated


def test_teach_preserves_answers_of_other_relations(model, model_with_text):
    renamed_facts = [(head, "r", tail) for head, _, tail in TEST]
    for original, support, query_facts in (
        (model, STAYS_IN[:3], TEST[:20]),
        (model.teach(renamed_facts[:3]), STAYS_IN[:3], renamed_facts[3:9]),
        (model_with_text, FEW_SHOT_FACTS[:3], BASE_FACTS[::80]),
    ):
        adapted = original.teach([*support, ("a stranger", support[0][1], support[0][2])])
        for heads in (False, True):
            queries = [(tail if heads else head, relation) for head, relation, tail in query_facts]
            old_predictions = original.ask_many(queries, heads=heads)
            for old, new in zip(old_predictions, adapted.ask_many(queries, heads=heads), strict=True):
                expected = [
                    (answer.entity, answer.paths, approx(answer.confidence, abs=1e-5)) for answer in old.answers
                ]
                assert expected == [(answer.entity, answer.paths, answer.confidence) for answer in new.answers]


def test_commands_support_few_shot_relation(run_cli, trained_model_directory, tmp_path):
    support_file = tmp_path / "a.tsv"
    support_file.write_text("".join("\t".join(fact) + "\n" for fact in STAYS_IN[:3]))
    names_file = tmp_path / "r.csv"
    names_file.write_text("id,name\nstays_in,stays in\nknows,renamed\n")
    directory = tmp_path / "m"
    output = run_cli("teach", trained_model_directory, support_file, "--relations", names_file, "-o", directory)
    assert "stays in, from 3 examples: the best of" in output
    assert "-knows-> -lives_in->, which joins 3 of 3" in output
    assert "Already known: a.tsv:2" in run_cli("why", directory, *STAYS_IN[1])
    output = run_cli("ask", directory, STAYS_IN[7][0], "stays in", "--json")
    assert json.loads(output)["answers"][0]["entity"] == STAYS_IN[7][2]
    adapted = kgrl.load(directory)
    explanation = adapted.why(*STAYS_IN[7])
    assert explanation.rank == 1 < explanation.rank_without
    assert adapted.why(*STAYS_IN[7], avoid="knows").rank > 1
    assert adapted.ask(*STAYS_IN[0][:2], known=True).answers[0].known
    suggested_facts = {(fact.head, fact.relation, fact.tail) for fact in adapted.suggest("stays in", top=50)}
    assert len(suggested_facts & set(STAYS_IN[3:])) >= 48
    predictions = adapted.ask_many([STAYS_IN[7][:2], TEST[0][:2], ("nobody", "stays_in"), STAYS_IN[8][:2]], top=1)
    expected = [[STAYS_IN[7][2]], [TEST[0][2]], [], [STAYS_IN[8][2]]]
    assert [[answer.entity for answer in prediction.answers] for prediction in predictions] == expected
    extended = adapted.add([STAYS_IN[9], ("a newcomer", "knows", "person1")])
    assert extended.taught()[0].examples == 4
    assert extended.ask("a newcomer", "stays_in").answers[0].entity == CITY_BY_PERSON["person1"]
    with pytest.raises(KgrlError, match="kgrl add"):
        adapted.teach(TEST[:1])


def test_teach_accepts_one_fact_without_path_or_with_unknown_entities(model):
    adapted = model.teach([("x", "likes", "y"), ("city0", "twin", "city0")])
    assert not adapted.taught()[0].rules
    assert adapted.ask("person0", "likes").answers[0].support == "likeness"
    assert adapted.why("x", "likes", "person0").status == "no path"


def test_teach_learns_relation_from_descriptions_without_paths(model_with_text):
    result = model_with_text.teach(FEW_SHOT_FACTS[:4]).evaluate(FEW_SHOT_FACTS[4:])
    assert result["tail"]["mrr"] > 0.7
    assert result["alone"]["text"]["tail"]["mrr"] > 0.5


def test_predictor_moves_meta_learner_and_few_shot_head_to_device(model_with_text):
    def collect_device_types(predictor):
        text_models = predictor.text_model, predictor.few_shot.predictor.text_model
        modules = [predictor.few_shot.head.reranker, *(text_model.meta_learner for text_model in text_models)]
        return {parameter.device.type for module in modules for parameter in module.parameters()}

    predictor = model_with_text.teach(FEW_SHOT_FACTS[:4]).predictor
    assert collect_device_types(predictor.to("meta")) == {"meta"}
    assert collect_device_types(predictor) == {"cpu"}


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_cuda)])
def test_loaded_model_answers_few_shot_relation_on_device(model_with_text, device, tmp_path):
    model_with_text.teach(FEW_SHOT_FACTS[:4]).save(tmp_path / "model")
    model = kgrl.load(tmp_path / "model", device=device)
    assert next(model.predictor.few_shot.predictor.text_model.meta_learner.parameters()).device.type == device
    assert model.evaluate(FEW_SHOT_FACTS[4:])["tail"]["mrr"] > 0.7


def test_text_only_entity_can_be_source_and_answer(model_with_text, tmp_path):
    new_entities = {"id": [f"new{i}" for i in range(8)], "description": [f"{color} thing" for color in COLORS]}
    model_with_text.add(entities=new_entities).save(tmp_path / "m")
    extended = kgrl.load(tmp_path / "m")
    predictions = [extended.ask(id_, "r5") for id_ in new_entities["id"]]
    top1_entities = [prediction.answers[0].entity for prediction in predictions]
    assert np.mean([entity.startswith(color) for entity, color in zip(top1_entities, COLORS, strict=True)]) > 0.7
    top1 = predictions[0].answers[0]
    assert (top1.support, top1.paths, top1.text.like, predictions[0].calibrated) == ("text", [], "new0", False)
    assert "Text, not a fact" in predictions[0]._repr_html_()
    assert extended.why("new0", "r5", top1.entity).text == top1.text
    assert "new0" in [answer.entity for answer in extended.ask("red-kind5", "r5", heads=True, top=60).answers]


def test_few_shot_candidates_include_isolated_entity(model_with_text):
    adapted = model_with_text.teach([("red-kind0", "t", "red-kind1")])
    source = adapted.dataset.entities.index("red-kind2")
    relation = encode_relation(adapted.dataset.relations.index("t"))
    ((_, result),) = adapted.predictor.rank_queries(np.array([source]), np.array([relation]), num_candidates=2)
    assert 0 in adapted.predictor.graph.get_degrees(result.features.entity_C)


def test_teach_command_warns_of_relation_similar_to_existing_one(run_cli, trained_model_directory, tmp_path, caplog):
    (tmp_path / "e.tsv").write_text("person0\tcitizen_off\tcountry1\nperson0\tpays_tax_in\tcountry1\n")
    run_cli("teach", trained_model_directory, tmp_path / "e.tsv", "-o", tmp_path / "m")
    assert [message for message in caplog.messages if "new relation" in message] == [
        '"citizen_off" is a new relation. Did you mean "citizen_of"?'
    ]


def test_ask_refuses_text_only_entity_in_model_without_text(model):
    with pytest.raises(KgrlError, match="in no fact of the graph"):
        model.add(entities={"id": ["new"], "description": ["a person"]}).ask("new", "knows")


@pytest.mark.parametrize("recipe_name", ["default", pytest.param("paper", marks=pytest.mark.slow)])
def test_adaptation_improves_meta_validation_mrr(pipeline, text_settings, recipe_name, monkeypatch):
    recipe = Recipe.load(recipe_name).with_overrides(text_settings | {"facts_per_step": 8, "adaptation_steps": 8})
    inner_loop = build_inner_loop(pipeline, recipe)
    is_meta_validation_D = pipeline.data.meta_validation_D
    trained_relations = set()
    compute_loss = MetaLearner.compute_loss

    def record_relation(meta_learner, texts, batch, **options):
        trained_relations.add(batch.relation)
        return compute_loss(meta_learner, texts, batch, **options)

    trainer = build_meta_learner_trainer(inner_loop, pipeline.data.graph, is_meta_validation_D)
    with monkeypatch.context() as patch:
        patch.setattr(MetaLearner, "compute_loss", record_relation)
        trainer.run_steps(20)
    validation_relations = set(np.flatnonzero(is_meta_validation_D))
    assert len(trained_relations) > 20
    assert len(validation_relations) > 4
    assert not trained_relations & validation_relations
    weights = to_arrays(trainer.model.state_dict())
    is_forward_D = np.arange(len(is_meta_validation_D)) % 2 == 1

    def compute_mrr(recipe):
        text_model = FewShotTextModel(recipe, inner_loop.text_features, weights, inner_loop.entity_count)
        return evaluate_meta_learner(text_model, pipeline.data.graph, is_meta_validation_D & is_forward_D)

    assert compute_mrr(recipe) > 1.3 * compute_mrr(recipe.with_overrides({"adaptation_steps": 0}))


def test_meta_training_ignores_test_facts_and_their_texts(text_settings, tmp_path_factory, monkeypatch):
    monkeypatch.setattr("kgrl.nn.text_encoder.CPU_BATCH_SIZE", 1)  # A text's rounding depends on its batch.

    def train_weights(train, test, metadata):
        directory = write_dataset_directory(tmp_path_factory.mktemp("data") / "shops", train=train, test=test)
        pipeline = Pipeline(kgrl.read(directory, entities=metadata))
        inner_loop = build_inner_loop(pipeline, Recipe.load().with_overrides(text_settings))
        trainer = build_meta_learner_trainer(inner_loop, pipeline.data.graph, pipeline.data.meta_validation_D)
        trainer.run_steps(4)
        return torch.nn.utils.parameters_to_vector(trainer.model.parameters())

    test_entity = {"id": "z", "name": "", "description": "gold shop"}
    extended_metadata = {name: (*column, test_entity[name]) for name, column in METADATA.items()}
    baseline = train_weights(BASE_FACTS, FEW_SHOT_FACTS[:5], METADATA)
    other_test_split = train_weights(BASE_FACTS, [*FEW_SHOT_FACTS[5:], ("z", "r1", "t0")], extended_metadata)
    other_train_split = train_weights(BASE_FACTS[1:], FEW_SHOT_FACTS[:5], METADATA)
    assert torch.equal(other_test_split, baseline)
    assert not torch.equal(other_train_split, baseline)


def test_episodes_mask_equivalent_relation_and_use_text_only_for_meta_validation(text_settings):
    inverse_facts = [(tail, f"{relation} back", head) for head, relation, tail in BASE_FACTS[:700]]
    pipeline = Pipeline(kgrl.read(BASE_FACTS + DESCRIPTION_FACTS + inverse_facts, entities=METADATA))
    recipe = Recipe.load().with_overrides(text_settings | {"max_hops": 3, "adaptation_steps": 0})
    equivalent_D = pipeline.data.edge_masking.equivalent_relation
    text_model = FewShotTextModel(recipe, build_text_features(pipeline, recipe), {}, pipeline.data.graph.num_entities)
    candidate_mask_N = np.ones(len(pipeline.data.dataset.entities), bool)
    trainer = EpisodicTrainer(
        recipe, pipeline.data.graph, equivalent_D, candidate_mask_N, text_model, pipeline.data.meta_validation_D
    )
    covered_cases = set()
    for features, _, _ in islice(trainer._sample_episodes(16), 100):
        relation = features.relation_Q[0]
        path_relations = decode_relation(features.search_result.steps_WH2[:, :, 0])[0]
        assert not np.isin(decode_relation(np.array([relation, equivalent_D[relation]]))[0], path_relations).any()
        assert ("text" in features.base_scores) == pipeline.data.meta_validation_D[relation]
        if path_relations.size:
            covered_cases.add("paths")
        covered_cases.update(features.base_scores)
        covered_cases.add("equivalent" if equivalent_D[relation] != invert_relation(relation) else "no equivalent")
    assert covered_cases == {"paths", "support", "text", "equivalent", "no equivalent"}


@pytest.mark.parametrize(("lessons", "expected_count"), [("auto", 1), (5, 5), (0, 0)])
def test_train_head_applies_deadline_only_to_automatic_episode_count(pipeline, lessons, expected_count):
    data = pipeline.data
    candidate_mask_N = np.ones(len(data.dataset.entities), bool)
    recipe = make_resolved_recipe(lessons=lessons)
    trainer = EpisodicTrainer(recipe, data.graph, data.edge_masking.equivalent_relation, candidate_mask_N)
    assert trainer.train_head(Budget(seconds=0)).episode_count == expected_count


def test_first_teach_without_text_fits_few_shot_head(ray_runtime):
    model = kgrl.train(BASE_FACTS + DESCRIPTION_FACTS, settings=SMOKE_SETTINGS | {"lessons": 200})
    adapted = model.teach(FEW_SHOT_FACTS[:2])
    result = adapted.evaluate(FEW_SHOT_FACTS[2:])
    assert "few_shot_reranker" in adapted.bundle.components.keys() - model.bundle.components.keys()
    assert result["tail"]["mrr"] > 0.9
    negatives = [(head, relation, "red-kind1") for head, relation, _ in FEW_SHOT_FACTS]
    assert np.mean(adapted.confidence(FEW_SHOT_FACTS[2:])) > 10 * np.mean(adapted.confidence(negatives))
    assert adapted.bundle.components["few_shot_calibration"]["query_count"] > 0


def test_paper_recipe_supports_teach_and_warm_start(ray_runtime):
    settings = SMOKE_SETTINGS | {"text_width": 20, "reader_updates": 2, "scorer_updates": 2, "adaptation_steps": 2}
    model = kgrl.train(BASE_FACTS, entities=METADATA, recipe="paper", text=True, settings=settings)
    model = model.teach(FEW_SHOT_FACTS[:2])
    result = model.evaluate(FEW_SHOT_FACTS[2:])
    assert result["tail"]["hits@10"] == result["alone"]["text"]["tail"]["hits@10"]
    overrides = {key: settings[key] for key in ("epoch_updates", "reader_updates", "scorer_updates")}
    retrained = kgrl.train(model, settings=overrides)
    assert retrained.taught()[0].examples == 2
    assert np.array_equal(retrained.bundle.components["text"]["entities"], model.bundle.components["text"]["entities"])


@given(fact_sets, st.lists(st.integers(1, 6), min_size=1, max_size=3))
def test_ground_rules_enumerates_all_simple_paths(facts, rule):
    edges = to_bidirectional_edges(facts).tolist()
    walks = [([0], 1.0)]
    for relation in rule:
        extended_walks = []
        for path, probability in walks:
            targets = [target for *query, target in edges if query == [path[-1], relation]]
            extended_walks += [([*path, target], probability / len(targets)) for target in targets]
        walks = extended_walks
    expected = [(path[1:], approx(probability)) for path, probability in sorted(walks) if len(set(path)) == len(path)]
    rules_RH = np.array([rule + [STOP] * (3 - len(rule))])
    groundings = RuleGroundings.ground_rules(make_graph(facts), np.array([0]), rules_RH)
    paths = groundings.steps_WH2[:, : len(rule), 1].tolist()
    assert sorted(zip(paths, groundings.probability_W.tolist(), strict=True)) == expected


def test_mentions_match_whole_names_case_insensitively():
    metadata = {
        "id": list("abcd"),
        "name": ["New York", "York", "Yo", "Ann"],
        "description": ["", "", "", "of NEW york."],
    }
    dataset = kgrl.read([("a", "r", "b"), ("c", "r", "d")], entities=metadata)
    mentions = TextFeatures.from_dataset(Recipe.load("paper"), dataset).mentions
    assert sorted(mentions.tolist()) == [[0, 1, IN_NAME], [3, 0, IN_DESCRIPTION], [3, 1, IN_DESCRIPTION]]


def test_trait_memory_weights_values_by_softmax_of_cosines():
    traits = TraitMemory(2, 2)
    traits.keys_2ME.data[:] = torch.tensor([[3.0, 0], [0, 2]])
    traits.values_2ME.data[:] = torch.eye(2)
    assert traits(torch.tensor([5.0, 0]))[0].tolist() == approx([np.e / (1 + np.e), 1 / (1 + np.e)])


def test_cnn_encoder_ignores_padding_and_distinguishes_short_texts():
    with fork_rng(0):
        encoder = CNNTextEncoder(10, 4, 20, 12)
        token_BT = torch.randint(3, 20, (2, 11))
    relation = encoder.encode_relation(token_BT[0], False)
    unpadded_BE = encoder.encode_entities(token_BT, TARGET, *relation)
    padded_BE = encoder.encode_entities(F.pad(token_BT, (0, 9)), TARGET, *relation)
    assert torch.allclose(unpadded_BE, padded_BE, atol=1e-5)
    first_E, second_E = (encoder.encode_relation(token_T[:3], False)[0] for token_T in token_BT)
    assert (first_E - second_E).norm() > 0.1


def test_tcvae_kl_and_prior_penalty_match_references():
    posterior = torch.tensor([1.0, -2, 0.5, 0])
    prior = torch.tensor([0.0, 1, -0.3, 0.7])
    first_term = -0.8 + (np.exp(1) + 1**2) / (2 * np.exp(-0.6)) - 0.5  # log(s₂/s₁) + (s₁² + Δmean²) / 2s₂² - 1/2
    second_term = 0.7 + (1 + 3**2) / (2 * np.exp(1.4)) - 0.5
    expected_kl = first_term + second_term
    assert compute_gaussian_kl(posterior, prior).item() == approx(expected_kl)
    assert compute_prior_penalty(torch.tensor([2e4, 0.0])).item() == approx(2 + 1e-4)


def test_hinge_loss_is_margin_plus_difference_of_l1_distances(pipeline):
    recipe = Recipe.load("paper")
    meta_learner = MetaLearner.build(recipe, build_text_features(pipeline, recipe))
    triple_B3E = torch.tensor([[[1.0, 0], [1, 2], [0, 4]]])  # The query is (2, 2), at distance 4 from the target.
    losses = [
        meta_learner._compute_completion_loss(
            triple_B3E, torch.tensor([negative]), torch.tensor([[is_negative]])
        ).item()
        for negative, is_negative in (([3.0, 3], True), ([3.0, 3], False), ([9.0, 2], True))
    ]
    assert losses == [3, 0, 0]


def test_feature_schemas_have_unique_column_names():
    assert all(len(set(schema.columns)) == len(schema.columns) for schema in (build_feature_schema(), FEW_SHOT_SCHEMA))


@pytest.mark.slow
def test_tune_keeps_best_meta_learner(ray_runtime, text_settings, tmp_path):
    space_file = tmp_path / "space.toml"
    space_file.write_text("[reader_rate]\nchoices = [1e-9, 0.003]\n")
    settings = SMOKE_SETTINGS | text_settings | {"reader_rate": 1e-9}
    arguments = {"entities": METADATA, "space": space_file, "trials": 4, "settings": settings}
    with pytest.raises(KgrlError, match="Add --text"):
        kgrl.tune(BASE_FACTS, tmp_path / "search", **arguments)
    tuned = kgrl.tune(BASE_FACTS, tmp_path / "search", text=True, **arguments)
    assert tuned.model.recipe.reader_rate == 0.003
    assert tuned.model.teach(FEW_SHOT_FACTS[:4]).evaluate(FEW_SHOT_FACTS[4:])["alone"]["text"]["tail"]["mrr"] > 0.5
