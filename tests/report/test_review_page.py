"""The review page in Chromium."""

import csv
import json
import shutil
from dataclasses import replace

import pytest
from playwright.sync_api import expect, sync_playwright
from suggestion_builders import build_path, build_suggestion, build_suggestions

from kgrl.data import read_facts
from kgrl.data.loader import read_raw_graph
from kgrl.inference.results import Completeness

pytestmark = [
    pytest.mark.slow,
    pytest.mark.ci,
    pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium"),
]

DRUGS = [build_suggestion(f"drug{index}") for index in range(40)]
FIND_LAYOUT_FAULTS = """() => {
  const faults = document.documentElement.scrollWidth > innerWidth ? ["the page scrolls sideways"] : [];
  const walker = document.createTreeWalker(document.querySelector("#cards"), NodeFilter.SHOW_TEXT);
  while (walker.nextNode()) {
    const node = walker.currentNode;
    const parent = node.parentElement;
    const containers = ["article", ".chain", ".entity", ".step"].map((name) => parent.closest(name)).filter(Boolean);
    for (const word of node.data.matchAll(/[\\p{L}\\p{N}]+/gu)) {
      const range = new Range();
      range.setStart(node, word.index);
      range.setEnd(node, word.index + word[0].length);
      if (range.getClientRects().length > 1) faults.push(`broken: ${word[0]}`);
      const { left, right } = range.getBoundingClientRect();
      const boxes = containers.map((container) => container.getBoundingClientRect());
      if (boxes.some((box) => left < box.left - 1 || right > box.right + 1)) faults.push(`cut: ${word[0]}`);
    }
  }
  return faults;
}"""


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        offline_flag = "--host-resolver-rules=MAP * ~NOTFOUND"
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=[offline_flag])


@pytest.fixture
def context(browser):
    errors = []
    with browser.new_context(viewport={"width": 1200, "height": 800}) as context:
        context.on("weberror", lambda error: errors.append(error.error))
        yield context
    assert not errors


@pytest.fixture
def open_page(context, tmp_path):
    """A function that writes a page and opens it in a new tab."""

    def write_and_open(suggestions=DRUGS, name="review.html", completeness=None):
        build_suggestions(suggestions, completeness).save(tmp_path / name)
        page = context.new_page()
        page.goto((tmp_path / name).as_uri())
        return page

    return write_and_open


def click_label(page, index, caption):
    page.locator("article").nth(index).get_by_role("button", name=caption).click()


def get_labels(page):
    """Return the label of each labeled card by its head."""
    script = "cards => cards.map((card) => [card.querySelector('h2 bdi').textContent, card.className])"
    return {head: label for head, label in page.locator("article").evaluate_all(script) if label}


def search_heads(page, query):
    page.get_by_label("Search").fill(query)
    return page.locator("h2 bdi:first-child").all_inner_texts()


def download_rows(page, caption="Download marks"):
    with page.expect_download() as download:
        page.get_by_role("button", name=caption).click()
    return list(csv.DictReader(download.value.path().read_text("utf-8-sig").splitlines()))


def download_labels(page, caption="Download marks"):
    return {row["head"]: row["kgrl_mark"] for row in download_rows(page, caption)}


def store_released_labels(page, list_hash, labels):
    """Store `labels` by head as the first released page did, and reload."""
    entries = [[f'"{head}","treats","asthma","{head}","treats","asthma"', label] for head, label in labels.items()]
    page.evaluate(
        "([key, value]) => localStorage.setItem(key, value)", [f"kgrl-marks-{list_hash}", json.dumps(entries)]
    )
    page.reload()


def test_storage_merges_two_tabs(open_page):
    first, second = open_page(), open_page()
    click_label(first, 0, "Accept")
    click_label(second, 1, "Reject")
    expect(first.locator("#counts")).to_contain_text("1 accepted · 1 rejected")
    second.get_by_label("Note").first.fill("from the second tab")
    expect(first.get_by_label("Note").first).to_have_value("from the second tab")
    click_label(first, 1, "Reject")
    click_label(first, 2, "Accept")
    expect(second.locator("#counts")).to_contain_text("2 accepted · 0 rejected")
    assert download_labels(second) == get_labels(open_page()) == {"drug0": "accept", "drug2": "accept"}


def test_storage_keeps_labels_when_the_list_changes(open_page):
    page = open_page(DRUGS[:5])
    click_label(page, 0, "Accept")
    click_label(page, 4, "Reject")
    assert get_labels(open_page(DRUGS[::-1], "other.html")) == {"drug0": "accept", "drug4": "reject"}
    page = open_page([replace(DRUGS[0], head_name="renamed"), DRUGS[1]])
    assert download_labels(page) == {"drug0": "accept"}
    assert download_labels(page, "Download them") == {"drug4": "reject"}
    expect(page.locator("#earlier")).to_be_hidden()


