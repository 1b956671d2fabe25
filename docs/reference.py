"""Prints settings.md from the settings' own declarations. `make reference` runs it."""

import json

from anabranch.core.settings import Decoding, EndpointSettings, EngineSettings, Prompt, Remote
from anabranch.data import Data
from anabranch.distributed.settings import Sharding
from anabranch.evaluation.settings import EvalSettings
from anabranch.grading.rewards import Phase
from anabranch.model.settings import Lora
from anabranch.offline.settings import Verification
from anabranch.recipes.recipe import ModelSettings, Recipe, Scratch
from anabranch.studies.study import Arm, Question, Study
from anabranch.tools.settings import ToolSettings
from anabranch.training.settings import STAGE_KINDS, Stage

SECTIONS = [
    ("Top level", Recipe, ToolSettings),
    ("`[model]`", ModelSettings, None),
    ("`[model.scratch]`", Scratch, None),
    ("`[model.lora]`", Lora, None),
    ("`[sharding]`", Sharding, None),
    ("`prompt`", Prompt, None),
    ("`[sampling]`", Decoding, None),
    ("`[engine]`", EngineSettings, None),
    ("`[engine.remote]`", Remote, None),
    ("`data`", Data, None),
    ("`[[stage]]`", Stage, ToolSettings),
    *((f'`kind = "{kind}"`', settings, Stage) for kind, settings in STAGE_KINDS.items()),
    ("`verify`", Verification, None),
    ("`verify.requests`", EndpointSettings, None),
    ("An entry of a reward schedule", Phase, None),
    ("`[eval]`", EvalSettings, ToolSettings),
    ("Tools", ToolSettings, None),
    ("A study's top level", Study, None),
    ("`[[arm]]`", Arm, None),
    ("`[[question]]`", Question, None),
]


def default_of(field):
    if field.is_required():
        return "" if "by default" in field.description else "required"
    return "" if field.default_factory or field.default in (None, "") else f"`{json.dumps(field.default)}`"


def page():
    lines = [
        "# Settings",
        "",
        "Every key of a recipe and a study. This page is generated: change the declaration, and run `make reference`.",
    ]
    for title, settings, base in SECTIONS:
        lines += ["", f"## {title}", "", settings.__doc__, "", "| Key | Default | Meaning |", "|---|---|---|"]
        for name, field in settings.model_fields.items():
            if field.description and not (base and name in base.model_fields):
                lines.append(f"| `{name}` | {default_of(field)} | {field.description} |")
    return "\n".join(lines)


if __name__ == "__main__":
    print(page())
