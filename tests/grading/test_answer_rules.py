import random
import re
from fractions import Fraction
from pathlib import Path

import pytest

from anabranch.grading import canonical, extract, gold_fault, grade
from anabranch.grading.arithmetic import evaluate
from anabranch.grading.rules import matches


def cases(name):
    lines = Path(__file__).with_name(name).read_text(encoding="utf-8").splitlines()
    return [re.split(" (==|!=) ", line.replace("⏎", "\n")) for line in lines if re.search(" (==|!=) ", line)]


CASES = cases("answer_cases.txt")


@pytest.mark.parametrize(("response", "relation", "gold"), cases("response_cases.txt"))
def test_whole_responses(response, relation, gold):
    problem, _, response = response.rpartition(" ⇒ ")
    assert (grade(response, gold, problem).verdict == "correct") == (relation == "==")


@pytest.mark.parametrize(("answer", "relation", "gold"), CASES)
def test_an_answer_gets_the_same_verdict_under_each_convention(answer, relation, gold):
    assert gold_fault(gold) is None
    for wrapper in ("Final Answer: %s", r"So we get $\boxed{%s}$.", "<answer>%s</answer>"):
        assert grade(wrapper % answer, gold).verdict == ("correct" if relation == "==" else "wrong"), wrapper


@pytest.mark.parametrize("gold", sorted({gold for _, _, gold in CASES}))
def test_every_gold_matches_itself(gold):
    assert grade(f"Final Answer: {gold}", gold).verdict == "correct"


def test_plainly_equal_answers_share_a_key_and_others_do_not():
    families = [
        ["0.5", "1/2", r"\frac12", r"\dfrac{2}{4}", ".50", "½", "x = 0.5"],
        ["1,250", "1250", "1250.0", r"\$1,\!250", "01250", "1250 pens"],
        ["1, 2", "2,1", r"\{1,2\}"],
        ["(1,2)", r"\left( 1, 2 \right)", "x=1, y=2"],
        ["(2,1)"],
        ["(1,2]"],
        [r"2\sqrt3", r"2 \sqrt{3}", "2*sqrt(3)", "2√3"],
        [r"\text{(C)}", "C"],
        [r"\text{East}", "east"],
        ["40_9", "40_{9}"],
        ["40", r"40^\circ"],
        ["-40", "−40"],
        ["9^{9^{9^{9}}}"],
    ]
    keys = [{canonical(answer) for answer in family} for family in families]
    assert [family for family in keys if len(family) > 1] == []
    assert len(set.union(*keys)) == len(families)


@pytest.mark.parametrize(
    ("gold", "reason"),
    [
        ("", "empty"),
        (" \n", "empty"),
        ("$$", "empty"),
        (r"\text{}", "empty"),
        ("?", "no value"),
        ("NaN", "missing"),
        ("None", "missing"),
        ("#DIV/0!", "missing"),
        (r"\frac{1}{2", "braces"),
        ("(1, 2", "brackets"),
        ("\frac{1}{2}", "control character"),
        ("5\text{ cm}", "control character"),
        ("word " * 300, "characters"),
    ],
    ids=range(13),
)
def test_an_unreadable_gold_is_named_and_rewards_nothing(gold, reason):
    assert reason in gold_fault(gold)
    assert grade(f"Final Answer: {gold}", gold).verdict != "correct"


def test_integers_of_any_length_compare_exactly():
    digits = "7" * 10_000
    assert grade(f"#### {digits}", digits).verdict == "correct"
    assert grade(f"#### {digits}1", f"{digits}2").verdict == "wrong"


def test_arithmetic_is_exact_or_close_or_declines():
    assert evaluate(r"-2^{2}+\frac{1}{2}\cdot 3") == Fraction(-5, 2)
    assert evaluate(r"2\sqrt{2}") == pytest.approx(8**0.5)
    for beyond in ("9^{9^{9}}", "x", "1/0", r"\sqrt{-1}", r"(10^{20}+\pi)-10^{20}", "(" * 500 + "1" + ")" * 500, ""):
        assert evaluate(beyond) is None


def test_scrambled_answers_never_raise():
    pieces = sorted({piece for answer, _, _ in CASES for piece in re.findall(r"\\[a-z]+\{?|\w+|.", answer)})
    pieces += [*"(){}[],=<$ 01"] * 10 + ["\n", "\ud800", "\0", "\\boxed{", "<answer>", "</answer>", "Answer:"] * 3
    draw = random.Random(0)
    for _ in range(2000):
        answer, gold = ("".join(draw.choices(pieces, k=draw.randrange(1, 12))) for _ in range(2))
        canonical(answer)
        extract(answer)
        extract(f"Final Answer: {answer}", f"{gold}\nA. {gold}\nB. 1")
        matches(answer, gold, lambda *_: False)
