"""`adapt`, `predict` and `evaluate`. None of them starts Ray unless asked to."""

import logging
import os
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from raymeta.batches import Head, Label, TextBatch, Tokens
from raymeta.data.cells import find_column
from raymeta.data.inputs import Input, open_input
from raymeta.data.rows import Rows, answer_table, head_for, read_rows
from raymeta.data.tasks import labelled_batch, report_cut, row_tokens
from raymeta.errors import RaymetaError, listing, suggestion
from raymeta.expectation import expect, in_words
from raymeta.market.stocks import is_market
from raymeta.meta.adapting import adapt
from raymeta.meta.devices import Precision, default_device, keep_freed_memory
from raymeta.meta.finetune import Finetuning, finetune
from raymeta.metrics import decode, measure
from raymeta.models.saving import TextBundle, save_bundle
from raymeta.models.ssenm import ADAPT_MIXUP_ALPHA, Ssenm
from raymeta.models.text import TextModel
from raymeta.predicting.frames import (
    predicted,
    require_same_shape,
    texts_as_table,
    with_found_targets,
)
from raymeta.predicting.locating import open_any_bundle
from raymeta.predicting.stock_predictor import StockPredictor
from raymeta.progress import progress
from raymeta.settings.recipe import StockShape, Training
from raymeta.settings.source import Reading
from raymeta.storage.addresses import DataDir
from raymeta.storage.places import require_vacant, written

log = logging.getLogger(__name__)
_METHODS = {"head": "a closed-form head", "steps": "the learned steps", "finetune": "fine-tuning"}


def load(model: str | os.PathLike[str], *, precision: Precision = "auto") -> Any:
    """Open a run folder, a model folder or a Hugging Face encoder. `precision` is fine-tuning's.

    Gives a `Predictor` or, for a stock model, a `StockPredictor` with the same methods.
    """
    Training.checked({"precision": precision}, "Options")
    keep_freed_memory()
    bundle = open_any_bundle(model).to(default_device())
    return (
        Predictor(bundle, precision) if isinstance(bundle, TextBundle) else StockPredictor(bundle)
    )


