import csv
import gzip
import io
import subprocess
import sys
import zipfile
from functools import partial

import numpy as np
import pytest
from graphs import EXTERNAL_DATA_DIRECTORY
from hypothesis import given, settings
from hypothesis import strategies as st

from kgrl.data import read, read_facts
from kgrl.data.query_file import read_queries
from kgrl.errors import KgrlError

FACTS = [
    ("Zürich", "lies_in", "Schweiz"),
    ("0042", "lies_in", "42"),
    ("NA", "sells", "N/A"),
    ('12" record', "sells", "bolts, nuts"),
    ("=A1", "sells", "5€"),
    ("Bern", "lies_in", "Bern"),
]


def format_tsv(rows, end="\n"):
    return "".join("\t".join(row) + end for row in rows)


def format_csv(rows, quoting=csv.QUOTE_MINIMAL, delimiter="\t"):
    buffer = io.StringIO()
    csv.writer(buffer, delimiter=delimiter, quoting=quoting).writerows(rows)
    return buffer.getvalue()


def decode_split(dataset, split):
    entities = dataset.entities.ids
    relations = dataset.relations.ids
    return [(entities[h], relations[r], entities[t]) for h, r, t in getattr(dataset, split)]


@pytest.fixture
def write_file(tmp_path):
    def write_file(content, name="facts.tsv"):
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write_file


HEADER = ("head", "relation", "tail")
EQUIVALENT_FILES = {
    "clean": format_tsv(FACTS),
    "no trailing newline": format_tsv(FACTS).rstrip(),
    "bom and crlf": format_tsv(FACTS, "\r\n").encode("utf-8-sig"),
    "cr": format_tsv(FACTS, "\r"),
    "utf-16": format_tsv([HEADER, *FACTS], "\r\n").encode("utf-16"),
    "windows-1252": format_tsv(FACTS).encode("cp1252"),
    "rdf header": format_tsv([("Subject", "Predicate", "Object"), *FACTS]),
    "commented header": format_tsv([("# head_id", "relation_id", "tail_id"), *FACTS]),
    "other order": format_tsv([("source", "target", "type"), *((h, t, r) for h, r, t in FACTS)]),
    "extra columns": format_tsv([("source", *HEADER), *(("web", *fact) for fact in FACTS)]),
    "data frame index": format_tsv([("", *HEADER), *((str(i), *fact) for i, fact in enumerate(FACTS))]),
    "title": format_tsv([("My facts",), (), HEADER, *FACTS]),
    "concatenated files": b"".join(format_tsv([HEADER, *part]).encode("utf-8-sig") for part in (FACTS[:2], FACTS[2:])),
    "padding": format_tsv([f" {cell}\xa0" for cell in fact] for fact in FACTS),
    "blank rows": "\n" + format_tsv(FACTS, "\n\t\t\n \n"),
    "empty cells around": format_tsv(("", *fact, *[""] * i) for i, fact in enumerate(FACTS)),
    "duplicates": format_tsv(FACTS * 2),
    "quoted where needed": format_csv(FACTS),
    "quoted throughout": format_csv([HEADER, *FACTS], csv.QUOTE_ALL),
    "commas": format_csv([HEADER, *FACTS], delimiter=","),
    "commas and no header": format_csv(FACTS, delimiter=","),
    "semicolons": format_csv([HEADER, *FACTS], delimiter=";"),
    "bars": format_csv(FACTS, delimiter="|"),
    "declared delimiter": "sep=;\r\n" + format_csv([HEADER, *FACTS], delimiter=";"),
    "padded commas": format_csv([HEADER, *FACTS], csv.QUOTE_ALL, ",").replace('","', '" , "').replace("\r", " \r"),
    "comments": "# made by hand\n" + format_tsv(FACTS),
    "entity type columns": format_tsv(
        [
            ("source_id", "source_type", "relation", "target_id", "target_type"),
            *((h, "a", r, t, "a") for h, r, t in FACTS),
        ]
    ),
    "gephi": format_tsv([("Source", "Target", "Type", "Label"), *((h, t, "Directed", r) for h, r, t in FACTS)]),
}


@pytest.mark.parametrize("case", EQUIVALENT_FILES)
def test_read_returns_same_facts_for_equivalent_files(write_file, case):
    path = write_file(EQUIVALENT_FILES[case])
    assert read_facts(path) == FACTS
    assert decode_split(read(path), "train") == sorted(FACTS)


