"""Whole runs on real actors. One private Ray serves the whole file."""

import json
import os
import shutil
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import ray
import sine
import torch
from conftest import made_up_rows
from filelock import FileLock
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn

import raymeta
from raymeta.cluster.connection import connected
from raymeta.errors import DivergedError, RaymetaError
from raymeta.meta.update import Schedule
from raymeta.runs import checkpoints
from raymeta.settings.recipe import load_recipe

SAVING = ["checkpoints.every_steps=3", "checkpoints.keep=4"]


@pytest.fixture(scope="module", autouse=True)
def private_ray():
    for module in (sine, sys.modules[__name__]):
        ray.cloudpickle.register_pickle_by_value(module)
    with connected():
        yield


@pytest.fixture(scope="module")
def run(recipe, tmp_path_factory):
    return raymeta.train(recipe, SAVING, output=tmp_path_factory.mktemp("unbroken"))


@pytest.fixture
def broken(run, tmp_path):
    """The run as it would be had it died in step 8, after its checkpoint of step 6."""
    path = Path(shutil.copytree(run.path, tmp_path / "broken"))
    shutil.rmtree(path / "model")
    shutil.rmtree(path / "best")
    shutil.rmtree(path / "checkpoints/step-00000004", ignore_errors=True)
    (path / "checkpoints/step-00000008").rename(path / "checkpoints/.partial-0-step-00000008")
    lines = (path / "metrics.jsonl").read_text()
    (path / "metrics.jsonl").write_text(lines[:-20])
    return path


def test_the_run_folder_holds_what_the_docs_say(run, recipe):
    assert load_recipe(run.path / "recipe.yaml") == load_recipe(recipe, SAVING)
    assert [record["step"] for record in run.metrics] == list(range(1, 9))
    assert [record["step"] for record in run.metrics if "validation" in record] == [4, 8]
    assert 0 <= run.metrics[-1]["validation"]["held"]["score"] <= 1
    tags = EventAccumulator(str(run.path / "tensorboard")).Reload().Tags()["scalars"]
    assert {"loss", "task_loss/moves", "task_loss/pairs", "validation_score/held"} <= set(tags)
    assert json.loads((run.path / "run.json").read_text())["training_rows"]["moves"]["rows"] == 80
    stored = [*(run.path / "model").rglob("*.*"), *(run.path / "checkpoints").rglob("*.*")]
    assert {path.suffix for path in stored} <= {".json", ".safetensors"}


@pytest.mark.parametrize("setting", ["workers=1", "workers=3", "transport=collective"])
def test_any_workers_and_transport_give_the_same_losses(run, recipe, tmp_path, setting):
    other = raymeta.train(recipe, [setting], output=tmp_path)
    assert other.losses == pytest.approx(run.losses, abs=1e-4)
    assert other.metrics[-1]["score"] == pytest.approx(run.metrics[-1]["score"], abs=1e-4)


def test_a_validation_that_was_cut_short_is_made_up_for(run, recipe, tmp_path):
    path = Path(shutil.copytree(run.path, tmp_path / "cut"))
    *earlier, last = run.metrics
    del last["validation"], last["score"]
    (path / "metrics.jsonl").write_text("".join(f"{json.dumps(r)}\n" for r in [*earlier, last]))
    assert raymeta.train(recipe, output=path, resume=True).metrics == run.metrics


def test_a_resumed_run_repeats_an_unbroken_one_past_a_damaged_checkpoint(
    run, recipe, broken, caplog
):
    with (broken / "checkpoints/step-00000006/state.safetensors").open("r+b") as file:
        file.seek(-8, os.SEEK_END)
        file.write(b"damaged!")
    resumed = raymeta.train(recipe, SAVING, output=broken, resume=True)
    assert "step-00000006 is damaged" in caplog.text
    assert resumed.losses == run.losses
    weights = "model/encoder/model.safetensors"
    assert (broken / weights).read_bytes() == (run.path / weights).read_bytes()
    assert not list(broken.rglob(".partial*"))


