"""The search algorithm, which creates the trials, and the schedulers, which stop, pause and clone them."""

import random
from dataclasses import replace
from pathlib import Path
from typing import Any

import optuna
from optuna.trial import TrialState
from ray import tune
from ray.tune.schedulers import ASHAScheduler, PopulationBasedTraining
from ray.tune.search import SearchAlgorithm

from kgrl.budget import Budget
from kgrl.trainers.tune.plan import SearchPlan
from kgrl.trainers.tune.trial import SearchTrial, format_trial_name, list_trial_checkpoints

RANDOM_TRIAL_COUNT = 4
"""Optuna samples at random until this many trials have ended."""
PERTURBATION_FACTORS = (2.0, 0.5)
"""Larger than PBT's usual 1.2 and 0.8, because a trial is perturbed at most three times."""
_OPTUNA_STATES = {"finished": TrialState.COMPLETE, "stopped early": TrialState.PRUNED, "failed": TrialState.FAIL}


class TrialGenerator(SearchAlgorithm):
    """Gives Tune the trials that `directory` already has, and then new ones with settings from Optuna."""

    def __init__(self, directory: Path, plan: SearchPlan, initial_point: dict[str, Any] | None) -> None:
        self.directory = directory
        self.initial_point = initial_point
        self.plan = plan
        self.trials: list[SearchTrial] = []
        self._restored_trials: list[SearchTrial] = []
        self._optuna_trials: dict[SearchTrial, optuna.Trial] = {}

    @property
    def total_samples(self) -> int:
        return self.plan.trial_count

    def add_configurations(self, experiments: Any) -> None:
        space = self.plan.space
        self._trial_options = {
            "trainable_name": experiments[0].run_identifier,
            "storage": experiments[0].storage,
            "placement_group_factory": tune.PlacementGroupFactory(self.plan.resources.bundles),
        }
        paths = list_trial_checkpoints(self.directory)
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        seed = (space.base.seed + len(paths)) % 2**32
        sampler = optuna.samplers.TPESampler(n_startup_trials=RANDOM_TRIAL_COUNT, seed=seed)
        self._study = optuna.create_study(sampler=sampler, direction="maximize")
        for path in paths:
            trial = SearchTrial.from_checkpoint(path, **self._trial_options)
            self._study.enqueue_trial(trial.config)
            self._optuna_trials[trial] = self._study.ask(space.ranges)
            self._restored_trials.append(trial)
        self._restored_trials.sort(key=lambda trial: (not trial.outcome, trial.number))
        if not paths and self.initial_point:
            self._study.enqueue_trial(self.initial_point)

    def next_trial(self) -> SearchTrial | None:
        is_population = self.plan.scheduler == "pbt"
        active_count = sum(not trial.is_finished() for trial in self.trials)
        if self._finished or not (is_population or active_count < self.plan.resources.concurrency):
            return None
        if self._restored_trials:
            trial = self._restored_trials.pop(0)
        elif len(self.trials) < self.plan.trial_count:
            trial = self._create_trial()
        else:
            return None
        if is_population and not trial.outcome:
            trial.set_status(trial.PAUSED)  # The scheduler starts it when fewer than `concurrency` are running.
        self.trials.append(trial)
        return trial

    def is_finished(self) -> bool:
        """Return True only after the last trial has ended. Before that, Tune keeps a paused trial's actor for reuse."""
        is_complete = len(self.trials) >= self.plan.trial_count and not self._restored_trials
        return self._finished or (is_complete and all(trial.is_finished() for trial in self.trials))

    def _create_trial(self) -> SearchTrial:
        for trial in [trial for trial in self._optuna_trials if trial.outcome]:
            self._report_to_optuna(trial)
        optuna_trial = self._study.ask(self.plan.space.ranges)
        number = max((trial.number for trial in self.trials), default=0) + 1
        name = format_trial_name(number, {} if self.plan.scheduler == "pbt" else optuna_trial.params)
        trial = SearchTrial(number, name, optuna_trial.params, **self._trial_options)
        trial.save_checkpoint({})
        self._optuna_trials[trial] = optuna_trial
        return trial

    def _report_to_optuna(self, trial: SearchTrial) -> None:
        optuna_trial = self._optuna_trials.pop(trial)
        for rung, score in enumerate(trial.progress.scores, 1):
            optuna_trial.report(score, rung)
        final_score = trial.progress.scores[-1] if trial.outcome == "finished" else None
        self._study.tell(optuna_trial, final_score, _OPTUNA_STATES[trial.to_record().status])


class ResumableASHA(ASHAScheduler):
    """Promotes the better half at each rung, counting the scores of restored trials."""

    def __init__(self, rung_count: int) -> None:
        super().__init__("rung", max_t=rung_count, grace_period=1, reduction_factor=2)

    def on_trial_add(self, tune_controller: Any, trial: Any) -> None:
        super().on_trial_add(tune_controller, trial)
        for rung, score in enumerate(trial.progress.scores, 1):
            self.on_trial_result(tune_controller, trial, {"rung": rung, "score": score})


class SynchronousPBT(PopulationBasedTraining):
    """When all trials are paused at one rung, replaces the worst quarter with perturbed clones of the best quarter.

    Tune's own synchronous mode waits forever for a trial that has failed, and cannot limit the concurrency.
    """

    def __init__(self, plan: SearchPlan, budget: Budget) -> None:
        super().__init__(
            "rung",
            hyperparam_mutations=plan.space.get_mutations(),
            perturbation_factors=PERTURBATION_FACTORS,
            custom_explore_fn=plan.space.clip_settings,
        )
        self.concurrency = plan.resources.concurrency
        self.budget = budget

    def on_trial_result(self, tune_controller: Any, trial: Any, result: dict) -> str:
        if "rung" not in result:
            return self.CONTINUE
        tune_controller.pause_trial(trial, should_checkpoint=False)  # `result` has the checkpoint.
        return self.NOOP

    def choose_trial_to_run(self, tune_controller: Any) -> SearchTrial | None:
        live_trials = [trial for trial in tune_controller.get_trials() if not trial.is_finished()]
        paused_trials = [trial for trial in live_trials if trial.status == trial.PAUSED]
        if not paused_trials or len(live_trials) - len(paused_trials) >= self.concurrency:
            return None
        if self.budget.is_expired:  # One trial has to finish.
            return max(paused_trials, key=lambda trial: (len(trial.progress.scores), trial.progress.scores[-1:]))
        rung = min(len(trial.progress.scores) for trial in live_trials)
        candidates = [trial for trial in paused_trials if len(trial.progress.scores) == rung]
        if len(candidates) == len(live_trials) and all(trial.progress.last_segment for trial in candidates):
            self._perturb_population(candidates)
        return next(iter(candidates), None)

    def _perturb_population(self, trials: list[Any]) -> None:
        for trial in trials:
            self._trial_state[trial].last_score = trial.progress.scores[-1]
        quantiles: Any = self._quantiles()
        worst_trials, best_trials = quantiles
        for trial in worst_trials:
            source = random.choice(best_trials)
            trial.set_config(self._get_new_config(trial, source)[0])
            pbt_schedule = [*source.progress.pbt_schedule, source.progress.last_segment]
            trial.progress = replace(source.progress, pbt_schedule=pbt_schedule, last_segment=None)
            trial.save_checkpoint(source.load_policy_state())
