"""How `adapt` chooses, calibrates, and says what to expect."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from conftest import made_up_rows
from hypothesis import given
from hypothesis import strategies as st

import raymeta
from raymeta.batches import Head, TextBatch
from raymeta.expectation import expect
from raymeta.meta import adapting
from raymeta.metrics import calibration_error
from raymeta.models.rates import InnerSteps
from raymeta.models.ridge import fit_ridge
from raymeta.models.text import TextModel
from raymeta.predicting import predictor


@pytest.fixture(scope="module")
def base(encoder):
    return raymeta.load(encoder)


def noisy(count, flipped, seed=0):
    rows = made_up_rows(count, seed)
    flip = np.random.default_rng(seed).random(count) < flipped
    return rows.assign(label=np.where(flip != (rows.label == "up"), "up", "down"))


def method(model):
    return model.bundle.history[-1]["method"]


def test_few_rows_get_a_head_and_many_get_fine_tuning(base):
    assert method(base.adapt(made_up_rows(20))) == "head"
    assert method(base.adapt(made_up_rows(200))) == "finetune"


def test_fine_tuning_that_does_harm_is_not_chosen(base, monkeypatch):
    def ruin(model, rows, *_):
        torch.nn.init.zeros_(model.layer(rows.head).weight)

    monkeypatch.setattr(predictor, "finetune", ruin)
    model = base.adapt(made_up_rows(400))
    assert method(model) == "head" and model.evaluate(made_up_rows(60, 1))["accuracy"] > 0.7


@pytest.mark.parametrize("helpful", [True, False])
def test_learned_steps_are_taken_only_where_they_help(base, monkeypatch, helpful):
    expert = base.adapt(made_up_rows(200, seed=3)).bundle.model
    if helpful:
        monkeypatch.setattr(adapting, "_stepped", lambda *_: expert)
    start = raymeta.Predictor(replace(base.bundle, inner_steps=InnerSteps(50.0, 2, False)))
    assert method(start.adapt(made_up_rows(30))) == ("steps" if helpful else "head")


@pytest.mark.parametrize("trained_is_better", [True, False])
def test_it_goes_back_to_the_bare_encoder_where_that_is_better(base, trained_is_better):
    expert = base.adapt(made_up_rows(200, seed=3)).bundle.model.encoder
    trained, bare = [expert, base.bundle.model.encoder][:: 1 if trained_is_better else -1]
    start = raymeta.Predictor(replace(base.bundle, model=TextModel(trained, []), bare=bare))
    assert start.adapt(made_up_rows(30)).bundle.model.encoder is expert


@pytest.mark.parametrize(("count", "flipped"), [(60, 0.5), (400, 0.2)])
def test_probabilities_and_the_expected_accuracy_hold_on_new_rows(base, count, flipped):
    new, errors, gaps = noisy(500, flipped, seed=1), [], []
    for seed in (0, 2, 4, 6):
        model = base.adapt(noisy(count, flipped, seed))
        table = model.predict_table(new)
        gold = (new.label == "up").to_numpy(int)
        errors.append(calibration_error(gold, table[["p_down", "p_up"]].to_numpy()))
        gaps.append(model.expected["value"] - (table.prediction == new.label).mean())
    assert np.mean(errors) < 0.1 and abs(np.mean(gaps)) < 0.1


def test_repeated_rows_do_not_raise_the_expected_accuracy(base):
    expected = base.adapt(pd.concat([noisy(30, 0.5)] * 4)).expected
    assert expected["rows"] == 30 and expected["low"] < 0.5


def test_a_few_right_answers_are_not_certainty(base):
    texts = ["rose rose rose", "rose rose rose today", "fell fell fell", "fell fell fell again"]
    table = base.adapt({"text": texts, "label": list("aabb")}).predict_table(texts)
    assert table[["p_a", "p_b"]].max(axis=None) < 0.97


def test_labels_whose_names_mean_something_help(base):
    named = {"up": "rose gained beat grew", "down": "fell lost missed shrank"}
    rows, new = made_up_rows(8), made_up_rows(300, seed=1)

    def accuracy(names):
        model = base.adapt(rows.assign(label=rows.label.map(names)))
        return model.evaluate(new.assign(label=new.label.map(names)))["accuracy"]

    assert accuracy(named) >= accuracy({"up": 1, "down": 0})


def test_of_two_priors_the_useful_one_is_followed():
    torch.manual_seed(0)
    features, weight = torch.randn(12, 50), torch.randn(1, 50)
    fit = fit_ridge(features, features @ weight.T, [torch.randn(1, 50), weight / 7])
    torch.testing.assert_close(fit.weight.float(), weight, atol=1e-3, rtol=0)


@given(st.lists(st.integers(0, 30), min_size=3, max_size=60), st.integers(2, 5))
def test_copies_of_a_text_share_a_fold_and_folds_are_even(hashes, count):
    hashes = np.array(hashes)
    rows = TextBatch(None, hashes % 3, None)
    folds = adapting._folds(rows, hashes, count, np.random.default_rng(0))
    pairs = np.unique(np.stack([hashes, folds], 1), axis=0)
    assert len(pairs) == len(set(hashes))
    assert np.ptp(np.bincount(pairs[:, 1], minlength=count)) <= 1


def test_the_interval_is_wilsons():
    found = expect(np.eye(2)[[0] * 10], np.array([0] * 8 + [1] * 2), Head("a", (0, 1)))
    assert (found["low"], found["high"]) == pytest.approx((0.4902, 0.9433), abs=1e-4)
