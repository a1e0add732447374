"""Nothing piles up. The sizes themselves are benchmarks."""

import gc

import numpy as np
import torch
from conftest import small_transformer
from test_gradients import HEAD, RandomText

from raymeta.meta.episodes import Episode
from raymeta.meta.finetune import Finetuning, finetune
from raymeta.meta.learner import Learner, LearnerSettings
from raymeta.meta.update import Schedule
from raymeta.models.encoder import Encoder
from raymeta.models.text import TextModel


def live_tensors():
    return sum(issubclass(type(value), torch.Tensor) for value in gc.get_objects())


def test_no_tensor_outlives_its_episode():
    model = TextModel(Encoder(small_transformer(dropout=0.1)), [HEAD])
    learner = Learner(model, LearnerSettings("maml", 0.01, 2, recompute=True), 0)
    sums, counts = learner.layout.zeros(learner.weights), []
    for number in range(200):
        learner.add_gradients([(RandomText(), Episode(0, (2, 2, 2), (number,), 1))], sums)
        if number in (10, 199):
            counts.append(live_tensors())
    assert counts[1] <= counts[0]


def test_no_tensor_outlives_its_fine_tuning_step():
    model, counts = TextModel(Encoder(small_transformer()), [HEAD]), []
    (rows,) = RandomText().sample(np.random.default_rng(0), [16])
    settings = Finetuning(Schedule(1e-3, 200, 0.1, 1.0), batch_size=2)
    finetune(
        model, rows, settings, 0, lambda n, _: n in (10, 200) and counts.append(live_tensors())
    )
    assert counts[1] <= counts[0]
