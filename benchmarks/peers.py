"""Second-order MAML as higher's and TorchOpt's own docs write it, on the unmodified encoder."""

import numpy as np
import torch
import transformers
from torch import nn

from raymeta.batches import TextBatch


class PaddedClassifier(nn.Module):
    """Eager attention, which has a second derivative; each batch padded to its longest row."""

    def __init__(self, encoder: str, classes: int) -> None:
        super().__init__()
        self.encoder = transformers.AutoModel.from_pretrained(encoder, attn_implementation="eager")
        self.head = nn.Sequential(
            nn.Dropout(0.1), nn.Linear(self.encoder.config.hidden_size, classes)
        )
        self.train()

    def forward(self, batch: TextBatch) -> torch.Tensor:
        def pad(values: np.ndarray) -> torch.Tensor:
            rows = torch.tensor(values).long().split(batch.tokens.lengths.tolist())
            return nn.utils.rnn.pad_sequence(list(rows), batch_first=True)

        mask = pad(np.ones_like(batch.tokens.ids))
        states = self.encoder(pad(batch.tokens.ids), attention_mask=mask).last_hidden_state
        pooled = (states * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)
        return nn.functional.cross_entropy(self.head(pooled), torch.tensor(batch.targets))


def higher_episode(model: nn.Module, batches: list[TextBatch], lr: float) -> None:
    import higher

    optimiser = torch.optim.SGD(model.parameters(), lr=lr)
    with higher.innerloop_ctx(model, optimiser, copy_initial_weights=False) as (fast, inner):
        for batch in batches[:-1]:
            inner.step(fast(batch))
        fast(batches[-1]).backward()


def torchopt_episode(model: nn.Module, batches: list[TextBatch], lr: float) -> None:
    import torchopt

    start = torchopt.extract_state_dict(model, by="reference")
    inner = torchopt.MetaSGD(model, lr=lr)
    for batch in batches[:-1]:
        inner.step(model(batch))
    model(batches[-1]).backward()
    torchopt.recover_state_dict(model, start)


PEERS = {"higher": higher_episode, "torchopt": torchopt_episode}