def test_resuming_with_other_settings_or_data_is_refused(recipe, broken, tmp_path):
    with pytest.raises(RaymetaError, match=r"inner.lr was 0.01 and is now 0.5"):
        raymeta.train(recipe, ["inner.lr=0.5"], output=broken, resume=True)
    made_up_rows(80, seed=9).to_csv(tmp_path / "moves.csv", index=False)
    with pytest.raises(RaymetaError, match=r"moves.fingerprint"):
        raymeta.train(recipe, [f"tasks.0.path={tmp_path}/moves.csv"], output=broken, resume=True)


def test_a_second_run_on_one_folder_is_refused(recipe, broken):
    with FileLock(broken / ".lock"), pytest.raises(RaymetaError, match="Another run"):
        raymeta.train(recipe, output=broken, resume=True)


@pytest.mark.parametrize("resume", [False, True])
def test_a_folder_that_holds_something_is_never_overwritten(recipe, tmp_path, resume):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(RaymetaError, match="never overwritten"):
        raymeta.train(recipe, output=tmp_path, resume=resume)
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]


def test_a_run_that_cannot_start_leaves_its_folder_free(recipe, tmp_path):
    with pytest.raises(RaymetaError, match="GPU"):
        raymeta.train(
            recipe, ["gpus_per_worker=1", "workers=99", "outer.tasks_per_step=99"], output=tmp_path
        )
    assert not list(tmp_path.iterdir())


def test_a_full_disk_leaves_earlier_checkpoints_whole(recipe, broken, monkeypatch):
    def full(state, path):
        path.write_bytes(b"half")
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(checkpoints, "save_file", full)
    with pytest.raises(RaymetaError, match=r"No space left.*--resume"):
        raymeta.train(recipe, ["workers=1"], output=broken, resume=True)
    names = sorted(path.name for path in (broken / "checkpoints").iterdir())
    assert names == ["step-00000003", "step-00000006"]


def test_a_run_knows_its_rows_and_its_heads(run, recipe):
    model = raymeta.load(run)
    assert model.evaluate(recipe.parent / "moves.csv", head="moves")["seen_rows"] == 80
    assert model.evaluate(recipe.parent / "held.csv", head="moves")["seen_rows"] == 0
    with pytest.raises(RaymetaError, match=r"'moves', 'pairs'.*--head"):
        model.predict(["sales rose"])
    adapted = model.adapt(made_up_rows(6, seed=5))
    assert adapted.evaluate(recipe.parent / "moves.csv")["seen_rows"] == 80


def test_a_runs_report_scores_each_task_before_and_after_adapting(run, tmp_path):
    page = Path(raymeta.report(run, output=tmp_path / "run.html")).read_text()
    assert page.count("<img") == 2 and "Confusion matrix: held" in page
    assert page.count("its trained head") == 2 and page.count("a constant guess") == 1


def test_learned_rates_move_and_are_saved_with_the_model(recipe, tmp_path):
    run = raymeta.train(recipe, ["inner.learn_lr=true", "workers=1"], output=tmp_path)
    model = raymeta.Predictor(replace(raymeta.load(run).bundle, bare=None))
    factors = model.bundle.model.inner_rates.log_factors
    assert len(factors) == 2 and factors.abs().max() > 0.03  # further than outer.lr would go
    model.adapt(made_up_rows(12, seed=5)).save(tmp_path / "adapted")
    assert torch.equal(
        raymeta.load(tmp_path / "adapted").bundle.model.inner_rates.log_factors, factors
    )


