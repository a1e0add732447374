"""Reptile, ANIL, R2-D2 and learned rates, against references unrolled by hand."""

import numpy as np
import pytest
import torch
from conftest import small_transformer
from test_gradients import EPISODE, HEAD, RandomText, assert_agree, episode_gradient
from torch import nn

from raymeta.errors import RaymetaError
from raymeta.meta.algorithms import ALGORITHMS, RECOMPUTED
from raymeta.meta.inner import InnerLoop, SeededBatch, leaves
from raymeta.models.encoder import Encoder
from raymeta.models.rates import RATES, LearnedRates
from raymeta.models.text import TextModel
from raymeta.protocol import Model
from raymeta.settings.recipe import Training

LR = 0.1


class TwoLayers(Model):
    def __init__(self):
        super().__init__()
        self.body, self.top = nn.Linear(3, 4, bias=False), nn.Linear(4, 1, bias=False)

    def forward(self, batch):
        return self.top(self.body(batch[0]).tanh())

    def loss(self, outputs, batch):
        return (outputs - batch[1]).square().mean()

    def task_heads(self):
        return {"top": self.top}


def loss_and_slopes(body, top, batch):
    """With the chain rule written out."""
    x, y = batch
    hidden = (x @ body.T).tanh()
    error = hidden @ top.T - y
    pull = 2 * error / len(x)
    return error.square().mean(), ((pull @ top) * (1 - hidden**2)).T @ x, pull.T @ hidden


@pytest.fixture
def case():
    torch.manual_seed(0)
    batches = [(torch.randn(5, 3).double(), torch.randn(5, 1).double()) for _ in range(3)]
    return TwoLayers().double(), batches


def run(algorithm, model, batches):
    *support, query = [SeededBatch(batch, 0, step) for step, batch in enumerate(batches)]
    return algorithm(InnerLoop(model, LR), leaves(dict(model.named_parameters())), support, query)


def test_reptile_points_from_the_adapted_weights_to_the_start(case):
    model, batches = case
    body, top = model.body.weight, model.top.weight
    for batch in batches:
        loss, body_slope, top_slope = loss_and_slopes(body, top, batch)
        body, top = body - LR * body_slope, top - LR * top_slope
    moved = {"body.weight": model.body.weight - body, "top.weight": model.top.weight - top}
    expected = {name: change / (LR * 3) for name, change in moved.items()}
    torch.testing.assert_close(run(ALGORITHMS["reptile"], model, batches), (loss, expected))


@pytest.mark.parametrize("table", [ALGORITHMS, RECOMPUTED], ids=["kept", "recomputed"])
@pytest.mark.parametrize(("name", "learned"), [("anil", False), ("anil", True), ("maml", True)])
def test_anil_and_learned_rates(case, table, name, learned):
    model, batches = case
    factors = torch.ones(2, 2)
    if learned:
        model.inner_rates = LearnedRates.of(model, steps=2).double()
        factors = nn.init.normal_(model.inner_rates.log_factors).exp()
    body, top = model.body.weight, model.top.weight
    for batch, (body_factor, top_factor) in zip(batches, factors, strict=False):
        _, body_slope, top_slope = loss_and_slopes(body, top, batch)
        body = body - LR * body_factor * body_slope * (name == "maml")
        top = top - LR * top_factor * top_slope
    loss = loss_and_slopes(body, top, batches[-1])[0]
    loss.backward()
    expected = {name: value.grad for name, value in model.named_parameters()}
    torch.testing.assert_close(run(table[name], model, batches), (loss, expected))
    assert not learned or expected[RATES][:, 1].all()


def test_r2d2_is_ridge_refitted_without_each_row_in_turn():
    model = TextModel(Encoder(small_transformer()), [HEAD])
    loss, grads = episode_gradient(model, "r2d2")

    batches = RandomText().sample(np.random.default_rng(EPISODE.key), EPISODE.sizes)
    pooled = torch.cat([model(batch).pooled for batch in batches])
    rows = torch.cat([nn.functional.normalize(pooled), torch.ones(len(pooled), 1)], 1).double()
    classes = torch.tensor(np.concatenate([batch.targets for batch in batches]))
    outputs = []
    for row in range(len(rows)):
        others = torch.arange(len(rows)) != row
        x, y = rows[others], nn.functional.one_hot(classes[others], 3).double()
        outputs.append(rows[row] @ torch.linalg.solve(x.T @ x + torch.eye(x.shape[1]), x.T @ y))
    expected = nn.functional.cross_entropy(6 * torch.stack(outputs), classes)
    probe = nn.functional.cross_entropy(model.layer(HEAD)(pooled.detach()), classes)
    (expected + probe).backward()

    assert loss == pytest.approx(expected.item(), rel=1e-5)
    reached = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    assert_agree(grads, reached, 1e-3)


def test_rates_are_learned_only_where_a_gradient_reaches_them():
    with pytest.raises(RaymetaError, match="maml or anil, not reptile"):
        Training.checked({"algorithm": "reptile", "inner": {"learn_lr": True}}, "The recipe")
