"""Train a sweep's best recipe and its starting recipe again, with seeds that the sweep never used.

Both are scored on the test split of the held-out corpora, which the sweep did not read.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np

import raymeta
from raymeta.cluster.connection import connected
from raymeta.settings.recipe import load_recipe


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sweep", type=Path, help="a finished sweep's folder")
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    for name in ("recipe.yaml", "best.yaml"):
        recipe, results = load_recipe(arguments.sweep / name), []
        fresh = [f"validation.{place}.split=test" for place in range(len(recipe.validation))]
        for seed in range(recipe.seed + 1, recipe.seed + 1 + arguments.seeds):
            settings = [*fresh, f"seed={seed}", f"evaluation.seed={seed}", "evaluation.times=1"]
            with tempfile.TemporaryDirectory() as folder:
                last = raymeta.train(recipe.resolved(), settings, output=folder).metrics[-1]
            tasks = {task: result["score"] for task, result in last["validation"].items()}
            results.append({"mean": last["score"], **tasks})
        for key in results[0]:
            scores = [result[key] for result in results]
            print(f"{name} {key}: {np.mean(scores):.3f} ± {np.std(scores, ddof=1):.3f}", flush=True)


if __name__ == "__main__":
    with connected():
        main()