def sine_error(tmp_path, algorithm="maml", steps=300, lr=1e-2):
    """Mean squared error on new waves after 5 steps."""
    torch.manual_seed(0)
    settings = {
        "algorithm": algorithm,
        "inner": {"lr": 0.01, "steps": 5, "batch_size": 10},
        "outer": {"lr": lr, "steps": steps, "tasks_per_step": 4},
    }
    run = raymeta.train_module(sine.Curve(), [sine.Waves()], settings, output=tmp_path / algorithm)
    model, rng, errors = raymeta.load_module(run, sine.Curve()), np.random.default_rng(1), []
    for _ in range(100):
        *support, query = sine.Waves().sample(rng, [10] * 5 + [100])
        adapted = raymeta.adapt_module(model, support, lr=0.01)
        errors.append(adapted.loss(adapted(query), query).item())
    return np.mean(errors)


LEARNED = 1.0


def test_maml_beats_multitask_on_sine_waves(tmp_path):
    maml, multitask = sine_error(tmp_path), sine_error(tmp_path, "multitask")
    print(f"MAML {maml:.3f}, multi-task {multitask:.3f}")
    assert maml < LEARNED and maml < multitask / 2


@pytest.mark.slow
@pytest.mark.parametrize("sign", [0, -1])
def test_the_learning_test_fails_with_no_outer_rate_or_a_flipped_sign(tmp_path, monkeypatch, sign):
    rate = Schedule.rate
    monkeypatch.setattr(Schedule, "rate", lambda *arguments: sign * rate(*arguments))
    try:
        error = sine_error(tmp_path)
    except DivergedError:
        error = np.inf
    assert not error < LEARNED


class Tied(sine.Curve):
    def __init__(self):
        super().__init__()
        self.twin = nn.Linear(40, 40)
        self.twin.weight = self.net[2].weight

    def forward(self, batch):
        return self.net[2:](self.twin(self.net[:2](batch[0])))


class Poisoned(sine.Waves):
    name = "poisoned"

    def sample(self, rng, sizes):
        return [(x, y * torch.nan) for x, y in super().sample(rng, sizes)]


class Fatal(sine.Waves):
    """Kills the first actor that samples it."""

    def __init__(self, marker):
        self.marker = marker

    def sample(self, rng, sizes):
        if not self.marker.exists():
            self.marker.touch()
            os._exit(1)
        return super().sample(rng, sizes)


SHORT = {"inner": {"lr": 0.01}, "outer": {"lr": 0.01, "steps": 6}, "workers": 1}


def test_tied_weights_stay_tied_and_a_dead_actor_changes_nothing(tmp_path):
    model = Tied()
    calm = raymeta.train_module(model, [sine.Waves()], SHORT, output=tmp_path / "calm")
    trained = raymeta.load_module(calm, model)
    adapted = raymeta.adapt_module(
        trained, sine.Waves().sample(np.random.default_rng(0), [5]), 0.01
    )
    assert adapted.twin.weight is adapted.net[2].weight
    assert not torch.equal(adapted.twin.weight, trained.twin.weight)
    assert not torch.equal(trained.twin.weight, model.twin.weight)

    hit = raymeta.train_module(model, [Fatal(tmp_path / "died")], SHORT, output=tmp_path / "hit")
    assert (tmp_path / "died").exists() and hit.losses == calm.losses


def test_nan_never_reaches_the_weights_and_the_task_is_named(tmp_path, caplog):
    rare = Poisoned()
    rare.size = 5000
    settings = SHORT | {"outer": {"lr": 0.01, "steps": 50, "tasks_per_step": 2}}
    with pytest.raises(DivergedError, match=r"'poisoned'.*inner.lr"):
        raymeta.train_module(sine.Curve(), [sine.Waves(), rare], settings, output=tmp_path)
    assert "left out an episode of 'poisoned'" in caplog.text
    saved = max(tmp_path.glob("checkpoints/*/state.safetensors"))
    assert all(value.isfinite().all() for value in checkpoints.load_file(saved).values())


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
def test_a_run_on_a_gpu_learns(recipe, tmp_path):
    overrides = ["gpus_per_worker=1", "workers=1", "outer.steps=100"]
    losses = raymeta.train(recipe, overrides, output=tmp_path).losses
    assert np.mean(losses[-20:]) < np.mean(losses[:20])
