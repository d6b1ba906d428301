"""Who is let in, and how much."""

import logging
import socket

import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families
from websockets.exceptions import InvalidStatus
from websockets.frames import Frame, Opcode
from websockets.sync.client import connect

from legato.serving import admission
from legato.serving.settings import Limits
from tests.serving.support import on_a_thread, until
from tests.support import SAMPLE

UPLOAD = (
    b"POST /v1/audio/transcriptions HTTP/1.1\r\nHost: localhost\r\n"
    b"Content-Type: multipart/form-data; boundary=b\r\n"
)
UPGRADE = (
    b"GET /v1/realtime HTTP/1.1\r\nHost: localhost\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n"
    b"Sec-WebSocket-Version: 13\r\nSec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==\r\n\r\n"
)
PART = b'--b\r\nContent-Disposition: form-data; name="file"; filename="a"\r\n\r\n'


def status_of(connection):
    return int(connection.recv(4096).split()[1])


def socket_of(server, **options):
    return connect(server.url.replace("http", "ws") + "/v1/realtime", proxy=None, **options)


def test_the_models_are_listed(client):
    assert [x.id for x in client.models.list()] == ["whisper", "parakeet", "llama"]
    assert client.models.retrieve("llama").task == "text-generation"
    with pytest.raises(openai.NotFoundError):
        client.models.retrieve("a/b")


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "localhost:1"}, 200),
        ({"Host": "[::1]:8000", "Origin": "http://[::1]:8000"}, 200),
        ({"Host": "rebound.example"}, 403),
        ({"Host": "localhost.example", "Origin": "http://localhost.example"}, 403),
        ({"Host": "127.0.0.1.example"}, 403),
        ({"Origin": "http://localhost:3000"}, 403),
        ({"Origin": "null"}, 403),
    ],
)
def test_without_a_key_a_foreign_host_or_origin_is_refused(served, headers, status):
    for path in ("/v1/models", "/", "/metrics"):
        assert served.http("GET", path, headers=headers).status_code == status


def test_without_a_key_a_foreign_page_gets_no_websocket(served):
    with pytest.raises(InvalidStatus, match="403"), socket_of(served, origin="https://a.example"):
        pass


def test_with_a_key_all_but_the_page_and_health_need_it(models):
    with on_a_thread(models, api_key="k/y=") as server:
        assert server.client("k/y=").models.list().data
        with pytest.raises(openai.AuthenticationError):
            server.client("k/y").models.list()
        paths = "/", "/health", "/metrics", "/v1/models", "/v1/other"
        found = [server.http("GET", x, headers={"Host": "a.example"}).status_code for x in paths]
        assert found == [200, 200, 401, 401, 401]
        with pytest.raises(InvalidStatus, match="401"), socket_of(server):
            pass
        protocols = ["realtime", "openai-insecure-api-key.k%2Fy%3D"]
        with socket_of(server, subprotocols=protocols) as socket:
            assert socket.subprotocol == "realtime" and "session.created" in socket.recv()


def test_until_the_models_are_warm_health_and_requests_say_so(models):
    with on_a_thread(models, is_warm=False) as server:
        health = server.http("GET", "/health")
        assert (health.status_code, health.json()) == (503, {"status": "warming_up"})
        with pytest.raises(openai.InternalServerError, match="warming up"):
            server.client().audio.transcriptions.create(file=SAMPLE, model="whisper")
        server.service.catalog.is_warm = True
        assert server.http("GET", "/health").json() == {"status": "ok"}


def test_an_upload_that_is_too_large_is_refused_before_its_end(models):
    with on_a_thread(models, limits=Limits(upload_mib=1)) as server:
        with server.connect() as stated:
            stated.sendall(UPLOAD + b"Content-Length: 1048577\r\n\r\n")
            assert status_of(stated) == 413
        with server.connect() as chunked:
            data = PART + bytes(1 << 20)
            chunked.sendall(UPLOAD + b"Transfer-Encoding: chunked\r\n\r\n%x\r\n" % len(data) + data)
            assert status_of(chunked) == 413
        with pytest.raises(openai.APIStatusError, match="limit of 1 MiB"):
            server.client().audio.transcriptions.create(file=bytes(30 << 20), model="whisper")


def test_a_full_server_refuses_at_once_until_a_client_leaves_or_stalls(models, monkeypatch):
    with on_a_thread(models, limits=Limits(requests=1, sessions=1)) as server:
        with server.connect() as first, socket_of(server):
            first.sendall(UPLOAD + b"Content-Length: 999\r\n\r\n" + PART)
            until(lambda: server.metric("legato_requests_running"))
            with pytest.raises(openai.RateLimitError, match="limit of 1 requests"):
                server.client().completions.create(model="llama", prompt="a")
            with pytest.raises(InvalidStatus, match="429"), socket_of(server):
                pass
        until(lambda: not server.service.running.total())
        monkeypatch.setattr(admission, "_MAX_PAUSE_SECONDS", 0.05)
        with server.connect() as stalled:
            stalled.sendall(UPLOAD + b"Content-Length: 999\r\n\r\n")
            assert status_of(stalled) == 408


@pytest.mark.parametrize("is_closing", [False, True])
@pytest.mark.parametrize("is_live", [False, True])
def test_a_client_that_reads_nothing_does_not_keep_the_server_from_stopping(
    is_live, is_closing, models, monkeypatch
):
    monkeypatch.setattr("legato.serving.server._UNREAD_SECONDS", 1)
    with on_a_thread(models) as served, served.connect() as client:
        connections = served.server.server_state.connections
        (transport,) = (x.transport for x in until(lambda: list(connections)))
        transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
        client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        if is_live:
            client.sendall(UPGRADE)
            assert status_of(client) == 101
            client.sendall(Frame(Opcode.TEXT, b"{}").serialize(mask=True) * 5000)
        else:
            client.sendall(b"GET /metrics HTTP/1.1\r\nHost: localhost\r\n\r\n" * 500)
        until(lambda: transport.get_write_buffer_size() > 1 << 16)
        if is_closing:  # As the keep-alive timer or the end of a session leaves it.
            served.server.servers[0].get_loop().call_soon_threadsafe(transport.close)
            until(transport.is_closing)
        served.server.should_exit = True
        served.thread.join(20)
        assert not served.thread.is_alive()


def test_a_fault_of_the_model_is_a_500_whose_log_quotes_nothing_and_the_next_request_works(
    client, models, monkeypatch, caplog
):
    secret = "private words"

    def fail(*_):
        raise RuntimeError(secret)

    with monkeypatch.context() as patch, caplog.at_level(logging.INFO, "legato.serving"):
        patch.setattr(models["parakeet"]._programs, "launch", fail)
        with pytest.raises(openai.InternalServerError, match="RuntimeError"):
            client.audio.transcriptions.create(file=SAMPLE, model="parakeet")
    assert "RuntimeError" in caplog.text and secret not in caplog.text
    assert client.audio.transcriptions.create(file=SAMPLE, model="parakeet").text


def test_metrics_are_prometheus_and_count_by_route(served):
    name = 'legato_requests_total{route="other",status="404"}'
    before = served.metric(name)
    assert served.http("GET", "/private/path").json()["error"]["message"] == "Not Found"
    until(lambda: served.metric(name) == before + 1)
    text = served.http("GET", "/metrics").text
    families = {x.name for x in text_string_to_metric_families(text)}
    assert {"legato_request_seconds", "process_resident_memory_bytes"} <= families
    assert "private" not in text
