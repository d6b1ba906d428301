"""The page at `/`, in Chromium, against the Python API."""

import base64
import json
import re
import shutil
from concurrent.futures import Future
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pytest
import soundfile

import legato as lg
from legato.models import Recognizer, Segment, Transcript
from legato.serving.realtime import session
from legato.serving.settings import Limits
from tests.serving.support import RATE, encoded, on_a_thread, until
from tests.speech.voices import noise, placed, said
from tests.support import WHISPER

playwright = pytest.importorskip("playwright.sync_api", reason="needs playwright")
pytestmark = pytest.mark.skipif(not shutil.which("chromium"), reason="needs the chromium command")
expect = playwright.expect

CLIPS = said("en-us")
TWO = placed(noise(12, 0.002), (0.5, CLIPS[0]), (7, CLIPS[4]))
SILENCE = encoded(noise(0.1, 0.002))[1]
MARKUP = "<img src=x onerror=alert(1)><b>bold &amp; more"
DELTA = "conversation.item.input_audio_transcription.delta"
# A model may have to compile first, on a busy machine.
PATIENCE_MS = 300_000
FLAGS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-quic",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    "--use-fake-device-for-media-stream",
]
WATCH = """
window.violations = [], window.tracks = [];
addEventListener("securitypolicyviolation", (event) => violations.push(event.violatedDirective));
const ask = navigator.mediaDevices?.getUserMedia.bind(navigator.mediaDevices);
if (ask) navigator.mediaDevices.getUserMedia = async (wanted) => {
  const stream = await ask(wanted);
  tracks.push(...stream.getTracks());
  return stream;
};
"""
DROP = """([name, bytes]) => {
  const dataTransfer = new DataTransfer();
  dataTransfer.items.add(new File([new Uint8Array(bytes)], name));
  document.body.dispatchEvent(new DragEvent("drop", { dataTransfer, bubbles: true }));
}"""


@dataclass
class Scripted:
    """A recogniser whose news a test gives."""

    tells: list = field(default_factory=list)
    jobs: list = field(default_factory=list)

    def submit(self, audio, tell, **options):
        self.tells.append(tell)
        self.jobs.append(job := Future())
        return job

    def tell(self, number, *news):
        until(lambda: len(self.tells) > number)
        for each in news:
            self.tells[number](each)


def segment(text, start=0.0, channel=None):
    scores = {"avg_logprob": 0, "no_speech_prob": 0, "temperature": 0}
    times = {"start": start, "end": start + 1}
    return Segment(text=text, tokens=[], words=None, channel=channel, **times, **scores)


def transcript(*segments):
    text = "".join(x.text for x in segments).strip()
    return Transcript(text=text, language="en", segments=list(segments), duration=1)


def choose(page, name, data=SILENCE):
    with page.expect_file_chooser() as chooser:
        page.get_by_role("button", name="Choose a file").press("Enter")
    chooser.value.set_files({"name": name, "mimeType": "audio/wav", "buffer": data})


def press(page, name):
    page.get_by_role("button", name=name).press("Enter")


def save(page, kind):
    with page.expect_download() as download:
        press(page, f"Save .{kind}")
    return download.value.suggested_filename, Path(download.value.path()).read_bytes().decode()


def shows(page, selector, text):
    expect(page.locator(selector)).to_contain_text(text, timeout=PATIENCE_MS)


def has_lines(page, *texts):
    expect(page.locator(".line .text")).to_have_text(list(texts), timeout=PATIENCE_MS)


def is_released(page):
    return page.evaluate("tracks.length && tracks.every((track) => track.readyState === 'ended')")


@pytest.fixture(scope="module")
def whisper():
    return Recognizer.load(WHISPER, device="cpu")


@pytest.fixture(scope="module")
def server(whisper):
    with on_a_thread({"first": whisper, "second": whisper}, limits=Limits(upload_mib=1)) as served:
        yield served


@pytest.fixture
def scripted(whisper, monkeypatch):
    monkeypatch.setattr(whisper, "submit", (script := Scripted()).submit)
    return script


