"""Every error legato raises. Each also derives from the built-in that NumPy would raise."""

from legato._util.source import Source, user_source


class Error(Exception):
    """Base of legato's errors. `message` is one line; `str()` adds operands and the user's line."""

    def __init__(self, message: str, *, detail: str = "", source: Source | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.detail = detail
        self.source = source or user_source()

    def __str__(self) -> str:
        lines = [self.message, self.detail, f"at {self.source}" if self.source else ""]
        return "\n  ".join(line for line in lines if line)


class ArgumentError(Error, ValueError):
    """An argument has a value that the function does not take."""


class ShapeError(Error, ValueError):
    """Shapes do not fit together."""


class AxisError(ShapeError, IndexError):
    """An axis number is outside the array's rank."""


class DTypeError(Error, TypeError):
    """A value has a type or dtype that the function does not take."""


class TraceError(Error, TypeError):
    """Python asked for a value that is not known until the program runs."""


class OutOfRangeError(Error, IndexError):
    """An index is outside its axis."""


class OutOfMemoryError(Error, MemoryError):
    """The device has too little free memory."""


class DeviceError(Error, RuntimeError):
    """A device is missing or unusable, or its driver reported a failure."""


class CompileError(Error, RuntimeError):
    """A program could not be compiled for its device."""


class SharingError(Error, BufferError):
    """Memory cannot be shared with another library in the way that was asked."""


class DependencyError(Error, ImportError):
    """An optional package is needed and is not installed."""


class FileError(Error, OSError):
    """A file cannot be read as what it should be."""


class MissingFileError(FileError, FileNotFoundError):
    """A file, folder or model does not exist."""


# So that a traceback shows the name by which one is caught.
for _error in list(globals().values()):
    if isinstance(_error, type) and issubclass(_error, Error):
        _error.__module__ = "legato"
