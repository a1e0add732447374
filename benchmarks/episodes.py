"""Speed and memory of second-order episodes on PhraseBank, beside higher and TorchOpt.

    python benchmarks/episodes.py speed     the whole `raymeta train` against each peer
    python benchmarks/episodes.py memory    one episode's peak, against higher's
    python benchmarks/episodes.py growth    one learner's memory over 300 episodes

Needs RAYMETA_DATA and an idle machine. Every contender runs the same episodes in its own process.
"""

import argparse
import multiprocessing
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch
from peers import PEERS, PaddedClassifier

from raymeta.data.selection import select
from raymeta.meta.devices import keep_freed_memory
from raymeta.meta.learner import Learner
from raymeta.runs.folder import Run
from raymeta.settings.recipe import Recipe, load_recipe
from raymeta.settings.yaml_files import write_yaml
from raymeta.workflows.planning import prepare_text_job


def run_peer(name: str, recipe: Recipe) -> tuple[list[float], int]:
    """Seconds for each outer step, on all cores, and the process's peak memory."""
    plan = prepare_text_job(recipe, select(recipe, None)).plan
    model = PaddedClassifier(recipe.encoder, classes=3)
    outer = torch.optim.Adamax(model.parameters(), recipe.outer.lr)
    seconds = []
    for step in range(1, plan.schedule.steps + 1):
        started = time.perf_counter()
        for episode in plan.sampler.episodes(step):
            batches = plan.tasks[0].sample(np.random.default_rng(episode.key), episode.sizes)
            PEERS[name](model, batches, recipe.inner.lr)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        outer.step()
        outer.zero_grad()
        seconds.append(time.perf_counter() - started)
    return seconds, peak_bytes()


def run_learner(recipe: Recipe) -> tuple[list[int], int]:
    """What an actor does. Its resident memory after each episode, and its peak."""
    keep_freed_memory()
    job = prepare_text_job(recipe, select(recipe, None))
    model, plan = job.model, job.plan
    del job  # it holds the bare encoder too, which stays with the driver
    learner = Learner(model, plan.learner, memory_bytes=0)
    sums, resident = learner.layout.zeros(learner.weights), []
    for step in range(1, plan.schedule.steps + 1):
        for episode in plan.sampler.episodes(step):
            learner.add_gradient(plan.tasks[0], episode, sums)
            resident.append(psutil.Process().memory_info().rss)
    return resident, peak_bytes()


def peak_bytes() -> int:
    return 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def in_new_process(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def speed(values: dict[str, Any], steps: int) -> None:
    """The first step, in which every contender warms up, is left out of the rates."""
    values = values | {"outer": {"steps": steps, "tasks_per_step": 4}}
    with tempfile.TemporaryDirectory() as folder:
        write_yaml(values, Path(folder, "recipe.yaml"))
        started = time.perf_counter()
        command = ["train", f"{folder}/recipe.yaml", "--output", f"{folder}/run"]
        subprocess.run([sys.executable, "-m", "raymeta", *command], check=True)
        walls = {"raymeta": time.perf_counter() - started}
        seconds = {"raymeta": [record["seconds"] for record in Run(Path(folder, "run")).metrics]}
    for name in PEERS:
        started = time.perf_counter()
        seconds[name] = in_new_process(run_peer, name, load_recipe(values))[0]
        walls[name] = time.perf_counter() - started
    rates = {name: 4 / np.mean(own[1:]) for name, own in seconds.items()}
    for name, rate in rates.items():
        print(f"{name:<9} {rate:.3f} episodes a second; {walls[name]:.0f} s from start to exit")
    steady = rates["raymeta"] / max(rates[name] for name in PEERS)
    whole = min(walls[name] for name in PEERS) / walls["raymeta"]
    print(f"Against the faster peer: {steady:.2f} times a step, {whole:.2f} from start to exit")


def memory(values: dict[str, Any]) -> None:
    values = values | {"outer": {"steps": 1, "tasks_per_step": 1}}
    theirs = in_new_process(run_peer, "higher", load_recipe(values))[1]
    print(f"higher: {theirs / 1e9:.2f} GB")
    for recompute in ("false", "true"):
        ours = in_new_process(run_learner, load_recipe(values, [f"inner.recompute={recompute}"]))[1]
        print(f"raymeta, recompute {recompute}: {ours / 1e9:.2f} GB, {ours / theirs:.0%} of higher")


def growth(values: dict[str, Any]) -> None:
    resident, _ = run_learner(load_recipe(values | {"outer": {"steps": 300, "tasks_per_step": 1}}))
    for start in range(0, 300, 50):
        most = max(resident[start : start + 50])
        print(f"episodes {start + 1} to {start + 50}: at most {most / 1e6:.0f} MB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measure", choices=["speed", "memory", "growth"])
    parser.add_argument("--encoder", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--steps", type=int, default=4, help="outer steps of 4 episodes, for speed")
    arguments = parser.parse_args()
    values = {"encoder": arguments.encoder, "tasks": [{"corpus": "phrasebank"}], "workers": 2}
    if arguments.measure == "speed":
        speed(values, arguments.steps)
    else:
        {"memory": memory, "growth": growth}[arguments.measure](values)


if __name__ == "__main__":
    main()
