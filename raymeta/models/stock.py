"""The stock model: attention over each day's posts, prices beside them, and a GRU over the lag."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from raymeta.batches import DayBatch, Head, Tokens, pick
from raymeta.models.arrays import on_device
from raymeta.models.encoder import Encoder, Pooling
from raymeta.models.ridge import calibrating_factor, fit_ridge
from raymeta.models.segments import segment_softmax, segment_sum
from raymeta.models.text import mixup
from raymeta.protocol import Model

PRICE_FEATURES = 6
_CLIP = 5.0  # standard deviations
_SCALING_POSTS, _INFERENCE_DAYS = 2000, 1024
_EPISODE_LOGIT_SCALE = 4.0


@dataclass(frozen=True)
class Shape:
    lag: int = 5
    classes: int = 2
    hidden: int = 64
    frozen: bool = True
    pooling: Pooling = "mean"


class StockOutputs(NamedTuple):
    logits: Tensor
    targets: Tensor
    features: Tensor


class StockModel(Model):
    """A frozen encoder stays outside: batches then hold vectors, and only a few weights travel."""

    post_mean: Tensor
    post_scale: Tensor
    price_mean: Tensor
    price_scale: Tensor

    def __init__(
        self, encoder: Encoder, head: Head, shape: Shape, seed: int = 0, mixup_alpha: float = 0.0
    ) -> None:
        super().__init__()
        self.encoder = None if shape.frozen else encoder
        self.spec, self.shape, self.mixup_alpha = head, shape, mixup_alpha
        self.solves_head = False  # whether a new stock's head is fitted in closed form
        width, hidden = encoder.width, shape.hidden
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            self.post = nn.Linear(width, hidden)
            self.attention = nn.Sequential(
                nn.Linear(width, hidden), nn.Tanh(), nn.Linear(hidden, 1)
            )
            self.cell = nn.GRUCell(hidden + PRICE_FEATURES, hidden)
            # It reads the last day directly too: the newest posts need not pass the gates.
            self.head = nn.Linear(2 * hidden + PRICE_FEATURES, head.width)
            nn.init.normal_(self.head.weight, std=0.01)
            nn.init.zeros_(self.head.bias)
        for name, size in (("post", width), ("price", PRICE_FEATURES)):
            self.register_buffer(f"{name}_mean", torch.zeros(size))
            self.register_buffer(f"{name}_scale", torch.ones(size))
        self.to(encoder.device)

    def fit_scaling(self, batches: Sequence[DayBatch]) -> None:
        """From training days alone."""
        prices = torch.tensor(np.concatenate([days.prices for days in batches]))
        self.price_mean.copy_(prices.mean(0))
        spread = prices.std(0, correction=0)
        self.price_scale.copy_(torch.where(spread > 1e-6, spread, 1))
        some, rng = max(1, _SCALING_POSTS // len(batches)), np.random.default_rng(0)
        with torch.no_grad():
            drawn = (pick(days.posts, rng.permutation(len(days.posts))[:some]) for days in batches)
            vectors = torch.cat([self.eval()._vectors(posts) for posts in drawn])
        if len(vectors) > 1:
            self.post_mean.copy_(vectors.mean(0))
            self.post_scale.fill_(float(vectors.var(0).mean().sqrt()) or 1)

    def _vectors(self, posts: np.ndarray | Tokens) -> Tensor:
        if not len(posts):
            return self.post_mean.new_zeros(0, len(self.post_mean))
        if isinstance(posts, np.ndarray):
            return on_device(posts, self.post_mean.device).to(self.post_mean)
        assert self.encoder is not None
        if torch.is_grad_enabled():
            return self.encoder.pooled(posts, self.shape.pooling)
        return self.encoder.embed(posts, self.shape.pooling)

    def represent(self, batch: DayBatch) -> Tensor:
        device, count = self.post_mean.device, len(batch.prices)
        posts = (self._vectors(batch.posts) - self.post_mean) / self.post_scale
        owners = on_device(np.repeat(np.arange(count), np.diff(batch.offsets)), device)
        weights = segment_softmax(self.attention(posts)[:, 0], owners, count)
        pooled = segment_sum(weights[:, None] * self.post(posts), owners, count)
        prices = (on_device(batch.prices, device).to(pooled) - self.price_mean) / self.price_scale
        days = torch.cat([pooled, prices.clamp(-_CLIP, _CLIP)], 1)
        state = days.new_zeros(len(batch), self.shape.hidden)
        for day in on_device(batch.windows.T.copy(), device):
            inputs = days.index_select(0, day.clamp(min=0))
            state = torch.where(day[:, None] < 0, state, self.cell(inputs, state))
        return torch.cat([state, inputs], 1)

    def forward(self, batch: DayBatch) -> StockOutputs:
        features = self.represent(batch)
        targets = self._one_hot(batch).to(features)
        if self.training and self.mixup_alpha:
            features, targets = mixup(features, targets, self.mixup_alpha)
        dropped = nn.functional.dropout(features, self.spec.dropout, self.training)
        return StockOutputs(self.head(dropped).to(targets.dtype), targets, features)

    def loss(self, outputs: StockOutputs, batch: DayBatch) -> Tensor:
        return nn.functional.cross_entropy(outputs.logits, outputs.targets)

    def task_heads(self) -> Mapping[str, nn.Module]:
        return {self.spec.name: self.head}

    def narrow(
        self, batches: Sequence[DayBatch]
    ) -> tuple[Sequence[DayBatch], Mapping[str, Tensor]]:
        tokens = [batch.posts for batch in batches if isinstance(batch.posts, Tokens)]
        if self.encoder is None or not sum(map(len, tokens)):
            return batches, {}
        ids, rows = self.encoder.narrow(tokens)
        narrowed = [replace(batch, posts=own) for batch, own in zip(batches, ids, strict=True)]
        return narrowed, {} if rows is None else {f"encoder.{self.encoder.table_name()}": rows}

    def graph_bytes(self, batch: DayBatch) -> int:
        if self.encoder is None or not isinstance(batch.posts, Tokens) or not len(batch.posts):
            return 0
        return self.encoder.graph_bytes(batch.posts)

    def closed_form_loss(
        self, outputs: Sequence[StockOutputs], batches: Sequence[DayBatch]
    ) -> Tensor:
        """Only the query is scored, so that no head is fitted to later days."""
        *support, query = outputs
        known, asked = (
            nn.functional.normalize(own.to(query.targets.dtype))
            for own in (torch.cat([own.features for own in support]), query.features)
        )
        targets = torch.cat([own.targets for own in support]) - 1 / self.spec.width
        gram = known @ known.T + torch.eye(len(known), device=known.device)
        logits = _EPISODE_LOGIT_SCALE * asked @ known.T @ torch.linalg.solve(gram, targets)
        # The shared head learns beside it, so that the run can predict, but moves nothing else.
        probe = nn.functional.cross_entropy(self.head(query.features.detach()), query.targets)
        return nn.functional.cross_entropy(logits, query.targets) + probe - probe.detach()

    def for_new_task(self, support: DayBatch) -> StockModel:
        return self.with_solved_head(support) if self.solves_head else self

    def with_solved_head(self, days: DayBatch) -> StockModel:
        fit = fit_ridge(self.features(days), self._one_hot(days), [self.head.weight.detach()])
        classes = torch.tensor(days.targets, device=fit.left_out.device)
        fit = fit.scaled(calibrating_factor(fit.left_out, classes))
        model = copy.copy(self)
        model._modules = self._modules | {"head": copy.deepcopy(self.head)}
        model.head.load_state_dict({"weight": fit.weight, "bias": fit.bias})
        return model

    def _one_hot(self, days: DayBatch) -> Tensor:
        classes = on_device(days.targets, self.post_mean.device)
        return nn.functional.one_hot(classes, self.spec.width)

    @torch.no_grad()
    def features(self, days: DayBatch) -> Tensor:
        parts = np.array_split(np.arange(len(days)), -(-len(days) // _INFERENCE_DAYS))
        return torch.cat([self.eval().represent(days.take(part)) for part in parts])

    @torch.no_grad()
    def logits(self, days: DayBatch) -> np.ndarray:
        return self.head(self.features(days)).cpu().numpy()
