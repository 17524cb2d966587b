"""Suggestions, their exports, and adding a reviewer's labels to the model."""

import csv
import json
import shutil
from dataclasses import replace
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
from graphs import LEARNING_SETTINGS, make_synthetic_facts
from pytest import approx

import kgrl
from kgrl import KgrlError
from kgrl.data import read_facts
from kgrl.data.dataset import NO_FACTS
from kgrl.model import Model

TRAIN, TEST = make_synthetic_facts()
SPECIAL_NAMES = [
    "<b>bold</b>",
    "=1+1",
    "'=2",
    "</script><img src=x onerror=alert(1)>",
    'a "b", c;=3',
    "007",
    "$x$ [red]",
    "urn:kgrl:é 1",
]


def get_triples(suggestions):
    return [(fact.head, fact.relation, fact.tail) for fact in suggestions]


@pytest.fixture(scope="module")
def model(trained_model_directory):
    """The trained model without its test split, so that it can suggest the test facts."""
    bundle = kgrl.load(trained_model_directory).bundle
    return Model(replace(bundle, dataset=replace(bundle.dataset, test=NO_FACTS)))


@pytest.fixture(scope="module")
def special_character_model(model):
    """A model that is expected to suggest (name, citizen_of, country0) for each name in `SPECIAL_NAMES`."""
    return model.add([(name, "lives_in", "city0") for name in SPECIAL_NAMES])


@pytest.fixture(scope="module")
def special_character_suggestions(special_character_model):
    suggestions = special_character_model.suggest("citizen_of", top=70)
    assert {suggestion.head for suggestion in suggestions} >= set(SPECIAL_NAMES)
    return suggestions


@pytest.mark.parametrize("suffix", [".csv", ".nt"])
def test_export_notes_uncalibrated_confidences(special_character_suggestions, tmp_path, suffix):
    file = tmp_path / f"review{suffix}"
    for calibrated in (True, False):
        replace(special_character_suggestions, calibrated=calibrated).save(file, overwrite=True)
        assert file.read_bytes().count(b"not calibrated") == (0 if calibrated else len(special_character_suggestions))


def test_suggest_ranks_missing_facts_first_and_skips_implausible_queries(model):
    fractions = []
    suggestions = model.suggest(top=60, on_progress=fractions.append)
    assert len(set(get_triples(suggestions[:50])) & set(TEST)) >= 45
    confidences = [suggestion.confidence for suggestion in suggestions]
    assert confidences == sorted(confidences, reverse=True)
    assert confidences == approx(model.confidence(get_triples(suggestions)), abs=1e-4)
    assert not set(get_triples(suggestions)) & set(TRAIN)
    assert suggestions.asked == suggestions.plausible < 0.9 * 380 * 5 * 2  # Entities, relations and directions.
    assert fractions == sorted(fractions)
    assert fractions[-1] == 1


def test_suggest_spends_small_budget_on_high_yield_queries(model):
    suggestions = model.suggest(top=50, questions=350)
    assert suggestions.asked == 350 < suggestions.plausible / 3
    assert len(set(get_triples(suggestions)) & set(TEST)) >= 40


def test_suggest_omits_test_facts(trained_model_directory):
    assert not set(get_triples(kgrl.load(trained_model_directory).suggest("citizen_of"))) & set(TEST)


@pytest.mark.parametrize("suffix", [".csv", ".nt"])
def test_export_round_trips_ids(special_character_suggestions, tmp_path, suffix):
    special_character_suggestions.save(path := tmp_path / f"out{suffix}")
    assert read_facts(path) == get_triples(special_character_suggestions)


def test_csv_export_escapes_formulas(special_character_suggestions, tmp_path):
    special_character_suggestions.save(path := tmp_path / "out.csv")
    cells = [cell for row in csv.reader(path.read_text("utf-8-sig").splitlines()) for cell in row]
    assert "'=1+1" in cells
    assert not [cell for cell in cells if cell.startswith(tuple("=+-@"))]


def test_notebook_html_escapes_names(special_character_model, special_character_suggestions):
    class TextCollector(HTMLParser):
        tags = frozenset()
        text = ""

        def handle_starttag(self, tag, attrs):
            self.tags |= {tag}

        def handle_data(self, data):
            self.text += data

    for name in SPECIAL_NAMES:
        for result in (
            special_character_model.ask(name, "citizen_of"),
            special_character_model.why(name, "citizen_of", "country0"),
        ):
            parser = TextCollector()
            parser.feed(result._repr_html_())
            assert f"{name} -lives_in-> city0" in parser.text
            assert not parser.tags & {"b", "img", "script"}
    assert special_character_suggestions._repr_html_().count("<tr>") == 26


