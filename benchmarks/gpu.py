"""Outer steps of a randomly initialised encoder on a GPU, beside higher and TorchOpt.

    PYTHONPATH=. python benchmarks/gpu.py [CASE ...]

Needs only torch, transformers and higher: no Ray, data or downloads. raymeta's part is what an
actor does. Rows are random. TorchOpt joins in if it is installed.
"""

import argparse
import copy
import gc
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec

import numpy as np
import torch
import transformers
from peers import PEERS, PaddedClassifier

from raymeta.batches import Head, TextBatch, Tokens
from raymeta.meta.devices import autocast
from raymeta.meta.episodes import Episode
from raymeta.meta.learner import Learner, LearnerSettings
from raymeta.meta.update import OuterUpdate, Schedule, initial_state
from raymeta.models.encoder import Encoder
from raymeta.models.text import TextModel
from raymeta.protocol import Task

HEAD, LR = Head("random", ("a", "b", "c"), dropout=0.1), 5e-5


@dataclass(frozen=True)
class Case(Task):
    """By default BERT-Base, and lengths like PhraseBank's."""

    layers: int = 12
    width: int = 768
    rows: int = 32
    median: int = 27
    spread: float = 0.45
    algorithm: str = "maml"
    episodes: int = 4  # in a step
    cuda_graphs: bool = True

    name, head, size = "random", "random", 10_000

    def sample(self, rng, sizes) -> list[TextBatch]:
        def batch(rows: int) -> TextBatch:
            lengths = self.median * rng.lognormal(0, self.spread, rows)
            offsets = np.cumsum([0, *lengths.clip(4, 128).astype(int)])
            ids = rng.zipf(1.3, offsets[-1]) % 30_000 + 5
            return TextBatch(Tokens(ids, 0 * ids, offsets), rng.integers(3, size=rows), HEAD)

        return list(map(batch, sizes))

    def step(self, number: int) -> list[Episode]:
        return [Episode(0, (self.rows,) * 4, (number, slot), 1) for slot in range(self.episodes)]

    def batches(self, episode: Episode) -> list[TextBatch]:
        return self.sample(np.random.default_rng(episode.key), episode.sizes)

    def encoder(self, dropout: float = 0.1) -> transformers.BertModel:
        config = transformers.BertConfig(
            num_hidden_layers=self.layers,
            hidden_size=self.width,
            intermediate_size=4 * self.width,
            hidden_dropout_prob=dropout,
            attention_probs_dropout_prob=dropout,
            attn_implementation="eager",
        )
        with torch.device(DEVICE):
            return transformers.BertModel(config)


CASES = {
    "sentences": Case(),
    "one-episode": Case(episodes=1),
    "no-graphs": Case(cuda_graphs=False),
    "pairs": Case(median=65),
    "equal": Case(median=64, spread=0),
    "minilm": Case(layers=6, width=384),
    "first-order": Case(algorithm="fomaml"),
    "toy": Case(layers=1, width=48, rows=4, episodes=1),
}
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
MEMORY = int(0.6 * torch.cuda.mem_get_info()[1]) if DEVICE.type == "cuda" else 2**32


def learner_for(case: Case, model: TextModel, precision: str) -> Learner:
    settings = LearnerSettings(case.algorithm, LR, 3, "auto", precision, case.cuda_graphs)
    return Learner(model, settings, MEMORY)


def gradient_error(case: Case, precision: str) -> float:
    """Of a replayed episode without dropout, relative to higher's gradient in float32."""
    bert, (episode, *_) = case.encoder(dropout=0), case.step(0)
    model = TextModel(Encoder(copy.deepcopy(bert)), [HEAD])
    model.encoder.train = lambda mode: model.encoder  # keeps the head's dropout off too
    reference = PaddedClassifier(bert, HEAD.width).to(DEVICE).eval()
    reference.head[1].load_state_dict(model.layer(HEAD).state_dict())
    PEERS[case.algorithm]["higher"][0](reference, case.batches(episode), LR)
    learner = learner_for(case, model, precision)
    for _ in range(3):
        sums = learner.layout.zeros(learner.weights, DEVICE)
        learner.add_gradients([(case, episode)], sums)
    ours = learner.layout.views(sums)
    expected = {name: own.grad for name, own in bert.named_parameters() if own.grad is not None}
    errors = [ours[f"encoder.transformer.{name}"] - own for name, own in expected.items()]
    return float(
        torch.nn.utils.get_total_norm(errors) / torch.nn.utils.get_total_norm(expected.values())
    )


def our_step(case: Case, precision: str) -> Callable[[int], None]:
    learner = learner_for(case, TextModel(Encoder(case.encoder()), [HEAD]), precision)
    update = OuterUpdate(initial_state(learner.weights), Schedule(LR, 10_000, 0.1, 1.0))

    def step(number: int) -> None:
        sums = learner.layout.zeros(learner.weights, DEVICE)
        losses = learner.add_gradients([(case, episode) for episode in case.step(number)], sums)
        assert None not in losses
        update.apply(number, sums, case.episodes)

    return step


def peer_step(case: Case, name: str, precision: str) -> Callable[[int], None]:
    run_episode, groups = PEERS[case.algorithm][name]
    model = PaddedClassifier(case.encoder(), HEAD.width, groups).to(DEVICE)
    outer = torch.optim.Adamax(model.parameters(), LR)

    def step(number: int) -> None:
        for episode in case.step(number):
            with autocast(DEVICE, precision):
                run_episode(model, case.batches(episode), LR)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        outer.step()
        outer.zero_grad()

    return step


def report(name: str, case: Case, step: Callable[[int], None], warm_up: int, timed: int) -> None:
    device, seconds = torch.get_device_module(DEVICE), []
    for number in range(1, warm_up + timed + 1):
        started = time.perf_counter()
        step(number)
        device.synchronize()
        seconds.append(time.perf_counter() - started)
    each = 1000 * np.array(seconds[warm_up:]) / case.episodes
    extra = sum(seconds) - len(seconds) * np.median(seconds[warm_up:])
    memory = torch.cuda.memory_reserved() / 1e9 if DEVICE.type == "cuda" else np.nan
    print(
        f"  {name:20} ms an episode: median {np.median(each):6.1f}, mean {each.mean():6.1f}; "
        f"{extra:4.1f} s to warm up; {memory:4.1f} GB",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "cases", nargs="*", default=["sentences"], metavar="CASE", help=", ".join(CASES)
    )
    parser.add_argument("--peers", nargs="*", default=["higher", "TorchOpt", "by length"])
    parser.add_argument("--steps", type=int, default=20, help="timed; the peers take a fifth")
    asked = parser.parse_args()
    for name in asked.cases:
        case = CASES[name]
        for precision in ("float32", "bf16"):
            print(f"{name}, {precision}: gradient within {gradient_error(case, precision):.1e}")
            contenders = {"raymeta": (partial(our_step, case), asked.steps, asked.steps)}
            for peer in asked.peers:
                if peer in PEERS[case.algorithm] and (peer != "TorchOpt" or find_spec("torchopt")):
                    contenders[peer] = (partial(peer_step, case, peer), 1, -(-asked.steps // 5))
            for contender, (make, *counts) in contenders.items():
                gc.collect()
                torch.cuda.empty_cache()
                report(contender, case, make(precision), *counts)


if __name__ == "__main__":
    main()
