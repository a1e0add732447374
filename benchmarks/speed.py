"""Speed and memory, beside the peers, in one run. Needs RAYMETA_DATA and an idle machine.

    python benchmarks/speed.py                    everything
    python benchmarks/speed.py predict start      only these parts

`interfaces` starts a Ray head with a job server, which asks the cloud's metadata addresses where it
is. Run it in a network namespace if that is unwanted.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
from contenders import (
    in_new_process,
    learner_memory,
    peak_flops,
    peer_steps,
    predict_seconds,
    step_flops,
)
from peers import PEERS

import raymeta
from raymeta.data.corpora import read_corpus
from raymeta.runs.folder import Run
from raymeta.settings.recipe import load_recipe
from raymeta.settings.yaml_files import write_yaml

ROOT = Path(__file__).parent.parent
TINY, MINI = "google/bert_uncased_L-2_H-128_A-2", "sentence-transformers/all-MiniLM-L6-v2"
BASE = "google-bert/bert-base-uncased"
RAYMETA = [sys.executable, "-m", "raymeta"]


def timed(*command: object, check: bool = True) -> float:
    started = time.perf_counter()
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    if check and done.returncode:
        raise SystemExit(done.stdout + done.stderr)
    return time.perf_counter() - started


def show(lines: list[dict]) -> None:
    print(pd.DataFrame(lines).round(2).to_string(index=False), "\n", flush=True)


def recipe(encoder: str, tasks: list[dict], batch: int, steps: int = 4, **more: object) -> dict:
    sizes = {"inner": {"batch_size": batch}, "outer": {"steps": steps, "tasks_per_step": 2}}
    return {"encoder": encoder, "tasks": tasks, "workers": 2, **sizes, **more}


def cases(folder: Path) -> dict[str, dict]:
    reviews = read_corpus("glue/sst2", "train", None).frame
    reviews.assign(group=np.arange(len(reviews)) % 1000).to_csv(folder / "groups.csv")
    words = np.random.default_rng(0).choice(["the", "bank", "rose", "fell", "again"], (500, 22))
    equal = {"text": list(map(" ".join, words)), "label": words[:, 0]}
    pd.DataFrame(equal).to_csv(folder / "equal.csv")
    posts, two = [{"corpus": "fiqa/posts"}], [{"corpus": "glue/cola"}, {"corpus": "glue/sst2"}]
    groups = [{"path": str(folder / "groups.csv"), "group_by": "group"}]
    return {
        "PhraseBank": recipe(MINI, [{"corpus": "phrasebank"}], 32),
        "short posts": recipe(MINI, posts, 32),
        "long pairs": recipe(MINI, [{"corpus": "glue/rte"}], 8),
        "equal lengths": recipe(MINI, [{"path": str(folder / "equal.csv")}], 16),
        "tiny, 2 tasks": recipe(TINY, two, 32, 40),
        "tiny, 1,000 tasks": recipe(TINY, groups, 16, 40),
        "BERT-Base": recipe(BASE, [{"corpus": "semeval/headlines"}], 8),
        "first order": recipe(MINI, posts, 32, algorithm="fomaml"),
    }


def wanted(named: dict) -> dict:
    return {name: own for name, own in named.items() if re.search(arguments.only, name)}


def episodes(folder: Path) -> None:
    """Seconds an outer step, after the first, in which every contender warms up."""
    for place, (name, values) in enumerate(wanted(cases(folder)).items()):
        write_yaml(values, folder / "recipe.yaml")
        whole = timed(*RAYMETA, "train", folder / "recipe.yaml", "--output", folder / str(place))
        steps = [record["seconds"] for record in Run(folder / str(place)).metrics]
        line = {"case": name, "raymeta": np.mean(steps[1:]), "the rest": whole - sum(steps)}
        checked, peak = load_recipe(values), peak_flops(2)
        floor = np.mean(in_new_process(step_flops, checked)[1:]) / peak
        line |= {"peak GFLOP/s": peak / 1e9, "of peak": floor / line["raymeta"]}
        for peer in PEERS[checked.algorithm]:
            line[peer] = np.mean(in_new_process(peer_steps, peer, checked)[0][1:])
        usual = min(line["higher"], line.get("TorchOpt", np.inf))
        gains = {"gain": usual, "gain by length": line["by length"]}
        show([line | {key: own / line["raymeta"] for key, own in gains.items()}])


def memory(folder: Path) -> None:
    """The peak of a process that runs one episode on PhraseBank, and growth over many."""

    def one(encoder: str, *overrides: str):
        values = recipe(encoder, [{"corpus": "phrasebank"}], 32, 1)
        return load_recipe(values, ["outer.tasks_per_step=1", *overrides])

    every = {
        "MiniLM, higher": (peer_steps, "higher", one(MINI)),
        "MiniLM": (learner_memory, one(MINI, "inner.recompute=false")),
        "MiniLM, recomputed": (learner_memory, one(MINI, "inner.recompute=true")),
        "BERT-Base, recomputed": (learner_memory, one(BASE, "inner.recompute=true")),
        "the same, 5 steps": (learner_memory, one(BASE, "inner.recompute=true", "inner.steps=5")),
    }
    peaks = wanted(every)
    show([{"episode": name, "GB": in_new_process(*own)[1] / 1e9} for name, own in peaks.items()])
    resident = in_new_process(learner_memory, one(TINY, "outer.steps=200", "inner.batch_size=8"))[0]
    show([{"after episode": count, "MB": resident[count - 1] / 1e6} for count in (50, 100, 200)])


def adapted(folder: Path) -> Path:
    if not (folder / "model").exists():
        raymeta.load(MINI).adapt("phrasebank", rows=29).save(folder / "model")
    return folder / "model"


def predict(folder: Path) -> None:
    """Seconds, beside a batched `transformers` pipeline."""
    posts = read_corpus("semeval/microblogs", "test", None).frame.text.tolist()
    passages = read_corpus("glue/rte", "train", None).frame.text.tolist()
    inputs = {"8 posts": posts[:8], "794 posts": posts, "1,000 passages": passages[:1000]}
    lines, model = [], str(adapted(folder))
    for name, texts in inputs.items():
        peers = {"raymeta": None, "pipeline": "plain", "by length": "by length"}
        line = {
            key: in_new_process(predict_seconds, model, texts, own) for key, own in peers.items()
        }
        lines.append({"input": name, **line, "gain": line["pipeline"] / line["raymeta"]})
    show(lines)


def adapt(folder: Path) -> None:
    options = {"sizes": [29, 290], "seeds": 1, "baselines": ["setfit"], "output": folder / "adapt"}
    print(raymeta.compare(MINI, "phrasebank", **options), "\n", flush=True)


def first_step(run: Path) -> float:
    started, records = time.perf_counter(), run / "metrics.jsonl"
    command = [*RAYMETA, "train", "quickstart", "outer.steps=1", "--output", run]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        while not (records.exists() and records.stat().st_size):
            assert process.poll() is None
            time.sleep(0.05)
        return time.perf_counter() - started


def start(folder: Path) -> None:
    """Seconds from the command's start."""
    (folder / "wrong.yaml").write_text("tasks: [{corpus: glue/rte}]\ninner: {step: 3}")
    error = ("train", folder / "wrong.yaml", "--output", folder / "wrong")
    line = {
        "--help": np.median([timed(*RAYMETA, "--help") for _ in range(5)]),
        "a recipe's error": np.median([timed(*RAYMETA, *error, check=False) for _ in range(5)]),
    }
    line["first step done"] = np.median([first_step(folder / f"first-{own}") for own in range(3)])
    values = recipe(TINY, [{"corpus": "glue/cola"}], 4, 1, validation=[{"corpus": "glue/rte"}])
    values["evaluation"] = {"episodes": 1, "query_rows": 4}
    sweep = {"recipe": values, "trials": 4, "search": {"inner.lr": {"uniform": [0, 1e-3]}}}
    sweep["concurrent"] = 1
    write_yaml(sweep, folder / "sweep.yaml")
    began = time.time()
    timed(*RAYMETA, "tune", folder / "sweep.yaml", "--output", folder / "sweep")
    ends = [path.stat().st_mtime for path in folder.glob("sweep/trials/*/metrics.jsonl")]
    line["first trial of one step done"] = min(ends) - began
    show([line | {"each further trial": np.ptp(ends) / (len(ends) - 1)}])


