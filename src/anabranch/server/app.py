"""The routes of the API and of the playground."""

import asyncio
import time
from collections.abc import AsyncIterator
from importlib.resources import files
from typing import Annotated

from fastapi import Depends, FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from anabranch.errors import AnabranchError
from anabranch.server import access
from anabranch.server.bodies import ChatBody, TextBody
from anabranch.server.completion import Completion
from anabranch.server.deployment import Deployment
from anabranch.server.engine_loop import EngineLoop
from anabranch.server.errors import ApiError, as_api_error, client_left
from anabranch.server.formatter import Json
from anabranch.server.settings import ServerSettings

_PAGE_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src data:; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}
_PLAYGROUND = {
    "/": ("index.html", "text/html"),
    "/playground.css": ("playground.css", "text/css"),
    **{f"/{script}": (script, "text/javascript") for script in ("playground.js", "drawing.js", "advice.js")},
}


def make_app(deployment: Deployment, engine_loop: EngineLoop, settings: ServerSettings) -> FastAPI:
    async def check_access(request: Request) -> None:
        if settings.api_key is None:
            access.check_site(request.headers, settings)
        elif request.scope["path"] not in ("/health", *_PLAYGROUND):
            access.check_key(request.headers, settings.api_key)

    async def refuse(request: Request, error: Exception) -> Response:
        if isinstance(error, HTTPException):
            message = f"{error.detail}: {request.method} {request.scope['path'][:100]}. The API is under /v1."
            error = ApiError(message, status=error.status_code)
        refusal = as_api_error(error)
        engine_loop.metrics.requests.labels(refusal.status).inc()
        return JSONResponse(refusal.body, refusal.status, refusal.headers)

    app = FastAPI(
        openapi_url=None,
        dependencies=[Depends(check_access)],
        exception_handlers=dict.fromkeys([ApiError, AnabranchError, HTTPException, Exception], refuse),
    )
    _add_routes(app, deployment, engine_loop, settings)
    if settings.api_key is not None:  # A page that knows the key is a client like any other.
        app.add_middleware(CORSMiddleware, allow_origins=["*"], allow_methods=["GET", "POST"], allow_headers=["*"])
    return app


def _add_routes(app: FastAPI, deployment: Deployment, engine_loop: EngineLoop, settings: ServerSettings) -> None:
    card = {
        "id": deployment.name,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "anabranch",
        "max_model_len": deployment.context,
        "fingerprint": deployment.fingerprint(),
        "has_tags": bool(deployment.model.tokenizer.grammar.tags),
        "tag_names": deployment.prompt.model_dump(include={"think_tag", "answer_tag"}),
        "sampling": deployment.sampling.model_dump(exclude_unset=True),  # Only the seed can be unset.
        "examples": deployment.model.examples,
    }

    async def admit(request: Request) -> AsyncIterator[Completion]:
        """FastAPI goes on from the `yield` once the answer has been sent, or has failed."""
        kind = ChatBody if request.scope["path"].endswith("/chat/completions") else TextBody
        body = kind.read(await _read(request, settings))
        completion = await asyncio.to_thread(Completion, deployment, engine_loop, body)  # Tokenising takes a while.
        with completion.admitted():
            yield completion

    @app.post("/v1/chat/completions")
    @app.post("/v1/completions")
    async def complete(request: Request, completion: Annotated[Completion, Depends(admit)]) -> Response:
        return await completion.respond(request)

    @app.get("/v1/models")
    async def models() -> Json:
        return {"object": "list", "data": [card]}

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> Json:
        if name != deployment.name:
            raise ApiError(f"The only model here is '{deployment.name}'.", status=404, code="model_not_found")
        return card

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(engine_loop.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @app.api_route("/health", methods=["GET", "HEAD"])
    async def health() -> Json:
        if engine_loop.stopped:
            raise ApiError("The engine has stopped.", status=503)
        return {"status": "ok"}

    for path in _PLAYGROUND:
        app.add_api_route(path, _playground_file)


async def _playground_file(request: Request) -> Response:
    name, kind = _PLAYGROUND[request.scope["route"].path]
    content = (files("anabranch.server") / "playground" / name).read_bytes()
    return Response(content, media_type=kind, headers=_PAGE_HEADERS)


async def _read(request: Request, settings: ServerSettings) -> bytes:
    """Read the body. Its size is counted as it arrives, since a chunked body states no length."""
    limit = settings.max_body_bytes
    data = bytearray()
    too_large = ApiError(f"The body is over this server's limit of {limit:,} bytes.", status=413, code="body_too_large")
    if int(request.headers.get("content-length", 0)) > limit:
        raise too_large
    try:
        async with asyncio.timeout(settings.client_timeout):
            async for chunk in request.stream():
                data += chunk
                if len(data) > limit:
                    raise too_large
    except TimeoutError:
        raise ApiError(f"The body did not arrive in {settings.client_timeout:g} seconds.", status=408) from None
    except ClientDisconnect:
        raise client_left() from None
    return bytes(data)
