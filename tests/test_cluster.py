"""A real head with its job server and token, and nodes that come and go."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
from conftest import run_cli
from processes import isolated, steps_done, training, wait_for
from ray._private.state import GlobalState
from ray.cluster_utils import Cluster
from ray.core.generated import autoscaler_pb2

from raymeta.cluster import connection
from raymeta.cluster.placement import Node, place
from raymeta.runs.folder import Run
from raymeta.settings.recipe import Training
from raymeta.settings.yaml_files import read_yaml, write_yaml

ROOT = Path(__file__).parent.parent
LONG = "outer.steps=150"


def on_a_cluster(test):
    return pytest.mark.slow(isolated(test))


@pytest.fixture(scope="module")
def cluster():
    """A head that runs no episodes, and one worker node."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
        head = {"num_cpus": 0, "include_dashboard": True, "dashboard_host": "127.0.0.1"}
        cluster = Cluster(True, head_node_args=head, enable_token_auth=True)
        try:
            cluster.add_node(num_cpus=1)
            patch.setenv("RAY_ADDRESS", cluster.address)
            patch.setenv("RAY_API_SERVER_ADDRESS", f"http://{cluster.webui_url}")
            yield cluster
        finally:
            cluster.shutdown()


@pytest.fixture(scope="module")
def calm(cluster, recipe, tmp_path_factory):
    output = tmp_path_factory.mktemp("calm")
    result = run_cli("train", recipe, LONG, "--output", output)
    assert result.returncode == 0, result.stderr
    return Run(output).losses


@pytest.fixture
def project(recipe, encoder, tmp_path):
    """A checkout with a user's recipe, rows and encoder in it."""
    folder = tmp_path / "project"
    for name in ("raymeta", "jobs"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copy(ROOT / ".gitignore", folder)
    shutil.copytree(recipe.parent, folder / "mine")
    shutil.copytree(encoder, folder / "mine/encoder")
    write_yaml(read_yaml(recipe) | {"encoder": "encoder"}, folder / "mine/recipe.yaml")
    return folder


def busy_on(node):
    """Whether one of the node's actors has spent time on episodes."""
    for child in psutil.Process(node.all_processes["raylet"][0].process.pid).children(True):
        with suppress(psutil.Error):
            if re.match(r"ray::(Worker.gradients|Member.compute)", " ".join(child.cmdline())):
                return True
    return False


@on_a_cluster
@pytest.mark.parametrize("transport", ["object_store", "collective"])
def test_a_node_joins_without_the_files_and_then_another_goes(
    cluster, recipe, project, tmp_path, transport
):
    (first,), output, endless = cluster.worker_nodes, tmp_path / "run", "outer.steps=20000"
    settings = [endless, "workers=auto", f"transport={transport}", "checkpoints.every_steps=20"]
    with training(project / "mine/recipe.yaml", output, *settings) as process:
        shutil.rmtree(project / "mine")
        second = cluster.add_node(num_cpus=1)
        wait_for(lambda: busy_on(second), process)
        cluster.remove_node(first, allow_graceful=False)
        enough = steps_done(output) + 10
        wait_for(lambda: steps_done(output) >= enough, process)
        process.terminate()
        printed, errors = process.communicate()
    assert not printed and "\x1b" not in errors
    assert "room for 2 worker(s)" in errors and "Starting another" in errors, errors
    with training(recipe, tmp_path / "calm", endless) as process:
        wait_for(lambda: steps_done(tmp_path / "calm") >= enough, process)
    calm = Run(tmp_path / "calm").losses[:enough]
    assert Run(output).losses[:enough] == pytest.approx(calm, abs=1e-4)


def submit(project, *arguments, flags=(), env=None):
    """The README's line, with other arguments for raymeta."""
    text = (ROOT / "README.md").read_text().replace("\\\n", "")
    line = re.search(r"^(ray job submit) (.*? -m raymeta) ", text, re.MULTILINE)
    words = [*line[1].split(), *flags, *shlex.split(line[2]), *map(str, arguments)]
    result = subprocess.run(
        words, cwd=project, env=env, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    )
    return result.returncode, result.stdout


@on_a_cluster
def test_a_job_that_is_stopped_resumes_in_the_next(cluster, calm, project, tmp_path):
    line = ["train", "mine/recipe.yaml", LONG, "--output", tmp_path / "run"]
    assert submit(project, *line, flags=["--no-wait", "--submission-id=stopped"])[0] == 0
    wait_for(lambda: steps_done(tmp_path / "run") >= 2)
    subprocess.run(["ray", "job", "stop", "stopped"], check=True, capture_output=True)
    done = steps_done(tmp_path / "run")
    status, logs = submit(project, *line, "--resume")
    assert status == 0 and f"Resuming after step {done} of 150" in logs, logs
    assert "step 150 of 150" in logs and "\r" not in logs
    assert Run(tmp_path / "run").losses == calm


@on_a_cluster
def test_a_job_that_cannot_work_fails(cluster, project):
    status, logs = submit(project, "train", "mine/recipe.yaml", "--output", "runs/mine")
    assert status != 0 and "which Ray deletes" in logs and "Traceback" not in logs
    status, logs = submit(project, "--help", env=os.environ | {"RAY_AUTH_TOKEN": "wrong"})
    assert status != 0 and "uthenticat" in logs


@on_a_cluster
def test_a_sweep_as_a_job_leaves_a_recipe_that_outlasts_it(cluster, project, tmp_path):
    sweep = {"recipe": "recipe.yaml", "trials": 2, "search": {"inner.steps": {"choice": [1, 2]}}}
    write_yaml(sweep, project / "mine/sweep.yaml")
    line = ["tune", "mine/sweep.yaml", "--output", tmp_path / "sweep"]
    status, logs = submit(project, *line)
    assert status != 0 and "can never be placed" in logs, logs
    status, logs = submit(project, *line, "workers=1")
    assert status == 0, logs
    assert "runtime_resources" not in (tmp_path / "sweep/best.yaml").read_text()
    assert run_cli("check", tmp_path / "sweep/best.yaml").returncode == 0


def test_cluster_yaml_passes_rays_check_and_exposes_nothing():
    from ray.autoscaler._private.util import prepare_config, validate_config

    config = prepare_config(json.loads(json.dumps(read_yaml(ROOT / "cluster.yaml"))))
    validate_config(config)
    assert "--dashboard-host=127.0.0.1" in config["head_start_ray_commands"][-1]
    assert "security_group" not in config["provider"]
    nodes = config["available_node_types"]
    assert all("IamInstanceProfile" in node["node_config"] for node in nodes.values())
    assert nodes["gpu"]["node_config"]["InstanceMarketOptions"]["MarketType"] == "spot"


def test_an_empty_autoscaling_cluster_is_asked_for_the_gpus_it_can_launch(monkeypatch):
    config = autoscaler_pb2.ClusterConfig()
    for node in read_yaml(ROOT / "cluster.yaml")["available_node_types"].values():
        config.node_group_configs.add(
            resources=node["resources"], max_count=node.get("max_workers", 1)
        )
    monkeypatch.setattr(GlobalState, "get_cluster_config", lambda self: config)
    monkeypatch.setattr(connection, "live_nodes", lambda: [Node(0, 0)])
    settings = Training(outer={"tasks_per_step": 16})
    placement = place(settings, connection.possible_nodes(), fixed=False)
    assert (placement.workers, placement.gpus, placement.cpus) == (8, 1, 8)
