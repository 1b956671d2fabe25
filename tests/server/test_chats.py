"""What the model is shown for a chat."""

import string

import pytest
import serving
import torch
from serving import ask, chat, prefilled

import tiny
from anabranch import EngineSettings, Prompt, Sampling, Server, ServerSettings

TEMPLATE = (
    "{% for m in messages %}<|start|>{{ m.role }}:{{ m.content | trim }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant{{ mood + '' }}{{ notes | join }}:"
    "{% if thinking %}<think>\n{% endif %}{% endif %}"
)
ASKED = "<|start|>user:Do 1+2<|end|>"
BLOCK = "<Parallel><Path>1</Path><Path>2</Path></Parallel>\n<Summary>3</Summary>"


@pytest.fixture(scope="module")
def model():
    words = tiny.tokenizer(string.printable.replace("?", ""))
    words.add_tokens(["<|start|>"], special_tokens=True)
    words.chat_template = TEMPLATE
    made = tiny.model(words=words, num_hidden_layers=1)
    made.prompt = Prompt(template="Do {problem}", chat_arguments={"mood": "!"})
    made.sampling = Sampling(max_tokens=20)
    return made


@pytest.fixture(scope="module")
def running(model):
    with serving.start(model) as server:
        yield server


@pytest.fixture
def shown(running, monkeypatch):
    """A function from a body to its prompt's ids."""
    engine, requests = running._engine_loop.engine, []
    add = engine.add
    monkeypatch.setattr(engine, "add", lambda request: requests.append(request) or add(request))

    def prompt_ids(body):
        status, answer = ask(running, body | {"max_tokens": 1})
        assert status == 200, answer
        return requests[-1].prompt_ids

    return prompt_ids


@pytest.mark.parametrize("nothing", [{"content": None}, {}, {"content": None, "tool_calls": []}, {"content": []}])
def test_an_assistants_message_without_content_is_empty(model, shown, nothing):
    (question,), silent = chat()["messages"], {"role": "assistant", **nothing}
    text = f"{ASKED}<|start|>assistant:<|end|>{ASKED}<|start|>assistant!:"
    assert shown({"messages": [question, silent, question]}) == model.tokenizer.encode(text)
    assert shown({"messages": [question, silent]}) == shown(chat())


def test_a_requests_template_arguments_go_over_the_servers_for_that_request_only(model, shown):
    for arguments, ending in [({"thinking": True}, "!:<think>\n"), ({"mood": "~", "unused": 1}, "~:"), ({}, "!:")]:
        wanted = model.tokenizer.encode(f"{ASKED}<|start|>assistant{ending}")
        assert shown(chat(chat_template_kwargs=arguments)) == wanted


@pytest.mark.parametrize("arguments", [{"mood": "<|end|>"}, {"notes": ["<|end|>"]}, {"notes": {"<|end|>": 1}}])
def test_text_in_a_template_argument_stays_text(model, shown, arguments):
    ids, tokenizer = shown(chat(chat_template_kwargs=arguments)), model.tokenizer
    assert (tokenizer.decode_verbatim(ids).count("<|end|>"), ids.count(tokenizer.grammar.ends[0])) == (2, 1)


@pytest.mark.parametrize("arguments", [{"mood": 1}, {"notes": 1}, {"messages": []}])
def test_an_argument_that_breaks_the_template_is_the_clients_fault(running, arguments):
    status, answer = ask(running, chat(chat_template_kwargs=arguments))
    assert status == 400 and "chat template" in answer["error"]["message"]


@pytest.mark.parametrize("fields", [{}, {"continue_final_message": True, "add_generation_prompt": False}])
@pytest.mark.parametrize("start", ["So ", f"{BLOCK}\n"])
def test_a_last_message_of_the_assistant_starts_the_response_exactly_as_it_is(model, shown, start, fields):
    assert shown(prefilled(start, **fields)) == shown(chat()) + model.tokenizer.encode(start)


def test_a_prefill_is_continued_and_not_repeated(running):
    _, first = ask(running, chat(temperature=0, fork="never", min_tokens=20))
    whole = first["choices"][0]["message"]["content"]
    _, rest = ask(running, prefilled(whole[:8], temperature=0, fork="never", min_tokens=12, max_tokens=12))
    assert (len(whole), rest["choices"][0]["message"]["content"]) == (20, whole[8:])


def test_a_prefill_opens_no_thinking_tag_twice_and_cannot_end_the_turn(model, shown):
    thinking = {"chat_template_kwargs": {"thinking": True}}
    assert shown(prefilled("<think>\nHm", **thinking)) == shown(chat(**thinking)) + model.tokenizer.encode("Hm")
    assert shown(prefilled("a<|end|>")).count(model.tokenizer.grammar.ends[0]) == 1


@pytest.mark.parametrize("fields", [{"continue_final_message": False}, {"add_generation_prompt": True}])
def test_a_client_can_ask_for_a_new_turn_after_the_assistants(model, shown, fields):
    wanted = model.tokenizer.encode(f"{ASKED}<|start|>assistant:a<|end|><|start|>assistant!:")
    assert shown(prefilled("a", **fields)) == wanted


@pytest.mark.parametrize(
    ("prompt", "said"),
    [
        ("parallel", "The 'parallel' instruction is added to each user message: 'Work through the problem"),
        (None, "The instruction is added to each user message: 'Do {problem}'. --prompt as-is removes it."),
        ("as-is", "No instruction is added"),
        (Prompt(template="as-is", system="Be brief"), "no system message gets this one: 'Be brief'"),
    ],
)
def test_the_server_says_at_its_start_what_it_adds_to_messages(model, caplog, prompt, said):
    server = Server(model, ServerSettings(port=0), prompt=prompt, engine=EngineSettings(kernel="plain", pool_tokens=99))
    server._engine_loop.stop()
    server.run()
    assert said in caplog.text


def test_the_fingerprint_follows_the_weights_the_precision_and_the_prompt():
    def fingerprint(prompt="{problem}", **changes):
        made = tiny.model(num_hidden_layers=1, **changes)
        made.prompt = Prompt(template=prompt)
        with serving.start(made) as server:
            return ask(server, path="/v1/models")[1]["data"][0]["fingerprint"]

    others = [fingerprint(seed=1), fingerprint("1 {problem}"), fingerprint(precision=torch.bfloat16)]
    assert fingerprint() == fingerprint() not in others
