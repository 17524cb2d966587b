"""The trained model: a graph, its link predictor, and the public methods that use them."""

from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from operator import length_hint
from pathlib import Path

import numpy as np

from kgrl import serialization
from kgrl.base_models.registry import update_caches
from kgrl.data import Data, read_facts
from kgrl.data.entity_list import EntityList
from kgrl.data.pair_file import read_pairs
from kgrl.data.readers.decoding import FilePath
from kgrl.errors import KgrlError, format_suggestion
from kgrl.evaluation.evaluator import EvaluationResult
from kgrl.evaluation.inputs import encode_facts
from kgrl.evaluation.protocol import evaluate_model
from kgrl.graph.csr import Graph, to_forward_edges
from kgrl.graph.rule_counts import BULK_EFFORT, FULL_EFFORT
from kgrl.incremental import ModelUpdate, ModelUpdater
from kgrl.inference.answering import answer_queries, check_argument_order, encode_query, resolve_relation
from kgrl.inference.decoding import IndexDecoder
from kgrl.inference.discovery import DEFAULT_MAX_QUERIES, SuggestionRequest, discover_facts
from kgrl.inference.embeddings import EmbeddingKind, Embeddings, get_embeddings
from kgrl.inference.filters import KnownFactFilter
from kgrl.inference.pool import InferenceResources, iterate_chunks
from kgrl.inference.predictor import LinkPredictor, invert_edges
from kgrl.inference.restriction import FactRestriction, build_allowed_mask
from kgrl.inference.result_builder import ResultBuilder
from kgrl.inference.results import Answers, Completeness, Explanation, FewShotSummary, Suggestions
from kgrl.inference.rule_listing import Rule, list_rules
from kgrl.inference.scoring import Scores, score_pairs
from kgrl.inference.type_filter import TypeFilter
from kgrl.layout import DEFAULT_LAYOUT, Layout
from kgrl.names import Names, to_name_list
from kgrl.tabular import ResultList, returns_result_dict, returns_result_iterator


