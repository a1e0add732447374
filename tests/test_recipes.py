"""Recipes, and the tasks that they select."""

from pathlib import Path

import numpy as np
import pytest
import transformers
from conftest import made_up_rows
from hypothesis import given
from hypothesis import strategies as st

import raymeta
from raymeta.data.inputs import open_input
from raymeta.data.leaks import row_hashes, split_by_sentence
from raymeta.data.rows import read_rows
from raymeta.data.selection import select
from raymeta.data.tasks import _cached_tokens
from raymeta.errors import RaymetaError
from raymeta.settings.recipe import load_recipe
from raymeta.settings.source import Reading

ROOT = Path(__file__).parent.parent
TASK = "tasks: [{path: rows.csv}]\n"


@pytest.fixture
def write(tmp_path, encoder):
    made_up_rows(20).to_csv(tmp_path / "rows.csv", index=False)

    def write(text, encoding="utf-8"):
        (tmp_path / "recipe.yaml").write_bytes(text.encode(encoding))
        return tmp_path / "recipe.yaml"

    return write


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_a_recipe_as_people_type_it(write, encoding):
    text = "# café\r\ninner: {lr: 5e-5}\r\nvalidation:\r\ntasks: [{path: rows.csv, label: no}]\r\n"
    path = write(text, encoding)
    recipe = load_recipe(path, ["outer.steps=1e3", "tasks.0.text=2024"])
    assert (recipe.inner.lr, recipe.outer.steps, recipe.validation) == (5e-5, 1000, [])
    task = recipe.tasks[0]
    assert (task.path, task.label, task.text) == (path.parent / "rows.csv", "no", "2024")


@pytest.mark.parametrize(
    "path",
    [*(p for p in ROOT.glob("jobs/*.yaml") if p.stem != "runtime-env"), "quickstart", "finance"],
    ids=str,
)
def test_the_shipped_recipes_are_valid(path):
    assert load_recipe(path, ["outer.epochs=5"]).outer.steps is None


