"""An advantage of your own, which gives each path credit for its own result.

GRPO gives every token of a response the same advantage, so a wrong path is rewarded whenever its sibling saves the
answer. Here a path's tokens are judged by the number that the path ends on, and all other tokens by the reward.

    anabranch run quickstart
    python examples/path_advantage.py runs/quickstart/stages/cold-start runs/path-advantage

In a recipe, write `advantage = "examples/path_advantage.py:by_path"`.
"""

import re
import sys
from statistics import fmean

import anabranch


def path_rewards(trace):
    """+1 for each path whose last number is the gold answer, and else -1, by the path's block and its number."""
    rewards = {}
    for block_number, block in enumerate(trace.blocks, 1):
        for path_number, text in enumerate(block.paths, 1):
            rewards[block_number, path_number] = 1 if re.findall(r"\d+", text)[-1:] == [trace.answer] else -1
    return rewards


def by_path(traces):
    """It gets the traces of one problem, and returns for each a list with a number for each of its ids."""
    by_trace = [path_rewards(trace) for trace in traces]
    mean_of_paths = fmean([reward for paths in by_trace for reward in paths.values()] or [0])
    mean_of_responses = fmean(trace.reward for trace in traces)
    advantages = []
    for trace, paths in zip(traces, by_trace, strict=True):
        by_id = []
        for role in trace.token_roles:
            if role.part == "path":
                by_id.append(paths[role.block, role.path] - mean_of_paths)
            else:
                by_id.append(trace.reward - mean_of_responses)
        advantages.append(by_id)
    return advantages


def train(start, out, changes=None):
    stage = {"kind": "grpo", "data": "arithmetic:hard", "advantage": by_path, "steps": 20, "batch": 24, "lr": 1e-4}
    evaluation = {"data": ["arithmetic:hard@test"], "limit": 500}
    return anabranch.run({"model": {"name": start}, "stage": [stage], "eval": evaluation}, out=out, changes=changes)


if __name__ == "__main__":
    for name, (score,) in train(*sys.argv[1:]).results.items():
        print(f"{name}: accuracy {score.accuracy.value:.1%}")
