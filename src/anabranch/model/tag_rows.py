"""The tags' rows in a network's embeddings."""

from collections.abc import Sequence
from itertools import combinations

import torch

from anabranch.core.grammar import PATH_END, SUMMARY_END
from anabranch.model.network import Network
from anabranch.tokenizer.tokenizer import Tokenizer

_CLOSING = {PATH_END, SUMMARY_END}
"""No place in the grammar allows both, and where an end token is allowed too it has the same effect."""


@torch.no_grad()
def add(network: Network, before: Tokenizer, tags: Sequence[str]) -> Tokenizer:
    """Return the tokenizer with the tags. A new tag's rows start as the mean of those of the tokens that spell it.

    In the head, a tag that closes a path or a summary starts as the end token, which the model knows when to write.
    A tag that has the same row as another, as when they were put on spare rows, starts anew in the same way.
    """
    missing = [tag for tag in tags if tag not in before.hf.get_added_vocab()]
    after = before.with_tags(tags)
    if after.size > len(network.transformer.get_input_embeddings().weight):
        network.transformer.resize_token_embeddings(after.size, mean_resizing=False)
    for table in {*_tables(network), network.output.bias} - {None}:
        for tag in {*missing, *_alike_in(table, before)}:
            as_end = tag in _CLOSING and (table is network.output.weight or table is network.output.bias)
            table[after.grammar.id_of(tag)] = table[[after.grammar.ends[0]] if as_end else before.spell(tag)].mean(0)
    return after


@torch.no_grad()
def alike(network: Network, tokenizer: Tokenizer) -> set[str]:
    """The tags that the network cannot tell from another."""
    return {tag for table in _tables(network) for tag in _alike_in(table, tokenizer)}


def _tables(network: Network) -> set[torch.Tensor]:
    return {network.transformer.get_input_embeddings().weight, network.output.weight}


def _alike_in(table: torch.Tensor, tokenizer: Tokenizer) -> set[str]:
    """The tags whose rows are a hundred times closer to another tag's than they would be if they had just been added.

    They need not be equal, since transformers adds a little noise to the rows that it makes.
    """
    if table.ndim == 1:
        return set()
    rows = {tag: table[tokenizer.grammar.id_of(tag)].float() for tag in tokenizer.tags}
    fresh = {tag: table[tokenizer.spell(tag)].float().mean(0) for tag in tokenizer.tags}
    pairs = (pair for pair in combinations(tokenizer.tags, 2) if set(pair) != _CLOSING)
    return {tag for a, b in pairs if 100 * rows[a].dist(rows[b]) < fresh[a].dist(fresh[b]) for tag in (a, b)}
