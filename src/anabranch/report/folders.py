"""Reads the folder of a run or of an evaluation. Another process may be writing there, so any file may be missing."""

import tomllib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from anabranch.errors import AnabranchError, check_version
from anabranch.evaluation.scores import Score
from anabranch.storage import files

_NEWEST = 1


@dataclass(frozen=True)
class Folder:
    path: Path
    recipe: dict[str, Any]
    """As the run stored it; empty for an evaluation."""
    results: dict[str, list[Score]]
    """The finished evaluations, in order."""
    evaluations: dict[str, Path]
    """The folder of each evaluation that has begun, in order."""

    @property
    def stages(self) -> list[dict[str, Any]]:
        return self.recipe.get("stage", [])

    def finished(self, stage: str) -> bool:
        return (self.path / "stages" / stage).exists() or stage in self.results


def read_folder(given: str | Path) -> Folder:
    path = Path(given).expanduser().resolve()
    if not path.is_dir():
        raise AnabranchError(f"{given} is not a folder. Name the folder of a run or of an evaluation.")
    try:
        if (path / "run.json").exists():
            return _read_run(path)
        if (path / "evaluation.json").exists():
            return _read_evaluation(path)
    except (KeyError, TypeError, AttributeError, tomllib.TOMLDecodeError) as error:
        raise AnabranchError(f"The recipe or the results in {given} are damaged: {error!r}") from None
    raise AnabranchError(f"{given} holds neither a run nor an evaluation: it has no run.json or evaluation.json.")


def _read_run(path: Path) -> Folder:
    check_version(files.read_json(path / "run.json").get("version"), _NEWEST, path)
    recipe = tomllib.loads(file.read_text("utf-8-sig")) if (file := path / "recipe.toml").exists() else {}
    results: dict[str, list[Score]] = {}
    for row in _result_rows(path):
        results.setdefault(row["stage"], []).append(Score.from_row(row))
    names = ["base", *(stage["name"] for stage in recipe.get("stage", []))]
    return Folder(path, recipe, results, {name: own for name in names if (own := path / "evals" / name).is_dir()})


def _read_evaluation(path: Path) -> Folder:
    check_version(files.read_json(path / "evaluation.json").get("version"), _NEWEST, path)
    scores = [Score.from_row(row) for row in _result_rows(path)]
    return Folder(path, {}, {path.name: scores} if scores else {}, {path.name: path})


def _result_rows(path: Path) -> list[dict[str, Any]]:
    return files.read_json(file) if (file := path / "results.json").exists() else []
