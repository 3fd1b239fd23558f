import csv
import datetime
import gzip
import io
import json
import tracemalloc

import openpyxl
import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from flash.config.schema import DataConfig
from flash.data.columns import plain_name
from flash.data.readers import decoding, json_stream
from flash.data.readers.sources import read_source
from flash.data.rows import MAX_ROW_SIZE, ReadLog
from flash.errors import InputError

ROWS = [
    {"prompt": "Café – “open”?", "answer": "007"},  # noqa: RUF001
    {"prompt": 'Two\nlines; a "quote", a comma', "answer": "NA"},
    {"prompt": "Half of 7", "answer": "3,5"},
]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def delimited(rows=ROWS, separator=","):
    text = io.StringIO()
    csv.writer(text, delimiter=separator, lineterminator="\n").writerows(
        [rows[0], *([row[name] for name in rows[0]] for row in rows)]
    )
    return text.getvalue()


def workbook(**sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(list(row))
    return book


def saved(book):
    book.save(file := io.BytesIO())
    return file.getvalue()


def parquet(rows):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), file := io.BytesIO())
    return file.getvalue()


def rows_of(source, log=None, **data):
    files = read_source(str(source), DataConfig(train="-", **data), "train", log or ReadLog())
    return [row for rows in files for row in rows]


@pytest.fixture
def read(tmp_path):
    def run(name, content, log=None, **data):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        rows = rows_of(tmp_path / name, log, **data)
        return [{plain_name(key): value for key, value in row.values.items()} for row in rows]

    return run


CSV = delimited()
BODY = CSV.partition("\n")[2]
TABLE = [ROWS[0], *(row.values() for row in ROWS)]
TEXTS = {
    "lines.jsonl": JSONL,
    "gaps.jsonl": "\n" + JSONL.replace("}\n", "}\n \n{}\n"),
    "array.jsonl": json.dumps(ROWS),
    "lines.json": JSONL,
    "array.json": json.dumps(ROWS, indent=2, ensure_ascii=False),
    "objects.json": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "wrapped.json": json.dumps({"version": 1, "data": ROWS}),
    "columns.json": json.dumps({k: dict(enumerate(row[k] for row in ROWS)) for k in ROWS[0]}),
    "lists.json": json.dumps({key: [row[key] for row in ROWS] for key in ROWS[0]}),
    "plain.CSV": CSV,
    "semicolons.csv": delimited(separator=";"),
    "hinted.csv": "sep=|\n" + delimited(separator="|"),
    "tabs.tsv": delimited(separator="\t"),
    "excel.txt": delimited(separator="\t"),
    "header.csv": " Prompt ,ANSWER \n" + BODY,
    "title.csv": "Questions, March 2024; draft\n\nBy,Ann\n" + CSV,
    "gaps.csv": "\n,\n" + CSV + ",\n\n , \n",
    "joined.csv": CSV + "prompt,answer\n",
    "padded.csv": delimited([row | {"": ""} for row in ROWS]),
}


@pytest.mark.parametrize("name", TEXTS)
def test_every_way_of_saving_text_gives_the_same_rows(read, name):
    for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32", "cp1252"):
        for ending in ("\n", "\r\n", "\r"):
            content = TEXTS[name].replace("\n", ending).encode(encoding)
            assert read(name, content) == ROWS, (encoding, ending)
    assert read(f"{name}.gz", gzip.compress(TEXTS[name].encode())) == ROWS


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "cp1252"])
@pytest.mark.parametrize("before", [1, 65_534, 1_400_000])
def test_the_first_accent_may_come_late(read, encoding, before):
    log = ReadLog()
    rows = read("a.txt", f"{'a' * before}\né and “more”\n".encode(encoding), log)
    assert rows[1] == {"text": "é and “more”"}
    assert len(log.warnings) == (encoding != "utf-8")


@pytest.mark.parametrize("text", ["£5", "\x1b[31mred", '<meta charset="windows-1252"> é', "+AGE-"])
def test_utf8_is_never_taken_for_something_else(read, text):
    log = ReadLog()
    assert read("a.txt", text, log) == [{"text": text}]
    assert log.warnings == []


