"""The vectors that a model has learned for entities and relations, with their ids."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal, get_args

import numpy as np

from kgrl.base_models.policy import ENCODINGS_COMPONENT
from kgrl.data import Vocabulary
from kgrl.errors import KgrlError
from kgrl.graph.csr import encode_relation
from kgrl.inference.decoding import IndexDecoder
from kgrl.nn.reindexing import ENTITY_EMBEDDING_KEY
from kgrl.tabular import Tabular

if TYPE_CHECKING:
    from pandas import DataFrame

EmbeddingKind = Literal["entities", "relations", "inverse_relations"]


@dataclass(frozen=True, eq=False)
class Embeddings(Tabular):
    ids: list[str] = field(repr=False)
    names: list[str] = field(repr=False)
    vectors: np.ndarray
    """A float32 copy, with one row for each id."""
    source: str
    """The network that learned them: "complex", "conve" or "policy"."""
    _vocabulary: Vocabulary = field(repr=False)

    def __len__(self) -> int:
        return len(self.ids)

    def __iter__(self) -> Iterator[str]:
        return iter(self.ids)

    def __contains__(self, id_or_name: object) -> bool:
        return isinstance(id_or_name, str) and self._vocabulary.has_id_or_name(id_or_name)

    def __getitem__(self, key: str | Iterable[str]) -> np.ndarray:
        """Return the vector of one id or name, or a row for each of several."""
        if isinstance(key, str) or not isinstance(key, Iterable):
            return self.vectors[self._vocabulary.index(key)]
        return self.vectors[list(map(self._vocabulary.index, key))]

    def to_pandas(self) -> DataFrame:
        """Return the vectors as a data frame that is indexed by id, with a column for each dimension."""
        import pandas as pd

        return pd.DataFrame(self.vectors, pd.Index(self.ids, name="id"))


def get_embeddings(decoder: IndexDecoder, kind: EmbeddingKind, base_model: str | None) -> Embeddings:
    """Return the vectors of the entities or relations that have edges. `base_model` defaults to "kge" if it exists."""
    dataset, predictor = decoder
    context = predictor.candidate_generator.context
    available = [name for name in ("kge", "policy") if context.components.get(name)]
    base_model = base_model or available[0]
    if kind not in get_args(EmbeddingKind):
        raise KgrlError(f'kind must be one of {", ".join(get_args(EmbeddingKind))}, not "{kind}".')
    if base_model not in available:
        raise KgrlError(f'This model has no embeddings from "{base_model}". Use base_model {" or ".join(available)}.')
    weights = context.components[base_model]
    if kind == "entities":
        if (weights[ENTITY_EMBEDDING_KEY] == weights[ENTITY_EMBEDDING_KEY][-1]).all():
            raise KgrlError(
                "This model has no entity embeddings: it was trained on another graph, so all entities share one "
                "vector. To learn them, run `kgrl train MODEL --set scorer_updates=auto`."
            )
        indices = np.flatnonzero(np.diff(predictor.graph.offsets))
        has_encodings = base_model == "policy" and context.recipe.encoder
        table = (
            context.components[ENCODINGS_COMPONENT]["encoded_NE"] if has_encodings else weights[ENTITY_EMBEDDING_KEY]
        )
        vocabulary = dataset.entities.select_indices(indices.tolist())
        vectors = table[indices]
    else:
        indices = np.unique(dataset.train[:, 1])
        vocabulary = dataset.relations.select_indices(indices.tolist())
        vectors = weights["relations"][encode_relation(indices, reverse=kind == "inverse_relations")]
    source = context.recipe.scorer if base_model == "kge" else base_model
    return Embeddings(list(vocabulary.ids), list(vocabulary.names), vectors, source, vocabulary)
