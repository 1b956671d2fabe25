import json
import shutil

import pytest
import torch
import transformers
from tokenizers import normalizers

import tiny
from anabranch import load_model
from anabranch.clients.remote_model import ServedModel
from anabranch.core.grammar import TAGS
from anabranch.distributed.mesh import Mesh
from anabranch.model import identity
from anabranch.model.identity import stored_identity
from anabranch.model.loading import load_for_training
from anabranch.model.scratch import scratch_model
from anabranch.model.settings import Lora

CHAT = "{% for message in messages %}{{ message.content }}<|turn|>{% endfor %}"


def changed(before, after):
    assert before.keys() == after.keys()
    return {key for key in before if before[key] != after[key]}


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def chat_model():
    """Its turns end with another token than its EOS, so saving it changes the tokenizer's EOS."""
    words = tiny.tokenizer(chat_template=CHAT)
    words.add_tokens(["<|turn|>"], special_tokens=True)
    return tiny.model("qwen3", words=words, tie_word_embeddings=True, spare_rows=0)


def learnt_model():
    shape = {"layers": 1, "width": 16, "heads": 2, "vocabulary": 300}
    return scratch_model(["the cat sat on the mat"] * 3, **shape, seed=0, device="cpu", precision="fp32")


def adapted(base, precision=torch.float32, **settings):
    model = load_for_training(base, Mesh(torch.device("cpu")), precision, tags=TAGS, lora=Lora(rank=2, **settings))
    with torch.no_grad():
        for parameter in model.network.parameters():
            if parameter.requires_grad:
                parameter.add_(0.01)
    return model


@pytest.fixture
def folder(tmp_path):
    tiny.model(tags=False).save(tmp_path / "base")
    return tmp_path / "base"


@pytest.mark.parametrize("make", [tiny.model, chat_model, learnt_model])
def test_saving_and_loading_keep_the_identity(make, tmp_path):
    model = make()
    before = model.identity()
    assert list(before) == ["weights", "config", "tokenizer", "end_tokens", "precision"]
    model.save(tmp_path)
    assert model.identity() == load_model(tmp_path).identity() == before


@pytest.mark.parametrize(("name", "precision"), [("fp32", torch.float32), ("bf16", torch.bfloat16)])
def test_an_adapter_keeps_its_identity_when_it_is_loaded_to_train_on(name, precision, folder, tmp_path):
    model = adapted(folder, precision)
    model.save(tmp_path / "adapter")
    assert load_model(tmp_path / "adapter", precision=name, trainable=True).identity() == model.identity()
    assert changed(model.identity(), adapted(folder, precision, alpha=3).identity()) == {"config"}


def test_every_value_counts(monkeypatch):
    monkeypatch.setattr(identity, "_VALUES_AT_ONCE", 100)
    model = tiny.model(num_hidden_layers=1)
    seen = {model.identity()["weights"]}
    parameters = list(model.network.parameters())
    for parameter in parameters:
        parameter.data.view(-1)[-1] += 1e-6
        seen.add(model.identity()["weights"])
    assert len(seen) == len(parameters) + 1


def test_precision_counts_even_where_the_values_are_equal(folder, tmp_path):
    load_model(folder, precision="bf16").save(tmp_path / "half")
    full = load_model(tmp_path / "half", precision="fp32").identity()
    half = load_model(tmp_path / "half", precision="bf16").identity()
    mixed = load_model(tmp_path / "half", precision="bf16", trainable=True).identity()
    assert changed(full, half) == changed(full, mixed) == {"precision"}
    assert [each["precision"] for each in (full, half, mixed)] == ["fp32", "bf16", "bf16 with fp32 weights"]


def other_rope(folder):
    edit_json(folder / "config.json", rope_parameters={"rope_type": "default", "rope_theta": 10.0})


def other_end_tokens(folder):
    ends = json.loads((folder / "generation_config.json").read_text())["eos_token_id"]
    edit_json(folder / "generation_config.json", eos_token_id=[*ends, 3])


def other_chat_template(folder):
    (folder / "chat_template.jinja").write_text("{{ messages[-1].content }}=")


def other_normalizer(folder):
    words = transformers.AutoTokenizer.from_pretrained(folder)
    words.backend_tokenizer.normalizer = normalizers.Lowercase()
    words.save_pretrained(folder)


def other_weights(folder):
    file = folder / "model.safetensors"
    content = bytearray(file.read_bytes())
    content[-4] ^= 1
    file.write_bytes(content)


def other_things_that_do_not_count(folder):
    edit_json(folder / "config.json", transformers_version="5.0.0", use_cache=False, _name_or_path="elsewhere")
    (folder / "README.md").write_text("A model.")
    (folder / "notes.safetensors").write_text("Not weights.")


@pytest.mark.parametrize(
    ("edit", "expected"),
    [
        (other_rope, {"config"}),
        (other_end_tokens, {"end_tokens"}),
        (other_chat_template, {"tokenizer"}),
        (other_normalizer, {"tokenizer"}),
        (other_weights, {"weights"}),
        (other_things_that_do_not_count, set()),
    ],
)
def test_each_kind_of_identity_names_the_part_that_changed(edit, expected, folder, tmp_path):
    copy = shutil.copytree(folder, tmp_path / "copy")
    edit(copy)
    assert changed(load_model(folder).identity(), load_model(copy).identity()) == expected
    assert changed(stored_identity(folder), stored_identity(copy)) == expected
    assert changed(ServedModel(folder).identity(), ServedModel(copy).identity()) == expected


def test_a_setting_that_a_new_version_adds_with_its_default_does_not_count(monkeypatch):
    model = tiny.model()
    before = model.identity()
    kind = type(model.network.transformer.config)
    to_dict = kind.to_dict
    monkeypatch.setattr(kind, "to_dict", lambda config: to_dict(config) | {"new_setting": 7})
    assert model.identity() == before


def test_a_stored_adapter_includes_its_base(folder, tmp_path):
    adapted(folder).save(tmp_path / "adapter")
    before = stored_identity(tmp_path / "adapter")
    other_weights(folder)
    assert changed(before, stored_identity(tmp_path / "adapter")) == {"weights"}


def test_weights_in_several_files_all_count(folder):
    transformer = transformers.AutoModelForCausalLM.from_pretrained(folder)
    transformer.save_pretrained(folder, max_shard_size="20KB")
    (folder / "model.safetensors").unlink(missing_ok=True)
    before = stored_identity(folder)
    last = max(folder.glob("model-*.safetensors"))
    last.write_bytes(last.read_bytes()[:-1] + b"\x01")
    assert changed(before, stored_identity(folder)) == {"weights"}


def test_a_remote_model_names_its_server():
    model = tiny.model()
    remote = ServedModel(model)
    remote.served_as = "vLLM"
    assert remote.identity() == model.identity() | {"server": "vLLM"}
