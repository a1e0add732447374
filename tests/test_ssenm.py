import io

import numpy as np
import pandas as pd
import pytest
import tokenizers
import torch
import transformers
from conftest import FILLER, VOCABULARY, WORDS, assert_gradient_matches_finite_differences, run_cli
from hypothesis import given
from hypothesis import strategies as st
from scipy.sparse.csgraph import shortest_path

import raymeta
from raymeta import RaymetaError
from raymeta.batches import PARENT, ROLE, WORD, Head, Role, TextBatch
from raymeta.data import parsing
from raymeta.data.alignment import align
from raymeta.data.mentions import clean, find_targets
from raymeta.data.selection import select
from raymeta.meta.algorithms import ALGORITHMS
from raymeta.meta.blocks import blocks_for
from raymeta.meta.finetune import Finetuning, finetune
from raymeta.meta.inner import SeededBatch
from raymeta.meta.learner import Learner
from raymeta.meta.update import Schedule
from raymeta.models.joining import with_rivals
from raymeta.models.pretrained import load_encoder
from raymeta.models.ssenm import Parts, Ssenm
from raymeta.settings.recipe import load_recipe
from raymeta.workflows.jobs import prepare_job

FIRMS = ["$AB", "$CD", "$EF", "$GH"]


def two_sided_rows(count, seed=0):
    """Sentences with two firms that move opposite ways, scored from 1 to 5."""
    rng, rows = np.random.default_rng(seed), []
    for number in range(count):
        firms, sides = rng.permutation(FIRMS)[:2], rng.permutation(["up", "down"])
        parts = [
            f"{firm} {rng.choice(WORDS[side])}" for firm, side in zip(firms, sides, strict=True)
        ]
        text = f"{parts[0]} {rng.choice(FILLER)} {seed} {number} {parts[1]}"
        for firm, side in zip(firms, sides, strict=True):
            rows.append((text, firm, rng.choice([4, 5] if side == "up" else [1, 2])))
    return pd.DataFrame(rows, columns=["text", "company", "label"])


@pytest.fixture(scope="module", params=["word pieces", "bytes"])
def tokenizer(request):
    if request.param == "word pieces":
        return transformers.BertTokenizer(vocab={token: at for at, token in enumerate(VOCABULARY)})
    alphabet = [
        "<s>",
        "<pad>",
        "</s>",
        "<unk>",
        *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()),
    ]
    merges = [("Ġ", "a"), ("Ġ", "S"), ("Ġ", "$"), (")", "."), ("l", "l")]
    tokens = [*alphabet, *map("".join, merges)]
    return transformers.RobertaTokenizer(
        vocab={t: at for at, t in enumerate(tokens)}, merges=merges
    )


@pytest.fixture(scope="module")
def adapted(encoder):
    return raymeta.load(encoder).adapt(two_sided_rows(20), target="company")


def with_role(tokenizer, text, target, role=Role.TARGET, limit=128):
    tokens, _, (words,) = align(tokenizer, [text], [target], limit)
    firsts = tokens.marks[tokens.marks[:, WORD] == np.arange(len(tokens.ids))]
    return "".join(
        word for word, own in zip(words, firsts[:, ROLE], strict=True) if own == role
    ), words


@pytest.mark.parametrize(
    ("text", "target", "marked", "first"),
    [
        ("on and on goes $ON", "$ON", "$ON", "on"),
        ("Long $fb here", "FB", "$fb", "Long"),
        ("🚀🚀 so Tesco 🎉 gains", "Tesco", "Tesco", "🚀"),
        ("At Nestle\u0301 sales rose", "Nestle", "Nestlé", "At"),
        ("İİ Société Générale fell", "SOCIETE GENERALE", "SociétéGénérale", "İİ"),
        ("So Shell rose and Shell fell", "Shell", "ShellShell", "So"),
        ("GBP falls on BP", "BP", "BP", "GBP"),
        ("Shelley resigns", "Shell", "Shell", "Shell"),
        ("Why TESCO's sales fell", "Tesco PLC", "TESCO", "Why"),
        ("Sales fell", "Marks & Spencer", "Marks&Spencer", "Marks"),
        ("It rained. Then (Aviva). It fell.", "Aviva", "Aviva", "It"),
    ],
)
def test_the_targets_words_are_marked(tokenizer, text, target, marked, first):
    found, words = with_role(tokenizer, text, target)
    assert (found, words[0]) == (marked, first)


