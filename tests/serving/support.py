"""Real servers on loopback: on a thread, with models that tests also call, or as the command."""

import contextlib
import io
import re
import socket
import subprocess
import sys
import threading
import time
from dataclasses import dataclass
from pathlib import Path

import httpx2
import openai
import pydantic
import soundfile

from legato.serving.server import Server
from legato.serving.service import Service
from legato.serving.settings import Settings
from tests.support import environment_with

RATE = 16000


def until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)
    return found


def encoded(samples, kind="WAV", rate=RATE, **options):
    file = io.BytesIO()
    soundfile.write(file, samples.T, rate, format=kind, **options)
    return f"clip.{kind.lower()}", file.getvalue()


def strictly(kind, body):
    """As one of `openai`'s types. Its client takes any body without a check."""
    return pydantic.TypeAdapter(kind).validate_python(body)


@dataclass
class Address:
    url: str

    def client(self, key="none"):
        options = {"max_retries": 0, "_strict_response_validation": True}
        return openai.OpenAI(base_url=f"{self.url}/v1", api_key=key, **options)

    def http(self, method, path, **options):
        return httpx2.request(method, self.url + path, timeout=60, trust_env=False, **options)

    def connect(self):
        return socket.create_connection(("127.0.0.1", int(self.url.rpartition(":")[2])), 60)

    def metric(self, name):
        found = re.search(f"^{re.escape(name)} (.*)", self.http("GET", "/metrics").text, re.M)
        return float(found[1]) if found else 0


@dataclass
class Served(Address):
    service: Service
    server: Server
    thread: threading.Thread


@contextlib.contextmanager
def on_a_thread(models, is_warm=True, **settings):
    """`models` are loaded already, and compile as they are used."""
    service = Service(Settings(models={}, **settings))
    service.catalog._models, service.catalog.is_warm = models, is_warm
    server, listener = Server(service), socket.create_server(("127.0.0.1", 0))
    thread = threading.Thread(target=server.run, args=([listener],))
    thread.start()
    try:
        yield Served(f"http://127.0.0.1:{listener.getsockname()[1]}", service, server, thread)
    finally:
        server.should_exit = True
        thread.join()


@dataclass
class Command(Address):
    process: subprocess.Popen
    log: Path


@contextlib.contextmanager
def as_the_command(folder, *arguments, **environment):
    """Once it is ready. Its temporary files would be in `folder / "tmp"`."""
    log, temporary = folder / "log", folder / "tmp"
    temporary.mkdir()
    command = [sys.executable, "-m", "legato", "serve", "--port", "0", *map(str, arguments)]
    with log.open("w") as file:
        variables = environment_with(**{"TMPDIR": str(temporary), **environment})
        process = subprocess.Popen(command, stdout=file, stderr=file, env=variables)

    def ready():
        assert process.poll() is None, log.read_text()
        return re.search(r"ready at (\S+)", log.read_text())

    try:
        yield Command(until(ready, 600)[1], process, log)
    finally:
        process.kill()
        process.wait()
