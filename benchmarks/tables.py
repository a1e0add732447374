"""How start-up, `predict` and refusals scale with the size of a table. Needs an idle machine.

The rows are random words, made on the spot, and the encoder is the tiny BERT.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd

ENCODER = "google/bert_uncased_L-2_H-128_A-2"
WORDS = "the bank said that profit sales rose fell in quarter after strong weak demand from china"


def table(rows: int, words: int, groups: int = 1) -> pd.DataFrame:
    rng = np.random.default_rng(rows + groups)
    drawn = rng.choice(np.array(WORDS.split(), dtype=object), (rows, words))
    return pd.DataFrame(
        {
            "text": [f"{' '.join(row)} {number}" for number, row in enumerate(drawn)],
            "label": rng.choice(["up", "down"], rows),
            "group": rng.integers(groups, size=rows),
        }
    )


def measure(title: str, line: str, folder: Path, status: int = 0) -> None:
    # A small parent, since a forked process starts with its parent's peak memory.
    launcher = (
        "import resource, subprocess, sys;"
        "status = subprocess.call(sys.argv[1:], stdout=subprocess.DEVNULL);"
        "print(status, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )
    command = [sys.executable, "-c", launcher, sys.executable, "-m", "raymeta", *line.split()]
    started = time.perf_counter()
    result = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True)
    seconds = time.perf_counter() - started
    exit_status, peak_kb = map(int, result.stdout.split())
    if exit_status != status:
        sys.exit(result.stderr)
    print(f"{title:<42}{seconds:6.1f} s {peak_kb / 1000:6.0f} MB", flush=True)


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        cache = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"))
        os.environ.setdefault("HF_HOME", str(cache / "huggingface"))
        os.environ["XDG_CACHE_HOME"] = name  # an empty token cache
        for rows, groups in [(100_000, 1), (1_000_000, 1), (100_000, 1000)]:
            table(rows, 20, groups).to_csv(folder / "rows.csv", index=False)
            (folder / "recipe.yaml").write_text(
                f"encoder: {ENCODER}\ntasks: [{{path: rows.csv, group_by: group}}]"
            )
            title = f"train 1 step: {rows:,} rows, {groups:,} tasks"
            measure(title, f"train recipe.yaml outer.steps=1 --output run-{rows}-{groups}", folder)
        for rows in (20_000, 200_000):
            frame = table(rows, 3).assign(note="x" * 1000)
            frame.to_csv(folder / "in.csv", index=False)
            frame.to_json(folder / "in.jsonl", orient="records", lines=True)
            frame.to_parquet(folder / "in.parquet")
            for kind in ("csv", "jsonl", "parquet"):
                line = f"predict run-100000-1 in.{kind} --output out.{kind}"
                measure(f"predict: {rows:,} rows of {kind}", line, folder)
        (folder / "cell.csv").write_text("text,label\n" + "x" * 500_000_000)
        measure("refuse a 500 MB cell", "check cell.csv", folder, status=1)
        aliases = (f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(60))
        (folder / "aliases.yaml").write_text("a0: &a0 [x]\n" + "".join(aliases))
        measure("refuse 2^60 aliases", "check aliases.yaml", folder, status=1)


if __name__ == "__main__":
    main()