def test_other_targets_are_masked_and_links_are_replaced(tokenizer):
    text = "Mediobanca rises as Barclays falls, like $DB"
    assert with_role(tokenizer, text, "Mediobanca", Role.OTHER_TARGET)[0] == "Barclays$DB"
    assert find_targets([text, "it rained"]) == [["Mediobanca", "Barclays", "$DB"], []]
    assert clean("@bob sold @46.1 see https://t.co/x") == "<username> sold @46.1 see <url>"


@given(
    st.lists(
        st.sampled_from(
            ["rose", "$AB", "🚀", "café", "Acmes", "n't", ").", "It fell.", "\n", "\u200b", "東京"]
        ),
        max_size=60,
    ),
    st.integers(0, 60),
    st.sampled_from(["Acme", "ACME", "Ácme", "(acme)", ""]),
    st.integers(24, 64),
)
def test_alignment_holds_for_any_text(tokenizer, parts, place, mention, limit):
    text = " ".join([*parts[:place], mention, *parts[place:], "."])
    tokens, _, (words,) = align(tokenizer, [text], ["Acme"], limit)
    marks, places = tokens.marks, np.arange(len(tokens.ids))
    assert len(places) <= limit
    assert with_role(tokenizer, text, "Acme", limit=limit)[0].lower() in ("acme", "ácme")
    inside = marks[:, WORD] >= 0
    assert (inside == (marks[:, ROLE] != Role.OUTSIDE)).all()
    assert not inside[tokens.ids.tolist().index(tokenizer.sep_token_id) :].any()
    firsts = places[marks[:, WORD] == places]
    assert len(firsts) == len(words) and set(marks[inside, WORD]) == set(firsts)
    assert set(marks[:, PARENT]) <= {-1, *firsts}
    for word in firsts:  # the graph is a forest
        for _ in firsts:
            word = word if word < 0 else marks[word, PARENT]
        assert word == -1


@pytest.mark.parametrize("near", [False, True])
def test_the_memories_match_the_formulas_written_out(encoder, near):
    tokenizer = transformers.AutoTokenizer.from_pretrained(encoder)
    texts = ["The firm rose.", "$AB gained as $CD fell. Profit shrank"]
    tokens = align(tokenizer, texts, ["firm", "$AB"], 64).tokens
    model = Ssenm(load_encoder(encoder), [], parts=Parts(near=near)).eval()
    target, semantic, syntactic = model.memories.values()
    marks, states = (
        tokens.take(np.array([1])).marks,
        model.encoder(tokens.take(np.array([1]))),
    )
    firsts = sorted(set(marks[:, WORD]) - {-1})
    means = torch.stack([states[marks[:, WORD] == first].mean(0) for first in firsts])
    roles = torch.tensor(marks[firsts, ROLE])
    parents = marks[firsts, PARENT]
    arcs = shortest_path(parents[:, None] == firsts, directed=False)[roles == Role.TARGET].min(0)
    words = abs(np.arange(len(firsts))[:, None] - np.flatnonzero(roles == Role.TARGET)).min(1)
    far = torch.tensor(arcs.clip(max=8) + words.clip(max=16) / 2).float()
    shares = (-far).softmax(0) if near else torch.full_like(far, 1 / 16)
    scores = semantic.score(semantic.hidden(means).tanh())[:, 0] - near * far
    assert (roles == Role.OTHER_TARGET).any()
    attention = scores.masked_fill(roles == Role.OTHER_TARGET, -torch.inf).softmax(0)
    left, own, right = syntactic.directions.weight.chunk(3)
    total = 0
    for i, share in zip(firsts, shares, strict=True):
        linked = [j for j in firsts if i in (j, marks[j, PARENT]) or j == marks[i, PARENT]]
        weights = (states[linked] @ states[i] / 32**0.5).softmax(0)
        sent = torch.stack(
            [(left if j < i else right if j > i else own) @ states[j] for j in linked]
        )
        total = total + share * (weights @ sent + syntactic.bias).relu()
    expected = [target.linear(means[roles == Role.TARGET].mean(0)), attention @ means, total]
    torch.testing.assert_close(
        model.represent(tokens)[1], torch.cat(expected), atol=1e-5, rtol=1e-4
    )