def test_storage_separates_graphs_with_the_same_ids(open_page):
    click_label(open_page(), 0, "Accept")
    page = open_page([replace(DRUGS[0], head_name="Ann", tail_name="Bo")], "other.html")
    assert get_labels(page) == {}
    expect(page.locator("#earlier")).to_be_hidden()


def test_storage_shares_a_label_with_an_equivalent_fact(open_page):
    forward, backward = build_suggestion("a", "b"), build_suggestion("b", "a")
    click_label(open_page([backward]), 0, "Reject")
    page = open_page([replace(forward, twin=1), replace(backward, twin=0)])
    assert download_labels(page) == {"a": "reject", "b": "reject"}


def test_storage_reads_labels_of_the_released_page(open_page):
    page = open_page(DRUGS[:4])
    store_released_labels(page, "0123456789abcdef", {"drug0": "accept", "drug1": "accept", "drug9": "reject"})
    store_released_labels(page, "fedcba9876543210", {"drug1": "reject", "drug2": "reject"})
    assert get_labels(page) == {"drug0": "accept", "drug1": "unsure", "drug2": "reject"}
    click_label(page, 2, "Reject")
    page.reload()
    assert download_labels(page) == {"drug0": "accept", "drug1": "unsure"}
    assert download_labels(page, "Download them") == {"drug9": "reject"}


def test_storage_failure_warns_and_keeps_labels_for_download(context, open_page):
    context.add_init_script("Object.defineProperty(window, 'localStorage', { get() { throw new Error('denied'); } })")
    page = open_page()
    page.keyboard.type("jar")
    expect(page.get_by_role("alert")).to_be_visible()
    assert download_labels(page) == {"drug0": "accept", "drug1": "reject"}


@pytest.mark.parametrize("width", [390, 768, 920, 1200])
def test_layout_neither_cuts_nor_breaks_words(open_page, width):
    names = ["Hydrochlorothiazide", "Pseudohypoparathyroidism type 1A", "Methylenetetrahydrofolate reductase"]
    names += ["http://purl.obolibrary.org/obo/phosphatidylinositol_biosynthesis", "Hypercholesterolemia"]
    extra = {"source": "Comparative Toxicogenomics Database"}
    paths = [build_path(*names[:count], relation="downregulates", extra=extra) for count in (2, 3, 4, 5)]
    page = open_page([build_suggestion(names[3], names[1], paths)])
    page.set_viewport_size({"width": width, "height": 800})
    page.evaluate("new Promise(requestAnimationFrame)")
    assert page.evaluate(FIND_LAYOUT_FAULTS) == []
    first, second = (entity.bounding_box() for entity in page.locator(".chain").first.locator(".entity").all())
    assert (second["y"] > first["y"] + first["height"]) == (width < 900)


def test_card_shows_extra_columns_as_text(open_page):
    extra = {"source": "<b>DrugBank</b>", "sentence": "It binds the receptor. " * 5 + "The end."}
    page = open_page([build_suggestion("a", paths=[build_path("a", "asthma", extra=extra)])])
    expect(page.get_by_text("source: <b>DrugBank</b>")).to_be_visible()
    expect(page.get_by_text("The end.")).to_be_visible()


def test_page_states_path_origins_estimates_and_completeness(open_page):
    paths = [build_path("a", "b", "c"), build_path("a", "d", "c", found_by="search", estimated=True)]
    page = open_page([build_suggestion("a", "c", paths)], completeness=Completeness(0.8, "user"))
    expect(page.locator(".statistics")).to_contain_text(["(75%); found by the policy", "estimated); found by search"])
    expect(page.get_by_text("80% complete (as given)")).to_be_visible()


def test_keyboard_does_not_label_a_card_that_is_off_screen(open_page):
    page = open_page()
    page.keyboard.type("j")
    page.evaluate("new Promise((resolve) => { onscrollend = resolve; scrollBy(0, 2 * innerHeight); })")
    page.keyboard.type("a")
    assert get_labels(page) == {}
    heading = page.locator("article:focus h2")
    expect(heading).to_be_in_viewport(ratio=1)
    head = heading.locator("bdi").first.inner_text()
    page.keyboard.type("a")
    assert get_labels(page) == {head: "accept"}


def test_keyboard_ignores_key_repeat(open_page):
    page = open_page()
    page.keyboard.type("j")
    for _ in range(5):
        page.keyboard.down("a")
    assert get_labels(page) == {"drug0": "accept"}


def test_keyboard_keeps_an_existing_label(open_page):
    page = open_page()
    page.keyboard.type("jaka")
    click_label(page, 1, "Reject")
    page.keyboard.press("Space")
    assert get_labels(page) == {"drug0": "accept", "drug1": "reject"}


