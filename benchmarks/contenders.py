"""What `speed.py` times. Each of these runs in a process of its own, on all the cores.

The peers are as their docs write them, but "by length" also gets raymeta's allocator setting.
"""

import multiprocessing
import resource
import time
import timeit
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import numpy as np
import psutil
import torch
import transformers
from peers import PEERS, PaddedClassifier

import raymeta
from raymeta.batches import TextBatch
from raymeta.meta.devices import keep_freed_memory
from raymeta.meta.episodes import Episode
from raymeta.meta.learner import Learner
from raymeta.meta.plan import Plan
from raymeta.models.kernels import FastLinear
from raymeta.settings.recipe import Recipe
from raymeta.workflows.jobs import prepare_job, read_tasks

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()


def in_new_process(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def peak_bytes() -> int:
    return 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def _flops(_: int) -> float:
    keep_freed_memory()
    torch.set_num_threads(1)
    layer, rows = FastLinear(384, 1536).requires_grad_(False), torch.randn(1024, 384)
    seconds = np.median(timeit.repeat(lambda: layer(rows), number=30, repeat=20)) / 30
    return 2 * len(rows) * layer.weight.numel() / seconds


def peak_flops(cores: int) -> float:
    """Of the fastest float32 matrix product known here, on a shape that suits it."""
    with multiprocessing.get_context("spawn").Pool(cores) as pool:
        return sum(pool.map(_flops, range(cores), 1))


def step_flops(recipe: Recipe) -> list[int]:
    """In the encoder's linear layers, on real tokens."""
    plan = prepare_job(recipe, read_tasks(recipe, None)).plan
    config = transformers.AutoConfig.from_pretrained(recipe.encoder)
    weights = 12 * config.hidden_size**2 * config.num_hidden_layers
    # Products for a gradient, and for a gradient that is differentiated again.
    products = [9 if recipe.algorithm == "maml" else 3] * recipe.inner.steps + [3]
    return [
        sum(
            2 * weights * count * len(batch.tokens.ids)
            for episode in plan.sampler.episodes(step)
            for count, batch in zip(products, _batches(plan, episode), strict=True)
        )
        for step in range(1, plan.schedule.steps + 1)
    ]


def _batches(plan: Plan, episode: Episode) -> list[TextBatch]:
    return plan.tasks[episode.task].sample(np.random.default_rng(episode.key), episode.sizes)


def peer_steps(name: str, recipe: Recipe) -> tuple[list[float], int]:
    """Seconds for each outer step of the recipe's own episodes, and the peak memory."""
    if name == "by length":
        keep_freed_memory()
    plan = prepare_job(recipe, read_tasks(recipe, None)).plan
    run_episode, groups = PEERS[recipe.algorithm][name]
    encoder = transformers.AutoModel.from_pretrained(recipe.encoder, attn_implementation="eager")
    model = PaddedClassifier(encoder, plan.tasks[0].rows.head.width, groups)
    outer, seconds = torch.optim.Adamax(model.parameters(), recipe.outer.lr), []
    for step in range(1, plan.schedule.steps + 1):
        started = time.perf_counter()
        for episode in plan.sampler.episodes(step):
            run_episode(model, _batches(plan, episode), recipe.inner.lr)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        outer.step()
        outer.zero_grad()
        seconds.append(time.perf_counter() - started)
    return seconds, peak_bytes()


def learner_memory(recipe: Recipe) -> tuple[list[int], int]:
    """What an actor does. Its resident memory after each episode, and its peak."""
    keep_freed_memory(frugal=recipe.inner.recompute is True)
    job = prepare_job(recipe, read_tasks(recipe, None))
    model, plan = job.model, job.plan
    del job  # it holds the bare encoder too, which stays with the driver
    learner = Learner(model, plan.learner, memory_bytes=0)
    sums, resident = learner.layout.zeros(learner.weights), []
    for step in range(1, plan.schedule.steps + 1):
        for episode in plan.sampler.episodes(step):
            learner.add_gradients([(plan.tasks[episode.task], episode)], sums)
            resident.append(psutil.Process().memory_info().rss)
    return resident, peak_bytes()


def predict_seconds(model: str, texts: list[str], peer: str | None) -> float:
    """With the model loaded and warm. The pipeline's head is random, which costs the same."""
    if peer is None:
        run = raymeta.load(model).predict
    else:
        if peer == "by length":
            keep_freed_memory()
        pipeline = transformers.pipeline("text-classification", f"{model}/encoder")

        def run(own: list[str]) -> Any:
            own = sorted(own, key=len) if peer == "by length" else own
            return pipeline(own, batch_size=32, truncation=True, max_length=128)

    run(texts[:64])
    started = time.perf_counter()
    run(texts)
    return time.perf_counter() - started