@pytest.mark.parametrize(
    "facts",
    [
        [("Bowie", "sang", '"Heroes"'), ("Bowie", "sang", "Heroes")],
        [('"open', "r", "a"), ("b", "r", 'shut"')],
        [('"open', "r", 'shut"')],
        [("a", "r", '"Hello, Dolly"'), ("a", "r", '7" single')],
        [("a\u2028b", "r", "c\x0bd"), ("e\x85f", "r", "g\x0ch")],
        [("a", "£", "+++")],
        [("s", "r", "t")],
        [("Lyon", "type", "city"), ("head", "part_of", "body")],
    ],
)
def test_read_facts_preserves_special_characters_in_ids(write_file, facts):
    assert read_facts(write_file(format_tsv(facts))) == facts


@pytest.mark.parametrize(
    ("content", "warning"),
    [
        ('a\tr\t"b"\n', 'line 1: the quotation marks in cells like "b" are read as part'),
        ('a\tr\t"b, c"\n', "are read as spreadsheet quoting"),
        (EQUIVALENT_FILES["windows-1252"], "read as Windows-1252"),
        (EQUIVALENT_FILES["title"], 'ignored: "My facts"'),
        ("Lyon\ttype\tcity\n", 'line 1: "Lyon | type | city" is read as a fact'),
        ("source\ttarget\na\tb\n", 'every fact gets "facts"'),
    ],
)
def test_read_warns_about_ambiguous_input(write_file, caplog, content, warning):
    read(write_file(content))
    assert warning in caplog.text


def make_corrupt_workbook():
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        archive.writestr("xl/workbook.xml", "")
    return content.getvalue()


INVALID_FILES = {
    "empty": ("", "is empty"),
    "blank": ("\n\t\n", "is empty"),
    "header only": (format_tsv([HEADER]), "header but no facts"),
    "short row": ("a\tr\tb\n\nc\tr\n", "line 3: 2 cells"),
    "long row": ("a\tr\tb\nc\tr\td\te\n", "line 2: 4 cells"),
    "shifted row": ("a\tr\tb\n\tc\tr\td\n", "line 2: the cells .* are not aligned"),
    "empty cell": (format_tsv([HEADER, ("a", "", "b")]), "line 2: .* has no relation"),
    "extra tab": (format_tsv([HEADER, ("New", "York", "in", "USA")]), "line 2: .* header does not name"),
    "unnamed columns": ("a\tr\tb\t0.9\n", "line 1: 4 cells.*--columns"),
    "partly recognized header": ("drug\trelation\tillness\na\tr\tb\n", "line 1: .* looks like a header"),
    "line break in an id": ('a\tr\tb\na\tr\t"c\nd"\n', "line 2: .* line break"),
    "unrecognized header": (format_tsv([("drug", "effect", "illness"), *FACTS * 2]), "line 1: .* --header"),
    "relation last": (format_tsv((f"e{i}", f"e{i + 1}", "next") for i in range(20)), "looks like entities.*--columns"),
    "two columns": ("a\tb\nc\td\n", "line 1: 2 cells.*--relation"),
    "unrecognized relation column": ("from,to,kind\na,b,r\n", "line 1: .*--columns.*--relation"),
    "unknown delimiter": ("a^r^b\n", "line 1: .*--delimiter"),
    "unclosed quote": ('head,relation,tail\na,r,b\na,r,"c\na,r,d\n', "line 3: .*quotation mark"),
    "unquoted comma": ("head,relation,tail\na,r,b\nParis, Texas,r,b\n", "line 3: .*Quote a cell"),
    "corrupt workbook": (make_corrupt_workbook(), "workbook that is corrupt"),
    "binary": (bytes(range(256)), "not UTF-8"),
    "gzip without its suffix": (gzip.compress(format_tsv(FACTS).encode()), r"gzip.*Add \.gz"),
}


@pytest.mark.parametrize("case", INVALID_FILES)
def test_read_rejects_invalid_file_with_name_line_and_cause(write_file, case):
    content, message = INVALID_FILES[case]
    with pytest.raises(KgrlError, match=rf"facts\.tsv.*{message}"):
        read(write_file(content))


def test_read_suggests_correction_for_mistyped_path(write_file):
    with pytest.raises(KgrlError, match=r'Did you mean "facts\.tsv"'):
        read(write_file(format_tsv(FACTS)).with_name("fatcs.tsv"))


