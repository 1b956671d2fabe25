import json

import pytest
import torch
import transformers

import tiny
from anabranch import AnabranchError, EngineSettings, Prompt, Sampling, load_model
from anabranch.core.grammar import TAGS
from anabranch.kernels.cpu import allocators
from anabranch.model import inference
from anabranch.model.model import Model
from anabranch.training.samplers import Samplers


@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize("spare_rows", [0, 4, 40])
def test_tags_start_from_their_pieces_or_the_end_token_and_the_embedding_never_shrinks(tied, spare_rows):
    words = tiny.tokenizer("<>/PSaeflhmrtuy\n")
    model = tiny.model("qwen3", tags=False, spare_rows=spare_rows, words=words, tie_word_embeddings=tied)
    transformer, before = model.network.transformer, model.tokenizer.size
    spelt = {tag: model.tokenizer.encode(tag) for tag in TAGS}
    in_head = spelt | {tag: [model.tokenizer.grammar.ends[0]] for tag in ("</Path>", "</Summary>")}
    model.add_tags()
    tables = transformer.get_input_embeddings().weight, transformer.get_output_embeddings().weight
    assert (tables[0] is tables[1]) == tied
    for table, pieces in zip(tables, (in_head if tied else spelt, in_head), strict=True):
        assert len(table) == before + max(6, spare_rows)
        torch.testing.assert_close(
            table[list(model.tokenizer.grammar.tags)], torch.stack([table[p].mean(0) for p in pieces.values()])
        )


def test_closing_tags_that_have_barely_trained_do_not_start_anew(tmp_path):
    model = tiny.model(tags=False, words=tiny.tokenizer("<>/PSaeflhmrtuy\n"))
    model.add_tags()
    model.save(tmp_path / "model")
    assert not load_model(tmp_path / "model").needs_tags(TAGS)


def test_a_model_that_has_the_tags_keeps_their_ids_and_rows():
    words = tiny.tokenizer()
    words.add_tokens(list(reversed(TAGS)), special_tokens=True)
    model = tiny.model(tags=False, words=words)
    tags, rows = model.tokenizer.grammar.tags, model.network.output.weight.clone()
    model.add_tags()
    assert model.tokenizer.grammar.tags == tags == tuple(words.convert_tokens_to_ids(list(TAGS)))
    assert torch.equal(model.network.output.weight, rows)
    assert model.tokenizer.decode([tags[2], 1]) == "<Path>0"


def test_a_saved_model_is_plain_transformers_and_branches_with_no_flags(tmp_path):
    model = tiny.model(spare_rows=0, tie_word_embeddings=True)
    model.prompt, model.sampling = Prompt(template="={problem}", system="1"), Sampling(join="reencode", paths=3)
    model.save(tmp_path / "model")
    loaded = load_model(tmp_path / "model")
    assert (loaded.prompt, loaded.sampling.model_dump()) == (model.prompt, model.sampling.model_dump())
    assert (loaded.tokenizer.grammar, loaded.fingerprint()) == (model.tokenizer.grammar, model.fingerprint())
    ids = torch.tensor([[1, 2, *model.tokenizer.grammar.tags]])
    plain = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "model")
    torch.testing.assert_close(plain(ids).logits, tiny.stock(model)(ids).logits)
    assert len({file.stat().st_mode for file in (tmp_path / "model").rglob("*.*")}) == 1


def test_a_model_without_tags_is_sequential_whatever_its_generation_config_says(tmp_path):
    tiny.model(tags=False).save(tmp_path)
    (tmp_path / "anabranch.json").unlink()
    (tmp_path / "generation_config.json").write_text(json.dumps({"do_sample": True, "temperature": 0.1, "top_k": 2}))
    loaded = load_model(tmp_path)
    assert (loaded.prompt.template, loaded.sampling.model_dump()) == ("baseline", Sampling(fork="never").model_dump())
    with pytest.raises(AnabranchError, match="other files"):
        loaded.save(tmp_path)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [("./nowhere", {}, "does not exist"), (".", {}, "no config.json"), (".", {"device": "abacus"}, "not a device")],
)
def test_a_wrong_name_or_device_gets_a_message(name, options, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(AnabranchError, match=message):
        load_model(name, **options)


def test_packed_weights_give_the_same_traces(monkeypatch):
    model = tiny.model("qwen2")
    if not inference.can_pack(model.network):
        pytest.skip("this build of PyTorch has no oneDNN")
    monkeypatch.setattr(inference, "_SMALLEST_PACKED", 1)
    plain, packed = (tiny.sample(model, tiny.requests(model), kernel=kernel) for kernel in ("plain", "packed"))
    assert [trace.ids for trace in plain] == [trace.ids for trace in packed]
    torch.testing.assert_close(tiny.sampled_logprobs(plain[0]), tiny.sampled_logprobs(packed[0]), atol=1e-4, rtol=0)


def test_a_run_that_stored_the_packed_kernel_goes_on_with_it():
    model = tiny.model()
    with Samplers(EngineSettings(), remember=lambda _: {"kernel": "packed", "pool_tokens": 500}).on(model) as opened:
        assert opened[1].kernel == ("packed" if torch.backends.mkldnn.is_available() else "plain")


def test_loading_tunes_the_processs_allocators_and_a_constructor_does_not(tmp_path, monkeypatch):
    calls = []
    monkeypatch.setattr(allocators, "tune", lambda owner, with_arena: calls.append(with_arena))
    for width in (32, 256):
        Model(tiny.transformer("llama", 19, hidden_size=width), tiny.tokenizer()).save(tmp_path / str(width))
    assert calls == []
    load_model(tmp_path / "32")
    load_model(tmp_path / "256", trainable=True)
    assert calls == [False, True]
