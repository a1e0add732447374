"""Carry a plan out in a run folder, for the text model and for a user's own module alike."""

import logging
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import xxhash

from raymeta.files import staged
from raymeta.meta.plan import Plan
from raymeta.protocol import Model
from raymeta.runs.folder import Run
from raymeta.settings.recipe import Training

log = logging.getLogger(__name__)


def carry_out(
    run: Run,
    settings: Training,
    model: Model,
    plan: Plan,
    records: Mapping[str, Any],
    save_model: Callable[[Path], None],
    resume: bool,
) -> None:
    """Leaves `model` with the trained weights."""
    from raymeta.cluster.driver import Driver  # Ray is imported only where it will start

    resolved = settings.model_dump(mode="json", exclude_none=True)
    inputs = {"steps": plan.schedule.steps, "starting_weights": _fingerprint(model), **records}
    with run.claimed(resolved, inputs, resume):
        Driver(model, plan, settings, run).train()
        if not (run.path / "model").exists():
            with staged(run.path / "model") as draft:
                draft.mkdir()
                save_model(draft)
    log.info("The trained model is in %s.", run.path)


def _fingerprint(model: Model) -> str:
    digest = xxhash.xxh3_64()
    for parameter in model.parameters():
        digest.update(parameter.detach().cpu().contiguous().numpy().data)
    return digest.hexdigest()
