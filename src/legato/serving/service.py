"""What the handlers of one server share."""

import asyncio
import contextlib
from collections import Counter
from collections.abc import Callable

from starlette.requests import HTTPConnection

from legato.serving.catalog import Catalog
from legato.serving.metrics import Metrics
from legato.serving.settings import Settings


class Service:
    def __init__(self, settings: Settings) -> None:
        self.settings, self.catalog = settings, Catalog(settings)
        #: The requests and sessions, by the type of their scope.
        self.running: Counter[str] = Counter()
        self.metrics = Metrics(self.running)
        #: Once it is set, live sessions send their last text and close.
        self.stopping = asyncio.Event()

    @classmethod
    def of(cls, connection: HTTPConnection) -> "Service":
        service: Service = connection.app.state.service
        return service


def on_this_loop(callback: Callable[..., object]) -> Callable[..., None]:
    """What a model's thread may call in its place, even after the server has stopped."""
    loop = asyncio.get_running_loop()

    def call(*args: object) -> None:
        with contextlib.suppress(RuntimeError):
            loop.call_soon_threadsafe(callback, *args)

    return call
