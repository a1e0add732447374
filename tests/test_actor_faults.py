"""Actors that die, freeze or run out of memory, under both transports."""

import os
import signal
import sys
import time
from contextlib import suppress

import pytest
import ray
import sine
import torch
import torch.distributed as dist

import raymeta
from raymeta.cluster.connection import connected
from raymeta.cluster.deadlines import Deadlines
from raymeta.errors import RaymetaError

SETTINGS = {"inner": {"lr": 0.01}, "outer": {"lr": 0.01, "steps": 12}, "workers": 2}


@pytest.fixture(scope="module")
def calm(tmp_path_factory):
    """The losses of an undisturbed run, on the Ray that the whole file uses."""
    for module in (sine, sys.modules[__name__]):
        ray.cloudpickle.register_pickle_by_value(module)
    with connected():
        yield train(sine.Waves(), tmp_path_factory.mktemp("calm")).losses


def train(task, output, **settings):
    torch.manual_seed(0)
    return raymeta.train_module(sine.Curve(), [task], SETTINGS | settings, output=output)


class Struck(sine.Waves):
    """Signals one actor in the middle of its ninth episode."""

    def __init__(self, marker, number, rank):
        self.marker, self.number, self.rank, self.episodes = marker, number, rank, 0

    def sample(self, rng, sizes):
        self.episodes += 1
        if self.episodes == 9 and (self.rank is None or dist.get_rank() == self.rank):
            with suppress(FileExistsError):
                self.marker.touch(exist_ok=False)
                os.kill(os.getpid(), self.number)
        return super().sample(rng, sizes)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("transport", "rank", "number", "told"),
    [
        ("object_store", None, signal.SIGKILL, "A worker died on 'waves'"),
        ("object_store", None, signal.SIGSTOP, "missed its deadline on 'waves'"),
        ("collective", 0, signal.SIGKILL, "Taking steps 4 to 4 again"),
        ("collective", 1, signal.SIGKILL, "A worker died on 'waves'"),
        ("collective", 0, signal.SIGSTOP, "missed its deadline on 'waves'"),
    ],
)
def test_a_lost_actor_changes_nothing(calm, tmp_path, caplog, transport, rank, number, told):
    task = Struck(tmp_path / "struck", number, rank)
    settings = {"transport": transport, "checkpoints": {"every_steps": 3}, "deadline_seconds": 8}
    run = train(task, tmp_path / "run", **settings)
    assert told in caplog.text
    assert run.losses == pytest.approx(calm, abs=0 if transport == "object_store" else 1e-4)


@pytest.mark.slow
def test_a_lone_frozen_actor_is_replaced_by_default(calm, tmp_path, caplog):
    task = Struck(tmp_path / "struck", signal.SIGSTOP, None)
    assert train(task, tmp_path / "run", workers=1).losses == pytest.approx(calm, abs=1e-4)
    assert "missed its deadline" in caplog.text


class Greedy(sine.Waves):
    name = "greedy"

    def __init__(self, how):
        self.how = how

    def sample(self, rng, sizes):
        if self.how == "killed":  # as the kernel's out-of-memory killer does
            os.kill(os.getpid(), signal.SIGKILL)
        if self.how == "stuck":
            time.sleep(3600)
        torch.empty(2**60, dtype=torch.uint8)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("how", "transport", "remedy"),
    [
        ("refused", "object_store", "inner.batch_size"),
        ("killed", "object_store", "inner.batch_size"),
        ("killed", "collective", "inner.batch_size"),
        ("stuck", "object_store", "deadline_seconds"),
    ],
)
def test_a_task_that_cannot_run_is_named_with_the_remedy(calm, tmp_path, how, transport, remedy):
    deadline = 0.2 if how == "stuck" else "auto"
    with pytest.raises(RaymetaError, match=f"'greedy'.*{remedy}"):
        train(Greedy(how), tmp_path, transport=transport, deadline_seconds=deadline)
    assert not list(tmp_path.iterdir())


def test_deadlines_follow_the_slowest_work_and_grow_after_a_miss():
    deadlines = Deadlines("auto")
    assert deadlines.seconds("gradients", cost=100, episodes=2, misses=0) == 600
    deadlines.note("gradients", cost=100, seconds=8)
    deadlines.note("gradients", cost=100, seconds=1)
    assert deadlines.seconds("gradients", cost=200, episodes=2, misses=0) == 160
    assert deadlines.seconds("gradients", cost=1, episodes=1, misses=1) == 120
    assert Deadlines(5).seconds("gradients", cost=200, episodes=2, misses=0) == 5
