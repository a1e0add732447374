from collections import Counter

import numpy as np
import pandas as pd
import pytest
from markets import made_up_stock
from sklearn.metrics import f1_score

import raymeta
from raymeta import RaymetaError
from raymeta.market.backtest import backtest, drawdowns
from raymeta.market.dates import read_dates, read_times
from raymeta.market.scoring import judge, verdict
from raymeta.market.selection import select_stocks
from raymeta.market.stocknet import read_stocknet
from raymeta.market.stocks import open_market
from raymeta.settings.recipe import load_recipe
from raymeta.settings.source import Reading


def timeline(posts, prices, **reading):
    (stock,) = open_market(posts, Reading(prices=prices, **reading), None, "all").stocks
    return stock.timeline


def same(first, second):
    for name, value in vars(first).items():
        if np.asarray(value).dtype == float:
            np.testing.assert_allclose(value, getattr(second, name), atol=1e-6)
        else:
            np.testing.assert_array_equal(value, getattr(second, name))


def flat_prices(*dates):
    return pd.DataFrame({"date": dates, "ticker": "A"}).assign(open=9, high=9, low=9, close=9)


@pytest.mark.parametrize(
    ("time", "day"),
    [
        ("2015-03-06T20:59:59Z", "2015-03-06"),
        ("2015-03-06T21:00:00Z", "2015-03-09"),  # at the close, and over a weekend
        ("2015-03-09T19:59:00Z", "2015-03-09"),
        ("2015-03-09T20:30:00Z", "2015-03-10"),  # daylight saving has begun
        ("2015-03-10T04:00:00+09:00", "2015-03-09"),
        ("2015-11-27T12:59:00-05:00", "2015-11-27"),
        ("2015-11-27T14:00:00-05:00", "2015-11-30"),  # a half day
        ("2015-11-30T16:01:00-05:00", None),
        ("2015-03-05T12:00:00-05:00", None),
        ("2015-06-01T12:00:00-05:00", None),  # in a gap of the prices
    ],
)
def test_a_post_goes_to_the_first_close_after_it(time, day):
    prices = flat_prices("2015-03-06", "2015-03-09", "2015-03-10", "2015-11-27", "2015-11-30")
    own = timeline({"time": [time], "ticker": "A", "text": "hello"}, prices)
    assert own.dates[np.diff(own.offsets) > 0].astype(str).tolist() == ([day] if day else [])


def test_another_exchange_has_its_own_close():
    posts = {"time": ["2015-03-06T16:15Z", "2015-03-06T17:00Z"], "text": ["a", "b"]}
    prices = flat_prices("2015-03-06", "2015-03-09")
    own = timeline(posts, prices, exchange_zone="europe/london", close_time="16:30")
    assert own.offsets.tolist() == [0, 1, 2]


@pytest.mark.parametrize(
    "written",
    [
        "2015-03-24T14:30:00Z",
        "2015-03-24 10:30:00-04:00",
        "2015-03-24 14:30 UTC",
        "Tue Mar 24 14:30:00 +0000 2015",
        "Tue, 24 Mar 2015 14:30:00 GMT",
        "24/03/2015 15:30 +0100",
        "3/24/15 10:30 AM EDT",
        "2015-03-24 16:30 GMT+02:00",
        "1427207400",
        1427207400000,
        pd.Timestamp("2015-03-24 23:30", tz="Asia/Tokyo"),
        "2015-03-24 10:30",
        "March 24, 2015 10:30 AM",
    ],
)
def test_every_way_to_write_a_time(written):
    times = read_times(pd.Series([written]), Reading(time_zone="America/New_York"), "posts")
    assert times[0] == pd.Timestamp("2015-03-24T14:30Z")


@pytest.mark.parametrize(
    ("written", "message"),
    [
        (["2015-03-24 10:30"], "--time-zone"),
        (["2015-03-24"], "--time-zone"),
        (["2015-03-24T10:30Z", "2015-03-25 10:30"], "--time-zone"),
        (["03/04/2015 10:30Z", "05/04/2015 10:30Z"], "--date-order"),
        (["13/04/2015 10:30Z", "04/13/2015 10:30Z"], "--date-order"),
        (["10:30Z"], "where a date"),
        (["2015-03-24 10:30 CST"], "where a date"),
        (["yesterday"], "where a date"),
    ],
)
def test_a_doubtful_time_names_its_remedy(written, message):
    with pytest.raises(RaymetaError, match=message):
        read_times(pd.Series(written), Reading(), "posts")


