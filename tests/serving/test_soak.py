"""Ten minutes of mixed load, with damaged files, dropped connections and overload.

Run it with `pytest -m slow -s tests/serving/test_soak.py`. It prints the memory of each minute.
"""

import json
import random
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import psutil
import pytest
from websockets.exceptions import InvalidStatus

from tests.serving.support import RATE, as_the_command, encoded, until
from tests.serving.test_guards import PART, UPLOAD
from tests.serving.test_realtime import COMPLETED, events, live_text, of_type, pcm, send, update
from tests.speech.voices import noise, placed, said

MINUTES, CLIENTS, PLACES = 10, 10, 6
CLIPS = [x.samples for x in said("en-us")[:9]]


class Load:
    """Each method is one kind of client, and checks its own reply."""

    def __init__(self, server, models, folder):
        self.server, self.client = server, server.client()
        long = placed(noise(200, 0.002), (5, said("en-us")[0]), (190, said("en-us")[2]))
        kinds = "WAV", "FLAC", "OGG", "MP3"
        self.files = [encoded(x, kinds[n % 4]) for n, x in enumerate([*CLIPS, long])]
        self.texts = {}
        for number, (name, data) in enumerate(self.files):
            (folder / name).write_bytes(data)
            for model in ("whisper", "parakeet"):
                self.texts[model, number] = models[model].transcribe(folder / name).text
        self.chats = [[{"role": "user", "content": f"{n} " * n}] for n in range(1, 40)]
        self.replies = [x.text for x in models["llama"].generate(self.chats, 24)]
        # One append gives the same steps, however late the session is.
        self.captions = [live_text(models["parakeet"], pcm(x), 24000, 10**6) for x in CLIPS]
        self.long = encoded(np.resize(CLIPS[0], 600 * RATE), subtype="ULAW")

    def transcription(self, rng):
        model, number = rng.choice(["whisper", *["parakeet"] * 3]), rng.randrange(len(self.files))
        streams = rng.random() < 0.5
        found = self.client.audio.transcriptions.create(
            file=self.files[number], model=model, stream=streams
        )
        assert (list(found)[-1] if streams else found).text == self.texts[model, number]

    def chat(self, rng):
        number, streams = rng.randrange(len(self.chats)), rng.random() < 0.5
        found = self.client.chat.completions.create(
            model="llama", messages=self.chats[number], max_tokens=24, temperature=0, stream=streams
        )
        parts = [x.choices[0].delta for x in found] if streams else [found.choices[0].message]
        assert "".join(x.content or "" for x in parts) == self.replies[number]

    def session(self, rng):
        number = rng.randrange(len(CLIPS))
        with self.client.realtime.connect(model="parakeet") as connection:
            update(connection, turn_detection=None)
            send(connection, pcm(CLIPS[number]).tobytes(), 10**6)
            if rng.random() < 0.3:
                return
            connection.input_audio_buffer.commit()
            (found,) = of_type(COMPLETED, events(connection))
        assert found.transcript == self.captions[number]

    def damaged_file(self, rng):
        name, data = rng.choice(self.files)
        data = bytearray(data[: rng.choice([len(data), rng.randrange(len(data)), 50])])
        for _ in range(rng.choice([0, 3, 100]) * bool(data)):
            data[rng.randrange(min(rng.choice([64, len(data)]), len(data)))] = rng.randrange(256)
        try:
            self.client.audio.transcriptions.create(file=(name, bytes(data)), model="parakeet")
        except openai.BadRequestError as error:
            assert error.param == "file"

    def dropped_connection(self, rng):
        body = PART + self.long[1] + b'\r\n--b\r\nContent-Disposition: form-data; name="model"'
        body += b"\r\n\r\nparakeet\r\n--b--\r\n"
        head = UPLOAD
        if rng.random() < 0.4:
            head = b"POST /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\n"
            fields = {"messages": self.chats[3], "n": 4, "stream": rng.random() < 0.5}
            body = json.dumps(fields).encode()
        with self.server.connect() as connection:
            connection.sendall(head + b"Content-Length: %d\r\n\r\n" % len(body))
            connection.sendall(body[: rng.choice([len(body), rng.randrange(len(body))])])
            time.sleep(rng.random() / 2)

    def run(self, seed, end):
        rng, outcomes = random.Random(seed), Counter()
        kinds = self.transcription, self.chat, self.session
        while time.monotonic() < end:
            kind = rng.choice([*kinds, *kinds, self.damaged_file, self.dropped_connection])
            try:
                kind(rng)
                outcomes[kind.__name__] += 1
            except (openai.RateLimitError, InvalidStatus) as error:
                assert error.response.status_code == 429
                outcomes["refused"] += 1
                time.sleep(0.1)
        return outcomes


@pytest.mark.slow
def test_mixed_load_gives_no_wrong_reply_and_no_500_and_leaves_nothing(folders, models, tmp_path):
    arguments = [f"--model={name}={folder}" for name, folder in folders.items()]
    limits = "--max-requests", PLACES, "--max-sessions", PLACES // 3, "--device", "cpu"
    with as_the_command(tmp_path, *arguments, *limits) as server:
        load, process = Load(server, models, tmp_path), psutil.Process(server.process.pid)
        descriptors, end = process.num_fds(), time.monotonic() + 60 * MINUTES
        with ThreadPoolExecutor(CLIENTS) as pool:
            runs = [pool.submit(load.run, seed, end) for seed in range(CLIENTS)]
            for _ in range(MINUTES):
                samples = [time.sleep(1) or process.memory_info().rss for _ in range(60)]
                print(f"{np.median(samples) / 2**20:.0f} MiB", flush=True)
        print(outcomes := sum((run.result() for run in runs), Counter()))
        load.client.close()
        until(lambda: process.num_fds() <= descriptors)
        assert (
            server.metric("legato_requests_running") == server.metric("legato_live_sessions") == 0
        )
        assert 'status="5' not in server.http("GET", "/metrics").text
    assert len(outcomes) == 6 and not list((tmp_path / "tmp").iterdir())
    assert not any(x in server.log.read_text() for x in ("raised at", "Traceback"))
