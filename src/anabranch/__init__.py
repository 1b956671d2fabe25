"""Train, evaluate and serve language models that reason in parallel branches.

The names here are the public API. Each is imported on first use, so that the command starts without loading torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from anabranch.data import Data as Data
    from anabranch.data.graded import grade_file as grade_file
    from anabranch.errors import AnabranchError as AnabranchError
    from anabranch.evaluation.evaluate import Evaluation as Evaluation
    from anabranch.evaluation.scores import Score as Score
    from anabranch.export import export_model as export_model
    from anabranch.grading import grade as grade
    from anabranch.inference import evaluate as evaluate
    from anabranch.inference import generate as generate
    from anabranch.model.loading import load_model as load_model
    from anabranch.model.model import Model as Model
    from anabranch.problem import Problem as Problem
    from anabranch.recipes.dry_run import dry_run as dry_run
    from anabranch.recipes.run import Run as Run
    from anabranch.recipes.run import run as run
    from anabranch.report import Comparison as Comparison
    from anabranch.report import GroupScore as GroupScore
    from anabranch.report import compare as compare
    from anabranch.report import write_report as write_report
    from anabranch.server.server import Server as Server
    from anabranch.server.settings import ServerSettings as ServerSettings
    from anabranch.settings import EngineSettings as EngineSettings
    from anabranch.settings import Prompt as Prompt
    from anabranch.settings import Remote as Remote
    from anabranch.settings import Sampling as Sampling
    from anabranch.studies.run import Findings as Findings
    from anabranch.studies.run import run_study as run_study
    from anabranch.trace import Trace as Trace
    from anabranch.trace import read_traces as read_traces

_MODULES = {
    "data": ["Data"],
    "data.graded": ["grade_file"],
    "errors": ["AnabranchError"],
    "evaluation.evaluate": ["Evaluation"],
    "evaluation.scores": ["Score"],
    "export": ["export_model"],
    "grading": ["grade"],
    "inference": ["evaluate", "generate"],
    "model.loading": ["load_model"],
    "model.model": ["Model"],
    "problem": ["Problem"],
    "recipes.dry_run": ["dry_run"],
    "recipes.run": ["Run", "run"],
    "report": ["Comparison", "GroupScore", "compare", "write_report"],
    "server.server": ["Server"],
    "server.settings": ["ServerSettings"],
    "settings": ["EngineSettings", "Prompt", "Remote", "Sampling"],
    "studies.run": ["Findings", "run_study"],
    "trace": ["Trace", "read_traces"],
}
__all__ = sorted(name for names in _MODULES.values() for name in names)


def __getattr__(name: str) -> Any:
    for module, names in _MODULES.items():
        if name in names:
            return getattr(import_module(f"anabranch.{module}"), name)
    raise AttributeError(f"module 'anabranch' has no attribute '{name}'")


def __dir__() -> list[str]:
    return list(__all__)
