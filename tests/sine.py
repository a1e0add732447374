"""Sine-wave regression (Finn, Abbeel and Levine 2017), through the public protocol."""

import numpy as np
import torch
from torch import nn

import raymeta


class Waves(raymeta.Task):
    """Each episode is a new wave."""

    name, size = "waves", 10_000

    def sample(self, rng, sizes):
        amplitude, phase = rng.uniform(0.1, 5), rng.uniform(0, np.pi)
        points = [torch.tensor(rng.uniform(-5, 5, (size, 1))).float() for size in sizes]
        return [(x, amplitude * torch.sin(x + phase)) for x in points]


class Curve(raymeta.Model):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(
            nn.Linear(1, 40), nn.ReLU(), nn.Linear(40, 40), nn.ReLU(), nn.Linear(40, 1)
        )

    def forward(self, batch):
        return self.net(batch[0])

    def loss(self, outputs, batch):
        return nn.functional.mse_loss(outputs, batch[1])
