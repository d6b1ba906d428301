"""Running the app in this process, with uvicorn."""

import asyncio
import ctypes
import gc
import logging
import os
import resource
import signal
import socket
import sys
import threading
import time
from types import FrameType

import uvicorn

import legato as lg
from legato.serving.access import is_loopback
from legato.serving.app import create_app
from legato.serving.errors import log
from legato.serving.service import Service
from legato.serving.settings import Settings

#: The largest event of a live session: OpenAI's 15 MiB of audio, in base64.
MAX_EVENT_BYTES = 21 << 20
# How long a model's thread may wait for the GIL while the event loop is busy. Python's is 5 ms.
_SWITCH_SECONDS = 0.0005
# Longer than clients keep a connection, so that none is closed just as it is used again.
_KEEP_ALIVE_SECONDS = 75
# While the server stops, how long a client may take nothing of what is sent to it.
_UNREAD_SECONDS = 60
# M_TRIM_THRESHOLD is what an arena may keep at its end, where `malloc_trim` does not reach. It
# would grow to 64 MiB. To set it also stops M_MMAP_THRESHOLD from growing, so that gets its most.
_MALLOC_SETTINGS = {-1: 8 << 20, -3: 32 << 20}
_TRIM_SECONDS = 10


def serve(settings: Settings) -> None:
    """Until a signal stops it. It answers `/health` while the models warm up."""
    require_safe(settings)
    log_to_standard_error()
    listener, service = listen(settings.host, settings.port), Service(settings)
    address = url(settings.host, listener.getsockname()[1])
    server, failures = Server(service), list[BaseException]()

    def load() -> None:
        try:
            warm_up(service)
            log.info("ready at %s", address)
        except BaseException as error:
            failures.append(error)
            server.should_exit = True

    log.info("listening at %s while the models warm up", address)
    loading = threading.Thread(target=load, name="legato-loading")
    loading.start()
    server.run([listener])
    for failure in failures:
        raise failure
    if not service.catalog.is_warm or server.force_exit:
        os._exit(0)  # Python would wait for a compiler, or for work that nobody will read.


def require_safe(settings: Settings) -> None:
    key = settings.api_key
    if key is not None and not (key and key.isascii() and key.isprintable() and " " not in key):
        raise lg.ArgumentError("an API key is one or more ASCII characters, without spaces")
    if not (key or is_loopback(settings.host)):
        raise lg.ArgumentError(
            f"other machines could reach {settings.host or 'every address'}, "
            "so it needs --api-key or LEGATO_API_KEY"
        )


def url(host: str, port: int) -> str:
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def log_to_standard_error() -> None:
    """Only our own lines. Those of uvicorn and the form parser may quote a request."""
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s legato: %(message)s"))
    log.handlers, log.propagate = [handler], False
    log.setLevel(logging.INFO)
    for name in ("uvicorn.error", "python_multipart"):
        logging.getLogger(name).setLevel(logging.CRITICAL)


def warm_up(service: Service) -> None:
    """Load the models, and suit this process to serving them."""
    service.catalog.load()
    # Each connection and each upload takes a descriptor, and the usual limit is 1024.
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    sys.setswitchinterval(_SWITCH_SECONDS)
    # A full collection would go through all the programs, and stall every request meanwhile.
    gc.collect()
    gc.freeze()
    threading.Thread(target=_keep_trimming, name="legato-trim", daemon=True).start()


def _keep_trimming() -> None:
    """glibc would keep the peak of each thread's arena, so that memory creeps up for hours."""
    if not hasattr(libc := ctypes.CDLL(None), "malloc_trim"):
        return
    for parameter, value in _MALLOC_SETTINGS.items():
        libc.mallopt(parameter, value)
    while True:
        libc.malloc_trim(0)
        time.sleep(_TRIM_SECONDS)


def listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family)
    except OSError as error:
        problem = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
        raise lg.ArgumentError(f"cannot listen at {url(host, port)}: {problem}") from None


class Server(uvicorn.Server):
    def __init__(self, service: Service) -> None:
        config = uvicorn.Config(
            create_app(service),
            loop="uvloop",
            http="httptools",
            ws="websockets-sansio",
            ws_max_size=MAX_EVENT_BYTES,
            ws_per_message_deflate=False,
            ws_ping_timeout=None,
            lifespan="off",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        )
        super().__init__(config)
        self._service = service

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """A stop that was asked for is a success. uvicorn would die of the signal afterwards."""
        self.force_exit = self.should_exit and sig == signal.SIGINT
        self.should_exit = True

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """uvicorn waits for requests, but would close WebSockets at once."""
        log.info("stopping, once %d requests have finished", self._service.running["http"])
        self._service.stopping.set()
        for server in self.servers:
            server.close()
        for connection in self.server_state.connections:
            # A transport that is closing counts too: it stays until all that it holds is sent.
            client = connection.transport.get_extra_info("socket")
            if client is not None and client.fileno() >= 0:
                client.setsockopt(socket.SOL_TCP, socket.TCP_USER_TIMEOUT, _UNREAD_SECONDS * 1000)
        while self._service.running["websocket"] and not self.force_exit:
            await asyncio.sleep(0.05)
        await super().shutdown(sockets)
