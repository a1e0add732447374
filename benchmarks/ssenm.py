"""SSENM's figures. Needs RAYMETA_DATA. Predictions are kept in --output, so it resumes.

python benchmarks/ssenm.py headlines --output runs/ssenm    SemEval-2017's official split
python benchmarks/ssenm.py microblogs --output runs/ssenm
python benchmarks/ssenm.py fiqa --output runs/ssenm         cross-validation by sentence
python benchmarks/ssenm.py ablation --output runs/ssenm     with sentences of opposite signs
python benchmarks/ssenm.py step                             a step's cost, and the edge weights
"""

import argparse
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import torch

import raymeta
from raymeta.batches import Head
from raymeta.data.corpora import read_corpus
from raymeta.data.leaks import row_hashes, split_by_sentence, with_excerpts
from raymeta.meta.blocks import blocks_for
from raymeta.meta.devices import keep_freed_memory
from raymeta.meta.learner import Learner
from raymeta.metrics import measure
from raymeta.models.memories import Words
from raymeta.models.segments import segment_softmax
from raymeta.models.ssenm import ADAPT_MIXUP_ALPHA, PLAIN, Parts, Ssenm
from raymeta.settings.recipe import load_recipe
from raymeta.workflows.jobs import prepare_job, read_tasks

VARIANTS = {
    "SSENM": (Parts(), ADAPT_MIXUP_ALPHA),
    "plain head": (PLAIN, 0),
    "no target memory": (Parts(target=False), ADAPT_MIXUP_ALPHA),
    "no semantic memory": (Parts(semantic=False), ADAPT_MIXUP_ALPHA),
    "no syntactic memory": (Parts(syntactic="none"), ADAPT_MIXUP_ALPHA),
    "GCN": (Parts(syntactic="gcn"), ADAPT_MIXUP_ALPHA),
    "no mixup": (Parts(), 0),
    "near": (Parts(near=True), ADAPT_MIXUP_ALPHA),
    "joins": (Parts(joins=True), ADAPT_MIXUP_ALPHA),
    "near and joins": (Parts(near=True, joins=True), ADAPT_MIXUP_ALPHA),
}


def table(*names: str) -> pd.DataFrame:
    """Such as `semeval/headlines:test`. Microblogs are read as their spans, as in training."""
    frame = pd.concat(read_corpus(*name.split(":"), None).frame for name in names)
    texts = frame["spans"].fillna(frame["text"]) if "spans" in frame else frame["text"]
    frame = frame.assign(label=frame["label"].astype(float), read=texts)
    return frame.assign(key=row_hashes(texts.tolist())).reset_index(drop=True)


def predicted(arguments, name, seed, train, test, variant=None) -> pd.DataFrame:
    path = arguments.output / f"{Path(arguments.encoder).name}-{name}-{seed}.parquet"
    if not path.exists():
        start = raymeta.load(arguments.encoder, precision=arguments.precision)
        if variant := variant or VARIANTS.get(arguments.variant):
            model = Ssenm(start.bundle.model.encoder, [], "mean", variant[1], seed, variant[0])
            start.bundle = replace(start.bundle, model=model)
        model = start.adapt(train, text="read", target="target", seed=seed)
        # Every row is answered: one with empty spans gets the mean.
        scores = pd.Series(model.predict(test, text="read"), test.index, float)
        path.parent.mkdir(parents=True, exist_ok=True)
        test.assign(prediction=scores.fillna(train.label.mean())).to_parquet(path)
    return pd.read_parquet(path)


def scores(rows: pd.DataFrame) -> dict:
    found = measure(rows.label.to_numpy(), rows.prediction.to_numpy(), Head("", None))
    return {"rows": len(rows)} | {name: found[name] for name in ("wcs", "mse", "r2")}


def show(title: str, runs: list[pd.DataFrame]) -> None:
    figures = pd.DataFrame(map(scores, runs))
    title = f"{title}, {figures.pop('rows').mean():.0f} rows"
    shown = (f"{name} {own.mean():.3f} ± {own.std():.3f}" for name, own in figures.items())
    print(f"{title}, {len(runs)} run(s): {', '.join(shown)}", flush=True)