def test_text_in_another_code_page_is_shown_as_it_was_read(read):
    log = ReadLog()
    read("a.csv", "text\nПривет\n".encode("cp1251"), log)  # noqa: RUF001
    [warning] = log.warnings
    assert "a.csv:2: the file is not UTF-8" in warning and "If 'Ïðèâåò' looks wrong" in warning


@pytest.mark.parametrize("lines", [b"\xc3\xa9\n\xe9\n", b"\xe9\n\xc3\xa9\n"])
def test_mixed_encodings_are_reported(read, lines):
    log = ReadLog()
    read("a.csv", b"text\n" + lines, log)
    [warning] = log.warnings
    assert "not UTF-8 throughout, so all of it was read as Windows-1252" in warning


@pytest.mark.parametrize("first", ["e", "é"])
def test_a_stray_byte_beyond_the_sample_is_refused(read, monkeypatch, first):
    monkeypatch.setattr(decoding, "SAMPLE_BYTES", 7)
    with pytest.raises(InputError, match=r"a.csv:3: holds bytes that are not UTF-8"):
        read("a.csv", f"text\n{first}\n".encode() + b"\xe9\n")


def test_binary_files_give_the_same_rows(read):
    titled = [["Questions"], [], [" Prompt", "Answer"], *TABLE[1:], [None, " "]]
    books = saved(workbook(Notes=[["Read me"]], Data=titled))
    for name, content in (("a.xlsx", books), ("a.parquet", parquet(ROWS))):
        assert read(name, content) == ROWS
        assert read(f"{name}.gz", gzip.compress(content)) == ROWS


def test_what_is_skipped_or_assumed_is_reported(read):
    log = ReadLog()
    content = "Café\nprompt,answer,note\na,1,x\n,,\nprompt,answer,note\nTotal,2\n".encode("cp1252")
    assert [row["note"] for row in read("a.csv", content, log)] == ["x", ""]
    assert log.empty_rows == 1
    expected = (
        "Windows-1252",
        "a.csv:2: is taken as the header",
        "of totals",
        "a.csv:5)",
        "a.csv:6)",
    )
    for words, warning in zip(expected, log.warnings, strict=True):
        assert words in warning


@pytest.mark.parametrize(
    ("name", "content", "rows"),
    [
        ("a.csv", "text\nWell, yes; no\n", [{"text": "Well, yes; no"}]),
        ("a.csv", 'prompt, answer\n"a, b", "c, d"\n', [{"prompt": "a, b", "answer": "c, d"}]),
        ("a.csv", "text,n\na, b\n", [{"text": "a", "n": " b"}]),
        ("a.csv", "text,label\nquestion,answer\n", [{"text": "question", "label": "answer"}]),
        ("a.csv", 'text, n\n"a\nb", "c"\n', [{"text": "a\nb", "n": "c"}]),
        ("a.txt", "°°°°…… déjà".encode("cp1252"), [{"text": "°°°°…… déjà"}]),
        ("a.csv", ",text\n0,a\n", [{"column_1": "0", "text": "a"}]),
        ("a.tsv", 'text\tn\n"Hi" I said\t1\n', [{"text": '"Hi" I said', "n": "1"}]),
        ("a.txt", " one\n\ntwo, three", [{"text": " one"}, {"text": "two, three"}]),
        ("a.csv", "", []),
        ("a.csv", "\n,\n", []),
        ("a.json", '{"prompt": "a"}', [{"prompt": "a"}]),
        ("a.jsonl", '[{"role": "user"}]\n', [{"messages": [{"role": "user"}]}]),
    ],
)
def test_unusual_layouts(read, name, content, rows):
    assert read(name, content) == rows


def test_spreadsheet_cells_read_as_they_show(read):
    cells = [
        (7, "000", "007"),
        (3.0, "General", "3"),
        (0.1 + 0.2, "General", "0.3"),
        (2.5, "0.00", "2.50"),
        (2.555, "0.0", "2.555"),
        (0.07, "0%", "7%"),
        (True, "General", "TRUE"),
        (datetime.date(2024, 2, 1), "dd/mm/yyyy", "2024-02-01"),
    ]
    book = workbook(Data=[["text"], *([value] for value, _, _ in cells)])
    for number, (_, number_format, _) in enumerate(cells, 2):
        book["Data"].cell(number, 1).number_format = number_format
    assert [row["text"] for row in read("a.xlsx", saved(book))] == [shown for *_, shown in cells]


