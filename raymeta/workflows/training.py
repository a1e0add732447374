"""`raymeta train`: meta-train a model from a recipe."""

import os
from collections.abc import Sequence

from raymeta.runs.folder import Run, checked_output
from raymeta.settings.recipe import RecipeLike, load_recipe
from raymeta.storage.addresses import DataDir


def train(
    recipe: RecipeLike,
    overrides: Sequence[str] = (),
    *,
    output: str | os.PathLike[str] | None = None,
    resume: bool = False,
    data_dir: DataDir = None,
) -> Run:
    """`recipe` is a YAML file, a bundled name or a mapping. Overrides are `key=value`."""
    settings = load_recipe(recipe, overrides)
    address = checked_output(output, "run", resume)

    # Each import takes its time, so mistakes in the recipe, and then in the data, come before it.
    from raymeta.workflows.jobs import prepare_job, read_tasks

    job = prepare_job(settings, read_tasks(settings, data_dir))

    from raymeta.workflows.running import carry_out

    return carry_out(address, settings, job.model, job.plan, job.records, job.save, resume)
