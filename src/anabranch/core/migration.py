"""A trace of format version 1 kept only its ids. Its graph and its bans are worked out once, when it is read."""

from collections.abc import Sequence

from anabranch.core.budget import Budget, Lengths
from anabranch.core.grammar import ALLOW_NEXT, ALLOW_PATH_END, ALLOW_PLAN_END, ALLOW_SUMMARY_END, Grammar
from anabranch.core.parser import parse_ids
from anabranch.core.settings import Sampling
from anabranch.core.structure import Structure, TokenRecord, TokenRole


def graph_of_version_1(
    grammar: Grammar, sampling: Sampling, ids: Sequence[int], logprobs: Sequence[float | None]
) -> Structure:
    parsed = [record for _, record in parse_ids(grammar, ids, has_item_copies=True)]
    structure, budget = Structure.of(parsed), Budget(grammar, sampling)

    def before(index: int) -> Lengths:
        return Lengths(index, index - structure.off_critical_path(index))

    def allowed(index: int, role: TokenRole) -> int:
        if role.part == "main":
            return budget.allowed_in_main_chain(before(index), role.block)
        if role.part == "plan":
            most_items = budget.max_plan_items(before(structure.spans[role.block - 1].start + 1))
            return ALLOW_PLAN_END | (ALLOW_NEXT if role.path < most_items else 0)
        return ALLOW_PATH_END if role.part == "path" else ALLOW_SUMMARY_END

    records = [
        TokenRecord(role, "runtime") if logprob is None else TokenRecord(role, "model", allowed(index, role))
        for index, (role, logprob) in enumerate(zip((each.role for each in parsed), logprobs, strict=True))
    ]
    for span in structure.spans:
        for path in span.paths:
            if logprobs[path[-1]] is None:
                limit = budget.limit_on(len(path), before(span.paths[0].start))
                records[path[-1]] = records[path[-1]]._replace(cut=limit)
    return Structure.of(records)
