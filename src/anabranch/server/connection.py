"""Closes the connections of clients that fall silent. Uvicorn does so only between one request and the next."""

import asyncio

from uvicorn.protocols.http.h11_impl import H11Protocol


def with_timeout(seconds: float) -> type[asyncio.Protocol]:
    """The protocol for a server that waits this long for a request's headers, and for a client to read on."""

    class Connection(H11Protocol):
        _headers_due: asyncio.TimerHandle | None = None
        _reading_due: asyncio.TimerHandle | None = None

        def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
            super().connection_made(transport)
            transport.set_write_buffer_limits(0)  # Any unsent byte would keep a closed connection open.
            self._headers_due = self._abort_after(seconds)

        def data_received(self, data: bytes) -> None:
            super().data_received(data)
            if self.cycle and not self.cycle.response_complete:  # The route has its own limit for the body.
                _cancel(self._headers_due)
                self._headers_due = None
            elif not self._headers_due:  # Further bytes do not renew it, so a trickle cannot hold the connection.
                self._headers_due = self._abort_after(seconds)

        def pause_writing(self) -> None:
            super().pause_writing()
            self._reading_due = self._abort_after(seconds)  # The response then ends as if its client had left.

        def resume_writing(self) -> None:
            super().resume_writing()
            _cancel(self._reading_due)

        def connection_lost(self, exc: Exception | None) -> None:
            super().connection_lost(exc)
            _cancel(self._headers_due)
            _cancel(self._reading_due)

        def _abort_after(self, delay: float) -> asyncio.TimerHandle:
            return self.loop.call_later(delay, self.transport.abort)

    return Connection


def _cancel(timer: asyncio.TimerHandle | None) -> None:
    if timer:
        timer.cancel()
