"""The WebSocket of a live session."""

import asyncio
import contextlib

from starlette.websockets import WebSocket, WebSocketDisconnect

from legato.serving.admission import at_end
from legato.serving.realtime.session import Session
from legato.serving.service import Service

# A client with so much unheard, over 5 minutes, or so many events unread, is not read meanwhile.
_MAX_QUEUED_BYTES, _MAX_UNSENT = 16 << 20, 1024
_SERVICE_RESTART = 1012


async def realtime(socket: WebSocket) -> None:
    await _Connection(socket).run()


class _Connection:
    def __init__(self, socket: WebSocket) -> None:
        self._socket, self._service = socket, Service.of(socket)
        self._has_output, self._has_room = asyncio.Event(), asyncio.Event()
        self._is_finishing = False
        self._session = Session(self._service, socket.query_params.get("model"), self._changed)
        at_end(socket, self._session.cancel)

    async def run(self) -> None:
        offered = self._socket.scope.get("subprotocols", ())
        await self._socket.accept("realtime" if "realtime" in offered else None)
        work = self._read(), self._write(), self._service.stopping.wait()
        reading, writing, stopping = tasks = [asyncio.ensure_future(x) for x in work]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            with contextlib.suppress(WebSocketDisconnect, OSError):
                for task in done:
                    task.result()
                if done == {stopping}:
                    reading.cancel()
                    self._is_finishing = True
                    self._session.finish()
                    await writing
        finally:
            for task in tasks:
                task.cancel()

    def _changed(self) -> None:
        self._has_room.set()
        if self._session.outbox or self._is_finishing:
            self._has_output.set()

    async def _read(self) -> None:
        session = self._session
        while (message := await self._socket.receive())["type"] == "websocket.receive":
            session.receive(message.get("text"))
            while session.queued_bytes > _MAX_QUEUED_BYTES or len(session.outbox) > _MAX_UNSENT:
                self._has_room.clear()
                await self._has_room.wait()

    async def _write(self) -> None:
        session = self._session
        while True:
            self._has_output.clear()
            while session.outbox:
                await self._socket.send_text(session.outbox.popleft())
            self._has_room.set()
            if self._is_finishing and session.is_idle:
                return await self._socket.close(_SERVICE_RESTART, "the server is stopping")
            await self._has_output.wait()
