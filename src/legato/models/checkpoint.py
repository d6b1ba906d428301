"""The files of a model in Hugging Face's layout, in a folder or on the hub."""

import contextlib
import functools
import importlib
import io
import json
import os
import warnings
from pathlib import Path, PurePosixPath
from types import ModuleType

import legato as lg
from legato.models.settings import Settings, is_text

_CONFIG, _WEIGHTS, _INDEX = "config.json", "model.safetensors", "model.safetensors.index.json"
#: The most MiB of each text file that a model may be read from.
_MAX_MIB = {
    _CONFIG: 16,
    _INDEX: 64,
    "generation_config.json": 16,
    "preprocessor_config.json": 16,
    "processor_config.json": 16,
    "quantize_config.json": 16,
    "quant_config.json": 16,
    "tokenizer.json": 128,
    "vocab.json": 64,
    "merges.txt": 64,
    "tokenizer_config.json": 16,
    "special_tokens_map.json": 16,
    "added_tokens.json": 16,
    "additional_chat_templates/default.jinja": 1,
    "additional_chat_templates/tool_use.jinja": 1,
    "chat_template.jinja": 1,
    "chat_template.json": 1,
}
#: The keys of config.json that no family honours, as `Settings.require` takes them.
_UNSUPPORTED = {
    "per_layer_config": None,
    "configuration_files": None,
    "transformers_weights": _WEIGHTS,
    "is_causal": True,
}
# How long a model that is cached waits for the hub to say whether it has more files.
_PATIENCE_SECONDS = 3


def optional(name: str) -> ModuleType:
    """A package of the extra "models"."""
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise lg.DependencyError(
            f'{name} is missing; install legato with its extra "models"'
        ) from error


class Checkpoint:
    """A model's files. Those of a hub model are downloaded when first needed, and then kept."""

    def __init__(self, name_or_folder: str | os.PathLike[str]) -> None:
        if not isinstance(name_or_folder, str | os.PathLike):
            raise lg.DTypeError(f"a model is a hub name or a folder, not {name_or_folder!r}")
        self.name = os.fspath(name_or_folder)
        self.folder = Path(os.path.expanduser(self.name))
        self._is_on_hub, self._hub_has_answered = not os.path.isdir(self.folder), False
        if self._is_on_hub:
            if os.path.exists(self.folder):
                raise lg.FileError(f"{self.name} is a file; give the model's folder")
            config = download(self.name, _CONFIG, None)
            if config is None:
                raise self.missing(f"it has no {_CONFIG}")
            self.folder = config.parent

    @property
    def config(self) -> Settings:
        if self.find("adapter_config.json"):
            problem = "adapters are not supported; merge it into the weights, and save those alone"
            raise self.invalid("adapter_config.json", problem)
        config = self.settings(_CONFIG)
        config.require(_UNSUPPORTED)
        return config

    def find(self, file: str) -> Path | None:
        path = self.folder / file
        # A broken link or a folder is not an absent file: reading it will say what is wrong.
        if os.path.lexists(path):
            return path
        if not self._is_on_hub:
            return None
        # A snapshot is named for its commit, so all files are of one version of the model.
        commit = self.folder.name
        # The weights are fetched last, so a snapshot that has them can do without the network.
        has_weights = any(self.folder.glob("*.safetensors"))
        if not (has_weights or optional("huggingface_hub").constants.HF_HUB_OFFLINE):
            return download(self.name, file, commit)
        if _is_known_absent(self.name, file, commit):
            return None
        if self._hub_answers():
            with contextlib.suppress(lg.MissingFileError):
                return download(self.name, file, commit)
        self._is_on_hub = False
        warnings.warn(
            f"the Hugging Face hub cannot be asked whether {self.name!r} has settings that are not "
            "in the cache, so the result may lack them; load it once with the network",
            RuntimeWarning,
            stacklevel=1,
        )
        return None

    def _hub_answers(self) -> bool:
        if not self._hub_has_answered:
            self._hub_has_answered = _hub_has(self.name, _CONFIG, self.folder.name)
        return self._hub_has_answered

    def path(self, file: str) -> Path:
        found = self.find(file)
        if found is None:
            raise self.missing(f"it has no {file}")
        return found

    def invalid(self, file: str, problem: object) -> lg.FileError:
        line = " ".join(str(problem).split())
        return lg.FileError(f"cannot load the model {self.name!r}: {file}: {line:.300}")

    def text(self, file: str) -> str:
        """The content of a file in UTF-8, -16 or -32, with newlines as "\\n"."""
        path, limit = self.path(file), _MAX_MIB[file]
        if not os.path.isfile(path):
            raise self.invalid(file, "it is not a regular file, or is a broken link")
        if not (size := path.stat().st_size):
            raise self.invalid(file, "it is empty")
        if size > limit << 20:
            raise self.invalid(file, f"it is over the limit of {limit} MiB")
        try:
            content = path.read_bytes()
            return io.TextIOWrapper(io.BytesIO(content), json.detect_encoding(content)).read()
        except UnicodeDecodeError as error:
            problem = f"byte {error.start} is not valid {error.encoding}; save it as UTF-8"
            raise self.invalid(file, problem) from None
        except OSError as error:
            raise self.invalid(file, error.strerror) from None

    def settings(self, file: str, *, required: bool = True) -> Settings:
        try:
            values = json.loads(self.text(file)) if required or self.find(file) else {}
        except json.JSONDecodeError as error:
            near = error.doc[error.pos : error.pos + 20].partition("\n")[0]
            rule = "JSON has no comments, and no comma after the last item"
            raise self.invalid(
                file, f"it is not valid JSON: {error}, at {near!r} ({rule})"
            ) from None
        except (RecursionError, ValueError):
            raise self.invalid(file, "it is nested too deeply, or has a huge number") from None
        if not isinstance(values, dict):
            raise self.invalid(file, "it is not a JSON object")
        return Settings(values, functools.partial(self.invalid, file))

    def weight_files(self) -> list[Path]:
        """One safetensors file, or else the shards that the index names."""
        if single := self.find(_WEIGHTS):
            return [single]
        if self.find(_INDEX):
            return [self.path(file) for file in self._shards()]
        # AutoGPTQ names its file for the settings.
        if named := sorted(self.folder.glob("gptq_model-*.safetensors")):
            return named
        raise self.missing(f"it has no {_WEIGHTS}, and weights in other formats are not read")

    def _shards(self) -> list[str]:
        index = self.settings(_INDEX)
        files = index.values.get("weight_map")
        if not (isinstance(files, dict) and all(map(is_text, files.values()))):
            raise index.invalid("its weight_map must name a file for each weight")
        shards = sorted(set(files.values()))
        for shard in map(PurePosixPath, shards):
            if shard.is_absolute() or ".." in shard.parts:
                raise index.invalid(f"{shard} is outside the model's folder")
        return shards

    def missing(self, problem: str) -> lg.MissingFileError:
        return lg.MissingFileError(f"cannot load the model {self.name!r}: {problem}")


