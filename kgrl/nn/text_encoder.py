"""Encodes text with a frozen BERT (CycDE Eq. 5). It runs once, and the model saves its output."""

import os
from collections.abc import Sequence

import numpy as np
import torch

from kgrl.nn.text_model import load_text_model, report_load_errors, resolve_text_model

CPU_BATCH_SIZE, GPU_BATCH_SIZE = 64, 1024
MAX_TOKENS = 64


def encode_relation_texts(
    text_model: str, names: Sequence[str], descriptions: Sequence[str], device: str = "cpu"
) -> np.ndarray:
    """Return a centered, unit-length row for each directed relation, with no columns if `text_model` is "none"."""
    texts = ["stay at the same entity"]  # The stop action.
    for name, description in zip(names, descriptions, strict=True):
        text = name.replace("_", " ").strip() + (f": {description}" if description else "")
        texts += [text, f"inverse of {text}"]
    if text_model.lower() == "none":
        return np.zeros((len(texts), 0), np.float32)
    text_RT = encode_texts(text_model, texts, device=device)
    return torch.nn.functional.normalize(text_RT - text_RT.mean(0)).numpy()


@torch.no_grad()
def encode_texts(
    text_model: str,
    texts: Sequence[str],
    name_ends: Sequence[int] = (),
    device: str = "cpu",
) -> torch.Tensor:
    """Return the mean of each text's token states. A cached model is loaded without network access.

    Given `name_ends`, the character offset at which each text's name ends, return the means of four spans: the full
    text, the name, and each half of the description.
    """
    # An unpinned directory is not resolved, because nothing here would use the digest of its files.
    is_directory = os.path.isdir(text_model)  # noqa: PTH112 - never raises, on any Python version
    directory = text_model if is_directory else resolve_text_model(text_model).directory
    with report_load_errors(text_model):
        tokenizer, model = load_text_model(directory)
        model.to(device)
        batch_size = CPU_BATCH_SIZE if device == "cpu" else GPU_BATCH_SIZE
        order = np.argsort([len(text) for text in texts], kind="stable")
        means = []
        for start in range(0, len(texts), batch_size):
            index_B = order[start : start + batch_size]
            tokens = tokenizer(
                [texts[i] for i in index_B],
                padding=True,
                truncation=True,
                max_length=MAX_TOKENS,
                return_tensors="pt",
                return_offsets_mapping=bool(name_ends),
            )
            mask_BST = tokens["attention_mask"][:, None].float()
            if name_ends:
                token_end_BT = tokens.pop("offset_mapping")[:, :, 1]
                mask_BST = _build_span_masks(mask_BST, token_end_BT, torch.tensor([name_ends[i] for i in index_B]))
            mask_BST = mask_BST.to(device)
            state_BTD = model(**tokens.to(device)).last_hidden_state
            means.append((mask_BST @ state_BTD / mask_BST.sum(2, keepdim=True)).squeeze(1).cpu())
    return torch.cat(means)[np.argsort(order)]


def _build_span_masks(full_B1T: torch.Tensor, token_end_BT: torch.Tensor, name_end_B: torch.Tensor) -> torch.Tensor:
    """Return the token masks of the four spans. An empty span falls back to the full text."""
    name_BT = (token_end_BT > 0) & (token_end_BT <= name_end_B[:, None])
    description_BT = token_end_BT > name_end_B[:, None] + 1
    first_half_BT = description_BT & (2 * description_BT.cumsum(1) <= description_BT.sum(1, keepdim=True) + 1)
    mask_BST = torch.stack([name_BT, first_half_BT, description_BT & ~first_half_BT], dim=1)
    return torch.cat([full_B1T, torch.where(mask_BST.any(2, keepdim=True), mask_BST, full_B1T)], dim=1)
