"""Any Hugging Face encoder behind one call, run on the fastest layout that is right for it."""

import inspect
import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn

from raymeta.batches import Tokens
from raymeta.errors import RaymetaError, first_line
from raymeta.models.arrays import on_device
from raymeta.models.bins import Bins
from raymeta.models.kernels import use_fast_kernels
from raymeta.models.packing import PACKED_ATTENTION, Buckets, packed_length, plan_buckets
from raymeta.models.segments import segment_mean

log = logging.getLogger(__name__)

# packed: one row, no padding. padded: from embeddings. plain: from ids, with the whole table.
Layout = Literal["packed", "padded", "plain"]
Pooling = Literal["mean", "cls"]

# MPNet and DeBERTa accept a registered attention function and ignore it, so packing is opt-in.
_PACKABLE = {"bert", "distilbert", "roberta", "xlm-roberta", "camembert", "electra"}
_INFERENCE_TOKENS = {"cpu": 2048, "cuda": 32768}


class Encoder(nn.Module):
    """Takes over `transformer`: its attention and CPU kernels are switched in place."""

    def __init__(self, transformer: Any) -> None:
        super().__init__()
        self.transformer = transformer
        config = transformer.config
        self.width: int = config.hidden_size
        self.pad_id: int = getattr(config, "pad_token_id", None) or 0
        self.has_segments = (
            getattr(config, "type_vocab_size", 0) > 1
            and "token_type_ids" in inspect.signature(transformer.forward).parameters
        )
        # RoBERTa and its kin count positions from just after the padding id.
        positions = getattr(getattr(transformer, "embeddings", None), "position_embeddings", None)
        reserved = getattr(positions, "padding_idx", None)
        self.first_position: int = 0 if reserved is None else reserved + 1
        limit = getattr(config, "max_position_embeddings", None) or -1  # -1: it has none
        self.longest_row: int = (limit if limit > 0 else 512) - self.first_position
        use_fast_kernels(transformer)
        self.layout = self._fastest_right_layout()
        # A narrowed table has another token in the padding row. Masks already hide the padding.
        if self.layout != "plain":
            self._table.padding_idx = None

    @property
    def _table(self) -> nn.Embedding:
        return self.transformer.get_input_embeddings()

    @property
    def _heads(self) -> int:
        return self.transformer.config.num_attention_heads

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    def forward(self, tokens: Tokens) -> Tensor:
        """The last layer's states, one for each token, with the rows end to end."""
        return self._states(tokens, self.layout)

    def pooled(self, tokens: Tokens | Bins, pooling: Pooling) -> Tensor:
        if isinstance(tokens, Bins):
            ids, segments, positions, owners, firsts = tokens
            states = self._packed_states(ids, segments, positions, tokens.mask(self._heads))
        else:
            states = self(tokens)
            owners, firsts = self._tensor(tokens.owners), self._tensor(tokens.offsets[:-1])
        if pooling == "cls":
            return states.index_select(0, firsts)
        return segment_mean(states, owners.flatten(), len(firsts) + 1)[:-1]

    @torch.no_grad()
    def in_groups(self, tokens: Tokens, compute: Callable[[Tokens], Tensor]) -> Tensor:
        """A vector of this width for each row, computed over rows of similar length."""
        vectors = torch.empty(len(tokens), self.width, device=self.device)
        order = np.argsort(tokens.lengths, kind="stable")
        groups = np.cumsum(tokens.lengths[order]) // _INFERENCE_TOKENS[self.device.type]
        for rows in filter(len, np.split(order, np.flatnonzero(np.diff(groups)) + 1)):
            vectors[torch.as_tensor(rows)] = compute(tokens.take(rows)).to(vectors.dtype)
        return vectors

    def embed(self, tokens: Tokens, pooling: Pooling) -> Tensor:
        return self.eval().in_groups(tokens, lambda own: self.pooled(own, pooling))

    def graph_bytes(self, tokens: Tokens) -> int:
        config, lengths = self.transformer.config, tokens.lengths
        if self.layout != "packed":
            lengths = np.full_like(lengths, lengths.max())
        # Floats that a layer keeps, fitted to the memory measured for BERT's shape.
        states = 52 * self.width * lengths.sum()
        attention = 8 * self._heads * np.square(lengths).sum()
        return int(4 * config.num_hidden_layers * (states + attention))

    def narrow(self, batches: Sequence[Tokens]) -> tuple[Sequence[Tokens], Tensor | None]:
        """The embedding rows that the batches use, and the batches with ids into those rows."""
        if self.layout == "plain" or not self._table.weight.requires_grad:
            return batches, None
        used = np.unique(np.concatenate([tokens.ids for tokens in batches]))
        narrowed = [replace(tokens, ids=np.searchsorted(used, tokens.ids)) for tokens in batches]
        return narrowed, self._tensor(used)

    def table_name(self) -> str:
        return next(name for name, value in self.named_parameters() if value is self._table.weight)

    def _states(self, tokens: Tokens, layout: Layout) -> Tensor:
        count, positions = len(tokens.ids), tokens.positions
        if layout == "packed":
            shape, slots = (1, packed_length(count)), np.arange(count)
        else:
            shape = (len(tokens), int(tokens.lengths.max()))
            slots = tokens.owners * shape[1] + positions

        def spread(values: np.ndarray | int, filler: int = 0) -> Tensor:
            grid = np.full(shape, filler, dtype=np.int64)
            grid.flat[slots] = values
            return self._tensor(grid)

        ids, segments = (
            spread(tokens.ids, self.pad_id * (layout == "plain")),
            spread(tokens.segments),
        )
        if layout == "packed":
            buckets = plan_buckets(tokens.offsets, shape[1], self._heads, self.device)
            states = self._packed_states(ids, segments, spread(positions), buckets)
        else:
            words = {"input_ids": ids} if layout == "plain" else {"inputs_embeds": self._table(ids)}
            states = self._run(segments, attention_mask=spread(1), **words)
        return states.index_select(0, self._tensor(slots))

    def _packed_states(
        self, ids: Tensor, segments: Tensor, positions: Tensor, buckets: Buckets | Tensor
    ) -> Tensor:
        inputs = {
            "inputs_embeds": self._table(ids),
            "position_ids": positions + self.first_position,
        }
        return self._run(segments, buckets=buckets, **inputs)

    def _run(self, segments: Tensor, **inputs: Any) -> Tensor:
        if self.has_segments:
            inputs["token_type_ids"] = segments
        return self.transformer(**inputs).last_hidden_state.flatten(0, 1).to(self.transformer.dtype)

    def _tensor(self, values: np.ndarray) -> Tensor:
        return on_device(values.astype(np.int64, copy=False), self.device)

    @torch.no_grad()
    def _fastest_right_layout(self) -> Layout:
        """Try each layout on a few made-up rows, against the encoder's ordinary call."""
        config = self.transformer.config
        ids = np.random.default_rng(0).integers(5, min(config.vocab_size, 1000), size=21)
        probe = Tokens(ids, np.arange(21) % 2, np.array([0, 7, 10, 21]))
        self.eval()
        self._use_attention("eager")
        try:
            expected = self._states(probe, "plain")
        except Exception as error:
            raise RaymetaError(
                f"A {config.model_type!r} model does not work as a text encoder "
                f"({first_line(error)}). Choose one such as google-bert/bert-base-uncased."
            ) from error
        packable = config.model_type in _PACKABLE and not getattr(config, "is_decoder", False)
        layouts: list[Layout] = ["packed", "padded"] if packable else ["padded"]
        for layout in layouts:
            self._use_attention(PACKED_ATTENTION if layout == "packed" else "eager")
            try:
                if (self._states(probe, layout) - expected).norm() <= 1e-4 * expected.norm():
                    return layout
            except (TypeError, ValueError, RuntimeError) as error:
                log.debug("The %s layout failed: %s", layout, error)
        return "plain"

    def _use_attention(self, implementation: str) -> None:
        if self.transformer.config._attn_implementation != implementation:
            self.transformer.set_attn_implementation(implementation)
