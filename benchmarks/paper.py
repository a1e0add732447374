"""Make the paper's Tables 2 to 5: meta-train, adapt to each corpus, and score its dev rows.

    python benchmarks/paper.py 3 --output runs/paper              the paper's size: days on a CPU
    python benchmarks/paper.py 2 3 4 5 --small --output runs/paper

The tables given together share one meta-training. Needs RAYMETA_DATA. It resumes.
"""

import argparse
from pathlib import Path

import pandas as pd

import raymeta
from raymeta.data.inputs import open_input
from raymeta.data.rows import read_rows
from raymeta.settings.recipe import load_recipe
from raymeta.settings.source import Reading

JOBS = Path(__file__).parent.parent / "jobs"
ALL = 10**9
# Corpus, training rows, metric, and the paper's figures for BERT, MT-DNN and MAML.
TABLES = {
    2: [
        ("glue/mnli", ALL, "accuracy", (84.6, 84.3, 84.0)),
        ("glue/qqp", ALL, "f1", (71.2, 86.9, 87.1)),
        ("glue/sst2", ALL, "accuracy", (93.5, 92.9, 92.7)),
        ("glue/qnli", ALL, "accuracy", (90.5, 90.8, 90.5)),
    ],
    3: [
        ("glue/cola", ALL, "mcc", (52.1, 55.9, 56.9)),
        ("glue/mrpc", ALL, "accuracy", (84.8, 87.2, 87.3)),
        ("glue/stsb", ALL, "pearson", (87.1, 89.6, 89.3)),
        ("glue/rte", ALL, "accuracy", (66.4, 74.4, 78.3)),
    ],
    4: [
        ("snli", 549, "accuracy", (52.5, 81.6, 82.0)),
        ("snli", 5493, "accuracy", (78.1, 84.7, 84.9)),
        ("snli", 54_936, "accuracy", (86.7, 88.0, 88.2)),
        ("snli", ALL, "accuracy", (91.0, 91.1, 91.4)),
        ("scitail", 23, "accuracy", (51.2, 66.4, 77.5)),
        ("scitail", 235, "accuracy", (82.2, 90.9, 89.8)),
        ("scitail", 2359, "accuracy", (90.5, 92.6, 91.6)),
        ("scitail", ALL, "accuracy", (94.3, 94.9, 95.0)),
    ],
    5: [
        ("phrasebank", 29, "accuracy", (None, None, 61.3)),
        ("phrasebank", 290, "accuracy", (None, None, 77.4)),
        ("phrasebank", ALL, "accuracy", (None, None, 86.5)),
    ],
}
SMALL = [
    "encoder=sentence-transformers/all-MiniLM-L6-v2",
    "pooling=mean",
    "temperature=1000",
    "inner.batch_size=8",
    "outer.lr=2e-4",
    "outer.steps=80",
]
SMALL_ROWS, SMALL_TEST_ROWS = 48, 400


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("tables", nargs="+", type=int, choices=list(TABLES))
    parser.add_argument("--output", type=Path, required=True)
    parser.add_argument("--small", action="store_true", help=f"{SMALL}, {SMALL_ROWS} rows at most")
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    recipes = [load_recipe(JOBS / f"table{table}.yaml").resolved() for table in arguments.tables]
    recipe = recipes[0] | {"exclude": [source for own in recipes for source in own["exclude"]]}
    models = {}
    for algorithm in ("maml", "multitask"):
        settings = [f"algorithm={algorithm}", *(SMALL if arguments.small else [])]
        run = raymeta.train(recipe, settings, output=arguments.output / algorithm, resume=True)
        models[algorithm] = str(run.path)
    models["bare"] = load_recipe(recipe, settings).encoder
    for table in arguments.tables:
        lines = {}
        for corpus, wanted, metric, published in TABLES[table]:
            line = scored(models, corpus, wanted, metric, arguments)
            # Where the rows at hand run out, the first line that reaches them stands.
            paper = {"paper's rows": "all" if wanted == ALL else wanted}
            paper |= dict(zip(("BERT", "MT-DNN", "MAML"), published, strict=True))
            lines.setdefault((corpus, line["rows"]), line | paper)
        print(f"Table {table}\n{pd.DataFrame(lines.values()).to_string(index=False)}\n", flush=True)


def scored(
    models: dict[str, str], corpus: str, wanted: int, metric: str, arguments: argparse.Namespace
) -> dict:
    available = len(read_rows(open_input(corpus, Reading(), None)))
    wanted = min(wanted, SMALL_ROWS if arguments.small else ALL)
    name = f"{corpus.replace('/', '-')}-{wanted if wanted < available else 'all'}"
    summary = raymeta.compare(
        list(models.values()),
        corpus,
        sizes=[wanted if wanted < available else "all"],
        seeds=arguments.seeds,
        baselines=[],
        test_split="dev",
        test_rows=SMALL_TEST_ROWS if arguments.small else ALL,
        output=arguments.output / name,
        resume=True,
    ).summary.set_index("method")
    ours = {key: round(100 * summary[metric][model], 1) for key, model in models.items()}
    return {"corpus": corpus, "metric": metric, "rows": summary.rows.iloc[0], **ours}


if __name__ == "__main__":
    main()
