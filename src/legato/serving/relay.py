"""Carrying a request's ASGI messages to a replica, and those of its answer back.

The call of a Serve handle takes a small body along, and streams the answer. Nothing can be added
to a call once it is made, so a large body and a live session's events go through the `Relay`.
"""

import asyncio
import contextlib
import logging
import os
import secrets
from collections import Counter
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from typing import Any

import ray
from ray import serve
from ray.serve.exceptions import RayServeException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

import legato as lg
from legato.serving.app import create_app
from legato.serving.errors import ApiError, log
from legato.serving.responses import to_json
from legato.serving.server import warm_up
from legato.serving.service import Service
from legato.serving.settings import Settings

# A body goes in pieces of about this size. Larger ones take fewer calls and more memory.
_PIECE_BYTES = 1 << 20
# How long a request waits for a replica, when none is left.
_MAX_WAIT_SECONDS = 30
_INTERNAL_ERROR = 1011
# It follows the last event of a live session that is to send its last text.
_STOP = "legato.stop"
# The counters of `Metrics` that only a replica can know, with their labels in order.
_USAGE = {"audio_seconds": ("model",), "tokens": ("model", "kind")}


@dataclass(frozen=True)
class Reply:
    """What a replica has sent for one request, and counted and logged for any, since its last."""

    messages: list[Message]
    usage: Counter[tuple[str, ...]]
    errors: list[str]


@dataclass
class Starts:
    """What replicas have said as they loaded."""

    begun: int = 0
    failures: list[str] = field(default_factory=list)
    entries: list[dict[str, Any]] = field(default_factory=list)


class Relay:
    """An actor. It holds one message of each request, so a slow replica slows its client."""

    def __init__(self) -> None:
        self._boxes: dict[str, asyncio.Queue[Message]] = {}
        self._waiting: dict[str, set[asyncio.Future[Any]]] = {}
        self._starts = Starts()

    async def open(self, box: str) -> None:
        self._boxes[box], self._waiting[box] = asyncio.Queue(1), set()

    async def close(self, box: str) -> None:
        self._boxes.pop(box, None)
        for waiting in self._waiting.pop(box, ()):
            waiting.cancel()

    async def put(self, box: str, message: Message) -> bool:
        """False if the box is closed, or was lost in a restart of this actor."""
        return box in self._boxes and bool(await self._wait(box, self._boxes[box].put(message)))

    async def take(self, box: str) -> Message | None:
        taken = box in self._boxes and await self._wait(box, self._boxes[box].get())
        return taken.result() if taken else None

    async def _wait(self, box: str, work: Any) -> asyncio.Future[Any] | None:
        task, waiting = asyncio.ensure_future(work), self._waiting[box]
        waiting.add(task)
        await asyncio.wait([task])
        waiting.remove(task)
        return None if task.cancelled() else task

    async def began(self) -> None:
        self._starts.begun += 1

    async def failed(self, problem: str) -> None:
        self._starts.failures.append(problem)

    async def loaded(self, entries: list[dict[str, Any]]) -> None:
        self._starts.entries = entries

    async def starts(self) -> Starts:
        """Those since it was last asked."""
        starts, self._starts = self._starts, Starts()
        return starts

    async def forever(self) -> None:
        await asyncio.Future()


