"""RDF parser: statements between resources become facts, and some literals become names and descriptions."""

import hashlib
import io
import re
import textwrap
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple
from urllib.parse import quote, unquote

from kgrl.data.provenance import build_provenance_table
from kgrl.data.raw_graph import FactColumns, RawGraph, ReviewRow
from kgrl.data.rdf_types import TYPE_RELATION_IDS
from kgrl.data.source import InputFile
from kgrl.data.vocabulary import BLANK_METADATA, Metadata, normalize_type, unite_types

SUFFIXES = {".nt": "nt", ".nq": "nq", ".ttl": "ttl", ".trig": "trig", ".n3": "ttl", ".jsonld": "jsonld"}
SUFFIXES |= dict.fromkeys([".rdf", ".owl", ".xml"], "rdf")
SUGGESTIONS_COMMENT = "# Suggested by kgrl, and not reviewed.\n"
_KGRL_NAMESPACE = "urn:kgrl:"
_BASE_IRI = "http://relative.invalid/"
_IRI_PREFIX = re.compile(
    r"(?i:[a-z][a-z0-9+.-]*://|urn:[a-z0-9-]+:)|file:/|mailto:.+@|tag:.+,\d{4}.*:|did:\w+:|doi:10\.|info:\w+/"
    r"|tel:\+|geo:[-\d.]+,"
)
"""The start of an IRI with an authority, or with the syntax of a common scheme. "Person:1" has neither."""
_OWL = "http://www.w3.org/2002/07/owl#"
_SUBCLASS_OF = "http://www.w3.org/2000/01/rdf-schema#subClassOf"
_NAME_PREDICATES = ("label", "prefLabel", "name", "title")
_TEXT_PREDICATES = (*_NAME_PREDICATES, "description", "definition", "comment", "abstract")
"""Local names of the predicates that give a name or a description, in order of priority."""


class _TextLiteral(NamedTuple):
    """A candidate name or description. The smallest in tuple order is used."""

    is_non_english: bool
    predicate_rank: int
    text: str


def to_iri(id_: str) -> str:
    """Return `id_` if it is a valid IRI with `_IRI_PREFIX`, or else an IRI that `parse_rdf` decodes to `id_`."""
    from pyoxigraph import NamedNode

    try:
        if _IRI_PREFIX.match(id_) and not id_.startswith((_KGRL_NAMESPACE, _BASE_IRI)):
            return NamedNode(id_).value
    except ValueError:
        pass
    return _KGRL_NAMESPACE + quote(id_, safe="")


def parse_rdf(source: InputFile, content: bytes, suffix: str) -> RawGraph:
    import pyoxigraph as ox

    if not content or content.isspace():
        raise source.make_error("it is empty. Export it again.")
    rows: list[tuple[str, str, str, int]] = []
    literals: dict[tuple[str, str], _TextLiteral] = {}  # Keyed by id and "name" or "description".
    blank_node_ids: dict[str, str] = {}
    dropped_counts: Counter[str] = Counter()
    digest = hashlib.sha256(content).hexdigest()[:8]
    is_suggested = content.removeprefix(b"\xef\xbb\xbf").lstrip().startswith(SUGGESTIONS_COMMENT.strip().encode())
    if is_suggested:
        source.warn_inferred("these are kgrl's own suggestions. Every remaining line is read as a true fact.")

    def get_id(term: Any) -> str:
        if isinstance(term, ox.BlankNode):  # The parser names these at random, and they are local to their file.
            return blank_node_ids.setdefault(term.value, f"_:{digest}/{len(blank_node_ids) + 1}")
        if term.value.startswith(_KGRL_NAMESPACE):
            return unquote(term.value.removeprefix(_KGRL_NAMESPACE))
        return term.value.removeprefix(_BASE_IRI)

    def get_text(id_: str, field: str) -> str:
        return literals[id_, field].text if (id_, field) in literals else ""

    for line, (subject, predicate, value, _) in _iterate_statements(source, content, suffix):
        if isinstance(value, ox.NamedNode | ox.BlankNode):
            rows.append((get_id(subject), get_id(predicate), get_id(value), line))
        elif isinstance(value, ox.Literal) and (local_name := _get_local_name(predicate.value)) in _TEXT_PREDICATES:
            key = (get_id(subject), "name" if local_name in _NAME_PREDICATES else "description")
            is_non_english = (value.language or "en").split("-")[0] != "en"
            literal = _TextLiteral(is_non_english, _TEXT_PREDICATES.index(local_name), value.value.strip())
            literals[key] = min(literals.get(key, literal), literal)
        else:
            dropped_counts[_get_local_name(predicate.value)] += 1
    if dropped_counts:
        examples = ", ".join(name for name, _ in dropped_counts.most_common(3))
        dropped_count = dropped_counts.total()
        source.warn_dropped(f"{dropped_count:,} statements are skipped: their object is not a resource ({examples}).")
    if blank_node_ids:
        rows = _flatten_restrictions(source, rows)
    source.role = "facts" if rows else "entities"
    source.row_count = len(rows) or len(literals)
    heads, relations, tails, lines = map(list, zip(*rows, strict=True)) if rows else ([], [], [], [])
    facts = FactColumns(heads, relations, tails, build_provenance_table(source, lines, {}, is_suggested))
    if is_suggested:
        review_rows = [
            ReviewRow(source, line, ids, is_accepted=True, is_exact=True)
            for line, ids in zip(lines, facts, strict=True)
        ]
        return RawGraph(facts, sources=[source], review_rows=review_rows)
    metadata: Metadata = {id_: (get_text(id_, "name"), get_text(id_, "description"), ()) for id_, _ in literals}
    return RawGraph(
        facts=facts,
        optional_metadata={"entity": metadata, "relation": metadata},
        fallback_names={id_: _get_local_name(id_) for id_ in {*heads, *relations, *tails} if "://" in id_},
        sources=[source],
    )


