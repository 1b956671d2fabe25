"""Folders like those that runs and evaluations write, with made-up responses and without a model."""

import base64
import html
import json
import re

import numpy as np
import tomli_w

from anabranch.core.grammar import ALL_TAGS, PLAN, Grammar
from anabranch.core.markup import ALL_TAGS_PATTERN, Block, render
from anabranch.core.parser import parse_ids
from anabranch.core.settings import Sampling
from anabranch.core.structure import Structure
from anabranch.core.trace import Trace
from anabranch.evaluation.scores import score
from anabranch.storage import files
from anabranch.storage.run_folder import RunFolder, evaluation_name

GRAMMAR = Grammar(tags=(1, 2, 3, 4, 5, 6), ends=(0,), newline=(7,))
PLANNING = Grammar(tags=(*GRAMMAR.tags, 10, 11, 12), ends=(0,), newline=(7,))
SAMPLING = Sampling()
BRANCHING = render(["Let $x^2 = 4$.", Block(("one way", "another way"), "they agree"), "Final Answer: 2"])
HOSTILE = "</script></template><script>window.hacked=1</script><img src=x onerror=window.hacked=1>\x1b[31m"


def trace(problem, sample=0, text=BRANCHING, verdict="correct", data="sums", problem_text=None, **changes):
    """Each tag is a token, and so is each stretch of text between two."""
    grammar = PLANNING if PLAN in text else GRAMMAR
    tags = dict(zip(ALL_TAGS, grammar.tags, strict=False))
    ids = [tags.get(piece, 9) for piece in ALL_TAGS_PATTERN.split(text) if piece]
    values = {"id": str(problem), "problem": problem_text or f"problem {problem}", "answer": verdict and "2"}
    values |= {"finish": "stop"}
    return Trace(
        **values | changes,
        sample=sample,
        text=text,
        verdict=verdict,
        benchmark=data,
        ids=ids,
        logprobs=[0.0] * len(ids),
        prompt_ids=[9],
        sampling=SAMPLING,
        grammar=grammar,
        graph=Structure.of(record for _, record in parse_ids(grammar, ids, has_item_copies=grammar is GRAMMAR)),
    )


def solving(solved, problems=10, samples=2, **changes):
    """Traces that are right on the problems in `solved`, and wrong on the rest."""
    return [
        trace(problem, sample, verdict="correct" if problem in solved else "wrong", **changes)
        for problem in range(problems)
        for sample in range(samples)
    ]


def evaluation(folder, traces, weights="abc", grader=None, reward="mine", **sampling):
    header = {"version": 1, "model": weights, "prompt": {}, "sampling": sampling}
    functions = {"grader": grader, "reward": any(each.reward is not None for each in traces) and reward}
    files.write_json(folder / "evaluation.json", header | {key: own for key, own in functions.items() if own})
    files.write_lines(folder / "traces.jsonl", (each.to_row() for each in traces))
    names = dict.fromkeys(each.benchmark for each in traces)
    rows = [score(name, [each for each in traces if each.benchmark == name]).to_row() for name in names]
    files.write_json(folder / "results.json", rows)
    return folder


def step(stage, kind, number):
    row = {"stage": stage, "kind": kind, "step": number, "loss": 1 / number, "grad_norm": 1.0, "time_step": 2.0}
    if kind == "offline":
        return row | {"g_positive": 0.8, "g_negative": 0.4, "total_tokens": 50}
    shares = dict.fromkeys(("reward", "accuracy", "parallel_ratio", "block_position"), number % 7 / 7)
    lengths = {"total_tokens": 60, "critical_tokens": 40}
    return row | shares | lengths | {"logprob_gap": 1e-6, "kl": None} if kind == "grpo" else row


def run(folder, evaluations, kinds=None, steps=12, seed=0, lr=1e-6, description="", rewards=None, **sampling):
    """`evaluations` maps stages to traces, and `kinds` maps the recipe's stages, all finished, to their kinds.

    As in a run of 0.1.0, only `run.json` names the `rewards`.
    """
    kinds = kinds or {"cold": "sft", "rl": "grpo"}
    stages = [{"name": name, "kind": kind, "steps": steps, "lr": lr} for name, kind in kinds.items()]
    model = {"name": "/home/someone/start", "join": "merge"}
    noted = {name: {"reward": (rewards or {}).get(name, "mine")} for name in ("base", *kinds)}
    files.write_json(folder / "run.json", {"version": 1, "evaluations": noted, "stages": noted})
    recipe = {"description": description, "seed": seed, "model": model, "stage": stages}
    (folder / "recipe.toml").write_text(tomli_w.dumps(recipe))
    rows = (step(name, kind, number) for name, kind in kinds.items() for number in range(1, steps + 1))
    files.write_lines(folder / "metrics.jsonl", rows)
    for name in kinds:
        (folder / "stages" / name).mkdir(parents=True)
    results = []
    for name, traces in evaluations.items():
        own = evaluation(folder / "evals" / name, traces, f"{folder} {name}", reward=None, seed=seed, **sampling)
        results += [{"stage": name, **row} for row in files.read_json(own / "results.json")]
    files.write_json(folder / "results.json", results)
    return folder


def evaluate_along(run, stage, evaluations, kept_step=None):
    """Add the rows that `eval_every` writes. `evaluations` maps steps to traces of one benchmark."""
    rows = files.read_json(run / "results.json")
    for row in rows:
        if kept_step and row["stage"] == stage:
            row["kept_step"] = kept_step
    for number, traces in evaluations.items():
        RunFolder(run).note("evaluations", evaluation_name(stage, number), RunFolder(run).noted("stages", stage))
        rows.append({"stage": stage, "step": number, **score(traces[0].benchmark, traces).to_row()})
    files.write_json(run / "results.json", rows)
    return run


def rewarded(rewards, **changes):
    """A trace without a verdict for each of the rewards."""
    return [trace(problem, verdict=None, reward=reward, **changes) for problem, reward in enumerate(rewards)]


def body(page):
    return page.read_text().partition("<body>")[2].partition("<script>")[0]


def charts(page):
    def unpacked(each):
        return np.frombuffer(base64.b64decode(each["bdata"]), each["dtype"]).tolist() if "bdata" in each else each

    found = re.findall('aria-label="([^"]*)" data-figure="([^"]*)"', body(page))
    return {html.unescape(title): json.loads(html.unescape(figure), object_hook=unpacked) for title, figure in found}
