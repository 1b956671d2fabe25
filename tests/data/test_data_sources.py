"""Settings, folders, built-in names and the Hub, for which a stand-in answers."""

import json
import os
import subprocess
import sys
import tomllib
from itertools import count
from types import SimpleNamespace

import pytest
import tomli_w

from anabranch.core.problem import Problem
from anabranch.data import Data, load_demonstrations, load_problems, read_rows
from anabranch.data.names import NAMES
from anabranch.errors import AnabranchError


def write(path, *texts):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps({"problem": text, "answer": 1}) + "\n" for text in texts))
    return path


def texts(source, purpose="eval", **settings):
    return [problem.text for problem in load_problems(Data(source=source, **settings), purpose=purpose)]


@pytest.fixture(autouse=True)
def hub(monkeypatch, tmp_path):
    """Replaces the `datasets` package, so that no test here can reach the network."""
    hub = SimpleNamespace(calls=[], splits={s: [{"problem": s, "answer": 1}] for s in ("train", "test", "math")})

    def load_dataset(path, name=None, *, data_files=None, streaming=False):
        hub.calls.append((path, name, streaming))
        if isinstance(hub.splits, Exception):
            raise hub.splits
        return hub.splits

    monkeypatch.setitem(sys.modules, "datasets", SimpleNamespace(load_dataset=load_dataset))
    monkeypatch.chdir(tmp_path)
    for variable in [variable for variable in os.environ if variable.startswith("ANABRANCH_DATA_")]:
        monkeypatch.delenv(variable)
    return hub


def test_a_string_a_path_or_rows_stand_for_the_source(tmp_path):
    assert Data.parse("gsm8k") == Data(source="gsm8k")
    assert Data.parse(tmp_path).source == str(tmp_path)
    assert Data.parse(row for row in ["a", "b"]).source == ["a", "b"]


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (3, "must be a path"),
        ("", "empty"),
        ({"source": {"train": []}}, "one split"),
        ({"source": "a", "holdout": 1}, "holdout"),
        ({"source": "a", "limit": 0}, "limit"),
        ({"source": "a", "limt": 1}, "Did you mean 'limit'"),
    ],
)
def test_wrong_settings(values, message):
    with pytest.raises(AnabranchError, match=message):
        Data.parse(values)


def test_settings_round_trip_through_toml():
    data = Data(source="a/b.jsonl", limit=3, holdout=0.1, answer_column="m.x", decontaminate=True)
    assert Data.parse(tomllib.loads(tomli_w.dumps(data.model_dump(exclude_none=True)))) == data


def test_labels():
    labels = {"a/b.v2.jsonl.gz": "b.v2", "a/folder/": "folder", "gsm8k@train": "gsm8k@train", "owner/set": "set"}
    assert {source: Data(source=source).label for source in labels} == labels
    assert Data(source=["a"]).label == "rows"
    assert Data(source="a.csv", name="mine").label == "mine"


def test_relative_to_resolves_paths_and_leaves_names(tmp_path):
    folder = tmp_path / "recipe"
    write(folder / "sets" / "train.jsonl", "a")
    write(folder / "gsm8k" / "train.jsonl", "a")
    for source in ("sets/train.jsonl", "sets", "sets@train", "missing.jsonl"):
        assert Data(source=source, limit=2).relative_to(folder) == Data(source=f"{folder}/{source}", limit=2)
    for source in ("gsm8k", "owner/set:all@test", "/elsewhere/a.csv", ["a"]):
        assert Data(source=source).relative_to(folder).source == source


def test_rows_in_memory_of_every_kind():
    given = Problem("p", "c", "3", extra={"x": 1})
    problems = load_problems(["a", {"question": "b", "answer": 2}, given], need_answer=False)
    assert problems == [Problem("0", "a"), Problem("1", "b", "2", extra={"answer": 2}), given]
    with pytest.raises(AnabranchError, match="row 2: expected a dict"):
        load_problems(["a", 3], need_answer=False)


def test_a_folder_is_read_in_order_without_its_other_files(tmp_path):
    write(tmp_path / "set" / "b" / "2.jsonl", "c")
    write(tmp_path / "set" / "a.jsonl", "a")
    write(tmp_path / "set" / ".cache" / "x.jsonl", "hidden")
    (tmp_path / "set" / "a2.csv").write_text("Question,Answer\nb,1\n")
    (tmp_path / "set" / "state.json").write_text("{}")
    (tmp_path / "set" / "README.md").write_text("Hello")
    assert texts("set") == ["a", "b", "c"]


def test_a_folders_splits_are_kept_apart(tmp_path):
    for name in ("train-0", "train-1", "test", "val"):
        write(tmp_path / "set" / f"{name}.jsonl", name)
    assert texts("set", "train") == ["train-0", "train-1"]
    assert texts("set", "eval") == ["test"]
    assert texts("set@val", "train") == ["val"]
    assert len(list(read_rows("set"))) == 4
    with pytest.raises(AnabranchError, match="has 'dev' in its name"):
        texts("set@dev")


