"""The HTTP side of an accepted request: it takes a place in the queue, sends the answer, and frees the place."""

import asyncio
import json
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress

from fastapi import Response
from starlette.types import Message, Receive, Scope, Send

from anabranch.server.choice import Delta
from anabranch.server.engine_loop import EngineLoop, Submission, Update, Usage
from anabranch.server.errors import ApiError
from anabranch.server.formatter import Json, ResponseFormatter
from anabranch.server.metrics import ServerMetrics
from anabranch.server.settings import ServerSettings
from anabranch.strategies.contest import Contest

CLIENT_LEFT = 499  # This is the status that nginx logs.
_WRITE_BYTES = 2**16


class RequestQueue:
    """Bounds the responses in the server. Each keeps its place until it is read, so slow readers count too."""

    def __init__(self, engine_loop: EngineLoop, settings: ServerSettings, metrics: ServerMetrics) -> None:
        self.engine_loop = engine_loop
        self.settings = settings
        self.metrics = metrics
        self._taken = 0
        metrics.queued.set_function(lambda: self._taken)

    @contextmanager
    def admit(self, submission: Submission) -> Iterator[None]:
        wanted, limit = len(submission.requests), self.settings.max_queue
        if wanted > limit:
            raise ApiError(f"That is {wanted} responses, and this server's queue holds {limit}.", param="n")
        if self._taken + wanted > limit:
            raise ApiError(f"The queue of {limit} responses is full. Try again soon.", status=429, code="queue_full")
        self.engine_loop.submit(submission)
        self._taken += wanted
        try:
            yield
        finally:
            self._taken -= wanted
            self.engine_loop.cancel(submission)


class CompletionResponse(Response):
    """A response that notices when its client disconnects. Starlette's own responses do so only while they stream."""

    def __init__(self, queue: RequestQueue, formatter: ResponseFormatter, contest: Contest | None) -> None:
        super().__init__()
        self._queue = queue
        self._formatter = formatter
        self._contest = contest
        self._updates: asyncio.Queue[Update] = asyncio.Queue()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        loop = asyncio.get_running_loop()

        def deliver(update: Update) -> None:
            with suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(self._updates.put_nowait, update)

        async def send_in_time(message: Message) -> None:
            async with asyncio.timeout(self._queue.settings.client_timeout):
                await send(message)

        status = CLIENT_LEFT
        body = self._formatter.body
        answer = self._stream if body.stream else self._answer
        with self._queue.admit(Submission(self._formatter.requests, body.stop, body.stream, deliver, self._contest)):
            answering = asyncio.create_task(answer(send_in_time))
            watching = asyncio.create_task(_until_disconnect(receive))
            try:
                await asyncio.wait([answering, watching], return_when=asyncio.FIRST_COMPLETED)
                if answering.done():
                    with suppress(OSError):  # The client stopped reading, and the time ran out.
                        status = answering.result()
            finally:
                answering.cancel()
                watching.cancel()
        self._queue.metrics.requests.labels(status).inc()

    async def _answer(self, send: Send) -> int:
        deltas: list[Delta] = []
        while isinstance(update := await self._updates.get(), list):
            deltas += update
        if isinstance(update, ApiError):
            raise update
        data = await asyncio.to_thread(lambda: _encode(self._formatter.whole(deltas, update)))
        await _begin(send, {"content-type": "application/json", "content-length": str(len(data))})
        await _write(send, data, last=True)
        return 200

    async def _stream(self, send: Send) -> int:
        kind = "text/event-stream; charset=utf-8"
        await _begin(send, {"content-type": kind, "cache-control": "no-cache", "x-accel-buffering": "no"})
        await _write(send, _events(self._formatter.opening()))
        while isinstance(update := await self._updates.get(), list):
            await _write(send, _events(self._formatter.chunks(update)))
        ending = self._formatter.closing(update) if isinstance(update, Usage) else [update.body]
        await _write(send, _events(ending) + b"data: [DONE]\n\n", last=True)
        return 200 if isinstance(update, Usage) else update.status


async def _until_disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


async def _begin(send: Send, headers: Mapping[str, str]) -> None:
    encoded = [(name.encode(), value.encode()) for name, value in headers.items()]
    await send({"type": "http.response.start", "status": 200, "headers": encoded})


async def _write(send: Send, data: bytes, *, last: bool = False) -> None:
    """Send data in small parts. A write waits for the client only before it starts, and is then buffered whole."""
    for start in range(0, len(data), _WRITE_BYTES):
        stop = start + _WRITE_BYTES
        await send({"type": "http.response.body", "body": data[start:stop], "more_body": not last or stop < len(data)})


def _events(chunks: Iterable[Json]) -> bytes:
    return b"".join(b"data: %s\n\n" % _encode(chunk) for chunk in chunks)


def _encode(value: Json) -> bytes:
    """Use ASCII only, so that no client splits an event at a Unicode line separator, and no terminal sees escapes."""
    return json.dumps(value, separators=(",", ":")).encode()