def test_read_queries_returns_query_or_error_per_line(write_file):
    file = write_file('entity\trelation\r\n a\tb \r\n\r\nc d\r\n"12"" record"\tb\t\r\nx\ty\tz\r\n\r\n'.encode("utf-16"))
    queries = read_queries(file)
    assert [(query.entity, query.relation) for query in queries if not query.error] == [
        ("entity", "relation"),
        ("a", "b"),
        ('12" record', "b"),
    ]
    assert [line for line, query in enumerate(queries, 1) if query.error] == [3, 4, 6]
    assert "line 4" in queries[3].error
    assert read_queries(write_file("")) == []


def test_read_treats_multiple_files_as_training_facts(write_file, caplog):
    dataset = read([write_file(format_tsv(FACTS[:4]), "a.tsv"), str(write_file(format_tsv(FACTS[2:]), "test.tsv"))])
    assert decode_split(dataset, "train") == sorted(FACTS)
    assert dataset.valid.shape == dataset.test.shape == (0, 3)
    assert dataset.train.dtype == dataset.test.dtype == np.int32
    assert "test.tsv is read as training facts" in caplog.text


def test_read_returns_dataset_unchanged(write_file):
    dataset = read(write_file(format_tsv(FACTS)))
    assert read(dataset) is dataset
    with pytest.raises(KgrlError, match="already has its names"):
        read(dataset, entities="entities.tsv")


def test_read_indexes_ids_by_first_split_then_sorted(write_file, tmp_path):
    write_file("z\ts\ty\n", "train.txt")
    write_file(gzip.compress(b"x\tr\tz\nw\ts\tz\n"), "valid.tsv.gz")
    write_file("b\tq\tx\n", "test.tsv")
    write_file("id\tname\na\tAy\nz\tZed\n", "entities.tsv")
    dataset = read(tmp_path)
    assert dataset.entities.ids == ["y", "z", "w", "x", "b", "a"]
    assert dataset.entities.names == ["y", "Zed", "w", "x", "b", "Ay"]
    assert dataset.relations.ids == ["s", "r", "q"]
    assert dataset.valid.tolist() == [[2, 0, 1], [3, 1, 1]]


def test_read_removes_split_overlap_before_indexing(write_file, tmp_path, caplog):
    write_file("a\tr\tb\nc\tr\td\ny\tr\tz\n", "train.tsv")
    write_file("a\tr\tb\nc\tr\td\n", "valid.tsv")
    write_file("a\tr\tb\n", "test.tsv")
    dataset = read(tmp_path)
    assert dataset.entities.ids == ["y", "z", "c", "d", "a", "b"]
    assert [getattr(dataset, split).tolist() for split in ("train", "valid", "test")] == [
        [[0, 0, 1]],
        [[2, 0, 3]],
        [[4, 0, 5]],
    ]
    assert "from train 2 " in caplog.text
    assert "from valid 1 " in caplog.text


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["train.tsv", "train.txt.gz"], "both train.tsv and train.txt.gz"),
        (["train.tsv", "dev.txt"], "dev.txt looks like the valid split"),
        (["train.tsv", "validation.csv"], "name it valid.csv"),
        (["train.tsv", "vaild.tsv"], "name it valid.tsv"),
        (["train.tsv", "kg_test.tsv"], "name it test.tsv"),
        (["edges.tsv", "test_edges.tsv"], "name it test.tsv"),
        (["stuff.tsv"], "no file named like train.tsv"),
        (["train.tsv", "test.tsv"], "nothing to train on"),
    ],
)
def test_read_rejects_ambiguous_directory(write_file, tmp_path, names, message):
    for name in names:
        write_file(format_tsv(FACTS), name)
    with pytest.raises(KgrlError, match=message):
        read(tmp_path)


def test_read_warns_only_about_ignored_data_files(write_file, tmp_path, caplog):
    for name in ("Train.TSV", "README.md", "test.py", "._train.tsv", "entities.dict"):
        write_file(format_tsv(FACTS), name)
    assert len(read(tmp_path).train) == len(FACTS)
    (record,) = caplog.records
    assert "entities.dict, in the same directory, is not read" in record.message