class Predictor:
    """`data` is a file, a corpus or data set's name, a frame or a `datasets.Dataset`.

    `reading` takes the command line's flags as keywords, such as `text="body"`.
    """

    def __init__(self, bundle: TextBundle, precision: Precision = "auto") -> None:
        self.bundle, self.precision = bundle, precision

    def adapt(
        self,
        data: Any,
        *,
        seed: int = 0,
        workers: int | None = None,
        data_dir: DataDir = None,
        **reading: Any,
    ) -> Any:
        """A new model for the labels in `data`. This one stays as it is.

        `target` makes it SSENM, and `prices` a stock model. With `workers`, fine-tuning is
        data-parallel on Ray.
        """
        if is_market(data, reading):
            options: dict[str, Any] = dict(reading, seed=seed, workers=workers, data_dir=data_dir)
            return StockPredictor.untrained(self.bundle, options).adapt(data, **options)
        rows = read_rows(self.open(data, reading, data_dir), seed=seed)
        rows.report(rows.source.title)
        return self.adapt_rows(rows, seed=seed, workers=workers)

    def adapt_rows(
        self,
        rows: Rows,
        *,
        seed: int = 0,
        workers: int | None = None,
        head: Head | None = None,
        quiet: bool = False,
    ) -> Predictor:
        bundle, corpus = self._bundle_for(rows, seed), rows.source.corpus
        head = head or head_for("adapted", [rows], corpus.head_dropout if corpus else 0.1)
        batch = labelled_batch(bundle.tokenizer, self.tokens(rows, quiet, True), rows, head)

        def tune(model: TextModel, own: TextBatch, settings: Finetuning, last: bool) -> None:
            settings = replace(settings, precision=self.precision, top_factor=model.top_factor)
            if quiet:
                return finetune(model, own, settings, seed)
            with progress("Finishing" if last else "Fine-tuning", settings.schedule.steps) as step:
                if workers is None or last:
                    return finetune(model, own, settings, seed, step)
                from raymeta.cluster.data_parallel import finetune_in_parallel

                return finetune_in_parallel(model, own, settings, seed, step, workers)

        best, bare = adapt(bundle, batch, rows.hashes, seed, tune)
        expected = expect(best.logits.numpy(), batch.targets[best.checked], head)
        if not quiet:
            start = ", on the bare encoder, which suits these rows better" * bare
            log.info("Chose %s%s. %s", _METHODS[best.method], start, in_words(expected))
        entry = {"stage": "adapt", "method": best.method, "seed": seed, "expected": expected}
        column = {"target_column": rows.source.reading.target}
        history = [*bundle.history, entry | {"bare": bare} | rows.provenance() | column]
        seen = np.union1d(bundle.seen, rows.hashes)
        steps = None if bare else bundle.inner_steps
        return Predictor(
            TextBundle(best.model, bundle.tokenizer, bundle.max_length, seen, history, steps),
            self.precision,
        )

    def _bundle_for(self, rows: Rows, seed: int) -> TextBundle:
        """Rows with targets put SSENM on a text model's encoder."""
        start = self.bundle.model
        if rows.entities is None or self.reads_targets:
            return self.bundle
        model = Ssenm(start.encoder, [], start.pooling, ADAPT_MIXUP_ALPHA, seed)
        return replace(self.bundle, model=model, inner_steps=None)

    @property
    def reads_targets(self) -> bool:
        return isinstance(self.bundle.model, Ssenm)

    def open(
        self,
        data: Any,
        reading: dict[str, Any],
        data_dir: DataDir,
        *,
        scoring: bool = False,
        labelled: bool = True,
    ) -> Input:
        """SSENM looks for its targets in the column that it was adapted with, or in `target`."""
        for name in reading.keys() & StockShape.model_fields.keys():
            raise RaymetaError(f"{name} is for the stock model. Add --prices.")
        checked = Reading.checked(reading, "Options")
        checked.require_for("text")
        if checked.target and scoring and not self.reads_targets and self.bundle.model.specs:
            raise RaymetaError("This model scores whole texts. Adapt it with --target first.")
        source = open_input(data, checked, data_dir, scoring=scoring)
        if not self.reads_targets or checked.target:
            return source
        if checked.text_pair:
            raise RaymetaError("This model reads a text and its target, and takes no --text-pair.")
        names = [self.bundle.history[-1].get("target_column") or "target", "target"]
        present = next(source.chunks(labelled=False)).frame.columns
        found = (name for name in names if find_column(present, name, source.title) is not None)
        target = next(found, names[0] if labelled else None)
        return replace(source, reading=source.reading.model_copy(update={"target": target}))

    @property
    def expected(self) -> dict[str, Any] | None:
        """What `adapt` expects on new rows: `metric`, `value`, `low`, `high` and `rows`."""
        return self.bundle.history[-1].get("expected")

    def predict(self, data: Any, **options: Any) -> list[Label | None]:
        """A label or score for each row; None for a row without text.

        Also takes a list of texts, of pairs of texts, or of (text, target). For texts without
        targets, SSENM gives a value for each target that it finds: see `predict_table`.
        """
        frames = self.predict_chunks(data, **options)
        return [value for frame in frames for value in frame["prediction"].tolist()]

    def predict_table(self, data: Any, **options: Any) -> pd.DataFrame:
        """The input's columns, `prediction`, and each class's probability as `p_<class>`."""
        table = pd.concat(self.predict_chunks(data, **options), ignore_index=True).infer_objects()
        same_rows = isinstance(data, pd.DataFrame | pd.Series) and len(data) == len(table)
        return table.set_axis(data.index) if same_rows else table

    def predict_chunks(
        self, data: Any, *, head: str | None = None, data_dir: DataDir = None, **reading: Any
    ) -> Iterator[pd.DataFrame]:
        """`predict_table` a few thousand rows at a time, for inputs larger than memory."""
        table = texts_as_table(data, "target" if self.reads_targets else "text_pair")
        source = self.open(table, reading, data_dir, scoring=True, labelled=False)
        if source.reading.rows:
            raise RaymetaError("predict gives a row for every input row, so it takes no --rows.")
        chosen, cut = self._head(head, source), 0
        for chunk in source.chunks(labelled=False):
            if self.reads_targets and "target" not in chunk.columns:
                chunk = with_found_targets(chunk, source.title)
            frame, chunk_cut = predicted(self.bundle, chunk, chosen, source.title)
            cut += chunk_cut
            yield frame
        report_cut(source.title, cut, self.bundle.max_length)

    def evaluate(
        self, data: Any, *, head: str | None = None, data_dir: DataDir = None, **reading: Any
    ) -> dict[str, Any]:
        """Scores, with `seen_rows`. If there are any, `unseen` has the scores without them."""
        scores = self.score_rows(*self.labelled_rows(data, head=head, data_dir=data_dir, **reading))
        if scores["seen_rows"]:
            log.warning("The model was trained on %d of these rows.", scores["seen_rows"])
        return scores

    def labelled_rows(
        self, data: Any, *, head: str | None = None, data_dir: DataDir = None, **reading: Any
    ) -> tuple[Rows, str]:
        """The rows, read as the head needs them, and that head's name."""
        source = self.open(data, reading, data_dir, scoring=True)
        chosen = self._head(head, source)
        rows = read_rows(source, "classes" if chosen.labels else "scores")
        rows.report(source.title)
        require_same_shape(chosen, rows.pairs is not None, source.title)
        return rows, chosen.name

    def score_rows(self, rows: Rows, head: str | None = None) -> dict[str, Any]:
        chosen = self._head(head, rows.source)
        gold = rows.targets_for(chosen)
        answers = decode(self.bundle.model.logits(self.tokens(rows), chosen), chosen)
        unseen = ~np.isin(rows.hashes, self.bundle.seen)
        result: dict[str, Any] = {"rows": len(rows), "seen_rows": int((~unseen).sum())}
        result |= measure(gold, answers, chosen)
        if result["seen_rows"]:
            scores = measure(gold[unseen], answers[unseen], chosen) if unseen.any() else {}
            result["unseen"] = {"rows": int(unseen.sum()), **scores}
        return result

    def answers(self, rows: Rows, head: str | None = None) -> pd.DataFrame:
        chosen = self._head(head, rows.source)
        return answer_table(rows, self.bundle.model.logits(self.tokens(rows, True), chosen), chosen)

    def save(self, folder: str | os.PathLike[str]) -> None:
        require_vacant(folder)
        with written(folder) as draft:
            draft.mkdir()
            save_bundle(self.bundle, draft)

    def export(self, folder: str | os.PathLike[str], *, head: str | None = None) -> None:
        """Write it for plain transformers and for ONNX, with a model card."""
        from raymeta.predicting.exporting import export

        require_vacant(folder)
        if self.reads_targets:
            raise RaymetaError("SSENM needs its parser, so only text models can be exported.")
        chosen = self._head(head)
        with written(folder) as draft:
            draft.mkdir()
            export(self.bundle, chosen, draft)

    def tokens(self, rows: Rows, quiet: bool = False, training: bool = False) -> Tokens:
        bundle = self.bundle
        tokens, cut = row_tokens(bundle.tokenizer, rows, bundle.max_length, training=training)
        if not quiet:
            report_cut(rows.source.title, int(cut.sum()), bundle.max_length)
        return tokens

    def _head(self, name: str | None, source: Input | None = None) -> Head:
        heads = {head.name: head for head in self.bundle.model.specs}
        if not heads:
            raise RaymetaError("This encoder has no labels yet. Adapt it to labelled rows first.")
        if name and name not in heads:
            raise RaymetaError(f"The model has no head {name!r}. {suggestion(name, heads)}")
        own = ((source.corpus and source.corpus.head) or source.title) if source else ""
        if name or own in heads or len(heads) == 1:
            return heads.get(name or own) or next(iter(heads.values()))
        raise RaymetaError(
            f"The model has the heads {listing(heads)}. Choose one with --head, or adapt it to "
            "your own labels first."
        )
