"""Text features of entities and relations, for the text scorer and the meta-learner. Each text is encoded once."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np
import scipy  # It imports `sparse` on first use, which a query does not need.
import torch

from kgrl.data import Dataset, Vocabulary
from kgrl.errors import KgrlError
from kgrl.nn.mentions import find_mentions, tokenize_text
from kgrl.nn.tensor_utils import ArrayDict
from kgrl.recipe import Recipe

FULL_TEXT_SPAN = 0
NAME_SPAN = 1
"""Indices into a pretrained encoder's four span states. The last two spans are the halves of the description."""
PADDING_TOKEN, UNKNOWN_TOKEN, INVERSE_TOKEN, NUM_SPECIAL_TOKENS = range(4)
MIN_SEQUENCE_LENGTH = 8
MAX_SEQUENCE_LENGTH = 200

NameAndDescription = tuple[str, str]


class TextInputs(NamedTuple):
    """The span states or token ids of all entities and relations. A batch holds indices into them."""

    entities: torch.Tensor
    relations: torch.Tensor


@dataclass(frozen=True, eq=False)
class TextFeatures:
    entities: np.ndarray
    """[N, 4, T] unit-length span states from a pretrained encoder, or else [N, sequence length] token ids."""
    relations: np.ndarray
    codebook: np.ndarray
    """The principal axes of the texts with their mean as the last row, or else the sorted hashes of their tokens."""
    mentions: np.ndarray
    _inputs_by_device: dict[torch.device, TextInputs] = field(default_factory=dict, init=False, repr=False)

    @classmethod
    def from_dataset(cls, recipe: Recipe, dataset: Dataset, device: str = "cpu") -> TextFeatures:
        """Encode the texts of `dataset`. The codebook is fitted to the entities and relations of the training facts."""
        entity_texts = _get_texts(dataset.entities)
        num_entities = len(entity_texts)
        texts = entity_texts + _get_texts(dataset.relations)
        train_mask = np.zeros(len(texts), bool)
        train_mask[dataset.train[:, ::2]] = True
        train_mask[num_entities + dataset.train[:, 1]] = True
        if recipe.text_encoder == "words":
            hashes = [_hash_tokens(text) for text, in_train in zip(texts, train_mask, strict=True) if in_train]
            codebook = np.unique(np.concatenate(hashes))
            length = np.quantile(list(map(len, hashes)), 0.95)
            rows = _tokenize_texts(texts, codebook, int(np.clip(length, MIN_SEQUENCE_LENGTH, MAX_SEQUENCE_LENGTH)))
        else:
            states_NSD = _encode_texts(recipe, texts, device)
            codebook = _fit_pca(states_NSD[train_mask, FULL_TEXT_SPAN], recipe.text_width)
            rows = _project_states(states_NSD, codebook)
        return cls(rows[:num_entities], rows[num_entities:], codebook, find_mentions(entity_texts))

    def extend_features(self, recipe: Recipe, old_dataset: Dataset, new_dataset: Dataset) -> TextFeatures:
        """Return the features of `new_dataset`. Only texts that `old_dataset` lacks need the text model."""
        old_texts = _get_texts(old_dataset.entities) + _get_texts(old_dataset.relations)
        row_by_text = {text: row for row, text in enumerate(old_texts)}
        entity_texts = _get_texts(new_dataset.entities)
        relation_texts = _get_texts(new_dataset.relations)
        chunks = [self.entities, self.relations]
        if new_texts := [text for text in dict.fromkeys(entity_texts + relation_texts) if text not in row_by_text]:
            row_by_text |= {text: len(self.entities) + len(self.relations) + i for i, text in enumerate(new_texts)}
            if self.is_pretrained:
                chunks.append(_project_states(_encode_texts(recipe, new_texts, "cpu"), self.codebook))
            else:
                chunks.append(_tokenize_texts(new_texts, self.codebook, self.entities.shape[1]))
        rows = np.concatenate(chunks)
        entity_rows = rows[[row_by_text[text] for text in entity_texts]]
        relation_rows = rows[[row_by_text[text] for text in relation_texts]]
        return TextFeatures(entity_rows, relation_rows, self.codebook, find_mentions(entity_texts))

    def __reduce__(self) -> tuple[type[TextFeatures], tuple[np.ndarray, ...]]:
        return TextFeatures, tuple(self.arrays.values())  # The cached tensors may be on a GPU that the receiver lacks.

    @property
    def arrays(self) -> ArrayDict:
        return {name: getattr(self, name) for name in ("entities", "relations", "codebook", "mentions")}

    @property
    def is_pretrained(self) -> bool:
        return self.entities.ndim == 3

    @cached_property
    @torch.inference_mode(False)
    def entity_inputs(self) -> torch.Tensor:
        """`entities` as a tensor with the dtype that the networks take."""
        return torch.from_numpy(self.entities.astype(np.float32 if self.is_pretrained else np.int64))

    @cached_property
    def inputs(self) -> TextInputs:
        return TextInputs(self.entity_inputs, torch.tensor(self.relations, dtype=self.entity_inputs.dtype))

    @torch.inference_mode(False)  # Adaptation differentiates through the cached tensors.
    def get_inputs(self, device: torch.device) -> TextInputs:
        """Return `inputs` on `device`. They are copied there once."""
        if device not in self._inputs_by_device:
            self._inputs_by_device[device] = TextInputs(*(tensor.to(device) for tensor in self.inputs))
        return self._inputs_by_device[device]

    def get_entity_vectors(self, span: int = FULL_TEXT_SPAN) -> np.ndarray:
        return self.entity_inputs[:, span].numpy()

    @cached_property
    def mention_matrix(self) -> scipy.sparse.csr_array:
        """Entry (i, j) is `IN_DESCRIPTION` or `IN_NAME` if the text of entity `i` mentions entity `j`."""
        entity, mentioned_entity, location = self.mentions.T
        return scipy.sparse.csr_array((location.astype(np.int8), (entity, mentioned_entity)), (len(self.entities),) * 2)

    @cached_property
    def mentioned_by_matrix(self) -> scipy.sparse.csr_array:
        return self.mention_matrix.T.tocsr()


