import os
import subprocess
import sys
from functools import lru_cache, partial
from types import ModuleType, SimpleNamespace

import numpy
import pytest
import torch

from anabranch import batched
from anabranch.functions.identity import digest_callable, digest_file, one_run


def defined(source):
    helpers = partial, lru_cache, batched, ModuleType, SimpleNamespace, numpy, torch
    namespace = {"__name__": "script"} | {each.__name__: each for each in helpers}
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
        "f = batched(partial(lambda weight, t: weight, {}))",
        "CONFIG = dict(a=[dict(b={})])\ndef f(t): return CONFIG",
        "WORDS = set([{}])\ndef f(t): return t in WORDS",
        "RULES = [lambda: {}]\ndef f(t): return RULES",
        "LOOP = [{}]\nLOOP.append(LOOP)\ndef f(t): return LOOP",
        "A, B = [], [0]\nBOTH = [A, B, [A, B][{} - 1]]\ndef f(t): return BOTH",
        "def f(t, weights=[{}]): return weights",
        "f = (lambda config: lambda t: config)(dict(a={}))",
        "f = partial(lambda t, config: config, config=dict(a={}))",
        "f = dict(a={}).get",
        "def f(t): return f.weight\nf.weight = {}",
        "ARGS = SimpleNamespace(weight={})\ndef f(t): return ARGS.weight",
        "class C:\n    def reward(self, t): return self.weight\nc = C()\nc.weight = {}\nf = c.reward",
        "class C:\n    __slots__ = 'weight',\n    def __call__(self, t): ...\nf = C()\nf.weight = {}",
        "class Base: weight = {}\nclass C(Base): ...\ndef f(t): return C.weight",
        "W = [{}]\nclass C:\n    def __call__(self, t): return self.w\n    w = property(lambda self: W)\nf = C()",
        "config = module('config')\nconfig.weight = {}\ndef f(t): return config.weight",
        "W = [{}]\nhelper = torch.no_grad()(lambda: W)\ndef f(t): return helper()",
        "W = numpy.zeros(5000)\nW[2500] = {}\ndef f(t): return W",
        "W = numpy.array([None, [{}]], dtype=object)\ndef f(t): return W",
        "W = torch.tensor([{}], dtype=torch.bfloat16, requires_grad=True)\ndef f(t): return W",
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
        "import random\nR = random.Random({})\ndef f(t): return R",
        "CONFIG = dict(sorted(dict(a=1, b=-1).items(), reverse={} == 1))\ndef f(t): return CONFIG",
        "config = module('config')\nconfig.weight, config.steps = 1, {}\ndef f(t): return config.weight",
        "calls = {}\ndef f(t):\n    global calls\n    calls += 1",
    ],
)
def test_comments_counters_and_the_state_of_libraries_do_not_count(source):
    assert digest_callable(defined(source.format(1))) == digest_callable(defined(source.format(2)))


@pytest.mark.skipif(sys.version_info[:2] != (3, 11), reason="compiled code differs between versions of Python")
@pytest.mark.parametrize(
    ("source", "stored"),
    [
        ("f = lambda t: t in {'a', 'b'}", "ca63d96354a0f2a4"),
        ("import json\nfrom re import sub\nW = 2\ndef f(t, k=1): return json.dumps(sub(W))", "820b07cca711ec4e"),
        ("f = batched(lambda t: 1)", "e21a48f325e3b01c"),
        ("f = partial((lambda w: lambda t, k: w)(2), k=(3,))", "a8d09b14cb9c134f"),
        ("class C:\n    def reward(self, t): return 1\nf = C().reward", "ce62356f49ca449c"),
        ("CONFIG = dict(a=1)\ndef f(t): return CONFIG", "0a6ac0cc6a39bb4f+"),
    ],
)
def test_the_digest_of_code_is_the_one_that_release_0_1_0_stored(source, stored):
    assert digest_callable(defined(source))[:17] == stored


@pytest.mark.parametrize(
    "source",
    [
        "CALLS = []\ndef f(t): CALLS.append(t); return CONFIG",
        "class C:\n    def __call__(self, t): self.last = t; return CONFIG\nf = C()",
        "class C:\n    model = None\ndef f(t): C.model = [t]; return CONFIG",
    ],
)
def test_what_a_function_changes_during_a_run_does_not_count_but_a_change_between_runs_does(source):
    def run(function):
        with one_run():
            first = digest_callable(function)
            config = function(object())
            assert digest_callable(function) == first
        return first, config

    used, fresh, changed = (defined(f"CONFIG = dict(a={value})\n{source}") for value in (1, 1, 2))
    first, config = run(used)
    assert run(used)[0] == digest_callable(used) == digest_callable(fresh) == first
    config["a"] = 2
    assert run(used)[0] == digest_callable(changed) != first


def test_the_digest_is_the_same_in_every_process():
    code = """from anabranch.functions.identity import digest_callable
from os import environ
things = [object(), {word: [word] for word in set("abcd")}, set("abcd"), environ]
print(digest_callable(lambda t: t in {"a", "b", "c", "d"} and things))"""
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
