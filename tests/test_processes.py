"""The command as a process: its Ray, its signals, its imports and its memory."""

import json
import os
import re
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
from conftest import command, made_up_rows, run_cli
from processes import (
    assert_all_end,
    assert_only_on_loopback,
    family,
    isolated,
    started,
    training,
    wait_for,
    without_ray_switches,
)

import raymeta
from raymeta.runs.folder import Run

ROOT = Path(__file__).parent.parent
STEPS = "outer.steps=100"


@pytest.fixture(scope="module")
def calm(recipe, tmp_path_factory):
    output = tmp_path_factory.mktemp("calm")
    assert run_cli("train", recipe, STEPS, "--output", output).returncode == 0
    return Run(output).losses


@pytest.mark.slow
@isolated
def test_private_ray_stays_on_loopback_and_ends_with_the_command(recipe, tmp_path):
    settings = ["outer.steps=100000", "transport=collective"]
    with training(recipe, tmp_path, *settings, env=without_ray_switches()) as process:
        members, lines = family(process), []
        assert_only_on_loopback(members)
        for member in members:
            with suppress(psutil.NoSuchProcess):
                lines.append(" ".join(member.cmdline()))
                if "raylet/raylet" in lines[-1]:
                    environment = member.environ()
                    rays_group = os.getpgid(member.pid)
        assert rays_group != process.pid
        os.killpg(process.pid, signal.SIGTERM)  # as `timeout` does
        errors = process.communicate()[1]
    assert not any("dashboard/dashboard.py" in line for line in lines)
    assert environment["RAY_USAGE_STATS_ENABLED"] == "0"
    assert environment["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] == "0"
    assert process.returncode == 128 + signal.SIGTERM
    assert f"saved after step {len(Run(tmp_path).metrics)}." in errors
    assert_all_end(members[1:])


@pytest.mark.slow
def test_private_ray_ends_with_a_command_that_is_killed(recipe, tmp_path):
    with training(recipe, tmp_path, "outer.steps=100000") as process:
        members = psutil.Process(process.pid).children()  # what they started follows in a minute
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()
    assert_all_end(members)


@pytest.mark.slow
def test_ctrl_c_saves_and_the_resumed_run_repeats_an_unbroken_one(recipe, calm, tmp_path):
    with training(recipe, tmp_path, STEPS) as process:
        os.killpg(process.pid, signal.SIGINT)  # as a terminal does
        errors = process.communicate()[1]
    done = len(Run(tmp_path).metrics)
    assert process.returncode == 130 and "Traceback" not in errors
    assert f"saved after step {done}" in errors and done < 100
    assert (tmp_path / f"checkpoints/step-{done:08d}").is_dir()
    assert run_cli("train", recipe, STEPS, "--output", tmp_path, "--resume").returncode == 0
    assert Run(tmp_path).losses == calm


@pytest.mark.slow
def test_a_driver_killed_while_it_writes_a_checkpoint_resumes(recipe, calm, tmp_path):
    with training(recipe, tmp_path, STEPS, "checkpoints.every_steps=1") as process:
        driver = psutil.Process(process.pid)
        while True:
            driver.suspend()
            wait_for(lambda: driver.status() == psutil.STATUS_STOPPED, process)
            if list(tmp_path.glob("checkpoints/.partial-*")):
                break
            driver.resume()
    other = ["workers=1", "transport=collective"]
    result = run_cli("train", recipe, STEPS, *other, "--output", tmp_path, "--resume")
    assert "Resuming after step" in result.stderr
    assert Run(tmp_path).losses == pytest.approx(calm, abs=1e-4)


@pytest.mark.slow
@pytest.mark.skipif(
    sys.platform != "linux" or os.geteuid() != 0, reason="mounts a small file system"
)
def test_a_disk_that_fills_up_gives_one_error_and_whole_checkpoints(recipe, calm, tmp_path):
    disk, kept = tmp_path / "disk", tmp_path / "kept"
    disk.mkdir()
    script = (
        'mount -t tmpfs -o size=1m tmpfs disk && "$@"; status=$?; cp -r disk kept; exit $status'
    )
    saving = ["checkpoints.every_steps=2", "checkpoints.keep=50"]
    line = command("train", recipe, STEPS, *saving, "--output", disk)
    result = subprocess.run(
        ["unshare", "--mount", "sh", "-c", script, "-", *line],
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 1 and "Traceback" not in result.stderr
    assert re.search(r"No space left.*--resume", result.stderr), result.stderr
    result = run_cli("train", recipe, STEPS, "--output", kept, "--resume")
    assert "Resuming after step" in result.stderr and "damaged" not in result.stderr
    assert Run(kept).losses == calm


@pytest.mark.slow
@isolated
def test_adapt_on_three_workers_agrees_with_adapt_here(encoder, tmp_path):
    rows, new = made_up_rows(100), made_up_rows(20, seed=1)
    rows.to_csv(tmp_path / "rows.csv", index=False)
    line = ["adapt", encoder, tmp_path / "rows.csv", "--workers", "3", "--output"]
    result = run_cli(*line, tmp_path / "model")
    assert result.returncode == 0 and "step 40 of 40" in result.stderr, result.stderr
    here = raymeta.load(encoder).adapt(rows).predict_table(new)
    there = raymeta.load(tmp_path / "model").predict_table(new)
    assert there.p_up.tolist() == pytest.approx(here.p_up.tolist(), abs=1e-4)


@pytest.mark.slow
@isolated
def test_adapt_on_workers_stays_on_loopback_and_stops_with_a_true_status(encoder, tmp_path):
    made_up_rows(19_000).to_csv(tmp_path / "rows.csv", index=False)
    line = ["adapt", encoder, tmp_path / "rows.csv", "--workers=2", "--output", tmp_path / "model"]
    with started(*line, env=without_ray_switches()) as process:
        assert any("Fine-tuning: step" in text for text in iter(process.stderr.readline, ""))
        assert_only_on_loopback(family(process))
        os.killpg(process.pid, signal.SIGINT)
        errors = process.communicate()[1]
    assert process.returncode == 130 and "Traceback" not in errors, errors
    assert not (tmp_path / "model").exists()


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's limit on a process's data")
@pytest.mark.parametrize("name", ["cell.csv", "line.jsonl", "whole.json", "huge.yaml", "bomb.yaml"])
def test_input_past_a_limit_is_refused_under_a_memory_cap(tmp_path, name):
    with (tmp_path / name).open("w") as file:
        if name == "bomb.yaml":
            file.write("a0: &a0 [x]\n")
            file.writelines(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(60))
        else:
            file.write(("text,label\n" if name == "cell.csv" else '{"text": "') + "x" * 20_000_000)
            file.truncate(4 * 10**9)  # sparse, so it takes no room
    capped = ["sh", "-c", 'ulimit -d 1000000 && exec "$@"', "-", *command("check", tmp_path / name)]
    result = subprocess.run(capped, capture_output=True, text=True)
    assert result.returncode == 1 and re.fullmatch(r"Error: .*limit.*\n", result.stderr)


def test_an_error_is_one_line_without_a_traceback(tmp_path):
    result = run_cli("train", "quickstart", "inner.step=2", "--output", tmp_path)
    assert (result.returncode, result.stdout) == (1, "")
    assert result.stderr.endswith("Did you mean 'steps'?\n") and result.stderr.count("\n") == 1


@pytest.mark.parametrize(
    ("modules", "unwanted"),
    [
        ("raymeta.cli, raymeta.workflows.training", "torch pandas ray"),
        ("raymeta.meta.plan, raymeta.meta.finetune, raymeta.models.saving", "ray ruamel datasets"),
        ("raymeta.workflows.checking, raymeta.workflows.jobs", "torch ray"),
        ("raymeta.predicting.predictor", "ray"),
        ("raymeta.cluster.collective, raymeta.models.text, raymeta.data.text_task", "pandas"),
    ],
)
def test_what_each_layer_imports(modules, unwanted):
    code = f"import sys, {modules}; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not set(unwanted.split()) & set(loaded)


@pytest.mark.slow
def test_a_wheel_runs_the_quickstart_outside_the_checkout(tmp_path):
    build = [sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, ROOT]
    subprocess.run(build, check=True)
    (wheel,) = tmp_path.glob("*.whl")
    site = tmp_path / "site"
    install = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-index", "--target", site]
    subprocess.run([*install, wheel], check=True)
    outside = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(site)}, "check": True}
    run_cli("train", "quickstart", "outer.steps=2", "--output", "run", **outside)
    assert str(site) in (tmp_path / "run/recipe.yaml").read_text()
    result = run_cli("evaluate", "run", site / "raymeta/bundled/news.csv", "--json", **outside)
    assert json.loads(result.stdout)["seen_rows"] == 54
    assert result.stderr.endswith("of these rows.\n")  # no library has its say at exit
