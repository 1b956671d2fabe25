"""Predicts a branch's next tokens from earlier text, without running the model.

Each position of the text votes for its own token, with a weight that grows with how closely the tokens before it
resemble the branch's last ones. Tokens are compared by their embeddings, so "Step 2:" follows the lead of "Step 1:".
The constants were fitted to OLMo 2's responses to GSM8K.

Shapes: N positions in the texts laid end to end, U distinct tokens among them, V tokens in the vocabulary.
"""

from collections.abc import Callable, Iterable
from itertools import chain

import numpy as np
import numpy.typing as npt
import torch
import torch.nn.functional as F
from torch import Tensor

Scores = npt.NDArray[np.float32]

_EMBEDDING_WIDTH = 256  # The first coordinates compare tokens as well as all of them do.
_CONTEXT_TOKENS = 5
_DECAY = 0.45  # Each token of the context counts this much of the one after it.
_SHARPNESS = 5.0
_NOVELTY, _NOVELTY_POWER = 2.8, 0.7  # The vote for a token that the text lacks grows more slowly than the other votes.
_HINT = 0.19


class Lookup:
    def __init__(self, texts: list[list[int]], embed: Callable[[Tensor], Tensor], never: Iterable[int]) -> None:
        self.tokens, self._text = np.unique(list(chain.from_iterable(texts)), return_inverse=True)
        self._starts = np.cumsum([0, *(len(text) for text in texts if text)])[:-1]
        vectors = embed(torch.from_numpy(self.tokens))[:, :_EMBEDDING_WIDTH].float()
        self._vectors = F.normalize(vectors - vectors.mean(0)).numpy()
        self._allowed = ~np.isin(self.tokens, list(never))

    def match(self, context: list[int]) -> Scores:
        """[N], how closely the text before each position resembles the context, whose tokens must be in the text."""
        scores = np.zeros(len(self._text), np.float32)
        for token in context[-_CONTEXT_TOKENS:]:
            scores = self.extend(scores, token)
        return scores

    def extend(self, scores: Scores, token: int) -> Scores:
        """The match of a context that has one more token."""
        # A matrix product would start NumPy's own threads, which compete with those of the pass.
        likeness = np.einsum("uw,w", self._vectors, self._vectors[self.tokens.searchsorted(token)])
        extended = np.empty_like(scores)
        extended[1:] = _DECAY * scores[:-1] + likeness[self._text[:-1]]
        extended[self._starts] = 0  # A text does not continue the one before it.
        return extended

    def likeliest(self, scores: Scores, count: int, hint: Scores | None = None) -> list[tuple[int, float]]:
        """Tokens that may come next, with their probabilities, best first.

        `hint` [V] holds the logits from one place earlier. A token that was nearly drawn there often comes now.
        """
        votes = np.bincount(self._text, np.exp(_SHARPNESS * scores))
        total = votes.sum()
        if hint is not None:
            votes *= np.exp(_HINT * (hint[self.tokens] - hint.max()))
        probabilities = self._allowed * votes / votes.sum() / (1 + _NOVELTY * total ** (_NOVELTY_POWER - 1))
        best = (-probabilities).argsort(kind="stable")[:count]
        return list(zip(self.tokens[best].tolist(), probabilities[best].tolist(), strict=True))
