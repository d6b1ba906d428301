"""What a server is started with."""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True, kw_only=True)
class Limits:
    upload_mib: int = 2048
    audio_seconds: float = 12 * 3600
    #: Those that are running or waiting, and live sessions.
    requests: int = 512
    sessions: int = 1024


@dataclass(frozen=True, kw_only=True)
class Settings:
    #: A hub name or a folder, by the name that requests give.
    models: Mapping[str, str]
    host: str = "127.0.0.1"
    port: int = 8000
    api_key: str | None = field(default=None, repr=False)
    device: str | None = None
    quantize: str | None = None
    limits: Limits = Limits()
