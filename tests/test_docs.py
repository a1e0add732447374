import re
import subprocess
import sys
from pathlib import Path

import pytest
from pydantic import BaseModel

from raymeta.cli import _READING_FLAGS
from raymeta.settings.recipe import Recipe
from raymeta.settings.source import Reading, Source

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


@pytest.mark.slow
def test_the_example_of_your_own_module_runs(tmp_path):
    code = re.search(r"```python\n(.*?)```", (ROOT / "docs/modules.md").read_text(), re.DOTALL)[1]
    printed = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True)
    assert float(re.search(r"tensor\(([\d.]+)", printed)[1]) < 2
