import copy

import pytest
from remote_checks import branching_model, sample
from stand_ins import Sglang, Vllm

import anabranch
import tiny
from anabranch import AnabranchError, EngineSettings
from anabranch.clients import weight_check
from anabranch.clients.opening import open_sampler
from anabranch.model.settings import Lora


@pytest.fixture(scope="module")
def other(tmp_path_factory):
    """A folder with the same tokenizer and shapes, and other weights."""
    branching_model(seed=1).save(folder := tmp_path_factory.mktemp("other") / "model")
    return folder


def on(*servers):
    return EngineSettings(remote={"urls": [server.url for server in servers], "retries": 1, "backoff": 0})


@pytest.mark.parametrize(("kind", "options"), [(Vllm, {}), (Vllm, {"processed": False}), (Sglang, {"context": 20})])
def test_a_server_with_the_same_weights_passes_without_a_word(start, folder, caplog, kind, options):
    server = start(kind, **options)
    open_sampler(folder, on(server))
    assert len(server.bodies) == weight_check.PROBE_SAMPLES
    assert not caplog.text


def test_any_server_with_other_weights_is_refused(cli, start, model, folder, other):
    sound, stale = start(Vllm), start(Vllm, other)
    code, out, error = cli("generate", "--model", folder, "1+2", "--remote", sound.url, "--remote", stale.url)
    assert (code, out) == (2, "") and f"{stale.url} and of the model differ" in error
    with pytest.raises(AnabranchError, match="holds other weights"):
        anabranch.generate(model, "1+2", engine=on(stale))


def test_a_small_difference_is_a_warning(start, model, caplog):
    nudged = copy.deepcopy(model)
    nudged.network.transformer.model.norm.weight.data *= 1.01
    open_sampler(nudged, on(start(Sglang)))
    assert "a few updates apart" in caplog.text


def test_a_server_that_comes_back_is_checked_again(start, model, other):
    server = start(Vllm)
    _, sampler = open_sampler(model, on(server))
    server.die()
    with pytest.raises(AnabranchError, match="No server is usable"):
        sample(sampler, tiny.requests(model, 1, 1))
    start(Vllm, other, port=server.server_port)
    with pytest.raises(AnabranchError, match="holds other weights"):
        sample(sampler, tiny.requests(model, 1, 1))


def test_an_adapter_is_told_from_its_base(start, folder, tmp_path):
    adapted = anabranch.load_model(folder)
    adapted.adapt(Lora(rank=2), str(folder))
    for name, weight in adapted.network.named_parameters():
        if "lora_B" in name:
            weight.data.normal_(generator=tiny.seeded(0))
    adapted.save(tmp_path / "adapter")
    with pytest.raises(AnabranchError, match="holds other weights"):
        open_sampler(tmp_path / "adapter", on(start(Vllm)))


def test_weights_that_do_not_fit_in_memory_are_not_loaded(start, other, monkeypatch, caplog):
    monkeypatch.setattr(weight_check, "free_host_bytes", lambda: 1000)
    open_sampler(other, on(start(Vllm)))
    assert "do not fit" in caplog.text
