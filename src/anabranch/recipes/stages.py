"""Makes a stage's trainer in two halves: all that can be checked before the run, and the rest in its turn."""

from collections.abc import Callable, Iterable

from anabranch import offline
from anabranch.data import load_problems, stream_demonstrations
from anabranch.data.reader import fingerprint
from anabranch.errors import AnabranchError
from anabranch.grading import Grader
from anabranch.model.codec import Codec
from anabranch.model.model import Model
from anabranch.offline.sampling import sample_into
from anabranch.problem import Problem
from anabranch.progress import log
from anabranch.recipes.folder import RunFolder
from anabranch.recipes.inputs import Inputs
from anabranch.recipes.recipe import Recipe
from anabranch.sampling.sampler import Sampler, check_context, check_sampling
from anabranch.training.corpus import Corpus
from anabranch.training.grpo import Grpo, usable_prompts
from anabranch.training.offline import Offline
from anabranch.training.settings import AnyStage, GrpoStage, OfflineStage, SftStage
from anabranch.training.sft import Sft
from anabranch.training.spool import Spool
from anabranch.training.step import Trainer

MakeTrainer = Callable[[Sampler, Grader], Trainer]


def prepare(
    stage: AnyStage, recipe: Recipe, inputs: Inputs, model: Model, codec: Codec, folder: RunFolder
) -> MakeTrainer:
    """`codec` is the model's as it will be when the stage comes."""
    prompt, sampling = recipe.prompt_of(stage), recipe.sampling_of(stage)
    if isinstance(stage, GrpoStage):
        whole = sampling.replace(top_k=0, top_p=1.0)
        prompts = usable_prompts(codec, model.context, stage, inputs.problems[stage.name], prompt, whole)
        return lambda sampler, grader: Grpo(model, stage, prompts, sampler, grader)

    limits = [model.context, stage.max_length, stage.pack_tokens if isinstance(stage, SftStage) else None]
    corpus = Corpus(stage.name, codec, prompt, sampling, min(filter(None, limits)), folder.path)
    if isinstance(stage, SftStage):
        demonstrations = corpus.demonstrations(inputs.rows(stage))
        return lambda *_: Sft(model, stage, demonstrations, stage.pack_tokens)

    def read(rows: Iterable[Problem]) -> Spool:
        return corpus.rewarded(rows, only_positives=stage.loss == "rejection")

    train = Sft if stage.loss == "rejection" else Offline
    if stage.name not in inputs.problems:
        responses = read(inputs.rows(stage))
        return lambda *_: train(model, stage, responses)
    problems = inputs.problems[stage.name]
    check_sampling(codec.grammar, sampling)
    for problem in problems:
        check_context(model.context, problem, codec.encode_prompt(problem, prompt), sampling)
    return lambda sampler, _: train(model, stage, read(_collect(stage, problems, model, sampler, folder)))


def _collect(
    stage: OfflineStage, problems: list[Problem], model: Model, sampler: Sampler, folder: RunFolder
) -> Iterable[Problem]:
    """The four steps, in a folder named after all that decides the samples, and nothing that decides only training."""
    prompt, sampling = model.prompt, model.sampling
    asked = [(problem.id, problem.text, problem.answer, problem.messages) for problem in problems]
    decisive = (
        model.fingerprint(),
        prompt.identity(),
        sampling.identity(),
        asked,
        stage.name,
        stage.pilot,
        stage.min_mean_tokens,
        stage.samples,
    )
    work = folder.offline(fingerprint(repr(decisive)).hex()[:12])

    def report(step: str, tally: offline.Tally) -> None:
        log.info(f"{step}: {tally}")
        if not tally.kept:
            raise AnabranchError(f"Stage {stage.name} has nothing left after `{step}`. Its files are in {work}.")

    def sample(name: str, problems: list[Problem], samples: int, step: int) -> offline.Tally:
        return sample_into(
            work / name, model, sampler, problems, prompt, sampling, samples, stage=stage.name, step=step
        )

    if stage.pilot:
        report("pilot", sample("pilot.jsonl", problems, stage.pilot, 1))
        report(
            "select",
            offline.select(work / "pilot.jsonl", out=work / "hard.jsonl", min_mean_tokens=stage.min_mean_tokens),
        )
        hard = {problem.text for problem in load_problems(work / "hard.jsonl")}
        problems = [problem for problem in problems if problem.text in hard]
    report("sample", sample("samples.jsonl", problems, stage.samples, 0))
    sampler.release()
    report("verify", offline.verify(work / "samples.jsonl", out=work / "verified.jsonl", settings=stage.verify))
    kept = work / "kept.jsonl"
    report(
        "filter",
        offline.filter_traces(work / "verified.jsonl", out=kept, max_positive_tokens=stage.max_positive_tokens),
    )
    return stream_demonstrations(kept)
