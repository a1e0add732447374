"""The command as a process: its Ray, its signals, its imports and its memory."""

import ipaddress
import json
import os
import re
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
from conftest import command, run_cli

from raymeta.runs.folder import Run

ROOT = Path(__file__).parent.parent
isolated = pytest.mark.skipif(
    not set(psutil.net_if_addrs()) <= {"lo"},
    reason="needs a network namespace with only a loopback device",
)


def start_training(recipe, output, *overrides, env=None):
    """Returns once two steps are done."""
    process = subprocess.Popen(
        command("train", recipe, *overrides, "--output", output),
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        env=env,
    )
    deadline = time.monotonic() + 180
    while not ((output / "metrics.jsonl").exists() and len(Run(output).metrics) >= 2):
        if process.poll() is not None or time.monotonic() > deadline:
            process.kill()
            pytest.fail(process.communicate()[1])
        time.sleep(0.05)
    return process


@pytest.mark.slow
@isolated
def test_private_ray_stays_on_loopback_and_ends_with_the_command(recipe, tmp_path):
    plain = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
    process = start_training(recipe, tmp_path, "outer.steps=100000", env=plain)
    children = psutil.Process(process.pid).children(recursive=True)
    try:
        listening, lines = [], []
        for child in [psutil.Process(process.pid), *children]:
            with suppress(psutil.NoSuchProcess):
                lines.append(" ".join(child.cmdline()))
                listening += [c.laddr.ip for c in child.net_connections() if c.status == "LISTEN"]
                if "raylet/raylet" in lines[-1]:
                    environment = child.environ()
    finally:
        process.terminate()
        process.communicate()
    assert listening
    assert all(ipaddress.ip_address(ip.removeprefix("::ffff:")).is_loopback for ip in listening)
    assert not any("dashboard/dashboard.py" in line for line in lines)
    assert environment["RAY_USAGE_STATS_ENABLED"] == "0"
    assert environment["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] == "0"
    assert process.returncode == 128 + signal.SIGTERM
    alive = psutil.wait_procs(children, timeout=15)[1]
    assert all(child.status() == psutil.STATUS_ZOMBIE for child in alive)


@pytest.mark.slow
def test_ctrl_c_saves_and_the_resumed_run_repeats_an_unbroken_one(recipe, tmp_path):
    stopped, whole, steps = tmp_path / "stopped", tmp_path / "whole", "outer.steps=60"
    process = start_training(recipe, stopped, steps)
    os.killpg(process.pid, signal.SIGINT)  # as a terminal does
    errors = process.communicate()[1]
    done = len(Run(stopped).metrics)
    assert process.returncode == 130 and "Traceback" not in errors
    assert f"saved after step {done}" in errors and done < 60
    assert (stopped / f"checkpoints/step-{done:08d}").is_dir()
    assert run_cli("train", recipe, steps, "--output", stopped, "--resume").returncode == 0
    assert run_cli("train", recipe, steps, "--output", whole).returncode == 0
    assert Run(stopped).losses == Run(whole).losses


@pytest.mark.slow
@isolated
def test_it_joins_the_cluster_at_ray_address(recipe, tmp_path):
    from ray.cluster_utils import Cluster

    cluster = Cluster(True, head_node_args={"num_cpus": 6, "include_dashboard": False})
    try:
        env = os.environ | {"RAY_ADDRESS": cluster.address}
        result = run_cli("train", recipe, "outer.steps=2", "--output", tmp_path, env=env)
    finally:
        cluster.shutdown()
    assert result.returncode == 0, result.stderr
    assert "Workers: 2, with 3 thread(s) each" in result.stderr


def test_an_error_is_one_line_without_a_traceback(tmp_path):
    result = run_cli("train", "quickstart", "inner.step=2", "--output", tmp_path)
    assert (result.returncode, result.stdout) == (1, "")
    assert result.stderr.endswith("Did you mean 'steps'?\n") and result.stderr.count("\n") == 1


@pytest.mark.parametrize(
    ("modules", "unwanted"),
    [
        ("raymeta.cli, raymeta.settings.recipe", "torch pandas ray"),
        ("raymeta.meta.plan, raymeta.meta.finetune, raymeta.models.saving", "ray ruamel datasets"),
        ("raymeta.workflows.predictor, raymeta.workflows.checking", "ray"),
    ],
)
def test_what_each_layer_imports(modules, unwanted):
    code = f"import sys, {modules}; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not set(unwanted.split()) & set(loaded)


def test_ray_and_higher_each_have_one_home():
    def importers(name):
        pattern = re.compile(rf"^\s*(import|from) {name}\b", re.MULTILINE)
        return [path for path in ROOT.glob("raymeta/**/*.py") if pattern.search(path.read_text())]

    assert {path.parent.name for path in importers("ray")} == {"cluster"}
    assert [path.name for path in importers("higher")] == ["inner.py"]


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
