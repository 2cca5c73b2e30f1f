"""Adds to uvicorn's HTTP connection the limits that it lacks: on stalled clients, and on a request's head."""

from __future__ import annotations

import asyncio
import time

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

MAX_HEAD = 1 << 16
LARGE_CHUNK = 1 << 14


class Connection(HttpToolsProtocol):
    """Is cut off once it has kept the server waiting for the keep-alive timeout.

    A client has that long to send a whole request, and that long to read the answer and start another.
    Each request's `state` holds `is_closed`, a function that tells whether the client has gone.
    """

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.app_state = {**self.app_state, "is_closed": transport.is_closing}
        self._unanswered = 0  # requests that have arrived whole, less answers
        self._head = 0  # bytes since the last that belonged to a body
        self._since = time.monotonic()
        self._watchdog = self.loop.call_later(self.timeout_keep_alive, self._check)

    def connection_lost(self, exc: Exception | None) -> None:
        self._watchdog.cancel()
        super().connection_lost(exc)

    def data_received(self, data: bytes | memoryview) -> None:
        self._head += len(data)
        super().data_received(data)
        if self._head > MAX_HEAD and not self.transport.is_closing():
            self.send_400_response(f"The request's headers are larger than {MAX_HEAD} bytes.")

    def on_message_begin(self) -> None:
        self._since = time.monotonic()
        super().on_message_begin()

    def on_body(self, body: bytes) -> None:
        self._head = 0
        if len(body) > LARGE_CHUNK and not self.cycle.body:
            self.cycle.body = b""  # type: ignore[assignment]  # a bytearray would copy it in, and out again
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._head = 0
        self._unanswered += 1
        super().on_message_complete()
        if not self.pipeline:  # uvicorn stops reading after a large body, and would not see the client leave
            self.flow.resume_reading()

    def on_response_complete(self) -> None:
        self._unanswered -= 1
        self._since = time.monotonic()
        if self.pipeline:
            super().on_response_complete()
        elif not self.transport.is_closing():  # the watchdog spares uvicorn a timer for each answer
            self.flow.resume_reading()

    def pause_writing(self) -> None:
        self._since = time.monotonic()
        super().pause_writing()

    def _check(self) -> None:
        left = self._since + self.timeout_keep_alive - time.monotonic()
        if self._unanswered > 0 and not self.flow.write_paused:  # the client is waiting for us
            left = self.timeout_keep_alive
        if left > 0:
            self._watchdog = self.loop.call_later(max(left, 0.01), self._check)
        else:
            self.transport.abort()
