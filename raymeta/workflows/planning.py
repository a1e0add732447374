"""Turn settings and tasks into a plan, refusing what cannot run before Ray starts."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from raymeta.data.selection import Selection
from raymeta.data.tasks import build_tasks
from raymeta.meta.episodes import Sampler, validation_episodes
from raymeta.meta.learner import LearnerSettings
from raymeta.meta.plan import Plan
from raymeta.meta.update import Schedule
from raymeta.models.rates import LearnedRates
from raymeta.models.saving import TextBundle, save_bundle
from raymeta.models.ssenm import Parts, Ssenm
from raymeta.models.text import TextModel
from raymeta.predicting.locating import open_bundle
from raymeta.protocol import Model, Task
from raymeta.settings.recipe import Recipe, Training

_PAPER_EPOCHS = 5


def make_plan(settings: Training, tasks: Sequence[Task], held_out: Sequence[Task]) -> Plan:
    inner, outer, evaluation = settings.inner, settings.outer, settings.evaluation
    sampler = Sampler(
        tasks,
        inner_steps=inner.steps,
        batch_size=inner.batch_size,
        tasks_per_step=outer.tasks_per_step,
        temperature=settings.temperature,
        seed=settings.seed,
    )
    steps = outer.steps or sampler.steps_for(outer.epochs or _PAPER_EPOCHS)
    episodes = [
        episode
        for place, task in enumerate(held_out, len(tasks))
        for episode in validation_episodes(
            task,
            place,
            count=evaluation.episodes,
            support_rows=evaluation.support_rows,
            query_rows=evaluation.query_rows,
            seed=evaluation.seed,
        )
    ]
    times = min(evaluation.times, steps) if held_out else 0
    return Plan(
        [*tasks, *held_out],
        sampler,
        Schedule(outer.lr, steps, outer.warmup, outer.clip_norm, outer.rates_lr),
        LearnerSettings(
            settings.algorithm,
            inner.lr,
            inner.steps,
            inner.recompute,
            settings.precision,
            settings.cuda_graphs,
        ),
        episodes,
        frozenset(-(-steps * time // times) for time in range(1, times + 1)),
    )


@dataclass(frozen=True)
class Job:
    model: Model
    plan: Plan
    records: dict[str, Any]  # what each task was read from, for the run folder
    save: Callable[[Path], None]  # writes the model as it then is


def prepare_text_job(recipe: Recipe, selection: Selection) -> Job:
    start = open_bundle(recipe.encoder)
    encoder, tokenizer = start.model.encoder, start.tokenizer
    max_length = min(recipe.max_length, encoder.longest_row)
    tasks = build_tasks(selection, tokenizer, max_length)
    paired = list(zip(selection.parts, tasks, strict=True))
    trained = [task for part, task in paired if not part.held_out]
    plan = make_plan(recipe, trained, [task for part, task in paired if part.held_out])

    records: dict[str, Any] = {"training_rows": {}, "validation_rows": {}}
    for part, task in paired:
        records["validation_rows" if part.held_out else "training_rows"][part.name] = {
            **selection.tables[part.table].provenance(),
            "rows": task.size,
            "dropped_as_leaks": part.dropped,
            "fingerprint": task.fingerprint(),
        }
    heads = list(dict.fromkeys(task.rows.head for task in trained))
    shape = (encoder, heads, recipe.pooling, recipe.mixup_alpha, recipe.seed)
    model = TextModel(*shape)
    if recipe.model == "ssenm":
        model = Ssenm(*shape, Parts(**recipe.ssenm.model_dump()))
        if isinstance(start.model, Ssenm) and start.model.parts == model.parts:
            model.memories, model.fusion = start.model.memories, start.model.fusion
    if recipe.inner.learn_lr:
        model.inner_rates = LearnedRates.of(model, recipe.inner.steps)
    hashes = [
        selection.tables[part.table].hashes[part.places] for part, _ in paired if not part.held_out
    ]
    entry = {"stage": "train", "algorithm": recipe.algorithm, "tasks": records["training_rows"]}
    seen = np.unique(np.concatenate([start.seen, *hashes]))
    bundle = TextBundle(
        model,
        tokenizer,
        max_length,
        seen,
        [*start.history, entry],
        plan.learner.steps_to_adapt,
        start.bare or copy.deepcopy(encoder),
    )
    return Job(model, plan, records, partial(save_bundle, bundle))
