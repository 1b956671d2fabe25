import shutil

import pytest

import anabranch
import tiny
from anabranch import AnabranchError, coldstart, data, offline
from anabranch.storage import files

PROBLEMS = [{"problem": f"{i}+1", "answer": i + 1} for i in range(2)]
RESPONSES = [{"problem": "1+1", "answer": "2", "response": f"Final Answer: {i}", "reward": i - 1} for i in (1, 2)]
WRITERS = {
    "convert": lambda model, out: data.convert(PROBLEMS, out),
    "generate": lambda model, out: anabranch.generate(model, "1+1", out=out),
    "check": lambda model, out: coldstart.check(RESPONSES, out=out),
    "sample": lambda model, out: offline.sample(PROBLEMS, model, out, samples=2),
    "verify": lambda model, out: offline.verify(RESPONSES, out=out),
}


@pytest.fixture(scope="module")
def model():
    made = tiny.model()
    made.sampling = made.sampling.replace(max_tokens=8)
    return made


@pytest.mark.parametrize("writer", WRITERS)
def test_a_command_replaces_its_own_output_and_no_other_commands(model, tmp_path, writer):
    out = tmp_path / "out.jsonl"
    WRITERS[writer](model, out)
    WRITERS[writer](model, out)
    written = out.read_bytes()
    for other in WRITERS.keys() - {writer}:
        with pytest.raises(AnabranchError, match="Name another file"):
            WRITERS[other](model, out)
    assert out.read_bytes() == written != b""


@pytest.mark.parametrize("writer", WRITERS)
@pytest.mark.parametrize(
    "content", [b"my only line", b"\x00\xff\n", b"[1]\n", b"\nnotes\n", b'{"id":"1","problem":"a","answer":"b"}\n']
)
def test_a_users_file_is_left_whole(model, tmp_path, writer, content):
    (tmp_path / "mine.txt").write_bytes(content)
    with pytest.raises(AnabranchError, match="Name another file"):
        WRITERS[writer](model, tmp_path / "mine.txt")
    assert (tmp_path / "mine.txt").read_bytes() == content


def test_an_evaluations_and_a_runs_traces_are_theirs(model, tmp_path):
    anabranch.evaluate(model, PROBLEMS, out=tmp_path / "eval")
    rollouts = tmp_path / "run" / "rollouts" / "rl" / "000001.jsonl"
    anabranch.generate(model, "1+1", out=rollouts)
    files.write_json(tmp_path / "run" / "run.json", {"version": 1})
    for path in (tmp_path / "eval" / "traces.jsonl", rollouts):
        with pytest.raises(AnabranchError, match="is part of the run or evaluation"):
            anabranch.generate(model, "1+1", out=path)


def test_a_source_is_known_under_any_name(tmp_path):
    source = tmp_path / "data" / "train.jsonl"
    data.convert(PROBLEMS, source)
    (tmp_path / "link.jsonl").symlink_to(source)
    for name, out in ((source, tmp_path / "link.jsonl"), (f"{source.parent}@train", source.with_name("new.jsonl"))):
        with pytest.raises(AnabranchError, match="source"):
            data.convert(name, out)


def test_saving_a_model_replaces_only_the_earlier_model(model, tmp_path):
    model.save(tmp_path)
    for name in ("README.md", ".git/HEAD", "model-00001-of-00002.safetensors"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("mine")
    other = tiny.model(seed=1)
    other.save(tmp_path)
    assert (tmp_path / "README.md").read_text() == (tmp_path / ".git" / "HEAD").read_text() == "mine"
    assert [path.name for path in tmp_path.glob("*.safetensors")] == ["model.safetensors"]
    assert anabranch.load_model(tmp_path).identity() == other.identity()
    with pytest.raises(AnabranchError, match="holds other files"):
        model.save(tmp_path / ".git")


def test_a_page_replaces_only_a_page(model, tmp_path):
    anabranch.evaluate(model, PROBLEMS, out=tmp_path)
    anabranch.write_report(tmp_path, shutil.copy(anabranch.write_report(tmp_path), tmp_path / "copy.html"))
    (tmp_path / "index.html").write_text("<!doctype html>mine")
    with pytest.raises(AnabranchError, match="not a page that Anabranch wrote"):
        anabranch.write_report(tmp_path, tmp_path / "index.html")