def test_a_column_or_a_flag_settles_the_order_of_a_date():
    def first(written, **reading):
        return str(read_dates(pd.Series(written), Reading(**reading), "prices")[0].date())

    assert (
        first(["03/04/2015", "13/04/2015"]) == first(["3.4.2015"], date_order="dmy") == "2015-04-03"
    )
    assert (
        first(["03/04/2015", "03/13/2015"]) == first(["3/4/15"], date_order="mdy") == "2015-03-04"
    )
    assert first(["2015-03-04 00:00:00+09:00"]) == first([20150304]) == "2015-03-04"


@pytest.mark.parametrize("written", ["2015-03-06", pd.Timestamp("2015-03-06")])
def test_a_post_with_only_a_day_counts_as_after_that_close(written):
    prices = flat_prices("2015-03-06", "2015-03-09")
    own = timeline({"time": [written], "text": "a"}, prices, time_zone="America/New_York")
    assert own.offsets.tolist() == [0, 0, 1]


def test_files_as_people_save_them_give_the_same_timeline(tmp_path):
    posts, prices = made_up_stock(30)
    clean = timeline(posts, prices)
    yahoo = prices.drop(columns="ticker").rename(columns=str.title)
    yahoo = yahoo.assign(**{"Adj Close": yahoo.Close})
    text = yahoo.to_csv(index=False)
    (tmp_path / "export.csv").write_text(f"{text}2019-01-05,null,null,null,null,null\n")
    header, _, rows = text.partition("\n")
    (tmp_path / "yfinance.csv").write_text(
        f"{header.replace('Date', 'Price')}\nTicker{',ACME' * 5}\nDate,,,,,\n{rows}"
    )
    page = yahoo.assign(Date=pd.to_datetime(yahoo.Date).dt.strftime("%b %d, %Y"))[::-1]
    page = page.rename(columns={"Close": "Close*", "Adj Close": "Adj Close**"})
    (tmp_path / "page.csv").write_text(
        f'{page.to_csv(index=False)}"Jan 9, 2019",0.5 Dividend,,,,\n'
    )
    german = prices.assign(date=pd.to_datetime(prices.date).dt.strftime("%d.%m.%Y"))
    german.to_csv(tmp_path / "german.csv", sep=";", decimal=",", index=False)
    prices.assign(date=pd.to_datetime(prices.date)).to_excel(tmp_path / "book.xlsx", index=False)
    prices.assign(date=pd.to_datetime(prices.date)).to_parquet(tmp_path / "typed.parquet")
    for path in [*tmp_path.iterdir(), yahoo.set_index("Date")]:
        same(clean, timeline(posts, path))

    messy = pd.concat([posts, posts[:7]]).sample(frac=1, random_state=0).assign(ticker="$acme ")
    messy.assign(time=pd.to_datetime(messy.time, utc=True)).to_parquet(tmp_path / "posts.parquet")
    same(clean, timeline(tmp_path / "posts.parquet", pd.concat([prices[::-1], prices[:2]])))
    two_columns = posts.assign(date=posts.time.str[:10], time=posts.time.str[11:16])
    same(clean, timeline(two_columns, prices, time_zone="America/New_York"))
    summary = raymeta.check(messy, prices=tmp_path / "export.csv")
    assert "null price rows: 1" in summary and "posts repeated within a day: 7" in summary


@pytest.mark.parametrize("ratio", [2, 7, 0.1])
@pytest.mark.parametrize("adjusted", [False, True])
def test_a_split_is_no_crash(ratio, adjusted):
    posts, prices = made_up_stock(30)
    split = prices.assign(adj_close=prices.close / ratio) if adjusted else prices.copy()
    split.loc[15:, ["open", "high", "low", "close"]] /= ratio
    same(timeline(posts, prices), timeline(posts, split))


