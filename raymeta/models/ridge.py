"""A linear head in closed form, for label sets that no trained head predicts."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

# Penalties to try, as multiples of a row's mean squared length.
_PENALTIES = torch.logspace(-3, 1.5, 19, dtype=torch.float64)
_USUAL_PENALTY = 0.7
_PULL = 2.0
_EPISODE_LOGIT_SCALE = 6.0


@dataclass(frozen=True)
class LinearFit:
    weight: Tensor
    bias: Tensor
    left_out: Tensor  # each row's output from the fit on all the other rows

    def scaled(self, factor: float) -> LinearFit:
        return LinearFit(self.weight * factor, self.bias * factor, self.left_out * factor)


def fit_ridge(features: Tensor, targets: Tensor, priors: Sequence[Tensor] = ()) -> LinearFit:
    """Ridge regression with the penalty chosen by leave-one-out error.

    `priors` are guesses at the weight, such as a trained head for the same labels. The fit shrinks
    towards the mix of them that suits these rows, which is zero where they are of no use.
    """
    features, targets = features.double(), targets.double()
    feature_mean, target_mean = features.mean(0), targets.mean(0)
    centred, residual = features - feature_mean, targets - target_mean
    weight = features.new_zeros(targets.shape[1], features.shape[1])
    if priors:
        weight = _mixed_prior(centred, residual, priors)
        residual = residual - centred @ weight.T

    left, singular, right = torch.linalg.svd(centred, full_matrices=False)
    spectrum, projected, squared = singular.square(), left.T @ residual, left.square()
    unit = (spectrum.sum() / len(features)).clamp(min=1e-12)

    def left_out_errors(penalty: Tensor) -> Tensor:
        kept = spectrum / (spectrum + penalty * unit)
        leverage = squared @ kept + 1 / len(features)
        return (residual - left @ (kept[:, None] * projected)) / (1 - leverage)[:, None]

    def cost(penalty: Tensor) -> float:
        # From a few rows the error alone is noisy, so it must outweigh a pull to the usual value.
        misfit = len(features) / 2 * left_out_errors(penalty).square().sum().clamp(min=1e-12).log()
        return float(misfit + _PULL * (penalty / _USUAL_PENALTY).log().square())

    penalty = min(_PENALTIES.to(features.device), key=cost)
    weight = weight + (projected.T * (singular / (spectrum + penalty * unit))) @ right
    return LinearFit(
        weight, target_mean - weight @ feature_mean, targets - left_out_errors(penalty)
    )


def _mixed_prior(centred: Tensor, residual: Tensor, priors: Sequence[Tensor]) -> Tensor:
    """Least squares with no negative share, by coordinate descent."""
    # Class outputs mean the same after a common shift; one-hot targets have none.
    weights = torch.stack([p.double() - (p.mean(0) if len(p) > 1 else 0) for p in priors])
    guesses = (centred @ weights.mT).flatten(1)
    gram, agreement = guesses @ guesses.T, guesses @ residual.flatten()
    trust = torch.zeros_like(agreement)
    for place in list(range(len(priors))) * 30:
        change = (agreement[place] - gram[place] @ trust) / gram[place, place].clamp(min=1e-12)
        trust[place] = (trust[place] + change).clamp(min=0)
    return torch.tensordot(trust, weights, 1)


def left_out_loss(features: Tensor, targets: Tensor, classes: bool) -> Tensor:
    """The differentiable loss of each row under ridge regression on all the others."""
    unit = torch.nn.functional.normalize(features.to(targets.dtype))
    gram = unit @ unit.T + 1 + torch.eye(len(unit), device=unit.device)
    inverse = torch.linalg.inv_ex(gram).inverse  # `inv` waits for a GPU, to check the result
    outputs = targets - inverse @ targets / inverse.diagonal()[:, None]
    if classes:
        return torch.nn.functional.cross_entropy(outputs * _EPISODE_LOGIT_SCALE, targets)
    return torch.nn.functional.mse_loss(outputs, targets)


def calibrating_factor(logits: Tensor, classes: Tensor) -> float:
    """The multiple of held-out logits whose softmax best explains their rows.

    Targets are smoothed by the rule of succession, so that a few right answers are not certainty.
    """
    smoothing = logits.shape[1] / sum(logits.shape)

    def loss(factor: float) -> float:
        scaled = logits * factor
        return float(torch.nn.functional.cross_entropy(scaled, classes, label_smoothing=smoothing))

    return min(torch.logspace(-1, 1.6, 79).tolist(), key=loss)
