import os
import shutil
import threading
from pathlib import Path

import pytest

from chat_server import Server

# Tiny models run faster on one thread, and far faster when the machine is busy.
os.environ.setdefault("OMP_NUM_THREADS", "1")
# The tests' tolerances are those of a CPU in fp32. `benchmarks/gpu.py` sets this variable to run the GPU's own.
if not os.environ.get("ANABRANCH_TEST_GPU"):
    os.environ["CUDA_VISIBLE_DEVICES"] = ""


def pytest_configure():
    import torch

    if not os.environ.get("ANABRANCH_TEST_GPU"):  # Apple's GPU has no such variable.
        torch.accelerator.current_accelerator = lambda check_available=False: None
    if not torch.cuda.is_available():  # Triton reads this when it is imported, which transformers may do.
        os.environ["TRITON_INTERPRET"] = "1"


@pytest.fixture(scope="session")
def real_data():
    """The folder of public data sets, which the project does not ship."""
    folder = os.environ.get("ANABRANCH_TEST_DATA")
    if not folder:
        pytest.skip("ANABRANCH_TEST_DATA does not name a folder of real data")
    return Path(folder)


@pytest.fixture(scope="session")
def caller(tmp_path_factory):
    """The folder of a tiny model that calls `callers.look`."""
    import callers

    return callers.teach(tmp_path_factory.mktemp("taught"))


@pytest.fixture(scope="module")
def browser():
    """Headless Chromium. Playwright keeps an event loop running, which must not outlast the tests that need it."""
    from playwright.sync_api import sync_playwright

    program = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if not program:
        pytest.skip("Chromium is not installed")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


@pytest.fixture
def no_reports():
    """Runs write no report, which takes longer than a tiny model's training."""
    import forked

    with forked.without_reports():
        yield


@pytest.fixture
def cli(capsys):
    """Run the command in this process, and return its exit code, standard output and standard error."""
    from anabranch.cli.main import main

    def run(*arguments):
        with pytest.raises(SystemExit) as stop:
            main([str(argument) for argument in arguments])
        return (stop.value.code or 0, *capsys.readouterr())

    return run


@pytest.fixture
def server(monkeypatch):
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with Server() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.closing.set()
        server.shutdown()


@pytest.fixture
def remote_code(tmp_path, monkeypatch):
    """transformers copies a model's code into a cache before it runs it, and this keeps that out of the user's."""
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
