"""`kgrl train`: all stages of the pipeline on reserved resources, with checkpoints, metrics and progress."""

import logging
from collections.abc import Callable

from kgrl.budget import Budget
from kgrl.model import Model
from kgrl.report.data_report import build_data_report
from kgrl.report.data_report_tables import log_data_report
from kgrl.trainers.auto_config import Hardware
from kgrl.trainers.compilation import compile_cluster_kernels
from kgrl.trainers.metrics import MetricsLogger
from kgrl.trainers.pipeline import Pipeline
from kgrl.trainers.progress import Progress, build_progress
from kgrl.trainers.reservation import Reservation
from kgrl.trainers.run_state import RunState
from kgrl.trainers.stage_runner import StageEvent
from kgrl.trainers.time_allocation import estimate_exit_seconds

log = logging.getLogger(__name__)


def run_pipeline(
    run: RunState,
    reservation: Reservation,
    command_budget: Budget,
    reading_seconds: float,
    on_progress: Callable[[Progress], None],
) -> Model:
    """Train and save the model of `run`. The first `reading_seconds` of `command_budget` went to its data."""
    plan = reservation.plan
    uncounted_seconds = compile_cluster_kernels() + reservation.wait_seconds
    budget = command_budget.extend_deadline(uncounted_seconds - run.elapsed_seconds)
    hardware = Hardware(plan.device, plan.cpu_count)
    pipeline = Pipeline(run.dataset, warm_start=run.warm_start, hardware=hardware, recipe=run.recipe)
    log_data_report(build_data_report(run.dataset, pipeline.data.final_data.split))
    log.info(
        f"Training on {plan.device}. Learners: {plan.learner_count}, with {plan.learner_cpus} CPUs; "
        f"workers: {plan.worker_count}, of which the policy's runners: {plan.runner_count}."
    )
    counted_seconds = command_budget.elapsed_seconds - uncounted_seconds
    metrics_logger = MetricsLogger(run.run_directory, run.output_directory.name)

    def report_event(event: StageEvent) -> None:
        metrics_logger.publish_event(event)
        if progress := build_progress(event, run.recipe, budget):
            on_progress(progress)

    context = pipeline.run_stages(
        run.recipe,
        budget=budget.reserve_seconds(estimate_exit_seconds(counted_seconds - reading_seconds)),
        checkpoints=run.checkpoints,
        observer=report_event,
        reservation=reservation,
        elapsed_seconds=run.elapsed_seconds + counted_seconds,
    )
    reservation.close()
    model = run.save_model(context.build_bundle())
    if overrun := budget.overrun_seconds:
        log.warning(f"The run went {overrun:.0f} s over --minutes and had little time to train. Raise --minutes.")
    return model
