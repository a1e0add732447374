"""Ordinary fine-tuning of a whole model on one task's rows."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from raymeta.errors import DivergedError
from raymeta.meta.devices import Precision, autocast, seeded
from raymeta.meta.update import Schedule
from raymeta.protocol import Batch, Model


@dataclass(frozen=True)
class Finetuning:
    schedule: Schedule
    batch_size: int
    dropout: bool = False
    top_factor: float = 1.0  # multiplies the rate of all that is outside the encoder
    precision: Precision = "auto"

    @classmethod
    def suited_to(cls, rows: int, width: int) -> Finetuning:
        batch_size = 16 if rows < 2000 else 32
        # Wider encoders want smaller steps: 5e-5 for BERT-Base.
        schedule = Schedule(5e-5 * 768 / width, _epochs(rows) * -(-rows // batch_size), 0.1, 1.0)
        # In a short run from a fitted head, dropout gains nothing and hurts small encoders.
        return cls(schedule, batch_size, rows >= 2000)

    @classmethod
    def to_finish(cls, rows: int, earlier_rows: int, width: int) -> Finetuning:
        """For `rows` more, once `earlier_rows` are learned: half the rate and the epochs."""
        first = cls.suited_to(earlier_rows, width)
        steps = _epochs(earlier_rows) // 2 * -(-rows // first.batch_size)
        return replace(
            first, schedule=replace(first.schedule, lr=first.schedule.lr / 2, steps=steps)
        )


def _epochs(rows: int) -> int:
    return 8 if rows < 1000 else 4 if rows < 20_000 else 2


def finetune(
    model: Model,
    rows: Batch,
    settings: Finetuning,
    seed: int,
    on_step: Callable[[int, float], None] = lambda step, loss: None,
    *,
    parallel: bool = False,
) -> None:
    """With `parallel`, each process of the `torch.distributed` group takes its part of a batch."""
    # Most of a table's rows never get a gradient, yet each would cost the optimiser its time.
    (narrowed,), used = model.narrow([rows])
    tables = {name: model.get_parameter(name).data for name in used}
    for name, index in used.items():
        model.get_parameter(name).data = tables[name][index]
    try:
        _descend(model, narrowed, settings, seed, on_step, parallel)
    finally:
        for name, index in used.items():
            table = model.get_parameter(name)
            table.data = tables[name].index_copy_(0, index, table.data)


def _descend(
    model: Any,
    rows: Batch,
    settings: Finetuning,
    seed: int,
    on_step: Callable[[int, float], None],
    parallel: bool,
) -> None:
    schedule, device = settings.schedule, next(model.parameters()).device
    rank, size = (dist.get_rank(), dist.get_world_size()) if parallel else (0, 1)
    forward = DistributedDataParallel(model, find_unused_parameters=True) if parallel else model
    inside = set(model.encoder.parameters() if model.encoder else ())
    groups = [
        {"params": [p for p in model.parameters() if (p in inside) == own], "factor": factor}
        for own, factor in ((True, 1.0), (False, settings.top_factor))
    ]
    optimiser = torch.optim.AdamW(groups, weight_decay=0.01, fused=True)
    rng = np.random.default_rng(seed)
    batches: list[np.ndarray] = []
    if encoder := model.train().encoder:
        encoder.train(settings.dropout)
    with seeded(device, seed + rank):
        for step in range(1, schedule.steps + 1):
            if not batches:
                count = -(-len(rows) // settings.batch_size)
                batches = np.array_split(rng.permutation(len(rows)), count)
            batch = drawn = model.varied(rows.take(batches.pop()), rng)
            own = np.arange(rank, len(drawn), size)
            if parallel:  # a process without rows still takes part
                batch = drawn.take(own if len(own) else np.array([0]))
            with autocast(device, settings.precision):
                loss = model.loss(forward(batch), batch)
            (loss * (size * len(own) / len(drawn))).backward()
            if not torch.nn.utils.clip_grad_norm_(
                model.parameters(), schedule.clip_norm
            ).isfinite():
                raise DivergedError(f"Fine-tuning gave NaN at step {step}. Try another encoder.")
            for group in optimiser.param_groups:
                group["lr"] = schedule.rate(step) * group["factor"]
            optimiser.step()
            optimiser.zero_grad()
            on_step(step, loss.item())
    model.eval()
