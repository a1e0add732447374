"""Run a sweep's trials with Ray Tune. A trial's function is its driver."""

import logging
import math
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest import mock

from ray import tune

from raymeta.cluster.connection import connected, has_cluster, possible_nodes, quiet, this_node
from raymeta.cluster.placement import Node, Placement, place, this_machine
from raymeta.cluster.search import LedgerSearch, halving
from raymeta.cluster.signals import deferred_signals
from raymeta.errors import Interrupted, RaymetaError
from raymeta.runs.trials import Ledger, Trial
from raymeta.settings.recipe import Training
from raymeta.settings.sweep import Sweep

log = logging.getLogger(__name__)
_TUNE_SWITCHES = {
    "RAY_AIR_NEW_OUTPUT": "0",  # which prints a table to standard output at any verbosity
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_DISABLE_STRICT_METRIC_CHECKING": "1",
    "TUNE_MAX_PENDING_TRIALS_PG": "1",
    "TUNE_GLOBAL_CHECKPOINT_S": "1000000",
}


class TrialContext:
    """What a trial's function gets from Tune."""

    def __init__(self, config: Mapping[str, Any], placement: Placement, stop_file: Path) -> None:
        self.name, self.values = config["name"], config["values"]
        self.placement, self.stop_file = placement, stop_file
        self.rung = 0

    def check(self) -> None:
        if self.stop_file.exists():
            raise Interrupted(0)

    def report(self, score: float | None = None, **fields: Any) -> None:
        """`fields` go to the ledger's trial. Does not return if ASHA stops the trial."""
        self.rung += score is not None
        scored = {"score": -math.inf} if score is None else {"score": score, "rung": self.rung}
        tune.report(scored | fields)


def trial_placement(settings: Training, nodes: list[Node], at_once: int) -> Placement:
    """Many narrow trials finish sooner than a few wide ones, so `auto` is one worker."""
    workers = 1 if settings.workers == "auto" else settings.workers
    alone = place(settings.model_copy(update={"workers": workers}), nodes, fixed=False)
    if alone.room(nodes) < alone.workers:
        raise RaymetaError(
            f"A trial with {alone.workers} workers can never be placed: each needs a CPU of its "
            f"own, and there is room for {alone.room(nodes)}. Lower workers, or add nodes."
        )
    for cpus in range(int(alone.cpus), 0, -1):
        if replace(alone, cpus=cpus).room(nodes) >= alone.workers * at_once:
            return replace(alone, cpus=cpus)
    return replace(alone, cpus=min(1, alone.cpus))


@contextmanager
def nodes_for(sweep: Sweep) -> Iterator[list[Node]]:
    """Connects, once it is plain that every trial can be placed."""

    def checked(nodes: list[Node]) -> list[Node]:
        for recipe in sweep.extreme_recipes():
            trial_placement(recipe, nodes, 1)
        return nodes

    own = None if has_cluster() else checked(this_machine())
    with connected():
        yield own or checked(possible_nodes())


def run_trials(
    sweep: Sweep,
    nodes: list[Node],
    ledger: Ledger,
    run_trial: Callable[[TrialContext], None],
    on_end: Callable[[Trial], None],
    check: Callable[[], None],
) -> None:
    search = LedgerSearch(sweep, ledger, on_end)
    if not search.remaining:
        return
    concurrent = sweep.settings.concurrent
    at_once = search.remaining if concurrent == "auto" else min(concurrent, search.remaining)
    placement_of = partial(_placement_of, sweep, nodes, at_once)
    with (
        TemporaryDirectory(prefix="raymeta-") as scratch,
        mock.patch.dict(os.environ, _TUNE_SWITCHES),
        deferred_signals() as stop_if_asked,
        quiet("ray.tune"),
    ):
        stop_file = Path(scratch, "stop")
        watch = _Watch([search.flush, stop_if_asked, check], stop_file, search)

        def trial(config: dict[str, Any]) -> None:
            context = TrialContext(config, replace(placement_of(config), lasting=True), stop_file)
            try:
                context.check()
                run_trial(context)
            except Interrupted:
                context.report()

        with suppress(_Stopped):
            tune.run(
                tune.with_resources(trial, lambda config: _bundles(placement_of(config))),
                search_alg=search,
                scheduler=halving(sweep, ledger),
                num_samples=search.remaining,
                max_concurrent_trials=at_once,
                storage_path=scratch,
                callbacks=[watch],
                reuse_actors=True,  # a trial's process has torch loaded already
                max_failures=2,  # it goes on from its own checkpoint
                raise_on_failed_trial=False,
                verbose=0,
            )
    search.flush()
    if isinstance(watch.reason, Interrupted):
        raise Interrupted(watch.reason.signal_number, "Stopped the sweep. Continue with --resume.")
    if watch.reason:
        raise watch.reason


def _placement_of(
    sweep: Sweep, nodes: list[Node], at_once: int, config: Mapping[str, Any]
) -> Placement:
    try:
        return trial_placement(sweep.recipe(config["values"]), nodes, at_once)
    except RaymetaError:
        # Values that are wrong only together: the trial itself meets the error and ends alone.
        return Placement(1, 1, 1, 0)


def _bundles(placement: Placement) -> tune.PlacementGroupFactory:
    """The driver stays on this node, which has the data and the sweep's folder."""
    workers = [{"CPU": placement.cpus, "GPU": placement.gpus}] * placement.workers
    return tune.PlacementGroupFactory(
        [{"memory": 2**20}, *workers], bundle_label_selector=[this_node(), *({} for _ in workers)]
    )


class _Stopped(Exception):
    pass


class _Watch(tune.Callback):
    """On a signal or a storage fault, lets the running trials save, then ends Tune's loop."""

    def __init__(
        self, checks: list[Callable[[], None]], stop_file: Path, search: LedgerSearch
    ) -> None:
        self.checks, self.stop_file, self.search = checks, stop_file, search
        self.reason: BaseException | None = None

    def on_step_begin(self, iteration: int, trials: list[Any], **info: Any) -> None:
        try:
            for check in self.checks:
                check()
        except (Interrupted, RaymetaError, OSError) as error:
            self.reason = self.reason or error
            self.search.closed = True
            self.stop_file.touch()
        if self.reason and not any(trial.status == "RUNNING" for trial in trials):
            raise _Stopped

    def on_trial_error(self, iteration: int, trials: list[Any], trial: Any, **info: Any) -> None:
        log.warning("Trial %s raised: %s", trial.config["name"], trial.get_error())
