"""`legato serve --ray`, as a process with a cluster of its own."""

import contextlib
import importlib.util
import ipaddress
import re
import signal
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import openai
import psutil
import pytest
from websockets.exceptions import ConnectionClosed, ConnectionClosedError, InvalidStatus

from tests.serving.support import RATE, as_the_command, encoded, until
from tests.serving.test_realtime import COMPLETED, events, of_type, pcm, send
from tests.speech.voices import said
from tests.support import environment_with, run_python

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("ray"), reason="needs ray")

SPEECH = said("en-us")[0].samples
# Its file is sent to a replica in many pieces.
LONG = np.resize(SPEECH, 250 * RATE)
KEY, MOST = "sesame", 8
RUNNING, SESSIONS = "legato_requests_running", "legato_live_sessions"


@contextlib.contextmanager
def short_folder():
    """The paths of Ray's sockets may have only 107 bytes."""
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as folder:
        yield Path(folder)


def family(server):
    command = psutil.Process(server.process.pid)
    return [command, *command.children(recursive=True)]


def naming(text, processes):
    found = []
    for process in processes:
        with contextlib.suppress(psutil.Error):
            found += [process] * (str(text) in " ".join(process.cmdline()))
    return found


def replicas(server):
    return naming("ServeReplica", family(server))


@pytest.fixture(scope="module")
def ray_folder():
    with short_folder() as folder:
        yield folder


@pytest.fixture(scope="module")
def server(folders, ray_folder, tmp_path_factory):
    if psutil.cpu_count() < 2:
        pytest.skip("two replicas need two cores")
    arguments = (
        *("--model", f"p={folders['parakeet']}", "--device", "cpu", "--api-key", KEY),
        *("--ray", "local", "--workers", 2),
        *("--max-requests", MOST, "--max-sessions", MOST, "--max-upload-mib", 20),
    )
    with as_the_command(tmp_path_factory.mktemp("ray"), *arguments, RAY_TMPDIR=ray_folder) as made:
        yield made


@pytest.fixture
def client(server):
    with server.client(KEY).with_options(timeout=120) as made:
        yield made


def metric(server, name):
    text = server.http("GET", "/metrics", headers={"Authorization": f"Bearer {KEY}"}).text
    found = re.search(f"^{re.escape(name)} (.*)", text, re.M)
    return float(found[1]) if found else 0


def transcribe(client, samples, **options):
    file = "private.wav", encoded(samples, subtype="FLOAT")[1]
    return client.audio.transcriptions.create(file=file, model="p", **options)


def begin_upload(server, nbytes):
    connection = server.connect()
    connection.sendall(
        f"POST /v1/audio/transcriptions HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {KEY}\r\n"
        f"Content-Type: multipart/form-data; boundary=b\r\n"
        f"Content-Length: {nbytes}\r\n\r\n".encode()
    )
    return connection


