import copy
import platform

import higher
import numpy as np
import pytest
import torch
from conftest import VOCABULARY, small_transformer
from torch import nn
from transformers.activations import GELUActivation

from raymeta.batches import Head, TextBatch, Tokens
from raymeta.errors import RaymetaError
from raymeta.meta.algorithms import ALGORITHMS, fomaml, maml, maml_recomputed, multitask
from raymeta.meta.episodes import Episode
from raymeta.meta.inner import InnerLoop, SeededBatch, leaves
from raymeta.meta.learner import Learner, LearnerSettings
from raymeta.models import encoder as encoder_module
from raymeta.models import kernels
from raymeta.models.encoder import Encoder
from raymeta.models.text import TextModel
from raymeta.protocol import Model, Task

HEAD = Head("a", ("x", "y", "z"), dropout=0.0)
LR = 0.05
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
needs_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="needs oneDNN")


class RandomText(Task):
    name, head, size = "random", "a", 1000

    def sample(self, rng, sizes):
        batches = []
        for size in sizes:
            offsets = np.concatenate([[0], rng.integers(2, 60, size).cumsum()])
            # Narrowed, id 3 lands on row 1, which is RoBERTa's padding row.
            ids = rng.integers(2, len(VOCABULARY) - 20, offsets[-1])
            tokens = Tokens(ids, rng.integers(0, 2, len(ids)), offsets)
            batches.append(TextBatch(tokens, rng.integers(0, 3, size), HEAD))
        return batches


EPISODE = Episode(0, (6, 6, 6, 6), (7,), 1.0)


def episode_gradient(model, algorithm="maml", lr=LR, memory_bytes=2**40, **settings):
    settings = {"precision": "float32"} | settings
    learner = Learner(model, LearnerSettings(algorithm, lr, 3, **settings), memory_bytes)
    sums = learner.layout.zeros(learner.weights, learner.inner.device)
    (loss,) = learner.add_gradients([(RandomText(), EPISODE)], sums)
    return loss, {name: grad.cpu() for name, grad in learner.layout.views(sums).items()}


def assert_agree(ours, theirs, tolerance):
    """Tensor by tensor. A key's bias has no gradient but rounding noise, hence the floor."""
    whole = torch.cat([grad.flatten() for grad in theirs.values()]).norm()
    assert whole > 0
    for name, expected in theirs.items():
        noise_only = name.endswith(("key.bias", "k_lin.bias", "attn.k.bias"))
        scale = whole if noise_only else expected.norm()
        assert (ours[name] - expected).norm() <= tolerance * scale, name


class Padded(nn.Module):
    """The unmodified encoder on padded rows."""

    def __init__(self, transformer, head, segments):
        super().__init__()
        self.transformer, self.head, self.segments = transformer, head, segments

    def forward(self, batch):
        def pad(values, filler=0):
            rows = torch.tensor(values).split(batch.tokens.lengths.tolist())
            return nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=filler)

        mask = pad(np.ones_like(batch.tokens.ids))
        extra = {"token_type_ids": pad(batch.tokens.segments)} if self.segments else {}
        ids = pad(batch.tokens.ids, self.transformer.config.pad_token_id)
        states = self.transformer(input_ids=ids, attention_mask=mask, **extra).last_hidden_state
        pooled = (states * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)
        return nn.functional.cross_entropy(self.head(pooled), torch.tensor(batch.targets))


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize(
    ("kind", "layout"),
    [("bert", "packed"), ("distilbert", "packed"), ("roberta", "packed"), ("mpnet", "padded")],
)
@pytest.mark.parametrize("onednn", [False, pytest.param(True, marks=needs_x86)])
def test_maml_agrees_with_plain_higher(kind, layout, recompute, onednn, monkeypatch):
    monkeypatch.setattr(kernels, "_ONEDNN_IS_FASTER", onednn)
    transformer = small_transformer(kind, width=128)  # wide enough for the oneDNN product
    model = TextModel(Encoder(copy.deepcopy(transformer)), [HEAD])
    assert model.encoder.layout == layout
    plain = Padded(transformer, copy.deepcopy(model.layer(HEAD)), model.encoder.has_segments)
    *support, query = RandomText().sample(np.random.default_rng(EPISODE.key), EPISODE.sizes)
    optimiser = torch.optim.SGD(plain.parameters(), lr=LR)
    with higher.innerloop_ctx(plain, optimiser, copy_initial_weights=False) as (fast, inner):
        for batch in support:
            inner.step(fast(batch))
        expected_loss = fast(query)
        expected_loss.backward()
    expected = {
        name.replace("transformer.", "encoder.transformer.", 1).replace("head.", "heads.0."): (
            torch.zeros_like(value) if value.grad is None else value.grad
        )
        for name, value in plain.named_parameters()
    }

    loss, grads = episode_gradient(model, recompute=recompute)

    assert loss == pytest.approx(expected_loss.item(), rel=1e-5)
    assert grads.keys() == expected.keys()
    assert_agree(grads, expected, 1e-5)


