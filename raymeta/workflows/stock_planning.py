"""Turn a stock recipe into its model and tasks."""

from dataclasses import replace
from functools import partial
from typing import Any

from raymeta.market.selection import StockSelection
from raymeta.market.tasks import StockTask, fingerprint
from raymeta.models.rates import LearnedRates
from raymeta.models.stock import Shape
from raymeta.models.stock_saving import save_stock_bundle
from raymeta.predicting.locating import open_any_bundle
from raymeta.predicting.stock_predictor import StockPredictor, new_stock_bundle
from raymeta.settings.recipe import Recipe
from raymeta.workflows.planning import Job, make_plan


def prepare_stock_job(recipe: Recipe, selection: StockSelection) -> Job:
    shape = Shape(**recipe.stock.model_dump(), pooling=recipe.pooling)
    start = open_any_bundle(recipe.encoder)
    bundle = new_stock_bundle(start, shape, recipe.seed, recipe.mixup_alpha)
    bundle = replace(bundle, max_length=min(recipe.max_length, bundle.encoder.longest_row))
    reader, parts = StockPredictor(bundle), selection.parts
    reader.embed_all([part.stock for part in parts])
    tasks = [StockTask(part.name, reader.days([part.stock])) for part in parts]
    trained = [task for part, task in zip(parts, tasks, strict=True) if not part.held_out]
    plan = make_plan(recipe, trained, tasks[len(trained) :])

    model = bundle.model
    model.fit_scaling([task.days for task in trained])
    model.solves_head = recipe.algorithm == "r2d2"
    if recipe.inner.learn_lr:
        model.inner_rates = LearnedRates.of(model, recipe.inner.steps)
    records: dict[str, Any] = {"training_rows": {}, "validation_rows": {}}
    for part, task in zip(parts, tasks, strict=True):
        records["validation_rows" if part.held_out else "training_rows"][part.name] = {
            **part.provenance,
            "rows": task.size,
            "moves_end": [str(part.stock.ends[0]), str(part.stock.ends[-1])],
            "fingerprint": fingerprint(part.stock),
        }
    clock = recipe.tasks[0].model_dump(include={"exchange_zone", "close_time"}, exclude_none=True)
    entry = {"stage": "train", "algorithm": recipe.algorithm, "tasks": records["training_rows"]}
    bundle = replace(
        bundle,
        history=[*bundle.history, entry | {"clock": clock}],
        inner_steps=plan.learner.steps_to_adapt,
    ).having_learned(max(task.days.ends.max() for task in trained))
    records["encoder_weights"] = reader.encoder_key
    return Job(model, plan, records, partial(save_stock_bundle, bundle))
