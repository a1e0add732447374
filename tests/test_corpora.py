import dataclasses
import json

import datasets
import numpy as np
import pytest

from raymeta.data import layouts
from raymeta.data.catalogue import CORPORA
from raymeta.data.corpora import read_corpus
from raymeta.data.inputs import open_input
from raymeta.data.rows import read_rows
from raymeta.data.selection import select, split_hashes
from raymeta.errors import RaymetaError
from raymeta.settings.recipe import load_recipe
from raymeta.settings.source import Reading

ROW_COUNTS = {
    "phrasebank/50": {"all": 4846},
    "phrasebank/66": {"all": 4217},
    "phrasebank/75": {"all": 3453},
    "phrasebank/all": {"all": 2264},
    "fiqa/headlines": {"train": 498, "test": 93},
    "fiqa/posts": {"train": 675, "test": 99},
    "semeval/headlines": {"train": 1142, "trial": 14, "test": 491, "test_unscored": 491},
    "semeval/microblogs": {"train": 1700, "trial": 10, "test": 794, "test_unscored": 800},
    "glue/cola": {"train": 8551, "dev": 1043},
    "glue/sst2": {"train": 67349, "dev": 872},
    "glue/mrpc": {"train": 3668, "dev": 408, "test": 1725},
    "glue/stsb": {"train": 5749, "dev": 1500},
    "glue/rte": {"train": 2490, "dev": 277},
    "glue/qnli": {"train": 8999, "dev": 5463},
    "glue/qqp": {"train": 8999, "dev": 1000},
    "glue/mnli": {"train": 8999, "dev": 9815},
    "snli": {"train": 8999, "dev": 9842, "test": 9824},
    "scitail": {"train": 549, "dev": 1304, "test": 2126},
}


def rows_of(name, folder, **reading):
    return read_rows(open_input(name, Reading(**reading), folder))


@pytest.mark.parametrize("name", ROW_COUNTS)
def test_each_corpus_has_its_published_rows(data_dir, name):
    for split, count in ROW_COUNTS[name].items():
        assert len(read_corpus(name, split, data_dir).frame) == count
    rows = rows_of(name, data_dir)
    assert rows.without_label == 0
    assert set(rows.class_counts()) == set(CORPORA[name].labels or ())
    sampled = name in ("glue/qnli", "glue/qqp", "glue/mnli", "snli", "scitail")
    assert rows.provenance()["sample"] == sampled


@pytest.mark.parametrize(
    ("name", "count"), [("glue/mnli", 48), ("snli", 48), ("glue/qqp", 32), ("glue/qnli", 32)]
)
@pytest.mark.parametrize("split", ["train", "dev"])
def test_the_publishers_glue_layout(data_dir, name, count, split):
    rows = rows_of(name, data_dir / "native_layout_samples", split=split)
    assert len(rows) == count and set(rows.class_counts().values()) == {16}
    assert not any(text.startswith("(") for text in [*rows.texts, *rows.pairs])


@pytest.mark.parametrize("name", ["glue_subsets/MNLI", "glue_subsets/QNLI", "snli/train_sample"])
def test_the_held_out_parts_of_samples(data_dir, name):
    assert len(layouts.pairs_by_id(data_dir / name / "dev.json")) == 1000


def test_phrasebanks_split_is_stratified_and_keeps_a_sentence_on_one_side(data_dir):
    sides = {
        split: rows_of("phrasebank", data_dir, split=split) for split in ("train", "dev", "test")
    }
    for share, rows in zip((0.6, 0.2, 0.2), sides.values(), strict=True):
        assert len(rows) / 4846 == pytest.approx(share, abs=0.003)
        assert rows.class_counts()["neutral"] / len(rows) == pytest.approx(0.594, abs=0.003)
    for level in ("50", "66", "75", "all"):
        for split in sides:
            hashes = split_hashes(f"phrasebank/{level}", split, data_dir)
            for side, rows in sides.items():
                assert set(np.isin(hashes, rows.hashes)) == {side == split}


