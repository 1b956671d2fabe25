"""The command's entry point. Only the chosen command's module is imported, so that `--help` answers at once."""

import sys
from collections.abc import Sequence
from importlib import import_module, metadata
from typing import Annotated

import typer

from anabranch.errors import AnabranchError

_COMMANDS = {
    "run": ("run", "run", "Train a model by a recipe. Running it again resumes."),
    "recipes": ("run", "recipes", "List the built-in recipes, or print one to edit."),
    "study": ("study", "study", "Train a study's arms for each seed, and compare them. Running it again resumes."),
    "studies": ("study", "studies", "List the built-in studies, or print one to edit."),
    "generate": ("inference", "generate", "Answer a problem or a data set. Flags left out are the model's own."),
    "eval": ("inference", "evaluate", "Score a model on benchmarks. Running it again resumes."),
    "serve": ("serve", "serve", "Serve a model to OpenAI clients, with a playground page."),
    "report": ("report", "report", "Write a run's report, also while it is going."),
    "compare": ("report", "compare", "Put runs or evaluations side by side."),
    "export": ("export", "export", "Write a run's model as a plain folder with a model card."),
    "grade": ("grade", "grade", "Grade a file of responses against their gold answers."),
    "doctor": ("doctor", "doctor", "Try this machine's kernels and a GRPO step, and print a report. No download."),
    "data": ("data", "app", "Inspect, convert, check and make data sets."),
    "offline": ("offline", "app", "Make the data of offline RL, one resumable step at a time."),
}


def _options(
    context: typer.Context, version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False
) -> None:
    """Holds the options that come before any command, and runs before that command does."""
    if version:
        print(f"anabranch {metadata.version('anabranch')}")
        raise typer.Exit
    from anabranch.core.progress import no_repeats

    context.with_resource(no_repeats())


def main(arguments: Sequence[str] | None = None) -> None:
    arguments = sys.argv[1:] if arguments is None else arguments
    app = typer.Typer(
        help="Train, evaluate and serve language models that reason in parallel branches.",
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )
    app.callback(invoke_without_command=True)(_options)
    chosen = next((word for word in arguments if not word.startswith("-")), None)
    for name, (module, attribute, summary) in _COMMANDS.items():
        command = getattr(import_module(f"anabranch.cli.{module}"), attribute) if name == chosen else lambda: None
        if isinstance(command, typer.Typer):
            app.add_typer(command, name=name, help=summary, no_args_is_help=True)
        else:
            app.command(name, help=summary)(command)
    try:
        app(arguments, prog_name="anabranch", obj=arguments)
    except (AnabranchError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2)