@pytest.mark.parametrize("source", ["a.jsonl", "data/a.jsonl", "data/a.jsnl", "here/set", "./a", "a/b/c", "x" * 999])
def test_a_mistyped_path_is_not_sought_on_the_hub(hub, tmp_path, source):
    (tmp_path / "here").mkdir()
    with pytest.raises(AnabranchError, match="does not exist"):
        texts(source)
    assert not hub.calls


def test_a_mistyped_name_or_split_gets_a_suggestion():
    with pytest.raises(AnabranchError, match="Did you mean 'gsm8k'"):
        texts("gsm8")
    with pytest.raises(AnabranchError, match="Did you mean 'test'"):
        texts("gsm8k@tests")


def test_purpose_picks_the_split(hub):
    assert texts("gsm8k", "train") + texts("gsm8k", "eval") + texts("gsm8k@train") == ["train", "test", "train"]
    assert hub.calls[0] == ("openai/gsm8k", "main", False)
    assert texts("aime24") + texts("owner/set-1.4M:en") == ["train", "test"]
    assert hub.calls[-1] == ("owner/set-1.4M", "en", False)


@pytest.mark.parametrize("name", NAMES)
def test_every_name_asks_for_its_data_set(hub, name):
    assert texts(name)
    assert hub.calls[0][0] == NAMES[name].id


def test_a_hub_sets_only_split_is_used_unless_another_is_named(hub):
    hub.splits = {"train": hub.splits["train"]}
    assert texts("owner/set") == ["train"]
    with pytest.raises(AnabranchError, match="no split 'test'"):
        texts("owner/set@test")


def test_a_large_set_streams_and_stops_at_the_limit(hub):
    hub.splits = {"math": ({"problem": f"p{i // 2}", "answer": 1} for i in count())}
    assert texts("nemotron-math", limit=3) == ["p0", "p1", "p2"]
    assert hub.calls[0][2]


def test_an_unreachable_hub_says_how_to_use_a_local_copy(hub):
    hub.splits = ConnectionError("offline")
    with pytest.raises(AnabranchError, match=r"offline\n.*ANABRANCH_DATA_GSM8K_TEST"):
        texts("gsm8k")


def test_variables_point_names_at_local_copies(hub, tmp_path, monkeypatch):
    train, test = write(tmp_path / "g" / "train.jsonl", "a"), write(tmp_path / "g" / "test.jsonl", "b")
    monkeypatch.setenv("ANABRANCH_DATA_GSM8K", str(tmp_path / "g"))
    assert texts("gsm8k", "train") + texts("gsm8k:main") == ["a", "b"]
    monkeypatch.setenv("ANABRANCH_DATA_GSM8K_TEST", str(train))
    assert texts("gsm8k") == ["a"]
    monkeypatch.setenv("ANABRANCH_DATA_AIME25", f"{train}{os.pathsep}{test}")
    assert texts("aime25") == ["a", "b"]
    assert not hub.calls


def test_wrong_variables(tmp_path, monkeypatch):
    monkeypatch.setenv("ANABRANCH_DATA_GSM8K", str(write(tmp_path / "a.jsonl", "a")))
    with pytest.raises(AnabranchError, match="Set ANABRANCH_DATA_GSM8K_TEST"):
        texts("gsm8k")
    monkeypatch.setenv("ANABRANCH_DATA_DAPO", "gone.parquet")
    with pytest.raises(AnabranchError, match=r"ANABRANCH_DATA_DAPO points at gone\.parquet"):
        texts("dapo")


def test_arithmetic_has_a_split_for_each_purpose():
    train, test = texts("arithmetic:easy", "train"), texts("arithmetic:easy")
    assert test == texts("arithmetic:easy@test", "train")
    assert set(train).isdisjoint(test)
    assert len(load_demonstrations(Data(source="arithmetic:easy", limit=5))) == 5


def test_importing_the_package_loads_nothing_heavy():
    check = "import sys, anabranch.data; assert not {'torch', 'datasets', 'pyarrow', 'sympy'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", check], check=True)


def test_the_real_datasets_package_on_local_files(tmp_path):
    """Holds the call that the stand-in answers to the real signature. Offline mode keeps it off the network."""
    write(tmp_path / "repository" / "test.jsonl", "a", "b")
    check = """
import datasets
from anabranch.data import load_problems
from anabranch.data.hub import read_hub
from anabranch.data.names import HubSet

for stream in (False, True):
    assert len(list(read_hub(HubSet("./repository"), ["test"], strict=True, stream=stream, advice=""))) == 2
rows = datasets.Dataset.from_dict({"problem": ["a", "b"], "answer": [1.0, 2.5]})
rows.save_to_disk("saved")
for source in (rows, rows.to_pandas(), "saved"):
    assert [problem.answer for problem in load_problems(source)] == ["1", "2.5"]
"""
    offline = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1", "HF_HOME": str(tmp_path / "cache")}
    subprocess.run([sys.executable, "-c", check], check=True, env=os.environ | offline)
