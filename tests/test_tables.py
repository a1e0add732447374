import csv
import io
import json
import zipfile

import datasets
import openpyxl
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from raymeta.data import cells
from raymeta.data.inputs import open_input
from raymeta.data.labels import read_labels
from raymeta.data.rows import head_for, read_rows
from raymeta.data.writing import writer_for
from raymeta.errors import RaymetaError
from raymeta.settings.source import Reading

ROWS = [
    ("Café sales rose, at last", "up"),
    ('"No comment"; profit fell €5', "down"),
    ("Two\nlines", "up"),
    ("NA", "NA"),
]
FRAME = pd.DataFrame(ROWS, columns=["text", "label"])
CLEAN = FRAME.to_csv(index=False, lineterminator="\n")


def rows_of(data, **reading):
    return read_rows(open_input(data, Reading(**reading), None))


def read(data, **reading):
    rows = rows_of(data, **reading)
    labels = [rows.classes[int(value)] for value in rows.values] if rows.classes else rows.values
    return list(zip(rows.texts, labels, strict=True))


def saved(tmp_path, content, name="table.csv"):
    (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return tmp_path / name


FORMS = {
    "clean.csv": CLEAN,
    "upper.CSV": CLEAN,
    "semicolons.csv": FRAME.to_csv(index=False, sep=";"),
    "tabs.txt": FRAME.to_csv(index=False, sep="\t"),
    "commas.tsv": CLEAN,
    "bom.csv": CLEAN.encode("utf-8-sig"),
    "windows.csv": CLEAN.replace("\n", "\r\n").encode("cp1252"),
    "unicode.txt": FRAME.to_csv(index=False, sep="\t").encode("utf-16"),
    "no-bom.csv": CLEAN.encode("utf-16-le"),
    "mac.csv": CLEAN.replace("\n", "\r"),
    "title.csv": f"Labels, as of May\n\n{CLEAN}",
    "hint.csv": "sep=;\n" + FRAME.to_csv(index=False, sep=";"),
    "empty-rows.csv": CLEAN.replace("up\n", "up\n\n,\n") + " \n",
    "header-case.csv": CLEAN.replace("text,label", " Text , LABEL "),
    "joined.csv": CLEAN.replace("NA,NA", "text,label\nNA,NA"),
    "tall-header.csv": FRAME.assign(**{"Notes\n(optional)": ""}).iloc[:, ::-1].to_csv(index=False),
    "index.csv": FRAME.to_csv(),
    "empty-columns.csv": FRAME.assign(a="", b="").to_csv(index=False).replace(",a,b", ",,"),
    "records.json": FRAME.to_json(orient="records", indent=2),
    "columns.json": FRAME.to_json(),
    "split.json": FRAME.to_json(orient="split"),
    "index.json": FRAME.to_json(orient="index"),
    "table.json": FRAME.to_json(orient="table"),
    "lines.json": FRAME.to_json(orient="records", lines=True),
    "lines.jsonl": FRAME.to_json(orient="records", lines=True).replace("text", "Text", 1) + "\n",
    "table.parquet": FRAME.to_parquet(),
}


@pytest.mark.parametrize("name", FORMS)
def test_every_saved_form_reads_like_the_clean_file(tmp_path, name):
    assert read(saved(tmp_path, FORMS[name], name)) == ROWS


def test_a_workbook_with_notes_a_title_and_two_data_sheets(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["Read me"])
    sheet = book.create_sheet("May")
    for row in [["Title"], [], [None, "Text ", "Label"], *[[None, *row] for row in ROWS], []]:
        sheet.append(row)
    book.save(path := tmp_path / "book.xlsx")
    assert read(path) == ROWS
    book.copy_worksheet(sheet)
    book.save(path)
    with pytest.raises(RaymetaError, match="--sheet"):
        read(path)
    assert read(path, sheet="may") == ROWS


def test_frames_and_datasets(tmp_path):
    dataset = datasets.Dataset.from_pandas(FRAME).class_encode_column("label")
    (tmp_path / "data").mkdir()
    dataset.to_parquet(tmp_path / "data/train-00000-of-00001.parquet")
    assert read(FRAME) == read(dataset) == read(str(tmp_path)) == ROWS


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_an_accent_far_into_a_file(tmp_path, encoding):
    content = "text,label\n" + f"{'plain ' * 100},a\n" * 1000 + "café,b\n"
    assert read(saved(tmp_path, content.encode(encoding)))[-1] == ("café", "b")


def test_bare_quotes_never_join_rows(tmp_path):
    content = 'text\tlabel\n"Up, he said\ta\nIt is 5"\tb\n"Yes" she said\ta\n'
    assert [text for text, _ in read(saved(tmp_path, content))] == [
        '"Up, he said',
        'It is 5"',
        '"Yes" she said',
    ]


def test_a_file_without_a_header_names_the_flag(tmp_path):
    path = saved(tmp_path, "up,Sales rose\ndown,Sales fell\n")
    with pytest.raises(RaymetaError, match="--columns"):
        read(path)
    assert read(path, columns="label,text") == [("Sales rose", "up"), ("Sales fell", "down")]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "", "is empty"),
        ("a.csv", "text,label\n", "none with both"),
        ("a.csv", "body,label\na,b\n", "no column 'text'; it has 'body', 'label'.*--text"),
        ("a.csv", "text,label\nUp, at last,a\n", "line 2, has more cells"),
        ("a.csv", 'label,text\na,"Up, and\nb,down\n', "line 2, has a quote"),
        ("a.csv", "text,label,label\na,b,c\n", "more than one column 'label'"),
        ("a.csv", 'text,label\na,"1,250"\nb,"2,500"\n', "--decimal"),
        ("a.csv", "text,label\n" + "".join(f"a,0.{n}5\n" for n in range(9)) + "b,o.5\n", "--kind"),
        ("a.jsonl", '{"text": "a", "label": "b"}\n{"text": \n', "line 2, is not valid JSON"),
        ("a.json", '[{"text": "a", "label": ["b", "c"]}]', "is a list"),
        ("a.json", "[" * 100_000, "nested too deeply"),
        ("a.json", "[1, 2]", "should be an object"),
        ("a.xlsx", "text,label", "not a whole xlsx"),
        ("a.parquet", "text,label", "not a whole Parquet"),
        ("a.pdf", "text,label", "Cannot tell the format"),
        ("a.csv", "text,label\n" + "x" * 1_000_001 + ",a\n", "over the limit"),
        ("a.csv", "text,label\n" + "x" * 11_000_000, "over the limit"),
        ("a.jsonl", json.dumps({"text": "x" * 1_000_001, "label": "a"}), "over the limit"),
    ],
    ids=lambda value: value[:24],
)
def test_bad_input_names_its_cause(tmp_path, name, content, message):
    with pytest.raises(RaymetaError, match=message):
        read(saved(tmp_path, content, name))


