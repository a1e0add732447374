"""Sweeps on real trials, and the checks that come before them."""

import json
import os
import signal
from pathlib import Path

import pandas as pd
import pytest
from conftest import run_cli
from processes import assert_only_on_loopback, family, isolated, started, steps_done, wait_for

import raymeta
from raymeta.cluster.placement import Node
from raymeta.cluster.search import LedgerSearch, halving
from raymeta.cluster.sweep import trial_placement
from raymeta.errors import RaymetaError
from raymeta.runs.folder import Run
from raymeta.runs.trials import Ledger, Trial
from raymeta.settings.recipe import Training
from raymeta.settings.sweep import load_sweep
from raymeta.settings.yaml_files import write_yaml

ROOT = Path(__file__).parent.parent
RATES = {"outer.lr": {"loguniform": [1e-4, 1e-2]}, "mixup_alpha": {"uniform": [0, 2]}}


def sweep_of(recipe, search, **more):
    return {"recipe": str(recipe), "set": {"workers": 1}, "search": search, **more}


@pytest.mark.slow
def test_a_diverged_trial_ends_alone_and_the_best_recipe_repeats_its_trial(recipe, tmp_path):
    search = RATES | {"inner.lr": {"choice": [1e30, 1e-2]}}
    write_yaml(sweep_of(recipe, search, trials=6), tmp_path / "sweep.yaml")
    result = run_cli("tune", "sweep.yaml", "--output", "sweep", cwd=tmp_path)
    assert result.returncode == 0 and "Traceback" not in result.stderr, result.stderr
    assert result.stdout == f"{tmp_path}/sweep/best.yaml\n"
    trials = pd.read_csv(tmp_path / "sweep/trials.csv")
    assert trials.trial.tolist() == list(range(6))
    diverged = trials.status == "diverged"
    assert diverged.any() and diverged.equals(trials["inner.lr"] == 1e30)
    assert set(trials.status[~diverged]) <= {"finished", "stopped"}
    best = trials.score[trials.status == "finished"].idxmax()
    folder = tmp_path / f"sweep/trials/{best:03d}"
    assert list(folder.glob("tensorboard/*")) and not list(tmp_path.rglob("checkpoints"))
    again = raymeta.train(tmp_path / "sweep/best.yaml", output=tmp_path / "run")
    assert again.losses == pytest.approx(Run(folder).losses, abs=1e-4)
    assert again.metrics[-1]["score"] == pytest.approx(trials.score[best])


@pytest.mark.slow
@pytest.mark.parametrize("transport", ["object_store", "collective"])
def test_a_trial_on_the_last_ones_actors_is_as_on_new_ones(recipe, tmp_path, transport):
    sweep = sweep_of(recipe, RATES, trials=2, concurrent=1, reduction_factor=1)
    raymeta.tune(sweep, ["workers=2", f"transport={transport}"], output=tmp_path / "sweep")
    second = tmp_path / "sweep/trials/001"
    again = raymeta.train(second / "recipe.yaml", output=tmp_path / "run")
    assert again.losses == Run(second).losses


@pytest.mark.slow
def test_values_that_have_been_tried_do_not_run_again(recipe, tmp_path):
    sweep = sweep_of(recipe, {"inner.steps": {"choice": [1]}}, trials=3, concurrent=1)
    raymeta.tune(sweep, output=tmp_path)
    trials = raymeta.tune(sweep, ["trials=5"], output=tmp_path, resume=True).trials
    assert trials.note.tolist() == ["", *["The same as trial 000."] * 4]
    assert trials.score.nunique() == 1 and set(trials.status) == {"finished"}
    assert [own.name for own in tmp_path.glob("trials/00?")] == ["000"]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["reptile", "anil", "r2d2"])
def test_every_algorithm_runs_in_a_sweep_and_its_report_shows_it(recipe, tmp_path, name):
    sweep = sweep_of(recipe, {"algorithm": {"choice": [name]}}, trials=1)
    trials = raymeta.tune(sweep, ["transport=collective"], output=tmp_path).trials
    assert trials[["algorithm", "status"]].values.tolist() == [[name, "finished"]]
    page = Path(raymeta.report(tmp_path)).read_text()
    assert 'alt="algorithm"' in page and "<td>finished</td>" in page