class Replica:
    """A Serve deployment. Serve gives it no request before it is made."""

    async def __init__(self, settings: Settings, relay: Any) -> None:  # type: ignore[misc]
        self._relay, self._service = relay, Service(settings)
        self._app, self._errors = create_app(self._service), _Errors()
        self._counted = Counter[tuple[str, ...]]()
        log.handlers, log.propagate = [self._errors], False
        # The form parser may quote a request.
        logging.getLogger("python_multipart").setLevel(logging.CRITICAL)
        _keep_grpc_on_loopback()
        self._watching = asyncio.create_task(self._end_with_the_command())
        await relay.began.remote()
        try:
            await asyncio.to_thread(warm_up, self._service)
        except Exception as error:
            is_ours = isinstance(error, lg.Error)
            await relay.failed.remote(getattr(error, "message") if is_ours else repr(error))  # noqa: B009
            raise
        await relay.loaded.remote(self._service.catalog.entries())

    async def _end_with_the_command(self) -> None:
        """The relay dies with a command that is killed. Serve would keep the GPUs for ever."""
        with contextlib.suppress(ray.exceptions.RayActorError):
            await self._relay.forever.options(max_task_retries=-1).remote()
        await asyncio.to_thread(serve.delete, serve.get_replica_context().app_name, False)

    async def exchange(self, scope: Scope, first: Message, box: str | None) -> AsyncIterator[Reply]:
        """The first reply is empty, and says that the request is this replica's."""
        unread, unsent, changed = [first], list[Message](), asyncio.Event()

        async def receive() -> Message:
            if unread:
                return unread.pop()
            # If the client leaves, the call is cancelled.
            message = await (self._relay.take.remote(box) if box else asyncio.Future())
            if message and message["type"] == _STOP:
                self._service.stopping.set()
                await asyncio.Future()
            return message or {"type": f"{scope['type']}.disconnect", "code": _INTERNAL_ERROR}

        async def send(message: Message) -> None:
            unsent.append(message)
            changed.set()

        yield self._reply([])
        handling = asyncio.ensure_future(self._app(scope, receive, send))
        handling.add_done_callback(lambda _: changed.set())
        try:
            while unsent or not handling.done():
                await changed.wait()
                changed.clear()
                messages, unsent = unsent, []
                yield self._reply(messages)
            handling.result()
        finally:
            handling.cancel()

    def _reply(self, messages: list[Message]) -> Reply:
        counted = Counter[tuple[str, ...]]()
        for name, labels in _USAGE.items():
            for sample in getattr(self._service.metrics, name).collect()[0].samples:
                if sample.name.endswith("_total"):
                    counted[name, *(sample.labels[x] for x in labels)] = sample.value
        usage, self._counted = counted - self._counted, counted
        errors, self._errors.lines = self._errors.lines, []
        return Reply(messages, usage, errors)


def _keep_grpc_on_loopback() -> None:
    """Serve opens a port on every address for calls by gRPC, which we do not make."""
    from ray.serve._private import replica

    replica.add_port_to_grpc_server = lambda server, _: server.add_insecure_port("127.0.0.1:0")


