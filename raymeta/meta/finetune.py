"""Ordinary fine-tuning of a whole model on one task's rows."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from raymeta.batches import TextBatch
from raymeta.errors import DivergedError
from raymeta.meta.devices import autocast, seeded
from raymeta.meta.update import Schedule
from raymeta.models.text import TextModel


@dataclass(frozen=True)
class Finetuning:
    schedule: Schedule
    batch_size: int
    dropout: bool = False

    @classmethod
    def suited_to(cls, rows: int, width: int) -> "Finetuning":
        batch_size = 16 if rows < 2000 else 32
        # Wider encoders want smaller steps: 5e-5 for BERT-Base.
        schedule = Schedule(5e-5 * 768 / width, _epochs(rows) * -(-rows // batch_size), 0.1, 1.0)
        # In a short run from a fitted head, dropout gains nothing and hurts small encoders.
        return cls(schedule, batch_size, rows >= 2000)

    @classmethod
    def to_finish(cls, rows: int, earlier_rows: int, width: int) -> "Finetuning":
        """For `rows` more, once `earlier_rows` are learned: half the rate and the epochs."""
        first = cls.suited_to(earlier_rows, width)
        steps = _epochs(earlier_rows) // 2 * -(-rows // first.batch_size)
        return replace(
            first, schedule=replace(first.schedule, lr=first.schedule.lr / 2, steps=steps)
        )


def _epochs(rows: int) -> int:
    return 8 if rows < 1000 else 4 if rows < 20_000 else 2


def finetune(
    model: TextModel,
    rows: TextBatch,
    settings: Finetuning,
    seed: int,
    on_step: Callable[[int, float], None] = lambda step, loss: None,
    *,
    parallel: bool = False,
) -> None:
    """With `parallel`, each process of the `torch.distributed` group takes its part of a batch."""
    schedule, device = settings.schedule, model.encoder.device
    rank, size = (dist.get_rank(), dist.get_world_size()) if parallel else (0, 1)
    forward = DistributedDataParallel(model, find_unused_parameters=True) if parallel else model
    optimiser = torch.optim.AdamW(model.parameters(), weight_decay=0.01, fused=True)
    rng = np.random.default_rng(seed)
    batches: list[np.ndarray] = []
    model.train(settings.dropout)
    with seeded(device, seed + rank):
        for step in range(1, schedule.steps + 1):
            if not batches:
                count = -(-len(rows) // settings.batch_size)
                batches = np.array_split(rng.permutation(len(rows)), count)
            drawn = batches.pop()
            own = drawn[rank::size]
            batch = rows.take(own if len(own) else drawn[:1])  # an idle process still takes part
            with autocast(device, "auto"):
                loss = model.loss(forward(batch), batch)
            (loss * (size * len(own) / len(drawn))).backward()
            if not torch.nn.utils.clip_grad_norm_(
                model.parameters(), schedule.clip_norm
            ).isfinite():
                raise DivergedError(f"Fine-tuning gave NaN at step {step}. Try another encoder.")
            optimiser.param_groups[0]["lr"] = schedule.rate(step)
            optimiser.step()
            optimiser.zero_grad()
            on_step(step, loss.item())
    model.eval()
