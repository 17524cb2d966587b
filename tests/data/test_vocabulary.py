import pytest

from kgrl.data import Vocabulary
from kgrl.errors import KgrlError, format_suggestion


@pytest.fixture
def cities():
    return Vocabulary(
        "entity",
        ids=["Q90", "Q830149", "Q456", "Nice", "Q33959"],
        names=["Paris", "Paris", "Lyon", "", "Nice"],
        descriptions=["capital of France", "city in Texas", "", "", ""],
    )


def test_index_resolves_an_id_or_a_unique_name(cities):
    assert cities.index("Q830149") == 1
    assert cities.index("Lyon") == 2


def test_index_prefers_an_id_to_a_name(cities):
    assert cities.index("Nice") == 3


def test_vocabulary_uses_the_id_for_a_missing_name(cities):
    assert cities.names[3] == "Nice"


def test_vocabulary_length_and_membership_use_ids(cities):
    assert len(cities) == 5
    assert "Q456" in cities
    assert "Lyon" not in cities


def test_index_error_lists_the_ids_of_an_ambiguous_name(cities):
    with pytest.raises(KgrlError, match=r"Q90  capital of France\n  Q830149  city in Texas"):
        cities.index("Paris")


def test_index_error_truncates_a_long_id_list():
    with pytest.raises(KgrlError, match=r"  7\n  and 92 more$"):
        Vocabulary("entity", map(str, range(100)), ["same"] * 100).index("same")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("lyon", 'No entity "lyon". Did you mean "Lyon"?'),
        ("Q83014", 'No entity "Q83014". Did you mean "Q830149"?'),
        ("Ouagadougou", 'No entity "Ouagadougou".'),
    ],
)
def test_index_error_suggests_the_closest_id_or_name(cities, text, message):
    with pytest.raises(KgrlError) as error:
        cities.index(text)
    assert str(error.value) == message


def test_format_suggestion_prefers_a_case_difference_to_a_typo():
    assert format_suggestion("Aspirin", ["Aspirin2", "ASPIRIN"]) == ' Did you mean "ASPIRIN"?'


def test_format_suggestion_is_empty_without_options():
    assert format_suggestion("a", []) == ""


@pytest.mark.parametrize("prefix", ["", "http://example.org/resource/"])
def test_format_suggestion_finds_a_typo_among_half_a_million_options(prefix):
    options = [f"{prefix}item_{i}" for i in range(500_000)] + [f"{prefix}antibiotic"]
    assert format_suggestion(f"{prefix}antibotic", options) == f' Did you mean "{prefix}antibiotic"?'


def test_get_display_name_appends_the_id_to_an_ambiguous_name():
    vocabulary = Vocabulary("entity", ["p1", "p2", "p3"], ["Ann", "Ann", "Bo"])
    assert [vocabulary.get_display_name(id_) for id_ in vocabulary.ids] == ["Ann (p1)", "Ann (p2)", "Bo"]


def test_index_error_suggests_the_relation_whose_name_has_the_word():
    relations = Vocabulary("relation", ["CbG", "CtD"], ["Compound binds Gene", "Compound treats Disease"])
    with pytest.raises(KgrlError, match='Did you mean "Compound treats Disease"'):
        relations.index("Treats")
