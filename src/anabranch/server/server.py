"""`Server`: the engine on one thread, and HTTP on another."""

import threading
from contextlib import suppress
from pathlib import Path
from typing import Self

import uvicorn

from anabranch.core.progress import log
from anabranch.core.settings import EngineSettings, Prompt, Sampling
from anabranch.engine.engine import Engine, pool_tokens
from anabranch.engine.request import check_sampling
from anabranch.errors import AnabranchError
from anabranch.model.loading import as_model
from anabranch.model.model import Model
from anabranch.server import access
from anabranch.server.app import make_app
from anabranch.server.bodies import MAX_CHOICES
from anabranch.server.exchange import Gate
from anabranch.server.metrics import Metrics
from anabranch.server.served import Served
from anabranch.server.settings import ServerSettings
from anabranch.server.worker import Worker

_SECONDS_TO_SAY_GOODBYE = 3
_SECONDS_IDLE = 75  # longer than clients keep a connection, so that none is closed under a request


class Server:
    """Serves a model to OpenAI clients at `url`: with `run` until Ctrl-C, or in the background inside `with`.

    `samples`, `prompt` and `sampling` are those of `generate`, and hold for what a request leaves out.
    """

    def __init__(
        self,
        model: Model | str | Path,
        settings: ServerSettings | None = None,
        *,
        samples: int = 1,
        prompt: Prompt | str | None = None,
        sampling: Sampling | None = None,
        engine: EngineSettings | None = None,
    ) -> None:
        settings, engine = settings or ServerSettings(), engine or EngineSettings()
        if not 1 <= samples <= MAX_CHOICES:
            raise AnabranchError(f"samples must be from 1 to {MAX_CHOICES}, not {samples}.")
        if engine.remote:
            raise AnabranchError("A server samples with the local engine, so it takes no remote one.")
        access.listen(settings).close()  # Fail before the model loads.
        name = settings.name or (_name_of(model) if isinstance(model, Model) else str(model))
        model = as_model(model)
        seed = {"seed": sampling.seed} if sampling and "seed" in sampling.given() else {}
        sampling = Sampling.parse(model.sampling_with(sampling).model_dump(exclude={"seed"}) | seed)
        check_sampling(model.tokenizer.grammar, sampling)
        pool = engine.pool_tokens or pool_tokens(model)  # Fixed, so that the limit holds after the engine restarts.
        context = min(model.context, pool, settings.max_context or pool)
        served, metrics = Served(model, name, model.prompt_with(prompt), sampling, samples, context), Metrics()
        self._worker = Worker(Engine(model, engine.replace(pool_tokens=pool)), metrics)
        config = uvicorn.Config(
            make_app(served, Gate(self._worker, settings, metrics)),
            log_config=None,
            access_log=False,
            lifespan="off",
            ws="none",
            timeout_keep_alive=_SECONDS_IDLE,
            timeout_graceful_shutdown=_SECONDS_TO_SAY_GOODBYE,
        )
        self._http = uvicorn.Server(config)
        self._listener = access.listen(settings)
        self._background = threading.Thread(target=self._serve, name="engine", daemon=True)
        host, port = self._listener.getsockname()[:2]
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
        self.url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
        """Where the playground is. OpenAI clients take this with `/v1`."""
        self._greeting = f"Serving {name} on port {port} of {settings.host}, with a context of {context:,} tokens."

    def run(self) -> None:
        """Serve until an interrupt. Requests that are open then are told so."""
        with suppress(KeyboardInterrupt):
            log.info(f"{self._greeting}\n  Playground  {self.url}\n  OpenAI API  {self.url}/v1\nCtrl-C stops it.")
            self._serve()

    def __enter__(self) -> Self:
        self._background.start()
        return self

    def __exit__(self, *error: object) -> None:
        self._worker.stop()
        self._background.join()

    def _serve(self) -> None:
        http = threading.Thread(target=self._answer_http, name="http", daemon=True)
        http.start()
        try:
            self._worker.run()
        finally:
            self._http.should_exit = True
            http.join()
            self._listener.close()
            self._worker.engine.release()

    def _answer_http(self) -> None:
        try:
            self._http.run([self._listener])
        finally:
            self._worker.stop()


def _name_of(model: Model) -> str:
    return model.network.transformer.name_or_path or "anabranch"
