"""Flags that come from settings classes, and the command line that `--nproc` hands to its ranks."""

import subprocess
import sys

import pytest

from anabranch.cli import flags


@pytest.mark.parametrize(
    ("given", "launched"),
    [
        ("doctor --nproc 2 --tensor 2", "doctor --nproc 2 --tensor 2 --nproc=1"),
        ("run --nproc=2 --json -- quickstart", "run --nproc=2 --json --nproc=1 -- quickstart"),
    ],
)
def test_each_rank_gets_the_command_line_and_starts_no_ranks_itself(cli, monkeypatch, given, launched):
    calls = []
    monkeypatch.setattr(flags, "launch", lambda words, count: calls.append((words, count)) or 7)
    assert (cli(*given.split())[0], calls) == (7, [(launched.split(), 2)])


@pytest.mark.parametrize(
    ("command", "key"), [("eval", "samples"), ("eval", "k"), ("eval", "limit"), ("generate", "rounds")]
)
def test_a_bad_value_is_refused_before_the_model_is_sought(cli, command, key):
    code, _, error = cli(command, "--model", "./missing", "--data", "arithmetic", f"--{key}", 0)
    assert code == 2
    assert error.startswith(f"Error: {key}: Input should be greater than or equal to 1")


def test_a_command_in_a_process_of_its_own_says_nothing_at_exit():
    code = "from anabranch.core.imports import import_models; import_models(); import gc; print(gc.isenabled())"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("True\n", "")
