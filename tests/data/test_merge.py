"""Adding, removing and synchronizing a data set's facts and marks, without a model."""

import numpy as np
import pytest
from graphs import make_dataset, write_dataset_directory
from hypothesis import given
from hypothesis import strategies as st

import kgrl
from kgrl import KgrlError
from kgrl.data.fact_keys import pack_facts
from kgrl.data.fact_tables import TABLES
from kgrl.data.loader import read_raw_graph, read_removal
from kgrl.data.merge import extend_dataset, reduce_dataset, synchronize_dataset
from kgrl.data.provenance import Origin
from kgrl.data.raw_graph import FactColumns, RawGraph

FIXED_FACTS = [("x", "r", "y"), ("y", "s", "z")]
TRAIN = [*FIXED_FACTS, ("a", "r", "b"), ("b", "r", "c")]
fact_strategy = st.tuples(st.sampled_from("abcde"), st.sampled_from("rs"), st.sampled_from("abcde"))
fact_lists = st.lists(fact_strategy, min_size=1, max_size=6, unique=True)


def get_facts(dataset, table="train"):
    return set(dataset.decode_facts(getattr(dataset, table)))


def get_origins(dataset, table="train"):
    facts = getattr(dataset, table)
    return dict(zip(dataset.decode_facts(facts), dataset.provenance.find_origins(facts), strict=True))


def make_marks(*labeled_facts):
    return [{"head": h, "relation": r, "tail": t, "kgrl_mark": label} for (h, r, t), label in labeled_facts]


def add(dataset, data, **options):
    return extend_dataset(dataset, read_raw_graph(data), **options).dataset


def remove(dataset, data):
    return reduce_dataset(dataset, read_removal(data)).dataset


def sync(dataset, data, **options):
    return synchronize_dataset(dataset, kgrl.read(data, **options)).dataset


def assert_invariants(dataset):
    for table in TABLES:
        assert (np.diff(pack_facts(getattr(dataset, table))) > 0).all()
    tables = [get_facts(dataset, table) for table in ("train", "valid", "test", "few_shot", "rejected")]
    all_facts = set().union(*tables)
    assert sum(map(len, tables)) == len(all_facts)
    assert get_facts(dataset, "marked") <= all_facts
    graph_entities = np.unique(dataset.train[:, ::2])
    assert graph_entities.tolist() == list(range(len(graph_entities)))
    assert set(dataset.entities.ids) == {id_ for fact in all_facts for id_ in fact[::2]}
    assert dataset.relations.ids[: dataset.graph_relation_count] == ["r", "s"]
    assert set(dataset.provenance.keys) == set(pack_facts(dataset.train))


@given(
    fact_lists,
    st.booleans(),
    st.lists(
        st.tuples(st.sampled_from(["add", "remove", "accept", "reject", "false", "sync"]), fact_lists), max_size=6
    ),
)
def test_updates_match_a_reference_on_sets(initial_facts, is_symmetric, operations):
    dataset = kgrl.read([*FIXED_FACTS, *initial_facts]).declare_symmetric("s" if is_symmetric else "")
    true, false, marked = {*FIXED_FACTS, *initial_facts}, set(), set()

    def include_reverses(facts):
        return {*facts, *(fact[::-1] for fact in facts if is_symmetric and fact[1] == "s")}

    for operation, facts in operations:
        if operation in ("accept", "reject"):
            facts = [fact for fact in facts if fact[0] in dataset.entities and fact[2] in dataset.entities]
        if not facts or (operation == "remove" and not include_reverses(facts) & true):
            continue
        old_true, old_false = set(true), set(false)
        if operation == "sync":
            update = synchronize_dataset(dataset, kgrl.read([*FIXED_FACTS, *facts]))
            false &= marked
            true = ({*FIXED_FACTS, *facts} | (true & marked)) - include_reverses(false)
        elif operation == "remove":
            update = reduce_dataset(dataset, read_raw_graph(facts))
            false -= include_reverses(facts)
            true -= include_reverses(facts)
        elif operation in ("add", "accept"):
            data = facts if operation == "add" else make_marks(*((fact, "accept") for fact in facts))
            update = extend_dataset(dataset, read_raw_graph(data))
            true |= set(facts)
            false -= include_reverses(facts)
        else:
            marks = read_raw_graph(make_marks(*((fact, "reject") for fact in facts)))
            update = extend_dataset(dataset, marks if operation == "reject" else RawGraph(rejected=marks.rejected))
            true -= include_reverses(facts)
            false |= set(facts)
        marked &= (true & old_true) | (false & old_false)
        marked |= set(facts) if operation in ("accept", "reject") else set()
        dataset = update.dataset
        assert_invariants(dataset)
        assert [get_facts(dataset, table) for table in ("train", "rejected", "marked")] == [true, false, marked]
        changes = update.changes
        assert [set(changes.added), set(changes.removed)] == [true - old_true, old_true - true]
        assert [set(changes.rejected), set(changes.unrejected)] == [false - old_false, old_false - false]