def test_a_workbook_that_unzips_past_the_limit_is_refused_unread(tmp_path, monkeypatch):
    monkeypatch.setattr(cells, "MAX_WHOLE_FILE_BYTES", 1000)
    with zipfile.ZipFile(tmp_path / "a.xlsx", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("sheet.xml", "x" * 5000)
    with pytest.raises(RaymetaError, match="limit of 1,000 bytes"):
        read(tmp_path / "a.xlsx")


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        (["NA", "None", "007", "1.0"], ["NA", "None", "007", "1.0"]),
        (["007", "7", "07"], ["007", "7", "07"]),
        (["Up", "up ", "Up", "DOWN"], ["Up", "Up", "Up", "DOWN"]),
        (["1", "1.0", "1", "0"], ["1", "1", "1", "0"]),
        (["-1", "0", "1", "1"], ["-1", "0", "1", "1"]),
        (["0,5", "-1,25", "2", "n/a"], [0.5, -1.25, 2]),
        (["1.234,5", "12,5", "3"], [1234.5, 12.5, 3]),
        (["1,234.5", "12.5", "1,000"], [1234.5, 12.5, 1000]),
        (["0,125", "1,250", "\u22120,5"], [0.125, 1.25, -0.5]),
        (["(0,25)", "1 234,5", "2,5-", "\uff13", "#DIV/0!"], [-0.25, 1234.5, -2.5, 3]),
        (["$1.50", "$2.25", "-$3.10"], [1.5, 2.25, -3.1]),
        (["up", "up.", "up", "down"], ["up", "up", "up", "down"]),
        (["12.5%", "3%", "1e-3"], [12.5, 3, 0.001]),
        ([str(7 * n) for n in range(30)], [7 * n for n in range(30)]),
        ([str(n % 30) for n in range(60)], [str(n % 30) for n in range(60)]),
    ],
)
def test_labels_come_back_as_typed_and_scores_as_numbers(tmp_path, written, expected):
    path = saved(tmp_path, "text;label\n" + "".join(f"a;{label}\n" for label in written))
    assert [label for _, label in read(path)] == expected


