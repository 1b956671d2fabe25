"""`coldstart` and `check`: from a data set to a file of demonstrations."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, get_args

from anabranch.clients.chat import endpoint_chat, local_chat
from anabranch.coldstart.checks import CheckReport, screen
from anabranch.coldstart.replies import collect
from anabranch.coldstart.stitch import StitchReport, check_stitching, stitch
from anabranch.core.problem import Problem
from anabranch.core.progress import log
from anabranch.core.settings import EndpointSettings, EngineSettings, Prompt, Sampling, read_template, suggest
from anabranch.core.trace import Trace
from anabranch.core.wording import counted
from anabranch.data import Data, Source, load_demonstrations, load_problems
from anabranch.data.problems import row_of
from anabranch.errors import AnabranchError
from anabranch.evaluation.from_run import RunSettings
from anabranch.functions.calling import Function
from anabranch.grading.verdicts import TraceGrader
from anabranch.storage import outputs

if TYPE_CHECKING:
    from anabranch.model.model import Model

VERSION = 1

Method = Literal["prompt", "stitch"]


@dataclass(frozen=True)
class ColdStart:
    demonstrations: list[Problem]
    report: CheckReport | StitchReport
    failed: dict[str, int]
    """The requests that got no reply, by reason. They are in no rate."""


def coldstart(
    data: Source,
    model: "Model | str | Path",
    out: str | Path,
    *,
    endpoint: str | None = None,
    method: Method = "prompt",
    check_answer: bool = False,
    grader: Function | None = None,
    samples: int | None = None,
    prompt: Prompt | str | None = None,
    sampling: Sampling | None = None,
    requests: EndpointSettings | None = None,
    engine: EngineSettings | None = None,
    device: str = "auto",
    precision: str = "auto",
) -> ColdStart:
    """Ask a teacher, and write the demonstrations to `out`. Calling again resumes from the log beside it.

    With `endpoint`, `model` is the server's name for the teacher. `samples` is by default 1 under `prompt`, and
    twice `sampling.paths` under `stitch`. Naming a `grader` implies `check_answer`.
    """
    data, out, sampling = Data.parse(data), Path(out), sampling or Sampling()
    if method not in get_args(Method):
        raise AnabranchError(f"There is no method '{method}'. {suggest(method, get_args(Method))}")
    stitching = method == "stitch"
    if samples is None:
        samples = 2 * sampling.paths if stitching else 1
    if samples < 1:
        raise AnabranchError(f"samples must be at least 1, not {samples}.")
    if stitching:
        check_stitching(sampling, samples)
        if sampling.given().get("fork", "never") != "never":
            raise AnabranchError(f"Stitching samples ordinary solutions, so fork cannot be '{sampling.fork}'.")
        sampling = sampling.replace(fork="never")
    given = {"template": read_template(prompt, Path())} if isinstance(prompt, str) else (prompt or Prompt()).given()
    prompt = Prompt.parse({"template": "baseline" if stitching else "planned" if sampling.plan else "parallel"} | given)
    outputs.check_output(out, outputs.DEMONSTRATIONS, data.source)
    check_answer = stitching or check_answer or grader is not None
    rules = TraceGrader(grader or (RunSettings(model).grader() if check_answer and not endpoint else "math"))
    data = data.for_function(not rules.needs_gold)
    problems = load_problems(data, purpose="train", need_answer=check_answer and rules.is_maths)
    if check_answer:
        rules.check_golds(problems)
    if endpoint is None:
        from anabranch.model.loading import load_model

        teacher = load_model(model, device=device, precision=precision) if isinstance(model, str | Path) else model
        chat = local_chat(teacher, teacher.prompt_with(prompt), teacher.sampling_with(sampling), engine)
    elif isinstance(model, str):
        chat = endpoint_chat(endpoint, model, prompt, sampling, requests)
    else:
        raise AnabranchError("With an endpoint, the model is the server's name for it, as a string.")
    replies, failed = collect(chat, problems, samples, out.with_name(f"{out.name}.replies"))
    report: CheckReport | StitchReport
    with rules:
        if stitching:
            kept, report = stitch(replies, rules, paths=sampling.paths, seed=sampling.seed)
        else:
            candidates = [(replace(problem, dialogue=None), reply) for problem, own in replies for reply in own]
            kept, report = screen(candidates, rules, need_block=True, check_answer=check_answer, plan=sampling.plan)
    write_demonstrations(out, kept, rules)
    return ColdStart(kept, report, failed)


def check(
    data: Source, *, check_answer: bool = False, grader: Function | None = None, out: str | Path | None = None
) -> CheckReport:
    """Check a data set's responses, and write the usable ones to `out`. One without a block is usable, as in SFT.

    Naming a `grader` implies `check_answer`.
    """
    data, rules, check_answer = Data.parse(data), TraceGrader(grader or "math"), check_answer or grader is not None
    if out is not None:
        outputs.check_output(Path(out), outputs.DEMONSTRATIONS, data.source)
    candidates = [(problem, Trace.of_text(problem.response or "", problem)) for problem in load_demonstrations(data)]
    if check_answer and rules.needs_gold and all(problem.answer is None for problem, _ in candidates):
        raise AnabranchError(f"{data.label}: no row has a gold answer to check. Name one with --answer-column.")
    with rules:
        kept, report = screen(candidates, rules, need_block=False, check_answer=check_answer)
    if out is not None:
        write_demonstrations(Path(out), kept, rules)
    return report


def write_demonstrations(out: Path, demonstrations: Sequence[Problem], grader: TraceGrader) -> None:
    def row(each: Problem) -> dict[str, Any]:
        # An instruction around the problem is dropped, but other turns and tools are a part of what was asked.
        messages = each.messages if len(each.messages or ()) > 1 else None
        tools = {"tools": each.tools} if each.tools else {}
        kept = replace(each, messages=messages, extra=tools if grader.needs_gold else each.extra)
        return {"version": VERSION, **row_of(kept)}

    outputs.DEMONSTRATIONS.write(out, map(row, demonstrations))
    if demonstrations:
        log.info(f"Wrote {counted(len(demonstrations), 'demonstration')} to {out}.")
    else:
        log.warning(f"Nothing was usable, so {out} is empty.")
