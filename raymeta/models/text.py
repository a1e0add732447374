"""The text model: a shared encoder, pooled, under one linear head for each label set."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from raymeta.batches import Head, TextBatch, Tokens
from raymeta.models.encoder import Encoder, Pooling
from raymeta.models.ridge import as_logits, fit_ridge
from raymeta.protocol import Model

_INFERENCE_TOKENS = {"cpu": 2048, "cuda": 32768}


class TextOutputs(NamedTuple):
    logits: Tensor
    targets: Tensor  # one-hot classes or standardised scores, mixed if the rows were


class TextModel(Model):
    def __init__(
        self,
        encoder: Encoder,
        heads: Sequence[Head],
        pooling: Pooling = "mean",
        mixup_alpha: float = 0.0,
        seed: int = 0,
    ) -> None:
        super().__init__()
        self.encoder, self.pooling, self.mixup_alpha = encoder, pooling, mixup_alpha
        self.specs = list(heads)
        self._places = {head.name: place for place, head in enumerate(heads)}
        generator = torch.Generator().manual_seed(seed)
        self.heads = nn.ModuleList(self._new_layer(head, generator) for head in heads)

    def _new_layer(self, head: Head, generator: torch.Generator) -> nn.Module:
        layer = nn.utils.skip_init(nn.Linear, self.encoder.width, head.width)
        nn.init.normal_(layer.weight, std=0.02, generator=generator)
        nn.init.zeros_(layer.bias)
        return layer.to(self.encoder.device)

    def layer(self, head: Head) -> nn.Linear:
        layer = self.heads[self._places[head.name]]
        assert isinstance(layer, nn.Linear)
        return layer

    def forward(self, batch: TextBatch) -> TextOutputs:
        pooled = self.encoder(batch.tokens).pooled(self.pooling)
        targets = _target_matrix(batch).to(pooled)
        if self.training and self.mixup_alpha:
            # Manifold mixup (Verma et al. 2019), on the pooled vector.
            share = float(torch.distributions.Beta(self.mixup_alpha, self.mixup_alpha).sample())
            partners = torch.randperm(len(batch)).to(pooled.device)
            pooled = share * pooled + (1 - share) * pooled[partners]
            targets = share * targets + (1 - share) * targets[partners]
        pooled = nn.functional.dropout(pooled, batch.head.dropout, self.training)
        return TextOutputs(self.layer(batch.head)(pooled).to(targets.dtype), targets)

    def loss(self, outputs: TextOutputs, batch: TextBatch) -> Tensor:
        if batch.head.labels:
            return nn.functional.cross_entropy(outputs.logits, outputs.targets)
        return nn.functional.mse_loss(outputs.logits, outputs.targets)

    def task_heads(self) -> Mapping[str, nn.Module]:
        return {head.name: self.layer(head) for head in self.specs}

    def narrow(
        self, batches: Sequence[TextBatch]
    ) -> tuple[Sequence[TextBatch], Mapping[str, Tensor]]:
        tokens, rows = self.encoder.narrow([batch.tokens for batch in batches])
        narrowed = [replace(batch, tokens=ids) for batch, ids in zip(batches, tokens, strict=True)]
        return narrowed, {} if rows is None else {f"encoder.{self.encoder.table_name()}": rows}

    def for_new_task(self, support: TextBatch) -> "TextModel":
        """A model on the same encoder, with one head fitted to the support rows."""
        head, features = support.head, self.features(support.tokens)
        fit = fit_ridge(features, _target_matrix(support).to(features.device), self._prior(head))
        if head.labels:
            fit = as_logits(fit, torch.tensor(support.targets, device=features.device))
        model = TextModel(self.encoder, [head], self.pooling)
        model.layer(head).load_state_dict({"weight": fit.weight, "bias": fit.bias})
        return model

    def _prior(self, head: Head) -> Tensor | None:
        """The weight of a trained head with the same labels, preferably of the same name."""
        for known in sorted(self.specs, key=lambda known: known.name != head.name):
            if known.pairs == head.pairs and set(known.labels or ()) == set(head.labels or ()):
                weight = self.layer(known).weight.detach()
                if known.labels and head.labels:
                    return weight[[known.labels.index(label) for label in head.labels]]
                return weight
        return None

    def graph_bytes(self, batch: TextBatch) -> int:
        config, lengths = self.encoder.transformer.config, batch.tokens.lengths
        if self.encoder.layout != "packed":
            lengths = np.full_like(lengths, lengths.max())
        # Floats that a layer keeps, fitted to the memory measured for BERT's shape.
        states = 52 * self.encoder.width * lengths.sum()
        attention = 8 * config.num_attention_heads * np.square(lengths).sum()
        return int(4 * config.num_hidden_layers * (states + attention))

    @torch.no_grad()
    def features(self, tokens: Tokens) -> Tensor:
        """Pooled vectors in eval mode, computed over rows of similar length."""
        self.eval()
        device = self.encoder.device
        pooled = torch.empty(len(tokens), self.encoder.width, device=device)
        for rows in _by_length(tokens.lengths, _INFERENCE_TOKENS[device.type]):
            pooled[torch.as_tensor(rows)] = self.encoder(tokens.take(rows)).pooled(self.pooling)
        return pooled

    @torch.no_grad()
    def logits(self, tokens: Tokens, head: Head) -> np.ndarray:
        return self.layer(head)(self.features(tokens)).cpu().numpy()


def _target_matrix(batch: TextBatch) -> Tensor:
    head, targets = batch.head, torch.tensor(batch.targets)
    if head.labels:
        return nn.functional.one_hot(targets, head.width)
    return ((targets - head.mean) / head.scale)[:, None]


def _by_length(lengths: np.ndarray, budget_tokens: int) -> Iterator[np.ndarray]:
    order = np.argsort(lengths, kind="stable")
    groups = np.cumsum(lengths[order]) // budget_tokens
    yield from filter(len, np.split(order, np.flatnonzero(np.diff(groups)) + 1))
