"""Meta-train, reopen and adapt a user's own module."""

import copy
import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, cast

import safetensors.torch

from raymeta.errors import RaymetaError, first_line
from raymeta.meta.inner import InnerLoop
from raymeta.models.rates import RATES, LearnedRates
from raymeta.models.saving import FORMAT_VERSION, MANIFEST
from raymeta.predicting.locating import model_folder
from raymeta.protocol import Batch, Model, Task
from raymeta.runs.folder import Run, checked_output
from raymeta.settings.recipe import Training
from raymeta.workflows.planning import make_plan
from raymeta.workflows.running import carry_out


def train_module(
    model: Model,
    tasks: Sequence[Task],
    settings: Mapping[str, Any] | None = None,
    *,
    validation: Sequence[Task] = (),
    output: str | os.PathLike[str] | None = None,
    resume: bool = False,
) -> Run:
    """Meta-train a copy of `model`. `settings` has a recipe's keys, less those about text."""
    checked = Training.checked(settings or {}, "The settings")
    _check_fit(model, tasks)
    if checked.algorithm == "anil" and not all(task.head for task in tasks):
        raise RaymetaError("anil adapts only heads, so each task must name one of task_heads().")
    model, address = copy.deepcopy(model).cpu(), checked_output(output, "run", resume)

    if checked.inner.learn_lr:
        model.inner_rates = LearnedRates.of(model, checked.inner.steps)

    def save(folder: Path) -> None:
        weights = {name: value.clone() for name, value in model.state_dict().items()}
        safetensors.torch.save_file(weights, folder / "weights.safetensors")
        manifest = {"format_version": FORMAT_VERSION, "model": "module"}
        (folder / MANIFEST).write_text(json.dumps(manifest))

    records = {"training_rows": {task.name: {"rows": task.size} for task in tasks}}
    plan = make_plan(checked, tasks, validation)
    return carry_out(address, checked, model, plan, records, save, resume)


def load_module[M: Model](path: str | os.PathLike[str], model: M) -> M:
    """A copy of `model` with the weights that `train_module` saved."""
    model = copy.deepcopy(model)
    try:
        weights = (model_folder(path) or Path(path)) / "weights.safetensors"
        state = safetensors.torch.load_file(weights)
        if RATES in state:
            model.inner_rates = LearnedRates.of(model, len(state[RATES]))
        model.load_state_dict(state)
    except (OSError, RuntimeError, safetensors.SafetensorError) as error:
        raise RaymetaError(f"{path} has no weights for this module: {first_line(error)}") from error
    return model


def adapt_module[M: Model](
    model: M, support: Sequence[Batch], lr: float, *, heads_only: bool = False
) -> M:
    """A copy of `model` after the inner loop: one SGD step for each batch, without dropout."""
    return cast(M, InnerLoop(model, lr, heads_only=heads_only).adapted_model(support))


def _check_fit(model: Model, tasks: Sequence[Task]) -> None:
    if not isinstance(model, Model) or not tasks or not all(isinstance(t, Task) for t in tasks):
        raise RaymetaError("Give a subclass of raymeta.Model, and at least one raymeta.Task.")
    if len({task.name for task in tasks}) < len(tasks):
        raise RaymetaError("Two tasks have the same name. Give each its own.")
    if unknown := {task.head for task in tasks} - {None, *model.task_heads()}:
        raise RaymetaError(f"A task names the head {unknown.pop()!r}, which task_heads() lacks.")
    for name, module in model.named_modules():
        if getattr(module, "track_running_stats", False):
            raise RaymetaError(
                f"Layer {name} keeps running statistics, which would differ between actors. "
                "Build it with track_running_stats=False."
            )