@pytest.fixture(scope="module")
def context(tmp_path_factory):
    """Its microphone says one sentence, over and over."""
    speech = tmp_path_factory.mktemp("page") / "microphone.wav"
    soundfile.write(speech, placed(noise(5, 0.002), (0.3, CLIPS[0])), RATE)
    flags = [*FLAGS, f"--use-file-for-fake-audio-capture={speech}"]
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=shutil.which("chromium"), args=flags)
        made = browser.new_context()
        made.set_default_timeout(PATIENCE_MS)
        made.add_init_script(WATCH)
        yield made
        browser.close()


@pytest.fixture
def page(context):
    """It must ask no other host, break no rule of its policy, and raise nothing."""
    context.grant_permissions(["microphone", "clipboard-read", "clipboard-write"])
    opened, urls, errors = context.new_page(), [], []
    opened.on("request", lambda request: urls.append(request.url))
    opened.on("websocket", lambda socket: urls.append(socket.url))
    opened.on("pageerror", lambda error: errors.append(error))
    yield opened
    violations, host = opened.evaluate("[violations, location.host]")
    opened.close()
    context.clear_permissions()
    assert not violations and not errors
    assert not [x for x in urls if not re.match(f"(http|ws)://{re.escape(host)}/", x)]


def visit(page, server):
    page.goto(server.url)
    expect(page.locator("#choose")).to_be_enabled(timeout=PATIENCE_MS)


def test_a_file_is_shown_and_saved_as_the_python_api_gives_it(page, server, whisper, tmp_path):
    (path := tmp_path / "my.talk.wav").write_bytes(encoded(TWO)[1])
    wanted = whisper.transcribe(path)
    visit(page, server)
    page.get_by_label("Model").select_option("second")
    choose(page, path.name, path.read_bytes())
    shows(page, "#status", "Done")
    has_lines(page, *(x.text for x in wanted.segments))
    assert page.locator("time").all_inner_texts() == [
        f"0:{int(x.start):02}" for x in wanted.segments
    ]
    for kind in ("txt", "srt", "vtt"):
        assert save(page, kind) == (f"my.talk.{kind}", wanted.format(kind))
    press(page, "Copy")
    shows(page, "#copy", "Copied")
    assert page.evaluate("navigator.clipboard.readText()") == wanted.text
    assert "winter" in wanted.text and server.metric('legato_audio_seconds_total{model="second"}')


def test_the_microphone_is_captioned_to_its_last_word_with_a_key_that_is_not_stored(
    page, whisper, monkeypatch
):
    monkeypatch.setattr(session, "_LATE_SECONDS", 1e9)
    key, sent = 'a(b)/c=,"%41', []
    page.on("websocket", lambda x: x.on("framesent", lambda text: sent.append(json.loads(text))))
    with on_a_thread({"whisper": whisper}, api_key=key) as server:
        page.goto(server.url)
        shows(page, "#server", "needs its API key")
        for given in ("wröng€", key):
            page.get_by_label("API key").fill(given)
            page.keyboard.press("Enter")
            if given != key:
                shows(page, "#server", "key is wrong")
        expect(page.locator("#choose")).to_be_focused(timeout=PATIENCE_MS)
        assert page.locator("#model").is_hidden()
        press(page, "Start captions")
        shows(page, "#transcript", re.compile(r"[a-z]+ [a-z]+ [a-z]+"))
        press(page, "Stop captions")
        shows(page, "#status", "Done")
        assert is_released(page) and not page.locator(".partial").count()
        name, text = save(page, "txt")
        until(lambda: not server.service.running["websocket"])
        assert page.evaluate("localStorage.length + sessionStorage.length + document.cookie") == "0"
        assert page.url == f"{server.url}/"
    stream = whisper.live(sent[0]["session"]["audio"]["input"]["format"]["rate"])
    pieces = (np.frombuffer(base64.b64decode(x["audio"]), "<i2") for x in sent if "audio" in x)
    updates = [update for piece in pieces for update in stream.push(piece)] + stream.close()
    wanted = "".join(x.text for x in updates if x.is_final).split()
    assert name == "captions.txt" and text.split() == wanted and wanted