def parse_rdf_metadata(source: InputFile, content: bytes, suffix: str, role: str) -> Metadata:
    """Return the names and descriptions in an RDF file and, if `role` is "entities", the types that it states."""
    graph = parse_rdf(source, content, suffix)
    metadata = graph.optional_metadata["entity"]
    for head, relation, tail in graph.facts if role == "entities" else ():
        if relation in TYPE_RELATION_IDS and not head.startswith("_:") and not tail.startswith("_:"):
            type_name = metadata.get(tail, BLANK_METADATA)[0] or graph.fallback_names.get(tail, tail)
            name, description, types = metadata.get(head, BLANK_METADATA)
            metadata[head] = (name, description, unite_types(types, [normalize_type(type_name)]))
    return metadata


def _flatten_restrictions(source: InputFile, rows: list[tuple[str, str, str, int]]) -> list[tuple[str, str, str, int]]:
    """Convert "A subClassOf (r some B)" to the fact (A, r, B), and drop every other statement of an OWL restriction."""
    properties = {head: tail for head, relation, tail, _ in rows if relation == f"{_OWL}onProperty"}
    fillers = {head: tail for head, relation, tail, _ in rows if relation == f"{_OWL}someValuesFrom"}
    flattened = []
    skipped_heads = []
    for head, relation, tail, line in rows:
        if head in properties:
            continue
        if tail not in properties:
            flattened.append((head, relation, tail, line))
        elif (
            relation == _SUBCLASS_OF
            and tail in fillers
            and not (properties[tail][:2] == "_:" or fillers[tail][:2] == "_:")
        ):
            flattened.append((head, properties[tail], fillers[tail], line))
        else:
            skipped_heads.append(head)
    if properties:
        source.inferred.append('an OWL axiom "A subClassOf (r some B)" is the fact (A, r, B)')
    if skipped_heads:
        source.warn_dropped(f"{len(skipped_heads):,} other OWL restrictions, such as one on {skipped_heads[0]}.")
    return flattened


def _iterate_statements(source: InputFile, content: bytes, suffix: str) -> Iterator[tuple[int, Any]]:
    """Yield each statement with its line number in N-Triples and N-Quads, or its ordinal in other formats."""
    import pyoxigraph as ox

    content = content.removeprefix(b"\xef\xbb\xbf")
    is_xml = re.match(rb"\s*<([?!]|[\w:]+\s)", content)  # An IRI in Turtle contains no white space.
    rdf_format = ox.RdfFormat.from_extension("ttl" if suffix == ".owl" and not is_xml else SUFFIXES[suffix])
    assert rdf_format
    source.format = f"RDF ({rdf_format.name})"
    statement_lines = (line for line, text in enumerate(io.BytesIO(content), 1) if text.strip()[:1] not in (b"", b"#"))
    try:
        for ordinal, statement in enumerate(ox.parse(content, rdf_format, base_iri=_BASE_IRI), 1):
            yield next(statement_lines, 0) if suffix in (".nt", ".nq") else ordinal, statement
    except SyntaxError as error:
        cause = f"this is not valid {rdf_format.name}: {textwrap.shorten(error.msg, 200)}."
        raise source.make_error(f"{cause} Fix it, or export it again.") from None


def _get_local_name(iri: str) -> str:
    return unquote(re.split(r"[/#]", iri.rstrip("/#"))[-1])
