"""`raymeta export`: a model for plain transformers and for ONNX, checked against the original."""

import json
import logging
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
import transformers
from torch import Tensor, nn

from raymeta.batches import Head
from raymeta.data.tokens import tokenise
from raymeta.errors import RaymetaError
from raymeta.expectation import in_words
from raymeta.models.plain import as_classifier, fits_a_classifier, on_label_scale, plain_encoder
from raymeta.models.pretrained import quiet_transformers
from raymeta.models.saving import TextBundle
from raymeta.pages.templates import render

log = logging.getLogger(__name__)
_PROBES = ["Profit rose.", "The board will meet again in the second half of May, it said.", "No"]
_TOLERANCE = 1e-4


class _Pooled(nn.Module):
    def __init__(self, bundle: TextBundle, head: Head) -> None:
        super().__init__()
        self.encoder, self.head = plain_encoder(bundle.model), on_label_scale(bundle.model, head)
        self.pooling = bundle.model.pooling

    def forward(
        self, input_ids: Tensor, attention_mask: Tensor, token_type_ids: Tensor | None = None
    ) -> Tensor:
        segments = {} if token_type_ids is None else {"token_type_ids": token_type_ids}
        states = self.encoder(input_ids=input_ids, attention_mask=attention_mask, **segments)[0]
        if self.pooling == "cls":
            return self.head(states[:, 0])
        mask = attention_mask[..., None].to(states.dtype)
        return self.head((states * mask).sum(1) / mask.sum(1))


def export(bundle: TextBundle, head: Head, folder: Path) -> None:
    pooled, stock = _Pooled(bundle, head).eval(), fits_a_classifier(bundle.model, head)
    with quiet_transformers():
        (as_classifier(bundle.model, head) if stock else pooled.encoder).save_pretrained(folder)
        tokenizer = _save_tokenizer(bundle, folder)
    if not stock:
        safetensors.torch.save_file(pooled.head.state_dict(), folder / "head.safetensors")
        (folder / "labels.json").write_text(json.dumps(head.labels))
        log.warning(
            "transformers has no classifier that fits this model, so it loads with AutoModel and a "
            "separate head. README.md shows how."
        )
    inputs = dict(tokenizer(*_probes(head), padding=True, truncation=True, return_tensors="pt"))
    _write_onnx(pooled, {name: value[:2] for name, value in inputs.items()}, folder / "model.onnx")
    _verify(bundle, head, folder, inputs, stock)
    adapted = bundle.history[-1].get("expected")
    card = render(
        "card.md",
        bundle=bundle,
        head=head,
        stock=stock,
        sources=_sources(bundle.history),
        expected=adapted and in_words(adapted),
    )
    (folder / "README.md").write_text(card, encoding="utf-8")


def _probes(head: Head) -> list[list[str]]:
    return [_PROBES, _PROBES[::-1]] if head.pairs else [_PROBES]


def _save_tokenizer(bundle: TextBundle, folder: Path) -> Any:
    """With raymeta's own settings as its defaults, so that long and odd texts agree too."""
    segments = ["token_type_ids"] * bundle.model.encoder.has_segments
    bundle.tokenizer.save_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(
        folder,
        model_max_length=bundle.max_length,
        split_special_tokens=True,
        model_input_names=["input_ids", "attention_mask", *segments],
    )
    tokenizer.save_pretrained(folder)
    return tokenizer


def _write_onnx(module: nn.Module, inputs: dict[str, Tensor], path: Path) -> None:
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    axes = {0: torch.export.Dim("rows"), 1: torch.export.Dim("tokens")}
    with warnings.catch_warnings(action="ignore"), quiet_transformers():
        program = torch.onnx.export(
            module,
            kwargs=inputs,
            dynamic_shapes=dict.fromkeys(inputs, axes),
            output_names=["logits"],
            verbose=False,
        )
    assert program
    program.save(path)


@torch.no_grad()
def _verify(
    bundle: TextBundle, head: Head, folder: Path, inputs: dict[str, Tensor], stock: bool
) -> None:
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    texts, *pairs = _probes(head)
    tokens, _ = tokenise(bundle.tokenizer, texts, pairs[0] if pairs else None, bundle.max_length)
    expected = bundle.model.logits(tokens, head)
    session = onnxruntime.InferenceSession(
        folder / "model.onnx", providers=["CPUExecutionProvider"]
    )
    results = {"ONNX": session.run(None, {name: ids.numpy() for name, ids in inputs.items()})[0]}
    if stock:
        with quiet_transformers():
            loaded = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
        results["transformers"] = loaded(**inputs).logits.numpy()
    for name, logits in results.items():
        scaled = expected * head.scale + head.mean
        if not np.allclose(logits, scaled, rtol=_TOLERANCE, atol=_TOLERANCE * head.scale):
            raise RaymetaError(
                f"This encoder gives other outputs through {name}, so nothing was exported. Use "
                "the model with raymeta.load, or adapt a BERT-like encoder."
            )


def _sources(history: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Rows by stage and source. Group names, which may be customers', are left out."""
    rows: dict[tuple[Any, ...], int] = {}
    for entry in history[1:]:
        stage = f"meta-training ({entry['algorithm']})" if "tasks" in entry else "adapting"
        for task in entry.get("tasks", {"": entry}).values():
            key = (stage, task["source"], task["licence"])
            rows[key] = rows.get(key, 0) + task["rows"]
    return [
        {"stage": stage, "source": source, "licence": licence, "rows": count}
        for (stage, source, licence), count in rows.items()
    ]
