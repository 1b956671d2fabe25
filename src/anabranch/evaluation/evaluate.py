"""`evaluate`: scoring a model on benchmarks."""

import hashlib
from pathlib import Path

from anabranch.clients.opening import open_sampler
from anabranch.core.settings import EngineSettings, Prompt, Sampling
from anabranch.data import Source
from anabranch.errors import AnabranchError
from anabranch.evaluation.runner import Evaluation, run_evaluation
from anabranch.evaluation.settings import EvalSettings
from anabranch.grading.rewards import RewardFunction
from anabranch.model.model import Model


def evaluate(
    model: Model | str | Path,
    *data: Source,
    protocol: str | None = None,
    samples: int | None = None,
    k: int | None = None,
    vote_tokens: int | None = None,
    limit: int | None = None,
    reward: str | RewardFunction | None = None,
    prompt: Prompt | str | None = None,
    sampling: Sampling | None = None,
    engine: EngineSettings | None = None,
    out: str | Path | None = None,
    under: str | Path | None = None,
) -> Evaluation:
    """Score a model on benchmarks. The keywords are those of a recipe's `[eval]`.

    Traces and results are kept in the folder `out`, or in a folder below `under` that is named after the model and
    the settings. Calling again with the same folder resumes.
    """
    given = {"protocol": protocol, "samples": samples, "k": k, "vote_tokens": vote_tokens, "limit": limit}
    settings = EvalSettings.parse(given | {"data": data, "reward": reward})
    benchmarks = settings.load()
    if not benchmarks:
        raise AnabranchError("Name a data set or a protocol to evaluate on.")
    policy, sampler = open_sampler(model, engine)
    sampling = policy.sampling.replace(**settings.sampling_changes | (sampling or Sampling()).given())
    prompt = policy.prompt_with(prompt)
    if out is None and under is not None:
        identity = repr((policy.fingerprint(), prompt.identity(), sampling.identity(), benchmarks)).encode(
            errors="replace"
        )
        out = Path(under) / f"eval-{hashlib.blake2b(identity, digest_size=4).hexdigest()}"
    folder = None if out is None else Path(out)
    return run_evaluation(policy, sampler, benchmarks, settings, prompt, sampling, folder)
