"""A text model as one of transformers' own sequence classifiers, needing no code of ours.

Those read the first token through a dense layer and an activation, where raymeta averages the
tokens under a linear head. Their stock layers can be set to do just that:

- One more layer attends evenly to all tokens, and its output projection is the head, made large
  enough to drown the first token's own state. A still larger constant fixes the layer norm's
  divisor, which makes that norm linear.
- The dense layer makes each logit tiny and gives it both signs. `f(x) - f(-x)` is then a multiple
  of x for tanh, ReLU and GELU alike, and the classifier scales it back.
"""

import copy
from typing import Any

import torch
import transformers
from torch import nn

from raymeta.batches import Head
from raymeta.models.text import TextModel

# The slope of f(x) - f(-x) at zero, for each architecture's activation.
_SLOPES = {"bert": 2, "roberta": 2, "xlm-roberta": 2, "camembert": 2, "distilbert": 1, "electra": 1}
_DROWNING, _CONSTANT, _TINY = 1e8, 1e13, 1e-5


def fits_a_classifier(model: TextModel, head: Head) -> bool:
    kind = model.encoder.transformer.config.model_type
    return kind in _SLOPES and 2 * head.width + 2 <= model.encoder.width


def plain_encoder(model: TextModel) -> Any:
    """The encoder with transformers' own layers and attention."""
    return _rebuilt(transformers.AutoModel, model, _config(model))


def on_label_scale(model: TextModel, head: Head) -> nn.Linear:
    layer = copy.deepcopy(model.layer(head)).cpu().requires_grad_(False)
    layer.weight.mul_(head.scale)
    layer.bias.mul_(head.scale).add_(head.mean)
    return layer


@torch.no_grad()
def as_classifier(model: TextModel, head: Head) -> Any:
    config, averaging = _config(model), model.pooling == "mean"
    config.num_hidden_layers += averaging
    config.id2label = dict(enumerate(map(str, head.labels or ["score"])))
    config.label2id = {label: place for place, label in config.id2label.items()}
    config.problem_type = "single_label_classification" if head.labels else "regression"
    classifier = _rebuilt(transformers.AutoModelForSequenceClassification, model, config)

    layer = on_label_scale(model, head)
    # What turns the first token's last state into the logits, less their bias.
    reader = _add_averaging(classifier, layer.weight) if averaging else layer.weight
    dense, out = _of_kind(classifier, nn.Linear)[-2:]
    count, slope = head.width, _SLOPES[config.model_type]
    for parameter in (*dense.parameters(), out.weight):
        parameter.zero_()
    dense.weight[: 2 * count] = _TINY * torch.cat([reader, -reader])
    out.weight[:, : 2 * count] = torch.cat([torch.eye(count), -torch.eye(count)], 1) / slope / _TINY
    out.bias.copy_(layer.bias)
    return classifier


def _add_averaging(classifier: Any, weight: torch.Tensor) -> torch.Tensor:
    last = _of_kind(classifier, nn.ModuleList)[0][-1]
    for parameter in last.parameters():
        parameter.zero_()
    for norm in _of_kind(last, nn.LayerNorm):
        norm.weight.fill_(1)
    _, _, value, output, *_ = _of_kind(last, nn.Linear)
    count, width = weight.shape
    value.weight.copy_(torch.eye(width))
    output.weight[: 2 * count] = _DROWNING * torch.cat([weight, -weight])
    output.bias[-2:] = torch.tensor([_CONSTANT, -_CONSTANT])
    # The difference of a logit's two signs is free of whatever the norm subtracts.
    reader = torch.eye(width)[:count] - torch.eye(width)[count : 2 * count]
    return reader * _CONSTANT * (2 / width) ** 0.5 / (2 * _DROWNING)


def _config(model: TextModel) -> Any:
    stored = model.encoder.transformer.config
    return type(stored).from_dict(stored.to_dict())


def _rebuilt(loader: Any, model: TextModel, config: Any) -> Any:
    with torch.random.fork_rng(devices=[]):
        rebuilt = loader.from_config(config, attn_implementation="eager").eval()
    # It may have one layer more, or no pooler.
    rebuilt.base_model.load_state_dict(model.encoder.transformer.state_dict(), strict=False)
    return rebuilt


def _of_kind(module: nn.Module, kind: type) -> list[Any]:
    return [child for child in module.modules() if isinstance(child, kind)]
