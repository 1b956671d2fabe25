"""Files as people save them read the same as clean ones, and broken ones say where and why."""

import csv
import gzip
import io
import json
import tracemalloc

import pyarrow
import pyarrow.feather
import pyarrow.parquet
import pytest

from anabranch.data import Data, load_problems, read_problems, read_rows
from anabranch.data.json_rows import MAX_DEPTH
from anabranch.errors import AnabranchError

ROWS = [
    {"problem": "Zoë’s café sells 3 cakes at €4, and 2 more. What is the total?", "answer": "20"},
    {"problem": 'Simplify "x": $\\frac{2}{4}$;\n\nthen stop.', "answer": "0.5"},
    {"problem": "What is 5 × 5?", "answer": "025"},
]
EXPECTED = [(row["problem"], row["answer"]) for row in ROWS]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def table(delimiter=",", header=("problem", "answer"), rows=EXPECTED, **options):
    out = io.StringIO()
    csv.writer(out, delimiter=delimiter, lineterminator="\n", **options).writerows([header, *rows])
    return out.getvalue()


@pytest.fixture
def read(tmp_path):
    def run(name, content, **settings):
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return [(problem.text, problem.answer) for problem in read_problems(Data(source=path, **settings))]

    return run


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "cp1252"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.csv", "a.tsv"])
def test_encodings_and_line_ends(read, name, newline, encoding):
    pretty = json.dumps(ROWS, indent=2, ensure_ascii=False)
    text = {"a.jsonl": LINES, "a.json": pretty, "a.csv": table(), "a.tsv": table("\t")}[name]
    assert read(name, text.replace("\n", newline).encode(encoding)) == EXPECTED


