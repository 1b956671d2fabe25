"""Who gets OPENAI_API_KEY. Real addresses are only ever passed to a pure function."""

import pytest
from httpx2 import URL

from anabranch import offline
from anabranch.clients.keys import default_variable
from anabranch.coldstart import coldstart
from anabranch.core.settings import EndpointSettings
from anabranch.errors import AnabranchError
from anabranch.offline import Verification

ROWS = [{"problem": "3+4", "answer": "7", "response": "Final Answer: 8"}]
WRITTEN_BY_0_1_0 = {"concurrency": 8, "timeout": 600, "retries": 5, "backoff": 1, "key_variable": "OPENAI_API_KEY"}


@pytest.fixture
def server(server, monkeypatch):
    for name in ("API_KEY", "ADMIN_KEY", "ORG_ID", "PROJECT_ID"):
        monkeypatch.setenv(f"OPENAI_{name}", f"secret-{name}")
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "X-Gateway: secret-header\nauthorization: Bearer secret-other")
    monkeypatch.delenv("OPENAI_BASE_URL", raising=False)
    server.respond = lambda body: "0"
    return server


@pytest.mark.parametrize(
    ("address", "base_url", "gets_it"),
    [
        ("https://api.openai.com/v1", "", True),
        ("https://EU.api.openai.com:443/v1", "", True),
        ("http://api.openai.com/v1", "", False),
        ("https://api.openai.com:8443/v1", "", False),
        ("https://api.openai.com.example/v1", "", False),
        ("https://notapi.openai.com/v1", "", False),
        ("https://gate.example/api.openai.com", "", False),
        ("https://gate.example/openai/v1", "https://gate.example/openai/v1/", True),
        ("https://gate.example/openai-like/v1", "https://gate.example/openai", False),
        ("https://gate.example:8000/v1", "https://gate.example", False),
        ("http://gate.example/v1", "https://gate.example/v1", False),
        ("https://gate.example/v1", "https://", False),
    ],
)
def test_the_default_key_is_for_openai_and_the_base_url(address, base_url, gets_it):
    assert default_variable(URL(f"{address}/chat/completions"), base_url) == ("OPENAI_API_KEY" if gets_it else None)


def test_a_teacher_gets_nothing_from_the_environment_and_is_told_how_to_send_a_key(server, tmp_path):
    server.script((401, {}, ""))
    with pytest.raises(AnabranchError, match=r"No key was sent.*--key-variable"):
        coldstart(ROWS, "teacher", tmp_path / "out.jsonl", endpoint=server.url)
    assert server.keys == [None] and "secret" not in server.headers[0]


@pytest.mark.parametrize(
    ("requests", "key"),
    [
        ({}, None),
        (WRITTEN_BY_0_1_0, None),
        ({"key_variable": "OPENAI_API_KEY"}, "Bearer secret-API_KEY"),
        (EndpointSettings(**WRITTEN_BY_0_1_0), "Bearer secret-API_KEY"),
    ],
)
def test_a_judge_gets_the_key_only_if_it_was_named_also_through_a_stored_recipe(server, tmp_path, requests, key):
    given = Verification(judge="j", endpoint=server.url, requests=requests)
    for place, settings in enumerate([given, Verification.parse(given.model_dump())]):
        offline.verify(ROWS, out=tmp_path / f"{place}.jsonl", settings=settings)
    assert server.keys == [key, key]
    assert all(headers.count("secret") == bool(key) for headers in server.headers)
