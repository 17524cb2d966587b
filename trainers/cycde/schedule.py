"""The phase, learning-rate factor and step count of each epoch (CycDE section 3.4.3)."""

import math
from typing import Literal, NamedTuple

from kgrl.graph.csr import Graph
from kgrl.graph.targets import UNIFORM_EDGES, EdgeMixture
from kgrl.recipe import Recipe, ResolvedRecipe

Phase = Literal["seq2seq", "rl"]

QUERIES_PER_EDGE = 6
"""Without a time limit, a run trains on this many queries per edge, between `MIN_QUERIES` and `MAX_QUERIES` in all."""
MIN_QUERIES = 30_000
MAX_QUERIES = 3_000_000
SMALL_GRAPH_QUERIES_PER_EDGE = 20
"""A small graph needs more queries per edge to get enough steps, up to `SMALL_GRAPH_MAX_QUERIES` in all."""
SMALL_GRAPH_MAX_QUERIES = 200_000


class EpochSpec(NamedTuple):
    phase: Phase
    index_in_phase: int
    ends_phase: bool
    ends_cycle: bool
    lr_factor: float
    """The fraction of the base learning rate."""

    @property
    def runs_validation(self) -> bool:
        return self.ends_phase or self.ends_cycle


def build_schedule(recipe: Recipe) -> list[EpochSpec]:
    """Return the epochs. A cycle is seq2seq and then RL, and its seq2seq fraction changes linearly over the cycles."""
    cycle_count = math.ceil(recipe.epochs / recipe.cycle_length)
    fraction_change = recipe.last_seq2seq_share - recipe.first_seq2seq_share
    phases: list[Phase] = []
    for cycle_index in range(cycle_count):
        cycle_length = min(recipe.cycle_length, recipe.epochs - len(phases))
        seq2seq_fraction = recipe.first_seq2seq_share + fraction_change * cycle_index / max(cycle_count - 1, 1)
        seq2seq_epochs = math.floor(seq2seq_fraction * cycle_length + 0.5)
        if 0 < seq2seq_fraction < 1 and cycle_length > 1:  # Rounding never removes a phase.
            seq2seq_epochs = min(max(seq2seq_epochs, 1), cycle_length - 1)
        phases += ["seq2seq" if index < seq2seq_epochs else "rl" for index in range(cycle_length)]
    schedule: list[EpochSpec] = []
    for index, phase in enumerate(phases):
        index_in_phase = schedule[-1].index_in_phase + 1 if index and phases[index - 1] == phase else 0
        is_last = index + 1 == len(phases)
        ends_phase = is_last or phases[index + 1] != phase
        ends_cycle = is_last or (index + 1) % recipe.cycle_length == 0
        schedule.append(EpochSpec(phase, index_in_phase, ends_phase, ends_cycle, lr_factor=1 - index / len(phases)))
    return schedule


def get_default_query_count(graph: Graph, target_edges: EdgeMixture = UNIFORM_EDGES) -> int:
    """Return the number of training queries in a run without a time limit."""
    edge_count = target_edges.count_epoch_edges(graph)
    small_graph_count = min(SMALL_GRAPH_QUERIES_PER_EDGE * edge_count, SMALL_GRAPH_MAX_QUERIES)
    return min(max(QUERIES_PER_EDGE * edge_count, small_graph_count, MIN_QUERIES), MAX_QUERIES)


def get_epoch_steps(
    epoch_index: int, recipe: ResolvedRecipe, graph: Graph, target_edges: EdgeMixture = UNIFORM_EDGES
) -> int:
    """Return the number of steps in an epoch of a run without a time limit."""
    if isinstance(recipe.epoch_updates, tuple):
        return recipe.epoch_updates[epoch_index]
    if recipe.epoch_updates == "auto":
        return math.ceil(get_default_query_count(graph, target_edges) / (recipe.epochs * recipe.questions_per_update))
    return recipe.epoch_updates
