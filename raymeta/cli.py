"""The command line. Results go to standard output, progress and errors to standard error."""

import functools
import inspect
import json
import logging
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

import raymeta
from raymeta.errors import Interrupted, RaymetaError
from raymeta.garbage import make_full_collections_rare
from raymeta.storage.addresses import same_place
from raymeta.storage.places import require_vacant

log = logging.getLogger("raymeta")
app = typer.Typer(
    help="Meta-learning on Ray, for language tasks with few labels.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

ModelArgument = Annotated[str, typer.Argument(metavar="MODEL", help="A run or model folder.")]
DataArgument = Annotated[
    str, typer.Argument(metavar="DATA", help="A file, a corpus name or a Hub data set.")
]
Overrides = Annotated[
    list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Such as inner.lr=1e-3.")
]
NewFolder = Annotated[str, typer.Option(metavar="DIR", help="A new folder, or s3://bucket/folder.")]
Resume = Annotated[bool, typer.Option("--resume", help="Continue what is in --output.")]
DataDir = Annotated[Path | None, typer.Option(help="Where corpora are; default RAYMETA_DATA.")]
PrecisionOption = Annotated[
    Literal["auto", "float32", "bf16"], typer.Option(help="Of fine-tuning; auto is bf16 on GPUs.")
]
HeadOption = Annotated[str | None, typer.Option(help="Which head of a meta-trained model.")]

_READING_FLAGS = {
    "text": "The text column; default 'text'.",
    "text_pair": "The column with the second text of a pair.",
    "label": "The label column; default 'label'.",
    "target": "The column with the company that each row is about: use SSENM.",
    "kind": "Read the labels as 'classes' or as 'scores'.",
    "split": "The split of a corpus or data set.",
    "rows": "Use this many rows, drawn with the classes in proportion.",
    "columns": "Names for a file without a header row, such as label,text.",
    "delimiter": "The character between cells, or 'tab'.",
    "decimal": "The decimal sign of scores: '.' or ','.",
    "encoding": "For text that is not UTF-8, UTF-16 or Windows-1252.",
    "sheet": "The sheet of an xlsx workbook.",
    "prices": "Daily prices, or a folder of them: use the stock model, with DATA as the posts.",
    "tickers": "Only these stocks, such as AAPL,MSFT; in stocknet, sectors too.",
    "since": "Only moves that end on or after this day, such as 2015-10-01.",
    "until": "Only moves that end on or before this day.",
    "time_zone": "The zone of times that name none, such as UTC.",
    "date_order": "'dmy' or 'mdy', for dates such as 03/04/2015.",
    "exchange_zone": "The exchange's zone; default America/New_York.",
    "close_time": "When it closes; default 16:00.",
}


def reads_data(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command the flags that say how to read DATA, passed to it as `**reading`."""

    @functools.wraps(command)
    def with_flags(**arguments: Any) -> None:
        command(**{name: value for name, value in arguments.items() if value is not None})

    *own, _ = inspect.signature(command).parameters.values()
    flags = [
        inspect.Parameter(
            name,
            inspect.Parameter.KEYWORD_ONLY,
            default=None,
            annotation=Annotated[
                str | None, typer.Option(help=text, rich_help_panel="Reading DATA")
            ],
        )
        for name, text in _READING_FLAGS.items()
    ]
    with_flags.__signature__ = inspect.Signature([*own, *flags])  # type: ignore[attr-defined]
    with_flags.__annotations__ = {flag.name: flag.annotation for flag in [*own, *flags]}
    return with_flags


@app.command()
def train(
    recipe: Annotated[
        str, typer.Argument(metavar="RECIPE", help="A YAML file, 'quickstart' or 'finance'.")
    ],
    output: NewFolder,
    overrides: Overrides = None,
    resume: Resume = False,
    data_dir: DataDir = None,
) -> None:
    """Meta-train an encoder over the tasks of a recipe."""
    with _stoppable():
        raymeta.train(recipe, overrides or (), output=output, resume=resume, data_dir=data_dir)
    print(output)


@app.command()
def tune(
    sweep: Annotated[str, typer.Argument(metavar="SWEEP", help="A YAML file.")],
    output: NewFolder,
    overrides: Overrides = None,
    resume: Resume = False,
    data_dir: DataDir = None,
) -> None:
    """Search a recipe's settings with Ray Tune. Prints where the best recipe is."""
    with _stoppable():
        found = raymeta.tune(
            sweep, overrides or (), output=output, resume=resume, data_dir=data_dir
        )
    print(found.best_recipe)


@contextmanager
def _stoppable() -> Iterator[None]:
    try:
        yield
    except Interrupted as stop:
        log.warning("%s", stop)
        raise typer.Exit(128 + stop.signal_number) from None


@app.command()
@reads_data
def adapt(
    model: Annotated[
        str, typer.Argument(metavar="MODEL", help="A run or model folder, or an encoder.")
    ],
    data: DataArgument,
    output: NewFolder,
    seed: Annotated[int, typer.Option(min=0, max=2**62)] = 0,
    workers: Annotated[
        int | None, typer.Option(min=1, help="Fine-tune data-parallel, with Ray Train.")
    ] = None,
    precision: PrecisionOption = "auto",
    classes: Annotated[int | None, typer.Option(help="Stocks: 2, or 3 to add 'flat'.")] = None,
    frozen: Annotated[
        bool | None,
        typer.Option("--frozen/--trainable", help="Stocks: the encoder; default frozen."),
    ] = None,
    data_dir: DataDir = None,
    **reading: Any,
) -> None:
    """Make a model for your labels."""
    shape = {"classes": classes, "frozen": frozen}
    reading |= {name: value for name, value in shape.items() if value is not None}
    require_vacant(output)
    with _stoppable():
        base = raymeta.load(model, precision=precision)
        base.adapt(data, seed=seed, workers=workers, data_dir=data_dir, **reading).save(output)
    print(output)


@app.command()
@reads_data
def predict(
    model: ModelArgument,
    data: DataArgument,
    output: Annotated[
        str | None,
        typer.Option(metavar="FILE", help="A .csv, .tsv, .jsonl, .parquet or .xlsx file."),
    ] = None,
    head: HeadOption = None,
    data_dir: DataDir = None,
    **reading: Any,
) -> None:
    """Add a prediction and class probabilities to each row. Prints CSV by default."""
    from raymeta.data.writing import write_csv, writer_for

    if output and any(same_place(output, own) for own in (data, reading.get("prices", data))):
        raise RaymetaError(f"--output {output} is the input file. Choose another.")
    write = writer_for(output) if output else functools.partial(write_csv, file=sys.stdout)
    write(raymeta.load(model).predict_chunks(data, head=head, data_dir=data_dir, **reading))


@app.command()
@reads_data
def evaluate(
    model: ModelArgument,
    data: DataArgument,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
    head: HeadOption = None,
    data_dir: DataDir = None,
    **reading: Any,
) -> None:
    """Score a model on labelled rows, and count those that it was trained on."""
    scores = raymeta.load(model).evaluate(data, head=head, data_dir=data_dir, **reading)
    if as_json:
        print(json.dumps(scores))
        return
    unseen, verdict = scores.pop("unseen", None), scores.pop("verdict", None)
    if unseen:
        print(f"{'':<14}{'all rows':>12}{'unseen rows':>14}")
    for name, value in scores.items():
        beside = f"{_figure(unseen.get(name)):>14}" if unseen else ""
        print(f"{name:<14}{_figure(value):>12}{beside}")
    if verdict:
        print(verdict)


def _figure(value: float | None) -> str:
    return "-" if value is None else f"{value:.4f}" if isinstance(value, float) else str(value)


@app.command()
@reads_data
def check(
    subject: Annotated[str, typer.Argument(metavar="RECIPE|DATA")],
    overrides: Overrides = None,
    data_dir: DataDir = None,
    **reading: Any,
) -> None:
    """Describe data or a recipe's tasks, with the memory and time to expect. Starts no Ray."""
    print(raymeta.check(subject, overrides or (), data_dir=data_dir, **reading))


@app.command()
@reads_data
def compare(
    models: Annotated[list[str], typer.Argument(metavar="MODEL...", help="Models or encoders.")],
    data: DataArgument,
    output: NewFolder,
    sizes: Annotated[str, typer.Option(help="Such as 29,10%,all; default 16,64,256.")] = "",
    seeds: Annotated[str, typer.Option(help="Draws: one count, or one for each size.")] = "5",
    baselines: Annotated[
        str | None, typer.Option(help="Of majority,probe,finetune,setfit, or none.")
    ] = None,
    encoder: Annotated[str | None, typer.Option(help="The baselines' encoder.")] = None,
    test: Annotated[str | None, typer.Option(help="Rows to score on.")] = None,
    test_split: Annotated[str | None, typer.Option(help="The split to score on.")] = None,
    test_rows: Annotated[int, typer.Option(min=5, help="The most rows to score on.")] = 2000,
    workers: Annotated[int | None, typer.Option(min=1, help="Spread it over Ray workers.")] = None,
    precision: PrecisionOption = "auto",
    resume: Resume = False,
    data_dir: DataDir = None,
    **reading: Any,
) -> None:
    """Score models beside baselines, on the same draws of your rows."""
    if not all(count.isdecimal() for count in _listed(seeds)):
        raise RaymetaError(f"--seeds is {seeds!r}. Give counts, such as 5 or 10,5,3.")
    with _stoppable():
        comparison = raymeta.compare(
            models,
            data,
            sizes=_listed(sizes),
            seeds=[int(count) for count in _listed(seeds)],
            baselines=None if baselines is None else _listed(baselines),
            encoder=encoder,
            test=test,
            test_split=test_split,
            test_rows=test_rows,
            workers=workers,
            precision=precision,
            output=output,
            resume=resume,
            data_dir=data_dir,
            **reading,
        )
    print(comparison)


def _listed(text: str) -> list[str]:
    return [] if text == "none" else text.replace(",", " ").split()


@app.command()
@reads_data
def report(
    folder: Annotated[
        str, typer.Argument(metavar="FOLDER", help="A run, sweep, comparison or model.")
    ],
    data: Annotated[
        str | None, typer.Argument(metavar="[DATA]", help="Labelled rows to show answers on.")
    ] = None,
    output: Annotated[
        str | None, typer.Option(metavar="FILE", help="Default: report.html in FOLDER.")
    ] = None,
    head: HeadOption = None,
    cost_bps: Annotated[float, typer.Option(help="A backtest's cost of each trade.")] = 10.0,
    data_dir: DataDir = None,
    **reading: Any,
) -> None:
    """Write one self-contained HTML page. For a stock model and DATA, it has a backtest."""
    reading |= {"head": head, "cost_bps": cost_bps, "data_dir": data_dir}
    print(raymeta.report(folder, data, output=output, **reading))


@app.command()
def export(model: ModelArgument, output: NewFolder, head: HeadOption = None) -> None:
    """Write a model for plain transformers and for ONNX, with a model card."""
    require_vacant(output)
    raymeta.load(model).export(output, head=head)
    print(output)


class _StandardError(logging.Handler):
    """Looks the stream up each time, so that lines go above a progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        print(record.getMessage(), file=sys.stderr, flush=True)


def main() -> None:
    make_full_collections_rare()
    log.handlers, log.propagate = [_StandardError()], False
    log.setLevel(logging.INFO)
    try:
        app()
    except (RaymetaError, OSError) as error:
        log.error("Error: %s", error)
        sys.exit(1)