@given(fact_lists, fact_lists)
def test_synchronize_dataset_gives_the_export_its_own_origins(old_facts, new_facts):
    export = kgrl.read([*new_facts, *FIXED_FACTS])
    assert get_origins(sync(kgrl.read([*FIXED_FACTS, *old_facts]), export)) == get_origins(export)


def test_extend_dataset_keeps_the_indices_of_the_graph():
    dataset = make_dataset(TRAIN, test=[("a", "r", "held out")])
    extended = add(dataset, [("0", "r", "a"), ("held out", "s", "a")])
    assert extended.entities.ids == [*"abcxyz", "held out", "0"]
    assert get_facts(extended, "test") == {("a", "r", "held out")}


def test_extend_dataset_replaces_the_origin_of_a_file_added_twice(tmp_path):
    dataset = kgrl.read(TRAIN)
    for year in ("1999", "2001"):
        (tmp_path / "new.csv").write_text(f"head,relation,tail,year\na,r,b,{year}\n")
        dataset = add(dataset, tmp_path / "new.csv")
    assert get_origins(dataset)["a", "r", "b"] == [Origin("tuples", 3, {}), Origin("new.csv", 2, {"year": "2001"})]


@pytest.mark.parametrize("labels", [("accept", "reject"), ("reject", "accept")])
@pytest.mark.parametrize("fact", [("a", "r", "b"), ("a", "r", "c")], ids=["stored", "missing"])
def test_latest_mark_wins_in_one_command_or_several(tmp_path, labels, fact):
    paths = [tmp_path / name for name in ("edges.csv", "first.csv", "second.csv")]
    paths[0].write_text("head,relation,tail\n" + "".join(",".join(row) + "\n" for row in TRAIN))
    for path, label in zip(paths[1:], labels, strict=True):
        path.write_text(f"head,relation,tail,kgrl_mark\n{','.join(fact)},{label}\n")
    base = kgrl.read(paths[0])
    first = add(base, paths[1])
    for dataset in (kgrl.read(paths), add(base, paths[1:]), add(first, paths[2]), sync(first, paths[::2])):
        assert (fact in get_facts(dataset)) == (labels[-1] == "accept") != (fact in get_facts(dataset, "rejected"))
        assert get_facts(dataset, "marked") == {fact}


def test_rejection_of_a_stored_fact_names_its_line(caplog):
    add(kgrl.read(TRAIN), make_marks((("a", "r", "c"), "reject"), (("a", "r", "b"), "reject")))
    assert ": (a, r, b) is rejected or false, but was a fact; removed." in caplog.text
    assert ", line " in caplog.text


def test_declaration_extends_an_earlier_rejection_to_its_reverse():
    dataset = add(kgrl.read(TRAIN), make_marks((("b", "r", "a"), "reject")))
    assert ("a", "r", "b") in get_facts(dataset)
    declared = extend_dataset(dataset, RawGraph(), symmetric=["r"]).dataset
    assert ("a", "r", "b") not in get_facts(declared)
    assert not reduce_dataset(declared, RawGraph(), ["r"]).dataset.symmetric


def test_reduce_dataset_undoes_a_review():
    dataset = kgrl.read(TRAIN)
    marks = make_marks((("a", "r", "c"), "accept"), (("c", "r", "a"), "reject"))
    undone = remove(add(dataset, marks), marks)
    assert all(get_facts(undone, table) == get_facts(dataset, table) for table in TABLES)
    assert get_origins(undone) == get_origins(dataset)


def test_reduce_dataset_removes_rows_that_the_data_marks_as_false():
    removal = RawGraph(rejected=FactColumns(["a"], ["r"], ["b"]))
    assert reduce_dataset(kgrl.read(TRAIN), removal).changes.removed == [("a", "r", "b")]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ([("b", "r", "a"), ("nobody", "r", "a")], r"none of these facts, such as \(b, r, a\)"),
        (TRAIN, "leaves nothing"),
        (make_marks((("a", "r", "b"), "reject")), "give the file to `kgrl add`"),
    ],
)
def test_reduce_dataset_refuses(data, message):
    with pytest.raises(KgrlError, match=message):
        remove(kgrl.read(TRAIN), data)


def test_reduce_dataset_accepts_a_change_log_only_after_it_was_added(tmp_path):
    (path := tmp_path / "log.csv").write_text("head,relation,tail,action\nb,r,c,INSERT\na,r,b,DELETE\n")
    with pytest.raises(KgrlError, match=r"false or deleted rows, such as \(a, r, b\)"):
        remove(kgrl.read(TRAIN), path)
    undone = remove(add(kgrl.read(TRAIN), path), path)
    assert (get_facts(undone), get_facts(undone, "rejected")) == (set(FIXED_FACTS), set())


def test_reduce_dataset_withdraws_the_rejection_of_a_plain_row():
    dataset = add(kgrl.read(TRAIN), make_marks((("a", "r", "c"), "reject")))
    assert reduce_dataset(dataset, read_removal([("a", "r", "c")])).changes.unrejected == [("a", "r", "c")]


def test_read_removal_ignores_the_file_name(tmp_path):
    (path := tmp_path / "to_be_removed.csv").write_text("head,relation,tail\na,r,b\n")
    assert get_facts(remove(kgrl.read(TRAIN), path)) == set(TRAIN) - {("a", "r", "b")}


