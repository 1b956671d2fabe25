"""The prompt and sampling that a local or remote model uses unless a caller changes them."""

from pathlib import Path

from anabranch.core.progress import log
from anabranch.core.settings import Prompt, Sampling, read_template
from anabranch.kernels.recurrence import refuse_merge


class Defaults:
    def __init__(self, *, has_tags: bool, is_recurrent: bool) -> None:
        self._is_recurrent = is_recurrent
        self.prompt = Prompt(template="parallel" if has_tags else "baseline")
        self.sampling = Sampling(fork="model" if has_tags else "never")
        self.examples: list[str] = []
        """A few problems of the kind that it was evaluated on, which the playground offers."""
        self.scoring: str | None = None
        """The `scoring` of its last stage. It is None for a model from elsewhere, whose own join is not known."""
        self._has_warned = False
        if is_recurrent:
            self.sampling = self.sampling.replace(join="reencode")

    def prompt_with(self, changes: Prompt | str | None) -> Prompt:
        """The model's prompt with a caller's changes. A string is a name, file or text that replaces the template."""
        if isinstance(changes, str):
            return self.prompt.replace(template=read_template(changes, Path()))
        return self.prompt.replace(**changes.given()) if changes else self.prompt

    def sampling_with(self, changes: Sampling | None) -> Sampling:
        sampling = self.sampling.replace(**changes.given()) if changes else self.sampling
        if self._is_recurrent:
            refuse_merge(sampling)
        own = self.sampling.join
        if self.scoring and sampling.join != own and sampling.fork != "never" and not self._has_warned:
            self._has_warned = True  # A server comes here with each request.
            warn_of_join(own, sampling.join)
        return sampling


def warn_of_join(own: str, other: str) -> None:
    log.warning(f"This model was trained with the join '{own}'. Under '{other}' it may do far worse.")
