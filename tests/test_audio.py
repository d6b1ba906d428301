import io
import os
import re
import warnings

import av
import numpy as np
import pytest
import soundfile
import soxr

import legato as lg

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
TAG = b"TAG" + bytes(125)


def test_stereo_is_mixed_and_resampled_without_aliasing(tmp_path):
    time = np.arange(48000) / 48000
    soundfile.write(
        tmp_path / "a.wav", 0.8 * np.sin(2 * np.pi * time[:, None] * [440, 10000]), 48000
    )
    samples, rate = lg.audio.load(tmp_path / "a.wav", 16000)
    amplitudes = np.abs(np.fft.rfft(samples)) / 8000
    assert (samples.shape, samples.dtype, rate) == ((16000,), np.float32, 16000)
    assert amplitudes[440] == pytest.approx(0.4, abs=1e-3)
    assert amplitudes[6000] < 1e-3

    channels, rate = lg.audio.load(tmp_path / "a.wav", mono=False)
    assert (channels.shape, rate) == ((2, 48000), 48000)


@pytest.mark.parametrize("rate", [8000, 16000, 48000])
def test_vorbis_that_often_changes_its_block_size_gets_no_gaps(tmp_path, rate):
    bursts = np.random.default_rng(0).normal(0, 0.1, (40, rate // 5))
    bursts[:, rate // 50 :] /= 100
    soundfile.write(path := tmp_path / "a.ogg", bursts.ravel(), rate)
    np.testing.assert_allclose(lg.audio.load(path)[0], soundfile.read(path)[0], atol=1e-4)


@pytest.mark.parametrize("channels", range(1, 10))
def test_vorbis_of_one_page_has_its_exact_length_and_ffmpegs_channels(tmp_path, channels):
    for frames in (700, 3001):
        tones = np.sin(np.arange(frames)[:, None] * np.arange(1, channels + 1) / 20) / 2
        soundfile.write(path := tmp_path / "a.ogg", tones, 16000)
        samples, _ = lg.audio.load(path, mono=False)
        assert samples.shape == (channels, frames)
    with av.open(path) as container:
        decoded = list(container.decode())
        wanted = [
            np.concatenate([np.frombuffer(x.planes[n], np.float32, x.samples) for x in decoded])
            for n in range(channels)
        ]
    np.testing.assert_allclose(samples[:, :2000], np.stack(wanted)[:, :2000], atol=1e-4)


@pytest.mark.parametrize("subtype", ["VORBIS", "OPUS"])
@pytest.mark.parametrize("lengths", [(3001, 16001, 700), (200_001, 16001, 150_001)], ids=str)
def test_joined_ogg_files_keep_each_ones_length(tmp_path, lengths, subtype):
    parts = [tmp_path / f"{n}.ogg" for n in range(3)]
    for n, (part, frames) in enumerate(zip(parts, lengths, strict=True), 1):
        soundfile.write(part, np.sin(np.arange(frames) * n / 10) / 2, 48000, subtype)
    (path := tmp_path / "joined.ogg").write_bytes(b"".join(x.read_bytes() for x in parts) + TAG)
    wanted = np.concatenate([soundfile.read(x)[0] for x in parts])
    np.testing.assert_allclose(lg.audio.load(path)[0], wanted, atol=1e-3)


@pytest.mark.parametrize("name", ["a.flac", "b.ogg", "c.mp3", "é è.WAV"])
def test_common_formats_and_names_load(tmp_path, name):
    soundfile.write(tmp_path / name, np.sin(np.arange(16000) / 10) / 2, 16000)
    samples, _ = lg.audio.load(str(tmp_path / name))
    assert np.abs(samples[4000:12000]).max() == pytest.approx(0.5, abs=0.05)


def test_a_file_with_no_samples_is_empty(tmp_path):
    soundfile.write(tmp_path / "a.wav", np.zeros((0, 2)), 44100)
    assert lg.audio.load(tmp_path / "a.wav", 16000)[0].shape == (0,)


def test_a_pipe_loads():
    read, write = os.pipe()
    content = io.BytesIO()
    soundfile.write(content, np.full(100, 0.5), 8000, format="WAV")
    with open(read, "rb"):
        with open(write, "wb") as pipe:
            pipe.write(content.getvalue())
        assert lg.audio.load(f"/dev/fd/{read}")[0].tolist() == [0.5] * 100


def test_what_cannot_be_read_is_named(tmp_path):
    (tmp_path / "text.wav").write_text("not audio")
    soundfile.write(tmp_path / "nan.wav", [np.nan], 16000, "FLOAT")
    for name, message in [
        ("nan.wav", "NaN"),
        ("gone.wav", "no such file"),
        ("text.wav", "as audio"),
        ("", "is a directory"),
    ]:
        with pytest.raises(lg.FileError, match=f"{tmp_path / name}: .*{message}"):
            lg.audio.load(tmp_path / name)


def tone(seconds, rate, channels=1):
    wave = np.sin(2 * np.pi * 440 * np.arange(seconds * rate) / rate) / 2
    return np.repeat(wave[:, None], channels, 1).astype(np.float32)


def assert_is_the_tone(path, seconds):
    samples, _ = lg.audio.load(path, 16000)
    assert samples.size / 16000 == pytest.approx(seconds, abs=0.2)
    amplitudes = np.abs(np.fft.rfft(samples[-12000:-4000])) / 4000
    assert (amplitudes.argmax(), amplitudes.max()) == (220, pytest.approx(0.5, abs=0.03))


def encode(path, codec, samples, rate, video=False, **options):
    with av.open(path, "w", options=options) as container:
        if video:
            picture = container.add_stream("mpeg4", 1, width=16, height=16)
        if codec:
            layout = ["mono", "stereo"][samples.shape[1] - 1]
            track = container.add_stream(codec, rate, layout=layout)
            frame = av.AudioFrame.from_ndarray(samples.reshape(1, -1), "flt", layout)
            frame.sample_rate, frame.pts = rate, 0
            container.mux([*track.encode(frame), *track.encode()])
        if video:
            container.mux([*picture.encode(av.VideoFrame(16, 16, "yuv420p")), *picture.encode()])
    return path


@pytest.mark.parametrize(
    ("header", "depth"),
    [
        *(("WAV", x) for x in ("PCM_U8", "PCM_24", "PCM_32", "DOUBLE", "ULAW", "IMA_ADPCM")),
        *((x, "PCM_24") for x in ("WAVEX", "RF64", "W64", "AIFF")),
    ],
)
def test_wav_of_any_header_and_depth(header, depth, tmp_path):
    channels = 6 if header == "WAVEX" else 1
    soundfile.write(tmp_path / "a.wav", tone(1, 22050, channels), 22050, depth, format=header)
    assert_is_the_tone(tmp_path / "a.wav", 1)


@pytest.mark.parametrize("length", [b"\0\0\0\0", b"\xff\xff\xff\xff"])
def test_a_wav_whose_recorder_never_wrote_its_length(length, tmp_path):
    soundfile.write(path := tmp_path / "a.wav", tone(1, 8000), 8000)
    whole = path.read_bytes()
    for riff in (length, whole[4:8], (36).to_bytes(4, "little")):
        path.write_bytes(whole[:4] + riff + whole[8:40] + length + whole[44:])
        assert_is_the_tone(path, 1)


@pytest.mark.parametrize(
    ("name", "codec", "video"),
    [
        ("a.m4a", "aac", False),
        ("a.opus", "libopus", False),
        ("a.webm", "libopus", False),
        ("a.mp4", "aac", True),
        ("a.mkv", "flac", True),
    ],
)
def test_compressed_sound_and_that_of_a_video_whatever_the_ending(name, codec, video, tmp_path):
    path = encode(tmp_path / name, codec, tone(2, 48000, 2), 48000, video)
    assert_is_the_tone(path.rename(tmp_path / "mis: näméd.WAV"), 2)


@pytest.mark.parametrize(("name", "codec"), [("a.mp3", "libmp3lame"), ("a.opus", "libopus")])
def test_files_that_were_joined_are_read_to_the_end(name, codec, tmp_path):
    parts = [encode(tmp_path / name, codec, tone(n, 48000), 48000).read_bytes() for n in (1, 2)]
    (tmp_path / name).write_bytes(b"".join(parts))
    assert_is_the_tone(tmp_path / name, 3)


@pytest.mark.parametrize("fault", ["none", "silences", "joined", "cut short", "damaged"])
def test_a_long_flac_gives_on_many_threads_what_it_gives_on_one(fault, tmp_path, monkeypatch):
    def encoded(samples):
        soundfile.write(file := io.BytesIO(), samples, 16000, format="FLAC")
        return file.getvalue()

    def read(stretch):
        monkeypatch.setattr("legato.audio.flac._STRETCH_SAMPLES", stretch)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            return lg.audio.load(tmp_path / "a.flac", mono=False)[0], len(caught)

    samples = np.random.default_rng(0).integers(-999, 999, (400000, 2), np.int16)
    if fault == "silences":
        samples[30000:150000] = 0
    content = encoded(samples)
    middle = len(content) // 2
    # The second file has the first's samples where stretches meet, and others between.
    other = np.where(np.arange(len(samples))[:, None] % 20000 < 18000, 1, samples).astype(np.int16)
    changed = {
        "joined": content + encoded(other) * 30,
        "cut short": content[:middle],
        "damaged": content[:middle] + bytes(100) + content[middle + 100 :],
    }
    (tmp_path / "a.flac").write_bytes(changed.get(fault, content))
    descriptors = len(os.listdir("/proc/self/fd"))
    (many, told), (one, told_by_one) = read(40000), read(10**9)
    assert np.array_equal(many, one) and told == told_by_one
    assert len(os.listdir("/proc/self/fd")) == descriptors


def test_joined_flacs_give_every_sample_however_short_they_are(tmp_path):
    random, content = np.random.default_rng(0), io.BytesIO()
    parts = [random.integers(-99, 99, n, np.int16) for n in (50000, 10, 300, 20000, 1)]
    for part in parts:
        soundfile.write(file := io.BytesIO(), part, 16000, format="FLAC")
        content.write(file.getvalue())
    (tmp_path / "a.flac").write_bytes(content.getvalue())
    found = lg.audio.load(tmp_path / "a.flac")[0]
    np.testing.assert_array_equal(found * 32768, np.concatenate(parts))


def test_a_wav_that_grew_after_its_header_was_written_or_has_a_tag_after_it(tmp_path):
    soundfile.write(path := tmp_path / "a.wav", tone(1, 8000), 8000)
    whole = path.read_bytes()
    for more, seconds in ((whole[44:] * 2, 3), (b"ID3" + bytes(20000), 1)):
        path.write_bytes(whole + more)
        assert_is_the_tone(path, seconds)


@pytest.mark.parametrize(
    ("name", "codec"),
    [
        *((name, None) for name in ("a.wav", "a.aiff", "a.flac")),
        *(("a.mp3", "libmp3lame"), ("a.webm", "libopus"), ("a.opus", "libopus")),
    ],
)
def test_a_file_that_is_cut_short_is_read_with_a_warning(name, codec, tmp_path):
    path, samples = tmp_path / name, tone(6, 48000)
    encode(path, codec, samples, 48000) if codec else soundfile.write(path, samples, 48000)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with pytest.warns(RuntimeWarning, match=f"{name}: it seems to be cut short"):
        assert_is_the_tone(path, 3)


def test_a_flac_cut_anywhere_gives_its_start_and_a_damaged_one_keeps_its_times(tmp_path):
    soundfile.write(path := tmp_path / "a.flac", tone(20, 16000), 16000)
    whole, samples = path.read_bytes(), lg.audio.load(path)[0]
    frame_starts = [x.start() for x in re.finditer(b"\xff\xf8", whole)]
    for size in [*frame_starts[30:36], *range(len(whole) - 1, 20000, -3001)]:
        path.write_bytes(whole[:size])
        with pytest.warns(RuntimeWarning, match="cut short"):
            start = lg.audio.load(path)[0]
        assert start.size / samples.size == pytest.approx(size / len(whole), abs=0.02)
        np.testing.assert_array_equal(start, samples[: start.size])
    for start in (*frame_starts[:2], 9000, *range(len(whole) // 2, len(whole) - 9000, 3001)):
        path.write_bytes(whole[:start] + bytes(100) + whole[start + 100 :])
        with pytest.warns(RuntimeWarning, match="cut short or damaged"):
            damaged = lg.audio.load(path)[0]
        assert damaged.size == samples.size
        assert np.ptp(np.flatnonzero(damaged != samples)) < 4 * 4096


def test_sound_that_starts_late_or_pauses_keeps_its_place_in_the_video(tmp_path):
    with av.open(tmp_path / "a.mkv", "w") as container:
        picture = container.add_stream("mpeg4", 1, width=16, height=16)
        track = container.add_stream("pcm_f32le", 8000, layout="mono")
        container.mux([*picture.encode(av.VideoFrame(16, 16, "yuv420p")), *picture.encode()])
        for second in (2, 5):
            frame = av.AudioFrame.from_ndarray(np.ones((1, 8000), np.float32), "flt", "mono")
            frame.sample_rate, frame.pts = 8000, 8000 * second
            container.mux(track.encode(frame))
    assert lg.audio.load(tmp_path / "a.mkv")[0].reshape(-1, 8000).mean(1).tolist() == [
        0,
        0,
        1,
        0,
        0,
        1,
    ]


@pytest.mark.parametrize("name", ["a.flac", "a.wav", "a.mp3"])
def test_a_large_tag_before_the_sound_takes_none_of_it(name, tmp_path):
    soundfile.write(path := tmp_path / name, tone(2, 16000), 16000)
    path.write_bytes(b"ID3\3\0\0\1\0\0\0" + bytes(1 << 21) + path.read_bytes())
    assert_is_the_tone(path, 2)


def test_pieces_are_short_and_make_up_the_whole(tmp_path):
    soundfile.write(tmp_path / "a.flac", samples := tone(20, 44100, 2), 44100, "PCM_24")
    pieces = list(lg.audio.stream(tmp_path / "a.flac", 16000))
    assert max(map(len, pieces)) < 16000 * 10
    wanted = soxr.resample(samples[:, 0], 44100, 16000)
    np.testing.assert_allclose(np.concatenate(pieces), wanted, atol=1e-5)


@pytest.mark.parametrize("name", ["a.wav", "a.flac"])
def test_16_bit_samples_stay_integers_only_if_nothing_changes_them(name, tmp_path):
    stored = np.random.default_rng(0).integers(-(2**15), 2**15, 5_000_000, np.int16)
    soundfile.write(path := tmp_path / name, stored, 16000)
    kept = np.concatenate(list(lg.audio.stream(path, 16000, int16=True)))
    np.testing.assert_array_equal(kept, stored, strict=True)
    np.testing.assert_array_equal(lg.audio.load(path)[0], stored / np.float32(2**15), strict=True)
    assert next(lg.audio.stream(path, 8000, int16=True)).dtype == np.float32


def test_a_silent_video_a_playlist_and_a_cut_file_are_errors(tmp_path):
    encode(tmp_path / "silent.mp4", None, None, None, video=True)
    whole = encode(tmp_path / "a.m4a", "aac", tone(2, 8000), 8000).read_bytes()
    (tmp_path / "cut.m4a").write_bytes(whole[: len(whole) // 2])
    (tmp_path / "list.wav").write_text("ffconcat version 1.0\nfile a.m4a\n")
    (tmp_path / "empty.mp3").touch()
    for name in ("silent.mp4", "cut.m4a", "list.wav", "empty.mp3"):
        with pytest.raises(lg.FileError, match=f"{name}: cannot be read as audio"):
            lg.audio.load(tmp_path / name)
