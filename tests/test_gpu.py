"""The GPU path. What needs no GPU is checked without one."""

import copy
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import small_transformer
from hypothesis import given
from hypothesis import strategies as st
from test_gradients import HEAD, RandomText, assert_agree, needs_gpu

from raymeta.batches import DayBatch, TextBatch, Tokens
from raymeta.meta import replaying
from raymeta.meta.algorithms import ALGORITHMS, maml
from raymeta.meta.episodes import Episode
from raymeta.meta.inner import InnerLoop, SeededBatch, leaves
from raymeta.meta.learner import Learner, LearnerSettings
from raymeta.models.bins import in_bins
from raymeta.models.encoder import Encoder
from raymeta.models.rates import LearnedRates
from raymeta.models.ssenm import Ssenm
from raymeta.models.stock import PRICE_FEATURES, Shape, StockModel
from raymeta.models.text import TextModel

ROOT = Path(__file__).parent.parent
KINDS = [TextModel, Ssenm, StockModel]


def model_and_batch(kind):
    marks = np.array([[2, 0, 1], [1, 1, -1], [0, -1, -1]] * 2)
    tokens = Tokens(np.arange(5, 11), np.zeros(6, int), np.array([0, 3, 6]), marks)
    encoder, two = Encoder(small_transformer()), np.arange(2)
    if kind is not StockModel:
        return kind(encoder, [HEAD]), TextBatch(tokens, two, HEAD)
    prices = np.zeros((2, PRICE_FEATURES), np.float32)
    batch = DayBatch(tokens, np.arange(3), prices, two[:, None], two, two, HEAD)
    return StockModel(encoder, HEAD, Shape(frozen=False)), batch


def gradient_of(model, batches, algorithm=maml, precision="float32"):
    *support, query = (SeededBatch(batch, 0) for batch in batches)
    start = leaves(dict(model.train().named_parameters()))
    return algorithm(InnerLoop(model, 0.05, precision), start, support, query)[1]


def on_cpu(grads):
    return {name: own.cpu() for name, own in grads.items()}


@pytest.mark.parametrize("algorithm", ["maml", "fomaml"])
@pytest.mark.parametrize("kind", KINDS)
def test_an_episode_reads_nothing_back_from_its_device(kind, algorithm):
    """Tensors on the meta device have no values, so whatever would wait for one fails."""
    model, batch = model_and_batch(kind)
    grads = gradient_of(model.to("meta"), [batch] * 2, ALGORITHMS[algorithm])
    assert all(own.is_meta for own in grads.values())


@given(st.lists(st.lists(st.integers(1, 300), min_size=1, max_size=40), min_size=1, max_size=3))
def test_bins_hold_every_row_whole_and_in_one_shape(batches):
    offsets = [np.cumsum([0, *lengths]) for lengths in batches]
    tokens = [Tokens(np.arange(own[-1]), np.arange(own[-1]) % 2, own) for own in offsets]
    binned = in_bins(tokens, torch.device("cpu"))
    assert len({bins.ids.shape for bins in binned}) == 1
    for own, bins in zip(tokens, binned, strict=True):
        for row, first in enumerate(bins.firsts.tolist()):
            place, start = divmod(first, bins.ids.shape[1])
            held = bins.owners[place] == row
            assert held[start] and bins.positions[place, held].tolist() == list(
                range(own.lengths[row])
            )
            assert bins.ids[place, held].tolist() == list(range(*own.offsets[row : row + 2]))


@pytest.mark.parametrize("pooling", ["mean", "cls"])
@pytest.mark.parametrize("kind", ["bert", "distilbert", "roberta"])
def test_fixed_shapes_change_no_gradient(kind, pooling):
    model = TextModel(Encoder(small_transformer(kind)), [HEAD], pooling)
    batches = RandomText().sample(np.random.default_rng(0), [9, 9, 4])
    assert_agree(gradient_of(model, model.fixed(batches)), gradient_of(model, batches), 1e-5)