class _Errors(logging.Handler):
    """They belong in the command's log, to which a failed request's answer points."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.lines: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        self.lines.append(f"replica {os.getpid()}: {record.getMessage()}")


@dataclass
class Link:
    """The way to the replicas. `handle` is set once they are deployed."""

    service: Service
    relay: Any
    handle: Any = None


class Forward:
    """The innermost middleware. Whatever needs no model is answered in this process."""

    def __init__(self, app: ASGIApp, link: Link) -> None:
        self._app, self._link = app, link

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        needs_model = scope["type"] == "websocket" or scope["method"] == "POST"
        if needs_model and scope["path"].startswith("/v1/"):
            await _Forwarding(self._link, scope, receive, send).run()
        else:
            await self._app(scope, receive, send)


class _Forwarding:
    def __init__(self, link: Link, scope: Scope, receive: Receive, send: Send) -> None:
        self._link, self._scope, self._receive, self._send = link, scope, receive, send
        self._is_live = scope["type"] == "websocket"
        self._is_accepted = self._is_over = False
        self._is_taken, self._sending = asyncio.Event(), asyncio.Lock()

    async def run(self) -> None:
        try:
            await self._exchange()
        except (ray.exceptions.RayError, RayServeException, TimeoutError, _Lost):
            problem = "the replica that had the request was lost, or there is none; try again"
            error = ApiError(problem, status=503, code="replica_lost")
            log.error("a request was lost with its replica")
            if not self._is_accepted:
                raise error from None
            event = {"type": "error", "event_id": "event_lost", "error": error.fields}
            with contextlib.suppress(OSError):
                await self._send({"type": "websocket.send", "text": to_json(event)})
                await self._send({"type": "websocket.close", "code": _INTERNAL_ERROR})

    async def _exchange(self) -> None:
        relay, first = self._link.relay, await self._piece()
        box = secrets.token_hex(12) if self._is_live or first["more_body"] else None
        with contextlib.ExitStack() as cleanup:
            if box:
                cleanup.callback(relay.close.remote, box)
                await relay.open.remote(box)
            call = self._link.handle.exchange.remote(_without_secrets(self._scope), first, box)
            cleanup.callback(lambda: self._is_over or call.cancel())
            tasks = [asyncio.create_task(self._answer(call))]
            tasks += [asyncio.create_task(self._pass_on(box))] if box else []
            for task in tasks:
                cleanup.callback(task.cancel)
            while not tasks[0].done():
                pending = [x for x in tasks if not x.done()]
                done, _ = await asyncio.wait(pending, return_when=asyncio.FIRST_COMPLETED)
                for task in done:
                    task.result()

    async def _piece(self) -> Message:
        if self._is_live:
            return await self._receive()
        body, has_more = bytearray(), True
        while has_more and len(body) < _PIECE_BYTES:
            message = await self._receive()
            body += message.get("body", b"")
            has_more = message.get("more_body", False)
        return {"type": "http.request", "body": bytes(body), "more_body": has_more}

    async def _pass_on(self, box: str) -> None:
        # Serve may offer a call to several replicas. None may read any of it until one has it.
        await self._is_taken.wait()
        has_more = True
        while has_more:
            message = await (self._event() if self._is_live else self._piece())
            if not await self._link.relay.put.remote(box, message):
                raise _Lost
            has_more = message["type"] == "websocket.receive" or message.get("more_body", False)
            self._is_over |= message["type"] == "websocket.disconnect"

    async def _event(self) -> Message:
        # A client that does not read is not read, since Ray would keep all that it is sent.
        async with self._sending:
            work = self._receive(), self._link.service.stopping.wait()
        receiving, _ = tasks = [asyncio.ensure_future(x) for x in work]
        try:
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            event: Any = receiving.result() if receiving.done() else {"type": _STOP}
            return dict(event)
        finally:
            for task in tasks:
                task.cancel()

    async def _answer(self, call: Any) -> None:
        async with asyncio.timeout(_MAX_WAIT_SECONDS):
            self._note(await anext(call))
        self._is_taken.set()
        async for reply in call:
            self._note(reply)
            async with self._sending:
                try:
                    for message in reply.messages:
                        await self._send(message)
                        self._is_accepted |= message["type"] == "websocket.accept"
                except OSError:  # The client of a live session has left.
                    return
            if reply.messages and _is_last(reply.messages[-1]):
                self._is_over = True
                return
        if not self._is_over:
            raise _Lost

    def _note(self, reply: Reply) -> None:
        for (name, *labels), amount in reply.usage.items():
            getattr(self._link.service.metrics, name).labels(*labels).inc(amount)
        for line in reply.errors:
            log.error("%s", line)


class _Lost(Exception):
    pass


def _is_last(message: Message) -> bool:
    kind: str = message["type"]
    is_body = kind.endswith("http.response.body")
    return kind == "websocket.close" or (is_body and not message.get("more_body"))


def _without_secrets(scope: Scope) -> Scope:
    """The key has been checked here, and to a replica this process is a local client."""
    headers = [x for x in scope["headers"] if x[0] in (b"content-type", b"content-length")]
    names = "type", "asgi", "method", "path", "query_string", "extensions"
    return {name: scope[name] for name in names if name in scope} | {
        "headers": [(b"host", b"localhost"), *headers],
        "subprotocols": [x for x in scope.get("subprotocols", ()) if x == "realtime"],
    }
