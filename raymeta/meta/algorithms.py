"""Each algorithm turns one episode into a loss and a gradient for the starting weights."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from raymeta.meta.inner import InnerLoop, SeededBatch, Weights, gradient, leaves

Algorithm = Callable[
    [InnerLoop, Weights, Sequence[SeededBatch], SeededBatch], tuple[Tensor, Weights]
]


def maml(
    inner: InnerLoop, start: Weights, support: Sequence[SeededBatch], query: SeededBatch
) -> tuple[Tensor, Weights]:
    """The exact gradient of the query loss after adapting (Finn, Abbeel and Levine 2017)."""
    loss = inner.loss(inner.adapt(start, support, keep_graph=True), query)
    return loss.detach(), gradient(loss, start)


def maml_recomputed(
    inner: InnerLoop, start: Weights, support: Sequence[SeededBatch], query: SeededBatch
) -> tuple[Tensor, Weights]:
    """`maml`'s gradient with one batch's graph in memory at a time.

    Steps keep only their weights, and are run again on the way back.
    """
    path = [start]
    for rows in support:
        path.append(leaves(_compacted(inner.step(path[-1], rows, keep_graph=False))))
    loss, grads = maml(inner, path.pop(), [], query)
    for rows in reversed(support):
        grads = _compacted(grads)
        grads = inner.pull_back(grads, path.pop(), rows)
    return loss, grads


def _compacted(weights: Weights) -> Weights:
    """In one buffer. Scattered, they would break up the memory that the next graph needs."""
    flat = torch.cat([own.detach().flatten() for own in weights.values()])
    parts = flat.split([own.numel() for own in weights.values()])
    return {name: part.view_as(weights[name]) for name, part in zip(weights, parts, strict=True)}


def fomaml(
    inner: InnerLoop, start: Weights, support: Sequence[SeededBatch], query: SeededBatch
) -> tuple[Tensor, Weights]:
    """The query gradient at the adapted weights, applied to the start (same paper, section 5.2)."""
    adapted = inner.adapt(start, support, keep_graph=False)
    loss = inner.loss(adapted, query)
    return loss.detach(), gradient(loss, adapted)


def multitask(
    inner: InnerLoop, start: Weights, support: Sequence[SeededBatch], query: SeededBatch
) -> tuple[Tensor, Weights]:
    """The baseline: the mean loss of the same batches, with no adapting (Caruana 1997)."""
    batches = [*support, query]
    total = torch.zeros((), device=inner.device)
    grads = {name: torch.zeros_like(value) for name, value in start.items()}
    for rows in batches:
        loss = inner.loss(start, rows) / len(batches)
        total += loss.detach()
        for name, grad in gradient(loss, start).items():
            grads[name] += grad
    return total, grads


def reptile(
    inner: InnerLoop, start: Weights, support: Sequence[SeededBatch], query: SeededBatch
) -> tuple[Tensor, Weights]:
    """Towards the weights after a step on every batch (Nichol, Achiam and Schulman 2018).

    That direction is the mean gradient along the way, which loses no digits to a subtraction.
    """
    batches, weights = [*support, query], start
    mean = {name: torch.zeros_like(value) for name, value in start.items()}
    for rows in batches:
        loss = inner.loss(weights, rows)
        for name, grad in gradient(loss, weights).items():
            mean[name] += grad / len(batches)
        distance = inner.lr * len(batches)
        weights = leaves({name: start[name].detach() - distance * mean[name] for name in start})
    return loss.detach(), mean


def on_heads(algorithm: Algorithm) -> Algorithm:
    """ANIL: only the head moves in the inner loop (Raghu, Raghu, Bengio and Vinyals 2020)."""
    return lambda inner, *episode: algorithm(inner.heads_only(), *episode)


def r2d2(
    inner: InnerLoop, start: Weights, support: Sequence[SeededBatch], query: SeededBatch
) -> tuple[Tensor, Weights]:
    """A ridge head in place of inner steps (Bertinetto, Henriques, Torr and Vedaldi 2019).

    Each row of the episode is in turn the query, with all the others as its support.
    """
    batches = [*support, query]
    outputs = [inner.outputs(start, rows) for rows in batches]
    loss = inner.model.closed_form_loss(outputs, [rows.batch for rows in batches])
    return loss.detach(), gradient(loss, start)


ALGORITHMS: dict[str, Algorithm] = {
    "maml": maml,
    "fomaml": fomaml,
    "reptile": reptile,
    "anil": on_heads(maml),
    "r2d2": r2d2,
    "multitask": multitask,
}
# Same gradients, less memory, more time.
RECOMPUTED: dict[str, Algorithm] = {"maml": maml_recomputed, "anil": on_heads(maml_recomputed)}
