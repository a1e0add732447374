"""SSENM: the text model, with three memories and an MLP between its encoder and its heads."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from torch import Tensor, nn

from raymeta.batches import Head, Role, TextBatch, Tokens
from raymeta.models.bins import Bins
from raymeta.models.encoder import Encoder, Pooling
from raymeta.models.joining import with_rivals
from raymeta.models.kernels import use_fast_kernels
from raymeta.models.memories import SemanticMemory, SyntacticMemory, TargetMemory, Words
from raymeta.models.text import FixedBatch, TextModel

ADAPT_MIXUP_ALPHA = 0.2
_RIDGE_RANGE = 0.9  # a score at the very end of the scale would need an infinite output


@dataclass(frozen=True)
class Parts:
    """With no memory, the pooled vector stands in."""

    target: bool = True
    semantic: bool = True
    syntactic: Literal["egcn", "gcn", "none"] = "egcn"
    mlp: bool = True
    # These two are not in the paper.
    near: bool = False
    joins: bool = False


PLAIN = Parts(target=False, semantic=False, syntactic="none", mlp=False)


@dataclass(frozen=True)
class Explanation:
    roles: np.ndarray  # for each word
    attention: np.ndarray
    arcs: list[tuple[int, int, float]]  # a word, its parent, and their mean weight for each other


class Ssenm(TextModel):
    kind = "ssenm"
    top_factor = 10.0

    def __init__(
        self,
        encoder: Encoder,
        heads: Sequence[Head],
        pooling: Pooling = "mean",
        mixup_alpha: float = 0.0,
        seed: int = 0,
        parts: Parts = Parts(),
    ) -> None:
        super().__init__(encoder, heads, pooling, mixup_alpha, seed)
        self.parts, width = parts, encoder.width
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            self.memories = nn.ModuleDict()
            if parts.target:
                self.memories["target"] = TargetMemory(width)
            if parts.semantic:
                self.memories["semantic"] = SemanticMemory(width, parts.near)
            if parts.syntactic != "none":
                self.memories["syntactic"] = SyntacticMemory(
                    width, parts.syntactic == "egcn", parts.near
                )
            joined = width * max(1, len(self.memories))
            self.fusion = nn.Linear(joined, width)
            nn.init.orthogonal_(self.fusion.weight)
        if not parts.mlp and joined == width:
            self.fusion = nn.Identity()  # type: ignore[assignment]
        for module in (self.memories, self.fusion):
            use_fast_kernels(module.to(encoder.device))

    def restarted(self, encoder: Encoder, seed: int = 0) -> Ssenm:
        return Ssenm(encoder, [], self.pooling, self.mixup_alpha, seed, self.parts)

    def fixed(self, batches: Sequence[TextBatch]) -> Sequence[FixedBatch] | None:
        return None if self.memories else super().fixed(batches)

    def varied(self, batch: TextBatch, rng: np.random.Generator) -> TextBatch:
        return with_rivals(batch, self.encoder.longest_row, rng) if self.parts.joins else batch

    def represent(self, tokens: Tokens | Bins) -> Tensor:
        if isinstance(tokens, Bins) or not self.memories:
            return super().represent(tokens)
        words = Words.of(self.encoder(tokens), tokens)
        return torch.cat([memory(words) for memory in self.memories.values()], 1)

    def refine(self, represented: Tensor) -> Tensor:
        fused = self.fusion(represented)
        return fused.relu() if self.parts.mlp else fused

    def bounded(self, outputs: Tensor, head: Head) -> Tensor:
        return outputs if head.labels else 2 * outputs.sigmoid() - 1

    def ridge_targets(self, rows: TextBatch) -> Tensor:
        targets = super().ridge_targets(rows)
        return (
            targets if rows.head.labels else 2 * targets.clamp(-_RIDGE_RANGE, _RIDGE_RANGE).atanh()
        )

    @torch.no_grad()
    def explain(self, tokens: Tokens) -> Explanation:
        """For one row. A memory that is switched off shows nothing."""
        words = Words.of(self.eval().encoder(tokens), tokens)
        attention, arcs = np.zeros(len(words.rows)), []
        for memory in self.memories.values():
            if isinstance(memory, SemanticMemory):
                attention[words.roles != Role.OTHER_TARGET] = memory.attention(words)[0].tolist()
            elif isinstance(memory, SyntacticMemory):
                weights = memory.edge_weights(words)[len(words.rows) :].view(2, -1).mean(0).tolist()
                children = np.flatnonzero(words.parents >= 0)
                arcs = list(
                    zip(children.tolist(), words.parents[children].tolist(), weights, strict=True)
                )
        return Explanation(words.roles, attention, arcs)
