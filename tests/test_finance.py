"""The bundled `finance` recipe, on the real corpora."""

import numpy as np
import pytest

import raymeta
from raymeta.data.selection import select, split_hashes
from raymeta.errors import RaymetaError
from raymeta.settings.recipe import load_recipe


def test_bins_cut_scores_into_named_classes(tmp_path):
    (tmp_path / "rows.csv").write_text("text,label\na,-0.5\nb,-0.2\nc,0\nd,0.2\ne,0.9\n")
    task = {"path": tmp_path / "rows.csv", "bins": [-0.2, 0.2], "bin_labels": ["low", "mid", "top"]}
    (rows,) = select(load_recipe({"tasks": [task]}), None).tables
    assert [rows.classes[int(value)] for value in rows.values] == [
        "low",
        "mid",
        "mid",
        "top",
        "top",
    ]
    with pytest.raises(RaymetaError, match="one more distinct name"):
        load_recipe({"tasks": [task | {"bin_labels": ["low", "top"]}]})


@pytest.mark.slow
def test_it_sees_no_phrasebank_and_beats_a_probe_from_29_rows(data_dir, tmp_path):
    run = raymeta.train("finance", output=tmp_path / "run")
    assert not np.isin(split_hashes("phrasebank", "all", None), raymeta.load(run).bundle.seen).any()
    options = {"sizes": [29], "seeds": 5, "baselines": ["probe"], "test_split": "dev"}
    summary = raymeta.compare(run, "phrasebank", output=tmp_path / "compared", **options).summary
    ours, probe = summary.macro_f1
    assert ours > probe + 0.1