@pytest.mark.parametrize("bias", [True, False])
def test_the_fast_linear_layer_has_torchs_second_derivative(bias):
    torch.manual_seed(0)
    layer, values = nn.Linear(128, 160, bias), torch.randn(2, 3, 128, requires_grad=True)

    def derivatives():
        inputs = [values, *layer.parameters()]
        first = torch.autograd.grad(layer(values).sin().sum(), inputs, create_graph=True)
        second = torch.autograd.grad(sum(own.cos().mean() for own in first), inputs)
        return {str(place): own for place, own in enumerate(first + second)}

    expected = derivatives()
    kernels.use_fast_kernels(layer)
    assert_agree(derivatives(), expected, 1e-5)


def test_recompute_replays_dropout_and_mixup():
    model = TextModel(Encoder(small_transformer(dropout=0.2)), [HEAD], mixup_alpha=0.5)
    kept_loss, kept = episode_gradient(model, recompute=False)
    loss, recomputed = episode_gradient(model, recompute=True)
    assert loss == kept_loss
    assert_agree(recomputed, kept, 1e-5)
    assert loss != episode_gradient(TextModel(Encoder(small_transformer()), [HEAD]))[0]


@pytest.mark.parametrize("kind", ["mpnet", "deberta-v2"])
def test_the_probe_catches_an_encoder_that_ignores_packed_attention(kind, monkeypatch):
    monkeypatch.setattr(encoder_module, "_PACKABLE", {kind})
    assert Encoder(small_transformer(kind)).layout == "padded"


def test_layers_that_share_weights_get_one_gradient():
    model = TextModel(Encoder(small_transformer("albert", embedding_size=16)), [HEAD])
    assert_agree(episode_gradient(model, recompute=True)[1], episode_gradient(model)[1], 1e-5)


def test_only_the_embedding_rows_in_use_enter_the_inner_loop():
    model = TextModel(Encoder(small_transformer()), [HEAD])
    batches = RandomText().sample(np.random.default_rng(0), [1, 1])
    (rows,) = model.narrow(batches)[1].values()
    assert set(rows.tolist()) == {int(token) for batch in batches for token in batch.tokens.ids}


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_every_used_weight_gets_a_gradient_and_the_others_get_none(algorithm):
    model = TextModel(Encoder(small_transformer()), [HEAD, Head("other", None)])
    before = copy.deepcopy(model.state_dict())
    _, grads = episode_gradient(model, algorithm)
    for name, grad in grads.items():
        if not name.endswith("key.bias"):
            assert bool(grad.any()) != ("pooler" in name or "heads.1" in name), name
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


class Net(Model):
    """Has a recurrent layer and fused attention, whose fast kernels have no second derivative."""

    def __init__(self):
        super().__init__()
        self.recurrent, self.out = nn.GRU(2, 4, batch_first=True), nn.Linear(4, 1)

    def forward(self, batch):
        states = self.recurrent(batch[0])[0][:, None]
        return self.out(
            nn.functional.scaled_dot_product_attention(states, states, states)[:, 0, -1]
        )

    def loss(self, outputs, batch):
        return (outputs - batch[1]).square().mean()


@pytest.fixture
def net_episode():
    torch.manual_seed(0)
    net = Net().double()
    batches = [
        SeededBatch((torch.randn(5, 3, 2).double(), torch.randn(5, 1).double()), 0)
        for _ in range(4)
    ]
    return InnerLoop(net, 0.3), leaves(dict(net.named_parameters())), batches[:-1], batches[-1]


def unrolled(inner, weights, support):
    for rows in support:
        weights = leaves(weights)
        grads = torch.autograd.grad(inner.loss(weights, rows), list(weights.values()))
        weights = {n: w - inner.lr * g for (n, w), g in zip(weights.items(), grads, strict=True)}
    return leaves(weights)


@pytest.mark.parametrize("algorithm", [maml, maml_recomputed])
def test_maml_agrees_with_finite_differences(net_episode, algorithm):
    inner, start, support, query = net_episode
    _, grads = algorithm(inner, start, support, query)
    for name, value in start.items():
        direction = torch.randn_like(value)
        ahead, behind = (
            inner.loss(unrolled(inner, start | {name: value + size * direction}, support), query)
            for size in (1e-6, -1e-6)
        )
        slope = ((ahead - behind) / 2e-6).item()
        assert (grads[name] * direction).sum().item() == pytest.approx(slope, rel=1e-5, abs=1e-9)


