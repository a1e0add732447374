"""Distributed meta-learning on Ray, for language tasks with few labels."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from raymeta.errors import RaymetaError
    from raymeta.predicting.predictor import Predictor, load
    from raymeta.predicting.stock_predictor import StockPredictor
    from raymeta.protocol import Model, Task
    from raymeta.runs.folder import Run
    from raymeta.workflows.checking import check
    from raymeta.workflows.comparison import compare
    from raymeta.workflows.modules import adapt_module, load_module, train_module
    from raymeta.workflows.reporting import report
    from raymeta.workflows.training import train
    from raymeta.workflows.tuning import tune

__all__ = [
    "Model",
    "Predictor",
    "RaymetaError",
    "Run",
    "StockPredictor",
    "Task",
    "adapt_module",
    "check",
    "compare",
    "load",
    "load_module",
    "report",
    "train",
    "train_module",
    "tune",
]

# Imported on first use: `--help` should not wait for torch, nor `meta` need pandas or Ray.
_HOMES = {
    "errors": ["RaymetaError"],
    "protocol": ["Model", "Task"],
    "runs.folder": ["Run"],
    "workflows.checking": ["check"],
    "workflows.comparison": ["compare"],
    "workflows.reporting": ["report"],
    "workflows.modules": ["adapt_module", "load_module", "train_module"],
    "predicting.predictor": ["Predictor", "load"],
    "predicting.stock_predictor": ["StockPredictor"],
    "workflows.training": ["train"],
    "workflows.tuning": ["tune"],
}


def __getattr__(name: str) -> Any:
    for module, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f"raymeta.{module}"), name)
    raise AttributeError(f"module 'raymeta' has no attribute {name!r}")
