from collections import defaultdict
from dataclasses import replace

import pytest

from anabranch.coldstart.solutions import is_sound, read_solution
from anabranch.coldstart.stitch import stitch
from anabranch.core import markup
from anabranch.core.grammar import FormatError
from anabranch.core.problem import Problem
from anabranch.core.trace import Trace
from anabranch.grading import grade
from anabranch.grading.verdicts import TraceGrader
from anabranch.storage.files import read_lines

EIGHTEEN = Problem("0", "A problem", "18")


@pytest.fixture(scope="module")
def grader():
    with TraceGrader() as grader:
        yield grader


def reply(text, finish="stop"):
    return replace(Trace.of_text(text, EIGHTEEN), finish=finish)


def replies(results):
    own = [reply(f"By way {'abcdefg'[way]} it is {n}.\nFinal Answer: {n}") for way, n in enumerate(results)]
    return [(EIGHTEEN, own)]


@pytest.mark.parametrize(
    ("text", "result"),
    [
        ("9 * 2 = 18\n\n**Final Answer:** $18", "18"),
        ("Double 9. The answer is 18.", "18"),
        ("So 9 + 9 = \\boxed{18}.", "18"),
        ("Final Answer: 18", "18"),
        ("Double 10.\n### Final Answer\n20\nI hope this helps!", "20"),
        ("To find the final answer, add.\n#### 20", "20"),
        ("Add them. So she earns $18.", "18"),
        ("She has 10 + 10 = 20 eggs.", "20"),
        ("Add them.\nFinal Answer: She sells 20 eggs at the market each day.", "20"),
    ],
)
def test_a_path_is_the_whole_solution_after_its_thinking(grader, text, result):
    assert read_solution(reply(f"<think>Hmm.</think>\n{text}"), EIGHTEEN, grader) == (text, result, result == "18")


@pytest.mark.parametrize(
    ("reply", "reason"),
    [
        (reply("Add.\nFinal Answer: 18", "length"), "cut short"),
        (reply("<Path>Add.</Path>\nFinal Answer: 18"), "holds tags"),
        (reply("She earns $18 in 2 days."), "no final answer"),
        (reply("It is not 18."), "no final answer"),
        (reply("She earns 9 + 9 = 18 million."), "no final answer"),
        (reply("Add.\nFinal Answer: 18 or 20"), "an unclear result"),
        (reply("Add.\nFinal Answer: [your answer]"), "an unclear result|no final answer"),
    ],
)
def test_a_solution_that_cannot_be_a_path(grader, reply, reason):
    with pytest.raises(FormatError, match=reason):
        read_solution(reply, EIGHTEEN, grader)


@pytest.mark.parametrize(
    ("text", "sound"),
    [
        ("9 * 2 = 18.\nFinal Answer: 18", True),
        ("She makes 9 * 2 = 18", True),
        ("9 * 2 = 19.\nFinal Answer: 19", False),
        ("**Final Answer:** 18\n\nThat is 9 * 2.", False),
        ("\\boxed{18}", False),
        ("It is hard to say", False),
    ],
)
def test_a_sound_solution_works_before_it_answers_and_is_right(grader, text, sound):
    assert is_sound(text, EIGHTEEN, grader) == sound


def test_a_result_is_read_as_the_grader_reads_it_with_the_problem(grader):
    problem = Problem("0", "What do 3 hens lay in 4 days?", "18")
    assert read_solution(reply("Add.\nFinal Answer: 3 hens lay 20 eggs in 4 days"), problem, grader).result == "20"


def test_problems_that_get_no_demonstration_are_counted(grader):
    kept, report = stitch([*replies([20, 21]), *replies([20, 21, 18]), *replies([])], grader, paths=2)
    assert (kept, report.responses, report.problems) == ([], 5, 3)
    assert report.skipped == {"no right solution": 2, "too few right solutions": 1}


@pytest.mark.parametrize(
    ("results", "ways", "disagree"),
    [
        ([18, 18, 18, 20, 20, 21], "abc", False),
        ([20, 18, 18, 18, 18, 18], "abc", True),
        ([20, 18, 20, 18, 18, 18], "def", False),
        ([20, 21, 20, 21, 18, 17], "def", True),
        (["[your answer]", 20, "20.0", 18, 17, 18, 18], "efg", True),
    ],
)
def test_a_problem_keeps_the_first_block_in_which_the_right_result_is_not_outvoted(grader, results, ways, disagree):
    [(problem, own)] = replies(results)
    [made], report = stitch([(problem, own)], grader, paths=3)
    paths = tuple(own["abcdefg".index(way)].text for way in ways)
    assert markup.parse(made.response) == [(paths, "The best-supported result is 18.", ()), "\nFinal Answer: 18"]
    assert report.disagreeing == disagree


@pytest.mark.parametrize(
    ("results", "expected"),
    [
        ([18, 18, 18, 20], {"abd", "acd", "bcd"}),
        ([18, 20, "20.0", 21], {"abd", "acd"}),
        ([18, 18, 20, 20], {"abc", "abd"}),
    ],
)
def test_joins_are_the_blocks_that_disagree_and_that_the_right_result_leads(grader, results, expected):
    made, report = stitch(replies(results), grader, paths=3, joins=9)
    ways = ["".join(path.split()[2] for path in markup.parse(each.response)[0].paths) for each in made]
    assert sorted(ways) == sorted(expected)
    assert (report.problems, report.usable, report.disagreeing) == (1, 1, 1)
    assert stitch(replies(results), grader, paths=3, joins=1)[0] == made[:1]


def test_problems_with_nothing_for_a_join_to_learn_are_counted(grader):
    given = [*replies([18, 18, 18]), *replies([18, 20, 20]), *replies([18, 20]), *replies([20, 21, 22])]
    kept, report = stitch(given, grader, paths=3, joins=4)
    reasons = ["no wrong solution", "too few right solutions", "too few solutions", "no right solution"]
    assert (kept, report.skipped) == ([], dict.fromkeys(reasons, 1))


def test_real_solutions(grader, real_data):
    groups = defaultdict(list)
    for row in read_lines(real_data / "grading/real_responses.jsonl"):
        if row["kind"] == "gsm8k_gpt3":
            name = row["id"].rpartition("-")[0]
            groups[Problem(name, name, row["gold"], extra=())].append(row)
    given = [(problem, [reply(row["response"]) for row in rows]) for problem, rows in groups.items()]
    kept, report = stitch(given, grader, paths=2)
    solvable = sum(len(rows) > 1 and any(row["correct"] for row in rows) for rows in groups.values())
    assert 0.95 * solvable <= report.usable <= solvable
    assert all(grade(each.response, each.answer).verdict == "correct" for each in kept)
