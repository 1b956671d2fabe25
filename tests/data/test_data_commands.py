"""`data inspect` and `data convert`, on small files and on the public ones."""

import json

import pytest

from anabranch.data import inspect, load_demonstrations, load_problems, read_problems

ROWS = [
    {"question": "a", "answer": 1, "data_source": "x", "level": 1},
    {"question": "a", "answer": 2, "data_source": "x"},
    {"question": "Half is \x0crac{1}{2}. Compute:", "answer": "{", "data_source": "y"},
    {"question": "2 \times 3 \ud800", "answer": None, "data_source": "y", "response": "six"},
    {"question": "", "answer": 5},
]


@pytest.fixture
def file(tmp_path):
    path = tmp_path / "set.jsonl"
    path.write_text("".join(json.dumps(row) + "\n" for row in ROWS))
    return path


def test_inspect_counts_everything(cli, file, tmp_path):
    (tmp_path / "held.csv").write_text("problem\na\nz\n")
    code, out, _ = cli("data", "inspect", file, "--json", "--against", tmp_path / "held.csv")
    report = json.loads(out)
    assert (code, report["rows"], report["distinct"], report["duplicates"], report["responses"]) == (0, 5, 3, 1, 1)
    assert (report["columns"]["problem"], report["other_columns"]) == (["question"], ["level"])
    assert report["benchmarks"] == {"x": {"rows": 2, "distinct": 1}, "y": {"rows": 2, "distinct": 2}}
    for finding, line in (
        ("conflicting_golds", 2),
        ("unreadable_golds", 3),
        ("missing_golds", 4),
        ("empty_problems", 5),
    ):
        assert report[finding]["count"] == 1
        assert f"set.jsonl, line {line}" in report[finding]["examples"][0]
    assert [finding["count"] for finding in report["damaged"].values()] == [1, 1, 1, 1]
    assert (report["against"][0]["found"], report["against"][0]["problems"]) == (1, 2)


def test_inspect_prints_a_table(cli, file):
    code, out, _ = cli("data", "inspect", file)
    assert code == 0
    assert ["Distinct", "problems", "3"] in [line.split() for line in out.splitlines()]


def test_convert_writes_the_plain_form_which_reads_back_the_same(cli, file, tmp_path):
    plain, again = tmp_path / "plain.jsonl", tmp_path / "again.jsonl"
    code, out, err = cli("data", "convert", file, "--out", plain)
    rows = [json.loads(line) for line in plain.read_bytes().splitlines()]
    assert (code, out, len(rows)) == (0, "", 4)
    plain_row = {"id": "0", "problem": "a", "answer": "1", "data_source": "x", "anabranch_kind": "problems"}
    assert rows[0] == plain_row | {"extra": {"level": 1}}
    assert rows[3]["response"] == "six"
    assert "1 row with an empty problem" in err
    assert "1 row with an unreadable gold" in err
    cli("data", "convert", plain, "--out", again)
    assert again.read_bytes() == plain.read_bytes()


def test_convert_takes_flags(cli, file, tmp_path):
    out = tmp_path / "out.jsonl"
    cli("data", "convert", file, "--out", out, "--distinct", "--limit", 1, "--answer-column", "data_source")
    assert json.loads(out.read_bytes())["answer"] == "x"


def test_a_failed_conversion_leaves_no_file_and_no_traceback(cli, file, tmp_path):
    before = file.read_bytes()
    for arguments in (["--out", file], ["--out", tmp_path / "a.csv"], ["--out", tmp_path / "a", "--id-column", "n"]):
        code, _, err = cli("data", "convert", file, *arguments)
        assert code == 2
        assert err.splitlines()[-1].startswith("Error: ")
    assert list(tmp_path.iterdir()) == [file]
    assert file.read_bytes() == before


