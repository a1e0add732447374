import json
import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from conftest import made_up_rows
from typer.testing import CliRunner

import raymeta
from raymeta.cli import app
from raymeta.errors import RaymetaError

UNSEEN = made_up_rows(60, seed=1)


@pytest.fixture(scope="module")
def base(encoder):
    return raymeta.load(encoder)


@pytest.fixture(scope="module")
def model(base):
    return base.adapt(made_up_rows(200))


@pytest.fixture(scope="module")
def folder(model, tmp_path_factory):
    model.save(path := tmp_path_factory.mktemp("model"))
    return path


def test_adapt_learns_and_leaves_the_base_model_unchanged(model, base, encoder):
    scores = model.evaluate(UNSEEN)
    assert scores["accuracy"] > 0.95 and scores["seen_rows"] == 0 and "unseen" not in scores
    fresh = raymeta.load(encoder).bundle.model.state_dict()
    torch.testing.assert_close(base.bundle.model.state_dict(), fresh, rtol=0, atol=0)


@pytest.mark.parametrize("labels", [["NA", "007"], [3, 7], [True, False]])
def test_two_rows_a_class_are_enough_and_labels_keep_their_type(base, labels, tmp_path):
    texts = ["rose rose rose", "rose rose rose today", "fell fell fell", "fell fell fell again"]
    expected = [labels[0], labels[0], labels[1], labels[1]]
    base.adapt({"text": texts, "label": expected}).save(tmp_path)
    predicted = raymeta.load(tmp_path).predict(texts)
    assert predicted == expected and type(predicted[0]) is type(labels[0])


def test_scores_of_pairs_come_back_on_their_scale(base):
    def pairs(rows):
        scores = np.where(rows.label == "up", 104.5, 101.5)
        return rows.assign(text_pair=rows.text, label=scores)

    model = base.adapt(pairs(made_up_rows(200)), kind="scores")
    # Seeds and processors give 0.55 to 0.9; a wrong scale gives less than 0.
    assert model.evaluate(pairs(UNSEEN))["r2"] > 0.4
    assert model.predict([("sales rose 1 2", "sales rose 1 2")])[0] == pytest.approx(104.5, abs=1.4)
    with pytest.raises(RaymetaError, match="--text-pair"):
        model.predict(["sales rose"])


def test_adapting_repeats_for_a_seed(base):
    first, again, other = (
        base.adapt(made_up_rows(120), seed=seed).predict_table(UNSEEN).p_up for seed in (1, 1, 2)
    )
    assert first.equals(again) and not first.equals(other)


def test_predictions_repeat_and_do_not_depend_on_other_rows(model, folder):
    together = model.predict_table(UNSEEN)
    assert together.equals(raymeta.load(folder).predict_table(UNSEEN))
    alone = [model.predict_table([text]).p_up[0] for text in UNSEEN.text]
    assert alone == pytest.approx(list(together.p_up), abs=1e-5)


def test_predict_gives_one_row_for_each_and_keeps_the_other_columns(model):
    table = pd.DataFrame(
        {"id": ["007", "8", "9"], "text": [UNSEEN.text[0], None, UNSEEN.text[1]], "prediction": 1},
        index=[5, 3, 5],
    )
    result = model.predict_table(table)
    assert list(result.columns) == ["id", "text", "prediction.1", "prediction", "p_down", "p_up"]
    assert list(result.index) == [5, 3, 5] and list(result.id) == ["007", "8", "9"]
    assert model.predict(table) == ["up", None, "down"]
    assert model.predict([]) == []


def test_evaluate_scores_with_and_without_rows_it_has_seen(model, folder):
    seen = made_up_rows(10).assign(text=lambda rows: rows.text.str.upper() + " !")
    flipped = UNSEEN.assign(label=UNSEEN.label.map({"up": " DOWN", "down": "Up"}))
    scores = raymeta.load(folder).evaluate(pd.concat([seen, flipped]))
    assert (scores["rows"], scores["seen_rows"], scores["unseen"]["rows"]) == (70, 10, 60)
    assert scores["unseen"]["accuracy"] < 0.05 < scores["accuracy"]
    assert model.evaluate(seen)["unseen"] == {"rows": 0}
    text = made_up_rows(1).text[0].encode()
    assert not any(text in path.read_bytes() for path in folder.rglob("*.*"))


def test_a_label_that_the_model_never_had_is_named(model):
    with pytest.raises(RaymetaError, match=r"never had: 'flat'. It knows 'down', 'up'"):
        model.evaluate(UNSEEN.assign(label="flat"))


def test_a_damaged_or_newer_model_is_refused(folder, tmp_path):
    copy = shutil.copytree(folder, tmp_path / "copy")
    (copy / "top.safetensors").write_bytes(b"cut")
    with pytest.raises(RaymetaError, match="damaged"):
        raymeta.load(copy)
    (copy / "raymeta.json").write_text('{"format_version": 99}')
    with pytest.raises(RaymetaError, match="newer raymeta"):
        raymeta.load(copy)


def test_the_three_commands(encoder, tmp_path, monkeypatch):
    def run(line):
        return CliRunner().invoke(app, line.split(), catch_exceptions=False).stdout

    monkeypatch.chdir(tmp_path)
    made_up_rows(8).set_axis(["body", "topic"], axis=1).to_csv("rows.csv", index=False, sep=";")
    run(f"adapt {encoder} rows.csv --text body --label topic --output model")
    printed = run("predict model rows.csv --text body")
    assert printed.splitlines()[0] == "body,topic,prediction,p_down,p_up"
    run("predict model rows.csv --text body --output out.csv")
    assert (tmp_path / "out.csv").read_text() == printed
    scores = json.loads(run("evaluate model rows.csv --text body --label topic --json"))
    assert scores["rows"] == scores["seen_rows"] == 8
    assert "unseen rows" in run("evaluate model rows.csv --text body --label topic")
    with pytest.raises(RaymetaError, match="never overwritten"):
        run(f"adapt {encoder} rows.csv --output model")
    with pytest.raises(RaymetaError, match="is the input file"):
        run("predict model rows.csv --text body --output rows.csv")


@pytest.mark.slow
def test_the_tiny_encoder_reaches_66_percent_on_phrasebank(data_dir):
    model = raymeta.load("google/bert_uncased_L-2_H-128_A-2").adapt("phrasebank", rows=1500)
    scores = model.evaluate("phrasebank")
    assert scores["accuracy"] >= 0.66 and scores["seen_rows"] == 0
