"""The `ask`, `why` and `evaluate` commands."""

import gc
import json as jsonlib
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from cyclopts import Parameter

import kgrl
from kgrl.cli.options import ExcludeOption, MaxDegreeOption, ReadOptionsParameter, RepeatedOption, ViaOption
from kgrl.cli.output import print_line, stdout_console
from kgrl.errors import KgrlError
from kgrl.layout import DEFAULT_LAYOUT
from kgrl.report.markdown import render_markdown
from kgrl.report.metric_tables import Breakdown, build_sections
from kgrl.report.terminal import render_answers, render_explanation, render_sections

if TYPE_CHECKING:
    from kgrl.model import Model

DeviceOption = Annotated[str, Parameter(help="Where the networks answer: auto, cpu, cuda or cuda:N.")]
AddressOption = Annotated[str | None, Parameter(help="Run the queries on this Ray cluster: auto or HOST:PORT.")]
CompletenessOption = Annotated[
    float | None, Parameter(help="The fraction of all true facts that the graph has. Default: the model's estimate.")
]
TypeOption = Annotated[RepeatedOption, Parameter(name="--type", help="Only answers of this type. Can be repeated.")]
CandidatesOption = Annotated[
    Path | None, Parameter(help="Only the answers in this file: an id or a name on each line.")
]
RestrictHeadsOption = Annotated[bool, Parameter(help="Apply --type and --candidates to the heads, not the tails.")]


def load_model(path: Path, completeness: float | None, device: str = "auto", address: str | None = None) -> Model:
    """Load a model, and exempt it and the imported modules from garbage collection, now and at exit."""
    gc.disable()
    try:
        model = kgrl.load(path, device=device, address=address)
    finally:
        gc.freeze()
        gc.enable()
    return model if completeness is None else model.with_completeness(completeness)


def ask(
    model: Path,
    entity: str | None = None,
    relation: str | None = None,
    /,
    *,
    queries: Path | None = None,
    heads: bool = False,
    top: int = 10,
    known: bool = False,
    types: TypeOption = (),
    candidates: CandidatesOption = None,
    completeness: CompletenessOption = None,
    avoid: ExcludeOption = (),
    via: ViaOption = (),
    max_degree: MaxDegreeOption = None,
    json: bool = False,
    device: DeviceOption = "auto",
    address: AddressOption = None,
) -> None:
    """Rank the answers to a query, each with its confidence and the paths that support it.

    Args:
        model: A model directory written by `kgrl train`.
        entity: An id or a name.
        relation: An id or a name.
        queries: A file of queries, one per line: entity, tab, relation.
        heads: Ask (?, relation, entity) in place of (entity, relation, ?).
        top: How many answers to give.
        known: Include answers that are already known.
        json: Print one line of JSON for each query.
    """
    from kgrl.data.query_file import Query, read_queries

    if queries is not None and entity is None:
        parsed_queries = read_queries(queries)
        if all(query.error for query in parsed_queries):
            raise KgrlError(parsed_queries[-1].error if parsed_queries else f"{queries} has no queries.")
    elif queries is None and entity is not None and relation is not None:
        parsed_queries = [Query(entity, relation)]
    else:
        raise KgrlError("Give an entity and a relation, or else --queries FILE.")
    loaded_model = load_model(model, completeness, device, address)
    pairs = [(query.entity, query.relation) for query in parsed_queries]
    results = loaded_model.ask_many(
        pairs,
        heads=heads,
        top=top,
        known=known,
        types=types,
        candidates=candidates,
        avoid=avoid,
        via=via,
        max_degree=max_degree,
    )
    for query, result in zip(parsed_queries, results, strict=True):
        answers = replace(result, answers=[], error=query.error) if query.error else result
        if json:
            print(answers.to_json())
        if answers.error and queries is None:
            raise KgrlError(answers.error)
        if json:
            continue
        if answers.error:
            print_line(answers.error, "red")
        else:
            stdout_console.print(render_answers(answers, loaded_model.dataset))


def why(
    model: Path,
    head: str,
    relation: str,
    tail: str,
    /,
    *,
    heads: bool = False,
    completeness: CompletenessOption = None,
    avoid: ExcludeOption = (),
    via: ViaOption = (),
    max_degree: MaxDegreeOption = None,
    json: bool = False,
) -> None:
    """Explain one fact: its rank, confidence and paths, whether those matter, and what outranks it.

    Args:
        model: A model directory written by `kgrl train`.
        head: An id or a name.
        relation: An id or a name.
        tail: An id or a name.
        heads: Rank it among the answers to (?, relation, tail) in place of (head, relation, ?).
        json: Print JSON.
    """
    loaded_model = load_model(model, completeness)
    explanation = loaded_model.why(head, relation, tail, heads=heads, avoid=avoid, via=via, max_degree=max_degree)
    if json:
        print(explanation.to_json())
    else:
        stdout_console.print(render_explanation(explanation))


def evaluate(
    model: Path,
    facts: Path | None = None,
    /,
    *,
    by: Annotated[list[Breakdown] | None, Parameter(consume_multiple=False)] = None,
    false_facts: Path | None = None,
    target: RepeatedOption = (),
    backtest: bool = False,
    top: int = 1000,
    questions: int = 30_000,
    types: TypeOption = (),
    candidates: CandidatesOption = None,
    heads: RestrictHeadsOption = False,
    layout: ReadOptionsParameter = DEFAULT_LAYOUT,
    json: bool = False,
    markdown: bool = False,
    device: DeviceOption = "auto",
    address: AddressOption = None,
) -> None:
    """Score a model: filtered MRR and Hits@k with intervals, each base model alone, calibration, and back-tests.

    Args:
        model: A model directory written by `kgrl train`.
        facts: A file of true facts that are not in the graph. Default: the test split, else stored scores.
        by: Add a breakdown. Can be repeated.
        false_facts: A file of false facts, to measure how well confidence separates them from the true ones.
        target: Score only this relation's facts, and back-test its suggestions against baselines. Can be repeated.
        backtest: Back-test the suggestions for the target relations, or else for all, as one list.
        top: How many suggestions a back-test makes.
        questions: The maximum number of queries that a back-test runs.
        json: Print JSON, with every breakdown.
        markdown: Print Markdown.
    """
    if json and markdown:
        raise KgrlError("Choose one of --json and --markdown.")
    loaded_model = kgrl.load(model, device=device, address=address)
    result = loaded_model.evaluate(
        facts,
        false_facts=false_facts,
        target=target,
        backtest=backtest,
        top=top,
        questions=questions,
        types=types,
        candidates=candidates,
        heads=heads,
        layout=layout,
    )
    if json:
        print(jsonlib.dumps(result))
        return
    sections = build_sections(result, by or [], loaded_model.dataset.relations)
    if markdown:
        print(render_markdown(sections))
    else:
        stdout_console.print(render_sections(sections), soft_wrap=False)
