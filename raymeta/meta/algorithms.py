"""Each algorithm turns one episode into a loss and a gradient for the starting weights."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from raymeta.meta.inner import InnerLoop, SeededBatch, Weights, gradient, leaves, pull_back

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
        path.append(inner.step(path[-1], rows, keep_graph=False))
    loss, grads = maml(inner, path.pop(), [], query)
    for rows in reversed(support):
        weights = leaves(path.pop())
        grads = pull_back(grads, inner.step(weights, rows, keep_graph=True), weights)
    return loss, grads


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


ALGORITHMS: dict[str, Algorithm] = {"maml": maml, "fomaml": fomaml, "multitask": multitask}
# Same gradients, less memory, more time.
RECOMPUTED: dict[str, Algorithm] = {"maml": maml_recomputed}