def test_the_kind_is_said_aloud_and_can_be_set_and_unlabelled_rows_are_counted(tmp_path):
    path = saved(tmp_path, "text,label\na,1\nb,5\nc,\nd\n,1\n")
    assert rows_of(path).summary() == (
        "2 of 5 rows, read as 2 classes: 1 (1), 5 (1). "
        "Left out 2 without a label. Left out 1 without text."
    )
    assert "scores from 1 to 5" in rows_of(path, kind="scores").summary()


def test_a_total_under_the_scores_is_not_a_row(tmp_path):
    path = saved(tmp_path, "text,label\na,0.5\nb,1.5\nTotal,2\n")
    assert read(path) == [("a", 0.5), ("b", 1.5)]


def test_one_class_is_refused():
    with pytest.raises(RaymetaError, match="only one class, 'up'"):
        head_for("a", [rows_of(FRAME.assign(label="up"))])


TEXTS = st.text("ab é€,;\t|\"'\n=-", min_size=1, max_size=12).map(lambda text: f"x{text}y")
TABLES = st.lists(st.tuples(TEXTS, st.sampled_from(["NA", "007", "up", "a, b"])), min_size=1)


@given(
    TABLES,
    st.sampled_from(",;\t"),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
    st.sampled_from(["\n", "\r\n", "\r"]),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_random_csv_round_trips(tmp_path_factory, table, delimiter, encoding, line_end, quoting):
    text = io.StringIO()
    writer = csv.writer(text, delimiter=delimiter, lineterminator="\n", quoting=quoting)
    writer.writerows([("text", "label"), *table])
    content = text.getvalue().replace("\n", line_end).encode(encoding)
    assert read(saved(tmp_path_factory.mktemp("csv"), content), kind="classes") == table


@given(TABLES, st.sampled_from(["csv", "tsv", "jsonl", "parquet", "xlsx"]))
def test_what_is_written_reads_back(tmp_path_factory, table, suffix):
    path = tmp_path_factory.mktemp("out") / f"table.{suffix}"
    writer_for(path)(pd.DataFrame([row], columns=["text", "label"]) for row in table)
    assert read(path, kind="classes") == table


def test_formulas_stay_text(tmp_path):
    texts = ["=1+1", "+A1", "-2+3", "@SUM(A1)", "-0.5"]
    for name in ("a.csv", "a.xlsx"):
        writer_for(tmp_path / name)([pd.DataFrame({"=head": texts})])
    expected = ["'=head", "'=1+1", "'+A1", "'-2+3", "'@SUM(A1)", "-0.5"]
    assert (tmp_path / "a.csv").read_text().splitlines() == expected
    column = openpyxl.load_workbook(tmp_path / "a.xlsx").active["A"]
    assert [(cell.value, cell.data_type) for cell in column] == [
        (t, "s") for t in ["=head", *texts]
    ]


def test_parquet_takes_a_column_whose_type_changes_late(tmp_path):
    chunks = [{"a": [None], "b": [1], "c": [1]}, {"a": ["x"], "b": [1.5], "c": ["y"]}]
    writer_for(tmp_path / "a.parquet")(pd.DataFrame(chunk, dtype=object) for chunk in chunks)
    table = pd.read_parquet(tmp_path / "a.parquet").fillna("")
    assert table.to_dict("list") == {"a": ["", "x"], "b": [1, 1.5], "c": ["1", "y"]}


def test_a_failed_write_keeps_the_old_file(tmp_path):
    def frames():
        yield FRAME
        raise RaymetaError("bad row")

    path = saved(tmp_path, "old")
    with pytest.raises(RaymetaError):
        writer_for(path)(frames())
    assert path.read_text() == "old" and list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("cells", [["35,273,500", "1,250"], ["35.273.500", "1.250"]])
def test_a_mark_that_repeats_in_a_number_groups_its_thousands(cells):
    assert read_labels(cells, "scores", None, "a.csv").values.tolist() == [35_273_500, 1250]
