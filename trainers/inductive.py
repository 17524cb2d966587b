"""The settings for base models that train on one graph and answer on another."""

from kgrl.data import Dataset
from kgrl.errors import KgrlError
from kgrl.recipe import Recipe

FREQUENT_CANDIDATE_COUNT = 48


def adapt_recipe(recipe: Recipe, dataset: Dataset) -> Recipe:
    """Return `recipe`, with frequent answers in place of the KGE model's candidates if `dataset` is an inference graph.

    Without `judge` the KGE model stays, since it only shapes the policy's reward on the training graph.
    """
    if dataset.training_dataset is None or not recipe.judge:
        return recipe
    if recipe.scorer_updates not in ("auto", 0):
        raise KgrlError(
            f"scorer_updates is {recipe.scorer_updates}, but a KGE model cannot score the entities of an inference "
            "graph. Add --set scorer_updates=0."
        )
    count = FREQUENT_CANDIDATE_COUNT if recipe.frequent_candidates == "auto" else recipe.frequent_candidates
    return recipe.with_overrides({"scorer_updates": 0, "frequent_candidates": count})
