import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from multiprocessing import connection

import psutil
import pytest

from anabranch.errors import AnabranchError
from anabranch.grading import Grader

TOWER = r"\boxed{9^{9^{9^{9}}}}"
ALGEBRA = (r"\boxed{\sqrt{12}}", r"2\sqrt3")


def children():
    return set(psutil.Process().children(recursive=True))


def python(code, **options):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True, **options).stdout


def test_exact_cases_start_no_worker():
    before = children()
    with Grader() as grader:
        cases = [("7", "7"), ("7", "8"), ("1,250", "1250"), ("3/4", "0.75"), (r"\sqrt2", "3"), ("(1,2)", "(2,1)")]
        grades = [grader.submit(f"Answer: {answer}", gold) for answer, gold in cases]
        assert all(grade.done() for grade in grades)
        assert children() == before


def test_the_parent_imports_nothing_heavy_and_needs_no_main_guard():
    code = (
        f"import sys; from anabranch.grading import grade; print(grade(*{ALGEBRA!r}).verdict);"
        "print({'sympy', 'math_verify', 'torch'} & set(sys.modules))"
    )
    assert python(code).split() == ["correct", "set()"]


def test_a_timeout_from_any_thread_spares_other_answers_and_leaves_no_process():
    before = children()
    with Grader(workers=1, timeout=1) as grader, ThreadPoolExecutor(3) as threads:
        grades = threads.map(lambda case: grader.submit(*case).result(), [(TOWER, "1"), ALGEBRA, (r"\boxed{x}", "y")])
        assert [grade.verdict for grade in grades] == ["timeout", "correct", "wrong"]
    assert children() == before


def test_a_worker_that_hangs_or_dies_is_replaced_and_changes_no_verdict(monkeypatch):
    before = children()
    with Grader(workers=1, timeout=1) as grader:
        grader.submit(*ALGEBRA).result()
        (worker,) = children() - before
        worker.suspend()
        wait, first_wait = connection.wait, iter([0.1])
        monkeypatch.setattr(connection, "wait", lambda pipes, seconds: wait(pipes, next(first_wait, seconds)))
        assert grader.submit(*ALGEBRA).result().verdict == "correct"
        assert not worker.is_running()
        (worker,) = children() - before
        worker.kill()
        worker.wait()
        assert grader.submit(*ALGEBRA).result().verdict == "correct"


def test_an_error_in_the_caller_abandons_the_work():
    before = children()
    with pytest.raises(KeyboardInterrupt), Grader(workers=1, timeout=3600) as grader:
        grades = [grader.submit(TOWER, "1") for _ in range(3)]
        raise KeyboardInterrupt
    assert grades[-1].cancelled()
    assert children() == before


def test_a_busy_worker_ends_when_its_parent_is_killed():
    code = (
        "from anabranch.grading import Grader; import time; grader = Grader(1, 3600);"
        f"grader.submit(*{ALGEBRA!r}).result(); slow = grader.submit({TOWER!r}, '1');"
        "time.sleep(0.3); print(flush=True); slow.result()"
    )
    with subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE) as parent:
        parent.stdout.readline()
        (worker,) = psutil.Process(parent.pid).children()
        parent.send_signal(signal.SIGKILL)
    try:
        for _ in range(600):
            if worker.status() == psutil.STATUS_ZOMBIE:
                return
            time.sleep(0.1)
        worker.kill()
        pytest.fail("the worker outlived its parent")
    except psutil.NoSuchProcess:
        pass


def test_model_output_is_never_executed(tmp_path):
    call = "open('ran', 'w')"
    answers = [call, rf"\text{{{call}}}", f"1 + {call}", f"x_{{{call}}} + 1", rf"\variable{{{call}}}"]
    code = f"""
import sympy
from anabranch.grading import algebra
algebra.prepare()
assert not any(algebra.equal(answer, "x+2") for answer in {answers!r})
try:
    sympy.sympify({call!r})
except ValueError:
    print("refused")
"""
    assert python(code, cwd=tmp_path).strip() == "refused"
    assert not list(tmp_path.iterdir())


def test_a_worker_that_cannot_start_is_an_error_and_not_a_verdict(tmp_path, monkeypatch):
    (tmp_path / "sympy.py").write_text("raise ImportError('broken install')")
    monkeypatch.syspath_prepend(tmp_path)
    with Grader(workers=1) as grader, pytest.raises(AnabranchError, match="broken install"):
        grader.submit(*ALGEBRA).result()


@pytest.mark.parametrize("settings", [{"workers": 0}, {"timeout": 0}, {"timeout": float("nan")}])
def test_impossible_settings_are_refused(settings):
    with pytest.raises(AnabranchError):
        Grader(**settings)
