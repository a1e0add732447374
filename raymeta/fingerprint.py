"""A short digest of a module's weights."""

import xxhash
from torch import nn


def fingerprint(model: nn.Module) -> str:
    digest = xxhash.xxh3_64()
    for parameter in model.parameters():
        digest.update(parameter.detach().cpu().contiguous().numpy().data)
    return digest.hexdigest()
