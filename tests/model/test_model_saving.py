import pytest
import torch

import tiny
from anabranch import AnabranchError, load_model
from anabranch.distributed.mesh import Mesh
from anabranch.model.loading import load_for_training
from anabranch.model.settings import Lora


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