def semeval(arguments) -> None:
    train, test = (table(f"semeval/{arguments.what}:{split}") for split in ("train", "test"))
    runs = [predicted(arguments, arguments.what, s, train, test) for s in range(arguments.seeds)]
    # Twice, from spans to their message and on to its other spans.
    shared = with_excerpts(with_excerpts(train.key.to_numpy(), [train, test]), [train, test])
    show("The official split", runs)
    show("Without texts shared with training", [run[~run.key.isin(shared)] for run in runs])


def folds(rows: pd.DataFrame, count: int) -> np.ndarray:
    return split_by_sentence(rows.key.to_numpy(), np.zeros(len(rows)), [1 / count] * count)


def fiqa(arguments) -> None:
    rows = table("fiqa/headlines:train", "fiqa/posts:train")
    parts = folds(rows, 5)
    runs = []
    for fold in range(5):
        runs.append(predicted(arguments, "fiqa", fold, rows[parts != fold], rows[parts == fold]))
        show("Folds so far", runs)


def ablation(arguments) -> None:
    """The official split parts a sentence's targets, so this uses 3 folds by sentence."""
    rows = table("semeval/headlines:train", "semeval/headlines:test")
    parts, first = folds(rows, 3), None
    for name, variant in VARIANTS.items():
        runs = [
            predicted(arguments, name, fold, rows[parts != fold], rows[parts == fold], variant)
            for fold in range(3)
        ]
        cosines = np.array([scores(run)["wcs"] for run in runs])
        gaps = cosines - (first := cosines if first is None else first)
        every = pd.concat(runs).query("label != 0")
        opposite = every.groupby("key").filter(lambda own: own.label.min() < 0 < own.label.max())
        right = (opposite.label * opposite.prediction > 0).groupby(opposite.key).all()
        show(name, runs)
        print(f"  gap {gaps.mean():+.3f} ± {gaps.std(ddof=1):.3f}", end="; ")
        print(f"both signs right in {right.sum()} of {len(right)} sentences", flush=True)


def step(arguments) -> None:
    """The same second-order episodes in turn, timed by the processor's clock."""
    for corpus in ("semeval/headlines", "fiqa/posts"):
        sides = {
            "text": {"tasks": [{"corpus": corpus}]},
            "text with the target as a pair": {
                "tasks": [{"corpus": corpus, "text_pair": "target"}]
            },
            "ssenm": {"model": "ssenm", "tasks": [{"corpus": corpus}], "mixup_alpha": 0.2},
        }
        recipes = {k: load_recipe(v | {"encoder": arguments.encoder}) for k, v in sides.items()}
        jobs = {name: prepare_job(own, read_tasks(own, None)) for name, own in recipes.items()}
        learners = {k: Learner(job.model, job.plan.learner, 2**40) for k, job in jobs.items()}
        seconds = {name: [] for name in jobs}
        for step in range(1, 8):
            for name, job in jobs.items():
                task, learner = job.plan.tasks[0], learners[name]
                sums, started = learner.layout.zeros(blocks_for([task.head])), time.process_time()
                learner.add_gradients([(task, job.plan.sampler.episodes(step)[0])], sums)
                seconds[name].append(time.process_time() - started)
        ours = sum(seconds.pop("ssenm")[2:])  # the first ones grow the heap
        for name, own in seconds.items():
            print(f"{corpus}: SSENM costs {ours / sum(own[2:]):.2f} times {name}")

    model, tokens = jobs["ssenm"].model.eval(), task.rows.tokens.take(np.arange(100))
    with torch.no_grad():
        words = Words.of(model.encoder(tokens), tokens)
    nodes, neighbours = map(torch.tensor, words.edges())
    raw = (words.firsts[nodes] * words.firsts[neighbours]).sum(1)
    for name, products in (("raw", raw), ("scaled", raw / model.encoder.width**0.5)):
        loops = segment_softmax(products, nodes, len(words.rows))[: len(words.rows)]
        print(f"The self-loop's mean weight, with {name} products: {loops.mean():.3f}")


if __name__ == "__main__":
    runs = {"headlines": semeval, "microblogs": semeval, "fiqa": fiqa, "ablation": ablation}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("what", choices=[*runs, "step"])
    parser.add_argument("--output", type=Path, default=Path("runs/ssenm"))
    parser.add_argument("--encoder", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--precision", default="auto")
    parser.add_argument("--variant", choices=VARIANTS, help="give it an --output of its own")
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    keep_freed_memory()
    runs.get(arguments.what, step)(arguments)
