"""`coldstart` and `check`: from a data set to a file of demonstrations."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, get_args

from anabranch.clients.chat import local_chat
from anabranch.clients.thinking import at_endpoint, without_thinking
from anabranch.coldstart.checks import CheckReport, screen
from anabranch.coldstart.guided import guide
from anabranch.coldstart.replies import collect, is_version_1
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
from anabranch.model.settings import Quantize
from anabranch.storage import outputs

if TYPE_CHECKING:
    from anabranch.model.model import Model

VERSION = 1

Method = Literal["prompt", "guided", "stitch"]

_FEW_USABLE = 0.5
# A small teacher follows a worked example far better than a bare form. The problem comes last, so the rest is shared.
_TEACHER_PROMPT = (
    "Solve the problem along two or more paths that go different ways. The paths are written at the same time and "
    "cannot see one another, so do not number them, and do not let one rely on or mention another. Close every tag "
    "that you open, and end with the final answer after </Summary>. Here is a problem, and a reply in the form that "
    "yours must have.\n\n"
    "Problem: A ticket costs $6. Ida buys 3, and Ben buys 5. What do they pay in all?\n\n"
    "<Parallel>\n<Path>\nIda pays 3 * 6 = 18 dollars, and Ben pays 5 * 6 = 30. Together that is 18 + 30 = 48.\n"
    "</Path>\n<Path>\nThey buy 3 + 5 = 8 tickets, which cost 8 * 6 = 48 dollars.\n</Path>\n</Parallel>\n"
    "<Summary>\nAdding the payments and counting the tickets both give 48.\n</Summary>\nFinal Answer: 48\n\n"
    "Now reply in that form to this one.\n\nProblem: {problem}"
)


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
    quantize: Quantize | None = None,
) -> ColdStart:
    """Ask a teacher, and write the demonstrations to `out`. Calling again resumes from the log beside it.

    With `endpoint`, `model` is the server's name for the teacher. `samples` is by default twice
    `sampling.paths` under `stitch`, and else 1. Naming a `grader` implies `check_answer`.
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
    if method == "guided" and sampling.paths < 2:
        raise AnabranchError("The guided method needs at least 2 paths.")
    if method != "prompt" and sampling.given().get("fork", "never") != "never":
        raise AnabranchError(f"The {method} method asks for ordinary replies, so fork cannot be '{sampling.fork}'.")
    asking = sampling if method == "prompt" else sampling.replace(fork="never", plan=False)
    log_path = out.with_name(f"{out.name}.replies")
    has_old_defaults = is_version_1(log_path)
    prompt = _prompt_for(method, prompt, sampling.plan, has_old_defaults)
    outputs.check_output(out, outputs.DEMONSTRATIONS, data.source)
    check_answer = stitching or check_answer or grader is not None
    rules = TraceGrader(grader or (RunSettings(model).grader() if check_answer and not endpoint else "math"))
    data = data.for_function(not rules.needs_gold)
    problems = load_problems(data, purpose="train", need_answer=check_answer and rules.is_maths)
    if check_answer:
        rules.check_golds(problems)
    if endpoint is None:
        from anabranch.model.loading import load_model
        from anabranch.tokenizer.templated import marked

        load = partial(load_model, device=device, precision=precision, quantize=quantize)
        teacher = load(model) if isinstance(model, str | Path) else model
        prompt = teacher.prompt_with(prompt) if has_old_defaults else without_thinking(teacher.prompt_with(prompt))
        problems = problems if method == "guided" else marked(problems, teacher.tokenizer, prompt, data.label)
        chat = local_chat(teacher, prompt, teacher.sampling_with(asking), engine)
    elif quantize:
        raise AnabranchError("At an endpoint, the teacher's precision is the server's to choose.")
    elif isinstance(model, str):
        chat = at_endpoint(endpoint, model, prompt, asking, requests)
    else:
        raise AnabranchError("With an endpoint, the model is the server's name for it, as a string.")
    failed = Counter[str]()
    ask = partial(collect, chat, log_path, failed)
    problems = [replace(problem, dialogue=None) for problem in problems]  # A row's own replies are not to be imitated.
    report: CheckReport | StitchReport
    with rules:
        checked = partial(screen, grader=rules, need_block=True, check_answer=check_answer, plan=sampling.plan)
        if method == "guided":
            candidates, faults = guide(ask, problems, samples, sampling)
            kept, report = checked(candidates, unwritten=faults)
        elif stitching:
            kept, report = stitch(zip(problems, ask(problems, samples), strict=True), rules, paths=sampling.paths)
        else:
            replies = zip(problems, ask(problems, samples), strict=True)
            kept, report = checked([(problem, reply) for problem, own in replies for reply in own])
    write_demonstrations(out, kept, rules)
    if method == "prompt" and report.usable_rate < _FEW_USABLE:
        log.warning("Few replies were usable. With --method guided and another --out, the teacher need not write tags.")
    return ColdStart(kept, report, dict(failed.most_common()))


def _prompt_for(method: Method, prompt: Prompt | str | None, plan: bool, has_old_defaults: bool) -> Prompt:
    given = {"template": read_template(prompt, Path())} if isinstance(prompt, str) else (prompt or Prompt()).given()
    if method == "guided" and "template" in given:
        raise AnabranchError("The guided method writes its own questions, so it takes no prompt.")
    for_blocks = "planned" if plan else "parallel" if has_old_defaults else _TEACHER_PROMPT
    return Prompt.parse({"template": {"guided": "{problem}", "stitch": "baseline"}.get(method, for_blocks)} | given)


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
