"""`legato serve` as a process."""

import signal
import socket

import numpy as np
import pytest
from websockets.exceptions import ConnectionClosed

from tests.serving.support import RATE, as_the_command, encoded, until
from tests.serving.test_realtime import COMPLETED, pcm, send
from tests.speech.voices import said

SPEECH = said("en-us")[0].samples


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--host", "0.0.0.0"], "needs --api-key"),
        (["--host", ""], "needs --api-key"),
        (["--api-key", ""], "one or more ASCII"),
        (["--model", "m=a", "--model", "m=b"], "a name of its own"),
        (["--workers", "2"], "needs --ray"),
    ],
)
def test_what_is_unsafe_or_unclear_is_refused_before_anything_loads(command, arguments, message):
    status, _, errors = command("serve", "--model", "absent", *arguments)
    assert status == 1 and message in errors


def test_a_port_that_is_taken_and_a_folder_with_no_model_are_one_line_errors(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for port, message in ((taken.getsockname()[1], "in use"), (0, "config.json")):
            (folder := tmp_path / str(port)).mkdir()
            with (
                pytest.raises(AssertionError, match=f"legato: error: .*{message}"),
                as_the_command(folder, "--model", folder, "--port", port),
            ):
                pass


def test_sigterm_lets_requests_and_sessions_finish_and_nothing_private_is_left(
    folders, models, tmp_path
):
    long = np.resize(SPEECH, 250 * RATE)
    arguments = "--model", f"p={folders['parakeet']}", "--device", "cpu"
    with as_the_command(tmp_path, *arguments, LEGATO_API_KEY="sesame") as server:
        client = server.client("sesame")
        assert server.http("GET", "/v1/models?key=sesame").status_code == 401
        with client.realtime.connect(model="p") as session:
            send(session, pcm(SPEECH[:RATE]).tobytes())
            file = "private.wav", encoded(long, subtype="FLOAT")[1]
            stream = client.audio.transcriptions.create(file=file, model="p", stream=True)
            server.process.send_signal(signal.SIGTERM)
            live = []
            with pytest.raises(ConnectionClosed, match="1012"):
                live += session
        *_, done = stream
        until(lambda: server.process.poll() is not None)
    assert done.text == models["parakeet"].transcribe(long).text
    assert live[-1].type == COMPLETED and live[-1].transcript
    assert server.process.returncode == 0 and not list((tmp_path / "tmp").iterdir())
    log = server.log.read_text()
    assert "/v1/audio/transcriptions 200" in log
    assert not any(x in log for x in ("sesame", "private", done.text[:20], "Traceback"))