def hub_file(name: str, file: str) -> Path:
    """One file of a hub model. With no network and no copy in the cache, it fails at once."""
    hub = optional("huggingface_hub")
    with contextlib.suppress(optional("huggingface_hub.errors").HFValidationError):
        is_at_hand = hub.try_to_load_from_cache(name, file) or _hub_has(name, file, None)
        if is_at_hand and (path := download(name, file, None)):
            return path
    problem = f"there is no such folder, and the Hugging Face hub did not provide its {file}"
    raise lg.MissingFileError(f"cannot load the model {name!r}: {problem}")


def _hub_has(name: str, file: str, commit: str | None) -> bool:
    """By one request, as a download would try again for half a minute."""
    hub = optional("huggingface_hub")
    try:
        address = hub.hf_hub_url(name, file, revision=commit)
        hub.get_hf_file_metadata(address, timeout=_PATIENCE_SECONDS)
    except Exception:  # The HTTP client's errors have no base in common.
        return False
    return True


def _absence_note(name: str, file: str, commit: str) -> Path:
    """The hub's cache remembers the files that a commit lacks, but not if a mirror said so."""
    assets = Path(optional("huggingface_hub").constants.HF_ASSETS_CACHE)
    return assets / "legato" / name.replace("/", "--") / commit / f"{file}.absent"


def _is_known_absent(name: str, file: str, commit: str) -> bool:
    cached = optional("huggingface_hub").try_to_load_from_cache(name, file, revision=commit)
    return not isinstance(cached, str | None) or os.path.exists(_absence_note(name, file, commit))


def download(name: str, file: str, commit: str | None) -> Path | None:
    """A file of a hub model, or None if it has none. One that is cached takes no request."""
    hub, errors = optional("huggingface_hub"), optional("huggingface_hub.errors")
    if commit and _is_known_absent(name, file, commit):
        return None
    try:
        cached = hub.try_to_load_from_cache(name, file, revision=commit)
        if cached is None:
            return Path(hub.hf_hub_download(name, file, revision=commit))
        return Path(cached) if isinstance(cached, str) else None
    except (errors.HFValidationError, errors.RepositoryNotFoundError):
        problem = "there is no such folder, and no such public model on the Hugging Face hub"
    except errors.LocalEntryNotFoundError as error:
        # A mirror's answer for an absent file comes here too.
        status = getattr(getattr(error.__cause__, "response", None), "status_code", None)
        if commit and status == 404:
            with contextlib.suppress(OSError):  # Without the note, it is asked for again.
                note = _absence_note(name, file, commit)
                note.parent.mkdir(parents=True, exist_ok=True)
                note.touch()
            return None
        problem = "there is no such folder, and the Hugging Face hub did not provide it"
    except errors.EntryNotFoundError:
        return None
    except Exception as error:  # The HTTP client's errors have no base in common.
        problem = f"there is no such folder, and the download failed ({type(error).__name__})"
    raise lg.MissingFileError(f"cannot load the model {name!r}: {problem}")