def test_two_likely_sheets_need_a_choice(read):
    content = saved(workbook(Train=TABLE, Test=TABLE[:2]))
    with pytest.raises(InputError, match=r"'Train' or 'Test'. Choose one with data.sheet"):
        read("a.xlsx", content)
    assert read("a.xlsx", content, sheet="Test") == ROWS[:1]


BROKEN = [
    ("a.jsonl", '{"a": 1}\n\n{"a": }\n', "a.jsonl:3: not valid JSON: Expecting value at column 7"),
    ("a.jsonl", '{"a": 1} {"a": 2}\n', "a.jsonl:1: not valid JSON: More follows"),
    ("a.jsonl", '{"a": 1, "a": 2}\n', "a.jsonl:1: not valid JSON: the key 'a' is there twice"),
    ("a.jsonl", '{"a": 1}\n"b"\n', "a.jsonl:2: a row should be an object"),
    ("a.jsonl", '{"a": ' + "[" * 500 + "]" * 500 + "}", "nested over 100 levels"),
    ("a.json", "[" * 5000, "nested over 100 levels"),
    ("a.json", '[\n{"a": 1},\n{"a": x}]', "a.json:3: not valid JSON: Expecting value at column 7"),
    ("a.json", '[{"a": 1}\n{"a": 2}]', "a.json:2: not valid JSON: expected ','"),
    ("a.json", '[{"a": 1}', "expected ']', but found the file's end"),
    ("a.json", '[{"a": 1}]\n[{"a": 2}]', "a.json:2: more follows"),
    ("a.json", '{"train": [{"a": 1}], "test": [{"a": 2}]}', "both 'train' and 'test'"),
    ("a.csv", 'prompt,answer\n"a\nb",1\nc,3,5\n', "a.csv:4: has a cell, '5', beyond"),
    ("a.csv", "prompt,answer\na,1\nb\n", "a.csv:3: has 1 cell of the header's 2"),
    ("a.csv", 'prompt,answer\n"a,1\nb,2\n', "a.csv:2: a quote is not closed"),
    ("a.csv", 'prompt,answer\n"a" b,1\n', "a.csv:2: a quote closes inside a cell"),
    ("a.csv", "prompt,Answer,answer \na,1,2\n", "a.csv:1: columns 2 and 3 are both headed"),
    ("a.csv", "text\n日本語。\n".encode("shift_jis"), "a.csv:2: holds bytes that are not UTF-8"),
    ("a.csv", "text\n" + "abc\n" * 9 + "d\0e\n", "a.csv:11: holds a zero byte"),
    ("a.csv", "text\nab".encode("utf-16")[:-1], "is damaged UTF-16"),
    ("a.csv", saved(workbook(Data=TABLE)), "Name it .xlsx"),
    ("a.jsonl.gz", gzip.compress(JSONL.encode())[:-12], "is a damaged gzip file"),
    ("a.parquet", parquet(ROWS)[:-12], "is not a sound Parquet file"),
    ("a.xlsx", CSV, "is not a sound xlsx workbook"),
    ("a.xlsx", saved(workbook(Data=[["text"], ["a"], ["=A2"]])), "A3 has no saved result"),
    ("a.xlsx", saved(workbook(Data=[["text"], ["#REF!"]])), "row 2: 'text' shows #REF!"),
    ("a.yaml", "a: 1", "Flash reads .jsonl"),
]


@pytest.mark.parametrize(("name", "content", "message"), BROKEN, ids=[case[2] for case in BROKEN])
def test_broken_files_are_refused_with_place_and_cause(read, name, content, message):
    with pytest.raises(InputError) as refusal:
        read(name, content)
    assert message in str(refusal.value)


