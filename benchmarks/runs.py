"""The training runs whose results docs/results.md reports."""

from typing import NamedTuple

MINUTES_BY_DATASET = {
    "umls": 2,
    "kinship": 2,
    "codex-s": 5,
    "wn18rr": 10,
    "nell-995": 10,
    "dbp-5l-en": 10,
    "fb15k-237": 30,
    "codex-m": 10,
}
MULTI_SEED_DATASETS = ("umls", "kinship", "codex-s")
ABLATION_DATASETS = ("dbp-5l-en", "wn18rr", "fb15k-237", "codex-s")
ABLATION_SETTINGS = ("judge=false", "evidence_weight=0", "adaptive_time=false")
"""The paper's ablations compare MRR, at equal time for each epoch."""
# With a single phase, `cycle_length` changes only how often the policy is validated.
ABLATIONS = {
    "whole": [],
    "no encoder": ["encoder=false"],
    "no seq2seq": ["first_seq2seq_share=0", "last_seq2seq_share=0", "cycle_length=4"],
    "no RL": ["first_seq2seq_share=1", "last_seq2seq_share=1", "cycle_length=4"],
    "no KL": ["kl_weight=0"],
    "no negatives": ["negative_actions=0"],
    "no shaping": ["miss_weight=0"],
}
SCHEDULE_RUNS = {"cycles": "dbp-5l-en-whole", "RL only": "dbp-5l-en-no-seq2seq", "seq2seq only": "dbp-5l-en-no-rl"}
CLUSTERING_RUN = "dbp-5l-en"
"""The run whose KGE model defines the clusters on which `SCHEDULE_RUNS` are compared."""


class Run(NamedTuple):
    table: str
    dataset: str
    label: str
    """Runs with the same table, dataset and label differ only in their seeds, and are averaged into one row."""
    minutes: float
    options: tuple[str, ...] = ()
    command: str = "train"


def _build_runs() -> dict[str, Run]:
    runs = {dataset: Run("headline", dataset, "default", minutes) for dataset, minutes in MINUTES_BY_DATASET.items()}
    runs["fb15k-237-quick"] = Run("quick", "fb15k-237", "default", 1.2)
    for seed in (1, 2):
        for dataset in MULTI_SEED_DATASETS:
            runs[f"{dataset}-seed{seed}"] = runs[dataset]._replace(options=("--seed", str(seed)))
    for dataset in ABLATION_DATASETS:
        for label, settings in ABLATIONS.items():
            options = tuple(argument for setting in [*ABLATION_SETTINGS, *settings] for argument in ("--set", setting))
            runs[f"{dataset}-{label.lower().replace(' ', '-')}"] = Run("ablations", dataset, label, 5, options)
        runs[f"{dataset}-paper"] = Run("ablations", dataset, "paper", 5, ("--recipe", "paper"))
    tuning_minutes = MINUTES_BY_DATASET["dbp-5l-en"]
    runs["dbp-5l-en-tuned"] = Run("tuning", "dbp-5l-en", "tune", tuning_minutes, ("--trials", "8"), "tune")
    return runs


RUNS = _build_runs()