def test_fomaml_is_the_query_gradient_at_the_adapted_weights(net_episode):
    inner, start, support, query = net_episode
    adapted = unrolled(inner, start, support)
    expected = torch.autograd.grad(inner.loss(adapted, query), list(adapted.values()))
    torch.testing.assert_close(tuple(fomaml(*net_episode)[1].values()), expected)


def test_multitask_is_the_mean_gradient_at_the_start(net_episode):
    inner, start, support, query = net_episode
    loss = sum(inner.loss(start, rows) for rows in [*support, query]) / 4
    expected = torch.autograd.grad(loss, list(start.values()))
    torch.testing.assert_close(tuple(multitask(*net_episode)[1].values()), expected)


def test_frozen_weights_stay_out_of_the_inner_loop():
    model = TextModel(Encoder(small_transformer()), [HEAD])
    model.encoder.requires_grad_(False)
    assert set(episode_gradient(model)[1]) == {"heads.0.weight", "heads.0.bias"}


def test_an_episode_that_is_not_finite_adds_nothing():
    loss, grads = episode_gradient(TextModel(Encoder(small_transformer()), [HEAD]), lr=1e30)
    assert loss is None
    assert not any(grad.any() for grad in grads.values())


def test_running_out_of_memory_recomputes_and_then_names_the_task(monkeypatch):
    def too_large(*_):
        torch.empty(2**60, dtype=torch.uint8)

    model = TextModel(Encoder(small_transformer()), [HEAD])
    monkeypatch.setitem(ALGORITHMS, "maml", too_large)
    assert episode_gradient(model)[0] > 0
    with pytest.raises(RaymetaError, match=r"'random' ran out of memory.*batch_size"):
        episode_gradient(model, recompute=False)


def test_auto_recomputes_only_when_memory_calls_for_it(monkeypatch):
    monkeypatch.setitem(ALGORITHMS, "maml", lambda *_: pytest.fail("kept every graph"))
    model = TextModel(Encoder(small_transformer()), [HEAD])
    assert episode_gradient(model, memory_bytes=1000)[0] > 0
    with pytest.raises(pytest.fail.Exception):
        episode_gradient(model)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
def test_bf16_keeps_fast_weights_in_float32(device):
    model = TextModel(Encoder(small_transformer()), [HEAD]).to(device)
    start = leaves(dict(model.named_parameters()))
    (batch,) = RandomText().sample(np.random.default_rng(0), [6])
    stepped = InnerLoop(model, 5e-5, "bf16").step(start, SeededBatch(batch, 0), keep_graph=True)
    name = "encoder.transformer.embeddings.LayerNorm.weight"  # ones: bf16 would not move them
    assert stepped[name].dtype == torch.float32
    assert (stepped[name] != start[name]).any()
    low, exact = (episode_gradient(model, precision=p)[1] for p in ("bf16", "float32"))
    flat = [torch.cat([grad.flatten() for grad in grads.values()]) for grads in (low, exact)]
    assert torch.cosine_similarity(*flat, dim=0) > 0.99 and not torch.equal(*flat)


@needs_gpu
def test_cuda_agrees_with_the_cpu_and_replays_dropout():
    model = TextModel(Encoder(small_transformer()), [HEAD])
    expected = episode_gradient(copy.deepcopy(model))[1]
    assert_agree(episode_gradient(model.cuda())[1], expected, 1e-4)
    noisy = TextModel(Encoder(small_transformer(dropout=0.2)), [HEAD]).cuda()
    assert_agree(episode_gradient(noisy, recompute=True)[1], episode_gradient(noisy)[1], 1e-4)


@pytest.mark.parametrize("rate", [0.05, 0.1, 0.5])
def test_fast_dropout_drops_at_its_rate_and_keeps_the_mean(rate):
    torch.manual_seed(0)
    dropped = kernels.dropout(torch.ones(1001, 333), rate)
    assert (dropped == 0).float().mean().item() == pytest.approx(rate, abs=0.003)
    assert dropped.mean().item() == pytest.approx(1, abs=0.01)


@pytest.mark.parametrize("make", [lambda: nn.LayerNorm(5), GELUActivation])
def test_fast_kernels_have_the_right_second_derivative(make):
    torch.manual_seed(0)
    layer = make().double()
    kernels.use_fast_kernels(layer)
    names = [name for name, _ in layer.named_parameters()]
    inputs = [
        torch.randn(shape).double().requires_grad_() for shape in [(2, 3, 5), *[5] * len(names)]
    ]

    def run(values, *weights):
        return torch.func.functional_call(layer, dict(zip(names, weights, strict=True)), values)

    assert torch.autograd.gradcheck(run, inputs) and torch.autograd.gradgradcheck(run, inputs)
