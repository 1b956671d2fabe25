"""Tiny random models. Their vocabulary is so small that they open and close blocks by chance."""

import copy
import random
from contextlib import contextmanager
from unittest import mock

import torch
import transformers
from tokenizers import Tokenizer, decoders, models

from anabranch.core.grammar import ALL_TAGS, ALLOW_ALL, TAGS
from anabranch.core.graph import Segment
from anabranch.core.problem import Problem
from anabranch.core.scoring import Example
from anabranch.core.settings import EngineSettings, Prompt, Sampling
from anabranch.engine.engine import Engine
from anabranch.engine.request import requests_for
from anabranch.engine.stream import TokenStream
from anabranch.kernels.plain import PlainAttention
from anabranch.model.model import Model, set_up_model
from anabranch.training import packing
from anabranch.training.learner import Learner

LETTERS = "0123456789+= \n<>/"
FEATURES = [(), ("window", "softcap", "sinks")]
BARE = Prompt(template="{problem}")


def tokenizer(letters=LETTERS, **special):
    vocabulary = {token: i for i, token in enumerate(["?", *letters])}
    core = Tokenizer(models.BPE(vocabulary, [], unk_token="?"))
    core.decoder = decoders.Fuse()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, **{"eos_token": "<|end|>"} | special)


def transformer(kind, vocabulary, seed=0, **changes):
    shape = {
        "vocab_size": vocabulary,
        "hidden_size": 32,
        "intermediate_size": 48,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 8,
        "max_position_embeddings": 1024,
        "initializer_range": 0.2,
        "bos_token_id": None,
        "eos_token_id": None,
        "pad_token_id": None,
    }
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(kind, **shape | changes)
    return transformers.AutoModelForCausalLM.from_config(config)


def model(kind="llama", *, tags=True, plan=False, precision=torch.float32, spare_rows=9, words=None, **changes):
    words = words or tokenizer()
    made = set_up_model(transformer(kind, len(words) + spare_rows, **changes), words, precision)
    if tags:
        made.add_tags(ALL_TAGS if plan else TAGS)
        with torch.no_grad():  # Means of random rows are all alike, which would hide a wrong tag.
            for table in {made.network.transformer.get_input_embeddings().weight, made.network.output.weight}:
                rows = list(made.tokenizer.grammar.tags)
                table[rows] = 0.2 * torch.randn(len(rows), table.shape[1], generator=seeded(1))
            if plan:  # An item is as likely to be followed by another as to be the last.
                made.network.output.weight[rows[-1]] = made.network.output.weight[rows[-2]]
    made.prompt, made.sampling = BARE, Sampling(fork="model" if tags else "never", max_tokens=120)
    if plan:
        made.sampling = made.sampling.replace(plan=True, paths=4, max_tokens=200)
    return made


def seeded(seed):
    return torch.Generator().manual_seed(seed)


def stock(made):
    """The same weights under transformers' own attention and layers."""
    plain = copy.deepcopy(made.network.transformer)
    for module in plain.modules():
        vars(module).pop("forward", None)
    plain.set_attn_implementation("eager" if getattr(plain.config, "attn_logit_softcapping", None) else "sdpa")
    return plain


def moved(made, device, precision):
    there = Model(stock(made).to(device), made.tokenizer.hf, precision)
    there.prompt, there.sampling = made.prompt, made.sampling
    return there


def problems(count, seed=0):
    """They begin alike, as if with an instruction."""
    rng = random.Random(seed)
    texts = ("1+2+3+4+5+6 " + "".join(rng.choices("0123456789+", k=rng.randint(1, 20))) for _ in range(count))
    return [Problem(str(i), text, "7") for i, text in enumerate(texts)]


def requests(made, count=3, samples=3, **sampling):
    return requests_for(made, problems(count), BARE, made.sampling.replace(**sampling), samples)


def sample(made, asked, **engine):
    traces = dict(Engine(made, EngineSettings(**{"pool_tokens": 20_000} | engine)).sample(asked))
    return [traces[request] for request in asked]


def stream(made, asked, **engine):
    """Each request's trace, and the tokens of each step in which it advanced."""
    engine = Engine(made, EngineSettings(**{"pool_tokens": 20_000} | engine))
    streams = {sequence: TokenStream(sequence, made.tokenizer) for sequence in map(engine.add, asked)}
    steps = {sequence: [] for sequence in streams}
    while not all(sequence.finished for sequence in streams):
        for sequence in engine.step():
            steps[sequence].append(streams[sequence].read())
    return [(engine.trace(sequence), own) for sequence, own in steps.items()]


def sampled_logprobs(trace):
    return torch.tensor([logprob for logprob in trace.logprobs if logprob is not None])


def gradient(made):
    flat = torch.cat([parameter.grad.flatten() for parameter in made.network.parameters()])
    made.network.zero_grad()
    return flat


def plain_gradient(made, examples, weights):
    """The gradient of a weighted sum of log-probabilities, with one example at a time under a dense mask."""
    for example, weight in zip(examples, weights, strict=True):
        logprobs = made.network(*packing.pack([example], made.device, PlainAttention), made.bans)
        (weight * logprobs).sum().backward()
    return gradient(made)


@contextmanager
def recorded_gradients():
    """A list that gets the whole gradient of each update, before it is clipped."""
    original, gradients = Learner.update, []

    def update(learner, step):
        shards = learner.model.shards
        parts = [each.grad for each in learner.model.network.parameters() if each.grad is not None]
        gradients.append(torch.cat([(shards.whole(each) if shards else each).flatten() for each in parts]))
        return original(learner, step)

    with mock.patch.object(Learner, "update", update):
        yield gradients


def relative_error(found, expected):
    """An update with no signal has a gradient of zero, and only zero is close to that."""
    return 0.0 if torch.equal(found, expected) else ((found - expected).norm() / expected.norm()).item()


def random_batch(seed, device):
    """Prompts that borrow from each other, with forks and joins under them."""
    rng = random.Random(seed)
    examples = []
    for _ in range(4):
        prefix, body = Segment([5] * rng.randint(0, 300) + [6] * rng.randint(0, 1) * 20), []
        for _ in range(rng.randint(1, 6)):
            parents = rng.sample(body, min(len(body), rng.randint(0, 3))) or [prefix]
            body.append(Segment([1] * rng.choice([0, 1, 30, 128, 300]), parents))
        examples.append(Example("", prefix, body, [0], [1], [ALLOW_ALL], 1.0))
    attend = packing.pack(examples, device)[0].attend
    return attend.slices, attend.keys