def test_add_applies_csv_labels_and_save_does_not_overwrite_them(
    special_character_model, special_character_suggestions, tmp_path, run_cli
):
    special_character_suggestions.save(path := tmp_path / "out.csv")
    with pytest.raises(KgrlError, match="no suggestion has a mark"):
        special_character_model.add(path)
    header, *rows = csv.reader(path.read_text("utf-8-sig").splitlines())
    for row, label in zip(rows, ["Accept", "y", "reject", "no"], strict=False):
        row[-1] = label
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, delimiter=";").writerows([header, *rows])
    with pytest.raises(KgrlError, match="--overwrite"):
        special_character_suggestions.save(path)

    special_character_model.save(tmp_path / "m")
    output = run_cli("add", tmp_path / "m", path, "-o", tmp_path / "m2")
    assert "Added 2 facts and 0 new entities; 2 facts are now rejected" in output
    updated_model = kgrl.load(tmp_path / "m2")
    facts = get_triples(special_character_suggestions[:4])
    assert [updated_model.why(*fact).status for fact in facts] == ["known", "known", "rejected", "rejected"]
    assert not set(facts) & set(get_triples(updated_model.suggest("citizen_of")))
    assert facts[2][2] not in [answer.entity for answer in updated_model.ask(*facts[2][:2]).answers]
    assert len(updated_model.add([("someone", "knows", "person0")]).dataset.rejected) == 2
    assert updated_model.add([facts[2]]).why(*facts[2]).status == "known"


def test_suggest_command_checks_output_path_before_searching(run_cli, trained_model_directory, tmp_path):
    (tmp_path / "edges.csv").write_text("a,r,b\n")
    for name, message in (("edges.csv", "may hold a review"), ("a.pdf", "none of them"), ("no/a.nt", "directory")):
        with pytest.raises(KgrlError, match=message):
            run_cli("suggest", "no model", "-o", tmp_path / name)
    arguments = "suggest", trained_model_directory, "--top", 5, "--relation", "knows"
    assert "Wrote 5 suggestions" in run_cli(*arguments, "-o", tmp_path / "a.html")
    assert run_cli(*arguments).count("-knows-> ") >= 5


@pytest.mark.slow
def test_equivalent_facts_share_a_card_and_a_rejection(ray_runtime, tmp_path):
    rng = np.random.default_rng(0)
    pairs = [(a, b) for a in range(120) for b in range(a) if a // 8 == b // 8 and rng.random() < 0.85]
    model = kgrl.train(
        [(f"p{a}", "route", f"p{b}") for pair in pairs for a, b in (pair, pair[::-1])], settings=LEARNING_SETTINGS
    )
    updated_model = model.add([("p0", "route", "p100")])
    [reverse_fact] = updated_model.suggest(top=1)
    assert (reverse_fact.head, reverse_fact.tail, reverse_fact.confidence > 0.98) == ("p100", "p0", True)
    assert [(step.head, step.reversed) for step in reverse_fact.paths[0].steps] == [("p0", True)]
    assert (reverse_fact.paths[0].right, reverse_fact.paths[0].cases) == (2 * len(pairs), 2 * len(pairs) + 1)
    assert updated_model.ask("p0", "route", heads=True).answers[0].entity == "p100"
    suggestions = model.suggest(top=150)
    first = suggestions[0]
    assert get_triples([suggestions[first.twin]]) == [(first.tail, "route", first.head)]
    suggestions.save(page := tmp_path / "a.html")
    cards = json.loads(page.read_text().split('type="application/json">')[1].split("</script>")[0])["cards"]
    assert (len(cards[0]["facts"]), sum(len(card["facts"]) for card in cards)) == (2, 150)
    label_file = tmp_path / "marks.csv"
    label_file.write_text(f"head,relation,tail,kgrl_mark\n{first.head},route,{first.tail},reject\n")
    remaining = get_triples(model.add(label_file).suggest(top=150))
    assert not set(get_triples([first, suggestions[first.twin]])) & set(remaining)


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")
def test_review_page_labels_round_trip_through_browser(
    special_character_model, special_character_suggestions, tmp_path
):
    from playwright.sync_api import expect, sync_playwright

    special_character_suggestions.save(path := tmp_path / "review.html")
    with sync_playwright() as playwright:
        offline_flag = "--host-resolver-rules=MAP * ~NOTFOUND"
        page = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=[offline_flag]).new_page()
        events = []
        for event in ("pageerror", "dialog", "request"):
            page.on(event, lambda payload: events.append(getattr(payload, "url", payload)))
        page.goto(path.as_uri())
        cards = page.locator("article")
        expect(cards).to_have_count(70)
        assert page.locator("main b, main img").count() == 0
        for name, button in zip(SPECIAL_NAMES, ["Accept", "Reject"] * 4, strict=True):
            page.get_by_label("Search").fill(f"{name} country0")
            expect(cards.first.locator("h2")).to_contain_text(name)
            entities = cards.first.locator(".path").first.locator(".entity").all_inner_texts()
            assert entities == [name, "city0", "country0"]
            cards.first.get_by_role("button", name=button).click()
        page.reload()
        page.get_by_label("Search").fill("")
        page.get_by_label("Mark").select_option("unlabeled")
        expect(cards).to_have_count(62)
        page.locator("h1").click()
        page.keyboard.type("jr")
        expect(page.locator("#counts")).to_contain_text("4 accepted · 5 rejected")
        with page.expect_download() as download:
            page.get_by_role("button", name="Download marks").click()
        label_file = Path(shutil.copy(download.value.path(), tmp_path / "marks.csv"))
    assert set(events) == {path.as_uri()}
    updated_model = special_character_model.add(label_file)
    statuses = [updated_model.why(name, "citizen_of", "country0").status for name in SPECIAL_NAMES]
    assert statuses == ["known", "rejected"] * 4