@pytest.mark.parametrize(
    "content",
    [
        'id\tname\tdescription\nentity\tThing\tthe "top" class\nb\t\t\n',
        'Description\tID\tLabel\nthe "top" class\tentity\tThing\n',
        'entity\tThing\tthe "top" class\nb\n',
        format_csv([("id", "name", "description"), ("entity", "Thing", 'the "top" class')]),
    ],
)
def test_read_loads_metadata_with_or_without_header(write_file, content):
    entities = read(write_file("entity\tr\tb\n"), entities=write_file(content, "names.tsv")).entities
    assert entities.ids == ["b", "entity"]
    assert entities.names == ["b", "Thing"]
    assert entities.descriptions == ["", 'the "top" class']


def test_read_accepts_multiline_quoted_description(write_file):
    names = write_file('id\tdescription\nr\t"one\ntwo"\n', "names.tsv")
    assert read(write_file("a\tr\tb\n"), relations=names).relations.descriptions == ["one\ntwo"]


def test_read_keeps_descriptions_when_name_column_is_blank(write_file):
    entities = read(write_file("a\tr\tb\n"), entities=write_file("a\t\tthe first\n", "names.tsv")).entities
    assert (entities.names, entities.descriptions) == (["a", "b"], ["the first", ""])


def test_read_prefers_explicit_metadata_file_to_directory_file(write_file, tmp_path):
    write_file("a\tr\tb\n", "train.tsv")
    write_file("a\tOld\n", "entities.tsv")
    assert read(tmp_path, entities=write_file("a\tNew\n", "names.tsv")).entities.names == ["New", "b"]


def test_read_warns_when_metadata_matches_no_fact(write_file, caplog):
    read(write_file("007\tr\t008\n"), entities=write_file("7\tBond\n", "names.tsv"))
    assert 'it has "7" where the facts have "007"' in caplog.text


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a\tOne\na\tTwo\n", "line 2: .* on line 1"),
        ("id\tname\n\tOne\n", "line 2: .* has no id"),
        ("code\tname\na\tOne\n", "line 1: .* no id column"),
        ("a\tOne\tfirst\t1\n", "line 1: .* more than 3 columns"),
    ],
)
def test_read_rejects_invalid_metadata_file(write_file, content, message):
    with pytest.raises(KgrlError, match=message):
        read(write_file("a\tr\tb\n"), entities=write_file(content, "names.tsv"))


ID_STRATEGY = st.text(st.characters(codec="utf-8", exclude_characters='\0\t\n\r"\ufeff'), max_size=6).map(str.strip)
FACT_STRATEGY = st.tuples(
    *[ID_STRATEGY.filter(lambda id_: id_ not in ("", "\\N")) | st.sampled_from(['a "b"', "NA", "01", "1"])] * 3
)


@settings(max_examples=100, derandomize=True, database=None, deadline=None)
@given(
    facts=st.lists(FACT_STRATEGY, min_size=1, max_size=8),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    formatter=st.sampled_from(
        [format_tsv, format_csv, partial(format_csv, quoting=csv.QUOTE_ALL), partial(format_csv, delimiter=",")]
    ),
)
def test_read_round_trips_facts_in_any_order(tmp_path_factory, facts, encoding, formatter):
    path = tmp_path_factory.getbasetemp() / "round-trip.tsv"
    for rows in (facts, facts[::-1]):
        path.write_bytes(formatter([HEADER, *rows]).encode(encoding))
        assert decode_split(read(path), "train") == sorted(set(facts))


def test_data_package_imports_neither_torch_nor_numba():
    code = "import sys, kgrl.data; assert not {'torch', 'numba'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.skipif(not (EXTERNAL_DATA_DIRECTORY / "data").is_dir(), reason="needs the benchmark graphs")
@pytest.mark.parametrize(
    ("name", "expected_counts"),
    [
        ("umls", (135, 46, 5216, 652, 661)),
        ("kinship", (104, 25, 8544, 1068, 1074)),
        ("codex-s", (2034, 42, 32888, 1827, 1828)),
        ("wn18rr", (40943, 11, 86835, 3034, 3134)),
        ("fb15k-237", (14541, 237, 272115, 17535, 20466)),
    ],
)
def test_read_matches_published_benchmark_size(name, expected_counts, caplog):
    dataset = read(EXTERNAL_DATA_DIRECTORY / "data" / name)
    components = (dataset.entities, dataset.relations, dataset.train, dataset.valid, dataset.test)
    assert tuple(map(len, components)) == expected_counts
    assert not caplog.records
