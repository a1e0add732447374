import os
import string
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import transformers
from hypothesis import settings

from raymeta.meta.algorithms import maml
from raymeta.meta.inner import InnerLoop, leaves

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")

WORDS = {
    "up": ["rose", "gained", "beat", "grew"],
    "down": ["fell", "lost", "missed", "shrank"],
}
FILLER = ["the", "firm", "bank", "profit", "sales", "today", "again", "shares", "in", "may"]
VOCABULARY = [
    *["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"],
    *WORDS["up"],
    *WORDS["down"],
    *FILLER,
    *string.ascii_lowercase + string.digits,
    *[f"##{character}" for character in string.ascii_lowercase + string.digits],
]


def made_up_rows(count, seed=0):
    """Distinct sentences in which one word gives the label away."""
    rng = np.random.default_rng(seed)
    rows = []
    for number in range(count):
        label = ["up", "down"][number % 2]
        words = [rng.choice(WORDS[label]), *rng.choice(FILLER, rng.integers(1, 6))]
        rows.append((f"{' '.join(rng.permutation(words))} {seed} {number}", label))
    return pd.DataFrame(rows, columns=["text", "label"])


def small_transformer(kind="bert", dropout=0.0, width=32, **extra):
    sizes = {"vocab_size": len(VOCABULARY), "max_position_embeddings": 66}
    if kind == "distilbert":
        sizes |= {"dim": width, "hidden_dim": 2 * width, "n_layers": 2, "n_heads": 2}
        sizes |= {"dropout": dropout, "attention_dropout": dropout}
    else:
        sizes |= {"hidden_size": width, "intermediate_size": 2 * width, "num_hidden_layers": 2}
        sizes |= {"num_attention_heads": 2, "hidden_dropout_prob": dropout}
        sizes |= {"attention_probs_dropout_prob": dropout}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, initializer_range=0.08, **sizes, **extra)
    return transformers.AutoModel.from_config(config, attn_implementation="eager")


@pytest.fixture(scope="session", autouse=True)
def private_token_cache(tmp_path_factory):
    from huggingface_hub import constants

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HOME", constants.HF_HOME)
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        patch.delenv("RAY_ADDRESS", raising=False)
        yield


@pytest.fixture(scope="session")
def encoder(tmp_path_factory):
    """The folder of a small random BERT."""
    folder = tmp_path_factory.mktemp("encoder")
    small_transformer(dropout=0.1).save_pretrained(folder)
    vocabulary = {token: index for index, token in enumerate(VOCABULARY)}
    transformers.BertTokenizer(vocab=vocabulary).save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="session")
def recipe(encoder, tmp_path_factory):
    """A recipe file with a classification task, a pair regression task and a held-out task."""
    folder = tmp_path_factory.mktemp("recipe")
    made_up_rows(80).to_csv(folder / "moves.csv", index=False)
    made_up_rows(40, seed=1).to_csv(folder / "held.csv", index=False)
    pairs = made_up_rows(40, seed=2).assign(other=made_up_rows(40, seed=3).text)
    pairs.assign(label=np.linspace(0, 5, 40)).to_csv(folder / "pairs.csv", index=False)
    (folder / "recipe.yaml").write_text(
        f"""
encoder: {encoder}
tasks:
  - {{path: moves.csv}}
  - {{path: pairs.csv, text_pair: other}}
validation: [{{path: held.csv}}]
inner: {{lr: 1e-2, steps: 2, batch_size: 4}}
outer: {{lr: 2e-3, steps: 8, tasks_per_step: 3}}
evaluation: {{times: 2, episodes: 2}}
mixup_alpha: 0.4
workers: 2
"""
    )
    return folder / "recipe.yaml"


@pytest.fixture(scope="session")
def data_dir():
    if not os.environ.get("RAYMETA_DATA"):
        pytest.skip("RAYMETA_DATA is not set")
    return Path(os.environ["RAYMETA_DATA"])


def assert_gradient_matches_finite_differences(model, support, query):
    """MAML's, along one random direction. The model is in float64."""

    def run(weights):
        return maml(InnerLoop(model, 0.5), leaves(weights), support, query)

    start = dict(model.named_parameters())
    torch.manual_seed(0)
    way = {name: torch.randn_like(own) for name, own in start.items()}
    ahead, behind = (run({n: start[n] + step * way[n] for n in start})[0] for step in (1e-8, -1e-8))
    slope = sum((own * way[name]).sum() for name, own in run(start)[1].items())
    assert float(slope) == pytest.approx(float(ahead - behind) / 2e-8, rel=1e-4)


def command(*arguments):
    return [sys.executable, "-m", "raymeta", *map(str, arguments)]


def run_cli(*arguments, **options):
    return subprocess.run(command(*arguments), capture_output=True, text=True, **options)