def test_the_text_is_the_python_apis_and_the_metrics_are_of_all_replicas(server, client, models):
    clips = [SPEECH[: RATE + 2000 * n] for n in range(MOST)]
    before = metric(server, seconds := 'legato_audio_seconds_total{model="p"}')
    with ThreadPoolExecutor(MOST // 2) as pool:
        texts = list(pool.map(lambda x: transcribe(client, x).text, clips))
    assert texts == [models["parakeet"].transcribe(x).text for x in clips]
    assert metric(server, seconds) - before == pytest.approx(sum(map(len, clips)) / RATE)
    assert [x.id for x in client.models.list()] == [client.models.retrieve("p").id] == ["p"]
    assert server.http("GET", "/health").json() == {"status": "ok"}
    assert server.http("GET", "/").headers["Content-Type"].startswith("text/html")


def test_nothing_listens_beyond_loopback(server):
    listening = {
        (process.name(), x.laddr.ip.removeprefix("::ffff:"), x.laddr.port)
        for process in filter(is_alive, family(server))
        for x in process.net_connections()
        if x.status == psutil.CONN_LISTEN
    }
    assert len(listening) > 3 and not any("Proxy" in x[0] for x in listening)
    assert not [x for x in listening if not ipaddress.ip_address(x[1]).is_loopback]


def test_refusals_are_as_without_ray_and_a_client_that_leaves_frees_its_place(server, client):
    with pytest.raises(openai.AuthenticationError):
        transcribe(client.with_options(api_key="wrong"), SPEECH)
    with pytest.raises(InvalidStatus, match="401"):
        client.with_options(api_key="wrong").realtime.connect(model="p").enter()
    with pytest.raises(InvalidStatus, match="404"):
        client.realtime.connect(model="absent").enter()
    with pytest.raises(openai.BadRequestError):
        client.audio.transcriptions.create(file=("private.wav", b"no audio"), model="p")
    with begin_upload(server, 21 << 20) as connection:
        assert b" 413 " in connection.recv(100)
    with contextlib.ExitStack() as held:
        for _ in range(MOST):
            held.enter_context(begin_upload(server, 1000))
            held.enter_context(client.realtime.connect(model="p"))
        until(lambda: metric(server, RUNNING) == MOST)
        with pytest.raises(openai.RateLimitError):
            transcribe(client, SPEECH[:RATE])
        with pytest.raises(InvalidStatus, match="429"):
            client.realtime.connect(model="p").enter()
        assert server.http("GET", "/health").status_code == 200
    until(lambda: metric(server, RUNNING) == metric(server, SESSIONS) == 0)


def test_a_killed_replica_loses_only_what_it_held_and_is_restarted(server, client, models):
    victim, survivor = replicas(server)
    wanted = models["parakeet"].transcribe(SPEECH).text

    def finish(session):
        try:
            send(session, pcm(SPEECH[:RATE]).tobytes())
            session.input_audio_buffer.commit()
            return until(lambda: of_type(COMPLETED, events(session)))[0].transcript
        except ConnectionClosedError as error:
            return error.rcvd.code

    with contextlib.ExitStack() as held:
        sessions = [held.enter_context(client.realtime.connect(model="p")) for _ in range(MOST)]
        victim.kill()
        ends = [finish(x) for x in sessions]
    # Serve gives each to the replica that has fewer.
    assert 0 < ends.count(1011) < MOST and len(set(ends)) == 2
    assert [transcribe(client, SPEECH).text for _ in range(4)] == [wanted] * 4
    until(lambda: "2 of 2 replicas" in server.log.read_text(), 300)
    assert survivor in (now := replicas(server)) and len(now) == 2 and victim not in now


@pytest.mark.slow
def test_streams_of_a_killed_replica_end_in_errors(server, client, models):
    restarts = server.log.read_text().count("2 of 2 replicas")
    victim, _ = replicas(server)
    with ThreadPoolExecutor(4) as pool:
        streams = list(pool.map(lambda _: transcribe(client, LONG, stream=True), range(4)))
    victim.kill()
    ends = []
    for stream in streams:
        try:
            *_, done = stream
            ends.append(done.text)
        except openai.APIError as error:
            ends.append(error.code)
    assert set(ends) <= {"replica_lost", models["parakeet"].transcribe(LONG).text}
    until(lambda: server.log.read_text().count("2 of 2 replicas") > restarts, 300)


def test_sigterm_lets_work_finish_and_leaves_no_process_and_nothing_private(
    server, client, models, ray_folder
):
    """It must be the last that uses `server`."""
    assert server.http("POST", f"/v1/completions?key={KEY}").status_code == 401
    processes = family(server)
    with client.realtime.connect(model="p", extra_query={"key": KEY}) as session:
        send(session, pcm(SPEECH[:RATE]).tobytes())
        stream = transcribe(client, LONG, stream=True, extra_query={"key": KEY})
        server.process.send_signal(signal.SIGTERM)
        live = []
        with pytest.raises(ConnectionClosed, match="1012"):
            live += session
    *_, done = stream
    assert done.text == models["parakeet"].transcribe(LONG).text
    assert live[-1].type == COMPLETED and live[-1].transcript
    assert server.process.wait(120) == 0
    until(lambda: not any(map(is_alive, processes)))
    logs = [x for x in ray_folder.rglob("*") if x.is_file()]
    assert len(logs) > 10 and "Traceback" not in server.log.read_text()
    for file in (*logs, server.log):
        private = KEY, "private.wav", done.text[:20], "WAVEfmt"
        assert not [x for x in private if x.encode() in file.read_bytes()], file


def is_alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE


def test_without_ray_serve_the_error_names_the_extra():
    code = "import sys; sys.modules['ray'] = None; from legato.cli.main import main; main()"
    done = run_python("-c", code, "serve", "--model", "absent", "--ray", "local")
    assert done.returncode == 1 and 'extra "ray"' in done.stderr


@pytest.mark.slow
def test_a_model_that_fails_to_load_is_one_error_line(tmp_path):
    with short_folder() as folder:
        arguments = "serve", "--model", tmp_path, "--port", 0, "--ray", "local", "--device", "cpu"
        done = run_python("-m", "legato", *arguments, RAY_TMPDIR=folder)
        until(lambda: not naming(folder, psutil.process_iter()))
    assert done.returncode == 1 and "Traceback" not in done.stderr
    assert re.fullmatch("legato: error: .*config.json.*", done.stderr.splitlines()[-1])


ON_LOOPBACK = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": 0}
ANOTHERS_CLUSTER = """
import sys, ray
from ray import serve
found = ray.init("local", num_cpus=2, include_dashboard=False)
serve.start(proxy_location="Disabled")
theirs = serve.deployment(name="f", ray_actor_options={"num_cpus": 0})(lambda: 1)
serve.run(theirs.bind(), name="theirs", route_prefix=None)
print("said", found.address_info["gcs_address"], flush=True)
for _ in sys.stdin:
    print("said", *serve.status().applications, flush=True)
"""


@pytest.mark.slow
def test_on_anothers_cluster_only_our_application_is_removed(folders, models, tmp_path):
    def answer():
        return next(x for x in owner.stdout if x.startswith("said ")).split()[1:]

    def applications():
        print(file=owner.stdin, flush=True)
        return answer()

    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with (
        short_folder() as folder,
        subprocess.Popen(
            [sys.executable, "-c", ANOTHERS_CLUSTER],
            env=environment_with(RAY_TMPDIR=folder, RAY_USAGE_STATS_ENABLED=0, **ON_LOOPBACK),
            **pipes,
        ) as owner,
    ):
        arguments = "--model", f"p={folders['parakeet']}", "--device", "cpu", "--ray", *answer()
        for number, status in ((signal.SIGTERM, 0), (signal.SIGKILL, -9)):
            (here := tmp_path / number.name).mkdir()
            with as_the_command(here, *arguments, RAY_TMPDIR=folder, **ON_LOOPBACK) as server:
                text = transcribe(server.client(), SPEECH).text
                assert text == models["parakeet"].transcribe(SPEECH).text
                foreign = server.http("POST", "/v1/completions", headers={"Host": "other"})
                assert foreign.status_code == 403 and len(applications()) == 2
                server.process.send_signal(number)
                assert server.process.wait(120) == status
            until(lambda: applications() == ["theirs"], 120)