def test_synchronize_dataset_adds_no_marked_fact_of_the_test_split(tmp_path):
    directory = write_dataset_directory(tmp_path / "data", train=TRAIN)
    (directory / "test.csv").write_text("head,relation,tail,kgrl_mark\na,r,c,reject\nc,r,a,accept\n")
    dataset = kgrl.read(directory)
    assert (get_facts(dataset, "test"), get_facts(dataset, "marked")) == ({("c", "r", "a")}, set())
    assert get_facts(sync(dataset, TRAIN)) == set(TRAIN)


def test_declare_symmetric_refuses_a_fact_whose_reverse_is_rejected():
    dataset = add(kgrl.read(TRAIN), make_marks((("b", "r", "a"), "reject")))
    with pytest.raises(KgrlError, match=r"\(a, r, b\).*kgrl add MODEL --symmetric"):
        dataset.declare_symmetric(["r"])
    assert add(dataset, FIXED_FACTS, symmetric=["r"]).declare_symmetric(["r", "s"]).symmetric == {"r", "s"}


def test_read_counts_the_declared_reverse_of_a_test_fact_as_overlap(tmp_path):
    directory = write_dataset_directory(tmp_path / "data", train=TRAIN, test=[("c", "r", "b"), ("z", "s", "y")])
    dataset = kgrl.read(directory, layout=kgrl.Layout(symmetric=["r"]))
    assert get_facts(dataset) == set(TRAIN) - {("b", "r", "c")}
    assert dataset.duplicate_counts.train_also_held_out == 1


def test_check_lists_declared_symmetric_relations():
    assert kgrl.check(TRAIN, layout=kgrl.Layout(symmetric=["r"]))["declared_symmetric"] == ["r"]


def test_reduce_dataset_keeps_the_name_of_an_entity_without_facts(caplog):
    dataset = kgrl.read(TRAIN, entities={"id": ["a"], "name": ["Ann"]})
    update = reduce_dataset(dataset, read_raw_graph([("Ann", "r", "b"), ("b", "r", "c"), ("b", "r", "typo")]))
    assert update.changes.removed_entities == ["a", "b", "c"]
    assert update.dataset.entities.names == ["x", "y", "z", "Ann"]
    assert "does not have 1 of the facts, such as (b, r, typo)" in caplog.text


def test_reduce_dataset_drops_a_taught_relation_and_reindexes_the_next():
    examples = [("a", "t1", "new"), ("b", "t2", "c")]
    reduced = remove(add(kgrl.read(TRAIN), examples, few_shot_metadata={}), examples[:1])
    assert reduced.relations.ids == ["r", "s", "t2"]
    assert get_origins(reduced, "few_shot") == {("b", "t2", "c"): [Origin("tuples", 2, {})]}
    assert "new" not in reduced.entities


def test_synchronize_dataset_never_holds_out_a_fact_that_the_model_used(tmp_path, caplog):
    edge, validated, promoted, new = ("a", "r", "b"), ("a", "r", "c"), ("c", "r", "a"), ("a", "s", "z")
    dataset = make_dataset(TRAIN, valid=[validated], test=[promoted, ("c", "s", "z")])
    export = write_dataset_directory(tmp_path / "v2", train=[*FIXED_FACTS, promoted], test=[edge, validated, new])
    synchronized = sync(dataset, export)
    assert get_facts(synchronized) == {*FIXED_FACTS, promoted, edge}
    assert (get_facts(synchronized, "valid"), get_facts(synchronized, "test")) == ({validated}, {new})
    assert "2 of the data's held-out facts keep their split" in caplog.text


def test_synchronize_dataset_keeps_examples_unless_the_export_has_their_relation():
    dataset = add(kgrl.read(TRAIN), [("a", "kept", "c"), ("a", "replaced", "c")], few_shot_metadata={})
    update = synchronize_dataset(dataset, kgrl.read([*TRAIN, ("b", "replaced", "c"), ("b", "new", "c")]))
    assert get_origins(update.dataset, "few_shot") == {
        ("a", "kept", "c"): [Origin("tuples", 1, {})],
        ("b", "replaced", "c"): [Origin("tuples", 5, {})],
        ("b", "new", "c"): [Origin("tuples", 6, {})],
    }
    assert update.changes.new_relations == ["new"]


def test_synchronize_dataset_follows_names_only_if_the_export_has_some():
    dataset = kgrl.read(TRAIN, entities={"id": ["a", "x", "y"], "name": ["Ann", "Xi", "Yo"]})
    assert sync(dataset, FIXED_FACTS).entities.names == ["Xi", "Yo", "z", "Ann"]
    update = synchronize_dataset(dataset, kgrl.read(FIXED_FACTS, entities={"id": ["x"], "name": ["Xu"]}))
    assert (update.dataset.entities.names, update.changes.renamed_entities) == (["Xu", "Yo", "z"], ["x"])


def test_synchronize_dataset_refuses_another_graph():
    with pytest.raises(KgrlError, match="shares no fact"):
        sync(kgrl.read(TRAIN), [fact[::-1] for fact in TRAIN])
