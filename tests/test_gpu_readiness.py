"""What can be checked of the GPU path without a GPU."""

import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from conftest import small_transformer

from raymeta.batches import DayBatch, Head, TextBatch, Tokens
from raymeta.meta.algorithms import ALGORITHMS
from raymeta.meta.inner import InnerLoop, SeededBatch, leaves
from raymeta.models.encoder import Encoder
from raymeta.models.ssenm import Ssenm
from raymeta.models.stock import PRICE_FEATURES, Shape, StockModel
from raymeta.models.text import TextModel

ROOT = Path(__file__).parent.parent


@pytest.mark.parametrize("algorithm", ["maml", "fomaml"])
@pytest.mark.parametrize("kind", [TextModel, Ssenm, StockModel])
def test_an_episode_reads_nothing_back_from_its_device(kind, algorithm):
    """Tensors on the meta device have no values, so whatever would wait for one fails."""
    marks = np.array([[2, 0, 1], [1, 1, -1], [0, -1, -1]] * 2)
    tokens = Tokens(np.arange(5, 11), np.zeros(6, int), np.array([0, 3, 6]), marks)
    encoder, head, two = (
        Encoder(small_transformer(dropout=0.1)),
        Head("h", ("a", "b")),
        np.arange(2),
    )
    if kind is StockModel:
        model = StockModel(encoder, head, Shape(frozen=False), mixup_alpha=1)
        prices = np.zeros((2, PRICE_FEATURES), np.float32)
        batch = DayBatch(tokens, np.arange(3), prices, two[:, None], two, two, head)
    else:
        model, batch = kind(encoder, [head], mixup_alpha=1), TextBatch(tokens, two, head)
    start, rows = leaves(dict(model.to("meta").train().named_parameters())), SeededBatch(batch, 0)
    loss, grads = ALGORITHMS[algorithm](InnerLoop(model, 0.1), start, [rows], rows)
    assert loss.is_meta and grads.keys() == start.keys()


@pytest.mark.slow
def test_the_gpu_benchmark_runs_without_raymetas_other_dependencies():
    absent = ["ray", "datasets", "spacy", "xxhash", "ruamel", "pyarrow", "pandas", "sklearn"]
    code = (
        f"import sys; sys.modules |= dict.fromkeys({absent}); sys.path[:0] = ['benchmarks']; "
        "import gpu; gpu.main()"
    )
    small = ["--device", "cpu", "--layers", "1", "--width", "48", "--rows", "4", "--episodes", "2"]
    printed = subprocess.check_output([sys.executable, "-c", code, *small], cwd=ROOT, text=True)
    assert float(re.search(r"float32: the gradient is within (\S+)", printed)[1]) < 1e-5
