"""Fill the templates beside this file. Users' text stays text in HTML and in Markdown."""

import re
from pathlib import Path
from typing import Any

import jinja2

_TEMPLATES = jinja2.Environment(
    loader=jinja2.FileSystemLoader(Path(__file__).parent),
    autoescape=jinja2.select_autoescape(["html"]),
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    keep_trailing_newline=True,
)
_TEMPLATES.filters["md"] = lambda text: re.sub(
    r"[\\`*_\[\]<>|&~]", r"\\\g<0>", " ".join(str(text).split())
)
_TEMPLATES.tests["noncommercial"] = lambda licence: bool(re.search("-NC|Non-commercial", licence))


def render(name: str, **values: Any) -> str:
    return _TEMPLATES.get_template(name).render(**values)
