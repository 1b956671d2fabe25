import shutil
from functools import partial

import pytest
import torch
from remote_checks import branching_model, connect, gap, sample, score
from stand_ins import ADMIN_KEY, Sglang, Vllm, require

import tiny
from anabranch.errors import AnabranchError

both = pytest.mark.parametrize("kind", [Vllm, Sglang])


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """The served model after a large update, and its folder."""
    model = branching_model()
    with torch.no_grad():
        for weight in model.network.parameters():
            weight += 0.1 * torch.randn(weight.shape, generator=tiny.seeded(2))
    model.save(folder := tmp_path_factory.mktemp("trained") / "model")
    return model, folder


def short(model, samples=1):
    return tiny.requests(model, 1, samples, temperature=0.7, max_tokens=3)


def probe(sampler, model):
    return sampler.probe(short(model)[0], partial(score, model))


@both
def test_the_probe_fails_on_old_weights_and_passes_after_a_push(start, trained, kind):
    model, folder = trained
    servers = [start(kind), start(kind)]
    sampler = connect(model, *servers, training=True, concurrency=1)
    identity = sampler.model.fingerprint()
    with pytest.raises(AnabranchError, match="failed the probe"):
        probe(sampler, model)
    with pytest.raises(AnabranchError, match="has not passed the probe"):
        sample(sampler, short(model))
    sampler.push(folder)
    assert probe(sampler, model) < 1e-4
    assert gap(model, sample(sampler, short(model, 4))) < 1e-4
    assert connect(model, *servers, training=True).model.fingerprint() == identity != model.fingerprint()


def test_the_probe_notices_an_update_that_silently_failed_on_one_server(start, trained):
    model, folder = trained
    sound, stuck = start(Vllm), start(Vllm)
    stuck.read_weights = lambda folder: stuck.weights
    sampler = connect(model, sound, stuck, training=True)
    sampler.push(folder)
    with pytest.raises(AnabranchError, match=f"{stuck.url} failed the probe"):
        probe(sampler, model)


def test_a_server_that_missed_a_push_is_not_sampled_however_close_its_weights(start, model, folder, caplog):
    sound, failing = start(Vllm), start(Vllm)
    failing.read_weights = lambda folder: require(False, "The disk is not mounted")
    sampler = connect(model, failing, sound, training=True)
    sampler.push(folder)
    probe(sampler, model)
    sample(sampler, short(model, 2))
    assert not failing.bodies
    assert f"Going on without {failing.url}" in caplog.text


def test_a_restarted_server_is_left_out_until_it_has_the_weights(start, trained):
    model, folder = trained
    dying, steady = start(Sglang), start(Sglang)
    sampler = connect(model, dying, steady, training=True)
    sampler.push(folder)
    probe(sampler, model)
    dying.die()
    sample(sampler, short(model, 2))
    restarted = start(Sglang, port=dying.server_port)
    steady.die()
    with pytest.raises(AnabranchError, match="No server is usable"):
        sample(sampler, short(model))
    assert not restarted.bodies
    sampler.push(folder)
    probe(sampler, model)
    assert gap(model, sample(sampler, short(model))) < 1e-4


def test_training_may_add_tags_that_the_servers_tokenizer_lacks(start, trained, tmp_path):
    model, folder = trained
    branching_model(tags=False).save(tmp_path / "base")
    sampler = connect(model, start(Vllm, tmp_path / "base"), training=True)
    sampler.push(shutil.copytree(folder, tmp_path / "pushed"))
    shutil.rmtree(tmp_path / "pushed")
    probe(sampler, model)
    assert gap(model, sample(sampler, tiny.requests(model, 1, 1, fork="always"))) < 1e-4


@both
def test_a_failed_push_says_why_and_leaves_the_server_running(start, model, kind, tmp_path):
    sampler = connect(model, start(kind), training=True)
    with pytest.raises(AnabranchError, match=r"Cannot push.*Cannot find any model weights"):
        sampler.push(tmp_path)
    assert probe(sampler, model) < 1e-4


@pytest.mark.parametrize(("lost_resumes", "left_paused"), [(1, False), (3, True)])
def test_a_broken_connection_after_a_failed_push_hides_nothing(
    start, model, folder, tmp_path, lost_resumes, left_paused
):
    server = start(Vllm)
    server.lost_resumes = lost_resumes
    with pytest.raises(AnabranchError, match="Cannot find any model weights"):
        connect(model, server, training=True, retries=0).push(tmp_path)
    assert server.paused == left_paused
    sampler = connect(model, server, training=True, retries=0)
    sampler.push(folder)
    assert probe(sampler, model) < 1e-4


def test_only_training_resumes_a_paused_server(start, model):
    server = start(Vllm)
    server.paused = True
    with pytest.raises(AnabranchError, match=r"paused.*POST to /resume"):
        connect(model, server)
    assert server.paused


def test_vllm_must_be_started_for_training(start, model, folder):
    with pytest.raises(AnabranchError, match="--logprobs-mode processed_logprobs"):
        connect(model, start(Vllm, processed=False), training=True)
    with pytest.raises(AnabranchError, match="VLLM_SERVER_DEV_MODE=1"):
        connect(model, start(Vllm, dev_mode=False), training=True).push(folder)


def test_sglang_takes_weights_only_with_its_admin_key(start, model, folder, monkeypatch):
    with pytest.raises(AnabranchError, match="Restart with --admin-api-key") as error:
        connect(model, start(Sglang, admin_key=None), training=True).push(folder)
    assert "shapes" not in str(error.value)
    server = start(Sglang, key="made-up-key")
    monkeypatch.setenv("ANABRANCH_REMOTE_KEY", "made-up-key")
    monkeypatch.delenv("SGLANG_ADMIN_API_KEY")
    with pytest.raises(AnabranchError, match="SGLANG_ADMIN_API_KEY"):
        connect(model, server, training=True).push(folder)
    monkeypatch.setenv("SGLANG_ADMIN_API_KEY", ADMIN_KEY)
    connect(model, server, training=True).push(folder)
    assert server.name == str(folder)
