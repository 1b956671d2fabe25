"""The life of an accepted request: it takes a place in the queue, is sampled and sent, and frees the place."""

import asyncio
import json
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import ExitStack, contextmanager, suppress

from fastapi import Request as HttpRequest
from fastapi.responses import Response, StreamingResponse
from sse_starlette import EventSourceResponse

from anabranch.engine.request import Request
from anabranch.server.bodies import ChatBody, TextBody
from anabranch.server.choice import Delta
from anabranch.server.deployment import Deployment
from anabranch.server.engine_loop import EngineLoop, Submission
from anabranch.server.errors import CLIENT_LEFT, ApiError, as_api_error, client_left
from anabranch.server.formatter import Json, ResponseFormatter
from anabranch.strategies.driver import StrategyDriver

_WRITE_BYTES = 2**16


class Completion:
    """Call `respond`, and send what it returns, inside `admitted`."""

    def __init__(self, deployment: Deployment, engine_loop: EngineLoop, body: ChatBody | TextBody) -> None:
        self._engine_loop = engine_loop
        self._body = body
        self._requests = deployment.requests(body)
        self._driver = deployment.driver(body, self._requests)
        self._formatter = ResponseFormatter(deployment, body, self._requests[0])
        self._accepted = time.monotonic()
        self._status = 200
        self._was_read = False
        self._cancellations = ExitStack()
        self._finished: list[Delta] = []

    @contextmanager
    def admitted(self) -> Iterator[None]:
        with self._engine_loop.places(len(self._requests)), self._cancellations:
            yield
            self._engine_loop.metrics.requests.labels(self._status if self._was_read else CLIENT_LEFT).inc()

    async def respond(self, request: HttpRequest) -> Response:
        if self._body.stream:
            return EventSourceResponse(self._until_read(self._events(), request), sep="\n", ping=0)
        answering = asyncio.create_task(self._whole())
        leaving = asyncio.ensure_future(request.receive())  # After the body, only a disconnection can come.
        await asyncio.wait([answering, leaving], return_when=asyncio.FIRST_COMPLETED)
        leaving.cancel()
        if answering.cancel():
            raise client_left()
        data = answering.result()
        parts, headers = self._until_read(_in_parts(data), request), {"content-length": str(len(data))}
        return StreamingResponse(parts, headers=headers, media_type="application/json")

    async def _until_read(self, parts: AsyncIterator[str], request: HttpRequest) -> AsyncIterator[str]:
        async for part in parts:
            yield part
        self._was_read = not await request.is_disconnected()

    async def _whole(self) -> str:
        deltas = sorted([delta async for delta in self._deltas()])
        usage = self._usage()
        return await asyncio.to_thread(self._formatter.answer, deltas, usage)  # Many alternatives take a while.

    async def _events(self) -> AsyncIterator[str]:
        try:
            for chunk in self._formatter.openings(1 if self._driver else len(self._requests)):
                yield chunk
            async for delta in self._deltas():
                if delta.text or delta.finish or (self._body.stream_paths and delta.pieces):
                    yield self._formatter.answer([delta])
            usage = self._usage()
            if self._body.stream_options.include_usage:
                yield self._formatter.answer([], usage)
        except Exception as error:
            refusal = as_api_error(error)
            self._status = refusal.status
            yield json.dumps(refusal.body)
        yield "[DONE]"

    def _deltas(self) -> AsyncIterator[Delta]:
        return self._decide(self._driver) if self._driver else self._sample(self._requests, self._body.stream)

    async def _decide(self, driver: StrategyDriver) -> AsyncIterator[Delta]:
        responses: list[Delta] = []
        while not driver.decision:
            wave = sorted([delta async for delta in self._sample(driver.wave, streams=False)])
            responses += wave
            await asyncio.to_thread(driver.advance, [delta.trace for delta in wave if delta.trace])
        fields = self._formatter.decision(driver.decision, driver.tally, responses)
        yield responses[driver.decision.winner]._replace(choice=0, fields=fields)

    async def _sample(self, requests: list[Request], streams: bool) -> AsyncIterator[Delta]:
        loop = asyncio.get_running_loop()
        updates: asyncio.Queue[Delta | ApiError] = asyncio.Queue()

        def deliver(update: Delta | ApiError) -> None:
            with suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(updates.put_nowait, update)

        earlier = len(self._finished)
        accepted = None if earlier else self._accepted
        submission = Submission(requests, self._body.stop, self._formatter.opening, streams, deliver, accepted)
        self._engine_loop.submit(submission)
        self._cancellations.callback(self._engine_loop.cancel, submission)
        while len(self._finished) < earlier + len(requests):
            update = await updates.get()
            if isinstance(update, ApiError):
                raise update
            if update.finish:
                self._finished.append(update)
            yield update

    def _usage(self) -> Json:
        """Count the finished request, for its client and in the metrics. A prompt that responses share counts once."""
        prompts = {tuple(delta.trace.prompt_ids) for delta in self._finished if delta.trace}
        total, critical, cut_paths = map(sum, zip(*(delta.counts for delta in self._finished), strict=True))
        if self._driver and self._driver.decision:
            critical = self._driver.decision.critical_tokens
        usage = {"prompt_tokens": sum(map(len, prompts)), "completion_tokens": total, "critical_tokens": critical}
        self._engine_loop.metrics.record_request(usage, time.monotonic() - self._accepted)
        return usage | {"cut_paths": cut_paths, "total_tokens": usage["prompt_tokens"] + total}


async def _in_parts(data: str) -> AsyncIterator[str]:
    """A write waits for the client only before it starts, so one large write would not wait for a slow reader."""
    for start in range(0, len(data), _WRITE_BYTES):
        yield data[start : start + _WRITE_BYTES]
