"""An accepted request, from its place in the queue to its last byte, however it ends."""

import asyncio
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress

from fastapi import Response
from starlette.types import Message, Receive, Scope, Send

from anabranch.engine.request import Request
from anabranch.server.bodies import Body
from anabranch.server.errors import ApiError
from anabranch.server.metrics import Metrics
from anabranch.server.reply import Delta
from anabranch.server.settings import ServerSettings
from anabranch.server.shapes import Json, Shape
from anabranch.server.worker import Call, Update, Usage, Worker

CLIENT_LEFT = 499  # nginx's status for it
_WRITE_BYTES = 2**16


class Gate:
    """Admits calls to the worker. A response keeps its place until it is read, so slow readers are bounded too."""

    def __init__(self, worker: Worker, settings: ServerSettings, metrics: Metrics) -> None:
        self.worker = worker
        self.settings = settings
        self.metrics = metrics
        self._taken = 0
        metrics.queued.set_function(lambda: self._taken)

    @contextmanager
    def admit(self, call: Call) -> Iterator[None]:
        wanted, limit = len(call.requests), self.settings.max_queue
        if wanted > limit:
            raise ApiError(f"That is {wanted} responses, and this server's queue holds {limit}.", param="n")
        if self._taken + wanted > limit:
            raise ApiError(f"The queue of {limit} responses is full. Try again soon.", status=429, code="queue_full")
        self.worker.submit(call)
        self._taken += wanted
        try:
            yield
        finally:
            self._taken -= wanted
            self.worker.cancel(call)


class Exchange(Response):
    """A response that watches for the client's leaving, which Starlette's own do only while they stream."""

    def __init__(self, gate: Gate, body: Body, requests: Sequence[Request], shape: Shape) -> None:
        super().__init__()
        self._gate = gate
        self._body = body
        self._requests = requests
        self._shape = shape
        self._updates: asyncio.Queue[Update] = asyncio.Queue()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        loop = asyncio.get_running_loop()

        def deliver(update: Update) -> None:
            with suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(self._updates.put_nowait, update)

        async def send_in_time(message: Message) -> None:
            async with asyncio.timeout(self._gate.settings.client_timeout):
                await send(message)

        status = CLIENT_LEFT
        with self._gate.admit(Call(self._requests, self._body.stop, self._body.stream, deliver)):
            answering = asyncio.create_task((self._stream if self._body.stream else self._answer)(send_in_time))
            watching = asyncio.create_task(_until_disconnect(receive))
            try:
                await asyncio.wait([answering, watching], return_when=asyncio.FIRST_COMPLETED)
                if answering.done():
                    with suppress(OSError):  # It stopped reading, and the time ran out.
                        status = answering.result()
            finally:
                answering.cancel()
                watching.cancel()
        self._gate.metrics.requests.labels(status).inc()

    async def _answer(self, send: Send) -> int:
        deltas: list[Delta] = []
        while isinstance(update := await self._updates.get(), list):
            deltas += update
        if isinstance(update, ApiError):
            raise update
        data = await asyncio.to_thread(lambda: _encode(self._shape.whole(deltas, update)))
        await _begin(send, {"content-type": "application/json", "content-length": str(len(data))})
        await _write(send, data, last=True)
        return 200

    async def _stream(self, send: Send) -> int:
        kind = "text/event-stream; charset=utf-8"
        await _begin(send, {"content-type": kind, "cache-control": "no-cache", "x-accel-buffering": "no"})
        await _write(send, _events(self._shape.opening()))
        while isinstance(update := await self._updates.get(), list):
            await _write(send, _events(self._shape.chunks(update)))
        ending = self._shape.closing(update) if isinstance(update, Usage) else [update.body]
        await _write(send, _events(ending) + b"data: [DONE]\n\n", last=True)
        return 200 if isinstance(update, Usage) else update.status


async def _until_disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


async def _begin(send: Send, headers: Mapping[str, str]) -> None:
    encoded = [(name.encode(), value.encode()) for name, value in headers.items()]
    await send({"type": "http.response.start", "status": 200, "headers": encoded})


async def _write(send: Send, data: bytes, *, last: bool = False) -> None:
    """In small writes, since each waits for the client only before it is buffered."""
    for start in range(0, len(data), _WRITE_BYTES):
        stop = start + _WRITE_BYTES
        await send({"type": "http.response.body", "body": data[start:stop], "more_body": not last or stop < len(data)})


def _events(chunks: Iterable[Json]) -> bytes:
    return b"".join(b"data: %s\n\n" % _encode(chunk) for chunk in chunks)


def _encode(value: Json) -> bytes:
    """ASCII, so that no client splits an event at a Unicode line separator, and no terminal sees an escape."""
    return json.dumps(value, separators=(",", ":")).encode()