LAYOUTS = {
    "blank-lines.jsonl": "\n  \n" + LINES.replace("\n", "\n\n").rstrip(),
    "list.jsonl": json.dumps(ROWS),
    "lines.json": LINES,
    "pretty.jsonl": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "wrapped.json": json.dumps({"version": 1, "data": ROWS}),
    "joined.jsonl": "".join("\ufeff" + line + "\n" for line in LINES.splitlines()),
    "by-column.json": json.dumps({key: {str(i): row[key] for i, row in enumerate(ROWS)} for key in ROWS[0]}),
    "by-row.json": json.dumps({f"q{i}": row for i, row in enumerate(ROWS)}),
    "split.json": json.dumps({"columns": list(ROWS[0]), "index": [0, 1, 2], "data": EXPECTED}),
    "column-lists.json": json.dumps({key: [row[key] for row in ROWS] for key in ROWS[0]}),
    "no-suffix": LINES,
    "packed.jsonl.gz": gzip.compress(LINES.encode()),
    "packed.CSV.GZ": gzip.compress(table().encode("utf-16")),
    "semicolons.csv": table(";"),
    "tabs.csv": table("\t"),
    "quoted.csv": table(quoting=csv.QUOTE_ALL),
    "sep-line.csv": "sep=;\n" + table(";"),
    "title.csv": "Problems, week 3\nExported: 1 May,\n,\n" + table(),
    "title-is-a-column-name.csv": "Question\n" + table(),
    "far-down.csv": ",\n" * 100 + table(),
    "blank-rows.csv": table(rows=[("", ""), *EXPECTED, (), (" ", "")]),
    "blank-columns.csv": table(header=("", "problem", "answer", ""), rows=[("", *row, "") for row in EXPECTED]),
    "header-case.csv": table(header=(" Question ", "Final Answer")),
    "header-twice.csv": table(rows=EXPECTED[:1]) + table(rows=EXPECTED[1:]),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_layouts(read, name):
    assert read(name, LAYOUTS[name]) == EXPECTED


def test_named_columns_find_a_header_under_a_title(read):
    text = "Week 3; group B\n" + table(";", header=("Aufgabe", "Lösung"))
    assert read("a.csv", text, problem_column="aufgabe", answer_column="Lösung") == EXPECTED


def test_parquet_and_arrow(read):
    rows = pyarrow.Table.from_pylist(ROWS)
    parquet, arrow = io.BytesIO(), io.BytesIO()
    pyarrow.parquet.write_table(rows, parquet, row_group_size=2)
    with pyarrow.ipc.new_stream(arrow, rows.schema) as writer:
        writer.write_table(rows)
    assert read("a.parquet", parquet.getvalue()) == read("a.arrow", arrow.getvalue()) == EXPECTED


def test_rows_say_where_they_are(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "f.jsonl").write_text("\n" + LINES, encoding="utf-8")
    (tmp_path / "f.csv").write_text("Title\n" + table(), encoding="utf-8")
    assert [row.where for row in read_rows("f.jsonl")] == [f"f.jsonl, line {line}" for line in (2, 3, 4)]
    assert [row.where for row in read_rows("f.csv")] == [f"f.csv, line {line}" for line in (3, 4, 7)]


BROKEN = {
    "torn.jsonl": (LINES + '{"problem": "a", "ans', "line 4: not valid JSON"),
    "torn-inside.jsonl": ('{"problem": "a",\n' + LINES, "line 2: not valid JSON"),
    "latex.jsonl": (LINES + '{"problem": "\\sqrt2"}\n', "line 4.*backslashes are doubled"),
    "not-an-object.jsonl": (LINES + "42\n", "line 4: expected a JSON object"),
    "key-twice.jsonl": ('{"problem": "a", "answer": 1, "answer": 2}', "line 1: the key 'answer' appears twice"),
    "unclosed.json": (json.dumps(ROWS)[:-1], "line 1: not valid JSON.* at the end"),
    "no-comma.json": (f"[{LINES}]", "line 2: not valid JSON: Expecting ','"),
    "two-splits.json": (json.dumps({"train": ROWS, "test": ROWS}), "several lists"),
    "empty.jsonl": ("", "has no rows"),
    "header-only.csv": ("problem,answer\n", "has no rows"),
    "delimiters-only.csv": (',,\n"",\n', "has no rows"),
    "no-header.csv": ("What is 1+1?,2\nWhat is 2+2?,4\n", "line 2: no column with the problem"),
    "loose-comma.csv": ("problem,answer\nAdd 1, 2,3\n", "line 2: 3 cells under a header of 2"),
    "open-quote.csv": ('problem,answer\na,1\n"b,2\nc,3\n', "line 3.*quote"),
    "column-twice.csv": ("problem,answer,answer\na,1,2\n", "two columns are called 'answer'"),
    "decimal-comma.csv": ("problem;answer\na;1\nb;12,5\n", "line 3 has 12,5.*1234.5"),
    "fake.parquet": ("text", "not a readable Parquet file"),
    "fake.jsonl.gz": (LINES, "cannot be read"),
    "cut.jsonl.gz": (gzip.compress(LINES.encode())[:-20], "cannot be read"),
    "binary.jsonl": (bytes(range(256)) * 4, "UTF-8"),
    "sheet.xlsx": ("PK", "as CSV"),
    "deep.jsonl": ('{"problem": "a", "x": ' + "[" * MAX_DEPTH + "]" * MAX_DEPTH + "}", "line 1: .*nested 64 deep"),
    "deeper.jsonl": ('{"x": ' + "[" * 100_000, "line 1: .*nested 64 deep"),
}


@pytest.mark.parametrize("name", BROKEN)
def test_broken_files_name_the_file_the_row_and_the_cause(read, name):
    content, message = BROKEN[name]
    with pytest.raises(AnabranchError, match=f"{name}.*{message}"):
        read(name, content)


def test_nesting_up_to_the_limit_is_read(read):
    assert read("a.jsonl", '{"problem": "a", "y": [], "x": ' + "[" * (MAX_DEPTH - 1) + "]" * (MAX_DEPTH - 1) + "}")


@pytest.mark.parametrize("delimiter", ",;\t|")
@pytest.mark.parametrize("header", [("problem", "answer"), ("answer", "problem"), ("problem", "result")])
@pytest.mark.parametrize(
    "text",
    ["Use it.\n| Input | Output | Label |\n| 1 | 3 | a |", "See:\nid,question,answer\n1,a,2", "a, id, input, label"],
)
def test_a_table_inside_a_cell_is_not_the_header(read, delimiter, header, text):
    rows = [[text if column == "problem" else "7" for column in header]] * 2
    if header[1] == "result" and "\n" not in text:
        rows = [[f"{text}{delimiter} b", "7"]] * 2
    problems = [problem for problem, _ in read("a.csv", table(delimiter, header, rows))]
    assert problems == [row[header.index("problem")] for row in rows]


@pytest.mark.parametrize("gold", ["12,5", "0,125", "1.234,5", "-2,5 cm", "€12,50"])
@pytest.mark.parametrize("name", ["a.tsv", "a.csv", "a.jsonl"])
def test_a_decimal_comma_draws_a_warning_in_any_format(read, caplog, name, gold):
    text = table("\t" if name == "a.tsv" else ",", rows=[("a", gold), ("b", "1")])
    text = json.dumps({"problem": "a", "answer": gold}) if name == "a.jsonl" else text
    assert read(name, text, limit=1) == [("a", gold)]
    assert f"has {gold}" in caplog.text


@pytest.mark.parametrize("gold", ["(4)", "4.5-"])
def test_a_spreadsheets_negative_number_is_named(read, caplog, gold):
    assert read("a.csv", table(rows=[("a", gold)])) == [("a", gold)]
    assert f"line 2 has {gold}" in caplog.text


def test_thousands_and_lists_draw_no_warning(read, caplog):
    assert len(read("a.csv", table(rows=[("a", "1,250"), ("b", "1, 2"), ("c", "(1,2)"), ("d", "1,2,3")]))) == 4
    assert not caplog.text


def test_no_gold_is_refused_where_none_is_needed(tmp_path):
    (tmp_path / "a.csv").write_text("problem;answer\na;12,5\n")
    assert load_problems(tmp_path / "a.csv", need_answer=False)[0].answer == "12,5"


@pytest.mark.parametrize("label", ["Total", "Grand total:", "(text)", "Summe (2)", "Total marks for this paper"])
def test_a_row_of_totals_or_units_is_named(read, caplog, label):
    read("a.csv", table(rows=[*EXPECTED, (label, "13")]))
    assert f"a.csv, line 7 has {label!r}" in caplog.text


@pytest.mark.parametrize("name", ["a.feather", "a.arrow", "a.ftr"])
def test_feather(read, name):
    file = io.BytesIO()
    pyarrow.feather.write_feather(pyarrow.Table.from_pylist(ROWS), file, chunksize=2)
    assert read(name, file.getvalue()) == EXPECTED


def test_a_files_only_row_is_not_taken_for_a_table(read):
    row = {"messages": [{"role": "user", "content": "Q"}], "answers": ["7"]}
    assert read("a.jsonl", json.dumps(row)) == [("Q", "7")]


def test_commas_in_a_semicolon_table_stay_where_the_decimal_sign_is_a_point(read, caplog):
    assert read("a.csv", "problem;answer\na;-2,1\nb;0.5\n") == [("a", "-2,1"), ("b", "0.5")]
    assert read("b.csv", "problem;answer\na;1,250\n") == [("a", "1,250")]
    assert "a.csv, line 2 has -2,1" in caplog.text
    assert "b.csv, line 2 has 1,250" in caplog.text


def test_json_lines_stream(tmp_path):
    (tmp_path / "a.jsonl").write_text((json.dumps({"problem": "x" * 10_000}) + "\n") * 4000)
    tracemalloc.start()
    try:
        assert sum(1 for _ in read_problems(tmp_path / "a.jsonl")) == 4000
        assert tracemalloc.get_traced_memory()[1] < 25_000_000
    finally:
        tracemalloc.stop()


def test_a_cell_past_the_limit_is_refused_by_its_place(tmp_path):
    (tmp_path / "big.jsonl").write_text('{"problem": "1"}\n{"problem": "' + "x" * 16_000_001 + '"}\n')
    with pytest.raises(AnabranchError, match="line 2: a cell may hold 16,000,000 characters"):
        list(read_problems(tmp_path / "big.jsonl"))
