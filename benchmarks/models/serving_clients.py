"""The clients of `serving`, which run in processes of their own and import little."""

import asyncio
import base64
import http.client
import json
import secrets
import time
from concurrent.futures import ThreadPoolExecutor

from websockets.asyncio.client import connect

LIVE_RATE, PIECE_SECONDS = 24000, 0.1
_BOUNDARY = "legato-benchmark"


def upload(wav):
    """The path, body and headers of a transcription."""
    part = f'--{_BOUNDARY}\r\nContent-Disposition: form-data; name="file"; filename="a.wav"\r\n\r\n'
    body = part.encode() + wav + f"\r\n--{_BOUNDARY}--\r\n".encode()
    headers = {"Content-Type": f"multipart/form-data; boundary={_BOUNDARY}"}
    return "/v1/audio/transcriptions", body, headers


def message(length):
    return [{"role": "user", "content": secrets.token_hex(length // 2)}]


def post(connection, path, body, headers):
    connection.request("POST", path, body, headers)
    response = connection.getresponse()
    answer = response.read()
    assert response.status == 200, answer
    return answer


def transcribe(connection, number, uploads):
    """Gives the seconds of audio."""
    answer = json.loads(post(connection, *uploads[number % len(uploads)]))
    assert len(answer["text"].split()) > 20
    return answer["usage"]["seconds"]


def chat(connection, number, prompt_tokens, tokens, streams):
    """Gives the tokens that were generated. Every prompt is new."""
    body = {"messages": message(prompt_tokens), "max_tokens": tokens, "temperature": 0}
    body |= {"stream": True, "stream_options": {"include_usage": True}} if streams else {}
    answer = post(connection, "/v1/chat/completions", json.dumps(body).encode(), {})
    return json.loads(answer.split(b"data: ")[-2] if streams else answer)["usage"][
        "completion_tokens"
    ]


def closed_loop(port, clients, start, seconds, request, *arguments):
    """Each client asks again as soon as it has its answer. Gives their work in a second."""

    def client(number):
        connection, done = http.client.HTTPConnection("127.0.0.1", port), 0
        connection.connect()
        time.sleep(max(start - time.time(), 0))
        while time.time() < start + seconds:
            done += request(connection, number := number + 1, *arguments)
        connection.close()
        return done / (time.time() - start)

    with ThreadPoolExecutor(clients) as pool:
        return sum(pool.map(client, range(clients)))


def live(port, recordings, starts):
    """Sends each as it would be recorded. Gives the seconds from each word's end to its text."""
    size, delays = 2 * round(LIVE_RATE * PIECE_SECONDS), []
    details = {"include": ["item.input_audio_transcription.details"]}

    async def listen(socket, start):
        async for text in socket:
            event = json.loads(text)
            assert event["type"] != "error", event
            delays.extend(time.time() - start - word["end"] for word in event.get("words", ()))

    async def session(pcm, start):
        options = {"proxy": None, "compression": None, "open_timeout": 60}
        async with connect(f"ws://127.0.0.1:{port}/v1/realtime", **options) as socket:
            await socket.send(json.dumps({"type": "session.update", "session": details}))
            listening = asyncio.create_task(listen(socket, start))
            for count, first in enumerate(range(0, len(pcm), size), 1):
                await asyncio.sleep(start + count * PIECE_SECONDS - time.time())
                audio = base64.b64encode(pcm[first : first + size]).decode()
                await socket.send(f'{{"type": "input_audio_buffer.append", "audio": "{audio}"}}')
        await listening

    async def every():
        await asyncio.gather(*map(session, recordings, starts))

    asyncio.run(every())
    return delays