@needs_gpu
@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.parametrize("kind", KINDS)
def test_every_model_and_algorithm_agrees_with_the_cpu(kind, algorithm):
    model, batch = model_and_batch(kind)
    expected = gradient_of(model, [batch] * 3, ALGORITHMS[algorithm])
    for precision, tolerance in (("float32", 1e-3), ("bf16", 0.2)):
        grads = on_cpu(gradient_of(model.cuda(), [batch] * 3, ALGORITHMS[algorithm], precision))
        errors = [grads[name] - own for name, own in expected.items()]
        error, whole = map(torch.nn.utils.get_total_norm, (errors, expected.values()))
        assert error < tolerance * whole


def many_episodes(model, algorithm, memory_bytes=2**34, lanes=None, lr=0.05):
    """Two shapes, each seen often enough to be replayed in every lane."""
    settings = LearnerSettings(algorithm, lr, 2, False, "float32", cuda_graphs=True)
    learner = Learner(model, settings, memory_bytes)
    learner.lanes = learner.lanes[:lanes]
    sums = learner.layout.zeros(learner.weights, learner.inner.device)
    work = [(RandomText(), Episode(0, (2 + key % 3 // 2,) * 3, (key,), 1)) for key in range(41)]
    losses = learner.add_gradients(work[:30], sums)
    learner.weights["body"].mul_(1.05)  # recordings must read the weights as they are now
    losses += learner.add_gradients(work[30:], sums)
    return losses, on_cpu(learner.layout.views(sums)), learner


def noisy_model():
    model = TextModel(Encoder(small_transformer(dropout=0.2)), [HEAD], mixup_alpha=0.5)
    model.inner_rates = LearnedRates.of(model, 2)
    return model.cuda()


@needs_gpu
@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_a_replay_gives_what_the_episode_gives_unrecorded(algorithm):
    expected_losses, expected, _ = many_episodes(noisy_model(), algorithm, lanes=0)
    losses, grads, learner = many_episodes(noisy_model(), algorithm)
    assert len(learner.lanes) > 1 and all(lane.recordings for lane in learner.lanes)
    assert losses == pytest.approx(expected_losses, rel=1e-4)
    assert_agree(grads, expected, 1e-3)


@needs_gpu
def test_replays_agree_with_the_cpu_and_stay_within_their_limits(monkeypatch):
    monkeypatch.setattr(replaying, "_MOST_RECORDINGS", 1)
    model = TextModel(Encoder(small_transformer()), [HEAD])
    expected = many_episodes(copy.deepcopy(model), "maml")[1]
    _, grads, learner = many_episodes(model.cuda(), "maml", memory_bytes=14_000_000)
    assert {len(lane.recordings) for lane in learner.lanes} == {1} and len(learner.lanes) < 4
    assert_agree(grads, expected, 1e-4)


@needs_gpu
def test_a_replay_that_is_not_finite_adds_nothing():
    losses, grads, _ = many_episodes(noisy_model(), "maml", lr=1e30)
    assert set(losses) == {None} and not any(own.any() for own in grads.values())


@needs_gpu
def test_running_out_of_memory_while_recording_gives_up_the_lanes(monkeypatch):
    def too_large_to_record(*episode):
        if torch.cuda.is_current_stream_capturing():
            torch.empty(2**42, device="cuda")
        return maml(*episode)

    expected = many_episodes(noisy_model(), "maml")[1]
    monkeypatch.setitem(ALGORITHMS, "maml", too_large_to_record)
    _, grads, learner = many_episodes(noisy_model(), "maml")
    assert not learner.lanes
    assert_agree(grads, expected, 1e-3)


@pytest.mark.slow
def test_the_gpu_benchmark_runs_without_raymetas_other_dependencies():
    absent = ["ray", "datasets", "spacy", "xxhash", "ruamel", "pyarrow", "pandas", "sklearn"]
    code = (
        f"import sys; sys.modules |= dict.fromkeys({absent}); sys.path[:0] = ['benchmarks']; "
        "import gpu; gpu.main()"
    )
    printed = subprocess.check_output(
        [sys.executable, "-c", code, "toy", "--steps", "1"], cwd=ROOT, text=True
    )
    assert float(re.search(r"float32: gradient within (\S+)", printed)[1]) < 1e-5