class Model:
    def __init__(
        self,
        bundle: serialization.ModelBundle,
        resources: InferenceResources | None = None,
        *,
        update: ModelUpdate | None = None,
    ) -> None:
        self.changes = update.changes if update else None
        """What the update that returned this model changed. None for a model that was trained or loaded."""
        self.resources = resources or InferenceResources()
        self.dataset = dataset = bundle.dataset
        self.recipe = bundle.recipe
        self.graph = update.graph if update else Graph.from_facts(dataset.train, 0, dataset.graph_relation_count)
        components = bundle.components
        if not update:
            components = update_caches(self.recipe, bundle.dimensions, components, self.graph)
        self.bundle = replace(bundle, components=components)
        predictor = LinkPredictor.from_components(
            self.recipe,
            bundle.dimensions,
            components,
            self.graph,
            dataset,
            bundle.feature_schema,
            self.resources.device,
        )
        equivalent_relation = predictor.rule_evaluator.edge_masking.equivalent_relation
        self.predictor = predictor
        self.fact_filter = KnownFactFilter(
            predictor.rule_evaluator.graph,
            equivalent_relation,
            dataset.valid,
            dataset.rejected,
            symmetric_relations=dataset.symmetric_relations,
        )

    def __repr__(self) -> str:
        return f"<kgrl model of {self.dataset!r}>"

    @classmethod
    def load(cls, path: Path, resources: InferenceResources | None = None) -> Model:
        return cls(serialization.load_bundle(path), resources)

    @property
    def completeness(self) -> Completeness:
        """The fraction of all true facts that the confidences assume the graph to have, and where that comes from."""
        return self.predictor.completeness

    def with_completeness(self, completeness: float | None) -> Model:
        """Return a model whose confidences assume this `completeness`, in (0, 1]. None restores the estimate."""
        if completeness is not None and not 0 < completeness <= 1:
            raise KgrlError(f"--completeness must be above 0 and at most 1, such as 0.9, not {completeness}.")
        recipe = self.recipe.with_overrides({"completeness": completeness or "auto"})
        return Model(replace(self.bundle, recipe=recipe), self.resources)

    def save(self, path: FilePath, overwrite: bool = False) -> None:
        """Write the model directory atomically."""
        serialization.save_bundle(Path(path), self.bundle, overwrite)

    def ask(
        self,
        entity: str,
        relation: str,
        *,
        heads: bool = False,
        top: int = 10,
        known: bool = False,
        types: Names = (),
        candidates: EntityList = None,
        avoid: Names = (),
        via: Names = (),
        max_degree: int | None = None,
    ) -> Answers:
        """Return the `top` tails of (entity, relation, ?), or with `heads` the heads of (?, relation, entity).

        Answers that are training or validation facts are omitted unless `known` is true. No path uses a relation or an
        entity in `avoid`. Each entity inside a shown path has a type in `via`, and is in at most `max_degree` facts.
        Each answer has one of `types` and is in `candidates` (a file or a list of ids), where those are given.
        """
        answers = next(
            self.ask_many(
                [(entity, relation)],
                heads=heads,
                top=top,
                known=known,
                types=types,
                candidates=candidates,
                avoid=avoid,
                via=via,
                max_degree=max_degree,
            )
        )
        if answers.error:
            raise KgrlError(answers.error)
        return answers

    @returns_result_iterator
    def ask_many(
        self,
        queries: Iterable[tuple[str, str]],
        *,
        heads: bool = False,
        top: int = 10,
        known: bool = False,
        types: Names = (),
        candidates: EntityList = None,
        avoid: Names = (),
        via: Names = (),
        max_degree: int | None = None,
        full_counts: bool = False,
    ) -> Generator[Answers]:
        """Yield `ask`'s result for each (entity, relation), in order and batched. An invalid query has an `error`.

        On a large graph, a batch estimates more of its paths' rule counts than `ask` does, unless `full_counts`.
        """
        if top < 1:
            raise KgrlError(f"--top must be at least 1, not {top}.")
        with self._open_result_builder(avoid, via, max_degree) as builder:
            dataset = self.dataset
            allowed_N = build_allowed_mask(dataset.entities, types, candidates)
            fact_filter = (
                builder.fact_filter if allowed_N is None else replace(builder.fact_filter, allowed_N=allowed_N)
            )
            effort = FULL_EFFORT if full_counts or length_hint(queries) == 1 else BULK_EFFORT

            def answer_chunk(predictor: LinkPredictor, chunk: tuple[tuple[str, str], ...]) -> list[Answers]:
                chunk_builder = ResultBuilder(IndexDecoder(dataset, predictor), fact_filter)
                return answer_queries(chunk_builder, chunk, heads, top, known, effort)

            for results in builder.predictor.pool.map("ask", builder.predictor, answer_chunk, *iterate_chunks(queries)):
                yield from results

    def why(
        self,
        head: str,
        relation: str,
        tail: str,
        *,
        heads: bool = False,
        avoid: Names = (),
        via: Names = (),
        max_degree: int | None = None,
    ) -> Explanation:
        """Return a fact's rank, confidence and paths, its rank without those paths, and the answers that outrank it.

        The rank is among the tails of (head, relation, ?), or with `heads` among the heads of (?, relation, tail).
        """
        builder = self._create_result_builder(avoid, via, max_degree)
        check_argument_order(self.dataset, relation, head, tail)
        entities = self.dataset.entities
        fact = entities.index(head), self.dataset.relations.index(relation), entities.index(tail)
        edges = to_forward_edges(np.array([fact]))
        if not self.fact_filter.is_true(edges)[0]:
            for entity in (head, tail):
                encode_query(builder, entity, relation)
        return builder.build_explanation((invert_edges(edges) if heads else edges)[0])

    def suggest(
        self,
        relation: Names = (),
        *,
        top: int = 100,
        max_per_entity: int | None = None,
        types: Names = (),
        candidates: EntityList = None,
        heads: bool = False,
        questions: int = DEFAULT_MAX_QUERIES,
        avoid: Names = (),
        via: Names = (),
        max_degree: int | None = None,
        on_progress: Callable[[float], None] = lambda _: None,
    ) -> Suggestions:
        """Return the `top` most confident missing facts of `relation`, from at most `questions` queries.

        The default is the model's target relations, or else all. Known, validation, test and rejected facts are
        omitted. `types` and `candidates` restrict the tails or, with `heads`, the heads. No entity is in more than
        `max_per_entity` facts. `on_progress` receives the fraction done.
        """

        def report_progress(query_count: int, total_query_count: int, explained_count: int = 0) -> None:
            on_progress((query_count + explained_count) / (total_query_count + top))

        with self._open_result_builder(avoid, via, max_degree) as builder:
            held_out_facts = np.concatenate([self.dataset.valid, self.dataset.test])
            builder = replace(builder, fact_filter=replace(builder.fact_filter, held_out_facts=held_out_facts))
            restriction = FactRestriction(build_allowed_mask(self.dataset.entities, types, candidates), heads)
            relations = self._resolve_relations(builder, to_name_list(relation) or self.recipe.target_relations)
            request = self._create_request(relations, top, questions, max_per_entity, restriction)
            result = discover_facts(builder.predictor, builder.fact_filter, request, report_progress)
            return builder.build_suggestions(result, partial(report_progress, *[result.query_count] * 2))

    def score(
        self,
        pairs: Data,
        *,
        heads: bool = False,
        top: int = 3,
        avoid: Names = (),
        via: Names = (),
        max_degree: int | None = None,
        layout: Layout = DEFAULT_LAYOUT,
        on_progress: Callable[[float], None] = lambda _: None,
    ) -> Scores:
        """Return `why`'s status, rank, confidence and best path for each row of `pairs`. A bad row has an `error`.

        A row without a relation gets the `top` relations from its head to its tail.
        """
        with self._open_result_builder(avoid, via=via, max_degree=max_degree) as builder:
            return score_pairs(builder, read_pairs(pairs, layout, self.dataset), heads, top, on_progress)

    def rules(
        self, relation: Names = (), *, top: int = 20, via: Names = (), max_degree: int | None = None
    ) -> ResultList[Rule]:
        """Return the `top` rules of each `relation` (default: all), with whole-graph counts and an example path."""
        with self._open_result_builder(via=via, max_degree=max_degree) as builder:
            relations = [resolve_relation(builder, name) for name in to_name_list(relation)]
            return list_rules(builder.decoder, relations, top)

    def embeddings(self, kind: EmbeddingKind = "entities", *, base_model: str | None = None) -> Embeddings:
        """Return the vectors of `base_model`, "kge" or "policy", with their ids. The default is "kge" if it exists."""
        return get_embeddings(IndexDecoder(self.dataset, self.predictor), kind, base_model)

    def add(self, facts: Data = None, *, entities: Data = None, layout: Layout = DEFAULT_LAYOUT) -> Model:
        """Return a new model extended with `facts` (or a review's labels) and the metadata in `entities`."""
        return self._apply_update(ModelUpdater.add, facts, entities, layout)

    def remove(self, facts: Data = None, *, layout: Layout = DEFAULT_LAYOUT) -> Model:
        """Return a new model without `facts`, which may be examples or labels. The weights keep what they learned."""
        return self._apply_update(ModelUpdater.remove, facts, layout)

    def sync(
        self, data: Data, *, entities: Data = None, relations: Data = None, layout: Layout = DEFAULT_LAYOUT
    ) -> Model:
        """Return a new model with the facts of the export `data`, and this model's weights and review labels."""
        return self._apply_update(ModelUpdater.sync, data, entities, relations, layout)

    def teach(self, examples: Data, *, relations: Data = None, layout: Layout = DEFAULT_LAYOUT) -> Model:
        """Return a new model that also predicts the new relations in `examples`. Its other answers are unchanged."""
        return self._apply_update(ModelUpdater.teach, examples, relations, layout)

    def taught(self) -> ResultList[FewShotSummary]:
        """Return a summary of each few-shot relation, with the rules that connect its support set."""
        decoder = IndexDecoder(self.dataset, self.predictor)
        relations = np.unique(self.dataset.few_shot[:, 1]).tolist()
        return ResultList(map(decoder.summarize_few_shot_relation, relations), FewShotSummary)

    def confidence(self, facts: Data, *, layout: Layout = DEFAULT_LAYOUT) -> list[float]:
        """Return the confidence that `why` gives each fact: 1 for a known fact, and NaN if it cannot be queried."""
        triples = read_facts(facts, layout, keep_duplicates=True, known_ids=self.dataset.entities)
        edges = to_forward_edges(encode_facts(triples, self.dataset, "Their facts get no confidence."))
        with self._open_result_builder() as builder:
            return builder.predictor.predict_confidence(edges, self.fact_filter.is_true(edges)).tolist()

    @returns_result_dict
    def evaluate(
        self,
        facts: Data = None,
        *,
        false_facts: Data = None,
        target: Names = (),
        backtest: bool = False,
        top: int = 1000,
        questions: int = DEFAULT_MAX_QUERIES,
        types: Names = (),
        candidates: EntityList = None,
        heads: bool = False,
        layout: Layout = DEFAULT_LAYOUT,
    ) -> EvaluationResult:
        """Return ranking metrics, breakdowns and calibration on `facts` (default: the test split, else stored scores).

        With `false_facts`, also return how well confidence separates them from the true facts. `target` keeps the facts
        of those relations, and back-tests `suggest` on each; `backtest` does so on its default list. `top`,
        `questions`, `types`, `candidates` and `heads` are those of `suggest`. The last three also restrict the ranks.
        """
        if facts is None and false_facts is None and layout != DEFAULT_LAYOUT:
            raise KgrlError(
                "These options say how to read a file, and none is given. "
                "--target scores one relation, and --by relation shows each."
            )
        restriction = FactRestriction(build_allowed_mask(self.dataset.entities, types, candidates), heads)
        targets = to_name_list(target)
        if facts is not None or len(self.dataset.test):
            with self._open_result_builder() as builder:
                default_relations = self.recipe.target_relations if backtest else ()
                relations = self._resolve_relations(builder, targets or default_relations)
                request = self._create_request(relations, top, questions, None, restriction)
                return evaluate_model(
                    builder.predictor,
                    self.fact_filter,
                    self.dataset,
                    facts,
                    false_facts,
                    layout,
                    request,
                    is_targeted=bool(targets),
                    backtest=backtest,
                )
        if targets or backtest or restriction.allowed_N is not None:
            raise KgrlError(
                "This model has no test split, and its stored scores are fixed. Give a file of withheld facts."
            )
        if false_facts is not None:
            raise KgrlError("False facts are compared with true ones, and this model has no test split. Give both.")
        if not self.bundle.held_out:
            raise KgrlError("This graph was too small to hold facts out, and had no test split. Give facts to score.")
        return self.bundle.held_out

    @contextmanager
    def _open_result_builder(
        self, avoid: Names = (), via: Names = (), max_degree: int | None = None
    ) -> Iterator[ResultBuilder]:
        """Yield the result of `_create_result_builder`, with a pool that may start workers."""
        builder = self._create_result_builder(avoid, via, max_degree)
        with self.resources.open_pool() as pool:
            yield replace(builder, decoder=IndexDecoder(self.dataset, builder.predictor._replace(pool=pool)))

    def _resolve_relations(self, builder: ResultBuilder, names: Names) -> np.ndarray:
        """Return the sorted indices of the relations `names` or, if there are none, of all that the model predicts."""
        all_relations = np.append(np.arange(self.graph.num_directed_relations // 2), self.dataset.few_shot[:, 1])
        return np.unique([resolve_relation(builder, name) for name in to_name_list(names)] or all_relations)

    def _create_request(
        self, relations: np.ndarray, top: int, questions: int, max_per_entity: int | None, restriction: FactRestriction
    ) -> SuggestionRequest:
        type_filter = TypeFilter.from_graph(self.dataset, self.fact_filter.graph, restriction)
        return SuggestionRequest(
            relations, top, questions, max_per_entity, restriction, self.predictor.targets, type_filter
        )

    def _apply_update(self, method: Callable[..., ModelUpdate], *arguments: object) -> Model:
        update = method(ModelUpdater(self.bundle, self.graph, self.predictor), *arguments)
        return Model(update.bundle, resources=self.resources, update=update)

    def _create_result_builder(self, avoid: Names, via: Names, max_degree: int | None) -> ResultBuilder:
        """Return a builder whose predictor's graph has no edge of the relations and entities in `avoid`."""
        predictor = self.predictor.with_path_constraint(self.dataset, via, max_degree)
        names = to_name_list(avoid)
        if not names:
            return ResultBuilder(IndexDecoder(self.dataset, predictor), self.fact_filter)
        relations = self.dataset.relations
        entities = self.dataset.entities
        for name in names:
            if not relations.has_id_or_name(name) and not entities.has_id_or_name(name):
                hint = format_suggestion(name, [*relations.ids, *relations.names, *entities.ids, *entities.names])
                raise KgrlError(f'No relation or entity "{name}" to avoid.{hint}')
        excluded_relations = [relations.index(name) for name in names if relations.has_id_or_name(name)]
        excluded_entities = [entities.index(name) for name in names if entities.has_id_or_name(name)]
        graph = self.graph.remove_relations_and_entities(excluded_relations, excluded_entities)
        fact_filter = replace(self.fact_filter, excluded_entities=tuple(excluded_entities))
        return ResultBuilder(IndexDecoder(self.dataset, predictor.with_graph(graph)), fact_filter)