def test_undo_restores_labels_in_reverse_order_and_shows_the_card(open_page):
    page = open_page()
    page.keyboard.type("jakrakx")
    assert get_labels(page) == {"drug0": "reject"}
    page.keyboard.type("z")
    assert get_labels(page) == {"drug0": "reject", "drug1": "accept"}
    page.keyboard.press("Control+z")
    assert search_heads(page, "drug30") == ["drug30"]
    page.get_by_role("button", name="Undo").click()
    expect(page.locator("article:focus h2")).to_contain_text("drug0")
    page.reload()
    assert get_labels(page) == {"drug0": "accept"}


def test_keyboard_reaches_the_search_and_its_results(open_page):
    page = open_page()
    page.keyboard.type("/drug7\na/drug8\nr/")
    page.keyboard.press("Backspace")
    assert get_labels(page) == {"drug7": "accept", "drug8": "reject"}


@pytest.mark.parametrize("control", ["Search", "Relation", "Mark"])
def test_filter_resets_the_scroll_position(open_page, control):
    page = open_page()
    page.evaluate("scrollTo(0, 4000)")
    if control == "Search":
        page.get_by_label(control).fill("asthma")
    else:
        page.get_by_label(control).select_option(index=1)
    assert page.evaluate("scrollY") == 0


def test_search_matches_whole_tokens_and_ranks_facts_before_paths(open_page):
    type_1, type_2 = "type 1 diabetes mellitus", "type 2 diabetes mellitus"
    page = open_page(
        [
            build_suggestion("line number", type_2, [build_path("a", type_2, line=1)]),
            build_suggestion("interleukin 12", type_2),
            build_suggestion("on a path", "obesity", [build_path("a", type_1, "obesity")]),
            build_suggestion("interleukin 1", type_2),
            build_suggestion("insulin", type_1),
            build_suggestion("insulinoma"),
        ]
    )
    assert search_heads(page, type_1) == ["insulin", "interleukin 1", "on a path"]
    assert search_heads(page, f'"{type_1}"') == search_heads(page, f"“{type_1}”") == ["insulin", "on a path"]
    assert search_heads(page, "insulin") == ["insulin"]
    assert search_heads(page, "insul") == ["insulin", "insulinoma"]
    assert search_heads(page, "900") == []


@pytest.mark.parametrize(
    ("name", "queries"),
    [
        ("Crohn’s disease", ["crohn's", "Crohns disease", "crohn"]),
        ("Łódź Tromsø Straße", ["lodz", "tromso strasse", "ŁÓDŹ"]),
        ("東京都 Airport", ["airport 東京"]),
    ],
)
def test_search_ignores_apostrophes_accents_and_word_order(open_page, name, queries):
    page = open_page([DRUGS[0], build_suggestion(name)])
    assert [search_heads(page, query) for query in queries] == [[name]] * len(queries)


def test_search_matches_ids_on_a_path(open_page):
    path = build_path("a", "PPARG")
    path = replace(path, steps=[replace(path.steps[0], tail="Gene::5468")])
    page = open_page([DRUGS[0], build_suggestion("a", paths=[path])])
    assert search_heads(page, "Gene::5468") == ["a"]


def test_download_has_unsure_labels_and_notes_as_text(open_page, tmp_path):
    notes = ['=HYPERLINK("x"), <b>é</b>', "3/4", "'quoted'", "ask Ann", "no mark yet"]
    page = open_page()
    page.keyboard.type("j")
    for note, key in zip(notes, "aaauj", strict=True):
        page.keyboard.type(f"n{note}\n{key}")
    page.reload()
    assert search_heads(page, "ann") == ["drug3"]
    expect(page.get_by_label("Note")).to_have_value("ask Ann")
    rows = download_rows(page)
    assert [row["kgrl_mark"] for row in rows] == ["accept", "accept", "accept", "unsure", ""]
    assert [row["kgrl_note"] for row in rows] == [f"'{note}" for note in notes[:3]] + notes[3:]

    with page.expect_download() as download:
        page.get_by_role("button", name="Download marks").click()
    download.value.save_as(path := tmp_path / "marks.csv")
    assert read_facts(path) == [(f"drug{index}", "treats", "asthma") for index in range(3)]
    assert read_raw_graph(path).facts.provenance["+kgrl_note"].to_pylist() == notes[:3]


def test_page_shows_and_searches_types(open_page):
    typed = replace(build_suggestion("aspirin"), head_types=("<b>Drug", "Salt"), tail_types=("Disease",))
    page = open_page([typed, *DRUGS])
    expect(page.locator("h2 .types")).to_have_text(["<b>Drug, Salt", "Disease"])
    page.locator("#search").fill("salt")
    expect(page.locator("article")).to_have_count(1)
