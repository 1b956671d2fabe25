"""What a user's function changes stays with it."""

import asyncio
import io
import os
import signal
import sys
import threading
from collections import defaultdict
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy
import pytest
import torch

import tiny
from anabranch import AnabranchError, Problem, batched
from anabranch.engine.engine import Engine
from anabranch.functions.calling import UserFunction
from anabranch.recipes.callbacks import Callbacks


@pytest.fixture(scope="module")
def traces():
    model = tiny.model()
    return [trace for _, trace in Engine(model).sample(tiny.requests(model, 1, 3, fork="always"))]


def a_problem(**more):
    extra = {"tests": [{"in": [1]}], "seen": {1}, "grid": numpy.ones(2), "board": SimpleNamespace(moves=[1])}
    extra |= {"weights": torch.ones(2), "counts": defaultdict(list, a=[1])}
    return Problem("p", "x", messages=({"role": "user", "content": "x"},), extra=extra | more)


def shown(trace, problem):
    return repr((trace, trace.spans, trace.token_roles, problem))


def vandalise(trace, problem):
    extra = problem.extra
    held = [*vars(trace).values(), trace.spans, trace.token_roles, problem.messages[0]]
    for each in [*held, extra["tests"][0]["in"], extra["seen"], extra["board"].moves, extra["counts"]["a"]]:
        if isinstance(each, list | dict | set):
            each.clear()
    extra["grid"] *= 0
    extra["weights"] *= 0
    extra.clear()
    object.__setattr__(trace, "text", "")


def plain(trace, problem):
    found = shown(trace, problem)
    vandalise(trace, problem)
    return found


async def awaited(trace, problem):
    await asyncio.sleep(0)
    return plain(trace, problem)


@pytest.mark.parametrize("function", [plain, awaited, batched(lambda *lists: list(map(plain, *lists)))])
def test_changes_to_a_trace_or_a_problem_reach_neither_the_caller_nor_the_next_call(traces, function):
    problem = a_problem()
    before = [shown(trace, problem) for trace in traces]
    assert UserFunction(function, "reward", ("trace", "problem"), 30).on_each(traces, [problem] * 3) == before
    assert [shown(trace, problem) for trace in traces] == before


def test_a_row_may_hold_what_cannot_be_copied(traces):
    lock, check = threading.Lock(), torch.nn.Linear(1, 1)
    problem = a_problem(tools=[lock, check])
    function = UserFunction(lambda _, problem: [problem.extra["tools"].pop() for _ in "12"], "reward", ("a", "b"))
    assert function.on_each(traces, [problem] * 3) == [[check, lock]] * 3


def test_a_list_that_the_function_sorts_holds_the_original_traces_in_that_order(traces):
    def reverses(given):
        given.reverse()
        given[0].ids.clear()

    group = list(traces)
    UserFunction(reverses, "advantage", ("traces",))(group)
    assert list(map(id, group)) == list(map(id, reversed(traces))) and all(trace.ids for trace in traces)


@pytest.mark.parametrize("change", [list.pop, lambda given: given.append(replace(given.pop(), ids=[]))])
def test_a_list_whose_traces_were_exchanged_is_refused(traces, change):
    with pytest.raises(AnabranchError, match="on problem 7; it may only reorder them"):
        UserFunction(change, "advantage", ("traces",))(list(traces), where="on problem 7")


def process_state():
    modes = torch.is_grad_enabled(), torch.is_inference_mode_enabled(), torch.is_autocast_enabled("cpu")
    numerics = torch.get_float32_matmul_precision(), torch.are_deterministic_algorithms_enabled()
    defaults = torch.zeros(1).dtype, torch.zeros(1).device, torch.overrides.has_torch_function((torch.zeros(1),))
    return Path.cwd(), sys.stdout, signal.getsignal(signal.SIGTERM), torch.get_num_threads(), modes, numerics, defaults


def upset_the_process(folder, kept):
    Path(folder).mkdir()
    os.chdir(folder)
    Path(folder).rmdir()
    sys.stdout = io.StringIO()
    signal.signal(signal.SIGTERM, lambda *_: None)
    torch.set_num_threads(torch.get_num_threads() + 1)
    torch.set_default_dtype(torch.float64)
    torch.set_default_device("meta")
    torch.set_float32_matmul_precision("medium")
    torch.set_deterministic_debug_mode("error")
    torch.set_grad_enabled(False)
    torch.autocast("cpu").__enter__()
    torch.autocast_decrement_nesting()
    kept.append(torch.inference_mode())
    kept[-1].__enter__()


@pytest.mark.parametrize("divisor", [1, 0])
def test_a_callback_leaves_the_process_as_it_was_even_if_it_fails(tmp_path, divisor):
    before, kept = process_state(), []
    with suppress(AnabranchError):
        Callbacks([lambda row: upset_the_process(tmp_path / "gone", kept) or 1 / divisor]).notify([{"stage": "rl"}])
    after = process_state()
    Callbacks([lambda row: kept.clear()]).notify([{"stage": "rl"}])
    assert after == before == process_state()


def test_so_does_the_import_of_a_file(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "mine.py").write_text("import os, torch\nos.chdir('/')\ntorch.set_grad_enabled(False)\nf = print")
    before = process_state()
    Callbacks([f"{tmp_path}/mine.py:f"])
    assert process_state() == before


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_a_function_runs_in_the_callers_mode(mode):
    with mode():
        assert UserFunction(lambda _: process_state(), "callback", ("row",), 30)(None) == process_state()
