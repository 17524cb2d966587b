"""Gymnasium environments for walks on a knowledge graph. Importing this package registers `kgrl/KGWalk-v0`."""

import gymnasium

gymnasium.register(
    "kgrl/KGWalk-v0", entry_point="kgrl.envs.factory:make_env", vector_entry_point="kgrl.envs.factory:make_vector_env"
)
