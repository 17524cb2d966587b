"""The result types of `ask`, `why` and `suggest`, which hold the user's ids and names.

A name that several ids have in common is followed by its id in brackets. `kgrl.report` depends on this module, so
the methods that need it import it lazily.
"""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from kgrl.data.provenance import Origin
from kgrl.data.readers.decoding import FilePath
from kgrl.graph.path_constraint import PathConstraint
from kgrl.tabular import Tabular


class Result(Tabular):
    def to_json(self) -> str:
        """Serialize to one line of JSON, omitting the top-level fields that are None."""
        fields = {name: value for name, value in vars(self).items() if value is not None}
        return json.dumps(fields, default=vars, check_circular=False)

    def to_dict(self) -> dict[str, Any]:
        return dict(json.loads(self.to_json()))


@dataclass(frozen=True)
class Completeness:
    """The fraction of all true facts that the graph has. Every confidence depends on it."""

    value: float
    source: Literal["assumed", "graph", "marks", "user"]
    """Whether it is a default for lack of evidence, estimated from the graph, refined by a review, or given."""


@dataclass(frozen=True)
class Fact:
    head: str
    relation: str
    tail: str
    head_name: str
    relation_name: str
    tail_name: str
    head_types: tuple[str, ...] = field(default=(), kw_only=True)
    tail_types: tuple[str, ...] = field(default=(), kw_only=True)


@dataclass(frozen=True)
class Step(Fact):
    """A stored fact, in its stored direction."""

    reversed: bool
    """Whether the path traverses it from tail to head."""
    sources: list[Origin]


PathOrigin = Literal["policy", "search", "lookup"]
"""What found a path: the policy's beam search, a search of the graph, or the lookup of a known fact itself."""


@dataclass(frozen=True)
class EvidencePath:
    steps: list[Step]
    right: int
    """The rule's support: how many of its `cases` are stored facts."""
    cases: int
    """The number of entity pairs in the whole graph that the rule's body connects."""
    good: bool
    """Whether the rule beats the relation's base rate."""
    estimated: bool = False
    """Whether `right` and `cases` are extrapolated from a sample. Otherwise they are exact."""
    found_by: PathOrigin = "policy"


@dataclass(frozen=True)
class TextEvidence:
    """Evidence for an answer from names and descriptions, not from stored facts."""

    stated: bool
    """Whether the text of either entity mentions the other's name."""
    like: str
    """The query entity or known answer whose text is most similar to the answer's."""
    like_name: str
    similarity: float
    """The cosine similarity of those two texts, at most 1."""


SupportType = Literal["paths", "embedding", "text", "likeness", "none", "no matching path"]
"""The basis of an answer. Without paths it is "embedding" (the KGE model and graph statistics), "text" (for an entity
with no edges), or "likeness" (similarity to the support set of a few-shot relation). Under a `PathConstraint` it is
"no matching path", whatever else supports the answer."""


@dataclass(frozen=True)
class Answer:
    entity: str
    name: str
    score: float
    """The log-softmax of the reranker's score within the query. Answers are sorted by it."""
    confidence: float
    """The probability that this is a true fact, or 1 if it is known. It need not fall with `score`."""
    known: bool
    support: SupportType
    paths: list[EvidencePath]
    text: TextEvidence | None = None
    types: tuple[str, ...] = ()


@dataclass(frozen=True)
class Answers(Result):
    entity: str
    relation: str
    heads: bool
    """Whether the answers are heads of the relation, and `entity` its tail."""
    answers: list[Answer]
    entity_name: str | None = None
    relation_name: str | None = None
    hidden: int = 0
    """The number of known answers that were omitted."""
    calibrated: bool = False
    """False if too few comparable facts were held out to fit the calibrator. Confidences are then heuristic."""
    error: str | None = None
    entity_types: tuple[str, ...] = ()
    path_constraint: PathConstraint | None = None

    def _repr_html_(self) -> str:
        from kgrl.report import notebook

        return notebook.render_answers_html(self)


@dataclass(frozen=True)
class Explanation(Fact, Result):
    status: Literal["known", "rejected", "first", "outranked", "no path"]
    confidence: float
    max_hops: int
    calibrated: bool
    heads: bool = False
    """Whether the rank, the paths and the competitors are those of (?, relation, tail), not of (head, relation, ?)."""
    sources: list[Origin] = field(default_factory=list)
    """The provenance of a known fact. The fields below apply only to an unknown fact."""
    rank: int | None = None
    """The rank among the novel answers to the query."""
    shortlisted: bool | None = None
    """If false, no base model proposed the fact, and its true rank may be worse than `rank`."""
    paths: list[EvidencePath] = field(default_factory=list)
    unsupported_path: EvidencePath | None = None
    """If `paths` is empty: a path between the entities whose rule holds for no fact, and which is thus no evidence."""
    walked: bool | None = None
    """If false, the beam search missed `paths`, so `rank` does not depend on them."""
    rank_without: int | None = None
    """The rank with the edges of `paths` removed from the graph."""
    shortlisted_without: bool | None = None
    confidence_without: float | None = None
    text: TextEvidence | None = None
    outranked_by: list[Answer] = field(default_factory=list)
    completeness: Completeness | None = None
    path_constraint: PathConstraint | None = None
    """If set, the status "no path" means that none meets it."""

    def _repr_html_(self) -> str:
        from kgrl.report import notebook

        return notebook.render_explanation_html(self)


@dataclass(frozen=True)
class Suggestion(Fact):
    confidence: float
    support: SupportType
    paths: list[EvidencePath]
    text: TextEvidence | None
    head_description: str
    tail_description: str
    twin: int | None
    """The index of an equivalent suggestion, such as the reverse of a symmetric fact."""


@dataclass(frozen=True)
class FewShotSummary(Tabular):
    relation: str
    name: str
    examples: int
    rules: list[tuple[list[tuple[str, bool]], int]]
    """Best first: each rule's steps as (relation, is reversed), and the number of examples that it connects."""
    compared: int
    """The number of examples on which the rules were evaluated."""


@dataclass(frozen=True)
class Suggestions(Result):
    suggestions: list[Suggestion]
    """Sorted by descending confidence."""
    asked: int
    """How many of the `plausible` queries were run."""
    plausible: int
    calibrated: bool
    completeness: Completeness | None = None
    path_constraint: PathConstraint | None = None

    def __len__(self) -> int:
        return len(self.suggestions)

    def __iter__(self) -> Iterator[Suggestion]:
        return iter(self.suggestions)

    def __getitem__(self, index: int | slice) -> Any:
        return self.suggestions[index]

    def save(self, path: FilePath, overwrite: bool = False) -> None:
        """Write a review page, CSV or N-Triples, according to the suffix of `path`: .html, .csv or .nt."""
        from kgrl.report import exports

        exports.write_suggestions(self, Path(path), overwrite)

    def _repr_html_(self) -> str:
        from kgrl.report import notebook

        return notebook.render_suggestions_html(self)
