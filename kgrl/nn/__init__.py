"""Neural networks: the path policy, the KGE models, the GNN and the text models, with their training loop.

Throughout kgrl, an array's suffix gives its shape, one character for each axis. A digit is a literal size.

    A  actions                                                      N  entities, a batch's nodes or neighbors,
                                                                       or facts (kgrl.data)
    B  items of any batch                                           P  paths, or pairs
    C  candidate entities                                           Q  queries
    D  hidden dimension (2E in the policy and the GNN),             R  directed relations, or rules
       or directed relations (few-shot code)                        S  states, or the spans of a text
    E  embedding dimension                                          T  text embedding dimension, tokens, or targets
    F  features, or facts                                           U  unique items, such as relation sequences
    G  extra candidates of a subgraph                               V  constant-rule features
    H  hops, attention heads, or hidden units                       W  walks
    K  a local subset, such as negatives or support edges           Z  latent dimension
    M  edges or facts; locally, base models, metrics or memories
"""

import atexit
import os
from contextlib import suppress
from pathlib import Path


def _delete_empty_inductor_cache() -> None:
    """Delete the cache directory that PyTorch creates in TMPDIR when an optimizer is constructed, if it is empty."""
    with suppress(KeyError, OSError):
        Path(os.environ["TORCHINDUCTOR_CACHE_DIR"]).rmdir()


if "TORCHINDUCTOR_CACHE_DIR" not in os.environ:
    atexit.register(_delete_empty_inductor_cache)