def _get_texts(vocabulary: Vocabulary) -> list[NameAndDescription]:
    """Return each entry's name and description. The name of an entry that has none is its id."""
    pairs = zip(vocabulary.names, vocabulary.descriptions, strict=True)
    return [(name.replace("_", " ").strip(), description) for name, description in pairs]


def _encode_texts(recipe: Recipe, texts: Sequence[NameAndDescription], device: str) -> np.ndarray:
    from kgrl.nn.text_encoder import encode_texts

    if recipe.text_model.lower() == "none":
        raise KgrlError(
            '--text needs a text_model, but text_model is "none". Set one, or add --set text_encoder=words.'
        )
    full_texts = [f"{name}: {description}" if description else name for name, description in texts]
    return encode_texts(recipe.text_model, full_texts, [len(name) for name, _ in texts], device).numpy()


def _fit_pca(vectors_ND: np.ndarray, num_components: int) -> np.ndarray:
    """Return `num_components` principal axes as rows, zero-padded if there are too few, followed by the mean."""
    mean_D = vectors_ND.mean(0)
    axes_DD = np.linalg.eigh((vectors_ND - mean_D).T @ (vectors_ND - mean_D)).eigenvectors[:, ::-1]
    num_missing = max(0, num_components - len(mean_D))
    return np.vstack([np.pad(axes_DD[:, :num_components].T, [(0, num_missing), (0, 0)]), mean_D])


def _project_states(states_NSD: np.ndarray, codebook: np.ndarray) -> np.ndarray:
    states_NST = torch.from_numpy(states_NSD - codebook[-1]) @ torch.from_numpy(codebook[:-1]).T
    return torch.nn.functional.normalize(states_NST, dim=2).half().numpy()


def _hash_tokens(text: NameAndDescription) -> np.ndarray:
    tokens = tokenize_text(" ".join(text))[:MAX_SEQUENCE_LENGTH]
    return np.array([zlib.crc32(token.encode()) for token in tokens], np.int64)


def _tokenize_texts(texts: Sequence[NameAndDescription], codebook: np.ndarray, length: int) -> np.ndarray:
    """Return the token ids of each of `texts`, padded or truncated to `length`."""
    token_NT = np.full((len(texts), length), PADDING_TOKEN, np.int32)
    for token_T, hashes in zip(token_NT, map(_hash_tokens, texts), strict=True):
        indices = np.searchsorted(codebook, hashes[:length])
        is_known = codebook[indices % len(codebook)] == hashes[:length]
        token_T[: len(indices)] = np.where(is_known, NUM_SPECIAL_TOKENS + indices, UNKNOWN_TOKEN)
    return token_NT