@pytest.mark.parametrize("limit", [10, 64])
def test_a_joined_row_keeps_its_label_target_and_graph(encoder, limit):
    tokenizer = transformers.AutoTokenizer.from_pretrained(encoder)
    texts, names = ["The firm rose today", "bank fell", "the firm fell"], ["firm", "bank", "firm"]
    tokens = align(tokenizer, texts, names, 64).tokens
    batch, rng = (
        TextBatch(tokens, np.array([1.0, -1, -1]), Head("h", None)),
        np.random.default_rng(0),
    )
    seen = set()

    def graph(row):
        arcs = row.marks[:, PARENT] >= 0
        return set(zip(row.ids[arcs], row.ids[row.marks[arcs, PARENT]], strict=True))

    for _ in range(100):
        varied = with_rivals(batch, limit, rng)
        assert (varied.targets == batch.targets).all()
        row = varied.tokens.take(np.array([0]))
        seen.add(tokenizer.decode(row.ids))
        assert tokenizer.decode(row.ids[row.marks[:, ROLE] == Role.TARGET]) == "firm"
        joined = len(row.ids) > tokens.lengths[0]
        assert (row.marks[:, ROLE] == Role.OTHER_TARGET).sum() == joined
        parts = [tokens.take(np.array([place])) for place in range(1 + joined)]
        assert graph(row) == set().union(*map(graph, parts))
    sentences = [
        "the firm rose today",
        "the firm rose today bank fell",
        "bank fell the firm rose today",
    ]
    assert seen == {f"[CLS] {own} [SEP] firm [SEP]" for own in sentences[: 1 if limit == 10 else 3]}


@pytest.mark.parametrize("joins", [False, True])
def test_fine_tuning_joins_rows_only_if_asked(encoder, joins):
    rows, head, lengths = two_sided_rows(20), Head("h", None, mean=3, scale=2), []
    tokenizer = transformers.AutoTokenizer.from_pretrained(encoder)
    tokens = align(tokenizer, rows.text.tolist(), rows.company.tolist(), 64).tokens
    model = Ssenm(load_encoder(encoder), [head], parts=Parts(near=joins, joins=joins))
    model.encoder.register_forward_pre_hook(lambda _, own: lengths.extend(own[0].lengths))
    settings = Finetuning(Schedule(1e-4, 3, 0, 1), len(rows))
    finetune(model, TextBatch(tokens, rows.label.to_numpy(float), head), settings, 0)
    assert len(lengths) == 3 * len(rows) and (max(lengths) > tokens.lengths.max()) == joins


def test_the_second_order_gradient_matches_finite_differences(encoder):
    rows, head = two_sided_rows(3), Head("h", None, mean=3, scale=2)
    tokenizer = transformers.AutoTokenizer.from_pretrained(encoder)
    batch = TextBatch(
        align(tokenizer, rows.text.tolist(), rows.company.tolist(), 64).tokens,
        rows.label.to_numpy(float),
        head,
    )
    model = Ssenm(load_encoder(encoder), [head], mixup_alpha=1).double().train()
    support, query = (SeededBatch(batch.take(np.arange(3) + first), first) for first in (0, 3))

    assert_gradient_matches_finite_differences(model, [support], query)