def test_kaggles_phrasebank_is_known_to_be_the_same_sentences(data_dir):
    path = data_dir / "financial_phrasebank/all-data.csv"
    kaggle = rows_of(path, None, columns="label,text")
    assert len(kaggle) == 4846
    assert np.array_equal(kaggle.hashes, split_hashes("phrasebank", "all", data_dir))


def test_the_guard_finds_fiqa_in_semeval(data_dir):
    def shared(fiqa, semeval, *splits):
        ours = np.unique(split_hashes(fiqa, "train", data_dir))
        theirs = np.concatenate([split_hashes(semeval, split, data_dir) for split in splits])
        return np.isin(ours, theirs).sum()

    assert shared("fiqa/headlines", "semeval/headlines", "train", "trial", "test") >= 434
    assert shared("fiqa/headlines", "semeval/headlines", "test") >= 178
    assert shared("fiqa/posts", "semeval/microblogs", "test") >= 184
    recipe = {
        "tasks": [{"corpus": "fiqa/posts"}],
        "exclude": [{"corpus": "semeval/microblogs", "split": "test"}],
    }
    assert select(load_recipe(recipe), data_dir).parts[0].dropped >= 184


def test_a_corpus_comes_from_the_hub_when_the_folder_lacks_it(tmp_path, monkeypatch):
    features = datasets.Features(
        {
            "sentence1": datasets.Value("string"),
            "sentence2": datasets.Value("string"),
            "label": datasets.ClassLabel(names=["not_entailment", "entailment"]),
        }
    )
    hub = tmp_path / "glue"
    (hub / "wnli").mkdir(parents=True)
    splits = {"train": [1, 0], "validation": [0, -1], "test": [-1, -1]}
    for split, labels in splits.items():
        table = {"sentence1": ["a", "b"], "sentence2": ["c", "d"], "label": labels}
        datasets.Dataset.from_dict(table, features).to_parquet(hub / f"wnli/{split}-0.parquet")
    files = [{"split": split, "path": f"wnli/{split}-*"} for split in splits]
    card = {"configs": [{"config_name": "wnli", "data_files": files}]}
    (hub / "README.md").write_text(f"---\n{json.dumps(card)}\n---\n")
    local = dataclasses.replace(CORPORA["glue/wnli"], hub=f"{hub}:wnli")
    monkeypatch.setitem(CORPORA, "glue/wnli", local)

    train = rows_of("glue/wnli", tmp_path)
    assert [train.classes[int(value)] for value in train.values] == ["entailment", "not_entailment"]
    assert list(train.pairs) == ["c", "d"]
    assert rows_of("glue/wnli", tmp_path, split="dev").without_label == 1
    with pytest.raises(RaymetaError, match="none with both a text and a label"):
        rows_of("glue/wnli", tmp_path, split="test")


def test_snlis_own_files_leave_out_rows_without_a_gold_label(tmp_path):
    (tmp_path / "snli_1.0").mkdir()
    lines = [{"sentence1": "a", "sentence2": "b", "gold_label": gold} for gold in ("-", "neutral")]
    (tmp_path / "snli_1.0/snli_1.0_train.jsonl").write_text("\n".join(map(json.dumps, lines)))
    rows = rows_of("snli", tmp_path)
    assert (rows.class_counts(), rows.without_label) == ({"neutral": 1}, 1)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("fiqa/posts", "sites.google.com/view/fiqa, put fiqa2018/task1_post_ABSA_train.json in"),
        ("glue/sst", "Did you mean 'glue/sst2'"),
        ("financial_phrasebank", "Did you mean 'phrasebank'"),
    ],
)
def test_a_missing_corpus_says_what_to_do(tmp_path, name, message):
    with pytest.raises(RaymetaError, match=message):
        rows_of(name, tmp_path)
