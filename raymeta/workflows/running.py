"""Carry a plan out in a run folder, for the text model and for a user's own module alike."""

import logging
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from raymeta.files import remove, staged
from raymeta.fingerprint import fingerprint
from raymeta.meta.plan import Plan
from raymeta.models.saving import MANIFEST
from raymeta.protocol import Model
from raymeta.runs.folder import Run, claimed
from raymeta.settings.recipe import Training
from raymeta.storage.places import Folder

log = logging.getLogger(__name__)


def carry_out(
    address: str,
    settings: Training,
    model: Model,
    plan: Plan,
    records: Mapping[str, Any],
    save_model: Callable[[Path], None],
    resume: bool,
) -> Run:
    """Leaves `model` with the trained weights."""
    from raymeta.cluster.driver import Driver  # Ray is imported only where it will start

    with claimed_run(address, settings, model, plan, records, resume) as folder:
        driver = Driver(model, plan, settings, folder)
        final = driver.train()
        for name, weights in (("best", driver.best_weights()), ("model", final)):
            if weights:
                driver.layout.attach(model, weights)
            if weights and not (folder.path / name / MANIFEST).is_file():
                remove(folder.path / name)  # an upload may have been cut short
                with staged(folder.path / name) as draft:
                    draft.mkdir()
                    save_model(draft)
    log.info("The trained model is in %s.", address)
    return Run(address)


def claimed_run(
    address: str,
    settings: Training,
    model: Model,
    plan: Plan,
    records: Mapping[str, Any],
    resume: bool,
) -> AbstractContextManager[Folder]:
    inputs = {"steps": plan.schedule.steps, "starting_weights": fingerprint(model), **records}
    return claimed(address, "run", settings.resolved(), inputs, resume)
