"""`raymeta tune`: search a recipe's settings for the best score on held-out tasks."""

import logging
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import pandas as pd

from raymeta.data.corpora import data_folder
from raymeta.errors import RaymetaError
from raymeta.files import remove, staged
from raymeta.runs.folder import checked_output, claimed
from raymeta.runs.trials import Ledger, Trial
from raymeta.settings.recipe import RecipeLike, file_entries
from raymeta.settings.sweep import Sweep, load_sweep
from raymeta.settings.yaml_files import write_yaml
from raymeta.storage.addresses import Address, DataDir, absolute, vanishes_with_job
from raymeta.storage.places import Folder
from raymeta.workflows.jobs import prepare_job, read_tasks

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class SweepResult:
    trials: pd.DataFrame  # as in trials.csv
    best_recipe: str  # where best.yaml is


def tune(
    sweep: RecipeLike,
    overrides: Sequence[str] = (),
    *,
    output: Address | None = None,
    resume: bool = False,
    data_dir: DataDir = None,
) -> SweepResult:
    """`sweep` is a YAML file or a mapping. Overrides are `key=value`, for it or its recipe."""
    loaded = load_sweep(sweep, overrides)
    address = checked_output(output, "sweep", resume)
    selection = read_tasks(loaded.base, data_dir)
    if not any(part.held_out for part in selection.parts):
        raise RaymetaError(
            "A sweep scores its trials on held-out tasks, and this recipe has none. Add "
            "`validation`, or `validation_groups` to a task with `group_by`."
        )

    from raymeta.cluster.sweep import nodes_for, run_trials
    from raymeta.fingerprint import fingerprint
    from raymeta.workflows.trial import run_trial

    job = prepare_job(loaded.base, selection)
    inputs = {
        "search": loaded.settings.model_dump(mode="json", exclude_none=True)["search"],
        "reduction_factor": loaded.settings.reduction_factor,
        "starting_weights": fingerprint(job.model),
        **job.records,
    }
    del job, selection
    corpora = data_folder(data_dir)  # a trial's process has another environment and folder
    with (
        claimed(address, "sweep", loaded.base.resolved(), inputs, resume) as folder,
        nodes_for(loaded) as nodes,
    ):
        ledger = Ledger(folder.path)
        if ledger.trials:
            log.info("Resuming a sweep with %d trials on record.", len(ledger.trials))
        trial = partial(run_trial, loaded, folder.path / "trials", corpora and corpora.absolute())
        on_end = partial(_conclude, loaded, ledger, folder)
        run_trials(loaded, nodes, ledger, trial, on_end, folder.check)
        if not (best := ledger.best):
            raise RaymetaError(f"No trial gave a score. The first: {ledger.trials[0].note}")
        _write_best(loaded, best, folder)
    log.info("The best is trial %s, with %.4f: %s.", best.name, best.score, _shown(best))
    if failed := [trial.name for trial in ledger.trials if trial.status == "failed"]:
        log.warning("%d trials failed; see trials.csv. --resume tries them again.", len(failed))
    return SweepResult(ledger.table(), absolute("best.yaml", address))


def _conclude(sweep: Sweep, ledger: Ledger, folder: Folder, trial: Trial) -> None:
    outcome = trial.note or f"score {trial.score:.4f}"
    log.info("Trial %s (%s) %s: %s", trial.name, _shown(trial), trial.status, outcome)
    if trial.status != "failed":
        remove(folder.path / "trials" / trial.name / "checkpoints")
    if trial is ledger.best:
        _write_best(sweep, trial, folder)


def _shown(trial: Trial) -> str:
    return ", ".join(
        f"{key}={value:.3g}" if isinstance(value, float) else f"{key}={value}"
        for key, value in trial.values.items()
    )


def _write_best(sweep: Sweep, best: Trial, folder: Folder) -> None:
    values = sweep.recipe(best.values).resolved()
    for place, (entry, key) in enumerate(file_entries(values)):
        if Path(entry[key]).is_absolute() and vanishes_with_job(entry[key]):
            entry[key] = _kept(Path(entry[key]), f"inputs/{best.name}-{place}", folder)
    with staged(folder.path / "best.yaml") as draft:
        write_yaml(values, draft)


def _kept(source: Path, subfolder: str, folder: Folder) -> str:
    """Files that came with a job go with it, so `best.yaml` names copies of them."""
    name = f"{subfolder}/{source.name}"
    if not (folder.path / name).exists():
        with staged(folder.path / name) as draft:
            (shutil.copytree if source.is_dir() else shutil.copyfile)(source, draft)
    return absolute(name, folder.address)
