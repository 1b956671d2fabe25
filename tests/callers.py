"""Models that call tools: a tiny one that is taught to, and any one that is made to follow a script."""

import random
import time
from contextlib import contextmanager
from functools import cache
from unittest import mock

import pytest

import anabranch
import forked
import tiny
from anabranch import AnabranchError, Prompt
from anabranch.core.grammar import CALL_TAGS, TAGS
from anabranch.engine.model_runner import ModelRunner
from anabranch.model.loading import load_tokenizer

SMOLLM2, SMOLLM3 = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM3-3B"
PROBLEMS = [{"problem": f"q{number}", "answer": "7"} for number in range(6)]


def look(n: int) -> int:
    """Look a digit up.

    Args:
        n: The digit.
    """
    time.sleep(random.SystemRandom().random() / 200)
    return n * 7 % 10


def varied(trace, problem):
    return sum(trace.ids) % 5


def is_even(trace, problem):
    return sum(trace.ids) % 2 == 0


def demonstrations():
    rng = random.Random(0)

    def calls(count):
        digits = rng.choices(range(10), k=count)
        return "".join(f"<Call>look({n})</Call><Result>{n * 7 % 10}</Result>" for n in digits)

    for number in range(200):
        paths = "".join(f"<Path>{calls(rng.randint(1, 2))}</Path>" for _ in range(2))
        block = f"<Parallel>{paths}</Parallel>\n<Summary>{calls(rng.randint(0, 1))}</Summary>"
        yield {"problem": f"q{number % 10}", "response": f"{calls(rng.randint(0, 1))}{block}\nFinal Answer: 7"}


def teach(folder):
    """Return the folder of a model that calls `look` in its main chain, its paths and its summary."""
    recipe = {
        "tools": [look],
        "model": {
            "scratch": {"layers": 1, "width": 32, "heads": 2, "vocabulary": 275},
            "prompt": {"template": "{problem}", "describe_tools": False},
        },
        "sampling": {"max_tokens": 160, "max_blocks": 1},
        "stage": [{"kind": "sft", "data": list(demonstrations()), "steps": 150, "batch": 8, "lr": 1e-2}],
    }
    with forked.without_reports():
        taught = anabranch.run(recipe, out=folder / "run").model
    anabranch.load_model(taught).save(folder / "caller")
    return folder / "caller"


@cache
def with_tokenizer_of(name, tags=()):
    """Random weights behind a published tokenizer and chat template."""
    try:
        words = load_tokenizer(name).hf
    except AnabranchError as error:
        pytest.skip(f"{name} cannot be fetched: {error}")
    made = tiny.model(words=words, tags=False, num_hidden_layers=1, max_position_embeddings=4096)
    made.add_tags(tags)
    made.prompt = Prompt(template="as-is", chat_arguments={"enable_thinking": False})
    made.sampling = made.sampling.replace(max_tokens=600, fork="model" if set(TAGS) <= set(tags) else "never")
    return made


def with_tags():
    return with_tokenizer_of(SMOLLM2, TAGS + CALL_TAGS)


def with_template():
    return with_tokenizer_of(SMOLLM3, TAGS)


@contextmanager
def writing(model, trunk, *paths):
    """Inside the block, the model writes these texts and then ends. A function in place of one gets the prompt."""
    tokenizer, scripts = model.tokenizer, {}

    def run(runner, batch, slots):
        tokens = []
        for sequence, branch in batch.branches:
            if branch not in scripts:
                text = (trunk, *paths)[branch.path]
                text = text(tokenizer.decode_verbatim(sequence.request.prompt_ids)) if callable(text) else text
                scripts[branch] = iter(tokenizer.encode(text))
            token = next(scripts[branch], tokenizer.grammar.ends[0])
            assert tokenizer.grammar.needs.get(token, -1) & branch.upcoming.allowed, "the script breaks a ban"
            tokens.append((token, -1.0))
        return tokens

    with mock.patch.object(ModelRunner, "run", run):
        yield
