"""What Prometheus is told. No label comes from a request."""

from collections import Counter as Tally

from prometheus_client import (
    CONTENT_TYPE_LATEST,
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    ProcessCollector,
    generate_latest,
)
from starlette.responses import Response

_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300, 1800)


class Metrics:
    def __init__(self, running: Tally[str]) -> None:
        self._registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.requests = Counter(
            "legato_requests", "Requests that have ended.", ["route", "status"], registry=registry
        )
        self.seconds = Histogram(
            "legato_request_seconds", "Their times.", ["route"], registry=registry, buckets=_SECONDS
        )
        self.audio_seconds = Counter(
            "legato_audio_seconds", "Audio that was transcribed.", ["model"], registry=registry
        )
        self.tokens = Counter(
            "legato_tokens", "Of prompts and completions.", ["model", "kind"], registry=registry
        )
        requests = Gauge("legato_requests_running", "Running or waiting.", registry=registry)
        requests.set_function(lambda: running["http"])
        sessions = Gauge("legato_live_sessions", "Open WebSockets.", registry=registry)
        sessions.set_function(lambda: running["websocket"])

    def response(self) -> Response:
        return Response(generate_latest(self._registry), media_type=CONTENT_TYPE_LATEST)
