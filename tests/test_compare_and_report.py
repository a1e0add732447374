import json
import re
from dataclasses import replace
from html.parser import HTMLParser
from pathlib import Path

import pandas as pd
import pytest
from conftest import made_up_rows, run_cli
from scipy import stats

import raymeta
from raymeta.comparing.cells import run_cell
from raymeta.comparing.methods import HeldOut
from raymeta.comparing.summary import read_results
from raymeta.errors import RaymetaError
from raymeta.models.text import TextModel
from raymeta.workflows import comparison

HOSTILE = "<script>alert(1)</script> $a^$"
ROWS = made_up_rows(120).assign(
    text=lambda rows: rows.text + " <img src=x>",
    label=lambda rows: rows.label.replace("up", HOSTILE),
)
QUICK = {"sizes": [8, "25%"], "seeds": [3, 2], "baselines": ["majority", "probe"]}


@pytest.fixture(scope="module")
def folder(encoder, tmp_path_factory):
    path = tmp_path_factory.mktemp("comparison")
    raymeta.compare(encoder, ROWS, output=path, **QUICK)
    return path


def page(path):
    """Its tags with their attributes, and its text."""
    tags, texts, parser = [], [], HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.append((tag, dict(attributes)))
    parser.handle_data = texts.append
    parser.feed(Path(path).read_text())
    assert all(own["src"].startswith("data:image/png") for tag, own in tags if "src" in own)
    assert not {"script", "link", "a"} & {tag for tag, _ in tags}
    return [tag for tag, _ in tags], texts


def test_the_summary_has_means_and_paired_intervals(folder, encoder):
    results = pd.DataFrame(read_results(folder)).query("rows == 8").sort_values("seed")
    ours, probe = (results[results.method == name].accuracy for name in (encoder, "probe"))
    summary = pd.read_csv(folder / "summary.csv").set_index(["rows", "method"])
    assert summary.draws.tolist() == [3, 3, 3, 2, 2, 2]
    row = summary.loc[8, "probe"]
    assert row.accuracy == pytest.approx(probe.mean())
    interval = stats.ttest_rel(probe, ours).confidence_interval()
    assert (row.accuracy_gap_low, row.accuracy_gap_high) == pytest.approx(tuple(interval))
    assert summary.loc[8, "majority"].accuracy == 0.5
    assert (folder / "curve.png").read_bytes().startswith(b"\x89PNG")


def test_a_cell_scores_the_same_whatever_ran_before_it(encoder, tmp_path, monkeypatch):
    def scores(name):
        options = QUICK | {"sizes": [8], "seeds": 2, "baselines": ["probe", "finetune"]}
        raymeta.compare(encoder, ROWS, output=tmp_path / name, **options)
        return [own["calibration_error"] for own in read_results(tmp_path / name)]

    read, features = [], TextModel.features
    monkeypatch.setattr(TextModel, "features", lambda *a: read.append(len(a[1])) or features(*a))
    together = scores("together")
    assert read.count(max(read)) == 4  # the model's encoder, the probe's, and two fine-tuned
    monkeypatch.setattr(
        comparison,
        "run_cell",
        lambda bench, cell: run_cell(replace(bench, test=HeldOut(bench.test.rows)), cell),
    )
    assert scores("apart") == together


def test_resuming_runs_only_what_is_missing(folder, encoder):
    before = read_results(folder)
    more = QUICK | {"sizes": [8], "seeds": 1, "baselines": ["finetune"]}
    raymeta.compare(encoder, ROWS, output=folder, resume=True, **more)
    *same, added = read_results(folder)
    assert same == before and added["method"] == "finetune"
    with pytest.raises(RaymetaError, match="other settings or data"):
        raymeta.compare(encoder, ROWS[:100], output=folder, resume=True, **QUICK)


def test_rows_that_a_model_has_seen_are_not_tested_on(encoder, tmp_path):
    test = made_up_rows(30, seed=4)
    raymeta.load(encoder).adapt(test[:10]).save(tmp_path / "model")
    data = pd.concat([made_up_rows(20), test])
    options = {"test": test, "sizes": ["all"], "seeds": 1, "baselines": []}
    found = raymeta.compare(tmp_path / "model", data, output=tmp_path / "out", **options)
    assert json.loads((tmp_path / "out/comparison.json").read_text())["test_rows"] == 20
    assert found.summary.rows.tolist() == [20]


def test_scores_are_compared_and_reported_too(encoder, tmp_path):
    rows = made_up_rows(60).assign(label=lambda rows: (rows.label == "up") + rows.index / 600)
    found = raymeta.compare(encoder, rows, output=tmp_path, **QUICK)
    assert found.metrics == ["r2", "pearson"] and "majority" in str(found)
    assert "The largest first." in page(raymeta.report(tmp_path))[1]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sizes": [5000]}, "from 2 to 84"),
        ({"sizes": ["many"]}, "counts, shares or all"),
        ({"sizes": [8], "seeds": [1, 2]}, "one for each"),
        ({"baselines": ["setfitt"]}, "Did you mean 'setfit'"),
        ({"test": ROWS}, "test rows are the training rows"),
    ],
)
def test_a_wrong_comparison_is_refused(encoder, tmp_path, options, message):
    with pytest.raises(RaymetaError, match=message):
        raymeta.compare(encoder, ROWS, output=tmp_path, **options)
    assert not list(tmp_path.iterdir())


def test_a_report_is_self_contained_and_users_text_stays_text(folder):
    tags, texts = page(raymeta.report(folder))
    assert tags.count("img") == 2 and tags.count("table") == 3
    assert HOSTILE in texts and any(text.endswith("<img src=x>") for text in texts)


def test_a_models_report_counts_its_answers(encoder, tmp_path):
    model, new = raymeta.load(encoder).adapt(made_up_rows(12)), made_up_rows(50, seed=1)
    model.save(tmp_path)
    texts = [text for text in page(raymeta.report(tmp_path, new))[1] if text.strip()]
    start = texts.index("true \\ predicted") + 3
    counts = pd.crosstab(new.label, model.predict(new))
    assert texts[start : start + 3] == ["down", *map(str, counts.loc["down"])]
    with pytest.raises(RaymetaError, match=r"ends in \.html"):
        raymeta.report(tmp_path, output=tmp_path / "raymeta.json")


@pytest.mark.slow
def test_the_command_with_setfit_on_workers_agrees_with_one_process(folder, encoder, tmp_path):
    ROWS.to_csv(tmp_path / "rows.csv", index=False)
    line = ["compare", encoder, "rows.csv", "--sizes=8", "--seeds=2", "--workers=2", "--output=out"]
    result = run_cli(*line, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert re.findall(r"^ +8 +(\w+) ", result.stdout, re.MULTILINE)[-2:] == ["finetune", "setfit"]

    def scores(path):
        results = pd.DataFrame(read_results(path)).query("rows == 8 and seed < 2 and order < 3")
        return results.sort_values(["order", "seed"]).accuracy.tolist()

    assert scores(tmp_path / "out") == scores(folder)
