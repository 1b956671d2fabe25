import json
import math
import random
from collections import Counter
from dataclasses import replace

import pytest
import torch

import anabranch
import tiny
from anabranch import AnabranchError, EngineSettings, Problem, Sampling, Trace
from anabranch.cli import display
from anabranch.engine import confidence
from anabranch.engine.request import Request
from anabranch.grading.verdicts import TraceGrader
from anabranch.strategies.driver import StrategyDriver
from anabranch.strategies.interface import StrategyInputs

PROBLEM = Problem("0", "1+2")
ROWS = [{"problem": f"1+{n}", "answer": str(n + 1)} for n in range(3)]
SHORT = Sampling(max_tokens=40)


def decide(strategy, texts, *, samples=None, grader="math", confidences=None, context=5000, asked=None):
    """Sample i answers texts[i]. A prompt is the bytes of its note."""
    inputs = StrategyInputs(
        request=Request(PROBLEM, [1], Sampling(max_tokens=100)),
        samples=samples or len(texts),
        rounds=2,
        grader=TraceGrader(grader),
        context=context,
        prompt_with_note=lambda note: list(note.encode()),
    )
    driver, winner = StrategyDriver(strategy, inputs), None
    while not winner:
        if asked is not None:
            asked.append(driver.wave)
        numbers = [request.sample for request in driver.wave]
        traces = [
            replace(Trace.of_text(texts[i], PROBLEM), sample=i, confidence=confidences and confidences[i])
            for i in numbers
        ]
        winner = driver.advance(traces)
    return winner


def marked(answers):
    return ["No idea." if answer == "-" else f"Final Answer: {answer}" for answer in answers]


@pytest.mark.parametrize(
    ("answers", "winner", "sampled"),
    [
        ("7777" + "1" * 12, 0, 4),
        ("7771" + "7777" + "1" * 8, 0, 8),
        ("1777" + "1777" + "7777" + "1111", 1, 12),
        ("1212" * 4, 0, 16),
        ("2111" + "2", 1, 4),
        ("---3" + "--", 3, 6),
        ("---", 0, 3),
        ("5", 0, 1),
    ],
)
def test_a_vote_stops_once_its_leader_is_safe_and_a_tie_goes_to_the_first(answers, winner, sampled):
    trace = decide("vote", marked(answers))
    assert (trace.sample, trace.decision.winner, len(trace.decision.candidates)) == (winner, winner, sampled)


def test_a_vote_that_stops_early_nearly_always_has_the_winner_of_the_full_one():
    rng, same = random.Random(0), 0
    for _ in range(200):
        answers = rng.choices("1234", [rng.random() ** 3 for _ in range(4)], k=16)
        counts = Counter(answers)
        same += counts[decide("vote", marked(answers)).text[-1]] == max(counts.values())
    assert same >= 194


def test_answers_are_the_same_as_maths_or_else_as_trimmed_text():
    answers = marked(["3", "0.5", "1/2"])
    assert (decide("vote", answers).sample, decide("vote", answers, grader="exact").sample) == (1, 0)
    assert decide("vote", ["red", " blue", "blue\n"], grader=lambda trace, problem: True).sample == 1


def test_confidence_drops_later_samples_under_the_median_of_the_first_and_weighs_the_rest():
    asked = []
    trace = decide("confidence", marked("112111"), confidences=[1, 2, 9, 1.9, 2, 0.5], asked=asked)
    assert [[request.min_confidence for request in wave] for wave in asked] == [[0] * 3, [2] * 3]
    assert [each.stopped for each in trace.decision.candidates] == [False, False, False, True, False, True]
    assert trace.sample == 2


def test_a_tokens_confidence_leaves_out_banned_tokens_and_a_responses_is_its_worst_window():
    logits = torch.tensor([[0.5, 0.25, 0.25, 0]]).log()
    assert confidence.of_tokens(logits) == pytest.approx([5 * math.log(2) / 3])
    so_far = confidence.Confidence(max_tokens=64)
    for branch, value in [("path", 1), ("trunk", 9), ("trunk", 2), ("trunk", 4)]:
        so_far.add(branch, value)
    assert so_far.value == 4
    for value in (4, 2, 9):
        so_far.add("trunk", value)
    assert so_far.value == 3


@pytest.mark.parametrize("context", [5000, 400])
def test_each_round_of_aggregate_reads_four_of_the_last_and_fits_the_context(context):
    texts = [f"{'x' * 100} <{i}> Final Answer: {1 if i < 11 else 2}" for i in range(15)]
    asked = []
    trace = decide("aggregate", texts, samples=5, context=context, asked=asked)
    assert (trace.sample, [len(wave) for wave in asked]) == (11, [5, 5, 5])
    for earlier, wave in zip((range(5), range(5, 10)), asked[1:], strict=True):
        notes = [bytes(request.prompt_ids).decode() for request in wave]
        assert all(sum(f"<{i}>" in note for i in earlier) == 4 and len(note) <= context - 100 for note in notes)
        assert len(set(notes)) > 1 and ("x" * 100 in notes[0]) == (context == 5000)


@pytest.mark.parametrize(("context", "advice"), [(200, "Lower max_tokens"), (120, "Shorten the problem")])
def test_aggregate_says_what_would_make_room_in_the_context(context, advice):
    with pytest.raises(AnabranchError, match=advice):
        decide("aggregate", marked("11"), context=context)


@pytest.fixture(scope="module")
def model():
    return tiny.model(num_hidden_layers=1)


