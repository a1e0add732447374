"""However fine-tuning on workers ends, it leaves nothing running in the caller's Ray."""

import os
import signal
import threading
from contextlib import nullcontext

import pytest
import ray
from conftest import made_up_rows
from processes import wait_for

import raymeta
from raymeta.cluster import data_parallel
from raymeta.cluster.connection import connected
from raymeta.errors import Interrupted, RaymetaError
from raymeta.predicting import predictor

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module", autouse=True)
def private_ray():
    with connected():
        yield


def working_threads():
    """Without the one that a progress bar starts."""
    return {thread for thread in threading.enumerate() if "tqdm" not in type(thread).__module__}


def actors_alive():
    """Without the named ones, which Ray keeps for the whole cluster."""
    actors = ray._private.state.actors().values()
    return [actor for actor in actors if actor["State"] != "DEAD" and not actor["Name"]]


def assert_ends_cleanly(encoder, error, match):
    threads = working_threads()
    with pytest.raises(error, match=match):
        raymeta.load(encoder).adapt(made_up_rows(19_000), workers=2)
    assert working_threads() <= threads  # one left in a Ray call can crash `ray.shutdown`
    cpus = ray.cluster_resources()["CPU"]
    wait_for(lambda: ray.available_resources().get("CPU") == cpus, seconds=60)
    wait_for(lambda: not actors_alive(), seconds=60)


def ctrl_c(*_):
    os.kill(os.getpid(), signal.SIGINT)


def test_ctrl_c_before_the_workers_start(encoder, monkeypatch):
    monkeypatch.setattr(data_parallel.log, "info", ctrl_c)
    assert_ends_cleanly(encoder, Interrupted, "Stopped")


def test_ctrl_c_between_two_steps(encoder, monkeypatch):
    monkeypatch.setattr(predictor, "progress", lambda *_: nullcontext(ctrl_c))
    assert_ends_cleanly(encoder, Interrupted, "Stopped")


def test_workers_that_keep_failing(encoder, monkeypatch):
    monkeypatch.setattr(data_parallel, "_RESTARTS", 0)
    monkeypatch.setattr(data_parallel, "finetune", lambda *_, **__: 1 / 0)
    assert_ends_cleanly(encoder, RaymetaError, "Fine-tuning failed.*division by zero")
