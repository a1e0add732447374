"""`raymeta train`: meta-train the text model from a recipe."""

import os
from collections.abc import Sequence
from functools import partial

from raymeta.data.corpora import DataDir
from raymeta.data.selection import select
from raymeta.runs.folder import Run, checked_output
from raymeta.settings.recipe import RecipeLike, load_recipe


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
    selection = select(settings, data_dir)

    # torch takes seconds to import, so mistakes in the recipe and the data come first.
    from raymeta.models.saving import save_bundle
    from raymeta.workflows.planning import prepare_text_job
    from raymeta.workflows.running import carry_out

    job = prepare_text_job(settings, selection)
    del selection  # the texts are not needed while training
    save = partial(save_bundle, job.bundle)
    return carry_out(address, settings, job.bundle.model, job.plan, job.records, save, resume)