@pytest.fixture(scope="module")
def target_recipe(encoder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("targets")
    files = []
    for seed in range(2):
        two_sided_rows(16, seed).to_csv(folder / f"{seed}.csv", index=False)
        files.append({"path": str(folder / f"{seed}.csv"), "target": "company", "head": "score"})
    return {
        "model": "ssenm",
        "encoder": encoder,
        "tasks": files[:1],
        "validation": files[1:],
        "inner": {"lr": 1e-2, "steps": 1, "batch_size": 4},
        "outer": {"lr": 1e-3, "steps": 3, "tasks_per_step": 2},
        "mixup_alpha": 0.5,
    }


@pytest.mark.parametrize(
    "setting",
    [
        *(f"algorithm={name}" for name in ALGORITHMS),
        *(f"ssenm.{part}=false" for part in ("target", "semantic", "mlp")),
        "ssenm.near=true",
        *(f"ssenm.syntactic={kind}" for kind in ("gcn", "none")),
        "ssenm={target: false, semantic: false, syntactic: none, mlp: false}",
    ],
)
def test_every_algorithm_and_switch_trains_and_saves(target_recipe, setting, tmp_path):
    recipe = load_recipe(target_recipe, [setting])
    job = prepare_job(recipe, select(recipe, None))
    learner, plan = Learner(job.model, job.plan.learner, 10**9), job.plan
    sums = learner.layout.zeros(blocks_for(["score"]))
    assert learner.add_gradients([(plan.tasks[0], plan.sampler.episodes(1)[0])], sums)[0] > 0
    assert all(own.any() for name, own in learner.layout.views(sums).items() if "memories" in name)
    assert np.isfinite(learner.validate(plan.tasks[1], plan.validation_episodes[0]).score)
    job.save(tmp_path)
    rows, again = plan.tasks[1].rows, raymeta.load(tmp_path).bundle.model
    head = job.model.specs[0]
    np.testing.assert_allclose(
        *(m.logits(rows.tokens, head) for m in (job.model, again)), atol=1e-6
    )


def test_scores_come_back_on_their_scale_and_ignore_other_rows(adapted):
    rows = two_sided_rows(6, seed=1)
    together = adapted.predict(rows)  # the column that it was adapted with needs no flag
    assert all(1 <= score <= 5 for score in together) and together[0] != together[1]
    alone = [adapted.predict([pair])[0] for pair in zip(rows.text, rows.company, strict=True)]
    assert alone == pytest.approx(together, abs=1e-4)
    assert {"wcs", "mse", "r2"} <= adapted.evaluate(rows).keys()
    assert adapted.evaluate(two_sided_rows(20))["seen_rows"] == 40
    assert adapted.predict(rows.assign(company=None)) == [None] * 12


def test_predict_finds_the_targets_itself(adapted, tmp_path):
    adapted.save(tmp_path / "model")
    (tmp_path / "new.csv").write_text("id,text\n1,Microsoft falls as $AB rises\n2,it rained\n3,\n")
    table = pd.read_csv(
        io.StringIO(run_cli("predict", tmp_path / "model", tmp_path / "new.csv").stdout)
    )
    assert table.id.tolist() == [1, 1, 2, 3] and table.target[:2].tolist() == ["Microsoft", "$AB"]
    assert table.prediction.notna().tolist() == [True, True, False, False]


def test_classes_report_and_compare(encoder, adapted, tmp_path):
    rows = two_sided_rows(20, seed=2)
    named = rows.assign(label=np.where(rows.label > 3, "good", "bad"))
    assert set(adapted.adapt(named).predict(named)) == {"good", "bad"}
    adapted.save(tmp_path / "model")
    raymeta.report(tmp_path / "model", rows[:2].assign(company=["<b>", "$AB"]))
    page = (tmp_path / "model" / "report.html").read_text()
    assert page.count('class="wide"') == 2 and "<b>" not in page
    options = {"target": "company", "sizes": [8], "seeds": 1, "baselines": ["majority", "probe"]}
    assert raymeta.compare(encoder, rows, output=tmp_path / "c", **options).summary.r2.notna().all()


def test_what_is_missing_is_named(encoder, adapted, monkeypatch):
    rows = two_sided_rows(5, seed=3)
    with pytest.raises(RaymetaError, match="no column 'company'"):
        adapted.evaluate(rows.drop(columns="company"))
    with pytest.raises(RaymetaError, match="Adapt it with --target"):
        raymeta.load(encoder).adapt(rows, kind="scores").predict(rows, target="company")
    monkeypatch.setattr(parsing, "PARSER", "en_core_web_absent")
    monkeypatch.setattr(parsing, "_pipeline", parsing._pipeline.__wrapped__)
    with pytest.raises(RaymetaError, match="spacy download"):
        adapted.predict(rows)


def test_the_guard_matches_spans_with_their_messages(data_dir):
    def dropped(trained, excluded):
        recipe = {"model": "ssenm", "tasks": [{"corpus": trained}], "exclude": [excluded]}
        return select(load_recipe(recipe), data_dir).parts[0].dropped

    assert dropped("semeval/microblogs", {"corpus": "fiqa/posts", "split": "train"}) >= 434
    assert dropped("fiqa/posts", {"corpus": "semeval/microblogs", "split": "train"}) >= 350
    spans = {"corpus": "semeval/microblogs", "split": "test", "text": "spans"}
    assert dropped("fiqa/posts", spans) >= 184


@pytest.mark.slow
def test_it_trains_on_the_cluster_and_tunes(target_recipe, tmp_path):
    run = raymeta.train(target_recipe, ["workers=2"], output=tmp_path / "run")
    rows = two_sided_rows(8, seed=4)
    assert len(raymeta.load(run).adapt(rows, target="company").predict(rows)) == 16
    sweep = {"recipe": str(run.path / "recipe.yaml"), "trials": 2}
    sweep["search"] = {"mixup_alpha": {"uniform": [0.1, 2]}}
    assert raymeta.tune(sweep, output=tmp_path / "sweep").trials.score.notna().all()
    assert "Before and after" in (run.path / raymeta.report(run.path)).read_text()
