"""The text model: a shared encoder, pooled, under one linear head for each label set."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from raymeta.batches import Head, TextBatch, Tokens
from raymeta.models.bins import Bins, in_bins
from raymeta.models.encoder import Encoder, Pooling
from raymeta.models.ridge import LinearFit, calibrating_factor, fit_ridge, left_out_loss
from raymeta.protocol import Model


class TextOutputs(NamedTuple):
    logits: Tensor
    targets: Tensor  # one-hot classes or standardised scores, mixed if the rows were
    pooled: Tensor
    head_only_logits: Tensor  # for r2d2: their gradient stops at the head


class FixedBatch(NamedTuple):
    tokens: Bins
    targets: Tensor
    head: Head


class TextModel(Model):
    kind = "text"
    top_factor = 1.0  # in fine-tuning, multiplies the rate of the layers above the encoder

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
        self._set_heads(heads, seed)

    def _set_heads(self, heads: Sequence[Head], seed: int) -> None:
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

    def restarted(self, encoder: Encoder, seed: int = 0) -> TextModel:
        """A model of this shape on another encoder, with nothing learned and no head."""
        return TextModel(encoder, [], self.pooling)

    def represent(self, tokens: Tokens | Bins) -> Tensor:
        """The vector that mixup mixes."""
        return self.encoder.pooled(tokens, self.pooling)

    def refine(self, represented: Tensor) -> Tensor:
        """The vector that a head reads."""
        return represented

    def bounded(self, outputs: Tensor, head: Head) -> Tensor:
        return outputs

    def ridge_targets(self, rows: TextBatch) -> Tensor:
        """What a head should give before `bounded`."""
        return target_matrix(rows)

    def forward(self, batch: TextBatch | FixedBatch) -> TextOutputs:
        pooled = self.represent(batch.tokens)
        targets = batch.targets if isinstance(batch, FixedBatch) else target_matrix(batch)
        targets = targets.to(pooled, non_blocking=True)
        if self.training and self.mixup_alpha:
            pooled, targets = mixup(pooled, targets, self.mixup_alpha)
        pooled, head = self.refine(pooled), batch.head
        dropped = nn.functional.dropout(pooled, head.dropout, self.encoder.training)
        logits, head_only = (
            self.bounded(self.layer(head)(own).to(targets.dtype), head)
            for own in (dropped, pooled.detach())
        )
        return TextOutputs(logits, targets, pooled, head_only)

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

    def fixed(self, batches: Sequence[TextBatch]) -> Sequence[FixedBatch] | None:
        if self.encoder.layout != "packed":
            return None
        device = self.encoder.device
        return [
            FixedBatch(bins, target_matrix(batch).to(device, non_blocking=True), batch.head)
            for batch, bins in zip(
                batches, in_bins([own.tokens for own in batches], device), strict=True
            )
        ]

    def closed_form_loss(
        self, outputs: Sequence[TextOutputs], batches: Sequence[TextBatch]
    ) -> Tensor:
        pooled = torch.cat([own.pooled for own in outputs])
        targets, head = torch.cat([own.targets for own in outputs]), batches[0].head
        # The task's own head learns beside it, so that the run can predict, but moves nothing else.
        logits = torch.cat([own.head_only_logits for own in outputs])
        probe = self.loss(TextOutputs(logits, targets, pooled, logits), batches[0])
        return left_out_loss(pooled, targets, bool(head.labels)) + probe - probe.detach()

    def for_new_task(self, support: TextBatch) -> TextModel:
        """A model on the same encoder, with one head fitted to the support rows."""
        return self.with_head(support.head, self.fit_head(self.features(support.tokens), support))

    def fit_head(self, features: Tensor, rows: TextBatch) -> LinearFit:
        """Guided by a trained head for the same labels, and by what the labels' names mean."""
        priors = [] if (trained := self.trained_weight(rows.head)) is None else [trained]
        if rows.label_names is not None:
            priors.append(nn.functional.normalize(self.features(rows.label_names)))
        fit = fit_ridge(features, self.ridge_targets(rows).to(features.device), priors)
        if not rows.head.labels:
            return replace(fit, left_out=self.bounded(fit.left_out, rows.head))
        classes = torch.tensor(rows.targets, device=features.device)
        return fit.scaled(calibrating_factor(fit.left_out, classes))

    def with_head(self, head: Head, fit: LinearFit) -> TextModel:
        """Shares all but its head with this model."""
        model = copy.copy(self)
        model._modules = dict(self._modules)
        model._set_heads([head], 0)
        model.layer(head).load_state_dict({"weight": fit.weight, "bias": fit.bias})
        return model

    def trained_weight(self, head: Head) -> Tensor | None:
        """The weight of a trained head with the same labels, preferably of the same name."""
        for known in sorted(self.specs, key=lambda known: known.name != head.name):
            if known.pairs == head.pairs and set(known.labels or ()) == set(head.labels or ()):
                weight = self.layer(known).weight.detach()
                if known.labels and head.labels:
                    return weight[[known.labels.index(label) for label in head.labels]]
                return weight
        return None

    def graph_bytes(self, batch: TextBatch) -> int:
        return self.encoder.graph_bytes(batch.tokens)

    @torch.no_grad()
    def features(self, tokens: Tokens) -> Tensor:
        self.eval()
        return self.encoder.in_groups(tokens, lambda own: self.refine(self.represent(own)))

    @torch.no_grad()
    def head_logits(self, features: Tensor, head: Head) -> Tensor:
        return self.bounded(self.layer(head)(features), head).cpu()

    def logits(self, tokens: Tokens, head: Head) -> np.ndarray:
        return self.head_logits(self.features(tokens), head).numpy()


def target_matrix(batch: TextBatch) -> Tensor:
    head, targets = batch.head, torch.tensor(batch.targets)
    if head.labels:
        return nn.functional.one_hot(targets, head.width)
    return ((targets - head.mean) / head.scale)[:, None]


def mixup(vectors: Tensor, targets: Tensor, alpha: float) -> tuple[Tensor, Tensor]:
    """Manifold mixup (Verma et al. 2019)."""
    shape = torch.full((), alpha, dtype=torch.float32, device=vectors.device)
    share = torch.distributions.Beta(shape, shape, validate_args=False).sample()
    partners = torch.randperm(len(vectors), device=vectors.device)
    return (
        share * vectors + (1 - share) * vectors[partners],
        share * targets + (1 - share) * targets[partners],
    )
