"""What the tests of remote sampling share."""

import torch

import tiny
from anabranch.clients.remote_sampler import RemoteSampler
from anabranch.core import scoring
from anabranch.core.settings import Remote
from anabranch.training.packing import pack


def branching_model(**changes):
    model = tiny.model(**{"num_hidden_layers": 1} | changes)
    model.sampling = model.sampling.replace(join="reencode", max_tokens=40)
    return model


def connect(model, *servers, training=False, **settings):
    settings = {"urls": [server.url for server in servers], "backoff": 0, "retries": 2, "concurrency": 4} | settings
    return RemoteSampler(model, Remote.parse(settings), training=training)


def sample(sampler, requests):
    traces = dict(sampler.sample(requests))
    return [traces[request] for request in requests]


@torch.no_grad()
def score(model, examples):
    batch, targets = pack(examples, model.network.device)
    return model.network(batch, targets, model.bans).split([len(example.labels) for example in examples])


def gap(model, traces, as_example=scoring.as_sampled):
    """The largest difference from the trainer. Scoring also proves the traces well formed, and no token banned."""
    differences = [score(model, [as_example(trace)])[0] - tiny.sampled_logprobs(trace) for trace in traces]
    return torch.cat(differences).abs().max().item()