def test_markup_stays_text_in_a_transcript_a_name_and_an_error(page, server, scripted):
    visit(page, server)
    page.evaluate(DROP, [f"{MARKUP}.wav", list(SILENCE)])
    scripted.tell(0, segment(MARKUP), segment(" שלום עולם.", 3723), lg.FileError(MARKUP))
    shows(page, "#error", MARKUP)
    has_lines(page, MARKUP, "שלום עולם.")
    assert page.locator("#title").text_content() == f"{MARKUP}.wav"
    assert page.locator("time").all_inner_texts() == ["0:00", "1:02:03"]
    assert page.locator(".line p:dir(rtl)").count() == 1 and not page.locator("img, b").count()


def test_captions_stay_text_and_partial_ones_go_when_the_server_does(page, server):
    sockets = []

    def answer(socket):
        sockets.append(socket)
        socket.on_message(lambda message: "session.update" in message and speak(socket))

    def speak(socket):
        socket.send(json.dumps({"type": DELTA, "delta": MARKUP, "words": [{"start": 61}]}))
        socket.send(json.dumps({"type": DELTA, "delta": "", "partial": f" {MARKUP}"}))

    page.route_web_socket(re.compile("/v1/realtime"), answer)
    visit(page, server)
    press(page, "Start captions")
    shows(page, ".partial", MARKUP)
    assert not page.locator("img, b").count()
    sockets[0].close(code=1012)
    shows(page, "#error", "the server is stopping")
    has_lines(page, MARKUP)
    assert is_released(page) and not page.locator(".partial").count()


def test_a_second_file_or_a_cancel_ends_the_work_of_the_first(page, server, scripted):
    visit(page, server)
    choose(page, "first.wav")
    scripted.tell(0, segment("One."))
    has_lines(page, "One.")
    choose(page, "second.wav")
    scripted.tell(0, segment(" Late."))
    scripted.tell(1, segment("Two."))
    has_lines(page, "Two.")
    press(page, "Cancel")
    shows(page, "#status", "Cancelled")
    until(lambda: [job.cancelled() for job in scripted.jobs] == [True, True])
    assert save(page, "txt") == ("second.txt", "Two.\n")
    assert page.get_by_role("button", name="Save .srt").is_disabled()
    assert not page.locator("#error").text_content()


def test_several_channels_are_labelled(page, server, scripted):
    turns = [segment(f" Turn {n}.", n, channel) for n, channel in enumerate([0, 1, 1, 0])]
    visit(page, server)
    choose(page, "call.wav")
    scripted.tell(0, *turns, wanted := transcript(*turns))
    shows(page, "#status", "Done")
    assert page.locator(".channel:visible").all_inner_texts() == ["ch 0", "ch 1", "ch 1", "ch 0"]
    assert save(page, "txt")[1] == wanted.format("txt")


def test_a_file_that_is_damaged_or_too_large_says_so(page, server, scripted):
    visit(page, server)
    choose(page, "short.wav", SILENCE[:-1000])
    scripted.tell(0, transcript())
    shows(page, "#warning", "cut short")
    shows(page, "#status", "No speech")
    choose(page, "large.wav", bytes(2 << 20))
    shows(page, "#error", "over the limit of 1 MiB")
    assert not page.locator("#warning").text_content()


def test_a_microphone_that_cannot_be_had_says_why(page, whisper):
    with on_a_thread({"whisper": whisper}, limits=Limits(sessions=0)) as server:
        visit(page, server)
        press(page, "Start captions")
        shows(page, "#error", "at its limit")
        assert is_released(page)
        page.context.clear_permissions()
        page.context.grant_permissions([])
        press(page, "Start captions")
        shows(page, "#error", "microphone was refused")
        page.evaluate("Object.defineProperty(window, 'isSecureContext', { value: false }), null")
        press(page, "Start captions")
        shows(page, "#error", "HTTPS")


def test_a_server_without_a_recogniser_says_so(page):
    with on_a_thread({}) as server:
        page.goto(server.url)
        shows(page, "#server", "no speech recogniser")


def test_the_page_follows_a_server_that_warms_up_and_goes_away(page, whisper):
    with on_a_thread({"whisper": whisper}, is_warm=False) as server:
        page.goto(server.url)
        shows(page, "#server", "warming up")
        assert page.locator("#choose").is_disabled()
        server.service.catalog.is_warm = True
        expect(page.locator("#choose")).to_be_enabled(timeout=PATIENCE_MS)
    choose(page, "late.wav")
    shows(page, "#error", "connection to the server broke")
    shows(page, "#server", "cannot be reached")
