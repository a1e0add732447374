"""What more workers gain, what transport costs, and how soon work goes on after an actor dies.

    python benchmarks/cluster.py scaling    1 and 2 one-thread workers, under both transports
    python benchmarks/cluster.py costs      the driver's costs, and a projection to more workers
    python benchmarks/cluster.py recovery   the pause after an actor is killed

Needs RAYMETA_DATA and an idle machine.
"""

import argparse
import tempfile
import threading
import time
import timeit
from pathlib import Path
from statistics import median
from unittest import mock

import psutil
import ray
import torch
from contenders import peak_flops

import raymeta
from raymeta.cluster import connection
from raymeta.cluster.placement import Node
from raymeta.meta.update import OuterUpdate, Schedule, initial_state

MIXED = {
    # A row has about 13, 11, 53 and 68 tokens.
    "tasks": [{"corpus": f"glue/{name}", "rows": 2000} for name in ("sst2", "cola", "mrpc", "rte")],
    "inner": {"batch_size": 8},
    "outer": {"steps": 9, "tasks_per_step": 8},
}
PARAMETERS = {"MiniLM": 22_713_216, "BERT-Base": 109_482_240}
LINK_BYTES_A_SECOND = 25e9 / 8


def steps(*overrides: str, workers: int, output: str | None = None) -> list[dict]:
    """With one thread a worker. The first steps, in which its heap grows, are left out."""
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.object(connection, "this_machine", lambda: [Node(workers, 0)]),
    ):
        run = raymeta.train(MIXED, [f"workers={workers}", *overrides], output=output or folder)
        return run.metrics[3:]


def scaling() -> None:
    one, two = peak_flops(1), peak_flops(2)
    print(f"The machine itself: two processes do {two / one:.2f} times one's matrix products")
    alone = None
    for transport, workers in [("object_store", 1), ("object_store", 2), ("collective", 2)]:
        records = steps(f"transport={transport}", workers=workers)
        whole = sum(record["seconds"] for record in records) / len(records)
        rest = whole - sum(record["episode_seconds"] for record in records) / len(records)
        alone = alone or whole
        print(
            f"{transport}, {workers} worker(s): {whole:.2f} s a step, {alone / whole:.2f} times "
            f"one worker; transport and update {rest:.2f} s, {rest / whole:.1%}"
        )


def costs() -> None:
    for name, size in PARAMETERS.items():
        put, add, update, call = _driver_seconds(size)
        wire = 4 * size / LINK_BYTES_A_SECOND
        print(f"{name}: put {put:.3f} s, add {add:.3f} s, update {update:.3f} s, call {call:.4f} s")
        for workers in (4, 16, 64):
            # Every copy of the weights and of a gradient crosses the driver's one link.
            store = 2 * put + update + workers * (add + 2 * wire + call)
            # A pipelined reduce and broadcast each take about one copy's time on every link.
            collective = 2 * wire + 2 * workers * call
            print(f"  {workers} workers: object store {store:.2f} s, collective {collective:.2f} s")


def _driver_seconds(size: int) -> list[float]:
    weights, grads = torch.randn(size), torch.randn(size)
    update = OuterUpdate(initial_state({"body": weights}), Schedule(1e-4, 10, 0.1, 1))
    with connection.connected():
        idle = ray.remote(type("Idle", (), {"answer": lambda self: None})).remote()
        works = [
            lambda: ray.put(weights.numpy()),
            lambda: grads.add_(weights),
            lambda: update.apply(1, {"body": grads}, 1),
            lambda: ray.get(idle.answer.remote()),
        ]
        return [median(timeit.repeat(work, number=1, repeat=7)) for work in works]


def recovery() -> None:
    small = ["encoder=google/bert_uncased_L-2_H-128_A-2", "outer.steps=40"]
    for transport, workers in [("object_store", 1), ("object_store", 2), ("collective", 2)]:
        with tempfile.TemporaryDirectory() as folder:
            threading.Thread(target=_kill_an_actor, args=[Path(folder)], daemon=True).start()
            records = steps(*small, f"transport={transport}", workers=workers, output=folder)
        seconds = [record["seconds"] for record in records[6:]]
        print(f"{transport}, {workers} worker(s): paused {max(seconds) - median(seconds):.1f} s")


def _kill_an_actor(folder: Path) -> None:
    metrics = folder / "metrics.jsonl"
    while not metrics.exists() or metrics.read_text().count("\n") < 10:
        time.sleep(0.1)
    children = psutil.Process().children(recursive=True)
    titles = ("ray::Worker", "ray::Member")
    next(child for child in children if "".join(child.cmdline()).startswith(titles)).kill()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("what", choices=["scaling", "costs", "recovery"])
    globals()[parser.parse_args().what]()