def interfaces(folder: Path) -> None:
    """Seconds from start to exit. The job's cluster is already up."""
    from ray.cluster_utils import Cluster

    model, rows = str(adapted(folder)), str(ROOT / "raymeta/bundled/labelled.csv")
    features = {
        "train": (["train", "quickstart"], "train('quickstart', output={})"),
        "adapt": (["adapt", MINI, rows], f"load({MINI!r}).adapt({rows!r}).save({{}})"),
        "predict": (
            ["predict", model, "phrasebank"],
            f"load({model!r}).predict_table('phrasebank').to_csv({{}})",
        ),
    }
    lines = {}
    for name, (words, call) in features.items():
        code = f"import raymeta; raymeta.{call.format(json.dumps(str(folder / f'p-{name}.csv')))}"
        lines[name] = {
            "feature": name,
            "command": timed(*RAYMETA, *words, "--output", folder / f"c-{name}.csv"),
            "Python": timed(sys.executable, "-c", code),
        }
    head = {"include_dashboard": True, "dashboard_host": "127.0.0.1", "num_cpus": os.cpu_count()}
    head["object_store_memory"] = 4 * 2**30  # this class's default is 150 MB
    cluster = Cluster(True, head_node_args=head, enable_token_auth=True)
    try:
        submit = ["ray", "job", "submit", "--address", f"http://{cluster.webui_url}"]
        submit += ["--runtime-env", "jobs/runtime-env.yaml", "--", *RAYMETA]
        for name, (words, _) in features.items():
            lines[name]["job"] = timed(*submit, *words, "--output", folder / f"j-{name}.csv")
    finally:
        cluster.shutdown()
    show(list(lines.values()))


if __name__ == "__main__":
    parts = {own.__name__: own for own in (episodes, memory, predict, adapt, start, interfaces)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(parts))
    parser.add_argument("--only", default="", help="a pattern for the cases of episodes and memory")
    arguments = parser.parse_args()
    os.chdir(ROOT)
    with tempfile.TemporaryDirectory() as scratch:
        for part in [parts[name] for name in arguments.parts or parts]:
            print(f"{part.__name__}: {part.__doc__ or ''}")
            part(Path(scratch))
