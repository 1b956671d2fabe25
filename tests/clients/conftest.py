import pytest
from remote_checks import branching_model


@pytest.fixture(scope="module")
def model():
    return branching_model()


@pytest.fixture(scope="module")
def folder(model, tmp_path_factory):
    model.save(folder := tmp_path_factory.mktemp("served") / "model")
    return folder


@pytest.fixture
def start(folder, monkeypatch):
    """Starts a stand-in, by default on the model's folder."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    for variable in ("ANABRANCH_REMOTE_KEY", "SGLANG_ADMIN_API_KEY"):
        monkeypatch.delenv(variable, raising=False)
    started = []

    def start(kind, source=folder, **options):
        started.append(kind(source, **options))
        return started[-1]

    yield start
    for server in started:
        server.die()
        server.server_close()