@pytest.mark.parametrize(
    ("name", "start", "filler", "place"),
    [
        ("a.jsonl.gz", '{"text": "a"}\n{"text": "', "x", ":2"),
        ("a.json.gz", '[{"text": "a"}, {"text": "', "x", ", row 2"),
        ("a.csv.gz", 'text,n\na,1\n"', "x" * 1023 + "\n", ":3"),
        ("a.txt.gz", "a\n", "x", ":2"),
    ],
    ids=["jsonl", "json", "csv", "txt"],
)
def test_a_huge_row_is_refused_without_being_held(read, name, start, filler, place):
    mebibyte = gzip.compress((filler * ((1 << 20) // len(filler))).encode())
    content = gzip.compress(start.encode()) + mebibyte * 192
    tracemalloc.start()
    with pytest.raises(
        InputError, match=f"{name}{place}: this row is over the limit of 16,777,216"
    ):
        read(name, content)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10 * MAX_ROW_SIZE


def test_a_huge_parquet_row_is_refused(read):
    with pytest.raises(InputError, match="row 2: this row is over the limit"):
        read("a.parquet", parquet([{"text": "a"}, {"text": "x" * (MAX_ROW_SIZE + 1)}]))


def test_rows_inside_an_object_larger_than_the_limit_are_streamed(read, monkeypatch):
    monkeypatch.setattr(json_stream, "MAX_ROW_SIZE", 200)
    assert read("a.json", json.dumps({"tags": ["a"], "data": ROWS * 9, "n": 27})) == ROWS * 9


def test_parquet_does_not_lend_one_row_the_fields_of_another(read):
    rows = [{"call": {"city": "Oslo"}}, {"call": {"sum": 3}}]
    assert read("a.parquet", parquet(rows)) == rows


def test_patterns_are_sorted_and_a_real_name_wins(tmp_path):
    folder = tmp_path / "runs [old]"
    folder.mkdir()
    for name in ("b", "a", "[ab]"):
        (folder / f"{name}.txt").write_text(name)
    assert [row.values["text"] for row in rows_of(folder / "?.txt")] == ["a", "b"]
    assert [row.values["text"] for row in rows_of(folder / "[ab].txt")] == ["[ab]"]


def test_a_hub_dataset_is_loaded_by_subset_and_split(monkeypatch):
    import datasets

    def load(name, subset, split):
        return {("org/set", "main", "train"): datasets.Dataset.from_list(ROWS)}[name, subset, split]

    monkeypatch.setattr(datasets, "load_dataset", load)
    rows = rows_of("org/set", subset="main")
    assert [row.values for row in rows] == ROWS
    assert rows[1].place == "org/set (train), row 2"
    with pytest.raises(InputError, match=r"did not load as a Hub dataset(.|\n)*data.subset"):
        rows_of("org/set")


cells = st.text(st.sampled_from(list("ab7 ,;|\t\n\"'\\é🙂\u2028")), max_size=8)
tables = st.lists(
    st.fixed_dictionaries({"prompt": cells.filter(str.strip), "answer": cells}),
    min_size=1,
    max_size=5,
)
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=6,
)


@settings(max_examples=60)
@given(tables, st.sampled_from(",;\t|"), st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]))
def test_any_table_survives_csv(read, rows, separator, encoding):
    assert read("a.csv", delimited(rows, separator).encode(encoding)) == rows


@settings(max_examples=30)
@given(st.lists(values, max_size=4), st.sampled_from([None, 1]), st.integers(1, 9))
def test_json_parses_alike_wherever_it_is_cut(monkeypatch, items, indent, size):
    monkeypatch.setattr(json_stream, "READ_AHEAD", 1)
    rows = [{"value": item} for item in items]
    text = json.dumps(rows, indent=indent)
    stream = json_stream.JsonStream((text[n : n + size] for n in range(0, len(text), size)), "a")
    assert [stream.value()[0] for _ in stream.members("[", "]")] == rows


@settings(max_examples=200)
@given(st.sampled_from(list(TEXTS)), st.integers(0, 200), st.integers(0, 9), st.binary(max_size=3))
def test_a_damaged_file_is_read_or_refused_by_name(read, name, start, length, junk):
    content = TEXTS[name].encode()
    try:
        rows = read(name, content[:start] + junk + content[start + length :])
    except InputError as refusal:
        assert name in str(refusal)
    else:
        assert len(rows) <= len(content.splitlines()) + len(ROWS)
