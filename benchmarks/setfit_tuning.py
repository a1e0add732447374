"""Choose the SetFit baseline's settings on PhraseBank's dev rows. Needs RAYMETA_DATA."""

from collections import defaultdict
from itertools import product

import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import accuracy_score, f1_score

import raymeta
from raymeta.comparing.setfit_baseline import trained_model
from raymeta.data.inputs import open_input
from raymeta.data.rows import read_rows
from raymeta.settings.source import Reading

DRAWS = 2


def phrasebank(seed: int = 0, **reading):
    return read_rows(open_input("phrasebank", Reading(**reading), None), seed=seed)


def main() -> None:
    bundle, dev = (
        raymeta.load("sentence-transformers/all-MiniLM-L6-v2").bundle,
        phrasebank(split="dev"),
    )
    scores = defaultdict(list)
    for iterations, rate, seed in product([3, 10], [2e-5, 1e-4], range(DRAWS)):
        rows = phrasebank(seed, rows=29)
        body = {"num_iterations": iterations, "body_learning_rate": rate}
        model = trained_model(bundle, rows, rows.values.astype(int), seed, body)
        own, new = (model.encode(part.texts.tolist()) for part in (rows, dev))
        for strength, weights in product([0.1, 1, 10, 100], [None, "balanced"]):
            head = LogisticRegression(C=strength, class_weight=weights).fit(own, rows.values)
            predicted = head.predict(new)
            scores[iterations, rate, strength, weights].append(
                [
                    f1_score(dev.values, predicted, average="macro"),
                    accuracy_score(dev.values, predicted),
                ]
            )
    print("iterations, rate, C, class weights: macro-F1, accuracy")
    for settings in sorted(scores, key=lambda key: -np.mean(scores[key], 0)[0]):
        print(settings, np.mean(scores[settings], 0).round(3))


if __name__ == "__main__":
    main()
