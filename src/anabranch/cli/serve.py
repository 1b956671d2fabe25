"""`anabranch serve`."""

import os
import signal
from typing import Annotated

import typer

import anabranch
from anabranch.cli import flags
from anabranch.server import access
from anabranch.server.settings import ServerSettings


@flags.with_groups
def serve(
    *,
    model: flags.ModelName,
    settings: ServerSettings,
    samples: Annotated[int, typer.Option(min=1, metavar="N", help="Responses to a request that gives no n.")] = 1,
    tools: flags.Tools,
    inference: flags.Inference,
) -> None:
    key = settings.api_key or os.environ.get("ANABRANCH_API_KEY")
    settings = settings.replace(name=settings.name or model, api_key=key)
    access.listen(settings).close()  # Fail before torch loads.
    server = anabranch.Server(settings=settings, samples=samples, **tools.arguments(), **inference.arguments(model))
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    server.run()
