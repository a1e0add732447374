"""SetFit (Tunstall et al. 2022), through its own library."""

import contextlib
import io
import logging
import warnings
from collections.abc import Callable
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from datasets import Dataset, disable_progress_bars
from setfit import SetFitModel, Trainer, TrainingArguments

from raymeta.data.rows import Rows
from raymeta.models.plain import plain_encoder
from raymeta.models.pretrained import quiet_transformers
from raymeta.models.saving import TextBundle

# Chosen on PhraseBank's dev rows by benchmarks/setfit_tuning.py.
BODY: dict[str, Any] = {"num_iterations": 10, "body_learning_rate": 1e-4}
HEAD: dict[str, Any] = {"C": 10.0, "class_weight": "balanced", "max_iter": 1000}


def trained_model(
    bundle: TextBundle, rows: Rows, classes: np.ndarray, seed: int, body: dict[str, Any]
) -> SetFitModel:
    for name in ("setfit", "sentence_transformers"):
        logging.getLogger(name).setLevel(logging.ERROR)
    disable_progress_bars()
    with (
        TemporaryDirectory() as folder,
        quiet_transformers(),
        warnings.catch_warnings(action="ignore"),
        contextlib.redirect_stdout(io.StringIO()),
    ):
        plain_encoder(bundle.model).save_pretrained(folder)
        bundle.tokenizer.save_pretrained(folder)
        model = SetFitModel.from_pretrained(folder, head_params=HEAD, normalize_embeddings=True)
        model.model_body.max_seq_length = bundle.max_length
        quiet = {"show_progress_bar": False, "report_to": "none", "save_strategy": "no"}
        arguments = TrainingArguments(output_dir=folder, seed=seed, **quiet, **body)
        data = Dataset.from_dict({"text": rows.texts.tolist(), "label": classes.tolist()})
        Trainer(model=model, args=arguments, train_dataset=data).train()
    return model


def train_setfit(
    bundle: TextBundle, rows: Rows, classes: np.ndarray, width: int, seed: int
) -> Callable[[Rows], np.ndarray]:
    model = trained_model(bundle, rows, classes, seed, BODY)

    def probabilities(test: Rows) -> np.ndarray:
        result = np.zeros((len(test), width))
        found = model.predict_proba(test.texts.tolist(), as_numpy=True, show_progress_bar=False)
        result[:, model.model_head.classes_] = found
        return result

    return probabilities