LAUGHS = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (TASK + "inner: {step: 3}", "inner: unknown key 'step'. Did you mean 'steps'"),
        (TASK + "inner: {steps: many}", "inner.steps is 'many': it should be a valid integer"),
        (TASK + "inner: {lr: true}", "inner.lr is True: it should be a number"),
        (TASK + "inner: {lr: .nan}", "inner.lr is nan"),
        (TASK + "workers: 0", "workers is 0: .*, or it should be 'auto'"),
        (TASK + "algorithm: mamal", "'maml', 'fomaml', 'reptile'"),
        (TASK + "outer: {steps: 1, epochs: 1}", "steps or epochs, not both"),
        (TASK + "seed: 1\nseed: 2", "line 3: found duplicate key"),
        (TASK + "inner:\n\tlr: 1", "line 3.*Indent with spaces"),
        (TASK + "encoder: ./nowhere", "Cannot load the encoder './nowhere'"),
        (TASK + "validation: [{path: rows.csv}]", "Every row of task 'rows' is also held out"),
        ("seed: 1", "tasks: this key is required"),
        ("- a", "should hold keys and values"),
        ("tasks: [{name: a}]", "exactly one of corpus, path and dataset"),
        ("tasks: [{path: gone.csv}]", "There is no file .*gone.csv"),
        ("tasks: [{path: rows.csv, text: body}]", "no column 'body'; it has 'text', 'label'"),
        ("tasks: [{path: rows.csv}, {path: rows.csv}]", "Two tasks are named 'rows'"),
        ("tasks: [{corpus: glue/rtee}]", "Did you mean 'glue/rte'"),
        ("tasks: " + "[" * 5000, "nested past the limit"),
        ("tasks: &a [*a]", "with aliases written out"),
        (LAUGHS, "with aliases written out"),
        ("#" * 1_000_001, "limit of 1,000,000 bytes"),
    ],
    ids=lambda value: value[-30:],
)
def test_a_mistake_gets_its_cause_before_anything_starts(write, tmp_path, text, message):
    with pytest.raises(RaymetaError, match=message):
        raymeta.train(write(text), output=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_a_task_too_small_for_its_episode_is_named(write, tmp_path, encoder):
    with pytest.raises(RaymetaError, match=r"'rows' has 20 rows, but inner.steps=30 needs 31"):
        raymeta.train(
            write(TASK), [f"encoder={encoder}", "inner.steps=30"], output=tmp_path / "run"
        )


@pytest.fixture
def grouped(tmp_path):
    table = made_up_rows(42).assign(ticker=[*np.repeat(["A", "B", "C", "D"], 10), "tiny", ""])
    table.loc[1, "ticker"] = "a "
    table.loc[0, "text"] = table.text[39].upper() + "!"
    table.to_csv(tmp_path / "posts.csv", index=False)
    return {"path": tmp_path / "posts.csv", "group_by": "ticker"}


def test_groups_become_tasks_with_one_head_and_are_held_out_whole(grouped):
    selection = select(load_recipe({"tasks": [grouped | {"validation_groups": ["d"]}]}), None)
    found = [(part.name, len(part.places), part.held_out, part.dropped) for part in selection.parts]
    assert found == [
        ("posts/A", 9, False, 1),
        ("posts/B", 10, False, 0),
        ("posts/C", 10, False, 0),
        ("posts/D", 10, True, 0),
    ]
    assert [head.labels for head in selection.heads] == [("down", "up")]


def test_a_share_of_the_groups_can_be_held_out(grouped):
    selection = select(load_recipe({"tasks": [grouped | {"validation_groups": 0.4}]}), None)
    assert 1 <= sum(part.held_out for part in selection.parts) <= 2


def test_excluded_rows_need_no_labels(tmp_path):
    made_up_rows(20).to_csv(tmp_path / "rows.csv", index=False)
    made_up_rows(5)[["text"]].to_json(tmp_path / "later.jsonl", orient="records", lines=True)
    recipe = {
        "tasks": [{"path": tmp_path / "rows.csv"}],
        "exclude": [{"path": tmp_path / "later.jsonl"}],
    }
    (part,) = select(load_recipe(recipe), None).parts
    assert (part.dropped, list(part.places)) == (5, list(range(5, 20)))


def test_check_reports_rows_overlaps_and_cost(grouped, encoder):
    report = raymeta.check({"encoder": encoder, "tasks": [grouped], "outer": {"steps": 7}})
    assert "posts/B: 10 of 42 rows, read as 2 classes: down (5), up (5)" in report
    assert "posts/A and posts/D share 1 texts" in report
    assert "for 7 steps" in report and "GB of memory" in report
    assert "duplicates: 1 rows repeat an earlier text; 1 texts have" in raymeta.check(
        grouped["path"]
    )


def test_hashes_ignore_form_but_not_content_and_never_change():
    same = row_hashes(["Q1 profit's up & rising", "q1 PROFIT 's up &amp; rising http://t.co/x"])
    different = row_hashes(["Q1 up", "Q2 up", "利润上升", "利润下降", "🙂", "🙁"])
    assert list(same) == [12735803168145367339] * 2  # saved models depend on it
    assert len(set(different)) == 6
    assert row_hashes(["a"], ["bc"]) == row_hashes(["bc"], ["a"]) != row_hashes(["ab"], ["c"])


@given(st.lists(st.tuples(st.integers(0, 30), st.integers(0, 2)), min_size=1))
def test_a_split_keeps_each_sentence_on_one_side(rows):
    sentences, labels = np.array(rows).T
    parts = split_by_sentence(sentences, labels, (0.6, 0.2, 0.2))
    assert len(set(zip(sentences, parts, strict=True))) == len(set(sentences))
    assert set(parts) <= {0, 1, 2}


def test_texts_are_tokenised_once_and_cuts_are_counted(encoder, monkeypatch):
    tokenizer = transformers.AutoTokenizer.from_pretrained(encoder)
    texts = ["the " * 6, "the " * 7, "[SEP]"]
    rows = read_rows(open_input({"text": texts, "label": ["a", "b", "a"]}, Reading(), None))
    first, cut = _cached_tokens(tokenizer, rows, 8)
    assert list(cut) == [False, True, False]
    assert list(first.take(np.array([2])).ids).count(tokenizer.sep_token_id) == 1
    assert len(_cached_tokens(tokenizer, rows, 9)[0].ids) > len(first.ids)
    monkeypatch.setattr(np, "save", lambda *_: pytest.fail("tokenised twice"))
    again, _ = _cached_tokens(tokenizer, rows, 8)
    assert isinstance(again.ids.base, np.memmap) and np.array_equal(again.ids, first.ids)
