"""Countdown: reach a target with some numbers, each used once. Many answers are right, so no gold can grade it.

python examples/countdown/task.py    # writes three files of data beside this one
anabranch run examples/countdown/countdown.toml
"""

import ast
import json
import operator
import random
import re
from itertools import combinations_with_replacement, product
from pathlib import Path

OPERATORS = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv}


def value_of(expression):
    """The value of plain arithmetic, or None. A model wrote it, so it must not go to `eval`."""

    def value(node):
        if isinstance(node, ast.Constant):
            return int(node.value)
        return OPERATORS[type(node.op)](value(node.left), value(node.right))

    try:
        return value(ast.parse(expression, mode="eval").body)
    except (ArithmeticError, AttributeError, KeyError, SyntaxError, TypeError, ValueError):
        return None


def solves(trace, problem):
    """The grader. `problem.extra` has the row's columns, and `trace.extracted` the answer that the response marks."""
    expression = trace.extracted or ""
    used = sorted(map(int, re.findall(r"\d+", expression)))
    return used == sorted(problem.extra["numbers"]) and value_of(expression) == problem.extra["target"]


def expressions(a, b, c):
    """Only sums and differences, which a tiny model can learn to work out in minutes."""
    return sorted({f"{a}{first}{b}{second}{c}" for first, second in product("+-", repeat=2)})


def demonstration(numbers, target, rng):
    """It plans two tries at random, and works each out in a path. It shows how to try, but not what to try."""
    tries = rng.sample(expressions(*numbers), 2)
    hits = [each for each in tries if value_of(each) == target]
    paths = "".join(f"<Path>={value_of(each)} {'yes' if each in hits else 'no'}</Path>" for each in tries)
    block = f"<Parallel><Plan>{'<Next>'.join(tries)}</Plan>{paths}</Parallel>"
    answer = hits[0] if hits else "none"
    return f"{block}\n<Summary>{answer}</Summary>\nFinal Answer: {answer}"


def write_data(folder):
    rng, rows = random.Random(0), []
    for numbers in combinations_with_replacement(range(9, 0, -1), 3):
        for target in sorted({value_of(each) for each in expressions(*numbers)} & set(range(1, 100))):
            problem = f"Make {target} from {' '.join(map(str, numbers))}"
            rows.append({"problem": problem, "numbers": numbers, "target": target})
    rng.shuffle(rows)
    train = [row | {"response": demonstration(row["numbers"], row["target"], rng)} for row in rows[100:] * 32]
    for name, own in {"validation": rows[:100], "train": rows[100:], "demonstrations": train}.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in own))


if __name__ == "__main__":
    write_data(Path(__file__).parent)
