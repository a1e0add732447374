import re

import numpy as np
import onnxruntime
import pytest
import torch
import transformers
from conftest import VOCABULARY, made_up_rows, small_transformer

import raymeta
from raymeta.batches import Head, Tokens
from raymeta.errors import RaymetaError
from raymeta.models.encoder import Encoder
from raymeta.models.plain import as_classifier
from raymeta.models.text import TextModel

TEXTS = [*made_up_rows(5, seed=1).text, "sales [SEP] fell", "profit rose " * 200]


@pytest.mark.parametrize("pooling", ["mean", "cls"])
@pytest.mark.parametrize("kind", ["bert", "distilbert", "roberta", "electra"])
def test_a_stock_classifier_gives_the_same_logits(kind, pooling):
    head = Head("a", ("x", "y", "z"))
    model = TextModel(Encoder(small_transformer(kind)), [head], pooling)
    for parameter in model.layer(head).parameters():
        torch.nn.init.normal_(parameter)
    ids = torch.randint(5, 50, (2, 9))
    mask = torch.arange(9) < torch.tensor([[9], [4]])
    expected = model.logits(Tokens(ids[mask].numpy(), np.zeros(13), np.array([0, 9, 13])), head)
    ids[~mask] = model.encoder.pad_id
    logits = as_classifier(model, head)(input_ids=ids, attention_mask=mask.long()).logits
    np.testing.assert_allclose(logits.detach(), expected, atol=2e-5)


def card_logits(folder, monkeypatch, texts):
    """Runs the model card's example."""
    code = re.search(r"```python\n(.*?)```", (folder / "README.md").read_text(), re.DOTALL)[1]
    monkeypatch.chdir(folder)
    exec(re.sub(r'\["(A text|and its pair)"\]', "texts", code), names := {"texts": texts})
    session = onnxruntime.InferenceSession(folder / "model.onnx")
    (logits,) = session.run(
        ["logits"], {name: ids.numpy() for name, ids in names["inputs"].items()}
    )
    return names["logits"].detach(), torch.tensor(logits)


@pytest.mark.slow
def test_transformers_and_onnx_give_the_same_predictions(encoder, tmp_path, monkeypatch):
    rows = made_up_rows(30).replace({"label": {"up": "<b>up|"}})
    model = raymeta.load(encoder).adapt(rows)
    model.export(tmp_path)
    expected = model.predict_table(TEXTS)
    for logits in card_logits(tmp_path, monkeypatch, TEXTS):
        np.testing.assert_allclose(logits.softmax(1), expected.filter(like="p_"), atol=1e-4)
    answers = transformers.pipeline("text-classification", tmp_path)(TEXTS, truncation=True)
    assert [answer["label"] for answer in answers] == expected.prediction.tolist()
    card = (tmp_path / "README.md").read_text()
    assert r"\<b\>up\|" in card and "| adapting | the data | 30 | Not recorded |" in card


@pytest.mark.slow
def test_another_architecture_scores_pairs_on_their_scale(tmp_path, monkeypatch):
    small_transformer("mpnet").save_pretrained(tmp_path / "mpnet")
    vocabulary = {token: place for place, token in enumerate(VOCABULARY)} | {"[UNK]": 0, "[PAD]": 1}
    transformers.BertTokenizer(vocab=vocabulary).save_pretrained(tmp_path / "mpnet")
    rows = made_up_rows(30).assign(text_pair="sales", label=np.linspace(1, 5, 30))
    model = raymeta.load(tmp_path / "mpnet").adapt(rows)
    model.export(tmp_path / "out")
    for logits in card_logits(tmp_path / "out", monkeypatch, TEXTS):
        np.testing.assert_allclose(logits[:, 0], model.predict([(t, t) for t in TEXTS]), atol=1e-4)


@pytest.mark.slow
def test_the_card_warns_of_a_non_commercial_corpus(encoder, data_dir, tmp_path):
    raymeta.load(encoder).adapt("phrasebank", rows=12).export(tmp_path)
    card = (tmp_path / "README.md").read_text()
    assert "| 12 | CC BY-NC-SA 3.0 |" in card and "non-commercial use only" in card


def test_a_bare_encoder_has_nothing_to_export(encoder, tmp_path):
    with pytest.raises(RaymetaError, match="Adapt it"):
        raymeta.load(encoder).export(tmp_path)
