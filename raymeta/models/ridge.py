"""A linear head in closed form, for label sets that no trained head predicts."""

from dataclasses import dataclass

import torch
from torch import Tensor

# Penalties to try, as multiples of a row's mean squared length.
_PENALTIES = torch.logspace(-3, 1.5, 19, dtype=torch.float64)


@dataclass(frozen=True)
class LinearFit:
    weight: Tensor
    bias: Tensor
    left_out: Tensor  # each row's output from the fit on all the other rows


def fit_ridge(features: Tensor, targets: Tensor, prior: Tensor | None = None) -> LinearFit:
    """Ridge regression with the penalty of least leave-one-out error.

    `prior` is the weight of a trained head for the same labels. The fit shrinks towards the
    multiple of it that suits these rows, which is zero where that head is of no use.
    """
    features, targets = features.double(), targets.double()
    feature_mean, target_mean = features.mean(0), targets.mean(0)
    centred, residual = features - feature_mean, targets - target_mean
    weight = features.new_zeros(targets.shape[1], features.shape[1])
    if prior is not None:
        # Class outputs mean the same after a common shift; one-hot targets have none.
        prior = prior.double() - (prior.mean(0) if len(prior) > 1 else 0)
        guess = centred @ prior.T
        trust = ((guess * residual).sum() / guess.square().sum().clamp(min=1e-12)).clamp(min=0)
        weight, residual = trust * prior, residual - trust * guess

    left, singular, right = torch.linalg.svd(centred, full_matrices=False)
    spectrum, projected, squared = singular.square(), left.T @ residual, left.square()

    def left_out_errors(penalty: Tensor) -> Tensor:
        kept = spectrum / (spectrum + penalty)
        leverage = squared @ kept + 1 / len(features)
        return (residual - left @ (kept[:, None] * projected)) / (1 - leverage)[:, None]

    penalties = _PENALTIES.to(features.device) * (spectrum.sum() / len(features)).clamp(min=1e-12)
    penalty = min(penalties, key=lambda value: float(left_out_errors(value).square().sum()))
    weight = weight + (projected.T * (singular / (spectrum + penalty))) @ right
    return LinearFit(
        weight, target_mean - weight @ feature_mean, targets - left_out_errors(penalty)
    )


def as_logits(fit: LinearFit, classes: Tensor) -> LinearFit:
    """Scale a fit to one-hot targets so that its softmax best explains the left-out rows."""
    scales = torch.logspace(0, 1.3, 27, dtype=torch.float64, device=classes.device)
    scale = min(
        scales,
        key=lambda value: float(torch.nn.functional.cross_entropy(fit.left_out * value, classes)),
    )
    return LinearFit(fit.weight * scale, fit.bias * scale, fit.left_out * scale)
