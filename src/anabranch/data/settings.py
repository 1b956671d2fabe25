"""The settings that name a data set and say how to read it."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from anabranch.core.settings import Settings
from anabranch.data.names import is_built_in
from anabranch.data.sources import is_file_name, label_of, split_path


class Data(Settings):
    """A data set. A plain string, a path or a list of rows stands for `source`."""

    source: str | list[Any] = Field(repr=False)
    """A file, a folder, a Hub data set (`ID[:config][@split]`), a built-in name, or rows in memory."""
    name: str | None = None
    """What results call it; by default, taken from the source."""
    limit: int | None = Field(default=None, ge=1)
    """Keep only the first this many."""
    holdout: float | None = Field(default=None, ge=0, lt=1)
    """The share of problems that evaluation gets and training does not."""
    problem_column: str | None = None
    """The column with the problem. Dots reach into nested values and JSON strings."""
    answer_column: str | None = None
    """The column with the gold answer."""
    response_column: str | None = None
    """The column with a demonstration."""
    id_column: str | None = None
    """The column with the problem's id."""
    options_column: str | None = None
    """The column with the options to choose from, or one for each as in `A,B,C,D`, or `none`."""
    distinct: bool = True
    """Use each problem once in sampling and evaluation. `false` keeps every row."""
    same_if: Literal["text", "prompt", "columns"] | None = None
    """What equal rows share: the whole `prompt` (default), all `columns` (under your function) or `text`."""
    decontaminate: bool = False
    """Remove near-duplicates of the evaluation problems, where otherwise they only draw a warning."""

    @model_validator(mode="before")
    @classmethod
    def _from_source(cls, values: Any) -> Any:
        return values if isinstance(values, Mapping | Data) else {"source": values}

    @field_validator("source", mode="before")
    @classmethod
    def _string_or_list(cls, source: Any) -> Any:
        if isinstance(source, str | os.PathLike):
            if not os.fspath(source).strip():
                raise ValueError("the source is empty")
            return os.fspath(source)
        if isinstance(source, Mapping):
            raise ValueError("the source is a mapping; give a list of rows, or one split of a DatasetDict")
        if hasattr(source, "columns") and hasattr(source, "to_dict"):
            # Iterating over a pandas frame gives its column names.
            return source.to_dict("records")
        if not isinstance(source, Iterable):
            raise ValueError(f"the source must be a path, a name or a list of rows, not {source!r}")
        return list(source)

    @property
    def label(self) -> str:
        return self.name or label_of(self.source)

    @property
    def named_columns(self) -> dict[str, str]:
        """The column for each role that has one named."""
        return {key.removesuffix("_column"): value for key, value in self if key.endswith("_column") and value}

    def for_function(self, is_users: bool) -> Self:
        """A user's grader or reward may read any column, so any column can tell two of its problems apart."""
        return self.replace(same_if="columns") if is_users and not self.same_if else self

    def relative_to(self, folder: str | os.PathLike[str]) -> Self:
        """Make a source that is a path under `folder` absolute, and leave any other as it is."""
        if not isinstance(self.source, str) or is_built_in(self.source):
            return self
        found = split_path(self.source, Path(folder))
        if found is None and (not is_file_name(self.source) or split_path(self.source, Path())):
            return self
        # A file that is missing is made absolute too, so that the error says where it was sought.
        path, split = found or (Path(folder, self.source), None)
        return self.replace(source=f"{path.absolute()}@{split}" if split else str(path.absolute()))


Source = str | os.PathLike[str] | Data | Iterable[Any]
"""Anything that can stand for a data set."""