@pytest.mark.parametrize("strategy", ["vote", "confidence", "aggregate"])
def test_generate_returns_one_exact_trace_a_problem_whatever_the_batch(model, strategy, tmp_path):
    options = {"data": ROWS, "samples": 6, "sampling": SHORT}
    traces = anabranch.generate(model, **options, strategy=strategy, out=tmp_path / "out.jsonl")
    alone = anabranch.generate(model, **options, strategy=strategy, engine=EngineSettings(max_responses=1))
    plain = anabranch.generate(model, **options)
    assert list(anabranch.read_traces(tmp_path / "out.jsonl")) == traces
    assert [trace.problem for trace in traces] == [row["problem"] for row in ROWS]
    for number, (trace, other) in enumerate(zip(traces, alone, strict=True)):
        candidates = trace.decision.candidates
        assert [each.text for each in candidates] == [each.text for each in other.decision.candidates]
        assert trace.text == candidates[trace.decision.winner].text == other.text
        for candidate, whole in zip(candidates, plain[6 * number : 6 * number + 6], strict=False):
            assert whole.text.startswith(candidate.text) if candidate.stopped else whole.text == candidate.text
        assert trace.total_tokens == sum(each.total_tokens for each in candidates)
        waves = {each.wave for each in candidates}
        assert trace.critical_tokens == sum(max(c.critical_tokens for c in candidates if c.wave == w) for w in waves)
        torch.testing.assert_close(anabranch.score(model, [trace])[0], tiny.sampled_logprobs(trace), atol=1e-4, rtol=0)


@pytest.mark.parametrize("row", [{"problem": "17+25"}, {"messages": [{"role": "user", "content": "17+25"}]}])
@pytest.mark.parametrize("prompt", ["Do <{problem}>", "as-is"])
def test_aggregate_states_the_problem_again_after_the_attempts(model, row, prompt):
    (trace,) = anabranch.generate(model, data=[row], strategy="aggregate", rounds=1, prompt=prompt, sampling=SHORT)
    first, last = map(model.tokenizer.decode_verbatim, (trace.decision.prompt_ids, trace.prompt_ids))
    before, after = first.split("17+25")
    start, note, end = last.split("17+25")
    assert (start, end) == (before, after) and trace.decision.candidates[0].text.strip() in note


def test_an_unsure_sample_is_dropped_before_its_end(model):
    sampling = Sampling(max_tokens=64, min_tokens=64, fork="never")
    (trace,) = anabranch.generate(model, "1+2", samples=16, strategy="confidence", sampling=sampling)
    lengths = {
        stopped: [c.total_tokens for c in trace.decision.candidates if c.stopped == stopped] for stopped in (0, 1)
    }
    assert set(lengths[0]) == {64} and min(lengths[1]) < 64


def test_an_evaluation_scores_the_answer_resumes_and_is_not_mixed_with_another(model, tmp_path, monkeypatch):
    def evaluate(out, **options):
        return anabranch.evaluate(model, ROWS, **{"samples": 3} | options, sampling=SHORT, out=tmp_path / out)

    first, _ = evaluate("chosen", strategy="aggregate"), evaluate("plain")
    assert (first.average.problems, first.average.responses) == (3, 3)
    assert first.average.total_tokens == pytest.approx(sum(each.decision.total_tokens for each in first.traces) / 3)
    compared = anabranch.compare([tmp_path / "plain", tmp_path / "chosen"], out=tmp_path / "page.html")
    assert compared.scores[1].total_tokens == pytest.approx(first.average.total_tokens)
    assert any("differ in strategy" in warning for warning in compared.warnings)
    monkeypatch.setattr("anabranch.engine.engine.Engine.step", None)
    assert evaluate("chosen", strategy="aggregate").traces == first.traces
    others = [{}, {"strategy": "vote"}, {"strategy": "aggregate", "rounds": 1}, {"strategy": "aggregate", "samples": 4}]
    for out, options in [*(("chosen", other) for other in others), ("plain", {"strategy": "vote"})]:
        with pytest.raises(AnabranchError, match="holds an evaluation with another sampling"):
            evaluate(out, **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"strategy": "best"}, "'vote', 'confidence' or 'aggregate'"),
        ({"strategy": "vote", "k": 2}, "takes no k"),
        ({"strategy": "vote", "rounds": 3}, "only the strategy aggregate"),
    ],
)
def test_settings_that_make_no_sense_are_refused(model, options, message):
    with pytest.raises(AnabranchError, match=message):
        anabranch.evaluate(model, ROWS, samples=4, **options)


def test_the_command_takes_a_strategy_for_a_model_without_tags(cli, tmp_path):
    tiny.model(tags=False).save(tmp_path / "stock")
    flags = ["--model", tmp_path / "stock", "--max-tokens", 9, "--samples", 2, "--json"]
    code, out, _ = cli("generate", "1+2", *flags, "--strategy", "aggregate", "--rounds", 1)
    assert code == 0 and [each["wave"] for each in json.loads(out)["decision"]["candidates"]] == [1, 1, 2, 2]
    assert "--strategy vote" in cli("generate", "1+2", *flags, "--fork", "always")[2]


def test_the_terminal_shows_candidates_side_by_side(capsys):
    display.show_trace(decide("confidence", marked(["[red]1", "2", "2", "3"]), confidences=[2, 4, 4, 1]))
    lines = capsys.readouterr().out.splitlines()
    assert any("candidate 1: [red]1" in line and "candidate 2: 2 (winner)" in line for line in lines)
    assert any("candidate 3: 2" in line and "candidate 4 (stopped)" in line for line in lines)
