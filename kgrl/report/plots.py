"""PNG plots of a training run and of a hyperparameter search."""

import io
import math
from collections.abc import Mapping, Sequence
from typing import Any

from matplotlib.figure import Figure, FigureBase
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

History = Sequence[dict[str, Any]]

_POLICY_MARGINS = {"left": 0.12, "right": 0.97, "top": 0.94, "bottom": 0.08, "hspace": 0.1}
_STAGE_MARGINS = {"left": 0.15, "right": 0.85, "top": 0.94, "bottom": 0.08, "hspace": 0.3}
_STAGE_METRIC_COLORS = {"loss": "#2166ac", "valid_mrr": "#1b7837"}
_PHASE_COLORS = {"seq2seq": "#dbe9f6", "rl": "#fde8d0"}
_METRIC_COLORS_BY_SUBPLOT = {
    "validation MRR": {"valid_mrr": "#1b7837"},
    "loss": {"seq2seq_loss": "#2166ac", "rl_loss": "#d95f02"},
    "reward": {"reward": "#d95f02"},
}


def plot_learning_curve(history: History, stage_histories: Mapping[str, History] | None = None) -> bytes:
    """Plot the policy's `history` and, beside it, each of `stage_histories` that has a loss or a validation MRR."""
    curves = {
        name: records
        for name, records in (stage_histories or {}).items()
        if any(metric in record for record in records for metric in _STAGE_METRIC_COLORS)
    }
    figure = Figure(figsize=(12 if curves else 7, max(6, 1.5 * len(curves))))
    if curves:
        grid = figure.add_gridspec(1, 2, width_ratios=(7, 5))
        _plot_policy(figure.add_subfigure(grid[0]), history)
        _plot_stages(figure.add_subfigure(grid[1]), curves)
    else:
        _plot_policy(figure, history)
    return _encode_png(figure)


def _plot_stages(figure: FigureBase, curves: Mapping[str, History]) -> None:
    """Plot one row for each stage, with its loss on the left axis and its validation MRR on the right axis."""
    subplots = figure.subplots(len(curves), sharex=True, squeeze=False, gridspec_kw=_STAGE_MARGINS)[:, 0]
    for loss_axes, (name, records) in zip(subplots, curves.items(), strict=True):
        for axes, (metric, color) in zip((loss_axes, loss_axes.twinx()), _STAGE_METRIC_COLORS.items(), strict=True):
            points = [(step, record[metric]) for step, record in enumerate(records, 1) if metric in record]
            if not points:
                axes.set_yticks([])
                continue
            axes.plot(*zip(*points, strict=True), "o-", color=color, markersize=3)
            axes.yaxis.set_major_formatter("{x:.3g}")
            axes.set_ylabel("loss" if metric == "loss" else "validation MRR", color=color)
        loss_axes.set_title(name, loc="left", fontsize="medium")
    subplots[-1].set_xlabel("interval")
    subplots[-1].xaxis.set_major_locator(MaxNLocator(integer=True))


def _plot_policy(figure: FigureBase, history: History) -> None:
    """Plot validation MRR, losses and reward by epoch, with the background colored by phase."""
    subplots = figure.subplots(len(_METRIC_COLORS_BY_SUBPLOT), sharex=True, gridspec_kw=_POLICY_MARGINS)
    for axes, (title, metric_colors) in zip(subplots, _METRIC_COLORS_BY_SUBPLOT.items(), strict=True):
        for phase, color in _PHASE_COLORS.items():
            spans = [(metrics["epoch"] - 1, 1) for metrics in history if metrics["phase"] == phase]
            axes.broken_barh(spans, (0, 1), color=color, transform=axes.get_xaxis_transform(), zorder=0)
        axes.ignore_existing_data_limits = True
        for name, color in metric_colors.items():
            if name == "valid_mrr":  # Measured at the end of some epochs; the other metrics are means over an epoch.
                points = [(metrics["epoch"], metrics[name]) for metrics in history if name in metrics]
            else:
                points = [(metrics["epoch"] - 0.5, metrics.get(name, float("nan"))) for metrics in history]
            axes.plot(*zip(*points, strict=True), marker="o", color=color, markersize=3, clip_on=False)
        axes.set(ylabel=title, xlim=(0, max(len(history), 1)))
    subplots[-1].set_xlabel("policy epoch")
    subplots[-1].xaxis.set_major_locator(MaxNLocator(integer=True))
    handles = [Patch(color=color, label=phase.replace("rl", "RL")) for phase, color in _PHASE_COLORS.items()]
    figure.legend(handles=handles, loc="upper center", ncols=2, frameon=False)


def plot_hyperparameter(name: str, values: Sequence[Any], scores: Sequence[Sequence[float]], log_scale: bool) -> bytes:
    """Plot each trial's last score against its value of the setting `name`, colored by the last rung it reached."""
    figure = Figure(figsize=(6, 4), layout="constrained")
    axes = figure.subplots()
    if not all(isinstance(value, int | float) for value in values):
        values = [str(value).replace("$", r"\$") for value in values]
    rung_count = max(map(len, scores), default=0)
    for rung in range(rung_count, 0, -1):
        points = [(value, curve[-1]) for value, curve in zip(values, scores, strict=True) if len(curve) == rung]
        if points:
            label = "ran to the end" if rung == rung_count else f"stopped at comparison {rung} of {rung_count}"
            axes.scatter(*zip(*points, strict=True), marker="o" if rung == rung_count else "x", label=label)
    axes.set(xlabel=name, ylabel="validation MRR")
    if log_scale:
        min_exponent = math.floor(math.log10(min(values) / 1.1))
        max_exponent = math.ceil(math.log10(max(values) * 1.1))
        axes.set(xscale="log", xlim=(10.0**min_exponent, 10.0**max_exponent))
        axes.tick_params(which="minor", labelbottom=False)
    axes.legend(frameon=False)
    return _encode_png(figure)


def _encode_png(figure: Figure) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=110)
    return buffer.getvalue()