def test_a_crash_is_no_split_and_thresholds_are_stocknets():
    prices = flat_prices(*pd.bdate_range("2015-03-02", periods=6))
    prices["close"] = 100 * np.cumprod([1, 0.995, 1.0055, 1.0056, 0.996, 0.5])
    prices["open"] = prices.close.shift(fill_value=100)
    own = timeline({"time": [], "text": []}, prices)
    assert own.classes(2).tolist() == [0, -1, 1, -1, 0, -1]
    assert own.classes(3).tolist() == [0, 1, 2, 1, 0, -1]
    assert own.moves[4] == pytest.approx(-0.5)


def test_prices_that_cannot_be_used_name_the_cause():
    posts, prices = made_up_stock(10)
    two = pd.concat([posts, posts.assign(ticker="B")])
    for own_posts, own_prices, message in [
        (posts, pd.concat([prices, prices[:1].assign(close=1)]), "different prices for 2019-01-02"),
        (posts, prices.drop(columns="close"), "no column 'close'"),
        (posts, prices.assign(close="high"), "column 'close', but 'high' is not a number"),
        (posts, prices.assign(ticker="B"), "the prices of 'B'"),
        (two, prices.drop(columns="ticker"), "no ticker column"),
        (posts.drop(columns="time"), prices, "no column 'time'"),
        (posts, prices[:0], "prices"),
    ]:
        with pytest.raises(RaymetaError, match=message):
            timeline(own_posts, own_prices)


@pytest.mark.parametrize("extra", [{}, {"since": "2019-02-01"}])
def test_no_training_stock_sees_the_validations_dates(tmp_path, extra):
    for ticker in "AB":
        for name, table in zip(("posts", "prices"), made_up_stock(60, 0, ticker), strict=True):
            table.to_csv(tmp_path / f"{name}{ticker}.csv", index=False)
    first, second = ({"path": f"posts{own}.csv", "prices": f"prices{own}.csv"} for own in "AB")
    recipe = {"model": "stock", "tasks": [first], "validation": [second | extra]}
    trained, held = select_stocks(load_recipe(recipe, folder=tmp_path), None).parts
    assert trained.stock.ends.max() <= held.stock.timeline.dates[held.stock.days].min()
    assert len(trained.stock.days) + len(held.stock.days) == 59


def test_intervals_count_days_not_stocks():
    rng = np.random.default_rng(0)
    gold = rng.integers(2, size=40)
    guess = np.where(np.arange(40) < 24, gold, 1 - gold)
    alone = judge(gold, guess, np.arange(40), 2)
    together = judge(*(np.tile(own, 50) for own in (gold, guess, np.arange(40))), 2)
    assert alone == pytest.approx(together) and alone["accuracy"] == 0.6
    assert alone["mcc"] == pytest.approx(np.corrcoef(gold, guess)[0, 1])
    assert alone["macro_f1"] == pytest.approx(f1_score(gold, guess, average="macro"))
    assert "no edge was found" in verdict(together)
    assert judge(gold, gold, np.arange(40), 2)["edge"]
    rising = (np.arange(400) % 4 > 0).astype(int)
    assert not judge(rising, np.ones(400, int), np.arange(400), 2)["edge"]


def test_the_backtest_by_hand():
    rows = {"ticker": "A", "end": [1, 2, 3], "prediction": ["up", "up", "down"]}
    returns = backtest(pd.DataFrame(rows | {"move": [0.1, -0.2, 0.05]}), cost_bps=100)
    assert returns["long and short"].tolist() == pytest.approx([0.09, -0.2, -0.07])
    assert returns["long only"].tolist() == pytest.approx([0.09, -0.2, -0.01])
    assert returns["buy and hold"].tolist() == pytest.approx([0.089, -0.2, 0.05])
    assert drawdowns(returns)["buy and hold"].tolist() == pytest.approx([0, -0.2, -0.16])


@pytest.mark.slow
def test_stocknet_has_its_published_counts(data_dir):
    corpus = read_stocknet(data_dir)
    assert (len(corpus.posts), corpus.posts.ticker.nunique()) == (106_338, 87)
    assert corpus.prices.ticker.nunique() == 88
    assert Counter(corpus.sectors.values())["Basic Materials"] == 10
    (stock,) = open_market("stocknet", Reading(tickers=["aapl"]), data_dir, "test").stocks
    assert len(stock.labelled(2).days) == 46
    assert (
        len(open_market("stocknet", Reading(tickers=["technology"]), data_dir, "dev").stocks) == 10
    )
