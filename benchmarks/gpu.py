"""Second-order episodes of a randomly initialised BERT-Base on a GPU, beside higher.

    PYTHONPATH=. python benchmarks/gpu.py

Needs only torch, transformers and higher: no Ray, data or downloads. Rows are random, with lengths
like PhraseBank's. TorchOpt joins in if it is installed.
"""

import argparse
import copy
import time
from functools import partial
from importlib.util import find_spec

import numpy as np
import torch
import transformers
from peers import PEERS, PaddedClassifier

from raymeta.batches import Head, TextBatch, Tokens
from raymeta.meta.algorithms import maml
from raymeta.meta.devices import autocast
from raymeta.meta.inner import InnerLoop, SeededBatch, leaves
from raymeta.models.encoder import Encoder
from raymeta.models.text import TextModel

HEAD, LR = Head("random", ("a", "b", "c")), 5e-5


def random_batch(rng: np.random.Generator, rows: int) -> TextBatch:
    offsets = np.cumsum([0, *rng.lognormal(3.3, 0.45, rows).clip(4, 128).astype(int)])
    ids = rng.zipf(1.3, offsets[-1]) % 30_000 + 5
    return TextBatch(Tokens(ids, 0 * ids, offsets), rng.integers(3, size=rows), HEAD)


def our_episode(model: TextModel, precision: str, batches: list[TextBatch]) -> dict:
    batches, rows = model.narrow(batches)
    weights = {name: own[rows.get(name, ...)] for name, own in model.named_parameters()}
    *support, query = (SeededBatch(batch, seed) for seed, batch in enumerate(batches))
    return maml(InnerLoop(model, LR, precision), leaves(weights), support, query)[1]


def peer_episode(model: PaddedClassifier, run, precision: str, batches: list[TextBatch]) -> None:
    with autocast(model.encoder.device, precision):
        run(model, batches, LR)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    for name, default in (("layers", 12), ("width", 768), ("rows", 32), ("episodes", 12)):
        parser.add_argument(f"--{name}", type=int, default=default)
    asked = parser.parse_args()
    config = transformers.BertConfig(
        num_hidden_layers=asked.layers,
        hidden_size=asked.width,
        intermediate_size=4 * asked.width,
        attn_implementation="eager",
    )
    bert, rng = transformers.BertModel(config).to(asked.device), np.random.default_rng(0)
    episodes = [[random_batch(rng, asked.rows) for _ in range(4)] for _ in range(asked.episodes)]
    ours = TextModel(Encoder(copy.deepcopy(bert)), [HEAD]).eval()

    reference = PaddedClassifier(bert, HEAD.width).to(asked.device).eval()
    reference.head[1].load_state_dict(ours.layer(HEAD).state_dict())
    peer_episode(reference, PEERS["maml"]["higher"][0], "float32", episodes[0])
    expected = {name: own.grad for name, own in bert.named_parameters() if ".layer." in name}
    for precision in ("float32", "bf16"):
        grads = our_episode(ours, precision, episodes[0])
        errors = [grads[f"encoder.transformer.{name}"] - own for name, own in expected.items()]
        error, norm = map(torch.nn.utils.get_total_norm, (errors, expected.values()))
        print(f"{precision}: the gradient is within {error / norm:.1e} of higher's in float32")

    def seconds(run) -> float:
        for place, batches in enumerate(episodes):
            if place == len(episodes) // 4:  # after warming up
                torch.get_device_module(asked.device).synchronize()
                started = time.perf_counter()
            run(batches)
        torch.get_device_module(asked.device).synchronize()
        return (time.perf_counter() - started) / (len(episodes) - len(episodes) // 4)

    for precision in ("float32", "bf16"):
        times = {"raymeta": seconds(partial(our_episode, ours.train(), precision))}
        for name, (run, groups) in PEERS["maml"].items():
            if name != "TorchOpt" or find_spec("torchopt"):
                peer = PaddedClassifier(bert, HEAD.width, groups).to(asked.device)
                times[name] = seconds(partial(peer_episode, peer, run, precision))
        print(f"{precision}:", ", ".join(f"{name} {own:.3f} s" for name, own in times.items()))


if __name__ == "__main__":
    main()
