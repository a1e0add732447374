"""One trial of a sweep: a run that reports its validations and writes no model."""

import logging
from dataclasses import replace
from pathlib import Path

import torch

from raymeta.cluster.driver import Driver
from raymeta.cluster.sweep import TrialContext
from raymeta.errors import DivergedError, RaymetaError
from raymeta.runs.folder import Run
from raymeta.settings.sweep import Sweep
from raymeta.workflows.jobs import prepare_job, read_tasks
from raymeta.workflows.running import claimed_run


def run_trial(sweep: Sweep, trials: Path, data_dir: Path | None, context: TrialContext) -> None:
    torch.set_num_threads(context.placement.threads)
    logger = logging.getLogger("raymeta")
    trials.mkdir(exist_ok=True)
    logger.handlers = [logging.FileHandler(trials / f"{context.name}.log")]
    logger.setLevel(logging.INFO)
    try:
        _train(sweep, str(trials / context.name), data_dir, context)
    except RaymetaError as error:
        status = "diverged" if isinstance(error, DivergedError) else "failed"
        context.report(status=status, note=str(error))
    finally:
        logger.handlers.pop().close()


def _train(sweep: Sweep, address: str, data_dir: Path | None, context: TrialContext) -> None:
    recipe = sweep.recipe(context.values)
    job = prepare_job(recipe, read_tasks(recipe, data_dir))
    model, plan = job.model, job.plan

    def on_score(step: int, score: float | None) -> None:
        if score is None:
            raise DivergedError(f"Adapting to held-out tasks gave NaN or infinity at step {step}.")
        context.report(
            score,
            status="finished" if step == plan.schedule.steps else "unfinished",
            steps=step,
            seconds=sum(record["seconds"] for record in Run(address).metrics[:step]),
        )

    with claimed_run(address, recipe, model, plan, job.records, resume=True) as folder:
        driver = Driver(model, plan, recipe, replace(folder, check=context.check))
        driver.train(context.placement, on_score)
