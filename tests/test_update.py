import os

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from raymeta.batches import Head, TextBatch, Tokens
from raymeta.cluster.assignment import assign
from raymeta.cluster.placement import Node, place, this_machine
from raymeta.data.text_task import TextTask
from raymeta.errors import RaymetaError
from raymeta.meta.episodes import Episode, Sampler
from raymeta.meta.update import OuterUpdate, Schedule, initial_state
from raymeta.models.ridge import fit_ridge
from raymeta.settings.recipe import Training

SCHEDULE = Schedule(lr=0.1, steps=10, warmup=0.2, clip_norm=1.0)


def test_the_update_is_torchs_adamax_on_the_clipped_mean_gradient():
    torch.manual_seed(0)
    weights = {"body": torch.randn(70_000), "head/a": torch.randn(5)}
    reference = {name: value.clone().requires_grad_() for name, value in weights.items()}
    optimiser = torch.optim.Adamax(reference.values())
    update = OuterUpdate(initial_state(weights), SCHEDULE)
    for step in range(1, 11):
        drawn = weights if step % 3 else ["body"]
        sums = {name: torch.randn_like(weights[name]) * 10.0 ** -(step % 4) for name in drawn}
        for name, value in reference.items():
            value.grad = sums[name] / 4 if name in sums else None
        norm = torch.nn.utils.clip_grad_norm_(reference.values(), 1.0)
        optimiser.param_groups[0]["lr"] = SCHEDULE.rate(step)
        optimiser.step()
        assert update.apply(step, sums, 4) == pytest.approx(norm.item(), rel=1e-5)
    torch.testing.assert_close(update.weights, reference)


def test_a_head_that_was_not_drawn_keeps_still_and_zero_gradients_stay_finite():
    update = OuterUpdate(initial_state({"body": torch.ones(3), "head/a": torch.ones(3)}), SCHEDULE)
    update.apply(1, {"body": torch.zeros(3), "head/a": torch.ones(3)}, 1)
    moved = update.weights["head/a"].clone()
    update.apply(2, {"body": torch.zeros(3)}, 1)
    assert (moved < 1).all() and torch.equal(update.weights["head/a"], moved)
    assert torch.equal(update.weights["body"], torch.ones(3))


def test_the_rate_warms_up_and_decays_linearly():
    expected = [0.05, 0.1, *np.linspace(0.1, 0, 10)[1:-1]]
    assert [SCHEDULE.rate(step) for step in range(1, 11)] == pytest.approx(expected)


def numbered_task(size):
    tokens = Tokens(np.arange(size), np.zeros(size), np.arange(size + 1))
    return TextTask(f"of {size}", TextBatch(tokens, np.arange(size), Head("a", None)))


def sampler(sizes, steps=3, batch_size=8, temperature=1.0):
    return Sampler(
        [numbered_task(size) for size in sizes],
        inner_steps=steps,
        batch_size=batch_size,
        tasks_per_step=10,
        temperature=temperature,
        seed=0,
    )


@pytest.mark.parametrize(("temperature", "share"), [(1, 0.9), (2, 0.75), (1e6, 0.5)])
def test_tasks_are_drawn_in_proportion_to_their_size(temperature, share):
    drawn = sampler([900, 100], temperature=temperature)
    tasks = [episode.task for step in range(400) for episode in drawn.episodes(step)]
    assert tasks.count(0) / len(tasks) == pytest.approx(share, abs=0.025)


def test_an_epoch_consumes_as_many_rows_as_the_tasks_hold():
    assert sampler([2400, 800]).steps_for(epochs=2) == 2 * 3200 // (10 * 4 * 8)


@given(st.integers(6, 200), st.integers(1, 5), st.integers(1, 40))
def test_no_row_occurs_twice_in_an_episode(size, steps, batch_size):
    drawn = sampler([size], steps, batch_size)
    episode = drawn.episodes(1)[0]
    batches = drawn.tasks[0].sample(np.random.default_rng(episode.key), episode.sizes)
    rows = np.concatenate([batch.targets for batch in batches])
    assert len(batches) == steps + 1 and all(map(len, batches))
    assert len(set(rows)) == len(rows)
    assert np.array_equal(rows, np.concatenate([batch.tokens.ids for batch in batches]))


@given(st.lists(st.tuples(st.integers(0, 5), st.floats(1, 100)), min_size=1), st.integers(1, 5))
def test_episodes_are_spread_evenly_and_each_runs_once(draws, workers):
    episodes = [Episode(task, (1,), (slot,), cost) for slot, (task, cost) in enumerate(draws)]
    shares = assign(episodes, workers)
    loads = [sum(episode.cost for episode in share) for share in shares]
    assert sorted(e.key for share in shares for e in share) == [e.key for e in episodes]
    assert max(loads) - min(loads) <= 1.1 * max(cost for _, cost in draws) + 1e-9


def test_a_task_goes_home_when_that_costs_nothing():
    episodes = [Episode(task, (1,), (task,), 1.0) for task in (1, 0, 3, 2)]
    assert [{e.task for e in share} for share in assign(episodes, 2)] == [{0, 2}, {1, 3}]


@pytest.mark.parametrize(
    ("settings", "cores", "gpus", "expected"),
    [
        ({"workers": 2}, [8], 0, (2, 4, 4, 0)),
        ({"workers": 3}, [2], 0, (3, 1, 0.666, 0)),
        ({}, [16], 0, (4, 4, 4, 0)),
        ({}, [8, 8], 2, (2, 8, 8, 1)),
        ({"gpus_per_worker": 0.5}, [8], 1, (2, 4, 4, 0.5)),
        ({"gpus_per_worker": 0, "workers": 1}, [8], 1, (1, 8, 8, 0)),
        ({"workers": 2}, [8], 1, (2, 4, 4, 0.5)),
    ],
)
def test_cores_and_gpus_are_divided_among_the_workers(settings, cores, gpus, expected):
    found = place(Training(**settings), [Node(c, gpus / len(cores)) for c in cores], fixed=True)
    assert (found.workers, found.threads, found.cpus, found.gpus) == expected


def test_asking_for_a_gpu_that_is_not_there_is_refused():
    with pytest.raises(RaymetaError, match="no CUDA GPU"):
        place(Training(gpus_per_worker=1), [Node(2, 0)], fixed=True)


def test_ridge_recovers_a_linear_map_and_trusts_only_a_useful_prior():
    torch.manual_seed(0)
    truth, features = torch.randn(1, 20).double(), torch.randn(200, 20).double()
    targets = features @ truth.T + 3
    fit = fit_ridge(features, targets)
    torch.testing.assert_close(fit.weight, truth, atol=0.01, rtol=0)
    assert fit.bias.item() == pytest.approx(3, abs=0.01)
    few = features[:4], targets[:4]
    torch.testing.assert_close(fit_ridge(*few, [5 * truth]).weight, truth)
    torch.testing.assert_close(fit_ridge(*few, [-truth]).weight, fit_ridge(*few).weight)


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs Linux")
def test_only_the_cores_that_this_process_may_use_are_counted():
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [min(allowed)])
    try:
        assert this_machine()[0].cpus == 1
    finally:
        os.sched_setaffinity(0, allowed)
