import os
import pickle

import pytest
import torch

import tiny
from anabranch import AnabranchError, load_model
from anabranch.distributed.mesh import Mesh
from anabranch.model.loading import load_for_training
from anabranch.model.settings import Lora
from anabranch.storage import files
from anabranch.storage.checkpoints import checksums_of
from anabranch.training import checkpoints
from anabranch.training.learner import Learner
from anabranch.training.settings import LearnerSettings


def contents(folder):
    return {str(file.relative_to(folder)): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def test_saving_again_replaces_the_model_and_keeps_other_files(tmp_path):
    tiny.model().save(tmp_path)
    (tmp_path / ".git").mkdir()
    foreign = {"README.md": b"My model.", ".git/HEAD": b"ref: refs/heads/main"}
    for name, content in foreign.items():
        (tmp_path / name).write_bytes(content)
    other = tiny.model(seed=1)
    other.save(tmp_path)
    assert load_model(tmp_path).identity() == other.identity()
    assert foreign.items() <= contents(tmp_path).items()


@pytest.mark.parametrize("name", ["base", "link", "~/base"])
def test_an_adapter_is_not_saved_over_its_own_base(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    tiny.model().save("base")
    (tmp_path / "link").symlink_to("base")
    before = contents(tmp_path / "base")
    model = load_for_training("base", Mesh(torch.device("cpu")), torch.float32, lora=Lora(rank=2))
    with pytest.raises(AnabranchError, match="holds the base model"):
        model.save(name)
    assert contents(tmp_path / "base") == before


@pytest.mark.parametrize("trainable", [False, True])
def test_an_adapter_is_refused_once_its_base_has_other_weights(trainable, tmp_path):
    tiny.model().save(tmp_path / "base")
    model = load_for_training(tmp_path / "base", Mesh(torch.device("cpu")), torch.float32, lora=Lora(rank=2))
    model.save(tmp_path / "adapter")
    tiny.model().save(tmp_path / "base")
    load_model(tmp_path / "adapter", trainable=trainable)
    tiny.model(seed=1).save(tmp_path / "base")
    with pytest.raises(AnabranchError, match="have changed since the adapter"):
        load_model(tmp_path / "adapter", trainable=trainable)
    defaults = files.read_json(path := tmp_path / "adapter" / "anabranch.json")
    del defaults["base"]  # Version 0.1.0 saved it like this.
    files.write_json(path, defaults)
    load_model(tmp_path / "adapter", trainable=trainable)


class MakesAFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_loading_a_checkpoint_as_a_model_runs_nothing_that_its_files_name(tmp_path):
    model = tiny.model()
    checkpoints.save(tmp_path, 1, Learner(model, LearnerSettings(lr=1), 1), None)
    assert load_model(tmp_path / "1").identity() == model.identity()
    (tmp_path / "1" / ".metadata").write_bytes(pickle.dumps(MakesAFolder(tmp_path / "made")))
    with pytest.raises(AnabranchError, match=r"asks to run \w+.mkdir"):
        load_model(tmp_path / "1")
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize("place", ["metadata", "values"])
@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_resuming_runs_nothing_that_a_checkpoints_files_name(place, tmp_path, monkeypatch):
    learner, path = Learner(tiny.model(), LearnerSettings(lr=1), 1), tmp_path / "1"
    state, code = learner.state(), MakesAFolder(tmp_path / "made")
    monkeypatch.setattr(learner, "state", lambda: state | {"scaler": {"scale": code if place == "values" else 1.0}})
    checkpoints.save(tmp_path, 1, learner, None)
    if place == "metadata":
        (path / ".metadata").write_bytes(pickle.dumps(code))
        manifest = files.read_json(path / "checkpoint.json")
        files.write_json(path / "checkpoint.json", manifest | {"files": checksums_of(path, manifest["files"])})
    with pytest.raises(AnabranchError, match="Cannot read the checkpoint"):
        checkpoints.restore(tmp_path, learner)
    assert not (tmp_path / "made").exists()


def test_a_checkpoint_with_a_flipped_bit_does_not_load_as_a_model(tmp_path):
    checkpoints.save(tmp_path, 1, Learner(tiny.model(), LearnerSettings(lr=1), 1), None)
    [file] = (tmp_path / "1").glob("*.distcp")
    content = bytearray(file.read_bytes())
    content[len(content) // 2] ^= 1
    file.write_bytes(content)
    with pytest.raises(AnabranchError, match="is damaged"):
        load_model(tmp_path / "1")
