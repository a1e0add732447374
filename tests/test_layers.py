import ast
from pathlib import Path

PACKAGE = Path(__file__).parent.parent / "raymeta"
# Each may import from those after it.
ORDER = [
    *("__main__", "cli", "__init__", "workflows", "comparing", "predicting", "pages", "cluster"),
    *("runs", "market", "data", "settings", "storage", "meta", "models", "expectation", "metrics"),
    *("progress", "decoding", "files", "garbage", "fingerprint", "protocol", "batches", "errors"),
]


def imports():
    for path in PACKAGE.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                for alias in node.names:
                    parts = [*filter(None, [getattr(node, "module", None)]), alias.name]
                    yield path.relative_to(PACKAGE), ".".join(parts).split(".")


def test_imports_point_one_way():
    upward = [
        f"{path} imports {'.'.join(name)}"
        for path, name in imports()
        if name[0] == "raymeta"
        and ORDER.index([*name, "__init__"][1]) < ORDER.index(Path(path.parts[0]).stem)
    ]
    assert upward == []


def test_ray_and_higher_each_have_one_home():
    assert {path.parts[0] for path, name in imports() if name[0] == "ray"} == {"cluster"}
    assert {str(path) for path, name in imports() if name[0] == "higher"} == {"meta/inner.py"}
