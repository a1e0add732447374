"""The corpora that raymeta knows by name: one declaration each."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from raymeta.data import layouts
from raymeta.data.layouts import Reader, tabbed


@dataclass(frozen=True)
class File:
    path: str  # under the data folder
    read: Reader
    sample: bool = False  # known to hold only a part of the split


@dataclass(frozen=True)
class Corpus:
    splits: Mapping[str, list[File]]  # the first file that exists is read
    labels: tuple[str, ...] | None  # in the order in which files number them; None for scores
    metrics: tuple[str, ...]  # the first one scores validation episodes
    licence: str
    home: str  # where the files come from
    hub: str | None = None
    hub_columns: tuple[str, ...] = ()  # the text, and the pair if there is one
    aliases: Mapping[str, str] = field(default_factory=dict)  # other spellings of labels
    head_dropout: float = 0.1
    head: str | None = None  # corpora that name the same head share it
    scored_test: bool = True


_NLI = ("entailment", "neutral", "contradiction")
_ENTAILS = ("entailment", "not_entailment")
_SENTENCES = ("sentence1", "sentence2")
_PREMISES = ("premise", "hypothesis")
_PREMISE_LINES = layouts.json_lines(text="premise", text_pair="hypothesis", label="label")
_NON_COMMERCIAL = "Non-commercial use only"


def _glue_files(folder: str, name: str, read: Reader) -> list[File]:
    return [File(f"{parent}{folder}/{name}", read) for parent in ("glue/", "glue_data/", "")]


def _glue(
    folder: str,
    read: Reader,
    hub_columns: tuple[str, ...],
    labels: tuple[str, ...] | None,
    metrics: tuple[str, ...] = ("accuracy",),
    *,
    head_dropout: float = 0.1,
    licence: str = "See gluebenchmark.com",
    **more_files: list[File],
) -> Corpus:
    splits = {split: _glue_files(folder, f"{split}.tsv", read) for split in ("train", "dev")}
    for split, files in more_files.items():
        splits[split] = splits.get(split, []) + files
    hub = f"nyu-mll/glue:{folder.lower().replace('-', '')}"
    home = "https://gluebenchmark.com/tasks"
    return Corpus(splits, labels, metrics, licence, home, hub, hub_columns, {}, head_dropout)


def _sample(path: str) -> File:
    return File(path, layouts.pairs_by_id, sample=True)


def _phrasebank(level: str) -> Corpus:
    name = f"Sentences_{level}Agree.txt"
    paths = [f"financial_phrasebank/{name}", f"FinancialPhraseBank-v1.0/{name}", name]
    paths += ["financial_phrasebank/all-data.csv"] if level == "50" else []
    return Corpus(
        {
            split: [File(path, layouts.phrasebank(split)) for path in paths]
            for split in ("train", "dev", "test", "all")
        },
        ("negative", "neutral", "positive"),
        ("accuracy", "macro_f1"),
        "CC BY-NC-SA 3.0",
        "FinancialPhraseBank-v1.0.zip at https://huggingface.co/datasets/takala/financial_phrasebank",
        head="phrasebank",
    )


def _fiqa(kind: str) -> Corpus:
    splits = {
        split: [File(f"fiqa2018/task1_{kind}_ABSA_{split}.json", layouts.fiqa)]
        for split in ("train", "test")
    }
    home = "https://sites.google.com/view/fiqa"
    return Corpus(splits, None, ("r2", "mse"), _NON_COMMERCIAL, home, scored_test=False)


def _semeval(kind: str) -> Corpus:
    names = {
        "train": [f"{kind}_Trainingdata.json"],
        "trial": [f"{kind}_Trialdata.json"],
        "test": [f"{kind}s_Testdata_withscores.csv", f"{kind}s_Testdata.json"],
        "test_unscored": [f"{kind}s_Testdata.json"],
    }
    splits = {
        split: [File(f"semeval2017_task5/{name}", layouts.semeval) for name in files]
        for split, files in names.items()
    }
    home = "https://alt.qcri.org/semeval2017/task5"
    return Corpus(splits, None, ("wcs",), "CC BY-NC-SA 4.0", home)


_INDEXED_PAIRS = tabbed(text=1, text_pair=2, label=3)
_MRPC = tabbed(text=3, text_pair=4, label=0)
_MNLI = tabbed(text=8, text_pair=9, label=-1)
_SNLI = tabbed(text=7, text_pair=8, label=-1)
_SNLI_LINES = layouts.json_lines(text="sentence1", text_pair="sentence2", label="gold_label")
_SCITAIL = tabbed(header=False, text=0, text_pair=1, label=2)


def _snli_files(split: str, other: File) -> list[File]:
    published = File(f"snli_1.0/snli_1.0_{split}.jsonl", _SNLI_LINES)
    return [published, *_glue_files("SNLI", f"{split}.tsv", _SNLI), other]


def _scitail_files(split: str, other: File) -> list[File]:
    return [File(f"SciTailV1.1/tsv_format/scitail_1.0_{split}.tsv", _SCITAIL), other]


CORPORA: dict[str, Corpus] = {
    "glue/cola": _glue(
        "CoLA",
        tabbed(header=False, text=3, label=1),
        ("sentence",),
        ("unacceptable", "acceptable"),
        ("mcc",),
        head_dropout=0.05,
    ),
    "glue/sst2": _glue("SST-2", tabbed(text=0, label=1), ("sentence",), ("negative", "positive")),
    "glue/mrpc": _glue(
        "MRPC",
        _MRPC,
        _SENTENCES,
        ("not_equivalent", "equivalent"),
        ("accuracy", "f1"),
        licence="Microsoft Research licence terms",
        test=_glue_files("MRPC", "msr_paraphrase_test.txt", _MRPC),
    ),
    "glue/stsb": _glue(
        "STS-B",
        tabbed(text=7, text_pair=8, label=9),
        _SENTENCES,
        None,
        ("pearson", "spearman"),
        licence="Scores CC BY-SA 4.0; texts as in its LICENSE.txt",
    ),
    "glue/qqp": _glue(
        "QQP",
        tabbed(text=3, text_pair=4, label=5),
        ("question1", "question2"),
        ("not_duplicate", "duplicate"),
        ("accuracy", "f1"),
        train=[_sample("glue_subsets/QQP/train.json")],
        dev=[_sample("glue_subsets/QQP/dev.json")],
    ),
    "glue/mnli": _glue(
        "MNLI",
        _MNLI,
        _PREMISES,
        _NLI,
        head_dropout=0.3,
        train=[_sample("glue_subsets/MNLI/train.json")],
        dev=[
            *_glue_files("MNLI", "dev_matched.tsv", _MNLI),
            File("glue_subsets/MNLI/dev_matched.jsonl", _PREMISE_LINES),
            _sample("glue_subsets/MNLI/dev.json"),
        ],
        dev_mismatched=_glue_files("MNLI", "dev_mismatched.tsv", _MNLI),
    ),
    "glue/qnli": _glue(
        "QNLI",
        _INDEXED_PAIRS,
        ("question", "sentence"),
        _ENTAILS,
        train=[_sample("glue_subsets/QNLI/train.json")],
        dev=[_sample("glue_subsets/QNLI/dev.json")],
    ),
    "glue/rte": _glue("RTE", _INDEXED_PAIRS, _SENTENCES, _ENTAILS),
    "glue/wnli": _glue("WNLI", _INDEXED_PAIRS, _SENTENCES, ("not_entailment", "entailment")),
    "snli": Corpus(
        {
            "train": _snli_files("train", _sample("snli/train_sample/train.json")),
            "dev": [
                *_snli_files("dev", File("snli/validation.tsv", layouts.quoted_tsv)),
                _sample("snli/train_sample/dev.json"),
            ],
            "test": [
                File("snli_1.0/snli_1.0_test.jsonl", _SNLI_LINES),
                File("snli/test.tsv", layouts.quoted_tsv),
            ],
        },
        _NLI,
        ("accuracy",),
        "CC BY-SA 4.0",
        "https://nlp.stanford.edu/projects/snli",
        "stanfordnlp/snli",
        _PREMISES,
    ),
    "scitail": Corpus(
        {
            "train": _scitail_files(
                "train", File("scitail/leopard_kshot_train.tar.gz", layouts.few_shot_draws, True)
            ),
            "dev": _scitail_files("dev", File("scitail/dev.txt", _SCITAIL)),
            "test": _scitail_files("test", File("scitail/test.jsonl", _PREMISE_LINES)),
        },
        ("entails", "neutral"),
        ("accuracy",),
        "Apache 2.0",
        "https://huggingface.co/datasets/allenai/scitail",
        "allenai/scitail:tsv_format",
        _PREMISES,
        aliases={"entailment": "entails", "not_entailment": "neutral"},
    ),
    "phrasebank": _phrasebank("50"),
    **{f"phrasebank/{level.lower()}": _phrasebank(level) for level in ("50", "66", "75", "All")},
    "fiqa/headlines": _fiqa("headline"),
    "fiqa/posts": _fiqa("post"),
    "semeval/headlines": _semeval("Headline"),
    "semeval/microblogs": _semeval("Microblog"),
}
