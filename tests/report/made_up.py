"""Folders like those that runs and evaluations write, with made-up responses and without a model."""

import json
import re

import tomli_w

from anabranch.core.grammar import TAGS, Grammar
from anabranch.core.markup import TAG_PATTERN, Block, render
from anabranch.core.parser import parse_ids
from anabranch.core.settings import Sampling
from anabranch.core.structure import Structure
from anabranch.core.trace import Trace
from anabranch.evaluation.scores import score
from anabranch.storage import files

GRAMMAR = Grammar(tags=(1, 2, 3, 4, 5, 6), ends=(0,), newline=(7,))
SAMPLING = Sampling()
BRANCHING = render(["Let $x^2 = 4$.", Block(("one way", "another way"), "they agree"), "Final Answer: 2"])
HOSTILE = "</script></template><script>window.hacked=1</script><img src=x onerror=window.hacked=1>\x1b[31m"


def trace(problem, sample=0, text=BRANCHING, verdict="correct", data="sums", **changes):
    """Each tag is a token, and so is each stretch of text between two."""
    ids = [1 + TAGS.index(piece) if piece in TAGS else 9 for piece in TAG_PATTERN.split(text) if piece]
    values = {"id": str(problem), "problem": f"problem {problem}", "answer": verdict and "2", "finish": "stop"}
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
        grammar=GRAMMAR,
        graph=Structure.of(record for _, record in parse_ids(GRAMMAR, ids, has_item_copies=True)),
    )


def solving(solved, problems=10, samples=2, **changes):
    """Traces that are right on the problems in `solved`, and wrong on the rest."""
    return [
        trace(problem, sample, verdict="correct" if problem in solved else "wrong", **changes)
        for problem in range(problems)
        for sample in range(samples)
    ]


def evaluation(folder, traces, weights="abc", grader=None, **sampling):
    header = {"version": 1, "model": weights, "prompt": {}, "sampling": sampling}
    files.write_json(folder / "evaluation.json", header | {"grader": grader} if grader else header)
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


def run(folder, evaluations, kinds=None, steps=12, seed=0, lr=1e-6, description="", **sampling):
    """`evaluations` maps stages to traces, and `kinds` maps the recipe's stages, all finished, to their kinds."""
    kinds = kinds or {"cold": "sft", "rl": "grpo"}
    stages = [{"name": name, "kind": kind, "steps": steps, "lr": lr} for name, kind in kinds.items()]
    model = {"name": "/home/someone/start", "join": "merge"}
    files.write_json(folder / "run.json", {"version": 1})
    recipe = {"description": description, "seed": seed, "model": model, "stage": stages}
    (folder / "recipe.toml").write_text(tomli_w.dumps(recipe))
    rows = (step(name, kind, number) for name, kind in kinds.items() for number in range(1, steps + 1))
    files.write_lines(folder / "metrics.jsonl", rows)
    for name in kinds:
        (folder / "stages" / name).mkdir(parents=True)
    results = []
    for name, traces in evaluations.items():
        own = evaluation(folder / "evals" / name, traces, f"{folder} {name}", seed=seed, **sampling)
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
        rows.append({"stage": stage, "step": number, **score(traces[0].benchmark, traces).to_row()})
    files.write_json(run / "results.json", rows)
    return run


def rewarded(rewards, **changes):
    """A trace without a verdict for each of the rewards."""
    return [trace(problem, verdict=None, reward=reward, **changes) for problem, reward in enumerate(rewards)]


def body(page):
    return page.read_text().partition("<body>")[2].partition("<script>")[0]


def charts(page):
    found = re.findall(r"""aria-label="([^"]*)" data-figure='([^']*)'""", body(page))
    return {title: json.loads(figure) for title, figure in found}
