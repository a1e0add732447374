"""What earlier versions stored. Never write these files again: add a folder for a new format."""

import json
import shutil
from pathlib import Path

import pytest
import ray.cloudpickle
import sine
import torch

import raymeta
from raymeta.meta.blocks import BlockLayout
from raymeta.runs.checkpoints import CheckpointStore

VERSIONS = sorted((Path(__file__).parent / "stored").iterdir())
KINDS = ["text", "ssenm", "stock", "module"]
TEXTS = ["The firm rose today.", "Profit fell again as the bank gained"]
pytestmark = pytest.mark.parametrize("folder", VERSIONS, ids=lambda folder: folder.name)


def predictions(folder, kind):
    if kind == "module":
        model = raymeta.load_module(folder / kind, sine.Curve())
        return model([torch.tensor([[-1.0], [2.0]])])[:, 0].tolist()
    model = raymeta.load(folder / kind)
    if kind == "stock":
        return model.predict_table(folder / "posts.csv", prices=folder / "prices.csv").p_up.tolist()
    if kind == "ssenm":
        return model.predict(zip(TEXTS, ["firm", "bank"], strict=True))
    return model.predict_table(TEXTS).p_up.tolist()


def expected(folder, kind):
    return pytest.approx(json.loads((folder / "expected.json").read_text())[kind], abs=1e-4)


@pytest.mark.parametrize("kind", KINDS)
def test_a_model_gives_the_same_predictions(folder, kind):
    assert predictions(folder, kind) == expected(folder, kind)


def test_a_checkpoint_gives_the_same_predictions(folder, tmp_path):
    predictor = raymeta.load(folder / "text")
    model, layout = predictor.bundle.model, BlockLayout(predictor.bundle.model)
    _, state = CheckpointStore(
        shutil.copytree(folder / "checkpoints", tmp_path / "c"), layout, 1
    ).latest()
    layout.attach(model, {block: state[f"weights/{block}"] for block in layout.shapes})
    assert predictor.predict_table(TEXTS).p_up.tolist() == expected(folder, "text")


@pytest.mark.slow
def test_a_run_resumes_to_the_same_model(folder, tmp_path):
    shutil.copytree(folder / "module", tmp_path / "module", ignore=shutil.ignore_patterns("model"))
    settings = {"outer": {"steps": 2, "lr": 1e-2}, "workers": 1}
    ray.cloudpickle.register_pickle_by_value(sine)  # the actors cannot import it
    torch.manual_seed(0)
    output = tmp_path / "module"
    raymeta.train_module(sine.Curve(), [sine.Waves()], settings, output=output, resume=True)
    assert predictions(tmp_path, "module") == expected(folder, "module")
