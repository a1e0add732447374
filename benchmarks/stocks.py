"""The stock model's figures. Needs RAYMETA_DATA, apart from `made-up`. It resumes.

python benchmarks/stocks.py groups --output runs/stocks    the paper's Tables 7 and 8
python benchmarks/stocks.py all --output runs/stocks       every stock, held out in one fold
python benchmarks/stocks.py made-up --output runs/stocks   where meta-learning can help
"""

import argparse
import itertools
import json
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

import raymeta
from raymeta.comparing.stock_methods import adapted, untrained
from raymeta.comparing.summary import read_results
from raymeta.market.scoring import judge, verdict
from raymeta.market.stocknet import read_stocknet
from raymeta.models.rates import InnerSteps
from raymeta.settings.recipe import load_recipe

ROOT = Path(__file__).parent.parent
ALGORITHMS = ("maml", "multitask")


def trained(recipe, folder: Path, *settings: str) -> str:
    if not (folder / "model").exists():
        raymeta.train(recipe, ["workers=1", *settings], output=folder, resume=True)
    return str(folder)


def answers(models: list[str], tickers: list[str], folder: Path, **options) -> pd.DataFrame:
    """A row for each method, seed and test move."""
    if not (folder / "summary.csv").exists():
        raymeta.compare(models, "stocknet", tickers=tickers, output=folder, resume=True, **options)
    days = pd.DataFrame(json.loads((folder / "test.json").read_text()))
    return pd.concat(
        days.assign(
            method=Path(result["method"]).name,
            seed=result["seed"],
            predicted=list(map(int, result["predicted"])),
        )
        for result in read_results(folder)
    )


def show(title: str, table: pd.DataFrame) -> None:
    print(title)
    for method, own in table.groupby("method", sort=False):
        by_seed = (own.label == own.predicted).groupby(own.seed).mean()
        found = verdict(judge(own.label, own.predicted, own.end, 2))
        size = f"{len(own) // len(by_seed)} moves, {len(by_seed)} seed(s), sd {by_seed.std():.3f}"
        print(f"  {method}: {size}. {found}", flush=True)


def groups(output: Path, seeds: int) -> None:
    for group in ("consumer", "services", "tech", "mixed"):
        recipe, tables = ROOT / "jobs" / f"stocks-{group}.yaml", []
        tickers = load_recipe(recipe).validation[0].tickers
        for seed in range(seeds):
            home = output / f"{group}-{seed}"
            models = [
                trained(recipe, home / name, f"algorithm={name}", f"seed={seed}")
                for name in (ALGORITHMS if group == "mixed" else ALGORITHMS[:1])
            ]
            own = answers(models, tickers, home / "compared", seeds=1, baselines=[])
            tables.append(own.assign(seed=seed))
        others = answers(models[:1], tickers, output / f"{group}-baselines", seeds=seeds)
        show(f"{group}: {tickers[0]}", pd.concat([*tables, others[others.method != "maml"]]))


def every_stock(output: Path, seeds: int) -> None:
    """Four folds, each with a quarter of every sector."""
    tickers, tables = list(read_stocknet(None).sectors), []
    for seed, fold in itertools.product(range(seeds), range(4)):
        held, home = tickers[fold::4], output / f"fold-{fold}-{seed}"
        others = json.dumps([ticker for ticker in tickers if ticker not in held])
        settings = (f"tasks.0.tickers={others}", f"seed={seed}")
        recipe = ROOT / "jobs" / "stocks-all.yaml"
        models = [trained(recipe, home / own, f"algorithm={own}", *settings) for own in ALGORITHMS]
        options = {"baselines": []} if seed else {}
        tables.append(
            answers(models, held, home / "compared", seeds=1, **options).assign(seed=seed)
        )
    show("All stocks", pd.concat(tables))


def made_up(output: Path, seeds: int) -> None:
    """Each start gets the same choice of ways to adapt, made on dev stocks."""
    sys.path.insert(0, str(ROOT / "tests"))
    from markets import made_up_market

    output.mkdir(parents=True, exist_ok=True)
    for name, table in zip(("posts", "prices"), made_up_market(32, 120), strict=True):
        table.to_csv(output / f"{name}.csv", index=False)
    recipe = {
        "model": "stock",
        "encoder": "google/bert_uncased_L-2_H-128_A-2",
        "tasks": [{"path": output / "posts.csv", "prices": output / "prices.csv"}],
        "inner": {"lr": 0.1, "steps": 1, "batch_size": 20},
        "outer": {"lr": 5e-3, "steps": 400},
    }
    dev, test = made_up_market(10, 80, seed=100), made_up_market(20, 80, seed=200)
    ways = [None, *(InnerSteps(lr, n, False) for lr in (0.03, 0.1, 0.3) for n in (1, 3, 10))]

    def accuracy(start, steps, market) -> float:
        start.bundle = replace(start.bundle, inner_steps=steps)
        right = []
        for stock in start.open(market[0], "all", prices=market[1]).stocks:
            fit, later = stock.where(slice(20)), stock.labelled(2).where(slice(20, None))
            right += list(adapted(start, fit, later, 0) == later.timeline.classes(2)[later.days])
        return float(np.mean(right))

    lines = []
    for seed in range(seeds):
        starts = {
            name: raymeta.load(
                trained(
                    recipe, output / f"made-up-{name}-{seed}", f"algorithm={name}", f"seed={seed}"
                )
            )
            for name in ALGORITHMS
        }
        for name, start in (starts | {"bare": untrained(starts["maml"], seed)}).items():
            default = accuracy(start, start.bundle.inner_steps, test)
            best = max(ways, key=lambda way, start=start: accuracy(start, way, dev))
            lines.append({"start": name, "default": default, "tuned": accuracy(start, best, test)})
    print(pd.DataFrame(lines).groupby("start").agg(["mean", "std"]).round(3))


if __name__ == "__main__":
    runs = {"groups": groups, "all": every_stock, "made-up": made_up}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("what", choices=list(runs))
    parser.add_argument("--output", type=Path, required=True)
    parser.add_argument("--seeds", type=int, default=5)
    arguments = parser.parse_args()
    runs[arguments.what](arguments.output.absolute(), arguments.seeds)
