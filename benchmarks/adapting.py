"""Adapt each MODEL to draws of PhraseBank's training rows, and score it. Needs RAYMETA_DATA."""

import argparse
import time

import numpy as np

import raymeta


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", metavar="MODEL")
    parser.add_argument("--rows", type=int, default=291)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--split", default="dev", help="choose settings on dev; report test")
    arguments = parser.parse_args()
    for name in arguments.models:
        model, results = raymeta.load(name), []
        for seed in range(arguments.seeds):
            started = time.perf_counter()
            adapted = model.adapt("phrasebank", rows=arguments.rows, seed=seed)
            seconds = time.perf_counter() - started
            scores = adapted.evaluate("phrasebank", split=arguments.split)
            results.append((100 * scores["accuracy"], 100 * scores["macro_f1"], seconds))
            print(f"  seed {seed}: {scores}", flush=True)
        figures = zip(np.mean(results, 0), np.std(results, 0, ddof=len(results) > 1), strict=True)
        accuracy, macro_f1, took = (f"{mean:.1f} ± {spread:.1f}" for mean, spread in figures)
        print(f"{name}: accuracy {accuracy}, macro-F1 {macro_f1}, {took} s to adapt")


if __name__ == "__main__":
    main()
