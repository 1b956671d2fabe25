"""How users' functions are loaded and called."""

import asyncio
import re
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy
import pytest

from anabranch import AnabranchError, Problem, batched
from anabranch.functions.calling import UserFunction


def load(setting, timeout=30):
    return UserFunction(setting, "reward", ("trace", "problem"), timeout)


def call(setting, count=1, timeout=30):
    traces = [SimpleNamespace(sample=i) for i in range(count)]
    return load(setting, timeout).on_each(traces, [Problem("p7", "x")] * count)


def write(folder, **sources):
    folder.mkdir(exist_ok=True)
    for name, text in sources.items():
        (folder / f"{name}.py").write_text(text)


@pytest.fixture(autouse=True)
def _own_import_path(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))


def test_a_file_imports_from_its_own_folder_and_never_from_another(tmp_path):
    for number in (1, 2):
        write(tmp_path / str(number), helper=f"N = {number}", mine="from helper import N\nf = lambda *_: N")
    assert [call(f"{tmp_path}/{number}/mine.py:f") for number in (1, 2, 1)] == [[1], [2], [1]]


@pytest.mark.parametrize("order", [("a", "b"), ("b", "a")])
def test_each_file_runs_once_until_it_is_edited(tmp_path, capsys, order):
    write(tmp_path, b="print('b')\nN = 1\nf = lambda *_: N", a="print('a')\nimport b\nf = lambda *_: b.N")
    assert [call(f"{tmp_path}/{name}.py:f") for name in order * 2] == [[1]] * 4
    assert sorted(capsys.readouterr().out.split()) == ["a", "b"]
    write(tmp_path, b="print('b')\nN = 2\nf = lambda *_: N")
    assert [call(f"{tmp_path}/{name}.py:f") for name in order] == [[2]] * 2
    assert not (tmp_path / "__pycache__").exists()


@pytest.mark.parametrize("name", ["mine", "json", "my reward"])
def test_a_file_works_in_a_spawned_pool_whatever_its_name(tmp_path, name):
    source = """
import multiprocessing
from helper import N

def inner(x):
    return x + N

def f(trace, problem):
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(inner, (1,))
"""
    write(tmp_path, helper="N = 41", **{name: source})
    assert call(f"{tmp_path}/{name}.py:f", timeout=300) == [42]
    assert hasattr(sys.modules["json"], "dumps")


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("def f(trace, problem):\n    return 1 / 0", r"ZeroDivisionError.* p7 .*\n  .*mine.py, line 2: return 1 / 0"),
        ("import json\ndef f(*_):\n    json.loads('{')", r"JSONDecodeError.*\n  .*mine.py, line 3: json.loads.*$"),
        ("import sys\nasync def f(*_):\n    sys.exit(0)", r"called sys.exit\(0\) on problem p7.*\n.*mine.py, line 3"),
        ("def f(completions, answer, nums): ...", r"must take \(trace, problem\), but it takes \(completions"),
        ("import anabranch\n@anabranch.batched\ndef f(traces): ...", r"must take \(traces, problems\)"),
        ("\nimport nowhere", r"Importing .*ModuleNotFoundError.*\n  .*mine.py, line 2"),
        ("\n\ndef f(:", r"Importing .*SyntaxError.*\n  .*mine.py, line 3"),
        ("raise SystemExit(0)", "Importing .* called sys.exit"),
    ],
)
def test_a_fault_shows_the_users_line_and_can_be_mended(tmp_path, source, message):
    write(tmp_path, mine=source)
    for _ in range(2):
        with pytest.raises(AnabranchError, match=message):
            call(f"{tmp_path}/mine.py:f")
    write(tmp_path, mine="f = lambda *_: 5")
    assert call(f"{tmp_path}/mine.py:f") == [5]


def swallows(*_):
    try:
        time.sleep(30)
    except BaseException:
        return 0


def retries_for_ever(*_):
    while True:
        swallows()


def takes_the_alarm(*_):
    if threading.current_thread() is threading.main_thread():
        signal.alarm(0)
    time.sleep(30)


async def never_finishes(*_):
    await asyncio.Event().wait()


async def never_yields(*_):
    time.sleep(30)


@pytest.mark.parametrize("in_thread", [False, True])
@pytest.mark.parametrize("function", [swallows, retries_for_ever, takes_the_alarm, never_finishes, never_yields])
def test_nothing_escapes_the_time_limit(function, in_thread):
    with pytest.raises(AnabranchError, match=r"took more than .* p7"), ThreadPoolExecutor(1) as pool:
        pool.submit(call, function, timeout=0.1).result() if in_thread else call(function, timeout=0.1)
    assert call(lambda *_: asyncio.sleep(0, 3)) == [3]


def test_the_time_limit_ends_code_that_holds_the_gil_and_shows_where():
    with pytest.raises(AnabranchError, match=r"took more than .*\n.*test_functions.py, line"):
        call(lambda *_: re.fullmatch("(a+)+b", "a" * 80), timeout=0.1)


def test_async_calls_all_run_at_once_on_one_loop_even_inside_a_notebooks():
    everyone = asyncio.Barrier(64)

    async def meets_the_others(trace, problem):
        await everyone.wait()
        return trace.sample

    async def cell():
        return call(meets_the_others, 64)

    assert call(meets_the_others, 64) == asyncio.run(cell()) == list(range(64))


def test_a_batched_function_is_called_once_and_may_be_async():
    async def awaited(traces, problems):
        return [len(problems)] * len(traces)

    assert call(batched(lambda traces, problems: numpy.arange(len(traces))), 3) == [0, 1, 2]
    assert call(batched(awaited), 3) == [3, 3, 3]
    for result, message in [([1], "returned 1 results .* 3 traces .* p7"), (1.0, "returned 1.0 .* a list")]:
        with pytest.raises(AnabranchError, match=message):
            call(batched(lambda *_, result=result: result), 3)
