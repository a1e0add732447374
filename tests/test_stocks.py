import json

import numpy as np
import pandas as pd
import pytest
import torch
from conftest import assert_gradient_matches_finite_differences, run_cli
from hypothesis import given, settings
from hypothesis import strategies as st
from markets import made_up_market, made_up_stock

import raymeta
from raymeta import RaymetaError
from raymeta.meta.algorithms import ALGORITHMS
from raymeta.meta.blocks import blocks_for
from raymeta.meta.inner import SeededBatch
from raymeta.meta.learner import Learner
from raymeta.settings.recipe import load_recipe
from raymeta.workflows.jobs import prepare_job, read_tasks
from raymeta.workflows.stock_reporting import walk_forward

TINY = "google/bert_uncased_L-2_H-128_A-2"


@pytest.fixture(scope="module")
def stock():
    return made_up_stock(140)


@pytest.fixture(scope="module")
def adapted(encoder, stock):
    return raymeta.load(encoder).adapt(stock[0], prices=stock[1][:100])


@pytest.fixture(scope="module")
def market_recipe(encoder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("market")
    for name, table in zip(("posts", "prices"), made_up_market(3, 60), strict=True):
        table.to_csv(folder / f"{name}.csv", index=False)
    files = {"path": str(folder / "posts.csv"), "prices": str(folder / "prices.csv")}
    return {
        "model": "stock",
        "encoder": encoder,
        "tasks": [files | {"tickers": ["S0", "S1"]}],
        "validation": [files | {"tickers": ["S2"]}],
        "stock": {"lag": 2, "hidden": 8},
        "inner": {"lr": 0.1, "steps": 2, "batch_size": 3},
        "outer": {"lr": 1e-2, "steps": 4, "tasks_per_step": 2},
        "evaluation": {"times": 2, "episodes": 1},
    }


def job_of(recipe, *overrides):
    recipe = load_recipe(recipe, overrides)
    return prepare_job(recipe, read_tasks(recipe, None))


@settings(max_examples=12)
@given(day=st.integers(0, 38), seed=st.integers(1, 1000), cut=st.booleans())
def test_nothing_after_a_close_changes_its_prediction(adapted, stock, day, seed, cut):
    rng = np.random.default_rng(seed)
    posts, prices = stock[0], stock[1][100:].assign(volume=np.arange(40.0) + 5)
    before = adapted.predict_table(posts, prices=prices)
    close = pd.Timestamp(f"{prices.date.iloc[day]} 16:00", tz="America/New_York")
    known = posts[pd.to_datetime(posts.time, utc=True) < close]
    # Later copies of earlier posts, too, and one at the very close.
    later = close + pd.to_timedelta([0, *rng.integers(0, 10**6, 59)], "s")
    news = known.sample(60, random_state=seed).assign(time=[t.isoformat() for t in later])
    future = prices[day + 1 :].sample(frac=0 if cut else 0.8, random_state=seed)
    numbers = future.columns[2:]
    future[numbers] *= rng.uniform(0.1, 5, future[numbers].shape)
    after = adapted.predict_table(
        pd.concat([news, known]), prices=pd.concat([future, prices[: day + 1]])
    )
    pd.testing.assert_frame_equal(before[: day + 1], after[: day + 1], atol=1e-6)


def test_nothing_after_a_close_changes_its_prediction_in_a_backtest(encoder, stock):
    posts, prices = stock
    start = raymeta.load(encoder).adapt(posts, prices=prices[:8])

    def answers(own):
        table = walk_forward(start, start.open(posts, "all", prices=own).stocks)[0]
        return table.set_index("date").p_up

    other = prices[:45].copy()
    other.loc[29:, "close"] *= np.linspace(1.2, 0.9, 16)
    first, second, last = answers(prices[:45]), answers(other), prices.date[28]
    assert first.index[0] == prices.date[7]
    pd.testing.assert_series_equal(first[:last], second[:last], atol=1e-6)
    assert not np.allclose(first[last:], second[last:])


def test_the_commands(encoder, stock, tmp_path):
    posts, prices = stock
    posts.to_csv(tmp_path / "posts.csv", index=False)
    prices[:40].to_csv(tmp_path / "early.csv", index=False)
    prices[30:80].to_csv(tmp_path / "late.csv", index=False)

    def run(*arguments):
        done = run_cli(*arguments, cwd=tmp_path)
        assert done.returncode == 0, done.stderr
        return done.stdout

    run("adapt", encoder, "posts.csv", "--prices", "early.csv", "--classes", 3, "--output", "model")
    scores = json.loads(run("evaluate", "model", "posts.csv", "--prices", "late.csv", "--json"))
    assert (scores["rows"], scores["seen_rows"], scores["unseen"]["rows"]) == (49, 9, 40)
    table = raymeta.load(tmp_path / "model").predict_table(posts, prices=prices[30:80])
    assert table.date.tolist() == prices.date[30:80].tolist()
    assert list(table.columns[3:]) == ["prediction", "p_down", "p_flat", "p_up"]


def test_a_saved_model_predicts_the_same_and_says_what_it_needs(adapted, encoder, stock, tmp_path):
    posts, prices = stock
    adapted.save(tmp_path / "model")
    again = raymeta.load(tmp_path / "model")
    pd.testing.assert_frame_equal(
        *(m.predict_table(posts, prices=prices) for m in (adapted, again))
    )
    assert not again.evaluate(posts, prices=prices[:100])["edge"]
    page = raymeta.report(tmp_path / "model", posts, prices=prices[:115], cost_bps=7)
    assert "7 basis points" in (tmp_path / "model" / page).read_text()
    for call, message in [
        (lambda: again.predict(posts), "Add --prices"),
        (lambda: again.adapt(posts, prices=prices, classes=3), "cannot change"),
        (lambda: again.evaluate(posts, prices=prices, label="x"), "not for the stock model"),
        (lambda: again.adapt(posts, prices=prices[:3]), "Add days"),
        (lambda: raymeta.load(encoder).predict(posts, prices=prices), "adapt --prices"),
    ]:
        with pytest.raises(RaymetaError, match=message):
            call()


def test_a_frozen_encoder_embeds_each_post_once(adapted, stock, monkeypatch):
    first = adapted.predict(stock[0], prices=stock[1])
    monkeypatch.setattr(adapted.bundle.encoder, "embed", lambda *_: pytest.fail("embedded twice"))
    assert adapted.predict(stock[0], prices=stock[1][:50]) == first[:50]


def test_support_comes_before_query(market_recipe):
    task = job_of(market_recipe).plan.tasks[0]
    for seed in range(30):
        *support, query = task.sample(np.random.default_rng(seed), [5, 5, 4])
        ends = np.concatenate([own.ends for own in support])
        assert len(set(ends)) == 10 and ends.max() < query.ends.min()


@pytest.mark.parametrize("frozen", ["true", "false"])
@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_every_algorithm_gives_a_gradient(market_recipe, algorithm, frozen):
    job = job_of(market_recipe, f"algorithm={algorithm}", f"stock.frozen={frozen}", "mixup_alpha=1")
    learner, plan = Learner(job.model, job.plan.learner, 10**9), job.plan
    episode, sums = plan.sampler.episodes(1)[0], learner.layout.zeros(blocks_for(["move"]))
    assert learner.add_gradients([(plan.tasks[episode.task], episode)], sums)[0] > 0
    grads = learner.layout.views(sums)
    assert grads["cell.weight_hh"].any() and grads["attention.0.weight"].any()
    assert any(name.startswith("encoder.") and own.any() for name, own in grads.items()) == (
        frozen == "false"
    )
    assert 0 <= learner.validate(plan.tasks[-1], plan.validation_episodes[0]).score <= 1


@pytest.mark.parametrize("frozen", ["true", "false"])
def test_the_second_order_gradient_matches_finite_differences(market_recipe, frozen):
    job = job_of(market_recipe, f"stock.frozen={frozen}")
    batches = job.plan.tasks[0].sample(np.random.default_rng(0), [4, 4, 4])
    *support, query = (SeededBatch(batch, seed) for seed, batch in enumerate(batches))
    assert_gradient_matches_finite_differences(job.model.double().train(), support, query)


def test_a_trainable_encoder_copes_with_days_without_posts(encoder, stock):
    posts, prices = stock
    base = raymeta.load(encoder)
    before = {name: own.clone() for name, own in base.bundle.model.state_dict().items()}
    for few in (posts[:3], posts[:0]):
        model = base.adapt(few, prices=prices[:55], frozen=False)
        assert len(model.predict(few, prices=prices[55:60])) == 5
    torch.testing.assert_close(before, dict(base.bundle.model.state_dict()))


@pytest.mark.slow
def test_train_tune_and_compare(market_recipe, tmp_path):
    run = raymeta.train(
        market_recipe, ["workers=2", "inner.learn_lr=true"], output=tmp_path / "run"
    )
    assert "score" in run.metrics[-1]
    files = market_recipe["tasks"][0]
    options = {"prices": files["prices"], "seeds": 2, "output": tmp_path / "compared"}
    summary = raymeta.compare(tmp_path / "run", files["path"], **options).summary
    assert summary.method.tolist()[1:] == ["random", "majority", "arima", "prices", "bare"]
    assert summary.rows.tolist() == [36] * 6  # the days after its training, of 3 stocks
    assert raymeta.compare(tmp_path / "run", files["path"], resume=True, **options).summary.equals(
        summary
    )
    for folder in ("run", "compared"):
        raymeta.report(tmp_path / folder)
    sweep = {"recipe": str(run.path / "recipe.yaml"), "trials": 2}
    found = raymeta.tune(
        sweep | {"search": {"stock.lag": {"choice": [1, 3]}}}, output=tmp_path / "s"
    )
    assert found.trials.score.notna().all()


@pytest.mark.slow
@pytest.mark.parametrize("seed", [0, 1])
def test_it_learns_from_posts_before_the_close_and_not_from_those_after(seed):
    def accuracy(clock):
        posts, prices = made_up_stock(600, seed, clock=clock)
        model = raymeta.load(TINY).adapt(posts, prices=prices[:400])
        return model.evaluate(posts, prices=prices[400:])

    before, after = accuracy("11:00"), accuracy("16:30")
    assert before["accuracy"] > 0.9 and before["edge"]
    assert after["accuracy"] < 0.6 and "no edge was found" in after["verdict"]
