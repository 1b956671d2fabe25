"""A GRPO trainer on four problems that have no gold."""

import tiny
from anabranch import EngineSettings, Problem
from anabranch.grading.verdicts import TraceGrader
from anabranch.training.rl.grpo import Grpo
from anabranch.training.rl.rollouts import usable_prompts
from anabranch.training.samplers import Samplers
from anabranch.training.settings import GrpoStage


def sevens(trace, problem):
    return trace.text.count("7") / trace.total_tokens


def grpo(model, sampling=None, **settings):
    defaults = {"name": "rl", "kind": "grpo", "data": "-", "lr": 1e-3, "steps": 20, "batch": 4, "samples": 4}
    stage = GrpoStage(**defaults | {"reward": sevens, "keep_rollouts": 99} | settings)
    sampling = model.sampling.replace(**{"max_tokens": 48} | (sampling or {}))
    problems = [Problem(each.id, each.text) for each in tiny.problems(4)]
    prompts = usable_prompts(model.tokenizer, model.context, stage, problems, tiny.BARE, sampling)
    return Grpo(model, stage, prompts, Samplers(EngineSettings(pool_tokens=5000)), TraceGrader())