@pytest.mark.parametrize(
    ("name", "rows", "distinct"),
    [
        ("benchmarks/gsm8k_train.jsonl", 7473, 7473),
        ("benchmarks/gsm8k_test.jsonl", 1319, 1319),
        ("benchmarks/math500_test.jsonl", 500, 500),
        ("benchmarks/aime24_test.jsonl", 30, 30),
        ("benchmarks/amc23_test.jsonl", 40, 40),
        ("benchmarks/aime2025-I.jsonl", 15, 15),
        ("benchmarks/aime2025-II.jsonl", 15, 15),
        ("verl/parallel_gsm8k_v2_sft_train.parquet", 341, 341),
        ("verl/apo_combine_baseline_test.parquet", 1916, 416),
        ("verl/apo_combine_prompt_v3_test.parquet", 1916, 416),
    ],
)
def test_public_files_load_with_no_flags(real_data, name, rows, distinct):
    assert sum(1 for _ in read_problems(real_data / name)) == rows
    assert len(load_problems(real_data / name)) == distinct


def test_dapos_repeats_damage_and_contamination_are_found(real_data):
    dapo = real_data / "verl/dapo_dedup_baseline_train.parquet"
    report = inspect(dapo, against=[real_data / "benchmarks/amc23_test.jsonl"])
    assert (report.rows, report.unwrapped, report.distinct, report.conflicting_golds.count) == (17917, 17917, 17228, 20)
    assert (report.damaged["ends_on_colon"].count, report.damaged["form_feed_in_frac"].count) == (293, 507)
    assert report.against[0].found >= 20


def test_gsm8ks_splits_share_stories_but_no_problem(real_data):
    report = inspect(real_data / "benchmarks/gsm8k_train.jsonl", against=[real_data / "benchmarks/gsm8k_test.jsonl"])
    assert (report.responses, report.against[0].found) == (7473, 0)


def test_two_instructions_leave_the_same_problems(real_data):
    baseline, parallel = (
        load_problems(real_data / f"verl/apo_combine_{name}_test.parquet") for name in ("baseline", "prompt_v3")
    )
    assert [(p.text, p.benchmark) for p in baseline] == [(p.text, p.benchmark) for p in parallel]
    assert len({problem.benchmark for problem in baseline}) == 4
    assert not any("<Parallel>" in problem.text or "step by step" in problem.text for problem in parallel)


def test_svamps_problems_are_whole(real_data, caplog):
    rows = json.loads((real_data / "benchmarks/SVAMP.json").read_bytes())
    problems = read_problems(real_data / "benchmarks/SVAMP.json")
    assert [problem.text for problem in problems] == [f"{row['Body']} {row['Question']}" for row in rows]
    assert not caplog.text


def test_the_papers_demonstrations_come_from_the_cleaned_column(real_data):
    first, *others = load_demonstrations(real_data / "verl/parallel_gsm8k_v2_sft_train.parquet")
    assert len(others) == 340
    assert first.response == first.extra["extra_info"]["answer"]
    assert first.messages[0]["content"].endswith(f"Problem: {first.text}")


def test_convert_replaces_only_its_own_output(cli, file, tmp_path):
    out, notes = tmp_path / "out.jsonl", tmp_path / "notes.jsonl"
    assert cli("data", "convert", file, "--out", out)[0] == 0
    assert cli("data", "convert", file, "--out", out, "--limit", 1)[0] == 0
    assert len(out.read_bytes().splitlines()) == 1
    notes.write_text('{"note": "mine"}\n')
    code, _, err = cli("data", "convert", file, "--out", notes)
    assert (code, notes.read_text()) == (2, '{"note": "mine"}\n')
    assert "notes.jsonl exists" in err


@pytest.mark.parametrize("name", ["set.jsonl", "new.jsonl", "deeper/new.jsonl"])
def test_convert_does_not_write_into_the_folder_that_it_reads(cli, file, tmp_path, name):
    before = file.read_bytes()
    code, _, err = cli("data", "convert", tmp_path, "--out", tmp_path / name)
    assert (code, list(tmp_path.iterdir()), file.read_bytes()) == (2, [file], before)
    assert "inside the source" in err
