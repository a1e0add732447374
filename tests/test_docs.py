import re
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from conftest import made_up_rows
from markets import made_up_stock
from pydantic import BaseModel

from raymeta.cli import _READING_FLAGS, app
from raymeta.settings.recipe import Recipe
from raymeta.settings.source import Reading, Source
from raymeta.settings.sweep import load_sweep

ROOT = Path(__file__).parent.parent


def test_every_setting_has_its_flag_and_its_line_in_the_docs():
    assert list(_READING_FLAGS) == list(Reading.model_fields)
    text = "".join(
        (ROOT / "docs" / page).read_text()
        for page in ("training.md", "tables.md", "ssenm.md", "stocks.md")
    )
    names = list(Source.model_fields)
    for name, field in Recipe.model_fields.items():
        section = isinstance(field.default, BaseModel)
        names += type(field.default).model_fields if section else [name]
    assert [
        name for name in names if not re.search(rf"[`.]_*{name}`", text.replace("-", "_"))
    ] == []


def examples(page):
    """Each code block's language and lines, without those that only show a command's form."""
    for language, code in re.findall(r"```(\w+)\n(.*?)```", (ROOT / page).read_text(), re.DOTALL):
        if language != "sh":
            yield language, code
        for line in code.replace("\\\n", "").splitlines() if language == "sh" else ():
            if line.startswith("raymeta ") and not re.search(
                r"\b(DIR|MODEL|FOLDER|RECIPE)\b", line
            ):
                yield language, line


@pytest.mark.slow
@pytest.mark.parametrize(
    "pages",
    [
        ["README.md", "docs/comparing.md"],
        *([f"docs/{name}.md"] for name in ("labels", "ssenm", "stocks", "training", "sweeps")),
    ],
    ids=str,
)
def test_the_examples_run(pages, encoder, tmp_path, monkeypatch, request):
    """On a small encoder, for two steps, and on made-up files where the page shows none."""
    monkeypatch.chdir(tmp_path)
    Path("raymeta").symlink_to(ROOT / "raymeta")
    rows = made_up_rows(80)
    frame = rows.assign(body=rows.text, topic=rows.label, customer=np.arange(80) // 16)
    for name in ("labelled", "new", "held-out", "tickets", "new-customer"):
        frame.to_csv(f"{name}.csv", index=False)
    for name, table in zip(("posts", "prices"), made_up_stock(120), strict=True):
        table.to_csv(f"{name}.csv", index=False)
    blocks = [block for page in pages for block in examples(page)]
    assert blocks
    for language, code in blocks:
        code = code.replace("sentence-transformers/all-MiniLM-L6-v2", encoder)
        if language == "python":
            exec(code, {"frame": frame})
        elif language == "csv" and "company" in code:
            Path("scored.csv").write_text(code)
        elif language == "yaml" and "search:" in code:
            Path("sweep.yaml").write_text(code.replace("..", str(ROOT)))
            assert load_sweep("sweep.yaml").settings.search
        elif language == "yaml":
            Path("tickets.yaml").write_text(code)
        elif language == "sh":
            words = shlex.split(code)[1:]
            if "finance" in words:
                request.getfixturevalue("data_dir")
            smaller = [f"encoder={encoder}", "outer.steps=2"] * (words[0] == "train")
            app([*words, *smaller], standalone_mode=False)
            assert "--output" not in words or Path(words[words.index("--output") + 1]).exists()


@pytest.mark.slow
def test_the_example_of_your_own_module_runs(tmp_path):
    code = re.search(r"```python\n(.*?)```", (ROOT / "docs/modules.md").read_text(), re.DOTALL)[1]
    printed = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True)
    assert float(re.search(r"tensor\(([\d.]+)", printed)[1]) < 2
