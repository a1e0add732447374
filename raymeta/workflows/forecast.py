"""The time and memory that a recipe should take on this machine."""

import time
from datetime import timedelta

import numpy as np
import torch

from raymeta.cluster.assignment import assign
from raymeta.cluster.placement import graph_budget_bytes, place, this_machine
from raymeta.meta.blocks import blocks_for
from raymeta.meta.learner import Learner
from raymeta.settings.recipe import Recipe
from raymeta.workflows.planning import Job

_PROCESS_BYTES = 600_000_000  # Python, torch and transformers
_STEPS_SAMPLED = 50


def forecast(recipe: Recipe, job: Job) -> str:
    """Times one typical episode as a worker would run it, and scales by the tokens planned."""
    plan, placement = job.plan, place(recipe, this_machine(), fixed=True)
    model = job.model.to("cuda" if placement.gpus else "cpu")
    learner = Learner(model, plan.learner, graph_budget_bytes(placement))
    steps = plan.schedule.steps
    sampled = [plan.sampler.episodes(step + 1) for step in range(min(steps, _STEPS_SAMPLED))]
    episodes = sorted((episode for step in sampled for episode in step), key=lambda e: e.cost)

    typical = episodes[len(episodes) // 2]
    task = plan.tasks[typical.task]
    sums = learner.layout.zeros(blocks_for([task.head]), learner.inner.device)
    threads = torch.get_num_threads()
    torch.set_num_threads(placement.threads)
    try:
        for _ in range(3 if learner.lanes else 2):  # the first runs compile kernels, and record
            started = time.perf_counter()
            learner.add_gradients([(task, typical)], sums)
            seconds = time.perf_counter() - started
    finally:
        torch.set_num_threads(threads)
    step_cost = np.mean(
        [
            max(sum(episode.cost for episode in share) for share in assign(step, placement.workers))
            for step in sampled
        ]
    )
    sharing = 1 / min(1, placement.cpus)  # workers that take turns on one core
    total = timedelta(seconds=round(steps * step_cost / typical.cost * seconds * sharing))

    weights = sum(flat.nbytes for flat in learner.weights.values())
    largest = episodes[-1]
    batches = plan.tasks[largest.task].sample(np.random.default_rng(largest.key), largest.sizes)
    worker = _PROCESS_BYTES + 4 * weights + learner.episode_bytes(batches)
    memory = placement.workers * worker + 2 * _PROCESS_BYTES + 6 * weights
    return (
        f"Expect about {total} for {steps:,} steps on {placement.workers} worker(s), start-up and "
        f"validation aside, and about {memory / 1e9:.1f} GB of memory ({worker / 1e9:.1f} GB a "
        "worker)."
    )
