import os
import subprocess
import sys
from functools import lru_cache, partial

import pytest

from anabranch.functions.identity import digest_callable, digest_file


def defined(source):
    namespace = {"partial": partial, "lru_cache": lru_cache}
    exec(source, namespace)
    return namespace["f"]


@pytest.mark.parametrize(
    "source",
    [
        "f = lambda t: t * {}",
        "def f(t, weight={}): return weight",
        "def f(t, *, weight={}): return weight",
        "f = (lambda weight: lambda t: weight)({})",
        "WEIGHT = (0, {})\ndef f(t): return [WEIGHT for _ in t]",
        "def g(t, weight): return weight\nf = partial(g, weight={})",
        "f = partial(lambda weight, t: weight, {})",
        "def helper(): return {}\ndef f(t): return helper() or f(t)",
        "class C:\n    def __call__(self, t): return {}\nf = C()",
        "class C:\n    def reward(self, t): return {}\nf = C().reward",
        "f = lru_cache(lambda t: {})",
    ],
)
def test_a_callable_is_known_by_its_code_and_the_values_that_it_reaches(source):
    one, again, other = (digest_callable(defined(source.format(value))) for value in (1, 1, 2))
    assert one == again != other


@pytest.mark.parametrize(
    "source",
    [
        "# comment {}\ndef f(t): return t",
        "UNUSED = {}\ndef f(t): return t",
        "seen = [{}]\ndef f(t): seen.append(t)",
        "calls = {}\ndef f(t):\n    global calls\n    calls += 1",
    ],
)
def test_comments_and_changing_state_do_not_count(source):
    assert digest_callable(defined(source.format(1))) == digest_callable(defined(source.format(2)))


def test_the_digest_is_the_same_in_every_process():
    code = """from anabranch.functions.identity import digest_callable
thing = object()
print(digest_callable(lambda t: t in {"a", "b", "c", "d"} and thing))"""
    runs = [
        subprocess.check_output([sys.executable, "-c", code], env=os.environ | {"PYTHONHASHSEED": seed})
        for seed in "12"
    ]
    assert runs[0] == runs[1]


def test_a_file_is_known_by_its_text_and_that_of_the_files_that_it_imports(tmp_path):
    (tmp_path / "reward.py").write_text("import json\nfrom helper import weight\n")
    (tmp_path / "helper.py").write_text("import reward\nweight = 1\n")
    first = digest_file(tmp_path / "reward.py")
    (tmp_path / "helper.py").write_bytes(b"\xef\xbb\xbfimport reward\r\nweight = 1\r\n")
    (tmp_path / "unrelated.py").write_text("weight = 3\n")
    assert digest_file(tmp_path / "reward.py") == first
    (tmp_path / "helper.py").write_text("import reward\nweight = 2\n")
    assert digest_file(tmp_path / "reward.py") != first
