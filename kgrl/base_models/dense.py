"""The base class of the base models that give a logit to every entity."""

from abc import abstractmethod

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from kgrl.base_models.protocol import Proposal, ProposalRequest, TrainableBaseModel
from kgrl.graph.csr import Graph
from kgrl.nn.tensor_utils import to_index_tensor
from kgrl.ranking.features import CandidateBatch, FeatureColumns, soft_clip
from kgrl.ranking.sparse_scores import SparseScores
from kgrl.recipe import ResolvedRecipe

MIN_LOGIT = -50
MAX_COMPARED_ANSWERS = 32
CPU_COSINE_QUERIES = 4
"""The embeddings of this many queries' candidates fit in a CPU's cache."""
CPU_BLOCK_LOGITS = 2**17
"""The temporaries for this many logits fit in a CPU's cache."""
LOGITS_PER_TRAINING_EDGE = 1024
"""A training edge costs about as much as this many logits at inference: 512 negatives, forward and backward."""
QUERY_OVERHEAD_LOGITS = 8192
"""The cost of a query that does not depend on the entity count, in the same unit."""


class DenseBaseModel(TrainableBaseModel):
    @abstractmethod
    def score_all_entities(self, source_Q: np.ndarray, relation_Q: np.ndarray) -> Tensor:
        """Return a new [Q, N] tensor, on the network's device, with the logit of every entity for each query."""

    def compute_features(self, graph: Graph, batch: CandidateBatch, logit_C: np.ndarray) -> FeatureColumns:
        """Return the `feature_columns` of the candidates in `batch`, whose logits are `logit_C`."""
        return {}

    @classmethod
    def estimate_queries_per_step(cls, recipe: ResolvedRecipe, graph: Graph) -> float:
        return cls.get_batch_size(recipe) * LOGITS_PER_TRAINING_EDGE / (graph.num_entities + QUERY_OVERHEAD_LOGITS)

    def propose_candidates(self, request: ProposalRequest) -> Proposal:
        """Return the top log-probabilities, in a softmax over the entities that are not known answers."""
        graph = request.graph
        source_Q = request.source_Q
        relation_Q = request.relation_Q
        logit_QN = self.score_all_entities(source_Q, relation_Q)
        if request.has_text_model and not self.uses_text:
            logit_QN.index_fill_(1, to_index_tensor(np.flatnonzero(np.diff(graph.offsets) == 0), logit_QN), -torch.inf)
        irreflexive = np.flatnonzero(~graph.has_self_loop[relation_Q])
        excluded_2K = np.hstack([graph.get_targets(source_Q, relation_Q), [irreflexive, source_Q[irreflexive]]])
        logit_QN[to_index_tensor(excluded_2K, logit_QN).unbind()] = -torch.inf
        blocks = logit_QN.split(max(1, CPU_BLOCK_LOGITS // logit_QN.shape[1])) if logit_QN.is_cpu else [logit_QN]
        log_normalizer_Q = torch.cat([block.logsumexp(1) for block in blocks]).clamp(min=MIN_LOGIT).numpy(force=True)
        logits = _select_top_k(logit_QN, request.top_k)

        def compute_features(batch: CandidateBatch) -> FeatureColumns:
            index_2C = to_index_tensor(np.stack([batch.query_C, batch.entity_C]), logit_QN)
            logit_C = logit_QN[index_2C.unbind()].numpy(force=True).clip(min=MIN_LOGIT)
            log_prob_C = logit_C - log_normalizer_Q[batch.query_C]  # Exact for the candidates outside `top_k` too.
            return self.compute_features(graph, batch, logit_C) | {self.name: soft_clip(log_prob_C)}

        return Proposal(logits._replace(score_C=logits.score_C - log_normalizer_Q[logits.query_C]), compute_features)


def _select_top_k(score_QN: Tensor, k: int) -> SparseScores:
    """Return the `k` highest scores of each row, omitting -inf and NaN. Only those leave a GPU."""
    if score_QN.is_cpu:
        return SparseScores.top_k(score_QN.numpy(force=True), k)
    top = score_QN.nan_to_num(-torch.inf, neginf=-torch.inf).topk(min(k, score_QN.shape[1]), sorted=False)
    score_QK, entity_QK = (tensor.numpy(force=True) for tensor in top)
    is_valid_QK = score_QK > -np.inf
    return SparseScores.from_unsorted(is_valid_QK.nonzero()[0], entity_QK[is_valid_QK], score_QK[is_valid_QK])


def compute_cosine_features(prefix: str, graph: Graph, embedding_NE: Tensor, batch: CandidateBatch) -> FeatureColumns:
    """Return each candidate's cosine with the source, and its maximum and mean cosine with the known answers."""
    source_Q, relation_Q, query_C, entity_C = batch
    answer_query, answer_entity = graph.get_targets(source_Q, relation_Q, MAX_COMPARED_ANSWERS)
    answer_QK, _ = _pad_segments(answer_query, answer_entity, len(source_Q))
    candidate_QC, column_C = _pad_segments(query_C, entity_C, len(source_Q))
    answer_count_Q = np.bincount(answer_query, minlength=len(source_Q))
    reference_QK = to_index_tensor(np.column_stack([source_Q, answer_QK]), embedding_NE)
    cosine_QKC = embedding_NE.new_zeros(*reference_QK.shape, candidate_QC.shape[1])
    chunk_size = CPU_COSINE_QUERIES if embedding_NE.is_cpu else max(len(source_Q), 1)
    for start in range(0, len(source_Q), chunk_size):
        rows = slice(start, start + chunk_size)
        columns = slice(1 + answer_count_Q[rows].max())
        reference_QKE = F.normalize(F.embedding(reference_QK[rows, columns], embedding_NE), dim=2)
        candidate_QCE = F.embedding(to_index_tensor(candidate_QC[rows], embedding_NE), embedding_NE)
        cosine_QKC[rows, columns] = reference_QKE @ candidate_QCE.mT / candidate_QCE.norm(dim=2)[:, None].clamp(1e-12)
    cosine_CK = cosine_QKC.numpy(force=True)[query_C, :, column_C]
    count_C = answer_count_Q[query_C]
    is_answer_CK = np.arange(answer_QK.shape[1]) < count_C[:, None]
    return {
        f"{prefix}_cosine_source": cosine_CK[:, 0],
        f"{prefix}_cosine_max": np.where(count_C, cosine_CK[:, 1:].max(1, where=is_answer_CK, initial=-1), 0),
        f"{prefix}_cosine_mean": cosine_CK[:, 1:].sum(1, where=is_answer_CK) / count_C.clip(min=1),
    }


def _pad_segments(segment_B: np.ndarray, value_B: np.ndarray, segment_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return a zero-padded row of values for each segment, and each value's column. `segment_B` must be sorted."""
    column_B = np.arange(len(segment_B)) - np.searchsorted(segment_B, segment_B)
    table = np.zeros((segment_count, column_B.max(initial=0) + 1), np.int64)
    table[segment_B, column_B] = value_B
    return table, column_B
