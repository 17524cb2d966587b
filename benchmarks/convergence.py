"""The plot of CycDE's section 4.8: the policy's validation Hits@1 against training time, for each schedule."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure


def plot_convergence(histories: dict[str, list[dict]], output_file: Path) -> None:
    figure = Figure(figsize=(6, 3.5), layout="constrained")
    axes = figure.subplots()
    for label, history in histories.items():
        elapsed_seconds = np.cumsum([epoch["seconds"] for epoch in history])
        indices = [index for index, epoch in enumerate(history) if "valid_hits_at_1" in epoch]
        axes.plot(elapsed_seconds[indices], [history[index]["valid_hits_at_1"] for index in indices], "o-", label=label)
    axes.set(xlabel="seconds of training", ylabel="validation Hits@1, tails and heads", xlim=0)
    axes.legend(frameon=False)
    figure.savefig(output_file, dpi=110)
