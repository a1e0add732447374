"""MAML as higher's and TorchOpt's own docs write it, on the unmodified encoder."""

import higher
import numpy as np
import torch
from torch import nn

from raymeta.batches import TextBatch, Tokens


class PaddedClassifier(nn.Module):
    """Eager attention, which has a second derivative; each batch padded to its longest row.

    With `groups`, a batch is first cut by length, so that little of it is padding.
    """

    def __init__(self, encoder: nn.Module, outputs: int, groups: int = 1) -> None:
        super().__init__()
        self.encoder, self.groups = encoder, groups
        self.head = nn.Sequential(nn.Dropout(0.1), nn.Linear(encoder.config.hidden_size, outputs))
        self.train()

    def forward(self, batch: TextBatch) -> torch.Tensor:
        parts = np.array_split(np.argsort(batch.tokens.lengths, kind="stable"), self.groups)
        outputs = self.head(torch.cat([self.pooled(batch.tokens.take(rows)) for rows in parts]))
        targets = torch.tensor(batch.targets[np.concatenate(parts)], device=outputs.device)
        if batch.head.labels:
            return nn.functional.cross_entropy(outputs, targets)
        return nn.functional.mse_loss(outputs[:, 0], targets.float())

    def pooled(self, tokens: Tokens) -> torch.Tensor:
        def pad(values: np.ndarray) -> torch.Tensor:
            rows = torch.tensor(values).long().split(tokens.lengths.tolist())
            return nn.utils.rnn.pad_sequence(list(rows), batch_first=True).to(self.encoder.device)

        mask = pad(np.ones_like(tokens.ids))
        inputs = {"attention_mask": mask, "token_type_ids": pad(tokens.segments)}
        states = self.encoder(pad(tokens.ids), **inputs).last_hidden_state
        return (states * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)


def higher_episode(model: nn.Module, batches: list[TextBatch], lr: float) -> None:
    optimiser = torch.optim.SGD(model.parameters(), lr=lr)
    with higher.innerloop_ctx(model, optimiser, copy_initial_weights=False) as (fast, inner):
        for batch in batches[:-1]:
            inner.step(fast(batch))
        fast(batches[-1]).backward()


def higher_first_order_episode(model: nn.Module, batches: list[TextBatch], lr: float) -> None:
    optimiser = torch.optim.SGD(model.parameters(), lr=lr)
    with higher.innerloop_ctx(model, optimiser, track_higher_grads=False) as (fast, inner):
        for batch in batches[:-1]:
            inner.step(fast(batch))
        fast(batches[-1]).backward()
        for own, adapted in zip(model.parameters(), fast.parameters(), strict=True):
            if adapted.grad is not None:
                own.grad = adapted.grad if own.grad is None else own.grad.add_(adapted.grad)


def torchopt_episode(model: nn.Module, batches: list[TextBatch], lr: float) -> None:
    import torchopt

    start = torchopt.extract_state_dict(model, by="reference")
    inner = torchopt.MetaSGD(model, lr=lr)
    for batch in batches[:-1]:
        inner.step(model(batch))
    model(batches[-1]).backward()
    torchopt.recover_state_dict(model, start)


# For each algorithm: a peer's episode, and the groups by length that it cuts a batch into.
PEERS = {
    "maml": {
        "higher": (higher_episode, 1),
        "TorchOpt": (torchopt_episode, 1),
        "by length": (higher_episode, 3),
    },
    "fomaml": {
        "higher": (higher_first_order_episode, 1),
        "by length": (higher_first_order_episode, 3),
    },
}
