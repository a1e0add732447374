"""From a recipe to a job, for whichever model it names."""

from typing import TYPE_CHECKING

from raymeta.data.selection import Selection, select
from raymeta.market.selection import StockSelection, select_stocks
from raymeta.settings.recipe import Recipe
from raymeta.storage.addresses import DataDir

if TYPE_CHECKING:
    from raymeta.workflows.planning import Job


def read_tasks(recipe: Recipe, data_dir: DataDir) -> Selection | StockSelection:
    """Imports no torch, which takes seconds: mistakes in the data come first."""
    return (select_stocks if recipe.model == "stock" else select)(recipe, data_dir)


def prepare_job(recipe: Recipe, selection: Selection | StockSelection) -> Job:
    from raymeta.workflows.planning import prepare_text_job
    from raymeta.workflows.stock_planning import prepare_stock_job

    if isinstance(selection, StockSelection):
        return prepare_stock_job(recipe, selection)
    return prepare_text_job(recipe, selection)
