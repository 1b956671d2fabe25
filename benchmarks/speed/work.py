"""The work that every side does, and how a side takes its turns."""

import json
import os
import resource
import sys
import time
import zlib
from itertools import repeat
from typing import NamedTuple

LR = 1e-6
_MOST_ROUNDS = 50
_OTHER_MODELS = {"OLMo": "allenai/OLMo-2-0425-1B-Instruct", "SmolLM3": "HuggingFaceTB/SmolLM3-3B"}


class Work(NamedTuple):
    problems: int
    lengths: list[int]
    """Of the samples of each problem. Every side makes exactly these many tokens, unless the text is `natural`."""
    prompt_tokens: int | None = None
    """Cut bare problems to this length. By default they stand under the parallel prompt, at about 280 tokens."""
    size: str = "135M"
    precision: str = "fp32"
    lora_rank: int | None = None
    natural: bool = False
    """Each round has new problems, under the baseline prompt, and a response may end before its length."""

    @property
    def model(self):
        return _OTHER_MODELS.get(self.size, f"HuggingFaceTB/SmolLM2-{self.size}-Instruct")

    @property
    def dtype(self):
        import torch

        return {"fp32": torch.float32, "bf16": torch.bfloat16}[self.precision]

    @property
    def tokens(self):
        return self.problems * sum(self.lengths)


def prompts_of(work, data):
    """As text with the chat template in it, and as ids."""
    from anabranch import Prompt
    from anabranch.data import Data, load_problems
    from anabranch.model.loading import load_tokenizer

    tokenizer = load_tokenizer(work.model)
    problems = load_problems(Data(source=data, limit=100 + work.problems), purpose="train")
    if work.prompt_tokens:
        whole = (tokenizer.encode(problem.text) for problem in problems)
        prompts = [ids[: work.prompt_tokens] for ids in whole if len(ids) >= work.prompt_tokens]
    else:
        prompt = Prompt(template="baseline") if work.natural else Prompt()
        prompts = [tokenizer.encode_prompt(problem, prompt) for problem in problems]
    return [tokenizer.hf.decode(ids) for ids in prompts[: work.problems]], prompts[: work.problems]


def rounds_of(work, data):
    """The prompts of each round, as ids."""
    if not work.natural:
        return repeat(prompts_of(work, data)[1])
    prompts = prompts_of(work._replace(problems=_MOST_ROUNDS * work.problems), data)[1]
    return (prompts[start : start + work.problems] for start in range(0, len(prompts), work.problems))


def reward_of(ids):
    """It depends on the sampled ids alone, so that every group has a signal and nothing is skipped."""
    return zlib.crc32(repr(list(ids)).encode()) / 2**32


class Turns:
    """A side's end of the talk with the driver. Whatever else the side prints goes to standard error."""

    def __init__(self):
        self._reports = os.fdopen(os.dup(1), "w")
        os.dup2(2, 1)
        self._started, self._notes = time.perf_counter(), {}

    def wait(self):
        """Report on the round that has just ended, and return when the next one may start."""
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        report = {"seconds": time.perf_counter() - self._started, "peak_gb": peak / 1e9, **self._notes}
        print(json.dumps(report), file=self._reports, flush=True)
        if not sys.stdin.readline():
            sys.exit()
        self._started = time.perf_counter()

    def mark(self, name):
        self.note(name, time.perf_counter() - self._started)

    def note(self, name, value):
        self._notes[name] = value

    def repeat(self, action):
        while True:
            self.wait()
            action()
