"""What every speech recogniser can be asked, whatever its family."""

from __future__ import annotations

import abc
import contextlib
import functools
import inspect
import os
import weakref
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, ClassVar, Self

import legato as lg
from legato.models.arguments import as_hotwords, require_count
from legato.models.checkpoint import Checkpoint
from legato.models.voice_activity import VoiceActivity, detector_for
from legato.speech import channels as channel_modes
from legato.speech import pipeline, staging
from legato.speech.batcher import Batcher, Job
from legato.speech.decoder import Decoder
from legato.speech.frames import SAMPLE_RATE
from legato.speech.live.stream import LiveStream
from legato.speech.recording import Options
from legato.speech.transcript import Segment, Transcript


class Recognizer(abc.ABC):
    """A speech recogniser on one device. Get one from `Recognizer.load`."""

    _families: ClassVar[dict[str, type[Recognizer]]] = {}
    #: What config.json calls a family's models.
    _model_types: ClassVar[Sequence[str]] = ()

    def __init_subclass__(cls) -> None:
        for name in cls._model_types:
            Recognizer._families.setdefault(name, cls)

    def __init__(self, device: str) -> None:
        self._device, self._batcher = device, Batcher(device)
        #: Live streams with the same options share one, and so its batches.
        self._live_decoders = weakref.WeakValueDictionary[str, Decoder]()
        self._is_warm = False

    @classmethod
    def load(
        cls,
        name_or_folder: str | os.PathLike[str],
        dtype: Any = None,
        device: str | None = None,
        *,
        quantize: str | None = None,
    ) -> Self:
        """The model in a folder or on the Hugging Face hub, in transformers' layout.

        `dtype` is float32, float16 or bfloat16. The default is float16 on a GPU and else float32.
        `quantize` may be "int8", "int4" or "fp8", to keep the linear layers in so many bits.
        """
        settings = Checkpoint(name_or_folder).config
        if (name := settings.text("model_type")) not in cls._families:
            known = ", ".join(cls._families)
            raise settings.invalid(f"model_type says it is a {name}; the recognisers are {known}")
        family: Any = cls._families[name]
        return family.load(name_or_folder, dtype, device, quantize=quantize)  # type: ignore[no-any-return]

    def transcribe(self, audio: Any, language: str | None = None, **options: Any) -> Transcript:
        """The text of `audio`: a path, or samples as [time] or [channels, time].

        They are int16, or floats from -1 to 1; a peak over 100 is an error. Besides its own
        options, every family takes these:

        `vad` says whether to skip what the voice activity detector takes for no speech. It may also
        be a folder with the detector, or a `VoiceActivity`. Without one, only digital silence of
        over 2.8 s is taken out, pauses are found by level, and only the model's `no_speech_prob`
        tells that a chunk has no speech.

        `channels` is "mix" for their mean, or "each" for every one that is not silent. With "auto",
        those that carry the same speech, in any phase, up to 1.2 s apart or up to 9 dB louder, are
        transcribed once. From the two minutes in which they first differ, each is transcribed
        apart, without the others' crosstalk. So are two panned voices that talk at once.

        `batch_size` is the most chunks in a batch. None is 64 on a GPU and 8 on the CPU, halved
        until it fits half of the free memory, and at most 16 for each recording under way. It
        changes roundings, and so can settle a near tie between tokens otherwise.
        """
        (transcript,) = self.transcribe_many([audio], language=language, **options)
        assert isinstance(transcript, Transcript)
        return transcript

    def segments(
        self, audio: Any, language: str | None = None, **options: Any
    ) -> Iterator[Segment]:
        """Yield the segments of `transcribe` in order, each as soon as it is ready."""
        return _segments(self._events([audio], language=language, **options))

    def transcribe_many(
        self,
        audios: Iterable[Any],
        batch_size: int | None = None,
        *,
        return_errors: bool = False,
        as_completed: bool = False,
        **options: Any,
    ) -> Iterator[Any]:
        """Yield the `Transcript` of each of `audios` in order, with the options of `transcribe`.

        Their chunks share batches of up to `batch_size`, by default what suits the device. One that
        cannot be read raises in its turn or, with `return_errors`, yields its `lg.Error`. With
        `as_completed`, each comes as soon as it is finished, in a pair after its number. The option
        `progress` is told a recording's number and how many of its seconds are done. Up to four
        batches of recordings are taken ahead from `audios`. Each row of an array is a recording.
        """
        if isinstance(audios, str | os.PathLike) or not isinstance(audios, Iterable):
            raise lg.DTypeError(f"transcribe_many takes a list of recordings, not {audios!r}")
        events = self._events(audios, batch_size=batch_size, **options)
        return _transcripts(events, return_errors, as_completed)

    def live(
        self,
        sample_rate: int = SAMPLE_RATE,
        language: str | None = None,
        *,
        vad: Any = True,
        **options: Any,
    ) -> LiveStream:
        """A stream to `push` samples into as they are recorded, and then to `close`.

        It takes `vad` and the family's options, as `transcribe` does, but for those of timestamps.
        Streams that have the same ones share batches.
        """
        self._require_options(options, "live stream", {"timestamps", "word_timestamps"})
        options |= {"language": language, "hotwords": as_hotwords(options.get("hotwords"))}
        decoder = self._decoder(**options, timestamps=False, word_timestamps=True)
        decoder = self._live_decoders.setdefault(repr(sorted(options.items())), decoder)
        rate = require_count("sample_rate", sample_rate, 1)
        return LiveStream(rate, decoder, detector_for(vad, self._device), self._batcher)

    def submit(self, audio: Any, tell: Callable[[Any], object], **options: Any) -> Job:
        """Start on `audio` with the options of `transcribe`, and return what can `cancel()` it.

        Any thread may call this. Recordings share batches with each other and with live streams,
        and none waits for all of a long one. `tell` is called on the recogniser's thread with each
        `Segment`, and then with the `Transcript` or an exception. It must be quick, and not raise.
        """
        decoder, detector, common = self._checked(**options)
        self._batcher.submit(job := Job(decoder, detector, audio, common, tell))
        return job

    def warmup(self, *, vad: Any = True) -> None:
        """Compile now, so that `submit`, `live` and one thread's `transcribe` never do.

        That holds for any audio and options, but for another detector than `vad` and another
        `beam_size` than the checkpoint's. To keep the programs few, rare kinds of batch then run
        on a more general one, which gives the same result, rounding aside.
        """
        detector = detector_for(vad, self._device)
        with ThreadPoolExecutor(1, "legato-compile") as beside:
            detection = beside.submit(detector.warmup) if detector else None
            if not self._is_warm:
                staging.warmup(self._device)
                batching = pipeline.Batching(self._device, None, self._decoder().bytes_per_chunk)
                self._warmup(batching.size)
                self._is_warm = True
            if detection:
                detection.result()

    def check(self, **options: Any) -> None:
        """Raise what `transcribe` would for these options."""
        self._checked(**options)

    def _events(
        self,
        audios: Iterable[Any],
        *,
        batch_size: int | None = None,
        progress: Callable[[int, float], object] | None = None,
        **options: Any,
    ) -> Generator[pipeline.Event, None, None]:
        size = None if batch_size is None else require_count("batch_size", batch_size, 1)
        decoder, detector, common = self._checked(**options)
        batching = pipeline.Batching(self._device, size, decoder.bytes_per_chunk)
        return pipeline.transcribe(audios, common, decoder, detector, batching, progress)

    def _checked(
        self,
        *,
        sample_rate: int = SAMPLE_RATE,
        vad: Any = True,
        channels: str = "auto",
        **options: Any,
    ) -> tuple[Decoder, VoiceActivity | None, Options]:
        self._require_options(options)
        if not isinstance(channels, str) or channels not in channel_modes.MODES:
            modes = ", ".join(map(repr, channel_modes.MODES))
            raise lg.ArgumentError(f"channels must be one of {modes}, not {channels!r}")
        rate = require_count("sample_rate", sample_rate, 1)
        decoder = self._decoder(**options)
        timed = bool(options.get("word_timestamps")), bool(options.get("timestamps", True))
        return decoder, detector_for(vad, self._device), Options(rate, channels, *timed)

    def _require_options(
        self, given: Iterable[str], of: str = "", lacks: Iterable[str] = ()
    ) -> None:
        for name in sorted({*given} - self._family_options.difference(lacks)):
            owner = type(self).__name__ + (of and f"'s {of}")
            raise lg.DTypeError(f"{owner} has no option {name!r}")

    @functools.cached_property
    def _family_options(self) -> frozenset[str]:
        return frozenset(inspect.signature(self._decoder).parameters)

    @abc.abstractmethod
    def _decoder(self, *args: Any, **options: Any) -> Decoder:
        """The model with its family's options, which are this method's parameters."""

    @abc.abstractmethod
    def _warmup(self, batch_size: int) -> None:
        """Compile the family's programs. On a GPU, also run a batch of so many chunks."""


def _segments(events: Generator[pipeline.Event, None, None]) -> Iterator[Segment]:
    with contextlib.closing(events):
        for _, outcome in events:
            if isinstance(outcome, lg.Error):
                raise outcome
            if isinstance(outcome, Segment):
                yield outcome


def _transcripts(
    events: Generator[pipeline.Event, None, None], return_errors: bool, as_completed: bool
) -> Iterator[Any]:
    with contextlib.closing(events):
        outcomes = (event for event in events if not isinstance(event[1], Segment))
        for number, outcome in outcomes if as_completed else pipeline.in_order(outcomes):
            if isinstance(outcome, lg.Error) and not return_errors:
                raise outcome
            yield (number, outcome) if as_completed else outcome