@pytest.mark.slow
@isolated
def test_an_interrupted_sweep_loses_nothing(recipe, tmp_path):
    sweep = sweep_of(recipe, RATES, trials=4, reduction_factor=1)
    write_yaml(sweep, tmp_path / "sweep.yaml")
    output = tmp_path / "sweep"
    line = ["tune", tmp_path / "sweep.yaml", "outer.steps=150", "--output", output]

    def active():
        return [trial for trial in output.glob("trials/00?") if 0 < steps_done(trial) < 150]

    with started(*line) as process:
        wait_for(lambda: len(active()) >= 2, process)  # two at once
        assert_only_on_loopback(family(process))
        wait_for(lambda: steps_done(output / "trials/002") >= 2, process)
        os.killpg(process.pid, signal.SIGINT)
        errors = process.communicate()[1]
    assert process.returncode == 130 and "--resume" in errors and "Traceback" not in errors
    before = json.loads((output / "trials.json").read_text())
    finished = [trial for trial in before if trial["status"] == "finished"]
    done = steps_done(output / "trials/002")
    assert finished and before[2]["status"] == "unfinished"

    refused = run_cli(*line, "inner.steps=1", "--resume")
    assert refused.returncode == 1 and "inner.steps was 2 and is now 1" in refused.stderr
    assert run_cli(*line, "--resume").returncode == 0
    after = json.loads((output / "trials.json").read_text())
    assert [trial["status"] for trial in after] == ["finished"] * 4
    assert all(trial in after for trial in finished) and after[2]["point"] == before[2]["point"]
    assert len({json.dumps(trial["point"]) for trial in after}) == 4
    assert f"Resuming after step {done} " in (output / "trials/002.log").read_text()


@pytest.mark.parametrize(
    ("search", "message"),
    [
        ({"inner.rate": {"uniform": [0, 1]}}, "unknown key 'rate'"),
        ({"inner.steps": {"uniform": [1, 5]}}, "inner.steps is 2.27"),
        ({"inner.lr": {"loguniform": [0, 1]}}, "above 0"),
        ({"inner.lr": {"uniform": [1, 0]}}, "lower end first"),
        ({"inner.lr": {"uniform": [-1, 1]}}, "inner.lr is -1"),
        ({"inner.lr": {"normal": [0, 1]}}, "unknown key 'normal'"),
        ({"algorithm": {"choice": ["maml", "mammal"]}}, "algorithm is 'mammal'"),
        ({"evaluation.seed": {"randint": [0, 9]}}, "same episodes"),
    ],
)
def test_a_wrong_search_is_refused_before_anything_starts(recipe, search, message):
    with pytest.raises(RaymetaError, match=message):
        load_sweep(sweep_of(recipe, search))


def test_a_sweep_that_cannot_run_is_refused_and_leaves_its_folder_free(recipe, tmp_path):
    sweep = sweep_of(recipe, RATES)
    with pytest.raises(RaymetaError, match="held-out tasks"):
        raymeta.tune(sweep, ["validation=[]"], output=tmp_path)
    with pytest.raises(RaymetaError, match="can never be placed"):
        raymeta.tune(sweep, ["workers=9999", "outer.tasks_per_step=9999"], output=tmp_path)
    assert not list(tmp_path.iterdir())


def test_trials_share_the_cores_out():
    nodes = [Node(8, 0), Node(8, 0)]
    assert trial_placement(Training(), nodes, at_once=100).cpus == 1
    assert trial_placement(Training(workers=2), nodes, at_once=2).cpus == 4
    assert trial_placement(Training(), [Node(16, 4)], at_once=9).room([Node(16, 4)]) == 4


def test_a_resumed_search_remembers_the_trials_that_ended(recipe, tmp_path):
    sweep = load_sweep(sweep_of(recipe, {"inner.lr": {"uniform": [0, 1]}}, trials=5))
    ledger = Ledger(tmp_path)
    for number, status in enumerate(["finished", "unfinished", "diverged"]):
        point = {"inner.lr": number / 4}
        ledger.trials.append(Trial(number, point, point, status, [0.9]))
    search = LedgerSearch(sweep, ledger, on_end=print)
    assert search.remaining == 3 and len(search._ot_study.trials) == 3
    assert search.suggest("a") == {"name": "001", "values": {"inner.lr": 0.25}}
    assert search.suggest("b")["name"] == "003"
    scheduler, late = halving(sweep, ledger), type("Late", (), {"trial_id": "c"})
    scheduler.on_trial_add(None, late)
    assert scheduler.on_trial_result(None, late, {"rung": 1, "score": 0.1}) == "STOP"


@pytest.mark.parametrize("path", sorted(ROOT.glob("tuning/*.yaml")), ids=lambda path: path.name)
def test_the_sweeps_in_the_repository_load(path):
    assert "outer.lr" in load_sweep(path).settings.search
