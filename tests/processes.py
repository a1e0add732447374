"""Start the command, watch it, and end it by its id."""

import ipaddress
import os
import subprocess
import time
from contextlib import contextmanager, suppress

import psutil
import pytest
from conftest import command

from raymeta.runs.folder import Run

isolated = pytest.mark.skipif(
    not set(psutil.net_if_addrs()) <= {"lo"},
    reason="needs a network namespace with only a loopback device",
)


def wait_for(condition, process=None, seconds=240):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        if process and process.poll() is not None:
            pytest.fail(f"It ended early: {process.communicate()[1]}")
        assert time.monotonic() < deadline, "Timed out"
        time.sleep(0.02)
    return found


def steps_done(output):
    try:
        return len(Run(output).metrics)
    except FileNotFoundError:
        return 0


@contextmanager
def started(*arguments, env=None):
    process = subprocess.Popen(
        command(*arguments),
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        env=env,
    )
    try:
        yield process
    finally:
        kill_tree(process)


@contextmanager
def training(recipe, output, *overrides, env=None):
    """Yields once two steps are done."""
    with started("train", recipe, *overrides, "--output", output, env=env) as process:
        wait_for(lambda: steps_done(output) >= 2, process)
        yield process


def family(process):
    with suppress(psutil.NoSuchProcess):
        return [psutil.Process(process.pid), *psutil.Process(process.pid).children(recursive=True)]
    return []


def kill_tree(process):
    for member in family(process) if process.poll() is None else []:
        with suppress(psutil.NoSuchProcess):
            member.kill()
    process.wait()


def assert_only_on_loopback(members):
    listening = []
    for member in members:
        with suppress(psutil.NoSuchProcess):
            listening += [c.laddr.ip for c in member.net_connections() if c.status == "LISTEN"]
    assert listening
    assert all(ipaddress.ip_address(ip.removeprefix("::ffff:")).is_loopback for ip in listening)


def assert_all_end(members):
    alive = psutil.wait_procs(members, timeout=15)[1]
    assert members and all(member.status() == psutil.STATUS_ZOMBIE for member in alive)


def without_ray_switches():
    return {k: v for k, v in os.environ.items() if not k.startswith(("RAY_", "GLOO_"))}
