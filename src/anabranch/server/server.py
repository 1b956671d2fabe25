"""The server runs the engine on one thread and HTTP on another."""

import threading
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Self

import uvicorn

from anabranch.clients.remote_model import ServedModel
from anabranch.clients.remote_sampler import RemoteEngine, RemoteSampler, check_remote
from anabranch.clients.weight_check import weight_check
from anabranch.core.progress import log
from anabranch.core.settings import EngineSettings, Prompt, Remote, Sampling
from anabranch.engine.engine import Engine, pool_tokens
from anabranch.engine.request import check_sampling, check_tools
from anabranch.errors import AnabranchError
from anabranch.functions.calling import Function
from anabranch.model.loading import as_model
from anabranch.model.model import Model
from anabranch.server import access, connection
from anabranch.server.app import make_app
from anabranch.server.bodies import MAX_CHOICES
from anabranch.server.deployment import Deployment
from anabranch.server.engine_loop import EngineLoop
from anabranch.server.settings import ServerSettings
from anabranch.tokenizer.prompts import TEMPLATES, WITHOUT_INSTRUCTION
from anabranch.tools.settings import ToolSettings
from anabranch.tools.toolbox import load_toolbox

_QUOTED_CHARACTERS = 50
_SHUTDOWN_SECONDS = 3
_REMOTE_RETRIES = 2  # A client is waiting, and can retry by itself.
_KEEP_ALIVE_SECONDS = 75  # Longer than clients keep a connection, so that none is closed under a request.


class Server:
    """Serves a model to OpenAI clients at `url`: with `run` until Ctrl-C, or in the background inside `with`.

    `samples`, `prompt` and `sampling` are those of `generate`, and hold for what a request leaves out. With
    `engine.remote`, other servers sample, and no weights are needed here. `tools` run in the server, and a
    client's own are handed back to it.
    """

    def __init__(
        self,
        model: Model | str | Path,
        settings: ServerSettings | None = None,
        *,
        samples: int = 1,
        tools: Sequence[Function] | None = None,
        tool_timeout: float | None = None,
        prompt: Prompt | str | None = None,
        sampling: Sampling | None = None,
        engine: EngineSettings | None = None,
    ) -> None:
        settings = settings or ServerSettings()
        engine = engine or EngineSettings()
        if not 1 <= samples <= MAX_CHOICES:
            raise AnabranchError(f"samples must be from 1 to {MAX_CHOICES}, not {samples}.")
        access.listen(settings).close()  # Fail before the model loads.
        loaded_as = model.network.transformer.name_or_path if isinstance(model, Model) else str(model)
        name = settings.name or loaded_as or "anabranch"
        served = ServedModel(model) if engine.remote else as_model(model)
        seed = {"seed": sampling.seed} if sampling and "seed" in sampling.given() else {}
        sampling = Sampling.parse(served.sampling_with(sampling).model_dump(exclude={"seed"}) | seed)
        check_sampling(served.tokenizer.grammar, sampling)
        toolbox = load_toolbox(ToolSettings.parse({"tools": tools, "tool_timeout": tool_timeout}))
        check_tools(served.tokenizer, toolbox)
        if isinstance(served, Model):
            room = engine.pool_tokens or pool_tokens(served)  # Fixed, so that it holds after the engine restarts.
            self._engine_loop = EngineLoop(Engine(served, engine.replace(pool_tokens=room)), settings.max_queue)
        elif engine.remote:
            check_remote(served.tokenizer.grammar, sampling)
            remote = Remote.parse({"retries": _REMOTE_RETRIES} | engine.remote.given())
            sampler = RemoteSampler(model, remote, check=weight_check(model))
            served, room = sampler.model, sampler.context
            self._engine_loop = EngineLoop(RemoteEngine(sampler, streams=True), settings.max_queue)
        context = min(served.context, room, settings.max_context or room)
        deployment = Deployment(served, name, served.prompt_with(prompt), sampling, samples, context, toolbox)
        config = uvicorn.Config(
            make_app(deployment, self._engine_loop, settings),
            log_config=None,
            access_log=False,
            lifespan="off",
            http=connection.with_timeout(settings.client_timeout),
            ws="none",
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=_SHUTDOWN_SECONDS,
        )
        self._http = uvicorn.Server(config)
        self._listener = access.listen(settings)
        self._background = threading.Thread(target=self._serve, name="engine", daemon=True)
        host, port = self._listener.getsockname()[:2]
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
        self.url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
        """Where the playground is. OpenAI clients take this with `/v1`."""
        self._greeting = (
            f"Serving {name} on port {port} of {settings.host}, with a context of {context:,} tokens.\n"
            f"{_describe_additions(deployment.prompt)}"
        )

    def run(self) -> None:
        """Serve until an interrupt. Requests that are open then are told so."""
        with suppress(KeyboardInterrupt):
            log.info(f"{self._greeting}\n  Playground  {self.url}\n  OpenAI API  {self.url}/v1\nCtrl-C stops it.")
            self._serve()

    def __enter__(self) -> Self:
        self._background.start()
        return self

    def __exit__(self, *error: object) -> None:
        self._engine_loop.stop()
        self._background.join()

    def _serve(self) -> None:
        http = threading.Thread(target=self._answer_http, name="http", daemon=True)
        http.start()
        try:
            self._engine_loop.run()
        finally:
            self._http.should_exit = True
            http.join()
            self._listener.close()
            self._engine_loop.engine.release()

    def _answer_http(self) -> None:
        try:
            self._http.run([self._listener])
        finally:
            self._engine_loop.stop()


def _describe_additions(prompt: Prompt) -> str:
    """Say what the server adds to a chat, since a client cannot see that."""
    if prompt.template in (*WITHOUT_INSTRUCTION, "{problem}"):
        text = "No instruction is added to messages."
    else:
        name = f"'{prompt.template}' " if prompt.template in TEMPLATES else ""
        start = _start_of(TEMPLATES.get(prompt.template, prompt.template))
        text = f"The {name}instruction is added to each user message: {start}. --prompt as-is removes it."
    if prompt.system is not None and prompt.template != "raw":
        text += f"\nA chat that has no system message gets this one: {_start_of(prompt.system)}."
    return text


def _start_of(text: str) -> str:
    return repr(text if len(text) <= _QUOTED_CHARACTERS else f"{text[:_QUOTED_CHARACTERS]}…")
