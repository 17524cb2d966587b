"""Textual evidence for an answer. It is reported separately from paths, because it is not a stored fact."""

import numpy as np

from kgrl.base_models.dense import MAX_COMPARED_ANSWERS
from kgrl.data import Dataset
from kgrl.graph.csr import decode_relation
from kgrl.inference.predictor import LinkPredictor
from kgrl.inference.results import TextEvidence


def collect_text_evidence(dataset: Dataset, predictor: LinkPredictor, edges: np.ndarray) -> list[TextEvidence | None]:
    """Return the evidence for each row (source, directed relation, target), or None without a pretrained encoder."""
    if not predictor.text_model or not predictor.text_model.text_features.is_pretrained or not len(edges):
        return [None] * len(edges)
    text_features = predictor.text_model.text_features
    vectors = text_features.get_entity_vectors()
    source_E, relation_E, target_E = edges.T
    edge_index, known_answers = predictor.rule_evaluator.graph.get_targets(source_E, relation_E, MAX_COMPARED_ANSWERS)
    offsets = np.searchsorted(edge_index, np.arange(len(edges) + 1))
    pairs = source_E, target_E
    is_mentioned = (text_features.mention_matrix[pairs] + text_features.mentioned_by_matrix[pairs]) > 0
    evidence: list[TextEvidence | None] = []
    for i, (source, relation, target) in enumerate(edges.tolist()):
        answers = known_answers[offsets[i] : offsets[i + 1]]
        if predictor.is_few_shot(relation):
            base_relation, is_inverse = decode_relation(relation)
            answers = dataset.few_shot[dataset.few_shot[:, 1] == base_relation, 0 if is_inverse else 2]
        references = np.append(source, answers[answers != target][:MAX_COMPARED_ANSWERS])
        cosines = vectors[references] @ vectors[target]
        nearest = references[cosines.argmax()]
        name = dataset.entities.display_names[nearest]
        similarity = round(float(cosines.max()), 3)
        evidence.append(TextEvidence(bool(is_mentioned[i]), dataset.entities.ids[nearest], name, similarity))
    return evidence
