import shutil

import pytest
from remote_checks import branching_model
from stand_ins import ADMIN_KEY


@pytest.fixture(scope="module")
def model():
    return branching_model()


@pytest.fixture(scope="module")
def folder(model, tmp_path_factory):
    model.save(folder := tmp_path_factory.mktemp("served") / "model")
    return folder


@pytest.fixture(scope="module")
def bare(folder):
    """The model's folder without its weights."""
    return shutil.copytree(folder, folder.with_name("bare"), ignore=shutil.ignore_patterns("*.safetensors"))


@pytest.fixture
def start(folder, monkeypatch):
    """Starts a stand-in, by default on the model's folder."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.delenv("ANABRANCH_REMOTE_KEY", raising=False)
    monkeypatch.setenv("SGLANG_ADMIN_API_KEY", ADMIN_KEY)
    started = []

    def start(kind, source=folder, **options):
        started.append(kind(source, **options))
        return started[-1]

    yield start
    for server in started:
        server.die()
        server.server_close()
